"""Which solver suits a world and an agent. Solvers never read an agent's stance or backup."""

from typing import Any, NamedTuple

import jax
import numpy as np

from irlnx.agent import Agent
from irlnx.aggregators import Aggregator, Max, Min, Sum
from irlnx.data import Demonstrations, Preferences, trips
from irlnx.discounts import Discount, Exponential, Hyperbolic, Vector
from irlnx.errors import InputError, check_count
from irlnx.kernels import backups
from irlnx.kernels.dynamics import Dynamics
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
from irlnx.planning.solvers.continuous import AtActions
from irlnx.planning.solvers.discounted import as_discounting
from irlnx.planning.solvers.one_step import Ended, OneStep
from irlnx.planning.solvers.rating import ByRegret, ByReturn
from irlnx.planning.solvers.routes import RecursiveLogit
from irlnx.planning.solvers.sampled import DiscountedAtObservations, StatisticAtObservations
from irlnx.planning.solvers.situated import AtSituations
from irlnx.planning.solvers.stationary import StationaryEquilibrium
from irlnx.planning.solvers.statistic import StatisticRecursion
from irlnx.planning.solvers.timed import TimedResolute
from irlnx.pytree import as_floats, each_channel, is_traced
from irlnx.worlds import MDP, SampledWorld, World
from irlnx.worlds.base import FiniteWorld
from irlnx.worlds.goals import Goals, Restricted
from irlnx.worlds.sampled.anchors import needs_distribution

_BACKUPS = {"max": backups.Max, "boltzmann": backups.Boltzmann, "soft": backups.Soft}

MAX_EXTREME_VALUES = 2 * 10**8
"""The most values of (time, state, running extreme) that are kept."""

_LOOKAHEADS = 3
"""In a sampled world, the selves of an agent whose discount ends play a game this many times as
long, in place of an endless one. That errs less than the regression does, and is far quicker."""

_MOST_COUNTED = 2**20
"""In a world with time as a variable and more pairs than this, only visited states are counted."""

_DEEPEST_FACTORISED = 50
"""The longest path in a world with no cycles for which goals are solved by one factorisation."""

_CHECKED = 10**7
"""Times at which a discount is checked for underflow."""

_MOST_STEPS_AS_EXPONENTIALS = 10**12
"""Beyond this no short sum of exponentials is accurate, and no memory would hold the solve."""


def select_solver(
    mdp: Any,
    agent: Agent,
    dtype: Any,
    *,
    steps: int | None = None,
    past: Any = None,
    demos: Any = None,
    learn: tuple[str, ...] = (),
    by_transition: bool = False,
) -> Solver:
    """Return the solver for this agent in this world, or raise InputError if there is none.

    Args:
        mdp: A world of any kind.
        agent: The agent.
        dtype: The precision of the solve.
        steps: How many times are wanted of a resolute agent in a world that need not end.
        past: The rewards so far, for an agent that remembers them.
        demos: Decisions at which Q is wanted, in place of `steps` and `past`. For `Preferences`, Q
            is the score that the agent gives to each segment.
        learn: Parameters that will be changed, so that nothing may rest on their present values.
        by_transition: Whether the reward may depend on the next state.
    """
    if isinstance(demos, Preferences):
        return _for_rater(mdp, agent, dtype, demos, learn, by_transition)
    if demos is not None and demos._has_hidden and remembers(agent):
        raise InputError(
            "This agent acts on its past rewards, and hidden actions leave those unknown. Make it "
            "naive or sophisticated."
        )
    if past is not None and not remembers(agent):
        raise InputError(
            "past= is for resolute agents with an aggregator; others do not look back."
        )
    steps = steps if demos is None else demos._steps
    if mdp._box is not None:
        return _for_box(mdp, agent, dtype, steps, demos, learn)
    if not mdp._is_tabular:
        return _for_samples(mdp, agent, dtype, steps, demos, learn)
    mdp = mdp._planned_in
    if demos is not None and demos._has_goals:
        return _for_trips(mdp, agent, dtype, demos, learn)
    solver = _for_table(mdp, agent, dtype, steps, past, demos, learn)
    is_large = mdp._is_factored or (mdp._times is not None and mdp.available.size > _MOST_COUNTED)
    if not is_large or demos is None or demos.n_episodes is None or remembers(agent):
        return solver
    if is_traced((demos, mdp.available)):
        return solver
    return AtSituations.of(solver, demos, mdp.available[None], by_goal=False)


