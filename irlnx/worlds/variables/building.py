"""From the arguments of `MDP.from_function` to a world."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from irlnx.errors import InputError, check_count, check_type
from irlnx.kernels.operators.factored import Chains
from irlnx.parameters import Unknown
from irlnx.tables.continuous import NodeLabels, checked_box, entry_names
from irlnx.tables.labels import Labels, as_list
from irlnx.tables.reader import read_table
from irlnx.tables.table import Table
from irlnx.tables.variable_labels import VariableLabels
from irlnx.tables.variables import Encoding, Variable
from irlnx.worlds import checks, timed
from irlnx.worlds.beliefs import BELIEVED
from irlnx.worlds.entries import Entries
from irlnx.worlds.tabular import MDP
from irlnx.worlds.variables import declarations, exploring, factored
from irlnx.worlds.variables.functions import Call, NeedsTimeError
from irlnx.worlds.variables.rules import Rules
from irlnx.worlds.variables.unknown import UnknownProbabilities

MOST_LISTED = 2**18
"""A world with independent variables lists its transitions if it has at most this many."""

MOST_REPEATED = 2**25
"""The most triples of time, state and action that are held, if every time is alike."""

_AT_ONCE = 2**20
"""About how many pairs of a state and an action have their transitions worked out at once."""

_FEWEST = 2**12
"""The fewest states on which a user's function is called, if the world has as many."""


def checked_actions(actions: Any, bounds: Any, points: Any) -> Labels:
    """Check the arguments of `MDP.from_function` that describe its actions, and label those."""
    if (actions is None) == (bounds is None) or (bounds is None and points is not None):
        raise InputError(
            "Pass either actions=, a list of labels; or for a continuous action "
            "action_bounds=(low, high), and perhaps action_points=."
        )
    if bounds is not None:
        box = checked_box(bounds, points)
        return NodeLabels(box, entry_names(box.dimensions))
    labels = [actions] if isinstance(actions, str) else as_list("action", actions)
    if not labels:
        raise InputError("actions is empty. List at least one.")
    return Labels("action", labels, len(labels))


def checked_rules(
    step: Any, variables: Any, actions: Labels, initial: Any, unknowns: Any, **rest: Any
) -> Rules:
    """Check the arguments of `MDP.from_function`, and return them as `Rules`."""
    for name, function in {"step": step, **{x: rest[x] for x in ("available", "terminal")}}.items():
        if not callable(function) and (function is not None or name == "step"):
            raise InputError(
                f"{name} must be a function of the variables, not {type(function).__name__}."
            )
    declared = declarations.declared(variables)
    if actions.box is not None and rest["available"] is not None:
        raise InputError(
            "A continuous action has the same bounds in every state, so drop available=. If the "
            "limit depends on the state, make the action a share of it, as of wealth."
        )
    if actions.box is not None and unknowns:
        raise InputError("unknowns= needs discrete actions. List some amounts in actions=.")
    if rest["horizon"] is not None:
        rest["horizon"] = check_count("horizon", rest["horizon"], most=10**6)
    wanted = "True or False. The function of final payments goes to Linear.from_function"
    check_type("final", rest["final"], bool, wanted)
    _check_arguments(step, bool(unknowns))
    return Rules(
        step=step,
        variables=declared,
        actions=actions,
        initial=None if initial is None else _starting_states(initial, declared),
        unknowns=_checked_unknowns({} if unknowns is None else unknowns),
        **rest,
    )


def _check_arguments(step: Any, has_unknowns: bool) -> None:
    """Raise InputError unless `step` takes the parameters exactly when the world has unknowns."""
    arguments = ("x", "action", "params") if has_unknowns else ("x", "action")
    try:
        inspect.signature(step).bind(*arguments)
    except TypeError:
        raise InputError(
            f"In a world {'with' if has_unknowns else 'without'} unknowns=, step is called as "
            f"step({', '.join(arguments)}). Give it those arguments."
        ) from None


def _starting_states(source: Any, variables: list[Variable]) -> dict[str, np.ndarray]:
    """Read `initial=`, and return each variable's values and the `"probability"` of each row."""
    names = [x.name for x in variables]
    if isinstance(source, Mapping):
        if missing := [name for name in names if name not in source]:
            raise InputError(f"initial has no value for {missing}. Give one for every variable.")
        is_one_row = all(np.ndim(x) == 0 for x in source.values())
        source = [source] if is_one_row else source
    if isinstance(source, Mapping | list):
        try:
            source = pd.DataFrame(source)
        except ValueError as error:
            raise InputError(f"initial must be a table of starting states ({error}).") from None
    table = read_table(source, names)
    if isinstance(source, pd.DataFrame):
        table = dataclasses.replace(table, origin="initial")
    table = _first_rows(table, names)
    chances = np.full(len(table), 1 / len(table))
    if "probability" in table:
        chances = table.numbers("probability")
        checks.check_probabilities(chances, lambda row: f"{table.place(row)}: the probability")
    return {x.name: x.read(table, x.name) for x in variables} | {"probability": chances}


