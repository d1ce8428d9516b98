"""Writing one case's folder: its tables, saved fits, figures and report."""

import html
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from irlnx import plots
from irlnx.discounts import Discount
from irlnx.experiments import pages
from irlnx.experiments.analysis import Analysis
from irlnx.experiments.build import BuiltStudy, Truth
from irlnx.experiments.schema import Config
from irlnx.io.files import write_csv, write_text
from irlnx.io.saving import save
from irlnx.planning import policy
from irlnx.planning.select import remembers
from irlnx.plots.estimates import height_for
from irlnx.plots.grids import is_grid
from irlnx.prediction import state_table
from irlnx.results.result import FitResult
from irlnx.results.tabulated import side_by_side
from irlnx.worlds import EstimatedWorld, SampledWorld

_MOST_PREDICTED = 10**6
"""The most decisions, or observations, that get a row of their own in a CSV file."""

_MOST_SUBJECT_PLOTS = 4
_HEIGHT = 4.2

Figures = dict[str, tuple[Callable[..., Any], float]]
"""By the stem of its file, a function that draws a figure on `ax=`, and its height in inches."""


def write_tables(place: Path, found: Analysis, study: BuiltStudy) -> None:
    """Write the results `found` into the folder `place`: tables as CSV, and fits as `.irlnx` files.

    The tables include the estimates, the reward and the predictions. If the decisions in `study`
    were simulated, they are written too, and the true values stand beside the fitted ones.
    """
    result = found.result
    truth = study.truth
    estimates = result.table
    if found.intervals is not None:
        estimates = estimates.join(found.intervals.drop(columns="estimate"))
    tables = {stem: table.reset_index() for stem, table in found.tables.items()}
    if truth is not None:
        estimates = estimates.assign(truth=[truth.params.get(name) for name in estimates.index])
        tables["decisions"] = result.demos._visits.to_frame()
        if not result.demos._is_choices:
            tables["pairs"] = result.demos.to_frame()
    tables["estimates"] = estimates.reset_index()
    if isinstance(result.mdp, SampledWorld):
        tables |= _sampled_tables(result)
    else:
        columns = _by_channel("reward", result.reward)
        if truth is not None:
            columns |= _by_channel("truth", truth.reward)
        tables["reward"] = state_table(result.mdp, columns)
        if result.demos._is_choices:
            tables["policy"] = result.what_if()
    if result.n_decisions <= _MOST_PREDICTED:
        tables["predictions"] = result.predict()
        for other in result.sets[1:]:
            tables["predicted_preferences"] = other.predict()
        switching = {name: fit.modes for name, fit in found.fits.items() if _switches(fit)}
        if switching:
            tables["modes"] = pd.concat(switching, names=["fit"]).reset_index("fit")
    if isinstance(study.world.source, EstimatedWorld):
        tables["unseen"] = study.world.source.unseen
    if found.populations:
        save(place / "populations.irlnx", found.populations)
    if found.posterior is not None:
        tables["posterior"] = found.posterior.table.reset_index()
        tables["posterior_draws"] = found.posterior.draws.reset_index()
        if found.posterior.subjects is not None:
            tables["posterior_subjects"] = found.posterior.subjects.reset_index()
        save(place / "posterior.irlnx", found.posterior)
    for stem, table in tables.items():
        write_csv(place / f"{stem}.csv", table)
    save(place / "fit.irlnx", result)


def _switches(fit: FitResult) -> bool:
    """Tell whether a fit has modes that switch."""
    return fit._finding.study.switching is not None


def _by_channel(column: str, reward: Any) -> dict[str, Any]:
    """Return `{column: reward}`, or for a reward with channels each one under `column.channel`."""
    if isinstance(reward, dict):
        return {f"{column}.{channel}": part for channel, part in reward.items()}
    return {column: reward}


def _sampled_tables(result: Any) -> dict[str, pd.DataFrame]:
    """Return the tables `"reward"` and `"diagnostics"` for a fit in a `SampledWorld`.

    The first has a row for each logged observation, up to a million, with its coordinates and each
    action's fitted reward; or for each decision, if actions are continuous. The second is
    `result.diagnostics`, and is left out if nobody plans.
    """
    world = result.mdp
    if world._box is None:
        observations = world.observations[:_MOST_PREDICTED]
        paid = _by_channel("reward", result.reward(observations))
        names = [*world.coordinates, *(f"{x}[{action}]" for x in paid for action in world.actions)]
        columns = [observations, *paid.values()]
    else:
        log = world._log.only(slice(min(world.demos.n_decisions, _MOST_PREDICTED)))
        paid = _by_channel("reward", result.reward(log.observation, log.action))
        names = [*world.coordinates, *world._actions.names, *paid]
        columns = [log.observation, log.action, *paid.values()]
    table = pd.DataFrame(np.column_stack(columns), columns=names)
    found = {"reward": table.reset_index(names="row" if "state" in names else "state")}
    if result._has_regression:
        found["diagnostics"] = result.diagnostics.reset_index()
    return found


