"""What every reward model offers, and the models that need no features."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from irlnx.attributes import OpenNode
from irlnx.data import Demonstrations
from irlnx.errors import InputError, check_choice
from irlnx.parameters import Range
from irlnx.planning.arguments import check_tabular
from irlnx.pytree import keep_full_precision, static
from irlnx.tables.labels import Labels
from irlnx.worlds import MDP, SampledWorld

Params = Mapping[str, Any]


class Unknown(NamedTuple):
    """One named parameter of a reward model, or of a kind of evidence.

    Attributes:
        start: Where a fit starts: a number, an array or a pytree of arrays.
        scale: The change in it that changes the reward by about 1, or None to leave it unscaled.
        used: A mask of the entries that have any meaning. The others stay where they start.
        labels: For an array, the labels along each axis.
        low: The value that it must stay above.
        errors: Whether its entries get standard errors. A network's weights do not.
        high: The value that it must not exceed.
    """

    start: Any
    scale: float | None = None
    used: Any = True
    labels: Sequence[pd.Index] | None = None
    low: float = -np.inf
    errors: bool = True
    high: float = np.inf

    @property
    def _range(self) -> Range | None:
        """The range between `low` and `high`, or None if the parameter has neither bound."""
        if self.low == -np.inf and self.high == np.inf:
            return None
        return Range(self.low, self.high, open_low=self.low > -np.inf)


class RewardModel(OpenNode):
    """Base class of reward models. A subclass defines `unknowns` and `__call__`.

    It declares its data as fields, like a dataclass, or assigns them in an `__init__`. After that
    it is frozen. In a `SampledWorld`, `bind` must give a model of the world's `observations`.

    Models can be added to each other and to known rewards, as in `linear + network + costs`.
    """

    __array_ufunc__ = None  # Or NumPy would add the model to each entry of an array.
    __pandas_priority__ = 5000  # Likewise for pandas.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        keep_full_precision(cls, "bind", "__call__")

    def bind(self, mdp: MDP) -> Self:
        """Return this model, checked against a world and ready to be called."""
        return self

    def unknowns(self, mdp: MDP) -> dict[str, Unknown]:
        """Return the model's parameters in this world, by name."""
        raise InputError(f"{type(self).__name__} must define unknowns(self, mdp).")

    def __call__(self, params: Params) -> Any:
        """Return the reward, [S, A] or a `TransitionReward`, at these values of the parameters."""
        raise InputError(f"{type(self).__name__} must define __call__(self, params).")

    def __add__(self, other: Any) -> "RewardModel":
        from irlnx.rewards.composite import Total

        return Total([self, other])

    def __radd__(self, other: Any) -> "RewardModel":
        from irlnx.rewards.composite import Total

        return Total([other, self])

    def _unknowns_given(self, mdp: MDP, demos: Demonstrations) -> dict[str, Unknown]:
        """Return `unknowns`, scaled by the part of the world that `demos` can depend on."""
        return self.unknowns(mdp)

    def _in_states(self, states: Any) -> Self | None:
        """Return the bound model for these states alone, or None if it may need the others too."""
        return None

    def _pinned(self, world: SampledWorld) -> Self:
        """Return the model with anything that it takes from this world, such as a scaling, fixed.

        The model then gives the same reward for an observation in every other sampled world.
        """
        return self

    def _penalised(self) -> list[str]:
        """Return the names of the parameters that have a ridge penalty by default."""
        return []

    def _linear_weights(self) -> list[str]:
        """Return the names of the parameters that each multiply one feature, and nothing else."""
        return []

    def _is_free(self, mdp: MDP) -> bool:
        """Tell whether the model is a network that can give each state and action any reward."""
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
        """Return the bound model without its world's labels, so that none is compiled in."""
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
