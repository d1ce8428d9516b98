"""A world laid out for exact expected scores: its rows, its histories, and observed episodes."""

from typing import Any

import numpy as np

from irlnx.errors import InputError
from irlnx.kernels.matrices import Block
from irlnx.kernels.memories import Rows, Tree
from irlnx.model import MDP, Demonstrations
from irlnx.pytree import Node

MAX_HISTORIES = 10**6
MAX_STEPS = 2 * 10**7
"""The most histories that are enumerated, and the most steps in their padded table."""


class Paths(Node):
    """Distinct episodes, padded: states and slots a * K + k as [T, E], and counts [T, A, E].

    `column` says which of them each observed episode is.
    """

    state: Any
    slot: Any
    counts: Any
    column: Any


def rows(mdp: MDP) -> Rows:
    """Each pair's transitions, in order of their targets."""
    numbers = mdp.matrix.copy()
    numbers.data = np.lexsort((mdp._target, mdp._pair)) + 1.0
    widest = int(np.diff(numbers.indptr).max())
    block = Block.from_rows(numbers, np.arange(numbers.shape[0]), 0, widest)
    number, target = (
        x.T.reshape(*mdp.available.shape, -1).astype(np.int32) for x in (block.weight, block.index)
    )
    chance = np.append(0, mdp._probability)[number]
    return Rows(np.maximum(number - 1, 0), target, chance, mdp._dynamics.allowed.T, mdp.terminal)


def count(mdp: MDP, steps: int) -> float:
    """How many histories of up to `steps` decisions there are, from all states together."""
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
    """Why the histories cannot be enumerated, if they cannot."""
    total, limit = count(mdp, steps), min(MAX_HISTORIES, MAX_STEPS // steps)
    if total <= limit:
        return None
    shown = f"{total:,.0f}" if total < 1e12 else f"{total:.2g}" if total < np.inf else "over 1e308"
    return f"This world has {shown} histories, and the limit for {steps} steps is {limit:,}."


def tree(table: Rows, steps: int) -> Tree:
    """Every history of up to `steps` decisions."""
    width = table.target[0].size
    state, path = np.arange(len(table.terminal)), np.zeros((len(table.terminal), steps), np.int32)
    levels, links, offset = [(state, path, 0 * state)], [], 0
    for time in range(steps):
        parent, slot = np.nonzero(table.probability[state].reshape(len(state), width))
        links.append((offset + parent, slot))
        offset += len(state)
        path = path[parent]
        path[:, time] = state[parent] * width + slot
        state = table.target.ravel()[path[:, time]]
        levels.append((state, path, np.full(len(state), time + 1)))
    state, path, length = map(np.concatenate, zip(*levels, strict=True))
    goes_on = (length == 0) | (~table.terminal[state] & (length < steps))
    order = np.argsort(~goes_on, kind="stable")
    number = np.argsort(order).astype(np.int32)
    parent, slot = map(np.concatenate, zip(*links, strict=True))
    children = np.zeros((goes_on.sum(), width), np.int32)
    children[number[parent], slot] = number[len(table.terminal) :]
    shape = (-1, *table.target.shape[1:])
    return Tree(path[order], length[order], state[order][: len(children)], children.reshape(shape))


def paths(mdp: MDP, table: Rows, demos: Demonstrations) -> Paths:
    """The episodes, for an agent whose choices depend on the rewards so far."""
    if (seen := demos._decisions) is None:
        raise InputError(
            "A resolute agent's choices under an aggregator depend on its past, so counts are not "
            "enough. Build the demonstrations from whole episodes."
        )
    lands = (table.target[seen.state, seen.action] == np.roll(seen.state, -1)[:, None]) & (
        table.probability[seen.state, seen.action] > 0
    )
    for i in np.flatnonzero((np.roll(seen.time, -1) > 0) & ~lands.any(1)):
        raise InputError(
            f"The step from {mdp._name(seen.state[i], seen.action[i])} at time {seen.time[i]} has "
            "probability zero, so this agent has no policy after it. Split the episode there."
        )
    width = table.target.shape[-1]
    codes = np.full((seen.episode.max() + 1, demos._steps, 2), -1, np.int32)
    codes[seen.episode, seen.time] = np.stack(
        [seen.state, seen.action * width + lands.argmax(1)], 1
    )
    codes, column, repeats = np.unique(codes, axis=0, return_inverse=True, return_counts=True)
    state, slot = codes.T
    counts = (slot[:, None] // width == np.arange(mdp.n_actions)[:, None]) * repeats.astype(float)
    return Paths(np.maximum(state, 0), np.maximum(slot, 0), counts, column.ravel())
