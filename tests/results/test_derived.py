"""A derived quantity is a mean over a population's people, and over a posterior's draws."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import special

import irlnx
from irlnx import Agent, InputError, rewards
from irlnx import discounts as D

# One first takes 0 and leaves, or enters. Inside one resists and gets 4 later, or takes 2 at once.
MOVES = [
    ("out", "leave", "end"),
    ("out", "enter", "in"),
    ("in", "give in", "end"),
    ("in", "resist", "paid"),
    ("paid", "collect", "end"),
]
MDP = irlnx.MDP.from_table(
    pd.DataFrame(MOVES, columns=["state", "action", "next_state"]), terminal=["end"], initial="out"
)
PAYS = np.zeros(MDP.available.shape)
for (state, action), x in {
    ("out", "leave"): 1,
    ("in", "give in"): 2,
    ("paid", "collect"): 4,
}.items():
    PAYS[MDP.states.get_loc(state), MDP.actions.get_loc(action)] = x
MODEL, REMOVED = rewards.Linear(PAYS[..., None], ["money"]), [("in", "give in")]
AGENT = Agent(D.QuasiHyperbolic(0.6, 1.0), backup="boltzmann")
PEOPLE = pd.DataFrame({"old": np.arange(60) % 3 == 0, "age": np.linspace(-1, 1, 60)})


def simulated(biases):
    tables = [
        irlnx.simulate(i, MDP, PAYS, AGENT.replace(discount=D.QuasiHyperbolic(x, 1.0)), 60)
        .to_frame()
        .assign(subject=i)
        for i, x in enumerate(biases)
    ]
    return irlnx.Demonstrations.from_table(pd.concat(tables), MDP)


DEMOS = simulated(special.expit(PEOPLE.old + np.random.default_rng(0).normal(0, 0.8, 60)))
GIVEN = MDP, DEMOS, MODEL, AGENT


def resists(money, bias):
    return special.expit(money * (4 * bias - 2))


def commitment(money, bias):
    """Return what the first self would pay, in money, to be unable to give in."""

    def value(entering):
        enters = special.expit(money * (entering - 1))
        return enters * entering + 1 - enters

    return value(4 * bias) - value(bias * (2 + 2 * resists(money, bias)))


def mean_over_people(function, params, covariate):
    z = np.linspace(-6, 6, 41)[:, None]
    centres = (
        special.logit(params["present_bias"])
        + params[f"present_bias:{covariate}"] * PEOPLE[covariate].to_numpy()
    )
    biases = special.expit(centres + params["spread(present_bias)"] * z)
    return special.softmax(-(z[:, 0] ** 2) / 2) @ function(params["money"], biases).mean(1)


def paid(result, **options):
    return result.willingness_to_pay(REMOVED, money="money", **options).loc["willingness to pay"]


@pytest.mark.parametrize("covariate", ["old", "age"])
def test_what_a_commitment_is_worth_to_a_population(covariate):
    how = {"varying": "present_bias", "covariates": {"present_bias": covariate}}
    result = irlnx.fit_population(
        *GIVEN, learn="present_bias", subjects=PEOPLE.astype(float), **how
    )
    found = paid(result)
    assert found["estimate"] == pytest.approx(
        mean_over_people(commitment, result.params, covariate), rel=1e-4
    )
    for_the_median = commitment(result.params["money"], result.agent.discount.present_bias)
    assert abs(found["estimate"] / for_the_median - 1) > 0.05
    table = result.what_if().set_index("action")["probability"]
    assert table["resist"] == pytest.approx(
        mean_over_people(resists, result.params, covariate), rel=1e-4
    )
    draws = np.random.default_rng(0).multivariate_normal(
        result.table["estimate"], result.covariance, 2000
    )
    values = [
        mean_over_people(commitment, dict(zip(result.table.index, x, strict=True)), covariate)
        for x in draws
    ]
    assert_allclose(
        found[["low", "high"]], np.quantile(values, [0.025, 0.975]), atol=0.4 * np.std(values)
    )
    everyone = result.what_if(params={"present_bias": 1.0}).set_index("action")["probability"]
    assert everyone["resist"] == pytest.approx(resists(result.params["money"], 1.0))


def test_classes_of_other_stances_are_averaged_by_their_shares():
    agents = {"firm": AGENT.replace(stance="resolute"), "torn": AGENT}
    mixed = simulated([0.3] * 20 + [0.9] * 10)
    result = irlnx.fit_population(
        MDP, mixed, MODEL, agents, learn="present_bias", fixed={"present_bias[firm]": 0.9}
    )
    money, bias = result.params["money"], result.params["present_bias[torn]"]
    table = result.what_if(params={"present_bias[torn]": 0.5}).set_index(["time", "action"])
    expected = result.shares @ [resists(money, 1.0), resists(money, 0.5)]
    assert table["probability"][1, "resist"] == pytest.approx(expected)
    assert table["visits"][0].sum() == pytest.approx(1)
    found = result.derive(lambda model: model.agent.discount.present_bias, intervals=False)
    assert found["estimate"].item() == pytest.approx(result.shares @ [0.9, bias])
    with pytest.raises(InputError, match=r"See \.agents"):
        result.agent  # noqa: B018


def test_a_posterior_derives_from_every_draw():
    pytest.importorskip("numpyro")
    result = irlnx.posterior(0, *GIVEN, learn="present_bias", draws=300, warmup=200, chains=2)
    values = commitment(result.draws["money"], result.draws["present_bias"])
    assert_allclose(
        paid(result), [values.mean(), *np.quantile(values, [0.025, 0.975], method="hazen")]
    )
    assert_allclose(
        result.discount_band(1).loc[1],
        result.intervals().loc["present_bias"][:3].astype(float),
        rtol=1e-3,
    )
    assert ("effective sample size" in " ".join(result.notes)) == (result.table["ess"].min() < 100)
    assert "posterior means" in str(irlnx.side_by_side({"bayes": result, "ml": irlnx.fit(*GIVEN)}))
    for call, message in [
        (lambda: result.intervals("wald"), "percentiles"),
        (result.bootstrap, "is a sample"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_a_posterior_of_classes_agrees_with_their_fit():
    pytest.importorskip("numpyro")
    given = MDP, simulated([0.3] * 20 + [0.8] * 10), MODEL, {"torn": AGENT, "calm": AGENT}
    how = {"learn": "present_bias", "fixed": {"money": 1.0}}  # Its posterior is far from normal.
    fit = irlnx.fit_population(*given, covariance="hessian", **how)
    result = irlnx.posterior(0, *given, draws=400, warmup=200, chains=2, **how)
    assert (abs(result.table["estimate"] - fit.table["estimate"]) < 0.4 * fit.table["stderr"]).all()
    assert_allclose(result.table["stderr"], fit.table["stderr"], rtol=0.25)
    assert result.subjects["class"].tolist() == ["torn"] * 20 + ["calm"] * 10


def test_derive_gives_a_parameter_its_own_interval():
    result = irlnx.fit(*GIVEN, learn="present_bias")
    found = result.derive(
        lambda x: {"bias": x.params["present_bias"], "d": x.agent.discount(jnp.arange(2))}
    )
    assert found.index.tolist() == ["bias", "d[0]", "d[1]"]
    own = result.intervals().loc["present_bias", list(found)].astype(float)
    assert_allclose(found.loc["bias"], own, atol=0.15 * result.stderr["present_bias"])
    with pytest.raises(InputError, match=r"compute with jax\.numpy"):
        result.derive(lambda x: np.log(x.params["money"]))
    with pytest.raises(InputError, match=r"model\.params has"):
        result.derive(lambda x: x.params["mony"])
    listed = result.derive(lambda x: [x.params["gamma"], x.params["beta"]], intervals=False)
    assert listed["estimate"].tolist() == [1, 1]
    for side in (-1, 1):
        centre = result.params["money"] - side * result.stderr["money"] / 100
        with pytest.raises(irlnx.ConvergenceError, match="is NaN at some"):
            result.derive(lambda x, a=side, b=centre: jnp.log(a * (x.params["money"] - b)))


def test_money_whose_weight_is_normal_has_no_mean():
    result = irlnx.fit_population(*GIVEN, varying="money")
    with pytest.raises(InputError, match=r"positive=\['money'\]"):
        paid(result)
    result = irlnx.fit_population(*GIVEN, varying="money", positive="money")
    assert np.isfinite(paid(result)).all()


def test_a_populations_profile_and_bootstrap_agree_with_its_errors():
    how = {"covariates": {"present_bias": "age"}, "subjects": PEOPLE, "covariance": "cluster"}
    given = MDP, simulated(special.expit(0.3 + 0.5 * PEOPLE.age)), MODEL, AGENT
    result = irlnx.fit_population(*given, learn="present_bias", **how)
    wald, stderr = result.intervals("wald")[["low", "high"]], result.table[["stderr"]].to_numpy()
    assert (abs(result.intervals("profile")[["low", "high"]] - wald) < 0.6 * stderr).all(axis=None)
    assert (
        abs(result.intervals("bootstrap", draws=100)[["low", "high"]] - wald) < 0.8 * stderr
    ).all(axis=None)
    without = result.profile("present_bias:age", [0.0]).item()
    assert without == pytest.approx(irlnx.fit(*given, learn="present_bias").log_likelihood)


def test_sampled_welfare_has_the_noise_that_the_estimated_table_gives_it():
    """With a one-hot basis the two worlds are one, so their intervals must be alike."""
    rng = np.random.default_rng(0)
    truth, features = (
        irlnx.MDP.from_dense(rng.dirichlet(np.ones(4), (4, 2)), horizon=4),
        rng.normal(size=(4, 2, 2)),
    )
    agent = Agent(D.Exponential(0.9), backup="soft")
    rows = irlnx.simulate(0, truth, features @ [1, -1], agent, 400).to_frame()
    table = irlnx.estimate_world(rows, horizon=4, terminal=[])
    world = irlnx.SampledWorld.from_table(
        rows, ["state"], terminal=False, horizon=4, basis="one_hot"
    )
    by_table = irlnx.fit(
        table.mdp, table.demos, rewards.Linear(features), agent, fixed={"w1": -1}
    ).welfare()
    model = rewards.Linear(lambda obs: features[obs[:, 0].astype(int)])
    by_samples = irlnx.fit(world, world.demos, model, agent, fixed={"w1": -1}).welfare()
    assert_allclose(by_samples, by_table, atol=0.08 * (by_table["high"] - by_table["low"]).item())


@pytest.fixture(scope="module")
def two_kinds():
    """A fit to people of whom half would resist, and half would give in and so seldom enter."""
    demos = simulated([0.95, 0.05] * 20)
    classes = {"weak": AGENT, "strong": AGENT}
    return irlnx.fit_population(MDP, demos, MODEL, classes, learn=["present_bias"])


def test_a_rate_among_those_who_remain_is_a_ratio_of_means(two_kinds):
    inside, resist = MDP.states.get_loc("in"), MDP.actions.get_loc("resist")

    def visits(model):
        policy = irlnx.policy(model.mdp, model.reward, model.agent)
        return irlnx.occupancy(model.mdp, policy).sum(0)[inside]

    found = two_kinds.derive(visits, then=lambda x: x[resist] / x.sum()).iloc[0]
    counts = np.asarray(two_kinds.demos.counts())[inside]
    assert_allclose(found["estimate"], counts[resist] / counts.sum(), atol=0.02)
    assert found["low"] < found["estimate"] < found["high"]
    of_everyone = two_kinds.derive(lambda x: visits(x)[resist] / visits(x).sum(), intervals=False)
    assert found["estimate"] - of_everyone["estimate"].item() > 0.1

    changed = {"params": {"present_bias": 0.5}, "intervals": False}
    table = two_kinds.what_if(**changed).set_index(["state", "action"])
    derived = two_kinds.derive(lambda x: visits(x)[resist], **changed)
    assert_allclose(derived["estimate"], table["visits"]["in", "resist"])


def test_the_right_population_looks_right_although_people_select_themselves(two_kinds):
    # The likelihood never uses the world's initial distribution, so it may be left at its default.
    anywhere = irlnx.MDP.from_table(
        MDP.transitions, terminal=["end"], states=MDP.states, actions=MDP.actions
    )
    classes = {"weak": AGENT, "strong": AGENT}
    result = irlnx.fit_population(anywhere, two_kinds.demos, MODEL, classes, learn=["present_bias"])
    dots = irlnx.plots.choices(result, ax=Figure().subplots()).collections[0].get_offsets()
    assert_allclose(*np.transpose(dots), atol=0.03)


@pytest.mark.parametrize(("simpler", "share"), [(1.0, 0.5), (None, 0.5), (0.9, 1.0)])
def test_a_null_at_the_edge_of_the_range_halves_the_p_value(simpler, share):
    demos = irlnx.simulate(0, MDP, PAYS, AGENT.replace(discount=D.QuasiHyperbolic(0.8, 1.0)), 300)
    discount = D.Exponential(1.0) if simpler is None else D.QuasiHyperbolic(simpler, 1.0)
    held = irlnx.fit(MDP, demos, MODEL, AGENT.replace(discount=discount))
    test = irlnx.fit(MDP, demos, MODEL, AGENT, learn=["present_bias"]).likelihood_ratios(held)
    assert 0 < test["statistic"].item() < 50
    assert_allclose(test["p"], share * special.chdtrc(1, test["statistic"]))


def test_a_myopic_null_is_at_an_edge_too():
    agent = AGENT.replace(discount=D.Exponential(0.05))
    demos = irlnx.simulate(0, MDP, PAYS, agent, 3000)
    myopic = irlnx.fit(MDP, demos, MODEL, agent, fixed={"gamma": 0.0})
    test = irlnx.fit(MDP, demos, MODEL, agent, learn=["gamma"]).likelihood_ratios(myopic)
    assert 0 < test["statistic"].item() < 50
    assert_allclose(test["p"], special.chdtrc(1, test["statistic"]) / 2)


def test_then_is_applied_to_each_draw_of_a_posterior():
    demos = irlnx.simulate(0, MDP, PAYS, AGENT, 30)
    result = irlnx.posterior(0, MDP, demos, MODEL, AGENT, draws=300, warmup=200, chains=2)
    found = result.derive(lambda model: model.params["money"], then=np.square)
    assert_allclose(found["estimate"], (result.draws["money"] ** 2).mean())
