"""A world with vector observations, known only through logged transitions."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float

from irlnx.data.demonstrations import Decisions, Demonstrations
from irlnx.errors import InputError, check_count
from irlnx.pytree import as_floats, is_traced
from irlnx.tables.episodes import EpisodeLabels, read_log
from irlnx.tables.labels import Labels, as_list, labels_from
from irlnx.tables.reader import Source
from irlnx.tables.times import Timing
from irlnx.worlds.base import World
from irlnx.worlds.sampled import bases, screening, selection, transitions
from irlnx.worlds.sampled.anchors import Anchors
from irlnx.worlds.sampled.ridge import Ridge, Variations, regress
from irlnx.worlds.sampled.transitions import Transitions

MOST_ACTIONS = 64

_PROBED = 40
"""How many observations a caller's function is also given alone."""

_MOST_RESIDUALS = 100_000
"""Transitions from whose residuals the variance of the regression is worked out."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SampledWorld(World):
    """A world with vector observations and discrete actions, known only from logged transitions.

    Build one with a `from_` method. It goes where an `MDP` goes in the fitting verbs,
    `log_likelihood`, `policy` and `q_values`. The expectation over next states is a regression on
    the logged transitions.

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
    _offered: np.ndarray | None = None  # Bool [A], if some actions have been removed.

    def __post_init__(self) -> None:
        """Take the labels of the states and actions from the demonstrations."""
        vars(self).update(_states=self.demos._states, _actions=self.demos._actions)

    @classmethod
    def from_trajectories(
        cls,
        trajectories: Any,
        *,
        extra: Any = None,
        horizon: int | None = None,
        actions: Iterable[Any] | None = None,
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
                appear. `acts` holds those, or positions among them if none is a number.
            basis: `"gaussian"`; `"learnt"`, which is Gaussians along only the directions that bear
                on decisions; or `"one_hot"`. By default, observations that take few values get a
                one-hot basis unless Gaussians predict held-out transitions clearly better, and
                with over 12 coordinates the directions are learnt.
            basis_size: How many Gaussians. By default held-out error decides, up to 127.

        >>> walk = {"obs": [[0.0], [0.4], [0.1], [0.6]], "acts": [1, 0, 1], "terminal": False}
        >>> SampledWorld.from_trajectories([walk])
        SampledWorld(1 coordinate, 2 actions, 3 transitions, 4 basis functions)
        """
        parts = [transitions.from_trajectories(trajectories, "Trajectory", timed=bool(horizon))]
        if extra is not None:
            width = parts[0].observation.shape[1]
            parts.append(transitions.from_trajectories(extra, "Extra trajectory", width))
        seen = np.concatenate([x.action for x in parts])
        if (
            actions is None
            and seen.dtype.kind in "iu"
            and 0 <= seen.min() <= seen.max() < MOST_ACTIONS
        ):
            actions = range(seen.max() + 1)
        elif actions is not None:
            actions = as_list("action", actions)
            in_words = all(isinstance(x, str) and not x.isdigit() for x in actions)
            if in_words and seen.dtype.kind in "iu" and np.isin(seen, range(len(actions))).all():
                named = np.array(actions, object)
                parts = [x._replace(action=named[x.action.astype(int)]) for x in parts]
        owners = EpisodeLabels(pd.RangeIndex(parts[0].episode[-1] + 1))
        names = [f"x{i}" for i in range(parts[0].observation.shape[1])]
        return cls._built(parts, owners, names, actions, horizon, basis, basis_size)

    @classmethod
    def from_table(
        cls,
        source: Source,
        observations: Iterable[str],
        episode: str = "episode",
        action: str = "action",
        *,
        time: str | bool | None = None,
        time_origin: int | str | None = None,
        subject: str | None = None,
        weight: str | None = None,
        terminal: bool | None = None,
        extra: Source | None = None,
        horizon: int | None = None,
        actions: Iterable[Any] | None = None,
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
            terminal: Whether nothing follows each episode's last row. It is needed unless a column
                such as `terminated` or `truncated` says.
            extra: Another table with the same columns, which shows only the dynamics.
        """
        columns = [observations] if isinstance(observations, str) else list(observations)
        if not columns:
            raise InputError("observations is empty. Name the columns that the agent saw.")
        if terminal not in (None, True, False):
            raise InputError(
                f"terminal is {terminal!r}; it must be True or False. If a column marks the ends, "
                "name it 'terminated' and drop terminal=."
            )
        labels = None if actions is None else labels_from("action", actions, ())
        timing = Timing(time, time_origin, horizon, None)
        found = [
            transitions.from_log(
                read_log(table, episode, columns, action, whose, timing, weighted),
                columns,
                action,
                labels,
                terminal,
            )
            for table, whose, weighted in ((source, subject, weight), (extra, None, None))
            if table is not None
        ]
        order = labels and labels.index
        return cls._built(
            [x for x, _ in found], found[0][1], columns, order, horizon, basis, basis_size
        )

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
            actions: The actions' labels in order, or None to take them from the data.
            horizon: The most decisions in an episode, or None.
            basis: As for `from_trajectories`.
            size: What `from_trajectories` calls `basis_size`.
        """
        if horizon is not None:
            horizon = check_count("horizon", horizon)
            parts[0].check_within(horizon)
            parts = [part.without_ends_at(horizon) for part in parts]
        log = Transitions.joined(parts)
        count = len(parts[0].action)
        labels = _action_labels(log, actions)
        log = log._replace(action=labels.find(log.action, lambda i: f"Transition {i}"))
        unseen = np.setdiff1d(range(len(labels)), log.action[log.has_outcome])
        if unseen.size:
            raise InputError(
                f"The outcome of {labels.name(unseen[0])} was never seen. Add transitions that "
                "take it in extra=, or list only the others in actions=."
            )
        screening.warn_of_outliers(log, names)
        approximation = selection.choose(log, count, basis, size)
        ridge = regress(approximation, log.only(log.has_outcome), len(labels))
        seen, states = bases.distinct(log.observation[:count])
        observations = np.concatenate([approximation.anchors, seen])
        columns = log.episode, log.time, states + len(approximation.anchors), log.action
        decisions = Decisions(*(x[:count].astype(np.int32) for x in columns))
        # The name keeps these decisions from being taken for another world's.
        rows = Labels.numbered(
            "state", len(observations), hashlib.sha256(observations.data).hexdigest()[:16]
        )
        demos = Demonstrations._counted(rows, labels, decisions, owners)
        return cls(demos, observations, tuple(names), horizon, log, approximation, ridge)

    @functools.cached_property
    def available(self) -> np.ndarray:
        """Bool [S, A]. The same actions are available at every observation."""
        offered = np.ones(self.n_actions, bool) if self._offered is None else self._offered
        return np.tile(offered, (self.n_states, 1))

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
        coefficients = self._ridge.coefficients
        return Anchors(
            self._approximation, coefficients, self.available[0], self._actions, self.horizon, depth
        )

    def _evaluated(self, function: Callable[[np.ndarray], Any], what: str) -> Any:
        """Return `function(observations)`, for a user's function of rows [n, D].

        Raise InputError, calling the function `what`, if its value at one row depends on the other
        rows. A traced value is not checked.
        """
        found = function(self.observations.copy())
        if self.n_states > _PROBED and not is_traced(found):
            few = function(self.observations[-_PROBED:].copy())
            pairs = [(found, few)]
            if isinstance(found, Mapping):
                pairs = [(found[name], few[name]) for name in found]
            if not all(_ends_with(np.asarray(whole), np.asarray(part)) for whole, part in pairs):
                raise InputError(
                    f"{what} of an observation must not depend on which others come with it, as "
                    "happens if it takes their mean or draws at random. It is given rows [n, D], "
                    "so a coordinate is obs[:, 0]."
                )
        return found

    def _at(self, observations: Any) -> Self:
        """Return this world with a caller's `observations`, [n, D] or [D], in place of its own.

        A reward model that is bound to the result gives the reward at those observations.
        """
        if is_traced(observations):
            raise InputError(
                "A sampled world's reward, policy and Q take observations in NumPy, and cannot be "
                "traced. Call them outside jit, grad and vmap: they take many rows at once."
            )
        given = [observations] if self._is_one(observations) else observations
        checked = transitions.as_observations(given, "obs", len(self.coordinates))
        return dataclasses.replace(self, observations=checked)

    def _is_one(self, observations: Any) -> bool:
        """Return whether `observations` is one observation of D numbers, rather than a batch.

        If D = 1 it is always false, since a list of numbers is then read as a batch.
        """
        width = len(self.coordinates)
        few = hasattr(observations, "__len__") and len(observations) == width > 1
        return few and all(np.ndim(x) == 0 for x in observations)

    def _variance(self, slopes: Float[np.ndarray, "P estimates"]) -> Float[np.ndarray, "P P"]:
        """Return the sampling covariance of P quantities that depend on the estimated dynamics.

        Each row of `slopes` is one quantity's gradient in `Regression.estimates`, the vector of all
        that the regression estimated. The noise is that of where the logged transitions led.
        """
        rows = np.flatnonzero(self._log.has_outcome)
        some = np.random.default_rng(0).permutation(rows)[:_MOST_RESIDUALS]
        in_coefficients, _ = self._split(slopes)
        basis = self._approximation.basis
        found = self._ridge.variance(basis, self._log.only(some), in_coefficients)
        return found * len(rows) / len(some)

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

    def _split(self, slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Split P gradients in the flat vector `Regression.estimates` into its two arrays' shapes.

        Return those in the regression's coefficients, [P, A, K, K + 1], and those in the projection
        of values on the basis, [P, K, M].
        """
        coefficients, projection = self._ridge.coefficients, self._approximation.projection
        first, second = np.split(slopes, [coefficients.size], 1)
        return first.reshape(-1, *coefficients.shape), second.reshape(-1, *projection.shape)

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
            "action": self.n_actions,
            "transition": int(self._log.has_outcome.sum()),
            "basis function": int(self._approximation.projection.any(1).sum()),
        }
        return self._described("SampledWorld", sizes, None)