def _for_box(
    world: Any,
    agent: Agent,
    dtype: Any,
    steps: int | None,
    demos: Demonstrations | None,
    learn: tuple[str, ...],
) -> Solver:
    """Return the solver in a world with continuous actions. See `select_solver`."""
    box = world._box
    if not world._is_tabular:
        solver = _for_samples(world, agent, dtype, steps, demos, learn)
        return solver if demos is None else AtActions.of(solver, demos, box)
    world = world._planned_in
    if remembers(agent):
        world._check_discrete("A resolute agent with an aggregator")
    if is_traced((demos, world.available)):
        raise InputError(
            "Continuous actions are laid out before tracing. Close over the world and the "
            "demonstrations rather than passing them as arguments to jit."
        )
    offered = world.available[:, : box.size]
    if (offered != offered[:, :1]).any():
        world._check_discrete("Ruling out only some of a state's actions, as a goal may,")
    solver = _for_table(world, agent, dtype, steps, None, demos, learn)._with(box=box)
    if demos is None:
        return solver
    situated = AtSituations.of(solver, demos, world.available[None], by_goal=False)
    return AtActions.of(situated, demos, box)


def _for_rater(
    mdp: Any,
    agent: Agent,
    dtype: Any,
    prefs: Preferences,
    learn: tuple[str, ...],
    by_transition: bool,
) -> Solver:
    """Return the solver for the score of each segment that was shown in `prefs`."""
    if agent.rating == "regret":
        if mdp.n_actions == 1:
            raise InputError("With no choice of actions there is no regret. Drop rating='regret'.")
        planner = select_solver(mdp, agent, dtype, demos=prefs.segments, learn=learn)
        return ByRegret.of(planner, prefs)
    if mdp._is_dated:
        raise InputError(
            "A segment's rewards come one step apart, and dated payments have delays of their own. "
            "Read choices between those with irlnx.read_choices."
        )
    return ByReturn.of(mdp, prefs, by_transition)


def _for_trips(
    mdp: MDP, agent: Agent, dtype: Any, demos: Demonstrations, learn: tuple[str, ...]
) -> Solver:
    """Return the solver for Q at the decisions in `demos`, whose episodes each have a goal."""
    seen = demos._episodes()[0]
    trips.check_on_the_way(mdp, seen, demos._place)
    goals, _ = trips.goals_of(mdp, seen)
    if is_recursive_logit(goals, agent, dtype, learn):
        return RecursiveLogit.of(goals, demos)
    lists_histories = not agent.discount._weighs_delays and agent.expectation == "exact"
    if lists_histories and not _acts_as_discount(agent, mdp._most_decisions, learn):
        raise InputError(
            "expectation='exact' lists the histories of one world, and each goal has its own. Use "
            "irlnx.fit_shared, with mdp.with_goal(goal) and the trips to it for each goal."
        )
    available = np.stack([goals.available(goal) for goal in range(len(goals))])
    # The solver is chosen for a world in which some goal ends episodes. Each goal then masks it.
    example = Restricted(mdp, mdp.available, mdp.initial)
    example.terminal = mdp.terminal | goals.is_goal[0]
    whole = _for_table(example, agent, dtype, demos._steps, None, None, learn)
    return AtSituations.of(whole, demos, available, by_goal=True)


def is_recursive_logit(goals: Goals, agent: Agent, dtype: Any, learn: tuple[str, ...]) -> bool:
    """Return whether one sparse factorisation gives this agent's values for all the `goals`.

    It holds exponentials of values, so it needs the range of float64. Along very long paths with
    no cycles, values can be positive and beyond that range too.
    """
    discount = agent.discount._as_discount()
    if type(discount) is not Exponential or agent.backup != "soft" or agent.belief is not None:
        return False
    if not _is_undiscounted(discount, learn) or dtype != np.float64:
        return False
    mdp = goals.mdp
    if mdp.depth is not None and mdp.depth > _DEEPEST_FACTORISED:
        return False
    one_state_each = bool(np.all(goals.is_goal.sum(1) == 1))
    return one_state_each and mdp.horizon is None and not mdp._has_random_outcomes


