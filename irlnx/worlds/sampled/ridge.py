"""The ridge regression of the next observation's basis on this one's, and on the action.

Discrete actions each have a regression of their own, whose inputs are the K basis functions.
Continuous ones form a single group, whose inputs are the products of those with J polynomials.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import sparse

from irlnx.pytree import array_module
from irlnx.worlds.sampled.bases import NO_POLYNOMIAL, Approximation, Basis, Quadratics, distinct
from irlnx.worlds.sampled.polynomials import Polynomials
from irlnx.worlds.sampled.transitions import Transitions

_AT_ONCE = 2**21
"""How many of the regression's inputs are held at once, over all transitions of a batch."""

_PENALTIES = 10.0 ** np.arange(-2.5, 4.5, 0.5)
"""The penalties that are tried, in transitions for each unit of roughness. The more coordinates
there are, the more of the space the data leave empty, where cross-validation sees no error. So each
coordinate after the first rules out one more of the smallest, up to `_MOST_RULED_OUT`."""

_MOST_RULED_OUT = 6

_IMAGINED, _MOST_IMAGINED = 0.005, 100
"""A further penalty is worth this share of an action's transitions, up to so many, spread over the
anchors. Without it, a close fit would swing wildly where the action was not taken."""

_NO_PENALTY = 1e-9

_SMOOTHEST = 5
"""How many of the first basis functions stand in for a reward, in choosing its penalty."""

_UNSEEN = 1e-4
"""With no penalty, a direction with less than this share of a transition has none."""

_UNSMOOTHED = 0.1
"""The share of its penalty with which a regression is fitted again to its own residuals."""

_SIGNS = np.array([[1, 1, -1, -1], [1, -1, 1, -1], [1, -1, -1, 1]])
"""The three ways to set one half of the transitions against the other, by quarters."""


class Variations(NamedTuple):
    """Alternative coefficients and local residuals, which show a ridge regression's errors.

    Attributes:
        unsmoothed: The coefficients with nearly all of the penalty's shrinkage undone.
        errors: Uncorrelated draws of the error that the world's randomness leaves in those.
        cell_basis: The mean basis over each action's transitions from nearest to each anchor.
        cell_residuals: The sum of those transitions' residuals under `unsmoothed`.
    """

    unsmoothed: Float[np.ndarray, "G I K+1"]
    errors: Float[np.ndarray, "draws G I K+1"]
    cell_basis: Float[np.ndarray, "G M I"]
    cell_residuals: Float[np.ndarray, "G M K"]


