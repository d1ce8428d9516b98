"""Draws of an estimated world's dynamics: what they might have been, had other data been logged."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from irlnx.likelihood.reward_functions import paid_in
from irlnx.worlds import MDP, SampledWorld
from irlnx.worlds.sampled.ridge import parts_of

_SHARED = 0.99
"""A changed world's transitions from a state and action are the estimated ones if they contain this
share of those. Otherwise they were set by hand, and so are known."""

_PARTS = 128
"""A sampled world's transitions are split into this many sets, each with one multiplier."""


class TableDraws(NamedTuple):
    """N bootstrap draws of the probabilities of a tabular world that was estimated from counts.

    Attributes:
        world: The world, as `estimate_world` gave it.
        probabilities: The probability of each of its transitions in each draw.
        initial: Its initial distribution in each draw.
    """

    world: MDP
    probabilities: Float[np.ndarray, "N transitions"]
    initial: Float[np.ndarray, "N S"]

    @classmethod
    def of(cls, world: MDP, count: int, rng: Any) -> "TableDraws":
        """Draw `count` versions of an estimated world's transition and initial probabilities.

        Each distribution is drawn from a Dirichlet with the observed counts, which is the Bayesian
        bootstrap (Rubin 1981). `rng` is a NumPy generator.
        """
        assert world._structure.observed is not None
        seen = world._probability * world._structure.observed[world._pair]
        initial = np.tile(world.initial, (count, 1))
        if episodes := world._structure.started:
            initial = _dirichlet(
                world.initial * episodes, np.zeros(world.n_states, int), count, rng
            )
        return cls(world, _dirichlet(seen, np.asarray(world._pair), count, rng), initial)

    def moves(self, slopes: Float[np.ndarray, "P transitions"]) -> Float[np.ndarray, "N P"]:
        """Return the first-order change in P quantities, such as fitted parameters, in each draw.

        `slopes` has their derivatives in the world's transition probabilities.
        """
        return (self.probabilities - self.world._probability) @ slopes.T

    def applied(self, other: MDP, reward: Any, draw: int) -> tuple[MDP, Any]:
        """Return the world `other` and its `reward`, with the probabilities of draw number `draw`.

        `other` is the estimated world or a counterfactual version of it. Only the transitions and
        the initial distribution that it shares with the estimated world are changed. A reward by
        transition is averaged again under the new probabilities.
        """
        own = self.world
        if (other._states, other._actions) != (own._states, own._actions):
            return other, reward
        keys, wanted = (
            np.asarray(x._pair, np.int64) * own.n_states + x._target for x in (own, other)
        )
        order = np.argsort(keys)
        at = order[np.searchsorted(keys, wanted, sorter=order).clip(max=len(keys) - 1)]
        matched = keys[at] == wanted
        common = np.minimum(own._probability[at], other._probability) * matched
        shared = matched & (np.bincount(other._pair, common)[other._pair] >= _SHARED)
        ratios = np.where(shared, self.probabilities[draw, at] / own._probability[at], 1)
        chances = other._probability * ratios
        drawn = other.with_probabilities(chances / np.bincount(other._pair, chances)[other._pair])
        if np.allclose(other.initial, own.initial, 1e-6, 0):
            drawn = drawn._with(initial=self.initial[draw])
        return drawn, paid_in(drawn, reward)


class RegressionDraws(NamedTuple):
    """N bootstrap draws of the regression that stands for a `SampledWorld`'s dynamics.

    Attributes:
        world: The world as it was estimated.
        errors: The part of the coefficients' error that each of G sets of transitions causes.
        multipliers: For each draw, the standard normal number by which each part is multiplied.
        starts: For each draw, the share of episodes that start at each of `world._starts`.
    """

    world: SampledWorld
    errors: Float[np.ndarray, "G A K K+1"]
    multipliers: Float[np.ndarray, "N G"]
    starts: Float[np.ndarray, "N starts"]

    @classmethod
    def of(cls, world: SampledWorld, count: int, rng: Any) -> "RegressionDraws":
        """Draw `count` versions of a sampled world's regression coefficients and starting states.

        The coefficients come from a multiplier bootstrap, in antithetic pairs, and the shares of
        the starting states from a Bayesian bootstrap. `rng` is a NumPy generator.
        """
        log = world._log.only(world._log.has_outcome)
        errors = world._ridge.errors_by_part(world._approximation.basis, log, _PARTS)
        half = rng.normal(size=(-(-count // 2), _PARTS))
        episodes = world._starts[1] * (world.demos.n_episodes or 1)
        starts = _dirichlet(episodes, np.zeros(len(episodes), int), count, rng)
        return cls(world, errors, np.concatenate([half, -half])[:count], starts)

    def moves(self, slopes: Float[np.ndarray, "P estimates"]) -> Float[np.ndarray, "N P"]:
        """Return the first-order change in P quantities, such as fitted parameters, in each draw.

        `slopes` has their derivatives in the world's `Regression.estimates`. Those in the
        projection do not count.
        """
        in_coefficients, _, by_reward = self.world._split(slopes)
        by_part = np.einsum("gakl,pakl->gp", self.errors, in_coefficients)
        np.add.at(by_part, parts_of(by_reward.shape[1], _PARTS), by_reward.T)
        return self.multipliers @ by_part

    def applied(self, other: Any, reward: Any, draw: int) -> tuple[Any, Any]:
        """Return the world `other` with the coefficients and starting states of draw number `draw`.

        It is returned in a pair with `reward`, which is unchanged. A world that does not share the
        estimated world's regression is unchanged too.
        """
        ridge = self.world._ridge
        if getattr(other, "_ridge", None) is not ridge:
            return other, reward
        moved = ridge.coefficients + np.tensordot(self.multipliers[draw], self.errors, 1)
        drawn = dataclasses.replace(other, _ridge=ridge._replace(coefficients=moved))
        vars(drawn)["_starts"] = self.world._starts[0], self.starts[draw]
        return drawn, reward


WorldDraws = TableDraws | RegressionDraws


def world_draws(world: Any, count: int, rng: Any) -> WorldDraws:
    """Return `count` bootstrap draws of the dynamics of an estimated world, tabular or sampled."""
    return (TableDraws if world._is_tabular else RegressionDraws).of(world, count, rng)


def _dirichlet(counts: np.ndarray, group: np.ndarray, size: int, rng: Any) -> np.ndarray:
    """Draw `size` sets of probabilities from Dirichlet distributions with the parameters `counts`.

    `counts` [M] is split into separate distributions by the indices in `group` [M], so each row of
    the result [size, M] sums to 1 within each group. The draws form a Latin hypercube, whose
    percentiles settle sooner than those of random ones.
    """
    from scipy import special

    strata = rng.permuted(np.tile(np.arange(size), (len(counts), 1)), axis=1)
    gammas = np.zeros(strata.shape)
    gammas[counts > 0] = special.gammaincinv(
        counts[counts > 0, None], (strata[counts > 0] + 0.5) / size
    )
    totals = np.zeros((group.max() + 1, size))
    np.add.at(totals, group, gammas)
    return (gammas / totals[group]).T
