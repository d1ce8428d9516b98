import contextlib
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import hypothesis
import jax
import pytest

from irlnx.kernels.native import library

ROOT = Path(__file__).parents[1]

hypothesis.settings.register_profile(
    "quick", max_examples=20, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")


def python(*arguments, **variables):
    paths = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    command, env = (
        [sys.executable, *map(str, arguments)],
        os.environ | variables | {"PYTHONPATH": paths},
    )
    return subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def finished(process):
    try:
        out, errors = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return out


@contextlib.contextmanager
def jax_kernels():
    """Solvers that are chosen in this context use the JAX kernels, as they do on a GPU."""
    with mock.patch.object(library, "_load", lambda: library.Kernels("jax", "")):
        yield


@pytest.fixture
def in_jax():
    with jax_kernels():
        yield


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def optimised(monkeypatch):
    """Compile irlnx's programs with optimisation, for a test that spends its time running them."""
    monkeypatch.setattr(
        "irlnx.compiling._options", lambda *_: (("xla_backend_optimization_level", 2),)
    )


@pytest.fixture(scope="session")
def data():
    """The folder of real data: $IRLNX_DATA, or shared/data beside the checkout."""
    folder = Path(os.environ.get("IRLNX_DATA") or ROOT.parent / "shared" / "data")
    if not (folder / "rust_bus" / "raw").is_dir():
        pytest.skip("no real data: set IRLNX_DATA to a folder with rust_bus/raw in it")
    return folder
