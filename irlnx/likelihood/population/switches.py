"""How modes follow each other: the chances of a switch, and the decisions laid out in lanes."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Integer

from irlnx import memory
from irlnx.data import Demonstrations
from irlnx.errors import InputError
from irlnx.kernels.hidden_markov import ModeChain
from irlnx.likelihood.population.formulas import Formula
from irlnx.pytree import AnyArray, Node, array_module
from irlnx.worlds.checks import as_numbers

SWITCH = "switch"
"""What the name of the chance of a switch starts with, as in `"switch[explore, drink]"`."""

_BYTES_PER_STEP = 400
"""About how much memory a gradient takes for each step of a lane."""


def covariates_of_switches(given: Any, world: Any) -> pd.DataFrame | None:
    """Check `switching=`, and return what a switch depends on, with a row for each state.

    The table has no columns if the chances are alike everywhere, and is None if nothing switches.
    """
    if given is None or isinstance(given, bool | np.bool_):
        return pd.DataFrame(index=range(world.n_states)) if given else None
    if isinstance(given, str):
        formula = Formula.of(SWITCH, given)
        if world._is_tabular:
            known = pd.DataFrame(world._states.columns(np.arange(world.n_states))).ffill()
        else:
            known = pd.DataFrame(world.observations, columns=list(world.coordinates))
        if unknown := [name for name in formula.columns if name not in known]:
            raise InputError(
                f"switching= reads {unknown[0]!r}, and a state has only {list(known)}. For other "
                "features of the state, pass a DataFrame with a row for each."
            )
        return formula.design(known[formula.columns]).matrix
    names = None
    if isinstance(given, pd.Series | pd.DataFrame):
        names = list(map(str, pd.DataFrame(given).columns))
        given = world._states.aligned(given)
    values = as_numbers("switching", given)
    if values.shape[:1] != (world.n_states,) or values.ndim > 2 or not np.isfinite(values).all():
        raise InputError(
            "switching= takes True, a formula, or finite features with a row for each of the "
            f"{world.n_states:,} states, and these have the shape {values.shape}."
        )
    values = values.reshape(world.n_states, -1)
    return pd.DataFrame(values, columns=names or [f"x{i}" for i in range(values.shape[1])])


class Switches(Node):
    """The chance of a switch from each of K modes to each other, as a logit against staying.

    Attributes:
        places: For each mode and each other, in order, where the intercept and the coefficients of
            the log-odds are in the vector.
    """

    places: Integer[AnyArray, "K others X"]

    def log_matrices(self, params: Any, x: Float[AnyArray, "U X"]) -> Float[AnyArray, "U K K"]:
        """Return the log of the matrix of switches, at each row of a 1 and then covariates."""
        xp = array_module(params)
        logits = (x[:, None, None] * params[self.places]).sum(-1).reshape(len(x), -1)
        count = len(self.places)
        elsewhere = ~np.eye(count, dtype=bool)
        logits = logits[:, elsewhere.cumsum().reshape(count, count) - 1] * elsewhere
        logits = logits - logits.real.max(-1, keepdims=True)
        return logits - xp.log(xp.exp(logits).sum(-1, keepdims=True))

    def chances(self, params: Any) -> Float[AnyArray, " pairs"]:
        """Return the chance of each switch in `places`, where all covariates are zero."""
        logs = self.log_matrices(params, np.eye(1, self.places.shape[-1]))[0]
        return array_module(params).exp(logs[~np.eye(len(logs), dtype=bool)])

    def intercepts(self, chances: Any) -> Float[AnyArray, "K others"]:
        """Return the log-odds against staying that give these `chances`. It inverts `chances`."""
        by_mode = chances.reshape(self.places.shape[:2])
        return array_module(chances).log(by_mode / (1 - by_mode.sum(1, keepdims=True)))

    def renumbered(self, params: np.ndarray, order: np.ndarray) -> np.ndarray:
        """Return the values for `places` after each mode i has taken the place of `order[i]`'s."""
        count = len(order)
        elsewhere = ~np.eye(count, dtype=bool)
        square = np.zeros((count, count, self.places.shape[-1]))
        square[elsewhere] = params[self.places].reshape(-1, square.shape[-1])
        return square[np.ix_(order, order)][elsewhere].reshape(self.places.shape)


