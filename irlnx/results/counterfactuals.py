"""A fitted model under a changed world, reward or agent."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from irlnx import prediction
from irlnx.agent import Agent
from irlnx.errors import InputError
from irlnx.likelihood.parameters import started_at
from irlnx.likelihood.specification import Specification
from irlnx.planning.arguments import as_expected_reward
from irlnx.pytree import each_channel
from irlnx.rewards import RewardModel, Unknown
from irlnx.worlds import MDP

_AT_ODDS = 0.02
"""A difference in probability at which two optima disagree."""

Redrawn = Callable[[MDP, Any], tuple[MDP, Any]]
"""From a world and a reward to the same, with one draw's values for what was estimated of it."""


class Counterfactual(NamedTuple):
    """The arguments of `FitResult.what_if`."""

    mdp: MDP | None
    params: Mapping[str, Any]
    model: RewardModel | None
    reward: Any

    @property
    def changes(self) -> bool:
        """Whether anything is changed."""
        return any(x is not None for x in (self.mdp, self.params or None, self.model, self.reward))

    def predicted(
        self,
        spec: Specification,
        condition: int,
        estimates: Mapping[str, Any],
        steps: int | None,
        redrawn: Redrawn,
    ) -> pd.DataFrame:
        """What `what_if` gives at these estimates."""
        world, paid, agent = self.applied(spec, condition, estimates)
        world, paid = redrawn(world, paid)
        if not (steps or world.horizon or world.depth):
            steps = spec.conditions[condition].demos._steps
        return prediction.state_table(world, prediction.by_state(world, paid, agent, steps or None))

    def applied(
        self, spec: Specification, condition: int, estimates: Mapping[str, Any]
    ) -> tuple[MDP, Any, Agent]:
        """The world, reward and agent that result."""
        old = spec.conditions[condition]
        world = old.mdp if self.mdp is None else self.mdp
        model = old.model if self.model is None else self.model
        if not (isinstance(world, MDP) and isinstance(model, RewardModel)) or isinstance(
            self.reward, RewardModel
        ):
            raise InputError(
                "The first argument is a changed MDP. Pass other values as params={...}, a reward "
                "model as model=, and an array as reward=."
            )
        labels = {name: unknown.labels for name, unknown in spec.unknowns.items()}
        before = old.agent.params | dict(estimates)
        known = {name: Unknown(value, labels=labels.get(name)) for name, value in before.items()}
        values = {k: v.start for k, v in started_at(known, self.params, "params").items()}
        own = {name: values[name] for name in self.params}
        agent = old.agent_at(values)._with_params(own)._check()
        if self.reward is not None:
            if self.model is not None or own.keys() & old.model.unknowns(old.mdp).keys():
                raise InputError(
                    "reward= replaces the whole reward, so drop model= and its params."
                )
            tables = each_channel(lambda x: as_expected_reward(world, x), self.reward)
            if any(x.ndim > 2 for x in jax.tree.leaves(tables)):
                raise InputError("reward= takes one reward [S, A], not a batch; pick one.")
            return world, self.reward, agent
        if self.model is None and (world._states, world._actions) != (
            old.mdp._states,
            old.mdp._actions,
        ):
            raise InputError(
                "This world has other states or actions, or another order of them. Pass model= "
                "with its features, or build it with the fit's states= and actions=."
            )
        needed, fitted = model.unknowns(world), old.model.unknowns(old.mdp)
        if needed.keys() != fitted.keys():
            raise InputError(
                f"model= must have the fit's parameters, {list(fitted)}, not {list(needed)}."
            )
        for name in needed.keys() - own.keys():
            used, estimated = needed[name].used, spec.unknowns[name].used
            if np.shape(used) != np.shape(estimated) or np.any(used > estimated):
                raise InputError(f"The fit has no estimate of all of {name!r}. Pass reward=.")
        return world, model.bind(world)(values), agent


def warn_if_at_odds(first: pd.DataFrame, others: list[pd.DataFrame]) -> None:
    """Warn if other optima predict another probability for a decision that can be reached."""
    for other in others:
        gaps = (first["probability"] - other["probability"]).abs()
        gaps = gaps.where(first["visits"] + other["visits"] > 0, 0)
        if gaps.max() > _AT_ODDS:
            one, two = first.loc[gaps.idxmax()], other.loc[gaps.idxmax()]
            warnings.warn(
                f"The fit's optima disagree on this: action {one['action']} in state "
                f"{one['state']} has probability {one['probability']:.3g} under the first, and "
                f"{two['probability']:.3g} under another. To see that, add its values in "
                ".optima to params=.",
                stacklevel=3,
            )
            return
