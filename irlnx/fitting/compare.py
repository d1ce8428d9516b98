"""Ranking models of the same decisions, by information criteria and by cross-validation."""

import dataclasses
import itertools
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

import numpy as np
import pandas as pd

from irlnx.agent import Agent
from irlnx.errors import ConvergenceError, ConvergenceWarning, InputError, check_choice, check_count
from irlnx.estimation.batches import estimate_each
from irlnx.estimation.fitted import critical
from irlnx.estimation.maximum import estimate
from irlnx.estimation.optimise.early_stopping import holding_out
from irlnx.estimation.population import search
from irlnx.fitting.problem import maximised, result_of
from irlnx.fitting.studies import (
    DIFFERENCES,
    check_all_used,
    each_agent,
    named_errors,
    rereadable,
    study_of,
)
from irlnx.fitting.verbs import Data, Worlds
from irlnx.likelihood.options import Options, by_name
from irlnx.likelihood.population.population import Population
from irlnx.likelihood.study import Study
from irlnx.progress import Progress, Report
from irlnx.results import display
from irlnx.results.maximum import information_criteria
from irlnx.results.pooled import PooledMaximum
from irlnx.results.population import PopulationMaximum
from irlnx.results.result import FitResult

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
"""Candidates tie for a subject if their information criteria are this close."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison(display.Summarised):
    """A ranking of candidate models of the same decisions, which `compare` returns.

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
    fits: dict[str, FitResult]
    criterion: str
    notes: tuple[str, ...]

    @property
    def best(self) -> str:
        """The name of the candidate that ranks first."""
        return self.table.index[0]

    def by_subject(self, criterion: str = "bic") -> pd.DataFrame:
        """Return the best model for each subject, from a fit of every candidate to each alone.

        A row has each candidate's criterion, the `best`, and its `lead` over the next. Candidates
        that tie are all named in `best`. Those with a population are left out.

        Args:
            criterion: `"bic"` or `"aic"`.

        >>> rivals = {"soft": agent, "boltzmann": agent.replace(backup="boltzmann")}
        >>> ranked = irlnx.compare(task.mdp, demos, model, rivals, folds=None)
        >>> ranked.by_subject().shape
        (20, 5)
        """
        check_choice("criterion", criterion, ("bic", "aic"))
        pooled = {
            k: x._finding for k, x in self.fits.items() if isinstance(x._finding, PooledMaximum)
        }
        if len(pooled) < 2:
            raise InputError("by_subject needs two candidates that have no population.")
        evidence = next(iter(pooled.values())).study.evidence
        if len(evidence) > 1:
            raise InputError("by_subject takes one set of evidence. Compare on that set alone.")
        evidence[0]._groups("subject")
        columns = {}
        settled = np.ones(len(evidence[0].subjects), bool)
        with Progress() as report:
            for name, finding in pooled.items():
                settings = finding.study.settings._replace(covariance=None)
                each = estimate_each(
                    dataclasses.replace(finding.study, settings=settings), None, report
                )
                totals, sizes = np.array([(x.log_likelihood, x.n_decisions) for x in each]).T
                found = information_criteria(totals, finding.n_parameters, sizes)
                columns[f"{criterion}({name})"] = found[criterion]
                settled &= [x.converged for x in each]
        table = pd.DataFrame(columns, evidence[0].subjects.rename("subject"))
        gaps = table.sub(table.min(axis=1), axis=0).to_numpy()
        best = [" = ".join(map(str, itertools.compress(pooled, row <= _TIE))) for row in gaps]
        return table.assign(best=best, lead=np.sort(gaps)[:, 1], converged=settled)

    def _shown(self) -> tuple[dict[str, str], pd.DataFrame, tuple[str, ...]]:
        table = self.table.round(_COLUMNS).dropna(axis=1, how="all")
        return {"Best": f"{self.best}, by {self.criterion}"}, table, self.notes


