"""What it costs to bring a reward model of one's own, or many worlds, to a fit.

Each time is that of a whole process with no compilation cache.
"""

import statistics
import sys
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd

import irlnx
from benchmarks.harness import process
from benchmarks.report import Row
from irlnx import discounts, rewards

SUBJECTS, TRIALS = 120, 15


def _seconds(*arguments: str) -> float:
    """Return the median time of three processes that each run one of the jobs below."""
    command = sys.executable, "-m", "benchmarks.composition", *arguments
    return statistics.median(process(*command) for _ in range(3))


def own_model() -> Iterator[Row]:
    """A mixed logit in willingness-to-pay space, against the same model as `Linear`."""
    work = f"a reward model of one's own, two random effects, {SUBJECTS} subjects"
    times = _seconds("logit", "own"), _seconds("logit", "linear")
    yield Row(work, "`Linear`", "float64", *times, 2, faster=False)


def shared_worlds() -> Iterator[Row]:
    """One reward and k for 16 grids of one size that differ in how slippery they are."""
    times = _seconds("grids", "16"), _seconds("grids", "1")
    yield Row("`fit_shared`, 16 grids", "one grid", "float64", *times, 2, faster=False)


class InMoney(rewards.RewardModel):
    """The reward scale * (wtp . attributes - price), from features that start with the price."""

    def __init__(self, features: np.ndarray) -> None:
        self.features = features

    def unknowns(self, mdp: Any) -> dict[str, rewards.Unknown]:
        free = rewards.Unknown(0.0)
        return {"scale": rewards.Unknown(1.0, low=0.0), "a": free, "b": free}

    def __call__(self, params: Any) -> Any:
        worth = self.features[..., 1:] @ jnp.stack([params["a"], params["b"]])
        return params["scale"] * (worth - self.features[..., 0])


def _fit_logit(kind: str) -> None:
    rng, count = np.random.default_rng(0), SUBJECTS * TRIALS
    features = rng.normal(size=(count + 1, 3, 3))
    tastes = rng.normal([1, -1], 1, (SUBJECTS, 2)).repeat(TRIALS, 0)
    worth = np.einsum("naf,nf->na", features[:count, :, 1:], tastes)
    chosen = (0.8 * (worth - features[:count, :, 0]) + rng.gumbel(size=(count, 3))).argmax(1)
    moves = {"state": np.arange(count).repeat(3), "action": [0, 1, 2] * count, "next_state": count}
    mdp = irlnx.MDP.from_table(pd.DataFrame(moves), terminal=[count])
    rows = pd.DataFrame({"episode": range(count), "state": range(count), "action": chosen})
    demos = irlnx.Demonstrations.from_table(rows.assign(subject=rows["episode"] // TRIALS), mdp)
    model = InMoney(features) if kind == "own" else rewards.Linear(features, ["price", "a", "b"])
    agent = irlnx.Agent(discounts.Exponential(1.0))
    assert irlnx.fit_population(mdp, demos, model, agent, varying=["a", "b"]).converged


def _fit_grids(count: int) -> None:
    agent = irlnx.Agent(discounts.Hyperbolic(0.5), backup="soft")
    slips = np.linspace(0.1, 0.3, count)
    worlds = [irlnx.envs.gridworld(["...."] * 4, slip=x, horizon=8).mdp for x in slips]
    features = np.random.default_rng(0).normal(size=(16, 4, 3))
    demos = [irlnx.simulate(0, mdp, features @ [1, -1, 0.5], agent, 200) for mdp in worlds]
    assert irlnx.fit_shared(worlds, demos, rewards.Linear(features), agent, learn="k")[0].converged


if __name__ == "__main__":
    if sys.argv[1] == "logit":
        _fit_logit(sys.argv[2])
    else:
        _fit_grids(int(sys.argv[2]))
