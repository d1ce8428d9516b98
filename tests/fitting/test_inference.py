"""Clusters, intervals, batches, shared rewards and comparisons, against a logit worked by hand."""

import types

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import irlnx
from irlnx import Agent, Demonstrations, InputError, envs, rewards
from irlnx import discounts as D
from irlnx.prediction import by_decision, with_decisions
from irlnx.results.posterior import Sample

AGENT = Agent(D.Hyperbolic(1.0), backup="soft")
RNG = np.random.default_rng(0)
X = RNG.normal(size=(12, 2))
FEATURES = np.zeros((13, 2, 2))
FEATURES[:12, 1] = X
MODEL = rewards.Linear(FEATURES, ["a", "b"])
MDP = irlnx.MDP.from_dense(np.broadcast_to(np.eye(13)[12], (13, 2, 13)), terminal=[12])
ROWS = pd.DataFrame(
    {
        "subject": np.arange(40).repeat(60),
        "episode": np.tile(np.arange(60), 40),
        "state": RNG.integers(0, 12, 2400),
    }
)
TASTES = np.stack([RNG.normal(1, 0.8, 40), np.full(40, -0.5)], 1)
ROWS["action"] = 1 * (
    RNG.random(2400) < special.expit((X[ROWS.state] * TASTES[ROWS.subject]).sum(1))
)
DEMOS = Demonstrations.from_table(ROWS, MDP)


def terms(w, rows=ROWS):
    return special.log_expit((2 * rows.action.to_numpy() - 1) * (X[rows.state] @ w))


def scores(w, rows=ROWS):
    return (rows.action.to_numpy() - special.expit(X[rows.state] @ w))[:, None] * X[rows.state]


def logit(rows=ROWS):
    return optimize.root(lambda w: scores(w, rows).sum(0), [0, 0], tol=1e-13).x


def bread(w, rows=ROWS):
    p = special.expit(X[rows.state] @ w)
    return np.linalg.inv(X[rows.state].T * (p * (1 - p)) @ X[rows.state])


@pytest.fixture(scope="module")
def result():
    return irlnx.fit(MDP, DEMOS, MODEL, AGENT, covariance="hessian")


def test_clustered_errors_and_the_bootstrap_see_that_subjects_differ(result):
    clustered = irlnx.fit(MDP, DEMOS, MODEL, AGENT)
    sums = pd.DataFrame(scores(logit())).groupby(ROWS.subject).sum().to_numpy()
    expected = bread(logit()) @ sums.T @ sums @ bread(logit()) * 40 / 39
    assert_allclose(clustered.table.stderr**2, np.diag(expected), rtol=0.02)
    assert "cluster (40 clusters)" in clustered.summary()
    ends = clustered.intervals("wald")
    assert_allclose(
        ends.high - ends.estimate, stats.t(39).ppf(0.975) * clustered.table.stderr, 0.02
    )
    assert clustered.stderr["a"] > 1.5 * result.stderr["a"]
    assert_allclose(result.bootstrap(400).std(), clustered.table.stderr, rtol=0.15)
    assert_allclose(result.bootstrap(400, by="episode").std(), result.table.stderr, rtol=0.15)
    drawn = result.intervals("bootstrap", draws=400)
    assert_allclose(drawn[["low", "high"]], ends[["low", "high"]], atol=0.05)


def test_profile_intervals_against_root_finding(result):
    def height(a):
        return -optimize.minimize_scalar(lambda b: -terms([a, b]).sum()).fun

    def excess(a):
        return 2 * (result.log_likelihood - height(a)) - stats.chi2(1).ppf(0.9)

    a = result.params["a"]
    expected = [optimize.brentq(excess, a, a + side) for side in (-1, 1)]
    found = result.intervals("profile", level=0.9, names=["a"])
    assert_allclose(found.loc["a", ["low", "high"]].astype(float), expected, atol=1e-5)
    assert_allclose(result.profile("a", [0.0, 2.0]), [height(0), height(2)], rtol=1e-9)


