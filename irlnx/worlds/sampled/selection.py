"""The choice of a sampled world's basis, by its error on held-out transitions.

A world is built before any reward is known. So a basis is judged by how well it predicts some
bumps, broad and narrow, at the next observation. They stand in for the value functions to come.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from irlnx.errors import check_choice, check_count
from irlnx.worlds.sampled import bases
from irlnx.worlds.sampled.bases import Approximation
from irlnx.worlds.sampled.ridge import regress
from irlnx.worlds.sampled.subspace import relevant_axes
from irlnx.worlds.sampled.transitions import Transitions

_MANY_COORDINATES = 12
"""With more than this, the directions of the basis are learnt by default."""

_SAMPLE = 20_000
"""Observations from which the basis is laid out."""

_FUNCTIONS = 127
"""The most Gaussians by default, so that Newton's method can factorise at their anchors."""

_FEW_VALUES = 511
"""The most distinct observations for which a one-hot basis is tried, for the same reason."""

_HELD_OUT, _MOST_HELD, _LEAST_HELD = 0.2, 4096, 20
"""The share of transitions that is held out, the most that are, and the fewest that can judge."""

_MOST_FITTED, _MOST_COUNTED = 20_000, 200_000
"""The most transitions to which a candidate is fitted: in general, and where they recur."""

_BUMPS, _BREADTHS = 64, (0.05, 0.2)
"""How many bumps there are, and the shares of the data within one standard deviation of each."""

_LEAST_GAIN = 0.03


def choose(
    log: Transitions, demonstrated: int, kind: str | None, size: int | None
) -> Approximation:
    """Return the basis of this `kind` and `size`, choosing whichever of them is None.

    The first `demonstrated` transitions are the demonstrations.
    """
    if kind is not None:
        check_choice("basis", kind, ("gaussian", "learnt", "one_hot"))
    if size is not None:
        size = check_count("basis_size", size, 1, bases.MOST_FUNCTIONS)
    onward = log.has_outcome & ~log.terminated
    seen = np.concatenate([log.observation, log.following[onward]])
    if kind == "one_hot" or (kind is None and _are_indicators(log.observation)):
        return bases.one_hot(seen, np.diag(bases.standard_scales(seen)))

    sample = _sample(log, demonstrated)
    scales = bases.standard_scales(sample)
    if kind == "learnt" or (kind is None and len(scales) > _MANY_COORDINATES):
        axes = relevant_axes(log, demonstrated, scales)
    else:
        axes = np.diag(scales)
    used = axes.any(1)
    discrete = kind is None and size is None and _take_few_values(seen[:, used])
    trial = _Trial(log, sample, axes, _MOST_COUNTED if discrete else _MOST_FITTED)

    usual = int(np.clip(np.sqrt(onward.sum()), 4, _FUNCTIONS))
    best = trial.best_of(bases.gaussians(sample, axes, size or usual))
    if size is None and 2 * usual <= _FUNCTIONS:
        larger = trial.best_of(bases.gaussians(sample, axes, 2 * usual))
        if _clearly_better(larger, best):
            best = larger
    if discrete:
        # It gets the benefit of the doubt, since bias harms an interval more than noise does.
        exact = trial.best_of([bases.one_hot(seen, np.diag(bases.standard_scales(seen) * used))])
        if not _clearly_better(best, exact):
            best = exact
    return best.approximation


def _are_indicators(observations: np.ndarray) -> bool:
    """Return whether every observation is a one-hot vector."""
    return bool(np.isin(observations, (0, 1)).all() and (observations.sum(1) == 1).all())


def _take_few_values(observations: np.ndarray) -> bool:
    """Return whether there are few distinct observations, and few were seen only once."""
    if len(bases.distinct(observations[: 4 * _FEW_VALUES])[0]) > _FEW_VALUES:
        return False
    counts = np.bincount(bases.distinct(observations)[1])
    return len(counts) <= _FEW_VALUES and np.sum(counts == 1) <= 0.01 * len(observations)


def _sample(log: Transitions, demonstrated: int) -> Float[np.ndarray, "n D"]:
    """Draw observations, half of them from the demonstrations however much else was logged."""
    rng = np.random.default_rng(0)
    extra = len(log.action) - demonstrated
    rows = rng.integers(demonstrated, size=_SAMPLE)
    if extra:
        rows[::2] = demonstrated + rng.integers(extra, size=len(rows[::2]))
    after = (log.has_outcome & ~log.terminated)[rows] & (rng.random(_SAMPLE) < 0.5)
    return np.where(after[:, None], log.following[rows], log.observation[rows])


class _Tried(NamedTuple):
    """A basis, and its mean squared error on each held-out transition."""

    approximation: Approximation
    errors: Float[np.ndarray, " held"]


class _Trial:
    """A test of bases: transitions to fit, others to predict, and the bumps to be predicted.

    The bumps are centred on points of `sample`, in the coordinates that `axes` give. At most `most`
    transitions are fitted.
    """

    def __init__(self, log: Transitions, sample: np.ndarray, axes: np.ndarray, most: int) -> None:
        rows = np.random.default_rng(0).permutation(np.flatnonzero(log.has_outcome))
        held = min(int(_HELD_OUT * len(rows)), _MOST_HELD)
        self.tested = log.only(rows[:held])
        self.fitted = log.only(rows[held : held + most])
        self.n_actions = log.action.max() + 1
        self.origin = sample.mean(0)
        self.axes = axes
        points = (sample[:_MOST_HELD] - self.origin) @ axes
        self.centres = points[:_BUMPS]
        distances = np.sort(bases.squared_distances(self.centres, points), 1)
        ranks = (np.resize(_BREADTHS, _BUMPS) * len(points)).astype(int)
        self.variances = distances[np.arange(_BUMPS), ranks].clip(1e-9)

    def best_of(self, candidates: list[Approximation]) -> _Tried:
        """Return the candidate with the least error, or the first if too little is held out."""
        if len(self.tested.action) < _LEAST_HELD:
            return _Tried(candidates[0], np.zeros(1))
        return min((_Tried(x, self._errors(x)) for x in candidates), key=lambda x: x.errors.mean())

    def _errors(self, candidate: Approximation) -> Float[np.ndarray, " held"]:
        """Return the candidate's mean squared error over the bumps, at each held-out transition."""
        basis, anchors, projection, _ = candidate
        tested = self.tested
        coefficients = regress(candidate, self.fitted, self.n_actions).coefficients[..., :-1]
        weights = coefficients @ (projection @ self._bumps(anchors))
        now = basis(tested.observation)
        expected = np.zeros((len(tested.action), _BUMPS))
        for action, own in enumerate(weights):
            expected[tested.action == action] = now[tested.action == action] @ own
        actual = np.where(tested.terminated[:, None], 0, self._bumps(tested.following))
        return np.mean((actual - expected.clip(0, 1)) ** 2, 1)

    def _bumps(self, observations: Float[np.ndarray, "n D"]) -> Float[np.ndarray, "n bumps"]:
        """Return the height of each bump at each observation."""
        squares = bases.squared_distances((observations - self.origin) @ self.axes, self.centres)
        return np.exp(-squares.clip(0) / (2 * self.variances))


def _clearly_better(one: _Tried, other: _Tried) -> bool:
    """Return whether `one` errs less than `other`, by `_LEAST_GAIN` and two standard errors."""
    gain = other.errors - one.errors
    least = max(_LEAST_GAIN * other.errors.mean(), 2 * gain.std() / np.sqrt(len(gain)))
    return bool(gain.mean() > least)
