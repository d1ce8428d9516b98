"""Worlds x agents x reward models x verbs.

A cell either works, and agrees with a route that uses no fitting code, or is refused for a reason
in `REFUSALS`. Every combination is checked for refusal. Fitting one takes seconds, so by default a
few are fitted, in which each world, agent, model and verb occurs. `IRLNX_CELLS=pairs` fits enough
for every pair of those to occur, and `IRLNX_CELLS=all` fits every cell.
"""

import functools
import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import special, stats

import irlnx
from irlnx import Agent, InputError, aggregators, plots, prediction, rewards, risk
from irlnx import discounts as D

PEOPLE = pd.DataFrame({"group": np.arange(12) % 2})
TASTES = np.random.default_rng(0).normal(0, 0.6, len(PEOPLE)) + 0.5 * PEOPLE["group"].to_numpy()


def tabular(kind):
    """Return a world of two actions, its features [S, A, 2], and decisions by PEOPLE."""
    rng = np.random.default_rng(1)
    chances, features = rng.dirichlet(np.ones(5), (5, 2)), rng.normal(size=(5, 2, 2))
    if kind == "acyclic":
        chances *= np.arange(5) > np.arange(5)[:, None, None]
        chances[:4] /= chances[:4].sum(-1, keepdims=True)
    mdp = irlnx.MDP.from_dense(
        chances,
        terminal=[4] if kind == "acyclic" else None,
        horizon=None if kind in ("acyclic", "endless") else 3,
    )
    truth, tables = Agent(D.Exponential(0.7), backup="soft"), []
    for subject, taste in enumerate(TASTES):
        demos = irlnx.simulate(subject, mdp, features @ [1 + taste, -0.5], truth, 25, steps=3)
        tables.append(demos.to_frame().assign(subject=subject))
    table = pd.concat(tables)
    if kind == "estimated":
        found = irlnx.estimate_world(
            table, horizon=3, terminal=[], states=range(5), actions=range(2)
        )
        return found.mdp, features, found.demos
    return mdp, features, irlnx.Demonstrations.from_table(table, mdp)


def dated():
    rng = np.random.default_rng(2)
    offers = pd.DataFrame({"x": rng.uniform(1, 4, 20), "t": rng.integers(1, 5, 20)})
    rows = pd.concat([offers.assign(subject=i) for i in PEOPLE.index] * 3, ignore_index=True)
    gain = (1 + TASTES[rows["subject"]]) * (rows["x"] * 0.7 ** rows["t"] - 1)
    rows["waits"] = gain + rng.logistic(size=len(rows)) > 0
    data = irlnx.read_choices(rows, amounts=[1, "x"], delays=[0, "t"], choice="waits")
    features = np.concatenate([data.features, rng.normal(size=data.features.shape)], -1)
    return data.mdp, features, data.demos


def of_observations(obs):
    return np.stack([np.cos(obs + np.array([0.0, 2.0])), obs * np.array([0.0, 1.0])], -1)


def sampled():
    rng, rows = np.random.default_rng(3), []
    for subject, episode in itertools.product(PEOPLE.index, range(25)):
        x = rng.normal()
        for _ in range(3):
            odds = np.diff(of_observations(np.array([[x]])) @ [1 + TASTES[subject], -0.5]).item()
            action = int(odds + rng.logistic() > 0)
            rows.append(
                (subject, episode, x, action, x := 0.5 * x + action - 0.5 + rng.normal(0, 0.3))
            )
    table = pd.DataFrame(rows, columns=["subject", "episode", "x", "action", "next_x"])
    world = irlnx.SampledWorld.from_table(table, ["x"], terminal=False, horizon=3, basis_size=6)
    return world, of_observations, world.demos


WORLDS = {
    name: functools.cache(functools.partial(tabular, name))
    for name in ("acyclic", "horizon", "endless", "estimated")
} | {"dated": functools.cache(dated), "sampled": functools.cache(sampled)}

AGENTS = {
    "exponential": (Agent(D.Exponential(0.7), backup="soft"), "gamma"),
    "naive": (Agent(D.Hyperbolic(0.5), "naive"), "k"),
    "resolute": (Agent(D.QuasiHyperbolic(0.8, 0.7), "resolute", backup="soft"), "present_bias"),
    "belief": (
        Agent(D.QuasiHyperbolic(0.8, 0.7), backup="soft", belief={"present_bias": 1}),
        "gamma",
    ),
    "risk": (Agent(D.Exponential(0.7), backup="soft", risk=risk.Entropic(0.2)), "gamma"),
    "statistic": (Agent(aggregators.Max(0.8), backup="boltzmann"), "gamma"),
    "exact": (Agent(aggregators.Min(0.8), backup="boltzmann", expectation="exact"), "gamma"),
}