def test_each_subject_is_fitted_as_if_alone():
    fits = irlnx.fit_many(MDP, DEMOS, MODEL, AGENT)
    assert list(fits) == list(range(40)) and fits.table.converged.all()
    for name in (0, 17, 39):
        rows = ROWS[ROWS.subject == name]
        assert_allclose(fits.table.loc[name, ["a", "b"]].astype(float), logit(rows), atol=1e-6)
        assert_allclose(fits[name].covariance, bread(logit(rows), rows), rtol=1e-5)
        assert fits[str(name)].demos.to_frame().state.tolist() == rows.state.tolist()


def test_one_bad_member_does_not_spoil_the_rest():
    certain = ROWS[ROWS.subject == 1].assign(action=lambda r: 1 * (X[r.state, 0] > 0))
    parts = {"usual": ROWS[ROWS.subject == 0], "certain": certain, "one": ROWS[:1]}
    members = {name: Demonstrations.from_table(rows, MDP) for name, rows in parts.items()}
    counted = [Demonstrations.from_counts(x.counts(1), MDP) for x in members.values()]
    for given in (members, counted):
        table = irlnx.fit_many(MDP, given, MODEL, AGENT).table
        assert_allclose(table.iloc[0][["a", "b"]].astype(float), logit(parts["usual"]), atol=1e-6)
        assert np.isinf(table["se(a)"][1:]).all()
        assert "Unbounded" in table.notes.iloc[1] and "Not identified" in table.notes.iloc[2]
    with pytest.warns(irlnx.ConvergenceWarning, match="of 3 fits did not converge"):
        assert not irlnx.fit_many(MDP, members, MODEL, AGENT, max_steps=2).table.converged.all()


def test_a_shared_reward_is_the_fit_of_the_pooled_data(result):
    halves = [Demonstrations.from_table(ROWS[ROWS.episode % 2 == i], MDP) for i in (0, 1)]
    first, second = irlnx.fit_shared(MDP, halves, MODEL, AGENT, covariance="cluster")
    pooled = irlnx.fit(MDP, DEMOS, MODEL, AGENT, covariance="cluster")
    assert_allclose(first.covariance, pooled.covariance, rtol=1e-6)
    assert_allclose(second.log_likelihood, result.log_likelihood)
    assert second.demos is halves[1] and "2 sets" in first.summary()


def test_two_agents_share_a_reward_and_keep_their_own_discounts():
    task = envs.random_acyclic(0, depth=3, width=2)
    agents = [AGENT.replace(discount=D.Hyperbolic(k)) for k in (0.2, 3.0)]
    with jax.enable_x64(True):
        visits = [irlnx.occupancy(task.mdp, irlnx.policy(task.mdp, task.reward, x)) for x in agents]
    data = [Demonstrations.from_counts(x, task.mdp) for x in visits]
    model = rewards.Linear(task.features)
    fits = irlnx.fit_shared(task.mdp, data, model, [AGENT] * 2, learn="k", covariance=None)
    assert_allclose(fits[0].table.estimate, [*task.weights.values(), 0.2, 3], rtol=1e-4)
    assert fits[1].agent.discount.k == fits[0].params["k[1]"]


