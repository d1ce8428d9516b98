"""Observed decisions, and their counts by time, state and action, which a likelihood reads."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Float, Integer

from irlnx import memory
from irlnx.data import hidden, trips
from irlnx.data.episodes import check_choices, check_hidden_steps, check_steps, nan_if_impossible
from irlnx.data.grouping import Grouped, observation_weights
from irlnx.data.hidden import HIDDEN
from irlnx.data.states import last_time, read_following, read_states, state_columns
from irlnx.data.trajectories import episodes_in
from irlnx.errors import InputError
from irlnx.pytree import AnyArray, Node, array_module, is_traced, member, static
from irlnx.tables import continuous
from irlnx.tables.episodes import EpisodeLabels, Place, read_log
from irlnx.tables.labels import Labels
from irlnx.tables.reader import Source
from irlnx.tables.table import NoColumnError
from irlnx.tables.times import Timing
from irlnx.tables.variable_labels import united

if TYPE_CHECKING:
    from irlnx.worlds import MDP, World


class Decisions(Node):
    """Flat arrays with the episode, time, state and action of each decision, all as indices.

    An episode's decisions are adjacent and in order of time. Nothing is padded.

    Attributes:
        action: Each decision's action, or `HIDDEN`. Where it is hidden the next state is known.
        goal: Each decision's goal, as a position among the values of `goal_variable`; or None.
        following: The state to which each decision led, if that is recorded apart from the next
            decision, and otherwise -1. It is None if no decision has such a record.
        values: Each decision's action if that is continuous, and `action` is then 0; or None.
    """

    episode: Integer[AnyArray, " decisions"]
    time: Integer[AnyArray, " decisions"]
    state: Integer[AnyArray, " decisions"]
    action: Integer[AnyArray, " decisions"]
    goal: Any = None
    following: Integer[AnyArray, " decisions"] | None = None
    goal_variable: Any = static(default="state")
    values: Float[AnyArray, "decisions M"] | Any = None

    def next_states(self) -> np.ndarray:
        """Return the state to which each decision led, or -1 where that was not seen."""
        found = np.full(len(self.state), -1) if self.following is None else np.array(self.following)
        is_followed = (np.diff(self.episode) == 0) & (np.diff(self.time) == 1)
        found[:-1][is_followed] = self.state[1:][is_followed]
        return found


class Demonstrations(Grouped, Node):
    """Observed episodes of decisions in one world, to which a reward and an agent are fitted.

    Episodes may have any lengths. One that stops early is censored, and its decisions still count.

    Build them with a `from_` method or `irlnx.simulate`. Decisions are counted once, here, so the
    cost of a likelihood does not grow with the data.

    Indexing picks episodes by position: `demos[:100]`, `demos[[3, 1, 4]]` or `demos[mask]`.
    """

    _totals: Float[AnyArray, "S A"]
    _cells: Integer[AnyArray, "3 cells"] | None  # None for traced counts, which are [T, S, A].
    _cell_counts: Float[AnyArray, "*cells"]
    _decisions: Decisions | None
    _episode_labels: EpisodeLabels | None = static()
    _states: Labels = static()
    _actions: Labels = static()
    _steps: int = static()
    _has_hidden: bool = static(default=False)  # Whether the action of some decision was not seen.
    _is_choices: ClassVar[bool] = True

    @classmethod
    def from_table(
        cls,
        source: Source,
        mdp: MDP,
        episode: str = "episode",
        state: str | Mapping[str, str] = "state",
        action: str | Iterable[str] | None = "action",
        *,
        time: str | bool | None = None,
        time_origin: int | str | None = None,
        subject: str | None = None,
        weight: str | None = None,
        goal: str | Mapping[str, str] | None = None,
        next_state: bool = False,
        hidden_actions: bool = False,
        skip_missing: bool = False,
        allow_impossible: bool = False,
    ) -> Self:
        """Read demonstrations from a file or DataFrame that has a row for each decision.

        Args:
            source: A path or a DataFrame.
            mdp: The world, whose labels the table uses.
            episode: The name of the column that tells episodes apart. If there is none, a column
                such as `done` may mark where each ends.
            state: The name of the column of states. A world with variables reads a column for each,
                under its own name or the one that a dict such as `{"school": "educ"}` gives.
            action: The name of the column of actions, or None if all are hidden. Continuous actions
                of several dimensions have a list of columns.
            time: The name of a column that orders each episode's rows, by default `time` if there
                is one; or False for the table's order. If it numbers the steps, gaps are kept.
            time_origin: The number in that column that is the world's time 0, or `"episode"` for
                each episode's first. `docs/reference/data.md` has the default.
            subject: The name of the column that says who decided; by default `subject`, if there
                is one. Each subject may number their episodes afresh.
            weight: The name of a column with each episode's sampling weight, such as the inverse
                of its subject's chance of being surveyed. Only their ratios matter.
            goal: The name of a column with the state that each episode is heading for. The episode
                is planned in `mdp.with_goal` of it. In a world with several variables it is a dict,
                such as `{"node": "destination"}`.
            next_state: Whether to read where each episode's last decision led, from a column
                `next_state` or one such as `next_stock` for each variable. They are read in any
                case if actions are hidden, or the world has unknowns.
            hidden_actions: Whether a row whose action is empty or NA is a decision all the same.
                What counts is then the chance of the next row's state, summed over the actions.
            skip_missing: Skip rows whose action is empty or NA. The others keep their times.
            allow_impossible: Accept steps to which `mdp` gives probability zero.

        >>> rows = pd.DataFrame({"person": "a", "state": ["s0", "s1"], "action": ["buy", "home"]})
        >>> Demonstrations.from_table(rows, irlnx.envs.gym().mdp, episode="person").n_episodes
        1
        """
        mdp._check_tabular("Demonstrations.from_table")
        columns = state_columns(mdp, state)
        variable, goal = ("state", None) if goal is None else trips.goal_column(mdp, goal)
        if goal is None and mdp._structure.has_dead_ends:
            raise InputError(
                "This world has dead_ends=True, so each episode needs a goal, or it would be free "
                "to stop in any dead end. Pass goal= with the column of goals, or use "
                "mdp.with_goal(goal). If those states do end episodes, list them in terminal=."
            )
        may_hide = hidden_actions or action is None
        if may_hide or goal is not None:
            mdp._check_discrete("Reading hidden actions or goals")
        entries = continuous.action_columns(mdp._box, action)
        if may_hide and skip_missing:
            raise InputError(
                "A row with no action is either skipped or hidden. Drop skip_missing=."
            )
        # After a hidden action, a row may be the state that follows the last decision.
        limits = (x and x + may_hide for x in (last_time(mdp), mdp.depth))
        named = list(columns.values()) if mdp._states.has_variables else columns["state"]
        timing = Timing(time, time_origin, *limits)
        try:
            log = read_log(source, episode, named, entries, subject, timing, weight, goal)
        except NoColumnError as error:
            if error.column != action or mdp._box is not None:
                raise
            raise InputError(f"{error} If no action was seen, pass action=None.") from None
        if may_hide:
            hidden.check_last_step(log, mdp)
        elif mdp._box is None:
            log = log.only(log.answered(entries[0], mdp.actions, skip_missing, may_be_hidden=True))
        else:
            log = log.only(log.answered(entries[0], (), skip_missing))
        labels, states = read_states(log, mdp, columns, may_hide)
        if mdp._box is None:
            actions = hidden.read_actions(log, mdp, next(iter(entries), None), may_hide)
        else:
            actions = np.stack([log.table.numbers(name) for name in entries], 1)
            actions = continuous.in_box(mdp._box, actions, log.table.place)
        following = None
        if next_state or may_hide or mdp._unknown is not None:
            labels, following = read_following(log, mdp, labels, columns, next_state)
        if may_hide:
            goals = None if goal is None else (variable, trips.read_goals(log, mdp, variable, goal))
            kept, following = hidden.outcomes(log, mdp, states, actions, following, goals)
            log, states, actions = log.only(kept), states[kept], actions[kept]
            following = following[kept]
        return cls._checked(
            mdp._including(labels),
            log.episode,
            states,
            actions,
            log.table.place,
            allow_impossible,
            log.owners,
            log.time,
            goal=None if goal is None else trips.read_goals(log, mdp, variable, goal),
            following=following,
            goal_variable=variable,
        )

    @classmethod
    def from_episodes(
        cls, episodes: Iterable[Iterable[Any]], mdp: MDP, *, allow_impossible: bool = False
    ) -> Self:
        """Build demonstrations from lists of (state, action) pairs, given by their labels.

        Args:
            episodes: For each episode, its (state, action) pairs in order, with None for a step
                that was not observed.
            mdp: The world.
            allow_impossible: Accept steps to which the world gives probability zero.

        >>> from irlnx import envs
        >>> episodes = [[("s0", "buy"), ("s1", "home")], [("s0", "home")]]
        >>> Demonstrations.from_episodes(episodes, envs.gym().mdp)
        Demonstrations(3 decisions in 2 episodes)
        """
        mdp._check_tabular("Demonstrations.from_episodes")
        mdp._check_discrete("Unlike from_table, Demonstrations.from_episodes")
        rows = []
        try:
            for number, pairs in enumerate(episodes):
                for step, pair in enumerate(pairs):
                    if pair is not None:
                        state, action = pair
                        rows.append((number, step, state, action))
        except (TypeError, ValueError):
            raise InputError("Pass a list of episodes, each a list of (state, action).") from None
        if not rows:
            raise InputError("There are no data: pass episodes that are lists of (state, action).")
        episode, time, state, action = zip(*rows, strict=True)

        def place(i: Any) -> str:
            return f"Episode {episode[i]}, step {time[i]}"

        codes, names = pd.factorize(np.array(episode))
        states, actions = mdp._states.find(state, place), mdp._actions.find(action, place)
        owners, times = EpisodeLabels(pd.Index(names)), np.array(time)
        return cls._checked(mdp, codes, states, actions, place, allow_impossible, owners, times)

    @classmethod
    def from_trajectories(
        cls, trajectories: Any, mdp: MDP, *, allow_impossible: bool = False
    ) -> Self:
        """Build demonstrations from trajectories in the formats of imitation, Minari and the like.

        Args:
            trajectories: Objects or dicts with `obs` and `acts`, or `observations` and `actions`;
                or one such, as imitation's `Transitions`. Both hold positions in `mdp.states` and
                `mdp.actions`, or one-hot rows. Marks such as `dones` split them into episodes.
            mdp: The world.
            allow_impossible: Accept steps to which the world gives probability zero.

        >>> gym = irlnx.envs.gym()
        >>> seen = Demonstrations.from_trajectories([{"obs": [0, 1], "acts": [0]}], gym.mdp)
        >>> seen.to_frame()["action"].tolist()
        ['buy']
        """
        mdp._check_tabular("Demonstrations.from_trajectories")
        mdp._check_discrete("Unlike from_table, Demonstrations.from_trajectories")
        found = list(episodes_in(trajectories, mdp))
        episodes = (zip(mdp.states[s], mdp.actions[a], strict=True) for s, a in found)
        return cls.from_episodes(list(episodes), mdp, allow_impossible=allow_impossible)

    @classmethod
    def from_counts(cls, counts: Any, mdp: MDP) -> Self:
        """Build demonstrations from how often each action was taken, by time and state.

        The result has no episodes, so it cannot be indexed or resampled.

        Args:
            counts: [T, S, A], and they may be fractions. A policy's `irlnx.occupancy` stands for
                infinite data, weighted as one episode. They may be traced, so that one compiled
                loss serves every data set. Those that would be refused then give NaN.
            mdp: The world.

        >>> policy = irlnx.policy(task.mdp, task.reward, agent)
        >>> ideal = Demonstrations.from_counts(irlnx.occupancy(task.mdp, policy), task.mdp)
        >>> ideal.n_episodes is None
        True
        """
        mdp._check_tabular("Demonstrations.from_counts")
        mdp._check_discrete("Unlike from_table, Demonstrations.from_counts")
        counts = mdp._aligned(counts)
        if counts.shape[1:] != (mdp.n_states, mdp.n_actions):
            raise InputError(
                f"counts has shape {counts.shape}; it must be [T, {mdp.n_states}, {mdp.n_actions}]."
            )
        if is_traced((counts, mdp.available)):
            counts = nan_if_impossible(mdp, counts)
            labels = mdp._states, mdp._actions
            return cls(counts.sum(0), None, counts, None, None, *labels, len(counts))
        counts = np.asarray(counts, np.float64)
        cells = np.argwhere(counts).T
        weights = counts[tuple(cells)]
        if not weights.size:
            raise InputError("There are no data: every count is zero.")

        def place(i: Any) -> str:
            return f"counts{cells[:, i].tolist()}"

        valid = np.isfinite(weights) & (weights > 0)
        if not valid.all():
            bad = valid.argmin()
            raise InputError(f"{place(bad)} is {weights[bad]:g}; counts are finite and at least 0.")
        check_choices(mdp, cells[0], cells[1], cells[2], place)
        return cls._from_cells(mdp._states, mdp._actions, cells, weights)

    @classmethod
    def _checked(
        cls,
        mdp: MDP,
        episode: np.ndarray,
        state: np.ndarray,
        action: np.ndarray,
        place: Place,
        allow_impossible: bool,
        owners: EpisodeLabels | None = None,
        time: Any = None,
        goal: Any = None,
        following: Any = None,
        goal_variable: str = "state",
    ) -> Self:
        """Build demonstrations from arrays of indices, or raise InputError if `mdp` rules them out.

        Args:
            mdp: The world.
            episode: Each decision's episode, numbered from 0. An episode's decisions are adjacent.
            state: The index of each decision's state.
            action: The index of each decision's action. A continuous one is the index of a node,
                or else a row of numbers.
            place: From a decision's index to where it is in the user's data, for error messages.
            allow_impossible: Accept steps to which the world gives probability zero.
            owners: The episodes' labels, subjects and weights. By default they are only numbered.
            time: Each decision's time. By default it is 0, 1, 2, ... within each episode.
            goal: As `Decisions` has it.
            following: As `Decisions` has it.
            goal_variable: As `Decisions` has it.
        """
        lengths = np.bincount(episode)
        if mdp._times is not None:
            time = mdp._times[state]
        elif time is None:
            time = np.arange(len(episode)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        actions, values = mdp._actions.of_decisions, None
        if isinstance(actions, continuous.TakenAction):
            values = action if action.ndim == 2 else mdp._box.nodes[action]
            actions = actions.seen_in(values) if action.ndim == 2 else actions
            action = np.zeros_like(state)
        check_choices(mdp, time, state, action, place)
        decisions = Decisions(episode, time, state, action, goal, following, goal_variable)
        decisions = jax.tree.map(lambda x: x.astype(np.int32), decisions)._with(values=values)
        if not allow_impossible and values is None:
            check_steps(mdp, decisions, place)
        check_hidden_steps(mdp, decisions, place)
        if goal is not None:
            trips.check_on_the_way(mdp, decisions, place)
        owners = owners or EpisodeLabels(pd.RangeIndex(len(lengths)))
        return cls._counted(mdp._states, actions, decisions, owners)

    @classmethod
    def _counted(
        cls, states: Labels, actions: Labels, seen: Decisions, owners: EpisodeLabels
    ) -> Self:
        """Build demonstrations from the decisions `seen`, counting them by time, state and action.

        Nothing is checked. `states` and `actions` are the world's labels, and `owners` has the
        episodes' labels, subjects and any sampling weights, by which the counts are weighted.
        """
        flat = (seen.time.astype(np.int64) * len(states) + seen.state) * len(actions) + seen.action
        weights = observation_weights(seen.episode, owners)
        if (is_hidden := seen.action == HIDDEN).any():
            flat, weights = flat[~is_hidden], None if weights is None else weights[~is_hidden]
        if flat.max(initial=0) < 4 * len(flat):
            counts = np.bincount(flat, weights)
            distinct, counts = np.flatnonzero(counts), counts[counts > 0]
        else:
            distinct, cell = np.unique(flat, return_inverse=True)
            counts = np.bincount(cell, weights)
        cells = np.unravel_index(distinct, (seen.time.max() + 1, len(states), len(actions)))
        return cls._from_cells(states, actions, np.array(cells), counts.astype(float), seen, owners)

    @classmethod
    def _from_cells(
        cls,
        states: Labels,
        actions: Labels,
        cells: np.ndarray,
        counts: np.ndarray,
        decisions: Decisions | None = None,
        owners: EpisodeLabels | None = None,
    ) -> Self:
        """Build demonstrations from sparse counts, without checking them.

        Args:
            states: The labels of the world's states.
            actions: The labels of its actions.
            cells: The distinct (time, state, action) indices that were observed, as columns [3, n].
            counts: How often each was observed, [n].
            decisions: The individual decisions, or None if only their counts are known.
            owners: The episodes' labels, subjects and weights, if the decisions are known.
        """
        totals = np.zeros((len(states), len(actions)))
        np.add.at(totals, tuple(cells[1:]), counts)
        steps = int((cells[0] if decisions is None else decisions.time).max()) + 1
        has_hidden = decisions is not None and bool((decisions.action == HIDDEN).any())
        fields = decisions, owners, states, actions, steps, has_hidden
        return cls(totals, cells.astype(np.int32), counts, *fields)

    @property
    def n_decisions(self) -> float:
        """The total number of decisions. It is an int, unless fractional counts were given."""
        if self._decisions is not None:
            return len(self._decisions.episode)
        total = float(self._totals.sum())
        return int(total) if total.is_integer() else total

    @property
    def _episode_of(self) -> Integer[np.ndarray, " decisions"]:
        """The index of the episode to which each decision belongs."""
        return self._episodes()[0].episode

    @property
    def _observed(self) -> Any:
        """The count of each action in each state, [S, A], and any hidden or continuous ones."""
        if self._actions.box is not None:
            return self._totals, np.sort(self._episodes()[0].values, 0)
        if not self._has_hidden:
            return self._totals
        seen = self._episodes()[0]
        moves = seen.state.astype(np.int64) * len(self._states) + seen.next_states()
        return self._totals, np.sort(moves[seen.action == HIDDEN])

    @property
    def _visits(self) -> Self:
        return self

    @property
    def _visited(self) -> np.ndarray:
        """A mask [S] of the states in which some decision was made."""
        if self._decisions is None:
            return self._totals.any(1)
        return np.bincount(self._decisions.state, minlength=len(self._states)) > 0

    @property
    def _has_goals(self) -> bool:
        """Whether each episode has a goal."""
        return self._decisions is not None and self._decisions.goal is not None

    def _place(self, decision: Any) -> str:
        """Return text such as "Episode 7, time 2" for a decision's index, to use in a message."""
        seen, owners = self._episodes()
        (label,) = owners.names[[seen.episode[decision]]].tolist()
        return f"Episode {label!r}, time {seen.time[decision]}"

    def _episodes(self) -> tuple[Decisions, EpisodeLabels]:
        """Return the decisions and the episodes' labels. Raise InputError if only counts exist."""
        labels = self._labels()
        assert self._decisions is not None
        return self._decisions, labels

    def __getitem__(self, episodes: Any) -> Self:
        """Return the episodes that an index, a slice, a list of indices or a mask selects."""
        seen, owners = self._episodes()
        at = np.atleast_1d(np.arange(len(owners))[episodes])
        if at.ndim > 1 or not at.size:
            raise InputError(f"Pick a list of at least one of the {len(owners):,} episodes.")
        starts, ends = np.searchsorted(seen.episode, [at, at + 1])
        lengths = ends - starts
        rows = np.repeat(starts - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum())
        seen = member(seen, rows)._with(episode=np.arange(len(at), dtype=np.int32).repeat(lengths))
        return self._counted(self._states, self._actions, seen, owners.only(at).distinct())

    @classmethod
    def concatenate(cls, parts: Iterable["Demonstrations"]) -> Self:
        """Join several `Demonstrations` of one world, with their episodes one after another.

        Subjects with the same label in different parts are one subject. If two episodes would get
        one label, all are numbered afresh. If any part has only counts, so has the result.

        Args:
            parts: The demonstrations to join, in order.

        >>> from irlnx import envs
        >>> episodes = [[("s0", "buy")], [("s0", "home")]]
        >>> demos = Demonstrations.from_episodes(episodes, envs.gym().mdp)
        >>> Demonstrations.concatenate([demos, demos[:1]]).to_frame().action.tolist()
        ['buy', 'home', 'buy']
        """
        parts = list(parts)
        if not parts or not all(isinstance(part, Demonstrations) for part in parts):
            raise InputError("concatenate takes a list of at least one Demonstrations.")
        parts = cls._in_common(parts)
        labels = parts[0]._states, parts[0]._actions
        for i, part in enumerate(parts):
            if (part._states, part._actions) != labels:
                raise InputError(
                    f"Part {i} has other states or actions than part 0. Build all for one world."
                )
        if any(part.n_episodes is None for part in parts):
            if any(part._has_goals for part in parts):
                raise InputError("Counts have no goals, so they cannot be joined with these trips.")
            counts: Any = sum(part.counts(max(x._steps for x in parts)) for part in parts)
            if is_traced(counts):
                raise InputError("Traced counts are arrays: add them before from_counts.")
            counts = np.asarray(counts, np.float64)
            cells = np.argwhere(counts).T
            return cls._from_cells(*labels, cells, counts[tuple(cells)])
        return cls._joined(parts, EpisodeLabels.joined([part._episodes()[1] for part in parts]))

    @classmethod
    def _in_common(cls, parts: list["Demonstrations"]) -> list["Demonstrations"]:
        """Give demonstrations of one world the same states, including those between grid points."""
        on_grid = parts[0]._states.on_grid
        if all(x._states is x._states.on_grid for x in parts):
            return parts
        if any(x._states.on_grid != on_grid or x._decisions is None for x in parts):
            return parts
        states, shifts = united([x._states for x in parts])

        def moved(part: Demonstrations, shift: int) -> Demonstrations:
            seen, owners = part._episodes()
            state, following = jax.tree.map(
                lambda x: np.where(x >= len(on_grid), x + shift, x), (seen.state, seen.following)
            )
            seen = seen._with(state=state, following=following)
            return cls._counted(states, part._actions, seen, owners)

        return list(map(moved, parts, shifts))

    @classmethod
    def _joined(cls, parts: Sequence["Demonstrations"], owners: EpisodeLabels) -> Self:
        """Join the episodes of `parts` in order, unchecked, and give them the labels `owners`."""
        seen, each_owners = zip(*(part._episodes() for part in parts), strict=True)
        sizes = np.array(list(map(len, each_owners)), np.int32)
        firsts = np.cumsum(sizes, dtype=np.int32) - sizes
        shifted = [x._with(episode=x.episode + n) for x, n in zip(seen, firsts, strict=True)]
        if len({(x.goal is None, x.goal_variable) for x in seen}) > 1:
            raise InputError(
                "Some of these demonstrations have goals, and some have none or another kind. Fit "
                "them as a list, as in irlnx.fit(mdp, [one, other], ...)."
            )
        if any(x.following is not None for x in seen):
            shifted = [
                x._with(
                    following=x.following if x.following is not None else np.full_like(x.state, -1)
                )
                for x in shifted
            ]
        whole = jax.tree.map(lambda *x: np.concatenate(x), *shifted)
        actions = parts[0]._actions
        if isinstance(actions, continuous.TakenAction) and any(
            part._actions.box.clipped != actions.box.clipped for part in parts
        ):
            actions = actions.seen_in(whole.values)
        return cls._counted(parts[0]._states, actions, whole, owners)

    def counts(self, steps: int | None = None) -> Any:
        """Return how often each action was taken in each state, [S, A]; or by time, [steps, S, A].

        `steps`, if given, must cover the longest episode. With sampling weights a decision counts
        for its weight, scaled to be 1 on average.

        Args:
            steps: How many times to count apart. By default all are added up.

        >>> demos.counts().shape == task.mdp.available.shape
        True
        """
        if self._has_hidden:
            raise InputError(
                "Some of these actions are hidden, so they have no counts. A fit's .predict() "
                "gives the chance of each."
            )
        if self._actions.box is not None:
            raise InputError("Continuous actions have no counts. .to_frame() has each of them.")
        if steps is None:
            return self._totals
        self._check_length(steps)
        shape = (steps, *self._totals.shape)
        what = f"The counts of {steps:,} steps"
        memory.require(8.0 * steps * self._totals.size, what, "Shorten the horizon.", host=True)
        if self._cells is None:
            padding = ((0, steps - self._steps), (0, 0), (0, 0))
            return array_module(self._cell_counts).pad(self._cell_counts, padding)
        if is_traced(self._cells):
            empty = jnp.zeros(shape, self._cell_counts.dtype)
            return empty.at[tuple(self._cells)].set(self._cell_counts, unique_indices=True)
        dense = np.zeros(shape)
        dense[tuple(self._cells)] = self._cell_counts
        return dense

    def _table(self, steps: int | None, dtype: Any) -> Any:
        """Return how often each action was taken in each state, as a JAX array with states last.

        The shape is [steps, A, S], or [A, S] summed over time if `steps` is None. The array has
        this `dtype` and is cached, so it is copied to the device only once.
        """
        if is_traced(self._totals):
            return jnp.swapaxes(self.counts(steps), -1, -2).astype(dtype)
        placed = vars(self).setdefault("_placed", {})
        if (steps, dtype) not in placed:
            with jax.ensure_compile_time_eval():
                placed[steps, dtype] = jnp.asarray(np.swapaxes(self.counts(steps), -1, -2), dtype)
        return placed[steps, dtype]

    def to_frame(self) -> pd.DataFrame:
        """Return a DataFrame with a labelled row for each decision, which `from_table` can read.

        Any sampling weights are in a column that `weight="weight"` reads, and any goals in one that
        `goal="goal"` reads. A world with variables has their columns in place of `state`. A hidden
        action is None, which `hidden_actions=True` reads.

        >>> demos.to_frame().columns.tolist()
        ['subject', 'episode', 'time', 'state', 'action']
        """
        seen, owners = self._episodes()
        columns = {"time": seen.time} | self._states.columns(seen.state)
        if isinstance(self._actions, continuous.TakenAction):
            columns |= dict(zip(self._actions.entries, seen.values.T, strict=True))
        else:
            columns["action"] = self._actions.index[seen.action]
        if self._has_hidden:
            columns["action"] = columns["action"].astype(object).where(seen.action != HIDDEN, None)
        for name, values in (("goal", seen.goal), ("weight", owners.weights)):
            if values is not None and name in columns:
                raise InputError(
                    f"The table needs a column {name!r} for each episode's {name}, and the world "
                    "has a variable of that name. Rename the variable."
                )
        if seen.goal is not None:
            columns["goal"] = self._states.having(seen.goal_variable)[0].index[seen.goal]
        if seen.following is not None:
            following = seen.next_states()
            for name, values in self._states.columns(np.where(following < 0, 0, following)).items():
                if name != "time":
                    columns[f"next_{name}"] = pd.Series(values).where(following >= 0)
        frame = owners.frame(seen.episode).assign(**columns)
        if owners.weights is None:
            return frame
        return frame.assign(weight=owners.weights[seen.episode])

    def _check_length(self, steps: int) -> None:
        """Raise InputError if any episode is longer than a horizon of `steps` decisions."""
        if steps < self._steps:
            raise InputError(
                f"The longest episode has {self._steps} decisions, but this world allows {steps}. "
                "Raise the horizon, or split the episode."
            )

    def _check_world(self, mdp: World) -> None:
        """Raise InputError unless these demonstrations can be used in the world `mdp`.

        The world must have the same labels of states and actions, and offer every action taken.
        """
        is_ours = self._states == mdp._states or self._states.on_grid == mdp._states
        if not is_ours or self._actions != mdp._actions.of_decisions:
            if not mdp._is_tabular:
                raise InputError(
                    "These are not this world's demonstrations. Pass world.demos, or some of its "
                    "episodes, as in world.demos[:100]. For other observations, call "
                    "result.policy(obs) or result.reward(obs)."
                )
            raise InputError(
                "The demonstrations were built for a world with other states or actions. Build "
                "them again with Demonstrations.from_table(demos.to_frame(), mdp), or for a "
                "product with a machine, with its lift."
                + (" Pass weight='weight' to keep their weights." if self._weighted else "")
            )
        if (self._has_goals or self._has_hidden) and is_traced((self._totals, mdp.available)):
            raise InputError(
                "Goals and hidden actions are laid out before tracing. Close over the world and "
                "the demonstrations rather than passing them as arguments to jit."
            )
        if self._states is not self._states.on_grid and is_traced(mdp.available):
            raise InputError(
                "Decisions between grid points are laid out before tracing. Close over the world "
                "rather than passing it as an argument to jit."
            )
        if not is_traced((self._totals, mdp.available)):
            offered = mdp.available[:, : len(self._actions)]
            unavailable = np.asarray(self._totals > 0)[: mdp.n_states] & ~offered
            if unavailable.any():
                state, action = np.argwhere(unavailable)[0]
                raise InputError(
                    f"The demonstrations include {mdp._name(state, action)}, which is unavailable "
                    "in this world. Use the world that they were built for."
                )

    def __repr__(self) -> str:
        if is_traced(self._totals):
            return "Demonstrations(traced)"
        episodes = "" if self.n_episodes is None else f" in {self.n_episodes:,} episodes"
        subjects = "" if self.subjects is None else f" by {len(self.subjects):,} subjects"
        return f"Demonstrations({self.n_decisions:,.10g} decisions{episodes}{subjects})"
