"""A run on disk, from which it resumes."""

import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from irlnx.archives import read_archive, write_archive
from irlnx.errors import InputError
from irlnx.learning.monitor import Log

_KIND = "checkpoint"

_INTERVAL = 10.0
"""The fewest seconds between saves, since a replay memory is large."""

_MOST_SPENT = 0.05
"""The greatest share of the time that goes on saving."""


class Run(NamedTuple):
    """All that changes in training.

    `copies` is None for simulators, which cannot be saved. `best` is a policy, under validation.
    """

    rounds: Any
    learnt: Any
    copies: Any
    log: Log
    best: Any = None


class Checkpoint:
    """The file of the run that `identity` describes. With no path, nothing is read or written."""

    def __init__(self, path: str | Path | None, identity: dict[str, str]) -> None:
        self.path = None if path is None else Path(path).expanduser()
        self.identity = identity
        self._unsaved: Run | None = None
        self._due = 0.0

    def resume(self, fresh: Run) -> Run:
        """The saved run if there is one. Otherwise `fresh`, saved now in case that cannot be."""
        if self.path is None or not self.path.exists():
            self.keep(fresh)
            return fresh
        _, record, arrays = read_archive(self.path, _KIND)
        advice = "Go back to that, name another file or folder, or delete this file to start again."
        for name, ours in self.identity.items():
            if (theirs := record.get(name)) != ours:
                raise InputError(
                    f"{self.path} is from another run: its {name} is {theirs}, not {ours}. {advice}"
                )
        named = _named(fresh)
        shapes = [{k: x.shape for k, x in xs.items() if "curve" not in k} for xs in (named, arrays)]
        if shapes[0] != shapes[1] or named.keys() != arrays.keys():
            raise InputError(f"{self.path} holds other arrays than this run has. {advice}")
        return jax.tree.unflatten(jax.tree.structure(fresh), [arrays[name] for name in named])

    def keep(self, run: Run) -> None:
        """Note a run that passed its checks, and save it if that is due."""
        self._unsaved = run
        if time.monotonic() >= self._due:
            self.flush()

    def flush(self) -> None:
        """Save the last run that was kept."""
        run, self._unsaved = self._unsaved, None
        if self.path is not None and run is not None:
            began = time.monotonic()
            arrays = {name: np.asarray(x) for name, x in _named(run).items()}
            try:
                write_archive(self.path, _KIND, self.identity, arrays)
            except OSError as error:
                raise InputError(f"Cannot write {self.path}: {error}. Check the path.") from None
            now = time.monotonic()
            self._due = now + max(_INTERVAL, (now - began) / _MOST_SPENT)


def _named(run: Run) -> dict[str, Any]:
    """The arrays by number. Paths would tie the file to how Flax and optax name their fields."""
    return {
        "curve" if x is run.log.curve else str(i): x for i, x in enumerate(jax.tree.leaves(run))
    }