def values(features, world):
    return features(world.observations) if callable(features) else features


class Own(rewards.RewardModel):
    def __init__(self, source):
        self.source, self.x = source, None if callable(source) else source

    def bind(self, mdp):
        return self._with(x=values(self.source, mdp))

    def unknowns(self, mdp):
        return {"w0": rewards.Unknown(0.5), "w1": rewards.Unknown(0.0, low=-3.0, high=3.0)}

    def __call__(self, params):
        return params["w0"] * self.x[..., 0] + jnp.sinh(params["w1"]) * self.x[..., 1]


def part(features, index):
    if callable(features):
        return lambda obs: features(obs)[..., index]
    return features[..., index]


def network(features):
    return rewards.Network(
        nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0)), features, errors=True
    )


# Each has a model of the features, its reward by hand at some parameters, and any one weight.
MODELS = {
    "linear": (rewards.Linear, lambda x, p: p["w0"] * x[..., 0] + p["w1"] * x[..., 1], "w0"),
    "own": (Own, lambda x, p: p["w0"] * x[..., 0] + np.sinh(p["w1"]) * x[..., 1], "w0"),
    "known": (lambda x: part(x, 0), lambda x, p: x[..., 0], None),
    "sum": (
        lambda x: part(x, 1) + rewards.Linear(part(x, [0])),
        lambda x, p: p["w0"] * x[..., 0] + x[..., 1],
        "w0",
    ),
    "network": (
        lambda x: rewards.Linear(part(x, [0])) + network(part(x, [1])),
        lambda x, p: p["w0"] * x[..., 0] + jax.tree.leaves(p["network"])[0].item() * x[..., 1],
        "w0",
    ),
    "table": (lambda x: rewards.Tabular(), lambda x, p: p["reward"], None),
}

REFUSALS = {
    ("endless", "naive"): "diverges",
    ("endless", "exact"): "needs a world that ends",
    ("dated", "statistic"): "no weight for a delay",
    ("dated", "exact"): "no weight for a delay",
    ("sampled", "risk"): "not the whole distribution",
    ("sampled", "exact"): "not the whole distribution",
    ("sampled", "table"): "needs a tabular world",
}
"""Each pair that cannot work, with some words of the mathematical reason that it is given."""


def refusals(*cell):
    return [REFUSALS[pair] for pair in itertools.permutations(cell, 2) if pair in REFUSALS]


class Marks(irlnx.Evidence):
    """A noisy measure of the inverse temperature."""

    def unknowns(self, mdp):
        return {"noise": rewards.Unknown(1.0, low=0.0)}

    def log_probability(self, row, model):
        return jax.scipy.stats.norm.logpdf(row["mark"], model.agent.beta, model.params["noise"])


