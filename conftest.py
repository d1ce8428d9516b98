import gc
import os
from importlib import metadata, util
from pathlib import Path

import pytest

# Tests spend most of their time compiling, and their problems are too small to repay optimisation.
# The quickstart in .ci/installed covers the default settings.
flags = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
if metadata.version("jaxlib").startswith("0.10."):
    flags += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", flags)
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
# Tracing makes millions of objects, and each full collection walks all of them.
gc.set_threshold(200_000, 50, 100)
# Each core runs tests of its own, and OpenBLAS's threads spin while they wait for a free one.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Workers and their subprocesses share one GPU, of which each would otherwise reserve 75%.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("MPLBACKEND", "agg")
# Workers, subprocesses and later runs share compiled programs. `pytest --cache-clear` drops them.
# `irlnx run` then uses this cache too, and leaves the user's own alone.
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(__file__).parent / ".pytest_cache/d/compiled")
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

# A GPU image that is offline may lack these. The tests that need one are then skipped.
OPTIONAL = (
    "arviz_stats",
    "beartype",
    "formulaic",
    "gymnasium",
    "numpyro",
    "openpyxl",
    "platformdirs",
    "pooch",
    "pydantic",
)
ABSENT = [name for name in OPTIONAL if util.find_spec(name) is None]


def pytest_addoption(parser):
    parser.addoption(
        "--accelerator",
        action="store_true",
        help="Take the code path of a GPU, whatever the device is.",
    )
    parser.addoption("--slow", action="store_true", help="Also run the tests in tests/slow.txt.")


def pytest_collection_modifyitems(config, items):
    slow = set((Path(__file__).parent / "tests/slow.txt").read_text().splitlines())
    for item in items:
        if item.nodeid in slow and not config.getoption("slow"):
            item.add_marker(pytest.mark.skip(reason="it is slow: pass --slow, or `make test-all`"))


def pytest_configure(config):
    if config.getoption("accelerator"):
        import jax

        jax.default_backend = lambda: "gpu"
    if "beartype" not in ABSENT:
        import jaxtyping

        jaxtyping.install_import_hook("irlnx.kernels", "beartype.beartype")


@pytest.fixture(scope="session")
def example_names():
    """The names that the API reference sets up for the examples in docstrings."""
    from docs.tools import examples

    names = {}
    list(examples.run((Path(__file__).parent / "docs/reference/api/index.md").read_text(), names))
    return {name: value for name, value in names.items() if not name.startswith("__")}


@pytest.fixture(autouse=True)
def prepare_doctest(request, doctest_namespace):
    if isinstance(request.node, pytest.DoctestItem):
        from matplotlib import pyplot

        doctest_namespace.update(request.getfixturevalue("example_names"))
        request.addfinalizer(lambda: pyplot.close("all"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    for name in ABSENT if report.failed else ():
        if f"No module named {name!r}" in report.longreprtext:
            report.outcome, report.longrepr = "skipped", (report.fspath, 0, f"needs {name}")
    return report


pytest_make_collect_report = pytest_runtest_makereport
