"""A config's `[what_if]` scenarios and its `[welfare]`, for any fit."""

from typing import Any

import pandas as pd

from irlnx import rewards
from irlnx.errors import InputError
from irlnx.experiments import schema
from irlnx.experiments.build import BuiltStudy
from irlnx.experiments.reward_models import build_model
from irlnx.experiments.worlds import BuiltWorld, like
from irlnx.results.result import FitResult
from irlnx.welfare import without
from irlnx.worlds import SampledWorld

Change = dict[str, Any]
"""The keywords that say what differs, for `what_if` and `welfare`: `mdp`, `params` and so on."""


def build_change(name: str, config: schema.Config, study: BuiltStudy) -> Change:
    """Return the keywords of `FitResult.what_if` for the config's scenario `[what_if.<name>]`.

    They are the changed `params`, and in a tabular world the `mdp`. If the scenario's features or
    transitions need the reward to be rebuilt, they have a new `model` or `reward` too.
    """
    key = f"what_if.{name}"
    section = config.what_if[name]
    changed = section.model_fields_set - set(section.keyword_names)
    if "removed" in changed and len(changed) > 1:
        raise InputError(f"{key}.removed is a scenario by itself. Split it in two.")
    change: Change = {"params": section.params}
    world = study.world
    if isinstance(world.mdp, SampledWorld):
        if tabular := changed - {"params"}:
            raise InputError(f"{key}.{min(tabular)} needs a tabular world. Change params instead.")
        return change
    if section.transitions is not None:
        base = like(world.base, section.transitions).with_belief(world.base._believed)
        world = BuiltWorld.of("world", config.world, world.source, base)
    change["mdp"] = world.mdp
    if section.removed is not None:
        change["mdp"] = without(world.mdp, section.removed)
    if section.closed is not None:
        change["mdp"] = world.mdp.without(section.closed)
    if section.horizon is not None:
        change["mdp"] = change["mdp"].with_horizon(section.horizon)

    reward = config.reward
    if section.features is not None:
        if not isinstance(study.model, rewards.Linear):
            raise InputError(f"{key}.features needs reward.model = 'linear'.")
        names = list(study.model.names)
        reward = reward.model_copy(update={"features": section.features, "names": names})
    # Other transitions give a product other states, and need other rows of a file by transition.
    reads_file = reward.features is not None and reward.model != "network"
    outdated = section.transitions is not None and (world.product is not None or reads_file)
    if section.features is not None or outdated:
        model = build_model("reward", reward, world, [study.agent, *study.rivals.values()])
        change["model" if isinstance(model, rewards.RewardModel) else "reward"] = model
    return change


def scenario_tables(
    result: FitResult, config: schema.Config, changes: dict[str, Change], intervals: bool | str
) -> dict[str, pd.DataFrame]:
    """Compute what a fit predicts in each counterfactual scenario of a config, and the welfare.

    Return the tables `"what_if"` and `"welfare"`, each only if it has rows, indexed by scenario
    first. A scenario that removes options always gets a willingness to pay for that. The others get
    their welfare if the config has `[welfare]`; with no scenarios, the fit itself does, under the
    scenario `""`.

    Args:
        result: The fit, of any kind.
        config: The config.
        changes: What `build_change` gave for each scenario.
        intervals: How the intervals are computed, as for `FitResult.what_if`.
    """
    judging: Any = (config.welfare or schema.Welfare()).keywords() | {"intervals": intervals}
    behaviour, welfare = {}, {}
    for name, section in config.what_if.items():
        change = _at_the_estimates(changes[name], section, result)
        behaviour[name] = result.what_if(**change, **section.keywords(), intervals=intervals)
        if section.removed is not None:
            welfare[name] = result.willingness_to_pay(section.removed, **judging)
        elif config.welfare is not None:
            welfare[name] = result.welfare(**change, **judging)
    if config.welfare is not None and not changes:
        welfare[""] = result.welfare(**judging)
    tables = {}
    if behaviour:
        tables["what_if"] = pd.concat(behaviour, names=["scenario"]).droplevel(-1)
    if welfare:
        tables["welfare"] = pd.concat(welfare, names=["scenario", "quantity"])
    return tables


def _at_the_estimates(change: Change, section: Any, result: FitResult) -> Change:
    """Give a scenario's world, which was built before the fit, the estimates of its unknowns."""
    estimates = {name: x.start for name, x in result.mdp._parameters.items()}
    if not estimates:
        return change
    if section.removed is not None:
        return change | {"mdp": without(result.mdp, section.removed)}
    classes = result._finding.study.classes.values()
    learnt = {name: estimates[name] for spec in classes for name in spec.of_world}
    return change | {"mdp": change["mdp"]._with_params(learnt)}