class Ridge(NamedTuple):
    """For each of G groups of actions, a ridge regression of the next observation's basis.

    With B the I inputs at a group's transitions, the coefficients of target j are
    axes @ diag(1 / (sizes + penalties[j])) @ axes.T @ B.T @ targets[:, j].

    Attributes:
        coefficients: As `Regression` has them.
        axes: The eigenvectors of B.T @ B, in the metric of the penalty.
        sizes: Their eigenvalues.
        penalties: The ridge penalty for each target.
        polynomials: The functions of the action, if it is continuous.
    """

    coefficients: Float[np.ndarray, "G I K+1"]
    axes: Float[np.ndarray, "G I I"]
    sizes: Float[np.ndarray, "G I"]
    penalties: Float[np.ndarray, "G K"]
    polynomials: Polynomials | None = None

    @property
    def blocks(self) -> Float[np.ndarray, "J K K+1"]:
        """The coefficients for each of the J functions of the action that `loadings` gives."""
        targets = self.coefficients.shape[-1]
        return self.coefficients.reshape(-1, targets - 1, targets)

    def loadings(self, actions: Any) -> Float[np.ndarray, "n J"]:
        """Return the J functions of each action: its polynomials, or else indicators."""
        if self.polynomials is not None:
            return self.polynomials(actions)
        return array_module(actions).eye(len(self.coefficients))[actions]

    def predicted(
        self, basis: Basis, log: Transitions, weights: Float[np.ndarray, "K columns"]
    ) -> Float[np.ndarray, "N columns"]:
        """Predict the functions with these `weights` at each transition's next observation."""
        now = basis(log.observation)
        pairs = zip(self.loadings(log.action).T, self.blocks[..., :-1] @ weights, strict=True)
        return np.sum([loading[:, None] * (now @ own) for loading, own in pairs], 0)

    def gain(self, basis: Basis, more: Transitions | None) -> Float[np.ndarray, "G I I"]:
        """Return the matrix that takes B.T @ y to the coefficients of any other target y.

        B is at this regression's transitions, and at any `more`. The penalty is the median of those
        that were chosen for the smoothest basis functions. The roughest are mostly noise, and their
        penalties would flatten a reward.
        """
        sizes = self.sizes + np.median(self.penalties[:, :_SMOOTHEST], 1, keepdims=True)
        axes = self.axes
        if more is not None:
            grams = sizes[..., None] * np.eye(sizes.shape[1])
            for group, _, now, _, times in _chunks(basis, more, self.polynomials):
                along = now @ axes[group]
                grams[group] += times * along.T @ along
            sizes, turned = np.linalg.eigh(grams)
            axes = axes @ turned
        return axes * ((sizes > _UNSEEN) / sizes.clip(_UNSEEN))[:, None] @ axes.mT

    def effects(
        self, basis: Basis, log: Transitions, slopes: Float[np.ndarray, "P G I K+1"]
    ) -> Float[np.ndarray, "P N"]:
        """Return how far the residuals of each transition in `log` move P functions.

        `slopes` holds each function's gradient in the coefficients. The sum of the outer products
        of the result's columns is the sandwich estimate of the functions' covariance.
        """
        by_residual = self._by_residual(slopes)
        found = np.zeros((len(slopes), len(log.action)))
        for group, rows in _groups(log, self.polynomials):
            chunks = _chunks(basis, log.only(rows), self.polynomials)
            parts = []
            for _, _, now, later, _ in chunks:
                residuals = later - now @ self.coefficients[group, :, :-1]
                parts.append([np.vecdot(now @ x[group], residuals) for x in by_residual])
            found[:, rows] = np.hstack(parts)[:, _distinct(log.only(rows))[1]]
        return found

    def variance_by_cells(
        self, variations: Variations, slopes: Float[np.ndarray, "P G I K+1"]
    ) -> Float[np.ndarray, " P"]:
        """Return cluster-robust variances of P functions of the coefficients.

        `slopes` holds each function's gradient in the coefficients. A cluster, or cell, is one
        action's transitions that start nearest to one anchor observation, and `variations` has the
        sum of each one's residuals. The variances exceed the unclustered ones only if neighbours'
        residuals agree, as a poor fit makes them do.
        """
        weights = variations.cell_basis @ self._by_residual(slopes)
        return np.sum(np.vecdot(weights, variations.cell_residuals) ** 2, (1, 2))

    def _by_residual(self, slopes: np.ndarray) -> Float[np.ndarray, "P G I K"]:
        """Convert P gradients in the coefficients to gradients in the data's residuals.

        The result has a matrix W [K, K] for each function and action. A transition with the basis b
        and the residuals e moves that function by `b @ W @ e`.
        """
        slopes = slopes[..., :-1] - slopes[..., -1:] * (np.arange(slopes.shape[-1] - 1) == 0)
        shrunk = 1 / (self.sizes[..., None] + self.penalties[:, None])
        return self.axes @ (shrunk * (self.axes.mT @ slopes))

    def errors_by_part(
        self, basis: Basis, log: Transitions, count: int
    ) -> Float[np.ndarray, "parts G I K+1"]:
        """Return the change in the coefficients that each random part of the data's noise causes.

        The transitions in `log` are split at random into `count` parts, and each part's residuals
        are regressed on `basis`. The changes are uncorrelated, so their sum under random weights of
        unit variance is a draw of the regression's sampling error.
        """
        part = parts_of(len(log.action), count)
        moments = np.zeros((count, *self.coefficients[..., :-1].shape))
        for i in range(count):
            for action, _, now, later, times in _chunks(
                basis, log.only(part == i), self.polynomials
            ):
                residuals = later - now @ self.coefficients[action, :, :-1]
                moments[i, action] += times * now.T @ residuals
        return self._fitted_to(moments, self.penalties)

    def _fitted_to(
        self, moments: Float[np.ndarray, "parts G I K"], penalties: Float[np.ndarray, "G K"]
    ) -> Float[np.ndarray, "parts G I K+1"]:
        """Return the changes to the coefficients that a ridge regression of residuals gives.

        `moments` is B.T @ residuals for each part of the data and each action, where B is the basis
        at those transitions. `penalties` has the ridge penalty for each column of residuals.
        """
        sizes = self.sizes[..., None]
        shrunk = (sizes > 0) / (sizes + penalties[:, None])
        changes = self.axes @ (shrunk * (self.axes.mT @ moments))
        # What is added to the chance of going on is taken from that of ending.
        return np.concatenate([changes, -changes[..., :1]], -1)

    def variations(self, approximation: Approximation, log: Transitions) -> Variations:
        """Estimate the regression's shrinkage bias and noise, by refitting its residuals in `log`.

        The refit has a tenth of the penalty. The result has the coefficients with that shrinkage
        undone; three draws of their sampling error, each a difference between two halves of the
        transitions; and the remaining residuals, summed by action and nearest anchor observation.
        """
        basis, anchors, projection, _ = approximation
        quarter = parts_of(len(log.action), 4)
        moments = np.zeros((4, *self.coefficients[..., :-1].shape))
        cell_basis = np.zeros((len(self.axes), len(anchors), self.axes.shape[1]))
        cell_residuals = np.zeros((len(self.axes), *projection.T.shape))
        cells = basis._with(centres=basis.coordinates(anchors))
        for i in range(4):
            for action, start, now, later, times in _chunks(
                basis, log.only(quarter == i), self.polynomials
            ):
                residuals = later - now @ self.coefficients[action, :, :-1]
                moments[i, action] += times * now.T @ residuals
                places = cells.nearest(basis.coordinates(start)), np.arange(len(start))
                sums = sparse.csr_array((times, places), (len(anchors), len(start)))
                cell_basis[action] += sums @ now
                cell_residuals[action] += sums @ residuals
        changes = self._fitted_to(moments, _UNSMOOTHED * self.penalties)
        cell_residuals -= cell_basis @ changes.sum(0)[..., :-1]
        # The first function is 1, so its sum is the count.
        cell_basis /= cell_basis[..., :1].clip(1)
        errors = np.tensordot(_SIGNS, changes, 1)
        return Variations(self.coefficients + changes.sum(0), errors, cell_basis, cell_residuals)


