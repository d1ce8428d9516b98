"""Logged transitions between vector observations, read from trajectories or from a table."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Integer

from irlnx.data.trajectories import NEXT, each_trajectory, field, last_steps, marks, warn_of_jumps
from irlnx.errors import InputError
from irlnx.kernels.boxes import ActionBox
from irlnx.pytree import array_module, is_traced
from irlnx.tables.continuous import in_box
from irlnx.tables.episodes import TERMINATED, TRUNCATED, EpisodeLabels, Log
from irlnx.tables.labels import Labels
from irlnx.tables.table import Table
from irlnx.worlds.sampled import actions as action_readers


class Transitions(NamedTuple):
    """Logged transitions between vector observations, as arrays with a row for each decision.

    An episode's rows are adjacent and in order of time.

    Attributes:
        observation: Where the decision was made.
        action: What was chosen: a position among the actions, or at first a label. A continuous
            action is a row of numbers.
        following: The next observation, or NaN if that was not seen.
        terminated: Whether the episode ended, so that nothing follows. One cut short did not.
        episode: Its episode, numbered from 0.
        time: Its step in that episode.
    """

    observation: Float[np.ndarray, "N D"]
    action: Any
    following: Float[np.ndarray, "N D"]
    terminated: Bool[np.ndarray, " N"]
    episode: Integer[np.ndarray, " N"]
    time: Integer[np.ndarray, " N"]

    def only(self, rows: Any) -> "Transitions":
        """Return the transitions that `rows`, a mask, a slice or positions, picks."""
        return Transitions(*(column[rows] for column in self))

    @classmethod
    def joined(cls, parts: Sequence["Transitions"]) -> Self:
        """Concatenate several logs, renumbering episodes so that no two logs share a number."""
        if len(shapes := {part.action.shape[1:] for part in parts}) > 1:
            raise InputError(
                f"Some trajectories have actions of shape {shapes.pop()}, and some of shape "
                f"{shapes.pop()}. Give all actions the same entries."
            )
        firsts = np.cumsum([0, *(part.episode[-1] + 1 for part in parts)])
        parts = [x._replace(episode=x.episode + n) for x, n in zip(parts, firsts, strict=False)]
        return cls._make(map(np.concatenate, zip(*parts, strict=True)))

    def check_within(self, horizon: int) -> None:
        """Raise InputError if some episode has more decisions than `horizon`."""
        if (longest := self.time.max() + 1) > horizon:
            raise InputError(
                f"The longest episode has {longest} decisions, but the horizon is {horizon}. Raise "
                "the horizon, or split the episode."
            )

    def without_ends_at(self, horizon: int) -> "Transitions":
        """Return the transitions with the outcome of each decision at time `horizon` - 1 unknown.

        That is done only if every episode that reaches the horizon terminates there, and the
        horizon is over 1. Those ends then come from the time limit, and say nothing of the
        dynamics.
        """
        last = self.time == horizon - 1
        if not self.terminated[last].all() or horizon == 1:
            return self
        following = np.where(last[:, None], np.nan, self.following)
        return self._replace(following=following, terminated=self.terminated & ~last)

    @property
    def has_outcome(self) -> Bool[np.ndarray, " N"]:
        """A mask of the decisions that terminated their episode or have a next observation."""
        return self.terminated | ~np.isnan(self.following[:, 0])


def from_trajectories(
    trajectories: Any, noun: str, bounds: Any = None, width: int | None = None, timed: bool = False
) -> Transitions:
    """Read one or several trajectories of observations and actions into flat `Transitions`.

    Args:
        trajectories: As `SampledWorld.from_trajectories` takes them.
        noun: What an error calls one of them.
        bounds: A user's `action_bounds=`, which is None if the actions are discrete.
        width: How many coordinates each observation must have; by default as many as the first.
        timed: Whether the time matters, so that an unmarked jump between steps deserves a warning.
    """
    parts = list(_each(trajectories, noun, bounds, width, timed))
    if not parts:
        raise InputError(f"There are no data: pass at least one {noun.lower()} with an action.")
    return Transitions.joined(parts)


def _each(
    trajectories: Any, noun: str, bounds: Any, width: int | None, timed: bool
) -> Iterator[Transitions]:
    """Yield the checked `Transitions` of each of a user's trajectories, skipping empty ones.

    `noun` is what an error calls a trajectory. Each observation must have `width` coordinates, or
    as many as the first if that is None. A step that does not start where the one before led begins
    a new episode, with a warning if `timed`.
    """
    for name, trajectory, observations, actions in each_trajectory(trajectories, noun):
        if bounds is None:
            actions = action_readers.discrete(actions, name)
        else:
            actions = action_readers.continuous(actions, name, bounds)
        if not (count := len(actions)):
            continue
        if _is_tuple_space(trajectory, observations, count):
            observations = dict(enumerate(observations))
        observations = as_observations(observations, f"{name}: obs", width)
        width = observations.shape[1]
        given = field(trajectory, NEXT)
        if len(observations) - count not in (0, 1):
            raise InputError(
                f"{name} has {len(observations)} obs and {count} acts. It needs an observation "
                "before each action, and may have one after the last."
            )
        terminated, ends = _ends(trajectory, count, name)
        following = np.full((count, width), np.nan)
        following[: len(observations) - 1] = observations[1:]
        if given is None:
            following[:-1][ends[:-1]] = np.nan  # That is the first observation of another episode.
        elif len(given := as_observations(given, f"{name}: next_obs", width)) != count:
            raise InputError(f"{name} needs one of `next_obs` for each action.")
        else:
            jumps = (given[:-1] != following[:-1]).any(1)
            if timed:
                warn_of_jumps(jumps & ~ends[:-1], name)
            ends[:-1] |= jumps
            following = given
        episode = np.cumsum(ends) - ends
        time = np.arange(count) - np.searchsorted(episode, episode)
        yield Transitions(observations[:count], actions, following, terminated, episode, time)


def _is_tuple_space(trajectory: Any, observations: Any, count: int) -> bool:
    """Return whether `observations` is a tuple of a Tuple space's components, and not of steps.

    Minari stores such observations as an array for each component, with `count` + 1 rows for a
    trajectory of `count` actions.
    """
    if not isinstance(observations, tuple):
        return False
    if any(
        np.shape(part)[:1] != (count + 1,) for part in observations if not isinstance(part, dict)
    ):
        return False
    return hasattr(trajectory, "terminations") or len(observations) not in (count, count + 1)


def _ends(trajectory: Any, count: int, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Read a trajectory's flags, and return two masks of steps: terminations, and all ends.

    The second also marks the last step of an episode that was cut short. `count` is the number of
    steps. Raise InputError, calling the trajectory `name`, if it does not say how it ends.
    """
    lasts = last_steps(trajectory, count, name)
    cut = np.any([np.zeros(count, bool), *marks(trajectory, TRUNCATED, lasts, name).values()], 0)
    flags = marks(trajectory, TERMINATED, lasts, name)
    if not flags and not cut.any():
        raise InputError(
            f"{name} does not say how it ends. Give it the key or attribute terminal=True if "
            "nothing follows an episode's last step, or terminal=False if it was only cut short."
        )
    key, done = next(iter(flags.items()), ("", np.zeros(count, bool)))
    # imitation marks both kinds of end alike, and tells them apart in the step's info.
    if isinstance(infos := field(trajectory, ["infos"]), Sequence | np.ndarray):
        for step in np.flatnonzero(done[: len(infos)]).tolist():
            if isinstance(infos[step], Mapping) and infos[step].get("TimeLimit.truncated"):
                done[step] = False
                cut[step] = True
    ends = np.any([cut, lasts, *flags.values()], 0)
    return done & ~cut if key.startswith("done") else done, ends


