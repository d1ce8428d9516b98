"""What was found of a study's parameters, in the terms in which every result asks about it."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from irlnx.estimation.diagnosis import Estimate
from irlnx.estimation.draws import Draws
from irlnx.likelihood.links import Link
from irlnx.likelihood.study import Study
from irlnx.results import integration
from irlnx.results.modes import Inferred, inferred

Function = Callable[[np.ndarray], np.ndarray]
"""A smooth function from the vector of parameters to some numbers. It must take complex ones."""


class Finding:
    """An estimate of a model's parameters with its uncertainty, from a fit or from a posterior.

    It is a maximum of the likelihood, pooled or over a population, or a sample from the posterior.
    A `FitResult` holds one, and has the same methods whichever it is.

    Attributes:
        study: The model and its evidence.
        estimate: The estimate of the vector. For a posterior it has the means and variances.
        reported: The same for the reported numbers.
        converged: Whether the search, or the chains, converged.
        notes: What a reader should know before trusting the numbers.
        subjects: As `FitResult.subjects`.
    """

    study: Study
    estimate: Estimate
    reported: Estimate
    converged: bool
    notes: tuple[str, ...]
    subjects: pd.DataFrame | None

    @functools.cached_property
    def table(self) -> pd.DataFrame:
        """A row for each estimated number: its `estimate`, `stderr` and `status`."""
        found = self.reported
        study = self.study
        columns = {"estimate": found.params, "stderr": found.stderr, "status": found.status}
        return pd.DataFrame(columns, study.labels).iloc[study.rows]

    @property
    def shown(self) -> pd.DataFrame:
        """The rows of `table` that a summary has: all but those of a network's weights."""
        return self.table[~self.study.is_weight_of_network[self.study.rows]]

    @functools.cached_property
    def params(self) -> dict[str, Any]:
        """The estimates by name, and the values that were held fixed."""
        return self.study.by_name(self.reported.params) | self.study.constants

    @functools.cached_property
    def stderr(self) -> dict[str, Any]:
        """The standard errors by name. Those of values that were held fixed are NaN."""
        study = self.study
        errors = np.full(len(study.labels), np.nan)
        errors[study.rows] = self.reported.stderr[study.rows]
        return study.by_name(errors) | dict.fromkeys(study.constants, np.nan)

    @functools.cached_property
    def covariance(self) -> pd.DataFrame | None:
        """The covariance of the rows of `table` that have errors, or None if none have."""
        found = self.reported
        rows = self.study.rows
        if found.covariance is None:
            return None
        rows = rows[found.covered[rows]]
        at = np.cumsum(found.covered)[rows] - 1
        names = self.study.labels[rows]
        return pd.DataFrame(found.covariance[np.ix_(at, at)], names, names)

    @property
    def centres(self) -> Float[np.ndarray, "N P"]:
        """The vectors of parameters over which a prediction is averaged to get its point estimate.

        For a fit there is one row, the estimate itself.
        """
        return self.estimate.params[None]

    @functools.cached_property
    def modes(self) -> Inferred:
        """What the decisions say of their modes at the estimate. Only for modes that switch."""
        study: Any = self.study
        return inferred(study, self.estimate.params)

    @functools.cached_property
    def action_error(self) -> float:
        """How far the log-likelihood moves with more nodes of continuous actions, or else 0."""
        if not integration.applies(self.study) or np.isnan(self.estimate.params).any():
            return 0.0
        return integration.error(self.study, self.typical())

    def typical(self) -> dict[str, dict[str, Any]]:
        """Return, by latent class, the parameters of its median subject with average covariates."""
        classes = zip(self.study.classes.items(), self.study.places, strict=True)
        return {name: spec.by_name(self.estimate.params[at]) for (name, spec), at in classes}

    def intervals(
        self, method: str | None, level: float, names: Any, draws: int, by: str | None
    ) -> pd.DataFrame:
        """Return a row for each parameter in `names`, with `estimate`, `low`, `high` and `method`.

        The arguments are those of `FitResult.intervals`.
        """
        raise NotImplementedError

    def summarised(self, function: Function, link: Link, level: float) -> pd.DataFrame:
        """Estimate each number that a smooth `function` of the vector of parameters returns.

        There is a row for each, with `estimate`, `stderr`, the interval at `level` as `low` and
        `high`, and the `p` of a test against zero. `link` gives the numbers' range.
        """
        raise NotImplementedError

    def draws(
        self, method: bool | str, level: float, count: int, refits: int, entries: Any = None
    ) -> Draws:
        """Return draws of the vector of parameters, from which predictions get their intervals.

        Args:
            method: The `intervals=` of `FitResult.what_if`.
            level: The coverage that the percentiles are to have.
            count: How many draws to make, unless they are a bootstrap's.
            refits: How many a bootstrap makes.
            entries: The only entries of a pooled fit's vector that matter, if not all do.
        """
        raise NotImplementedError

    def caution(self, changed: bool) -> None:
        """Warn if predictions are in doubt: the fit did not converge, or is not identified.

        The second matters only if the prediction is for a `changed` world or agent.
        """
        raise NotImplementedError

    def facts(self) -> dict[str, str]:
        """Return the lines of a summary that say how the estimate was found, by their titles."""
        raise NotImplementedError
