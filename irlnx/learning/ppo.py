"""Proximal policy optimisation (Schulman et al. 2017), with any aggregator as the objective."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array, lax

from irlnx.aggregators import Aggregator
from irlnx.errors import InputError
from irlnx.learning.learner import ActorCritic, Clock, Setup, flat
from irlnx.learning.networks import Critic, Moments, relu_network, scale_output_weights
from irlnx.learning.spaces import FLOAT, Spaces, Step, View
from irlnx.learning.targets import advantage, traced_targets
from irlnx.pytree import member


class _Actor(NamedTuple):
    """PPO's stochastic policy: categorical for discrete actions, and normal for continuous ones.

    Attributes:
        network: Maps standardised features to the logits, or to the normal's mean.
        log_spread: The normal's log standard deviation for each entry of an action. It does not
            depend on the state, and a categorical policy ignores it.
    """

    network: nnx.Sequential
    log_spread: Array

    def centre(self, x: Array, available: Array | None) -> Array:
        """Return the log-probabilities [A] of discrete actions, or the mean continuous action.

        `x` is one standardised feature vector. `available` is the mask of allowed discrete actions,
        or None if actions are continuous.
        """
        output = self.network(x)
        if available is None:
            return output
        return jax.nn.log_softmax(jnp.where(available, output, -1e9))

    def log_prob_and_entropy(
        self, x: Array, available: Array | None, action: Array
    ) -> tuple[Array, Array]:
        """Return the log-probability of `action` and the policy's entropy, each up to a constant.

        `x` is one standardised feature vector. `available` is the mask of allowed discrete actions,
        or None if actions are continuous.
        """
        centre = self.centre(x, available)
        if available is not None:
            return centre[action], -(jnp.exp(centre) * centre).sum()
        distance = (action - centre) * jnp.exp(-self.log_spread)
        return -(distance**2 / 2 + self.log_spread).sum(), self.log_spread.sum()


class _PPOPolicy(NamedTuple):
    """What a PPO agent needs to act: its actor, and the moments that standardise its inputs."""

    actor: _Actor
    inputs: Moments


class _PPOState(NamedTuple):
    """One PPO agent in training: its policy, its critic, and Adam's states for (actor, critic)."""

    policy: _PPOPolicy
    critic: Critic
    optimizers: tuple[Any, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class PPO(ActorCritic):
    """Proximal policy optimisation, for continuous or discrete actions. Pass it to `train`.

    The critic predicts tau(s), the aggregator's statistic of the rewards that follow a state.
    `train` chooses the settings that are None to suit the environment.

    Args:
        envs: The number of parallel copies of the environment for each seed.
        rollout: The number of steps that each copy takes in a round.
        hidden: The widths of the hidden layers of the actor, and of the critic.
        learning_rate: Adam's learning rate at the start.
        final_learning_rate: The learning rate at the end. In between it changes linearly.
        epochs: The number of passes over each round's steps.
        batch: The number of steps in a minibatch, capped at the number in a round.
        trace: The lambda of TD(lambda): 0 trusts the critic, and 1 the rewards that were seen. By
            default it is 0.9, and in a portfolio 0.6.
        clip: The ratio of an action's new and old probabilities is clipped to 1 +- `clip`.
        entropy: The weight of the entropy bonus.
        noise: The initial standard deviation of continuous actions, as a fraction of half their
            range. By default it is 0.5, and in a portfolio 0.1.
        weight_decay: How fast the weights of the actor's last layer shrink, as in AdamW. That pulls
            the actor towards acting alike in every state. By default it is 0, and in a portfolio
            150.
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
        """Raise InputError if a setting is out of range, or if a round has fewer than two steps."""
        super().__post_init__()
        self._check_counts("epochs", "batch")
        self._check_numbers("clip", "noise")
        self._check_numbers("entropy", "weight_decay", zero=True)
        self._check_numbers("trace", most=1, zero=True)
        if self.envs * self.rollout < 2:
            raise InputError("PPO compares steps, so raise envs or rollout to at least 2.")

    def _check(self, spaces: Spaces) -> None:
        """Do nothing, since PPO can learn with every kind of observation and action."""

    def _defaults(self, aggregator: Aggregator, exogenous: bool) -> dict[str, Any]:
        """Return the default `trace`, `noise` and `weight_decay`, by name.

        They are more cautious if `exogenous`, that is if rewards are mostly noise that no action
        affects. They do not depend on `aggregator`.
        """
        if exogenous:
            # Later rewards add mostly luck to a target, and a network is quick to fit that luck.
            # Exploration trades, and much of it would make holding one asset the cheapest policy.
            return {"trace": 0.6, "noise": 0.1, "weight_decay": 150.0}
        return {"trace": 0.9, "noise": 0.5, "weight_decay": 0.0}

    def _start(self, setup: Setup, key: Array) -> _PPOState:
        """Return one untrained agent: an actor and a critic drawn from `key`, with optimisers."""
        spaces = setup.spaces
        actor_key, critic_key = jax.random.split(key)
        sizes = (spaces.n_features, *self.hidden)
        spread = jnp.full(spaces.n_actions, math.log(cast(float, self.noise)), FLOAT)
        actor = _Actor(relu_network(actor_key, (*sizes, spaces.n_actions)), spread)
        critic = Critic.start(critic_key, setup.aggregator, sizes, 1)
        optimizers = self._optimizer.init(actor), self._optimizer.init(critic)
        return _PPOState(_PPOPolicy(actor, Moments.start(sizes[0])), critic, optimizers)

    def _act(self, setup: Setup, policy: _PPOPolicy, view: View, key: Array, greedy: bool) -> Array:
        """Sample the policy's action for the observation in `view`, or if `greedy` its mode.

        A continuous action is scaled so that its box is [-1, 1], but is not clipped to that.
        """
        x = policy.inputs.standard(setup.spaces.features(view))
        centre = policy.actor.centre(x, view.available)
        if setup.spaces.discrete:
            action = centre.argmax() if greedy else jax.random.categorical(key, centre)
            return action.astype(jnp.int32)
        noise = 0 if greedy else jax.random.normal(key, centre.shape, FLOAT)
        return centre + jnp.exp(policy.actor.log_spread) * noise

    def _learn(
        self, setup: Setup, learnt: _PPOState, steps: Step, key: Array, clock: Clock
    ) -> tuple[_PPOState, Any]:
        """Update one agent by PPO on a round of transitions, `steps` [rollout, envs].

        The critic regresses on TD(lambda) targets, and the actor descends the clipped surrogate
        loss. Return the new state, and the critic's predicted summary of the rewards from each step
        on, made before the update, with a leading axis [rollout * envs].
        """
        aggregator = setup.aggregator
        (actor, old_inputs), critic, optimizers = learnt
        rows = flat(steps)
        before, after = (jax.vmap(setup.spaces.features)(v) for v in (rows.before, rows.after))
        taken = rows.before.available, rows.action
        old_log_probs, _ = jax.vmap(actor.log_prob_and_entropy)(old_inputs.standard(before), *taken)
        inputs = old_inputs.seen(before)
        before, after = inputs.standard(before), inputs.standard(after)

        predict = jax.vmap(functools.partial(critic, aggregator))
        expected = jax.vmap(functools.partial(critic.steadied, aggregator))(predict(before))
        later = jax.tree.map(lambda x: x.reshape(-1, self.envs, *x.shape[1:]), predict(after))
        trace = functools.partial(traced_targets, aggregator, trace=cast(float, self.trace))
        targets = flat(jax.vmap(trace, 1, 1)(steps, later))
        advantages = jax.vmap(functools.partial(advantage, aggregator))(expected, targets)
        if setup.paired:
            # The other copy of a pair met the same noise, and explored independently. So its
            # advantage is a baseline that removes the noise and adds no bias (Mao et al. 2019).
            advantages -= advantages.reshape(-1, 2)[:, ::-1].ravel()
        # Over the whole round: a batch's own spread would shrink the rare losses that set risk.
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-12)
        critic = critic.rescaled(critic.scale_for(aggregator, before, targets))

        def improve(carry: Any, picks: Array) -> tuple[Any, None]:
            """Take a gradient step on the actor and on the critic, with the steps `picks`."""
            actor, critic, (first, second) = carry
            x, wanted, rest = member((before, targets, (taken, old_log_probs, advantages)), picks)
            actor, first = self._descend(lambda a: self._loss(a, x, *rest), actor, first, clock)
            if self.weight_decay:
                factor = jnp.exp(-self.weight_decay * self._rate(clock))
                actor = actor._replace(network=scale_output_weights(actor.network, factor))
            critic, second = self._descend(
                lambda c: c.loss(aggregator, x, wanted), critic, second, clock
            )
            return (actor, critic, (first, second)), None

        carry = actor, critic, optimizers
        moved, critic, optimizers = lax.scan(improve, carry, self._batches(key))[0]
        # Clipping does not bound a step, and one too long can wreck a policy that has little noise.
        # So a round that moves log probabilities by much more than `clip` is scaled back.
        log_probs, _ = jax.vmap(moved.log_prob_and_entropy)(before, *taken)
        change = jnp.sqrt(jnp.mean((log_probs - old_log_probs) ** 2))
        kept: Any = optax.incremental_update(moved, actor, jnp.minimum(1.5 * self.clip / change, 1))
        return _PPOState(_PPOPolicy(kept, inputs), critic, optimizers), expected

    def _batches(self, key: Array) -> Array:
        """Return the indices [minibatches, batch] of the steps in each of a round's minibatches.

        Each epoch shuffles the round's steps with `key`, and drops any that do not fill a
        minibatch.
        """
        rows = self.envs * self.rollout
        size = min(self.batch, rows)
        keys = jax.random.split(key, self.epochs)
        orders = jax.vmap(lambda key: jax.random.permutation(key, rows))(keys)
        return orders[:, : rows - rows % size].reshape(-1, size)

    def _loss(self, actor: _Actor, x: Array, taken: Any, old: Array, advantages: Array) -> Array:
        """Return PPO's clipped surrogate loss on a minibatch of n steps, less the entropy bonus.

        Args:
            actor: The policy being optimised.
            x: [n, D], the standardised features.
            taken: The pair of the masks of available actions, or None, and the actions taken.
            old: [n], the actions' log-probabilities under the policy that took them.
            advantages: [n], the actions' standardised advantages.
        """
        new, entropy = jax.vmap(actor.log_prob_and_entropy)(x, *taken)
        # The cap stops an overflow where new inputs' moments have moved the policy far.
        ratio = jnp.exp(jnp.minimum(new - old, 10))
        clipped = ratio.clip(1 - self.clip, 1 + self.clip)
        surrogate = jnp.minimum(ratio * advantages, clipped * advantages)
        return -(surrogate + self.entropy * entropy).mean()