def _first_rows(table: Table, names: list[str]) -> Table:
    """Return the rows in which episodes start, if the table is of decisions, and otherwise all.

    `names` are the variables. Raise InputError if it is unclear which rows those are.
    """
    remedy = f"Pass only the first row of each episode, with only the columns {names}."
    whose = {name: table.cells(name).array for name in ("subject", "episode") if name in table}
    if "time" in table:
        is_first = table.numbers("time") == table.numbers("time").min()
        owners = pd.DataFrame(whose)
        if "episode" in table and len(owners[is_first].drop_duplicates()) < len(
            owners.drop_duplicates()
        ):
            raise InputError(f"In {table.origin}, episodes start at different times. {remedy}")
        return table.only(is_first)
    if "episode" in table:
        return table.only(~pd.DataFrame(whose).duplicated().to_numpy())
    if others := table.other_columns(*names, "probability"):
        raise InputError(
            f"{table.origin} has the columns {others[:5]}, and none called 'time' or 'episode', so "
            f"it is unclear which rows are starting states. {remedy} Or rename a column to 'time'."
        )
    return table


def _checked_unknowns(unknowns: Any) -> dict[str, Unknown]:
    """Return `unknowns=` with each start as a float or an array, once it is checked."""
    wanted = "a dict such as {'luck': irlnx.rewards.Unknown(0.5, low=0, high=1)}"
    check_type("unknowns", unknowns, Mapping, wanted)
    found = {}
    for name, unknown in unknowns.items():
        check_type(f"unknowns[{name!r}]", unknown, Unknown, "an irlnx.rewards.Unknown")
        if not isinstance(name, str) or name.startswith(BELIEVED):
            raise InputError(f"An unknown cannot be called {name!r}. Rename it.")
        start = checks.as_numbers(f"The start of {name!r}", unknown.start)
        if unknown._range and not np.all(unknown._range.holds(start)):
            raise InputError(f"The start of {name!r} must lie in {unknown._range}.")
        found[name] = unknown._replace(start=start if start.ndim else float(start))
    return found


def world_of(rules: Rules) -> MDP:
    """Build the world that `rules` define, with time as a variable if it has a horizon.

    The exception is a very large world in which every time has the same states and transitions. It
    holds those once, and has a horizon as a world from a table does.
    """
    per_time = Encoding(rules.variables).size * len(rules.actions)
    may_repeat = rules.initial is None and not rules.final
    if rules.horizon and may_repeat and per_time * rules.horizon > MOST_REPEATED:
        try:
            world = with_all_times(dataclasses.replace(rules, horizon=None))
        except NeedsTimeError:
            return with_all_times(rules)
        return world.with_horizon(rules.horizon)
    return with_all_times(rules)


def with_all_times(rules: Rules) -> MDP:
    """Build the world that `rules` define, with a state for each time if there is a horizon."""
    variables = rules.variables
    if rules.horizon is not None:
        variables = [timed.time_variable(rules.horizon, rules.final), *variables]
    encoding = Encoding(variables)
    keys = exploring.state_keys(rules, encoding)
    has_end = rules.horizon is not None or rules.final
    return in_states(rules, VariableLabels(encoding, keys, has_end, rules.final))


def in_states(rules: Rules, states: VariableLabels) -> MDP:
    """Build the world that `rules` define, given its states."""
    actions = timed.with_final_action(rules.actions) if rules.final else rules.actions
    chains = None
    if independent := states.encoding.independent:
        chains = Chains(tuple(x.transitions for x in independent), len(states.keys))
    if rules.unknowns:
        world = _with_unknowns(rules, states, actions, chains)
    else:
        available, held = _held_matrix(rules, states)
        world = assembled(
            held, chains, available, _initial(rules, states, available), states, actions
        )
    return world._with(_rules=rules)


def assembled(
    held: sparse.csr_array,
    chains: Chains | None,
    available: np.ndarray,
    initial: np.ndarray,
    states: VariableLabels,
    actions: Labels,
) -> MDP:
    """Build a world from its `chains`, if any, and the matrix [S * A, S] that holds them still."""
    if chains is not None:
        if factored.count_transitions(held, chains) > MOST_LISTED:
            return factored.FactoredWorld._of(held, chains, available, initial, states, actions)
        held = held @ factored.chain_matrix(chains, len(states))
        held.sort_indices()
    return MDP._of_matrix(held, available, initial, states, actions)


class _Moves(NamedTuple):
    """Where some states lead with the independent variables held still, as a list of shares.

    Attributes:
        available: The actions that each of the states offers.
        pair: The state and action from which each share starts, as s * A + a.
        target: The state to which it leads.
        share: Its part of its outcome's probability, which is 1 unless that is between grid points.
        probability: Its outcome's probability.
        source: Its outcome's column in `UnknownProbabilities.mixing`.
        calls: The calls of the step function that were made.
    """

    available: np.ndarray
    pair: np.ndarray
    target: np.ndarray
    share: np.ndarray
    probability: np.ndarray
    source: np.ndarray
    calls: list[Call]


