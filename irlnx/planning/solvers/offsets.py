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
        """Return the kernel's `Stance`, which updates the offsets, for this discount."""


@dataclasses.dataclass(frozen=True)
class NaiveOffsets:
    """A naive agent's offsets: one value for the plan of each of `count` earlier selves."""

    count: int

    def stance(self, problem: Problem, discount: Discount) -> stances.Naive:
        return stances.Naive(problem.backup, problem.schedule(discount, self.count + 1))


@dataclasses.dataclass(frozen=True)
class SophisticatedOffsets:
    """One offset for each of `count` earlier selves: its value of what later selves do."""

    count: int

    def stance(self, problem: Problem, discount: Discount) -> stances.Sophisticated:
        times = problem.schedule(discount, self.count + 1)
        terms = stances.Tabulated(times.weight[1:], times.ratio[-1])
        return stances.Sophisticated(problem.backup, terms)


@dataclasses.dataclass(frozen=True)
class HyperbolicOffsets:
    """A sophisticated hyperbolic agent's offsets: one for each exponential in a sum.

    The sum approximates 1 / (1 + kt) over `steps` steps, as closely as a float of `itemsize` bytes
    needs.
    """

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
    """The offsets of an agent's `own` discount, and of the one `believed` of later selves."""

    own: Offsets
    believed: Offsets

    @property
    def count(self) -> int:
        return self.own.count + 1 + self.believed.count

    def stance(self, problem: Problem, discount: Discount) -> stances.PartlyNaive:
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
