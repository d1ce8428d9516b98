"""A world estimated from the decisions made in it."""

import dataclasses
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from irlnx.data.demonstrations import Demonstrations
from irlnx.errors import InputError, check_choice
from irlnx.tables.episodes import Log, read_log
from irlnx.tables.labels import Labels, as_list, as_typed, labels_from, look_alikes, pair_name
from irlnx.tables.reader import Source
from irlnx.tables.times import Timing
from irlnx.worlds import checks
from irlnx.worlds.tabular import MDP

_END = "end"


@dataclasses.dataclass(frozen=True, eq=False)
class EstimatedWorld:
    """A world whose transitions `estimate_world` counted in a table, with the table's decisions.

    Attributes:
        mdp: The world. Its initial distribution is that of the episodes' first states.
        demos: The decisions.
        unseen: The pairs of `state` and `action` whose outcome was never seen, and how often each
            was `chosen` all the same, as an episode's last decision.
    """

    mdp: MDP
    demos: Demonstrations
    unseen: pd.DataFrame = dataclasses.field(repr=False)


def estimate_world(
    source: Source,
    episode: str = "episode",
    state: str = "state",
    action: str = "action",
    *,
    time: str | bool | None = None,
    time_origin: int | str | None = None,
    subject: str | None = None,
    weight: str | None = None,
    skip_missing: bool = False,
    end: Any = None,
    terminal: Any = None,
    available: Any = None,
    unseen: str | None = None,
    horizon: int | None = None,
    states: Iterable[Any] | None = None,
    actions: Iterable[Any] | None = None,
) -> EstimatedWorld:
    """Estimate a world's transition probabilities as the frequencies in a table of decisions.

    A decision leads to its `next_state`, if there is such a column, and otherwise to the state in
    the episode's next step, if that was seen. Arguments not listed are those of
    `Demonstrations.from_table` and `MDP.from_table`. Sampling weights bear on the decisions and
    on where episodes start, but not on the transitions, which are the same for everyone.

    Args:
        source: A path or a DataFrame.
        episode: As for `Demonstrations.from_table`.
        state: As for `Demonstrations.from_table`.
        action: As for `Demonstrations.from_table`.
        time: As for `Demonstrations.from_table`.
        time_origin: As for `Demonstrations.from_table`.
        subject: As for `Demonstrations.from_table`.
        weight: As for `Demonstrations.from_table`.
        skip_missing: As for `Demonstrations.from_table`.
        end: The label of a terminal state to which each episode's last decision leads. Without it
            or a `next_state` column, that decision's outcome counts as unseen. If a column such as
            `terminated` or `done` marks some rows, only those lead there, and it is `"end"` by
            default.
        terminal: As for `MDP.from_table`.
        available: Which actions are on offer. All that it lists are kept.
        unseen: What an action does in a state where its outcome was never seen: the agent would
            `"stay"` there, the episode would `"end"`, or the action is `"unavailable"`. Without
            `available` the default is the last, with a warning. If the action was in truth on
            offer, that pulls the fitted rewards towards zero.
        horizon: As for `MDP.from_table`.
        states: As for `MDP.from_table`.
        actions: As for `MDP.from_table`.

    >>> rows = {"episode": [1, 1, 2], "state": "in", "action": ["wait", "wait", "wait"]}
    >>> estimate_world(pd.DataFrame(rows), end="out").mdp.transitions.probability.tolist()
    [0.333, 0.667]
    """
    check_choice("unseen", unseen or "stay", ("unavailable", "stay", "end"))
    timing = Timing(time, time_origin, horizon, None)
    states = None if states is None else as_list("state", states)
    if action is None:
        raise InputError(
            "Transitions are counted by action, so the actions cannot be hidden. Build the world "
            "with MDP.from_function, and make what is not known of it unknowns=."
        )
    actions = None if actions is None else as_list("action", actions)
    whole = read_log(source, episode, state, action, subject, timing, weight)
    answered = whole.answered(action, actions, skip_missing)
    # A row with no action still shows where the decision before it led.
    placed = whole.table.stated(state, states)
    if (answered & ~placed).any():
        raise InputError(
            f"{whole.table.absence(state, np.argmax(answered & ~placed))}. Fill it in, or empty "
            "the row's action too and pass skip_missing=True. If it is a state, list all the "
            "states in states=."
        )
    log = whole.only(placed)
    answered = answered[placed]
    explicit = "next_state" in log.table
    ending = _ending(whole)[placed]
    if explicit and end is not None:
        raise InputError("The table has a next_state column, so drop end= and pass terminal=.")
    named = list(as_typed(log.table.cells(state).unique()))
    if explicit:
        ends = [terminal] if isinstance(terminal, str) else terminal
        listed = [*(states or ()), *(ends if isinstance(ends, list | tuple | set) else ())]
        told = log.table.stated("next_state", listed)
        outcomes = log.table.only(told)
        named += list(as_typed(outcomes.cells("next_state").unique()))
        # Programs leave out the next state of a step that ends the episode.
        ending &= ~told & (log.terminated is not None)
    if end is None and log.terminated is not None and (ending & answered).any():
        end = _END
    if end is not None:
        named.append(end)
    state_labels = labels_from("state", states, named)
    decisions = log.only(answered)
    action_labels = labels_from("action", actions, decisions.table.cells(action).unique())
    for labels, given in ((state_labels, states), (action_labels, actions)):
        if given is None:
            _refuse_look_alikes(labels, log.table.origin)
    checks.check_size(len(state_labels), len(action_labels), labelled=True)
    here = log.positions(state, state_labels)
    ended = checks.terminal_mask(terminal, state_labels)
    follows = np.append((np.diff(log.episode) == 0) & (np.diff(log.time) == 1), False)
    lands = following = np.where(follows, np.roll(here, -1), -1)
    if explicit:
        lands = np.full(len(here), -1)
        lands[told] = state_labels.find(outcomes.cells("next_state"), outcomes.place)
    if end is not None:
        at = state_labels.find([end], lambda _: "end")[0]
        lands = np.where(ending & answered, at, lands)
        ended[at] = True
    if log.terminated is not None:
        reached = np.where(answered, lands, here)
        ended = _with_marked(ended, log, reached, here[answered], terminal is not None)
    starts = np.diff(log.episode, prepend=-1) > 0
    starts &= (log.time == log.time.min()) | (horizon is None)
    weights = np.ones(len(log.owners)) if log.owners.weights is None else log.owners.weights
    shares = weights[log.episode[starts]]
    first = np.bincount(here[starts], shares, len(state_labels))
    here, lands, following = here[answered], lands[answered], following[answered]
    log = decisions
    chosen = log.positions(action, action_labels)
    place = log.table.place

    shape = len(state_labels), len(action_labels)
    offered = checks.available_mask(available, ended, state_labels, action_labels)
    pair = here * shape[1] + chosen
    known = lands >= 0
    counts = sparse.csr_array(
        (np.ones(known.sum()), (pair[known], lands[known])), (shape[0] * shape[1], shape[0])
    )
    missing = np.flatnonzero((counts.sum(1) == 0) & offered.ravel())
    report = pd.DataFrame(
        {
            "state": state_labels.index[missing // shape[1]],
            "action": action_labels.index[missing % shape[1]],
            "chosen": np.bincount(pair, minlength=counts.shape[0])[missing],
        }
    )
    if unseen in ("stay", "end"):
        targets = missing // shape[1] if unseen == "stay" else _end_state(ended, end, state_labels)
        guesses = np.ones(len(missing)), (missing, np.broadcast_to(targets, missing.shape))
        counts += sparse.csr_array(guesses, counts.shape)
    elif np.isin(pair, missing).any():
        i = np.isin(pair, missing).argmax()
        if explicit:
            remedy = "Fill in its next_state"
        elif log.terminated is not None:
            remedy = "If episodes end there, mark the row as an end; else add a next_state column"
        elif end is None:
            remedy = "If episodes end there, pass end='LABEL'; else add a next_state column"
        else:
            remedy = "Add a next_state column"
        raise InputError(
            f"{place(i)}: {pair_name(state_labels, action_labels, pair[i])} is only ever an "
            "episode's last decision, or the last before a gap, so where it leads is unknown. "
            f"{remedy}, or pass unseen='stay'."
        )
    elif available is not None and len(missing):
        raise InputError(
            f"available= lists {len(missing):,} pairs that nobody chose, such as "
            f"{pair_name(state_labels, action_labels, missing[0])}, so where they lead is unknown. "
            "Pass unseen='end' if they end the episode, or unseen='stay' if they leave the state "
            "as it is. If they were not on offer, take them out of available=."
        )
    totals = counts.sum(1)
    mdp = MDP.from_sparse(
        counts / np.maximum(totals, 1)[:, None],
        ended,
        offered & (totals.reshape(shape) > 0),
        first / first.sum(),
        horizon,
        states=state_labels.index,
        actions=action_labels.index,
    )
    mdp._structure.observed = totals
    mdp._structure.started = float(shares.sum() ** 2 / (shares @ shares))
    jumps = known & (following >= 0) & (lands != following)
    if jumps.any():
        raise InputError(
            f"{place(jumps.argmax())}: next_state is not the state of the episode's next row. "
            "Check the order of the rows, or split the episode there."
        )
    demos = Demonstrations._checked(
        mdp, log.episode, here, chosen, place, True, log.owners, log.time
    )
    if unseen is None and len(missing):
        warnings.warn(
            f"{len(missing):,} pairs never occur, and count as unavailable, such as "
            f"{pair_name(state_labels, action_labels, missing[0])}. They are in .unseen. If they "
            "were not on offer, pass unseen='unavailable'. If they were, this biases the rewards: "
            "say where they lead, with unseen='stay' or unseen='end'.",
            stacklevel=2,
        )
    return EstimatedWorld(mdp, demos, report)


def _end_state(ended: np.ndarray, end: Any, states: Labels) -> np.ndarray:
    """Return, as an array of one index, the terminal state to which unobserved actions lead.

    This serves `estimate_world(unseen="end")`. It is the state labelled `end`, or else the first in
    the mask `ended` of terminal states. Raise InputError if there is neither.
    """
    if end is not None:
        return states.find([end], lambda _: "end")
    if not ended.any():
        raise InputError(
            "unseen='end' needs a terminal state. Name one with end=, or with terminal= if the "
            "table has a next_state column."
        )
    # No decision is made in a terminal state, so any of them serves.
    return np.flatnonzero(ended)[:1]


def _ending(log: Log) -> np.ndarray:
    """Return a mask of the rows of `log` whose decision may be taken to reach a terminal state.

    They are the rows marked as terminated, if the table has such a column. Otherwise they are the
    last rows of the episodes that are not marked as truncated.
    """
    last = np.append(np.diff(log.episode) > 0, True)
    return last & ~log.truncated if log.terminated is None else log.terminated


def _with_marked(
    ended: np.ndarray, log: Log, reached: np.ndarray, acted_in: np.ndarray, given: bool
) -> np.ndarray:
    """Add to the mask of terminal states each state that a row marked as terminated leads to.

    Args:
        ended: The mask of the states that are known to be terminal.
        log: The rows, with their marks.
        reached: The state that each row reaches, or -1 if that is unknown.
        acted_in: The states in which some decision was made. Raise InputError if a marked row
            reaches one of them.
        given: Whether the caller listed the terminal states. Then `ended` is returned unchanged,
            and a marked row that reaches another state gives a warning.
    """
    marked = np.flatnonzero(log.terminated & (reached >= 0))
    wrong = ~ended[reached[marked]] if given else np.isin(reached[marked], acted_in)
    if wrong.any():
        row = marked[wrong.argmax()]
        text = (
            f"{log.table.place(row)} is marked as an episode's end, but the state that it reaches "
            f"is not terminal{'' if given else ' in other rows'}. If it was only cut off, mark it "
            "in a column 'truncated' instead. If not, give that end a state of its own."
        )
        if not given:
            raise InputError(text)
        warnings.warn(text, stacklevel=3)
    return ended if given else ended | np.isin(np.arange(len(ended)), reached[marked])


def _refuse_look_alikes(labels: Labels, origin: str) -> None:
    """Raise InputError if two labels differ only in case, spacing or the like, as typos do.

    `origin` names the table that they came from, for the message.
    """
    if pair := look_alikes(labels.index):
        one, other = labels.index[list(pair)].tolist()
        raise InputError(
            f"{origin} has the {labels.kind}s {one!r} and {other!r}. Spell them alike, or if they "
            f"do differ, list all the labels in {labels.kind}s=."
        )
