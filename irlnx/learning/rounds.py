"""Rounds of acting and learning, for all seeds at once, in JAX or Gymnasium environments."""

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
from irlnx.learning.environment import JaxPool
from irlnx.learning.keys import branch, typed
from irlnx.learning.learner import Clock, Setup, flat
from irlnx.learning.spaces import FLOAT, Step, View
from irlnx.pytree import AnyArray, member


class RoundReport(NamedTuple):
    """What the training loop keeps of a round, for each seed, to extend its log and detect faults.

    Attributes:
        reward: Each step's reward, or a dict with one array for each channel.
        over: Whether the step terminated its episode or reached the horizon.
        ended: Whether the step was the last of its episode, by truncation too.
        first: Whether the step was the first of its episode.
        predicted: The score that the learner predicted for the rewards from the step on.
        largest: The greatest absolute value that was predicted for each entry of the statistic.
        suspect: The first step that holds a number that is not finite, or else the round's first
            step.
    """

    reward: Any
    over: Bool[AnyArray, "*seeds rollout envs"]
    ended: Bool[AnyArray, "*seeds rollout envs"]
    first: Bool[AnyArray, "*seeds rollout envs"]
    predicted: Float[AnyArray, "*seeds rollout envs"]
    largest: Any
    suspect: Step


def _compiled_if_possible(*static: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator that applies `jax.jit` to a function only when its environments allow it.

    The function's first argument is a pool, which steps a batch of environments. It is compiled if
    they are written in JAX, and runs as plain Python if they are Gymnasium's. `static` names its
    static arguments.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `function` so that it is compiled when its pool is one of JAX environments."""
        compiled = jax.jit(function, static_argnames=static)

        @functools.wraps(function)
        def run(pool: Any, *arguments: Any, **options: Any) -> Any:
            """Call the jitted function if `pool` steps JAX environments, or else the plain one."""
            return (compiled if isinstance(pool, JaxPool) else function)(
                pool, *arguments, **options
            )

        return run

    return decorate


@jax.jit
def start(setup: Setup, keys: Array) -> Any:
    """Return the untrained learner states [seeds, ...], one for each raw key in `keys`."""
    return jax.vmap(functools.partial(setup.learner._start, setup))(typed(keys))


@functools.partial(jax.jit, static_argnames="greedy")
def act(setup: Setup, policy: Any, views: View, keys: Array, greedy: bool) -> Array:
    """Return the action [seeds, envs, ...] of each agent's `policy` in each of its environments.

    A seed is one of several independent agents. `views` has the observations [seeds, envs, ...],
    and `keys` the raw random keys [seeds, envs, 2]. If `greedy`, the agents do not explore.
    """
    one = functools.partial(setup.learner._act, setup, greedy=greedy)
    return jax.vmap(jax.vmap(one, (None, 0, 0)))(policy, views, typed(keys))


@_compiled_if_possible("greedy")
def collect(
    pool: Any, setup: Setup, policy: Any, copies: Any, keys: Array, *, greedy: bool = False
) -> tuple[Any, Step]:
    """Roll out each agent's `policy` for T steps in its parallel environments, without learning.

    `copies` has the environments' states, and `pool` steps them. `keys` [seeds, T, envs, 2] are the
    raw random keys of the actions. If `greedy`, the agents do not explore. Return the states
    afterwards, and the transitions [T, seeds, envs].
    """

    leaves, structure = jax.tree.flatten((setup, policy))
    choose = _act_on_leaves(structure, greedy)

    def step(copies: Any, keys: Array) -> tuple[Any, Step]:
        """Choose an action in every copy with the random `keys`, and take it."""
        return pool.step(copies, choose(leaves, pool.view(copies), keys))

    return pool.scan(step, copies, keys.swapaxes(0, 1))


@functools.lru_cache(compiling.KEPT)
def _act_on_leaves(structure: Any, greedy: bool) -> Callable[..., Array]:
    """Return a cached, compiled function from (leaves, views, keys) to every seed's actions.

    `leaves` are those of the pytree (setup, policy), whose treedef is `structure`. Flattening a
    network takes longer than running it, so a Python loop over steps flattens it only once.
    """
    return jax.jit(lambda leaves, *rest: act(*jax.tree.unflatten(structure, leaves), *rest, greedy))


@_compiled_if_possible()
def open_loop(pool: Any, copies: Any, noise: Any) -> Step:
    """Take actions that are fixed in advance, and return the transitions [T, seeds, envs].

    `copies` has the environments' states, and `pool` steps them. `noise` is [T, seeds, envs,
    n_actions], in [-1, 1]. If actions are continuous, each row is the scaled action. If they are
    discrete, the available action with the greatest number is taken.
    """

    def step(copies: Any, noise: Any) -> tuple[Any, Step]:
        """Take in every copy the action that one time step's `noise` stands for."""
        if not pool.spaces.discrete:
            return pool.step(copies, noise)
        return pool.step(copies, (pool.view(copies).available * (2 + noise)).argmax(-1))

    return pool.scan(step, copies, noise)[1]


