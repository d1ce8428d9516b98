"""Building the agents, the decisions and the keywords that a config describes."""

import dataclasses
from typing import Any

from irlnx.agent import Agent
from irlnx.aggregators import Aggregator
from irlnx.data import Demonstrations, Preferences
from irlnx.discounts import Discount
from irlnx.errors import InputError
from irlnx.experiments import catalogue, schema
from irlnx.experiments.config import naming_keys, naming_table
from irlnx.experiments.formulas import parse_aggregator
from irlnx.experiments.reward_models import build_model, true_reward
from irlnx.experiments.signatures import call, construct
from irlnx.experiments.worlds import BuiltWorld, build_world
from irlnx.likelihood.parameters import started_at
from irlnx.planning import simulate


@dataclasses.dataclass(frozen=True)
class Truth:
    """The agent and the reward that simulated decisions came from, and their parameters by name."""

    agent: Agent
    reward: Any
    params: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class BuiltStudy:
    """The world, decisions, reward model and agents that are built from a config, ready to fit.

    Attributes:
        world: The world, with whatever it brought along.
        demos: The decisions or the preferences in `world.mdp`, or a list of both.
        model: The reward model, or the reward itself if all of it is known.
        agent: The agent of `[agent]`.
        rivals: The agents of `[compare]`, by name.
        rival_models: The reward models of the rivals that have their own.
        truth: What the decisions came from, if they were simulated.
    """

    world: BuiltWorld
    demos: Any
    model: Any
    agent: Agent
    rivals: dict[str, Agent]
    rival_models: dict[str, Any]
    truth: Truth | None

    def check_subjects(self) -> None:
        """Raise InputError unless all the evidence names its subjects."""
        for evidence in self.demos if isinstance(self.demos, list) else [self.demos]:
            evidence._groups("subject")


def build_study(config: schema.Config) -> BuiltStudy:
    """Build the world, the reward model and the agents, and read or simulate the decisions."""
    if config.data is not None and config.simulate is not None:
        raise InputError("The config has both [data] and [simulate]; keep one.")
    if config.preferences is not None and config.simulate is not None:
        raise InputError("The config has both [preferences] and [simulate]; keep one.")
    agent = build_agent("agent", config.agent)
    rival_tables = {} if config.compare is None else config.compare.rivals
    rivals = build_agents("compare.rivals", rival_tables)
    world = build_world("world", config.world, config.data)
    model = build_model("reward", config.reward, world, [agent, *rivals.values()])
    rival_models = {
        name: build_model(f"compare.rivals.{name}.reward", table.reward, world, [rivals[name]])
        for name, table in rival_tables.items()
        if table.reward is not None
    }
    if config.simulate is None:
        demos, truth = _read_evidence(config, world), None
    else:
        demos, truth = _simulate(config.simulate, config, world)
    return BuiltStudy(world, demos, model, agent, rivals, rival_models, truth)


def _simulate(
    section: schema.Simulate, config: schema.Config, world: BuiltWorld
) -> tuple[Any, Truth]:
    """Simulate the decisions that a config's `[simulate]` table, `section`, describes.

    Return them, and the true agent, reward and parameters that they came from.
    """
    real = build_agent("simulate.agent", section.agent)
    weights, reward = true_reward("simulate.weights", section.weights, config.reward, world, [real])
    with naming_keys("simulate", section):
        true_world = _with_unknowns(world.mdp, section.unknowns or {})
        demos = simulate(config.seed, true_world, reward, real, **section.keywords())
    of_world = true_world.with_belief(section.believed) if section.believed else true_world
    values = {name: x.start for name, x in of_world._parameters.items()}
    return demos, Truth(real, reward, weights | values | real.params)


def _with_unknowns(mdp: Any, values: dict[str, Any]) -> Any:
    """Return the world with its unknowns at the true `values` of `simulate.unknowns`."""
    checked = started_at(mdp._parameters, values, "simulate.unknowns")
    return mdp._with_params({name: checked[name].start for name in values})