def _moves(rules: Rules, states: VariableLabels, positions: np.ndarray) -> _Moves:
    """Apply the user's functions to the states at these `positions`, which are consecutive."""
    end = len(states.keys)
    is_real = (positions != end) | (not states.has_end)
    options = np.zeros((len(positions), len(rules.actions)), bool)
    options[is_real] = rules.options(states, positions[is_real])
    available = options
    ends = options & rules.is_last(states, positions)[:, None]
    if rules.final:
        pays = is_real & ~options.any(1)
        available, ends = np.column_stack([options, pays]), np.column_stack([ends, pays])
    n_actions = available.shape[1]
    ending = positions[0] * n_actions + np.flatnonzero(ends)
    certain = np.ones(len(ending))
    parts = [(ending, np.full(len(ending), end), certain, certain, np.zeros(len(ending), int))]
    calls = list(rules.steps(states, positions, options))
    column = 1
    for call in calls:
        for row, key, share, probability in rules.outcomes(call):
            target = states.positions(key)
            if (target < 0).any():
                raise InputError(
                    f"From {call.place(row[target.argmin()])}, step leads to a state that cannot "
                    "be reached from the grid's points. Add this state to the world's initial=."
                )
            pair = call.positions[row] * n_actions + call.action
            parts.append((pair, target, share, probability, column + row))
            column += len(call.positions)
    pair, target, share, probability, source = map(np.concatenate, zip(*parts, strict=True))
    return _Moves(available, pair, target, share, probability, source, calls)


def _held_matrix(rules: Rules, states: VariableLabels) -> tuple[np.ndarray, sparse.csr_array]:
    """Return the available actions, and the matrix [S * A, S] with independent variables still."""
    masks = []
    blocks = []
    index_type = np.int32 if len(states) * (len(rules.actions) + 1) < 2**31 else np.int64
    size = max(_AT_ONCE // len(rules.actions), _FEWEST)
    for first in range(0, len(states), size):
        moves = _moves(rules, states, np.arange(first, min(first + size, len(states))))
        row = moves.pair - first * moves.available.shape[1]
        chances = moves.share * moves.probability
        chances = checks.normalised(chances, np.bincount(row, chances)[row])
        at = row.astype(index_type), moves.target.astype(index_type)
        blocks.append(sparse.csr_array((chances, at), (moves.available.size, len(states))))
        masks.append(moves.available)
    return np.concatenate(masks), sparse.vstack(blocks, "csr")


def _with_unknowns(
    rules: Rules, states: VariableLabels, actions: Labels, chains: Chains | None
) -> MDP:
    """Build a world whose probabilities depend on unknowns. It lists all its transitions."""
    moves = _moves(rules, states, np.arange(len(states)))
    pair, target, weight, source = moves.pair, moves.target, moves.share, moves.source
    if chains is not None:
        spread = factored.chain_matrix(chains, len(states))[target].tocoo()
        pair, target, source = pair[spread.row], spread.col, source[spread.row]
        weight = weight[spread.row] * spread.data
    distinct, edge = np.unique(pair * len(states) + target, return_inverse=True)
    width = 1 + sum(len(x.positions) * len(rules.outcomes(x)) for x in moves.calls)
    mixing = sparse.csr_array((weight, (edge, source)), (len(distinct), width))
    pair, target = np.divmod(distinct, len(states))

    # The world is laid out with even chances, since one that is zero at the start need not stay so.
    even = sparse.coo_array(
        (1 / np.bincount(pair)[pair], (pair, target)), (moves.available.size, len(states))
    )
    initial = _initial(rules, states, moves.available)
    terminal = ~moves.available.any(1)
    world = MDP._build(Entries(even, states, actions), terminal, moves.available, initial, None)
    world = world._with(_unknown=UnknownProbabilities(rules, moves.calls, mixing))
    return world._with_params({name: x.start for name, x in rules.unknowns.items()})


def _initial(rules: Rules, states: VariableLabels, available: np.ndarray) -> np.ndarray:
    """Return the distribution [S] of the first state. By default it is uniform at time 0."""
    can_start: Any = available[:, : len(rules.actions)].any(1)
    can_start[len(states.on_grid) :] = False
    if states.times is not None:
        can_start &= states.times == 0
    if not can_start.any():
        raise InputError(
            "Every starting state is terminal, so there is nothing to decide. Check terminal=."
        )
    if rules.initial is None:
        return can_start / can_start.sum()
    values = {name: x for name, x in rules.initial.items() if name in states.names}
    rows, keys, shares = states.encoding.interpolation(values)
    chances = rules.initial["probability"][rows] * shares
    found = np.bincount(states.positions(keys), chances, len(states))
    return checks.initial_distribution(found, ~can_start, states)
