"""Which mode each decision was made in, under a model whose modes switch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from jax import Array
from jaxtyping import Float

from irlnx import compiling
from irlnx.data import Demonstrations
from irlnx.data.hidden import HIDDEN
from irlnx.errors import InputError
from irlnx.kernels.hidden_markov import ModeChain
from irlnx.likelihood.population.population import Population
from irlnx.likelihood.population.switches import Lanes, Switches
from irlnx.likelihood.population.switching import Switching
from irlnx.pytree import cast

Inferred = dict[str, Any]
"""For each decision, its `"emission"` in each mode, the chance of each mode `"before"` it and
`"smoothed"`, and its mode on the likeliest `"path"`."""


def inferred(study: Population, params: np.ndarray) -> Inferred:
    """Infer the mode of each decision that was fitted, at the vector `params`."""
    objective = study.objective.sized(1)
    with study.settings.precision():
        arguments = cast((objective, params), study.settings.dtype)
        found = compiling.run(_of_objective, *arguments, work=objective.hints.work)
    return {name: np.asarray(values) for name, values in found.items()}


def _of_objective(objective: Switching, params: Array) -> Inferred:
    """Infer the modes of an objective's own decisions, as a function that can be compiled."""
    return _inferred(objective.lanes, *objective.chain_and_emissions(params))


def _of_emissions(
    lanes: Lanes, switches: Switches, params: Array, initial: Array, emissions: Array
) -> Inferred:
    """Infer the modes of any decisions, given their log-probabilities [decisions, K] in each."""
    chain = lanes.chain(switches, params, initial[None])
    return _inferred(lanes, chain, lanes.spread(emissions, lanes.decision))


def _inferred(lanes: Lanes, chain: ModeChain, emissions: Float[Array, "T K L"]) -> Inferred:
    """Filter, smooth and decode the modes, and return the results by decision."""
    found = {
        "emission": emissions,
        "before": chain.filtered(emissions)[1],
        "smoothed": chain.smoothed(emissions),
        "path": chain.likeliest(emissions),
    }
    return {name: lanes.gathered(values) for name, values in found.items()}


def columns_of(study: Population, found: Inferred) -> pd.DataFrame:
    """Return each decision's `mode` on the likeliest path, and its smoothed `p(name)` of each."""
    names = list(study.classes)
    chances = {f"p({name})": x for name, x in zip(names, found["smoothed"].T, strict=True)}
    return pd.DataFrame({"mode": np.array(names, object)[found["path"]]} | chances)


def predicted(
    study: Population, params: np.ndarray, demos: Demonstrations, by_mode: list[Mapping[str, Any]]
) -> tuple[dict[str, np.ndarray], pd.DataFrame]:
    """Mix the modes' predictions of each decision, by what its episode's earlier ones say of them.

    Args:
        study: The model.
        params: Its vector.
        demos: Any decisions in its world.
        by_mode: For each mode, the arrays that `prediction.by_decision` gives for them.

    Returns:
        The same arrays for the agent who switches, and `columns_of` the modes.
    """
    assert study.switching is not None
    stacked = {name: np.stack([x[name] for x in by_mode], 1) for name in by_mode[0]}
    action = demos._episodes()[0].action
    chances = stacked["probability"]
    if chances.ndim == 3:  # Otherwise it is the density of the continuous action that was taken.
        chances = chances[np.arange(len(action)), :, action]
    if "joint" in stacked:
        chances = np.where(action[:, None] == HIDDEN, stacked["joint"].sum(-1), chances)
    chances = np.maximum(chances, np.finfo(np.float32).tiny)
    lanes = Lanes.of(demos, study.switching)
    with study.settings.precision():
        arguments = lanes, study.switches, params, study.mean_shares(params), np.log(chances)
        arguments = cast(arguments, study.settings.dtype)
        found = compiling.run(_of_emissions, *arguments, work=chances.size)
    found = {name: np.asarray(values) for name, values in found.items()}
    before = found["before"].astype(np.float64)
    with np.errstate(invalid="ignore"):  # An action that is unavailable has a Q of -inf.
        mixed = {name: np.einsum("nk,nk...->n...", before, x) for name, x in stacked.items()}
    if "std" in stacked:
        squares = stacked["std"] ** 2 + (stacked["mean"] - mixed["mean"][:, None]) ** 2
        mixed["std"] = np.sqrt(np.einsum("nk,nkm->nm", before, squares))
    if "joint" in stacked:  # Later steps tell of the mode too, and so of a hidden action.
        posterior = np.einsum("nk,nka->na", found["smoothed"] / chances, stacked["joint"])
        mixed["joint"] = posterior * (before * chances).sum(1, keepdims=True)
    return mixed, columns_of(study, found)


def with_own_covariates(study: Population, found: Inferred, demos: Demonstrations) -> pd.DataFrame:
    """Return the fitted decisions, with each one's `probability` given the earlier, and its modes.

    Raise InputError for other `demos`, whose subjects' covariates are not known.
    """
    if demos is not study.evidence[0]:
        raise InputError(
            "These modes depend on covariates, which are known only for the decisions that were "
            "fitted. Call predict() with none, or score held-out subjects with irlnx.compare."
        )
    chances = np.sum(found["before"] * np.exp(found["emission"].astype(np.float64)), 1)
    return demos.to_frame().assign(probability=chances).join(columns_of(study, found))


def by_subject(study: Population, found: Inferred) -> Float[np.ndarray, "N K"]:
    """Return the share of each subject's decisions that were made in each mode."""
    owner = study.owner[study.evidence[0]._episode_of]
    return pd.DataFrame(found["smoothed"]).groupby(owner).mean().to_numpy(np.float64)
