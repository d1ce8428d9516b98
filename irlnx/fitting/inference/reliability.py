"""How much of the information about each parameter is only noise in a sampled world's regression.

Where the decisions hardly tell parameters apart, that noise does it for them. The likelihood then
has a sharp peak in the wrong place, as it does in a regression with weak instruments.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd

from irlnx.fitting.inference import approximation
from irlnx.fitting.inference.diagnosis import NOT_IDENTIFIED
from irlnx.fitting.inference.fitted import Fitted
from irlnx.model import Demonstrations, SampledWorld
from irlnx.planning.acting import Plan

_MOST_PARAMETERS, _DECISIONS = 32, 4096

_TOO_MUCH = 0.05
"""The share that gets a note."""

Planner = Callable[[SampledWorld, np.ndarray], Plan]
"""The plan in a world, for a vector of parameters."""


def noise_shares(
    fitted: Fitted, world: SampledWorld, demos: Demonstrations, plan: Planner
) -> np.ndarray:
    """For each entry, the share of its Fisher information that is noise, or 0 if not worked out.

    Fitting the regression without some episodes adds a known part of its noise to every score.
    """
    space, found, rng = fitted.objective.space, fitted.estimate, np.random.default_rng(0)
    free, shares = np.flatnonzero(space.estimated), np.zeros(space.size)
    checkable = found.converged and found.inflation is not None and not space.nuisance
    if not checkable or len(free) > _MOST_PARAMETERS or NOT_IDENTIFIED in found.status:
        return shares
    if (split := approximation.held_out(world)) is None:
        return shares
    seen = demos._episodes()[0]
    some = rng.permutation(len(seen.state))[:_DECISIONS]
    visited = world.observations[seen.state[some]], seen.time[some]

    def log_policies(params: np.ndarray) -> np.ndarray:
        policies = [plan(x, params).policy(*visited) for x in (world, split.world)]
        return np.log(np.maximum(policies, 1e-30))

    # As small as rounding allows, or a later self might change its best action within one.
    steps = np.finfo(fitted.settings.dtype).eps ** (1 / 3) * fitted.step_size
    steps = np.where(found.params + steps > space.high, -steps, steps)
    moved = found.params + np.diag(steps)[free]
    clean, noisy = np.stack([log_policies(x) for x in (found.params, *moved)], 1)
    chances, scores = np.exp(clean[0]), clean[1:] - clean[0]
    information, noise = (
        np.einsum("na,ina,jna->ij", chances, x, x) for x in (scores, noisy[1:] - noisy[0] - scores)
    )
    # Each entry is moved with the others following it, as along its profile.
    along = np.linalg.pinv(information)
    whole, part = (np.diag(along @ x @ along) for x in (information, noise / split.added_noise))
    shares[free] = np.minimum(part / whole.clip(1e-300), 1)
    return shares


def notes(shares: pd.Series) -> list[str]:
    """A note on those parameters of which too much is noise."""
    if (weak := shares[shares > _TOO_MUCH]).empty:
        return []
    return [
        f"Weakly identified: {', '.join(weak.index)}. About {weak.max():.0%} of the information on "
        f"{weak.idxmax()} is noise in the estimated dynamics, which biases these beyond their "
        "intervals. Hold the agent's parameters fixed, or log many more transitions in extra=."
    ]
