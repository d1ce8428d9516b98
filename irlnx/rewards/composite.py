"""Rewards that are known, and models that are put together from other models and known rewards."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import numpy as np

from irlnx.data import Demonstrations
from irlnx.errors import InputError
from irlnx.planning.arguments import as_reward, as_sampled_reward, expected_reward
from irlnx.pytree import static
from irlnx.rewards.base import Params, RewardModel, Unknown
from irlnx.worlds import MDP, SampledWorld, TransitionReward


def as_model(given: Any) -> RewardModel:
    """Return `given` as a `RewardModel`, unchanged if it is one already.

    A mapping becomes `Channels`. An array or a function becomes a model with no parameters.
    """
    if isinstance(given, RewardModel):
        return given
    if isinstance(given, Mapping):
        return Channels(given)
    if callable(given):
        return Known(None, given)
    return Known(given)


class Known(RewardModel):
    """A reward model with no parameters, which wraps a reward that is already known.

    Attributes:
        reward: An array [S, A] or a `TransitionReward`.
        function: In a sampled world, what gives the reward of some observations. Until the model is
            bound, `reward` is then None.
    """

    reward: Any
    function: Callable[..., Any] | None = static(default=None)

    def bind(self, mdp: Any) -> Self:
        """Return the model with its reward checked and laid out for the world `mdp`.

        In a sampled world the function is evaluated at the observations. Raise InputError if the
        reward is of the wrong kind for the world, is a batch, or has NaN for an available action.
        """
        if mdp._is_tabular == (self.function is not None):
            raise InputError(
                "A known reward is an array [S, A] in an MDP, and a function from observations "
                "[n, D] to [n, A] in a SampledWorld. To learn a reward, pass a model of it, such "
                "as irlnx.rewards.Linear(features)."
            )
        if self.function is not None:
            return self._with(reward=as_sampled_reward(mdp, self.function))
        if len(shape := getattr(self.reward, "shape", ())) > 2:
            raise InputError(
                f"A known reward is one array [S, A], not a batch {shape}; pick one. If these are "
                "features, pass irlnx.rewards.Linear(features)."
            )
        reward: Any = as_reward(mdp, self.reward)
        table = np.asarray(expected_reward(reward))
        missing = np.isnan(table) & mdp.available
        if missing.any():
            place = mdp._name(*np.argwhere(missing)[0])
            raise InputError(f"The known reward of {place} is not a number. Fill it in.")
        return self._with(reward=reward)

    def unknowns(self, mdp: MDP) -> dict[str, Unknown]:
        """Return an empty dict, since a known reward has no parameters."""
        return {}

    def _reads_next(self, world: SampledWorld) -> bool:
        return self.function is not None and bool(world._reads(self.function).next_obs)

    def _in_states(self, states: Any) -> Self:
        """Return the model with only these states' rows of its expected reward [S, A]."""
        return self._with(reward=expected_reward(self.reward)[states])

    def __call__(self, params: Params) -> Any:
        """Return the known reward, and ignore `params`."""
        return self.reward


class _Composite(RewardModel):
    """A reward model that is made of other models, its parts. A subclass combines their rewards."""

    def _parts(self) -> list[tuple[str, RewardModel]]:
        """Return each part, with the prefix that the names of its parameters get."""
        raise NotImplementedError

    def _map_parts(self, change: Callable[[RewardModel], Any]) -> Self:
        """Return this model with each part replaced by `change(part)`."""
        raise NotImplementedError

    def _rewards(self, params: Params) -> list[Any]:
        """Return the reward of each part, given the parameters of the whole model."""
        return [
            part({k.removeprefix(prefix): x for k, x in params.items() if k.startswith(prefix)})
            for prefix, part in self._parts()
        ]

    def _collected(self, of_part: Callable[[RewardModel], Any]) -> dict[str, Unknown]:
        """Merge the dicts of parameters that `of_part(part)` gives for each part into one dict.

        Each name gets its part's prefix. Raise InputError if two parts then have the same name.
        """
        unknowns = {}
        for prefix, part in self._parts():
            for name, unknown in of_part(part).items():
                if prefix + name in unknowns:
                    raise InputError(
                        f"Two parts of the reward have a parameter {prefix + name!r}. Rename one, "
                        "as with Linear(features, names=[...])."
                    )
                unknowns[prefix + name] = unknown
        return unknowns

    def bind(self, mdp: MDP) -> Self:
        """Return the model with each part checked against the world `mdp`, and ready to call."""
        return self._map_parts(lambda part: part.bind(mdp))

    def unknowns(self, mdp: MDP) -> dict[str, Unknown]:
        """Return all the parts' parameters in this world, each name with its part's prefix."""
        return self._collected(lambda part: part.unknowns(mdp))

    def _unknowns_given(self, mdp: MDP, demos: Demonstrations) -> dict[str, Unknown]:
        """Return all the parts' parameters by prefixed name, scaled to suit a fit to `demos`."""
        return self._collected(lambda part: part._unknowns_given(mdp, demos))

    def _carries_over(self) -> bool:
        return all(part._carries_over() for _, part in self._parts())

    def _between(self, mdp: MDP, wider: MDP) -> Self:
        return self._map_parts(lambda part: part._between(mdp, wider))

    def _pinned(self, world: SampledWorld) -> Self:
        """Return the model with what each part takes from `world`, such as a scaling, fixed.

        It then gives an observation the same reward in every other sampled world.
        """
        return self._map_parts(lambda part: part._pinned(world))

    def _reads_next(self, world: SampledWorld) -> bool:
        return any(part._reads_next(world) for _, part in self._parts())

    def _in_states(self, states: Any) -> Self | None:
        """Return the bound model for only the states with these indices.

        Return None if any part cannot be cut down to them.
        """
        if any(part._in_states(states) is None for _, part in self._parts()):
            return None
        return self._map_parts(lambda part: part._in_states(states))

    def _penalised(self) -> list[str]:
        """Return the prefixed names of the parts' parameters that have a default ridge penalty."""
        return [prefix + x for prefix, part in self._parts() for x in part._penalised()]

    def _linear_weights(self) -> list[str]:
        """Return the prefixed names of the parts' parameters that each multiply one feature."""
        return [prefix + x for prefix, part in self._parts() for x in part._linear_weights()]

    def _is_free(self, mdp: MDP) -> bool:
        """Tell whether any part is a network that can give each state and action any reward."""
        return any(part._is_free(mdp) for _, part in self._parts())


