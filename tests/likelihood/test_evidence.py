"""A kind of evidence from outside the package gets errors, a population and a posterior."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import irlnx
from irlnx import Agent, InputError, discounts, rewards


class Wages(irlnx.Evidence):
    """A worker's log wage is the reward of working, plus normal noise."""

    def unknowns(self, mdp):
        return {"sigma": rewards.Unknown(1.0, low=0.0)}

    def log_probability(self, row, model):
        mean = model.params["base"] + model.params["skill"] * row["x"]
        return norm.logpdf(row["wage"], mean, model.params["sigma"])


RNG, PEOPLE, YEARS = np.random.default_rng(0), 40, 10
X = np.linspace(-2, 2, 8)
ROWS = pd.DataFrame({"subject": np.arange(PEOPLE).repeat(YEARS), "state": RNG.integers(0, 8, 400)})
OFFERS = 0.3 + RNG.normal(0, 0.5, PEOPLE)[ROWS.subject] + 0.8 * X[ROWS.state]
ROWS = ROWS.assign(
    episode=ROWS.index,
    x=X[ROWS.state],
    action=(1.5 * OFFERS + RNG.logistic(size=400) > 0).astype(int),
    wage=OFFERS + RNG.normal(0, 0.4, 400),
)
MOVES = pd.DataFrame({"state": np.arange(8).repeat(2), "action": [0, 1] * 8, "next_state": 8})
MDP = irlnx.MDP.from_table(MOVES, terminal=[8])
FEATURES = np.zeros((9, 2, 2))
FEATURES[:8, 1] = np.column_stack([np.ones(8), X])
MODEL, AGENT = rewards.Linear(FEATURES, ["base", "skill"]), Agent(discounts.Exponential(1.0))
NAMES = ["base", "skill", "sigma", "beta"]


def evidence(rows=ROWS):
    return [irlnx.Demonstrations.from_table(rows, MDP), Wages(rows[rows.action == 1])]


def by_row(base, skill, sigma, beta, xp=np):
    mean, works = base + skill * ROWS.x.to_numpy(), ROWS.action.to_numpy()
    wage = -(((ROWS.wage.to_numpy() - mean) / sigma) ** 2) / 2 - xp.log(sigma * np.sqrt(2 * np.pi))
    return works * wage - xp.logaddexp(0, (1 - 2 * works) * beta * mean)


def by_subject(base, skill, sigma, beta, spread):
    z, weights = np.polynomial.hermite_e.hermegauss(120)
    rows = by_row(base + spread * z[:, None], skill, sigma, beta)
    totals = rows.reshape(len(z), PEOPLE, YEARS).sum(-1)
    return special.logsumexp(totals, 0, weights[:, None] / weights.sum())


def test_it_takes_under_thirty_lines():
    assert len(inspect.getsource(Wages).splitlines()) < 30


def test_errors_are_those_of_the_joint_likelihood(x64):
    result = irlnx.fit(MDP, evidence(ROWS.drop(columns="subject")), MODEL, AGENT, learn="beta")
    assert list(result.params) == NAMES and (result.table["status"] == "ok").all()
    estimate = np.array(list(result.params.values()))
    assert result.log_likelihood == pytest.approx(by_row(*estimate).sum())
    assert_allclose(jax.grad(lambda v: by_row(*v, xp=jnp).sum())(estimate), 0, atol=1e-4)
    hessian = jax.hessian(lambda v: -by_row(*v, xp=jnp).sum())(estimate)
    assert_allclose(result.covariance, np.linalg.inv(hessian), rtol=1e-5)


def test_a_subjects_choices_and_wages_are_one_cluster(x64):
    result = irlnx.fit(MDP, evidence(), MODEL, AGENT, learn="beta")
    estimate = np.array(list(result.params.values()))
    scores = jax.jacfwd(lambda v: by_row(*v, xp=jnp).reshape(PEOPLE, YEARS).sum(1))(estimate)
    inverse = np.linalg.inv(jax.hessian(lambda v: -by_row(*v, xp=jnp).sum())(estimate))
    sandwich = np.sqrt(np.diag(inverse @ scores.T @ scores @ inverse))
    # The correction for leverage is largest for sigma, on which a few subjects have most to say.
    ratios = result.table["stderr"] / sandwich
    assert np.all((ratios > 1) & (ratios < [1.25, 1.25, 1.5, 1.25]))
    assert result.stderr["base"] > 1.5 * np.sqrt(inverse[0, 0]) and "(40 clusters)" in str(result)


@pytest.fixture(scope="module")
def population():
    return irlnx.fit_population(MDP, evidence(), MODEL, AGENT, learn="beta", varying="base")


def test_a_population_shares_each_subjects_draw_between_the_two(population):
    best = optimize.minimize(
        lambda v: -by_subject(*v).sum(),
        [0.3, 0.8, 0.4, 1.5, 0.5],
        method="Nelder-Mead",
        options={"xatol": 1e-6, "fatol": 1e-8, "maxiter": 3000},
    )
    assert population.log_likelihood == pytest.approx(-best.fun, abs=0.02)
    assert_allclose([population.params[x] for x in (*NAMES, "spread(base)")], best.x, atol=5e-3)
    assert (population.table["status"] == "ok").all()


