"""One set of evidence, with the world, the reward model and the agent that are to explain it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from irlnx.agent import Agent
from irlnx.data import Preferences, trips
from irlnx.errors import InputError
from irlnx.likelihood.evidence import Evidence
from irlnx.planning.arguments import check_can_average
from irlnx.planning.likelihood import check_data, world_of_decisions
from irlnx.pytree import each_channel
from irlnx.rewards import RewardModel, Unknown
from irlnx.rewards.composite import as_model
from irlnx.worlds import TransitionReward, World

MONEY = "amount"
"""The feature that `read_choices` gives."""


class Condition(NamedTuple):
    """One set of evidence, with the world, reward model and agent that are to explain it.

    Attributes:
        world: The world.
        evidence: `Demonstrations`, `Preferences`, or a user's `Evidence`.
        model: The reward model.
        agent: The agent.
        suffix: What follows the names of the agent's parameters in the fit, such as `"[0]"`, if
            other conditions have agents of their own.
    """

    world: Any
    evidence: Any
    model: RewardModel
    agent: Agent
    suffix: str = ""

    @classmethod
    def each(cls, worlds: Any, evidence: Any, models: Any, agents: Any) -> list["Condition"]:
        """Pair each set of evidence with its world, reward model and agent, in a list.

        Each argument is one value for all the sets, or a list with one for each. If `agents` is a
        list, each agent's parameters get a suffix such as `"[0]"`, and so are fitted separately.
        """
        sets = list(evidence) if _is_list(evidence) else [evidence]
        if not sets:
            raise InputError("demos is an empty list. Pass at least one Demonstrations.")

        def column(name: str, given: Any, is_list: bool) -> Sequence[Any]:
            """Return one value of an argument for each set of evidence, repeating a lone one."""
            if is_list and len(given) != len(sets):
                raise InputError(
                    f"Got {len(given)} {name} for {len(sets)} demos; give one, or all."
                )
            return given if is_list else [given] * len(sets)

        # A list in place of a model is a known reward, unless there is a list of evidence too.
        rows = zip(
            column("mdps", worlds, _is_list(worlds)),
            sets,
            column("models", models, _is_list(models) and _is_list(evidence)),
            column("agents", agents, _is_list(agents)),
            strict=True,
        )
        return [cls(*row, f"[{i}]" if _is_list(agents) else "") for i, row in enumerate(rows)]

    @staticmethod
    def checked(
        conditions: Iterable["Condition"], fixed: Mapping[str, Any]
    ) -> tuple["Condition", ...]:
        """Check a caller's conditions, and set any of their agents' parameters that `fixed` names.

        A known reward is wrapped as a reward model. Anything that a model takes from a sampled
        world, such as a scaling, is taken from the first such world, so that all share one reward.
        """
        found = [condition._checked(fixed) for condition in conditions]
        sampled = [x.world for x in found if not x.world._is_tabular]
        if sampled:
            found = [x._replace(model=x.model._pinned(sampled[0])) for x in found]
        return tuple(found)

    def _checked(self, fixed: Mapping[str, Any]) -> "Condition":
        """Return the condition ready to fit, or raise InputError if a part of it is unsuitable.

        The agent takes any values that `fixed` has for its parameters, and a known reward is
        wrapped as a reward model.
        """
        if not isinstance(self.world, World):
            raise InputError(
                f"Expected an MDP or a SampledWorld first, not {type(self.world).__name__}."
            )
        if self.model is None or not isinstance(self.agent, Agent):
            raise InputError(
                "Expected a reward model, such as irlnx.rewards.Linear(features), and then an "
                f"Agent, but got {type(self.model).__name__} and {type(self.agent).__name__}."
            )
        if not isinstance(self.evidence, Evidence):
            check_data(self.world, self.evidence)
        agent = self.agent
        if held := {name: fixed[key] for key, name in self.keys_in(fixed).items()}:
            agent = agent._with_params(held)._check()
        if batch := agent.batch_shape:
            raise InputError(f"A fit starts from one agent, not a batch {batch}; pick one.")
        return self._replace(model=as_model(self.model), agent=agent)

    @property
    def learnable(self) -> list[str]:
        """The names that `learn=` may have: the agent's parameters, and the world's."""
        return [*getattr(self.agent, "params", ()), *getattr(self.world, "_parameters", ())]

    @property
    def decided_in(self) -> Any:
        """The world, with any states between its grid's points in which the decisions were made."""
        return world_of_decisions(self.world, self.evidence)

    def keys_in(self, given: Collection[str]) -> dict[str, str]:
        """Pick the names in `given` that are the agent's parameters, and map each to its bare name.

        A name may have this condition's suffix or none, so `["k[0]", "w"]` gives `{"k[0]": "k"}`.
        """
        keys = ((name + suffix, name) for suffix in ("", self.suffix) for name in self.agent.params)
        return {key: name for key, name in keys if key in given}

    def agent_at(self, params: Mapping[str, Any]) -> Agent:
        """Return the agent, with each of its parameters that `params` names set to that value."""
        return self.agent._with_params({x: params[k] for k, x in self.keys_in(params).items()})

    def reward_at(self, params: Mapping[str, Any]) -> Any:
        """Evaluate the reward model in this world at `params`, and return the reward in NumPy."""

        def in_this_world(channel: Any) -> Any:
            """Tie a reward by transition to this world's transitions; leave others as they are."""
            is_by_transition = isinstance(channel, TransitionReward)
            return channel._made_for(self.world._edges) if is_by_transition else channel

        reward = jax.tree.map(np.asarray, self.model.bind(self.world)(params))
        return each_channel(in_this_world, reward)

    def reward_unknowns(self) -> dict[str, Unknown]:
        """Return the reward model's parameters by name, with their starts, ranges and scales.

        Each scale is divided by the agent's beta, so that a step of that size changes the choices.
        """
        if self.evidence._visits is None:
            unknowns = self.model.unknowns(self.world)
        else:
            unknowns = self.model._unknowns_given(self.world, self.evidence._visits)
        beta = self.agent.beta  # Choices depend on beta times the reward.
        return {k: x._replace(scale=x.scale and x.scale / beta) for k, x in unknowns.items()}

    @property
    def rewards_in_a_logit(self) -> float:
        """How many rewards a rater's score adds up: the mean over segments of the sum of d(t)^2.

        A prior on rewards must be this many times as precise to be as wide on the scores. It is 1
        for other evidence, and for an aggregator that is no sum.
        """
        discount = self.agent.discount._as_discount()
        if not isinstance(self.evidence, Preferences) or discount is None:
            return 1.0
        lengths = np.bincount(self.evidence.segments._episode_of)
        squares = np.square(np.asarray(discount(np.arange(lengths.max())), np.float64))
        return float(squares.cumsum()[lengths - 1].mean())

    def check_reward(self, params: Mapping[str, Any]) -> None:
        """Raise InputError if the model cannot give the reward that the world and the data need.

        In a sampled world it must give one at new observations. With goals it must have no final
        payment, whatever its parameters.
        """
        if self.world._states.has_final and self.evidence._has_goals:
            rng = np.random.default_rng(0)
            moved = jax.tree.map(lambda x: x + rng.uniform(0, 0.1, np.shape(x)), dict(params))
            trips.check_no_final_payment(self.world, self.model.bind(self.world)(moved))
        if self.world._is_tabular:
            return
        if self.model._reads_next(self.world):
            check_can_average(self.agent, self.evidence)
        few: Any = self.world._at(self.world.observations[:2])
        shapes = {np.shape(x) for x in jax.tree.leaves(self.model.bind(few)(params))}
        if wrong := shapes - {few.available.shape}:
            raise InputError(
                f"Bound to {few.n_states} observations, {type(self.model).__name__} gives a reward "
                f"of shape {wrong.pop()}; it must be [S, A] = {list(few.available.shape)}. In a "
                "sampled world, define bind(self, world) to return the model of "
                "world.observations."
            )


def positive_by_default(
    conditions: Iterable[Condition], start: Mapping[str, Any]
) -> tuple[str, ...]:
    """Return the name of the weight on a dated payment's amount, if there is one, in a tuple.

    Were that weight free, a dislike of money with no discounting would explain someone who never
    waits. A caller whose `start` for it is below zero has costs in mind, so it is then left free.
    """
    for world, _, model, *_ in conditions:
        if world._is_dated and MONEY in model.unknowns(world):
            weight = start.get(MONEY, model.unknowns(world)[MONEY].start)
            if np.ndim(weight) == 0 and not (isinstance(weight, int | float) and weight < 0):
                return (MONEY,)
    return ()


def _is_list(given: Any) -> bool:
    """Tell whether an argument is a plain list or tuple, and not a named tuple or an array."""
    return isinstance(given, list) or type(given) is tuple
