"""Posteriors by NumPyro's NUTS, pooled or with a hierarchy over subjects."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd

from irlnx import memory
from irlnx.agent import Agent
from irlnx.data import Demonstrations
from irlnx.errors import ConvergenceError, ConvergenceWarning, InputError, check_count
from irlnx.estimation.maximum import estimate
from irlnx.fitting.hierarchy import Chains, Hierarchy
from irlnx.likelihood.population.covariates import designs
from irlnx.likelihood.specification import MONEY, Condition, Specification, as_names, by_name
from irlnx.planning.arguments import as_key
from irlnx.progress import Progress
from irlnx.results import display
from irlnx.rewards import RewardModel
from irlnx.tables.reader import Source
from irlnx.worlds import MDP

_MIXED = 1.05
"""The largest split R-hat that counts as converged."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Posterior(display.Summarised):
    """What `posterior` returns.

    Attributes:
        table: Each parameter's `mean`, `sd`, central 95% interval (`low`, `high`), split `r_hat`
            and effective sample size `ess`. One that varies is the median subject's, and has a
            `spread(name)`.
        draws: The draws of those, indexed by chain and draw.
        subjects: The same table for each subject's own values, if any vary.
        divergences: How many draws diverged.
        converged: Whether none did, and every R-hat is at most 1.05.
        notes: What a reader should know before trusting the numbers.
    """

    table: pd.DataFrame
    draws: pd.DataFrame
    subjects: pd.DataFrame | None
    divergences: int
    converged: bool
    notes: tuple[str, ...]
    _chains: Chains | None = None

    def loo(self) -> pd.Series:
        """Leave-one-episode-out cross-validation, by ArviZ's Pareto-smoothed importance sampling.

        It gives `elpd`, the expected log-likelihood of new episodes by the same subjects, with its
        `stderr`; `p_loo`, the effective number of parameters; and how many episodes are
        `unreliable`. It warns if any are. Those have a Pareto k above ArviZ's threshold for S
        draws, which is 1 - 1 / log10(S) and at most 0.7.
        """
        try:
            from arviz_stats.base import array_stats
        except ImportError:
            raise InputError("loo needs ArviZ: pip install 'irlnx[numpyro]'.") from None
        if self._chains is None:
            raise InputError(
                "This posterior is from a file of format 1 or 2, which lacks the decisions that "
                "loo needs. Call irlnx.posterior again."
            )
        heights = self._chains.log_likelihoods()
        elpd, shape, size = heights.mean((1, 2)), *np.zeros((2, len(heights)))
        # An episode that is certain under every draw has no tail to fit.
        if (varies := np.ptp(heights, (1, 2)) > 1e-9).any():
            try:
                elpd[varies], shape[varies], size[varies] = array_stats.loo(heights[varies])
            except ValueError as error:
                raise InputError(
                    f"ArviZ cannot fit a tail to these {len(self.draws):,} draws ({error}). Call "
                    "irlnx.posterior with more draws= and warmup=."
                ) from None
        threshold = min(1 - 1 / np.log10(len(self.draws)), 0.7)
        if unreliable := np.sum(varies & ~(shape <= threshold)):
            warnings.warn(
                f"{unreliable:,} episodes sway the posterior too much for this estimate of leaving "
                "them out. Raise draws, or use irlnx.compare.",
                stacklevel=2,
            )
        stderr = np.sqrt(len(elpd)) * elpd.std()
        return pd.Series(
            {"elpd": elpd.sum(), "stderr": stderr, "p_loo": size.sum(), "unreliable": unreliable}
        )

    def _shown(self) -> tuple[dict[str, str], pd.DataFrame, tuple[str, ...]]:
        facts = {
            "Draws": f"{len(self.draws):,} in {self.draws.index.levshape[0]} chains",
            "Divergences": str(self.divergences),
            "Converged": "yes" if self.converged else "NO",
        }
        return facts, self.table.map("{:.4g}".format), self.notes


