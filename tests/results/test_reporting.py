"""Tables and figures for a paper, and a config that makes them from a raw file."""

import html
import re

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import irlnx
from irlnx import Agent, discounts, plots, rewards
from irlnx.results.display import true_values
from tests.datasets.test_choices import GUESS, arguments, read, trials
from tests.fitting.test_populations import simulated

NASTY = r"<b>50% & $x_1$ | \input{a} [c]*"


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.fixture(scope="module")
def fitted():
    return irlnx.fit(*arguments(read(trials())), learn="k")


def test_names_stay_text_in_every_format(fitted):
    table = irlnx.side_by_side({NASTY: fitted, "b": fitted}, labels={"k": NASTY})
    assert table.estimates.iloc[2:4, 0].tolist() == [
        f"{fitted.params['k']:#.3g}",
        f"({fitted.stderr['k']:#.3g})",
    ]
    assert table.statistics["b"]["BIC"] == f"{fitted._finding.criteria()['bic']:.1f}"
    assert table.to_html().count(html.escape(NASTY)) == 2 and "<b>" not in table.to_html()
    latex = r"\textless{}b\textgreater{}50\% \& \$x\_1\$ \textbar{} "
    latex += r"\textbackslash{}input\{a\} {[}c{]}{*}"
    assert table.to_latex().count(latex) == 2
    rows = [x for x in table.to_markdown().splitlines() if x.startswith("|")]
    assert {len(re.findall(r"(?<!\\)\|", row)) for row in rows} == {4} and "<b>" not in rows[0]


def test_a_summary_has_the_truth_and_says_what_beta_is():
    task, agent = irlnx.envs.random_acyclic(0), Agent(discounts.Hyperbolic(0.8), backup="soft")
    demos = irlnx.simulate(0, task.mdp, task.reward, agent, 500)
    found = irlnx.fit(task.mdp, demos, rewards.Linear(task.features), agent, learn=["k", "beta"])
    assert true_values(found._finding.study) == pytest.approx(task.weights | agent.params)
    assert (
        re.search(r"\nk +\S+ +0.8 ", found.summary())
        and "beta (inverse temperature)" in found.summary()
    )
    other = agent.replace(discount=discounts.GeneralizedHyperbolic(1.0, 2.0))
    assert "k" not in true_values(
        irlnx.fit(task.mdp, demos, found.model, other, learn="k")._finding.study
    )


def test_the_discount_spans_the_delays_with_its_band_and_the_choices(fitted, ax):
    plots.discount(fitted, ax=ax)
    t, d = ax.lines[0].get_data()
    assert t[-1] == fitted.mdp.delays.max()
    assert_allclose(d, 1 / (1 + fitted.params["k"] * t), rtol=1e-5)
    band, dots = ax.collections
    low = fitted.intervals().loc["k", "low"]
    corners = band.get_paths()[0].vertices
    assert corners[corners[:, 0] == t[-1], 1].max() == pytest.approx(1 / (1 + low * t[-1]))
    below = dots.get_offsets()[:, 1] < 1 / (1 + fitted.params["k"] * dots.get_offsets()[:, 0])
    assert dots.get_array()[below].mean() > 0.5 > dots.get_array()[~below].mean()
    assert ax.get_legend().get_texts()[0].get_text().startswith("fit: hyperbolic, k = ")


def test_plots_take_a_fit_with_no_standard_error_for_its_discount():
    found = irlnx.fit(*arguments(read(trials()), GUESS.replace(discount=discounts.Bounded(3))))
    rows = trials().assign(chose=lambda x: ((x.x2 > 1.5 * x.x1) | (x.t2 > 12)) * 1)
    at_bound = irlnx.fit(*arguments(read(rows)), learn="k")
    assert at_bound.table.status["k"] != "ok"
    for result in (found, at_bound):
        for draw in (plots.discount, plots.weights, plots.reward, plots.choices):
            assert draw(result, ax=Figure().subplots()).get_children()


def test_subjects_have_their_intervals_and_an_endless_one_has_an_arrow(ax):
    rows = trials().assign(chose=lambda x: x.chose * (x.subject > 1))
    fits = irlnx.fit_many(*arguments(read(rows)), learn="k")
    ends = fits.intervals(names="k").sort_values("estimate")[["low", "high"]].to_numpy()
    drawn = [line[:, 1] for line in plots.subjects(fits, "k", ax=ax).collections[0].get_segments()]
    assert ends[-1, 1] == np.inf
    assert ax.get_xticklabels()[-1].get_text() in ("0", "1")
    assert_allclose(drawn, ends.clip(*ax.get_ylim()))
    panel = plots.weights(fits[1], ax=Figure().subplots()).child_axes[-1]
    assert ">" in [line.get_marker() for line in panel.lines]


def test_estimates_of_other_scales_have_their_own_axes(fitted, ax):
    panels = plots.weights(fitted, ax=ax).child_axes
    assert [x.get_yticklabels()[0].get_text() for x in panels] == ["amount", "k"]
    assert_allclose(
        panels[1].lines[0].get_xdata(), fitted.intervals().loc["k", ["low", "high"]].astype(float)
    )


