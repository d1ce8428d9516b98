"""Playing continuous and MultiDiscrete actions, and paying another reward in an environment."""

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import irlnx
from irlnx import Agent, InputError, SampledWorld, discounts, rewards
from irlnx.learning import Gymnasium, play, with_reward


class Keypad(gymnasium.Env):
    """The observation is the last two keys that were pressed. An episode lasts three steps."""

    action_space = gymnasium.spaces.MultiDiscrete([2, 3])
    observation_space = gymnasium.spaces.Box(-1, 2, (2,))

    def reset(self, *, seed=None, options=None):
        self.left = 3
        return np.full(2, -1, np.float32), {}

    def step(self, action):
        self.left -= 1
        return np.array(action, np.float32), 7.0, not self.left, False, {}


def pendulums(obs, acts, xp=np):
    angle = xp.arctan2(obs[:, 1], obs[:, 0])
    return -(angle**2 + 0.1 * obs[:, 2] ** 2 + 0.001 * acts[:, 0] ** 2)


def test_continuous_actions_are_recorded_in_their_own_units_and_clipped():
    (episode,) = play("Pendulum-v1", lambda obs: 3 * obs[:, 1], episodes=1)
    assert_allclose(episode["acts"][:, 0], (3 * episode["obs"][:-1, 1]).clip(-2, 2), atol=1e-6)
    assert_allclose(episode["rews"], pendulums(episode["obs"][:-1], episode["acts"]), 1e-4, 1e-5)
    (random,) = play("Pendulum-v1", episodes=1)
    assert random["acts"].min() < -1.8 < 1.8 < random["acts"].max()
    with pytest.raises(InputError, match=r"shape \(1, 1\)"):
        play("Pendulum-v1", lambda obs: obs, episodes=1)


def test_a_policy_with_continuous_actions_acts():
    logged = play("Pendulum-v1", steps=200)
    world = SampledWorld.from_trajectories(logged, action_bounds=(-2, 2), basis_size=4)
    policy = irlnx.policy(
        world, lambda x, u: -8 * (u[:, 0] - x[:, 0]) ** 2, Agent(discounts.Bounded(0))
    )
    (episode,) = play("Pendulum-v1", policy, episodes=1)
    misses = episode["acts"][:, 0] - episode["obs"][:-1, 0]
    assert_allclose([misses.mean(), misses.std()], [0, 0.25], atol=0.05)


def test_multidiscrete_actions_are_their_combinations(tmp_path):
    env = Gymnasium(Keypad, time_limit=3)
    chances = np.arange(1, 7) / 21
    played = play(env, lambda obs: np.tile(chances, (len(obs), 1)), episodes=200)
    assert all((x["obs"][1:] == x["acts"]).all() for x in played)
    world = SampledWorld.from_trajectories(played)
    assert world.actions.tolist() == [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2)]
    model = rewards.Linear(lambda obs, acts: np.eye(6)[acts @ [3, 1], 1:])
    result = irlnx.fit(world, world.demos, model, Agent(discounts.Bounded(0)), covariance=None)
    pressed = np.concatenate([x["acts"] for x in played]) @ [3, 1]
    assert_allclose(result.policy([0, 0]), np.bincount(pressed) / 600, 1e-5)
    irlnx.save(tmp_path / "world", world)
    assert irlnx.load(tmp_path / "world").actions.equals(world.actions)

    (episode,) = play(with_reward(env, result.reward), lambda obs: [[1, 2]], episodes=1)
    assert_allclose(episode["rews"], result.params["w4"], 1e-6)


@pytest.mark.parametrize("xp", [np, jnp])
def test_an_environment_pays_the_reward_that_it_is_given(xp):
    env = with_reward(gymnasium.make("Pendulum-v1"), lambda x, u: 2 * pendulums(x, u, xp))
    env.reset(seed=0)
    for torque in (0.5, -9.0, 1.0):
        _, reward, _, _, info = env.step(np.array([torque], np.float32))
        assert reward == pytest.approx(2 * info["original_reward"], rel=1e-5)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_vector_of_environments_pays_nothing_across_a_reset(mode):
    many = gymnasium.vector.SyncVectorEnv([Keypad] * 2, autoreset_mode=mode)
    env = with_reward(many, lambda obs, next_obs: 10 * obs[:, 1] + next_obs[:, 1])
    env.reset()
    paid = [env.step(np.array([[0, 1], [0, 2]]))[1] for _ in range(5)]
    episode = [[-9, -8], [11, 22], [11, 22]]
    assert_allclose(paid, (episode + [[0, 0]] * (mode == "NextStep") + episode)[:5])


def test_what_cannot_be_wrapped_is_refused():
    with pytest.raises(InputError, match="wrapper_class"):
        with_reward(object(), pendulums)
    with pytest.raises(InputError, match="MDPSampler"):
        with_reward("Pendulum-v1", np.zeros((3, 2)))


def test_a_reward_is_called_afresh_in_double_precision():
    weight = [1.0]
    env = with_reward(Keypad(), lambda obs: (1e8 + obs[:, 0] * 0 + weight[0]) - 1e8)
    env.reset()
    for weight[0] in (0.25, 0.5, 0.75):
        assert env.step(np.array([0, 0]))[1] == weight[0]


def test_a_dict_observation_in_an_ambiguous_order_is_refused():
    env, box = Keypad(), gymnasium.spaces.Box(0, 1, (1,))
    env.observation_space = gymnasium.spaces.Dict(vel=box, pos=box)
    with pytest.raises(InputError, match="FlattenObservation"):
        with_reward(env, pendulums)


def test_functions_and_play_go_by_the_actions_labels():
    logged = play("MountainCar-v0", lambda obs: 2 * (obs[:, 0] * 1e4 % 2 > 1), steps=300)
    world = SampledWorld.from_trajectories(logged, actions=[2, 0], basis_size=4)
    policy = irlnx.policy(world, lambda obs, acts: 1.0 * acts, Agent(discounts.Bounded(0)))
    acts = np.concatenate([x["acts"] for x in play("MountainCar-v0", policy, steps=640)])
    assert_allclose(np.bincount(acts) / 640, np.array([1, 0, np.e**2]) / (1 + np.e**2), atol=0.04)
