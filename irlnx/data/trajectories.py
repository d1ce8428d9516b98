"""Reading episodes in the formats that reinforcement-learning libraries use.

imitation and Minari have an object for each episode. D4RL and stable-baselines have flat arrays,
with marks between the episodes. IQ-Learn has one dict, with a list of episodes under each key.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from irlnx.errors import InputError
from irlnx.tables.episodes import STARTS, TERMINATED, TRUNCATED
from irlnx.tables.labels import Labels

if TYPE_CHECKING:
    from irlnx.worlds import MDP

_OBSERVATIONS, _ACTIONS = ("obs", "observations", "states"), ("acts", "actions")
"""The names under which a trajectory may hold its observations, and its actions."""

NEXT = ("next_obs", "next_observations", "next_states")
"""The names under which a trajectory may hold the observation that follows each step."""


_LASTS = ("is_last", "episode_ends", "episode_terminals")
"""The names of flags that mark an episode's last step without saying how the episode ended."""


_EPISODES = ("episode", "episode_id", "episode_ids", "episode_index")
"""The names under which flat data may hold an episode's label for each step.

A new episode starts wherever that label changes.
"""


def each_trajectory(
    trajectories: Any, noun: str = "Trajectory"
) -> Iterator[tuple[str, Any, Any, Any]]:
    """Yield (name, trajectory, observations, actions) for each trajectory in the user's data.

    `trajectories` is one object or dict with observations and actions, an iterable of those, or one
    dict with a list of episodes under each key. The name, such as "Trajectory 3", starts with
    `noun` and is for error messages. Raise InputError if observations or actions are missing.
    """
    if isinstance(trajectories, np.ndarray) and not trajectories.ndim:
        trajectories = trajectories.item()  # This is how `numpy.load` gives a saved dict.
    if (firsts := field(trajectories, ["fragments1"])) is not None:  # They are preferences.
        trajectories = [*firsts, *field(trajectories, ["fragments2"])]
    if isinstance(trajectories, Mapping) and _lists_episodes(trajectories):
        trajectories = _each_listed(trajectories)
    elif (
        isinstance(trajectories, Mapping)
        or field(trajectories, _OBSERVATIONS) is not None
        or not isinstance(trajectories, Iterable)
    ):
        trajectories = [trajectories]
    for number, trajectory in enumerate(trajectories):
        observations, actions = (field(trajectory, x) for x in (_OBSERVATIONS, _ACTIONS))
        if observations is None or actions is None:
            raise InputError(
                f"{noun} {number} needs `obs` and `acts`, or `observations` and `actions`, as "
                "attributes or keys."
            )
        yield f"{noun} {number}", trajectory, observations, actions


def _lists_episodes(data: Mapping[str, Any]) -> bool:
    """Tell whether a dict has an entry for each episode under its keys, rather than for each step.

    The signs are `lengths` with an entry for each array of actions, or flags such as `dones` that
    are a list of arrays.
    """
    actions, lengths = field(data, _ACTIONS), field(data, ["lengths"])
    if actions is None:
        return False
    if np.ndim(lengths) == 1:
        return len(lengths) == len(actions) and any(np.ndim(x) for x in actions)
    flags = field(data, (*TERMINATED, *TRUNCATED, *STARTS))
    ragged = isinstance(flags, list | tuple) or getattr(flags, "dtype", None) == np.object_
    return ragged and any(np.size(x) > 1 for x in flags)


