"""All that a config asks of one data set: the fit, its intervals, rivals, populations, what-ifs."""

import dataclasses
from typing import Any

import pandas as pd

from irlnx import rewards
from irlnx.discounts import Discount
from irlnx.errors import InputError, check_count
from irlnx.estimation.intervals import MOST_REFITTED
from irlnx.experiments import build, schema
from irlnx.fitting import Comparison, FitBatch, FitResult, PopulationResult, compare, fit, fit_many
from irlnx.fitting.populations import fit_checked, population_of
from irlnx.likelihood.population.specification import MOST_CLASSES, Population
from irlnx.likelihood.specification import Condition, Specification
from irlnx.plots.discounts import delays_of
from irlnx.results.counterfactuals import Counterfactual
from irlnx.welfare import without


@dataclasses.dataclass(frozen=True)
class Analysis:
    """What was found. A part that was not asked for, or could not be had, is None."""

    result: FitResult
    intervals: pd.DataFrame | None
    band: pd.DataFrame | None
    comparison: Comparison | None
    subjects: FitBatch | None
    what_if: dict[str, pd.DataFrame]
    welfare: pd.DataFrame | None
    subject_intervals: pd.DataFrame | None
    subject_models: pd.DataFrame | None
    populations: dict[str, PopulationResult]
    tests: pd.DataFrame | None

    @property
    def fits(self) -> dict[str, Any]:
        """Every fit of all the data, by name."""
        return (
            self.comparison.fits if self.comparison else {"pooled": self.result}
        ) | self.populations

    def summary(self) -> str:
        """All of it as text."""
        parts = [self.result.summary()]
        if self.intervals is not None and len(self.intervals) <= MOST_REFITTED:
            shown = self.intervals.drop(columns="estimate").rename_axis(None)
            parts.append(f"95% intervals\n{shown.to_string(float_format='{:.5g}'.format)}")
        if self.comparison is not None:
            parts.append(self.comparison.summary())
        if self.subjects is not None:
            done = self.subjects.table["converged"]
            parts.append(
                f"{done.sum():,} of {len(done):,} subjects' fits converged: see subjects.csv."
            )
        parts += [f"Population: {name}\n{fit.summary()}" for name, fit in self.populations.items()]
        for title, table in self.small_tables().items():
            parts.append(f"{title}\n{table.to_string(float_format='{:.5g}'.format)}")
        return "\n\n".join(parts)

    def small_tables(self) -> dict[str, pd.DataFrame]:
        """Tests, welfare and the count of each subject's best model, by title."""
        tables = {"Likelihood-ratio tests": self.tests, "Welfare": self.welfare}
        if self.subject_models is not None:
            best = self.subject_models["best"].value_counts().rename("subjects")
            tables["Best model for each subject, by BIC"] = best.to_frame()
        return {title: table for title, table in tables.items() if table is not None}


def analyse(config: schema.Config, study: build.Study) -> Analysis:
    """Do it all. What can be checked is checked before the first fit."""
    options, comparison = build.fit_options(config.fit), None
    data, learn = (study.mdp, study.demos, study.model), options.pop("learn")
    changes = {name: _change(name, x, config, study) for name, x in config.what_if.items()}
    if config.fit.per_subject:
        study.demos._groups("subject")
    if (config.fit.intervals, config.fit.covariance) == ("wald", "none"):
        raise InputError("fit.intervals = 'wald' needs standard errors. Choose a fit.covariance.")
    options["seed"] = config.seed
    populations = {
        name: _population(name, x, config, study, options)
        for name, x in (config.populations or {}).items()
    }
    if config.compare is not None:
        comparison = _compared(config.compare, study, learn, options)
    result = comparison and config.compare and comparison.fits.get(config.compare.name)
    result = result or fit(*data, study.agent, learn=learn, **options)
    subjects = intervals = models = None
    if config.fit.per_subject:
        # Clusters are the pooled fit's subjects. Within one of them there are none.
        own = options | {"covariance": "auto"} if options["covariance"] == "cluster" else options
        subjects = fit_many(*data, study.agent, learn=learn, **own)
        if config.fit.intervals != "none" and own["covariance"] is not None:
            named = config.fit.intervals in ("wald", "profile")
            intervals = subjects.intervals(config.fit.intervals if named else None)
        models = None if comparison is None else comparison.by_subject()
    method = _method_for_changes(result, config.fit)
    what_if = {name: result.what_if(**change, intervals=method) for name, change in changes.items()}
    fits = {name: fit_checked(population, None) for name, population in populations.items()}
    tests = {
        k: x.likelihood_ratios() for k, x in fits.items() if x.converged and populations[k].designs
    }
    return Analysis(
        result,
        *_uncertainty(result, config.fit),
        comparison,
        subjects,
        what_if,
        _welfare(result, config, changes, method),
        intervals,
        models,
        fits,
        pd.concat(tests, names=["population"]) if tests else None,
    )