def regress(approximation: Approximation, log: Transitions, actions: int | Polynomials) -> Ridge:
    """Fit a ridge regression of the next observation's basis on this one's, and on the action.

    `actions` is the number of discrete actions, or the functions of a continuous one. The
    regression also predicts the chance that the episode ends. Each outcome in `log` must be known.
    Where data are few, an action is taken to leave the observation as it is; or, if that fits it
    better, to lead to the same place from everywhere.
    """
    basis, _, projection, roughness = approximation
    size = len(projection)
    polynomials = actions if isinstance(actions, Polynomials) else None
    groups = 1 if isinstance(actions, Polynomials) else actions
    is_free = np.zeros(size, bool)
    if polynomials is not None:
        roughness = _roughness_of_products(approximation, polynomials)
        is_free = roughness == 0
    inputs = len(is_free)
    grams = np.zeros((groups, inputs, inputs))
    crosses = np.zeros((groups, inputs, size))
    squares = np.zeros((groups, size))
    counts = np.zeros(groups, int)
    for group, _, now, later, times in _chunks(basis, log, polynomials):
        weighted = np.sqrt(times)[:, None] * now
        grams[group] += weighted.T @ weighted
        crosses[group] += now.T @ (times[:, None] * later)
        squares[group] += times @ later**2
        counts[group] += times.sum()
    penalties = _PENALTIES[np.clip(basis.axes.any(0).sum() - 1, 0, _MOST_RULED_OUT) :]
    sums = zip(grams, crosses, squares, counts, strict=True)
    fits = (_for_action(*own, roughness, is_free, penalties) for own in sums)
    coefficients, axes, sizes, chosen = map(np.stack, zip(*fits, strict=True))
    # The first input is 1, so its expectation is the chance of going on.
    ending = (np.arange(inputs) == 0)[:, None] - coefficients[..., :1]
    return Ridge(np.concatenate([coefficients, ending], -1), axes, sizes, chosen, polynomials)


def _roughness_of_products(approximation: Approximation, polynomials: Polynomials) -> np.ndarray:
    """Return the roughness of the product of each function of the action with each of the basis.

    It is zero for the polynomials of the observation and the action up to the second degree. So
    linear dynamics with a quadratic value suffer no shrinkage.
    """
    basis, _, projection, roughness = approximation
    of_basis = np.ones(len(projection)) if roughness is None else roughness.clip(1)
    degrees = np.where(np.arange(len(projection)) == 0, 0, NO_POLYNOMIAL)
    degrees = basis.degrees if isinstance(basis, Quadratics) else degrees
    is_free = np.add.outer(polynomials.degrees.sum(1), degrees) <= 2
    return np.where(is_free, 0, np.outer(polynomials.roughness, of_basis)).ravel()


