"""From a caller's arguments to a study, in which each class takes those that it has a use for."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from irlnx.agent import Agent
from irlnx.errors import InputError, check_choice, choices
from irlnx.likelihood.conditions import Condition
from irlnx.likelihood.options import as_names, by_name
from irlnx.likelihood.population.population import Population
from irlnx.likelihood.specification import Specification, check_learnable
from irlnx.likelihood.study import Study

DIFFERENCES = tuple(Population.of.__kwdefaults__ or ())
"""The keywords that say how subjects differ."""


def rereadable(given: Any) -> Any:
    """Return an argument with any iterator in it, such as a generator of names, made a tuple.

    Each class and each candidate reads the arguments, and the first would use an iterator up.
    """
    if isinstance(given, dict):
        return {key: rereadable(value) for key, value in given.items()}
    return tuple(given) if isinstance(given, Iterator) else given


def study_of(
    mdp: Any, demos: Any, model: Any, agent: Any, learn: Any, keywords: Mapping[str, Any]
) -> Study:
    """Check the arguments of a `Problem`, and return its model and data as a `Study`.

    It is a `Population` if `agent` is a mapping of classes or `keywords` say how subjects differ,
    and otherwise a `Specification`. A name in `learn`, `start`, `fixed` or `positive` that no class
    has is left out, since it may belong to another candidate of `compare`. `check_all_used` refuses
    one that nothing has.
    """
    options = {k: x for k, x in keywords.items() if k not in DIFFERENCES}
    how = {k: x for k, x in keywords.items() if k in DIFFERENCES}
    covariates = how.get("covariates") if isinstance(how.get("covariates"), Mapping) else {}
    # What differs between subjects is learnt by each class, and held by the population.
    moved = {*as_names(how.get("varying"), "varying"), *(covariates or ())}
    fixed = by_name("fixed", options.get("fixed"))
    options["fixed"] = {name: x for name, x in fixed.items() if name not in moved}
    if isinstance(agent, Mapping):
        classes = {
            str(name): named_errors(name, _class, mdp, demos, *own, options)
            for name, own in each_agent(mdp, model, agent, learn).items()
        }
    elif isinstance(learn, Mapping):
        raise InputError("learn= is a mapping only if the agent is one too. Pass a list of names.")
    else:
        classes = {"": _class(mdp, demos, model, agent, learn, options)}
        if all(
            x is None or x is False or (isinstance(x, tuple | list | dict) and not x)
            for x in how.values()
        ):
            return classes[""]
    one_reward = not (isinstance(agent, Mapping) and isinstance(model, Mapping))
    population = Population.of(classes, one_reward, **how)
    taken = {name for spec in classes.values() for name in spec.fixed}
    if rest := {k: x for k, x in fixed.items() if k not in taken and k in population.labels}:
        population = dataclasses.replace(population, fixed=rest)
    population.objective  # noqa: B018 (it raises if it cannot be made)
    return population


def each_agent(mdp: Any, model: Any, agents: Any, learn: Any) -> dict[Any, tuple[Any, Any, Any]]:
    """Return the model, the agent and the `learn` for each name in `agents`.

    `model` and `learn` are each one for all, or a mapping by those names.
    """
    if not isinstance(agents, Mapping) or not agents:
        raise InputError("agents must map names to candidates, as in {'naive': Agent(...)}.")
    for given in (model, learn):
        for name in given if isinstance(given, Mapping) else ():
            check_choice("agent", name, agents)
    found = {}
    for name, agent in agents.items():
        own_model = model.get(name) if isinstance(model, Mapping) else model
        own_learn = learn.get(name, ()) if isinstance(learn, Mapping) else learn
        members = list(agent.values()) if isinstance(agent, Mapping) else [agent]
        has_own_list = isinstance(learn, Mapping) and not isinstance(own_learn, Mapping)
        if has_own_list and all(isinstance(member, Agent) for member in members):
            known = {key: None for member in members for key in member.params}
            for world in mdp if isinstance(mdp, list | tuple) else [mdp]:
                known |= dict.fromkeys(getattr(world, "_parameters", ()))
            for one in as_names(own_learn, "learn"):
                named_errors(name, check_learnable, one, known)
        found[name] = own_model, agent, own_learn
    return found


def named_errors(name: Any, function: Any, *arguments: Any) -> Any:
    """Return `function(*arguments)`. If it raises InputError, say which agent that is about."""
    try:
        return function(*arguments)
    except InputError as error:
        raise InputError(f"Agent {name!r}: {error}") from None


def _class(
    mdp: Any, demos: Any, model: Any, agent: Any, learn: Any, options: dict[str, Any]
) -> Specification:
    """Build and check the `Specification` of one agent, which may be one latent class of several.

    Names in `learn`, and in the `start`, `fixed` and `positive` of `options`, are dropped if this
    agent and its reward lack them, since they may be meant for another class.
    """
    conditions = Condition.each(mdp, demos, model, agent)
    known = {name for x in conditions for name in x.learnable}
    wanted = as_names(learn, "learn")
    learn = [name for name in wanted if name in known]
    by_keyword: dict[str, Any] = {
        "start": by_name("start", options.get("start")),
        "fixed": options["fixed"],
    }
    if options.get("positive") is not None:
        by_keyword["positive"] = dict.fromkeys(as_names(options["positive"], "positive"))
    if any(by_keyword.values()):
        without: Any = options | dict.fromkeys(by_keyword)
        plain = Specification.of(conditions, learn, **without)
        for keyword, given in by_keyword.items():
            options = options | {
                keyword: {k: x for k, x in given.items() if plain.takes(keyword, k)}
            }
    spec = Specification.of(conditions, learn, **options)
    if not spec.unknowns:
        # A misspelt name is then a likelier cause than a model with nothing to fit.
        for name in wanted:
            check_learnable(name, known)
    spec.objective  # noqa: B018 (it raises if the agent does not suit the world)
    return spec


def check_all_used(studies: Iterable[Study], learn: Any, keywords: Mapping[str, Any]) -> None:
    """Raise InputError for a name in `start`, `fixed` or `positive` that none of the studies has.

    It does the same for `learn`, unless that is a mapping, whose lists `each_agent` has checked.
    """
    studies = list(studies)
    specs = [spec for study in studies for spec in study.classes.values()]
    of_agents = {x: None for spec in specs for one in spec.conditions for x in one.learnable}
    if not isinstance(learn, Mapping):
        for name in as_names(learn, "learn"):
            check_learnable(name, of_agents)
    for name in by_name("start", keywords.get("start")):
        known = {x: None for spec in specs for x in (*spec.unknowns, *spec.constants)}
        check_choice("parameter in start=", name, known)
    for name in as_names(keywords.get("positive"), "positive"):
        check_choice("weight in positive=", name, {x: None for one in specs for x in one.of_reward})
    held = {name for one in (*specs, *studies) for name in one.fixed}
    if unused := [name for name in by_name("fixed", keywords.get("fixed")) if name not in held]:
        known = {x: None for study in studies for x in study.labels} | of_agents
        raise InputError(f"Unknown parameter in fixed= {unused[0]!r}. {choices(unused[0], known)}")