class Channels(_Composite):
    """A reward with several channels, for an aggregator such as `Sum().of("a") - Max().of("b")`.

    Args:
        channels: By name, each one's model, or its reward if that is known. A model's parameters
            are named after their channel, as in `"speed.w0"`.
    """

    channels: Any

    def __post_init__(self) -> None:
        """Turn each channel into a model. Raise InputError unless given a non-empty mapping."""
        if not isinstance(self.channels, Mapping) or not self.channels:
            raise InputError("Channels takes a dict, as in {'gain': Linear(...), 'speed': speeds}.")
        vars(self)["channels"] = {name: as_model(x) for name, x in self.channels.items()}

    def _parts(self) -> list[tuple[str, RewardModel]]:
        """Return a pair for each channel: the prefix `"name."` of its parameters, and its model."""
        return [(f"{name}.", part) for name, part in self.channels.items()]

    def _map_parts(self, change: Callable[[RewardModel], Any]) -> Self:
        """Return a copy with each channel's model replaced by `change(model)`."""
        return self._with(channels={name: change(x) for name, x in self.channels.items()})

    def __call__(self, params: Params) -> Any:
        """Return a dict of each channel's reward, given `params` with names such as "speed.w0"."""
        return dict(zip(self.channels, self._rewards(params), strict=True))


class Total(_Composite):
    """A reward model that is a sum of other models and known rewards, as `model + other` gives.

    Attributes:
        terms: The models.
        pair: Once it is bound to an MDP, the flat index in [S, A] of each stored transition.
    """

    terms: Any
    pair: Any = None

    def __post_init__(self) -> None:
        """Turn each term into a model, and flatten nested sums. Raise InputError for `Channels`."""
        terms: list[RewardModel] = []
        for term in map(as_model, self.terms):
            if isinstance(term, Channels):
                raise InputError(
                    "A reward with channels has no one value to add to. Add within a channel, as "
                    "in Channels({'gain': model + known, ...})."
                )
            terms += term.terms if isinstance(term, Total) else [term]
        vars(self)["terms"] = terms

    def _parts(self) -> list[tuple[str, RewardModel]]:
        """Return a pair ("", model) for each term. The terms' parameters get no prefix."""
        return [("", term) for term in self.terms]

    def _map_parts(self, change: Callable[[RewardModel], Any]) -> Self:
        """Return a copy with each term of the sum replaced by `change(term)`."""
        return self._with(terms=[change(term) for term in self.terms])

    def bind(self, mdp: MDP) -> Self:
        """Return the model with each term checked against the world `mdp`, and ready to call.

        It also records each transition's state and action, by which to add rewards by transition.
        """
        bound = super().bind(mdp)
        is_unlisted = mdp._is_factored and "_in_full" not in vars(mdp)
        return bound._with(pair=None if is_unlisted else getattr(mdp, "_pair", None))

    def __call__(self, params: Params) -> Any:
        """Return the sum of the terms' rewards at `params`.

        The sum is an array [S, A], or a `TransitionReward` if any term gives one.
        """
        # Before it is bound, a model of the state alone gives [S].
        rewards = [x[:, None] if np.ndim(x) == 1 else x for x in self._rewards(params)]
        total = sum(map(expected_reward, rewards))
        if not any(isinstance(reward, TransitionReward) for reward in rewards):
            return total
        if self.pair is None:
            raise InputError("This sum has a reward by transition; call model.bind(mdp) first.")
        values = (
            x.values if isinstance(x, TransitionReward) else jax.numpy.ravel(x)[self.pair]
            for x in rewards
        )
        return TransitionReward(sum(values), total)
