"""Which solver suits a world and an agent. Solvers never read an agent's stance or backup."""

from typing import Any

import jax
import numpy as np

from irlnx.agent import Agent
from irlnx.aggregators import Aggregator, Max, Min, Sum
from irlnx.data import Demonstrations
from irlnx.discounts import Discount, Hyperbolic, Vector
from irlnx.errors import InputError, check_count
from irlnx.kernels import backups
from irlnx.kernels.operators.gathers import without_scatters
from irlnx.memory import TooLargeError
from irlnx.planning.lookahead import Lookahead
from irlnx.planning.solvers import exact, histories, offsets
from irlnx.planning.solvers.acyclic import AcyclicInduction
from irlnx.planning.solvers.backward import (
    BackwardInduction,
    OffsetInduction,
    Replanning,
    ResoluteInduction,
)
from irlnx.planning.solvers.base import Solver
from irlnx.planning.solvers.discounted import as_discounting
from irlnx.planning.solvers.one_step import Ended, OneStep
from irlnx.planning.solvers.sampled import DiscountedAtObservations, StatisticAtObservations
from irlnx.planning.solvers.stationary import StationaryEquilibrium
from irlnx.planning.solvers.statistic import StatisticRecursion
from irlnx.pytree import as_floats, each_channel, is_traced
from irlnx.worlds import MDP, SampledWorld

_BACKUPS = {"max": backups.Max, "boltzmann": backups.Boltzmann, "soft": backups.Soft}

MAX_EXTREME_VALUES = 2 * 10**8
"""The most values of (time, state, running extreme) that are kept."""

_LOOKAHEADS = 3
"""In a sampled world, the selves of an agent whose discount ends play a game this many times as
long, in place of an endless one. That errs less than the regression does, and is far quicker."""

_CHECKED = 10**7
"""Times at which a discount is checked for underflow."""

_MOST_STEPS_AS_EXPONENTIALS = 10**12
"""Beyond this no short sum of exponentials is accurate, and no memory would hold the solve."""


def select_solver(
    mdp: MDP | SampledWorld,
    agent: Agent,
    dtype: Any,
    *,
    steps: int | None = None,
    past: Any = None,
    demos: Demonstrations | None = None,
    learn: tuple[str, ...] = (),
) -> Solver:
    """The solver for this agent in this world.

    Args:
        mdp: The world.
        agent: The agent.
        dtype: The precision of the solve.
        steps: How many times are wanted of a resolute agent in a world that need not end.
        past: The rewards so far, for an agent that remembers them.
        demos: Decisions at which Q is wanted, in place of `steps` and `past`.
        learn: Parameters that will be changed, so that nothing may rest on their present values.
    """
    if past is not None and not remembers(agent):
        raise InputError(
            "past= is for resolute agents with an aggregator; others do not look back."
        )
    steps = steps if demos is None else demos._steps
    if isinstance(mdp, SampledWorld):
        return _for_samples(mdp, agent, dtype, steps, demos, learn)
    if _is_one_step(mdp, agent):
        # Decisions are counted with no time axis, unless some were made after time 0.
        timed = agent.stance == "resolute" and (demos is None or steps != 1)
        return _one_step(mdp, agent, dtype, 1 if timed else None)
    if not isinstance(agent.discount, Aggregator):
        return _for_discount(mdp, agent, dtype, steps)
    depth = mdp.horizon or mdp.depth
    if agent.expectation == "exact" and depth is None:
        raise InputError(
            "expectation='exact' needs a world that ends, and this one has cycles. Give it a "
            "horizon, or use expectation='statistic'."
        )
    if _acts_as_discount(agent, depth, learn):
        return _for_discount(mdp, as_discounting(agent), dtype, steps)
    if agent.expectation == "statistic":
        return _statistic(mdp, agent, dtype)
    return exact_solver(mdp, agent, dtype, past, demos, learn)


def select_evaluator(mdp: MDP, agent: Agent, dtype: Any) -> Solver:
    """The solver whose `evaluate` values a given policy as this agent's first self does."""
    if _is_one_step(mdp, agent):
        return _one_step(mdp, agent, dtype, None)
    if isinstance(agent.discount, Aggregator):
        return _statistic(mdp, agent, dtype)
    return BackwardInduction(*_discount_fields(mdp, agent, dtype, None), has_horizon=False)


