"""Populations against marginal likelihoods that are worked out in NumPy."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse, special, stats

import irlnx
from irlnx import Agent, InputError, discounts, rewards
from irlnx.likelihood.population.quadrature import Rule
from tests.datasets.test_choices import GUESS, arguments, read, trials

N = 40

PLAIN = {"covariance": "hessian", "positive": []}
"""Under these the errors are the inverse Hessian, and the weight of money has no log scale."""


def chances(rows, weight, k):
    """The log-probability of each choice. The parameters may have leading axes."""
    x1, t1, x2, t2, chose = (rows[x].to_numpy() for x in ("x1", "t1", "x2", "t2", "chose"))
    return special.log_expit(weight * (x2 / (1 + k * t2) - x1 / (1 + k * t1)) * (2 * chose - 1))


def totals(rows, logs):
    return logs @ (rows.subject.to_numpy()[:, None] == np.arange(1, N + 1))


def simulated(log_k, weight=0.6, each=30, seed=0):
    """Subjects have unequal numbers of trials. `log_k` is a function of the rows."""
    rows, rng = trials(N, each, seed), np.random.default_rng(seed + 1)
    rows["age"] = rng.integers(20, 70, N)[rows.subject - 1]
    rows["group"] = np.array(["a", "b", "c"])[rows.subject % 3]
    rows["tired"], rows["z"] = rng.random(len(rows)), rng.normal(size=N)[rows.subject - 1]
    later = np.exp(chances(rows.assign(chose=1), weight, np.exp(log_k(rows).to_numpy())))
    rows["chose"] = (rng.random(len(rows)) < later) * 1
    return rows[(rows.subject > 2) | (rows.index % 5 == 0)]


def assert_is_the_maximum(found, log_likelihood, vector, errors, tolerance=1e-5):
    """`vector` is the fit in the oracle's terms, and `errors` the standard errors of that."""
    assert found.converged
    assert log_likelihood(vector) == pytest.approx(found.log_likelihood, abs=tolerance)
    moves = np.diag(errors) / 50
    slope = np.array([log_likelihood(vector + a) - log_likelihood(vector - a) for a in moves]) * 25
    assert abs(slope).max() < max(100 * tolerance, 2e-3)

    def second(a, b):
        return sum(i * j * log_likelihood(vector + i * a + j * b) for i in (1, -1) for j in (1, -1))

    hessian = np.array([[second(a, b) for a in moves] for b in moves]) * 625
    assert_allclose(np.sqrt(np.diag(np.linalg.inv(-hessian))), 1, rtol=max(10 * tolerance, 5e-3))


def estimates(found, names):
    return found.table.estimate[names].to_numpy(), found.table.stderr[names].to_numpy()


@pytest.fixture(scope="module")
def by_covariates():
    rows = simulated(lambda x: -3 + 0.02 * x.age + 0.5 * (x.group == "b") - 0.6 * x.tired)
    data, people = read(rows), rows.groupby("subject")[["age", "group"]].first()
    tables = {"subjects": people.sample(frac=1, random_state=0), "trials": data.table}
    formulas = {"k": "age + C(group) + tired", "amount": "age"}
    return rows, irlnx.fit_population(
        *arguments(data), learn="k", covariates=formulas, **tables, **PLAIN
    )


def test_covariates_of_subjects_and_trials(by_covariates):
    rows, found = by_covariates
    columns = np.c_[rows.age, rows.group == "b", rows.group == "c", rows.tired]

    def log_likelihood(x):
        return chances(
            rows, x[0] + x[1] * rows.age.to_numpy(), x[2] * np.exp(columns @ x[3:])
        ).sum()

    terms = ["age", "C(group)[T.b]", "C(group)[T.c]", "tired"]
    names = ["amount", "amount:age", "k", *(f"k:{x}" for x in terms)]
    assert_is_the_maximum(found, log_likelihood, *estimates(found, names))

    vector, errors = estimates(found, names)
    kept = np.array([1, 1, 1, 1, 0, 0, 1])
    without = optimize.minimize(lambda y: -log_likelihood(kept * (vector + y * errors)), 0 * errors)
    test = found.likelihood_ratios().loc["k:C(group)"]
    assert test.statistic == pytest.approx(2 * (found.log_likelihood + without.fun), abs=1e-4)
    assert test.p == pytest.approx(stats.chi2.sf(test.statistic, 2))


