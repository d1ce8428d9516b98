"""Agents with an attitude to risk, against the definitions worked out one gamble at a time."""

import functools
import itertools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special

import irlnx
from irlnx import Agent, Demonstrations, InputError, compiling, discounts, rewards, risk
from tests.oracle import Oracle
from tests.small_worlds import BACKUPS, STANCES, skewed, world


def entropic(eta):
    return lambda x, p: p @ x if eta == 0 else -special.logsumexp(-eta * x, b=p) / eta


def cvar(alpha):
    """Rockafellar and Uryasev's maximum, which is reached at an outcome."""
    return lambda x, p: max(t - p @ np.maximum(t - x, 0) / alpha for t in x)


def prospect(c, aversion, gain, loss):
    """The Choquet integral, as the sum over slices of utility of the weight of exceeding each."""

    def integral(u, p, g):
        levels = np.unique(np.append(u[u > 0], 0))
        pairs = [(p[u >= level].sum(), p[u < level].sum()) for level in levels[1:]]
        return np.diff(levels) @ [a**g / (a**g + b**g) ** (1 / g) for a, b in pairs]

    def rho(x, p):
        u = np.sign(x) * abs(x) ** c
        value = integral(u, p, gain) - aversion * integral(-u, p, loss)
        return value ** (1 / c) if value > 0 else -((-value / aversion) ** (1 / c))

    return rho


class Downside(risk.Risk):
    caution: float = risk.parameter(0, 1)
    translation_invariant = True

    def equivalent(self, outcomes, probabilities):
        mean = probabilities @ outcomes
        return mean - self.caution * jnp.sqrt(probabilities @ jnp.maximum(mean - outcomes, 0) ** 2)


RISKS = {
    "entropic": (risk.Entropic(0.7), entropic(0.7)),
    "cvar": (risk.CVaR(0.6), cvar(0.6)),
    "prospect": (risk.Prospect(0.88, 2.25, 0.61, 0.69), prospect(0.88, 2.25, 0.61, 0.69)),
    "own": (Downside(0.5), lambda x, p: p @ x - 0.5 * np.sqrt(p @ np.maximum(p @ x - x, 0) ** 2)),
}


class Risky(Oracle):
    """The recursions in current value, with a reward for each transition."""

    def __init__(self, mdp, reward, d, rho, backup="max", beta=1.0):
        super().__init__(mdp, reward, d, backup, beta)
        self.rho, self.paid = rho, np.repeat(self.reward[..., None], mdp.n_states, -1)
        if isinstance(reward, irlnx.TransitionReward):
            self.paid.reshape(-1, mdp.n_states)[mdp._pair, mdp._target] = reward.values
        self.worth = functools.cache(self.worth)

    def back_up(self, n, later):
        """Where d(n) = 0 the reward counts for nothing, and values are present ones."""
        q, ratio = np.zeros_like(self.reward), (self.d(n + 1) or 1) / (self.d(n) or 1)
        for s, a in np.argwhere(self.available):
            to = self.p[s, a] > 0
            x = (self.d(n) > 0) * self.paid[s, a] + ratio * later
            q[s, a] = self.rho(x[to], self.p[s, a, to])
        return q

    def resolute(self, end):
        qs, value = [], np.zeros(len(self.p))
        for t in reversed(range(end)):
            q = self.back_up(t, value)
            policy, bonus = self.play(q, None if self.d(t) else "max")
            value = (policy * q).sum(1) + bonus
            qs.insert(0, self.finish(q))
        return np.array(qs)

    def worth(self, n, left):
        if not left:
            return np.zeros(len(self.p))
        policy, bonus = self.play(self.sophisticated(left))
        q = self.back_up(n, self.worth(n + 1, left - 1))
        return (policy * q).sum(1) + bonus * (self.d(n) > 0)

    def _sophisticated(self, left):
        return self.finish(self.back_up(0, self.worth(1, left - 1)))

    def q(self, stance, mdp):
        end = mdp.horizon or mdp.depth
        if stance == "resolute" and mdp.horizon:
            return self.resolute(end)
        if stance == "resolute":
            return self.resolute(2 * end)[:end]
        one = getattr(self, stance)
        return np.array([one(end - t) for t in range(end)]) if mdp.horizon else one(end)