def test_two_worlds_identify_a_reward_that_neither_does_alone():
    """The worlds differ in size and in time. Each lacks one feature, and their orders differ."""
    truth, agent = {"a": 0.7, "b": -0.4, "c": 1.1}, AGENT.replace(discount=D.Hyperbolic(0.6))
    small, large = envs.random_acyclic(1, depth=3, width=2), envs.random_acyclic(2, depth=5)
    mdps = [small.mdp, large.mdp.with_horizon(3)]
    models = [
        rewards.Linear(small.features[..., :2], ["a", "b"]),
        rewards.Linear(large.features[..., :2], ["c", "b"]),
    ]
    data = [irlnx.simulate(0, w, m(truth), agent, 4000) for w, m in zip(mdps, models, strict=True)]
    fits = irlnx.fit_shared(mdps, data, models, AGENT, learn="k")

    def total(a, b, c, k):
        one, params = AGENT.replace(discount=D.Hyperbolic(k)), {"a": a, "b": b, "c": c}
        sets = zip(mdps, models, data, strict=True)
        return sum(float(irlnx.log_likelihood(w, m(params), one, x)) for w, m, x in sets)

    with jax.enable_x64(True):
        best = optimize.minimize(lambda x: -total(*x), [*truth.values(), 0.6], method="Nelder-Mead")
    table = fits[0].table
    assert table.index.tolist() == ["a", "b", "c", "k"] and (table.status == "ok").all()
    assert_allclose(table.estimate, best.x, atol=1e-3)
    assert_allclose(fits[1].log_likelihood, -best.fun)
    assert np.all(np.abs(table.estimate - [*truth.values(), 0.6]) < 3.5 * table.stderr)
    assert [fit.reward.shape for fit in fits] == [mdp.available.shape for mdp in mdps]


def test_restarts_find_the_better_optimum():
    class Wavy(rewards.RewardModel):
        def unknowns(self, mdp):
            return {"x": rewards.Unknown(-1.2, 2.0)}

        def __call__(self, params):
            return FEATURES[..., 0] * (params["x"] ** 3 - 3 * params["x"] - 2.5) / 4

    stuck, best = (
        irlnx.fit(MDP, DEMOS, Wavy(), AGENT, restarts=n, covariance=None) for n in (0, 15)
    )
    assert_allclose(stuck.params["x"], -1, atol=1e-4)
    assert best.params["x"] > 2 and "of 16 starts" in best.notes[0]


def test_cross_validation_and_criteria_against_the_logit(result):
    doubled = rewards.Linear(FEATURES[..., [0, 1, 1]], ["a", "b", "c"])
    models = {"small": rewards.Linear(FEATURES[..., :1]), "full": MODEL, "doubled": doubled}
    found = irlnx.compare(
        MDP, DEMOS, models, dict.fromkeys(models, AGENT), folds=40, covariance="hessian"
    )
    left_out = [terms(logit(ROWS[ROWS.subject != s]), rows) for s, rows in ROWS.groupby("subject")]
    row = found.table.loc["full"]
    assert_allclose(row.held_out, np.mean(left_out), rtol=1e-7)
    assert_allclose(
        [row.aic, row.bic], -2 * result.log_likelihood + np.array([4, 2 * np.log(2400)])
    )
    assert found.table.parameters.tolist() == [2, 2, 1] and found.best != "small"
    assert found.table.behind["small"] > 2 * found.table.behind_se["small"]
    assert "do not tell" in found.summary() and "<table" in found._repr_html_()


def test_compare_tells_naive_from_sophisticated():
    task = envs.random_acyclic(27)
    agents = {x: Agent(D.Hyperbolic(1.0), x) for x in ("naive", "sophisticated")}
    model = rewards.Linear(task.features)
    for name, agent in agents.items():
        demos = irlnx.simulate(0, task.mdp, task.reward, agent, 30_000)
        found = irlnx.compare(task.mdp, demos, model, agents, learn="k", folds=3, covariance=None)
        assert found.best == name == found.table.bic.idxmin()


def test_predictions_and_what_ifs(result):
    table, w = result.predict(), logit()
    assert_allclose(np.log(table.probability), terms(w), rtol=1e-6)
    assert_allclose(table["q[1]"], X[ROWS.state] @ w, atol=1e-7)
    assert table.subject.tolist() == ROWS.subject.tolist()
    changed = result.what_if(params={"b": 2.0, "beta": 0.5}).query("action == 1")
    assert_allclose(changed.probability, special.expit(X @ [w[0], 2] / 2), rtol=1e-6)
    assert_allclose(changed.visits, changed.probability / 12)
    fewer = np.ones((13, 2), bool)
    fewer[0, 1] = False
    banned = irlnx.MDP.from_sparse(MDP.matrix, MDP.terminal, fewer)
    assert result.what_if(banned).query("state == 0").probability.tolist() == [1]
    with pytest.raises(InputError, match="other states or actions"):
        result.what_if(envs.gym().mdp)
    loose = irlnx.fit(MDP, DEMOS, MODEL, AGENT, learn="k")
    assert loose.intervals().loc["k", ["low", "high"]].tolist() == [0, np.inf]
    with pytest.warns(UserWarning, match="do not pin down"):
        loose.what_if(banned)


