"""Diagnostics of the regression that replaces a sampled world's dynamics, for a fitted agent."""

import itertools
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import spatial

from irlnx.data import Demonstrations
from irlnx.planning.acting import Plan
from irlnx.worlds import SampledWorld
from irlnx.worlds.sampled.ridge import Ridge, regress
from irlnx.worlds.sampled.transitions import Transitions

_MOST_CHECKED, _MOST_FITTED = 8192, 200_000
"""The most observations at which the regression is checked, and the most that it is refitted to."""


_HELD_OUT = 0.2
"""The share of the logged episodes that is held out to test the regression."""


_LEAST_SUPPORT = 2
"""An action has little support where fewer transitions than this show it."""

_UNSUPPORTED, _BIASED, _GROWS = 0.05, 0.25, 2.0
"""The thresholds above which `notes` reports a problem.

They are the share of choices with little support, the bias in log-odds, and the factor by which an
error in the values can grow.
"""


def diagnostics(plan: Plan, demos: Demonstrations) -> pd.DataFrame:
    """Return a table, with a row for each action, of how well a sampled world's regression fits.

    `plan` is the fitted agent's solution in that world, and `demos` has the observations at which
    its policy is checked. The columns are:

    - `transitions`: how many transitions of the action were logged;
    - `taken`: the action's mean probability under the policy;
    - `unsupported`: the share of that probability where under two logged transitions are near;
    - `error`: the root mean square error of beta * E[V(x')] on held-out episodes;
    - `bias`: the part of the error that is not due to the world's randomness.
    """
    world, seen = plan.world, demos._episodes()[0]
    some = np.random.default_rng(0).permutation(len(seen.state))[:_MOST_CHECKED]
    observations, log = world.observations[seen.state[some]], world._log
    regions = _Regions.of(world)
    policy = plan.read(observations, seen.time[some])[1] @ regions.members
    weak = _support(world, regions, observations) < _LEAST_SUPPORT
    error, bias = _held_out_errors(plan, regions) * float(plan.agent.beta)
    logged = regions.of_actions(log.action[log.has_outcome])
    columns = {
        "transitions": np.bincount(logged, minlength=len(regions.labels)),
        "taken": policy.mean(0),
        "unsupported": (policy * weak).sum(0) / policy.sum(0).clip(1e-300),
    }
    return pd.DataFrame(columns | {"error": error, "bias": bias}, regions.labels.rename("action"))


class _Regions(NamedTuple):
    """The R rows of the diagnostics: each discrete action, or equal parts of a box of actions.

    Attributes:
        world: The world.
        parts: How many there are along each dimension of the box.
        labels: Their labels.
    """

    world: SampledWorld
    parts: int
    labels: pd.Index

    @classmethod
    def of(cls, world: SampledWorld) -> Self:
        """Return the world's regions: quarters of a line, and else halves of each dimension."""
        if (box := world._box) is None:
            return cls(world, 0, world.actions)
        parts = 4 if box.dimensions == 1 else 2
        edges = np.linspace(box.low, box.high, parts + 1).T
        spans = [[f"{low:.3g} to {high:.3g}" for low, high in itertools.pairwise(x)] for x in edges]
        return cls(world, parts, pd.Index(list(map(", ".join, itertools.product(*spans)))))

    def of_actions(self, actions: np.ndarray) -> np.ndarray:
        """Return the region of each action, given as the world's log has it."""
        if (box := self.world._box) is None:
            return actions
        along = np.minimum((box.scaled(actions) + 1) / 2 * self.parts, self.parts - 1).astype(int)
        return np.ravel_multi_index(tuple(along.T), (self.parts,) * box.dimensions)

    @property
    def members(self) -> np.ndarray:
        """A matrix [A, R] that has a 1 for the region of each of the world's actions."""
        return np.eye(len(self.labels))[self.of_actions(self.world._each_action[0])]