def test_a_contrast_is_a_coefficient_under_another_reference(by_covariates):
    rows, found = by_covariates
    data = read(rows)
    formulas = {"k": "age + C(group, contr.treatment('c')) + tired", "amount": "age"}
    other = irlnx.fit_population(
        *arguments(data), learn="k", covariates=formulas, trials=data.table, **PLAIN
    )
    contrast = found.contrast({"k:C(group)[T.b]": 1, "k:C(group)[T.c]": -1})
    (row,) = other.table.filter(like="[T.b]", axis=0).itertuples()
    assert contrast[["estimate", "stderr"]].tolist() == pytest.approx(row[1:3], rel=1e-5)
    assert contrast.p == pytest.approx(2 * stats.norm.sf(abs(row.estimate) / row.stderr), rel=1e-3)


@pytest.fixture(scope="module")
def varied():
    rows = simulated(lambda x: -2.3 + 0.8 * x.z + 0.4 * (x.tired > 0.5))
    data = read(rows)
    formula = {"covariates": {"k": "I(tired > 0.5)"}, "trials": data.table}
    return rows, irlnx.fit_population(*arguments(data), learn="k", varying="k", **formula, **PLAIN)


def test_a_random_effect_and_shrunken_estimates(varied):
    rows, found = varied
    z, tired = np.linspace(-7, 7, 281)[:, None], rows.tired.to_numpy() > 0.5

    def joint(x):
        k = x[1] * np.exp(x[2] * tired + x[3] * z)
        return totals(rows, chances(rows, x[0], k)) + special.log_softmax(-(z**2) / 2)

    vector, errors = estimates(found, found.table.index)
    assert_is_the_maximum(
        found, lambda x: special.logsumexp(joint(x), 0).sum(), vector, errors, 1e-3
    )
    shifts = vector[3] * (special.softmax(joint(vector), 0) * z).sum(0)
    usual = vector[2] * pd.Series(tired).groupby(rows.subject.to_numpy()).mean()
    assert_allclose(found.subjects.k, vector[1] * np.exp(usual + shifts), rtol=2e-3)
    assert found.integration_error < 1e-3


def test_a_population_is_saved_whole(varied, tmp_path):
    _, found = varied
    irlnx.save(tmp_path / "fit", found)
    loaded = irlnx.load(tmp_path / "fit")
    assert loaded.summary() == found.summary() and loaded.subjects.equals(found.subjects)
    pd.testing.assert_frame_equal(loaded.likelihood_ratios(), found.likelihood_ratios())


def test_correlated_effects_of_a_positive_weight_and_the_discount():
    rng = np.random.default_rng(3)
    z = rng.normal(size=(2, N))
    owner = np.arange(N).repeat(60)
    weights = 0.6 * np.exp(0.5 * (0.6 * z[0] + 0.8 * z[1]))[owner]
    rows = simulated(lambda x: pd.Series(-2.3 + 0.7 * z[0][owner]), weights, 60)
    how = {"varying": ["amount", "k"], "positive": "amount", "correlated": True}
    found = irlnx.fit_population(*arguments(read(rows)), learn="k", **how)
    a, b = np.reshape(np.meshgrid(*[np.linspace(-5, 5, 41)] * 2), (2, -1, 1))
    log_weights = special.log_softmax(-(a**2 + b**2) / 2)

    def log_likelihood(x):
        k = x[1] * np.exp(x[3] * (x[4] * a + np.sqrt(1 - x[4] ** 2) * b))
        return special.logsumexp(
            totals(rows, chances(rows, x[0] * np.exp(x[2] * a), k)) + log_weights, 0
        ).sum()

    vector, errors = estimates(found, found.table.index)
    assert found.table.index[-1] == "correlation(amount, k)"
    assert log_likelihood(vector) == pytest.approx(found.log_likelihood, abs=0.03)
    assert all(
        log_likelihood(vector + x) < found.log_likelihood
        for x in np.r_[np.diag(errors), -np.diag(errors)] / 3
    )


