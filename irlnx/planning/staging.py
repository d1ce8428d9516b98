"""All that is settled before a solve is traced: which kernel runs, and on which arrays."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from irlnx.aggregators import Aggregator, Max, Min, Sum
from irlnx.discounts import Exponential
from irlnx.errors import InputError
from irlnx.kernels.dynamics import Dynamics
from irlnx.kernels.edges import Edges
from irlnx.kernels.memories import Rows, Tree
from irlnx.memory import TooLargeError
from irlnx.model import MDP, Agent, Demonstrations
from irlnx.planning import histories
from irlnx.planning.histories import Paths
from irlnx.planning.timing import Timing, agent_timing, episode_timing
from irlnx.pytree import Node, as_floats, is_traced, static

MAX_EXTREME_VALUES = 2 * 10**8
"""The most values of (time, state, running extreme) that are kept."""


class Stage(Node):
    """A world, laid out for one kind of agent.

    Attributes:
        route: The kernel: `"discount"`, `"statistic"`, `"histories"`, or for a running extreme
            `"extreme"`, and `"aged"` if it is discounted.
        past: The rewards so far, for an agent that remembers them.
        paths: Observed episodes, if Q is wanted along them rather than in every state.
        most: How many members of the batch are solved at once, if not all.
    """

    world: Dynamics
    timing: Timing = static()
    route: str = static(default="discount")
    edges: Edges | None = None
    rows: Rows | None = None
    tree: Tree | None = None
    past: Any | None = None
    paths: Paths | None = None
    most: int | None = static(default=None)

    @property
    def allowed(self) -> Any:
        """Which actions can be chosen, to broadcast against counts."""
        if self.paths is None or self.rows is None:
            return self.world.allowed
        return jnp.swapaxes(self.rows.allowed[self.paths.state], 1, 2)


def remembers(agent: Agent) -> bool:
    """Whether the agent's policy depends on the rewards so far."""
    return (
        isinstance(agent.discount, Aggregator)
        and agent.stance == "resolute"
        and agent.backup != "soft"
    )


def as_discounting(agent: Agent) -> Agent:
    """The agent, with `Exponential` for `Sum`. If resolute, it acts on present value."""
    if not isinstance(agent.discount, Sum):
        return agent
    discount = Exponential(1.0)._with(gamma=agent.discount.gamma)
    return agent._with(discount=discount, rescale=False)


def stage(
    mdp: MDP,
    agent: Agent,
    dtype: Any,
    steps: int | None = None,
    past: Any = None,
    demos: Demonstrations | None = None,
    learn: tuple[str, ...] = (),
) -> Stage:
    """The stage for `agent`. `learn` names the parameters whose present values will not last."""
    if past is not None and not remembers(agent):
        raise InputError(
            "past= is for resolute agents with an aggregator; others do not look back."
        )
    world, aggregator = mdp._world(dtype), agent.discount
    steps = steps if demos is None else demos._steps
    if not isinstance(aggregator, Aggregator):
        return Stage(world, agent_timing(mdp, agent, dtype, steps))
    timing = episode_timing(mdp)
    if agent.expectation == "exact" and timing.depth is None:
        raise InputError(
            "expectation='exact' needs a world that ends, and this one has cycles. Give it a "
            "horizon, or use expectation='statistic'."
        )
    if _adds_up(agent, timing, learn):
        return Stage(world, agent_timing(mdp, as_discounting(agent), dtype, steps))
    if agent.expectation == "statistic":
        return Stage(world, timing, "statistic", mdp._placed("_edges", dtype))
    if not remembers(agent):
        return exact_stage(mdp, aggregator, dtype, timing, np.zeros(0), learn)
    past = np.zeros(0) if past is None else as_floats(past)
    if past.ndim != 1 or len(past) >= (mdp.horizon or np.inf):
        raise InputError(f"past must be a list of rewards, fewer than the horizon, not {past!r}.")
    left = timing.look - len(past) * (mdp.horizon is not None)
    staged = exact_stage(mdp, aggregator, dtype, timing._replace(look=left, rows=None), past, learn)
    if demos is None or staged.rows is None:
        return staged
    demos._check_length(left)
    return staged._with(paths=histories.paths(mdp, staged.rows, demos))


def exact_stage(
    mdp: MDP,
    aggregator: Aggregator,
    dtype: Any,
    timing: Timing,
    past: Any,
    learn: tuple[str, ...] = (),
) -> Stage:
    """The stage for exact expected scores over `timing.look` decisions, if they are affordable."""
    if is_traced(mdp):
        raise InputError(
            "Exact expected scores list the world's histories before tracing. Close over the MDP "
            "rather than passing it as an argument to jit."
        )
    world, steps = mdp._world(dtype), timing.look
    if type(aggregator) in (Min, Max):
        aged = not _is_undiscounted(aggregator, learn)
        size = steps * mdp.n_states * len(mdp._pair) * (steps if aged else 1)
        if size <= MAX_EXTREME_VALUES:
            return Stage(
                world, timing, "aged" if aged else "extreme", None, histories.rows(mdp), None, past
            )
        reason = f"The running extreme takes {size:,} values; the limit is {MAX_EXTREME_VALUES:,}."
    elif (too_many := histories.why_too_many(mdp, steps)) is None:
        rows = histories.rows(mdp)
        return Stage(world, timing, "histories", None, rows, histories.tree(rows, steps), past)
    else:
        reason = too_many
    other = "discounts.Exponential" if isinstance(aggregator, Sum) else "expectation='statistic'"
    raise TooLargeError(f"{reason} Shorten the horizon, or use {other}.")


def _is_undiscounted(aggregator: Any, learn: tuple[str, ...], which: Any = np.all) -> bool:
    return "gamma" not in learn and not is_traced(aggregator) and bool(which(aggregator.gamma == 1))


def _adds_up(agent: Agent, timing: Timing, learn: tuple[str, ...]) -> bool:
    """Whether the discount kernels give this agent's answer."""
    if type(agent.discount) is not Sum:
        return False
    if agent.backup == "soft":
        return True
    # Undiscounted, on cycles that cost, the recursion settles although the sum of d does not.
    if timing.depth is None and _is_undiscounted(agent.discount, learn, np.any):
        return False
    return agent.stance == "sophisticated" or (agent.stance, agent.backup) == ("naive", "max")