class Lanes(Node):
    """Some decisions with their episodes laid end to end in L lanes of T steps.

    A step that was skipped in an episode keeps its place, since the mode may have switched there.

    Attributes:
        decision: The decision at each step, or 0 where there is none.
        is_seen: Whether there is one.
        starts: Whether an episode starts there, or the padding after a lane's last.
        episode: The episode to which each step belongs.
        x: The distinct rows of a 1 and then the covariates of a switch.
        pattern: The row of `x` for the switch into each step.
        step: The position of each decision in the flattened array [T, L].
    """

    decision: Integer[AnyArray, "T L"]
    is_seen: Bool[AnyArray, "T L"]
    starts: Bool[AnyArray, "T L"]
    episode: Integer[AnyArray, "T L"]
    x: Float[AnyArray, "U X"]
    pattern: Integer[AnyArray, "T L"]
    step: Integer[AnyArray, " decisions"]

    @classmethod
    def of(cls, demos: Demonstrations, by_state: pd.DataFrame) -> Self:
        """Lay out the decisions, given the covariates of a switch in each state."""
        seen = demos._episodes()[0]
        is_first = np.diff(seen.episode, prepend=-1) != 0
        if len(by_state.columns):
            _check_states_known(demos, is_first, len(by_state))
        time = seen.time - seen.time[is_first][seen.episode]
        lengths = time[np.roll(is_first, -1)].astype(np.int64) + 1
        lane, offset = _packed(lengths)
        shape = int(lengths.max()), int(lane.max()) + 1
        what = f"The modes of {lengths.sum():,} steps"
        remedy = "If the times have long gaps, make each stretch an episode of its own."
        memory.require(_BYTES_PER_STEP * float(shape[0]) * shape[1], what, remedy, host=True)
        step = (offset[seen.episode] + time) * shape[1] + lane[seen.episode]

        def laid_out(values: np.ndarray) -> np.ndarray:
            found = np.zeros(shape, bool if values.dtype == bool else np.int32)
            found.flat[step] = values
            return found

        x, pattern = np.ones((1, 1)), np.zeros(len(step), int)
        if len(by_state.columns):
            states, of_decision = np.unique(seen.state, return_inverse=True)
            rows = np.column_stack([np.ones(len(states)), by_state.to_numpy(float)[states]])
            x, of_state = np.unique(rows, axis=0, return_inverse=True)
            pattern = of_state.ravel()[of_decision]
        # What pads a lane is an episode of its own, or the last one's path would run on into it.
        starts = laid_out(is_first)
        filled = np.bincount(lane, lengths).astype(int)
        padded = np.flatnonzero(filled < shape[0])
        starts[filled[padded], padded] = True
        return cls(
            decision=laid_out(np.arange(len(step))),
            is_seen=laid_out(np.ones(len(step), bool)),
            starts=starts,
            episode=laid_out(seen.episode),
            x=x,
            pattern=laid_out(pattern),
            step=step.astype(np.int32),
        )

    def chain(self, switches: Switches, params: Any, initial: Float[AnyArray, "E K"]) -> ModeChain:
        """Return the law of the modes, given the chances of each episode's first, or of all's."""
        matrices = jnp.exp(switches.log_matrices(params, self.x))

        def by_step(rows: Any, index: Any) -> Any:
            return rows[0][..., None] if len(rows) == 1 else jnp.moveaxis(rows[index], 1, -1)

        return ModeChain(
            by_step(initial, self.episode), by_step(matrices, self.pattern), self.starts
        )

    def spread(self, rows: Float[AnyArray, "N K"], index: Integer[AnyArray, "T L"]) -> Any:
        """Return the row that `index` picks for each step, as [T, K, L], or 0 if it is unseen."""
        return jnp.where(self.is_seen[:, None], jnp.swapaxes(rows[index], 1, 2), 0)

    def gathered(self, values: Any) -> Any:
        """Return each decision's entries of an array [T, L] or [T, K, L]."""
        values = jnp.moveaxis(values, -1, 1)
        return values.reshape(-1, *values.shape[2:])[self.step]


def _check_states_known(demos: Demonstrations, is_first: np.ndarray, n_states: int) -> None:
    """Raise InputError unless every step's state is known, and is one of the world's own."""
    seen = demos._episodes()[0]
    faults = {
        "the step before this was not seen": ~is_first & (np.diff(seen.time, prepend=0) > 1),
        "this is between grid points": seen.state >= n_states,
    }
    for cause, is_faulty in faults.items():
        if is_faulty.any():
            raise InputError(
                f"{demos._place(is_faulty.argmax())}: {cause}, and a switch depends on the state. "
                "Pass switching=True."
            )


def _packed(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pack episodes into lanes as long as the longest, and return each one's lane and first step.

    They are taken from the longest to the shortest, so less than half of the lanes' room is unused.
    """
    lane, offset = np.zeros((2, len(lengths)), np.int64)
    room = int(lengths.max())
    current = used = 0
    for i in np.argsort(-lengths, kind="stable").tolist():
        if used + lengths[i] > room:
            current += 1
            used = 0
        lane[i], offset[i] = current, used
        used += lengths[i]
    return lane, offset
