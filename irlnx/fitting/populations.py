"""Fitting a population of subjects who differ, by marginal maximum likelihood."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from irlnx.agent import Agent
from irlnx.data import Demonstrations
from irlnx.errors import ConvergenceWarning
from irlnx.estimation.population.search import estimate_population
from irlnx.likelihood.options import Options
from irlnx.likelihood.population.specification import Population
from irlnx.likelihood.specification import Condition, Specification, as_names, for_each_agent
from irlnx.progress import Progress
from irlnx.results.population import PopulationResult
from irlnx.rewards import RewardModel
from irlnx.tables.reader import Source
from irlnx.worlds import MDP


def fit_population(
    mdp: MDP,
    demos: Demonstrations,
    model: RewardModel | Mapping[str, RewardModel],
    agent: Agent | Mapping[str, Agent],
    *,
    learn: Iterable[str] | Mapping[str, Iterable[str]] = (),
    varying: Iterable[str] = (),
    correlated: bool = False,
    covariates: Mapping[str, str] | None = None,
    subjects: Source | None = None,
    trials: Source | None = None,
    shared: Iterable[str] = (),
    draws: int | None = None,
    progress: bool | None = None,
    **options: Unpack[Options],
) -> PopulationResult:
    """The population of subjects under which the decisions are most likely.

    A parameter differs between subjects on its unbounded scale, such as log k or logit gamma: by
    x'b from `covariates`, plus a normal term if it is `varying`. A subject has one class and one
    draw for all of their decisions, so their likelihood is

        sum over classes of share * E[product of pi]

    It warns if the fit does not converge, a class is empty, two are identical, or the integral is
    rough.

    Args:
        mdp: The world.
        demos: The decisions, with their subjects.
        model: The family of rewards, whose parameters the classes share. Or one for each class by
            name, and then each has its own.
        agent: The agent; or latent classes by name, each of which learns its own parameters.
            Classes of one model are put in rising order of their first such parameter.
        learn: Parameters that each class learns if it has them; or a list for each by name.
        varying: Parameters, of the agent or the reward, that have a normal random effect.
        correlated: Whether the random effects are correlated.
        covariates: A formula for each parameter that has any, as in `{"k": "age + C(group)"}`.
            The key `"share"` is for the chances of the classes.
        subjects: A path or DataFrame with the covariates of each subject, who is named in its
            index or in a column `subject`.
        trials: The same for covariates of each `subject` and `episode`.
        shared: Parameters that the classes have in common after all.
        draws: About how many points each subject's integral has. By default they are raised, up
            to twice, while four times as many would move the log-likelihood by over 0.1. With
            three or more random effects, that limit is 0.003 for each subject and at least 0.5.
        progress: As for `fit`.
        **options: The other keywords of `fit`. `restarts` is 10 for each class by default, and
            weights that are `positive` differ on a log scale.
    """
    population = population_of(
        *(mdp, demos, model, agent, learn, options),
        varying=varying,
        correlated=correlated,
        covariates=covariates,
        subjects=subjects,
        trials=trials,
        shared=shared,
        draws=draws,
    )
    return fit_checked(population, progress)


def population_of(
    mdp: MDP,
    demos: Demonstrations,
    model: Any,
    agent: Any,
    learn: Any,
    options: Options,
    **how: Any,
) -> Population:
    """The arguments of `fit_population`, checked."""
    options = options.copy()
    how["positive"] = [
        name for x in (how, options) for name in as_names(x.get("positive"), "positive")
    ]
    if options.get("positive") is not None:
        options["positive"] = ()  # They are the population's, since some classes may lack them.
    if isinstance(agent, Mapping):
        specs = for_each_agent(mdp, demos, model, agent, learn, options)
        classes = {str(name): spec for name, spec in specs.items()}
    else:
        classes = {"": Specification.of([Condition(mdp, demos, model, agent)], learn, **options)}
    return Population.of(classes, not isinstance(model, Mapping), **how)


def fit_checked(population: Population, progress: bool | None) -> PopulationResult:
    """The fit, with a warning for each reason not to trust it."""
    with Progress(progress) as report:
        result = PopulationResult(population, estimate_population(population, report))
    if not result.converged:
        warnings.warn(result.notes[0], ConvergenceWarning, stacklevel=3)
    for note in result._doubts():
        warnings.warn(note, stacklevel=3)
    return result
