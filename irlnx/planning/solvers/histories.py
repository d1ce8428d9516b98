"""A world laid out for exact expected scores: its successors, histories and observed episodes."""

from typing import Any

import numpy as np
from jaxtyping import Float, Integer

from irlnx.data import Demonstrations
from irlnx.errors import InputError
from irlnx.kernels.aggregated.augmented_state import Tree
from irlnx.kernels.operators.storage import Block
from irlnx.kernels.operators.successors import Successors
from irlnx.pytree import AnyArray, Node
from irlnx.worlds import MDP

MAX_HISTORIES = 10**6
MAX_STEPS = 2 * 10**7
"""The most histories that are enumerated, and the most steps in their padded table."""


class DistinctEpisodes(Node):
    """The E distinct episodes among the demonstrations, padded to one length.

    Attributes:
        state: Where each decision is made.
        slot: The transition that follows, as a * K + k among the state's `Successors`.
        counts: How many observed episodes make each decision.
        column: Which of the distinct episodes each observed one is.
    """

    state: Integer[AnyArray, "T E"]
    slot: Integer[AnyArray, "T E"]
    counts: Float[AnyArray, "T A E"]
    column: Integer[AnyArray, " observed"]


def list_successors(mdp: MDP) -> Successors:
    """Return each state and action's transitions, sorted by next state and padded to [S, A, K].

    A real transition has a probability of 1 and padding has 0, until `with_probabilities` is
    applied.
    """
    numbers = mdp._matrix_of(np.arange(len(mdp._pair)) + 1.0)
    widest = int(np.diff(numbers.indptr).max())
    block = Block.from_rows(numbers, np.arange(numbers.shape[0]), 0, widest)
    number, target = (
        x.T.reshape(*mdp.available.shape, -1).astype(np.int32) for x in (block.weight, block.index)
    )
    return Successors(np.maximum(number - 1, 0), target, np.sign(number).astype(float))


def with_probabilities(listed: Successors, mdp: MDP) -> Successors:
    """Fill in the world's transition probabilities, which may be traced, in a table of successors.

    `listed` comes from `list_successors`, and has 1 for each real transition and 0 for padding.
    """
    return listed._with(probability=mdp._probability[listed.edge] * listed.probability)


def _count(mdp: MDP, steps: int) -> float:
    """Return how many histories of up to `steps` decisions there are, from all states together."""
    here: Any = np.ones(mdp.n_states)
    total = float(mdp.n_states)
    with np.errstate(over="ignore"):
        for _ in range(steps):
            here = np.bincount(mdp._target, here[mdp._pair // mdp.n_actions], mdp.n_states)
            total += here.sum()
            if not 0 < here.sum() < np.inf:
                break
    return total


def why_too_many(mdp: MDP, steps: int) -> str | None:
    """Return an error message if the world has too many histories to enumerate, or else None.

    A history is a sequence of up to `steps` transitions, from any state.
    """
    total = _count(mdp, steps)
    limit = min(MAX_HISTORIES, MAX_STEPS // steps)
    if total <= limit:
        return None
    shown = f"{total:,.0f}" if total < 1e12 else f"{total:.2g}" if total < np.inf else "over 1e308"
    return f"This world has {shown} histories, and the limit for {steps} steps is {limit:,}."


def list_histories(table: Successors, terminal: np.ndarray, steps: int) -> Tree:
    """Return the tree of every history of up to `steps` decisions, from every state."""
    width = table.target[0].size
    state = np.arange(len(terminal))
    path = np.zeros((len(terminal), steps), np.int32)
    levels = [(state, path, np.zeros_like(state))]
    links = []
    offset = 0
    for time in range(steps):
        parent, slot = np.nonzero(table.probability[state].reshape(len(state), width))
        links.append((offset + parent, slot))
        offset += len(state)
        path = path[parent]
        path[:, time] = state[parent] * width + slot
        state = table.target.ravel()[path[:, time]]
        levels.append((state, path, np.full(len(state), time + 1)))
    state, path, length = map(np.concatenate, zip(*levels, strict=True))
    goes_on = (length == 0) | (~terminal[state] & (length < steps))
    order = np.argsort(~goes_on, kind="stable")
    number = np.argsort(order).astype(np.int32)
    parent, slot = map(np.concatenate, zip(*links, strict=True))
    children = np.zeros((goes_on.sum(), width), np.int32)
    children[number[parent], slot] = number[len(terminal) :]
    shape = (-1, *table.target.shape[1:])
    return Tree(path[order], length[order], state[order][: len(children)], children.reshape(shape))


def list_episodes(mdp: MDP, table: Successors, demos: Demonstrations) -> DistinctEpisodes:
    """Return the distinct episodes in `demos`, for an agent that remembers its rewards.

    `table` is the result of `list_successors`. Raise InputError if the past of some decision is
    unknown or impossible.
    """
    if (seen := demos._decisions) is None:
        raise InputError(
            "A resolute agent's choices under an aggregator depend on its past, so counts are not "
            "enough. Build the demonstrations from whole episodes."
        )
    first = np.diff(seen.episode, prepend=-1) > 0
    after_gap = seen.time != np.where(first, 0, np.roll(seen.time, 1) + 1)
    if after_gap.any():
        i = after_gap.argmax()
        raise InputError(
            f"Episode {demos._episodes()[1].names[seen.episode[i]]} has no decision at time "
            f"{seen.time[i] - 1}, and a resolute agent's later choices under an aggregator depend "
            "on it. Drop that episode's rows from there on."
        )
    lands = (table.target[seen.state, seen.action] == np.roll(seen.state, -1)[:, None]) & (
        table.probability[seen.state, seen.action] > 0
    )
    impossible = (np.roll(seen.time, -1) > 0) & ~lands.any(1)
    if impossible.any():
        i = impossible.argmax()
        raise InputError(
            f"The step from {mdp._name(seen.state[i], seen.action[i])} at time {seen.time[i]} has "
            "probability zero, so this agent has no policy after it. Split the episode there."
        )
    width = table.target.shape[-1]
    codes = np.full((seen.episode.max() + 1, demos._steps, 2), -1, np.int32)
    codes[seen.episode, seen.time] = np.stack(
        [seen.state, seen.action * width + lands.argmax(1)], 1
    )
    codes, column = np.unique(codes, axis=0, return_inverse=True)
    repeats = np.bincount(column.ravel(), demos._weights()[first])
    state, slot = codes.T
    counts = (slot[:, None] // width == np.arange(mdp.n_actions)[:, None]) * repeats
    return DistinctEpisodes(np.maximum(state, 0), np.maximum(slot, 0), counts, column.ravel())
