"""Acting and learning for every seed at once, in a pool of either kind."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import Bool, Float

from irlnx import compiling
from irlnx.kernels.aggregated import aggregation
from irlnx.learning.environment import Pool
from irlnx.learning.keys import branch, typed
from irlnx.learning.learner import Clock, Setup, flat
from irlnx.learning.spaces import FLOAT, Step, View
from irlnx.pytree import AnyArray, member


class Report(NamedTuple):
    """What is kept of a round, for each seed."""

    reward: Any
    over: Bool[AnyArray, "*seeds rollout envs"]
    ended: Bool[AnyArray, "*seeds rollout envs"]
    first: Bool[AnyArray, "*seeds rollout envs"]
    predicted: Float[AnyArray, "*seeds rollout envs"]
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


@jax.jit
def start(setup: Setup, keys: Array) -> Any:
    """What each seed knows at first."""
    return jax.vmap(functools.partial(setup.learner._start, setup))(typed(keys))


@functools.partial(jax.jit, static_argnames="greedy")
def act(setup: Setup, policy: Any, views: View, keys: Array, greedy: bool) -> Array:
    """Actions [seeds, envs]."""
    one = functools.partial(setup.learner._act, setup, greedy=greedy)
    return jax.vmap(jax.vmap(one, (None, 0, 0)))(policy, views, typed(keys))


@_compiled_if_possible("greedy")
def collect(
    pool: Any, setup: Setup, policy: Any, copies: Any, keys: Array, *, greedy: bool = False
) -> tuple[Any, Step]:
    """Steps [T, seeds, envs], from keys [seeds, T, envs]."""

    leaves, structure = jax.tree.flatten((setup, policy))
    choose = _act_on_leaves(structure, greedy)

    def step(copies: Any, keys: Array) -> tuple[Any, Step]:
        return pool.step(copies, choose(leaves, pool.view(copies), keys))

    return pool.scan(step, copies, keys.swapaxes(0, 1))


@functools.lru_cache(compiling.KEPT)
def _act_on_leaves(structure: Any, greedy: bool) -> Callable[..., Array]:
    """`act` for a flattened setup and policy. Flattening a network takes longer than running it."""
    return jax.jit(lambda leaves, *rest: act(*jax.tree.unflatten(structure, leaves), *rest, greedy))


@_compiled_if_possible()
def open_loop(pool: Any, copies: Any, noise: Any) -> Step:
    """Steps [T, seeds, envs] with no policy, from a number in [-1, 1] for each entry of an action.

    Of discrete actions, the available one with the greatest number is taken.
    """

    def step(copies: Any, noise: Any) -> tuple[Any, Step]:
        if not pool.spaces.discrete:
            return pool.step(copies, noise)
        return pool.step(copies, (pool.view(copies).available * (2 + noise)).argmax(-1))

    return pool.scan(step, copies, noise)[1]


def random_play(pool: Any, steps: int, copies: int) -> Step:
    """Take random actions for steps [T, 1, copies], with the same seeds at every call."""
    noise = np.random.default_rng(0).uniform(-1, 1, (steps, 1, copies, pool.spaces.n_actions))
    keys = np.arange(2 * copies, dtype=np.uint32).reshape(1, copies, 2)
    return jax.device_get(open_loop(pool, pool.start(keys), noise.astype(FLOAT)))


@_compiled_if_possible()
def advance(
    pool: Any, setup: Setup, state: tuple[Any, Any], keys: Array, clocks: Clock
) -> tuple[tuple[Any, Any], Report]:
    """What is learnt, and the copies, after a round at each of the clocks' times."""
    learner = setup.learner

    def one(state: tuple[Any, Any], clock: Clock) -> tuple[tuple[Any, Any], Report]:
        learnt, copies = state
        drawn = branch(keys, clock.rounds, (learner.rollout + 1, learner.envs))
        copies, steps = collect(pool, setup, learnt.policy, copies, drawn[:, 1:])
        learnt, report = _learn(setup, learnt, steps, drawn[:, 0, 0], clock)
        return (learnt, copies), report

    # Rounds overwrite what is learnt, and the caller keeps its own as the last good state.
    return pool.scan(one, (jax.tree.map(jnp.array, state[0]), state[1]), clocks)


@functools.partial(jax.jit, donate_argnames="learnt")  # Or each round would copy a replay memory.
def _learn(setup: Setup, learnt: Any, steps: Step, keys: Array, clock: Clock) -> Any:
    def one(learnt: Any, steps: Step, key: Array) -> tuple[Any, Report]:
        steps = steps._replace(reward=setup.aggregator._read(steps.reward))
        learnt, expected = setup.learner._learn(setup, learnt, steps, key, clock)
        scores = jax.vmap(lambda x: aggregation.post(setup.aggregator, x))(expected)
        sizes = jnp.abs(jax.vmap(lambda x: ravel_pytree(x)[0])(expected))
        rows = flat(steps)
        sound = jax.vmap(lambda x: jnp.isfinite(ravel_pytree(_floats(x))[0]).all())(rows)
        return learnt, Report(
            steps.reward,
            steps.over,
            steps.ended,
            steps.before.time == 0,
            scores.reshape(steps.over.shape),
            jnp.where(jnp.isnan(sizes), jnp.inf, sizes).max(0),
            member(rows, sound.argmin()),
        )

    return jax.vmap(one, (0, 1, 0))(learnt, steps, typed(keys))


def _floats(tree: Any) -> list[Array]:
    return [x.astype(FLOAT) for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)]
