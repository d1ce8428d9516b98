"""The `Dataset` that every loader returns, and the `Archive` through which it finds its files."""

import dataclasses
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from irlnx.data import Demonstrations
from irlnx.errors import InputError
from irlnx.worlds import MDP

Folder = str | os.PathLike[str] | None
"""The path of a folder of raw files, or None for `$IRLNX_DATA` or else a download."""


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """A set of real decisions, with all that is needed to fit a reward to them.

    Attributes:
        mdp: The world in which the decisions were made.
        demos: The decisions.
        features: [S, A, F], features for a linear reward.
        names: The name of each feature.
        table: The data as a DataFrame, with any further columns that the source has.
        unanswered: The number of rows that were skipped because they hold no decision.
    """

    mdp: MDP
    demos: Demonstrations
    features: np.ndarray = dataclasses.field(repr=False)
    names: list[str]
    table: pd.DataFrame = dataclasses.field(repr=False)
    unanswered: int = 0
    _functions: Any = dataclasses.field(default=None, repr=False)
    """What computes the features from the world's variables, if it has any."""


class Archive(NamedTuple):
    """The published raw files of one data set.

    Attributes:
        name: The data set's subfolder in a data folder or in the cache.
        url: The address to which a file's name is appended to download it.
        digests: Each file's SHA-256 digest, by its name.
    """

    name: str
    url: str
    digests: Mapping[str, str]

    def read(self, file: str, folder: Folder) -> bytes:
        """Return the bytes of `file`, after checking its SHA-256 digest.

        It is read from `folder`, or else from `$IRLNX_DATA`. With neither, it is downloaded to the
        user's cache. Raise InputError if it is missing or differs from the published file.
        """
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
        """Return the path of `file` in the user's cache, downloading it first if it is not there.

        Raise InputError if the download fails or has the wrong digest.
        """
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
