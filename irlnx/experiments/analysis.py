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
    """The fits and tables computed for one case of a config, that is for one data set.

    A part that was not asked for, or could not be computed, is None.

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
        """The fits beyond the pooled one: each population's by name, and any `"posterior"`."""
        return self.populations | ({} if self.posterior is None else {"posterior": self.posterior})

    @property
    def fits(self) -> dict[str, Any]:
        """Every fit by name: the pooled one, its rivals, the populations and any posterior.

        Fits of single subjects are not among them.
        """
        pooled = {"pooled": self.result} if self.comparison is None else self.comparison.fits
        return pooled | self.further_fits

    def summary(self) -> str:
        """Return the text that `irlnx run` prints: each fit's summary, intervals and tables."""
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
        """Return, by title, the tables that are short enough to print in the summary and report.

        They are those that exist of the likelihood-ratio tests, the welfare, and the count of
        subjects whom each model fits best.
        """
        shown = {title: self.tables[x] for x, title in _PRINTED_TABLES.items() if x in self.tables}
        if "subject_models" in self.tables:
            best = self.tables["subject_models"]["best"].value_counts().rename("subjects")
            shown["Best model for each subject, by BIC"] = best.to_frame()
        return shown


def analyse(config: schema.Config, study: build.BuiltStudy) -> Analysis:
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
            found.posterior = posterior(config.seed, study.world.mdp, study.demos, **sampling)
    if config.fit.per_subject:
        found.tables |= _fit_each_subject(config.fit, study, options, found.comparison)
    found.populations = {name: problem.fit() for name, problem in populations.items()}

    _add_intervals(found, config.fit)
    _add_population_tables(found, config)
    _add_scenarios(found, config, changes)
    return found


def _check_requests(config: schema.Config, study: build.BuiltStudy) -> None:
    """Raise InputError if the config's requests conflict, before any time is spent on fitting.

    That is so if two fits share a name, if per-subject fits lack subject labels, if Wald intervals
    lack a covariance, or if `compare.populations` names the main agent.
    """
    if config.fit.per_subject:
        if isinstance(study.demos, list):
            raise InputError("fit.per_subject takes one kind of evidence. Set preferences.alone.")
        study.check_subjects()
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


def _fit_pooled(
    config: schema.Config, study: build.BuiltStudy, options: dict[str, Any]
) -> Analysis:
    """Fit the config's `[agent]` to all subjects' decisions together, and return an `Analysis`.

    If the config has `[compare]`, its rival agents are fitted and compared too. `options` has the
    keywords for `fit`. The other parts of the `Analysis` are left empty.
    """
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
    section: schema.Fit,
    study: build.BuiltStudy,
    options: dict[str, Any],
    comparison: Comparison | None,
) -> Tables:
    """Fit the agent to each subject's decisions separately, and return tables by file stem.

    `"subjects"` has the estimates, and `"subject_intervals"` their intervals unless `section` turns
    those off. With a `comparison` of rival models, `"subject_models"` has each subject's best one.
    """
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
    key: str, section: schema.Subjects, config: schema.Config, study: build.BuiltStudy
) -> dict[str, Any]:
    """Convert a config's `[populations.NAME]` or `[posterior]` table to keywords for its fit.

    `section` is that table, and `key` its dotted name for error messages. The result includes
    `model`, and `agent`, which with latent classes is a mapping of each class's agent. Covariates
    with no file of their own are taken from the columns of the world's file of dated payments.
    """
    keywords: dict[str, Any] = section.keywords() | {"model": study.model, "agent": study.agent}
    if isinstance(section.classes, int):
        count = check_count(f"{key}.classes", section.classes, 2, MOST_CLASSES)
        keywords["agent"] = {str(i + 1): study.agent for i in range(count)}
    elif section.classes:
        keywords["agent"] = build.build_agents(f"{key}.classes", section.classes)
        keywords["learn"] = {name: x.learn for name, x in section.classes.items()}
    if section.own_rewards:
        if not section.classes:
            raise InputError(
                f"{key}.own_rewards does nothing without classes. Add them, or drop it."
            )
        keywords["model"] = dict.fromkeys(keywords["agent"], study.model)
    if section.covariates and section.subjects is None and section.trials is None:
        if config.data or config.simulate or not study.world.mdp._is_dated:
            raise InputError(
                f"{key}.covariates needs a file of them, as {key}.subjects or .trials."
            )
        keywords["trials"] = study.world.source.table
    return keywords


