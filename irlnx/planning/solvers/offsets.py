"""How many values each state carries for earlier selves, and the kernel's stance that updates them.

A state's value at offset n is what it is worth to the self n steps earlier, who weighs it from d(n)
on. The count fixes shapes, so it is settled before tracing. The stance is built inside `jit`.
"""

import dataclasses
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array

from irlnx.discounts import Discount
from irlnx.kernels.discounted import stances
from irlnx.kernels.discounted.exponentials import reciprocal
from irlnx.kernels.operators.storage import widen
from irlnx.planning.solvers.discounted import Problem


class Offsets(Protocol):
    """A stance with a set number of offsets. It is hashable."""

    @property
    def count(self) -> int:
        """The number of offsets."""

    def stance(self, problem: Problem, discount: Discount) -> Any:
        """The kernel's `Stance` for this discount."""


@dataclasses.dataclass(frozen=True)
class NaiveOffsets:
    """One for the plan of each earlier self."""

    count: int

    def stance(self, problem: Problem, discount: Discount) -> stances.Naive:
        return stances.Naive(problem.backup, problem.schedule(discount, self.count + 1))


@dataclasses.dataclass(frozen=True)
class SophisticatedOffsets:
    """One for each earlier self's value of what later selves really do."""

    count: int

    def stance(self, problem: Problem, discount: Discount) -> stances.Sophisticated:
        times = problem.schedule(discount, self.count + 1)
        terms = stances.Tabulated(times.weight[1:], times.ratio[-1])
        return stances.Sophisticated(problem.backup, terms)


@dataclasses.dataclass(frozen=True)
class HyperbolicOffsets:
    """For a sophisticated agent: one for each of the exponentials that sum to 1 / (1 + kt)."""

    steps: int
    itemsize: int

    @property
    def count(self) -> int:
        return len(reciprocal(self.steps, self.itemsize)[0])

    def stance(self, problem: Problem, discount: Any) -> stances.Sophisticated:
        terms = hyperbolic_terms(problem.batch.last(discount.k, 0), self.steps)
        return stances.Sophisticated(problem.backup, stances.SumOfExponentials(*terms))


@dataclasses.dataclass(frozen=True)
class PartlyNaiveOffsets:
    """Those of an agent's `own` discount, and of the one that it ascribes to later selves."""

    own: Offsets
    believed: Offsets

    @property
    def count(self) -> int:
        return self.own.count + 1 + self.believed.count

    def stance(self, problem: Problem, discount: Discount) -> stances.PartlyNaive:
        believed = self.believed.stance(problem, problem.agent._believed)
        return stances.PartlyNaive(problem.backup, self.own.stance(problem, discount), believed)


def hyperbolic_terms(k: Array, steps: int) -> tuple[Array, Array]:
    """1 / (1 + kt) for t from 1 to `steps`, as sum(weight * (1 - decay)^(t - 1)), each [N, B].

    z = (1 + kt) / (1 + k) stays within [1, steps], so one fit of 1 / z serves every k.
    """
    weights, rates = reciprocal(steps, k.dtype.itemsize)
    first, speed = (widen(x.astype(k.dtype), 1 + k.ndim) for x in (weights * np.exp(-rates), rates))
    return first / (1 + k), -jnp.expm1(-speed * k / (1 + k))
