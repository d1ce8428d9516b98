"""pylcm's solution of the life-cycle model in `benchmarks/variables.py`, in float64."""

import dataclasses
import time

import jax
import jax.numpy as jnp
import lcm
import numpy as np
from common import given, reply, timed
from lcm.entry_point import get_lcm_function

jax.config.update("jax_enable_x64", True)
wealths, shares, wages, profile = (given[x] for x in ("wealths", "shares", "wages", "profile"))


def cash(wealth: jax.Array, wage: jax.Array, _period: int) -> jax.Array:
    return wealth + jnp.asarray(wages)[wage] * jnp.asarray(profile)[_period]


def utility(cash: jax.Array, share: jax.Array, weight: float) -> jax.Array:
    return weight * jnp.log(share * cash)


def next_wealth(cash: jax.Array, share: jax.Array) -> jax.Array:
    return jnp.minimum(float(given["interest"]) * (1 - share) * cash, wealths[-1])


def share_constraint(share: jax.Array) -> jax.Array:
    """It always holds. This version of pylcm fails if a model has no constraint."""
    return share > 0


@lcm.mark.stochastic
def next_wage(wage: jax.Array) -> None:
    """Its probabilities are among the parameters."""


def evenly(points: np.ndarray) -> lcm.LinspaceGrid:
    return lcm.LinspaceGrid(start=float(points[0]), stop=float(points[-1]), n_points=len(points))


began = time.perf_counter()
levels = dataclasses.make_dataclass("Wage", [(f"level{i}", int, i) for i in range(len(wages))])
model = lcm.Model(
    n_periods=len(profile),
    functions={x.__name__: x for x in (cash, utility, share_constraint, next_wealth, next_wage)},
    actions={"share": evenly(shares)},
    states={"wealth": evenly(wealths), "wage": lcm.DiscreteGrid(levels)},
)
solve, params = get_lcm_function(model, targets="solve", debug_mode=False)
params |= {"beta": float(given["gamma"]), "utility": {"weight": 1.0}}
params["shocks"] = {"wage": jnp.asarray(given["chain"])}
jax.block_until_ready(solve(params))
first = time.perf_counter() - began
values, seconds = timed(lambda: jax.block_until_ready(solve(params)))
reply(values=np.stack([values[t].T for t in range(len(profile))]), seconds=seconds, first=first)
