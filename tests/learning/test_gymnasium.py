"""Learning in Gymnasium's environments."""

import gymnasium
import jax
import numpy as np
import pytest

from irlnx import MDP, ConvergenceWarning, InputError
from irlnx.aggregators import Max, Min, Sum, Variance
from irlnx.learning import TD3, Gymnasium, MDPSampler, endless, play, rounds, train
from irlnx.learning.loop import prepare

SPACES = gymnasium.spaces


class Dial(gymnasium.Env):
    """Pays -1 less the distance of its action from 13, and terminates after two steps."""

    observation_space = gymnasium.spaces.Discrete(3)

    def __init__(self, action_space=None):
        self.action_space = action_space or gymnasium.spaces.Box(10, 14, (1, 1))

    def reset(self, *, seed=None, options=None):
        self.turn = 0
        return 0, {}

    def step(self, action):
        assert action in self.action_space
        self.turn += 1
        return self.turn, -1 - abs(action.item() - 13), self.turn == 2, False, {"turn": self.turn}


def test_td3_learns_in_gymnasium_that_an_end_is_not_a_zero():
    learner = TD3(hidden=(16,), batch=32, memory=500, warmup=128, learning_rate=0.02, tracking=0.1)
    trained = train(0, Gymnasium(Dial, time_limit=5), Max(), learner, 1280, keep_best=False)
    episodes = trained.episodes(0, 2)
    assert episodes.lengths.tolist() == [[2, 2]]
    assert episodes.observations[0, 0].tolist() == np.eye(3).tolist()
    assert episodes.scores().mean() > -1.2
    assert [(len(x["obs"]), x["terminal"]) for x in episodes.trajectories()] == [(3, True)] * 2
    assert trained.curve["predicted"].iloc[-1] == pytest.approx(-1.1, abs=0.3)


def test_channels_come_from_the_info():
    pool = Gymnasium(Dial, time_limit=5, info_channels=["turn"])._pool()
    _, step = pool.step(pool.start(np.zeros((1, 1, 2), int)), np.zeros((1, 1, 1)))
    assert step.reward == {"reward": -2, "turn": 1}
    pool = Gymnasium(Dial, time_limit=5, info_channels="turns")._pool()
    with pytest.raises(InputError, match="Did you mean 'turn'"):
        pool.step(pool.start(np.zeros((1, 1, 2), int)), np.zeros((1, 1, 1)))


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (Max(0.99), r"Max\(gamma=0.99\) is the same for every policy"),
        (Sum(0.99) - Variance(), r"statistic of Variance\(\) has no limit"),
    ],
)
def test_an_ill_posed_objective_is_warned_of_before_any_learning(objective, message, monkeypatch):
    monkeypatch.setattr(rounds, "advance", None)
    with pytest.raises(ConvergenceWarning, match=f"{message}.* horizon="):
        train(0, Gymnasium("Pendulum-v1", time_limit=9), objective, TD3(hidden=()), 10**6)


def test_a_horizon_past_the_time_limit_ends_nothing():
    env = Gymnasium("Pendulum-v1", horizon=20, time_limit=9)
    assert "in place of time_limit" in endless.warning_before(env, prepare(env, Sum(), TD3())[1])


@pytest.mark.parametrize(
    ("env", "objective"),
    [
        (Gymnasium("Pendulum-v1", time_limit=9), Sum(0.9999) + Min(0.99)),
        (Gymnasium("Pendulum-v1", horizon=9), Max(0.99) - Variance()),
        (Gymnasium(Dial, time_limit=9), Max(0.99) - Variance()),
    ],
)
def test_a_well_posed_objective_is_not(env, objective):
    assert endless.warning_before(env, prepare(env, objective, TD3())[1]) is None


