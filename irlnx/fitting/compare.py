"""Ranking models of the same decisions, by information criteria and by cross-validation."""

import dataclasses
import itertools
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

import numpy as np
import pandas as pd

from irlnx.agent import Agent
from irlnx.data import Demonstrations
from irlnx.errors import ConvergenceWarning, InputError, check_choice, check_count
from irlnx.estimation.fitted import critical
from irlnx.estimation.maximum import estimate
from irlnx.estimation.optimise.early_stopping import holding_out
from irlnx.estimation.population.search import estimate_population, joint
from irlnx.likelihood.options import Options
from irlnx.likelihood.population.specification import Population
from irlnx.likelihood.specification import Specification, for_each_agent
from irlnx.progress import Progress, Report
from irlnx.results import display
from irlnx.results.batch import estimate_each
from irlnx.results.fit import FitResult
from irlnx.results.population import PopulationResult
from irlnx.results.sampled import result_of
from irlnx.rewards import RewardModel
from irlnx.worlds import MDP, SampledWorld

_COLUMNS = {
    "parameters": 1,
    "effective_parameters": 1,
    "log_likelihood": 1,
    "aic": 1,
    "bic": 1,
    "held_out": 5,
    "behind": 5,
    "behind_se": 5,
}
"""The numbers in a comparison's table, and the decimals to which each is shown."""

_TIE = 0.01


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison(display.Summarised):
    """What `compare` returns.

    Attributes:
        table: A row for each candidate, best first. `parameters` counts those that are identified.
            With clusters, `aic` and `bic` charge for the `effective_parameters` instead.
            `held_out` is the cross-validated log-likelihood per decision, `behind` how far that is
            below the best, and `behind_se` the standard error of that gap.
        fits: Each candidate's fit to all the data, unless it failed.
        criterion: The column that ranks them: `"held_out"`, or `"bic"` if there were no folds.
        notes: What a reader should know before trusting the ranking.
    """

    table: pd.DataFrame
    fits: dict[str, Any]
    criterion: str
    notes: tuple[str, ...]

    @property
    def best(self) -> str:
        """The name of the first in `table`."""
        return self.table.index[0]

    def by_subject(self, criterion: str = "bic") -> pd.DataFrame:
        """The best model for each subject, from a fit of every candidate to each of them alone.

        A row has each candidate's criterion, the `best`, and its `lead` over the next. Candidates
        that tie are all named in `best`. Those with a population are left out.

        Args:
            criterion: `"bic"` or `"aic"`.
        """
        check_choice("criterion", criterion, ("bic", "aic"))
        specs = {k: x._spec for k, x in self.fits.items() if isinstance(x, FitResult)}
        if len(specs) < 2:
            raise InputError("by_subject needs two candidates that have no population.")
        columns, settled = {}, True
        with Progress() as report:
            for name, spec in specs.items():
                demos, settings = spec.conditions[0].demos, spec.settings._replace(covariance=None)
                demos._groups("subject")
                subjects = pd.Index(demos.subjects, name="subject")
                spec = dataclasses.replace(spec, settings=settings)
                table = estimate_each(spec, subjects, None, report).table
                size = self.fits[name]._n_parameters
                columns[f"{criterion}({name})"] = _criteria(
                    table["log_likelihood"], size, table["n_decisions"]
                )[criterion]
                settled &= table["converged"]
        table = pd.DataFrame(columns)
        gaps = table.sub(table.min(axis=1), axis=0).to_numpy()
        best = [" = ".join(map(str, itertools.compress(specs, row <= _TIE))) for row in gaps]
        return table.assign(best=best, lead=np.sort(gaps)[:, 1], converged=settled)

    def _shown(self) -> tuple[dict[str, str], pd.DataFrame, tuple[str, ...]]:
        table = self.table.round(_COLUMNS).dropna(axis=1, how="all")
        return {"Best": f"{self.best}, by {self.criterion}"}, table, self.notes


