"""Observed decisions, and the counts that are all a likelihood needs of them."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from irlnx.errors import InputError
from irlnx.model.labels import Labels, spelling
from irlnx.model.mdp import MDP
from irlnx.model.tables import Source, Table, read_table
from irlnx.pytree import Node, is_traced, static


class Decisions(Node):
    """One entry for each decision, an episode's together and in order. Nothing is padded."""

    episode: Any
    time: Any
    state: Any
    action: Any


class Demonstrations(Node):
    """Episodes of any lengths in one world. One that stops early is censored: its decisions count.

    Build them with `from_table`, `from_episodes`, `from_counts` or `irlnx.simulate`. Decisions are
    counted once, here, so the cost of a likelihood does not grow with the data.
    """

    _totals: Any
    _cells: Any
    _cell_counts: Any
    _decisions: Decisions | None
    _episodes: Labels | None = static()
    _states: Labels = static()
    _actions: Labels = static()
    _steps: int = static()

    @classmethod
    def from_table(
        cls,
        source: Source,
        mdp: MDP,
        episode: str = "episode",
        state: str = "state",
        action: str = "action",
        *,
        time: str | None = None,
        allow_impossible: bool = False,
    ) -> Self:
        """Decisions from a file or DataFrame, one to a row.

        Args:
            source: A path or a DataFrame.
            mdp: The world, whose labels the table uses.
            episode: The name of the column that tells episodes apart.
            state: The name of the column of states.
            action: The name of the column of actions.
            time: The name of a column that orders each episode's rows. By default they are taken in
                the table's order. Either way an episode's first row is its time 0.
            allow_impossible: Accept steps to which `mdp` gives probability zero.
        """
        table = read_table(source, [episode, state, action, *([time] if time else [])])
        codes, distinct = pd.factorize(table.cells(episode))
        merged, names = pd.factorize(pd.Index([spelling(name) for name in distinct]))
        episodes = merged[codes]
        order = _time_order(table, episodes, time)
        return cls._checked(
            mdp,
            episodes[order],
            mdp._states.find(table.cells(state), table.place)[order],
            mdp._actions.find(table.cells(action), table.place)[order],
            lambda i: table.place(order[i]),
            allow_impossible,
            distinct[np.unique(merged, return_index=True)[1]] if table.unit == "row" else names,
        )

    @classmethod
    def from_episodes(
        cls, episodes: Iterable[Iterable[Any]], mdp: MDP, *, allow_impossible: bool = False
    ) -> Self:
        """Decisions from a list of episodes, each a list of (state, action) labels.

        >>> from irlnx import envs
        >>> episodes = [[("s0", "buy"), ("s1", "home")], [("s0", "home")]]
        >>> Demonstrations.from_episodes(episodes, envs.gym().mdp)
        Demonstrations(3 decisions in 2 episodes)
        """
        try:
            rows = [(e, t, s, a) for e, x in enumerate(episodes) for t, (s, a) in enumerate(x)]
        except (TypeError, ValueError):
            raise InputError("Pass a list of episodes, each a list of (state, action).") from None
        if not rows:
            raise InputError("There are no data: pass episodes that are lists of (state, action).")
        episode, time, state, action = zip(*rows, strict=True)

        def place(i: Any) -> str:
            return f"Episode {episode[i]}, step {time[i]}"

        codes, names = pd.factorize(np.array(episode))
        found = mdp._states.find(state, place), mdp._actions.find(action, place)
        return cls._checked(mdp, codes, *found, place, allow_impossible, names)

    @classmethod
    def from_counts(cls, counts: Any, mdp: MDP) -> Self:
        """Decisions known only by their counts [T, S, A], which may be fractions.

        With a policy's `irlnx.occupancy` for counts, this is infinite data, weighted as one
        episode.
        """
        counts = np.asarray(counts, np.float64)
        if counts.shape[1:] != (mdp.n_states, mdp.n_actions):
            raise InputError(
                f"counts has shape {counts.shape}; it must be [T, {mdp.n_states}, {mdp.n_actions}]."
            )
        cells = np.argwhere(counts).T
        weights = counts[tuple(cells)]
        if not weights.size:
            raise InputError("There are no data: every count is zero.")

        def place(i: Any) -> str:
            return f"counts{cells[:, i].tolist()}"

        for bad in np.flatnonzero(~(np.isfinite(weights) & (weights > 0))):
            raise InputError(f"{place(bad)} is {weights[bad]:g}; counts are finite and at least 0.")
        _check_choices(mdp, cells[0], cells[1], cells[2], place)
        return cls._from_cells(mdp, cells, weights, None, None)

    @classmethod
    def _checked(
        cls,
        mdp: MDP,
        episode: np.ndarray,
        state: np.ndarray,
        action: np.ndarray,
        place: Callable[[Any], str],
        allow_impossible: bool,
        names: Iterable[Any] | None = None,
    ) -> Self:
        """From positions, with episodes numbered from 0 and each one's rows together."""
        lengths = np.bincount(episode)
        time = np.arange(len(episode)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        _check_choices(mdp, time, state, action, place)
        if not allow_impossible:
            _check_steps(mdp, time, state, action, place)
        shape = (lengths.max(), mdp.n_states, mdp.n_actions)
        codes, distinct = pd.factorize(
            np.ravel_multi_index((time, state, action), shape), sort=True
        )
        return cls._from_cells(
            mdp,
            np.array(np.unravel_index(distinct, shape)),
            np.bincount(codes).astype(np.float64),
            Decisions(*(x.astype(np.int32) for x in (episode, time, state, action))),
            Labels("episode", names, len(lengths)),
        )

    @classmethod
    def _from_cells(
        cls,
        mdp: MDP,
        cells: np.ndarray,
        counts: np.ndarray,
        decisions: Decisions | None,
        episodes: Labels | None,
    ) -> Self:
        totals = np.zeros((mdp.n_states, mdp.n_actions))
        np.add.at(totals, tuple(cells[1:]), counts)
        steps = int(cells[0].max()) + 1
        cells = cells.astype(np.int32)
        return cls(totals, cells, counts, decisions, episodes, mdp._states, mdp._actions, steps)

    @property
    def n_decisions(self) -> float:
        """How many decisions there are: an int, unless counts were fractions."""
        total = float(self._totals.sum())
        return int(total) if total.is_integer() else total

    @property
    def n_episodes(self) -> int | None:
        """How many episodes there are, or None if only counts are known."""
        return None if self._episodes is None else len(self._episodes)

    def counts(self, steps: int | None = None) -> Any:
        """How often each action was taken in each state, [S, A]; or by time, [steps, S, A]."""
        if steps is None:
            return self._totals
        self._check_length(steps)
        shape = (steps, *self._totals.shape)
        if is_traced(self._cells):
            empty = jnp.zeros(shape, self._cell_counts.dtype)
            return empty.at[tuple(self._cells)].set(self._cell_counts, unique_indices=True)
        dense = np.zeros(shape)
        dense[tuple(self._cells)] = self._cell_counts
        return dense

    def _table(self, steps: int | None, dtype: Any) -> Any:
        """`counts` in the kernels' layout, [(T,) A, S], copied to the device once."""
        if is_traced(self._cells):
            return jnp.swapaxes(self.counts(steps), -1, -2).astype(dtype)
        placed = vars(self).setdefault("_placed", {})
        if (steps, dtype) not in placed:
            with jax.ensure_compile_time_eval():
                placed[steps, dtype] = jnp.asarray(np.swapaxes(self.counts(steps), -1, -2), dtype)
        return placed[steps, dtype]

    def to_frame(self) -> pd.DataFrame:
        """The decisions with their labels, as `from_table` takes them."""
        if self._decisions is None or self._episodes is None:
            raise InputError("These demonstrations are counts, with no episodes; use .counts().")
        return pd.DataFrame(
            {
                "episode": self._episodes.index[self._decisions.episode],
                "time": self._decisions.time,
                "state": self._states.index[self._decisions.state],
                "action": self._actions.index[self._decisions.action],
            }
        )

    def _check_length(self, steps: int) -> None:
        if steps < self._steps:
            raise InputError(
                f"The longest episode has {self._steps} decisions, but this world allows {steps}. "
                "Raise the horizon, or split the episode."
            )

    def _check_world(self, mdp: MDP) -> None:
        """Refuse a world in which these decisions mean something else, or could not be made."""
        if (self._states, self._actions) != (mdp._states, mdp._actions):
            raise InputError(
                "The demonstrations were built for a world with other states or actions. Build "
                "them again with Demonstrations.from_table(demos.to_frame(), mdp)."
            )
        if not is_traced((self._totals, mdp.available)):
            for state, action in np.argwhere(np.asarray(self._totals > 0) & ~mdp.available):
                raise InputError(
                    f"The demonstrations include {mdp._name(state, action)}, which is unavailable "
                    "in this world. Use the world that they were built for."
                )

    def __repr__(self) -> str:
        if is_traced(self._totals):
            return "Demonstrations(traced)"
        episodes = "" if self.n_episodes is None else f" in {self.n_episodes:,} episodes"
        return f"Demonstrations({self.n_decisions:,.10g} decisions{episodes})"


def _time_order(table: Table, episodes: np.ndarray, column: str | None) -> np.ndarray:
    """The rows in order of episode, then of time."""
    if column is None:
        return np.argsort(episodes, kind="stable")
    cells = table.cells(column)
    dated = pd.api.types.is_datetime64_any_dtype(cells)
    times = pd.factorize(cells if dated else table.numbers(column), sort=True)[0]
    key = episodes * (times.max() + 1) + times
    order = np.argsort(key, kind="stable")
    for i in np.flatnonzero(np.diff(key[order]) == 0):
        raise InputError(
            f"{table.place(order[i + 1])} has the same episode and {column!r} as "
            f"{table.place(order[i])}. Drop one, or give each decision its own time."
        )
    return order


def _check_choices(
    mdp: MDP, time: np.ndarray, state: np.ndarray, action: np.ndarray, place: Callable[[Any], str]
) -> None:
    for i in np.flatnonzero(~np.asarray(mdp.available)[state, action]):
        where = mdp._states.name(state[i])
        if mdp.terminal[state[i]]:
            raise InputError(f"{place(i)}: {where} is terminal and has no decision. Drop the row.")
        options = mdp.actions[np.asarray(mdp.available[state[i]])].tolist()
        raise InputError(
            f"{place(i)}: {mdp._actions.name(action[i])} is unavailable in {where}, which has "
            f"{options}. Correct the row, or the world."
        )
    for i in np.flatnonzero(time >= (mdp.horizon or np.inf)):
        raise InputError(
            f"{place(i)}: the episode is longer than the horizon of {mdp.horizon} decisions. "
            "Raise the horizon, or split the episode."
        )


def _check_steps(
    mdp: MDP, time: np.ndarray, state: np.ndarray, action: np.ndarray, place: Callable[[Any], str]
) -> None:
    steps = (state[:-1].astype(np.int64) * mdp.n_actions + action[:-1]) * mdp.n_states + state[1:]
    possible = np.asarray(mdp._pair, np.int64) * mdp.n_states + np.asarray(mdp._target)
    for i in np.flatnonzero((time[1:] > 0) & ~pd.Index(steps).isin(possible)):
        raise InputError(
            f"{place(i + 1)}: the step from {mdp._name(state[i], action[i])} to "
            f"{mdp._states.name(state[i + 1])} has probability zero. Check the order of the rows "
            "and the transitions, or pass allow_impossible=True."
        )
