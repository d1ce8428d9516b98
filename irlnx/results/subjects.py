"""Each subject's own class and parameters, given their decisions."""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from irlnx.likelihood.population.population import Population


def own_values(
    population: Population, params: np.ndarray, offsets: list[np.ndarray]
) -> dict[str, Float[np.ndarray, "N C"]]:
    """Return each subject's value [N, C] of each parameter that differs between subjects, by name.

    A parameter may differ by covariates, a random effect or latent class. Column c has its value
    were the subject of class c, or NaN if that class lacks it or has it as a constant.

    Args:
        population: The population.
        params: Its vector.
        offsets: For each group, the standard normal z [N, C, D] behind the random effects.
    """
    found: dict[str, np.ndarray] = {}
    shape = len(population.weights), len(population.classes)
    for group, z in zip(population.groups, offsets, strict=True):
        names = population.specs[group.classes[0]].names
        at = group.places.entries
        is_own = population.names.to_numpy()[at] != names.to_numpy()
        differs = (is_own & population.space.estimated[at]).any(0)
        differs[[one.entry for one in group.moved]] = True
        members = group.members(params, population.average_covariates, z)
        for i in np.flatnonzero(differs):
            found.setdefault(names[i], np.full(shape, np.nan))[:, group.classes] = members[..., i]
    return found


def subject_table(
    population: Population, chances: np.ndarray, columns: dict[str, Any]
) -> pd.DataFrame:
    """Build the table that `FitResult.subjects` gives, with a row for each subject.

    `chances` [N, C] has their posterior chance of each latent class. With several classes, the
    table starts with the likeliest `class` and each `p(class)`. The given `columns` follow.
    """
    labels = list(population.classes)
    first = {}
    if len(labels) > 1:
        first["class"] = np.array(labels, object)[chances.argmax(1)]
        first |= {f"p({label})": x for label, x in zip(labels, chances.T, strict=True)}
    subjects = population.episodes.subjects
    if subjects is None:
        index = population.episodes.names.rename("episode")
    else:
        index = subjects.rename("subject")
    return pd.DataFrame(first | columns, index)
