"""The ridge regression of the next observation's basis on this one's, for each action."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import sparse

from irlnx.worlds.sampled.bases import Approximation, Basis, distinct
from irlnx.worlds.sampled.transitions import Transitions

_AT_ONCE = 2**14
"""Transitions whose basis is held at once."""

_PENALTIES = 10.0 ** np.arange(-2.5, 4.5, 0.5)
"""The penalties that are tried, in transitions for each unit of roughness. The more coordinates
there are, the more of the space the data leave empty, where cross-validation sees no error. So each
coordinate after the first rules out one more of the smallest, up to `_MOST_RULED_OUT`."""

_MOST_RULED_OUT = 6

_IMAGINED, _MOST_IMAGINED = 0.005, 100
"""A further penalty is worth this share of an action's transitions, up to so many, spread over the
anchors. Without it, a close fit would swing wildly where the action was not taken."""

_NO_PENALTY = 1e-9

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

    unsmoothed: Float[np.ndarray, "A K K+1"]
    errors: Float[np.ndarray, "draws A K K+1"]
    cell_basis: Float[np.ndarray, "A M K"]
    cell_residuals: Float[np.ndarray, "A M K"]


class Ridge(NamedTuple):
    """For each action, a ridge regression of the next observation's basis on the current one's.

    With B the basis at an action's transitions, the coefficients of target j are
    axes @ diag(1 / (sizes + penalties[j])) @ axes.T @ B.T @ targets[:, j].

    Attributes:
        coefficients: As `Regression` has them.
        axes: The eigenvectors of B.T @ B, in the metric of the penalty.
        sizes: Their eigenvalues.
        penalties: The ridge penalty for each target.
    """

    coefficients: Float[np.ndarray, "A K K+1"]
    axes: Float[np.ndarray, "A K K"]
    sizes: Float[np.ndarray, "A K"]
    penalties: Float[np.ndarray, "A K"]

    def variance(
        self, basis: Basis, log: Transitions, slopes: Float[np.ndarray, "P A K K+1"]
    ) -> Float[np.ndarray, "P P"]:
        """Return the sandwich estimate of the covariance of P functions of the coefficients.

        `slopes` holds each function's gradient in the coefficients. The residuals are those of the
        transitions in `log`, on the regression's `basis`.
        """
        by_residual = self._by_residual(slopes)
        total = np.zeros((len(slopes), len(slopes)))
        for action, _, now, later, times in _chunks(basis, log):
            residuals = later - now @ self.coefficients[action, :, :-1]
            effects = np.array([np.vecdot(now @ x[action], residuals) for x in by_residual])
            total += times * effects @ effects.T
        return total

    def variance_by_cells(
        self, variations: Variations, slopes: Float[np.ndarray, "P A K K+1"]
    ) -> Float[np.ndarray, " P"]:
        """Return cluster-robust variances of P functions of the coefficients.

        `slopes` holds each function's gradient in the coefficients. A cluster, or cell, is one
        action's transitions that start nearest to one anchor observation, and `variations` has the
        sum of each one's residuals. The variances exceed the unclustered ones only if neighbours'
        residuals agree, as a poor fit makes them do.
        """
        weights = variations.cell_basis @ self._by_residual(slopes)
        return np.sum(np.vecdot(weights, variations.cell_residuals) ** 2, (1, 2))

    def _by_residual(self, slopes: np.ndarray) -> Float[np.ndarray, "P A K K"]:
        """Convert P gradients in the coefficients to gradients in the data's residuals.

        The result has a matrix W [K, K] for each function and action. A transition with the basis b
        and the residuals e moves that function by `b @ W @ e`.
        """
        slopes = slopes[..., :-1] - slopes[..., -1:] * (np.arange(slopes.shape[-2]) == 0)
        shrunk = 1 / (self.sizes[..., None] + self.penalties[:, None])
        return self.axes @ (shrunk * (self.axes.mT @ slopes))

    def errors_by_part(
        self, basis: Basis, log: Transitions, count: int
    ) -> Float[np.ndarray, "parts A K K+1"]:
        """Return the change in the coefficients that each random part of the data's noise causes.

        The transitions in `log` are split at random into `count` parts, and each part's residuals
        are regressed on `basis`. The changes are uncorrelated, so their sum under random weights of
        unit variance is a draw of the regression's sampling error.
        """
        part = np.random.default_rng(0).permutation(len(log.action)) % count
        moments = np.zeros((count, *self.axes.shape))
        for i in range(count):
            for action, _, now, later, times in _chunks(basis, log.only(part == i)):
                residuals = later - now @ self.coefficients[action, :, :-1]
                moments[i, action] += times * now.T @ residuals
        return self._fitted_to(moments, self.penalties)

    def _fitted_to(
        self, moments: Float[np.ndarray, "parts A K K"], penalties: Float[np.ndarray, "A K"]
    ) -> Float[np.ndarray, "parts A K K+1"]:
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
        quarter = np.random.default_rng(0).permutation(len(log.action)) % 4
        moments = np.zeros((4, *self.axes.shape))
        cell_basis, cell_residuals = np.zeros((2, len(self.axes), *projection.T.shape))
        cells = basis._with(centres=basis.coordinates(anchors))
        for i in range(4):
            for action, start, now, later, times in _chunks(basis, log.only(quarter == i)):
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


def regress(approximation: Approximation, log: Transitions, n_actions: int) -> Ridge:
    """Fit, for each action, a ridge regression of the next observation's basis on this one's.

    It also predicts the chance that the episode ends. Each outcome in `log` must be known. Where
    data are few, an action is taken to leave the observation as it is; or, if that fits it better,
    to lead to the same place from everywhere.
    """
    basis, _, projection, roughness = approximation
    size = len(projection)
    moments = np.zeros((n_actions, 2, size, size))
    squares = np.zeros((n_actions, size))
    counts = np.bincount(log.action, minlength=n_actions)
    for action, _, now, later, times in _chunks(basis, log):
        moments[action] += times * now.T @ now, times * now.T @ later
        squares[action] += times @ later**2
    penalties = _PENALTIES[np.clip(basis.axes.any(0).sum() - 1, 0, _MOST_RULED_OUT) :]
    fits = (
        _for_action(gram, cross, y, n, roughness, penalties)
        for (gram, cross), y, n in zip(moments, squares, counts, strict=True)
    )
    coefficients, *rest = map(np.stack, zip(*fits, strict=True))
    # The first function is 1, so its expectation is the chance of going on.
    ending = (np.arange(size) == 0)[:, None] - coefficients[..., :1]
    return Ridge(np.concatenate([coefficients, ending], -1), *rest)


def _for_action(
    gram: np.ndarray,
    cross: np.ndarray,
    squares: np.ndarray,
    count: int,
    roughness: np.ndarray | None,
    penalties: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """Fit one action's ridge regression of Y on B, from their sums of squares and products.

    B is the basis at the action's transitions, and Y is the basis one step later. Generalised
    cross-validation picks a penalty for each column of Y. Return the `coefficients`, `axes`,
    `sizes` and `penalties` that a `Ridge` holds for the action.

    Args:
        gram: B.T @ B.
        cross: B.T @ Y.
        squares: The sum of the squares in each column of Y.
        count: The number of transitions.
        roughness: As `Approximation` has it. None means an exact basis, which is not penalised.
        penalties: The penalties to try.
    """
    exact = roughness is None
    identity = np.eye(len(gram))
    roughness = np.ones(len(gram)) if roughness is None else roughness.clip(1e-6)
    penalties = np.array([_NO_PENALTY]) if exact else penalties
    imagined = 0 if exact else min(_IMAGINED * count, _MOST_IMAGINED)
    sizes, axes = np.linalg.eigh(
        (gram + imagined * identity) / np.sqrt(np.outer(roughness, roughness))
    )
    axes /= np.sqrt(roughness)[:, None]
    # A direction in which there are no data must not be fitted to rounding error.
    sizes = np.where(sizes > 1e-4 if exact else sizes > 0, sizes, 0)
    shrunk = (sizes > 0) / (sizes + penalties[:, None])
    left = np.maximum(1 - (sizes * shrunk).sum(1) / max(count, 1), 1e-3)

    def towards(prior: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Shrink towards `prior`; return the cross-validated error, coefficients and penalties."""
        along = axes.T @ (cross - gram @ prior)
        total = squares + np.diag(prior.T @ (gram @ prior - 2 * cross))
        errors = (total - (shrunk * (2 - sizes * shrunk)) @ along**2) / left[:, None] ** 2
        best = errors.argmin(0)
        coefficients = prior + axes @ (shrunk[best].T * along)
        return errors.min(0)[1:] @ (1 / roughness[1:]), coefficients, penalties[best]

    priors = [identity] if exact else [identity, np.outer(identity[0], cross[0] / max(count, 1))]
    _, coefficients, chosen = min(map(towards, priors), key=lambda x: x[0])
    return coefficients, axes, sizes, chosen


def _chunks(basis: Basis, log: Transitions) -> Iterator[tuple[Any, ...]]:
    """Yield the distinct transitions in `log` in batches, each of one action, to bound memory.

    A batch is (action, observations, `basis` at those, `basis` at the next observations, how often
    each transition occurs). The next basis is zero where the episode terminated.
    """
    for action in np.unique(log.action).tolist():
        own = log.only(np.flatnonzero(log.action == action))
        # On a lattice the same transitions recur, and each is worked out once.
        following = np.where(own.terminated[:, None], 0, own.following)
        found, positions = distinct(np.column_stack([own.observation, following, own.terminated]))
        times = np.bincount(positions)
        for first in range(0, len(found), _AT_ONCE):
            some = slice(first, first + _AT_ONCE)
            start, end = np.hsplit(found[some, :-1], 2)
            yield action, start, basis(start), basis(end) * (1 - found[some, -1:]), times[some]
