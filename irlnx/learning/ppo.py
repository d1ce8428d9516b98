"""Proximal policy optimisation (Schulman et al. 2017) of the score of a statistic."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from irlnx.aggregators import Aggregator
from irlnx.errors import InputError
from irlnx.learning.learner import ActorCritic, Clock, Setup, flat
from irlnx.learning.networks import Critic, Moments, Perceptron
from irlnx.learning.spaces import FLOAT, Spaces, Step, View
from irlnx.learning.targets import advantage, traced_targets
from irlnx.pytree import member


class _Actor(NamedTuple):
    """A categorical policy where actions have a mask, and otherwise a normal one."""

    network: Perceptron
    log_spread: Array

    def centre(self, x: Array, available: Array | None) -> Array:
        """Log probabilities, or the mean."""
        output = self.network(x)
        if available is None:
            return output
        return jax.nn.log_softmax(jnp.where(available, output, -1e9))

    def weigh(self, x: Array, available: Array | None, action: Array) -> tuple[Array, Array]:
        """The action's log probability and the policy's entropy, each up to a constant."""
        centre = self.centre(x, available)
        if available is not None:
            return centre[action], -(jnp.exp(centre) * centre).sum()
        distance = (action - centre) * jnp.exp(-self.log_spread)
        return -(distance**2 / 2 + self.log_spread).sum(), self.log_spread.sum()


class _Policy(NamedTuple):
    actor: _Actor
    inputs: Moments


class _State(NamedTuple):
    policy: _Policy
    critic: Critic
    optimizers: tuple[Any, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class PPO(ActorCritic):
    """PPO, for continuous or discrete actions. Its critic predicts tau(s).

    `train` chooses the settings that are None to suit the environment.

    Args:
        envs: Copies of the environment for each seed.
        rollout: Steps that each takes in a round.
        hidden: The widths of the actor's hidden layers, and of the critic's.
        learning_rate: Adam's at the start.
        final_learning_rate: Where it has gone, linearly, by the end.
        epochs: Passes over each round's steps.
        batch: Steps in a gradient, or all of a round's if those are fewer.
        trace: The lambda of TD(lambda): 0 trusts the critic, and 1 the rewards that were seen.
            By default it is 0.9, and in a portfolio 0.6.
        clip: How far the ratio of an action's new and old probabilities is pushed from 1.
        entropy: The weight of the bonus for randomness.
        noise: The first standard deviation of continuous actions, as a share of half their range.
            By default it is 0.5, and in a portfolio 0.1.
        weight_decay: How fast the weights of the actor's last layer shrink, as in AdamW. That pulls
            it towards acting alike in every state. By default it is 0, and in a portfolio 150.
    """

    envs: int = 16
    rollout: int = 128
    learning_rate: float = 1e-3
    epochs: int = 4
    batch: int = 256
    trace: float | None = None
    clip: float = 0.2
    entropy: float = 0.0
    noise: float | None = None
    weight_decay: float | None = None

    _compares_pairs = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_counts("epochs", "batch")
        self._check_numbers("clip", "noise")
        self._check_numbers("entropy", "weight_decay", zero=True)
        self._check_numbers("trace", most=1, zero=True)
        if self.envs * self.rollout < 2:
            raise InputError("PPO compares steps, so raise envs or rollout to at least 2.")

    def _check(self, spaces: Spaces) -> None:
        """Any will do."""

    def _defaults(self, aggregator: Aggregator, exogenous: bool) -> dict[str, Any]:
        if exogenous:
            # Later rewards add mostly luck to a target, and a network is quick to fit that luck.
            # Exploration trades, and much of it would make holding one asset the cheapest policy.
            return {"trace": 0.6, "noise": 0.1, "weight_decay": 150.0}
        return {"trace": 0.9, "noise": 0.5, "weight_decay": 0.0}

    def _start(self, setup: Setup, key: Array) -> _State:
        spaces, (first, second) = setup.spaces, jax.random.split(key)
        sizes = (spaces.n_features, *self.hidden)
        spread = jnp.full(spaces.n_actions, math.log(cast(float, self.noise)), FLOAT)
        actor = _Actor(Perceptron(first, (*sizes, spaces.n_actions)), spread)
        critic = Critic.start(second, setup.aggregator, sizes, 1)
        optimizers = self._optimizer.init(actor), self._optimizer.init(critic)
        return _State(_Policy(actor, Moments.start(sizes[0])), critic, optimizers)

    def _act(self, setup: Setup, policy: _Policy, view: View, key: Array, greedy: bool) -> Array:
        x = policy.inputs.standard(setup.spaces.features(view))
        centre = policy.actor.centre(x, view.available)
        if setup.spaces.discrete:
            action = centre.argmax() if greedy else jax.random.categorical(key, centre)
            return action.astype(jnp.int32)
        noise = 0 if greedy else jax.random.normal(key, centre.shape, FLOAT)
        return centre + jnp.exp(policy.actor.log_spread) * noise

    def _learn(
        self, setup: Setup, learnt: _State, steps: Step, key: Array, clock: Clock
    ) -> tuple[_State, Any]:
        aggregator, ((actor, old_inputs), critic, optimizers) = setup.aggregator, learnt
        rows = flat(steps)
        before, after = (jax.vmap(setup.spaces.features)(v) for v in (rows.before, rows.after))
        taken = rows.before.available, rows.action
        odds, _ = jax.vmap(actor.weigh)(old_inputs.standard(before), *taken)
        inputs = old_inputs.seen(before)
        before, after = inputs.standard(before), inputs.standard(after)

        predict = jax.vmap(functools.partial(critic, aggregator))
        expected = jax.vmap(functools.partial(critic.steadied, aggregator))(predict(before))
        later = jax.tree.map(lambda x: x.reshape(-1, self.envs, *x.shape[1:]), predict(after))
        trace = functools.partial(traced_targets, aggregator, trace=cast(float, self.trace))
        targets = flat(jax.vmap(trace, 1, 1)(steps, later))
        gains = jax.vmap(functools.partial(advantage, aggregator))(expected, targets)
        if setup.paired:
            # A twin met the same luck, and explored by itself. So its gain is a baseline that takes
            # away the luck and adds no bias (Mao et al. 2019).
            gains -= gains.reshape(-1, 2)[:, ::-1].ravel()
        # Over the whole round: a batch's own spread would shrink the rare losses that set risk.
        gains = (gains - gains.mean()) / (gains.std() + 1e-12)
        critic = critic.rescaled(critic.scale_for(aggregator, before, targets))

        def improve(carry: Any, picks: Array) -> tuple[Any, None]:
            actor, critic, (first, second) = carry
            x, wanted, rest = member((before, targets, (taken, odds, gains)), picks)
            actor, first = self._descend(lambda a: self._loss(a, x, *rest), actor, first, clock)
            if self.weight_decay:
                factor = jnp.exp(-self.weight_decay * self._rate(clock))
                actor = actor._replace(network=actor.network.shrunk(factor))
            critic, second = self._descend(
                lambda c: c.loss(aggregator, x, wanted), critic, second, clock
            )
            return (actor, critic, (first, second)), None

        carry = actor, critic, optimizers
        moved, critic, optimizers = lax.scan(improve, carry, self._batches(key))[0]
        # Clipping does not bound a step, and one too long can wreck a policy that has little noise.
        # So a round that moves log probabilities by much more than `clip` is scaled back.
        change = jnp.sqrt(jnp.mean((jax.vmap(moved.weigh)(before, *taken)[0] - odds) ** 2))
        kept: Any = optax.incremental_update(moved, actor, jnp.minimum(1.5 * self.clip / change, 1))
        return _State(_Policy(kept, inputs), critic, optimizers), expected

    def _batches(self, key: Array) -> Array:
        """The rows of each gradient in a round."""
        rows = self.envs * self.rollout
        size = min(self.batch, rows)
        keys = jax.random.split(key, self.epochs)
        orders = jax.vmap(lambda key: jax.random.permutation(key, rows))(keys)
        return orders[:, : rows - rows % size].reshape(-1, size)

    def _loss(self, actor: _Actor, x: Array, taken: Any, old: Array, gains: Array) -> Array:
        new, entropy = jax.vmap(actor.weigh)(x, *taken)
        # The cap stops an overflow where new inputs' moments have moved the policy far.
        ratio = jnp.exp(jnp.minimum(new - old, 10))
        clipped = ratio.clip(1 - self.clip, 1 + self.clip)
        return -(jnp.minimum(ratio * gains, clipped * gains) + self.entropy * entropy).mean()
