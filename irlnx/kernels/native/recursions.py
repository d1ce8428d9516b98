"""An agent's backward induction as plain data, which C++ can run, with its twin in JAX.

A `Planner` is flattened into one vector of parameters, so the order of the fields in this module is
the order in which `src/` reads them. Nothing here has batch axes: a batch is made with `jax.vmap`.
"""

import enum
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from irlnx.kernels import backups
from irlnx.kernels.actions import Table, each, from_scan, stack
from irlnx.kernels.aggregated.generalised_bellman import GeneralisedBellman
from irlnx.kernels.discounted import induction, stances
from irlnx.kernels.discounted.schedule import Schedule
from irlnx.kernels.dynamics import Dynamics
from irlnx.kernels.softmax import ActionValues, Choices, Softmax
from irlnx.pytree import Node, static

Q = Float[Array, "T A S"]
"""Q at each time. It has one time if it does not depend on the time."""

_NO_TERMS = (0, 0)


class RecursionKind(enum.IntEnum):
    """The recursions that are compiled. They are numbered as `Criterion` is in `src/job.h`."""

    PLAN = 0
    NAIVE = 1
    SOPHISTICATED = 2
    MEAN = 3
    MAX = 4
    MIN = 5
    VARIANCE = 6
    SHARPE = 7


class Recursion(Node):
    """The backward step of one kind of agent, and the parameters of its discount or aggregator."""

    @property
    def settings(self) -> tuple[int, ...]:
        """The `RecursionKind`, and the `Terms` of the agent's own and its believed discount."""
        raise NotImplementedError

    def q(self, world: Dynamics, backup: backups.Backup, reward: Table, steps: int) -> Q:
        """Return Q at each of `steps` times, from the JAX kernels."""
        raise NotImplementedError

    def acyclic_q(self, world: Dynamics, backup: backups.Backup, reward: Table, depth: int) -> Q:
        """Return Q in an acyclic world of this `depth`, from the JAX kernels."""
        return self.q(world, backup, reward, depth)[:1]


class _Scheduled(Recursion):
    """A recursion that backs up resolute plans, with the fields of a `Schedule`."""

    ratio: Float[Array, "T *#B"]
    reward_weight: Float[Array, "T *#B"]

    @classmethod
    def of(cls, schedule: Schedule) -> Recursion:
        """Build the recursion from a discount that has been tabulated."""
        weight = schedule.reward_weight
        return cls(schedule.ratio, jnp.ones_like(schedule.ratio) if weight is None else weight)

    @property
    def _schedule(self) -> Schedule:
        """The discount as the JAX kernels take it. No backward step reads d(t) itself."""
        return Schedule(jnp.ones_like(self.ratio), self.ratio, self.reward_weight)


class ResolutePlan(_Scheduled):
    """One resolute plan, whose schedule has an entry for each step."""

    @property
    def settings(self) -> tuple[int, ...]:
        return RecursionKind.PLAN, *_NO_TERMS, *_NO_TERMS

    def q(self, world: Dynamics, backup: backups.Backup, reward: Table, steps: int) -> Q:
        ended = jnp.zeros_like(reward[0])
        return induction.resolute(world, backup, reward, self._schedule, ended, _stacked)[1]


class _OfStance(Recursion):
    """A recursion in which each state keeps its values to earlier selves."""

    def stance(self, backup: backups.Backup) -> stances.Stance:
        """Return the same backward step, as the JAX kernels take it."""
        raise NotImplementedError

    def q(self, world: Dynamics, backup: backups.Backup, reward: Table, steps: int) -> Q:
        return induction.over_time(world, self.stance(backup), reward, steps, _stacked)[1]

    def acyclic_q(self, world: Dynamics, backup: backups.Backup, reward: Table, depth: int) -> Q:
        return stack(induction.acyclic(world, self.stance(backup), reward, depth, False))[None]


class _NaiveSelves(_Scheduled, _OfStance):
    """A naive agent's plans, whose schedule has the present self and then each offset."""

    @property
    def settings(self) -> tuple[int, ...]:
        return RecursionKind.NAIVE, len(self.ratio) - 1, True, *_NO_TERMS

    def stance(self, backup: backups.Backup) -> stances.Stance:
        return stances.Naive(backup, self._schedule)


class _ForeseenSelves(_OfStance):
    """A sophisticated agent's evaluation of its later selves, or a partly naive agent's."""

    own: stances.LinearDiscount
    believed: stances.LinearDiscount | None

    @property
    def settings(self) -> tuple[int, ...]:
        believed = _NO_TERMS if self.believed is None else _terms(self.believed)
        return RecursionKind.SOPHISTICATED, *_terms(self.own), *believed

    def stance(self, backup: backups.Backup) -> stances.Stance:
        own = stances.Sophisticated(backup, self.own)
        if self.believed is None:
            return own
        return stances.PartlyNaive(backup, own, stances.Sophisticated(backup, self.believed))


def of_stance(stance: Any) -> Recursion:
    """Return the recursion that takes the same backward step as one of the JAX kernels' stances."""
    if isinstance(stance, stances.Naive):
        return _NaiveSelves.of(stance.schedule)
    if isinstance(stance, stances.PartlyNaive):
        return _ForeseenSelves(stance.own.discount, stance.believed.discount)
    return _ForeseenSelves(stance.discount, None)


