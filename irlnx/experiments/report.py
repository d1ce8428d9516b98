"""A sweep's table as text, and as one HTML file that needs nothing else."""

import functools
from pathlib import Path

import numpy as np
import pandas as pd

from irlnx import plots
from irlnx.experiments import pages
from irlnx.experiments.schema import Plot, SweepConfig

_GROUPS = ["world", "true_agent", "assumed_agent", "episodes"]
_SHOWN = [
    "held_out",
    "classical",
    "further",
    "error",
    "shaping_distance",
    "epic",
    "starc",
    "regret",
    "null_per_state",
    "shaping_effect",
    "unidentified",
]
_PICKED = "Seeds in which each assumed agent has the best held-out likelihood; ties are shared"
_TIE = 1e-7
"""Log-likelihoods per decision this close differ only by where the optimiser stopped."""


def medians(table: pd.DataFrame) -> pd.DataFrame:
    """Return the median over seeds of the main measures in a sweep's `table` of fits.

    The result has a row for each world, true agent, assumed agent and sample size.
    """
    shown = [name for name in _SHOWN if name in table]
    return _labelled(table).groupby([*_GROUPS, *_pairs(table)], sort=False)[shown].median()


def confusion(table: pd.DataFrame) -> pd.DataFrame | None:
    """Count the seeds in which each assumed agent has the best held-out likelihood.

    The result has a row for each world, sample size and true agent, and a column for each assumed
    agent. Agents that tie share the seed. It is None if no sample was fitted by two agents.
    """
    keys = ["world", "episodes", *_pairs(table), "true_agent"]
    fitted = _labelled(table).dropna(subset="held_out")
    samples = [fitted[key] for key in (*keys, "seed")]
    scores = fitted["held_out"].groupby(samples, sort=False)
    if not len(fitted) or scores.size().max() < 2:
        return None
    best = fitted["held_out"] >= scores.transform("max") - _TIE
    shares = fitted.assign(share=best / best.groupby(samples).transform("sum"))
    wins = shares.groupby([*keys, "assumed_agent"], sort=False)["share"].sum().round(6)
    wins = wins.astype(int) if (wins % 1 == 0).all() else wins
    counts = wins.unstack(fill_value=0).reindex(wins.index.droplevel(-1).unique())
    return counts.reindex(columns=table["assumed_agent"].unique(), fill_value=0)


def summary(table: pd.DataFrame) -> str:
    """Return the text of a sweep's `summary.txt`, from its `table` with a row for each fit.

    It has the counts of fits that converged and failed, the medians over seeds, how often each
    assumed agent predicted best, and the commonest causes of failure.
    """
    body = medians(table).to_string(float_format="{:.3g}".format, max_rows=60)
    trouble = [f"{count} x {cause}" for cause, count in _causes(table).head(5).items()]
    parts = [f"{_headline(table)} Medians over seeds:", body]
    if (picked := confusion(table)) is not None:
        parts += [f"{_PICKED}:", picked.to_string(max_rows=60)]
    return "\n\n".join([*parts, *trouble])


def write(place: Path, config: SweepConfig, table: pd.DataFrame) -> None:
    """Write a sweep's `report.html`, and each of its plots as a PNG file, into the folder `place`.

    `table` has a row for each fit. The page embeds the plots and the tables that summarise it.
    """
    parts = [f"<p>{_headline(table)}</p>"]
    for number, plot in enumerate(config.plots or [_default_plot(table)], 1):
        draw = functools.partial(plots.sweep, table, **dict(plot))
        text = f"{', '.join(np.atleast_1d(plot.y))} against {plot.x}"
        parts.append(pages.figure(place / f"plot{number}.png", draw, (6.4, 4.4), text))
    if (picked := confusion(table)) is not None:
        parts.append(f"<h2>{_PICKED}</h2>{picked.to_html(border=0)}")
    shown = medians(table).reset_index()
    parts.append("<h2>Medians over seeds</h2>")
    parts.append(shown.to_html(index=False, border=0, float_format="{:.3g}".format))
    if len(causes := _causes(table)):
        parts.append("<h2>Cells that failed or did not converge</h2>")
        parts.append(causes.to_frame().to_html(border=0))
    pages.write(place, config.title, parts, config)


def _pairs(table: pd.DataFrame) -> list[str]:
    """Return the name of the column with each cell's number of pairs in a list, if there is one."""
    return ["pairs"] if "pairs" in table else []


def _labelled(table: pd.DataFrame) -> pd.DataFrame:
    """Return the table with its sample sizes as text, such as "1,000" and "inf"."""
    return table.assign(episodes=table["episodes"].map("{:,.0f}".format))


def _headline(table: pd.DataFrame) -> str:
    """Return a sentence that counts a sweep's fits, or cells: in all, converged and failed."""
    converged, failed = table["converged"].sum(), table["failed"].sum()
    return f"{len(table):,} cells: {converged:,} converged, {failed:,} failed."


def _causes(table: pd.DataFrame) -> pd.Series:
    """Count the fits in a sweep's `table` that failed or did not converge, by their cause."""
    return table.loc[~table["converged"], "cause"].value_counts()


def _default_plot(table: pd.DataFrame) -> Plot:
    """Return the settings of the plot that a sweep's report has if its config lists none.

    It shows each assumed agent's held-out log-likelihood against the sample size, or against the
    true agent if `table` has only one size.
    """
    x = "episodes" if table["episodes"].nunique() > 1 else "true_agent"
    if _pairs(table) and table["pairs"].nunique() > 1:
        x = "pairs"
    return Plot(x=x, y="held_out", by="assumed_agent")
