"""Q-learning on a table of statistics."""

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
"""Scores tie within this share of the best."""


class _State(NamedTuple):
    policy: Any
    """The statistic of each time, state and action."""
    visits: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class QLearning(Learner):
    """Tabular Q-learning, for an `MDPSampler`. It converges on `Agent(aggregator)`'s Q.

        tau(s, a) moves towards update(r, tau(s', a')), with a' the best by post(tau(s', a'))

    Args:
        exploration: The chance of a uniformly random action.
        beta: If given, its other actions are drawn from softmax(beta * Q), instead of the best.
        decay: An entry's n-th step has size n^-decay. 0 suits only deterministic worlds.
        envs: Copies of the environment for each seed. An accelerator learns from one step of them
            all at once, and a CPU from each in turn.
        rollout: Steps that each takes between changes of policy.
    """

    exploration: float = 0.5
    beta: float | None = None
    decay: float = 0.6
    envs: int = 8
    rollout: int = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_numbers("exploration", "decay", most=1, zero=True)
        self._check_numbers("beta")

    def _check(self, spaces: Spaces) -> None:
        if spaces.states is None:
            others = "PPO" if spaces.discrete else "PPO or TD3"
            raise InputError(f"QLearning keeps a table, so it needs an MDPSampler. Use {others}.")

    def _start(self, setup: Setup, key: Array) -> _State:
        # Like the planner it starts from init, or a loop could carry a made-up maximum for ever.
        spaces = setup.spaces
        shape = (spaces.horizon or 1, spaces.states or 0, spaces.n_actions)
        return _State(
            aggregation.start(setup.aggregator, FLOAT, shape), jnp.zeros(shape, jnp.int32)
        )

    def _act(self, setup: Setup, policy: Any, view: View, key: Array, greedy: bool) -> Array:
        q = _scores(setup, member(policy, _row(setup, view)), view)
        odds = _best(q)
        if not greedy:
            odds = odds if self.beta is None else jax.nn.softmax(self.beta * (q - q.max()))
            odds += self.exploration * (view.available / view.available.sum() - odds)
        return jax.random.categorical(key, jnp.log(odds)).astype(jnp.int32)

    def _learn(
        self, setup: Setup, learnt: _State, steps: Step, key: Array, clock: Clock
    ) -> tuple[_State, Any]:
        width = self.envs if _in_parallel() else 1
        groups = jax.tree.map(lambda x: x.reshape(-1, width, *x.shape[2:]), steps)
        learnt, updated = lax.scan(functools.partial(self._update, setup), learnt, groups)
        return learnt, flat(updated)

    def _update(self, setup: Setup, learnt: _State, steps: Step) -> tuple[_State, Any]:
        """Learn from some steps at once. Those of one entry move it towards their mean target."""
        aggregator, (table, visits) = setup.aggregator, learnt

        def aim(step: Step) -> Any:
            options = member(table, _row(setup, step.after))
            later = average(aggregator, options, _best(_scores(setup, options, step.after)))
            return target(aggregator, step, later)

        at = (*_row(setup, steps.before), steps.action)
        entries = jnp.ravel_multi_index(at, visits.shape, mode="clip")
        hits, targets = _pooled(aggregator, entries, jax.vmap(aim)(steps))
        visits = visits.at[at].add(1)
        size = jnp.minimum(hits * visits[at].astype(FLOAT) ** -self.decay, 1)
        new = jax.vmap(functools.partial(blend, aggregator))(member(table, at), targets, size)
        return _State(jax.tree.map(lambda x, y: x.at[at].set(y), table, new), visits), new


def _in_parallel() -> bool:
    """Whether all copies' steps are learnt from at once, which saves an accelerator launches."""
    return jax.default_backend() != "cpu"


def _pooled(aggregator: Any, entries: Array, targets: Any) -> tuple[Any, Any]:
    """For each step, how many share its entry, and their mean target."""
    if (count := len(entries)) == 1:
        return 1, targets
    group = jnp.unique(entries, return_inverse=True, size=count)[1]
    hits = jnp.bincount(group, length=count)[group].astype(FLOAT)
    mean = segments(1 / hits, targets, Gather(group, count), True)
    return hits, member(aggregator._mix(mean), group)


def _row(setup: Setup, view: View) -> tuple[Array, Array]:
    return jnp.minimum(view.time, (setup.spaces.horizon or 1) - 1), view.observation


def _scores(setup: Setup, options: Any, view: View) -> Array:
    """Q of each action. An untried one scores post(init), or the most if that is undefined."""
    q = jax.vmap(lambda x: aggregation.post(setup.aggregator, x))(options)
    return jnp.where(
        view.available, aggregation.bounded(jnp.where(jnp.isnan(q), jnp.inf, q)), -jnp.inf
    )


def _best(q: Array) -> Array:
    """Uniform over the best actions, as the planner's later selves are."""
    tied = (q >= q.max() - _TIE * jnp.abs(q.max())).astype(FLOAT)
    return tied / tied.sum()