@pytest.mark.parametrize("dimensions", [1, 2, 3, 6])
def test_rules_integrate_a_normal(dimensions):
    points, log_weights = Rule.of(dimensions, 600)
    slope = np.linspace(0.5, 1, dimensions) / np.sqrt(dimensions)
    assert special.logsumexp(slope @ points + log_weights) == pytest.approx(
        slope @ slope / 2, abs=3e-3
    )


def test_no_spread_is_at_its_bound_and_a_rough_integral_is_reported():
    rows = trials(1, 40)
    clones = pd.concat([rows.assign(subject=i) for i in range(10)])
    found = irlnx.fit_population(*arguments(read(clones)), learn="k", varying="k")
    pooled = irlnx.fit(*arguments(read(clones)), learn="k")
    assert found.table.status["spread(k)"] == "at bound"
    assert_allclose(
        found.table[:2][["estimate", "stderr"]], pooled.table[["estimate", "stderr"]], rtol=1e-3
    )
    rows = simulated(lambda x: -2.3 + 3 * x.z, 3.0)
    with pytest.warns(UserWarning) as caught:
        irlnx.fit_population(*arguments(read(rows)), learn="k", varying="k", draws=3)
    assert any("integral is rough" in str(x.message) for x in caught)


def mixed_logit(seed, means, spreads):
    """100 subjects choose among four options, 12 times each."""
    rng, subject = np.random.default_rng(seed), np.arange(100).repeat(12)
    x = rng.normal(size=(1200, 4, len(means)))
    weights = rng.normal(means, spreads, (100, len(means)))[subject]
    chosen = ((x * weights[:, None]).sum(-1) + rng.gumbel(size=(1200, 4))).argmax(1)
    moves = sparse.csr_array((np.ones(4804), (np.arange(4804), np.full(4804, 1200))))
    mdp = irlnx.MDP.from_sparse(moves, terminal=[1200])
    rows = {"subject": subject, "episode": range(1200), "state": range(1200), "action": chosen}
    demos = irlnx.Demonstrations.from_table(pd.DataFrame(rows), mdp)
    return mdp, demos, rewards.Linear(np.pad(x, ((0, 1), (0, 0), (0, 0)))), GUESS


@pytest.mark.usefixtures("optimised")
def test_spreads_of_zero_among_several_do_not_stop_the_fit():
    given = mixed_logit(1, [1, -1, 0.5, 2], [0, 1, 0.1, 1])
    found = irlnx.fit_population(*given, varying=given[2].names)
    on_a_grid = irlnx.fit_population(*given, varying=["w1", "w3"])
    assert found.converged
    assert found.table.status[["spread(w0)", "spread(w2)"]].tolist() == ["at bound"] * 2
    assert_allclose(found.log_likelihood, on_a_grid.log_likelihood, atol=0.05)
    numbers = ["estimate", "stderr"]
    assert_allclose(found.table.loc[on_a_grid.table.index, numbers], on_a_grid.table[numbers], 0.02)
    joined = irlnx.fit_population(*given, varying=["w0", "w1"], correlated=True)
    assert any("singular" in note for note in joined.notes)
    assert (joined.intervals().loc[["spread(w0)", "spread(w1)"], "low"] >= 0).all()


def test_classes_whose_shares_have_covariates():
    rows = simulated(lambda x: pd.Series(np.where(x.z + (x.age - 45) / 20 > 0, -1.0, -3.0)))
    data, age = read(rows), rows.groupby("subject").age.first().to_numpy()
    formula = {"covariates": {"share": "age"}, "subjects": rows}
    fits = [
        irlnx.fit_population(
            *arguments(data, dict(zip("xy", agents, strict=True))),
            learn="k",
            seed=seed,
            **formula,
            **PLAIN,
        )
        for seed, agents in enumerate([(GUESS, GUESS), (GUESS, Agent(discounts.Hyperbolic(0.01)))])
    ]

    def joint(x):
        logit = x[3] + x[4] * age
        return totals(rows, chances(rows, x[0], x[1:3, None])) + special.log_expit([-logit, logit])

    vector, errors = estimates(
        fits[0], ["amount", "k[x]", "k[y]", "share[y]:Intercept", "share[y]:age"]
    )
    assert_is_the_maximum(fits[0], lambda x: special.logsumexp(joint(x), 0).sum(), vector, errors)
    assert vector[1] < vector[2] and fits[1].params == pytest.approx(fits[0].params, rel=1e-5)
    assert_allclose(fits[0].subjects["p(y)"], special.softmax(joint(vector), 0)[1], atol=1e-8)
    assert fits[0].shares["y"] == pytest.approx(special.expit(vector[3] + vector[4] * age).mean())


