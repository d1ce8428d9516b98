"""How objects in files of earlier formats become today's. `docs/saving.md` lists the changes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import pandas as pd

from irlnx.estimation.diagnosis import Estimate
from irlnx.io.codecs import CODECS
from irlnx.io.own_code import check_outputs
from irlnx.likelihood.population.population import Population
from irlnx.likelihood.specification import Specification
from irlnx.results.pooled import PooledMaximum
from irlnx.results.population import PopulationMaximum
from irlnx.results.posterior import Sample, subject_columns, with_status
from irlnx.results.result import FitResult
from irlnx.rewards import Network


def _inputs(arms: list[dict[str, Any]], **fields: Any) -> Specification:
    """Build a fit's specification, giving any options that it lacks the meaning that they had."""
    if "penalty" not in fields:  # In format 1 a network had no penalty, and its weights had errors.
        fields["penalty"] = 0.0
        for arm in arms:
            if isinstance(arm["model"], Network):
                arm["model"] = arm["model"]._with(_errors=True)
    # Before format 3 a table of transitions was taken as known by default, and money had no sign.
    if fields.get("dynamics") is None and arms[0]["mdp"]._is_tabular:
        fields["dynamics"] = "known"
    return CODECS["Specification"].build(arms, **{"positive": (), "supports": {}} | fields)


def _fit(inputs: Specification, found: Estimate, arm: int, reward: Any = None) -> FitResult:
    """Build a pooled fit. In format 2 a sampled world's has a `reward`, to check its code by."""
    result = FitResult(PooledMaximum(inputs, found), arm)
    if reward is not None:
        saved = jax.tree.leaves(reward)
        now = jax.tree.leaves(result.reward(result.mdp.observations[: len(saved[0])]))
        check_outputs({"reward": now}, {"reward": saved})
    return result


def _population(classes: dict[str, Specification], positive: Any, **fields: Any) -> Population:
    """Build a population, moving the weights that it kept `positive` into its classes."""
    for label, spec in classes.items():
        if own := [
            name for name in positive if name in spec.of_reward and name not in spec.positive
        ]:
            start = {name: x for name, x in spec.start.items() if name not in own}
            classes[label] = dataclasses.replace(spec, positive=(*spec.positive, *own), start=start)
    return Population(classes, **fields)


def _posterior(
    table: pd.DataFrame, draws: pd.DataFrame, subjects: Any, chains: Any = None, **rest: Any
) -> FitResult:
    """Build a posterior from its tables, with today's columns. It has no world or decisions."""
    names = {"mean": "estimate", "sd": "stderr"}
    if subjects is not None:
        columns: dict[str, Any] = {}
        for name, rows in subjects.rename(columns=names).groupby("parameter", sort=False):
            columns |= subject_columns(str(name), rows)
        subjects = pd.DataFrame(columns, subjects.index.unique("subject"))
    return FitResult(
        Sample(with_status(table.rename(columns=names)), draws, subjects, chains=None, **rest)
    )


MIGRATIONS: dict[str, Callable[..., Any]] = {
    "Inputs": _inputs,
    "FitResult": _fit,
    "SampledResult": _fit,
    "Population": _population,
    "PopulationResult": lambda population, found: FitResult(PopulationMaximum(population, found)),
    "Posterior": _posterior,
    "Chains": lambda **_: None,
}
"""For each type of object that only formats 1 to 3 have, what builds today's from its fields."""