def _read_evidence(config: schema.Config, world: BuiltWorld) -> Any:
    """Return the decisions, the preferences, or a list of both, in the world with any memory."""
    section = config.preferences
    if section is None:
        return world.lift(_read_demos(config, world))
    demos = None
    if section.segments is None or config.data is not None:
        demos = world.lift(_read_demos(config, world))
    segments = (
        demos if section.segments is None else world.lift(_read_table(section.segments, world))
    )
    read: Any = Preferences.from_rankings if section.pairs is None else Preferences.from_table
    given = section.arguments, section.pairs or section.rankings, segments
    prefs = call("preferences", read, *given, siblings=schema.PreferencesSection.model_fields)
    return prefs if section.alone or demos is None else [demos, prefs]


def _read_table(section: schema.Data, world: BuiltWorld) -> Demonstrations:
    """Read a file of decisions in the world without memory. An `action` of false hides them all."""
    columns: dict[str, Any] = section.keywords() | {"action": section.action or None}
    return Demonstrations.from_table(section.decisions, world.base, **columns)


def _read_demos(config: schema.Config, world: BuiltWorld) -> Demonstrations:
    """Return the observed decisions: from the file in `[data]`, or those that came with the world.

    They refer to the states of `world.base`, before any machine's memory is added. Raise InputError
    if there are none.
    """
    already_read = config.world.estimate or config.world.observations is not None
    if config.data is not None and not already_read:
        return _read_table(config.data, world)
    if not hasattr(world.source, "demos"):
        raise InputError("There are no data. Add [data] with decisions = 'FILE', or [simulate].")
    return world.source.demos


def build_agents(key: str, sections: dict[str, Any]) -> dict[str, Agent]:
    """Build an `Agent` from each of a config's named tables in `sections`, and return them by name.

    `key` is the dotted name of the table that holds them, for error messages.
    """
    return {name: build_agent(f"{key}.{name}", section) for name, section in sections.items()}


def build_agent(key: str, section: schema.AgentSection) -> Agent:
    """Build the `Agent` that a config's table describes. `key` names it in error messages."""
    objective = build_objective(key, section)
    keywords = section.keywords()
    if section.risk is not None:
        keywords["risk"] = construct(f"{key}.risk", section.risk, catalogue.RISKS)
    with naming_table(key):
        return Agent(objective, **keywords)


def build_objective(key: str, section: schema.ObjectiveSection) -> Discount | Aggregator:
    """Build the discount or the aggregator that a `section` of a config names.

    Raise InputError unless it names exactly one of the two. `key` is the section's place in the
    config, such as `"agent"`, for error messages.
    """
    if section.aggregator is not None and section.discount is None:
        return parse_aggregator(f"{key}.aggregator", section.aggregator)
    if section.aggregator is not None or section.discount is None:
        raise InputError(f"The config needs either '{key}.discount' or '{key}.aggregator'.")
    discount = construct(f"{key}.discount", section.discount, catalogue.DISCOUNTS)
    last = section.discount.truncated
    return discount if last is None else discount.truncated(last)


def fit_options(config: schema.Config) -> dict[str, Any]:
    """Return the keywords that `[fit]` sets for the fitting functions, with `learn` and `seed`."""
    section = config.fit
    options = section.keywords() | {"learn": section.learn, "seed": config.seed}
    if section.covariance == "none":
        options["covariance"] = None
    if section.optimizer is not None:
        options["optimizer"] = construct("fit.optimizer", section.optimizer, catalogue.optimizers())
    return options


def build_priors(section: schema.Posterior) -> dict[str, Any]:
    """Build the NumPyro distribution of each of `[posterior]`'s priors, by parameter."""
    try:
        known = catalogue.distributions()
    except ImportError:
        raise InputError("[posterior] needs NumPyro: pip install 'irlnx[numpyro]'.") from None
    from numpyro import validation_enabled

    priors = {}
    for name, prior in section.priors.items():
        key = f"posterior.priors.{name}"
        try:
            with validation_enabled():
                priors[name] = construct(key, prior, known)
        except InputError:
            raise
        except (AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"{key}: NumPyro cannot build this {prior.name}: {error}") from None
    return priors
