"""Building the reward model that a config's `[reward]` describes, and a true reward like it."""

import functools
import itertools
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from irlnx import envs, memory, rewards
from irlnx.agent import Agent
from irlnx.errors import InputError, check_choice, is_number
from irlnx.experiments import schema
from irlnx.experiments.catalogue import REWARD_MODELS
from irlnx.experiments.signatures import call, parameters_of
from irlnx.experiments.worlds import BuiltWorld
from irlnx.rewards.features import Coordinates, Standardised, WithActions
from irlnx.rewards.of_variables import as_array
from irlnx.worlds import SampledWorld, TransitionReward
from irlnx.worlds.expected_features import ExpectedFeatures
from irlnx.worlds.sampled.bases import standard_scales

_DEFAULT_HIDDEN = [32]
_BYTES_PER_WEIGHT = 200
"""The memory for a weight in float64, with its gradient and the past steps that L-BFGS keeps."""


def build_model(
    key: str, section: schema.Reward, world: BuiltWorld, agents: Iterable[Agent] = ()
) -> Any:
    """Build the reward model for `world.mdp`, or the reward itself if all of it is known.

    Args:
        key: The dotted key of `section`, for error messages.
        section: The reward's table.
        world: The world, which may bring features and a reward of its own.
        agents: Those that will be fitted. If any has an aggregator or a risk, the world's own
            features stay by transition. If not, their expectation serves as well and is quicker.
    """
    by_transition = any(agent._tells_outcomes_apart for agent in agents)
    if section.channels is None:
        return _build_sum(key, section, world, by_transition)
    channels = {
        name: _build_sum(f"{key}.channels.{name}", channel, world, by_transition)
        for name, channel in section.channels.items()
    }
    return rewards.Channels(channels)


def is_one_model(section: schema.Reward) -> bool:
    """Tell whether a config's `[reward]` table describes a single model with weights to fit.

    It does not if it is a sum of `terms`, has several `channels`, or names a known reward.
    """
    has_parts = section.terms is not None or section.channels is not None
    return not has_parts and section.model not in schema.KNOWN_REWARDS


def true_reward(
    key: str,
    given: Mapping[str, float],
    section: schema.Reward,
    world: BuiltWorld,
    agents: Iterable[Agent] = (),
) -> tuple[dict[str, float], Any]:
    """Return the true weights by name, and the reward in `world.mdp` to simulate or train with.

    If `section` is one model, of whatever kind, the true reward is linear in the features: those of
    its file, or else all of the world's. Otherwise it is `section`'s own model at the true weights.

    Args:
        key: The dotted key of `given`, for error messages.
        given: The weights that the config sets. The others are a built-in world's own.
        section: The reward's table.
        world: The world.
        agents: As for `build_model`.
    """
    defaults = world.source.weights if isinstance(world.source, envs.Task) else {}
    if is_one_model(section):
        if section.features is None:
            section = section.model_copy(update={"names": None})
        else:
            defaults = {}
        section = section.model_copy(update={"model": "linear"})
        by_transition = any(agent._tells_outcomes_apart for agent in agents)
        linear = rewards.Linear(*_features("reward", section, world, by_transition))
        weights = _true_weights(key, given, linear.names, defaults)
        if defaults and not given and world.base._times is None:
            return weights, world.lift(world.source.reward)
        return weights, linear(weights)
    model = build_model("reward", section, world, agents)
    if not isinstance(model, rewards.RewardModel):
        return _true_weights(key, given, [], {}), model
    unknowns = model.unknowns(world.mdp)
    if not all(is_number(unknown.start) for unknown in unknowns.values()):
        raise InputError(
            f"{key} holds numbers, so it cannot give a table or a network among the reward's terms "
            "or channels its true values. Make that part linear or known."
        )
    weights = _true_weights(key, given, list(unknowns), defaults)
    return weights, model.bind(world.mdp)(weights)


def _true_weights(
    key: str, given: Mapping[str, float], names: Iterable[str], defaults: Mapping[str, float]
) -> dict[str, float]:
    """Return a weight for each of `names`: from `given`, which is at `key`, or from `defaults`.

    A channel's weight, such as `progress.w0`, has the default of its feature, `w0`.
    """
    for name in given:
        check_choice(f"feature in {key}", name, names)
    weights = {}
    for name in names:
        feature = name if name in defaults else name.partition(".")[2]
        if name not in given and feature not in defaults:
            raise InputError(f"The config needs the key '{key}.{name}'.")
        weights[name] = given[name] if name in given else defaults[feature]
    return weights


