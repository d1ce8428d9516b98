"""Every way of marking episodes gives the episodes that a plain list of them gives."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from irlnx import MDP, Demonstrations, InputError, SampledWorld
from irlnx.worlds.sampled.transitions import from_trajectories

WORLD = MDP.from_dense(np.full((3, 2, 3), 1 / 3))
OBS, ACTS = [[0, 1, 2], [2, 1], [1, 1, 0, 2]], [[0, 1, 1], [1, 0], [0, 0, 1, 1]]
LENGTHS = list(map(len, ACTS))
EPISODE = np.repeat([0, 1, 2], LENGTHS)
FIRST, LAST = np.diff(EPISODE, prepend=-1) > 0, np.diff(EPISODE, append=3) > 0
FLAT = {"obs": np.concatenate(OBS), "actions": np.concatenate(ACTS)[:, None], "terminal": True}
DONES = [[False] * (n - 1) + [True] for n in LENGTHS]


def padded(episodes):
    return np.array([np.pad(x, (0, 5 - len(x))) for x in episodes])


FORMS = {
    "stable-baselines": FLAT | {"episode_starts": FIRST},
    "is_first": FLAT | {"is_first": FIRST},
    "is_last": FLAT | {"is_last": LAST},
    "labels": FLAT | {"episode_index": EPISODE + 7},
    "lengths": FLAT | {"lengths": LENGTHS},
    "IQ-Learn": {"states": OBS, "actions": ACTS, "dones": DONES, "lengths": LENGTHS},
    "numpy.load": np.array({"states": OBS, "actions": ACTS, "dones": DONES}),
    "lists": {"states": OBS, "actions": ACTS, "dones": DONES},
    "padded": {
        "states": padded(OBS),
        "actions": padded(ACTS),
        "dones": padded(DONES),
        "lengths": np.array(LENGTHS),
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_episodes_are_found_in_tables_of_states_and_in_samples(form):
    found = Demonstrations.from_trajectories(FORMS[form], WORLD).to_frame()
    right = [EPISODE, np.concatenate(OBS), np.concatenate(ACTS)]
    assert_array_equal(found[["episode", "state", "action"]].T, right)
    steps = from_trajectories(FORMS[form], "Trajectory")
    assert_array_equal([steps.episode, steps.observation[:, 0], steps.action], right)
    assert_array_equal(steps.terminated, LAST)
    assert_array_equal(np.isnan(steps.following[:, 0]), LAST)  # A reset is no transition.


def test_marks_of_starts_do_not_say_how_episodes_end():
    data = {"obs": FLAT["obs"], "actions": FLAT["actions"], "episode_starts": FIRST}
    with pytest.raises(InputError, match="terminal=False"):
        from_trajectories(data, "Trajectory")
    steps = from_trajectories(data | {"terminal": False}, "Trajectory")
    assert not steps.terminated.any() and np.array_equal(steps.has_outcome, ~LAST)


def test_marks_in_a_table():
    rows = pd.DataFrame({"state": np.concatenate(OBS), "action": np.concatenate(ACTS)})
    for marks in ({"episode_start": FIRST}, {"episode_start": FIRST, "done": LAST}):
        found = Demonstrations.from_table(rows.assign(**marks), WORLD).to_frame()
        assert_array_equal(found["episode"], EPISODE)
    with pytest.raises(InputError, match="row 3: 'episode_start' marks the start"):
        Demonstrations.from_table(rows.assign(episode=0, episode_start=FIRST), WORLD)
    for words in (("WAHR", "FALSCH"), ("x", "")):
        with pytest.raises(InputError, match="write 1 and 0"):
            Demonstrations.from_table(rows.assign(episode=0, done=np.where(LAST, *words)), WORLD)
    counts = rows.assign(episode=EPISODE, done=range(9))
    assert Demonstrations.from_table(counts, WORLD).n_episodes == 3


def test_the_parts_of_a_dict_observation_go_side_by_side_in_order_of_key():
    path = np.random.default_rng(0).normal(size=(21, 4))
    parts = {"speed": path[:, 3], "body": {"place": path[:, 1:3], "angle": path[:, :1]}}
    by_step = [{"speed": x[3], "body": {"place": x[1:3], "angle": x[:1]}} for x in path]
    for given in (parts, by_step):
        episode = {"observations": given, "actions": np.arange(20) % 2, "terminal": False}
        world = SampledWorld.from_trajectories(episode)
        assert_array_equal(world.observations[world.demos.to_frame()["state"]], path[:-1])


def test_the_parts_of_a_tuple_observation_as_minari_has_them():
    parts, ends = ([14, 18, 25], [5, 5, 5], [0, 0, 0]), [False, True]
    hand = SimpleNamespace(observations=parts, actions=[1, 1], terminations=ends)
    assert_array_equal(
        from_trajectories([hand], "Trajectory").observation, [[14, 5, 0], [18, 5, 0]]
    )


def test_each_of_several_marks_divides_episodes():
    data = FLAT | {"terminal": None, "done": LAST, "terminated": np.arange(9) == 8}
    steps = from_trajectories(data, "Trajectory")
    assert_array_equal(steps.episode, EPISODE)
    assert steps.terminated.sum() == 1
