"""A fit's objective, as a pytree: fits of one shape share compiled code."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from irlnx.errors import InputError, check_choice
from irlnx.fitting.space import Space, started_at
from irlnx.kernels.actions import stack
from irlnx.kernels.backups import finite, log_softmax
from irlnx.likelihood import check_data, counts_for, score
from irlnx.model import MDP, Agent, Demonstrations
from irlnx.planning import staging
from irlnx.planning.planner import Moment, Planner
from irlnx.planning.scorer import Scorer, planner_for
from irlnx.planning.staging import Stage
from irlnx.pytree import Node
from irlnx.rewards import RewardModel, Unknown


def margin(dtype: Any) -> float:
    """How near a bound counts as on it, and how near to diverging a discount may come."""
    return 1e-6 if np.dtype(dtype) == np.float64 else 1e-3


class Problem(Node):
    """Counts [(T,) A, S], and the model that is to explain them."""

    stage: Stage
    counts: Any
    model: RewardModel
    agent: Agent
    space: Space

    @classmethod
    def of(
        cls,
        mdp: MDP,
        demos: Demonstrations,
        model: RewardModel,
        agent: Agent,
        unknowns: Mapping[str, Unknown],
        dtype: Any,
    ) -> Self:
        """The problem of learning `unknowns`."""
        check_data(mdp, demos)
        stage = staging.stage(mdp, agent, dtype, demos=demos, learn=tuple(unknowns))
        ranges = agent._ranges()
        if stage.timing.endless:
            discount: Any = staging.as_discounting(agent).discount
            ranges |= discount._summable_ranges(margin(dtype))
        own = model.unknowns(mdp)
        space = Space.of(unknowns, {k: v for k, v in ranges.items() if k not in own})
        return cls(stage, counts_for(stage, demos, dtype), model.bind(mdp), agent, space)

    @property
    def smooth(self) -> bool:
        """Whether the likelihood is free of the kinks and jumps that a max or a min gives it."""
        return self.agent.backup != "max" and not getattr(self.agent.discount, "_sharp", False)

    def planner(self, natural: Array) -> Planner | Scorer:
        """The planning problem at these parameters."""
        params = self.space.unpack(natural)
        reward = jax.tree.map(lambda x: jnp.asarray(x, natural.dtype), self.model(params))
        return planner_for(self.stage, reward, self.agent._with_params(params))

    def predict(self, natural: Array) -> tuple[Array, Array]:
        """log pi and beta * Q, shaped like `counts`."""
        planner = self.planner(natural)

        def view(now: Moment) -> tuple[Array, Array]:
            log_policy = stack(log_softmax(now.q, planner.beta))
            return log_policy[..., 0], (planner.beta * finite(stack(now.q)))[..., 0]

        return planner.plan(view)[0]

    def loss(self, free: Array, temperature: Array | None = None) -> Array:
        """The mean negative log-likelihood at free coordinates, and NaN if the solve fails.

        A `temperature` rounds off its kinks and jumps.
        """
        planner = self.planner(self.space.natural(free))
        if temperature is not None:
            planner.cool(temperature)
        return -score(planner, self.counts)[0][0] / jnp.sum(self.counts)


def collect_unknowns(
    mdp: MDP,
    model: RewardModel,
    agent: Agent,
    learn: Iterable[str],
    start: Mapping[str, Any] | None = None,
) -> dict[str, Unknown]:
    """The reward's parameters, then those of the agent that are to be learnt."""
    if not isinstance(model, RewardModel) or not isinstance(agent, Agent):
        raise InputError(
            "Expected a reward model, such as irlnx.rewards.Linear(features), and then an Agent, "
            f"but got {type(model).__name__} and {type(agent).__name__}."
        )
    if agent.batch_shape:
        raise InputError(f"A fit starts from one agent, not a batch {agent.batch_shape}; pick one.")
    # Choices depend on beta * reward, so that is the scale on which a step should be about 1.
    unknowns = {
        name: unknown._replace(scale=unknown.scale and unknown.scale / agent.beta)
        for name, unknown in model.unknowns(mdp).items()
    }
    for name in unknowns.keys() & agent.params.keys():
        raise InputError(f"The reward and the agent both have a {name!r}. Rename the feature.")
    learn = [learn] if isinstance(learn, str) else list(learn or ())
    for name in learn:
        check_choice("parameter in learn=", name, agent.params)
    unknowns = started_at(unknowns | {k: Unknown(agent.params[k]) for k in learn}, start or {})
    agent._with_params({name: unknowns[name].start for name in learn})._check()
    return unknowns