def _each_listed(data: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Split a dict that has a list of episodes under each key, and yield a dict for each episode.

    If `data` has `lengths`, padding at the ends of the arrays is removed.
    """
    count = len(field(data, _ACTIONS))
    names = (*_OBSERVATIONS, *_ACTIONS, *NEXT, *TERMINATED, *TRUNCATED, *STARTS, *_LASTS, "infos")
    fields = {name: data[name] for name in names if name in data}
    listed = {name: x for name, x in fields.items() if isinstance(x, list | tuple) or np.ndim(x)}
    for name, episodes in listed.items():
        if len(episodes) != count:
            raise InputError(
                f"`{name}` has {len(episodes)} entries, and the actions are of {count} episodes. "
                "Give it one entry for each episode."
            )
    for i in range(count):
        episode = fields | {name: episodes[i] for name, episodes in listed.items()}
        padding = len(field(episode, _ACTIONS)) - data["lengths"][i] if "lengths" in data else 0
        if padding > 0:
            episode |= {x: episode[x][:-padding] for x in listed if np.ndim(episode[x])}
        yield episode


def episodes_in(trajectories: Any, mdp: MDP) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the state indices and the action indices of each episode in `trajectories`.

    `trajectories` is one or several objects or dicts, with observations and actions that are
    indices into `mdp`'s states and actions, or one-hot rows. A trajectory that holds several
    episodes is split. The two arrays have one length, since any final observation is dropped.
    """
    for place, trajectory, observations, actions in each_trajectory(trajectories):
        states = _positions(observations, "obs", mdp._states, place)
        actions = _positions(actions, "acts", mdp._actions, place)
        if len(states) - len(actions) not in (0, 1):
            raise InputError(
                f"{place} has {len(states)} obs and {len(actions)} acts. It needs an "
                "observation before each action, and may have one after the last."
            )
        states = states[: len(actions)]
        starts = _later_starts(trajectory, states, mdp, place)
        yield from zip(np.split(states, starts), np.split(actions, starts), strict=True)


def last_states(trajectories: Any, mdp: MDP) -> np.ndarray:
    """Return the state after each trajectory's last action, or -1 where it has no such `obs`."""
    found = []
    for place, _, observations, actions in each_trajectory(trajectories):
        states = _positions(observations, "obs", mdp._states, place)
        found.append(states[-1] if len(states) > len(actions) else -1)
    return np.array(found)


def field(trajectory: Any, names: Iterable[str]) -> Any:
    """Return the first attribute or key among `names` that `trajectory` has and is not None.

    Return None if there is no such field.
    """
    keyed = isinstance(trajectory, Mapping)
    found = (trajectory.get(x) if keyed else getattr(trajectory, x, None) for x in names)
    return next((x for x in found if x is not None), None)


def marks(
    trajectory: Any, names: Iterable[str], lasts: np.ndarray, place: str
) -> dict[str, np.ndarray]:
    """Return the boolean flags among `names`, such as `dones`, that `trajectory` has, by name.

    Each is returned with a value for every step. `lasts` marks the last step of each episode, and a
    flag that is a single True is set at those steps. Raise InputError, starting with `place`, if a
    flag has the wrong length.
    """
    found = {}
    for name in names:
        if (given := field(trajectory, [name])) is None:
            continue
        if not np.ndim(given):
            given = lasts & bool(given)
        if np.size(given) != len(lasts):
            raise InputError(f"{place} needs one of `{name}` for each action.")
        found[name] = np.ravel(given).astype(bool)
    return found


def last_steps(trajectory: Any, count: int, place: str) -> np.ndarray:
    """Return a mask, over a trajectory's `count` steps, of the last step of each episode in it.

    It uses the final step, flags such as `is_last`, flags of episodes' starts, episode labels and
    `lengths`. It does not use flags of termination or truncation, such as `dones`. `place` names
    the trajectory in error messages.
    """
    final = np.arange(count) == count - 1
    lasts = np.any([final, *marks(trajectory, _LASTS, final, place).values()], 0)
    for starts in marks(trajectory, STARTS, np.zeros(count, bool), place).values():
        lasts[:-1] |= starts[1:]
    labels, lengths = field(trajectory, _EPISODES), field(trajectory, ["lengths"])
    if np.ndim(labels) and np.size(labels) == count:
        lasts[:-1] |= np.ravel(labels)[1:] != np.ravel(labels)[:-1]
    if np.ndim(lengths) == 1:
        if np.sum(lengths) != count:
            raise InputError(
                f"{place} has {count} actions, and its `lengths` sum to {np.sum(lengths)}. Give "
                "the number of actions in each episode, or drop `lengths`."
            )
        lasts[np.cumsum(lengths, dtype=int) - 1] = True
    return lasts


def _later_starts(trajectory: Any, states: np.ndarray, mdp: MDP, place: str) -> np.ndarray:
    """Return the indices of the steps at which a trajectory's episodes start, except for the first.

    An episode starts after any mark of an end, and wherever `states`, the index of each step's
    state, differs from the previous step's next observation. `place` names the trajectory in
    messages.
    """
    lasts = last_steps(trajectory, len(states), place)
    flags = marks(trajectory, (*TERMINATED, *TRUNCATED), lasts, place)
    ends = np.any([lasts, *flags.values()], 0)[:-1]
    if (later := field(trajectory, NEXT)) is not None:
        jumps = _positions(later, "next_obs", mdp._states, place)[: len(ends)] != states[1:]
        if mdp.horizon:
            warn_of_jumps(jumps & ~ends, place)
        ends |= jumps
    return np.flatnonzero(ends) + 1


def warn_of_jumps(jumps: np.ndarray, place: str) -> None:
    """Warn, if the mask `jumps` has any True, that an unmarked break is taken as a new episode.

    `jumps[i]` says that step i + 1 does not start where step i led, although no end was marked.
    That matters under a horizon, since the time restarts at 0. `place` names the trajectory.
    """
    if jumps.any():
        step = jumps.argmax()
        warnings.warn(
            f"{place}, step {step + 1}, is not where the step before led, so it is taken to start "
            "an episode, at time 0. Under a horizon, pass whole trajectories.",
            stacklevel=5,
        )


def _positions(given: Any, name: str, labels: Labels, place: str) -> np.ndarray:
    """Convert a trajectory's observations or actions to integer indices into `labels`.

    `given` has an index or a one-hot row for each step. If it does not, raise InputError, naming
    the trajectory by `place` and the field by `name`.
    """
    values = np.asarray(given)
    if values.shape[1:] == (len(labels),) and np.isin(values, (0, 1)).all():
        values = np.where(values.sum(1) == 1, values.argmax(1), -1)
    values = values[:, 0] if values.shape[1:] == (1,) else values
    valid = np.array([False])
    if values.ndim == 1 and values.dtype.kind in "iuf":
        valid = (values >= 0) & (values < len(labels)) & (values == values.round())
    if not valid.all():
        step = valid.argmin()
        raise InputError(
            f"{place}, step {step}: {name} must be a {labels.kind}'s position, "
            f"from 0 to {len(labels) - 1}, or a one-hot row."
        )
    return values.astype(int)
