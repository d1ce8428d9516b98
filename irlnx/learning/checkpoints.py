"""A run on disk, from which it resumes."""

import os
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from irlnx.archives import read_archive, write_archive
from irlnx.errors import InputError
from irlnx.learning.fingerprints import Fingerprint, difference, remedy
from irlnx.learning.monitor import Log

_KIND = "checkpoint"

_INTERVAL = 10.0
"""The fewest seconds between saves, since a replay memory is large."""

_MOST_SPENT = 0.05
"""The greatest share of the time that goes on saving."""

_EARLIER_DEFAULTS = {"trace": 0.9, "noise": 0.5, "weight_decay": 0, "n_steps": 1, "pessimism": 1}
"""The defaults of runs whose files, of formats 1 and 2, do not say what theirs were."""

_ADVICE = "Go back to that, name another file or folder, or delete this file to start again."


class Fallback(NamedTuple):
    """Each seed's best policy so far where it trains, and its score, which starts at -inf."""

    policy: Any
    score: Any


class Run(NamedTuple):
    """All that changes in training.

    `copies` is None for simulators, which cannot be saved. `best` is a policy, under validation.
    Without validation, a learner with networks has a `fallback`.
    """

    rounds: Any
    learnt: Any
    copies: Any
    log: Log
    best: Any = None
    fallback: Any = None


class Checkpoint:
    """The file of a run. With no path, nothing is read or written."""

    def __init__(self, path: str | Path | None) -> None:
        if not isinstance(path, str | os.PathLike | None):
            raise InputError(f"checkpoint is {path!r}. Pass a file's path, such as 'run.irlnx'.")
        self.path = None if path is None else Path(path).expanduser()
        self._record: dict[str, Any] = {}
        self._arrays: dict[str, np.ndarray] = {}
        self._unsaved: Run | None = None
        self._due = 0.0
        if self.path is not None and self.path.exists():
            _, self._record, self._arrays = read_archive(self.path, _KIND)

    def defaults(self, chosen: dict[str, Any]) -> dict[str, Any]:
        """Return the defaults that the saved run began with, or `chosen` if there is none."""
        began_with = self._record.get("defaults", _EARLIER_DEFAULTS) if self._record else {}
        return {name: began_with.get(name, value) for name, value in chosen.items()}

    def resume(
        self,
        fresh: Run,
        identity: dict[str, Any],
        fingerprints: dict[str, Fingerprint],
        defaults: dict[str, Any],
    ) -> Run:
        """Return the saved run, if it is the one described. With no file, save and return `fresh`.

        Saving at once finds a path that cannot be written before any work is done.
        """
        record, arrays = self._record, self._arrays
        self._record = identity | {"fingerprints": fingerprints, "defaults": defaults}
        self._arrays = {}
        if not record:
            self.keep(fresh)
            return fresh
        for name, ours in identity.items():
            if (theirs := record.get(name)) != ours:
                raise InputError(
                    f"{self.path} is from another run: its {name} is {theirs}, not {ours}. "
                    + _ADVICE
                )
        for name, traits in record.get("fingerprints", {}).items():
            if trait := difference(traits, fingerprints[name]):
                raise InputError(
                    f"{self.path} is from another run: its {name} differs from this one in "
                    f"{trait}. {remedy(trait)}{_ADVICE}"
                )
        named = _named(fresh)
        # Files of formats 1 and 2 have no fallback, so theirs starts afresh.
        arrays = {name: x for name, x in named.items() if name.startswith("fallback")} | arrays
        shapes = [{k: x.shape for k, x in xs.items() if "curve" not in k} for xs in (named, arrays)]
        if shapes[0] != shapes[1] or named.keys() != arrays.keys():
            raise InputError(f"{self.path} holds other arrays than this run has. {_ADVICE}")
        leaves, structure = jax.tree.flatten(fresh)
        return jax.tree.unflatten(structure, map(_restored, leaves, map(arrays.get, named)))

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
                write_archive(self.path, _KIND, self._record, arrays)
            except OSError as error:
                raise InputError(f"Cannot write {self.path}: {error}. Check the path.") from None
            now = time.monotonic()
            self._due = now + max(_INTERVAL, (now - began) / _MOST_SPENT)


def _named(run: Run) -> dict[str, Any]:
    """Name the arrays by number. Paths would tie the file to how Flax and optax name fields."""
    main = enumerate(jax.tree.leaves(run._replace(fallback=None)))
    named = {"curve" if x is run.log.curve else str(i): x for i, x in main}
    named |= {f"fallback {i}": x for i, x in enumerate(jax.tree.leaves(run.fallback))}
    return {name: jax.random.key_data(x) if _is_key(x) else x for name, x in named.items()}


def _restored(like: Any, array: Any) -> Any:
    """Make a saved array a key again, if an environment keeps one at that place in its state."""
    if not _is_key(like):
        return array
    return jax.random.wrap_key_data(array, impl=jax.random.key_impl(like))


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