class Cell:
    """The arguments of one cell, and each verb with its check."""

    def __init__(self, world, agent, model):
        self.world, self.features, self.demos = WORLDS[world]()
        (self.agent, self.rate), (build, self.by_hand, self.weight) = AGENTS[agent], MODELS[model]
        self.model, self.rows = build(self.features), self.demos.to_frame()
        self.given = self.world, self.demos, self.model, self.agent
        # What differs between subjects is a weight, or failing that the inverse temperature.
        self.moved = self.weight or "beta"
        self.options = {"learn": [self.rate], "search": False}
        if model == "table":  # Without a prior and a known discount, nothing would be identified.
            self.options = {"learn": [], "search": False, "penalty": 1.0}
        if (world, agent) == ("endless", "statistic"):  # Near gamma = 1 it is slow to settle.
            self.options["learn"] = ["beta"] if model == "known" else []
        self.hierarchy = self.options | {
            "learn": sorted({*self.options["learn"], self.moved} - {self.weight})
        }

    def setting(self, params):
        own = {k: x for k, x in params.items() if k in self.agent.params}
        return self.by_hand(values(self.features, self.world), params), self.agent._with_params(own)

    def chances(self, params):
        """Return the chance of each decision under these parameters."""
        found = prediction.by_decision(self.world, *self.setting(params), self.demos)["probability"]
        return np.asarray(found)[np.arange(len(found)), self.demos._episodes()[0].action]

    def by_subject(self, params):
        return np.bincount(self.rows["subject"], np.log(self.chances(params)))

    def total(self, params, demos=None):
        return float(irlnx.log_likelihood(self.world, *self.setting(params), demos or self.demos))

    def shifted(self, params, shift):
        value = params[self.moved]
        return params | {self.moved: value + shift if self.weight else value * np.exp(shift)}

    def fit(self):
        result = irlnx.fit(*self.given, **self.options)
        assert result.log_likelihood == pytest.approx(self.total(result.params))
        assert np.log(result.predict()["probability"]).sum() == pytest.approx(result.log_likelihood)
        return result

    def many(self):
        halves = [self.demos[:150], self.demos[150:]]
        result = irlnx.fit_many(self.world, halves, self.model, self.agent, **self.options)[1]
        assert result.log_likelihood == pytest.approx(self.total(result.params, halves[1]))
        return result

    def shared(self):
        halves = [self.demos[:150], self.demos[150:]]
        result = irlnx.fit_shared(self.world, halves, self.model, self.agent, **self.options)[1]
        assert result.log_likelihood == pytest.approx(self.total(result.params))
        return result

    def compare(self):
        agents = {"one": self.agent, "sharper": self.agent.replace(beta=2.0)}
        result = irlnx.compare(*self.given[:3], agents, folds=2, **self.options).fits["one"]
        assert result.log_likelihood == pytest.approx(self.total(result.params))
        return result

    def evidence(self):
        marks = Marks({"subject": PEOPLE.index, "mark": 1 + TASTES})
        problem = irlnx.Problem(
            self.world, [marks, self.demos], self.model, self.agent, **self.options
        )
        result = problem.fit()
        params, self.own = result.params, [marks]
        expected = self.total(params) + stats.norm.logpdf(TASTES, 0, params["noise"]).sum()
        assert result.log_likelihood == pytest.approx(expected)
        assert problem.log_likelihood(params) == pytest.approx(expected)
        return result

    def covariates(self):
        how = {"covariates": {self.moved: "group"}, "subjects": PEOPLE}
        result = irlnx.fit_population(*self.given, **how, **self.hierarchy)
        groups = [self.shifted(result.params, x) for x in (0, result.params[f"{self.moved}:group"])]
        expected = np.choose(PEOPLE["group"], [self.by_subject(x) for x in groups])
        assert_allclose(result.subjects["log_likelihood"], expected, rtol=1e-6)
        assert_allclose(
            result.predict()["probability"], np.mean([*map(self.chances, groups)], 0), atol=1e-6
        )
        return result

    def classes(self):
        agents = {"calm": self.agent, "keen": self.agent.replace(beta=2.0)}
        options = self.options | {"shared": self.options["learn"]}
        result = irlnx.fit_population(*self.given[:3], agents, **options)
        members = [result.params | {"beta": beta} for beta in (1.0, 2.0)]
        shares = result.shares.to_numpy()
        expected = special.logsumexp([*map(self.by_subject, members)], 0, shares[:, None])
        assert result.log_likelihood == pytest.approx(expected.sum())
        assert_allclose(
            result.predict()["probability"], shares @ [*map(self.chances, members)], atol=1e-6
        )
        return result

    def varying(self):
        result = irlnx.fit_population(*self.given, varying=self.moved, **self.hierarchy)
        z, spread = np.linspace(-5, 5, 81), result.params[f"spread({self.moved})"]
        members, weights = (
            [self.shifted(result.params, spread * x) for x in z],
            special.softmax(-(z**2) / 2),
        )
        expected = special.logsumexp([*map(self.by_subject, members)], 0, weights[:, None])
        assert result.log_likelihood == pytest.approx(expected.sum(), abs=0.1)
        assert_allclose(
            result.predict()["probability"], weights @ [*map(self.chances, members)], atol=2e-3
        )
        return result

    def posterior(self):
        pytest.importorskip("numpyro")
        options = {k: x for k, x in self.options.items() if k != "search"}
        result = irlnx.posterior(0, *self.given, draws=20, warmup=60, chains=1, **options)
        study, vectors = result._finding.study, result._finding.chains.params[0]
        assert_allclose(result.draws, vectors[:, study.rows])
        expected = np.mean([self.chances(study.by_name(x)) for x in vectors], 0)
        assert_allclose(result.predict()["probability"], expected, atol=1e-6)
        return result


VERBS = (
    "fit",
    "many",
    "shared",
    "compare",
    "evidence",
    "covariates",
    "classes",
    "varying",
    "posterior",
)


