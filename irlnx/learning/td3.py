"""Twin delayed deterministic policy gradients (Fujimoto et al. 2018), for any aggregator."""

import dataclasses
import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array, lax

from irlnx.aggregators import Aggregator
from irlnx.errors import InputError
from irlnx.kernels.aggregated import aggregation
from irlnx.learning.learner import ActorCritic, Clock, Setup, flat
from irlnx.learning.networks import Critic, Moments, relu_network
from irlnx.learning.spaces import FLOAT, Spaces, Step, View
from irlnx.learning.targets import is_discounted_sum, target
from irlnx.pytree import member, where

_DELAY = 2
"""The number of the critics' gradient steps for each gradient step of the actor."""


class _TD3Policy(NamedTuple):
    """What a TD3 agent needs to act.

    Attributes:
        actor: Maps standardised features to an action, before the tanh that bounds it.
        inputs: The running moments that standardise the features.
        warm: Whether the warm-up is over. Until then, exploration is uniformly random.
    """

    actor: nnx.Sequential
    inputs: Moments
    warm: Array


class _Networks(NamedTuple):
    """A pair of like things for the actor and the critic: networks, or their optimisers' states."""

    actor: Any
    critic: Any


class _TD3State(NamedTuple):
    """One TD3 agent in training.

    Attributes:
        policy: The actor, and what else is needed to act.
        critic: The twin critics.
        lagging: The target networks, which are slowly moving averages of the actor and the critics.
        optimizers: Adam's states for the actor and for the critics.
        replay: The replay buffer. Its `before` and `after` are feature vectors rather than views.
    """

    policy: _TD3Policy
    critic: Critic
    lagging: _Networks
    optimizers: _Networks
    replay: Step