def _for_table(
    mdp: Any,
    agent: Agent,
    dtype: Any,
    steps: int | None,
    past: Any,
    demos: Demonstrations | None,
    learn: tuple[str, ...],
) -> Solver:
    """Return the solver for Q in every state of a tabular world. See `select_solver`."""
    if _is_one_step(mdp, agent):
        # Decisions are counted with no time axis, unless some were made after time 0.
        timed = depends_on_time(mdp, agent) and (demos is None or steps != 1)
        return _one_step(mdp, agent, dtype, 1 if timed else None)
    if agent.discount._weighs_delays:
        return _for_discount(mdp, agent, dtype, steps)
    if agent.expectation == "exact" and mdp._most_decisions is None:
        raise InputError(
            "expectation='exact' needs a world that ends, and this one has cycles. Give it a "
            "horizon, or use expectation='statistic'."
        )
    if _acts_as_discount(agent, mdp._most_decisions, learn):
        return _for_discount(mdp, as_discounting(agent), dtype, steps)
    if agent.expectation == "statistic":
        return _statistic(mdp, agent, dtype)
    return exact_solver(mdp, agent, dtype, past, demos, learn)


def select_evaluator(mdp: FiniteWorld, agent: Agent, dtype: Any) -> Solver:
    """Return the solver whose `evaluate` gives a fixed policy's value to this agent at time 0."""
    if _is_one_step(mdp, agent):
        return _one_step(mdp, agent, dtype, None)
    if not agent.discount._weighs_delays:
        return _statistic(mdp, agent, dtype)
    return BackwardInduction(*_discount_fields(mdp, agent, dtype, None), has_horizon=False)


def select_sampled_evaluator(
    world: SampledWorld, agent: Agent, dtype: Any
) -> DiscountedAtObservations:
    """Return the solver whose `policy_q` gives a fixed policy's discounted Q in a sampled world."""
    depth = _assumed_depth(world, agent, ())
    at_anchors = select_evaluator(world._anchors(depth), agent, dtype)
    return DiscountedAtObservations.of(world, at_anchors, depth, None)


def remembers(agent: Agent) -> bool:
    """Return whether the agent's policy depends on the rewards that it has had so far.

    That holds for a resolute agent with an aggregator, unless its backup is soft.
    """
    aggregates = not agent.discount._weighs_delays
    return aggregates and agent.stance == "resolute" and agent.backup != "soft"


def depends_on_time(world: World, agent: Agent) -> bool:
    """Return whether the agent's policy in one state of this world may change with the time."""
    if world._times is not None:  # Each state has its own time.
        return False
    return world.horizon is not None or agent.stance == "resolute"


def faces_risk(mdp: World, agent: Agent) -> bool:
    """Return whether the agent has an attitude to risk, and some action has several outcomes."""
    return agent.risk is not None and mdp._has_random_outcomes


def _is_one_step(mdp: World, agent: Agent) -> bool:
    """Return whether an episode is one decision, so that Q is the reward, discounted by any delay.

    That holds in a world of dated payments. It also holds in an MDP of depth 1 with no horizon, if
    the agent has a discount and faces no risk.
    """
    if mdp._is_dated:
        return True
    one_decision = mdp._is_tabular and mdp.depth == 1 and mdp.horizon is None
    return one_decision and agent.discount._weighs_delays and not faces_risk(mdp, agent)


def _one_step(mdp: Any, agent: Agent, dtype: Any, times: int | None) -> OneStep:
    """Return the solver for a world in which each episode is a single decision.

    `times` is 1 if Q is to have a time axis, and else None. Raise InputError if the agent has an
    aggregator in place of a discount.
    """
    if not agent.discount._weighs_delays:
        raise InputError(
            "An aggregator scores a sequence of rewards, and has no weight for a delay. Dated "
            "payments need a discount, such as irlnx.discounts.Hyperbolic(0.01)."
        )
    if mdp._is_dated and isinstance(getattr(agent.discount, "base", agent.discount), Vector):
        mdp._check_whole_delays()
    world = mdp._world(dtype)._with(expectation=Ended())
    delays = mdp._placed("delays", dtype)
    return OneStep(world, _BACKUPS[agent.backup], times, Lookahead(1), None, delays)