def _support(world: SampledWorld, regions: _Regions, observations: np.ndarray) -> np.ndarray:
    """Count the logged transitions of each region near each of `observations` [n, D], as [n, R].

    A transition is near an observation if both have the same nearest centre of the basis.
    """
    basis, log = world._approximation.basis, world._log.only(world._log.has_outcome)

    def cells(points: np.ndarray) -> np.ndarray:
        """Return the index of the basis centre that is nearest to each point."""
        parts = np.array_split(basis.coordinates(points), len(points) // _MOST_CHECKED + 1)
        return np.concatenate(list(map(basis.nearest, parts)))

    counts = np.zeros((len(basis.centres), len(regions.labels)))
    np.add.at(counts, (cells(log.observation), regions.of_actions(log.action)), 1)
    return counts[cells(observations)]


def _held_out(world: SampledWorld) -> tuple[Ridge, Transitions] | None:
    """Refit the world's regression with a fifth of its logged episodes held out.

    With fewer than five episodes, single transitions are held out instead.

    Returns:
        The refitted regression and the held-out transitions, or None if either part is empty.
    """
    log, rng = world._log, np.random.default_rng(0)
    count = int(log.episode[-1]) + 1
    if count >= 1 / _HELD_OUT:
        held = (rng.permutation(count) < _HELD_OUT * count)[log.episode]
    else:
        held = rng.random(len(log.episode)) < _HELD_OUT

    def drawn(mask: np.ndarray, most: int) -> Transitions:
        """Sample at most `most` of the masked transitions that have an outcome."""
        return log.only(rng.permutation(np.flatnonzero(mask & log.has_outcome))[:most])

    fitted, tested = drawn(~held, _MOST_FITTED), drawn(held, _MOST_CHECKED)
    if not len(fitted.action) or not len(tested.action):
        return None
    return regress(
        world._approximation, fitted, world._ridge.polynomials or world.n_actions
    ), tested


def _held_out_errors(plan: Plan, regions: _Regions) -> np.ndarray:
    """Measure how well the regression predicts the plan's next-state value on held-out episodes.

    Randomness gives neighbouring transitions independent residuals, whereas a poor fit gives them
    equal ones. So the mean product of neighbours' residuals estimates the squared bias.

    Returns:
        An array [2, R] with each region's root mean square error, and then the size of its bias, in
        units of value. Both are NaN for a region with fewer than two held-out transitions.
    """
    world, (basis, anchors, projection, _) = plan.world, plan.world._approximation
    found = np.full((2, len(regions.labels)), np.nan)
    if (split := _held_out(world)) is None:
        return found

    def value(observations: np.ndarray) -> np.ndarray:
        """Return the expectation of Q under the plan's policy, at each observation."""
        q, policy = plan.read(observations, min(1, (plan.solver.anchors.times or 1) - 1))
        return np.sum(policy * np.where(policy > 0, q, 0), 1)

    ridge, tested = split
    expected = ridge.predicted(basis, tested, (projection @ value(anchors))[:, None])[:, 0]
    following = np.where(tested.terminated[:, None], tested.observation, tested.following)
    actual = np.where(tested.terminated, 0, value(following))
    for region in range(len(regions.labels)):
        if (at := np.flatnonzero(regions.of_actions(tested.action) == region)).size > 1:
            residuals = actual[at] - expected[at]
            points = basis.coordinates(tested.observation[at])
            first, second = spatial.KDTree(points).query(points, 2)[1].T
            products = residuals * residuals[np.where(first == np.arange(len(at)), second, first)]
            # One standard error is subtracted, so that noise alone seldom shows as a bias.
            least = products.mean() - products.std() / np.sqrt(len(at))
            found[:, region] = np.sqrt([np.mean(residuals**2), max(least, 0)])
    return found


def growth(plan: Plan) -> float:
    """Return the factor by which an error in the values can grow over the agent's look-ahead.

    The factor is the spectral radius of the regression's transition operator under the plan's
    policy, to the power of the steps that `plan.reach` has after the first. With true transition
    probabilities it would be at most 1.
    """
    world, (basis, anchors, projection, _) = plan.world, plan.world._approximation
    loadings = plan.read(anchors, 0)[1] @ world._ridge.loadings(world._each_action[0])
    chosen = loadings.T[..., None] * basis(anchors)
    step = np.sum(projection @ chosen @ world._ridge.blocks[..., :-1], 0)
    radius = np.abs(np.linalg.eigvals(step)).max()
    return float(np.exp(min(np.log(max(radius, 1e-300)) * max(plan.reach - 1, 0), 700)))


def notes(plan: Plan, table: pd.DataFrame) -> list[str]:
    """Return a message, with a remedy, for each reason to distrust a fit in a sampled world.

    The reasons are too few logged transitions, a biased regression, a recursion that diverges, and
    a look-ahead that had to be assumed. `table` is what `diagnostics` returns for `plan`.
    """
    found, weights = [], table["taken"]
    if (share := weights @ table["unsupported"]) > _UNSUPPORTED:
        worst = table.index.tolist()[(weights * table["unsupported"]).argmax()]
        found.append(
            f"Little support: {share:.0%} of the fitted agent's choices, most of all "
            f"action {worst!r}, are where hardly any logged transition shows what follows. Add "
            "transitions from there in extra=, or lower basis_size."
        )
    if (bias := np.sqrt(weights @ table["bias"].fillna(0) ** 2)) > _BIASED:
        found.append(
            f"On held-out episodes the expectation is off by about {bias:.2g} in log-odds, beyond "
            "the world's randomness (see .diagnostics), and so may the policy be. Raise "
            "basis_size, and log more transitions."
        )
    if (factor := growth(plan)) > _GROWS:
        found.append(
            f"The recursion diverges: over the look-ahead it would magnify errors {factor:.2g} "
            "times, and only the range of the values holds it. Log more transitions of every "
            "action, lower basis_size, or look fewer steps ahead with discount.truncated(n)."
        )
    if (depth := plan.solver.assumed_depth) is not None:
        found.append(
            f"The agent looks {depth} steps ahead, the length of the longest episode. To say "
            "otherwise, use discount.truncated(n) or give the world a horizon."
        )
    return found