def remembers(agent: Agent) -> bool:
    """Whether the agent's policy depends on the rewards so far."""
    return (
        isinstance(agent.discount, Aggregator)
        and agent.stance == "resolute"
        and agent.backup != "soft"
    )


def faces_risk(mdp: MDP, agent: Agent) -> bool:
    """Whether the agent has an attitude to risk, and some action may have several outcomes."""
    if agent.risk is None or mdp.delays is not None:
        return False
    return is_traced(mdp.available) or len(mdp._pair) > int(mdp.available.sum())


def _is_one_step(mdp: MDP, agent: Agent) -> bool:
    if mdp.delays is not None:
        return True
    plain = isinstance(agent.discount, Discount) and not faces_risk(mdp, agent)
    return mdp.depth == 1 and mdp.horizon is None and plain


def _one_step(mdp: MDP, agent: Agent, dtype: Any, times: int | None) -> OneStep:
    if not isinstance(agent.discount, Discount):
        raise InputError(
            "An aggregator scores a sequence of rewards, and has no weight for a delay. Dated "
            "payments need a discount, such as irlnx.discounts.Hyperbolic(0.01)."
        )
    tabulated = isinstance(getattr(agent.discount, "base", agent.discount), Vector)
    if tabulated and mdp.delays is not None and not is_traced(mdp.delays):
        for state, action in np.argwhere(np.asarray(mdp.delays) % 1):
            raise InputError(
                f"A Vector has weights at whole times only, and {mdp._name(state, action)} has a "
                "delay between them. Use a smaller unit of time, or another discount."
            )
    world, backup = mdp._world(dtype)._with(expectation=Ended()), _BACKUPS[agent.backup]
    return OneStep(world, backup, times, Lookahead(1), None, mdp._placed("delays", dtype))


def _for_discount(mdp: MDP, agent: Any, dtype: Any, steps: int | None) -> Solver:
    fields = _discount_fields(mdp, agent, dtype, mdp.horizon)
    has_horizon = mdp.horizon is not None
    if agent.stance == "resolute":
        times = _resolute_times(mdp, agent.discount, dtype, steps)
        return ResoluteInduction(*fields, has_horizon)._with(times=times)
    one_plan = _is_consistent(agent) or (agent.stance == "naive" and not has_horizon)
    # Layers visit each transition once, but carry an offset for each step before a tail.
    layered = fields[0].expectation.layers is not None and agent.discount.geometric_from is not None
    if one_plan and (has_horizon or not layered):
        return BackwardInduction(*fields, has_horizon)
    if mdp.horizon is not None:
        carried = _offsets(agent, *fields[-2:], dtype)
        if isinstance(carried, offsets.NaiveOffsets) and 2 < mdp.horizon < 2 * carried.count:
            return Replanning(*fields)
        return OffsetInduction(*fields, carried)
    return (
        StationaryEquilibrium(*fields) if mdp.depth is None else acyclic_solver(mdp, agent, dtype)
    )


def acyclic_solver(mdp: MDP, agent: Agent, dtype: Any) -> AcyclicInduction | OneStep:
    """The solver, which can also invert, for an acyclic world with no horizon."""
    assert mdp.depth is not None
    if _is_one_step(mdp, agent):
        return _one_step(mdp, agent, dtype, None)
    world, backup, _, own, believed = _discount_fields(mdp, agent, dtype, None)
    if world.expectation.layers is not None:
        layers = mdp._placed("_layers_to_solve", dtype)
        world = world._with(expectation=world.expectation._with(layers=layers))
    carried = _offsets(agent, own, believed, dtype)
    return AcyclicInduction(world, backup, None, own, believed, carried, mdp.depth)


def _discount_fields(
    mdp: MDP, agent: Any, dtype: Any, times: int | None
) -> tuple[Any, type[backups.Backup], int | None, Lookahead, Lookahead | None]:
    """The fields that every `DiscountSolver` starts with."""
    world, risky = mdp._world(dtype), faces_risk(mdp, agent)
    if risky:
        invariant = agent.risk.translation_invariant
        gambles = mdp._placed("_gambles", dtype)._with(translation_invariant=invariant)
        world = world._with(expectation=gambles)
    own = Lookahead.of(mdp, agent.discount, dtype, risky)
    believed = None if agent.belief is None else Lookahead.of(mdp, agent._believed, dtype, risky)
    return world, _BACKUPS[agent.backup], times, own, believed


