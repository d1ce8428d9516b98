"""A problem in the hands of other optimisers and samplers, and parameters that are held fixed."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special

import irlnx
from irlnx import Agent, InputError, rewards
from irlnx import discounts as D
from irlnx.likelihood.terms import map_alike

RNG, N = np.random.default_rng(0), 30
PEOPLE = pd.DataFrame({"age": RNG.uniform(20, 60, N)})
ROWS = pd.DataFrame({"subject": np.arange(N).repeat(40), "x": RNG.uniform(1, 6, 1200)})
ROWS["t"] = RNG.integers(1, 20, len(ROWS))
RATES = np.exp(-2 + 0.02 * (PEOPLE.age.to_numpy() - 40) + RNG.normal(0, 0.6, N))[ROWS.subject]
ROWS["waits"] = 2 * (ROWS.x / (1 + RATES * ROWS.t) - 1) + RNG.logistic(size=len(ROWS)) > 0
DATA = irlnx.read_choices(ROWS, amounts=[1, "x"], delays=[0, "t"], choice="waits")
AGENT = Agent(D.Hyperbolic(0.1))
GIVEN = DATA.mdp, DATA.demos, rewards.Linear(DATA.features, DATA.names), AGENT


def by_row(amount, k):
    odds = amount * (ROWS.x.to_numpy() / (1 + k * ROWS.t.to_numpy()) - 1)
    return special.log_expit(np.where(ROWS.waits, odds, -odds))


def marginal(amount, k, spread):
    z = np.linspace(-6, 6, 241)
    totals = by_row(amount, k * np.exp(spread * z[:, None])).reshape(len(z), N, -1).sum(-1)
    return special.logsumexp(totals, 0, special.softmax(-(z**2) / 2)[:, None]).sum()


def test_scipy_finds_the_fits_maximum_and_the_fit_gives_it_errors(x64):
    problem = irlnx.Problem(*GIVEN, learn="k")
    assert problem.log_likelihood({"amount": 1.5, "k": 0.2}) == pytest.approx(
        by_row(1.5, 0.2).sum()
    )
    assert np.isnan(problem.log_likelihood({"amount": 1.5, "k": -0.01}))
    loss = jax.jit(jax.value_and_grad(lambda x: -problem.log_density(x, jacobian=False)))
    params = problem.params(optimize.minimize(loss, problem.start, jac=True, tol=1e-10).x)
    result = problem.fit(params)
    assert params == pytest.approx(result.params, rel=1e-6)
    pd.testing.assert_frame_equal(result.table, irlnx.fit(*GIVEN, learn="k").table, rtol=1e-5)


def test_the_density_of_a_position_is_that_of_the_parameters_times_the_jacobian(x64):
    problem = irlnx.Problem(*GIVEN, learn="k", penalty=lambda p: 3 * p["k"])
    assert problem.names.tolist() == ["amount", "k"]
    positions = np.log([[1.5, 0.2], [2.5, 0.05]])
    expected = [by_row(*np.exp(x)).sum() - 3 * np.exp(x[1]) + x.sum() for x in positions]
    assert_allclose(jax.vmap(problem.log_density)(positions), expected)


def test_the_hessian_of_two_like_sets_with_no_horizon_is_twice_that_of_one(x64):
    task = irlnx.envs.random_cyclic(0)
    agent = irlnx.Agent(irlnx.discounts.Exponential(0.9), backup="soft")
    demos = irlnx.simulate(0, task.mdp, task.reward, agent, 20, steps=9)
    model = irlnx.rewards.Linear(task.features)
    one, two = (irlnx.Problem(task.mdp, x, model, agent) for x in (demos, [demos, demos]))
    at = one.start + 0.3
    expected = 2 * jax.hessian(one.log_density)(at)
    np.testing.assert_allclose(jax.hessian(two.log_density)(at), expected, rtol=1e-8)


def test_it_computes_in_float32_by_default():
    found = irlnx.Problem(*GIVEN, learn="k").log_likelihood({"amount": 1.5, "k": 0.2})
    assert found.dtype == np.float32 and found == pytest.approx(by_row(1.5, 0.2).sum(), rel=1e-5)


def test_a_marginal_likelihood_and_its_gradient_far_from_the_maximum(x64):
    problem, at = irlnx.Problem(*GIVEN, learn="k", varying="k"), np.array([3.0, 0.02, 1.2])
    value, slopes = jax.value_and_grad(problem.log_likelihood)(
        dict(zip(problem.names, at, strict=True))
    )
    assert value == pytest.approx(marginal(*at), abs=0.02)
    expected = optimize.approx_fprime(at, lambda x: marginal(*x))
    assert_allclose([slopes[name] for name in problem.names], expected, rtol=5e-3)


@pytest.mark.parametrize("seed", range(3))
def test_positions_and_reported_parameters_map_onto_each_other(seed):
    how = {"covariates": {"k": "age"} | ({"share": "age"} if seed else {}), "subjects": PEOPLE}
    agents = dict.fromkeys("abc", AGENT.replace(lapse=0.1))
    varying = ["amount", "k", "lapse"]
    problem = irlnx.Problem(
        *GIVEN[:3], agents, learn=varying[1:], varying=varying, correlated=True, **how
    )
    position = np.random.default_rng(seed).uniform(0.1, 0.9, len(problem.names))
    assert_allclose(problem.position(problem.params(position)), position, atol=1e-9)


def test_a_fixed_weight_is_a_point_of_the_profile():
    held = irlnx.fit(*GIVEN, learn="k", fixed={"amount": 1.5})
    best = optimize.minimize_scalar(lambda k: -by_row(1.5, k).sum(), (0.05, 0.3), tol=1e-10)
    assert held.params == pytest.approx({"amount": 1.5, "k": best.x}, rel=1e-5)
    assert held.table.index.tolist() == ["k"] and np.isnan(held.stderr["amount"])
    assert "amount = 1.5" in held.summary()
    assert irlnx.fit(*GIVEN, learn="k").likelihood_ratios(held)["df"].item() == 1


def test_a_fixed_parameter_of_the_agent_is_set_whether_or_not_it_is_learnt(tmp_path):
    plain = irlnx.fit(*GIVEN[:3], Agent(D.Hyperbolic(0.3)))
    for learn in ([], ["k"]):
        irlnx.save(
            tmp_path / "file", irlnx.fit(*GIVEN, learn=learn, fixed={"k": 0.3}), overwrite=True
        )
        held = irlnx.load(tmp_path / "file")
        assert held.params == plain.params | {"k": 0.3} and held.agent.discount.k == 0.3


def test_one_entry_of_a_table_can_be_held():
    gym = irlnx.envs.gym()
    demos = irlnx.simulate(0, gym.mdp, gym.reward, AGENT, 300)
    fixed = {"reward[s0, home]": 2.0}
    result = irlnx.fit(gym.mdp, demos, rewards.Tabular(), AGENT, fixed=fixed, penalty=0.1)
    assert result.reward[0, gym.mdp.actions.get_loc("home")] == 2.0
    assert "reward[s0, home]" not in result.table.index


def test_a_population_holds_a_median_a_spread_a_class_or_the_shares():
    for fixed in ({"k": 0.2}, {"spread(k)": 0.1}):
        result = irlnx.fit_population(*GIVEN, learn="k", varying="k", fixed=fixed)
        assert result.params | fixed == result.params and len(result.table) == 2
        free = np.array([name not in fixed for name in result.params])
        at = np.array(list(result.params.values()))
        assert result.log_likelihood == pytest.approx(marginal(*at), abs=0.02)
        assert_allclose(optimize.approx_fprime(at, lambda x: marginal(*x))[free], 0, atol=0.1)
    fixed = {"k[a]": 0.4, "share[a]": 0.25}
    result = irlnx.fit_population(*GIVEN[:3], {"a": AGENT, "b": AGENT}, learn="k", fixed=fixed)
    assert result.table.index.tolist() == ["amount", "k[b]"]
    totals = [
        by_row(result.params["amount"], k).reshape(N, -1).sum(1)
        for k in (0.4, result.params["k[b]"])
    ]
    assert result.log_likelihood == pytest.approx(
        special.logsumexp(totals, 0, [[0.25], [0.75]]).sum()
    )


@pytest.mark.parametrize(
    "how", [{"varying": "k"}, {"covariates": {"k": "age"}, "subjects": PEOPLE}]
)
def test_a_population_has_its_penalty(how, x64):
    problem = irlnx.Problem(*GIVEN, learn="k", penalty=30.0, **how)
    result = problem.fit()
    assert problem.log_likelihood(result.params) == pytest.approx(result.log_likelihood, abs=0.02)
    slope = jax.grad(problem.log_likelihood)(result.params)["amount"]
    assert slope == pytest.approx(30 * result.params["amount"], rel=2e-3)
    assert f"{15 * result.params['amount'] ** 2:.3f}, which is not in" in result.summary()


def test_a_population_in_two_worlds_is_that_in_one():
    halves = [
        irlnx.read_choices(x, amounts=[1, "x"], delays=[0, "t"], choice="waits")
        for x in (ROWS[ROWS.t < 9], ROWS[ROWS.t >= 9][::-1])
    ]
    columns = [[x.mdp, x.demos, rewards.Linear(x.features, x.names)] for x in halves]
    how = {"learn": "k", "varying": "k", "covariates": {"k": "age"}, "subjects": PEOPLE}
    apart = irlnx.fit_population(*map(list, zip(*columns, strict=True)), AGENT, **how)
    pd.testing.assert_frame_equal(apart.table, irlnx.fit_population(*GIVEN, **how).table, rtol=2e-3)
    assert [x.mdp for x in apart.sets] == [x.mdp for x in halves]


def test_worlds_of_like_shape_are_traced_once(x64):
    tasks = [
        irlnx.MDP.from_dense(np.random.default_rng(i).dirichlet(np.ones(4), (4, 2)), horizon=3)
        for i in range(6)
    ]
    features, agent = RNG.normal(size=(4, 2, 2)), AGENT.replace(backup="soft")
    demos = [irlnx.simulate(0, mdp, features @ [1, -1], agent, 200) for mdp in tasks]
    results = irlnx.fit_shared(tasks, demos, rewards.Linear(features), [agent] * 6, learn="k")
    each = [irlnx.log_likelihood(x.mdp, x.reward, x.agent, x.demos) for x in results]
    assert results[0].log_likelihood == pytest.approx(sum(each))
    terms, calls = irlnx.Problem(tasks, demos, rewards.Linear(features), agent)._study.terms, []
    assert map_alike(lambda _, n: calls.append(n) or 2 * n, terms, np.arange(6.0)) == [
        0,
        2,
        4,
        6,
        8,
        10,
    ]
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fixed": {"amuont": 1}}, "fixed= 'amuont'. Did you mean 'amount'"),
        ({"fixed": {"k": -1}}, "k is -1"),
        ({"fixed": {"k": 0.1, "amount": 1}}, "nothing to fit"),
        ({"fixed": {"spread(k)": -1}, "varying": "k"}, "a number from 0"),
        ({"fixed": {"k": 1}, "covariates": {"k": "age"}, "subjects": PEOPLE}, "held by itself"),
        ({"batch_size": 10, "varying": "k"}, "all of a subject's together"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(InputError, match=message):
        irlnx.Problem(*GIVEN, learn="k", **options)


def test_parameters_and_positions_are_checked():
    problem = irlnx.Problem(*GIVEN, learn="k")
    for call, message in [
        (lambda: problem.log_likelihood({"k": 0.1}), "no value for 'amount'"),
        (lambda: problem.log_likelihood(problem.start), "must be a dict"),
        (lambda: problem.log_density(np.zeros(3)), r"shape \(2,\)"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_a_prior_for_a_share_is_not_taken_for_one_of_its_log_odds():
    beta = pytest.importorskip("numpyro.distributions").Beta(2, 2)
    with pytest.raises(InputError, match="share:Intercept"):
        irlnx.posterior(0, *GIVEN[:3], {"a": AGENT, "b": AGENT}, learn="k", priors={"share": beta})


def test_a_likelihood_ratio_allows_for_what_the_sandwich_does():
    wrong = *GIVEN[:3], Agent(D.Exponential(0.9))
    plain, robust = (
        irlnx.fit(*wrong, learn="gamma", covariance=x) for x in ("hessian", "sandwich")
    )
    test = robust.likelihood_ratios(irlnx.fit(*wrong, covariance="sandwich"))
    expected = (robust.stderr["gamma"] / plain.stderr["gamma"]) ** 2
    assert test["design_effect"].item() == pytest.approx(expected) and abs(expected - 1) > 1e-3


def test_a_tables_reward_is_read_by_its_labels_and_must_have_its_shape():
    gym = irlnx.envs.gym()
    demos = irlnx.simulate(0, gym.mdp, gym.reward, AGENT, 100)
    problem = irlnx.Problem(gym.mdp, demos, rewards.Tabular(), AGENT)
    reward = np.random.default_rng(0).normal(size=gym.reward.shape)
    backwards = pd.DataFrame(reward, gym.mdp.states, gym.mdp.actions).iloc[::-1, ::-1]
    expected = irlnx.log_likelihood(gym.mdp, reward, AGENT, demos)
    assert_allclose(problem.log_likelihood({"reward": backwards}), expected, rtol=1e-5)
    with pytest.raises(InputError, match="with the shape"):
        problem.log_likelihood({"reward": reward.ravel()})


@pytest.mark.parametrize("held", ["k", "amount"])
def test_what_is_fixed_cannot_be_given_another_value(held):
    params = {"amount": 1.5, "k": 0.2}
    problem = irlnx.Problem(*GIVEN, learn="k", fixed={held: params[held]})
    assert problem.log_likelihood(params) == pytest.approx(by_row(1.5, 0.2).sum(), rel=1e-5)
    with pytest.raises(InputError, match="fixed= holds it"):
        problem.log_likelihood(params | {held: 0.3})


def test_the_jacobian_has_the_units_of_a_weight(x64):
    problem = irlnx.Problem(*GIVEN, positive=[])
    slope = jax.grad(lambda x: problem.params(x)["amount"])(np.ones(1)).item()
    gap = problem.log_density(np.ones(1)) - problem.log_density(np.ones(1), jacobian=False)
    assert gap == pytest.approx(np.log(slope)) and abs(gap) > 0.1


def test_generators_of_names_reach_every_class_and_a_spread_has_no_sign():
    classes = {"a": AGENT, "b": AGENT}
    problem = irlnx.Problem(*GIVEN[:3], classes, learn=iter(["k"]), varying=iter(["amount"]))
    assert {"k[a]", "k[b]", "spread(amount)"} <= set(problem.names)
    problem = irlnx.Problem(*GIVEN, learn="k", varying="k")
    assert np.isnan(problem.log_likelihood({"amount": 1.5, "k": 0.2, "spread(k)": -0.5}))
    with pytest.raises(InputError, match="Pass a list of names"):
        irlnx.Problem(*GIVEN, learn={"a": ["k"]})
    with pytest.raises(InputError, match="Did you mean 'beta'"):
        irlnx.compare(*GIVEN[:3], {"mixed": classes}, learn={"mixed": ["betta"]})


def test_a_candidate_holds_its_own_values_and_everyones():
    result = irlnx.compare(
        *GIVEN[:3],
        {"one": AGENT, "two": {"a": AGENT, "b": AGENT}},
        learn="k",
        folds=None,
        fixed={"amount": 1.5},
        populations={"two": {"fixed": {"k[a]": 0.4}}},
    )
    two = result.fits["two"]
    assert two.params["amount"] == 1.5 and two.params["k[a]"] == 0.4
    assert two.subjects["k"].between(two.params["k[b]"], 0.4).all()


def test_a_population_that_fails_goes_last_in_a_comparison(monkeypatch):
    def fail(*_, **__):
        raise irlnx.ConvergenceError("It has no answer.")

    monkeypatch.setattr("irlnx.fitting.problem.estimate_population", fail)
    agents = {"two": {"a": AGENT, "b": AGENT}, "one": AGENT}
    with pytest.warns(irlnx.ConvergenceWarning, match="'two' did not converge at all"):
        result = irlnx.compare(*GIVEN[:3], agents, learn="k", folds=2)
    assert result.table["converged"].to_dict() == {"one": True, "two": False}
    assert result.best == "one" and list(result.fits) == ["one"]


def test_a_table_counts_the_subjects_of_every_set():
    sets = [DATA.demos[:600], DATA.demos[600:]]
    result = irlnx.fit(DATA.mdp, sets, *GIVEN[2:], learn="k")
    assert irlnx.side_by_side({"both": result}).statistics.loc["Subjects"].item() == "30"
