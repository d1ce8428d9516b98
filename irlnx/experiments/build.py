"""From the sections of a config to irlnx's objects."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pydantic

from irlnx import datasets, discounts, envs, memory, rewards, risk
from irlnx.agent import Agent
from irlnx.data import Demonstrations
from irlnx.datasets.payments import read_choices
from irlnx.errors import InputError, check_choice
from irlnx.experiments import schema
from irlnx.experiments.config import naming_keys
from irlnx.experiments.formulas import parse_aggregator
from irlnx.planning import simulate
from irlnx.rewards.features import Coordinates, Standardised
from irlnx.worlds import MDP, SampledWorld, TransitionReward, estimate_world
from irlnx.worlds.sampled.bases import standard_scales

_WORLDS = {
    name: getattr(module, name)
    for module in (envs, datasets)
    for name in module.__all__
    if name.islower()
}
_DISCOUNTS = {
    "exponential": discounts.Exponential,
    "hyperbolic": discounts.Hyperbolic,
    "quasi_hyperbolic": discounts.QuasiHyperbolic,
    "generalized_hyperbolic": discounts.GeneralizedHyperbolic,
    "constant_sensitivity": discounts.ConstantSensitivity,
    "rachlin": discounts.Rachlin,
    "bounded": discounts.Bounded,
    "vector": discounts.Vector,
}
_RISKS = {"entropic": risk.Entropic, "cvar": risk.CVaR, "prospect": risk.Prospect}
_LINEAR = {"linear": rewards.Linear, "power": rewards.Power}
_HIDDEN = [32]
_BYTES_PER_WEIGHT = 200
"""A weight in float64, with its gradient and the past steps that L-BFGS keeps."""
_OPTIMIZERS = ("adam", "adamw", "adagrad", "rmsprop", "sgd")


@dataclasses.dataclass(frozen=True)
class Truth:
    """What simulated data came from."""

    agent: Agent
    reward: Any
    params: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Study:
    """Everything that one fit needs, and the pairs that an estimated world has not seen.

    `world` is what the config's `[world]` gave, with any features and table of its own.
    """

    mdp: MDP
    demos: Demonstrations
    model: rewards.RewardModel
    agent: Agent
    truth: Truth | None
    unseen: Any = None
    world: Any = None


def call(key: str, function: Callable[..., Any], arguments: Mapping[str, Any], *first: Any) -> Any:
    """`function` of the arguments under a config key, whose names are checked."""
    known = dict(list(inspect.signature(function).parameters.items())[len(first) :])
    for name in arguments:
        check_choice("config key", f"{key}.{name}", [f"{key}.{other}" for other in known] or [key])
    for name, parameter in known.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise InputError(f"The config needs the key '{key}.{name}'.")
    return function(*first, **arguments)


def build_world(key: str, section: schema.World) -> MDP | envs.Task | datasets.Dataset:
    """The world, with whatever a built-in one brings along."""
    arguments = dict(section.model_extra or {})
    if section.estimate or section.observations is not None:
        given = "estimate" if section.estimate else "observations"
        raise InputError(f"{key}.{given} is for a fit, with [data] to estimate the world from.")
    if section.choices is not None:
        return call(key, read_choices, arguments, section.choices)
    if section.name is None:
        return call(key, MDP.from_table, arguments, section.transitions)
    check_choice(f"{key}.name", section.name, _WORLDS)
    horizon = arguments.pop("horizon", None)
    try:
        world = call(key, pydantic.validate_call(_WORLDS[section.name]), arguments)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise InputError(
            f"The config key '{key}.{problem['loc'][0]}' is {problem['input']!r}: {problem['msg']}."
        ) from None
    return (
        world
        if horizon is None
        else dataclasses.replace(world, mdp=world.mdp.with_horizon(horizon))
    )


def build_agent(key: str, section: schema.AgentSection) -> Agent:
    """The agent under a config key."""
    options = section.model_dump(exclude={"discount", "aggregator", "learn", "reward"})
    if (attitude := section.risk) is not None:
        check_choice(f"{key}.risk.name", attitude.name, _RISKS)
        options["risk"] = call(f"{key}.risk", _RISKS[attitude.name], attitude.model_extra or {})
    if section.aggregator is not None and section.discount is None:
        return Agent(parse_aggregator(f"{key}.aggregator", section.aggregator), **options)
    if section.aggregator is not None or (named := section.discount) is None:
        raise InputError(f"The config needs either '{key}.discount' or '{key}.aggregator'.")
    check_choice(f"{key}.discount.name", named.name, _DISCOUNTS)
    discount = call(f"{key}.discount", _DISCOUNTS[named.name], named.model_extra or {})
    return Agent(
        discount if named.truncated is None else discount.truncated(named.truncated), **options
    )


def fit_options(section: schema.Fit) -> dict[str, Any]:
    """The keywords for `fit`."""
    options = section.model_dump(exclude={"intervals", "draws", "per_subject"})
    options["search"] = section.search is not False
    if section.covariance == "none":
        options["covariance"] = None
    if (named := section.optimizer) is not None:
        import optax

        check_choice("fit.optimizer.name", named.name, _OPTIMIZERS)
        options["optimizer"] = call(
            "fit.optimizer", getattr(optax, named.name), named.model_extra or {}
        )
    return options


def build_study(config: schema.Config) -> Study:
    """Load or simulate all that a config names."""
    agent = build_agent("agent", config.agent)
    world: Any
    if config.world.estimate and config.data is not None:
        columns = config.data.model_dump(exclude={"decisions", "allow_impossible"})
        arguments = columns | (config.world.model_extra or {})
        estimated = call("world", estimate_world, arguments, config.data.decisions)
        world = estimated.mdp
    elif config.world.observations is not None and config.data is not None:
        world, estimated = _sampled_world(config, config.data), None
    else:
        world, estimated = build_world("world", config.world), None
    rivals = {} if config.compare is None else config.compare.rivals
    others = [build_agent(f"compare.rivals.{name}", x) for name, x in rivals.items()]
    mdp, model = build_model(config.reward, world, [agent, *others])
    if config.data is not None and config.simulate is not None:
        raise InputError("The config has both [data] and [simulate]; keep one.")
    truth = None
    if config.simulate is not None:
        real = build_agent("simulate.agent", config.simulate.agent)
        weights, reward = true_reward(
            "simulate.weights", config.simulate.weights, config.reward, world, [real]
        )
        truth = Truth(real, reward, weights | real.params)
        sizes = config.simulate.model_dump(include={"episodes", "steps"})
        with naming_keys("simulate", config.simulate):
            demos = simulate(config.seed, mdp, truth.reward, truth.agent, **sizes)
    elif estimated is not None:
        return Study(mdp, estimated.demos, model, agent, None, estimated.unseen, world)
    elif isinstance(world, SampledWorld):
        demos = world.demos
    elif config.data is not None:
        columns = config.data.model_dump(exclude={"decisions"})
        demos = Demonstrations.from_table(config.data.decisions, mdp, **columns)
    elif isinstance(world, datasets.Dataset):
        demos = world.demos
    else:
        raise InputError("There are no data. Add [data] with decisions = 'FILE', or [simulate].")
    return Study(mdp, demos, model, agent, truth, None, world)


def _sampled_world(config: schema.Config, data: schema.Data) -> SampledWorld:
    for key in ("what_if", "welfare", "populations"):
        if getattr(config, key) not in (None, {}):
            raise InputError(f"[{key}] needs a tabular world. Drop it, or world.observations.")
    columns = data.model_dump(exclude={"decisions"}, exclude_unset=True)
    for key in columns.keys() & {"state", "skip_missing", "allow_impossible"}:
        raise InputError(f"With world.observations, data.{key} means nothing. Drop it.")
    arguments = columns | (config.world.model_extra or {})
    return call(
        "world", SampledWorld.from_table, arguments, data.decisions, config.world.observations
    )


def build_model(
    section: schema.Reward, world: Any, agents: Iterable[Agent] = ()
) -> tuple[Any, rewards.RewardModel]:
    """The world's MDP, and the reward model for these agents to fit in it."""
    if section.hidden is not None and section.model != "network":
        raise InputError("reward.hidden is for reward.model = 'network'. Set that, or drop it.")
    if isinstance(world, SampledWorld):
        return world, _of_observations(section, world)
    mdp = world if isinstance(world, MDP) else world.mdp
    if section.model == "tabular":
        return mdp, rewards.Tabular(section.per)
    every = _features(section, world, agents)
    names = section.names or every.names
    for name in names:
        check_choice("feature in reward.names", name, every.names)
    features = every.features[..., [every.names.index(n) for n in names]]
    if section.model == "network":
        scales = standard_scales(features.reshape(-1, len(names)))
        features = (features - features.mean(tuple(range(features.ndim - 1)))) * scales
        return mdp, _network(section, features, len(names), 1)._with(_mdp=every._mdp)
    return mdp, _LINEAR[section.model](features, names)._with(_mdp=every._mdp)