def _for_discount(mdp: FiniteWorld, agent: Any, dtype: Any, steps: int | None) -> Solver:
    """Choose the solver for an agent with a discount, by its stance and the world's structure.

    `steps` is how many times of Q are wanted of a resolute agent, if episodes need not end.
    """
    fields = _discount_fields(mdp, agent, dtype, mdp.horizon)
    has_horizon = mdp.horizon is not None
    if agent.stance == "resolute":
        times = _resolute_times(mdp, agent.discount, dtype, steps)
        if mdp._times is not None:
            return TimedResolute(*fields, False, mdp._times, int(mdp._times.max()))
        return ResoluteInduction(*fields, has_horizon)._with(times=times)
    one_plan = _is_consistent(agent) or (agent.stance == "naive" and not has_horizon)
    # Layers visit each transition once, but carry an offset for each step before a tail.
    has_layers = fields.world.expectation.layers is not None or mdp._times is not None
    layered = has_layers and agent.discount.geometric_from is not None
    if one_plan and (has_horizon or not layered):
        return BackwardInduction(*fields, has_horizon)
    if mdp.horizon is not None:
        carried = _offsets(agent, fields, dtype)
        if isinstance(carried, offsets.NaiveOffsets) and 2 < mdp.horizon < 2 * carried.count:
            return Replanning(*fields, carried)
        return OffsetInduction(*fields, carried)
    if mdp.depth is None:
        return StationaryEquilibrium(*fields)
    return acyclic_solver(mdp, agent, dtype)


def acyclic_solver(mdp: FiniteWorld, agent: Agent, dtype: Any) -> AcyclicInduction | OneStep:
    """Return the solver for an acyclic world with no horizon. It can also invert Q to a reward."""
    assert mdp.depth is not None
    if _is_one_step(mdp, agent):
        return _one_step(mdp, agent, dtype, None)
    fields = _discount_fields(mdp, agent, dtype, None)
    if fields.world.expectation.layers is not None:
        fields = fields._replace(world=mdp._world_for_layers(dtype))
    return AcyclicInduction(*fields, _offsets(agent, fields, dtype), mdp.depth)


class _DiscountFields(NamedTuple):
    """The leading constructor arguments of every `DiscountSolver`, which describes them."""

    world: Dynamics
    backup: type[backups.Backup]
    times: int | None
    lookahead: Lookahead
    believed: Lookahead | None


def _discount_fields(
    mdp: FiniteWorld, agent: Any, dtype: Any, times: int | None
) -> _DiscountFields:
    """Return the constructor arguments that all solvers for an agent with a discount share.

    They are the dynamics, with a certainty equivalent if the agent faces risk; the backup; `times`,
    the length of Q's time axis or None; and the look-aheads of the agent's own discount and of any
    that it ascribes to later selves.
    """
    risky = faces_risk(mdp, agent)
    own = Lookahead.of(mdp, agent.discount, dtype, risky)
    believed = None if agent.belief is None else Lookahead.of(mdp, agent._believed, dtype, risky)
    if risky:
        world = mdp._world_under_risk(agent.risk.translation_invariant, dtype)
    elif own.has_tail or (believed is not None and believed.has_tail):
        world = mdp._world_for_fixed_points(dtype)
    else:
        world = mdp._world(dtype)
    return _DiscountFields(world, _BACKUPS[agent.backup], times, own, believed)


def _is_consistent(agent: Any) -> bool:
    """Return whether all of the agent's selves agree, as under exponential discounting."""
    return agent.discount.geometric_from == 0 and agent.belief is None


def _offsets(agent: Any, fields: _DiscountFields, dtype: Any) -> offsets.Offsets:
    """Choose how a naive or sophisticated solve keeps each state's value to the earlier selves.

    There is usually one value for each distance to an earlier self, up to the look-ahead or the
    start of a geometric tail. A sophisticated hyperbolic agent gets one for each term of a sum of
    exponentials, if that is much shorter. A partially naive agent gets a set for each of its two
    discounts.
    """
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

    first = under(agent.discount, fields.lookahead.steps)
    if fields.believed is None:
        return first
    return offsets.PartlyNaiveOffsets(first, under(agent._believed, fields.believed.steps))


def _resolute_times(mdp: World, discount: Discount, dtype: Any, steps: int | None) -> int:
    """Return the length of a resolute agent's time axis: an episode's length, or else `steps`.

    Raise InputError if neither is known, or if the discount underflows within that many steps.
    """
    if mdp._most_decisions is None and steps is None:
        raise InputError(
            "A resolute agent's Q changes with time, and this world has cycles and no horizon. "
            "Pass steps= to say how many times you want."
        )
    times = mdp._most_decisions or check_count("steps", steps)
    if discount.may_revive and not discount._has_log and not is_traced(discount):
        with jax.ensure_compile_time_eval():
            weights = np.asarray(discount(np.arange(min(times, _CHECKED) + 1)))
        tiny = (weights > 0) & (weights <= np.finfo(dtype).tiny ** 0.4)
        if tiny.any():
            time = np.argwhere(tiny)[0, -1]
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
    """Return the solver for Q at the observations of a sampled world, for this agent.

    It wraps a solver at the world's anchor observations. The arguments are those of
    `select_solver`. Raise InputError if the agent has an aggregator that needs exact expected
    scores.
    """
    if _acts_as_discount(agent, world.horizon or world._longest, learn):
        agent = as_discounting(agent)
    depth = _assumed_depth(world, agent, learn)
    anchors = world._anchors(depth)
    if not agent.discount._weighs_delays:
        if agent.expectation == "exact":
            raise needs_distribution("expectation='exact'")
        return StatisticAtObservations.of(world, _statistic(anchors, agent, dtype), depth, demos)
    reaches = [x.reach for x in (agent.discount, agent._believed) if x is not None]
    endless_game = agent.stance == "sophisticated" and anchors._most_decisions is None
    if endless_game and all(reaches) and not anchors.is_table:
        anchors = world._anchors(_LOOKAHEADS * max(reaches))
    at_anchors = _for_discount(anchors, agent, dtype, steps)
    return DiscountedAtObservations.of(world, at_anchors, depth, demos)