def posterior(
    key: jax.Array | int,
    mdp: MDP,
    demos: Demonstrations,
    model: RewardModel,
    agent: Agent,
    *,
    learn: Iterable[str] = (),
    priors: Mapping[str, Any] | None = None,
    varying: Iterable[str] = (),
    covariates: Mapping[str, str] | None = None,
    subjects: Source | None = None,
    trials: Source | None = None,
    draws: int = 1000,
    warmup: int = 500,
    chains: int = 4,
    dtype: Any = None,
    progress: bool | None = None,
) -> Posterior:
    """Draws from the posterior of what `fit` would estimate. It needs the extra `numpyro`.

    Args:
        key: A JAX random key, or a seed.
        mdp: The world.
        demos: The decisions.
        model: The family of rewards.
        agent: The agent.
        learn: As for `fit`.
        priors: NumPyro distributions by name; one for an array holds for each entry. By default a
            reward's is normal, at 5 times the size that changes the reward by 1 / beta; a bounded
            parameter's is uniform; and a positive one's is LogNormal(0, 1.5). That of the
            `"amount"` of a dated payment is cut to the half above zero. NumPyro's
            `ImproperUniform` is a flat prior.
        varying: Parameters of which each subject has their own. They are normal on the scale on
            which the prior has no bounds, such as log k. The prior of their standard deviation
            there is `priors["spread(k)"]`, by default half-normal at 1 or at that size.
        covariates: As for `fit_population`, on that same scale. The prior of a coefficient such as
            `"k:age"` is by default normal, at 1 or that size for each standard deviation of its
            column. The parameter's own prior is for a subject with average covariates.
        subjects: As for `fit_population`.
        trials: As for `fit_population`.
        draws: For each chain, after `warmup`.
        warmup: Draws that tune the sampler.
        chains: How many. They start near the maximum of the likelihood.
        dtype: As for `fit`.
        progress: Whether to show NumPyro's progress bar.
    """
    try:
        from numpyro import infer
    except ImportError:
        raise InputError("posterior needs NumPyro: pip install 'irlnx[numpyro]'.") from None
    priors, varying = by_name("priors", priors), as_names(varying, "varying")
    spec = Specification.of(
        [Condition(mdp, demos, model, agent)],
        learn,
        covariance=None,
        dtype=dtype,
        max_steps=200,
        positive=() if MONEY in priors else None,
    )
    spec.check_plain("A posterior")
    if demos._weighted:
        raise InputError(
            "A posterior cannot allow for sampling weights, and would be too narrow. Use irlnx.fit "
            "or irlnx.fit_population, or read the data without weight=."
        )
    sizes = {
        "num_samples": check_count("draws", draws, 4, 10**7),
        "num_warmup": check_count("warmup", warmup, most=10**7),
        "num_chains": check_count("chains", chains, most=10**4),
    }
    key, formulas = as_key(key), designs(covariates, demos, subjects, trials)
    for keyword, names in (("priors", priors), ("varying", varying), ("covariates", formulas)):
        if fixed := [x for x in names if x in agent.params and x not in spec.learn]:
            raise InputError(f"{fixed[0]!r} is in {keyword}=, so add it to learn= too.")
    own = len(varying) * (demos._groups("subject").max() + 1) if varying else 0
    size = 32.0 * chains * draws * (spec.layout.size + own)
    memory.require(size, "The draws", "Lower draws= or chains=.", host=True)
    with spec.settings.precision():
        with Progress(progress) as report:
            (mode,) = estimate([spec.objective], spec.settings, report)
        if np.isnan(mode.log_likelihood):
            raise ConvergenceError(mode.notes[0])
        hierarchy = Hierarchy(spec, mode.scale, priors, list(varying), formulas)
        dense = [tuple(hierarchy.priors)] if spec.objective.space.estimated.sum() <= 50 else False
        kernel = infer.NUTS(hierarchy, dense_mass=dense, target_accept_prob=0.9)
        sampler = infer.MCMC(
            kernel, **sizes, chain_method="vectorized", progress_bar=bool(progress)
        )
        first, rest = jax.random.split(key)
        sampler.run(rest, init_params=hierarchy.starts(first, mode.params, chains))
        found = jax.device_get(sampler.get_samples(group_by_chain=True))
        divergences = int(sampler.get_extra_fields()["diverging"].sum())
        sites = {name: x for name, x in found.items() if not name.startswith("own(")}
        kept = Chains(spec, mode.params, hierarchy.varying, dict(formulas), hierarchy.bounds, sites)
        return _concluded(hierarchy, found, divergences, kept)


def _concluded(
    model: Hierarchy, found: dict[str, np.ndarray], divergences: int, chains: Chains
) -> Posterior:
    labels = {name: model.spec.names[at].tolist() for name, at in model.places.items()}
    labels |= {f"spread({k})": [f"spread({x})" for x in labels[k]] for k in model.varying}
    labels |= {name: [name] for columns in model.coefficients.values() for name in columns}
    names = pd.Index([x for group in labels.values() for x in group], name="parameter")
    values = np.concatenate([model.reported(name, found) for name in labels], -1)
    table, subjects, notes = _summarised(values, names), None, []
    if model.varying:
        own = np.concatenate([found[f"own({name})"] for name in model.varying], -1)
        axes = (
            model.spec.conditions[0].demos.subjects,
            [x for k in model.varying for x in labels[k]],
        )
        index = pd.MultiIndex.from_product(axes, names=["subject", "parameter"])
        subjects = _summarised(own.reshape(*own.shape[:2], -1), index)
    r_hat = np.concatenate([x["r_hat"] for x in (table, subjects) if x is not None])
    if not np.all(r_hat <= _MIXED):
        notes.append(
            f"The chains disagree: R-hat reaches {np.max(r_hat):.3g}. Raise warmup and draws, "
            "tighten the priors, or check with irlnx.fit what is not identified."
        )
    if divergences:
        notes.append(
            f"{divergences} draws diverged, so some regions were missed. Tighten the priors."
        )
    if notes and not model.spec.objective.smooth:
        notes.append("A max or a min gives kinks or jumps; backup='boltzmann' is smoother.")
    if notes:
        warnings.warn(" ".join(notes), ConvergenceWarning, stacklevel=3)
    index = pd.MultiIndex.from_product(map(range, values.shape[:2]), names=["chain", "draw"])
    draws = pd.DataFrame(values.reshape(len(index), -1), index, names)
    converged, named = not notes, model.spec.conditions[0].demos.subjects
    if not model.varying and named is not None and len(named) > 1:
        notes.append(
            "This is the posterior given that subjects with equal covariates are alike. To learn "
            "of a population whose members differ, name what differs in varying=."
        )
    return Posterior(table, draws, subjects, divergences, converged, tuple(notes), chains)


def _summarised(values: np.ndarray, index: pd.Index) -> pd.DataFrame:
    """From draws [chains, draws, N]."""
    from numpyro import diagnostics

    low, high = np.quantile(values, [0.025, 0.975], (0, 1))
    with np.errstate(all="ignore"):
        mixing = {
            "r_hat": diagnostics.split_gelman_rubin(values),
            "ess": diagnostics.effective_sample_size(values),
        }
    moments = {"mean": values.mean((0, 1)), "sd": values.std((0, 1)), "low": low, "high": high}
    return pd.DataFrame(moments | mixing, index)
