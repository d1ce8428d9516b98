"""Q-values and policies."""

from typing import Any, TypeGuard

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Integer

from irlnx.agent import Agent
from irlnx.kernels.actions import Table, stack
from irlnx.kernels.operators.storage import widen
from irlnx.kernels.status import Status
from irlnx.planning.acting import Plan
from irlnx.planning.arguments import Reward, check_tabular
from irlnx.planning.running import prepare, run
from irlnx.planning.solvers.base import QAtTime, Solver
from irlnx.pytree import Node
from irlnx.worlds import MDP, SampledWorld, World


class Solution(Node):
    """What `solve` returns. Batch axes lead in every field.

    Attributes:
        q: As `q_values` gives it.
        policy: softmax(beta * q), with any lapses.
        greedy: Uniform over the best actions, or a sophisticated agent's mixed equilibrium.
        converged: Whether the answer can be trusted. Outside `jit` it always can.
        residual: The error left in a fixed point or limit, relative to the size of the values.
        steps: Iterations of the solver; zero for a finite recursion.
    """

    q: Float[Array, "... S A"]
    policy: Float[Array, "... S A"]
    greedy: Float[Array, "... S A"]
    converged: Bool[Array, "*batch"]
    residual: Float[Array, "*batch"]
    steps: Integer[Array, "*batch"]


def solve(
    mdp: MDP, reward: Any, agent: Agent, *, steps: int | None = None, past: Any = None
) -> Solution:
    """Return the agent's Q, its policy, its greedy policy and the solver's status.

    Args:
        mdp: The world.
        reward: An array [..., S, A], or a `TransitionReward`.
        agent: The agent.
        steps: As for `q_values`.
        past: As for `q_values`.

    >>> from irlnx import discounts, envs
    >>> task = envs.crossroads()
    >>> print(solve(task.mdp, task.reward, Agent(discounts.Hyperbolic(1.0))).greedy[:2])
    [[1.  0. ]
     [0.5 0.5]]
    """
    if _is_sampled(mdp):
        check_tabular(mdp, "solve")
    solver, reward = prepare(mdp, reward, agent, 3, steps=steps, past=past)
    return run(_solution, mdp, solver, None, reward, agent)


def q_values(
    mdp: MDP | SampledWorld,
    reward: Any,
    agent: Agent,
    *,
    steps: int | None = None,
    past: Any = None,
) -> Any:
    """Return the agent's Q, which is -inf for an unavailable action and 0 in a terminal state.

    It is [..., S, A], or [..., T, S, A] under a horizon and for a resolute agent, in the reward's
    dtype. Leading axes of the reward and of the agent's parameters broadcast. A solve that fails
    raises `ConvergenceError`; under `jit` or `vmap` it gives NaN.

    In a `SampledWorld` the reward is a function from observations [n, D] to [n, A], or [n]. The
    answer is then a function too: `q(obs, time=0)` is [n, A].

    With d the discount, P the expectation over next states, V the backup of Q and pi the policy of
    later selves, the stances of Skalse and Abate (2025) are

        resolute        Q_t = r + d(t + 1) / d(t) * P V_{t+1}
        naive           Q = Q_0 of the resolute plan from here
        sophisticated   Q = r + P U_1,  with  U_n = sum_a pi(a) * (d(n) * r + P U_{n+1})

    For an aggregator, by default, it is the generalised Bellman equation of Tang et al. (2025):

        tau(s, a) = E[update(r, tau(S'))],  Q = post(tau(s, a)),  tau(s) = sum_a pi(a) * tau(s, a)

    Args:
        mdp: The world.
        reward: An array [..., S, A], or a `TransitionReward`.
        agent: The agent.
        steps: T, for a resolute agent in a cyclic world with no horizon. Else it is ignored.
        past: The rewards so far, for a resolute agent with an aggregator. Its Q is [..., S, A], for
            the decision that follows them; by default, for the first.

    >>> from irlnx import discounts, envs
    >>> gym = envs.gym()
    >>> naive = Agent(discounts.Hyperbolic(k=1.0), stance="naive")
    >>> print(q_values(gym.mdp, gym.reward, naive)[0].round(5))  # buy, exercise, enjoy, home
    [ 1.0 -inf -inf 0.]
    """
    if _is_sampled(mdp):
        return Plan(mdp, reward, agent, steps, past).q_values
    solver, reward = prepare(mdp, reward, agent, steps=steps, past=past)
    return run(_q, mdp, solver, None, reward, agent)


def policy(
    mdp: MDP | SampledWorld,
    reward: Any,
    agent: Agent,
    *,
    steps: int | None = None,
    past: Any = None,
) -> Any:
    """Return softmax(beta * Q) over the available actions; it is uniform in a terminal state.

    It has the shape that `q_values` gives, or like that is a function in a `SampledWorld`. It
    includes any lapses.

    Args:
        mdp: The world.
        reward: An array [..., S, A], or a `TransitionReward`.
        agent: The agent.
        steps: As for `q_values`.
        past: As for `q_values`.

    >>> gym = irlnx.envs.gym()
    >>> naive = irlnx.Agent(irlnx.discounts.Hyperbolic(k=1.0), "naive")
    >>> print(f"{policy(gym.mdp, gym.reward, naive)[0, 0]:.3f}")
    0.731
    """
    if _is_sampled(mdp):
        return Plan(mdp, reward, agent, steps, past).policy
    solver, reward = prepare(mdp, reward, agent, steps=steps, past=past)
    return run(_policy, mdp, solver, None, reward, agent)


def _is_sampled(mdp: Any) -> TypeGuard[SampledWorld]:
    """Return whether `mdp` is a `SampledWorld`, with logged transitions and no table of states."""
    return isinstance(mdp, World) and not mdp._is_tabular


def _q(solver: Solver, _: None, reward: Reward, agent: Agent) -> tuple[Array, Status]:
    """Solve for the agent's Q, [(T,) S, A, *B], and return it with the status, for `q_values`.

    Q is zero in terminal states, and NaN for a member of the batch whose solve failed.
    """
    q, status = solver.solve(reward, agent, lambda now: _array(solver, now.full_q(), 0))
    return status.nan_if_failed(q), status


def _policy(solver: Solver, _: None, reward: Reward, agent: Agent) -> tuple[Array, Status]:
    """Solve for the agent's action probabilities, [(T,) S, A, *B], and return them with the status.

    They are uniform in terminal states, and NaN for a member of the batch whose solve failed.
    """
    found, status = solver.solve(reward, agent, lambda now: _array(solver, now.chances))
    return status.nan_if_failed(found), status


def _solution(solver: Solver, _: None, reward: Reward, agent: Agent) -> tuple[Solution, Status]:
    """Solve for the agent's Q, policy and greedy policy, and return that `Solution` and the status.

    Its arrays have the batch axis last.
    """

    def observe(now: QAtTime) -> list[Array]:
        policies = now.chances, now.greedy()
        return [_array(solver, now.full_q(), 0), *(_array(solver, x) for x in policies)]

    (q, noisy, greedy), status = solver.solve(reward, agent, observe)
    return Solution(q, noisy, greedy, status.converged, status.residual, status.steps), status


def _array(solver: Solver, table: Table, ended: float | None = None) -> Float[Array, "S A *B"]:
    """Stack a table's per-action arrays as [S, A, *B], with the value `ended` in terminal states.

    By default that value is 1 / A, as suits a uniform policy.
    """
    ended = 1 / solver.world.n_actions if ended is None else ended
    array = stack(table, 1)
    return jnp.where(widen(solver.world.terminal, array.ndim), ended, array)