def by_transition(mdp, seed=0):
    return mdp.transition_reward(np.random.default_rng(seed).normal(size=len(mdp._pair)))


def hyperbolic(t):
    return 1 / (1 + 0.8 * t)


def test_one_gamble(x64):
    gamble = [100, 0, -20], [0.1, 0.5, 0.4]
    mdp = irlnx.MDP.from_dense(np.tile([0, *gamble[1]], (4, 1, 1)), terminal=[1, 2, 3])
    cases = [(risk.Entropic(0.0), 2), (risk.Entropic(0.05), -9.249338), (risk.CVaR(0.5), -16)]
    for attitude, expected in [*cases, (RISKS["prospect"][0], -0.670062)]:
        assert attitude(*gamble) == pytest.approx(expected, abs=1e-6)
        agent = Agent(discounts.Hyperbolic(1.0), risk=attitude)
        q = irlnx.q_values(mdp, mdp.transition_reward(gamble[0]), agent)
        assert q[0, 0] == pytest.approx(expected, abs=1e-6)


@hypothesis.given(st.integers(0, 10**6), st.sampled_from([1, 2, 3, 5, 20]), st.integers(-9, 2))
def test_gambles_with_ties_and_impossible_outcomes(seed, count, power):
    rng = np.random.default_rng(seed)
    x, p = (
        rng.integers(-3, 4, count) * 1.5,
        rng.dirichlet(np.ones(count)) * (rng.random(count) < 0.8),
    )
    p[0] += 1 - p.sum()
    eta, alpha, (c, gain, loss) = rng.normal() * 10.0**power, rng.random(), rng.uniform(0.3, 2, 3)
    exact = -np.log1p(p @ np.expm1(-eta * x)) / eta if power < 0 else entropic(eta)(x, p)
    with jax.enable_x64(True):
        assert_allclose(risk.Entropic(eta)(x, p), exact, atol=1e-11)
        assert_allclose(risk.CVaR(alpha)(x, p), cvar(alpha)(x, p), atol=1e-11)
        expected = prospect(c, 2, gain, loss)(x, p)
        assert_allclose(risk.Prospect(c, 2, gain, loss)(x, p), expected, atol=1e-11)
    assert_allclose(risk.Entropic(eta)(x, p), exact, atol=2e-5)
    assert_allclose(risk.Prospect(c, 2, gain, loss)(x, p), expected, atol=2e-5)


@pytest.mark.parametrize("time", ["acyclic", "horizon"])
@pytest.mark.parametrize(("i", "stance"), [*enumerate(STANCES)])
@pytest.mark.parametrize(("j", "name"), [*enumerate(RISKS)])
def test_worlds_that_end(x64, time, i, stance, j, name):
    (mdp, table), (attitude, rho), backup = world(time), RISKS[name], BACKUPS[(i + j) % 3]
    reward = by_transition(mdp) if (time == "horizon") == i % 2 else table
    agent = Agent(discounts.Hyperbolic(0.8), stance, 1.5, backup, risk=attitude)
    expected = Risky(mdp, reward, hyperbolic, rho, backup, 1.5).q(stance, mdp)
    assert_allclose(irlnx.q_values(mdp, reward, agent), expected, atol=1e-10)


@pytest.mark.parametrize("stance", STANCES)
@pytest.mark.parametrize("weights", [[1, 0.5, 0, 0.4], [1, 0.5, 0.45, 0.405, 0.3645]])
def test_batches_of_large_jobs_with_gaps_or_tails(x64, monkeypatch, stance, weights):
    monkeypatch.setattr(compiling, "SMALL", 0)
    mdp, _ = world("horizon")
    discount = discounts.Vector(weights) if 0 in weights else discounts.QuasiHyperbolic(5 / 9, 0.9)
    reward, aversions = by_transition(mdp), [1.0, 2.5]
    agent = Agent(discount, stance, backup="soft", risk=risk.Prospect(0.8, aversions, 0.7, 0.9))
    for q, aversion in zip(irlnx.q_values(mdp, reward, agent), aversions, strict=True):
        rho = prospect(0.8, aversion, 0.7, 0.9)
        oracle = Risky(mdp, reward, lambda t: [*weights, 0, 0][t], rho, "soft")
        assert_allclose(q, oracle.q(stance, mdp), atol=1e-10)