def _network(section: schema.Reward, features: Any, inputs: int, outputs: int) -> rewards.Network:
    hidden = _HIDDEN if section.hidden is None else section.hidden
    layers = [inputs, *hidden, outputs]
    weights = sum((left + 1) * right for left, right in itertools.pairwise(layers))
    what = f"Fitting a network of {weights:,} weights"
    memory.require(_BYTES_PER_WEIGHT * weights, what, "Lower reward.hidden.")
    return rewards.Network._perceptron(layers, features)


def _of_observations(section: schema.Reward, world: SampledWorld) -> rewards.RewardModel:
    """A model of some of the coordinates: for each action, or the same for all."""
    if section.features is not None or section.model == "tabular" or section.per == "next_state":
        raise InputError(
            "With world.observations the reward is 'linear', 'power' or a 'network' in those "
            "columns, per 'state_action' or 'state'. List the columns that it has in reward.names."
        )
    names, by_action = section.names or list(world.coordinates), section.per == "state_action"
    for name in names:
        check_choice("column in reward.names", name, world.coordinates)
    columns = tuple(map(world.coordinates.index, names))
    if section.model == "network":
        inputs = Standardised.over(world, columns)
        return _network(section, inputs, len(names), world.n_actions if by_action else 1)
    if by_action:
        names = [f"{x}[{a}]" for a in world.actions for x in ("constant", *names)][1:]
    return _LINEAR[section.model](
        Coordinates(columns, world.n_actions if by_action else None), names
    )


