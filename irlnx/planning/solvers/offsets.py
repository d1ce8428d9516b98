"""How many values each state carries for earlier selves, and the kernel's stance that updates them.

A state's value at offset n is what it is worth to the self n steps earlier, who weighs it from d(n)
on. The count fixes shapes, so it is settled before tracing. The stance is built inside `jit`.
"""

import dataclasses
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array

from irlnx.agent import Agent
from irlnx.discounts import Discount
from irlnx.kernels.discounted import stances
from irlnx.kernels.discounted.exponentials import reciprocal
from irlnx.kernels.native import recursions
from irlnx.kernels.operators.storage import widen
from irlnx.planning.solvers.discounted import DiscountSolver, PlanningBatch
from irlnx.pytree import static

_BLOCK = 16
"""The most states that the compiled kernels back up together. Each layer fills whole blocks."""

_LITTLE_MEMORY = 2**26
"""A number of floats that the compiled kernels may always hold."""


class Offsets(Protocol):
    """The layout of the values that each state keeps for earlier selves in a backward induction.

    It is hashable.
    """

    @property
    def count(self) -> int:
        """The number of values that each state keeps for earlier selves."""

    def stance(self, problem: PlanningBatch, discount: Discount) -> Any:
        """Build the `Stance`: the backward step that updates the values for earlier selves."""


class OffsetSolver(DiscountSolver):
    """The base class of the solvers in which each state carries its value to each earlier self.

    Attributes:
        offsets: How those values are laid out.
    """

    offsets: Offsets = static()

    @property
    def _depth(self) -> int | None:
        """The length of the world's longest path if it is solved layer by layer, and else None."""
        return None

    def _planner(self, problem: PlanningBatch) -> recursions.Planner | None:
        """Describe this solve to the compiled kernels, unless they would need far more memory.

        Their adjoint holds every offset for each transition, which is a great deal if states have
        very many successors, or if a deep world's layers are mostly padding.
        """
        if not self._may_compile((problem.reward, problem.agent)):
            return None
        listing: Any = self.world.expectation.listing
        padding = 1 + _BLOCK * (self._depth or 1) / self.world.n_states
        floats = listing.probability.size * padding * self.offsets.count
        if floats > max(2 * self.memory(problem.agent), _LITTLE_MEMORY):
            return None
        recursion = recursions.of_stance(self.offsets.stance(problem, problem.discount))
        steps: Any = self._depth or self.times
        return problem.planner(recursion, self.times, steps, by_layers=self._depth is not None)

    def memory(self, agent: Agent) -> float:
        return self._table_memory(1 + self.offsets.count)


@dataclasses.dataclass(frozen=True)
class NaiveOffsets:
    """A naive agent's offsets: one value for the plan of each of `count` earlier selves."""

    count: int

    def stance(self, problem: PlanningBatch, discount: Discount) -> stances.Naive:
        """Build a naive agent's backward step, with `discount` tabulated from 0 to `count`."""
        return stances.Naive(problem.backup, problem.schedule(discount, self.count + 1))


@dataclasses.dataclass(frozen=True)
class SophisticatedOffsets:
    """A sophisticated agent's layout: a state keeps its value to each of `count` earlier selves."""

    count: int

    def stance(self, problem: PlanningBatch, discount: Discount) -> stances.Sophisticated:
        """Build a sophisticated agent's backward step, from d(1) to d(count) and a tail rate."""
        times = problem.schedule(discount, self.count + 1)
        terms = stances.Tabulated(times.weight[1:], times.ratio[-1])
        return stances.Sophisticated(problem.backup, terms)


@dataclasses.dataclass(frozen=True)
class HyperbolicOffsets:
    """A sophisticated hyperbolic agent's layout: a state keeps a value for each exponential term.

    The sum of the exponentials approximates 1 / (1 + kt) over `steps` steps, as closely as a float
    of `itemsize` bytes needs.
    """

    steps: int
    itemsize: int

    @property
    def count(self) -> int:
        """The number of exponentials in the sum that approximates the hyperbolic discount."""
        return len(reciprocal(self.steps, self.itemsize)[0])

    def stance(self, problem: PlanningBatch, discount: Any) -> stances.Sophisticated:
        """Build a sophisticated agent's backward step, with d(t) as a sum of exponentials."""
        terms = hyperbolic_terms(problem.batch.last(discount.k, 0), self.steps)
        return stances.Sophisticated(problem.backup, stances.SumOfExponentials(*terms))


@dataclasses.dataclass(frozen=True)
class PartlyNaiveOffsets:
    """A partially naive agent's layout: a state keeps values under each of two discounts.

    They are the agent's `own`, and the one that it has `believed` of its later selves.
    """

    own: Offsets
    believed: Offsets

    @property
    def count(self) -> int:
        """The number of values that a state keeps: those of both discounts, and one more.

        The extra one is the state's value under the believed discount, which predicts later
        choices.
        """
        return self.own.count + 1 + self.believed.count

    def stance(self, problem: PlanningBatch, discount: Discount) -> stances.PartlyNaive:
        """Build a partially naive agent's backward step, whose own discount is `discount`."""
        believed = self.believed.stance(problem, problem.agent._believed)
        return stances.PartlyNaive(problem.backup, self.own.stance(problem, discount), believed)


def hyperbolic_terms(k: Array, steps: int) -> tuple[Array, Array]:
    """Return weights and decays, each [N, B], that approximate a hyperbolic discount.

    For t from 1 to `steps`, 1 / (1 + kt) is sum(weight * (1 - decay)^(t - 1)). Since z = (1 + kt) /
    (1 + k) stays within [1, steps], one fit of 1 / z serves every k.
    """
    weights, rates = reciprocal(steps, k.dtype.itemsize)
    first, speed = (widen(x.astype(k.dtype), 1 + k.ndim) for x in (weights * np.exp(-rates), rates))
    return first / (1 + k), -jnp.expm1(-speed * k / (1 + k))
