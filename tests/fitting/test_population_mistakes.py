"""Tables and requests that a population's fit must get right, or refuse."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import irlnx
from irlnx import Agent, InputError, discounts, plots, rewards
from irlnx.likelihood.population import cells
from irlnx.results.display import true_values
from tests.datasets.test_choices import GUESS, arguments, read
from tests.fitting.test_populations import N, simulated

ROWS = simulated(lambda x: -4 + 0.04 * x.age + 0.5 * x.z)
DATA, PEOPLE = read(ROWS), ROWS.groupby("subject")[["age", "group"]].first()


def fitted(formula="age", people=PEOPLE, **more):
    return irlnx.fit_population(
        *arguments(DATA), learn="k", covariates={"k": formula}, subjects=people, **more
    )


@pytest.fixture(scope="module")
def by_age():
    return fitted()


def test_subjects_are_found_in_any_column_unless_two_could_be_them(by_age):
    people = PEOPLE.rename_axis("id").reset_index().sort_values("age")[["age", "id"]]
    assert fitted(people=people.set_axis(range(100, 100 + N))).params == by_age.params
    with pytest.raises(InputError, match="'id' and the index could both"):
        fitted(people=people.set_axis(range(1, N + 1)))
    with pytest.raises(InputError, match="'id' and the column 'session' could both"):
        fitted(people=people.assign(session=range(1, N + 1)))


def test_an_intercept_far_from_the_subjects_is_right_and_noted(by_age):
    found = fitted("born", PEOPLE.assign(born=3000 - PEOPLE.age))
    expected = np.log(by_age.params["k"]) + 3000 * by_age.params["k:age"]
    assert 60 < expected == pytest.approx(np.log(found.params["k"]), rel=1e-4)
    assert "Centre them" in found.summary() and "Centre them" not in by_age.summary()
    assert np.isnan(fitted("born", PEOPLE.assign(born=1e5 - PEOPLE.age)).params["k"])


def test_tests_allow_for_clusters_by_default(by_age):
    plain = fitted(covariance="hessian")
    test, unadjusted = (x.likelihood_ratios().iloc[0] for x in (by_age, plain))
    assert unadjusted.p == pytest.approx(stats.chi2.sf(test.statistic, 1))
    adjusted = test.statistic * (plain.stderr["k:age"] / by_age.stderr["k:age"]) ** 2
    assert stats.f.sf(adjusted, 1, N - 1) <= test.p <= stats.f.sf(adjusted, 1, N / 4)
    table = irlnx.side_by_side({"plain": plain, "robust": by_age})
    assert "They are: hessian for plain; cluster for robust." in table.notes


def test_requests_with_no_answer_are_refused(by_age):
    with pytest.raises(InputError, match="by_covariates"):
        by_age.contrast({"k": 1, "k:age": 10})
    with pytest.warns(irlnx.ConvergenceWarning):
        unfinished = irlnx.fit(*arguments(DATA), learn="k", max_steps=1, search=False)
    with pytest.raises(InputError, match="simpler did not converge"):
        by_age.likelihood_ratios(unfinished)
    with pytest.raises(InputError, match="number of days"):
        fitted("day", PEOPLE.assign(day=pd.date_range("2020", periods=N)))
    with pytest.raises(InputError, match="cannot be used"):
        fitted("C(group, contr.treatment('z'))")
    with pytest.raises(InputError, match="takes a FitResult, not a DataFrame"):
        plots.choices(by_age.table)


def test_bands_of_a_covariate_are_saved_in_order(tmp_path):
    bands = pd.cut(PEOPLE.age, [0, 35, 50, 99])
    named = bands.cat.rename_categories(["young", "middle", "old"])
    for i, column in enumerate((bands, named)):
        found = fitted("band", PEOPLE.assign(band=column))
        irlnx.save(tmp_path / str(i), found)
        pd.testing.assert_frame_equal(
            irlnx.load(tmp_path / str(i)).by_covariates("k"), found.by_covariates("k")
        )


@pytest.mark.parametrize("varying", [[], ["amount"]])
def test_shares_that_a_covariate_separates_are_unbounded(varying):
    rows = simulated(lambda x: np.where(x.group == "a", -5, -1) + 0 * x.age, each=60)
    people = rows.groupby("subject").first().assign(odd=lambda x: x.group == "a")
    found = irlnx.fit_population(
        *arguments(read(rows), {"low": GUESS, "high": GUESS}),
        learn="k",
        varying=varying,
        covariates={"share": "odd"},
        subjects=people,
    )
    assert found.table.status.filter(like="odd").item() in ("unbounded", "not identified")


def test_chunks_may_give_empty_arrays():
    assert cells.in_chunks(lambda x: x[:0], jnp.ones((5, 2)), 2).shape == (5, 0)


def test_unused_columns_may_hold_anything_and_labels_may_be_spelt_out():
    labels = np.where(ROWS.chose, "Larger later", "Smaller-sooner")
    found = read(ROWS.assign(keys=[[1, 2]] * len(ROWS), chose=labels))
    assert np.array_equal(found.demos.counts(), DATA.demos.counts())


def test_the_truth_is_shown_at_the_fits_inverse_temperature():
    task = irlnx.envs.random_acyclic(0)
    agent = Agent(discounts.Hyperbolic(1.0))
    demos = irlnx.simulate(0, task.mdp, task.reward, agent.replace(beta=3.0), 100)
    found = irlnx.fit(task.mdp, demos, rewards.Linear(task.features, task.names), agent)
    for name, weight in task.weights.items():
        assert true_values(found._finding.study)[name] == pytest.approx(3 * weight)


def test_someone_who_never_waits_is_not_called_patient(tmp_path):
    rows = ROWS[ROWS.subject.isin([3, 4])]
    data = read(rows.assign(chose=rows.chose * (rows.subject == 3)))
    free = irlnx.fit_many(*arguments(data), learn="k", positive=[])
    bound = irlnx.fit_many(*arguments(data), learn="k")
    assert free[4].params["amount"] < 0
    assert bound[3].params == pytest.approx(free[3].params, rel=1e-4)
    assert bound[4].params["amount"] > 0 and bound[4].params["k"] > 5 * bound[3].params["k"]
    irlnx.save(tmp_path / "fits", bound)
    assert irlnx.load(tmp_path / "fits")[3].intervals("profile").low["amount"] > 0


def test_models_that_are_not_nested_and_idle_keywords_are_refused(by_age):
    other = irlnx.fit(*arguments(DATA, Agent(discounts.Exponential(0.9))), learn="gamma")
    with pytest.raises(InputError, match="no 'gamma'"):
        by_age.likelihood_ratios(other)
    with pytest.raises(InputError, match="subjects= does nothing"):
        irlnx.fit_population(*arguments(DATA), learn="k", subjects=PEOPLE)
    with pytest.raises(InputError, match="labels="):
        irlnx.side_by_side({"a": other}, labels={"gama": "delta"})


def test_a_factor_near_one_keeps_its_digits():
    hours = read(ROWS.assign(t1=ROWS.t1 * 1000, t2=ROWS.t2 * 1000))
    found = irlnx.fit(*arguments(hours, Agent(discounts.Exponential(0.999))), learn="gamma")
    shown = irlnx.side_by_side({"a": found}).estimates.a["gamma"]
    assert abs(float(shown) - found.params["gamma"]) < found.stderr["gamma"] < 1e-5


def test_a_counterfactual_does_not_take_a_bound_as_known():
    task, agent = (
        irlnx.envs.random_acyclic(0),
        Agent(discounts.QuasiHyperbolic(1.0, 0.9), backup="soft"),
    )
    fits = (
        irlnx.fit(
            task.mdp,
            irlnx.simulate(seed, task.mdp, task.reward, agent, 300),
            rewards.Linear(task.features),
            agent,
            learn="present_bias",
        )
        for seed in range(20)
    )
    found = next(x for x in fits if x.table.status["present_bias"] == "at bound")
    gain = found.welfare(params={"present_bias": 1.0}).iloc[-1]
    assert gain.high > gain.low
    with pytest.warns(UserWarning, match="too narrow"):
        found.welfare(intervals="wald")


def test_a_refit_moves_a_weight_that_is_far_from_its_scale(data):
    found = irlnx.datasets.delay_choices(folder=data)
    given, formula = arguments(found, kind=rewards.Power), {"k": "C(Condition)"}
    split = irlnx.fit_population(*given, learn="k", covariates=formula, subjects=found.table)
    pooled = irlnx.fit(*given, learn="k").log_likelihood
    assert split.likelihood_ratios().log_likelihood.item() == pytest.approx(pooled, abs=1e-3)
