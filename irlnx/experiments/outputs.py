"""The tables and pictures of one analysis."""

import functools
import html
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from irlnx import plots
from irlnx.discounts import Discount
from irlnx.experiments import pages
from irlnx.experiments.analysis import Analysis
from irlnx.experiments.build import Study, Truth
from irlnx.experiments.schema import Config
from irlnx.fitting import PopulationResult, SampledResult, side_by_side
from irlnx.io.files import write_csv, write_text
from irlnx.io.saving import save
from irlnx.planning import policy
from irlnx.planning.select import remembers
from irlnx.plots.estimates import height_for
from irlnx.plots.grids import is_grid
from irlnx.prediction import by_pair
from irlnx.results.display import reported

_MOST_PREDICTED = 10**6
"""With more decisions than this, each one's prediction is not written."""


def write_tables(place: Path, found: Analysis, truth: Truth | None) -> None:
    """The CSV files, and the fit itself."""
    result, tables = found.result, dict[str, pd.DataFrame]()
    estimates, rewards = result.table, {"reward": result.reward}
    if found.intervals is not None:
        estimates = estimates.join(found.intervals.drop(columns="estimate"))
    if truth is not None:
        estimates = estimates.assign(truth=[truth.params.get(name) for name in estimates.index])
        rewards["truth"] = truth.reward
        tables["decisions"] = result.demos.to_frame()
    tables["estimates"] = estimates.reset_index()
    if isinstance(result, SampledResult):
        tables["reward"], tables["diagnostics"] = (
            _by_observation(result),
            result.diagnostics.reset_index(),
        )
    else:
        tables["reward"], tables["policy"] = by_pair(result.mdp, **rewards), result.what_if()
    if result.n_decisions <= _MOST_PREDICTED:
        tables["predictions"] = result.predict()
    if found.band is not None:
        tables["discount"] = found.band.reset_index()
    for name, part in {"comparison": found.comparison, "subjects": found.subjects}.items():
        if part is not None:
            tables[name] = part.table.reset_index()
    if found.what_if:
        tables["what_if"] = pd.concat(found.what_if, names=["scenario"]).reset_index("scenario")
    indexed = {
        "subject_intervals": found.subject_intervals,
        "subject_models": found.subject_models,
        "welfare": found.welfare,
        "tests": found.tests,
    }
    if found.populations:
        fits = found.populations
        indexed["populations"] = pd.concat(
            {k: _with_intervals(x) for k, x in fits.items()}, names=["population"]
        )
        indexed["population_subjects"] = pd.concat(
            {k: x.subjects for k, x in fits.items()}, names=["population"]
        )
        save(place / "populations.irlnx", fits)
    tables |= {name: table.reset_index() for name, table in indexed.items() if table is not None}
    for name, table in tables.items():
        write_csv(place / f"{name}.csv", table)
    save(place / "fit.irlnx", result)


def _by_observation(result: Any) -> pd.DataFrame:
    """Each state's observation, and the reward of each action there."""
    world, observations = result.mdp, result.mdp.observations[:_MOST_PREDICTED]
    names = [*world.coordinates, *(f"reward[{action}]" for action in world.actions)]
    table = pd.DataFrame(np.hstack([observations, result.reward(observations)]), columns=names)
    return table.reset_index(names="row" if "state" in names else "state")


def _with_intervals(fit: PopulationResult) -> pd.DataFrame:
    return fit.table if fit.covariance is None else fit.table.join(fit.intervals()[["low", "high"]])


def write_report(place: Path, found: Analysis, study: Study, config: Config) -> None:
    """The fits side by side in each format, the pictures, and a page with all of them."""
    table, pictures = side_by_side(found.fits), _write_plots(place, found, study.truth)
    write_text(place / "table.tex", table.to_latex())
    write_text(place / "table.md", table.to_markdown())
    skipped = getattr(study.world, "unanswered", 0)
    parts = [f"<p>{skipped:,} unanswered trials were skipped.</p>"] * bool(skipped)
    parts += ["<h2>Estimates</h2>", table.to_html()]
    notes = [f"{name}: {note}" for name, fit in found.fits.items() for note in fit.notes]
    tables = found.small_tables()
    if found.comparison is not None:
        notes += found.comparison.notes
        tables = {"Comparison": found.comparison._shown()[1]} | tables
    parts += [f"<p><b>Note:</b> {html.escape(note)}</p>" for note in notes]
    for title, one in tables.items():
        parts += [f"<h2>{title}</h2>", one.to_html(border=0, float_format="{:.6g}".format)]
    for title, names in pictures.items():
        parts += [
            f"<h2>{html.escape(title)}</h2>",
            *(pages.image(place / f"{x}.png", x) for x in names),
        ]
    pages.write(place, config.title or "Fit", parts, config)


def _write_plots(place: Path, found: Analysis, truth: Truth | None) -> dict[str, list[str]]:
    """The PNG files, and their names by heading."""
    result, partial = found.result, functools.partial
    known: Any = truth
    pictures: dict[str, Callable[..., Any]] = {
        "estimates": partial(
            plots.weights, result, known and known.params, intervals=found.intervals
        ),
        "reward": partial(plots.reward, result, known and known.reward),
    }
    if isinstance(result.agent.discount, Discount):
        true = known and known.agent.discount
        band = False if found.band is None else found.band
        pictures["discount"] = partial(plots.discount, result, true, band=band)
    if not remembers(result.agent):
        pictures["choices"] = partial(plots.choices, result)
    if reported(result).empty:
        del pictures["estimates"]
    if not isinstance(result, SampledResult) and is_grid(result.mdp):
        chances = policy(result.mdp, result.reward, result.agent, steps=1)
        pictures["map"] = partial(plots.policy_map, result.mdp, chances, result.reward)
    headings, tables = {"Everyone pooled": list(pictures)}, {"estimates": reported(result)}
    for number, (name, fit) in enumerate(found.populations.items(), 1):
        own: dict[str, Callable[..., Any]] = {"estimates": partial(plots.weights, fit)}
        if all(isinstance(agent.discount, Discount) for agent in fit.agents.values()):
            own["discount"] = partial(plots.discount, fit)
        differing = [
            x for x in fit.subjects if f"sd({x})" in fit.subjects and fit.subjects[f"sd({x})"].any()
        ]
        own |= {
            f"subjects{i}": partial(plots.subjects, fit, x) for i, x in enumerate(differing[:4], 1)
        }
        own = {f"population{number}_{kind}": draw for kind, draw in own.items()}
        pictures, headings[name] = pictures | own, list(own)
        tables[f"population{number}_estimates"] = fit.table
    for name, draw in pictures.items():
        height = height_for(tables[name]) if name in tables else 4.2
        figure = Figure(figsize=(6, height), layout="constrained")
        draw(ax=figure.subplots())
        figure.savefig(place / f"{name}.png", dpi=130)
    return headings