def _build_sum(key: str, section: schema.Channel, world: BuiltWorld, by_transition: bool) -> Any:
    """Build the reward model, or known reward, for one channel of a config's `[reward]`.

    It is the sum of `section.terms`, or without those the one model that `section` names. `key`
    names the table in error messages. With `by_transition`, a reward that depends on the next state
    is kept for each transition, and not averaged.
    """
    if section.terms is None:
        return _build_term(key, section, world, by_transition)
    terms = [
        _build_term(f"{key}.terms.{i}", term, world, by_transition)
        for i, term in enumerate(section.terms)
    ]
    # Models go first, since it is a model's `+` that knows how to add an array.
    terms.sort(key=lambda term: not isinstance(term, rewards.RewardModel))
    return functools.reduce(operator.add, terms)


def _build_term(
    key: str, section: schema.TermSection, world: BuiltWorld, by_transition: bool
) -> Any:
    """Build the one reward model, or the one known reward, that `section.model` names.

    A model's class is passed whichever of `features`, `names` and `per` it takes. Its other
    parameters come from the table's remaining keys.
    """
    if section.hidden is not None and section.model != "network":
        raise InputError(f"{key}.hidden is for {key}.model = 'network'. Set that, or drop it.")
    if not section.lift and section.features is None:
        raise InputError(f"{key}.lift describes a file. Name one with {key}.features.")

    def called(function: Any, arguments: Mapping[str, Any], *leading: Any) -> Any:
        """Call `function` on `leading`, `arguments` and the table's other keys, once checked."""
        given = {**section.arguments, **arguments}
        return call(key, function, given, *leading, siblings=type(section).model_fields)

    supplied: dict[str, Any] = {"per": section.per}
    if isinstance(world.mdp, SampledWorld):
        supplied["features"], supplied["names"] = _observed_features(key, section, world.mdp)
    elif section.model in schema.KNOWN_REWARDS:
        return called(_known_reward, {}, key, section, world, by_transition)
    elif section.model in ("linear", "power") and _has_functions(section, world):
        kind: Any = REWARD_MODELS[section.model]
        return called(_of_functions, {}, key, kind, section, world)
    elif "features" in parameters_of(REWARD_MODELS[section.model]):
        supplied["features"], supplied["names"] = _features(key, section, world, by_transition)
    if section.model == "network":
        by_action = isinstance(world.mdp, SampledWorld) and section.per == "state_action"
        hidden = _DEFAULT_HIDDEN if section.hidden is None else section.hidden
        widths = [len(supplied["names"]), *hidden, world.mdp.n_actions if by_action else 1]
        if by_action and world.mdp._box is not None:
            widths = [widths[0] + world.mdp._box.dimensions, *hidden, 1]
        return called(_network, {}, key, widths, supplied["features"])
    kind = REWARD_MODELS[section.model]
    return called(kind, {name: x for name, x in supplied.items() if name in parameters_of(kind)})


def _has_functions(section: schema.TermSection, world: BuiltWorld) -> bool:
    """Tell whether a term's features are the world's own functions, in a world with no memory."""
    functions = getattr(world.source, "_functions", None)
    return functions is not None and section.features is None and world.product is None


def _of_functions(key: str, kind: Any, section: schema.TermSection, world: BuiltWorld) -> Any:
    """Build a `Linear` or a `Power` from the world's functions, with the features in `names`."""
    functions = world.source._functions
    if section.names is None:
        return kind.from_function(functions.features, world.base, final=functions.final)
    known, _ = functions.columns(world.base)
    for name in section.names:
        check_choice(f"feature in {key}.names", name, known)

    def selecting(function: Any) -> Any:
        @functools.wraps(function)
        def selected(*arguments: Any) -> dict[str, Any]:
            found = function(*arguments)
            return {name: found.get(name, 0) for name in section.names or ()}

        return selected

    final = functions.final and selecting(functions.final)
    return kind.from_function(selecting(functions.features), world.base, final=final)


