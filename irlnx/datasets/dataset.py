"""What every loader returns, and how it finds its files."""

import dataclasses
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from irlnx.data import Demonstrations
from irlnx.errors import InputError
from irlnx.worlds import MDP

Folder = str | os.PathLike[str] | None


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """A world, the decisions made in it, the source's features, and the data as a table.

    `unanswered` counts the rows that were skipped because they hold no decision.
    """

    mdp: MDP
    demos: Demonstrations
    features: np.ndarray = dataclasses.field(repr=False)
    names: list[str]
    table: pd.DataFrame = dataclasses.field(repr=False)
    unanswered: int = 0


class Archive(NamedTuple):
    """Raw files at a fixed address, with their SHA-256 digests."""

    name: str
    url: str
    digests: Mapping[str, str]

    def read(self, file: str, folder: Folder) -> bytes:
        """A checked file: from `folder`, else from `$IRLNX_DATA`, else through the user's cache."""
        folder = folder or os.environ.get("IRLNX_DATA")
        if not folder:
            return self._download(file).read_bytes()
        root = Path(folder).expanduser()
        places = [root, root / "raw", root / self.name, root / self.name / "raw"]
        path = next((place / file for place in places if (place / file).is_file()), None)
        if path is None:
            raise InputError(f"{file} is not in {root}. Put it there, from {self.url}{file}")
        content = path.read_bytes()
        if hashlib.sha256(content).hexdigest() != self.digests[file]:
            raise InputError(
                f"{path} is not the published file: its SHA-256 differs. Fetch it again from "
                f"{self.url}{file}"
            )
        return content

    def _download(self, file: str) -> Path:
        import pooch

        cache = Path(pooch.os_cache("irlnx")) / self.name
        try:
            return Path(pooch.retrieve(self.url + file, self.digests[file], file, cache))
        except (OSError, ValueError) as error:
            cause = "its SHA-256 differs" if isinstance(error, ValueError) else type(error).__name__
            raise InputError(
                f"Could not download {self.url}{file} ({cause}). Fetch the files yourself, and "
                "name their folder with folder= or the environment variable IRLNX_DATA."
            ) from error