def test_a_posterior_agrees_with_the_population(population, tmp_path):
    pytest.importorskip("numpyro")
    given = MDP, evidence(), MODEL, AGENT
    found = irlnx.posterior(
        0, *given, learn="beta", varying="base", draws=500, warmup=200, chains=2
    )
    table = population.table
    assert (abs(found.table["estimate"] - table["estimate"]) < 0.6 * table["stderr"]).all()
    assert_allclose(found.table["stderr"][table.index], table["stderr"], rtol=0.35)
    assert np.corrcoef(found.subjects["base"], population.subjects["base"])[0, 1] > 0.99
    irlnx.save(tmp_path / "file", found)
    assert irlnx.load(tmp_path / "file", own=given[1][1:]).params == found.params
    with pytest.raises(InputError, match="another table of evidence"):
        irlnx.load(tmp_path / "file", own=[Wages(ROWS)])


def test_evidence_alone_and_in_a_comparison():
    rows = ROWS[ROWS.action == 1].drop(columns="subject")
    result, line = irlnx.fit(MDP, Wages(rows), MODEL, AGENT), stats.linregress(rows.x, rows.wage)
    assert_allclose(
        [result.params["base"], result.params["skill"]], [line.intercept, line.slope], 1e-6
    )
    agents = {"right": AGENT.replace(beta=1.5), "random": AGENT.replace(beta=0.01)}
    assert irlnx.compare(MDP, evidence(), MODEL, agents).best == "right"


@pytest.mark.parametrize(
    ("function", "rows", "message"),
    [
        (None, ROWS.assign(wage=ROWS.wage.mask(ROWS.index == 7)), "is nan for row 7"),
        (None, ROWS.rename(columns={"wage": "wages"}), "column of numbers 'wage'. Did you mean"),
        (None, ROWS.assign(subject=ROWS.subject.mask(ROWS.index == 3)), "Row 3 has no subject"),
        (lambda row, model: model.params["bias"], ROWS, r"only the parameters \['base'"),
        (lambda row, model: np.log(model.params["sigma"]), ROWS, "Compute with jax.numpy"),
        (lambda row, model: model.reward[0], ROWS, r"shape \(2,\) for a row"),
    ],
)
def test_mistakes_are_named(function, rows, message):
    kind = (
        Wages
        if function is None
        else type("Other", (Wages,), {"log_probability": lambda _, *x: function(*x)})
    )
    with pytest.raises(InputError, match=message):
        irlnx.fit(MDP, kind(rows), MODEL, AGENT)


def test_evidence_reads_a_parameter_of_the_agent_that_is_held():
    class Sharpness(irlnx.Evidence):
        def log_probability(self, row, model):
            return norm.logpdf(row["seen"], model.params["beta"] * model.params["base"])

    problem = irlnx.Problem(MDP, Sharpness({"seen": [1.0]}), MODEL, AGENT, fixed={"beta": 2.0})
    assert problem.log_likelihood({"base": 3.0, "skill": 0}) == pytest.approx(stats.norm.logpdf(5))


def test_observations_that_were_put_in_a_penalty_are_sent_here():
    def wages(params):
        return jnp.sum((ROWS.wage.to_numpy() - params["base"]) ** 2)

    result = irlnx.fit(MDP, evidence()[0], MODEL, AGENT, learn="beta", penalty=wages, search=False)
    assert any("write them as an irlnx.Evidence" in note for note in result.notes)


class Ratings(irlnx.Evidence):
    """A person's rating of their own keenness, whose slope shows only because people differ."""

    def unknowns(self, mdp):
        return {"level": rewards.Unknown(0.0), "slope": rewards.Unknown(1.0)}

    def log_probability(self, row, model):
        mean = model.params["level"] + model.params["slope"] * model.params["base"]
        return norm.logpdf(row["rating"], mean, 0.1)


def test_evidence_that_only_the_differences_between_subjects_identify():
    rng = np.random.default_rng(1)
    bases, rows = rng.normal(2, 1, PEOPLE), ROWS.copy()
    rows["action"] = (bases[rows.subject] + 2 * rows.x + rng.logistic(size=400) > 0).astype(int)
    rated = Ratings({"subject": range(PEOPLE), "rating": 2 * bases + rng.normal(0, 0.1, PEOPLE)})
    given = MDP, [irlnx.Demonstrations.from_table(rows, MDP), rated], MODEL, AGENT
    robust, plain = (
        irlnx.fit_population(*given, varying="base", covariance=x) for x in ("auto", "hessian")
    )
    assert (robust.table["status"] == "ok").all()
    assert_allclose(robust.table["stderr"], plain.table["stderr"], rtol=0.5)
    assert abs(robust.params["slope"] - 2) < 3 * robust.stderr["slope"]
    assert irlnx.side_by_side({"x": robust}).statistics.loc["Decisions"].item() == "400"
    confounded = irlnx.fit_population(*given, varying="base", learn="beta")
    assert confounded.table.loc["beta", "status"] == "not identified"
