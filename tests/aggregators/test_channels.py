"""Rewards with several channels, for planners, fits and learners."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import irlnx
from irlnx import Agent, InputError, compiling, discounts, envs, learning, rewards
from irlnx.aggregators import Max, Mean, Range, Sum, Variance
from irlnx.experiments.formulas import parse_aggregator
from tests.small_worlds import world

STEADY = Sum().of("progress") - 0.5 * Range().of("speed")


def channels(mdp, seed=0):
    rng = np.random.default_rng(seed)
    speed = mdp.transition_reward(rng.random(len(mdp._pair)) * 3)
    return {"speed": speed, "progress": rng.normal(size=mdp.available.shape), "idle": speed}


def episodes(mdp, reward, state, policy):
    """Each way that an episode can go from here: its chance, progress and speeds."""
    if mdp.terminal[state]:
        yield 1.0, [], []
    for edge in np.flatnonzero(mdp._pair // mdp.n_actions == state):
        action = mdp._pair[edge] % mdp.n_actions
        for chance, progress, speeds in episodes(mdp, reward, mdp._target[edge], policy):
            yield (
                chance * policy[state, action] * mdp._probability[edge],
                [reward["progress"][state, action], *progress],
                [reward["speed"].values[edge], *speeds],
            )


def test_exact_scores_against_every_episode(x64):
    mdp, _ = world("acyclic")
    reward, agent = channels(mdp), Agent(STEADY, expectation="exact", backup="boltzmann")
    found = irlnx.solve(mdp, reward, agent)
    policy = np.asarray(found.policy)
    values = [
        sum(p * (sum(x) - 0.5 * np.ptp(v or [0])) for p, x, v in episodes(mdp, reward, s, policy))
        for s in range(mdp.n_states)
    ]
    assert_allclose((policy * np.where(mdp.available, found.q, 0)).sum(1), values, atol=1e-12)
    exact, sampled = (
        irlnx.expected_score(mdp, reward, policy, STEADY, episodes=n) for n in (None, 9000)
    )
    assert exact.value == pytest.approx(mdp.initial @ values)
    assert abs(sampled.value - exact.value) < 4 * sampled.stderr


@pytest.mark.parametrize("small", [True, False])
@pytest.mark.parametrize("time", ["horizon", "ending"])
def test_the_recursion_keeps_a_statistic_for_each_channel(x64, monkeypatch, time, small):
    monkeypatch.setattr(compiling, "SMALL", compiling.SMALL * small)
    mdp, _ = world(time)
    reward, policy = channels(mdp), mdp.available / mdp.available.sum(1, keepdims=True).clip(1)
    apart = [
        irlnx.evaluate(mdp, reward[k], policy, x)
        for k, x in (("progress", Sum(0.9)), ("speed", Variance()))
    ]
    both = Sum(0.9).of("progress") - Variance().of("speed")
    assert_allclose(irlnx.evaluate(mdp, reward, policy, both), apart[0] - apart[1], atol=1e-10)


def test_batches_vmap_and_gradients(x64):
    mdp, _ = world("horizon")
    reward, agent = channels(mdp), Agent(STEADY, backup="boltzmann")

    def loss(progress):
        return (irlnx.policy(mdp, reward | {"progress": progress}, agent) ** 2).sum((-3, -2, -1))

    move = np.random.default_rng(1).normal(size=mdp.available.shape)
    both = reward["progress"] + np.multiply.outer([1e-6, -1e-6], move)
    assert_allclose(jax.vmap(loss)(both), loss(both))
    assert_allclose(
        (jax.grad(loss)(reward["progress"]) * move).sum(), -np.diff(loss(both))[0] / 2e-6, 1e-6
    )


def test_a_resolute_agent_remembers_each_channel(x64):
    mdp = envs.random_acyclic(0, depth=1, width=1).mdp
    reward = {"progress": np.zeros((2, 3)), "speed": np.tile([0.0, 2, 5], (2, 1))}
    agent, past = (
        Agent(STEADY, "resolute", expectation="exact"),
        {"progress": [1, 1], "speed": [1, 3]},
    )
    assert_allclose(irlnx.q_values(mdp, reward, agent, past=past)[0], 2 - 0.5 * np.array([3, 2, 4]))


def test_a_fit_learns_one_channel_and_the_weight_of_a_known_one(tmp_path):
    task = envs.random_acyclic(0)
    speed, truth = channels(task.mdp)["speed"], Agent(STEADY, backup="boltzmann")
    demos = irlnx.simulate(0, task.mdp, {"progress": task.reward, "speed": speed}, truth, 5000)
    model = rewards.Channels(
        {"progress": rewards.Linear(task.features, task.names), "speed": speed}
    )
    guess = Agent(Sum().of("progress") - 0.1 * Range().of("speed"), backup="boltzmann")
    found = irlnx.fit(task.mdp, demos, model, guess, learn="weight")
    assert found.table.index.tolist() == [*(f"progress.{x}" for x in task.names), "weight"]
    assert (
        abs(found.table.estimate - [*task.weights.values(), 0.5]) < 3 * found.table.stderr
    ).all()
    irlnx.save(tmp_path / "fit", [found, demos])
    loaded = irlnx.load(tmp_path / "fit")[0]
    assert loaded.summary() == found.summary()
    assert np.log(loaded.predict(demos).probability).sum() == pytest.approx(found.log_likelihood)


def test_q_learning_finds_the_planners_q():
    mdp = envs.random_acyclic(0, depth=3, width=2, successors=1).mdp
    reward = channels(mdp)
    trained = learning.train(
        0, learning.MDPSampler(mdp, reward), STEADY, learning.QLearning(), 30_000
    )
    assert_allclose(trained.q[0], irlnx.q_values(mdp, reward, Agent(STEADY)), atol=0.02)
    played = trained.episodes(0, 5)
    drawn = irlnx.plots.trajectories(played, "time", "speed").lines[0].get_ydata()
    assert_allclose(drawn, played.rewards["speed"][0, 0, : played.lengths[0, 0]])
    assert played.rewards.keys() == reward.keys() and played.scores(Max().of("idle")).shape == (
        1,
        5,
    )


class Throttle(learning.Environment):
    """The best speed is 0.5 for the progress alone, and 0 once the mean effort counts."""

    actions = learning.Box(-1, 1)

    def reset(self, key):
        return jnp.zeros(1)

    def step(self, key, state, action):
        return state, {"progress": -((action[0] - 0.5) ** 2), "effort": action[0]}, False


@pytest.mark.parametrize("learner", [learning.PPO(), learning.TD3()], ids=["ppo", "td3"])
def test_deep_learners_trade_one_channel_against_another(learner, tmp_path):
    objective = Sum().of("progress") - Mean().of("effort")
    steps = 40_000 if isinstance(learner, learning.PPO) else 5000
    for total in (steps // 2, steps):
        trained = learning.train(
            0,
            Throttle(horizon=1),
            objective,
            learner,
            total,
            keep_best=False,
            checkpoint=tmp_path / "run",
        )
    assert abs(trained.act(np.zeros(1), 0)).max() < 0.15


def test_a_simulator_may_give_a_dict():
    gymnasium = pytest.importorskip("gymnasium")

    def make(transform):
        return lambda: gymnasium.wrappers.TransformReward(gymnasium.make("Pendulum-v1"), transform)

    env = learning.Gymnasium(make(lambda r: {"cost": r, "one": 1}), horizon=5)
    trained = learning.train(0, env, Sum().of("one") + 0 * Mean().of("cost"), learning.PPO(), 1)
    assert trained.episodes(0, 2).scores().tolist() == [[5, 5]]
    with pytest.raises(InputError, match="dict of named channels"):
        learning.train(
            0,
            learning.Gymnasium(make(lambda r: np.array([r, r])), horizon=5),
            Sum(),
            learning.PPO(),
            1,
        )


def test_channels_are_never_summed_or_dropped_in_silence():
    mdp, table = world("acyclic")
    reward = channels(mdp)
    for agent, why in (
        (Agent(discounts.Hyperbolic(1.0)), "sums one reward"),
        (Agent(Sum()), "sums one reward"),
        (Agent(Mean()), "Say which to score"),
        (Agent(Mean().of("sped")), "channel 'sped'"),
    ):
        with pytest.raises(InputError, match=why):
            irlnx.q_values(mdp, reward, agent)
    with pytest.raises(InputError, match="must be a dict"):
        irlnx.q_values(mdp, table, Agent(STEADY))
    with pytest.raises(InputError, match="needs one too"):
        Sum() - Range().of("speed")
    with pytest.raises(InputError, match="takes one reward"):
        irlnx.ambiguity.null_space(mdp, reward, Agent(STEADY))
    with pytest.raises(InputError, match="The progress of state 0, action 1 is not finite"):
        irlnx.q_values(
            mdp, reward | {"progress": np.where([0, 1, 0], np.nan, table)}, Agent(STEADY)
        )
    assert repr(parse_aggregator("key", repr(STEADY))) == repr(STEADY)
