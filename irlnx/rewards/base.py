"""What every reward model offers, and the models that need no features."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from irlnx.data import Demonstrations
from irlnx.errors import InputError, check_choice
from irlnx.parameters import Range
from irlnx.planning.arguments import as_reward, check_tabular
from irlnx.pytree import keep_full_precision, static
from irlnx.rewards.attributes import OpenNode
from irlnx.tables.labels import Labels
from irlnx.worlds import MDP, SampledWorld

Params = Mapping[str, Any]


class Unknown(NamedTuple):
    """One named parameter of a reward model.

    Attributes:
        start: Where a fit starts: a number, an array or a pytree of arrays.
        scale: The change in it that changes the reward by about 1, or None to leave it unscaled.
        used: A mask of the entries that have any meaning. The others stay where they start.
        labels: For an array, the labels along each axis.
        low: The value that it must stay above.
        errors: Whether its entries get standard errors. A network's weights do not.
    """

    start: Any
    scale: float | None = None
    used: Any = True
    labels: Sequence[pd.Index] | None = None
    low: float = -np.inf
    errors: bool = True

    @property
    def _range(self) -> Range | None:
        return Range(self.low, open_low=True) if self.low > -np.inf else None


class RewardModel(OpenNode):
    """Base class of reward models. A subclass defines `unknowns` and `__call__`.

    It declares its data as fields, like a dataclass, or assigns them in an `__init__`. After that
    it is frozen. In a `SampledWorld`, `bind` must give a model of the world's `observations`.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        keep_full_precision(cls, "bind", "__call__")

    def bind(self, mdp: MDP) -> Self:
        """This model, checked against a world and ready to be called."""
        return self

    def unknowns(self, mdp: MDP) -> dict[str, Unknown]:
        """The parameters by name."""
        raise InputError(f"{type(self).__name__} must define unknowns(self, mdp).")

    def __call__(self, params: Params) -> Any:
        """The reward, [S, A] or a `TransitionReward`, for these parameters."""
        raise InputError(f"{type(self).__name__} must define __call__(self, params).")

    def _unknowns_given(self, mdp: MDP, demos: Demonstrations) -> dict[str, Unknown]:
        """`unknowns`, scaled by the part of the world that these decisions can depend on."""
        return self.unknowns(mdp)

    def _in_states(self, states: Any) -> Self | None:
        """The bound model for these states alone, if it can be evaluated without the others."""
        return None

    def _pinned(self, world: SampledWorld) -> Self:
        """The model with whatever it takes from a world fixed, so that it is the same in others."""
        return self

    def _penalised(self) -> list[str]:
        """Its parameters that have a penalty by default."""
        return []

    def _is_free(self, mdp: MDP) -> bool:
        """Whether it is a network that can give each state and action a reward of its own."""
        return False


class Tabular(RewardModel):
    """A free number, `params["reward"]`, for each `"state_action"`, `"state"` or `"next_state"`.

    Behaviour never pins down a whole table, and the fit says so.
    """

    per: str = static(default="state_action")
    _mdp: MDP | None = None

    def __post_init__(self) -> None:
        if isinstance(self.per, MDP):
            raise InputError("Tabular() takes no world: fit passes it the one being fitted.")
        check_choice("per", self.per, ("state_action", "state", "next_state"))

    def bind(self, mdp: MDP) -> Self:
        check_tabular(mdp, "Tabular()")
        return self if self.per == "state_action" else self._with(_mdp=mdp)

    def unknowns(self, mdp: MDP) -> dict[str, Unknown]:
        check_tabular(mdp, "Tabular()")
        used = {
            "state_action": mdp.available,
            "state": ~mdp.terminal,
            "next_state": np.isin(np.arange(mdp.n_states), mdp._target),
        }[self.per]
        labels = (mdp.states, mdp.actions)[: used.ndim]
        return {"reward": Unknown(np.zeros(used.shape), 1.0, used, labels)}

    def _unlabelled(self) -> Self:
        """The bound model with its world's labels dropped, so that none is compiled in."""
        if (mdp := self._mdp) is None:
            return self
        states, actions = Labels("state", None, mdp.n_states), Labels("action", None, mdp.n_actions)
        return self._with(_mdp=mdp._with(_states=states, _actions=actions))

    def __call__(self, params: Params) -> Any:
        if self.per == "state_action":
            return params["reward"]
        if self._mdp is None:
            raise InputError("This reward depends on the world; call model.bind(mdp) first.")
        if self.per == "state":
            return self._mdp.state_reward(params["reward"])
        return self._mdp.transition_reward(params["reward"][..., self._mdp._target])


class Channels(RewardModel):
    """A reward with several channels, for an aggregator such as `Sum().of("a") - Max().of("b")`.

    Args:
        channels: By name, each one's model, or its reward if that is known. A model's parameters
            are named after their channel, as in `"speed.w0"`.
    """

    channels: Any

    def __post_init__(self) -> None:
        if not isinstance(self.channels, Mapping) or not self.channels:
            raise InputError("Channels takes a dict, as in {'gain': Linear(...), 'speed': speeds}.")
        vars(self)["channels"] = dict(self.channels)

    def bind(self, mdp: MDP) -> Self:
        def bound(name: str, channel: Any) -> Any:
            if isinstance(channel, RewardModel):
                return channel.bind(mdp)
            check_tabular(mdp, f"The known reward of the channel {name!r}")
            known: Any = as_reward(mdp, channel)
            if len(known.shape) > 2:
                raise InputError(f"The channel {name!r} is a batch of rewards. Pick one.")
            return known

        return self._with(channels={k: bound(k, x) for k, x in self.channels.items()})

    def unknowns(self, mdp: MDP) -> dict[str, Unknown]:
        models = self._models
        return {f"{k}.{name}": x for k in models for name, x in models[k].unknowns(mdp).items()}

    @property
    def _models(self) -> dict[str, RewardModel]:
        return {k: x for k, x in self.channels.items() if isinstance(x, RewardModel)}

    def _pinned(self, world: SampledWorld) -> Self:
        return self._with(
            channels=self.channels | {k: x._pinned(world) for k, x in self._models.items()}
        )

    def _penalised(self) -> list[str]:
        return [f"{k}.{name}" for k, model in self._models.items() for name in model._penalised()]

    def _is_free(self, mdp: MDP) -> bool:
        return any(x._is_free(mdp) for x in self._models.values())

    def __call__(self, params: Params) -> Any:
        def own(channel: str) -> Params:
            prefix = f"{channel}."
            return {k.removeprefix(prefix): x for k, x in params.items() if k.startswith(prefix)}

        return {k: x(own(k)) if isinstance(x, RewardModel) else x for k, x in self.channels.items()}
