"""Episodes as reinforcement-learning libraries hold them: imitation, Minari and D4RL."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from irlnx.errors import InputError
from irlnx.model.mdp import MDP
from irlnx.tables.episodes import TERMINATED, TRUNCATED
from irlnx.tables.labels import Labels

_OBSERVATIONS, _ACTIONS = ("obs", "observations"), ("acts", "actions")
NEXT = ("next_obs", "next_observations")


def each_trajectory(
    trajectories: Any, noun: str = "Trajectory"
) -> Iterator[tuple[str, Any, Any, Any]]:
    """For one trajectory or each of several: a name, itself, its observations and actions."""
    if field(trajectories, _OBSERVATIONS) is not None or not isinstance(trajectories, Iterable):
        trajectories = [trajectories]
    for number, trajectory in enumerate(trajectories):
        observations, actions = (field(trajectory, x) for x in (_OBSERVATIONS, _ACTIONS))
        if observations is None or actions is None:
            raise InputError(
                f"{noun} {number} needs `obs` and `acts`, or `observations` and `actions`, as "
                "attributes or keys."
            )
        yield f"{noun} {number}", trajectory, observations, actions


def episodes_in(trajectories: Any, mdp: MDP) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The states and actions, as positions, of each episode in one trajectory or several."""
    for place, trajectory, observations, actions in each_trajectory(trajectories):
        states = _positions(observations, "obs", mdp._states, place)
        actions = _positions(actions, "acts", mdp._actions, place)
        if len(states) - len(actions) not in (0, 1):
            raise InputError(
                f"{place} has {len(states)} obs and {len(actions)} acts. It needs an "
                "observation before each action, and may have one after the last."
            )
        starts = _later_starts(trajectory, states[: len(actions)], mdp, place)
        yield from zip(
            np.split(states[: len(actions)], starts), np.split(actions, starts), strict=True
        )


def field(trajectory: Any, names: Iterable[str]) -> Any:
    """The first of these attributes or keys that it has, or None."""
    keyed = isinstance(trajectory, Mapping)
    found = (trajectory.get(x) if keyed else getattr(trajectory, x, None) for x in names)
    return next((x for x in found if x is not None), None)


def marks(trajectory: Any, names: Iterable[str], count: int, place: str) -> dict[str, np.ndarray]:
    """Those of these flags that it has, for each step. A single flag says how the last one ends."""
    found, keyed = {}, isinstance(trajectory, Mapping)
    for name in names:
        if (given := trajectory.get(name) if keyed else getattr(trajectory, name, None)) is None:
            continue
        if not np.ndim(given):
            given = (np.arange(count) == count - 1) & bool(given)
        if np.size(given) != count:
            raise InputError(f"{place} needs one of `{name}` for each action.")
        found[name] = np.ravel(given).astype(bool)
    return found


def _later_starts(trajectory: Any, states: np.ndarray, mdp: MDP, place: str) -> np.ndarray:
    """The steps that follow a mark of an episode's end, or are not where the last one led."""
    flags = marks(trajectory, (*TERMINATED, *TRUNCATED), len(states), place)
    ends = np.logical_or.reduce([np.zeros(len(states), bool), *flags.values()])
    ends = ends[:-1]
    if (later := field(trajectory, NEXT)) is not None:
        jumps = _positions(later, "next_obs", mdp._states, place)[: len(ends)] != states[1:]
        if mdp.horizon:
            warn_of_jumps(jumps & ~ends, place)
        ends |= jumps
    return np.flatnonzero(ends) + 1


def warn_of_jumps(jumps: np.ndarray, place: str) -> None:
    """Where time matters, a step that does not follow from the last, with no end between."""
    for step in np.flatnonzero(jumps)[:1]:
        warnings.warn(
            f"{place}, step {step + 1}, is not where the step before led, so it is taken to start "
            "an episode, at time 0. Under a horizon, pass whole trajectories.",
            stacklevel=5,
        )


def _positions(given: Any, name: str, labels: Labels, place: str) -> np.ndarray:
    values = np.asarray(given)
    if values.shape[1:] == (len(labels),) and np.isin(values, (0, 1)).all():
        values = np.where(values.sum(1) == 1, values.argmax(1), -1)
    values = values[:, 0] if values.shape[1:] == (1,) else values
    numeric = values.ndim == 1 and values.dtype.kind in "iuf"
    valid = (
        (values >= 0) & (values < len(labels)) & (values == values.round()) if numeric else False
    )
    for step in np.flatnonzero(~np.asarray(valid)):
        raise InputError(
            f"{place}, step {step}: {name} must be a {labels.kind}'s position, "
            f"from 0 to {len(labels) - 1}, or a one-hot row."
        )
    return values.astype(int)
