"""What every reward model offers, and the models that need no features."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from irlnx.attributes import OpenNode
from irlnx.data import Demonstrations
from irlnx.errors import InputError, check_choice
from irlnx.parameters import Unknown
from irlnx.planning.arguments import check_tabular
from irlnx.pytree import keep_full_precision, static
from irlnx.tables.labels import Labels
from irlnx.worlds import MDP, SampledWorld

Params = Mapping[str, Any]


class RewardModel(OpenNode):
    """Base class of reward models. A subclass defines `unknowns` and `__call__`.

    It declares its data as fields, like a dataclass, or assigns them in an `__init__`. After that
    it is frozen. In a `SampledWorld`, `bind` must give a model of the world's `observations`.

    Models can be added to each other and to known rewards, as in `linear + network + costs`.
    """

    __array_ufunc__ = None  # Or NumPy would add the model to each entry of an array.
    __pandas_priority__ = 5000  # Likewise for pandas.

    def __init_subclass__(cls) -> None:
        """Make a subclass's `bind` and `__call__` compute matrix products at full precision."""
        super().__init_subclass__()
        keep_full_precision(cls, "bind", "__call__")

    def bind(self, mdp: MDP) -> Self:
        """Return a copy of the model that is checked against the world `mdp`, and ready to call.

        By default the model needs nothing from the world, and is returned as it is.
        """
        return self

    def unknowns(self, mdp: MDP) -> dict[str, Unknown]:
        """Return the model's parameters in this world, by name."""
        raise InputError(f"{type(self).__name__} must define unknowns(self, mdp).")

    def __call__(self, params: Params) -> Any:
        """Return the reward, [S, A] or a `TransitionReward`, at these values of the parameters."""
        raise InputError(f"{type(self).__name__} must define __call__(self, params).")

    def __add__(self, other: Any) -> "RewardModel":
        """Return the model whose reward is this one's plus `other`, a model or a known reward."""
        from irlnx.rewards.composite import Total

        return Total([self, other])

    def __radd__(self, other: Any) -> "RewardModel":
        """Return the model whose reward is `other`, a model or a known reward, plus this one's."""
        from irlnx.rewards.composite import Total

        return Total([other, self])

    def _unknowns_given(self, mdp: MDP, demos: Demonstrations) -> dict[str, Unknown]:
        """Return the model's parameters by name, with scales that suit a fit to `demos`.

        A subclass may ignore states that `demos` cannot reach. By default this is `unknowns(mdp)`.
        """
        return self.unknowns(mdp)

    def _in_states(self, states: Any) -> Self | None:
        """Return a copy of the bound model that covers only the states with these indices.

        Return None, as is the default, if the model cannot be cut down in that way.
        """
        return None

    def _carries_over(self) -> bool:
        """Tell whether the model can compute its own features in a world with other states."""
        return False

    def _bound_for(self, mdp: MDP, wider: MDP) -> "RewardModel":
        """Return the model bound to `wider`, which is `mdp` with any states between grid points."""
        return self.bind(mdp) if wider is mdp else self._between(mdp, wider)

    def _between(self, mdp: MDP, wider: MDP) -> "RewardModel":
        """Return the model bound to `wider`, which is `mdp` with some states between grid points.

        By default the reward in those states is interpolated linearly.
        """
        from irlnx.rewards.of_variables import Interpolated

        return Interpolated.of(self, mdp, wider)

    def _pinned(self, world: SampledWorld) -> Self:
        """Return the model with anything that it takes from `world`, such as a scaling, fixed.

        It then gives an observation the same reward in every other sampled world. By default a
        model takes nothing, and is returned unchanged.
        """
        return self

    def _reads_next(self, world: SampledWorld) -> bool:
        """Tell whether the reward in a sampled world depends on the next observation."""
        return False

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
    """A reward model with a free parameter for each state and action, state, or next state.

    `per` is `"state_action"`, `"state"` or `"next_state"`, and the table is `params["reward"]`.
    Behaviour never pins down a whole table, and the fit says so.
    """

    per: str = static(default="state_action")
    _mdp: MDP | None = None

    def __post_init__(self) -> None:
        """Raise InputError unless `per` is "state_action", "state" or "next_state"."""
        if isinstance(self.per, MDP):
            raise InputError("Tabular() takes no world: fit passes it the one being fitted.")
        check_choice("per", self.per, ("state_action", "state", "next_state"))

    def bind(self, mdp: MDP) -> Self:
        """Return the model ready to call in `mdp`, or raise InputError if that is not tabular."""
        check_tabular(mdp, "Tabular()")
        return self if self.per == "state_action" else self._with(_mdp=mdp)

    def unknowns(self, mdp: MDP) -> dict[str, Unknown]:
        """Return the one parameter, `"reward"`: a table [S, A] or [S] that starts at zero.

        Entries that are never paid, such as those of unavailable actions, are marked as unused.
        """
        check_tabular(mdp, "Tabular()")
        used = {
            "state_action": mdp.available,
            "state": ~mdp.terminal,
            "next_state": np.isin(np.arange(mdp.n_states), mdp._target),
        }[self.per]
        labels = (mdp.states, mdp.actions)[: used.ndim]
        return {"reward": Unknown(np.zeros(used.shape), 1.0, used, labels)}

    def _unlabelled(self) -> Self:
        """Return the bound model with the names of its world's states and actions removed.

        The names then do not become part of the compiled code.
        """
        if (mdp := self._mdp) is None:
            return self
        states, actions = Labels("state", None, mdp.n_states), Labels("action", None, mdp.n_actions)
        return self._with(_mdp=mdp._with(_states=states, _actions=actions))

    def __call__(self, params: Params) -> Any:
        """Return the reward that the table `params["reward"]` stands for.

        It is [S, A], or a `TransitionReward` if the table is by next state. Unless the table is by
        state and action, the model must be bound to a world.
        """
        if self.per == "state_action":
            return params["reward"]
        if self._mdp is None:
            raise InputError("This reward depends on the world; call model.bind(mdp) first.")
        if self.per == "state":
            return self._mdp.state_reward(params["reward"])
        return self._mdp.transition_reward(params["reward"][..., self._mdp._target])
