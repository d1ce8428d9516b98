"""Tabular Q-learning, whose table holds an aggregator's statistics in place of values."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from irlnx.errors import InputError
from irlnx.kernels.aggregated import aggregation
from irlnx.kernels.operators.edges import segments
from irlnx.kernels.operators.gathers import Gather
from irlnx.learning.learner import Clock, Learner, Setup, flat
from irlnx.learning.spaces import FLOAT, Spaces, Step, View
from irlnx.learning.targets import average, blend, target
from irlnx.pytree import member

_TIE = 1e-5
"""Actions tie if their scores are within this fraction of the best score."""


class _QTable(NamedTuple):
    """One Q-learning agent in training. H is the horizon, or 1 if there is none.

    Attributes:
        policy: The estimated statistic of each time, state and action, with leading axes [H, S, A].
        visits: [H, S, A], how many times each entry has been updated.
    """

    policy: Any
    visits: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class QLearning(Learner):
    """Tabular Q-learning, for an `MDPSampler`. It converges to the Q of `Agent(aggregator)`.

    The table holds tau(s, a), the aggregator's statistic of the rewards to come:

        tau(s, a) moves towards update(r, tau(s', a')), with a' the best by post(tau(s', a'))

    Args:
        exploration: The probability of taking a uniformly random action.
        beta: If given, the other actions are drawn from softmax(beta * Q) instead of being greedy.
        decay: An entry's n-th update has the step size n^-decay. 0 suits only deterministic worlds.
        envs: The number of parallel copies of the environment for each seed. An accelerator learns
            from one step of all the copies at once, and a CPU from each in turn.
        rollout: The number of steps that each copy takes between changes of policy.
    """

    exploration: float = 0.5
    beta: float | None = None
    decay: float = 0.6
    envs: int = 8
    rollout: int = 16

    def __post_init__(self) -> None:
        """Raise InputError if a setting is out of range."""
        super().__post_init__()
        self._check_numbers("exploration", "decay", most=1, zero=True)
        self._check_numbers("beta")

    def _check(self, spaces: Spaces) -> None:
        """Raise InputError unless observations are state indices, as an `MDPSampler`'s are."""
        if spaces.states is None:
            others = "PPO" if spaces.discrete else "PPO or TD3"
            raise InputError(f"QLearning keeps a table, so it needs an MDPSampler. Use {others}.")

    def _start(self, setup: Setup, key: Array) -> _QTable:
        """Return an unvisited Q table filled with the aggregator's `init`. `key` is unused."""
        # Like the planner it starts from init, or a loop could carry a made-up maximum for ever.
        spaces = setup.spaces
        shape = (spaces.horizon or 1, spaces.states or 0, spaces.n_actions)
        table = aggregation.start(setup.aggregator, FLOAT, shape)
        return _QTable(table, jnp.zeros(shape, jnp.int32))

    def _act(self, setup: Setup, policy: Any, view: View, key: Array, greedy: bool) -> Array:
        """Draw one action for the state in `view` from the table `policy`.

        If `greedy`, it is one of the best actions, with ties broken at random. Otherwise the agent
        explores as its settings `exploration` and `beta` say.
        """
        q = _scores(setup, member(policy, _row(setup, view)), view)
        probs = _best(q)
        if not greedy:
            probs = probs if self.beta is None else jax.nn.softmax(self.beta * (q - q.max()))
            probs += self.exploration * (view.available / view.available.sum() - probs)
        return jax.random.categorical(key, jnp.log(probs)).astype(jnp.int32)

    def _learn(
        self, setup: Setup, learnt: _QTable, steps: Step, key: Array, clock: Clock
    ) -> tuple[_QTable, Any]:
        """Update one agent's Q table from a round of transitions, `steps` [rollout, envs].

        Return the new table, and the entry that each step updated, with a leading axis [rollout *
        envs]. An entry is the aggregator's summary of the rewards to come, in place of a Q value.
        """
        width = self.envs if _in_parallel() else 1
        groups = jax.tree.map(lambda x: x.reshape(-1, width, *x.shape[2:]), steps)
        learnt, updated = lax.scan(functools.partial(self._update, setup), learnt, groups)
        return learnt, flat(updated)

    def _update(self, setup: Setup, learnt: _QTable, steps: Step) -> tuple[_QTable, Any]:
        """Apply one simultaneous Q-learning update for a batch of transitions, `steps` [n].

        Steps that share a table entry move it towards the mean of their targets. Return the new
        table, and the updated statistic of each step's entry.
        """
        aggregator = setup.aggregator
        table, visits = learnt

        def aim(step: Step) -> Any:
            """Return one step's target, which bootstraps from the next state's best actions."""
            options = member(table, _row(setup, step.after))
            later = average(aggregator, options, _best(_scores(setup, options, step.after)))
            return target(aggregator, step, later)

        at = (*_row(setup, steps.before), steps.action)
        entries = jnp.ravel_multi_index(at, visits.shape, mode="clip")
        hits, targets = _pooled(aggregator, entries, jax.vmap(aim)(steps))
        visits = visits.at[at].add(1)
        size = jnp.minimum(hits * visits[at].astype(FLOAT) ** -self.decay, 1)
        new = jax.vmap(functools.partial(blend, aggregator))(member(table, at), targets, size)
        return _QTable(jax.tree.map(lambda x, y: x.at[at].set(y), table, new), visits), new


def _in_parallel() -> bool:
    """Return whether Q-learning updates from all copies at once, as it does on a GPU or a TPU.

    That saves kernel launches there. On a CPU it updates from one step at a time.
    """
    return jax.default_backend() != "cpu"


def _pooled(aggregator: Any, entries: Array, targets: Any) -> tuple[Any, Any]:
    """Group n steps by the table entry that they update, and average the targets within each group.

    `entries` [n] has each step's flat index in the table, and `targets` its target statistic.
    Return, for each step, the size of its group and the group's mean target.
    """
    if (count := len(entries)) == 1:
        return 1, targets
    group = jnp.unique(entries, return_inverse=True, size=count)[1]
    hits = jnp.bincount(group, length=count)[group].astype(FLOAT)
    mean = segments(1 / hits, targets, Gather(group, count), True)
    return hits, member(aggregator._mix(mean), group)


def _row(setup: Setup, view: View) -> tuple[Array, Array]:
    """Return the (time, state) indices of `view` in a Q table. With no horizon, the time is 0."""
    return jnp.minimum(view.time, (setup.spaces.horizon or 1) - 1), view.observation


def _scores(setup: Setup, options: Any, view: View) -> Array:
    """Return Q [A] in one state, from `options`, the Q table's entries for that state's actions.

    An entry is the aggregator's summary of future rewards, and Q is its score. An action that
    `view` does not allow gets -inf. An undefined score, as an untried action may have, becomes a
    huge number, so that the action is tried.
    """
    q = jax.vmap(lambda x: aggregation.post(setup.aggregator, x))(options)
    q = aggregation.bounded(jnp.where(jnp.isnan(q), jnp.inf, q))
    return jnp.where(view.available, q, -jnp.inf)


def _best(q: Array) -> Array:
    """Return probabilities [A] that are uniform over the actions that tie for the greatest `q`."""
    tied = (q >= q.max() - _TIE * jnp.abs(q.max())).astype(FLOAT)
    return tied / tied.sum()