@pytest.mark.parametrize("name", RISKS)
def test_uneven_rows(x64, name):
    (mdp, _), (attitude, rho) = skewed(40, horizon=2), RISKS[name]
    reward, agent = by_transition(mdp), Agent(discounts.Hyperbolic(0.8), risk=attitude)
    assert len(mdp._gambles.groups) > 1
    expected = Risky(mdp, reward, hyperbolic, rho).q("sophisticated", mdp)
    assert_allclose(irlnx.q_values(mdp, reward, agent), expected, atol=1e-10)


@pytest.mark.parametrize(("j", "name"), [*enumerate(list(RISKS)[:3])])
@pytest.mark.parametrize(("i", "stance"), [*enumerate(STANCES)])
def test_no_horizon_is_the_limit_of_long_ones(x64, i, stance, j, name):
    mdp, _ = world("endless")
    discount, reward = discounts.QuasiHyperbolic(0.7, 0.6), by_transition(mdp)
    agent = Agent(discount, stance, backup=BACKUPS[(i + j) % 3], risk=RISKS[name][0])
    agent = agent.replace(discount=discounts.QuasiHyperbolic([0.7, 0.9], 0.6))
    found = irlnx.q_values(mdp, reward, agent, steps=2)
    long = irlnx.q_values(mdp.with_horizon(80), reward, agent)
    assert_allclose(found, long[:, :2] if stance == "resolute" else long[:, 0], atol=1e-9)


@pytest.mark.parametrize("discount", [discounts.Hyperbolic(0.5), discounts.Exponential(1.0)])
def test_a_world_that_surely_ends_may_not_end_for_a_pessimist(x64, discount):
    """Each toss costs 1, and half end the game. CVaR(alpha) sees 1 / (2 alpha) go on."""
    coin, cost = irlnx.MDP.from_dense([[[0.5, 0.5]], [[0, 0]]], terminal=[1]), [[-1.0], [0.0]]
    t = np.arange(500)
    for stance in ("naive", "sophisticated"):
        q = irlnx.q_values(coin, cost, Agent(discount, stance, risk=risk.CVaR(0.8)))
        assert q[0, 0] == pytest.approx(-np.asarray(discount(t)) @ 0.625**t)
        with pytest.raises(irlnx.ConvergenceError):
            irlnx.q_values(coin, cost, Agent(discount, stance, risk=risk.CVaR(0.4)))


def test_a_partly_naive_agent_spans_the_other_two(x64):
    mdp, reward = world("horizon")
    agent = Agent(discounts.QuasiHyperbolic(0.5, 0.9), risk=RISKS["prospect"][0])
    knowing = irlnx.q_values(mdp, reward, agent.replace(belief={"present_bias": 0.5}))
    assert_allclose(knowing, irlnx.q_values(mdp, reward, agent), atol=1e-12)
    unaware = irlnx.q_values(mdp, reward, agent.replace(belief={"present_bias": 1.0}))
    assert_allclose(unaware, irlnx.q_values(mdp, reward, agent.replace(stance="naive")), atol=1e-12)


@pytest.mark.parametrize(
    ("time", "stance", "attitude"),
    [
        ("acyclic", "sophisticated", RISKS["prospect"][0]),
        ("acyclic", "naive", risk.Entropic(0.0)),
        ("horizon", "resolute", risk.CVaR(0.6)),
        ("horizon", "naive", Downside(0.5)),
        ("endless", "sophisticated", risk.Entropic(0.7)),
        ("endless", "naive", RISKS["prospect"][0]),
    ],
)
def test_derivatives(x64, time, stance, attitude):
    mdp, _ = world(time)
    agent = Agent(discounts.QuasiHyperbolic(0.7, 0.8), stance, backup="soft", risk=attitude)
    point = by_transition(mdp).values, agent.params
    rng = np.random.default_rng(0)
    move = jax.tree.map(lambda x: rng.normal(size=np.shape(x)), point)

    def loss(step):
        values, params = jax.tree.map(lambda x, y: x + step * y, point, move)
        policy = irlnx.policy(mdp, mdp.transition_reward(values), agent._with_params(params))
        return (policy**2).sum()

    both = jax.jit(lambda x: jax.jvp(jax.value_and_grad(loss), (x,), (1.0,)))
    (_, slope), (_, curve) = both(0.0)
    ahead, behind = both(1e-6)[0], both(-1e-6)[0]
    assert_allclose([slope, curve], np.subtract(ahead, behind) / 2e-6, rtol=1e-5)