def test_identical_and_empty_classes_are_flagged():
    rows = trials(1, 40)
    data = read(pd.concat([rows.assign(subject=i) for i in range(10)]))
    with pytest.warns(UserWarning, match="'a' and 'b' are identical"):
        irlnx.fit_population(
            *arguments(data, {"a": GUESS, "b": GUESS.replace(stance="naive")}),
            learn="k",
            shared="k",
        )
    with pytest.warns(UserWarning, match="'b' is empty"):
        classes = {"a": GUESS, "b": Agent(discounts.Hyperbolic(50.0))}
        irlnx.fit_population(*arguments(data, classes), learn={"a": ["k"]})


def sequential(task, agents, episodes):
    parts = [irlnx.simulate(i, task.mdp, task.reward, x, episodes) for i, x in enumerate(agents)]
    rows = pd.concat([x.to_frame().assign(subject=i) for i, x in enumerate(parts)])
    return parts, irlnx.Demonstrations.from_table(rows, task.mdp)


def test_classes_of_other_stances_aggregators_and_rewards(x64):
    classes = {
        "resolute": Agent(discounts.Hyperbolic(1.0), "resolute", backup="soft"),
        "mean": Agent(irlnx.aggregators.Mean(), backup="boltzmann", beta=3.0),
    }
    task = irlnx.envs.random_acyclic(27, depth=3, width=3)
    parts, demos = sequential(task, [*classes.values()] * 6, 100)
    models = dict.fromkeys(classes, rewards.Linear(task.features))
    found = irlnx.fit_population(
        task.mdp, demos, models, classes, learn="k", shared="w0", restarts=2
    )
    each = [
        [irlnx.log_likelihood(task.mdp, found.rewards[name], agent, x) for x in parts]
        for name, agent in found.agents.items()
    ]
    expected = special.logsumexp(each, 0, found.shares.to_numpy()[:, None])
    assert_allclose(found.subjects.log_likelihood, expected)
    assert found.subjects["class"].tolist() == list(classes) * 6
    assert {"w0", "w1[mean]", "k[resolute]"} <= found.params.keys()


@pytest.mark.usefixtures("optimised")
def test_a_random_effect_where_the_likelihood_jumps(x64):
    ks = np.exp(0.9 * np.random.default_rng(0).normal(size=30))
    task = irlnx.envs.random_acyclic(5)
    parts, demos = sequential(task, [Agent(discounts.Hyperbolic(k)) for k in ks], 200)
    found = irlnx.fit_population(
        task.mdp, demos, rewards.Linear(task.features), GUESS, learn="k", varying="k"
    )
    counts, z = np.array([x.counts().ravel() for x in parts]), np.linspace(-6, 6, 1001)

    def log_likelihood(x):
        agent = Agent(discounts.Hyperbolic(x[3] * np.exp(x[4] * z)))
        policy = np.asarray(irlnx.policy(task.mdp, task.features @ x[:3], agent)).reshape(
            len(z), -1
        )
        return special.logsumexp(
            counts @ np.log(policy.T) + special.log_softmax(-(z**2) / 2), 1
        ).sum()

    vector, errors = estimates(found, found.table.index)
    assert log_likelihood(vector) == pytest.approx(found.log_likelihood, abs=0.1)
    assert all(
        log_likelihood(vector + x) < log_likelihood(vector)
        for x in np.r_[np.diag(errors), -np.diag(errors)] / 2
    )


def test_what_a_pooled_fit_cannot_identify_a_population_cannot(varied):
    found = irlnx.fit_population(*arguments(read(varied[0])), learn=["k", "beta"], varying="k")
    assert found.table.status.tolist() == ["not identified", "ok", "not identified", "ok"]
    assert np.isfinite(found.stderr["k"]) and "fix beta" in found.summary()


