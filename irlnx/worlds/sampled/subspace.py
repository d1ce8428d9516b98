"""The few directions, among many coordinates, that bear on decisions.

A small network learns to tell the demonstrator's action from the observation, any action from the
change that it made, and whether the episode ends. None of that needs what no action depends on or
affects, however predictable it is. So a coordinate is kept only if the network does clearly worse
without it on held-out transitions; and so, among those, is each principal axis of its gradient.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Integer

from irlnx import compiling
from irlnx.pytree import AnyArray, member
from irlnx.worlds.sampled.transitions import Transitions

_WIDEST, _HIDDEN, _STEPS, _BATCH, _MOST_HELD = 12, 32, 1500, 512, 2**14

_PENALTY = 0.5
"""The group lasso on each coordinate's weights, times the square root of the data's size."""

_CLEARLY = 3.0
"""How many standard errors worse the network must do."""


class _Examples(NamedTuple):
    """Standardised transitions, as training data for a network with three classification tasks.

    The tasks are to predict the action from the observation `here`, the action from that and its
    change `move`, and whether the episode ends. `answers` has each task's class, and `counted` says
    whether the transition counts for that task.
    """

    here: Float[AnyArray, "*n D"]
    move: Float[AnyArray, "*n D"]
    answers: Integer[AnyArray, "*n 3"]
    counted: Bool[AnyArray, "*n 3"]


def relevant_axes(
    log: Transitions, demonstrated: int, scales: Float[np.ndarray, " D"]
) -> Float[np.ndarray, "D C"]:
    """Learn a projection [D, C] of observations on the few directions that matter to decisions.

    A small network is trained to predict actions and episodes' ends, and a direction is kept if its
    held-out likelihood clearly falls without it. The first `demonstrated` transitions of `log` are
    the demonstrations, and `scales` standardise the coordinates.
    """
    known = log.has_outcome & ~log.terminated
    count = len(log.action)
    here = (log.observation - log.observation.mean(0)) * scales
    move = np.where(known[:, None], (log.following - log.observation) * scales, 0)
    move /= np.median(move.std(0)) or 1  # A change is often tiny beside the spread of observations.
    examples = _Examples(
        here.astype(np.float32),
        move.astype(np.float32),
        np.stack([log.action, log.action, log.terminated], 1).astype(np.int32),
        np.stack([np.arange(count) < demonstrated, known, log.has_outcome], 1),
    )
    parts = np.split(np.random.default_rng(0).permutation(count), [min(count // 4 + 1, _MOST_HELD)])
    held, fitted = (member(examples, rows) for rows in parts)
    run = functools.partial(compiling.run, work=np.inf)
    weights, slopes = run(_trained, fitted, held, classes=int(log.action.max()) + 1)

    def needed(axes: np.ndarray) -> np.ndarray:
        """Return the columns of `axes` that the network clearly needs, or else the most needed."""
        # Padded, so that both calls share compiled code.
        padded = np.pad(axes.T, ((0, len(axes) - axes.shape[1]), (0, 0))).astype(np.float32)
        evidence = np.nan_to_num(run(_evidence, weights, held, padded)[: axes.shape[1]])
        return axes[:, evidence >= min(_CLEARLY, evidence.max())]

    kept = needed(np.eye(len(scales)))
    axes = needed(kept @ np.linalg.eigh(kept.T @ np.asarray(slopes) @ kept)[1])[:, -_WIDEST:]
    return scales[:, None] * axes / np.maximum((here @ axes).std(0), 1e-6)


def _log_likelihood(weights: Any, one: _Examples) -> Array:
    """Return the log-likelihood of one transition under a small classifier with these `weights`.

    It sums over up to three tasks: predicting the action from the observation, the action from the
    observation and its change, and whether the episode ends.
    """
    first, second, third, biases = weights
    inputs = jnp.stack(
        [jnp.append(one.here @ first, seen * one.move @ first) for seen in (0, 1, 0)]
    )
    hidden = jnp.tanh(jnp.einsum("ti,tih->th", inputs, second) + biases[:, :_HIDDEN])
    logits = jax.nn.log_softmax(jnp.einsum("th,thc->tc", hidden, third) + biases[:, _HIDDEN:])
    return jnp.sum(jnp.take_along_axis(logits, one.answers[:, None], 1)[:, 0] * one.counted)


_each = jax.vmap(_log_likelihood, (None, 0))


def _trained(fitted: _Examples, held: _Examples, classes: int) -> tuple[Any, Float[Array, "D D"]]:
    """Train a small network on the transitions `fitted` to classify actions and episodes' ends.

    It has `classes` outputs for each task, and a group lasso on its inputs. Return its weights, and
    the mean outer product over the transitions `held` of its log-likelihood's gradients in the
    observation and in its change. That matrix shows which directions the network uses.
    """
    import optax

    count, width = fitted.here.shape
    keys = jax.random.split(jax.random.key(0), 4)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.02, _STEPS))

    def loss(weights: Any, rows: Array) -> Array:
        """Return the penalised mean negative log-likelihood of the minibatch `rows`."""
        lasso = jnp.sqrt(jnp.sum(weights[0] ** 2, 1) + 1e-8).sum()
        decay = sum(jnp.sum(x**2) for x in weights[1:3])
        return (
            _PENALTY / count**0.5 * (lasso + 0.01 * decay)
            - _each(weights, member(fitted, rows)).mean()
        )

    def step(state: Any, key: Array) -> tuple[Any, None]:
        """Take one step of Adam on a random minibatch. `state` is (weights, optimiser's state)."""
        gradient = jax.grad(loss)(state[0], jax.random.randint(key, (_BATCH,), 0, count))
        change, memory = optimizer.update(gradient, state[1])
        return (optax.apply_updates(state[0], change), memory), None

    shapes = (width, _WIDEST), (3, 2 * _WIDEST, _HIDDEN), (3, _HIDDEN, classes)
    drawn = (
        jax.random.normal(k, x, jnp.float32) / x[-2] ** 0.5
        for k, x in zip(keys, shapes, strict=False)
    )
    weights = (*drawn, jnp.zeros((3, _HIDDEN + classes), jnp.float32))
    (weights, _), _ = lax.scan(
        step, (weights, optimizer.init(weights)), jax.random.split(keys[3], _STEPS)
    )

    def total(here: Array, move: Array) -> Array:
        """Return the held-out log-likelihood as a function of the observations and their moves."""
        return _each(weights, held._replace(here=here, move=move)).sum()

    slopes = jnp.concatenate(jax.grad(total, (0, 1))(held.here, held.move))
    return weights, slopes.T @ slopes / len(slopes)


def _evidence(weights: Any, held: _Examples, axes: Float[Array, "C D"]) -> Float[Array, " C"]:
    """Return a t-statistic for how much a trained classifier needs each direction in `axes`.

    It is the mean fall in the log-likelihood of the held-out transitions `held`, in standard
    errors, when that direction of the observation is projected out of the network's first layer.
    """
    whole = _each(weights, held)

    def without(axis: Array) -> Array:
        """Return the t-statistic of the fall in log-likelihood when `axis` is projected out."""
        falls = whole - _each((weights[0] - jnp.outer(axis, axis @ weights[0]), *weights[1:]), held)
        return falls.mean() / falls.std() * len(falls) ** 0.5

    return lax.map(without, axes)
