"""The file in which irlnx saves anything: a zip of one JSON record and some NumPy arrays."""

import contextlib
import io
import json
import os
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from irlnx._version import __version__
from irlnx.errors import InputError

FORMAT_VERSION = 4
"""The version of the file format that is written, and the newest that can be read."""

_RECORD = "irlnx.json"
"""The name of the JSON file inside the zip."""

_HOW_TO_OPEN = {
    "checkpoint": "Open it by repeating the call train(..., checkpoint=path) that wrote it.",
    "value": "Open it with irlnx.load, or name another file.",
}
"""The advice for each kind of file, given when it is opened as another kind."""


@contextlib.contextmanager
def atomic(path: Path, overwrite: bool = True) -> Iterator[Path]:
    """Yield a temporary path to write to, and move that file to `path` if the block succeeds.

    A symbolic link is followed, and a file that is replaced passes on its permissions. Several
    callers may write to one path at once. Without `overwrite`, FileExistsError is raised if `path`
    exists already, or if another writer finishes first.
    """
    path = Path(os.path.realpath(path))
    if not overwrite and path.exists():
        raise FileExistsError(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        if not overwrite:
            path.touch(exist_ok=False)  # Another writer may have made it meanwhile.
        elif path.exists():
            _copy_permissions(path, draft)
        draft.replace(path)


def _copy_permissions(old: Path, new: Path) -> None:
    """Give the file `new` the mode and access list of `old`, and if allowed its group and owner."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.chown(new, -1, old.stat().st_gid)
            os.chown(new, old.stat().st_uid, -1)
    try:
        shutil.copystat(old, new)
    except PermissionError:
        # Some network shares fix every file's mode, and allow no change.
        if new.stat().st_mode & ~old.stat().st_mode:
            raise
    os.utime(new)  # copystat has copied the time of the last change too.


def write_archive(
    path: str | os.PathLike[str],
    kind: str,
    record: Mapping[str, Any],
    arrays: Mapping[str, Any],
    overwrite: bool = True,
) -> None:
    """Save a JSON `record` and named `arrays` in one zip file, written whole or not at all.

    `kind` labels the contents, such as "value" or "checkpoint". InputError is raised if the file
    cannot be written, or if it exists and `overwrite` is false.
    """
    path = Path(path).expanduser()
    header = {"format_version": FORMAT_VERSION, "irlnx": __version__, "kind": kind}
    try:
        _check_place(path)
        with (
            atomic(path, overwrite) as draft,
            zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        ):
            archive.writestr(_RECORD, json.dumps(header | {"record": record}))
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    np.save(file, np.asarray(array), allow_pickle=False)
    except OSError as error:
        if isinstance(error, FileExistsError) and not overwrite:
            raise InputError(
                f"{path} already exists. Name another file, or pass overwrite=True."
            ) from None
        raise InputError(f"Cannot write {path}: {error.strerror}. Name another place.") from None


def _check_place(path: Path) -> None:
    """Raise InputError if `path` is a folder, a device or a pipe, or has a file as a parent."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file.")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a device or a pipe. Name a file.")
    if blocking := next((x for x in path.parents if x.is_file()), None):
        raise InputError(f"Cannot write {path}: {blocking} is a file. Name another folder.")


def kind_of(path: Path) -> str | None:
    """Return the kind of an irlnx archive, such as "checkpoint", or None for any other file."""
    try:
        with zipfile.ZipFile(path) as archive:
            return json.loads(archive.read(_RECORD))["kind"]
    except (zipfile.BadZipFile, zlib.error, OSError, LookupError, ValueError):
        return None


def read_archive(
    path: str | os.PathLike[str], kind: str | None = None
) -> tuple[str, dict[str, Any], dict[str, np.ndarray]]:
    """Read an irlnx archive, and return its kind, its JSON record and its arrays by name.

    InputError is raised if the file is missing, damaged or in a newer format, or if `kind` is given
    and the file holds another kind.
    """
    try:
        with zipfile.ZipFile(Path(path).expanduser()) as archive:
            header = json.loads(archive.read(_RECORD))
            if (version := header["format_version"]) > FORMAT_VERSION:
                raise InputError(
                    f"{path} has format version {version}, and this irlnx reads up to "
                    f"{FORMAT_VERSION}. Upgrade irlnx to read it."
                )
            if kind not in (None, header["kind"]):
                remedy = _HOW_TO_OPEN.get(header["kind"], "Check the path.")
                raise InputError(f"{path} holds a {header['kind']}, not a {kind}. {remedy}")
            arrays = {
                name.removesuffix(".npy"): np.load(io.BytesIO(archive.read(name)))
                for name in archive.namelist()
                if name != _RECORD
            }
            return header["kind"], header["record"], arrays
    except InputError:
        raise
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (
        zipfile.BadZipFile,
        zlib.error,
        OSError,
        EOFError,
        RuntimeError,
        LookupError,
        TypeError,
        ValueError,
    ) as error:
        raise InputError(
            f"{path} is cut short, damaged, or not irlnx's ({error}). Copy or save it again."
        ) from None
