"""A sweep's table as text, and as one HTML file that needs nothing else."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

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
]
_PICKED = "Seeds in which each assumed agent has the best held-out likelihood; ties are shared"
_TIE = 1e-7
"""Log-likelihoods per decision this close differ only by where the optimiser stopped."""


def medians(table: pd.DataFrame) -> pd.DataFrame:
    """The median over seeds of each measure."""
    shown = [name for name in _SHOWN if name in table]
    return _labelled(table).groupby(_GROUPS, sort=False)[shown].median()


def confusion(table: pd.DataFrame) -> pd.DataFrame | None:
    """How often each assumed agent has the best held-out likelihood. Those that tie share it."""
    keys, fitted = ["world", "episodes", "true_agent"], _labelled(table).dropna(subset="held_out")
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
    """The sweep in a screenful."""
    body = medians(table).to_string(float_format="{:.3g}".format, max_rows=60)
    trouble = [f"{count} x {cause}" for cause, count in _causes(table).head(5).items()]
    parts = [f"{_headline(table)} Medians over seeds:", body]
    if (picked := confusion(table)) is not None:
        parts += [f"{_PICKED}:", picked.to_string(max_rows=60)]
    return "\n\n".join([*parts, *trouble])


def write(place: Path, config: SweepConfig, table: pd.DataFrame) -> None:
    """Write each plot as a PNG, and `report.html` with them inside it."""
    images = []
    for number, plot in enumerate(config.plots or [_default_plot(table)], 1):
        figure = Figure(figsize=(6.4, 4.4), layout="constrained")
        plots.sweep(table, plot.x, plot.y, by=plot.by, log=plot.log, ax=figure.subplots())
        figure.savefig(place / f"plot{number}.png", dpi=110)
        text = f"{', '.join(np.atleast_1d(plot.y))} against {plot.x}"
        images.append(pages.image(place / f"plot{number}.png", text))
    picked, causes = confusion(table), _causes(table)
    parts = [
        f"<p>{_headline(table)}</p>",
        *images,
        f"<h2>{_PICKED}</h2>{picked.to_html(border=0)}" if picked is not None else "",
        "<h2>Medians over seeds</h2>",
        medians(table).reset_index().to_html(index=False, border=0, float_format="{:.3g}".format),
        "<h2>Cells that failed or did not converge</h2>" + causes.to_frame().to_html(border=0)
        if len(causes)
        else "",
    ]
    pages.write(place, config.title, parts, config)


def _labelled(table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(episodes=table["episodes"].map("{:,.0f}".format))


def _headline(table: pd.DataFrame) -> str:
    converged, failed = table["converged"].sum(), table["failed"].sum()
    return f"{len(table):,} cells: {converged:,} converged, {failed:,} failed."


def _causes(table: pd.DataFrame) -> pd.Series:
    return table.loc[~table["converged"], "cause"].value_counts()


def _default_plot(table: pd.DataFrame) -> Plot:
    x = "episodes" if table["episodes"].nunique() > 1 else "true_agent"
    return Plot(x=x, y="held_out", by="assumed_agent")
