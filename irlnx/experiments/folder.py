"""The folder that a run writes to. A run replaces only what irlnx wrote, and never its inputs."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from irlnx._version import __version__
from irlnx.archives import atomic
from irlnx.errors import InputError
from irlnx.io.files import write_json

FORMAT_VERSION = 1

OVERWRITE = "--overwrite (in Python, overwrite=True)"

_RESULT, _MANIFEST, _LOCK, _DRAFT = "result.json", ".irlnx.json", ".irlnx.lock", ".irlnx-draft-"

_LEFT_BY_A_KILL = re.compile(r"\.draft\w{8}|\.\d+\..+")
"""Drafts whose names do not prove them irlnx's. They are not deleted, and block no run."""

Manifest = dict[str, list[str] | None]
"""The digests that each of irlnx's files may have, or None where only its name was recorded."""


def header() -> dict[str, Any]:
    """Return the keys that every `result.json` starts with: its format, and the versions."""
    versions = {name: metadata.version(name) for name in ("jax", "jaxlib", "optax", "numpy")}
    return {"format_version": FORMAT_VERSION, "versions": {"irlnx": __version__} | versions}


def read_record(path: Path) -> dict[str, Any]:
    """Read one of irlnx's JSON files. Raise InputError if it is damaged, or of a later format."""
    try:
        record = json.loads(path.read_bytes())
        version = int(record["format_version"])
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged, or not irlnx's. Move it, and run again.") from None
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has format version {version}. Upgrade irlnx to read it.")
    return record


@contextlib.contextmanager
def locked(path: Path, overwrite: bool, inputs: Iterable[Path]) -> Iterator["Folder"]:
    """Create the folder at `path` if need be, and keep other runs out of it during the block.

    The lock ends with its process. Folders that were created and stay empty are removed again.

    Args:
        path: The folder.
        overwrite: Whether the results of an earlier run may be replaced.
        inputs: The files that the run reads, which are never replaced.
    """
    import filelock

    if blocking := next((x for x in (path, *path.parents) if x.is_file()), None):
        raise InputError(f"{blocking} is a file. Name a folder for the results.")
    made = [x for x in (path, *path.parents) if not x.exists()]
    path.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(path / _LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"Another run is using {path}. Wait for it, or name another.") from None
    with held:
        try:
            for draft in path.glob(f"{_DRAFT}*"):
                shutil.rmtree(draft)
            yield Folder(path, overwrite, inputs)
        finally:
            with contextlib.suppress(OSError):
                (path / _LOCK).unlink()
                for empty in made:
                    empty.rmdir()