def test_a_traced_world_and_traced_probabilities(x64):
    mdp, reward = world("horizon")
    agent = Agent(discounts.Hyperbolic(0.8), risk=RISKS["prospect"][0])
    expected = irlnx.q_values(mdp, reward, agent)
    assert_allclose(jax.jit(irlnx.q_values)(mdp, reward, agent), expected)
    moved = jax.jit(lambda p: irlnx.q_values(mdp.with_probabilities(p), reward, agent))
    assert_allclose(moved(mdp._probability), expected)


@pytest.mark.parametrize("time", ["acyclic", "endless"])
def test_the_best_policy_is_worth_the_best_q(x64, time):
    (mdp, _), attitude = world(time), RISKS["prospect"][0]
    reward, discount = by_transition(mdp), discounts.Exponential(0.8)
    found = irlnx.solve(mdp, reward, Agent(discount, risk=attitude))
    value = irlnx.evaluate(mdp, reward, found.greedy, discount, risk=attitude)
    assert_allclose(value, found.q.max(1), atol=1e-10)


def test_a_fit_recovers_k_loss_aversion_and_the_reward(tmp_path):
    task = irlnx.envs.random_acyclic(0)
    model = rewards.Linear(np.random.default_rng(0).normal(size=(25, 3, 25, 3))).bind(task.mdp)
    truth = Agent(discounts.Hyperbolic(1.0), backup="soft", risk=risk.Prospect(loss_aversion=2.0))
    demos = irlnx.simulate(0, task.mdp, model(task.weights), truth, 2000)
    guess = truth.replace(discount=discounts.Hyperbolic(0.3), risk=risk.Prospect())
    found = irlnx.fit(task.mdp, demos, model, guess, learn=["k", "loss_aversion"])
    true = [*task.weights.values(), 1, 2]
    assert (abs(found.table.estimate - true) < 3 * found.table.stderr).all()
    assert found.stderr["loss_aversion"] < 0.5 and "prospect, curvature = 1" in found.summary()
    irlnx.save(tmp_path / "fit", found)
    assert irlnx.load(tmp_path / "fit").agent.params == found.agent.params


@pytest.mark.parametrize("name", RISKS)
@pytest.mark.parametrize("twins", [False, True])
def test_with_no_real_gamble_risk_is_not_identified(name, twins):
    """With twins, the last step has two ends, which are worth the same."""
    p = np.zeros((5, 2, 5))
    p[0, 0, 1] = p[0, 1, 2] = 1
    p[1:3, :, 3:] = [0.3, 0.7] if twins else [1, 0]
    mdp, features = (
        irlnx.MDP.from_dense(p, terminal=[3, 4]),
        np.sin(np.arange(10.0)).reshape(5, 2, 1),
    )
    agent = Agent(discounts.Hyperbolic(1.0), backup="soft", risk=RISKS[name][0])
    demos = irlnx.simulate(0, mdp, features[..., 0], agent, 500)
    found = irlnx.fit(
        mdp, demos, rewards.Linear(features), agent, learn=list(agent.risk.params), search=False
    )
    assert found.table.status.tolist() == ["ok"] + ["not identified"] * len(agent.risk.params)
    assert "attitude to risk" in found.notes[0]


def test_what_is_no_certainty_equivalent_is_refused():
    class Utility(risk.Risk):
        def equivalent(self, outcomes, probabilities):
            return probabilities @ jnp.tanh(outcomes)

    class Boastful(risk.Prospect):
        translation_invariant = True

    with pytest.raises(InputError, match="sure 2"):
        Utility()
    with pytest.raises(InputError, match="not translation_invariant"):
        Boastful(0.5, 2.0)
    with pytest.raises(InputError, match="with a discount"):
        Agent(irlnx.aggregators.Mean(), risk=risk.CVaR(0.5))
    with pytest.raises(InputError, match="sum to 1"):
        risk.CVaR(0.5)([1, 2], [0.5, 0.6])