def compare(
    mdp: MDP | SampledWorld,
    demos: Demonstrations,
    model: RewardModel | Mapping[str, RewardModel],
    agents: Mapping[str, Agent | Mapping[str, Agent]],
    *,
    learn: Iterable[str] | Mapping[str, Iterable[str]] = (),
    folds: int | None = 5,
    by: str | None = None,
    populations: Mapping[str, Mapping[str, Any]] | None = None,
    progress: bool | None = None,
    **options: Unpack[Options],
) -> Comparison:
    """Fit each agent to the decisions, and rank them.

    A candidate whose fit fails goes last, with a warning. Other keywords are `fit`'s.

    Args:
        mdp: The world.
        demos: The decisions.
        model: The reward model, or one for each name in `agents`.
        agents: The candidates by name. They may differ in stance, discount, aggregator or backup.
            One may be a mapping of latent classes, as for `fit_population`.
        learn: Parameters that each learns if it has them; or a list for each name in `agents`.
        folds: How many for cross-validation, or None to rank by BIC.
        by: What is held out whole: `"subject"` or `"episode"`; by default the first that is known.
        populations: For each candidate whose subjects differ, the keywords of `fit_population`
            that say how, as in `{"mixed": {"varying": ["k"]}}`.
        progress: As for `fit`.
    """
    candidates = _candidates(mdp, demos, model, agents, learn, populations or {}, options)
    if any(isinstance(x, Population) for x in candidates.values()):
        if by == "episode":
            raise InputError("A population is judged on whole subjects. Drop by='episode'.")
        by = "subject"
    fold = None
    if folds is not None:
        units = demos._groups(by).max() + 1
        if units < check_count("folds", folds, 2):
            raise InputError(
                f"{folds} folds need as many {by or 'subjects or episode'}s, and there are "
                f"{units}. Lower folds, or pass folds=None."
            )
        fold = np.random.default_rng(options.get("seed", 0)).permutation(units) % folds
    fits, results, scores, notes = {}, {}, {}, []
    with Progress(progress) as report:
        for name, spec in candidates.items():
            validate: Any = _of_population if isinstance(spec, Population) else _cross_validated
            result, settled, scores[name] = validate(spec, fold, by, _named(name, report))
            notes += [f"{name}: {x}" for x in getattr(result, "_doubts", list)()]
            results[name] = result, settled
            if np.isfinite(result.log_likelihood):
                fits[name] = result
            if not settled:
                cause = "in some folds." if result.converged else f"at all. {result.notes[0]}"
                notes.append(f"The fit of {name!r} did not converge {cause}")
                warnings.warn(notes[-1], ConvergenceWarning, stacklevel=2)
    effects = [(x._evidence[0] or 0) / max(x._n_parameters, 1) for x in fits.values()]
    effect = max(effects, default=1)
    rows = {k: criteria(x, effect) | {"converged": ok} for k, (x, ok) in results.items()}
    table = pd.DataFrame.from_dict(rows, orient="index").reindex(columns=[*_COLUMNS, "converged"])
    if table["effective_parameters"].eq(table["parameters"]).all():
        table = table.drop(columns="effective_parameters")
    table = table.rename_axis("agent").sort_values("bic", kind="stable")
    if fold is None:
        return Comparison(table, fits, "bic", tuple(notes))
    sizes = np.bincount(demos._groups(by)[demos._episodes()[0].episode], demos._weights())
    table = _with_held_out(table, pd.DataFrame(scores), sizes)
    reach = critical(0.95, len(sizes) - 1) * table["behind_se"]
    if close := table.index[1:][(table["behind"] <= reach + 1e-9)[1:]].tolist():
        notes.append(
            f"The data do not tell {table.index[0]!r} from {', '.join(map(repr, close))}: the gap "
            "is within its 95% interval of zero."
        )
    return Comparison(table, fits, "held_out", tuple(notes))


def _candidates(
    mdp: Any,
    demos: Demonstrations,
    model: Any,
    agents: Any,
    learn: Any,
    populations: Mapping[str, Mapping[str, Any]],
    options: Options,
) -> dict[str, Any]:
    """Each one's `Specification` or `Population`, all checked before any is fitted."""
    # Classes are checked as candidates would be, so that each takes what it has of learn and start.
    classes = {
        (name, label): one
        for name, agent in (agents.items() if isinstance(agents, Mapping) else ())
        for label, one in (agent.items() if isinstance(agent, Mapping) else [(None, agent)])
    }
    if not populations and all(label is None for _, label in classes):
        return for_each_agent(mdp, demos, model, agents, learn, options)
    for name in [
        *populations,
        *(x for given in (model, learn) if isinstance(given, Mapping) for x in given),
    ]:
        check_choice("agent", name, agents)

    def of_class(given: Any, name: str, label: Any) -> Any:
        own = given.get(name, ())
        return own.get(label, ()) if isinstance(own, Mapping) else own

    models, learnt = (
        {key: of_class(x, *key) for key in classes} if isinstance(x, Mapping) else x
        for x in (model, learn)
    )
    specs: dict[Any, Specification] = for_each_agent(mdp, demos, models, classes, learnt, options)
    found: dict[str, Any] = {}
    for name, agent in agents.items():
        if isinstance(agent, Mapping) or name in populations:
            own = {
                "" if key[1] is None else str(key[1]): x
                for key, x in specs.items()
                if key[0] == name
            }
            one_reward = not (isinstance(model, Mapping) and isinstance(model[name], Mapping))
            for key in populations.get(name, ()):
                check_choice("keyword in populations=", key, Population.of.__kwdefaults__ or ())
            found[name] = Population.of(own, one_reward, **populations.get(name, {}))
        else:
            found[name] = specs[name, None]
    return found


