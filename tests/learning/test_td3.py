"""TD3's targets, against folds over the rewards and a chain whose values are known."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from irlnx.aggregators import Max, Min, Sum
from irlnx.learning import TD3, Box, Environment, train
from irlnx.learning.networks import Critic, Moments
from irlnx.learning.spaces import Step


@pytest.mark.parametrize("n_steps", [1, 2, 5])
def test_a_target_folds_one_copys_rewards_up_to_the_end_of_its_episode(n_steps):
    rng, copies, count, aggregator = np.random.default_rng(n_steps), 3, 60, Sum(0.5)
    rewards, values = rng.uniform(-1, 1, (2, count)).astype(np.float32)
    over, cut = rng.random((2, count)) < 0.15
    ended = over | cut | (np.arange(count) >= count - copies)
    replay = Step(None, np.zeros((count, 1)), rewards, values[:, None], over, ended)
    lagging = SimpleNamespace(actor=lambda x: x, critic=lambda _, x, pessimism: x[0])
    found = TD3(envs=copies, n_steps=n_steps)._targets(
        SimpleNamespace(aggregator=aggregator),
        lagging,
        jax.tree.map(jnp.asarray, replay),
        jnp.arange(count),
        Moments.start(1),
        jax.random.key(0),
    )

    def expected(row, left):
        if ended[row] or left == 1:
            return rewards[row] + (0 if over[row] else 0.5 * values[row])
        return rewards[row] + 0.5 * expected(row + copies, left - 1)

    np.testing.assert_allclose(found, [expected(i, n_steps) for i in range(count)], atol=1e-5)


@pytest.mark.parametrize(("pessimism", "expected"), [(1, [1, 8]), (0, [3, 7]), (0.5, [2, 7.5])])
def test_pessimism_goes_from_the_twins_mean_to_the_lower_score(pessimism, expected):
    twins = (lambda x: jnp.array([5.0, 6.0]), lambda x: jnp.array([1.0, 8.0]))
    found = Critic(twins, Moments.start(2))(Min() + Max(), None, pessimism)
    np.testing.assert_allclose(jax.tree.leaves(found), expected, rtol=1e-6)


class Countdown(Environment):
    """Pays 5, 4, 3, 2 and 1, whatever is done."""

    actions = Box([-1], [1])

    def reset(self, key):
        return jnp.array([5.0])

    def step(self, key, state, action):
        return state - 1, state[0], state[0] == 1


def test_targets_of_many_steps_do_not_run_from_one_round_into_another():
    # The memory holds one round, whose last row is followed by no other.
    small = {"envs": 2, "rollout": 7, "memory": 14, "batch": 32, "warmup": 0, "hidden": (16,)}
    learner = TD3(**small, n_steps=4, pessimism=0, learning_rate=0.01, tracking=0.2)
    trained = train(0, Countdown(time_limit=9), Sum(), learner, 2100, keep_best=False)
    assert trained.curve["predicted"].iloc[-1] == pytest.approx(15, abs=0.2)