def _assumed_depth(world: SampledWorld, agent: Any, learn: tuple[str, ...]) -> int | None:
    """Return the number of steps within which a sampled world's episodes are taken to end, or None.

    It is the length of the longest demonstration, if they all terminate. It is None if they do not,
    or if there is a horizon, or if the agent's discounts end or have a geometric tail that is
    summable or has a learnt rate. Raise InputError if nothing keeps the discounted sum finite.

    The result must not depend on the value of a parameter in `learn`, or a fitted agent would plan
    otherwise than in its fit. A traced parameter counts as learnt.
    """
    if world.horizon:
        return None
    if not agent.discount._weighs_delays:
        return world._longest
    depth = None
    for discount, rate in ((agent.discount, "gamma"), (agent._believed, "belief_gamma")):
        if discount is None or discount.reach is not None:
            continue
        summable = is_traced(discount.summable) or bool(np.all(discount.summable))
        if not summable and world._longest is None:
            raise InputError(
                f"The value diverges, or may: {discount!r} is not known to have a finite sum, and "
                "some demonstrations do not terminate. Say how far the agent looks, with "
                "discount.truncated(n), or give the world a horizon."
            )
        if discount.geometric_from is None or not (summable or rate in learn):
            depth = world._longest
    return depth


def _statistic(mdp: FiniteWorld, agent: Any, dtype: Any) -> StatisticRecursion:
    """Return the solver of the generalised Bellman equation, for an agent with an aggregator."""
    agent.discount._check_averageable()
    return StatisticRecursion(
        mdp._world_for_statistics(dtype),
        _BACKUPS[agent.backup],
        mdp.horizon,
        mdp._most_decisions,
        mdp._n_transitions,
    )


def exact_solver(
    mdp: MDP,
    agent: Any,
    dtype: Any,
    past: Any = None,
    demos: Demonstrations | None = None,
    learn: tuple[str, ...] = (),
) -> exact.ExactPlan:
    """Return the solver that ranks actions by the exact expectation of an aggregator's score.

    It augments the state with the running max or min, or else with the whole history, and raises
    `TooLargeError` if there are too many of those. The arguments are those of `select_solver`.
    """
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
    """Return the world's table of successors, and what memory of the past to add to the state.

    That is the running extreme for `Min` and `Max`, and the whole history for any other aggregator.
    Raise `TooLargeError` if it would be too large over `steps` decisions.
    """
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
    """Return whether the aggregator's gamma is 1, and is neither traced nor in `learn`.

    `which` is `np.all` or `np.any`, and says how many members of a batch must have gamma = 1.
    """
    return "gamma" not in learn and not is_traced(aggregator) and bool(which(aggregator.gamma == 1))


def _acts_as_discount(agent: Agent, depth: int | None, learn: tuple[str, ...]) -> bool:
    """Return whether the agent's aggregator can be solved as the equivalent exponential discount.

    It must be a `Sum`, and the agent must have a soft backup, or be sophisticated, or be naive with
    a max backup. Without a soft backup, an undiscounted sum over episodes that need not end does
    not qualify. `depth` is the most decisions in an episode, or None, and `learn` names the
    parameters that will change.
    """
    if agent.discount._weighs_delays or agent.discount._as_discount() is None:
        return False
    if agent.backup == "soft":
        return True
    # Undiscounted, on cycles that cost, the recursion settles although the sum of d does not.
    if depth is None and _is_undiscounted(agent.discount, learn, np.any):
        return False
    return agent.stance == "sophisticated" or (agent.stance, agent.backup) == ("naive", "max")