def _for_action(
    gram: np.ndarray,
    cross: np.ndarray,
    squares: np.ndarray,
    count: int,
    roughness: np.ndarray | None,
    is_free: np.ndarray,
    penalties: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """Fit one group's ridge regression of Y on B, from their sums of squares and products.

    B has the inputs at the group's transitions, and Y is the basis one step later. Generalised
    cross-validation picks a penalty for each column of Y. Return the `coefficients`, `axes`,
    `sizes` and `penalties` that a `Ridge` holds for the group.

    Args:
        gram: B.T @ B.
        cross: B.T @ Y.
        squares: The sum of the squares in each column of Y.
        count: The number of transitions.
        roughness: As `Approximation` has it, for each input. None means an exact basis, which is
            not penalised.
        is_free: A mask of the inputs that are spared the penalty of imagined transitions.
        penalties: The penalties to try.
    """
    exact = roughness is None
    identity = np.eye(len(gram))
    roughness = np.ones(len(gram)) if roughness is None else roughness.clip(1e-6)
    penalties = np.array([_NO_PENALTY]) if exact else penalties
    imagined = 0 if exact else min(_IMAGINED * count, _MOST_IMAGINED)
    sizes, axes = np.linalg.eigh(
        (gram + imagined * np.diag(~is_free)) / np.sqrt(np.outer(roughness, roughness))
    )
    axes /= np.sqrt(roughness)[:, None]
    # A direction in which there are no data must not be fitted to rounding error.
    sizes = np.where(sizes > _UNSEEN if exact else sizes > 0, sizes, 0)
    shrunk = (sizes > 0) / (sizes + penalties[:, None])
    left = np.maximum(1 - (sizes * shrunk).sum(1) / max(count, 1), 1e-3)

    def towards(prior: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Shrink towards `prior`; return the cross-validated error, coefficients and penalties."""
        along = axes.T @ (cross - gram @ prior)
        total = squares + np.diag(prior.T @ (gram @ prior - 2 * cross))
        errors = (total - (shrunk * (2 - sizes * shrunk)) @ along**2) / left[:, None] ** 2
        best = errors.argmin(0)
        coefficients = prior + axes @ (shrunk[best].T * along)
        return errors.min(0)[1:] @ (1 / roughness[1 : len(squares)]), coefficients, penalties[best]

    staying = np.eye(*cross.shape)
    priors = [staying] if exact else [staying, np.outer(identity[0], cross[0] / max(count, 1))]
    _, coefficients, chosen = min(map(towards, priors), key=lambda x: x[0])
    return coefficients, axes, sizes, chosen


def parts_of(transitions: int, count: int) -> np.ndarray:
    """Share so many transitions evenly and at random among `count` parts, always in one way."""
    return np.random.default_rng(0).permutation(transitions) % count


def _groups(log: Transitions, polynomials: Polynomials | None) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each group of actions that `log` has, with the positions of its transitions."""
    if polynomials is not None:
        yield 0, np.arange(len(log.action))
        return
    for action in np.unique(log.action).tolist():
        yield action, np.flatnonzero(log.action == action)


def _distinct(log: Transitions) -> tuple[np.ndarray, np.ndarray]:
    """Return a position in `log` of each distinct transition, and each one's place among those."""
    following = np.where(log.terminated[:, None], 0, log.following)
    places = distinct(np.column_stack([log.observation, following, log.terminated, log.action]))[1]
    return np.unique(places, return_index=True)[1], places


def _chunks(
    basis: Basis, log: Transitions, polynomials: Polynomials | None
) -> Iterator[tuple[Any, ...]]:
    """Yield the distinct transitions in `log` in batches, each of one group, to bound memory.

    A batch is (group, observations, the regression's inputs, `basis` at the next observations, how
    often each transition occurs). The next basis is zero where the episode terminated.
    """
    size = _AT_ONCE // (basis.mixing.shape[1] * (1 if polynomials is None else len(polynomials)))
    for group, rows in _groups(log, polynomials):
        # On a lattice the same transitions recur, and each is worked out once.
        firsts, places = _distinct(log.only(rows))
        times = np.bincount(places)
        for first in range(0, len(firsts), size):
            some = log.only(rows[firsts[first : first + size]])
            goes_on = ~some.terminated[:, None]
            now = basis(some.observation)
            if polynomials is not None:
                now = (polynomials(some.action)[:, :, None] * now[:, None]).reshape(len(now), -1)
            later = basis(np.where(goes_on, some.following, 0)) * goes_on
            yield group, some.observation, now, later, times[first : first + size]
