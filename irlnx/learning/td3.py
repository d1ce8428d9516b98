"""Twin delayed deterministic policy gradients (Fujimoto et al. 2018) of a statistic's score."""

import dataclasses
import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from irlnx.aggregators import Aggregator
from irlnx.errors import InputError
from irlnx.kernels.aggregated import aggregation
from irlnx.learning.learner import ActorCritic, Clock, Setup, flat
from irlnx.learning.networks import Critic, Moments, Perceptron
from irlnx.learning.spaces import FLOAT, Spaces, Step, View
from irlnx.learning.targets import choose, is_discounted_sum, target
from irlnx.pytree import member

_DELAY = 2
"""Steps of the critic for each of the actor."""


class _Policy(NamedTuple):
    actor: Perceptron
    inputs: Moments
    warm: Array


class _Networks(NamedTuple):
    actor: Any
    critic: Any


class _State(NamedTuple):
    policy: _Policy
    critic: Critic
    lagging: _Networks
    optimizers: _Networks
    replay: Step
    """Past steps, with features for views."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TD3(ActorCritic):
    """TD3, for continuous actions. Its twin critics predict tau(s, a).

    `train` chooses the settings that are None to suit the objective.

    Args:
        envs: Copies of the environment for each seed.
        rollout: Steps that each takes in a round.
        hidden: The widths of the actor's hidden layers, and of the critics'.
        learning_rate: Adam's at the start.
        final_learning_rate: Where it has gone, linearly, by the end.
        updates: The critics' gradient steps for each step in the environment.
        batch: Past steps in a gradient.
        memory: How many past steps are kept.
        warmup: Uniformly random steps before learning starts.
        noise: The standard deviation of exploration, as a share of half the actions' range.
        smoothing: Likewise, of the noise on a target's action.
        tracking: How far the target networks move towards the others at each step of the actor.
        n_steps: The most rewards in a target, before the critics' estimate of the rest. A target
            stops at the end of its round too, so keep `rollout` several times as large.
            By default it is 1 for a discounted sum, and otherwise 3.
        pessimism: Where that estimate lies between the twins' mean, at 0, and the lower, at 1.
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
        super().__post_init__()
        self._check_counts("batch", "memory", "n_steps")
        self._check_counts("warmup", least=0)
        self._check_numbers("updates")
        self._check_numbers("noise", "smoothing", zero=True)
        self._check_numbers("tracking", most=1)
        self._check_numbers("pessimism", most=1, zero=True)

    def _check(self, spaces: Spaces) -> None:
        if spaces.discrete:
            raise InputError(
                f"Unsupported action space: TD3 needs a Box, and this environment has "
                f"{spaces.actions} discrete actions. Use PPO."
            )

    def _defaults(self, aggregator: Aggregator, exogenous: bool) -> dict[str, Any]:
        if is_discounted_sum(aggregator):
            return {"n_steps": 1, "pessimism": 1.0}
        # The lower twin's bias adds up at each backup, and can come to a third of a min.
        # Longer targets carry more of old exploration, which makes the actor shun risk.
        return {"n_steps": 3, "pessimism": 0.0}

    def _start(self, setup: Setup, key: Array) -> _State:
        seen, done = setup.spaces.n_features, setup.spaces.n_actions
        first, second = jax.random.split(key)
        actor = Perceptron(first, (seen, *self.hidden, done))
        critic = Critic.start(second, setup.aggregator, (seen + done, *self.hidden), 2)
        # A whole number of rounds, so that none is split.
        rows = self.memory + -self.memory % (self.envs * self.rollout)
        view: Any = jnp.zeros((rows, seen), FLOAT)
        action, reward = jnp.zeros((rows, done), FLOAT), jnp.zeros(rows, FLOAT)
        reward, flags = setup.aggregator._for_each_channel(reward), jnp.zeros(rows, bool)
        return _State(
            _Policy(actor, Moments.start(seen), jnp.array(False)),
            critic,
            _Networks(actor, critic),
            _Networks(self._optimizer.init(actor), self._optimizer.init(critic)),
            Step(view, action, reward, view, flags, flags if self.n_steps != 1 else None),
        )

    def _act(self, setup: Setup, policy: _Policy, view: View, key: Array, greedy: bool) -> Array:
        action = jnp.tanh(policy.actor(policy.inputs.standard(setup.spaces.features(view))))
        if greedy:
            return action
        noise = jax.random.normal(key, action.shape, FLOAT)
        uniform = lax.erf(noise / 2**0.5)
        return jnp.where(policy.warm, action + self.noise * noise, uniform).clip(-1, 1)

    def _learn(
        self, setup: Setup, learnt: _State, steps: Step, key: Array, clock: Clock
    ) -> tuple[_State, Any]:
        new, features = flat(steps), jax.vmap(setup.spaces.features)
        before: Any = features(new.before)
        # A target stops at the end of a round too: the next row in memory may be from any time.
        ended = new.ended.at[-self.envs :].set(True) if self.n_steps != 1 else None
        new = Step(before, new.action, new.reward, features(new.after), new.over, ended)  # type: ignore[arg-type]
        size = len(new.over)
        slots = len(learnt.replay.over) // size
        store = functools.partial(
            lax.dynamic_update_slice_in_dim, start_index=clock.rounds % slots * size, axis=0
        )
        replay = jax.tree.map(store, learnt.replay, new)
        filled = jnp.minimum(clock.rounds + 1, slots) * size
        inputs, warm = learnt.policy.inputs.seen(before), (clock.rounds + 1) > self.warmup // size

        def draw(key: Array, lagging: _Networks) -> tuple[Array, Array, Any]:
            picks, noise = jax.random.split(key)
            rows = jax.random.randint(picks, (self.batch,), 0, filled)
            x = inputs.standard(replay.before[rows])
            targets = self._targets(setup, lagging, replay, rows, inputs, noise)
            return x, jnp.hstack([x, replay.action[rows]]), targets

        carry = _Networks(learnt.policy.actor, learnt.critic), learnt.lagging, learnt.optimizers
        practise = functools.partial(self._practise, setup, draw, key, clock)
        (actor, critic), lagging, optimizers = lax.cond(warm, practise, lambda x: x, carry)
        predict = jax.vmap(functools.partial(critic.first, setup.aggregator))
        expected = predict(jnp.hstack([inputs.standard(before), new.action]))
        return _State(_Policy(actor, inputs, warm), critic, lagging, optimizers, replay), expected

    def _targets(
        self,
        setup: Setup,
        lagging: _Networks,
        replay: Any,
        rows: Array,
        inputs: Moments,
        key: Array,
    ) -> Any:
        """The statistic of up to `n_steps` rewards from each row on, and of the estimated rest."""
        aggregator, path = setup.aggregator, [rows]
        for _ in range(cast(int, self.n_steps) - 1):  # A copy's next step is `envs` rows on.
            path.append(jnp.where(replay.ended[path[-1]], path[-1], path[-1] + self.envs))
        last = member(replay, path[-1])
        after = inputs.standard(last.after)
        noise = self.smoothing * jax.random.normal(key, last.action.shape, FLOAT).clip(-2.5, 2.5)
        action = (jnp.tanh(lagging.actor(after)) + noise).clip(-1, 1)

        def bootstrap(step: Step, x: Array) -> Any:
            return target(aggregator, step, lagging.critic(aggregator, x, self.pessimism))

        def prepend(later: Any, step: Step) -> Any:
            return choose(step.ended, later, target(aggregator, step, later))

        def back(later: Any, rows: Array) -> tuple[Any, None]:
            return jax.vmap(prepend)(later, member(replay, rows)), None

        targets = jax.vmap(bootstrap)(last, jnp.hstack([after, action]))
        if self.n_steps == 1:
            return targets
        return lax.scan(back, targets, jnp.stack(path[:-1]), reverse=True)[0]

    def _practise(self, setup: Setup, draw: Any, key: Array, clock: Clock, carry: Any) -> Any:
        """A round's gradient steps, on batches from `draw`."""
        aggregator, (live, lagging, optimizers) = setup.aggregator, carry

        def improve(carry: Any, keys: Array) -> tuple[Any, None]:
            (actor, critic), lagging, (first, second) = carry

            def regress(carry: Any, key: Array) -> tuple[Any, Array]:
                x, pairs, targets = draw(key, lagging)
                critic, moments = carry
                error = functools.partial(
                    Critic.loss, aggregator=aggregator, inputs=pairs, targets=targets
                )
                return self._descend(error, critic, moments, clock), x

            def loss(actor: Perceptron, x: Array) -> Array:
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
