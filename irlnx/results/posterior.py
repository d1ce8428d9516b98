"""A sample from the posterior, with its diagnostics."""

# The base class declares plain attributes, and some are computed here when first needed.
# mypy: disable-error-code="override"

import functools
import warnings
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import special

from irlnx.errors import ConvergenceWarning, InputError, check_choice
from irlnx.estimation.diagnosis import Estimate
from irlnx.estimation.draws import Draws
from irlnx.estimation.fitted import tails
from irlnx.estimation.sampling import Chains
from irlnx.likelihood.links import Link
from irlnx.likelihood.options import as_names
from irlnx.likelihood.population.population import Population
from irlnx.likelihood.study import Study
from irlnx.results import modes
from irlnx.results.finding import Finding, Function
from irlnx.results.subjects import own_values, subject_table

_FEW_EFFECTIVE = 100
"""An effective sample size below which a mean is off by over a tenth of a standard deviation."""

NOT_MIXED = "not mixed"
"""The status of a parameter on which the chains disagree."""

MIXED = 1.05
"""The largest split R-hat that counts as converged."""

_OF_SUBJECTS = {"estimate": "{}", "stderr": "sd({})"} | {
    name: name + "({})" for name in ("low", "high", "r_hat", "ess")
}
"""The column of `subjects` that each summary of a parameter goes in."""

_POOLED_DRAWS = 4
"""A pooled draw is one solve, and not a batch of them, so this many times as many are used."""


