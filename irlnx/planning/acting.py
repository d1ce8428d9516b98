"""An agent's Q and policy in a sampled world, as functions of observations."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from irlnx import compiling
from irlnx.agent import Agent
from irlnx.errors import InputError
from irlnx.kernels.densities import Density
from irlnx.kernels.status import Status
from irlnx.planning.arguments import as_sampled_reward, check_can_average
from irlnx.planning.distributions import ActionDistribution
from irlnx.planning.failures import raise_if_failed
from irlnx.planning.running import members_that_fit
from irlnx.planning.select import select_solver
from irlnx.planning.solvers.base import QAtTime
from irlnx.planning.solvers.sampled import AtObservations, Rows
from irlnx.pytree import array_module, cast, is_traced, member
from irlnx.worlds import SampledWorld

_AT_ONCE = 4096
"""The most observations at which Q is computed in one call."""

_MOST_PAIRS = 2**20
"""About the most pairs of an observation and an action in one call."""

_FAR = 10**5
"""How many terms of an endless discount are added up to measure its sum."""


class Plan:
    """One agent's solution of a sampled world, which gives Q and the policy at any observation.

    It solves at the anchors once, when it is built, in the widest floats that the device has. Its
    methods work under `jit`, `vmap` and `grad` if the reward does, in the caller's precision.

    Args:
        world: The world.
        reward: A function of observations, as `SampledWorld._evaluated` takes it.
        agent: An agent with no batch axes.
        steps: How many times a resolute agent plans for, if the world has no horizon.
        past: As for `irlnx.q_values`. No agent that a sampled world accepts can take it.
    """

    def __init__(
        self,
        world: SampledWorld,
        reward: Callable[..., Any],
        agent: Agent,
        steps: int | None,
        past: Any = None,
    ) -> None:
        """Check the arguments, and solve for the agent's values at the world's anchor observations.

        Raise InputError unless the reward is a function and the agent has no batch axes, and
        ConvergenceError if the solve fails.
        """
        if not callable(reward) or not isinstance(agent, Agent):
            raise InputError(
                "A sampled world takes a reward that is a function, from observations [n, D] to "
                f"[n, A] or [n], and an Agent; not {type(reward).__name__} and "
                f"{type(agent).__name__}."
            )
        if agent.batch_shape:
            raise InputError(
                "A policy in a sampled world is one agent's, not a batch's. Loop over them."
            )
        if world._averages(reward):
            check_can_average(agent)
        self.world = world._remembering()
        self.reward = reward
        self.dtype = compiling.widest_dtype()
        anchors = self.world._at(world._approximation.anchors)
        # A result builds its plan when that is first used, which may be inside a caller's `jit`.
        with jax.core.eval_context(), self._precision():
            solver: Any = select_solver(world, agent, self.dtype, steps=steps, past=past)
            # This refuses a solve that memory cannot hold.
            members_that_fit(anchors, solver, agent, self.dtype.itemsize, 0)
            self.solver, self.agent = cast((solver, agent), self.dtype)
            paid = self._paid(anchors, self.dtype)
            self.future, status = compiling.run(
                _plan, self.solver, paid, self.agent, work=solver.work()
            )
            raise_if_failed(anchors, paid, agent, status)

    def q_values(self, obs: Any, time: Any = 0) -> Any:
        """Return Q at observations [n, D], or at one. `time` is one step, or one for each."""
        return self.read(obs, time)[0]

    def policy(self, obs: Any, time: Any = 0) -> Any:
        """Return each action's probability at observations [n, D], or at one, at step `time`.

        For continuous actions it is an `ActionDistribution`.
        """
        q, chances = self.read(obs, time)
        if self.world._box is None:
            return chances
        beta, lapse = jax.tree.map(
            lambda x: np.asarray(x, q.dtype), (self.agent.beta, self.agent.lapse)
        )
        logits = beta * (q - q.max(-1, keepdims=True)).reshape(-1, q.shape[-1]).T
        return ActionDistribution(Density(logits, lapse, self.world._box), q.ndim == 1)

    @property
    def reach(self) -> float:
        """About how many steps ahead rewards matter: the sum of d(t) over the agent's look-ahead.

        For an aggregator that is not a discounted sum it is the most decisions in an episode, or 1
        if there is no such limit.
        """
        anchors = self.solver.anchors
        with self._precision():
            discount = self.agent.discount._as_discount()
            if discount is None:
                return anchors.steps or 1
            steps = _FAR if anchors.iterates and discount.reach is None else anchors.steps
            return float(np.sum(discount(np.arange(steps))))

    def _precision(self) -> Any:
        """Return a context in which JAX computes in this plan's dtype."""
        return jax.enable_x64(self.dtype == np.float64)

    def _paid(self, world: SampledWorld, dtype: Any) -> Any:
        """Evaluate the reward function at `world.observations`, and return it checked, as [n, A].

        A reward with channels gives a dict of such arrays.
        """
        return cast(as_sampled_reward(world, self.reward), dtype, place=False)

    def read(self, obs: Any, time: Any) -> Any:
        """Return Q and each action's probability at the observations `obs`, stacked as [2, n, A].

        `time` is one step, or one for each observation. A single observation gives [2, A]. The
        probability of a node of continuous actions is that for which it stands.
        """
        here = self.world._at(obs)
        times = _checked_times(time, here.n_states, self.solver.anchors.times)
        found = (self._traced if compiling.is_transformed() else self._in_batches)(here, times)
        return found[:, 0] if self.world._is_one(obs) else found

    def _in_batches(self, here: SampledWorld, times: np.ndarray) -> Float[np.ndarray, "2 n A"]:
        """Compute what `read` returns at the observations of `here`, a few at a time."""
        count = here.n_states
        # Powers of four, so that calls of similar sizes share compiled code.
        most = min(_AT_ONCE, 4 ** int(np.log2(_MOST_PAIRS / here.n_actions) / 2))
        size = min(4 ** int(np.ceil(np.log2(count) / 2)), most)
        parts = []
        with self._precision():
            for first in range(0, count, size):
                some = self.world._at(here.observations[first : first + size])
                at = np.minimum(np.arange(size), some.n_states - 1)
                rows = self._rows(some.observations[at], times[first + at], self.dtype)
                paid = member(self._paid(some, self.dtype), at)
                arguments = self.solver.at(rows), self.future, paid, self.agent
                work = rows.inputs.size + size * here.n_actions
                parts.append(compiling.run(_read, *arguments, work=work, repeated=True))
        found = np.concatenate(parts, 1)[:, :count]
        if np.isnan(found).any():
            state = np.argwhere(np.isnan(found))[0, 1:]
            raise InputError(f"Q is not a number for {here._name(*state)}. Check the aggregator.")
        return found

    def _traced(self, here: SampledWorld, times: Any) -> jax.Array:
        """Compute what `read` returns inside one of JAX's transformations.

        It is NaN at a time for which the agent has no plan.
        """
        dtype = jax.dtypes.canonicalize_dtype(float)
        fixed = jax.device_get((self.solver, self.future, self.agent))
        solver, future, agent = cast(fixed, dtype)
        rows = cast(self._rows(here.observations, times, dtype), dtype)
        found = _read(solver.at(rows), future, cast(self._paid(here, dtype), dtype), agent)
        is_planned = (times >= 0) & (times < (self.solver.anchors.times or np.inf))
        return jnp.where(is_planned[:, None], found, jnp.nan)

    def _rows(self, observations: Any, times: Any, dtype: Any) -> Rows:
        """Return a row of its own for each observation, at its time."""
        basis = self.world._approximation.basis(observations).astype(dtype)
        return Rows(basis[:, None], None, np.arange(len(basis), dtype=np.int32)[:, None], times)