def _is_consistent(agent: Any) -> bool:
    """Whether all of the agent's selves agree, as under exponential discounting."""
    return agent.discount.geometric_from == 0 and agent.belief is None


def _offsets(agent: Any, own: Lookahead, believed: Lookahead | None, dtype: Any) -> offsets.Offsets:
    """As few offsets as the agent's discounts allow."""
    # Where the stances agree the naive one is used, since its Q has no jumps.
    naive = agent.stance == "naive" or _is_consistent(agent)

    def under(discount: Discount, steps: int) -> offsets.Offsets:
        linear = type(discount) is Hyperbolic and not naive and agent.risk is None
        if linear and 32 <= steps <= _MOST_STEPS_AS_EXPONENTIALS:
            exponentials = offsets.HyperbolicOffsets(steps, np.dtype(dtype).itemsize)
            if 2 * exponentials.count < steps:
                return exponentials
        count = max(steps - 1 if discount.geometric_from is None else discount.geometric_from, 1)
        return offsets.NaiveOffsets(count) if naive else offsets.SophisticatedOffsets(count)

    first = under(agent.discount, own.steps)
    if believed is None:
        return first
    return offsets.PartlyNaiveOffsets(first, under(agent._believed, believed.steps))


def _resolute_times(mdp: MDP, discount: Discount, dtype: Any, steps: int | None) -> int:
    """The length of a resolute agent's time axis."""
    if not (mdp.horizon or mdp.depth) and steps is None:
        raise InputError(
            "A resolute agent's Q changes with time, and this world has cycles and no horizon. "
            "Pass steps= to say how many times you want."
        )
    times = mdp.horizon or mdp.depth or check_count("steps", steps)
    if discount.may_revive and not discount._has_log and not is_traced(discount):
        with jax.ensure_compile_time_eval():
            weights = np.asarray(discount(np.arange(min(times, _CHECKED) + 1)))
        for *_, time in np.argwhere((weights > 0) & (weights <= np.finfo(dtype).tiny ** 0.4)):
            raise InputError(
                f"{discount!r} all but underflows at t = {time}, and a resolute agent divides by "
                "it. Define log_weight for it, in place of weight."
            )
    return times


def _for_samples(
    world: SampledWorld,
    agent: Any,
    dtype: Any,
    steps: int | None,
    demos: Demonstrations | None,
    learn: tuple[str, ...],
) -> Solver:
    aggregates = isinstance(agent.discount, Aggregator)
    if aggregates and _acts_as_discount(agent, world.horizon or world._longest, learn):
        agent, aggregates = as_discounting(agent), False
    if agent.risk is not None or (aggregates and agent.expectation == "exact"):
        raise InputError(
            "A sampled world gives expectations, and not the whole distribution that risk= and "
            "expectation='exact' need. Drop those, or bin the states and use irlnx.estimate_world."
        )
    assumed = None if world.horizon else _assumed_depth(world, agent, learn)
    anchors: Any = world._anchors(assumed)
    if not aggregates:
        reaches = [x.reach for x in (agent.discount, agent._believed) if x is not None]
        plays = agent.stance == "sophisticated" and not (world.horizon or assumed)
        if plays and all(reaches) and not world._approximation.is_exact:
            anchors = world._anchors(_LOOKAHEADS * max(reaches))
        inner = _for_discount(anchors, agent, dtype, steps)
        return DiscountedAtObservations.of(world, inner, assumed, demos)
    agent.discount._check_averageable()
    dynamics, depth = anchors._world(dtype), anchors.horizon or anchors.depth
    weights = dynamics.allowed.size * dynamics.n_states
    solver = StatisticRecursion(dynamics, _BACKUPS[agent.backup], anchors.horizon, depth, weights)
    return StatisticAtObservations.of(world, solver, assumed, demos)


def _assumed_depth(world: SampledWorld, agent: Any, learn: tuple[str, ...]) -> int | None:
    """The longest episode, if all terminate and the agent sets no bound of its own.

    It must not depend on what is learnt, or a fitted agent would plan otherwise than in its fit.
    """
    if isinstance(agent.discount, Aggregator):
        return world._longest
    depth = None
    for discount, rate in ((agent.discount, "gamma"), (agent._believed, "belief_gamma")):
        if discount is None or discount.reach is not None:
            continue
        summable = bool(np.all(discount.summable))
        if not summable and world._longest is None:
            raise InputError(
                f"The value diverges, or may: {discount!r} is not known to have a finite sum, and "
                "some demonstrations do not terminate. Say how far the agent looks, with "
                "discount.truncated(n), or give the world a horizon."
            )
        if discount.geometric_from is None or not (summable or rate in learn):
            depth = world._longest
    return depth


