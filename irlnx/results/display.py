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
from irlnx.errors import is_number
from irlnx.likelihood.population.population import Population
from irlnx.likelihood.study import Study
from irlnx.likelihood.units import is_weighted
from irlnx.rewards import Linear
from irlnx.risk import Risk
from irlnx.worlds import MDP

_SHOWN = 30
"""Most rows that a summary lists."""

_WIDTH = 88


def described(agent: Agent, mdp: MDP, acts: bool = True) -> str:
    """Describe an agent's stance, discount, risk attitude, noise and backup in one line.

    If `mdp` is a choice between dated payments, the stance and the backup are left out. So they are
    unless it `acts`, if it rates segments by their returns.
    """
    stance = agent.stance if agent.belief is None else "partially naive"
    belief = "" if agent.belief is None else f"; expecting {in_words(agent._believed)}"
    lapse = "" if agent.lapse is None else f"; lapse {agent.lapse:.4g}"
    risk = "" if agent.risk is None else f"; {in_words(agent.risk)}"
    noise = f"inverse temperature {agent.beta:.4g}{lapse}"
    if agent.rating == "regret":
        noise += "; rates by regret"
    elif not acts:
        return f"{in_words(agent.discount)}; {noise}"
    if mdp._is_dated:
        return f"{in_words(agent.discount)}{belief}{risk}; {noise}"
    return f"{stance}; {in_words(agent.discount)}{belief}{risk}; {noise}; {agent.backup} backup"


def in_words(discount: Any) -> str:
    """Describe a discount or a risk, as in `hyperbolic, k = 0.8`, or an aggregator by formula."""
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


def model_facts(study: Study, index: int, agents: Mapping[str, Agent]) -> dict[str, str]:
    """Return the lines of a summary that describe the model and the data, by their titles.

    `agents` has each class's typical member, in the study's condition at `index`.
    """
    world = study.conditions[index].world
    evidence = study.evidence
    facts = {} if world._is_tabular else {"World": repr(world)}
    title = "Typical agent" if isinstance(study, Population) else "Agent"
    acts = any(x._is_choices or x._visits is None for x in evidence)
    kind = "Class" if study.switching is None else "Mode"
    for name, agent in agents.items():
        facts[f"{kind} {name}" if name else title] = described(agent, world, acts)
    if study.scales:
        facts["Differences in"] = ", ".join(study.scales)
    size = [f"{sum(x.n_decisions for x in evidence):,.10g}"]
    if isinstance(study, Population) and study.episodes.subjects is not None:
        size.append(f"by {len(study.weights):,} subjects")
    if len(evidence) > 1:
        size.append(f"in {len(evidence)} sets that share the model")
    if any(x._is_choices and x._has_hidden for x in evidence):
        size.append("with hidden actions")
    if is_weighted(evidence):
        size.append("with sampling weights")
    noun = "Decisions" if all(x._is_choices for x in evidence) else "Observations"
    facts[noun if acts else "Comparisons"] = ", ".join(size)
    if fixed := {k: x for one in (*study.classes.values(), study) for k, x in one.fixed.items()}:
        held = (f"{k} = {x:g}" if is_number(x) else k for k, x in fixed.items())
        facts["Held fixed"] = ", ".join(held)
    return facts


def true_values(study: Study) -> dict[str, float]:
    """Return the values by name from which a fit's data were simulated, to show beside estimates.

    The reward's weights are included only if a linear model can match the true reward exactly. The
    dict is empty for real data, a population, or several sets of evidence.
    """
    (world, demos, model, agent, _), *others = study.conditions
    truth = demos._truth
    if truth is None or others or isinstance(study, Population):
        return {}
    alike = truth["kind"] == type(agent.discount).__name__
    known = {
        name: float(value)
        for name, value in truth["params"].items()
        if np.ndim(value) == 0 and (alike or name in ("beta", "lapse"))
    }
    # Choices show beta times the reward, so at another fixed beta the true weights are others.
    scale = 1 if "beta" in study.positions else truth["params"]["beta"] / agent.beta
    bound: Any = model.bind(world)
    is_linear = (
        type(bound) is Linear and bound._mdp is None and not isinstance(truth["reward"], dict)
    )
    if not is_linear or (scale != 1 and agent._tells_outcomes_apart):
        return known
    features, reward = (x[world.available] for x in (bound.features, scale * truth["reward"]))
    weights, _, rank, _ = np.linalg.lstsq(features, reward)
    if rank == len(weights) and abs(features @ weights - reward).max() <= 1e-6 * abs(reward).max():
        known |= dict(zip(bound.names, weights.round(12).tolist(), strict=True))
    return known


def labelled(name: Any) -> Any:
    """Return a parameter's name for display, with "(inverse temperature)" added if it is beta.

    Readers might otherwise take beta for the present bias.
    """
    is_beta = isinstance(name, str) and re.fullmatch(r"(spread\()?beta(\[.*\])?(\)|:.+)?", name)
    return f"{name} (inverse temperature)" if is_beta else name


def estimates(table: pd.DataFrame, truth: Mapping[str, float] | None = None) -> pd.DataFrame:
    """Format a result's table of estimates as strings, with a column for any values in `truth`.

    The column `status` is dropped if no estimate is in doubt.
    """
    shown = table.assign(estimate=table["estimate"].map("{:.6g}".format))
    for name in table.columns.drop(["estimate", "status"]):
        shown[name] = table[name].map(lambda x: "-" if np.isnan(x) else f"{x:.4g}")
    if truth and not truth.keys().isdisjoint(table.index):
        shown.insert(1, "truth", [f"{truth[x]:.6g}" if x in truth else "-" for x in table.index])
    plain = shown["status"].isin(["ok", "unchecked"]).all()
    return shown.drop(columns="status") if plain else shown


def _shortened(table: pd.DataFrame) -> pd.DataFrame:
    """Return a table of estimates for display, cut to its first 10 and last 5 rows if over 30.

    The agent's parameters come last, and so are kept. The name of beta gets a gloss.
    """
    table = table.rename_axis(None).rename(index=labelled)
    if len(table) <= _SHOWN:
        return table
    gap = pd.DataFrame("", [f"({len(table) - 15} more in .table)"], table.columns)
    return pd.concat([table[:10], gap, table[-5:]])


class Summarised:
    """A result that is shown as some facts, a table and notes."""

    def _shown(self) -> tuple[Mapping[str, str], pd.DataFrame, Iterable[str]]:
        """Return what a summary shows: its header lines by title, its table, and its notes."""
        raise NotImplementedError

    def summary(self) -> str:
        """Return the result as text: what was fitted, a table, and any notes.

        >>> print(result.summary().splitlines()[1])
        Decisions       2,240
        """
        facts, table, notes = self._shown()
        lines = "\n".join(f"{name:<15} {value}" for name, value in facts.items())
        wrapped = [textwrap.fill(f"Note: {note}", _WIDTH, subsequent_indent="  ") for note in notes]
        body = [_shortened(table).to_string()] if len(table) else []
        return "\n\n".join([lines, *body, *wrapped])

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        """Return the summary as HTML, for Jupyter."""
        facts, table, notes = self._shown()
        with pd.option_context("display.max_colwidth", None):
            tables = pd.Series(facts).to_frame().to_html(header=False) + _shortened(table).to_html()
        return tables + "".join(f"<p><b>Note:</b> {html.escape(note)}</p>" for note in notes)