def test_compare_holds_out_whole_subjects_of_a_population():
    rows = simulated(lambda x: pd.Series(np.where(x.z > 0, -1.0, -3.0)))
    data, two = read(rows), {"a": GUESS, "b": GUESS}
    agents = {"pooled": GUESS, "classes": two, "normal": GUESS}
    how = {"normal": {"varying": ["k"]}}
    found = irlnx.compare(*arguments(data, agents), learn="k", folds=2, populations=how)
    assert found.table.index.tolist() == ["classes", "normal", "pooled"]
    assert found.table.parameters.tolist() == [4, 3, 2]
    fold, total = np.random.default_rng(0).permutation(N) % 2, 0
    for i in (0, 1):
        kept = read(rows[fold[rows.subject - 1] != i])
        weight, *ks, _, _ = (
            part := irlnx.fit_population(*arguments(kept, two), learn="k")
        ).params.values()
        each = totals(rows, chances(rows, weight, np.array(ks)[:, None]))
        total += special.logsumexp(each, 0, part.shares.to_numpy()[:, None])[fold == i].sum()
    assert found.table.held_out["classes"] == pytest.approx(total / len(rows), abs=1e-6)
    test = found.fits["normal"].likelihood_ratios(found.fits["pooled"]).iloc[0]
    assert test.df == 1 and test.p < 1e-6
    assert np.isnan(found.fits["classes"].likelihood_ratios(found.fits["pooled"]).p.iloc[0])


@pytest.mark.parametrize(
    ("formula", "change", "message"),
    [
        ("agee", None, "Did you mean 'age'"),
        ("tired", None, "row .*'tired' differs.*trials="),
        ("age + I(2 * age)", None, "redundant"),
        ("0 + group", None, "keep its intercept"),
        ("log(age - 30)", None, "not finite"),
        ("I(open('x'))", None, "may use only columns"),
        ("I(age.__class__)", None, "may use only columns"),
        ("C(group, levels=['a', 'b'])", None, "cannot be used"),
        ("group", lambda x: x.assign(group=x.group.where(x.subject != 7, "A")), "Spell them alike"),
        ("age", lambda x: x[x.subject != 7], "no row for the subject '7'"),
        ("age", lambda x: x.assign(age=x.age.where(x.subject != 7)), "'age' is missing"),
        (
            "age",
            lambda x: x.assign(age=x.age.astype(str).where(x.subject != 7, "forty")),
            "'forty'",
        ),
    ],
)
def test_bad_covariates_are_refused(formula, change, message):
    rows = simulated(lambda x: x.z)
    with pytest.raises(InputError, match=message):
        irlnx.fit_population(
            *arguments(read(rows)),
            learn="k",
            covariates={"k": formula},
            subjects=(change or pd.DataFrame)(rows),
        )


def test_a_file_of_subjects_is_matched_by_label(tmp_path):
    rows = simulated(lambda x: -3 + 0.02 * x.age)
    people = rows.groupby("subject").age.first()[::-1].rename_axis("ID").rename("age in years")
    (tmp_path / "people.csv").write_text("Study 2\n\n" + people.to_csv(sep=";"))
    one, other = (
        irlnx.fit_population(*arguments(read(rows)), learn="k", covariates={"k": x}, subjects=table)
        for x, table in (("scale(`age in years`)", tmp_path / "people.csv"), ("age", rows))
    )
    assert one.log_likelihood == pytest.approx(other.log_likelihood)


def test_the_posterior_has_covariates_and_loo_even_after_loading(tmp_path):
    rows = simulated(lambda x: -3 + 0.02 * x.age)
    data, how = read(rows), {"covariates": {"k": "age"}, "subjects": rows, "learn": "k"}
    fit = irlnx.fit_population(*arguments(data), **how)
    found = irlnx.posterior(0, *arguments(data), **how, draws=500, warmup=150, chains=1)
    assert (abs(found.table["estimate"] - fit.table.estimate) < 0.4 * fit.table.stderr).all()
    assert_allclose(found.table["stderr"], fit.table.stderr, rtol=0.25)
    weight, k, slope = found.draws.to_numpy().T[..., None]
    logs = chances(rows, weight, k * np.exp(slope * rows.age.to_numpy()))
    plain = -(special.logsumexp(-logs, 0) - np.log(len(logs))).sum()
    irlnx.save(tmp_path / "file", found)
    loo = irlnx.load(tmp_path / "file").loo()
    assert loo.elpd == pytest.approx(plain, abs=0.1) and loo.p_loo == pytest.approx(3, abs=1)
