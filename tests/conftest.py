import os
from pathlib import Path

import hypothesis
import jax
import pytest

ROOT = Path(__file__).parents[1]

hypothesis.settings.register_profile(
    "quick", max_examples=20, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")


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
