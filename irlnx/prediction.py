"""An agent's Q and choices: as arrays, which `jax.vmap` can trace, and as labelled tables."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from irlnx.agent import Agent
from irlnx.data import Demonstrations, Preferences
from irlnx.data.hidden import HIDDEN
from irlnx.planning import choices, occupancy, solve, trips
from irlnx.planning.evaluation import total_occupancy
from irlnx.planning.hidden import chance_of_outcome
from irlnx.planning.likelihood import check_data
from irlnx.planning.running import prepare, run
from irlnx.planning.select import depends_on_time, remembers
from irlnx.pytree import member


def by_state(
    world: Any, reward: Any, agent: Agent, steps: int | None, timed: bool = False
) -> dict[str, Array]:
    """Solve for the agent's Q, policy and expected visits in each state, as a dict of arrays.

    The keys are `"q"`, `"probability"` (of each action) and `"visits"` (how often an episode is
    expected to take each action in each state). Under `jax.vmap` a solve that fails gives NaN.
    `state_table` lays the arrays out as a table.

    Args:
        world: A world of any kind.
        reward: One reward, as `log_likelihood` takes it.
        agent: One agent.
        steps: How many decisions the visits cover; by default a whole episode. A world with cycles
            and no horizon needs it, and a sampled world ignores it.
        timed: Whether the arrays have a time axis even if the policy does not depend on the time.

    Returns:
        Arrays [S, A], or [T, S, A] if the policy depends on the time. A sampled world has no
        visits. Its arrays are [n, A], for the n distinct demonstrated observations; or, if the
        policy depends on the time, [1, n, A], for the n distinct pairs of time and observation.
    """
    if not world._is_tabular:
        timed = timed or depends_on_time(world, agent)
        found = choices.at_observations(world, reward, agent, *world._demonstrated(timed))
        return {name: found[name][None] if timed else found[name] for name in ("q", "probability")}
    solution = solve(world, reward, agent, steps=steps)
    q = jnp.where(solution.converged, solution.q, jnp.nan)
    policy = jnp.where(solution.converged, solution.policy, jnp.nan)
    if remembers(agent):
        # Only time 0 is shown, since later on this agent has a policy for each past.
        visits = world.initial[:, None].astype(policy.dtype) * policy
        return {"q": q[None], "probability": policy[None], "visits": visits[None]}
    if q.ndim == 2 and not timed:
        return {"q": q, "probability": policy, "visits": total_occupancy(world, policy, steps)}
    visits = occupancy(world, policy, steps=steps)
    if q.ndim == 2:
        q, policy = (jnp.broadcast_to(x, visits.shape) for x in (q, policy))
    times = min(len(q), len(visits))
    return {"q": q[:times], "probability": policy[:times], "visits": visits[:times]}


def of_trips(
    world: Any, reward: Any, agent: Agent, demos: Demonstrations, multiples: Any, steps: int | None
) -> dict[str, Array]:
    """Return what the trips in `demos` are expected to do in this world, as arrays [S, A] by name.

    `"visits"` is how often one trip takes each action in each state, and `"flow"` how often all of
    them do. `multiples` says how much each trip counts, as for `Trips.of`.
    """
    visits = trips.visits(world, reward, agent, demos, multiples, steps)
    return {"visits": visits, "flow": visits * len(demos._labels())}


def shares_of_visits(found: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Add each action's share of its state's `"visits"` to a result of `of_trips`.

    Its name is `"probability"`, and it is 0 in a state with no visits.
    """
    total = found["visits"].sum(-1, keepdims=True)
    return {"probability": found["visits"] / np.where(total > 0, total, 1), **found}