QUICK = [
    ("acyclic", "exact", "known", "fit"),
    ("horizon", "statistic", "sum", "compare"),
    ("endless", "resolute", "linear", "many"),
    ("estimated", "risk", "own", "shared"),
    ("dated", "naive", "table", "covariates"),
    ("sampled", "belief", "network", "evidence"),
    ("acyclic", "naive", "linear", "classes"),
    ("horizon", "exponential", "own", "varying"),
    ("sampled", "exponential", "sum", "posterior"),
]
"""The cells that are fitted by default."""


def test_the_quick_cells_have_every_level():
    assert set(itertools.chain(*QUICK)) == {*WORLDS, *AGENTS, *MODELS, *VERBS}


def covering(size):
    """Pick cells greedily, until each combination of `size` levels that can work is in one."""
    cells = [x for x in itertools.product(WORLDS, AGENTS, MODELS, VERBS) if not refusals(*x)]
    cells = [cells[i] for i in np.random.default_rng(0).permutation(len(cells))]
    has = {cell: set(itertools.combinations(cell, size)) for cell in cells}
    left, chosen = set().union(*has.values()), []
    while left:
        chosen.append(max(cells, key=lambda cell: len(has[cell] & left)))
        left -= has[chosen[-1]]
    return chosen


@pytest.mark.parametrize("world", WORLDS)
def test_a_combination_is_refused_only_for_a_mathematical_reason(world):
    for agent, model in itertools.product(AGENTS, MODELS):
        cell = Cell(world, agent, model)
        for how in (cell.options, cell.hierarchy | {"varying": [cell.moved]}):
            if reasons := refusals(world, agent, model):
                with pytest.raises(InputError, match="|".join(reasons)):
                    irlnx.Problem(*cell.given, **how)
            else:
                assert len(irlnx.Problem(*cell.given, **how).start) > 0


@pytest.mark.filterwarnings("ignore::UserWarning")  # So few data leave some estimates in doubt.
@pytest.mark.parametrize(
    ("world", "agent", "model", "verb"),
    covering({"pairs": 2, "all": 4}[how]) if (how := os.environ.get("IRLNX_CELLS")) else QUICK,
)
def test_a_cell_agrees_with_a_simpler_route_and_answers_every_question(
    world, agent, model, verb, x64, tmp_path
):
    cell = Cell(world, agent, model)
    result = getattr(cell, verb)()
    assert list(result.table)[:3] == ["estimate", "stderr", "status"]
    assert "Converged" in result.summary() and "Decisions" in str(
        irlnx.side_by_side({verb: result})
    )

    # An agent that sees no reward chooses at random, whatever else was fitted.
    nothing = (
        (lambda obs: np.zeros(len(obs)))
        if world == "sampled"
        else np.zeros(cell.world.available.shape)
    )
    if agent not in ("exponential", "resolute", "belief", "risk") or world != "acyclic":
        assert_allclose(result.what_if(reward=nothing)["probability"], 0.5, atol=1e-3)

    if (world, agent) in {
        ("endless", "resolute"),
        ("endless", "statistic"),
        ("sampled", "statistic"),
    }:
        with pytest.raises(InputError, match=r"without end|world that ends|horizon|distribution"):
            result.welfare(intervals=False)
    else:
        gain = result.welfare(reward=nothing, intervals=False)["estimate"]
        assert gain["gain"] == pytest.approx(gain["changed"] - gain["fitted"])
        assert gain["changed"] == pytest.approx(0, abs=1e-6)
        if agent in ("statistic", "exact"):
            with pytest.raises(InputError, match="A payment adds to a sum"):
                result.willingness_to_pay(cell.world.actions[:1].tolist(), intervals=False)
        else:
            paid = result.willingness_to_pay(cell.world.actions[:1].tolist(), intervals=False)
            assert np.isfinite(paid["estimate"]).all()

    ends = result.intervals(None if verb == "posterior" else "wald")
    assert not (ends["low"] > ends["estimate"] + 1e-9).any()
    assert not (ends["high"] < ends["estimate"] - 1e-9).any()
    plots.weights(result, intervals=ends, ax=Figure().subplots())
    for plot in (plots.reward, plots.choices):
        assert plot(result, ax=Figure().subplots()).has_data()
    if agent not in ("statistic", "exact"):
        assert plots.discount(result, band=False, ax=Figure().subplots()).has_data()

    irlnx.save(tmp_path / "file", result)
    loaded = irlnx.load(tmp_path / "file", own=[cell.model, *getattr(cell, "own", ())])
    pd.testing.assert_frame_equal(loaded.table, result.table, check_dtype=False)
    pd.testing.assert_frame_equal(loaded.predict(), result.predict())