def _ends_with(whole: np.ndarray, part: np.ndarray) -> bool:
    """Return whether the last `_PROBED` rows of `whole` equal `part`, up to rounding.

    It is also true if they are not numbers or differ in shape, so that a later check can say what
    is wrong.
    """
    if whole.dtype.kind not in "biuf" or not whole.ndim or part.shape != whole[-_PROBED:].shape:
        return True
    size = np.abs(np.nan_to_num(part, posinf=0, neginf=0) * 1.0).max(initial=0)
    return np.allclose(part, whole[-_PROBED:], 1e-3, 1e-5 * size, equal_nan=True)


def _action_labels(log: Transitions, given: Any) -> Labels:
    """Return the actions' `Labels`: those `given`, or if that is None, those that `log` has.

    Raise InputError if there are fewer than two, if the log has over `MOST_ACTIONS`, or if two that
    were not given look like spellings of one.
    """
    seen = pd.unique(log.action)
    if len(seen) > MOST_ACTIONS:
        raise InputError(
            f"There are {len(seen):,} different actions, and the limit is {MOST_ACTIONS}. If they "
            "are continuous, put them in a few bins first."
        )
    labels = labels_from("action", given, seen)
    if given is None:
        screening.check_spellings(labels.index)
    if len(labels) < 2:
        raise InputError("Only one action occurs, so there is no choice. Add others in extra=.")
    return labels