def _prepare_population(
    key: str,
    section: schema.PopulationSection,
    config: schema.Config,
    study: build.BuiltStudy,
    options: dict[str, Any],
) -> Problem:
    """Return the `Problem` of a population model, in which subjects differ, without fitting it.

    `section` is the config's table for that model, and `key` its dotted name for error messages.
    Its keywords override `options`, which are those of `[fit]`, except that `positive` adds to
    theirs.
    """
    keywords = options | _subject_keywords(key, section, config, study)
    positive = options.get("positive")
    if section.positive and positive is None and study.world.mdp._is_dated:
        # The population's list adds to that of [fit], which by default has the weight of money.
        positive = [name for name in getattr(study.model, "names", ()) if name == "amount"]
    keywords["positive"] = [*(positive or ()), *section.positive] if section.positive else positive
    with naming_table(key):
        if not section.switching:
            study.check_subjects()
        return Problem(study.world.mdp, study.demos, **keywords)


def _posterior_keywords(
    config: schema.Config, study: build.BuiltStudy, options: dict[str, Any]
) -> Any:
    """Return the keywords for `irlnx.posterior`, or None if the config has no `[posterior]`.

    They are that table's own, with the agent, the priors, and those of the fit's `options` that
    describe the model rather than the optimiser.
    """
    if config.posterior is None:
        return None
    keywords = {name: x for name, x in options.items() if name in _SHARED_WITH_POSTERIOR}
    keywords |= _subject_keywords("posterior", config.posterior, config, study)
    return keywords | {"priors": build.build_priors(config.posterior)}


def _add_intervals(found: Analysis, section: schema.Fit) -> None:
    """Compute the pooled fit's 95% intervals, and its discount curve's band, into `found`.

    `section` is the config's `[fit]`, which picks the method. Nothing is added if it asks for no
    intervals, if the fit did not converge, or if it leaves the method open and the fit has no
    covariance.
    """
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
    """Add each fitted population's rows to the tables in `found.tables`, in place.

    The tables have its estimates with any intervals, each subject's estimates, and, if it converged
    and has covariates, likelihood-ratio tests.
    """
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
    """Add each fit's counterfactual predictions and welfare to `found.tables`, in place.

    `changes` has what differs in each of the config's `[what_if]` scenarios. They are applied to
    the pooled fit, each population and any posterior. Scenarios are written for `[agent]`, so a
    population or a posterior that refuses one, as when its classes lack a parameter, gets a note
    and does not stop the run.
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
    """Tell whether a fit is precise and small enough for its counterfactuals to get intervals.

    It must have a covariance and at most `MOST_REFITTED` estimates, each of which either has a
    sound standard error or lies at a bound.
    """
    table = result.table
    if result.covariance is None or len(table) > MOST_REFITTED:
        return False
    has_error = (table["status"] == "ok") & table["stderr"].notna()
    return bool((has_error | (table["status"] == "at bound")).all())


def _check_changes(
    changes: dict[str, Change], study: build.BuiltStudy, options: dict[str, Any]
) -> None:
    """Raise InputError, before any fit, for a `[what_if]` scenario that the model cannot take.

    `changes` has each scenario's changed world, reward or parameters, by its name, which the
    message gives. `options` has the keywords for `fit`.
    """
    if not changes:
        return
    pooled = Problem(study.world.mdp, study.demos, study.model, study.agent, **options)._study
    for name, change in changes.items():
        with naming_table(f"what_if.{name}"), pooled.settings.precision():
            Counterfactual(**change).models(pooled, 0)