@pytest.mark.parametrize(
    "agent",
    [
        Agent(D.Hyperbolic(1.0), "resolute", backup="soft"),
        Agent(irlnx.aggregators.Mean(), "resolute", backup="boltzmann", expectation="exact"),
    ],
)
def test_each_decision_finds_its_count(x64, agent):
    task = envs.random_acyclic(0, depth=3, width=2)
    demos = irlnx.simulate(0, task.mdp, task.reward, agent, 50)
    table = with_decisions(demos, by_decision(task.mdp, task.reward, agent, demos))
    total = irlnx.log_likelihood(task.mdp, task.reward, agent, demos)
    assert_allclose(np.log(table.probability).sum(), total)
    assert_allclose(table.filter(like="probability[").sum(axis=1), 1)


def test_a_band_and_an_interval_at_a_bound():
    task = envs.random_acyclic(0, depth=3, width=2)
    data = irlnx.simulate(0, task.mdp, task.reward, AGENT.replace(discount=D.Hyperbolic(0.0)), 300)
    found = irlnx.fit(task.mdp, data, rewards.Linear(task.features), AGENT, learn="k")
    ends = found.intervals().loc["k"]
    assert found.table.status["k"] == "at bound" and (ends.method, ends.low) == ("profile", 0)
    assert_allclose(found.log_likelihood - found.profile("k", ends.high), 1.9207, atol=1e-3)
    band = found.discount_band(3)
    assert_allclose(band.low, 1 / (1 + ends.high * np.arange(4)))
    assert_allclose(band.high, 1)
    ax = irlnx.plots.profile(found, "k")
    assert ax.lines[0].get_ydata().max() < 1e-6
    ax.figure.clear()


def test_the_posterior_against_quadrature():
    dist = pytest.importorskip("numpyro.distributions")
    rows, model = ROWS[:60], rewards.Linear(FEATURES[..., :1], ["a"])
    demos, prior = Demonstrations.from_table(rows, MDP), {"a": dist.Normal(-1.0, 0.5)}
    found = irlnx.posterior(0, MDP, demos, model, AGENT, priors=prior, warmup=200)
    grid = np.linspace(-3, 4, 701)
    weights = special.softmax([terms([a, 0], rows).sum() - 2 * (a + 1) ** 2 for a in grid])
    mean = weights @ grid
    expected = [mean, np.sqrt(weights @ (grid - mean) ** 2)]
    assert_allclose(
        found.table.loc["a", ["estimate", "stderr"]].astype(float), expected, atol=0.025
    )
    assert found.converged and found.divergences == 0 and "r_hat" in found.summary()
    with pytest.raises(InputError, match="k must lie from 0"):
        irlnx.posterior(0, MDP, demos, model, AGENT, learn="k", priors={"k": dist.Normal()})


def test_a_hierarchy_under_flat_priors_finds_how_much_subjects_differ(tmp_path):
    dist = pytest.importorskip("numpyro.distributions")
    supports = {"b": dist.constraints.real, "spread(a)": dist.constraints.positive}
    flat = {name: dist.ImproperUniform(x, (), ()) for name, x in supports.items()}
    found = irlnx.posterior(
        0, MDP, DEMOS, MODEL, AGENT, priors=flat, varying="a", draws=400, warmup=200, chains=2
    )
    spread = found.table.loc["spread(a)"]
    assert 0.4 < spread.low < TASTES[:, 0].std() < spread.high
    assert np.corrcoef(found.subjects["a"], TASTES[:, 0])[0, 1] > 0.8
    assert found.table.loc["b"].low < -0.5 < found.table.loc["b"].high
    irlnx.save(tmp_path / "file", found)
    means = irlnx.load(tmp_path / "file")._finding.chains.pointwise().mean((1, 2))
    own = found.subjects["a"].to_numpy()[ROWS.subject]
    odds = own * X[ROWS.state, 0] + found.params["b"] * X[ROWS.state, 1]
    assert np.corrcoef(means, special.log_expit((2 * ROWS.action - 1) * odds))[0, 1] > 0.99


