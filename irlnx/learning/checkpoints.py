"""Saving the state of a training run to a file, and resuming from that file."""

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
from irlnx.learning.monitor import TrainingLog

_KIND = "checkpoint"
"""The kind of archive that a checkpoint file declares itself to be."""


_INTERVAL = 10.0
"""The fewest seconds between two saves, since a replay buffer takes long to write."""

_MOST_SPENT = 0.05
"""The greatest fraction of a run's time that may be spent on saving."""

_EARLIER_DEFAULTS = {"trace": 0.9, "noise": 0.5, "weight_decay": 0, "n_steps": 1, "pessimism": 1}
"""The learners' default settings for checkpoints of formats 1 and 2, which do not record them."""

_ADVICE = "Go back to that, name another file or folder, or delete this file to start again."
"""The remedy that ends an error message about a checkpoint from another run."""


class Fallback(NamedTuple):
    """The best policy that each seed has had so far, to return if its last policy is worse.

    Attributes:
        policy: The policies' weights, with seeds on the leading axis.
        score: [seeds], each policy's score on trial episodes in the training environment. It is
            -inf before the first trial.
    """

    policy: Any
    score: Any


class RunState(NamedTuple):
    """Everything that changes during training, which is what a checkpoint saves.

    Attributes:
        rounds: How many rounds of acting and learning are complete.
        learnt: The learner's state, such as networks and optimisers, with seeds on the leading
            axis.
        copies: The states of the environment's parallel copies, or None for Gymnasium environments,
            whose state cannot be saved.
        log: The learning curve and the other records of the run.
        best: Each seed's policy with the best validation score, or None if there is no validation.
        fallback: Each seed's best policy in the training environment. It is None under validation,
            and for Q-learning.
    """

    rounds: Any
    learnt: Any
    copies: Any
    log: TrainingLog
    best: Any = None
    fallback: Any = None


class Checkpoint:
    """The file in which a training run is saved from time to time, and from which it resumes.

    Args:
        path: The file, which is read at once if it exists. With None, nothing is read or written.
    """

    def __init__(self, path: str | Path | None) -> None:
        """Read the saved run at `path` if that file exists. A `path` of None turns saving off."""
        if not isinstance(path, str | os.PathLike | None):
            raise InputError(f"checkpoint is {path!r}. Pass a file's path, such as 'run.irlnx'.")
        self.path = None if path is None else Path(path).expanduser()
        self._record: dict[str, Any] = {}
        self._arrays: dict[str, np.ndarray] = {}
        self._unsaved: RunState | None = None
        self._due = 0.0
        if self.path is not None and self.path.exists():
            _, self._record, self._arrays = read_archive(self.path, _KIND)

    def defaults(self, chosen: dict[str, Any]) -> dict[str, Any]:
        """Return the values, by name, for the learner's settings that the user left as None.

        `chosen` has the values that a new run would get. A run that resumes from a file keeps the
        values that it began with instead, so that a change of defaults does not alter it midway.
        """
        began_with = self._record.get("defaults", _EARLIER_DEFAULTS) if self._record else {}
        return {name: began_with.get(name, value) for name, value in chosen.items()}

    def resume(
        self,
        fresh: RunState,
        identity: dict[str, Any],
        fingerprints: dict[str, Fingerprint],
        defaults: dict[str, Any],
    ) -> RunState:
        """Return the run saved in the file. If there is no file yet, save `fresh` and return it.

        Saving at once reveals a path that cannot be written before any work is done.

        Args:
            fresh: The state of a new run, which gives the structure and shapes of the saved arrays.
            identity: Descriptions of the environment, objective, learner and key, by name.
            fingerprints: The fingerprints of the training and validation environments, by name.
            defaults: The learner's default settings, to record in the file.

        Raises:
            InputError: The file has another identity, other fingerprints or other array shapes.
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
        if named.keys() != arrays.keys() or any(
            x.shape != arrays[name].shape for name, x in named.items() if name != "curve"
        ):
            raise InputError(f"{self.path} holds other arrays than this run has. {_ADVICE}")
        leaves, structure = jax.tree.flatten(fresh)
        return jax.tree.unflatten(structure, map(_restored, leaves, map(arrays.get, named)))

    def keep(self, run: RunState) -> None:
        """Remember `run` as the last good state, and write it to the file if a save is due."""
        self._unsaved = run
        if time.monotonic() >= self._due:
            self.flush()

    def flush(self) -> None:
        """Write the run last passed to `keep` to the file now, unless it is already saved.

        The next save is put off for long enough that saving takes a small share of the time.
        """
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


def _named(run: RunState) -> dict[str, Any]:
    """Return the arrays of `run` by the names under which a checkpoint file stores them.

    The learning curve is "curve", and other arrays are numbered in pytree order: "0", "1", ... and
    "fallback 0", .... Pytree paths would tie the file to how Flax and optax name their fields.
    Random keys are converted to their raw data.
    """
    main = enumerate(jax.tree.leaves(run._replace(fallback=None)))
    named = {"curve" if x is run.log.curve else str(i): x for i, x in main}
    named |= {f"fallback {i}": x for i, x in enumerate(jax.tree.leaves(run.fallback))}
    return {name: jax.random.key_data(x) if _is_key(x) else x for name, x in named.items()}


def _restored(like: Any, array: Any) -> Any:
    """Return the saved `array`, wrapped as a JAX random key if the template leaf `like` is one."""
    if not _is_key(like):
        return array
    return jax.random.wrap_key_data(array, impl=jax.random.key_impl(like))


def _is_key(array: Any) -> bool:
    """Return whether `array` holds typed JAX random keys rather than plain numbers."""
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