def as_observations(given: Any, name: str, width: int | None) -> Float[np.ndarray, "n D"]:
    """Return a caller's observations as a finite array [n, D], or raise InputError.

    D must equal `width`, unless that is None. A list of numbers has D = 1. `name` is what an error
    calls the observations. Traced ones are not checked to be finite.
    """
    try:
        values = _flattened(given)
    except (TypeError, ValueError, KeyError):
        raise InputError(
            f"{name} must be an array [steps, D] of numbers, or a dict of arrays with a row for "
            "each step, and its rows are ragged or are not numbers. Flatten each observation to a "
            "vector of one length."
        ) from None
    if not values.ndim or not values.size:
        raise InputError(f"{name} has shape {values.shape}; it must be [steps, D].")
    values = values.reshape(len(values), -1)
    if width not in (None, values.shape[1]):
        raise InputError(
            f"{name} has shape {np.shape(given)}, but the world's observations are [n, {width}]. "
            "Give every observation the same coordinates."
        )
    if not is_traced(values) and not np.isfinite(values).all():
        step, at = np.argwhere(~np.isfinite(values))[0]
        raise InputError(
            f"{name}[{step}] is {values[step, at]} in coordinate {at}. Observations must be "
            "finite: fill it in, or leave that step out."
        )
    return values


