"""Results as text, and as tables in Jupyter: some facts, a table, and notes."""

import dataclasses
import html
import re
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from irlnx.agent import Agent
from irlnx.discounts import Discount, _Truncated
from irlnx.estimation.diagnosis import Estimate
from irlnx.risk import Risk
from irlnx.worlds import MDP

_SHOWN = 30
"""Most rows that a summary lists."""

_WIDTH = 88


def described(agent: Agent, mdp: MDP) -> str:
    """An agent in one line. A choice between dated payments shows no stance or backup."""
    stance = agent.stance if agent.belief is None else "partially naive"
    belief = "" if agent.belief is None else f"; expecting {in_words(agent._believed)}"
    lapse = "" if agent.lapse is None else f"; lapse {agent.lapse:.4g}"
    risk = "" if agent.risk is None else f"; {in_words(agent.risk)}"
    noise = f"inverse temperature {agent.beta:.4g}{lapse}"
    if mdp.delays is not None:
        return f"{in_words(agent.discount)}{belief}{risk}; {noise}"
    return f"{stance}; {in_words(agent.discount)}{belief}{risk}; {noise}; {agent.backup} backup"


def in_words(discount: Any) -> str:
    """A discount or risk as in `hyperbolic, k = 0.8`, or an aggregator as a config writes it."""
    if not isinstance(discount, Discount | Risk):
        return repr(discount)
    if isinstance(discount, _Truncated):
        return f"{in_words(discount.base)}, to t = {discount.n}"
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", type(discount).__name__).lower()
    name = {"quasi hyperbolic": "quasi-hyperbolic", "rachlin": "Rachlin", "cva r": "CVaR"}.get(
        name, name
    )
    fields = {x.name: getattr(discount, x.name) for x in dataclasses.fields(discount)}
    numbers = {k: x for k, x in fields.items() if isinstance(x, int | float)}
    return ", ".join([name, *(f"{k.replace('_', ' ')} = {x:.4g}" for k, x in numbers.items())])


def errors(kind: str, found: Estimate) -> str:
    """What a fit's standard errors allow for."""
    if kind == "cluster":
        kind += f" ({found.clusters:,} clusters)"
    return kind if found.inflation is None else f"{kind}, allowing for the estimated dynamics"


def labelled(name: Any) -> Any:
    """A parameter's name for readers, who may take a bare beta for present bias."""
    is_beta = isinstance(name, str) and re.fullmatch(r"(spread\()?beta(\[.*\])?(\)|:.+)?", name)
    return f"{name} (inverse temperature)" if is_beta else name


def same_data(one: Any, other: Any) -> bool:
    """Whether two results are of the same decisions."""
    return np.array_equal(one.demos.counts(), other.demos.counts())


def reported(fit: Any) -> pd.DataFrame:
    """A fit's table, without a network's weights."""
    if not hasattr(fit, "_spec"):
        return fit.table
    return fit.table[fit._spec.objective.space.has_error[fit._estimated]]


def estimates(table: pd.DataFrame, truth: Mapping[str, float] | None = None) -> pd.DataFrame:
    """A fit's table, rounded, with any true values beside the estimates."""
    shown = table.assign(
        estimate=table["estimate"].map("{:.6g}".format),
        stderr=table["stderr"].map(lambda x: "-" if np.isnan(x) else f"{x:.4g}"),
    )
    if truth and not truth.keys().isdisjoint(table.index):
        shown.insert(1, "truth", [f"{truth[x]:.6g}" if x in truth else "-" for x in table.index])
    plain = shown["status"].isin(["ok", "unchecked"]).all()
    return shown.drop(columns="status") if plain else shown


def _shortened(table: pd.DataFrame) -> pd.DataFrame:
    """Of a long table the end is kept: the agent's parameters are there."""
    table = table.rename_axis(None).rename(index=labelled)
    if len(table) <= _SHOWN:
        return table
    gap = pd.DataFrame("", [f"({len(table) - 15} more in .table)"], table.columns)
    return pd.concat([table[:10], gap, table[-5:]])


class Summarised:
    """A result that is shown as some facts, a table and notes."""

    def _shown(self) -> tuple[Mapping[str, str], pd.DataFrame, Iterable[str]]:
        raise NotImplementedError

    def summary(self) -> str:
        """The result as text."""
        facts, table, notes = self._shown()
        lines = "\n".join(f"{name:<15} {value}" for name, value in facts.items())
        wrapped = [textwrap.fill(f"Note: {note}", _WIDTH, subsequent_indent="  ") for note in notes]
        return "\n\n".join([lines, *[_shortened(table).to_string()] * bool(len(table)), *wrapped])

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        facts, table, notes = self._shown()
        with pd.option_context("display.max_colwidth", None):
            tables = pd.Series(facts).to_frame().to_html(header=False) + _shortened(table).to_html()
        return tables + "".join(f"<p><b>Note:</b> {html.escape(note)}</p>" for note in notes)
