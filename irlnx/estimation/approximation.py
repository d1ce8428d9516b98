"""How far a sampled world's regression can be trusted, for the values of one fitted agent."""

import numpy as np
import pandas as pd
from scipy import spatial

from irlnx.data import Demonstrations
from irlnx.planning.acting import Plan
from irlnx.worlds import SampledWorld
from irlnx.worlds.sampled.ridge import regress
from irlnx.worlds.sampled.transitions import Transitions

_MOST_CHECKED, _MOST_FITTED = 8192, 200_000

_HELD_OUT = 0.2

_LEAST_SUPPORT = 2
"""An action has little support where fewer transitions than this show it."""

_UNSUPPORTED, _BIASED, _GROWS = 0.05, 0.25, 2.0
"""The share of choices, the bias in log-odds, and the growth of an error, that get a note."""


def diagnostics(plan: Plan, demos: Demonstrations) -> pd.DataFrame:
    """See `SampledResult.diagnostics`."""
    world, seen, rng = plan.world, demos._episodes()[0], np.random.default_rng(0)
    some = rng.permutation(len(seen.state))[:_MOST_CHECKED]
    observations, log = world.observations[seen.state[some]], world._log
    policy = plan.policy(observations, seen.time[some])
    weak = _support(world, observations) < _LEAST_SUPPORT
    error, bias = _held_out_errors(plan) * float(plan.agent.beta)
    columns = {
        "transitions": np.bincount(log.action[log.has_outcome], minlength=world.n_actions),
        "taken": policy.mean(0),
        "unsupported": (policy * weak).sum(0) / policy.sum(0).clip(1e-300),
    }
    return pd.DataFrame(columns | {"error": error, "bias": bias}, world.actions.rename("action"))


def _support(world: SampledWorld, observations: np.ndarray) -> np.ndarray:
    """How many transitions of each action have the same nearest centre as each observation."""
    basis, log = world._approximation.basis, world._log.only(world._log.has_outcome)

    def cells(points: np.ndarray) -> np.ndarray:
        parts = np.array_split(basis.coordinates(points), len(points) // _MOST_CHECKED + 1)
        return np.concatenate(list(map(basis.nearest, parts)))

    counts = np.zeros((len(basis.centres), world.n_actions))
    np.add.at(counts, (cells(log.observation), log.action), 1)
    return counts[cells(observations)]


def _held_out(world: SampledWorld) -> tuple[np.ndarray, Transitions] | None:
    """Return the coefficients without some episodes, and those episodes' transitions.

    Return None if there are too few transitions to split.
    """
    log, rng = world._log, np.random.default_rng(0)
    count = int(log.episode[-1]) + 1
    if count >= 1 / _HELD_OUT:
        held = (rng.permutation(count) < _HELD_OUT * count)[log.episode]
    else:
        held = rng.random(len(log.episode)) < _HELD_OUT

    def drawn(mask: np.ndarray, most: int) -> Transitions:
        return log.only(rng.permutation(np.flatnonzero(mask & log.has_outcome))[:most])

    fitted, tested = drawn(~held, _MOST_FITTED), drawn(held, _MOST_CHECKED)
    if not len(fitted.action) or not len(tested.action):
        return None
    return regress(world._approximation, fitted, world.n_actions).coefficients, tested


def _held_out_errors(plan: Plan) -> np.ndarray:
    """Each action's error and bias, on episodes that the regression did not see.

    Randomness gives neighbouring transitions independent residuals, and a poor fit gives them the
    same one. So the mean product of neighbours' residuals is the squared bias.
    """
    world, (basis, anchors, projection, _) = plan.world, plan.world._approximation
    found = np.full((2, world.n_actions), np.nan)
    if (split := _held_out(world)) is None:
        return found

    def value(observations: np.ndarray) -> np.ndarray:
        q, policy = plan.read(observations, min(1, (plan.solver.anchors.times or 1) - 1))
        return np.sum(policy * np.where(policy > 0, q, 0), 1)

    coefficients, tested = split
    expected = basis(tested.observation) @ (coefficients[..., :-1] @ projection @ value(anchors)).T
    following = np.where(tested.terminated[:, None], tested.observation, tested.following)
    actual = np.where(tested.terminated, 0, value(following))
    for action in range(world.n_actions):
        if (at := np.flatnonzero(tested.action == action)).size > 1:
            residuals, points = (
                actual[at] - expected[at, action],
                basis.coordinates(tested.observation[at]),
            )
            first, second = spatial.KDTree(points).query(points, 2)[1].T
            products = residuals * residuals[np.where(first == np.arange(len(at)), second, first)]
            # Only what stands out from its own noise counts.
            least = products.mean() - products.std() / np.sqrt(len(at))
            found[:, action] = np.sqrt([np.mean(residuals**2), max(least, 0)])
    return found


def growth(plan: Plan) -> float:
    """How many times as large an error in the values can grow over the agent's look-ahead.

    It follows the agent's policy. Where transitions are probabilities it is at most 1.
    """
    world, (basis, anchors, projection, _) = plan.world, plan.world._approximation
    chosen = plan.policy(anchors).T[..., None] * basis(anchors)
    step = np.sum(projection @ chosen @ world._ridge.coefficients[..., :-1], 0)
    radius = np.abs(np.linalg.eigvals(step)).max()
    return float(np.exp(min(np.log(max(radius, 1e-300)) * plan.reach, 700)))


def notes(plan: Plan, table: pd.DataFrame) -> list[str]:
    """Each reason not to trust the fit, and what would help."""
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
