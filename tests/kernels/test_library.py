"""Building the compiled kernels, choosing among the builds, and doing without them."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from typer.testing import CliRunner

from irlnx import InputError
from irlnx.cli import app
from irlnx.kernels.native import build, library
from tests.conftest import finished, python

needs_kernels = pytest.mark.skipif(not library.is_used(), reason="needs the compiled kernels")

load = library._load.__wrapped__


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.delenv("IRLNX_KERNELS", raising=False)
    monkeypatch.setattr(build, "FOLDER", tmp_path)
    monkeypatch.setattr(build, "RECORD", tmp_path / "build.json")


@needs_kernels
def test_threads_change_no_bit_and_instruction_sets_change_only_rounding(tmp_path):
    def answers(threads, name):
        path = tmp_path / "answers.npz"
        finished(python("-m", "tests.kernels.digests", threads, path, IRLNX_KERNELS=name))
        with np.load(path) as saved:
            assert saved["kernels"] == name
            return [saved[key] for key in saved if key != "kernels"]

    *slower, fastest = library._runnable_builds()
    expected = answers(1, fastest)
    for found, wanted in zip(answers(3, fastest), expected, strict=True):
        assert_array_equal(found, wanted)
    for name in slower:
        for found, wanted in zip(answers(2, name), expected, strict=True):
            rounding = 200 * np.finfo(wanted.dtype).eps * np.abs(wanted).max()
            assert_allclose(found, wanted, atol=rounding, rtol=0)


def test_the_command_names_the_kernels_in_use():
    name, detail = library.kernels()
    assert CliRunner().invoke(app, ["kernels"]).output == f"Kernels: {name}. {detail}\n"


@pytest.mark.parametrize(
    ("compiler", "cause"), [("no-such-compiler", "could not be run"), ("false", "failed")]
)
def test_a_failed_build_leaves_the_jax_kernels(elsewhere, monkeypatch, compiler, cause):
    assert "have not been built" in load().detail
    monkeypatch.setenv("CXX", compiler)
    assert cause in build.build()
    name, detail = load()
    assert name == "jax"
    assert f"'{compiler}' {cause}" in detail


def test_a_folder_that_cannot_be_written_and_a_damaged_record_are_no_error(elsewhere, monkeypatch):
    build.RECORD.write_text('{"finger')
    assert "have not been built" in load().detail
    monkeypatch.setattr(build, "FOLDER", build.RECORD / "lib")
    assert "could not be written" in build.build()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"fingerprint": "older"}, "built from other sources"),
        ({"jaxlib": "99.0.0"}, "built for jaxlib 99.0.0 or later"),
        ({}, "could not be loaded"),
    ],
)
def test_a_stale_or_damaged_build_is_not_used(elsewhere, change, cause):
    record = {"fingerprint": build.fingerprint(), "jaxlib": "0.10.0", "builds": [], "error": None}
    build.RECORD.write_text(json.dumps(record | change))
    build.library_path("portable").write_text("not a library")
    assert load().name == "jax"
    assert cause in load().detail


@needs_kernels
def test_an_unknown_build_is_refused_with_the_choices(monkeypatch):
    monkeypatch.setenv("IRLNX_KERNELS", "fastest")
    with pytest.raises(InputError, match=r"IRLNX_KERNELS 'fastest'.*portable"):
        load()
