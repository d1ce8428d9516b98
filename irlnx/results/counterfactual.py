"""A fitted model under a changed world, reward or agent."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from irlnx.errors import InputError, check_choice
from irlnx.likelihood.conditions import Condition
from irlnx.likelihood.evidence import Model
from irlnx.likelihood.parameters import started_at
from irlnx.likelihood.reward_functions import paid_in
from irlnx.likelihood.specification import Specification
from irlnx.likelihood.study import Study
from irlnx.planning.likelihood import world_of_decisions
from irlnx.rewards import RewardModel, Unknown
from irlnx.rewards.composite import as_model
from irlnx.worlds import World
from irlnx.worlds.beliefs import check_values

_AT_ODDS = 0.02
"""A difference in probability at which two optima disagree."""

Modelled = Callable[[dict[str, Any]], Model]
"""From one subject's fitted parameters by name to their model. JAX can trace it."""


class Counterfactual(NamedTuple):
    """A change to a fitted model's world, parameters or reward, as `FitResult.what_if` takes it.

    By default nothing is changed. Given `demos`, the model's world also has any states between grid
    points at which they were made. `fitted` is the original world with any unknowns at their
    estimates. Without it, those of `mdp` all follow the fit.
    """

    mdp: Any = None
    params: Mapping[str, Any] = {}
    model: RewardModel | None = None
    reward: Any = None
    demos: Any = None
    fitted: Any = None

    @property
    def changes(self) -> bool:
        """Whether another world, reward, reward model or value of a parameter is given."""
        return any(x is not None for x in (self.mdp, self.params or None, self.model, self.reward))

    def models(self, study: Study, index: int) -> dict[str, Modelled]:
        """Return, by latent class, a function from a subject's parameters to their changed `Model`.

        `index` says which of the study's sets of evidence gives the original world and agent. A
        name in `params` holds for every class that has it, unless it names one class, as
        `"k[naive]"` does. Raise InputError if the change does not suit the study.
        """
        if (
            not isinstance(self.mdp, World | None)
            or not isinstance(self.model, RewardModel | None)
            or isinstance(self.reward, RewardModel)
        ):
            raise InputError(
                "The first argument is a changed MDP. Pass other values as params={...}, a reward "
                "model as model=, and an array as reward=."
            )
        found = {}
        allowed = dict[str, None]()
        for label, spec in study.classes.items():
            own = [*spec.unknowns, *spec.constants, *spec.conditions[index].learnable]
            keys = {name: name for name in own}
            if label:
                keys |= {f"{name}[{label}]": name for name in own}
            allowed.update(dict.fromkeys(keys))
            values = {name: self.params[key] for key, name in keys.items() if key in self.params}
            found[label] = self._replace(params=values)._modelled(spec, spec.conditions[index])
        for name in self.params:
            check_choice("parameter in params=", name, allowed)
        return found

    def _modelled(self, spec: Specification, old: Condition) -> Modelled:
        """Return a function from a subject's fitted parameters to their `Model` after this change.

        `spec` is the subject's latent class, which must have every name in `params`. `old` has the
        world, reward model and agent as they were fitted.
        """
        world = old.world if self.mdp is None else self.mdp
        constants = old.agent.params | spec.constants
        known = {name: Unknown(value) for name, value in constants.items()}
        known |= old.world._parameters | spec.unknowns
        moved = started_at(known, self.params, "params")
        changed = {name: moved[name].start for name in self.params}
        agent = old.agent_at(changed)._check()
        overridden = old.keys_in(changed).values()
        learnt = {k: x for k, x in spec.learnt(old).items() if x not in overridden}
        check_values(world._parameters, changed)
        kept = self._kept(spec, old)
        wider = world_of_decisions(world, self.demos)
        model = self._reward_model(spec, old, world)._bound_for(world, wider)
        if old.world._box is not None and old.evidence._is_choices:
            wider = wider._clipped_as(old.evidence._actions.box)

        def modelled(params: dict[str, Any]) -> Model:
            """Return one subject's `Model`, in which the changed values replace the fitted ones."""
            values = spec.constants | params | changed
            own = agent._with_params({name: params[key] for key, name in learnt.items()})
            values = {name: x for name, x in values.items() if name not in kept}
            here = wider._with_params(values)
            reward = model(values) if here is wider else paid_in(here, model(values))
            return Model(here, own.params | values, reward, own)

        return modelled

    def _kept(self, spec: Specification, old: Condition) -> set[str]:
        """Return the fitted unknowns of the dynamics to which the new world gives other values.

        Raise InputError if one is at the value from which the fit started. That may be meant as it
        stands, or as a placeholder for the estimate.
        """
        found = set()
        given = {} if self.mdp is None or self.fitted is None else self.mdp._parameters
        for name in sorted(given.keys() & spec.of_world.keys() - self.params.keys()):
            value = given[name].start
            if np.array_equal(value, self.fitted._parameters[name].start):
                continue
            if np.array_equal(value, old.world._parameters[name].start):
                raise InputError(
                    f"In this world {name!r} is {value}, as it was before the fit. To use the "
                    f"estimate, change result.mdp, or build the world with result.params[{name!r}]."
                    f" To use {value}, add params={{{name!r}: {value}}}."
                )
            found.add(name)
        return found

    def _reward_model(self, spec: Specification, old: Condition, world: Any) -> RewardModel:
        """Return the reward model to use in `world`: the new reward or model, or else `old`'s.

        Raise InputError if it does not suit that world, or needs a parameter that the fit of `spec`
        did not estimate.
        """
        if self.reward is not None:
            if self.model is not None or self.params.keys() & spec.of_reward.keys():
                raise InputError(
                    "reward= replaces the whole reward, so drop model= and its params."
                )
            return as_model(self.reward)
        if self.model is None and world is old.world:
            return old.model
        same_states = not world._is_tabular or world._states == old.world._states
        new, before = (
            x._actions if x._is_tabular else x.demos._actions for x in (world, old.world)
        )
        is_alike = same_states and new == before
        if self.model is None and not (is_alike or old.model._carries_over()):
            raise InputError(
                "This world has other states or actions, or another order of them. Pass model= "
                "with its features, or build it with the fit's states= and actions=."
            )
        model = old.model if self.model is None else self.model
        needed = model.unknowns(world)
        fitted = old.model.unknowns(old.world)
        if needed.keys() != fitted.keys():
            raise InputError(
                f"model= must have the fit's parameters, {list(fitted)}, not {list(needed)}."
            )
        for name in needed.keys() - self.params.keys():
            used = needed[name].used
            estimated = spec.unknowns[name].used
            if np.shape(used) != np.shape(estimated) or np.any(used > estimated):
                raise InputError(f"The fit has no estimate of all of {name!r}. Pass reward=.")
        return model


def warn_if_at_odds(first: pd.DataFrame, others: list[pd.DataFrame]) -> None:
    """Warn once if a fit's other optima predict other behaviour than its best one does.

    `first` is the table of `what_if` at the best optimum, and `others` has one for each rival. They
    disagree if an action's probability differs by over 0.02 in a state that can be reached.
    """
    for other in others:
        gaps = (first["probability"] - other["probability"]).abs()
        if "visits" in first:
            gaps = gaps.where(first["visits"] + other["visits"] > 0, 0)
        if gaps.max() > _AT_ODDS:
            one, two = first.loc[gaps.idxmax()], other.loc[gaps.idxmax()]
            action = f"action {one['action']}" if "action" in one else "an action"
            warnings.warn(
                f"The fit's optima disagree on this: {action} in state "
                f"{_state_of(one)} has probability {one['probability']:.3g} under the first, and "
                f"{two['probability']:.3g} under another. To see that, add its values in "
                ".optima to params=.",
                stacklevel=3,
            )
            return


def _state_of(row: pd.Series) -> Any:
    """Return the state in a row of `what_if`'s table: its label, or its variables' values."""
    if "state" in row:
        return row["state"]
    return row.iloc[: row.index.get_loc("action" if "action" in row else "action0")].to_dict()
