"""Aggregators on lists, the published cases, and the generalised Bellman equation."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special

import irlnx
from irlnx import MDP, Agent, InputError, envs
from irlnx import aggregators as G
from irlnx import discounts as D
from tests.planning.test_oracle import check_gradient, probe
from tests.small_worlds import grid, skewed, world

pytestmark = pytest.mark.usefixtures("x64")


def aged(x, gamma):
    return np.asarray(x) * gamma ** np.arange(len(x))


PLAIN = {
    "sum": (G.Sum(0.9), lambda x: aged(x, 0.9).sum()),
    "min": (G.Min(0.9), lambda x: aged(x, 0.9).min()),
    "max": (G.Max(), np.max),
    "logsumexp": (G.LogSumExp(), special.logsumexp),
    "range": (G.Range(), np.ptp),
    "mean": (G.Mean(), np.mean),
    "variance": (G.Variance(), np.var),
    "top 3": (G.TopK(3), lambda x: np.sort([-np.inf] * 3 + list(x))[-3]),
    "top 2 filled": (G.TopK(2, fill=-1.0), lambda x: np.sort([-1, -1, *x])[-2]),
    "sharpe": (G.Sharpe(0.1), lambda x: np.mean(x) / np.sqrt(np.var(x) + 0.1)),
    "discounted": (
        G.Discounted(D.Hyperbolic(1.0).truncated(9)),
        lambda x: np.sum(x / np.arange(1, len(x) + 1)),
    ),
    "arithmetic": (
        (1 - G.Sum(0.5) / 2) * G.Mean() + -G.Max() - 0.5 * G.Variance(),
        lambda x: (1 - aged(x, 0.5).sum() / 2) * np.mean(x) - np.max(x) - 0.5 * np.var(x),
    ),
}


@pytest.mark.parametrize("name", PLAIN)
def test_each_equals_its_plain_definition(name):
    aggregator, plain = PLAIN[name]

    @given(st.lists(st.lists(st.floats(-50, 50), min_size=1, max_size=7), min_size=3, max_size=3))
    def check(lists):
        padded = np.array([x + [np.nan] * (7 - len(x)) for x in lists])
        scores = aggregator(padded, [len(x) for x in lists])
        assert_allclose(scores, [plain(np.array(x)) for x in lists], atol=1e-9)

    check()


def test_parameters_have_names_and_batch_axes():
    mixed = 0.7 * G.Min(0.9) + np.array([0.0, 0.3]) * G.Max()
    assert list(mixed.params) == ["weight_1", "gamma_1", "weight_2", "gamma_2"]
    assert_allclose(mixed([1.0, 2.0]), [0.7, 1.3])
    assert repr(G.Sum(0.99) - 0.5 * (G.Mean() + 1)) == "Sum(gamma=0.99) - 0.5 * (Mean() + 1)"


@pytest.mark.parametrize(
    ("aggregator", "right", "down"),
    [
        (G.Sum(0.9), -0.688, -1.317),
        (G.Max(0.9), 6.561, 6.561),
        (G.Min(0.9), -4, -3),
        (G.Mean(), 0.4, 0.2),
        (0.7 * G.Min() + 0.3 * G.Max(), 0.2, 0.9),
        (G.Sum(), 2, 1),
    ],
    ids=str,
)
def test_the_aggregation_grid(aggregator, right, down):
    task = envs.aggregation_grid()
    q = irlnx.q_values(task.mdp, task.reward, Agent(aggregator))
    assert_allclose(q[0, 1:3], [right, down], atol=5e-4)


def tabled(*rows):
    table = pd.DataFrame(rows, columns=["state", "action", "next_state", "probability", "reward"])
    ends = sorted(set(table.next_state) - set(table.state))
    mdp = MDP.from_table(table, terminal=ends, initial=table.state[0])
    return mdp, mdp.transition_reward(table.reward)


def exact(aggregator, stance="sophisticated", **options):
    return Agent(aggregator, stance, expectation="exact", **options)


def test_statistics_and_expected_scores_part_under_max():
    problem = tabled(
        ("start", "a", "then", 1, 1.0),
        ("start", "b", "end", 1, 1.2),
        ("then", "a", "end", 0.5, 0),
        ("then", "a", "won", 0.5, 2),
    )
    assert_allclose(irlnx.q_values(*problem, Agent(G.Max()))[0], [1, 1.2])
    assert_allclose(irlnx.q_values(*problem, exact(G.Max()))[0], [1.5, 1.2])


def test_a_resolute_agent_under_min():
    """Nägele et al. (2024). Both first rewards lead on to the same choice."""
    mdp, reward = tabled(
        ("start", "safe", "up", 0.5, 1.0),
        ("start", "safe", "down", 0.5, -1),
        *[(s, "safe", "end", 1, 0) for s in ("up", "down")],
        *[
            (s, "risky", to, p, r)
            for s in ("up", "down")
            for to, p, r in (("won", 0.9, 1), ("lost", 0.1, -2))
        ],
    )
    agent = exact(G.Min(), "resolute")
    assert_allclose(irlnx.q_values(mdp, reward, agent)[0, 0], -0.15)
    assert irlnx.solve(mdp, reward, agent, past=[1]).greedy[1].tolist() == [0, 1]
    assert irlnx.solve(mdp, reward, agent, past=[-1]).greedy[1].tolist() == [1, 0]
    seen = irlnx.simulate(0, mdp, reward, agent, 50, greedy=True).to_frame().query("time == 1")
    assert set(zip(seen.state, seen.action, strict=True)) == {("up", "risky"), ("down", "safe")}
    risky = np.array([[1.0, 0]] + [[0, 1]] * 5)
    assert_allclose(irlnx.evaluate(mdp, reward, risky, G.Min())[0], -0.15)
    truth = irlnx.expected_score(mdp, reward, risky, G.Min())
    assert truth.exact and truth.value == pytest.approx(-0.2)
    sampled = irlnx.expected_score(mdp, reward, risky, G.Min(), episodes=40_000)
    assert not sampled.exact and abs(sampled.value + 0.2) < 3 * sampled.stderr < 0.02


@pytest.mark.parametrize(("stance", "score"), [("sophisticated", -4 / 3), ("resolute", -0.2)])
def test_the_past_matters_under_the_mean(stance, score):
    steps = [
        (0, "a", 1, -10),
        (1, "a", 2, 3),
        (2, "a", 5, 3),
        (2, "b", 3, 2),
        (3, "a", 4, 2),
        (4, "a", 5, 2.0),
    ]
    problem = tabled(*[(s, a, to, 1, r) for s, a, to, r in steps])
    assert_allclose(irlnx.q_values(*problem, exact(G.Mean(), stance))[0, 0], score)


def moments(mdp, reward, steps, beta):
    """Q of mean - variance + max under Boltzmann later selves, from raw moments, in NumPy."""
    p = mdp.matrix.toarray().reshape(*mdp.available.shape, -1)
    n, total, squares = np.zeros((3, mdp.n_states))
    top, qs = np.full(mdp.n_states, -np.inf), []
    for _ in range(steps):
        parts = [n + 1 + 0 * reward, total + reward, squares + reward**2, np.maximum(reward, top)]
        parts = [(p * x).sum(-1) for x in parts]
        mean, square = (x / np.maximum(parts[0], 1e-300) for x in parts[1:3])
        q = np.where(mdp.available, mean - (square - mean**2) + parts[3], -np.inf)
        q[mdp.terminal] = 0
        n, total, squares, top = ((special.softmax(beta * q, 1) * x).sum(1) for x in parts)
        top[mdp.terminal] = -np.inf
        qs.insert(0, q)
    return np.array(qs)


@pytest.mark.parametrize(
    "kind", ["acyclic", "horizon", "ending", "banded", "skewed", "many actions"]
)
def test_the_recursion_against_raw_moments(kind):
    sparse = {
        "banded": lambda: grid(horizon=3, terminal="G").mdp,
        "skewed": lambda: skewed()[0],
        "many actions": lambda: envs.random_cyclic(states=4, actions=17, horizon=3).mdp,
    }
    mdp = sparse[kind]() if kind in sparse else world(kind)[0]
    reward = np.random.default_rng(0).normal(size=(*mdp.available.shape, mdp.n_states))

    def q_at(reward, weight):
        agent = Agent(G.Mean() - weight * G.Variance() + G.Max(), beta=1.3, backup="boltzmann")
        return irlnx.q_values(mdp, mdp.transition_reward(jnp.asarray(reward)), agent)

    expected = moments(mdp, reward, mdp.horizon or 100, 1.3)
    assert_allclose(q_at(reward, 1.0), expected if mdp.horizon else expected[0], atol=1e-10)
    if kind in ("horizon", "ending", "banded"):
        check_gradient(lambda r, w: probe(q_at(r, w)), (reward, 1.0))


def test_batches_and_an_own_aggregator_with_an_infinite_start():
    class Peak(G.Aggregator):
        decay: float = G.parameter(0, 1)
        init = -np.inf

        def update(self, reward, statistic):
            return jnp.maximum(reward, self.decay * statistic)

    mdp, reward = world("acyclic")
    rewards, decays = np.stack([reward, -reward])[:, None], np.array([0.5, 0.7, 0.9])
    q = irlnx.q_values(mdp, rewards, Agent(Peak(decays)))
    assert_allclose(q[1, 2], irlnx.q_values(mdp, -reward, Agent(G.Max(0.9))))
    check_gradient(lambda r, x: probe(irlnx.q_values(mdp, r, Agent(Peak(x)))), (reward, 0.7))


@pytest.mark.parametrize("aggregator", [G.Min(0.9), G.LogSumExp(), G.Range(), G.TopK(2)], ids=str)
def test_infinite_starts_give_no_nan(aggregator):
    mdp, reward = world("horizon")
    agent, reward = Agent(aggregator, backup="boltzmann"), reward.astype(np.float32)
    demos = irlnx.simulate(0, mdp, reward, agent, 50)
    results = jax.value_and_grad(irlnx.log_likelihood, (1, 2))(mdp, reward, agent, demos)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(results))
    last = irlnx.solve(mdp, reward, agent).q[-1][mdp.available]
    assert np.all(last == -np.inf) if isinstance(aggregator, G.TopK) else np.isfinite(last).all()


def test_variance_is_accurate_in_float32_far_from_zero():
    task = envs.random_cyclic(0, horizon=50, ending=0.02)
    reward = (1000 + task.features[..., 0]).astype(np.float32)
    policy = np.full(reward.shape, 1 / 3)
    single, double = (
        irlnx.evaluate(task.mdp, r, policy, G.Variance())
        for r in (reward, reward - 1000.0 + np.zeros(1))
    )
    assert single.dtype == np.float32 != double.dtype
    assert_allclose(single, double, rtol=1e-3)
    assert_allclose(G.Variance()(reward[:-1].ravel()), np.var(reward[:-1], dtype=float), rtol=1e-3)


def test_a_recursion_that_does_not_settle_says_so():
    problem = tabled(("here", "stay", "here", 1, 1.0), ("here", "go", "end", 1, 0))
    with pytest.raises(irlnx.ConvergenceError, match=r"does not settle.*horizon"):
        irlnx.q_values(*problem, Agent(G.Mean()))
    with pytest.raises(InputError, match="have not ended"):
        irlnx.expected_score(*problem, [[1, 0], [1, 0]], G.Mean(), episodes=2)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: G.Aggregator((0, 0), lambda r, s: s[0] + r),
            r"like init.*\(\(\), \(\)\).*gave \(\)",
        ),
        (lambda: G.Aggregator(np.zeros(2), lambda r, s: s + r), r"post must give a scalar.*\(2,\)"),
        (lambda: G.Aggregator(0, lambda r, s: max(r, s)), "update fails.*jnp.maximum"),
        (lambda: G.TopK(0), "k must be a whole number of at least 1"),
        (lambda: G.Discounted(D.Hyperbolic(1)), "truncated"),
        (lambda: G.Mean()([1.0], 2), "lengths"),
        (lambda: Agent(G.Mean(), backup="soft"), r"Mean\(\) is not one"),
        (lambda: Agent(G.Mean(), "naive"), "expectation='exact'"),
        (lambda: irlnx.q_values(*world("endless"), exact(G.Max())), "world that ends"),
        (
            lambda: irlnx.q_values(*world("acyclic"), Agent(G.Max()), past=[1]),
            "past= is for resolute",
        ),
        (
            lambda: irlnx.q_values(grid(horizon=20).mdp, np.zeros((81, 4)), exact(G.Mean())),
            r"e\+23 histories.*limit for 20 steps is 1,000,000.*'statistic'",
        ),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(InputError, match=message):
        build()


def waiting(*paid):
    """Stay for ever, or go on and then end."""
    steps = [("s", "stay", "s"), ("s", "go", "t"), ("t", "go", "end")]
    return tabled(*[(*step, 1, float(r)) for step, r in zip(steps, paid, strict=True)])


def test_a_gradient_where_a_loop_carries_the_maximum_round():
    mdp, reward = waiting(1, 3, -5)

    def stay(paid):
        return irlnx.q_values(mdp, mdp.transition_reward(paid), Agent(G.Sum(0.9) + G.Max()))[0, 0]

    assert_allclose(stay(reward.values), 13)
    assert_allclose(jax.grad(stay)(reward.values), [10, 1, 0], atol=1e-5)


def test_slow_divergence_is_not_taken_for_a_limit():
    mdp, reward = waiting(1, 0, 0)
    with pytest.raises(irlnx.ConvergenceError, match="does not settle"):
        irlnx.q_values(mdp, np.asarray(reward, np.float32), Agent(G.LogSumExp()))


def test_a_sampled_score_has_a_gradient_in_the_policy():
    mdp, reward = waiting(1, 0, -1)

    def score(stay, episodes):
        policy = jnp.array([[stay, 1 - stay], [0, 1], [0, 1]])
        return irlnx.expected_score(
            mdp.with_horizon(5), reward, policy, G.Mean(), episodes=episodes
        ).value

    assert_allclose(jax.grad(score)(0.5, 50_000), jax.grad(score)(0.5, None), rtol=0.05)


def test_ties_survive_rewards_that_cancel():
    steps = [(0, "a", 1, 0.1), (0, "b", 3, 0.0), (1, "a", 2, 0.2), (2, "a", 3, -0.3)]
    problem = tabled(*[(s, a, to, 1, r) for s, a, to, r in steps])
    assert irlnx.solve(*problem, Agent(G.Mean())).greedy[0].tolist() == [0.5, 0.5]