def _compared(section: schema.Compare, study: build.Study, learn: Any, options: Any) -> Comparison:
    """The config's agent beside its rivals."""
    if section.name in section.rivals:
        raise InputError(f"A rival is named {section.name!r}, as [agent] is. Rename one.")
    agents, models = {section.name: study.agent}, {section.name: study.model}
    for name, rival in section.rivals.items():
        agents[name], models[name] = build.build_agent(f"compare.rivals.{name}", rival), study.model
        if rival.reward is not None:
            _, models[name] = build.build_model(rival.reward, study.world, [agents[name]])
    learn = {section.name: learn} | {name: x.learn for name, x in section.rivals.items()}
    folds = section.folds or None
    try:
        return compare(
            study.mdp,
            study.demos,
            models,
            agents,
            learn=learn,
            folds=folds,
            by=section.by,
            **options,
        )
    except InputError as error:  # TOML has no None.
        raise InputError(str(error).replace("pass folds=None", "set compare.folds = 0")) from None


def _population(
    name: str,
    section: schema.PopulationSection,
    config: schema.Config,
    study: build.Study,
    options: Any,
) -> Population:
    """A `[populations]` entry, checked. Its covariates are by default columns of the data."""
    key, keywords = f"populations.{name}", section.model_dump(exclude={"classes"})
    if name in (
        ["pooled"] if config.compare is None else [config.compare.name, *config.compare.rivals]
    ):
        raise InputError(f"{key} has the name of another fit. Rename one.")
    agent: Any = study.agent
    learn: Any = config.fit.learn
    if isinstance(section.classes, int):
        count = check_count(f"{key}.classes", section.classes, 2, MOST_CLASSES)
        agent = {str(i + 1): agent for i in range(count)}
    elif section.classes:
        agent = {k: build.build_agent(f"{key}.classes.{k}", x) for k, x in section.classes.items()}
        learn = {k: x.learn for k, x in section.classes.items()}
    if section.covariates and section.subjects is None and section.trials is None:
        if study.mdp.delays is not None and config.data is None and config.simulate is None:
            keywords["trials"] = study.world.table
        else:
            raise InputError(
                f"{key}.covariates needs a file of them, as {key}.subjects or .trials."
            )
    try:
        return population_of(study.mdp, study.demos, study.model, agent, learn, options, **keywords)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


def _method_for_changes(result: FitResult, section: schema.Fit) -> Any:
    """How what-ifs get their intervals, or False if they can have none."""
    known = result.table["status"].isin(["ok", "at bound"]).all() and result.covariance is not None
    known &= result.table["stderr"][result.table["status"] == "ok"].notna().all()
    if section.intervals == "none" or not known or len(result.table) > MOST_REFITTED:
        return False
    return "bootstrap" if section.intervals == "bootstrap" else True


def _welfare(result: FitResult, config: schema.Config, changes: Any, method: Any) -> Any:
    """If it is asked for, that of each what-if; and what each commitment is worth."""
    options = (config.welfare or schema.Welfare()).model_dump() | {"intervals": method}
    tables = {} if config.welfare is None or changes else {"": result.welfare(**options)}
    for name, section in config.what_if.items():
        if section.removed is not None:
            tables[name] = result.willingness_to_pay(section.removed, **options)
        elif config.welfare is not None:
            tables[name] = result.welfare(**changes[name], **options)
    return pd.concat(tables, names=["scenario", "quantity"]) if tables else None


def _uncertainty(result: FitResult, section: schema.Fit) -> tuple[Any, Any]:
    method = None if section.intervals == "auto" else section.intervals
    if method is None and (len(result.table) > MOST_REFITTED or result._spec.settings.stops_early):
        method = "wald"
    if method == "none" or not result.converged:
        return None, None
    if result.covariance is None and section.intervals == "auto":
        return None, None
    intervals, band = result.intervals(method, draws=section.draws), None
    if isinstance(result.agent.discount, Discount):
        steps = delays_of(result.mdp, result.demos, result.agent.discount)
        band = result.discount_band(steps, method, draws=section.draws)
    return intervals, band


def _change(name: str, section: schema.WhatIf, config: schema.Config, study: build.Study) -> Any:
    """The keywords for `FitResult.what_if`."""
    mdp = study.mdp
    if section.transitions is not None:
        terminal, labels = mdp.terminal, {"states": mdp.states, "actions": mdp.actions}
        mdp = mdp.from_table(
            section.transitions, terminal, None, mdp.initial, mdp.horizon, **labels
        )
    if section.removed is not None:
        if section.model_fields_set != {"removed"}:
            raise InputError(f"what_if.{name}.removed is a scenario by itself. Split it in two.")
        mdp = without(mdp, section.removed)
    if section.horizon is not None:
        mdp = mdp.with_horizon(section.horizon)
    model, features = None, section.features or config.reward.features
    if isinstance(study.model, rewards.Linear) and features is not None:
        model = type(study.model).from_table(features, mdp, study.model.names)
    elif section.features is not None:
        raise InputError(f"what_if.{name}.features needs reward.model = 'linear'.")
    change = Counterfactual(mdp, section.params, model, None)
    spec = Specification.of(
        [Condition(study.mdp, study.demos, study.model, study.agent)], config.fit.learn
    )
    with spec.settings.precision():
        change.applied(spec, 0, {name: x.start for name, x in spec.unknowns.items()})
    return {"mdp": mdp, "model": model, "params": section.params}