class AggregatorRecursion(Recursion):
    """The generalised Bellman equation, for a built-in aggregator.

    Attributes:
        scale: The size of the rewards that may have cancelled in Q, against which ties are judged.
        width: The distance over which the aggregator's comparisons are smoothed, or zero.
        aggregator: The aggregator, which has one parameter at most.
        criterion: Which aggregator that is.
    """

    scale: Float[Array, ""]
    width: Float[Array, ""]
    aggregator: Any
    criterion: RecursionKind = static()
    is_smoothed: bool = static()

    @property
    def settings(self) -> tuple[int, ...]:
        return self.criterion, *_NO_TERMS, *_NO_TERMS

    def q(self, world: Dynamics, backup: backups.Backup, reward: Table, steps: int) -> Q:
        def act(q: Table, _: Any) -> Table:
            return backup.policy(ActionValues(q), each(lambda x: jnp.full_like(x, self.scale), q))

        width = self.width if self.is_smoothed else None
        paid = jnp.where(world.allowed.T, stack(reward, 1), 0)
        equation = GeneralisedBellman(world, paid, self.aggregator, width)
        return stack(from_scan(equation.finite(act, steps)[1]), 1)


class Planner(Node):
    """An agent, with all that decides its Q and its choices apart from the world and the reward.

    Attributes:
        beta: The inverse temperature of the choices at each time at which Q is observed.
        lapse: The chance of a uniformly random choice, or zero.
        sharpness: The inverse temperature of the later selves, which is infinite if they maximise.
        recursion: The backward step.
        steps: The number of backward steps, or the depth of the world if `by_layers`.
        by_layers: Whether the world is acyclic with no horizon, so each state is solved once.
        is_boltzmann: Whether a smooth backup is the policy's mean Q, and not the logsumexp.
        has_lapse: Whether the agent has a lapse rate, even one that is zero.
    """

    beta: Float[Array, "T *#B"]
    lapse: Float[Array, "*#B"]
    sharpness: Float[Array, "*#B"]
    recursion: Recursion
    steps: int = static()
    by_layers: bool = static()
    is_boltzmann: bool = static()
    has_lapse: bool = static()

    @classmethod
    def of(
        cls,
        recursion: Recursion,
        backup: backups.Backup,
        beta: Array,
        lapse: Array | None,
        times: int | None,
        steps: int,
        by_layers: bool = False,
    ) -> "Planner":
        """Build the planner of an agent whose Q is observed at the first `times`, or else once."""
        return cls(
            jnp.broadcast_to(beta, (times or 1, *beta.shape)),
            jnp.zeros_like(beta) if lapse is None else lapse,
            backup.sharpness,
            recursion,
            steps,
            by_layers,
            isinstance(backup, backups.Boltzmann),
            lapse is not None,
        )

    @property
    def settings(self) -> tuple[int, ...]:
        """The fields of `Settings` in `src/job.h`."""
        steps = 0 if self.by_layers else self.steps
        return steps, len(self.beta), self.is_boltzmann, self.has_lapse, *self.recursion.settings

    def q(self, world: Dynamics, reward: Float[Array, "A S"]) -> Q:
        """Return Q at the observed times, from the JAX kernels."""
        maximises = jnp.isinf(self.sharpness)
        beta = jnp.where(maximises, 1, self.sharpness)
        smooth = backups.Boltzmann(beta) if self.is_boltzmann else backups.Soft(beta)
        backup = backups.MaxWhere(beta, maximises, smooth)
        table = world.mask(world.table(jnp.where(world.terminal, 0, reward)))
        if self.by_layers:
            return self.recursion.acyclic_q(world, backup, table, self.steps)
        return self.recursion.q(world, backup, table, self.steps)[: len(self.beta)]

    def log_likelihood(self, world: Dynamics, reward: Float[Array, "A S"], counts: Any) -> Array:
        """Return sum(counts * log pi), where pi is the agent's policy, computed in plain JAX.

        `counts` [T, A, S] says how often each action was chosen in each state at each time. C++
        computes the same number, and this form supplies the derivatives that C++ lacks.
        """

        def at_time(q: Array, beta: Array, counts: Array) -> Array:
            logits = backups.scaled(q, beta)  # Since beta may be zero.
            softmax = Softmax.of(logits, jnp.ones_like(beta))
            choices = Choices(logits, softmax, self.lapse if self.has_lapse else None)
            return jnp.sum(counts * choices.log_policy)

        return jax.vmap(at_time)(self.q(world, reward), self.beta, counts).sum()


def _stacked(q: ActionValues, time: Array) -> Array:
    """Return one time's Q as an array [A, S]. This is the `Record` that keeps all of Q."""
    return stack(q.table)


def _terms(discount: stances.LinearDiscount) -> tuple[int, int]:
    """Return the fields of `Terms` in `src/job.h`, which describe a discount's recurrence."""
    return len(discount.weight), isinstance(discount, stances.Tabulated)