def _checked_times(time: Any, count: int, times: int | None) -> Any:
    """Check `time`, one time step or a list of `count`, and return it as an integer array [count].

    Raise InputError if a step is negative or not an integer, or if it is not below any `times`.
    """
    given = time if is_traced(time) else np.asarray(time)
    is_sound = given.dtype.kind in "iu" and given.shape in ((), (count,))
    if not is_sound or (not is_traced(given) and given.min() < 0):
        raise InputError(f"time must be a step from 0, or a list of {count}, not {time!r}.")
    if times is not None and not is_traced(given) and given.max() >= times:
        raise InputError(
            f"time is {given.max()}, and this agent's plan covers steps 0 to {times - 1}. If the "
            "world has no horizon, plan further with irlnx.policy(world, reward, agent, steps=...)."
        )
    return array_module(given).broadcast_to(given, (count,)).astype(np.int32)


def _plan(solver: AtObservations, reward: Any, agent: Agent) -> tuple[Any, Status]:
    """Solve a sampled world at its anchor observations, and return the result and the status.

    The result is what a later backup needs to give Q at any observation. This is a top-level
    function so that its compiled code can be cached.
    """
    return solver.plan(reward, agent)


def _read(solver: AtObservations, future: Any, reward: Any, agent: Agent) -> jax.Array:
    """Return Q and the policy at the observations that `solver` holds, stacked as [2, n, A].

    `future` is the solution at the anchors, from `solver.plan`, and `reward` is at the
    observations.
    """

    def observe(now: QAtTime) -> jax.Array:
        return jnp.stack([now.full_q().T, now.chances.T])

    return solver.read(future, reward, agent, observe)