def _named(name: str, report: Report) -> Report:
    return lambda text, done=None: report(f"{name}: {text}", done)


def _of_population(
    population: Population, fold: np.ndarray | None, _: str, tell: Report
) -> tuple[PopulationResult, bool, Any]:
    """As `_cross_validated`. A subject who is held out has their marginal likelihood."""
    whole = estimate_population(population, tell)
    settled, scores = whole.estimate.converged, np.zeros(0 if fold is None else len(fold))
    for held in () if fold is None else (fold == i for i in range(fold.max() + 1)):
        part = estimate_population(population, tell, ~held, whole.draws)
        scores[held] = np.logaddexp.reduce(
            joint(population, part.estimate.params, part.posteriors), 1
        )[held]
        settled &= part.estimate.converged
    if fold is not None:
        scores *= population.weights
    return PopulationResult(population, whole), settled, scores


def _cross_validated(
    spec: Specification, fold: np.ndarray | None, by: str | None, tell: Report
) -> tuple[FitResult, bool, Any]:
    """The fit, whether all folds converged too, and each unit's held-out log-likelihood."""
    objective, settings = spec.objective, spec.settings
    (whole,) = spec.estimate(tell)
    if fold is None or np.isnan(whole.log_likelihood):
        return result_of(spec, whole), whole.converged, fold if fold is None else np.nan * fold
    by_unit, scores = spec.units.counts(by), np.zeros(len(fold))
    kept = (by_unit.T @ (fold != i) for i in range(fold.max() + 1))
    objectives = [objective.with_counts(counts.astype(settings.dtype)) for counts in kept]
    if settings.held_out:
        episodes, of_episode = (
            spec.units.counts("episode"),
            fold[spec.conditions[0].demos._groups(by)],
        )
        objectives = [
            holding_out(x, episodes[of_episode != i], settings) for i, x in enumerate(objectives)
        ]
    # Folds start afresh: from the estimate, what they never see would keep its held-out value.
    parts = estimate(objectives, settings._replace(covariance=None), tell)
    with settings.precision():
        for i, part in enumerate(parts):
            scores[fold == i] = objective.by_subject(part.params, by_unit[fold == i])
    return result_of(spec, whole), all(x.converged for x in (whole, *parts)), scores


def criteria(result: Any, design_effect: float = 1.0) -> dict[str, Any]:
    """A fit's size, log-likelihood, AIC and BIC.

    Where clusters differ, a useless parameter raises the likelihood by more than it would with
    independent decisions. So it is the effective parameters that are charged for, as by Takeuchi
    (1976) and by Gao and Song (2010), and BIC's sample size is the number of clusters. A fit that
    has not measured its own effective parameters has `design_effect` times its count.
    """
    measured, units = result._evidence
    # With few clusters the measure is noisy, and differences between them cannot lessen the noise.
    effective = max(measured or design_effect * result._n_parameters, result._n_parameters)
    sizes = {"parameters": result._n_parameters, "effective_parameters": effective}
    return sizes | _criteria(result.log_likelihood, effective, units)


def _criteria(log_likelihood: Any, parameters: float, units: Any) -> dict[str, Any]:
    # With under eight units, the logarithm would make BIC more lenient than AIC.
    return {
        "log_likelihood": log_likelihood,
        "aic": 2 * parameters - 2 * log_likelihood,
        "bic": np.maximum(np.log(units), 2) * parameters - 2 * log_likelihood,
    }


def _with_held_out(table: pd.DataFrame, scores: pd.DataFrame, sizes: np.ndarray) -> pd.DataFrame:
    """Ranked by held-out likelihood. Gaps are paired, unit by unit."""
    table = table.assign(held_out=scores.sum(skipna=False) / sizes.sum())
    table = table.sort_values("held_out", ascending=False, kind="stable")
    gaps = scores.rsub(scores[table.index[0]], axis=0)
    behind = gaps.sum(skipna=False) / sizes.sum()
    spread = (gaps - np.outer(sizes, behind)).std() * np.sqrt(len(sizes)) / sizes.sum()
    return table.assign(behind=behind, behind_se=spread)
