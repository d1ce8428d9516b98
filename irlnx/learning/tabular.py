"""Q-learning on a table of statistics."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from irlnx.errors import InputError
from irlnx.kernels import folds
from irlnx.learning.learner import Clock, Learner, Lesson, flat
from irlnx.learning.spaces import FLOAT, Spaces, Step, View
from irlnx.learning.targets import average, blend, target
from irlnx.pytree import member

_TIE = 1e-5
"""Scores tie within this share of the best."""


class _Known(NamedTuple):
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
        envs: Copies of the environment for each seed.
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
        if self.beta is not None:
            self._check_numbers("beta")

    def _check(self, spaces: Spaces) -> None:
        if spaces.states is None:
            raise InputError("QLearning keeps a table, so it needs an MDPSampler. Use PPO or TD3.")

    def _start(self, lesson: Lesson, key: Array) -> _Known:
        # Like the planner it starts from init, or a loop could carry a made-up maximum for ever.
        spaces = lesson.spaces
        shape = (spaces.horizon or 1, spaces.states or 0, spaces.n_actions)
        return _Known(folds.start(lesson.aggregator, FLOAT, shape), jnp.zeros(shape, jnp.int32))

    def _act(self, lesson: Lesson, policy: Any, view: View, key: Array, greedy: bool) -> Array:
        q = _scores(lesson, member(policy, _row(lesson, view)), view)
        odds = _best(q)
        if not greedy:
            odds = odds if self.beta is None else jax.nn.softmax(self.beta * (q - q.max()))
            odds += self.exploration * (view.available / view.available.sum() - odds)
        return jax.random.categorical(key, jnp.log(odds)).astype(jnp.int32)

    def _learn(
        self, lesson: Lesson, known: _Known, steps: Step, key: Array, clock: Clock
    ) -> tuple[_Known, Any]:
        aggregator = lesson.aggregator

        def one(known: _Known, step: Step) -> tuple[_Known, Any]:
            table, visits = known
            options = member(table, _row(lesson, step.after))
            later = average(aggregator, options, _best(_scores(lesson, options, step.after)))
            at = (*_row(lesson, step.before), step.action)
            visits = visits.at[at].add(1)
            size = visits[at].astype(FLOAT) ** -self.decay
            new = blend(aggregator, member(table, at), target(aggregator, step, later), size)
            return _Known(jax.tree.map(lambda x, y: x.at[at].set(y), table, new), visits), new

        return lax.scan(one, known, flat(steps))


def _row(lesson: Lesson, view: View) -> tuple[Array, Array]:
    return jnp.minimum(view.time, (lesson.spaces.horizon or 1) - 1), view.observation


def _scores(lesson: Lesson, options: Any, view: View) -> Array:
    """Q of each action. An untried one scores post(init), or the most if that is undefined."""
    q = jax.vmap(lambda x: folds.post(lesson.aggregator, x))(options)
    return jnp.where(view.available, folds.bounded(jnp.where(jnp.isnan(q), jnp.inf, q)), -jnp.inf)


def _best(q: Array) -> Array:
    """Uniform over the best actions, as the planner's later selves are."""
    tied = (q >= q.max() - _TIE * jnp.abs(q.max())).astype(FLOAT)
    return tied / tied.sum()
