"""All that a config asks of one data set: the fit, rivals, populations, a posterior, what-ifs."""

import dataclasses
from typing import Any

import pandas as pd

from irlnx.discounts import Discount
from irlnx.errors import InputError, check_count
from irlnx.estimation.intervals import MOST_REFITTED
from irlnx.experiments import build, schema
from irlnx.experiments.config import naming_table
from irlnx.experiments.scenarios import Change, build_change, scenario_tables
from irlnx.fitting import Comparison, Problem, compare, fit, fit_many, posterior
from irlnx.likelihood.population.population import MOST_CLASSES
from irlnx.plots.discounts import delays_of
from irlnx.results.counterfactual import Counterfactual
from irlnx.results.result import FitResult

Tables = dict[str, pd.DataFrame]

_SHARED_WITH_POSTERIOR = ("learn", "fixed", "start", "positive", "penalty", "dtype")
"""The keys of `[fit]` that describe the model. The others are for the optimiser and its errors."""

_PRINTED_TABLES = {
    "tests": "Likelihood-ratio tests",
    "welfare": "Welfare",
    "population_welfare": "Welfare of each population",
    "posterior_welfare": "Welfare under the posterior",
}


@dataclasses.dataclass
class Analysis:
    """What was found for one case. A part that was not asked for, or could not be had, is None.

    Attributes:
        result: The fit of `[agent]` to all the decisions pooled.
        comparison: That fit beside its rivals.
        intervals: Its parameters' 95% intervals.
        populations: Each population's fit, by name.
        posterior: The draws from the posterior.
        tables: The other tables, by the stem of their CSV file. Their indices are written too.
        notes: Why any population or posterior has no what-ifs.
    """

    result: FitResult
    comparison: Comparison | None
    intervals: pd.DataFrame | None = None
    populations: dict[str, FitResult] = dataclasses.field(default_factory=dict)
    posterior: FitResult | None = None
    tables: Tables = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def further_fits(self) -> dict[str, Any]:
        """Each population's fit by name, and any posterior as `"posterior"`."""
        return self.populations | ({} if self.posterior is None else {"posterior": self.posterior})

    @property
    def fits(self) -> dict[str, Any]:
        """Every fit of all the decisions, by name."""
        pooled = {"pooled": self.result} if self.comparison is None else self.comparison.fits
        return pooled | self.further_fits

    def summary(self) -> str:
        """Return the text that the command prints for this case."""
        parts = [self.result.summary()]
        if self.intervals is not None and len(self.intervals) <= MOST_REFITTED:
            shown = self.intervals.drop(columns="estimate").rename_axis(None)
            parts.append(f"95% intervals\n{shown.to_string(float_format='{:.5g}'.format)}")
        if self.comparison is not None:
            parts.append(self.comparison.summary())
        if "subjects" in self.tables:
            done = self.tables["subjects"]["converged"]
            parts.append(
                f"{done.sum():,} of {len(done):,} subjects' fits converged: see subjects.csv."
            )
        parts += [f"Population: {name}\n{x.summary()}" for name, x in self.populations.items()]
        if self.posterior is not None:
            parts.append(f"Posterior\n{self.posterior.summary()}")
        for title, table in self.small_tables().items():
            parts.append(f"{title}\n{table.to_string(float_format='{:.5g}'.format)}")
        return "\n\n".join(parts + self.notes)

    def small_tables(self) -> Tables:
        """Return the tables that the summary and the report show in full, by title."""
        shown = {title: self.tables[x] for x, title in _PRINTED_TABLES.items() if x in self.tables}
        if "subject_models" in self.tables:
            best = self.tables["subject_models"]["best"].value_counts().rename("subjects")
            shown["Best model for each subject, by BIC"] = best.to_frame()
        return shown


def analyse(config: schema.Config, study: build.Study) -> Analysis:
    """Run every fit that `config` asks for on `study`, and compute the tables that follow.

    Whatever can be checked without fitting is checked first, so that a mistake costs no time.
    """
    options = build.fit_options(config)
    changes = {name: build_change(name, config, study) for name in config.what_if}
    _check_changes(changes, study, options)
    _check_requests(config, study)
    populations = {
        name: _prepare_population(f"populations.{name}", section, config, study, options)
        for name, section in (config.populations or {}).items()
    }
    sampling = _posterior_keywords(config, study, options)

    found = _fit_pooled(config, study, options)
    if sampling is not None:
        with naming_table("posterior"):
            found.posterior = posterior(
                config.seed, study.world.mdp, study.demos, study.model, **sampling
            )
    if config.fit.per_subject:
        found.tables |= _fit_each_subject(config.fit, study, options, found.comparison)
    found.populations = {name: problem.fit() for name, problem in populations.items()}

    _add_intervals(found, config.fit)
    _add_population_tables(found, config)
    _add_scenarios(found, config, changes)
    return found