def _flattened(given: Any) -> Any:
    """Convert observations to one float array, with a row for each step.

    They may be an array, a dict of arrays, or a list of dicts, as a Gymnasium Dict space gives. A
    dict's parts are flattened and put side by side, in sorted order of their keys.
    """
    listed = isinstance(given, list | tuple) or getattr(given, "dtype", None) == np.object_
    if listed and isinstance(next(iter(given), None), Mapping):
        given = {key: [step[key] for step in given] for key in given[0]}
    if isinstance(given, pd.DataFrame | pd.Series) or not hasattr(given, "items"):
        return jnp.asarray(given, float) if is_traced(given) else np.asarray(given, np.float64)
    parts = [_flattened(part) for _, part in sorted(given.items(), key=lambda item: item[0])]
    return array_module(*parts).hstack([part.reshape(len(part), -1) for part in parts])


def from_log(
    log: Log,
    columns: Sequence[str],
    entries: Sequence[str],
    actions: Labels | ActionBox | None,
    terminal: bool | None,
) -> tuple[Transitions, EpisodeLabels]:
    """Return the transitions in a table of decisions, and the labels of their episodes.

    `columns` names the coordinates, and `entries` the columns of an action, if there is one.
    `actions` is their box, or holds their labels if the caller gave them. `terminal` is as for
    `SampledWorld.from_table`.
    """
    table = log.table
    last = np.append(np.diff(log.episode) > 0, True)
    answered = _has_action(table, entries[0], actions, last) if entries else np.ones_like(last)
    if not entries and log.terminated is None:
        terminal = True  # A rater sees nothing past a segment's end, however it ended.
    if (log.terminated is None) == (terminal is None) and not log.truncated.any():
        raise InputError(
            f"{table.origin} does not say how its episodes end. Add a column 'terminated' of 0 and "
            "1, or pass terminal=True if nothing follows each one's last row, or terminal=False if "
            "they were only cut short."
            if terminal is None
            else f"{table.origin} has a column that marks how episodes end, so drop terminal=."
        )
    observation = np.stack([table.numbers(x) for x in columns], 1)
    follows = ~last & (np.append(np.diff(log.time), 0) == 1)
    following = np.where(follows[:, None], np.roll(observation, -1, 0), np.nan)
    if any(named := [f"next_{x}" in table for x in columns]):
        told = table.stated(f"next_{columns[named.index(True)]}")
        following[told] = np.stack([table.only(told).numbers(f"next_{x}") for x in columns], 1)
    terminated = log.terminated
    if terminated is None:
        terminated = last & ~log.truncated & (terminal is None or bool(terminal))
    # A last row with no action shows where the decision before it led.
    terminated = terminated | (follows & np.roll(terminated & ~answered, -1))
    kept = log.only(answered)
    found = Transitions(
        observation[answered],
        _actions_in(kept, entries, actions),
        following[answered],
        terminated[answered],
        kept.episode,
        kept.time,
    )
    return found, kept.owners


def _has_action(table: Table, column: str, actions: Any, last: np.ndarray) -> np.ndarray:
    """Return a mask of the table's rows whose cell in the actions' `column` is filled in.

    `last` marks each episode's last row, which may have no action if it only shows where the
    episode ended. Raise InputError if any other row has none, or if no row has one. If `actions`
    are labels, a mark such as "NA" that is among them counts as an action.
    """
    answered = table.stated(column, actions.index if isinstance(actions, Labels) else None)
    if (~answered & ~last).any():
        raise InputError(
            f"{table.absence(column, np.argmax(~answered & ~last))}. Only an episode's last row "
            "may have no action. Fill it in, or drop the row and number the steps in a column "
            "'time'."
        )
    if not answered.any():
        raise InputError(f"{table.origin} has no decisions: every {column!r} is missing.")
    return answered


def _actions_in(log: Log, entries: Sequence[str], actions: Labels | ActionBox | None) -> np.ndarray:
    """Return each row's action: a label, or a row of numbers if it is in a box or has parts."""
    table = log.table
    if not entries:
        return np.full(len(log.episode), action_readers.NO_ACTION, object)
    if isinstance(actions, ActionBox):
        return in_box(actions, np.stack([table.numbers(x) for x in entries], 1), table.place)
    if len(entries) > 1:
        rows = np.stack([table.numbers(x) for x in entries], 1)
        if (is_wrong := (rows % 1 != 0).any(1)).any():
            row = is_wrong.argmax()
            raise action_readers.not_discrete(table.place(row), rows[row].tolist())
        return rows.astype(int)
    if actions is not None:
        return np.asarray(actions.index[log.positions(entries[0], actions)], object)
    chosen = pd.Series(table.values(entries[0]))
    if chosen.dtype.kind == "f" and (chosen % 1 != 0).any():
        row = np.argmax(chosen % 1 != 0)
        raise action_readers.not_discrete(table.place(row), chosen.iloc[row])
    return np.asarray(table.cells(entries[0]), object)
