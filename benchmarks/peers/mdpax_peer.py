"""mdpax's value iteration, which has no horizon: its sweep is timed, once for each step.

It compiles for each reward, which is not counted. One reward is timed, and multiplied by their
number. The hyperbolic answers come from the same sweep, with the factor changed at each step.
"""

import jax.numpy as jnp
import numpy as np
from common import given, matrix, n_states, reply, timed
from mdpax.core.problem import Problem
from mdpax.solvers import ValueIteration

n_actions, width = matrix.shape[0] // n_states, np.diff(matrix.indptr).max()
slots = matrix.indptr[:-1, None] + np.arange(width)
real = slots < matrix.indptr[1:, None]
targets, chances = (
    np.where(real, x[slots * real], 0).reshape(n_states, n_actions, width)
    for x in (matrix.indices, matrix.data)
)


class Tabled(Problem):
    """A random event picks one of a pair's successors."""

    name = "tabled"

    def __init__(self, reward: np.ndarray) -> None:
        self.reward = reward
        super().__init__()

    def _construct_state_space(self) -> jnp.ndarray:
        return jnp.arange(n_states)

    def _construct_action_space(self) -> jnp.ndarray:
        return jnp.arange(n_actions)

    def _construct_random_event_space(self) -> jnp.ndarray:
        return jnp.arange(width)

    def state_to_index(self, state: jnp.ndarray) -> jnp.ndarray:
        return state[0]

    def random_event_probability(self, *at: jnp.ndarray) -> jnp.ndarray:
        return jnp.asarray(chances)[tuple(x[0] for x in at)]

    def transition(self, *at: jnp.ndarray) -> tuple[jnp.ndarray, jnp.ndarray]:
        index = tuple(x[0] for x in at)
        return jnp.asarray(targets)[index][None], jnp.asarray(self.reward)[index[:2]]


def hyperbolic_q(solver: ValueIteration) -> np.ndarray:
    world, value = solver.problem, jnp.zeros(n_states)
    spaces = solver.batched_states, world.action_space, world.random_event_space
    for t in range(int(given["steps"]), 0, -1):
        value = solver._update_values(*spaces, (1 + t) / (2 + t), value)
    return world.reward + (matrix @ np.asarray(value) / 2).reshape(n_states, -1)


solvers = [ValueIteration(Tabled(x), gamma=0.95, verbose=0) for x in given["rewards"]]
seconds = len(solvers) * timed(lambda: hyperbolic_q(solvers[0]))[1]
reply(q=[hyperbolic_q(solver) for solver in solvers], seconds=seconds)