def write_report(place: Path, found: Analysis, study: BuiltStudy, config: Config) -> None:
    """Write the table of all fits as LaTeX and Markdown, the PNG files, and `report.html`."""
    table = side_by_side(found.fits)
    write_text(place / "table.tex", table.to_latex())
    write_text(place / "table.md", table.to_markdown())
    parts = []
    if skipped := getattr(study.world.source, "unanswered", 0):
        parts.append(f"<p>{skipped:,} unanswered trials were skipped.</p>")
    parts += ["<h2>Estimates</h2>", table.to_html()]
    notes = [f"{name}: {note}" for name, fit in found.fits.items() for note in fit.notes]
    tables = found.small_tables()
    if found.comparison is not None:
        notes += found.comparison.notes
        tables = {"Comparison": found.comparison.table.dropna(axis=1, how="all")} | tables
    parts += [f"<p><b>Note:</b> {html.escape(note)}</p>" for note in notes + found.notes]
    for title, one in tables.items():
        parts += [f"<h2>{title}</h2>", one.to_html(border=0, float_format="{:.6g}".format)]

    groups = {"Everyone pooled": _pooled_figures(found, study.truth, config)}
    for number, (name, fit) in enumerate(found.populations.items(), 1):
        prefix = f"population{number}"
        groups[name] = _class_figures(prefix, fit) | _subject_figures(prefix, fit)
    if found.posterior is not None:
        groups["Posterior"] = _class_figures("posterior", found.posterior)
    for title, figures in groups.items():
        parts.append(f"<h2>{html.escape(title)}</h2>")
        for stem, (draw, height) in figures.items():
            parts.append(pages.figure(place / f"{stem}.png", draw, (6, height), stem))
    pages.write(place, config.title or "Fit", parts, config)


def _pooled_figures(found: Analysis, truth: Truth | None, config: Config) -> Figures:
    """Choose the report's figures for the fit to all subjects together, without drawing them.

    Return, by file stem, a function that draws on `ax=` and a height in inches. Where they apply,
    the figures show the estimates, the reward, the discount, the predicted choices and a map of the
    policy. The first three show `truth` too, if it is known.
    """
    result: FitResult = found.result
    has_channels = config.reward.channels is not None
    figures: Figures = {}
    if not (shown := result._finding.shown).empty:
        params = None if truth is None else truth.params
        intervals = found.intervals
        if config.fit.intervals == "none":  # Otherwise the plot would compute its own.
            intervals = pd.DataFrame(columns=["low", "high"], dtype=float)
        draw = partial(plots.weights, result, params, intervals=intervals)
        figures["estimates"] = draw, height_for(shown)
    if not has_channels:
        figures["reward"] = partial(plots.reward, result, truth and truth.reward), _HEIGHT
    if isinstance(result.agent.discount, Discount):
        discount: Any = None if truth is None else truth.agent.discount
        band = found.tables.get("discount", False)
        figures["discount"] = partial(plots.discount, result, discount, band=band), _HEIGHT
    acts = result.demos._is_choices
    if not (acts and (remembers(result.agent) or result.demos._has_hidden)):
        figures["choices"] = partial(plots.choices, result), _HEIGHT
    if acts and not isinstance(result.mdp, SampledWorld) and is_grid(result.mdp):
        chances = policy(result.mdp, result.reward, result.agent, steps=1)
        shading = None if has_channels else result.reward
        figures["map"] = partial(plots.policy_map, result.mdp, chances, shading), _HEIGHT
    return figures


def _class_figures(prefix: str, fit: Any) -> Figures:
    """Choose the figures of a population's or a posterior's estimates and discount curves.

    Return, by a file stem that starts with `prefix`, a function that draws on `ax=` and a height in
    inches. The discounts are left out if any class of agent has an aggregator instead.
    """
    figures: Figures = {f"{prefix}_estimates": (partial(plots.weights, fit), height_for(fit.table))}
    if all(isinstance(agent.discount, Discount) for agent in fit.agents.values()):
        figures[f"{prefix}_discount"] = partial(plots.discount, fit), _HEIGHT
    if _switches(fit):
        figures[f"{prefix}_modes"] = partial(plots.modes, fit), _HEIGHT
    return figures


def _subject_figures(prefix: str, fit: Any) -> Figures:
    """Choose a figure of the subjects' estimates for each of up to four parameters that vary.

    `fit` is a population's. Return, by a file stem that starts with `prefix`, a function that draws
    on `ax=` and a height in inches.
    """
    subjects = fit.subjects
    varying = [x for x in subjects if f"sd({x})" in subjects and subjects[f"sd({x})"].any()]
    return {
        f"{prefix}_subjects{number}": (partial(plots.subjects, fit, name), _HEIGHT)
        for number, name in enumerate(varying[:_MOST_SUBJECT_PLOTS], 1)
    }