def test_maps_have_walls_a_shared_scale_and_an_arrow_for_each_likely_move(ax):
    grid = irlnx.envs.gridworld(["@.#", "..G"], {"G": 2.0}, terminal="G")
    policy = np.tile([0.0, 0.75, 0.25, 0.0], (grid.mdp.n_states, 1))
    plots.policy_map(grid.mdp, policy, grid.reward, limit=7, ax=ax)
    walls, colours = ax.images
    assert np.argwhere(walls.get_array()).tolist() == [[0, 2]] and colours.get_clim() == (-7, 7)
    (arrows,) = (x for x in ax.collections if hasattr(x, "U"))
    assert_allclose(np.hypot(arrows.U, arrows.V)[:2], [0.433, 0.25], atol=1e-3)


def test_a_sweep_draws_the_truth_and_names_its_axes(ax):
    table = pd.DataFrame({"episodes": [10, 10, 100], "fit_present_bias": [0.1, 0.9, 0.6]})
    plots.sweep(table.assign(true_present_bias=0.7), "episodes", "fit_present_bias", ax=ax)
    assert ax.get_ylabel() == "fitted present bias" and ax.lines[-1].get_ydata().tolist() == [
        0.7,
        0.7,
    ]


CONFIG = """
title = "<script>"
[world]
choices = "rows.csv"
amounts = ["x1", "x2"]
delays = ["t1", "t2"]
choice = "chose"
[agent]
discount = { name = "hyperbolic", k = 1 }
[fit]
learn = ["k"]
covariance = "cluster"
per_subject = true
[compare]
folds = 0
rivals.rachlin = { discount = { name = "rachlin", k = 1, s = 1 }, learn = ["k", "s"] }
[populations]
aged.covariates = { k = "age" }
"=two".classes = 2
[what_if]
patient.params = { k = 0 }
bound.removed = [0]
[welfare]
money = "amount"
"""


@pytest.mark.filterwarnings("ignore::irlnx.ConvergenceWarning")
def test_a_config_takes_a_raw_file_to_a_report(tmp_path):
    rows = simulated(lambda x: -3 + 0.02 * x.age + x.z).query("3 < subject < 16")
    rows.assign(chose=rows.chose.where(rows.index != rows.index[0])).to_csv(
        tmp_path / "rows.csv", index=False
    )
    (tmp_path / "run.toml").write_text(CONFIG)
    fits = irlnx.experiments.run(tmp_path / "run.toml", out := tmp_path / "out")
    data = read(rows[1:])
    aged = irlnx.fit_population(*arguments(data), learn="k", covariates={"k": "age"}, subjects=rows)
    assert fits["aged"].params == pytest.approx(aged.params)
    assert irlnx.load(out / "populations.irlnx")["=two"].shares.equals(fits["=two"].shares)
    # The pooled fit's clusters must not reach the subjects' own errors.
    alone = irlnx.fit_many(*arguments(data), learn="k").table
    assert_allclose(pd.read_csv(out / "subjects.csv")["se(k)"], alone["se(k)"], rtol=1e-5)
    page = (out / "report.html").read_text()
    assert "<script>" not in page and "1 unanswered" in page and page.count("<img") >= 8
    assert f"{aged.params['k:age']:#.3g}" in (out / "table.tex").read_text()
    assert "'=two" in (out / "populations.csv").read_text()
    welfare = pd.read_csv(out / "welfare.csv", index_col=[0, 1]).estimate
    assert welfare["bound", "willingness to pay"] < 0
    assert "probability_low" in pd.read_csv(out / "what_if.csv")
    assert len(pd.read_csv(out / "subject_models.csv")) == len(alone)


def test_the_shipped_config_for_real_choices_is_sound(data):
    from irlnx.experiments import build, config, schema

    (tree,) = config.load(config.locate("delay_choices"), [f"world.folder={data}"]).values()
    study = build.build_study(config.validated(schema.Config, tree))
    assert study.demos.n_decisions == 23_131 and type(study.model) is rewards.Power


def test_a_reward_of_the_state_alone_is_drawn_on_that_state(ax):
    grid = irlnx.envs.gridworld(["@..", "...", "..."], {}).mdp
    in_centre = np.array([label == "1,1" for label in grid.states], float)
    plots.reward_map(grid, grid.state_reward(in_centre), ax=ax)
    assert_allclose(ax.images[-1].get_array(), [[0, 0, 0], [0, 1, 0], [0, 0, 0]])


def test_a_sweep_has_no_series_for_a_parameter_that_an_agent_lacks(ax):
    cells = pd.DataFrame({"episodes": [1, 2] * 3, "agent": list("aabbcc"), "fit_k": 1.0})
    cells.loc[cells["agent"] == "b", "fit_k"] = np.nan
    legend = plots.sweep(cells, "episodes", "fit_k", by="agent", ax=ax).get_legend()
    assert [x.get_text() for x in legend.get_texts()] == ["a", "c"]
