"""A world with vector observations, known only through logged transitions."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable
from typing import Any, Self

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float

from irlnx.data.demonstrations import Decisions, Demonstrations
from irlnx.errors import InputError, check_count
from irlnx.pytree import array_module, as_floats, each_channel, is_traced
from irlnx.tables.continuous import NodeLabels, TakenAction, entry_names
from irlnx.tables.episodes import EpisodeLabels, read_log
from irlnx.tables.labels import Labels, labels_from
from irlnx.tables.reader import Source
from irlnx.tables.times import Timing
from irlnx.worlds.base import World
from irlnx.worlds.sampled import actions as action_readers
from irlnx.worlds.sampled import bases, functions, outcomes, screening, selection, transitions
from irlnx.worlds.sampled.anchors import Anchors
from irlnx.worlds.sampled.ridge import Ridge, Variations, regress
from irlnx.worlds.sampled.transitions import Transitions

_MOST_RESIDUALS = 100_000
"""Transitions from whose residuals the variance of the regression is worked out."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SampledWorld(World):
    """A world with vector observations, known only from logged transitions.

    Build one with a `from_` method. It goes where an `MDP` goes in the fitting verbs,
    `log_likelihood`, `policy` and `q_values`. The expectation over next states is a regression on
    the logged transitions. If the actions are continuous, `actions` are the nodes of the lattice by
    which they are integrated.

    Attributes:
        demos: The demonstrated decisions. Their states are rows of `observations`.
        observations: [S, D], where a fit needs the reward: the anchors at which values are held,
            and then each distinct observation at which a decision was made.
        coordinates: A name for each of the D: a table's columns, or else `"x0"`, `"x1"`, ...
        horizon: The most decisions in an episode, or None.
    """

    demos: Demonstrations
    observations: Float[np.ndarray, "S D"]
    coordinates: tuple[str, ...]
    horizon: int | None
    _log: Transitions
    _approximation: bases.Approximation
    _ridge: Ridge
    _points: int | None = None  # The nodes along each dimension of continuous actions.
    _at_horizon: Transitions | None = None  # Those whose outcomes `_log` omits, as time limits.
    _offered: np.ndarray | None = None  # Bool [A], if some actions have been removed.
    _acts: Any = None  # A continuous action [S, M] at each observation, in place of the nodes.
    _following: Any = None  # The next observation [S, D] after each, if it is given.
    _regressed: dict[Any, Any] | None = None  # What `outcomes.regressed` gave for each function.

    def __post_init__(self) -> None:
        """Take the labels of the states and actions from the demonstrations."""
        actions = self.demos._actions
        if isinstance(actions, TakenAction) and self._acts is None:
            assert self._points is not None
            actions = NodeLabels(
                dataclasses.replace(actions.box, points=self._points), actions.entries
            )
        vars(self).update(_states=self.demos._states, _actions=actions)

    @classmethod
    def from_trajectories(
        cls,
        trajectories: Any,
        *,
        extra: Any = None,
        horizon: int | None = None,
        actions: Iterable[Any] | None = None,
        action_bounds: Any = None,
        action_points: int | None = None,
        basis: str | None = None,
        basis_size: int | None = None,
    ) -> Self:
        """Build a world from episodes, as imitation, Minari or `irlnx.learning.play` has them.

        Args:
            trajectories: The demonstrations: objects or dicts with `obs` [n + 1, D], `acts` [n] and
                `terminal`, which is false if the episode was only cut short.
            extra: Other trajectories, such as random play. They show only the dynamics.
            horizon: The most decisions in an episode, if the agent knows of such a limit.
            actions: The actions' labels, in order; by default 0, 1, 2, ..., or words as they first
                appear. `acts` holds those, or positions among them if none is a number. Rows of
                several whole numbers, as from a MultiDiscrete space, have tuples as labels.
            action_bounds: For continuous actions `acts` [n, M] of up to three dimensions, their
                `(low, high)`, or a Gymnasium `Box`.
            action_points: How many nodes along each dimension the integral over continuous actions
                has. By default a fit raises that until the integral is accurate.
            basis: `"gaussian"`; `"learnt"`, which is Gaussians along only the directions that bear
                on decisions; or `"one_hot"`. By default, observations that take few values get a
                one-hot basis unless Gaussians predict held-out transitions clearly better, and
                with over 12 coordinates the directions are learnt.
            basis_size: How many Gaussians. By default held-out error decides, up to 127.

        >>> walk = {"obs": [[0.0], [0.4], [0.1], [0.6]], "acts": [1, 0, 1], "terminal": False}
        >>> SampledWorld.from_trajectories([walk])
        SampledWorld(1 coordinate, 2 actions, 3 transitions, 4 basis functions)
        """
        read = transitions.from_trajectories
        parts = [read(trajectories, "Trajectory", action_bounds, timed=bool(horizon))]
        width = parts[0].observation.shape[1]
        if extra is not None:
            parts.append(read(extra, "Extra trajectory", action_bounds, width))
        entries = entry_names(parts[0].action[0].size if action_bounds is not None else 1)
        box = action_readers.box_of(action_bounds, action_points, actions, len(entries))
        owners = EpisodeLabels(pd.RangeIndex(parts[0].episode[-1] + 1))
        names = [f"x{i}" for i in range(width)]
        described = actions if box is None else TakenAction(box, entries)
        return cls._built(parts, owners, names, described, horizon, basis, basis_size)

    @classmethod
    def from_table(
        cls,
        source: Source,
        observations: Iterable[str],
        episode: str = "episode",
        action: str | Iterable[str] | None = "action",
        *,
        time: str | bool | None = None,
        time_origin: int | str | None = None,
        subject: str | None = None,
        weight: str | None = None,
        terminal: bool | None = None,
        extra: Source | None = None,
        horizon: int | None = None,
        actions: Iterable[Any] | None = None,
        action_bounds: Any = None,
        action_points: int | None = None,
        basis: str | None = None,
        basis_size: int | None = None,
    ) -> Self:
        """Build a world from a file or DataFrame with a row for each decision.

        A decision leads to the episode's next row; or, if there is a column `next_x` for each
        coordinate `x`, to that. Arguments not listed are those of `from_trajectories` and
        `Demonstrations.from_table`.

        Args:
            source: A path or a DataFrame.
            observations: The names of the columns that make up an observation.
            episode: As for `Demonstrations.from_table`.
            action: The name of the column of actions, or a list with one for each of their entries.
                With None, every row is a step with no action, and the episodes serve only as the
                segments of `Preferences`.
            time: As for `Demonstrations.from_table`.
            time_origin: As for `Demonstrations.from_table`.
            subject: As for `Demonstrations.from_table`.
            weight: As for `Demonstrations.from_table`.
            terminal: Whether nothing follows each episode's last row. It is needed unless a column
                such as `terminated` or `truncated` says.
            extra: Another table with the same columns, which shows only the dynamics.
            horizon: As for `from_trajectories`.
            actions: As for `from_trajectories`.
            action_bounds: As for `from_trajectories`.
            action_points: As for `from_trajectories`.
            basis: As for `from_trajectories`.
            basis_size: As for `from_trajectories`.

        >>> rows = {"episode": 0, "x": [0.0, 0.4, 0.1, 0.6], "action": [1, 0, 1, None]}
        >>> SampledWorld.from_table(pd.DataFrame(rows), ["x"], terminal=False)
        SampledWorld(1 coordinate, 2 actions, 3 transitions, 4 basis functions)
        """
        columns = [observations] if isinstance(observations, str) else list(observations)
        if not columns:
            raise InputError("observations is empty. Name the columns that the agent saw.")
        if terminal not in (None, True, False):
            raise InputError(
                f"terminal is {terminal!r}; it must be True or False. If a column marks the ends, "
                "name it 'terminated' and drop terminal=."
            )
        entries: list[str] = []
        if action is not None:
            entries = [action] if isinstance(action, str) else list(action)
        if action is None and (actions is not None or action_bounds is not None):
            raise InputError("With action=None there are no actions or bounds. Drop those too.")
        if action is not None and not entries:
            raise InputError("action is empty. Name the column of the actions.")
        box = action_readers.box_of(action_bounds, action_points, actions, len(entries))
        labels = None
        if actions is not None and len(entries) == 1:
            labels = labels_from("action", actions, ())
            actions = labels.index
        timing = Timing(time, time_origin, horizon, None)
        found = [
            transitions.from_log(
                read_log(table, episode, columns, entries, whose, timing, weighted),
                columns,
                entries,
                box or labels,
                terminal,
            )
            for table, whose, weighted in ((source, subject, weight), (extra, None, None))
            if table is not None
        ]
        described = actions if box is None else TakenAction(box, entries)
        parts = [x for x, _ in found]
        return cls._built(parts, found[0][1], columns, described, horizon, basis, basis_size)

    @classmethod
    def _built(
        cls,
        parts: list[Transitions],
        owners: EpisodeLabels,
        names: list[str],
        actions: Any,
        horizon: int | None,
        basis: str | None,
        size: int | None,
    ) -> Self:
        """Choose a basis, regress the transitions on it, and return the world.

        Args:
            parts: The demonstrations, and then any extra transitions. Their actions are still
                labels.
            owners: The labels, subjects and weights of the demonstrated episodes.
            names: A name for each coordinate.
            actions: The actions' labels in order, or None to take them from the data; or a
                `TakenAction` if they are continuous.
            horizon: The most decisions in an episode, or None.
            basis: As for `from_trajectories`.
            size: What `from_trajectories` calls `basis_size`.
        """
        log = whole = Transitions.joined(parts)
        if horizon is not None:
            horizon = check_count("horizon", horizon)
            parts[0].check_within(horizon)
            log = Transitions.joined([part.without_ends_at(horizon) for part in parts])
        count = len(parts[0].action)
        if isinstance(actions, TakenAction):
            labels: Labels = actions.seen_in(log.action[:count])
            action_readers.check_box_was_tried(log, labels.box)
            taken, values = np.zeros(count, int), log.action[:count]
        else:
            log, labels = action_readers.numbered(log, actions)
            taken, values = log.action, None
        screening.warn_of_outliers(log, names)
        approximation, regressors = selection.choose(
            log, count, basis, size, labels.box or len(labels)
        )
        ridge = regress(approximation, log.only(log.has_outcome), regressors)
        seen, states = bases.distinct(log.observation[:count])
        observations = np.concatenate([approximation.anchors, seen])
        columns = log.episode, log.time, states + len(approximation.anchors), taken
        decisions = Decisions(*(x[:count].astype(np.int32) for x in columns))._with(values=values)
        # The name keeps these decisions from being taken for another world's.
        rows = Labels.numbered(
            "state", len(observations), hashlib.sha256(observations.data).hexdigest()[:16]
        )
        demos = Demonstrations._counted(rows, labels, decisions, owners)
        points = labels.box and labels.box.points
        is_cut = whole.has_outcome & ~log.has_outcome
        last = whole._replace(action=log.action).only(is_cut) if is_cut.any() else None
        regression = log, approximation, ridge
        return cls(demos, observations, tuple(names), horizon, *regression, points, last)

    @property
    def acts(self) -> Float[np.ndarray, "S A M"] | None:
        """The continuous actions at which a reward is needed, for each of `observations`.

        It is None if the actions are discrete.
        """
        if self._box is None:
            return None
        acts = self._each_action
        return array_module(acts).broadcast_to(acts, (self.n_states, *acts.shape[1:]))

    @property
    def _each_action(self) -> Any:
        """The actions as the regression takes them: positions [1, A], or else [S or 1, A, M]."""
        if self._box is None:
            return np.arange(self.n_actions)[None]
        return self._box.nodes[None] if self._acts is None else self._acts[:, None]

    def _finer(self) -> Self:
        """Return this world with more nodes in its box of continuous actions."""
        return dataclasses.replace(self, _points=self._box.finer().points)

    @functools.cached_property
    def available(self) -> np.ndarray:
        """Bool [S, A]. The same actions are available at every observation."""
        offered = np.ones(self.n_actions, bool) if self._offered is None else self._offered
        return np.broadcast_to(offered, (self.n_states, self.n_actions))

    @functools.cached_property
    def terminal(self) -> np.ndarray:
        """Bool [S], and all false: a decision can be made at each of `observations`."""
        return np.zeros(self.n_states, bool)

    @property
    def n_states(self) -> int:
        """S, the length of `observations`."""
        return len(self.observations)

    @property
    def _is_estimated(self) -> bool:
        return True

    @property
    def _n_anchors(self) -> int:
        """The number M of anchors: the logged observations at which a solver holds values.

        They are the first rows of `observations`.
        """
        return len(self._approximation.anchors)

    @functools.cached_property
    def _longest(self) -> int | None:
        """The most decisions in a demonstrated episode, or None unless all of them terminate."""
        log = self._log.only(slice(int(self.demos.n_decisions)))
        ends = log.terminated.sum() == log.episode[-1] + 1
        return int(log.time.max()) + 1 if ends else None

    def _demonstrated(self, timed: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the distinct states, and times, at which decisions were demonstrated.

        They are two arrays of one length, sorted by time and then by state. Unless `timed`, each
        state is listed once, at time 0.
        """
        if not timed:
            states = np.arange(self._n_anchors, self.n_states)
            return states, np.zeros_like(states)
        seen = self.demos._episodes()[0]
        pairs = np.unique(seen.time.astype(np.int64) * self.n_states + seen.state)
        return pairs % self.n_states, pairs // self.n_states

    @functools.cached_property
    def _starts(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct states at which demonstrations start, and the weighted share of each.

        Under a horizon, an episode that is first seen later than the others does not count.
        """
        seen = self.demos._episodes()[0]
        first = np.diff(seen.episode, prepend=-1) > 0
        if self.horizon is not None:
            first &= seen.time == seen.time.min()
        states, position = np.unique(seen.state[first], return_inverse=True)
        weights = np.bincount(position, self.demos._weights()[first])
        return states, weights / weights.sum()

    def _restricted(self, available: np.ndarray) -> Self:
        """Return this world with only the actions in a mask [S, A], whose rows must be equal."""
        if (available != available[0]).any():
            raise InputError(
                "A sampled world's values are regressed over all observations, seen or not, so an "
                "action can be removed only everywhere. Pass a list of actions."
            )
        return dataclasses.replace(self, _offered=available[0])

    def _aligned(self, table: Any) -> Any:
        """Convert a user's values by state and action, such as a reward, to floats [..., S, A].

        Columns that are labelled by action are put in this world's order. Rows stay as they are.
        """
        return as_floats(self._actions.aligned(table, -1))

    def _anchors(self, depth: int | None) -> Anchors:
        """Return the finite world that solvers use in this one's place.

        Its states are the anchors, a few logged observations, and one terminal state. `depth` is a
        number of steps within which its episodes are assumed to end, or None.
        """
        return Anchors(
            self._approximation, self._ridge, self.available[0], self._actions, self.horizon, depth
        )

    def _reads(self, function: Callable[..., Any]) -> functions.Reads:
        """Return what a user's function of observations takes besides, in this world."""
        return functions.Reads.of(function, self._box is not None)

    def _averages(self, function: Callable[..., Any] | None) -> bool:
        """Tell whether a user's function takes next observations, and this world has none."""
        return (
            function is not None
            and self._following is None
            and bool(self._reads(function).next_obs)
        )

    def _evaluated(self, function: Callable[..., Any], what: str, ndim: int) -> Any:
        """Return a user's function of rows at `observations`, as [S, ...] or [S, A, ...].

        If it takes next observations, and none are given, the result is its expectation over them.
        `ndim` is the number of axes that one value has: 1 for features, and 0 for a reward. `what`
        is what an error calls the values.
        """
        fitted: Any = function
        if hasattr(fitted, "_table_in") and (own := fitted._table_in(self)) is not None:
            return own
        if not self._averages(function):
            acts = self._each_action if self._box else action_readers.values_of(self._actions)[None]
            rows = self.observations, acts, self._following
            found = functions.tabulated(function, self._reads(function), what, *rows)
            if ndim or not self._reads(function).acts:
                return found
            return each_channel(lambda x: x[..., 0] if x.shape[2:] == (1,) else x, found)

        def table(world: SampledWorld) -> Any:
            found = world._evaluated(function, what, ndim)
            return each_channel(lambda x: world._with_action_axis(x, what, ndim), found)

        kept = {} if self._regressed is None else self._regressed
        regression = kept.get(id(function))
        if regression is None:
            regression = outcomes.regressed(self, table)
            if not is_traced(regression):
                kept[id(function)] = regression
        return outcomes.expected(self, table, regression)

    def _with_action_axis(self, values: Any, what: str, ndim: int) -> Any:
        """Return what a user's function gave as [S, A or 1, ...], or raise InputError."""
        values = values if is_traced(values) else np.asarray(values)
        values = values[:, None] if values.ndim == 1 + ndim else values
        pairs = (self.n_states, 1), (self.n_states, self.n_actions)
        if values.ndim != 2 + ndim or values.shape[:2] not in pairs:
            raise InputError(
                f"{what} of {self.n_states} transitions came with the wrong shape. Give "
                f"{'[n, F]' if ndim else '[n]'}, with a row for each."
            )
        if not is_traced(values) and not np.isfinite(values).all():
            row = np.argwhere(~np.isfinite(values))[0, 0]
            raise InputError(
                f"{what} must be finite, and is not from observation {self.observations[row]} to "
                f"{self._following[row]}. It is also called with next_obs equal to obs."
            )
        return values

    def _remembering(self) -> Self:
        """Return a copy that, with all that `_at` makes of it, regresses each function once."""
        return dataclasses.replace(self, _regressed={})

    @property
    def _staying(self) -> Self:
        """This world, with each observation given as its own next one."""
        return dataclasses.replace(self, _following=self.observations)

    def _at(self, observations: Any, acts: Any = None, next_obs: Any = None) -> Self:
        """Return this world with a caller's `observations`, [n, D] or [D], in place of its own.

        A reward model that is bound to the result gives the reward at those observations. Given
        continuous `acts`, that is for each one's own action alone; and given `next_obs`, it is
        what was paid rather than its expectation. All three may be traced.
        """
        is_one = self._is_one(observations)

        def checked(given: Any, name: str) -> Any:
            rows = jax.tree.map(lambda x: x[None], given) if is_traced(given) else [given]
            return transitions.as_observations(
                rows if is_one else given, name, len(self.coordinates)
            )

        observations = checked(observations, "obs")
        following = None if next_obs is None else checked(next_obs, "next_obs")
        if following is not None and len(following) != len(observations):
            raise InputError(
                f"There are {len(observations)} obs and {len(following)} next_obs. Give as many."
            )
        if acts is not None:
            acts = self._checked_acts(acts, len(observations))
        return dataclasses.replace(
            self, observations=observations, _acts=acts, _following=following
        )

    def _checked_acts(self, given: Any, count: int) -> Any:
        """Return a caller's action at each of `count` observations, as [n, M] or positions [n]."""
        return action_readers.of_caller(given, count, self._actions)

    def _is_one(self, observations: Any) -> bool:
        """Return whether `observations` is one observation of D numbers, rather than a batch.

        If D = 1 it is always false, since a list of numbers is then read as a batch.
        """
        width = len(self.coordinates)
        if hasattr(observations, "shape") and getattr(observations, "dtype", None) != np.object_:
            return observations.shape == (width,) and width > 1
        few = hasattr(observations, "__len__") and len(observations) == width > 1
        return few and all(np.ndim(x) == 0 for x in observations)

    def _variance(self, slopes: Float[np.ndarray, "P estimates"]) -> Float[np.ndarray, "P P"]:
        """Return the sampling covariance of P quantities that depend on the estimated dynamics.

        Each row of `slopes` is one quantity's gradient in `Regression.estimates`, the vector of all
        that the regression estimated. The noise is that of where the logged transitions led. If a
        reward depends on that too, the row goes on with how far each transition's moves it.
        """
        rows = np.flatnonzero(self._log.has_outcome)
        some = np.random.default_rng(0).permutation(len(rows))[:_MOST_RESIDUALS]
        in_coefficients, _, by_reward = self._split(slopes)
        basis = self._approximation.basis
        effects = self._ridge.effects(basis, self._log.only(rows[some]), in_coefficients)
        if by_reward.size:
            effects += by_reward[:, some]
        at_horizon = by_reward[:, len(rows) :]
        return effects @ effects.T * len(rows) / len(some) + at_horizon @ at_horizon.T

    def _variance_by_anchors(self, slopes: np.ndarray) -> Float[np.ndarray, " P"]:
        """Estimate how much each of P quantities would vary if values were held at other anchors.

        Anchors are the logged observations at which a solver holds values. Each row of `slopes` is
        one quantity's gradient in `Regression.estimates`. A large variance shows that the basis
        cannot represent the values.
        """
        return self._approximation.variance(self._split(slopes)[1])

    def _variance_by_cells(self, slopes: np.ndarray) -> Float[np.ndarray, " P"]:
        """Return cluster-robust variances of P quantities that depend on the estimated dynamics.

        Each row of `slopes` is one quantity's gradient in `Regression.estimates`. A cluster, or
        cell, is one action's transitions that start nearest to one anchor observation. A large
        variance shows that the basis cannot represent the dynamics.
        """
        return self._ridge.variance_by_cells(self._variations, self._split(slopes)[0])

    def _split(self, slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Split P gradients in the flat vector `Regression.estimates` into its two arrays' shapes.

        Return those in the regression's coefficients, [P, A, K, K + 1], and those in the projection
        of values on the basis, [P, K, M]. Last come any further columns, as `_variance` takes them.
        """
        coefficients, projection = self._ridge.coefficients, self._approximation.projection
        first, second, rest = np.split(slopes, np.cumsum([coefficients.size, projection.size]), 1)
        return first.reshape(-1, *coefficients.shape), second.reshape(-1, *projection.shape), rest

    @functools.cached_property
    def _variations(self) -> Variations:
        """A refit of the dynamics' regression with less shrinkage, and draws of its noise.

        It also has the refit's residuals, summed over neighbouring transitions. A fit uses these to
        judge the bias that the regression gives its estimates.
        """
        return self._ridge.variations(self._approximation, self._log.only(self._log.has_outcome))

    def _name(self, state: Any, action: Any) -> str:
        """Return text that shows the observation and the action at these indices, for a message."""
        seen = np.array2string(self.observations[state], precision=4, separator=", ", threshold=8)
        return f"observation {seen}, {self._actions.name(action)}"

    def __repr__(self) -> str:
        sizes = {
            "coordinate": self.observations.shape[1],
            **self._counted_actions,
            "transition": int(self._log.has_outcome.sum()),
            "basis function": int(self._approximation.projection.any(1).sum()),
        }
        return self._described("SampledWorld", sizes, None)
