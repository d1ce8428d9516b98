"""The choice of a sampled world's basis, by its error on held-out transitions.

A world is built before any reward is known. So a basis is judged by how well it predicts some
bumps, broad and narrow, at the next observation. They stand in for the value functions to come.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from irlnx.errors import InputError, check_choice, check_count
from irlnx.kernels.boxes import ActionBox
from irlnx.worlds.sampled import bases
from irlnx.worlds.sampled.bases import Approximation
from irlnx.worlds.sampled.polynomials import DEGREES, Polynomials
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

_MOST_INPUTS = 8192
"""The most inputs of a regression on continuous actions, whose Gram matrix is factorised."""

_USUAL_INPUTS = 2048
"""The most that a higher degree may raise those to."""


def choose(
    log: Transitions,
    demonstrated: int,
    kind: str | None,
    size: int | None,
    actions: int | ActionBox,
) -> tuple[Approximation, int | Polynomials]:
    """Choose what a `SampledWorld` regresses its logged transitions on, as `regress` takes it.

    That is a basis; and the number of `actions` as it is given, or polynomials if they are a box.
    The other arguments are those of `_basis`.
    """
    if not isinstance(actions, ActionBox):
        return _basis(log, demonstrated, kind, size, actions)[0], actions
    lowest, *higher = (Polynomials(actions, x) for x in DEGREES[actions.dimensions - 1])
    approximation, trial = _basis(log, demonstrated, kind, size, lowest)
    functions = len(approximation.projection)
    if functions * len(lowest) > _MOST_INPUTS:
        raise InputError(
            f"With these continuous actions a basis has at most {_MOST_INPUTS // len(lowest):,} "
            f"functions, and this one has {functions:,}. Use basis='gaussian', with a lower "
            "basis_size."
        )
    chosen, best = lowest, trial.best_of([approximation])
    for polynomials in higher:
        if functions * len(polynomials) > _USUAL_INPUTS:
            break
        tried = trial.best_of([approximation], polynomials)
        if not _clearly_better(tried, best):
            break
        chosen, best = polynomials, tried
    return approximation, chosen


def _basis(
    log: Transitions,
    demonstrated: int,
    kind: str | None,
    size: int | None,
    actions: int | Polynomials,
) -> tuple[Approximation, "_Trial"]:
    """Choose and build a basis of the observations, and return it with the test that judges it.

    `kind` is "gaussian", "learnt" or "one_hot", and `size` is the number of Gaussians. If either is
    None, the data decide, mostly by the error on held-out transitions. The first `demonstrated`
    transitions of `log` are the demonstrations, and the rest show only the dynamics.
    """
    if kind is not None:
        check_choice("basis", kind, ("gaussian", "learnt", "one_hot"))
    if size is not None:
        size = check_count("basis_size", size, 1, bases.MOST_FUNCTIONS)
    onward = log.has_outcome & ~log.terminated
    seen = np.concatenate([log.observation, log.following[onward]])
    sample = _sample(log, demonstrated)
    scales = bases.standard_scales(sample)
    if kind == "one_hot" or (kind is None and _are_indicators(log.observation)):
        indicators = bases.one_hot(seen, np.diag(bases.standard_scales(seen)))
        return indicators, _Trial(log, sample, np.diag(scales), _MOST_FITTED, actions)

    if kind == "learnt" or (kind is None and len(scales) > _MANY_COORDINATES):
        axes = relevant_axes(_with_classes(log), demonstrated, scales)
    else:
        axes = np.diag(scales)
    used = axes.any(1)
    discrete = kind is None and size is None and _take_few_values(seen[:, used])
    trial = _Trial(log, sample, axes, _MOST_COUNTED if discrete else _MOST_FITTED, actions)

    usual = int(np.clip(np.sqrt(onward.sum()), 4, _FUNCTIONS))
    quadratic = isinstance(actions, Polynomials)
    best = trial.best_of(bases.gaussians(sample, axes, size or usual, quadratic))
    if size is None and 2 * usual <= _FUNCTIONS:
        larger = trial.best_of(bases.gaussians(sample, axes, 2 * usual, quadratic))
        if _clearly_better(larger, best):
            best = larger
    if discrete:
        # It gets the benefit of the doubt, since bias harms an interval more than noise does.
        exact = trial.best_of([bases.one_hot(seen, np.diag(bases.standard_scales(seen) * used))])
        if not _clearly_better(best, exact):
            best = exact
    return best.approximation, trial


def _with_classes(log: Transitions) -> Transitions:
    """Return the log with each continuous action replaced by the sides of the medians it is on."""
    if log.action.ndim == 1:
        return log
    is_high = log.action > np.median(log.action, 0)
    return log._replace(action=is_high @ 2 ** np.arange(is_high.shape[1]))


def _are_indicators(observations: np.ndarray) -> bool:
    """Return whether every observation is a one-hot vector."""
    return bool(np.isin(observations, (0, 1)).all() and (observations.sum(1) == 1).all())


def _take_few_values(observations: np.ndarray) -> bool:
    """Return whether the observations are discrete enough for a one-hot basis to be tried.

    That needs at most `_FEW_VALUES` distinct rows, and at most 1% of all rows to occur only once.
    """
    if len(bases.distinct(observations[: 4 * _FEW_VALUES])[0]) > _FEW_VALUES:
        return False
    counts = np.bincount(bases.distinct(observations)[1])
    return len(counts) <= _FEW_VALUES and np.sum(counts == 1) <= 0.01 * len(observations)


def _sample(log: Transitions, demonstrated: int) -> Float[np.ndarray, "n D"]:
    """Draw `_SAMPLE` observations from `log`, with replacement, on which to lay out a basis.

    Its first `demonstrated` transitions supply half of them, or all if it has no others. A draw is
    the observation before a transition or, with even chances if it was seen, the one after.
    """
    rng = np.random.default_rng(0)
    extra = len(log.action) - demonstrated
    rows = rng.integers(demonstrated, size=_SAMPLE)
    if extra:
        rows[::2] = demonstrated + rng.integers(extra, size=len(rows[::2]))
    after = (log.has_outcome & ~log.terminated)[rows] & (rng.random(_SAMPLE) < 0.5)
    return np.where(after[:, None], log.following[rows], log.observation[rows])


class _Tried(NamedTuple):
    """A candidate basis, and its mean squared prediction error at each held-out transition."""

    approximation: Approximation
    errors: Float[np.ndarray, " held"]


class _Trial:
    """A held-out test of how well candidate bases predict functions of the next observation.

    The functions are Gaussian bumps, which stand in for value functions. They are centred on points
    of `sample`, in the coordinates that `axes` give.
    """

    def __init__(
        self,
        log: Transitions,
        sample: np.ndarray,
        axes: np.ndarray,
        most: int,
        actions: int | Polynomials,
    ) -> None:
        """Split `log` into held-out transitions and up to `most` to fit, and place the bumps."""
        rows = np.random.default_rng(0).permutation(np.flatnonzero(log.has_outcome))
        held = min(int(_HELD_OUT * len(rows)), _MOST_HELD)
        self.tested = log.only(rows[:held])
        self.fitted = log.only(rows[held : held + most])
        self.actions = actions
        self.origin = sample.mean(0)
        self.axes = axes
        points = (sample[:_MOST_HELD] - self.origin) @ axes
        self.centres = points[:_BUMPS]
        distances = np.sort(bases.squared_distances(self.centres, points), 1)
        ranks = (np.resize(_BREADTHS, _BUMPS) * len(points)).astype(int)
        self.variances = distances[np.arange(_BUMPS), ranks].clip(1e-9)

    def best_of(
        self, candidates: list[Approximation], polynomials: Polynomials | None = None
    ) -> _Tried:
        """Return the candidate basis with the least mean held-out error, and its errors.

        If too few transitions are held out to judge by, return the first candidate. `polynomials`
        take the place of those that the test was set up with.
        """
        if len(self.tested.action) < _LEAST_HELD:
            return _Tried(candidates[0], np.zeros(1))
        tried = (_Tried(x, self._errors(x, polynomials or self.actions)) for x in candidates)
        return min(tried, key=lambda x: x.errors.mean())

    def _errors(
        self, candidate: Approximation, actions: int | Polynomials
    ) -> Float[np.ndarray, " held"]:
        """Fit the regression on the basis `candidate`, and return its error at each held-out step.

        The error is the mean square, over Gaussian test functions, of the predicted value at the
        next observation minus the actual one.
        """
        basis, anchors, projection, _ = candidate
        tested = self.tested
        ridge = regress(candidate, self.fitted, actions)
        expected = ridge.predicted(basis, tested, projection @ self._bumps(anchors))
        actual = np.where(tested.terminated[:, None], 0, self._bumps(tested.following))
        return np.mean((actual - expected.clip(0, 1)) ** 2, 1)

    def _bumps(self, observations: Float[np.ndarray, "n D"]) -> Float[np.ndarray, "n bumps"]:
        """Return the value of each Gaussian test function at each observation."""
        squares = bases.squared_distances((observations - self.origin) @ self.axes, self.centres)
        return np.exp(-squares.clip(0) / (2 * self.variances))


def _clearly_better(one: _Tried, other: _Tried) -> bool:
    """Return whether the basis `one` has a clearly lower mean held-out error than `other`.

    The gain must exceed both two standard errors and the share `_LEAST_GAIN` of `other`'s error.
    """
    gain = other.errors - one.errors
    least = max(_LEAST_GAIN * other.errors.mean(), 2 * gain.std() / np.sqrt(len(gain)))
    return bool(gain.mean() > least)
