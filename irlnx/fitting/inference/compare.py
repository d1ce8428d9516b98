"""Ranking models of the same decisions, by information criteria and by cross-validation."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

import numpy as np
import pandas as pd

from irlnx.errors import ConvergenceWarning, InputError, check_choice, check_count
from irlnx.fitting.estimation import estimate
from irlnx.fitting.options import Options
from irlnx.fitting.results import display
from irlnx.fitting.results.fit import FitResult
from irlnx.fitting.specification import Condition, Specification
from irlnx.model import MDP, Agent, Demonstrations
from irlnx.progress import Progress, Report
from irlnx.rewards import RewardModel

_COLUMNS = ["parameters", "log_likelihood", "aic", "bic", "held_out", "behind", "behind_se"]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison(display.Summarised):
    """What `compare` returns.

    Attributes:
        table: A row for each candidate, best first. `parameters` counts those that are identified.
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
        """The name of the first in `table`."""
        return self.table.index[0]

    def _shown(self) -> tuple[dict[str, str], pd.DataFrame, tuple[str, ...]]:
        digits = dict.fromkeys(_COLUMNS[:4], 1) | dict.fromkeys(_COLUMNS[4:], 5)
        table = self.table.round(digits).dropna(axis=1, how="all")
        return {"Best": f"{self.best}, by {self.criterion}"}, table, self.notes


def compare(
    mdp: MDP,
    demos: Demonstrations,
    model: RewardModel | Mapping[str, RewardModel],
    agents: Mapping[str, Agent],
    *,
    learn: Iterable[str] | Mapping[str, Iterable[str]] = (),
    folds: int | None = 5,
    by: str | None = None,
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
        learn: Parameters that each learns if it has them; or a list for each name in `agents`.
        folds: How many for cross-validation, or None to rank by BIC.
        by: What is held out whole: `"subject"` or `"episode"`; by default the first that is known.
        progress: As for `fit`.
    """
    candidates = _candidates(mdp, demos, model, agents, learn, options)
    fold = None
    if folds is not None:
        units = demos._groups(by).max() + 1
        if units < check_count("folds", folds, 2):
            raise InputError(
                f"{folds} folds need as many {by or 'subject or episode'}s, and there are {units}. "
                "Lower folds, or pass folds=None."
            )
        fold = np.random.default_rng(options.get("seed", 0)).permutation(units) % folds
    fits, rows, scores, notes = {}, {}, {}, []
    with Progress(progress) as report:
        for name, spec in candidates.items():
            result, settled, scores[name] = _cross_validated(name, spec, fold, by, report)
            rows[name] = _criteria(result) | {"converged": settled}
            if np.isfinite(result.log_likelihood):
                fits[name] = result
            if not settled:
                cause = "in some folds." if result.converged else f"at all. {result.notes[0]}"
                notes.append(f"The fit of {name!r} did not converge {cause}")
                warnings.warn(notes[-1], ConvergenceWarning, stacklevel=2)
    table = pd.DataFrame.from_dict(rows, orient="index").reindex(columns=[*_COLUMNS, "converged"])
    table = table.rename_axis("agent").sort_values("bic", kind="stable")
    if fold is None:
        return Comparison(table, fits, "bic", tuple(notes))
    sizes = np.bincount(demos._groups(by)[demos._episodes()[0].episode])
    table = _with_held_out(table, pd.DataFrame(scores), sizes)
    if close := table.index[1:][table["behind"][1:] <= 2 * table["behind_se"][1:] + 1e-9].tolist():
        notes.append(
            f"The data do not tell {table.index[0]!r} from {', '.join(map(repr, close))}: the gap "
            "is within two standard errors."
        )
    return Comparison(table, fits, "held_out", tuple(notes))


def _candidates(
    mdp: MDP, demos: Demonstrations, model: Any, agents: Any, learn: Any, options: Options
) -> dict[str, Specification]:
    """Every candidate's specification, all checked before any is fitted."""
    if not isinstance(agents, Mapping) or not agents:
        raise InputError("agents must map names to candidates, as in {'naive': Agent(...)}.")
    models: Any = model if isinstance(model, Mapping) else dict.fromkeys(agents, model)
    params = {name: getattr(agent, "params", {}) for name, agent in agents.items()}
    if not isinstance(learn, Mapping):
        wanted = [learn] if isinstance(learn, str) else list(learn)
        for name in wanted:
            check_choice("parameter in learn=", name, {x: 0 for p in params.values() for x in p})
        learn = {name: [x for x in wanted if x in params[name]] for name in agents}
    for name in [*learn, *models]:
        check_choice("agent", name, agents)
    given, found = options.get("start"), {}
    start = {} if given is None else dict(given)
    for name, agent in agents.items():
        try:
            spec = Specification.of(
                [Condition(mdp, demos, models.get(name), agent)],
                learn.get(name, ()),
                **options | {"start": None},
            )
            own = {key: value for key, value in start.items() if key in spec.unknowns}
            found[name] = dataclasses.replace(spec, start=own)
            found[name].objective  # noqa: B018 (it raises if the agent does not suit the world)
        except InputError as error:
            raise InputError(f"Agent {name!r}: {error}") from None
    for key in start:
        check_choice("parameter in start=", key, {x: 0 for i in found.values() for x in i.unknowns})
    return found


def _cross_validated(
    name: str, spec: Specification, fold: np.ndarray | None, by: str | None, report: Report
) -> tuple[FitResult, bool, Any]:
    """The fit, whether all folds converged too, and each unit's held-out log-likelihood."""
    objective, settings = spec.objective, spec.settings

    def tell(text: str, done: float | None = None) -> None:
        report(f"{name}: {text}", done)

    (whole,) = estimate([objective], settings, tell, spec.clusters())
    if fold is None or np.isnan(whole.log_likelihood):
        return FitResult(spec, whole), whole.converged, fold if fold is None else np.nan * fold
    by_unit, scores = spec.counts_by(by), np.zeros(len(fold))
    kept = (by_unit.T @ (fold != i) for i in range(fold.max() + 1))
    objectives = [objective.with_counts(counts.astype(settings.dtype)) for counts in kept]
    # Folds start afresh: from the estimate, what they never see would keep its held-out value.
    parts = estimate(objectives, settings._replace(covariance=None), tell)
    with settings.precision():
        for i, part in enumerate(parts):
            scores[fold == i] = objective.by_subject(part.params, by_unit[fold == i])
    return FitResult(spec, whole), all(x.converged for x in (whole, *parts)), scores


def _criteria(result: FitResult) -> dict[str, float]:
    rank, deviance = result._estimate.rank, -2 * result.log_likelihood
    count = len(result.table) if rank is None else rank
    return {
        "parameters": count,
        "log_likelihood": result.log_likelihood,
        "aic": deviance + 2 * count,
        "bic": deviance + np.log(result.n_decisions) * count,
    }


def _with_held_out(table: pd.DataFrame, scores: pd.DataFrame, sizes: np.ndarray) -> pd.DataFrame:
    """Ranked by held-out likelihood. Gaps are paired, unit by unit."""
    table = table.assign(held_out=scores.sum(skipna=False) / sizes.sum())
    table = table.sort_values("held_out", ascending=False, kind="stable")
    gaps = scores.rsub(scores[table.index[0]], axis=0)
    behind = gaps.sum(skipna=False) / sizes.sum()
    spread = (gaps - np.outer(sizes, behind)).std() * np.sqrt(len(sizes)) / sizes.sum()
    return table.assign(behind=behind, behind_se=spread)