def _known_reward(
    key: str, section: schema.TermSection, world: BuiltWorld, by_transition: bool
) -> Any:
    """Return the fixed reward, with nothing to fit, that a config's reward table describes.

    For `model = "machine"` it is what the world's reward machine pays. Otherwise it is the sum of
    the features in `section.names`, the column `reward` of the file `section.features`, or else the
    built-in world's own reward. It is an array [S, A], unless `by_transition` is set and it depends
    on the next state. `key` names the table in error messages.
    """
    reward: Any
    if section.model == "machine":
        if world.product is None or world.product.reward is None:
            raise InputError(f"{key}.model = 'machine' needs a world.machine that pays rewards.")
        if section.features is not None or section.names is not None:
            raise InputError(f"{key}.model = 'machine' has no features or names. Drop them.")
        reward = world.product.reward
    elif section.features is not None or section.names is not None:
        section = section.model_copy(update={"names": section.names or ["reward"]})
        features, names = _features(key, section, world, by_transition)
        reward = rewards.Linear(features, names)(dict.fromkeys(names, 1.0))
    elif isinstance(world.source, envs.Task):
        reward = world.lift(world.source.reward)
    else:
        raise InputError(f"This world has no reward of its own. Name a file with {key}.features.")
    return reward if by_transition else np.asarray(reward)


def _features(
    key: str, section: schema.TermSection, world: BuiltWorld, by_transition: bool
) -> tuple[np.ndarray, list[str]]:
    """Return the features [S, A, F] for `world.mdp` that `section` selects, and their F names.

    They come from the section's file, or else from the world. A network's are standardised. Where
    they depend on the next state, the array is an `ExpectedFeatures`, with each transition's own.
    """
    source = world.source
    mdp = world.base if section.lift else world.mdp
    if section.features is not None:
        every = rewards.Linear.from_table(section.features, mdp, section.names)
    elif (functions := getattr(source, "_functions", None)) is not None:
        found, columns = functions.columns(mdp)
        every = rewards.Linear(as_array(mdp, found, columns), found)
    elif not hasattr(source, "features"):
        raise InputError(
            f"Your own world needs {key}.features, unless it is only to be fitted with "
            f"{key}.model = 'tabular'."
        )
    elif by_transition and isinstance(getattr(source, "reward", None), TransitionReward):
        every = rewards.Linear(source.transition_features).bind(mdp)
    else:
        every = rewards.Linear(np.asarray(source.features), source.names)._for_variables(mdp)
    names = section.names or list(every.names)
    for name in names:
        check_choice(f"feature in {key}.names", name, every.names)
    features = every.features[..., [every.names.index(name) for name in names]]
    if section.model == "network":
        rows = features.reshape(-1, len(names))
        features = (features - rows.mean(0)) * standard_scales(rows)
    if features.ndim == 2:  # It has a row for each transition.
        features = ExpectedFeatures.of(mdp, features)
    return world.lift(features) if section.lift else features, names


def _observed_features(
    key: str, section: schema.TermSection, world: SampledWorld
) -> tuple[Any, list[str]]:
    """Return a function from a sampled world's observations to features, and the features' names.

    The features are the columns in `section.names`, standardised for a network. For any other model
    with `per = "state_action"`, each action has its own copy, and each but the first a constant;
    or a continuous action enters to second order.
    """
    takes_features = section.model not in ("tabular", *schema.KNOWN_REWARDS)
    if section.features is not None or not takes_features or section.per == "next_state":
        raise InputError(
            "With world.observations the reward is 'linear', 'power' or a 'network' in those "
            f"columns, per 'state_action' or 'state'. List the columns that it has in {key}.names."
        )
    names = section.names or list(world.coordinates)
    for name in names:
        check_choice(f"column in {key}.names", name, world.coordinates)
    columns = tuple(map(world.coordinates.index, names))
    if section.model == "network":
        return Standardised.over(world, columns), names
    if section.per == "state":
        return Coordinates(columns, None), names
    if world._box is not None:
        return WithActions(columns), WithActions.names(names, world._actions.names)
    names = [f"{name}[{action}]" for action in world.actions for name in ("constant", *names)]
    return Coordinates(columns, world.n_actions), names[1:]


def _network(key: str, widths: list[int], features: Any) -> rewards.Network:
    """Build a perceptron of `features` whose layers have these widths, if it fits in memory."""
    weights = sum((left + 1) * right for left, right in itertools.pairwise(widths))
    what = f"Fitting a network of {weights:,} weights"
    memory.require(_BYTES_PER_WEIGHT * weights, what, f"Lower {key}.hidden.")
    return rewards.Network._perceptron(widths, features)