def state_table(world: Any, columns: Mapping[str, Any]) -> pd.DataFrame:
    """Return a table with a row for each available action in each state, and at each time if any.

    Its columns are `time` if the arrays have a time axis, `state`, `action`, and then `columns`. A
    world with variables has those in place of `state`. In
    a sampled world `state` is a row of `world.observations`, and the observation's coordinates
    follow `action`, except any that has the name of another column.

    Args:
        world: A world of any kind.
        columns: Arrays by name, all with one of the shapes that `by_state` gives. In a sampled
            world they may also be [S, A], like a reward, and the anchors' rows are then left out.
    """
    arrays = {name: np.asarray(array) for name, array in columns.items()}
    shape = next(iter(arrays.values())).shape
    timed = len(shape) == 3
    if world._is_tabular:
        index: Any = np.nonzero(np.broadcast_to(world.available, shape))
        time, state, action = index[0], index[-2], index[-1]
        coordinates = {}
    else:
        states, times = world._demonstrated(timed)
        row, action = np.nonzero(world.available[states])
        time, state = times[row], states[row]
        index = (0, row, action) if timed else (row + shape[0] - len(states), action)
        coordinates = dict(zip(world.coordinates, world.observations[state].T, strict=True))
    labels = {"time": time} if timed else {}
    labels |= world._states.columns(state) | world._actions.columns(action)
    values = {name: array[index] for name, array in arrays.items()}
    coordinates = {name: x for name, x in coordinates.items() if name not in labels | values}
    return pd.DataFrame(labels | coordinates | values)


def by_decision(world: Any, reward: Any, agent: Agent, demos: Demonstrations) -> dict[str, Array]:
    """Return the `"probability"` and `"q"` of every action at each decision, as [decisions, A].

    The arguments are those of `log_likelihood`, with no batch axes. Under `jax.vmap` a solve that
    fails gives NaN. If some actions are hidden, `"joint"` has the chance of each action together
    with what was seen. `with_decisions` lays the arrays out as a table.

    For continuous actions the arrays are the `"probability"` density, the `"log_density"` and the
    `"q"` of the action taken, and the policy's `"mean"` and `"std"`, [decisions, M].
    """
    check_data(world, demos)
    solver, reward = prepare(world, reward, agent, demos=demos)
    if world._box is not None:
        found = run(choices.densities, world, solver, None, reward, agent)
        return member(found, solver.indices(demos)[1])
    tables = run(choices.policy_and_q, world, solver, None, reward, agent)
    *time, _, column = solver.indices(demos)
    found = {name: table[*time, column] for name, table in tables.items()}
    if demos._has_hidden:
        found["joint"] = found["probability"] * chance_of_outcome(world, demos)
    return found


def with_decisions(demos: Demonstrations, arrays: Mapping[str, Any]) -> pd.DataFrame:
    """Return a DataFrame of the decisions in `demos`, with columns added from `arrays`.

    They are as `by_decision` gives them. For the array called `name`, the column `name` holds the
    entry of the action taken, and the column `name[a]` holds the entry of action a.
    """
    taken = demos._episodes()[0].action
    arrays = {name: np.asarray(array) for name, array in arrays.items()}
    if "mean" in arrays:
        entries = enumerate(demos._actions.entries)  # type: ignore[attr-defined]
        moments = {f"{x}[{name}]": arrays[x][:, i] for i, name in entries for x in ("mean", "std")}
        return demos.to_frame().assign(probability=arrays["probability"], q=arrays["q"], **moments)
    joint = arrays.pop("joint", None)
    columns = {name: array[np.arange(len(taken)), taken] for name, array in arrays.items()}
    if joint is not None:
        columns = {
            "probability": joint.sum(1),
            "q": np.where(taken == HIDDEN, np.nan, columns["q"]),
        }
        with np.errstate(invalid="ignore"):
            arrays["posterior"] = joint / joint.sum(1, keepdims=True)
    for name, array in arrays.items():
        columns |= {f"{name}[{a}]": array[:, i] for i, a in enumerate(demos._actions.index)}
    return pd.concat([demos.to_frame(), pd.DataFrame(columns)], axis=1)


def with_answers(prefs: Preferences, arrays: Mapping[str, Any]) -> pd.DataFrame:
    """Return a DataFrame of the comparisons in `prefs`, with a rater's scores and probabilities.

    `arrays` are as `rating.by_stage` gives them. The probability of a tie is the geometric mean of
    the two sides', so that its log is what the tie adds to the log-likelihood.
    """
    stages = prefs._stages
    is_first = np.diff(stages.comparison, prepend=-1) != 0  # It offers all of its segments.
    chances, scores = (np.asarray(arrays[name])[is_first] for name in ("probability", "q"))
    if not prefs._are_pairs:
        shown = prefs._shown >= 0
        return prefs.to_frame().assign(score=scores[shown], probability=chances[shown])
    columns = {"probability": np.prod(chances**stages.shares, 1)}
    for name, array in (("probability", chances), ("score", scores)):
        columns |= {f"{name}[first]": array[:, 0], f"{name}[second]": array[:, 1]}
    return prefs.to_frame().assign(**columns)
