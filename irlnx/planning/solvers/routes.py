"""The solver for a soft, undiscounted agent with a goal in a deterministic world."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Integer

from irlnx.agent import Agent
from irlnx.data import Demonstrations
from irlnx.discounts import refuse_channels
from irlnx.kernels import superlu
from irlnx.kernels.backups import Soft
from irlnx.kernels.discounted.desirability import Network
from irlnx.kernels.softmax import ActionValues
from irlnx.kernels.status import Cause, Status
from irlnx.planning.arguments import Reward, expected_reward
from irlnx.planning.batching import Batch
from irlnx.planning.solvers.base import Observe, QAtTime, no_greedy
from irlnx.planning.solvers.situated import Situated, Situations
from irlnx.pytree import AnyArray, cast
from irlnx.worlds.goals import Goals


class RecursiveLogit(Situated):
    """The solver that gives Q on the way to every goal from one sparse factorisation.

    Attributes:
        network: The moves that can lead to some goal.
        pair: The state and action of each of those moves, as s * A + a.
        successor: The state to which each action leads in each situation.
        goal: The number of each situation's goal.
    """

    network: Network
    pair: Integer[AnyArray, " E"]
    successor: Integer[AnyArray, "A N"]
    goal: Integer[AnyArray, " N"]

    @classmethod
    def of(cls, goals: Goals, demos: Demonstrations) -> Self:
        """Return the solver for the decisions in `demos`, each of whose `goals` is one state."""
        situations = Situations.of(demos, None)
        goal = situations.goal_number
        world = cls._columns(goals.available_in(goal, situations.state))
        successor = goals.successors[situations.state].T
        return cls(world, Soft, None, situations, *network_of(goals), successor, goal)

    def solve(self, reward: Reward, agent: Agent, observe: Observe) -> tuple[Any, Status]:
        """Compute Q in the situations, and return what `observe` makes of it, and the status."""
        table = expected_reward(reward)
        batch = Batch.of(reward, agent)
        agent = cast(agent, table.dtype)
        beta = batch.last(agent.beta, 0)
        lapse = None if agent.lapse is None else batch.last(agent.lapse, 0)
        q, status = batch.map(self._q, batch.last(table, 2), beta)
        return observe(QAtTime(ActionValues(q), beta, lapse, None, lambda: q, no_greedy)), status

    def _q(self, reward: Float[Array, "A S"], beta: Array) -> tuple[Float[Array, "A N"], Status]:
        """Return Q in the situations and the status, for one member of a batch."""
        z = self.network.desirability(beta * reward.T.ravel()[self.pair])
        allowed = self.allowed
        later = self.network.log_values(z, self.successor, self.goal, allowed) / beta
        q = jnp.where(allowed, reward[:, self.situations.state] + later, -jnp.inf)
        return q, _status(self.network, z, jnp.isfinite(q) | ~allowed)

    def with_dynamics_of(self, other: Any) -> Self:
        """Return this solver. Every move is sure, so other probabilities change nothing."""
        return self

    def for_small_job(self) -> Self:
        """Return the solver unchanged, since it has no form that compiles faster."""
        return self

    def reward_used(self, reward: Reward) -> Reward:
        refuse_channels(reward)
        return expected_reward(reward)

    @property
    def iterates(self) -> bool:
        """True, since a batch is solved one member at a time, as one that iterates nearly is."""
        return True

    @property
    def steps(self) -> int:
        return 1

    def memory(self, agent: Agent) -> float:
        return (4 * self.network.n_states + 2 * len(self.pair)) * len(self.network.goals)

    def work(self) -> float:
        return len(self.pair) * len(self.network.goals)


def network_of(goals: Goals) -> tuple[Network, np.ndarray]:
    """Return the moves that can lead to some goal, and the index s * A + a of each."""
    mdp = goals.mdp
    is_useful = np.asarray(goals.reaches.any(0))
    pair = np.flatnonzero(mdp.available & is_useful[goals.successors]).astype(np.int32)
    states = goals.is_goal.argmax(1).astype(np.int32)
    moves = pair // mdp.n_actions, goals.successors.ravel()[pair]
    return Network(*moves, states, superlu.sparse_order(*moves, mdp.n_states)), pair


def visits(
    network: Network,
    pair: Array,
    logits: Float[Array, "S A"],
    origin: Array,
    goal: Array,
    share: Array,
) -> tuple[Float[Array, "S A"], Status]:
    """Return how often a trip is expected to take each action in each state, and the status.

    It is the gradient, in `logits` = beta r, of the trips' mean of beta V at their origins. `goal`
    has the number of each trip's goal, and `share` its weight.
    """

    def value(logits: Array) -> tuple[Array, Status]:
        z = network.desirability(logits.ravel()[pair])
        total = jnp.sum(share * network.log_values(z, origin, goal))
        return total, _status(network, z, jnp.isfinite(total))

    found, status = jax.grad(value, has_aux=True)(logits)
    return status.nan_if_failed(jnp.maximum(found, 0)), status


def _status(network: Network, z: Array, is_finite: Array) -> Status:
    """Return a status that has failed if the values diverge, or if some result is not finite."""
    status = Status.success(z.dtype).requiring(network.converges(z), Cause.ENDLESS)
    return status.requiring(is_finite.all(), Cause.OVERFLOW)
