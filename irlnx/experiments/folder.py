"""The folder that a run writes to. Nothing in it is replaced unasked, or by a run that failed."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from irlnx._version import __version__
from irlnx.errors import InputError
from irlnx.io.files import write_json

FORMAT_VERSION = 1


def check_unused(out: Path, overwrite: bool) -> None:
    """Refuse a place that is taken, before any work is done."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Name a folder for the results.")
    if out.is_dir() and any(out.iterdir()) and not overwrite:
        raise InputError(
            f"{out} already exists and is not empty. Name another, or pass --overwrite."
        )


def header() -> dict[str, Any]:
    """What every `result.json` starts with."""
    versions = {name: metadata.version(name) for name in ("jax", "jaxlib", "optax", "numpy")}
    return {"format_version": FORMAT_VERSION, "versions": {"irlnx": __version__} | versions}


def read_record(path: Path) -> dict[str, Any]:
    """One of irlnx's JSON files."""
    try:
        record = json.loads(path.read_bytes())
        version = int(record["format_version"])
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged. Delete it, and run again.") from None
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has format version {version}. Upgrade irlnx to read it.")
    return record


@contextlib.contextmanager
def staged(out: Path, record: dict[str, Any]) -> Iterator[Path]:
    """A scratch folder whose files, and `record` as `result.json`, move into `out` on success.

    They replace the files that an earlier `result.json` lists. Any others are left alone.
    """
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft", dir=out) as scratch:
        yield (draft := Path(scratch))
        files = sorted(path.relative_to(draft) for path in draft.rglob("*") if path.is_file())
        stale = _listed(out) - {(out / file).resolve() for file in files}
        for file in files:
            (out / file).parent.mkdir(exist_ok=True)
            (draft / file).replace(out / file)
    write_json(out / "result.json", header() | record | {"files": [f.as_posix() for f in files]})
    for path in stale:
        path.unlink(missing_ok=True)


def _listed(out: Path) -> set[Path]:
    try:
        listed = {
            (out / file).resolve()
            for file in json.loads((out / "result.json").read_bytes())["files"]
        }
    except (OSError, ValueError, KeyError, TypeError):
        return set()
    return {path for path in listed if path.is_relative_to(out.resolve()) and path.is_file()}
