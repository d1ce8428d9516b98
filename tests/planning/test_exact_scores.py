"""Exact expected scores against enumeration, and inference under aggregators."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special

import irlnx
from irlnx import Agent, ambiguity, envs, rewards
from irlnx import aggregators as G
from irlnx import discounts as D
from tests.aggregators.test_aggregators import PLAIN, exact
from tests.planning.test_oracle import check_gradient, probe
from tests.small_worlds import STANCES, world

pytestmark = pytest.mark.usefixtures("x64")


def enumerated(mdp, reward, plain, stance, beta):
    """Q(past, left)[s], by recursion over whole histories."""
    p, cache = mdp.matrix.toarray().reshape(*mdp.available.shape, -1), {}

    def play(q):
        return (
            special.softmax(beta * q)
            if beta
            else (q > q.max() - 1e-12) / np.sum(q > q.max() - 1e-12)
        )

    def q(past, left, s):
        if (past, left, s) not in cache:
            cache[past, left, s] = np.array(
                [
                    sum(
                        p[s, a, t] * value((*past, reward[s, a, t]), left - 1, t)
                        for t in np.flatnonzero(p[s, a])
                    )
                    if mdp.available[s, a]
                    else -np.inf
                    for a in range(mdp.n_actions)
                ]
            )
        return cache[past, left, s]

    def value(past, left, s):
        if not left or mdp.terminal[s]:
            return plain(np.array(past))
        chances = play(q(() if stance == "sophisticated" else past, left, s))
        return chances[chances > 0] @ q(past, left, s)[chances > 0]

    return lambda past, left: np.array(
        [
            np.zeros(mdp.n_actions) if mdp.terminal[s] else q(past, left, s)
            for s in range(mdp.n_states)
        ]
    )


@pytest.mark.parametrize(
    ("name", "time", "beta"),
    [
        ("min", "horizon", 1.3),
        ("max", "acyclic", None),
        ("sharpe", "horizon", None),
        ("range", "acyclic", 1.3),
    ],
)
@pytest.mark.parametrize("stance", STANCES)
def test_exact_mode_equals_enumeration(stance, name, time, beta):
    aggregator, plain = PLAIN[name]
    mdp = world(time, seed=STANCES.index(stance))[0].with_horizon(3 if time == "horizon" else None)
    full = np.random.default_rng(0).normal(size=(*mdp.available.shape, mdp.n_states))
    if name == "max":
        full = np.broadcast_to(full[..., :1], full.shape)
    reward = full[..., 0] if name == "max" else mdp.transition_reward(full)
    agent = exact(aggregator, stance, backup="boltzmann" if beta else "max", beta=1.3)
    q, steps = enumerated(mdp, full, plain, stance, beta), mdp.horizon or 4
    timed = mdp.horizon and stance != "resolute"
    expected = [q((), steps - t) for t in range(steps)] if timed else q((), steps)
    assert_allclose(irlnx.q_values(mdp, reward, agent), expected, atol=1e-11)
    if beta:
        check_gradient(
            lambda r: probe(irlnx.q_values(mdp, mdp.transition_reward(jnp.asarray(r)), agent)),
            (full,),
        )
    if stance == "resolute":
        later = q((0.3,), steps - bool(mdp.horizon))
        assert_allclose(irlnx.q_values(mdp, reward, agent, past=[0.3]), later, atol=1e-11)
        demos, total, entropy = irlnx.simulate(0, mdp, reward, agent, 300), 0, 0
        for _, episode in demos.to_frame().groupby("episode"):
            s, a = episode.state.to_numpy(), episode.action.to_numpy()
            for t in range(len(s)):
                chances = special.softmax(
                    1.3 * q(tuple(full[s[:t], a[:t], s[1 : t + 1]]), steps - t)[s[t]]
                )
                total, entropy = (
                    total + np.log(chances[a[t]]),
                    entropy + special.entr(chances).sum(),
                )
        assert_allclose(irlnx.log_likelihood(mdp, reward, agent, demos), total)
        assert_allclose(-total, entropy, rtol=0.1)


@pytest.mark.parametrize("stance", STANCES)
def test_a_discount_as_an_aggregator_equals_the_discount_kernels(stance):
    mdp, reward = world("horizon")
    mdp, discount = mdp.with_horizon(3), D.Hyperbolic(1.0)
    folded = G.Discounted(discount.truncated(2))
    expected = irlnx.q_values(mdp, reward, Agent(discount, stance, rescale=False))
    if stance == "resolute":
        for t in range(3):
            q = irlnx.q_values(mdp, reward, exact(folded, stance), past=[0.0] * t)
            assert_allclose(q, expected[t], atol=1e-12)
    else:
        assert_allclose(irlnx.q_values(mdp, reward, exact(folded, stance)), expected, atol=1e-12)
    if stance == "sophisticated":
        assert_allclose(irlnx.q_values(mdp, reward, Agent(folded)), expected, atol=1e-12)


def test_a_sum_is_the_exponential_discount():
    mdp, reward = world("endless")
    own = G.Aggregator(0.0, lambda r, later: r + 0.8 * later)
    assert_allclose(
        irlnx.q_values(mdp, reward, Agent(own)), irlnx.q_values(mdp, reward, Agent(G.Sum(0.8)))
    )
    soft = (
        irlnx.q_values(mdp, reward, Agent(x, backup="soft"))
        for x in (G.Sum(0.9999), D.Exponential(0.9999))
    )
    assert_allclose(*soft)


@pytest.mark.parametrize(
    ("truth", "guess", "learn"),
    [
        (Agent(G.Min(), beta=2.0), Agent(G.Min(), beta=2.0), []),
        (
            Agent(G.Mean() - 0.5 * G.Variance(), backup="boltzmann"),
            Agent(G.Mean() - 0.1 * G.Variance(), backup="boltzmann"),
            ["weight"],
        ),
        (exact(G.Max(), "resolute", beta=2.0, backup="boltzmann"),) * 2 + ([],),
    ],
    ids=["min", "mean - variance", "resolute max"],
)
def test_rewards_are_recovered(truth, guess, learn):
    task = envs.random_acyclic(0, depth=4, width=3)
    demos = irlnx.simulate(0, task.mdp, task.reward, truth, 5000)
    result = irlnx.fit(
        task.mdp, demos, rewards.Linear(task.features), guess, learn=learn, covariance="opg"
    )
    assert result.log_likelihood >= irlnx.log_likelihood(task.mdp, task.reward, truth, demos)
    expected = pd.Series(task.weights | {name: truth.params[name] for name in learn})
    assert ((result.table.estimate - expected).abs() < 4 * result.table.stderr).all()
    assert result.table.stderr.max() < 0.1


@pytest.mark.parametrize("expectation", ["statistic", "exact"])
def test_behaviour_under_max_says_nothing_of_small_rewards(expectation):
    task, agent = envs.chain(2), Agent(G.Max(), expectation=expectation)
    reward = np.array([[0.0, 1], [3, 0], [2, 0], [0, 0]])
    basis = ambiguity.null_space(task.mdp, reward, agent)
    assert basis.local and len(basis) == 3
    assert basis.free[task.mdp.available].tolist() == [True, False, False, True]


def test_potential_shaping_changes_all_but_the_sum():
    task = envs.random_acyclic(0, depth=4, width=2)
    shaped = ambiguity.shape_classically(task.mdp, task.reward, 1.0, np.cos(np.arange(9)))
    for aggregator in (G.Sum(), G.Max(), G.Min(), G.Mean()):
        gap = ambiguity.shaping_distance(task.mdp, task.reward, shaped, Agent(aggregator))
        assert gap < 1e-12 if isinstance(aggregator, G.Sum) else gap > 0.05