class Sample(Finding):
    """Draws from the posterior of a model's parameters, with their summaries and diagnostics.

    It is what `posterior` finds. An estimate is a posterior mean, and its error a posterior
    standard deviation.

    Attributes:
        table: As for any finding, with each row's central 95% interval, `r_hat` and `ess`.
        values: The draws of the table's rows, indexed by chain and draw.
        divergences: How many draws diverged.
        chains: The draws of the vector, with the study. A file of an early format lacks them.
    """

    def __init__(
        self,
        table: pd.DataFrame,
        values: pd.DataFrame,
        subjects: pd.DataFrame | None,
        divergences: int,
        converged: bool,
        notes: tuple[str, ...],
        chains: Chains | None,
    ) -> None:
        """Hold summaries that are already computed. `of` computes them from a sampler's draws."""
        self.table = table
        self.values = values
        self.subjects = subjects
        self.divergences = divergences
        self.converged = converged
        self.notes = notes
        self.chains = chains

    @classmethod
    def of(cls, chains: Chains, divergences: int) -> Self:
        """Summarise a sampler's draws, and judge whether they can be trusted."""
        study = chains.study
        values = np.apply_along_axis(study.report, -1, chains.params)[..., study.rows]
        names = study.labels[study.rows]
        table = with_status(_summarised(values, names))
        subjects = _subjects(chains)
        r_hat = table["r_hat"].to_numpy()
        if subjects is not None and len(study.classes) == 1:
            r_hat = np.append(r_hat, subjects.filter(like="r_hat("))
        notes = []
        if not np.all(r_hat <= MIXED):
            notes.append(
                f"The chains disagree: R-hat reaches {np.max(r_hat):.3g}. Raise warmup and draws, "
                "tighten the priors, or check with irlnx.fit what is not identified."
            )
        if divergences:
            notes.append(
                f"{divergences} draws diverged, so some regions were missed. Tighten the priors."
            )
        if notes and not study.objective.hints.smooth:
            notes.append("A max or a min gives kinks or jumps; backup='boltzmann' is smoother.")
        converged = not notes
        if converged and (least := table["ess"].min()) < _FEW_EFFECTIVE:
            notes.append(
                f"The least effective sample size is {least:.0f}, so the estimates and intervals "
                "are rough. Raise draws."
            )
        index = pd.MultiIndex.from_product(map(range, values.shape[:2]), names=["chain", "draw"])
        draws = pd.DataFrame(values.reshape(len(index), -1), index, names)
        return cls(
            table, draws, subjects, divergences, converged, (*notes, *_assumed(chains)), chains
        )

    @property
    def doubts(self) -> tuple[str, ...]:
        """The notes that say why the chains have not converged."""
        return tuple(note for note in self.notes if note not in _assumed(self._chains))

    @property
    def _chains(self) -> Chains:
        """The sampler's raw draws. It raises InputError if they are missing, as in an old file."""
        if self.chains is None:
            raise InputError(
                "This posterior is from a file of an earlier format, which has its tables and its "
                "draws, but not its world or its decisions. Call irlnx.posterior again."
            )
        return self.chains

    @functools.cached_property
    def study(self) -> Study:
        """The model and the data whose posterior this is."""
        return self._chains.study

    @property
    def _vectors(self) -> Float[np.ndarray, "draws P"]:
        """The vector of parameters in each draw, with the chains end to end."""
        return self._chains.params.reshape(-1, self._chains.params.shape[-1])

    @functools.cached_property
    def estimate(self) -> Estimate:
        """The posterior mean and variance of each entry of the vector of parameters."""
        return self._moments(self._vectors)

    @functools.cached_property
    def reported(self) -> Estimate:
        """The posterior mean and variance of each number that a result reports."""
        return self._moments(np.apply_along_axis(self.study.report, 1, self._vectors))

    def _moments(self, values: Float[np.ndarray, "draws K"]) -> Estimate:
        """Return an `Estimate` with the draws' means and variances, and no correlations."""
        status = np.full(values.shape[1], "ok", object)
        return Estimate(
            params=values.mean(0),
            status=status,
            covariance=np.diag(values.var(0)),
            log_likelihood=np.nan,
            n_decisions=np.nan,
            converged=self.converged,
            steps=0,
            notes=(),
            rank=None,
            clusters=None,
        )

    @property
    def shown(self) -> pd.DataFrame:
        return self.table if self.chains is None else super().shown

    @functools.cached_property
    def params(self) -> dict[str, Any]:
        return self.table["estimate"].to_dict() if self.chains is None else super().params

    @functools.cached_property
    def stderr(self) -> dict[str, Any]:
        return self.table["stderr"].to_dict() if self.chains is None else super().stderr

    @functools.cached_property
    def covariance(self) -> pd.DataFrame:
        return self.values.cov(ddof=0)

    @property
    def centres(self) -> np.ndarray:
        """Evenly spaced draws of the vector, over which a prediction's point estimate is a mean.

        There are at most 4,096, or 256 for a population.
        """
        return self._thinned(256 if self.subjects is not None else 4096)

    def _thinned(self, most: int) -> np.ndarray:
        """Return up to `most` evenly spaced draws of the vector of parameters."""
        vectors = self._vectors
        return vectors[np.linspace(0, len(vectors) - 1, min(most, len(vectors))).astype(int)]

    def intervals(
        self, method: str | None, level: float, names: Any, draws: int, by: str | None
    ) -> pd.DataFrame:
        """Return the posterior mean and central interval at `level` of each parameter in `names`.

        `method` must be None. `draws` and `by` are for a bootstrap, and are ignored.
        """
        _check_no_method("method", method is None)
        wanted = list(self.shown.index if names is None else as_names(names, "names"))
        for name in set(wanted).difference(self.table.index):
            check_choice("parameter", name, self.table.index)
        low, high = np.quantile(self.values[wanted], tails(level), 0)
        return self.table.loc[wanted, ["estimate"]].assign(low=low, high=high, method="posterior")

    def summarised(self, function: Function, link: Link, level: float) -> pd.DataFrame:
        """Summarise the posterior of each number that `function` of the parameters returns.

        There is a row for each, with its mean as `estimate`, its standard deviation as `stderr`,
        and its central interval at `level`. `p` is twice the chance of its less likely sign. `link`
        is ignored.
        """
        values = np.apply_along_axis(function, 1, self._vectors)
        low, high = np.quantile(values, tails(level), 0)
        p = 2 * np.minimum((values > 0).mean(0), (values < 0).mean(0))
        columns = {"estimate": values.mean(0), "stderr": values.std(0), "low": low, "high": high}
        return pd.DataFrame(columns | {"p": p})

    def draws(
        self, method: bool | str, level: float, count: int, refits: int, entries: Any = None
    ) -> Draws:
        """Return up to `count` evenly spaced posterior draws, or four times as many if pooled.

        `method` must be True. The other arguments are for a fit, and are ignored.
        """
        _check_no_method("intervals", method is True)
        return Draws(
            self._thinned(count if self.subjects is not None else _POOLED_DRAWS * count), []
        )

    def caution(self, changed: bool) -> None:
        """Warn that a prediction is in doubt if the chains did not converge."""
        if not self.converged:
            text = f"This prediction is from chains that did not converge. {self.notes[0]}"
            warnings.warn(text, ConvergenceWarning, stacklevel=4)

    def facts(self) -> dict[str, str]:
        return {
            "Draws": f"{len(self.values):,} in {self.values.index.levshape[0]} chains",
            "Divergences": str(self.divergences),
            "Converged": "yes" if self.converged else "NO",
        }

    def loo(self) -> pd.Series:
        """Estimate the log-likelihood of left-out episodes, by Pareto-smoothed importance sampling.

        Return its total `elpd` with its `stderr`, the effective number of parameters `p_loo`, and
        how many episodes are `unreliable`. It warns if any are.
        """
        try:
            from arviz_stats.base import array_stats
        except ImportError:
            raise InputError("loo needs ArviZ: pip install 'irlnx[numpyro]'.") from None
        pointwise = self._chains.pointwise()
        elpd = pointwise.mean((1, 2))
        shape = np.zeros(len(pointwise))
        size = np.zeros(len(pointwise))
        # An episode that is certain under every draw has no tail to fit.
        if (varies := np.ptp(pointwise, (1, 2)) > 1e-9).any():
            try:
                elpd[varies], shape[varies], size[varies] = array_stats.loo(pointwise[varies])
            except ValueError as error:
                raise InputError(
                    f"ArviZ cannot fit a tail to these {len(self.values):,} draws ({error}). Call "
                    "irlnx.posterior with more draws= and warmup=."
                ) from None
        threshold = min(1 - 1 / np.log10(len(self.values)), 0.7)
        if unreliable := np.sum(varies & ~(shape <= threshold)):
            warnings.warn(
                f"{unreliable:,} episodes sway the posterior too much for this estimate of leaving "
                "them out. Raise draws, or use irlnx.compare.",
                stacklevel=3,
            )
        stderr = np.sqrt(len(elpd)) * elpd.std()
        return pd.Series(
            {"elpd": elpd.sum(), "stderr": stderr, "p_loo": size.sum(), "unreliable": unreliable}
        )