def test_welfare_is_judged_by_the_fitted_attitude(x64):
    mdp, _ = world("acyclic")
    paid, agent = by_transition(mdp), Agent(discounts.Exponential(0.9), risk=risk.Prospect(1, 3.0))
    demos = irlnx.simulate(0, mdp, paid, agent, 500)
    index = pd.MultiIndex.from_frame(mdp.transitions[["state", "action", "next_state"]])
    found = irlnx.fit(mdp, demos, rewards.Linear(pd.DataFrame({"pay": paid.values}, index)), agent)
    neutral = irlnx.policy(mdp, found.reward, agent.replace(risk=None))
    value = mdp.initial @ irlnx.evaluate(
        mdp, found.reward, neutral, agent.discount, risk=agent.risk
    )
    changed = found.welfare(params={"loss_aversion": 1.0}, intervals=False).estimate["changed"]
    assert changed == pytest.approx(float(value))


def test_a_sweep_takes_risk_by_transition_and_new_worlds(tmp_path):
    agent = 'discount = { name = "exponential", gamma = 0.9 }\nbackup = "soft"\n'
    agent += 'risk = { name = "entropic", eta = %s }\n'
    agents = f'[true_agents.a]\n{agent % 0.5}[assumed_agents.a]\n{agent % 0.1}learn = ["eta"]\n'
    worlds = {
        "grid": '[worlds.w]\nname = "gridworld"\nlayout = ["@.G", ".X."]\nslip = 0.2\nhorizon = 4\n'
        "rewards = { G = 1.0, X = -2.0 }\n",
        "random": 'seeds = 2\nnew_worlds = true\n[worlds.w]\nname = "random_acyclic"\ndepth = 3\n',
    }
    for name, text in worlds.items():
        (tmp_path / "s.toml").write_text(f'[sweep]\nepisodes = ["infinite"]\n{text}{agents}')
        table = irlnx.experiments.run(tmp_path / "s.toml", tmp_path / name)
        assert_allclose(table[["fit_eta", "shaping_distance"]], [[0.5, 0]] * len(table), atol=1e-4)
    assert table.true_w0.tolist() == [
        irlnx.envs.random_acyclic(i, depth=3).weights["w0"] for i in (0, 1)
    ]


def test_a_neutral_prospect_has_the_means_slope_even_at_zero():
    chances = jnp.array([0.1, 0.5, 0.4])
    for outcomes in ([100.0, 0, -20], [4.0, 0, -1], [0.0, 0, 0]):
        assert_allclose(jax.grad(risk.Prospect())(jnp.array(outcomes), chances), chances, rtol=1e-5)


def test_someone_who_refuses_most_bets_is_not_taken_to_dislike_money(x64):
    bets = list(itertools.product(range(10, 41, 4), range(5, 21, 2)))
    rows = pd.DataFrame(
        [
            (i, *x)
            for i, (gain, loss) in enumerate(bets)
            for x in (("bet", "win", 0.5, gain), ("bet", "lose", 0.5, -loss), ("pass", "out", 1, 0))
        ],
        columns=["state", "action", "next_state", "probability", "money"],
    )
    mdp = irlnx.MDP.from_table(rows.drop(columns="money"), terminal=["win", "lose", "out"])
    model, guess = (
        rewards.Linear.from_table(rows, mdp),
        Agent(discounts.Exponential(1.0), risk=risk.Prospect()),
    )
    for aversion in (3.0, 4.0, 5.0, 7.0):
        chances = irlnx.policy(
            mdp, model({"money": 0.5}), guess.replace(risk=risk.Prospect(1, aversion))
        )
        demos = Demonstrations.from_counts(1000 * irlnx.occupancy(mdp, chances), mdp)
        found = irlnx.fit(mdp, demos, model, guess, learn="loss_aversion")
        assert found.params == pytest.approx({"money": 0.5, "loss_aversion": aversion}, rel=1e-3)