def _check_requests(config: schema.Config, study: build.Study) -> None:
    """Raise InputError if two fits share a name, or the config asks for what cannot be had."""
    if config.fit.per_subject:
        study.demos._groups("subject")
    if (config.fit.intervals, config.fit.covariance) == ("wald", "none"):
        raise InputError("fit.intervals = 'wald' needs standard errors. Choose a fit.covariance.")
    pooled = "pooled" if config.compare is None else config.compare.name
    if pooled in study.rivals:
        raise InputError(f"A rival is named {pooled!r}, as [agent] is. Rename one.")
    if config.compare is not None and pooled in (config.compare.populations or {}):
        raise InputError(f"compare.populations is for rivals, and {pooled!r} is [agent]. Drop it.")
    populations = (config.populations or {}).keys()
    if shared := populations & {pooled, *study.rivals}:
        raise InputError(f"populations.{min(shared)} has the name of another fit. Rename one.")
    if config.posterior is not None and "posterior" in {pooled, *study.rivals, *populations}:
        raise InputError("Another fit is named 'posterior', as that of [posterior] is. Rename it.")


def _fit_pooled(config: schema.Config, study: build.Study, options: dict[str, Any]) -> Analysis:
    """Fit `[agent]` to all the decisions, beside any rivals, and begin the analysis with that."""
    mdp = study.world.mdp
    section = config.compare
    if section is None:
        return Analysis(fit(mdp, study.demos, study.model, study.agent, **options), None)
    agents = {section.name: study.agent} | study.rivals
    models = dict.fromkeys(agents, study.model) | study.rival_models
    learn = {section.name: options["learn"]} | {k: x.learn for k, x in section.rivals.items()}
    keywords: Any = options | section.keywords() | {"learn": learn, "folds": section.folds or None}
    try:
        comparison = compare(mdp, study.demos, models, agents, **keywords)
    except InputError as error:  # TOML has no None.
        raise InputError(str(error).replace("pass folds=None", "set compare.folds = 0")) from None
    result = comparison.fits.get(section.name)
    if result is None:  # Its fit failed, and `fit` raises the reason.
        result = fit(mdp, study.demos, study.model, study.agent, **options)
    return Analysis(result, comparison, tables={"comparison": comparison.table})


def _fit_each_subject(
    section: schema.Fit, study: build.Study, options: dict[str, Any], comparison: Comparison | None
) -> Tables:
    """Fit each subject alone, and tabulate their estimates, intervals and best rival."""
    if section.covariance == "cluster":  # The clusters are subjects, so one subject has none.
        options = options | {"covariance": "auto"}
    batch = fit_many(study.world.mdp, study.demos, study.model, study.agent, **options)
    tables = {"subjects": batch.table}
    if "none" not in (section.intervals, section.covariance):
        method = section.intervals if section.intervals in ("wald", "profile") else None
        tables["subject_intervals"] = batch.intervals(method)
    if comparison is not None:
        tables["subject_models"] = comparison.by_subject()
    return tables


def _subject_keywords(
    key: str, section: schema.Subjects, config: schema.Config, study: build.Study
) -> dict[str, Any]:
    """Return the keywords that a population's or the posterior's table sets, with its `agent`.

    Latent classes make `agent` a mapping. Covariates with no file are taken from the columns of a
    file of dated payments.
    """
    keywords = section.keywords() | {"agent": study.agent}
    if isinstance(section.classes, int):
        count = check_count(f"{key}.classes", section.classes, 2, MOST_CLASSES)
        keywords["agent"] = {str(i + 1): study.agent for i in range(count)}
    elif section.classes:
        keywords["agent"] = build.build_agents(f"{key}.classes", section.classes)
        keywords["learn"] = {name: x.learn for name, x in section.classes.items()}
    if section.covariates and section.subjects is None and section.trials is None:
        if config.data or config.simulate or not study.world.mdp._is_dated:
            raise InputError(
                f"{key}.covariates needs a file of them, as {key}.subjects or .trials."
            )
        keywords["trials"] = study.world.source.table
    return keywords