def _statistic(mdp: MDP, agent: Any, dtype: Any) -> StatisticRecursion:
    agent.discount._check_averageable()
    world = mdp._world(dtype)._with(expectation=mdp._placed("_edges_to_solve", dtype))
    depth = mdp.horizon or mdp.depth
    return StatisticRecursion(world, _BACKUPS[agent.backup], mdp.horizon, depth, len(mdp._pair))


def exact_solver(
    mdp: MDP,
    agent: Any,
    dtype: Any,
    past: Any = None,
    demos: Demonstrations | None = None,
    learn: tuple[str, ...] = (),
) -> exact.ExactPlan:
    """The solver for exact expected scores, or `TooLargeError`. See `select_solver`."""
    past = agent.discount._for_each_channel([]) if past is None else agent.discount._read(past)
    past = each_channel(as_floats, past)
    shape, *others = {x.shape for x in jax.tree.leaves(past)}
    if others or len(shape) != 1 or shape[0] >= (mdp.horizon or np.inf):
        raise InputError(f"past must be a list of rewards, fewer than the horizon, not {past!r}.")
    if is_traced(mdp._pair):
        raise InputError(
            "Exact expected scores list the world's histories before tracing. Close over the MDP "
            "rather than passing it as an argument to jit."
        )
    steps: Any = mdp.horizon - shape[0] if mdp.horizon else mdp.depth
    successors, augmentation = _augmentation(mdp, agent.discount, steps, past, learn)
    world = mdp._world(dtype)._with(expectation=histories.with_probabilities(successors, mdp))
    backup = _BACKUPS[agent.backup]
    if not remembers(agent):
        kind = exact.ExactSophisticated if agent.stance == "sophisticated" else exact.ExactPlan
        return kind(world, backup, mdp.horizon, steps, augmentation)
    if demos is None:
        return exact.ExactPlan(world, backup, None, steps, augmentation)
    demos._check_length(steps)
    episodes = histories.list_episodes(mdp, successors, demos)
    return exact.ExactAlongEpisodes(world, backup, demos._steps, steps, augmentation, episodes)


def _augmentation(
    mdp: MDP, aggregator: Aggregator, steps: int, past: Any, learn: tuple[str, ...]
) -> tuple[Any, exact.Augmentation]:
    """The world's successors, and the least of the past that the aggregator needs."""
    if type(aggregator) in (Min, Max):
        discounted = not _is_undiscounted(aggregator, learn)
        size = steps * mdp.n_states * len(mdp._pair) * (steps if discounted else 1)
        if size <= MAX_EXTREME_VALUES:
            sign = -1 if isinstance(aggregator, Min) else 1
            successors = without_scatters(histories.list_successors(mdp))
            return successors, exact.RunningExtreme(past, sign, discounted)
        reason = f"The running extreme takes {size:,} values; the limit is {MAX_EXTREME_VALUES:,}."
    elif (too_many := histories.why_too_many(mdp, steps)) is None:
        successors = histories.list_successors(mdp)
        tree = histories.list_histories(successors, mdp.terminal, steps)
        return successors, exact.WholeHistory(past, tree)
    else:
        reason = too_many
    other = "discounts.Exponential" if isinstance(aggregator, Sum) else "expectation='statistic'"
    raise TooLargeError(f"{reason} Shorten the horizon, or use {other}.")


def _is_undiscounted(aggregator: Any, learn: tuple[str, ...], which: Any = np.all) -> bool:
    return "gamma" not in learn and not is_traced(aggregator) and bool(which(aggregator.gamma == 1))


def _acts_as_discount(agent: Agent, depth: int | None, learn: tuple[str, ...]) -> bool:
    """Whether a discount's solver gives the answer for this agent with an aggregator."""
    if type(agent.discount) is not Sum:
        return False
    if agent.backup == "soft":
        return True
    # Undiscounted, on cycles that cost, the recursion settles although the sum of d does not.
    if depth is None and _is_undiscounted(agent.discount, learn, np.any):
        return False
    return agent.stance == "sophisticated" or (agent.stance, agent.backup) == ("naive", "max")