@pytest.mark.parametrize(("limit", "over"), [("time_limit", False), ("horizon", True)])
def test_gymnasium_steps_as_it_does_alone(limit, over):
    pool, alone = Gymnasium("Pendulum-v1", **{limit: 2})._pool(), gymnasium.make("Pendulum-v1")
    view, _ = pool.start(np.array([[[7, 0]]])), alone.reset(seed=7)
    for _ in range(2):
        view, step = pool.step(view, np.array([[[0.5]]]))
        seen, reward, *_ = alone.step(np.ones(1, np.float32))
        np.testing.assert_allclose(
            [*step.after.observation[0, 0], step.reward[0, 0]], [*seen, reward], 1e-6
        )
    assert (step.ended.item(), step.over.item(), view.time.item()) == (True, over, 0)
    np.testing.assert_array_equal(view.observation[0, 0], alone.reset()[0])
    assert Gymnasium("Pendulum-v1").time_limit == 200


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_the_most_extreme_actions_lie_in_the_action_space(dtype):
    space = SPACES.Box(dtype(-0.3), dtype(0.1), (1, 1), dtype)
    pool = Gymnasium(Dial, horizon=2, action_space=space)._pool()
    extremes = np.array([[[-5.0], [5.0]]], np.float32)
    _, step = pool.step(pool.start(np.zeros((1, 2, 2), int)), extremes)  # Dial checks them.
    np.testing.assert_allclose(step.reward, [[-14.3, -13.9]], 1e-3)
    low, high = pool.spaces.played(extremes).ravel().tolist()  # As `act` and `episodes` give them.
    assert space.low.item() <= low < high <= space.high.item()


def test_max_episode_steps_is_the_time_limit():
    episodes = play(Gymnasium("MountainCar-v0", max_episode_steps=7), episodes=2)
    assert [(len(x["acts"]), x["terminal"]) for x in episodes] == [(7, False)] * 2
    assert Gymnasium("MountainCar-v0", max_episode_steps=None).time_limit == 200


def test_play_needs_no_registered_time_limit():
    with jax.legacy_prng_key("error"):
        hands = play("Blackjack-v1", lambda obs: np.zeros(len(obs)), episodes=5)
    assert [(len(x["acts"]), x["terminal"]) for x in hands] == [(1, True)] * 5  # Action 0 sticks.
    with pytest.raises(InputError, match=r"Gymnasium\(\.\.\., time_limit=n\)"):
        Gymnasium("Blackjack-v1")
    assert len(play(Gymnasium("Blackjack-v1", time_limit=30), episodes=3)) == 3


def test_play_takes_no_action_that_is_not_available():
    mdp = MDP.from_dense([[[1.0], [1.0]]], available=[[False, True]], horizon=2)
    env = MDPSampler(mdp, [[0.0, 3.0]])
    with pytest.raises(InputError, match=r"action 0 .* Choose among \[1\]"):
        play(env, lambda obs: np.zeros(len(obs)), episodes=1)
    assert play(env, lambda obs: np.ones(len(obs)), episodes=1)[0]["rews"].tolist() == [3, 3]


class ForGym(Dial):
    def reset(self, *, seed=None, options=None):
        return np.zeros(3)


def play_dials(make):
    return play(Gymnasium(make, horizon=2, action_space=SPACES.Discrete(2)), episodes=2)


ONE = Dial(SPACES.Discrete(2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Gymnasium(Dial, horizon=2, action_space=SPACES.Text(2)), "Text"),
        (lambda: Gymnasium(Dial, horizon=2, action_space=SPACES.Box(0, np.inf)), "finite bounds"),
        (lambda: Gymnasium(lambda: gymnasium.make_vec("CartPole-v1")), "not a vector of them"),
        (lambda: Gymnasium("CartPole-v1", time_limit=5, max_episode_steps=6), "Drop one"),
        (lambda: Gymnasium("FrozenLake-v1", map_name="9x9"), "cannot make .*map_name='9x9'"),
        (lambda: play_dials(lambda action_space: ONE), "same environment twice"),
        (lambda: play_dials(ForGym), r"reset must return \(observation, info\)"),
        (lambda: Gymnasium(Dial), "time_limit="),
        (lambda: Gymnasium(Dial()), "function that makes one"),
        (lambda: Gymnasium("Pendulm-v1"), "Did you mean"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
