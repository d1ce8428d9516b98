"""A fit's objective, as a pytree: fits of one shape share compiled code."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from irlnx.fitting.space import Space
from irlnx.kernels.actions import stack
from irlnx.kernels.backups import finite, log_softmax
from irlnx.likelihood import score
from irlnx.model import Agent
from irlnx.planning.planner import Moment, Planner
from irlnx.planning.scorer import Scorer, planner_for
from irlnx.planning.staging import Stage
from irlnx.pytree import Node, static
from irlnx.rewards import RewardModel

_HEAVY = 2048
"""Pairs of a state and an action beyond which one solve keeps a CPU core busy."""


def margin(dtype: Any) -> float:
    """How near a bound counts as on it, and how near to diverging a discount may come."""
    return 1e-6 if np.dtype(dtype) == np.float64 else 1e-3


class Part(Node):
    """One agent in one world.

    Attributes:
        shape: That of its counts, [(T,) A, S].
        suffix: What follows the names of its agent's parameters, if other parts have their own.
        most: How many fits of it there is memory for at once.
    """

    stage: Stage
    model: RewardModel
    agent: Agent
    shape: tuple[int, ...] = static()
    suffix: str = static()
    most: int = static()

    def agent_at(self, params: Mapping[str, Any]) -> Agent:
        """Its agent, with these parameters."""
        names = (name for name in self.agent.params if name + self.suffix in params)
        return self.agent._with_params({name: params[name + self.suffix] for name in names})

    def planner(self, space: Space, natural: Array) -> Planner | Scorer:
        """The planning problem at these parameters."""
        params = space.unpack(natural)
        reward = jax.tree.map(lambda x: jnp.asarray(x, natural.dtype), self.model(params))
        return planner_for(self.stage, reward, self.agent_at(params))

    def predict(self, space: Space, natural: Array) -> tuple[Array, Array]:
        """log pi and beta * Q, shaped like its counts."""
        planner = self.planner(space, natural)

        def view(now: Moment) -> tuple[Array, Array]:
            log_policy = stack(log_softmax(now.q, planner.beta))
            return log_policy[..., 0], (planner.beta * finite(stack(now.q)))[..., 0]

        return planner.plan(view)[0]


class Problem(Node):
    """The counts of every part, flat and end to end, and the models that are to explain them."""

    parts: tuple[Part, ...]
    counts: Any
    space: Space

    @property
    def smooth(self) -> bool:
        """Whether the likelihood is free of the kinks and jumps that a max or a min gives it."""
        agents = [part.agent for part in self.parts]
        return not any(x.backup == "max" or getattr(x.discount, "_sharp", False) for x in agents)

    @property
    def heavy(self) -> bool:
        """Whether a batch of them gains nothing on a CPU: a solve iterates, or fills a core."""
        return any(
            (
                x.stage.timing.depth is None
                and (x.stage.timing.tail != "none" or not x.stage.timing.look)
            )
            or math.prod(x.shape[-2:]) > _HEAVY
            for x in self.parts
        )

    @property
    def fitting(self) -> int:
        """How many of them fit in memory together."""
        return min(part.most for part in self.parts)

    def tables(self) -> list[tuple[Part, Any]]:
        """Each part with its counts."""
        ends = np.cumsum([math.prod(part.shape) for part in self.parts]).tolist()
        return [
            (part, self.counts[end - math.prod(part.shape) : end].reshape(part.shape))
            for part, end in zip(self.parts, ends, strict=True)
        ]

    def log_likelihood(self, natural: Array, temperature: Array | None = None) -> Array:
        """NaN if a solve fails. A `temperature` rounds off its kinks and jumps."""
        total: Any = 0
        for part, counts in self.tables():
            planner = part.planner(self.space, natural)
            if temperature is not None:
                planner.cool(temperature)
            total += score(planner, counts)[0][0]
        return total

    def loss(self, free: Array, temperature: Array | None = None) -> Array:
        """The mean negative log-likelihood at free coordinates."""
        return -self.log_likelihood(self.space.natural(free), temperature) / jnp.sum(self.counts)


@jax.jit
def log_policy(problem: Problem, natural: Array) -> Array:
    """log pi for each entry of the counts."""
    return jnp.concatenate([x.predict(problem.space, natural)[0].ravel() for x in problem.parts])
