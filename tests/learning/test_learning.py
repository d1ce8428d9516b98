"""The target rule, the critic and the learners, against folds, closed forms and the planner."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import irlnx
from irlnx import Agent, InputError, discounts, envs
from irlnx.aggregators import Max, Mean, Min, Sharpe, Sum, TopK, Variance
from irlnx.archives import read_archive
from irlnx.learning import (
    PPO,
    TD3,
    Box,
    Environment,
    MDPSampler,
    QLearning,
    endless,
    fallback,
    rounds,
    tabular,
    train,
)
from irlnx.learning.checkpoints import Fallback
from irlnx.learning.loop import prepare
from irlnx.learning.networks import Critic, scale_outputs
from irlnx.learning.spaces import Step
from irlnx.learning.targets import advantage, as_aggregator, traced_targets

GRID = envs.aggregation_grid()
EXTREMES = 0.7 * Min() + 0.3 * Max()
WARY = Mean() - 0.5 * Variance()


def statistic(aggregator, rewards):
    return functools.reduce(lambda s, r: aggregator.update(r, s), rewards[::-1], aggregator.init)


def test_termination_gives_init_and_a_time_limit_bootstraps():
    rewards = jnp.array([-3.0, -2.0, -5.0, -4.0, -6.0])
    over, ended = jnp.array([[0, 1, 0, 0, 0], [0, 1, 0, 1, 0]], bool)
    steps, later = Step(None, None, rewards, None, over, ended), jnp.array([9.0, 9, 9, -1, 7])
    targets = jax.jit(traced_targets)
    assert targets(Max(), steps, later, 1.0).tolist() == [-2, -2, -1, -1, 7]
    assert targets(Max(), steps, later, 0.0).tolist() == [9, -2, 9, -1, 7]
    assert targets(Max(), steps, later, 0.5).tolist() == [3.5, -2, 4, -1, 7]


def test_advantage_is_the_slope_of_the_pooled_score():
    old, new = np.array([1.0, 2.0, 4.0]), np.array([5.0, 0.0])

    def pooled(share):
        weights = np.r_[[1 - share] * 3, [share] * 2]
        mean = np.average(np.r_[old, new], weights=weights)
        return mean / np.sqrt(np.average((np.r_[old, new] - mean) ** 2, weights=weights) + 1e-6)

    found = jax.jit(advantage)(Sharpe(), statistic(Sharpe(), old), statistic(Sharpe(), new))
    assert found == pytest.approx((pooled(1e-6) - pooled(-1e-6)) / 2e-6, rel=1e-4)


@pytest.mark.parametrize(
    ("discount", "longest"),
    [(discounts.QuasiHyperbolic(0.5, 0.9), None), (discounts.Hyperbolic(1.0), 4)],
)
def test_a_discount_is_an_aggregator(discount, longest):
    rewards = np.array([1.0, -2.0, 4.0, 3.0])
    expected = float(discount(np.arange(4)) @ rewards)
    assert as_aggregator(discount, longest)(rewards) == pytest.approx(expected, rel=1e-5)


def test_the_critic_learns_the_pooled_statistic():
    aggregator, futures = Mean() + Variance() + Max(), ([100.0], [0.0, 20.0, 40.0])
    found = [statistic(aggregator, jnp.array(rewards)) for rewards in futures]
    targets, x = jax.tree.map(lambda *leaves: jnp.array(leaves, float), *found), jnp.zeros((2, 1))
    adam = optax.adam(optax.linear_schedule(0.1, 0, 300))

    @jax.jit
    def learn(key):
        def step(_, carry):
            critic, moments = carry
            critic = critic.rescaled(critic.scale_for(aggregator, x, targets))
            change, moments = adam.update(
                jax.grad(Critic.loss)(critic, aggregator, x, targets), moments
            )
            return optax.apply_updates(critic, change), moments

        critic = Critic.start(key, aggregator, [1], 1)
        return jax.lax.fori_loop(0, 300, step, (critic, adam.init(critic)))[0](aggregator, x[0])

    every = np.concatenate(futures)
    expected = [2, every.sum() / 2, 2, every.mean(), 2 * every.var(), 70]
    np.testing.assert_allclose(jax.tree.leaves(learn(jax.random.key(0))), expected, rtol=0.01)


def on_grid(steps=64_000, key=0, **options):
    # The goal is 5 steps away, so most values can come only by bootstrapping at the time limit.
    env = MDPSampler(GRID.mdp, GRID.reward, time_limit=6)
    return train(key, env, EXTREMES, QLearning(exploration=0.8), steps, seeds=2, **options)


@pytest.fixture(params=[False, True], ids=["in turn", "in parallel"])
def either_way(request, monkeypatch):
    """Q-learning as on a CPU, and as on an accelerator."""
    monkeypatch.setattr(tabular, "_in_parallel", lambda: request.param)
    compiled = rounds.advance.__wrapped__, rounds._learn.__wrapped__
    monkeypatch.setattr(rounds, "advance", jax.jit(lambda *x: compiled[0](*x)))
    monkeypatch.setattr(rounds, "_learn", compiled[1])


def test_steps_of_one_entry_are_pooled():
    rewards = np.array([1.0, 4.0, 2.0, 9.0], np.float32)
    each = jax.vmap(lambda r: Variance().update(r, (0.0, 0.0, 0.0)))(rewards)
    hits, pooled = tabular._pooled(
        Variance(), jnp.array([7, 3, 7, 7]), jax.tree.map(jnp.asarray, each)
    )
    assert hits.tolist() == [3, 1, 3, 3]
    spread = np.var([1, 2, 9])
    np.testing.assert_allclose(jax.vmap(Variance().post)(pooled), [spread, 0, spread, spread], 1e-6)


def test_q_learning_reaches_the_planner_on_the_grid():
    trained = on_grid()
    planned = irlnx.q_values(GRID.mdp, GRID.reward, Agent(EXTREMES))
    np.testing.assert_allclose(trained.q, np.stack([planned] * 2), atol=0.02)
    down = GRID.mdp.actions.get_loc("down")
    assert trained.act(0).tolist() == [down, down]
    with pytest.raises(InputError, match="True or False for each of the 4 actions"):
        trained.act(0, available=[0, 2])
    assert trained.act(0, available=np.arange(4) == 2).tolist() == [2, 2]
    with pytest.raises(InputError, match="the position of an MDP's state"):
        trained.act("0,0")
    episodes = trained.episodes(0, 20)
    assert episodes.scores().max() == pytest.approx(0.9)
    assert episodes.demonstrations().counts()[0].argmax() == down
    assert episodes.demonstrations().n_decisions == episodes.lengths.sum()


def test_q_learning_reaches_the_planner_under_chance_and_a_horizon(either_way):
    rows = [(0, 1, 1, 0.3), (0, 1, 0, 0.7), (1, 0, 2, 0.5), (0, 0, 1, 1.0), (1, 0, 0, 0.5)]
    table = pd.DataFrame(rows, columns=["state", "action", "next_state", "probability"])
    mdp = irlnx.MDP.from_table(table, terminal=[2], horizon=3)
    reward = mdp.transition_reward([2.0, -1.0, 1.0, 0.5, -0.5])
    trained = train(0, MDPSampler(mdp, reward), WARY, QLearning(exploration=1, decay=0.9), 80_000)
    np.testing.assert_allclose(trained.q[0], irlnx.q_values(mdp, reward, Agent(WARY)), atol=0.04)
    # Play is uniform, so episodes last as long as this chain stays alive.
    alive = np.array([[0.35, 0.65], [0.5, 0.0]])
    length = sum(np.full(2, 0.5) @ np.linalg.matrix_power(alive, t) @ np.ones(2) for t in range(3))
    curve = trained.curve
    assert np.average(curve["length"], weights=curve["episodes"]) == pytest.approx(length, abs=0.02)
    assert curve["length"] @ curve["episodes"] == pytest.approx(curve["steps"].max(), abs=8 * 3)


def test_a_stopped_run_resumes_exactly(tmp_path, monkeypatch):
    file, shown = tmp_path / "run.irlnx", []

    def interrupt(_, text):
        shown.append(text)
        if len(shown) == 7:
            raise KeyboardInterrupt

    monkeypatch.setattr("irlnx.progress.Progress.__call__", interrupt)
    with pytest.raises(KeyboardInterrupt):
        on_grid(checkpoint=file)
    resumed = on_grid(checkpoint=file)
    assert len(shown) == 50
    assert shown[7].startswith("Training: 10,240 of 64,000 steps")
    whole = on_grid()
    np.testing.assert_array_equal(resumed.q, whole.q)
    assert resumed.curve.equals(whole.curve)

    before = file.read_bytes()
    with pytest.raises(InputError, match="another run: its learner is"):
        train(0, whole.env, EXTREMES, QLearning(), 10, seeds=2, checkpoint=file)
    assert file.read_bytes() == before
    file.write_bytes(before[:-100])
    with pytest.raises(InputError, match="cut short"):
        on_grid(checkpoint=file)


class Stake(Environment):
    """A stake a pays a on average, with variance 2 a^2. Under WARY the best is 1/2."""

    nan_above: float = np.inf
    actions = Box(0, 2)

    def reset(self, key):
        return jnp.zeros(1)

    def step(self, key, state, action):
        reward = action[0] * (1 + 2**0.5 * jax.random.rademacher(key, ()))
        return state, jnp.where(action[0] > self.nan_above, jnp.nan, reward), False


def on_stake(nan_above=np.inf, steps=102_400, keep_best=False, **options):
    learner = PPO(
        hidden=(), envs=128, rollout=8, epochs=4, learning_rate=0.02, noise=0.2, trace=0.5
    )
    return train(
        0, Stake(nan_above, horizon=4), WARY, learner, steps, keep_best=keep_best, **options
    )


def test_ppo_lowers_a_risky_stake_and_predicts_its_score():
    trained = on_stake()
    # A stake a scores a - a^2: 0 for the untrained agent, -2 if it ignored risk, and 1/4 at best.
    stake = float(trained.act([0.0], time=0)[0, 0])
    assert stake - stake**2 > 0.18
    assert trained.curve["score"][-10:].mean() > trained.curve["score"][0] + 0.05
    assert trained.curve["predicted"][-10:].mean() == pytest.approx(stake - stake**2, abs=0.05)


def staking(policy, stake):
    """The policy, changed so that it always stakes this much."""
    network = scale_outputs(policy.actor.network, 0, stake - 1.0)
    return policy._replace(actor=policy.actor._replace(network=network))


def test_a_policy_that_training_lost_is_returned(tmp_path, monkeypatch):
    advance = rounds.advance

    def wrecked_at_the_end(pool, setup, state, keys, clocks):
        (learnt, copies), report = advance(pool, setup, state, keys, clocks)
        if clocks.rounds[-1] == 99:
            learnt = learnt._replace(policy=staking(learnt.policy, 2))
        return (learnt, copies), report

    monkeypatch.setattr(rounds, "advance", wrecked_at_the_end)
    kept, last, loaded = (
        on_stake(keep_best=keep_best, checkpoint=tmp_path / "run").act([0.0], 0).item()
        for keep_best in (True, False, True)
    )
    assert kept - kept**2 > 0.1 and last == 2 and loaded == kept


def test_an_earlier_policy_that_was_only_lucky_is_not():
    trained = on_stake(steps=1)
    lucky = Fallback(staking(trained._policy, 1), np.array([100.0]))
    trained = dataclasses.replace(trained, _policy=staking(trained._policy, 0.5))
    chosen = dataclasses.replace(trained, _policy=fallback.final_policy(trained, lucky))
    assert chosen.act([0.0], 0).item() == 0.5


def test_a_trial_counts_the_variance_between_episodes():
    rewards = np.arange(10, dtype=np.float32).reshape(1, 10, 1)
    score = fallback._pooled_scores(WARY, rewards, np.ones((1, 10), int))
    assert score.item() == pytest.approx(rewards.mean() - 0.5 * rewards.var())


def test_a_nan_reward_stops_training_and_keeps_the_checkpoint(tmp_path):
    message = r"reward is NaN for seed 0 .* action \[1\.\d+\]\. Make it finite there\.$"
    with pytest.raises(InputError, match=message):
        on_stake(nan_above=1.3, checkpoint=tmp_path / "run.irlnx")
    assert np.isfinite(read_archive(tmp_path / "run.irlnx", "checkpoint")[2]["curve"]).all()


def test_a_diverging_critic_stops_training_and_keeps_the_checkpoint(tmp_path, monkeypatch):
    advance = irlnx.learning.rounds.advance

    def kicked(pool, lesson, state, keys, clocks):
        known, copies = state
        if clocks.rounds[0] == 6:
            critic = known.critic
            known = known._replace(
                critic=critic._with(scale=jax.tree.map(lambda x: 1e6 * x, critic.scale))
            )
        return advance(pool, lesson, (known, copies), keys, clocks)

    monkeypatch.setattr(irlnx.learning.rounds, "advance", kicked)
    with pytest.raises(irlnx.ConvergenceError, match=r"critic diverged .* steps=6144 loads"):
        on_stake(checkpoint=tmp_path / "run.irlnx")
    monkeypatch.undo()
    assert on_stake(steps=6144, checkpoint=tmp_path / "run.irlnx").curve["steps"].max() == 6144
    assert on_stake(checkpoint=tmp_path / "run.irlnx").curve.equals(on_stake().curve)


def test_a_key_of_any_generator_gives_independent_seeds():
    def tables(key):
        with jax.legacy_prng_key("error"):
            trained = on_grid(640, key)
            assert trained.episodes(key, 20).lengths.shape == (2, 20)
        return np.nan_to_num(trained.q)

    first, again, other = (tables(jax.random.key(n, impl="rbg")) for n in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert (first[0] != first[1]).any() and (first != other).any()


def test_a_statistic_with_no_limit_is_warned_of():
    loop = MDPSampler(irlnx.MDP.from_dense([[[1.0]]]), [[1.0]], time_limit=4)
    with pytest.warns(irlnx.ConvergenceWarning, match=r"no limit.* mdp\.with_horizon\(n\)"):
        train(0, loop, Sum(), QLearning(), 1)
    bounded = MDPSampler(loop.mdp.with_horizon(3), [[1.0]])
    assert endless.warning_before(bounded, prepare(bounded, Sum(), QLearning())[1]) is None
    assert train(0, loop, discounts.Exponential(0.5), QLearning(decay=0), 256).q.item() == 2


SAMPLER = MDPSampler(GRID.mdp, GRID.reward)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: train(0, SAMPLER, Sum(), TD3(), 1), "Unsupported action space: TD3 needs a Box"),
        (lambda: train(0, envs.Wind(), Sum(), QLearning(), 1), "needs an MDPSampler"),
        (lambda: train(0, GRID.mdp, Sum(), QLearning(), 1), r"MDPSampler\(mdp, reward\)"),
        (lambda: train(0, SAMPLER, Sum(), PPO, 1), r"must be QLearning\(\)"),
        (lambda: train(0, SAMPLER, Agent(Sum()), PPO(), 1), "Expected an aggregator"),
        (lambda: train(0, SAMPLER, Sum([0.5, 0.9]), PPO(), 1), "not a batch"),
        (lambda: train(0, SAMPLER, TopK(2), PPO(), 1), "fill="),
        (lambda: train(0, SAMPLER, discounts.Hyperbolic(1.0), PPO(), 1), "truncated"),
        (lambda: MDPSampler(GRID.mdp, np.full((12, 4), np.nan)), "state '0,0'.* is nan"),
        (lambda: train("0", SAMPLER, Sum(0.9), QLearning(), 1), "Pass a seed"),
        (lambda: Box([0, 0], [1, 1, 1]), "a number for each entry"),
        (lambda: Box(0, np.finfo(np.float32).max), "finite bounds"),
        (lambda: train(0, SAMPLER, Sum(0.9), QLearning(), 1, checkpoint=True), "a file's path"),
        (lambda: Stake(), "needs a bound"),
        (lambda: PPO(trace=1.5), r"trace is 1.5; it must be one number in \[0, 1\]"),
        (lambda: TD3(hidden=64), "widths"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