def with_a_pareto_tail(draws):
    """Make a posterior whose importance ratios are quantiles of a Pareto law with k = 0.62."""
    pytest.importorskip("arviz_stats")
    logs = -np.log(stats.genpareto.ppf((np.arange(draws) + 0.5) / draws, 0.62, loc=1))
    chains = types.SimpleNamespace(pointwise=lambda: logs[None, None])
    return Sample(None, pd.DataFrame(index=range(draws)), None, 0, True, (), chains)


def test_loo_needs_a_lighter_tail_with_fewer_draws():
    """ArviZ's threshold is 0.5 for 100 draws, and 0.7 for 4,000."""
    with pytest.raises(InputError, match="with more draws="):
        with_a_pareto_tail(20).loo()
    with pytest.warns(UserWarning, match="1 episodes sway"):
        assert with_a_pareto_tail(100).loo().unreliable == 1
    assert with_a_pareto_tail(4000).loo().unreliable == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: r.intervals("exact"), "Unknown method"),
        (lambda r: r.intervals(level=95), "level is 95"),
        (lambda r: r.what_if({"a": 0}), "first argument is a changed MDP"),
        (lambda r: r.what_if(reward=r.reward, params={"a": 0}), "replaces the whole reward"),
        (lambda r: r.predict(ROWS), "Expected Demonstrations"),
        (lambda r: r.profile("c"), "Unknown parameter 'c'"),
        (lambda r: r.what_if(params={"beta": -1}), "beta is -1"),
        (lambda r: irlnx.fit_many(MDP, DEMOS, MODEL, AGENT, restart=3), "Did you mean 'restarts'"),
        (
            lambda r: irlnx.fit_many(MDP, irlnx.simulate(0, MDP, r.reward, AGENT, 9), MODEL, AGENT),
            "no subjects",
        ),
        (lambda r: irlnx.fit_shared([MDP], [DEMOS] * 2, MODEL, AGENT), "1 mdps for 2"),
        (lambda r: irlnx.compare(MDP, DEMOS, MODEL, {"h": AGENT}, folds=50), "there are 40"),
        (lambda r: irlnx.compare(MDP, DEMOS, MODEL, {"h": AGENT}, learn="gamma"), "learn= 'gamma'"),
    ],
)
def test_bad_requests_are_named(result, call, message):
    with pytest.raises(InputError, match=message):
        call(result)


def test_what_one_subject_alone_informs_is_neither_trusted_nor_rewarded():
    """Coin flips, with each subject in a state of its own."""
    rows = ROWS[:720].assign(state=lambda r: r.subject, action=RNG.integers(0, 2, 720))
    demos, own = Demonstrations.from_table(rows, MDP), np.zeros((13, 2, 12))
    own[:12, 1] = np.eye(12)
    models = {"own": rewards.Linear(own), "pooled": rewards.Linear(own.sum(-1, keepdims=True))}
    found = irlnx.compare(MDP, demos, models, dict.fromkeys(models, AGENT), covariance="cluster")
    assert_allclose(found.table.held_out["own"], np.log(0.5))
    table = found.fits["own"].table
    assert (table.status == "few clusters").all() and table.stderr.isna().all()
    assert np.isinf(found.fits["own"].intervals("bootstrap", draws=40).high).all()
    assert found.fits["pooled"].table.status["w0"] == "ok"