def with_status(table: pd.DataFrame) -> pd.DataFrame:
    """Return a copy of a posterior's table with a `status`: "not mixed" unless R-hat <= 1.05.

    The other rows are "ok".
    """
    table = table.copy()
    table.insert(2, "status", np.where(table["r_hat"] <= MIXED, "ok", NOT_MIXED).astype(object))
    return table


def subject_columns(name: str, summaries: pd.DataFrame) -> dict[str, np.ndarray]:
    """Rename the posterior summaries of the parameter `name` as columns of the table of subjects.

    `summaries` has a row for each subject. For `"k"` the keys are `k`, `sd(k)`, `low(k)`,
    `high(k)`, `r_hat(k)` and `ess(k)`.
    """
    return {title.format(name): summaries[x].to_numpy() for x, title in _OF_SUBJECTS.items()}


def _check_no_method(keyword: str, is_default: bool) -> None:
    """Raise InputError unless the argument `keyword`, which picks a kind of interval, `is_default`.

    A posterior has only one kind, the percentiles of its draws.
    """
    if not is_default:
        raise InputError(
            f"A posterior's intervals are percentiles of its draws. Drop {keyword}=, or use "
            "irlnx.fit for Wald's, a profile or a bootstrap."
        )


def _assumed(chains: Chains) -> list[str]:
    """Return a note for each assumption that may make this posterior too narrow.

    They are that several subjects are alike, and that estimated transitions are exact. A fit's
    standard errors allow for both.
    """
    study = chains.study
    notes = []
    subjects = study.evidence[0].subjects
    if (
        chains.offsets is None
        and len(study.classes) == 1
        and subjects is not None
        and len(subjects) > 1
    ):
        notes.append(
            "This is the posterior given that subjects with equal covariates are alike. To learn "
            "of a population whose members differ, name what differs in varying=."
        )
    if next(iter(study.classes.values())).allows_for_dynamics:
        notes.append(
            "This is the posterior given that the transitions are exactly as estimated. The "
            "intervals of irlnx.fit allow for their noise too."
        )
    return notes


def _subjects(chains: Chains) -> pd.DataFrame | None:
    """Return a row for each subject, with the posterior of their class and their own parameters.

    Return None if the study is pooled, so that all subjects are alike.
    """
    if not isinstance(chains.study, Population):
        return None
    population = chains.population
    if population.switching is not None:
        found = modes.inferred(population, chains.params.mean((0, 1)))
        return subject_table(population, modes.by_subject(population, found), {})
    joint = chains.log_priors()
    if len(population.classes) > 1:
        joint += chains.by_class(population.owner)
    # Each subject's class is drawn too, by the Gumbel-max trick.
    drawn = (joint + np.random.default_rng(0).gumbel(size=joint.shape)).argmax(-1)
    values: dict[str, np.ndarray] = {}
    for at in np.ndindex(drawn.shape[:2]):
        z = np.zeros((drawn.shape[2], 0)) if chains.offsets is None else chains.offsets[at]
        offsets = [z[:, None, : len(group.units)] for group in population.groups]
        for name, by_class in own_values(population, chains.params[at], offsets).items():
            own = values.setdefault(name, np.empty(drawn.shape))
            own[at] = np.take_along_axis(by_class, drawn[at][:, None], 1)[:, 0]
    columns: dict[str, np.ndarray] = {}
    for name, own in values.items():
        columns |= subject_columns(name, _summarised(own, None))
    return subject_table(population, special.softmax(joint, -1).mean((0, 1)), columns)


def _summarised(
    values: Float[np.ndarray, "chains draws N"], index: pd.Index | None
) -> pd.DataFrame:
    """Return a row for each of N numbers: its mean, deviation, 95% interval, R-hat and ESS.

    The mean, the standard deviation and the interval skip any draws that are NaN.
    """
    from numpyro import diagnostics

    # A subject who is never of a class that has the parameter has only NaN, of which NumPy warns.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        low, high = np.nanquantile(values, [0.025, 0.975], (0, 1))
        columns = {
            "estimate": np.nanmean(values, (0, 1)),
            "stderr": np.nanstd(values, (0, 1)),
            "low": low,
            "high": high,
            "r_hat": diagnostics.split_gelman_rubin(values),
            "ess": diagnostics.effective_sample_size(values),
        }
    return pd.DataFrame(columns, index)