class Folder:
    """The folder for a run's results, in which only files that irlnx wrote may be replaced."""

    def __init__(self, path: Path, overwrite: bool, inputs: Iterable[Path]) -> None:
        """Store the folder's path, whether to overwrite results, and the run's input files."""
        self.path = path
        self.overwrite = overwrite
        self._inputs = [x for x in inputs if x.exists()]

    def check_unused(self) -> None:
        """Raise InputError if the folder is not empty and `overwrite` is off.

        The lock file and a killed run's drafts do not count. Even with `overwrite`, it raises if
        `result.json` or `summary.txt` is a file that irlnx must keep, such as one that a user
        edited.
        """
        names = (x.name for x in self.path.iterdir())
        taken = any(name != _LOCK and not _LEFT_BY_A_KILL.fullmatch(name) for name in names)
        if taken and not self.overwrite:
            raise InputError(
                f"{self.path} already exists and is not empty. Name another, or pass {OVERWRITE}."
            )
        self.check_replaceable()

    def check_replaceable(self) -> None:
        """Raise InputError if the folder has a `result.json` or `summary.txt` that must be kept.

        A file must be kept if it is an input of the run, if irlnx did not write it, or if it has
        been edited since.
        """
        manifest = self._manifest()
        for name in (_RESULT, "summary.txt"):
            if reason := self._why_kept(name, manifest):
                raise InputError(f"{reason}. Move it, or name another folder.")

    def drop_record(self) -> None:
        """Delete an earlier run's `result.json`, if there is one, and leave its other results.

        The list of the files that irlnx wrote is first saved to `.irlnx.json`, so that it is not
        lost.
        """
        if (self.path / _RESULT).exists():
            self._record(self._manifest())
            (self.path / _RESULT).unlink()

    @contextlib.contextmanager
    def staged(self, record: dict[str, Any]) -> Iterator[Path]:
        """Yield a scratch folder. If the block succeeds, move its files into this folder.

        `record` is written with them, as `result.json`. Earlier results that they do not replace
        are deleted, unless they must be kept. If a file that must be kept is in the way, the new
        files go to a new subfolder, and InputError is raised.
        """
        with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=self.path) as scratch:
            draft = Path(scratch)
            yield draft
            found = (x.relative_to(draft).as_posix() for x in draft.rglob("*") if x.is_file())
            names = sorted(found)
            old = self._manifest()
            write_json(draft / _RESULT, header() | record | {"files": names})
            new: Manifest = {name: [_digest(draft / name)] for name in [*names, _RESULT]}
            reasons = [reason for name in new if (reason := self._why_kept(name, old))]
            if reasons:
                aside = tempfile.mkdtemp(prefix="results-", dir=self.path)
                shutil.copytree(draft, aside, dirs_exist_ok=True)
                raise InputError(f"{reasons[0]}, so the results are in {aside} instead.")
            stale = [x for x in old if x not in new and not self._why_kept(x, old)]
            # Should the moves be cut short, each file is irlnx's as it was and as it will be.
            before = {x: [_digest(self.path / x)] for x in new if (self.path / x).exists()}
            self._record(old | {x: [*before.get(x, []), *(new[x] or [])] for x in new})
            for name in new:
                with atomic(self.path / name) as moved:
                    shutil.move(draft / name, moved)
        for name in stale:
            (self.path / name).unlink(missing_ok=True)
        self._record({name: x for name, x in old.items() if name not in stale} | new)

    def _why_kept(self, name: str, manifest: Manifest) -> str | None:
        """Return the reason why the file `name` may not be replaced or deleted, or else None.

        `manifest` has the digests of the files that irlnx wrote. A file is protected if it is not
        among them, has been edited, is an input of the run, or is a link out of the folder.
        """
        path = self.path / name
        if path.parent.is_file():
            return f"{path.parent} is a file, where a folder is needed"
        if not os.path.lexists(path):
            return None
        if path.exists() and any(map(path.samefile, self._inputs)):
            return f"{path} is an input of this run"
        if not self._holds(name):
            return f"{path} is a link to a file outside this folder"
        if name not in manifest or not path.is_file():
            return f"{path} was not written by irlnx"
        digests = manifest[name]
        if digests is not None and _digest(path) not in digests:
            return f"{path} has been changed since irlnx wrote it"
        return None

    def _manifest(self) -> Manifest:
        """Return the names of the files that irlnx wrote here, each with its SHA-256 digests.

        They are read from `.irlnx.json`, or else from `result.json`, which gives None for the
        digests. If that file cannot be read, the result is empty.
        """
        try:
            if (self.path / _MANIFEST).exists():
                files = dict(read_record(self.path / _MANIFEST)["files"])
            else:
                files = dict.fromkeys([*read_record(self.path / _RESULT)["files"], _RESULT])
        except (OSError, InputError, KeyError, TypeError):
            return {}
        return {name: x for name, x in files.items() if self._holds(name)}

    def _holds(self, name: str) -> bool:
        """Tell whether the relative path `name` stays inside the folder once links are resolved.

        The file need not exist.
        """
        return (self.path / name).resolve().is_relative_to(self.path.resolve())

    def _record(self, manifest: Manifest) -> None:
        """Save `manifest`, the names and digests of the files irlnx wrote, to `.irlnx.json`."""
        write_json(self.path / _MANIFEST, {"format_version": FORMAT_VERSION, "files": manifest})


def _digest(path: Path) -> str:
    """Return a file's SHA-256, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