def _prepare_population(
    key: str,
    section: schema.Population,
    config: schema.Config,
    study: build.Study,
    options: dict[str, Any],
) -> Problem:
    """Return the population of the table at `key`, checked but not yet fitted."""
    keywords = options | _subject_keywords(key, section, config, study)
    positive = options.get("positive")
    if section.positive and positive is None and study.world.mdp._is_dated:
        # The population's list adds to that of [fit], which by default has the weight of money.
        positive = [name for name in getattr(study.model, "names", ()) if name == "amount"]
    keywords["positive"] = [*(positive or ()), *section.positive] if section.positive else positive
    with naming_table(key):
        study.demos._groups("subject")  # It raises if the subjects are not named.
        return Problem(study.world.mdp, study.demos, study.model, **keywords)


def _posterior_keywords(config: schema.Config, study: build.Study, options: dict[str, Any]) -> Any:
    """Return the keywords for `posterior`, with its agent, or None if the config wants none."""
    if config.posterior is None:
        return None
    keywords = {name: x for name, x in options.items() if name in _SHARED_WITH_POSTERIOR}
    keywords |= _subject_keywords("posterior", config.posterior, config, study)
    return keywords | {"priors": build.build_priors(config.posterior)}


def _add_intervals(found: Analysis, section: schema.Fit) -> None:
    """Give `found` the pooled fit's intervals and its discount's band, if the fit can have them."""
    result = found.result
    if section.intervals == "none" or not result.converged:
        return
    method = None if section.intervals == "auto" else section.intervals
    if method is None:
        if result.covariance is None:
            return
        stops_early = section.batch_size is not None or section.held_out is not None
        if stops_early or len(result.table) > MOST_REFITTED:
            method = "wald"
    found.intervals = result.intervals(method, draws=section.draws)
    if isinstance(result.agent.discount, Discount):
        delays = delays_of(result.mdp, result.demos, result.agent.discount)
        found.tables["discount"] = result.discount_band(delays, method, draws=section.draws)


def _add_population_tables(found: Analysis, config: schema.Config) -> None:
    """Give `found` the populations' estimates, their subjects, and tests of their covariates."""
    for name, section in (config.populations or {}).items():
        result = found.populations[name]
        tables = {"populations": result.table, "population_subjects": result.subjects}
        if result.covariance is not None:
            tables["populations"] = result.table.join(result.intervals()[["low", "high"]])
        if result.converged and section.covariates:
            tables["tests"] = result.likelihood_ratios()
        _append_rows(found, name, tables)


def _append_rows(found: Analysis, population: str, tables: Tables) -> None:
    """Append one population's `tables` to those of `found`, with its name first in the index."""
    for stem, table in tables.items():
        rows = pd.concat({population: table}, names=["population"])
        found.tables[stem] = pd.concat([found.tables.get(stem), rows])


def _add_scenarios(found: Analysis, config: schema.Config, changes: dict[str, Change]) -> None:
    """Give `found` the what-ifs and the welfare of the pooled fit, each population and posterior.

    Scenarios are written for `[agent]`. So a population or a posterior that refuses one, as it does
    when its classes lack a parameter, gets a note and does not stop the run.
    """
    wanted = config.fit.intervals != "none"
    method: bool | str = wanted and _is_pinned_down(found.result)
    if method and config.fit.intervals == "bootstrap":
        method = "bootstrap"
    found.tables |= scenario_tables(found.result, config, changes, method)
    for name, result in found.further_fits.items():
        is_posterior = result is found.posterior
        intervals = wanted and (is_posterior or _is_pinned_down(result))
        try:
            tables = scenario_tables(result, config, changes, intervals)
        except InputError as error:
            found.notes.append(f"{name} has no what-ifs or welfare: {error}")
            continue
        if is_posterior:
            found.tables |= {f"posterior_{stem}": table for stem, table in tables.items()}
        else:
            _append_rows(found, name, {f"population_{stem}": x for stem, x in tables.items()})


def _is_pinned_down(result: FitResult) -> bool:
    """Tell whether a fit's what-ifs can have intervals: it has few estimates, all with errors."""
    table = result.table
    if result.covariance is None or len(table) > MOST_REFITTED:
        return False
    has_error = (table["status"] == "ok") & table["stderr"].notna()
    return bool((has_error | (table["status"] == "at bound")).all())


def _check_changes(changes: dict[str, Change], study: build.Study, options: dict[str, Any]) -> None:
    """Raise InputError now, naming its table, for a change that `what_if` would refuse."""
    if not changes:
        return
    pooled = Problem(study.world.mdp, study.demos, study.model, study.agent, **options)._study
    for name, change in changes.items():
        with naming_table(f"what_if.{name}"), pooled.settings.precision():
            Counterfactual(**change).models(pooled, 0)