@dataclasses.dataclass(frozen=True, kw_only=True)
class TD3(ActorCritic):
    """Twin delayed deterministic policy gradients, for continuous actions. Pass it to `train`.

    The twin critics predict tau(s, a), the aggregator's statistic of the rewards that follow an
    action. `train` chooses the settings that are None to suit the objective.

    Args:
        envs: The number of parallel copies of the environment for each seed.
        rollout: The number of steps that each copy takes in a round.
        hidden: The widths of the hidden layers of the actor, and of the critics.
        learning_rate: Adam's learning rate at the start.
        final_learning_rate: The learning rate at the end. In between it changes linearly.
        updates: The number of the critics' gradient steps for each step in the environment.
        batch: The number of past steps in a minibatch.
        memory: The number of past steps in the replay buffer.
        warmup: The number of uniformly random steps before learning starts.
        noise: The standard deviation of exploration, as a fraction of half the actions' range.
        smoothing: The standard deviation of the noise on a target's action, in the units of
            `noise`.
        tracking: The fraction by which the target networks move towards the trained networks at
            each gradient step of the actor.
        n_steps: The most observed rewards in a target, before the critics' estimate of the rest. A
            target stops at the end of its round too, so keep `rollout` several times as large. By
            default it is 1 for a discounted sum, and otherwise 3.
        pessimism: Where that estimate lies between the twins' mean, at 0, and the lower twin, at 1.
            By default it is 1 for a discounted sum, and otherwise 0.
    """

    envs: int = 4
    rollout: int = 32
    learning_rate: float = 2e-3
    updates: float = 1.0
    batch: int = 128
    memory: int = 100_000
    warmup: int = 1000
    noise: float = 0.2
    smoothing: float = 0.2
    tracking: float = 0.02
    n_steps: int | None = None
    pessimism: float | None = None

    def __post_init__(self) -> None:
        """Raise InputError if a setting is out of range."""
        super().__post_init__()
        self._check_counts("batch", "memory", "n_steps")
        self._check_counts("warmup", least=0)
        self._check_numbers("updates")
        self._check_numbers("noise", "smoothing", zero=True)
        self._check_numbers("tracking", most=1)
        self._check_numbers("pessimism", most=1, zero=True)

    def _check(self, spaces: Spaces) -> None:
        """Raise InputError if the actions are discrete, since TD3 needs continuous ones."""
        if spaces.discrete:
            raise InputError(
                f"Unsupported action space: TD3 needs a Box, and this environment has "
                f"{spaces.actions} discrete actions. Use PPO."
            )

    def _defaults(self, aggregator: Aggregator, exogenous: bool) -> dict[str, Any]:
        """Return the default `n_steps` and `pessimism`, by name.

        They are standard TD3's, 1 and 1, if `aggregator` is a discounted sum, and otherwise 3 and
        0.
        """
        if is_discounted_sum(aggregator):
            return {"n_steps": 1, "pessimism": 1.0}
        # The lower twin's bias adds up at each backup, and can come to a third of a min.
        # Longer targets carry more of old exploration, which makes the actor shun risk.
        return {"n_steps": 3, "pessimism": 0.0}

    def _start(self, setup: Setup, key: Array) -> _TD3State:
        """Return one untrained agent: networks drawn from `key`, and an empty replay buffer."""
        n_features, n_actions = setup.spaces.n_features, setup.spaces.n_actions
        actor_key, critic_key = jax.random.split(key)
        actor = relu_network(actor_key, (n_features, *self.hidden, n_actions))
        sizes = (n_features + n_actions, *self.hidden)
        critic = Critic.start(critic_key, setup.aggregator, sizes, 2)
        # A whole number of rounds, so that none is split.
        rows = self.memory + -self.memory % (self.envs * self.rollout)
        view: Any = jnp.zeros((rows, n_features), FLOAT)
        action = jnp.zeros((rows, n_actions), FLOAT)
        reward = setup.aggregator._for_each_channel(jnp.zeros(rows, FLOAT))
        flags = jnp.zeros(rows, bool)
        return _TD3State(
            _TD3Policy(actor, Moments.start(n_features), jnp.array(False)),
            critic,
            _Networks(actor, critic),
            _Networks(self._optimizer.init(actor), self._optimizer.init(critic)),
            Step(view, action, reward, view, flags, flags if self.n_steps != 1 else None),
        )

    def _act(self, setup: Setup, policy: _TD3Policy, view: View, key: Array, greedy: bool) -> Array:
        """Return the actor's action in [-1, 1] for the observation in `view`.

        Unless `greedy`, normal noise is added, or during the warm-up the action is uniformly
        random.
        """
        action = jnp.tanh(policy.actor(policy.inputs.standard(setup.spaces.features(view))))
        if greedy:
            return action
        noise = jax.random.normal(key, action.shape, FLOAT)
        uniform = lax.erf(noise / 2**0.5)
        return jnp.where(policy.warm, action + self.noise * noise, uniform).clip(-1, 1)

    def _learn(
        self, setup: Setup, learnt: _TD3State, steps: Step, key: Array, clock: Clock
    ) -> tuple[_TD3State, Any]:
        """Add `steps` [rollout, envs] to one agent's replay buffer, and train on the buffer.

        No gradient step is taken during the warm-up. Return the new state, and the first critic's
        predicted summary of the rewards from each step on, with a leading axis [rollout * envs].
        """
        new = flat(steps)
        features = jax.vmap(setup.spaces.features)
        before: Any = features(new.before)
        # A target stops at the end of a round too: the next row in memory may be from any time.
        ended = new.ended.at[-self.envs :].set(True) if self.n_steps != 1 else None
        new = Step(before, new.action, new.reward, features(new.after), new.over, ended)  # type: ignore[arg-type]
        size = len(new.over)
        slots = len(learnt.replay.over) // size
        at = clock.rounds % slots * size
        store = functools.partial(lax.dynamic_update_slice_in_dim, start_index=at, axis=0)
        replay = jax.tree.map(store, learnt.replay, new)
        filled = jnp.minimum(clock.rounds + 1, slots) * size
        inputs = learnt.policy.inputs.seen(before)
        warm = (clock.rounds + 1) > self.warmup // size

        def draw(key: Array, lagging: _Networks) -> tuple[Array, Array, Any]:
            """Sample a minibatch of (actor's inputs, critics' inputs, target statistics)."""
            picks, noise = jax.random.split(key)
            rows = jax.random.randint(picks, (self.batch,), 0, filled)
            x = inputs.standard(replay.before[rows])
            targets = self._targets(setup, lagging, replay, rows, inputs, noise)
            return x, jnp.hstack([x, replay.action[rows]]), targets

        carry = _Networks(learnt.policy.actor, learnt.critic), learnt.lagging, learnt.optimizers
        update = functools.partial(self._gradient_steps, setup, draw, key, clock)
        (actor, critic), lagging, optimizers = lax.cond(warm, update, lambda x: x, carry)
        predict = jax.vmap(functools.partial(critic.first, setup.aggregator))
        expected = predict(jnp.hstack([inputs.standard(before), new.action]))
        policy = _TD3Policy(actor, inputs, warm)
        return _TD3State(policy, critic, lagging, optimizers, replay), expected

    def _targets(
        self,
        setup: Setup,
        lagging: _Networks,
        replay: Any,
        rows: Array,
        inputs: Moments,
        key: Array,
    ) -> Any:
        """Return the n-step TD target statistic for each of some `rows` of the replay buffer.

        A target folds up to `n_steps` observed rewards onto the target critics' estimate of the
        rest. It stops early at the end of an episode or of a round.

        Args:
            setup: Holds the aggregator.
            lagging: The target networks.
            replay: The replay buffer.
            rows: [n], indices into the buffer.
            inputs: The moments that standardise features.
            key: Draws the smoothing noise on the target actor's actions.
        """
        aggregator = setup.aggregator
        path = [rows]
        for _ in range(cast(int, self.n_steps) - 1):  # A copy's next step is `envs` rows on.
            path.append(jnp.where(replay.ended[path[-1]], path[-1], path[-1] + self.envs))
        last = member(replay, path[-1])
        after = inputs.standard(last.after)
        noise = self.smoothing * jax.random.normal(key, last.action.shape, FLOAT).clip(-2.5, 2.5)
        action = (jnp.tanh(lagging.actor(after)) + noise).clip(-1, 1)

        def bootstrap(step: Step, x: Array) -> Any:
            """Return the target of `step`, from the target critics' estimate at the input `x`."""
            return target(aggregator, step, lagging.critic(aggregator, x, self.pessimism))

        def prepend(later: Any, step: Step) -> Any:
            """Fold the reward of `step` onto the statistic `later`, unless `step` ends a path."""
            return where(step.ended, later, target(aggregator, step, later))

        def back(later: Any, rows: Array) -> tuple[Any, None]:
            """Fold the rewards in these `rows` of the buffer onto the batch of targets `later`."""
            return jax.vmap(prepend)(later, member(replay, rows)), None

        targets = jax.vmap(bootstrap)(last, jnp.hstack([after, action]))
        if self.n_steps == 1:
            return targets
        return lax.scan(back, targets, jnp.stack(path[:-1]), reverse=True)[0]

    def _gradient_steps(self, setup: Setup, draw: Any, key: Array, clock: Clock, carry: Any) -> Any:
        """Take one round's gradient steps on the critics and the actor, and move their targets.

        Args:
            setup: Holds the aggregator.
            draw: Maps (key, target networks) to a minibatch: the actor's inputs, the critics'
                inputs and the target statistics.
            key: The random key of the minibatches.
            clock: Sets the learning rate.
            carry: The triple (trained networks, target networks, optimisers' states).

        Returns:
            The updated triple.
        """
        aggregator = setup.aggregator
        live, lagging, optimizers = carry

        def improve(carry: Any, keys: Array) -> tuple[Any, None]:
            """Step the critics once for each of `keys`, then the actor and the target networks."""
            (actor, critic), lagging, (first, second) = carry

            def regress(carry: Any, key: Array) -> tuple[Any, Array]:
                """Step the critics on one new minibatch, and output its inputs for the actor."""
                x, pairs, targets = draw(key, lagging)
                critic, moments = carry
                carry = self._descend(
                    lambda c: c.loss(aggregator, pairs, targets), critic, moments, clock
                )
                return carry, x

            def loss(actor: nnx.Sequential, x: Array) -> Array:
                """Return minus the first critic's score of the actor's action at features `x`."""
                statistic = critic.first(aggregator, jnp.hstack([x, jnp.tanh(actor(x))]))
                return -aggregation.post(aggregator, statistic)

            (critic, second), seen = lax.scan(regress, (critic, second), keys)
            actor, first = self._descend(
                lambda a: jax.vmap(loss, (None, 0))(a, seen[-1]).mean(), actor, first, clock
            )
            live = _Networks(actor, critic)
            lagging = optax.incremental_update(live, lagging, self.tracking)
            return (live, lagging, _Networks(first, second)), None

        first, rest = jax.random.split(key)
        scale = live.critic.scale_for(aggregator, *draw(first, lagging)[1:])
        live, lagging = (x._replace(critic=x.critic.rescaled(scale)) for x in (live, lagging))
        count = max(round(self.updates * self.envs * self.rollout / _DELAY), 1)
        keys = jax.random.split(rest, (count, _DELAY))
        return lax.scan(improve, (live, lagging, optimizers), keys)[0]