def compare(
    mdp: Worlds,
    demos: Data,
    model: Any,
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
        mdp: As for `fit_population`.
        demos: As for `fit`.
        model: The reward model, or one for each name in `agents`.
        agents: The candidates by name. They may differ in stance, discount, aggregator or backup.
            One may be a mapping of latent classes, as for `fit_population`.
        learn: Parameters that each learns if it has them; or a list for each name in `agents`.
        folds: How many for cross-validation, or None to rank by BIC.
        by: What is held out whole: `"subject"` or `"episode"`; by default the first that is known.
        populations: For each candidate whose subjects differ, the keywords of `fit_population`
            that say how, as in `{"mixed": {"varying": ["k"]}}`.
        progress: As for `fit`.
        **options: Any other keywords of `fit`.

    >>> rivals = {"soft": agent, "boltzmann": agent.replace(backup="boltzmann")}
    >>> compare(task.mdp, demos, model, rivals, folds=None).best
    'soft'
    """
    learn, populations, options = map(rereadable, (learn, populations or {}, options))
    candidates = _candidates(mdp, demos, model, agents, learn, populations, options)
    if any(isinstance(x, Population) and x.unit == "subject" for x in candidates.values()):
        if by == "episode":
            raise InputError("A population is judged on whole subjects. Drop by='episode'.")
        by = "subject"
    first = next(iter(candidates.values()))
    units = next(iter(first.classes.values())).units
    fold = None
    if folds is not None:
        sizes = units.counts(by).sum(1)
        if len(sizes) < check_count("folds", folds, 2):
            raise InputError(
                f"{folds} folds need as many {by or 'subjects or episode'}s, and there are "
                f"{len(sizes)}. Lower folds, or pass folds=None."
            )
        fold = np.random.default_rng(options.get("seed", 0)).permutation(len(sizes)) % folds
    findings = {}
    settled = {}
    scores = {}
    notes = []
    with Progress(progress) as report:
        for name, study in candidates.items():
            try:
                findings[name] = finding = maximised(study, _named(name, report))
            except ConvergenceError as error:
                notes.append(f"The fit of {name!r} did not converge at all. {error}")
                warnings.warn(notes[-1], ConvergenceWarning, stacklevel=2)
                continue
            settled[name] = finding.converged
            if fold is not None:
                scores[name], in_folds = _held_out(finding, fold, by, _named(name, report))
                settled[name] &= in_folds
            notes += [f"{name}: {note}" for note in finding.doubts()]
            if not settled[name]:
                cause = "in some folds." if finding.converged else f"at all. {finding.notes[0]}"
                notes.append(f"The fit of {name!r} did not converge {cause}")
                warnings.warn(notes[-1], ConvergenceWarning, stacklevel=2)
    good = {k: x for k, x in findings.items() if np.isfinite(x.estimate.log_likelihood)}
    fits = {name: result_of(finding) for name, finding in good.items()}
    effects = [(x.effective_sizes[0] or 0) / max(x.n_parameters, 1) for x in good.values()]
    effect = max(effects, default=1)
    rows = {k: x.criteria(effect) | {"converged": settled[k]} for k, x in findings.items()}
    rows |= {name: {"converged": False} for name in candidates if name not in findings}
    table = pd.DataFrame.from_dict(rows, orient="index").reindex(columns=[*_COLUMNS, "converged"])
    if table["effective_parameters"].eq(table["parameters"]).all():
        table = table.drop(columns="effective_parameters")
    table = table.rename_axis("agent").sort_values("bic", kind="stable")
    if fold is None:
        return Comparison(table, fits, "bic", tuple(notes))
    table = _with_held_out(table, pd.DataFrame(scores, range(len(sizes)), list(rows), float), sizes)
    reach = critical(0.95, len(sizes) - 1) * table["behind_se"]
    if close := table.index[1:][(table["behind"] <= reach + 1e-9)[1:]].tolist():
        notes.append(
            f"The data do not tell {table.index[0]!r} from {', '.join(map(repr, close))}: the gap "
            "is within its 95% interval of zero."
        )
    return Comparison(table, fits, "held_out", tuple(notes))


def _candidates(
    mdp: Any,
    demos: Any,
    model: Any,
    agents: Any,
    learn: Any,
    populations: Mapping[str, Mapping[str, Any]],
    options: Options,
) -> dict[str, Study]:
    """Check the arguments of `compare`, and return each candidate's model and data as a `Study`.

    Nothing is fitted. A candidate's keywords in `populations` replace those in `options`, but
    its `fixed` adds to theirs.
    """
    each = each_agent(mdp, model, agents, learn)
    found = {}
    for name in populations:
        check_choice("agent", name, agents)
    for name, arguments in each.items():
        own = dict(populations.get(name, {}))
        for key in own:
            check_choice("keyword in populations=", key, (*DIFFERENCES, "positive", "fixed"))
        fixed = by_name("fixed", options.get("fixed")) | by_name("fixed", own.get("fixed"))
        keywords = {**options, **own, "fixed": fixed}
        found[name] = named_errors(name, study_of, mdp, demos, *arguments, keywords)
        named_errors(name, check_all_used, [found[name]], (), own)
    check_all_used(found.values(), learn, options)
    return found


def _named(name: str, report: Report) -> Report:
    """Wrap the progress callback `report`, so that each message starts with `name`."""
    return lambda text, done=None: report(f"{name}: {text}", done)


def _held_out(
    finding: Any, fold: np.ndarray, by: str | None, report: Report
) -> tuple[np.ndarray, bool]:
    """Cross-validate a fitted model: refit it without each fold, and score what was left out.

    Args:
        finding: The fit to all the data.
        fold: The fold of each subject or episode.
        by: Which of those the units are.
        report: Takes reports of progress.

    Returns:
        Each unit's held-out log-likelihood, which in a population is the marginal one; and whether
        the fits of all folds converged.
    """
    study = finding.study
    scores = np.full(len(fold), np.nan)
    masks = [fold == i for i in range(fold.max() + 1)]
    if np.isnan(finding.estimate.log_likelihood):
        return scores, False
    if isinstance(finding, PopulationMaximum):
        draws = finding.found.draws
        try:
            found = [search.estimate_population(study, report, ~held, draws) for held in masks]
        except ConvergenceError:
            return scores, False
        for held, part in zip(masks, found, strict=True):
            joint = study.shares.log_priors(part.estimate.params) + search.by_class(study, part)
            scores[held] = (study.weights * np.logaddexp.reduce(joint, 1))[held]
        return scores, all(part.estimate.converged for part in found)
    settings = study.settings
    by_unit = study.units.counts(by)
    objectives = []
    for held in masks:
        objective = study.objective.with_counts((by_unit.T @ ~held).astype(settings.dtype))
        if settings.held_out:
            kept = ~held[np.concatenate(study.units.groups(by))]
            objective = holding_out(objective, study.units.counts("episode")[kept], settings)
        objectives.append(objective)
    # Folds start afresh: from the estimate, what they never see would keep its held-out value.
    parts = estimate(objectives, settings._replace(covariance=None), report)
    with settings.precision():
        for held, one in zip(masks, parts, strict=True):
            scores[held] = study.objective.by_unit(one.params, by_unit[held])
    return scores, all(one.converged for one in parts)


def _with_held_out(table: pd.DataFrame, scores: pd.DataFrame, sizes: np.ndarray) -> pd.DataFrame:
    """Add `held_out`, `behind` and `behind_se` to a comparison's table, and sort it best first.

    `scores` has the held-out log-likelihood of each subject or episode, with a column for each
    candidate, and `sizes` has their numbers of decisions. The new columns are the log-likelihood
    per decision, its gap to the best candidate's, and the paired standard error of that gap.
    """
    table = table.assign(held_out=scores.sum(skipna=False) / sizes.sum())
    table = table.sort_values("held_out", ascending=False, kind="stable")
    gaps = scores.rsub(scores[table.index[0]], axis=0)
    behind = gaps.sum(skipna=False) / sizes.sum()
    spread = (gaps - np.outer(sizes, behind)).std() * np.sqrt(len(sizes)) / sizes.sum()
    return table.assign(behind=behind, behind_se=spread)