def random_play(pool: Any, steps: int, copies: int) -> Step:
    """Take uniformly random actions in new copies of an environment, with fixed random seeds.

    Return the transitions, as NumPy arrays with the leading axes [steps, 1, copies].
    """
    noise = np.random.default_rng(0).uniform(-1, 1, (steps, 1, copies, pool.spaces.n_actions))
    keys = np.arange(2 * copies, dtype=np.uint32).reshape(1, copies, 2)
    return jax.device_get(open_loop(pool, pool.start(keys), noise.astype(FLOAT)))


@_compiled_if_possible()
def advance(
    pool: Any, setup: Setup, state: tuple[Any, Any], keys: Array, clocks: Clock
) -> tuple[tuple[Any, Any], RoundReport]:
    """Train every seed for several rounds. In each, it collects a rollout and then learns from it.

    Args:
        pool: Steps the copies of the environment.
        setup: The objective, the learner and the spaces.
        state: The pair of the learner's state and the copies of the environment.
        keys: [seeds, 2], each seed's raw random key.
        clocks: The number and the progress of each round to run, as arrays [rounds].

    Returns:
        The new `state`, and a report with the leading axes [rounds, seeds].
    """
    learner = setup.learner

    def one(state: tuple[Any, Any], clock: Clock) -> tuple[tuple[Any, Any], RoundReport]:
        """Run one round: collect a rollout with every seed, and learn from it."""
        learnt, copies = state
        drawn = branch(keys, clock.rounds, (learner.rollout + 1, learner.envs))
        copies, steps = collect(pool, setup, learnt.policy, copies, drawn[:, 1:])
        learnt, report = _learn(setup, learnt, steps, drawn[:, 0, 0], clock)
        return (learnt, copies), report

    # Rounds overwrite what is learnt, and the caller keeps its own as the last good state.
    return pool.scan(one, (jax.tree.map(jnp.array, state[0]), state[1]), clocks)


@functools.partial(jax.jit, donate_argnames="learnt")  # Or each round would copy a replay memory.
def _learn(setup: Setup, learnt: Any, steps: Step, keys: Array, clock: Clock) -> Any:
    """Update every seed's state `learnt` from one round's transitions, `steps` [T, seeds, envs].

    `keys` has a raw random key for each seed. Return the new state and the round's report. The
    buffers of `learnt` are donated, so the caller must not use it again.
    """

    def one(learnt: Any, steps: Step, key: Array) -> tuple[Any, RoundReport]:
        """Update one seed from its `steps`, and return its new state and its report."""
        steps = steps._replace(reward=setup.aggregator._read(steps.reward))
        learnt, expected = setup.learner._learn(setup, learnt, steps, key, clock)
        scores = jax.vmap(lambda x: aggregation.post(setup.aggregator, x))(expected)
        sizes = jnp.abs(jax.vmap(lambda x: ravel_pytree(x)[0])(expected))
        rows = flat(steps)
        sound = jax.vmap(lambda x: jnp.isfinite(ravel_pytree(_floats(x))[0]).all())(rows)
        return learnt, RoundReport(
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
    """Return the floating-point leaves of `tree`, cast to float32. Other leaves are dropped."""
    return [x.astype(FLOAT) for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)]
