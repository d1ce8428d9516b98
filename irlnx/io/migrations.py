"""Convert the objects in a file of an earlier format to today's classes, as it is loaded.

CHANGELOG.md says, under "Files", how each format differs from the next.
"""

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
    """Build a fit's `Specification` from the fields of a file in an older format.

    `arms` has the world, data, reward model and agent of each condition that was fitted. Options
    that the format lacked are set to what the library did then, such as no penalty.
    """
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
    """Build a `FitResult` from an older file's specification `inputs` and estimate `found`.

    `arm` is the index of the fitted condition that the result describes. A sampled world's fit in
    format 2 also saved some values of its `reward`. Raise InputError if the user's code no longer
    gives those.
    """
    result = FitResult(PooledMaximum(inputs, found), arm)
    if reward is not None:
        saved = jax.tree.leaves(reward)
        now = jax.tree.leaves(result.reward(result.mdp.observations[: len(saved[0])]))
        check_outputs({"reward": now}, {"reward": saved})
    return result


def _population(classes: dict[str, Specification], positive: Any, **fields: Any) -> Population:
    """Build a `Population`, a model of how subjects differ, from an older file's fields.

    Such a file listed the reward weights that were kept `positive` once, for the whole population.
    They are moved into the specification of each latent class in `classes` that has them.
    """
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
    """Build the `FitResult` of a Bayesian fit from the tables that an older file saved for it.

    The columns "mean" and "sd" become "estimate" and "stderr", and `subjects` gets one row for each
    subject. `chains` is dropped, so the result has no world or decisions.
    """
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
