"""An agent's Q and policy in a sampled world, as functions of observations."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from irlnx import compiling
from irlnx.agent import Agent
from irlnx.errors import InputError
from irlnx.kernels.status import Status
from irlnx.planning.arguments import as_sampled_reward
from irlnx.planning.failures import raise_if_failed
from irlnx.planning.running import members_that_fit
from irlnx.planning.select import select_solver
from irlnx.planning.solvers.base import QAtTime
from irlnx.planning.solvers.sampled import AtObservations, Rows
from irlnx.pytree import cast, member
from irlnx.worlds import SampledWorld

_AT_ONCE = 4096
"""The most observations at which Q is computed in one call."""

_FAR = 10**5
"""How many terms of an endless discount are added up to measure its sum."""


class Plan:
    """One agent's solution of a sampled world, which gives Q and the policy at any observation.

    It solves at the anchors once, when it is built, in the widest floats that the device has.

    Args:
        world: The world.
        reward: A function from observations [n, D] to rewards [n, A] or [n].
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
        self.world = world
        self.reward = reward
        self.dtype = compiling.widest_dtype()
        anchors = world._at(world._approximation.anchors)
        with self._precision():
            solver: Any = select_solver(world, agent, self.dtype, steps=steps, past=past)
            # This refuses a solve that memory cannot hold.
            members_that_fit(world, solver, agent, self.dtype.itemsize, 0)
            self.solver, self.agent = cast((solver, agent), self.dtype)
            paid = self._paid(anchors)
            self.future, status = compiling.run(
                _plan, self.solver, paid, self.agent, work=solver.work()
            )
            raise_if_failed(anchors, paid, agent, status)

    def q_values(self, obs: Any, time: Any = 0) -> Float[np.ndarray, "n A"]:
        """Return Q at observations [n, D], or at one. `time` is one step, or one for each."""
        return self.read(obs, time)[0]

    def policy(self, obs: Any, time: Any = 0) -> Float[np.ndarray, "n A"]:
        """Return each action's probability at observations [n, D], or at one, at step `time`."""
        return self.read(obs, time)[1]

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

    def _paid(self, world: SampledWorld) -> Any:
        """Evaluate the reward function at `world.observations`, and return it checked, as [n, A].

        It is in this plan's dtype. A reward with channels gives a dict of such arrays.
        """
        return cast(as_sampled_reward(world, self.reward), self.dtype, place=False)

    def read(self, obs: Any, time: Any) -> Float[np.ndarray, "2 n A"]:
        """Return Q and the policy at the observations `obs`, [n, D], stacked as [2, n, A].

        `time` is one step, or one for each observation. A single observation gives [2, A].
        """
        alone = self.world._is_one(obs)
        here = self.world._at(obs)
        count = here.n_states
        times = _checked_times(time, count, self.solver.anchors.times)
        # Powers of four, so that calls of similar sizes share compiled code.
        size = min(4 ** int(np.ceil(np.log2(count) / 2)), _AT_ONCE)
        parts = []
        with self._precision():
            paid = self._paid(here)
            for first in range(0, count, size):
                at = np.minimum(first + np.arange(size), count - 1)
                basis = self.world._approximation.basis(here.observations[at]).astype(self.dtype)
                rows = Rows(basis[:, None], None, at[:, None].astype(np.int32), times[at])
                arguments = self.solver.at(rows), self.future, member(paid, at), self.agent
                parts.append(compiling.run(_read, *arguments, work=basis.size, repeated=True))
        found = np.concatenate(parts, 1)[:, :count]
        if np.isnan(found).any():
            state = np.argwhere(np.isnan(found))[0, 1:]
            raise InputError(f"Q is not a number for {here._name(*state)}. Check the aggregator.")
        return found[:, 0] if alone else found


def _checked_times(time: Any, count: int, times: int | None) -> np.ndarray:
    """Check `time`, one time step or a list of `count`, and return it as an integer array [count].

    Raise InputError if a step is negative or not an integer, or if it is not below any `times`.
    """
    given = np.asarray(time)
    if given.dtype.kind not in "iu" or given.shape not in ((), (count,)) or given.min() < 0:
        raise InputError(f"time must be a step from 0, or a list of {count}, not {time!r}.")
    if times is not None and given.max() >= times:
        raise InputError(
            f"time is {given.max()}, and this agent's plan covers steps 0 to {times - 1}. If the "
            "world has no horizon, plan further with irlnx.policy(world, reward, agent, steps=...)."
        )
    return np.broadcast_to(given, count).astype(np.int32)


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
        return jax.numpy.stack([now.full_q().T, now.choices.policy.T])

    return solver.read(future, reward, agent, observe)
