"""The ridge regression of the next observation's basis on this one's, for each action."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from irlnx.model.sampled.bases import Approximation, Basis, distinct
from irlnx.model.sampled.transitions import Transitions

_AT_ONCE = 2**14
"""Transitions whose basis is held at once."""

_PENALTIES = 10.0 ** np.arange(-2.5, 4.5, 0.5)
"""Those tried, in transitions for each unit of roughness. The more coordinates there are, the more
of the space the data leave empty, where cross-validation sees no error. So each coordinate after
the first rules out one more of the smallest, up to `_MOST_RULED_OUT`."""

_MOST_RULED_OUT = 6

_IMAGINED, _MOST_IMAGINED = 0.005, 100
"""A further penalty is worth this share of an action's transitions, up to so many, spread over the
anchors. Without it, a close fit would swing wildly where the action was not taken."""

_NO_PENALTY = 1e-9


class Ridge(NamedTuple):
    """The fitted regressions. With B the basis at an action's transitions, the coefficients of
    target j are axes @ diag(1 / (sizes + penalties[j])) @ axes.T @ B.T @ targets[:, j].

    Attributes:
        coefficients: As `Regression` has them.
        axes: The eigenvectors of B.T @ B, in the metric of the penalty.
        sizes: Their eigenvalues.
        penalties: For each target.
    """

    coefficients: Float[np.ndarray, "A K K+1"]
    axes: Float[np.ndarray, "A K K"]
    sizes: Float[np.ndarray, "A K"]
    penalties: Float[np.ndarray, "A K"]

    def variance(
        self, basis: Basis, log: Transitions, slopes: Float[np.ndarray, "P A K K+1"]
    ) -> Float[np.ndarray, "P P"]:
        """The covariance of P linear functions of the coefficients, from the residuals in `log`."""
        slopes = slopes[..., :-1] - slopes[..., -1:] * (np.arange(slopes.shape[-2]) == 0)
        shrunk = 1 / (self.sizes[..., None] + self.penalties[:, None])
        by_residual = self.axes @ (shrunk * (self.axes.mT @ slopes))
        total = np.zeros((len(slopes), len(slopes)))
        for action, now, later, times in _chunks(basis, log):
            residuals = later - now @ self.coefficients[action, :, :-1]
            effects = np.array([np.vecdot(now @ x[action], residuals) for x in by_residual])
            total += times * effects @ effects.T
        return total


def regress(approximation: Approximation, log: Transitions, n_actions: int) -> Ridge:
    """The regressions on transitions whose outcomes are all known.

    Where data are few, an action is taken to leave the observation as it is; or, if that fits it
    better, to lead to the same place from everywhere.
    """
    basis, _, projection, roughness = approximation
    size = len(projection)
    moments = np.zeros((n_actions, 2, size, size))
    squares, counts = np.zeros((n_actions, size)), np.bincount(log.action, minlength=n_actions)
    for action, now, later, times in _chunks(basis, log):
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
    """One action's part of a `Ridge`. Generalised cross-validation picks each target's penalty."""
    exact, identity = roughness is None, np.eye(len(gram))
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
    """Some of an action's transitions: it, the basis before and after, and each one's count.

    After an end the basis is zero.
    """
    for action in np.unique(log.action).tolist():
        rows = np.flatnonzero(log.action == action)
        for first in range(0, len(rows), _AT_ONCE):
            some = log.only(rows[first : first + _AT_ONCE])
            # On a lattice the same transitions recur, and each is worked out once.
            following = np.where(some.terminated[:, None], 0, some.following)
            found, positions = distinct(
                np.column_stack([some.observation, following, some.terminated])
            )
            now, later = map(basis, np.hsplit(found[:, :-1], 2))
            yield action, now, later * (1 - found[:, -1:]), np.bincount(positions)