def true_reward(
    key: str,
    given: Mapping[str, float],
    section: schema.Reward,
    world: Any,
    agents: Iterable[Agent] = (),
) -> tuple[dict[str, float], Any]:
    """The weights and the reward to simulate with: a built-in world's, but for those `given`."""
    built_in = section.features is None and isinstance(world, envs.Task)
    model = _features(section, world, agents)
    weights = (world.weights if built_in else {}) | dict(given)
    for name in given:
        check_choice(f"feature in {key}", name, model.names)
    for name in model.names:
        if name not in weights:
            raise InputError(f"The config needs the key '{key}.{name}'.")
    return weights, world.reward if built_in and not given else model(weights)


def _features(section: schema.Reward, world: Any, agents: Iterable[Agent]) -> rewards.Linear:
    if section.features is not None:
        return rewards.Linear.from_table(
            section.features, getattr(world, "mdp", world), section.names
        )
    if isinstance(world, MDP):
        raise InputError(
            "Your own world needs reward.features, unless it is only to be fitted with "
            "reward.model = 'tabular'."
        )
    # The expectation is quicker, for agents to whom it is the same.
    if any(agent._tells_outcomes_apart for agent in agents) and isinstance(
        getattr(world, "reward", None), TransitionReward
    ):
        return rewards.Linear(world.transition_features).bind(world.mdp)
    return rewards.Linear(np.asarray(world.features), world.names)
