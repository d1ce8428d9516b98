"""Acting and learning for every seed at once, in a pool of either kind."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from irlnx.kernels import folds
from irlnx.learning.environment import Pool
from irlnx.learning.learner import Clock, Lesson, flat
from irlnx.learning.spaces import FLOAT, Step, View
from irlnx.pytree import member


class Report(NamedTuple):
    """What is kept of a round, for each seed. The first five are [rollout, envs]."""

    reward: Any
    over: Any
    ended: Any
    first: Any
    predicted: Any
    largest: Any
    """The greatest size that was predicted for each entry of the statistic."""
    suspect: Step
    """The first step in which some number is not finite, if there is one."""


def _compiled_if_possible(*static: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A function of a pool is one compiled program, unless the pool steps in Python."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        compiled = jax.jit(function, static_argnames=static)

        @functools.wraps(function)
        def run(pool: Any, *arguments: Any, **options: Any) -> Any:
            return (compiled if isinstance(pool, Pool) else function)(pool, *arguments, **options)

        return run

    return decorate


@functools.partial(jax.jit, static_argnames="shape")
def branch(keys: Array, index: Any, shape: tuple[int, ...]) -> Array:
    """New keys [seeds, *shape], that depend only on each seed's key and on `index`."""
    return jax.vmap(lambda key: jax.random.split(jax.random.fold_in(key, index), shape))(keys)


@jax.jit
def start(lesson: Lesson, keys: Array) -> Any:
    """What each seed knows at first."""
    return jax.vmap(functools.partial(lesson.learner._start, lesson))(keys)


@functools.partial(jax.jit, static_argnames="greedy")
def act(lesson: Lesson, policy: Any, views: View, keys: Array, greedy: bool) -> Array:
    """Actions [seeds, envs]."""
    one = functools.partial(lesson.learner._act, lesson, greedy=greedy)
    return jax.vmap(jax.vmap(one, (None, 0, 0)))(policy, views, keys)


@_compiled_if_possible("greedy")
def collect(
    pool: Any, lesson: Lesson, policy: Any, copies: Any, keys: Array, *, greedy: bool = False
) -> tuple[Any, Step]:
    """Steps [T, seeds, envs], from keys [seeds, T, envs]."""

    def step(copies: Any, keys: Array) -> tuple[Any, Step]:
        return pool.step(copies, act(lesson, policy, pool.view(copies), keys, greedy))

    return pool.scan(step, copies, keys.swapaxes(0, 1))


@_compiled_if_possible()
def advance(
    pool: Any, lesson: Lesson, state: tuple[Any, Any], keys: Array, clocks: Clock
) -> tuple[tuple[Any, Any], Report]:
    """What is known, and the copies, after a round at each of the clocks' times."""
    learner = lesson.learner

    def one(state: tuple[Any, Any], clock: Clock) -> tuple[tuple[Any, Any], Report]:
        known, copies = state
        drawn = branch(keys, clock.rounds, (learner.rollout + 1, learner.envs))
        copies, steps = collect(pool, lesson, known.policy, copies, drawn[:, 1:])
        known, report = _learn(lesson, known, steps, drawn[:, 0, 0], clock)
        return (known, copies), report

    return pool.scan(one, state, clocks)


@jax.jit
def _learn(lesson: Lesson, known: Any, steps: Step, keys: Array, clock: Clock) -> Any:
    def one(known: Any, steps: Step, key: Array) -> tuple[Any, Report]:
        known, expected = lesson.learner._learn(lesson, known, steps, key, clock)
        scores = jax.vmap(lambda x: folds.post(lesson.aggregator, x))(expected)
        sizes = jnp.abs(jax.vmap(lambda x: ravel_pytree(x)[0])(expected))
        rows = flat(steps)
        sound = jax.vmap(lambda x: jnp.isfinite(ravel_pytree(_floats(x))[0]).all())(rows)
        return known, Report(
            steps.reward,
            steps.over,
            steps.ended,
            steps.before.time == 0,
            scores.reshape(steps.reward.shape),
            jnp.where(jnp.isnan(sizes), jnp.inf, sizes).max(0),
            member(rows, sound.argmin()),
        )

    return jax.vmap(one, (0, 1, 0))(known, steps, keys)


def _floats(tree: Any) -> list[Array]:
    return [x.astype(FLOAT) for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)]
