"""Logged transitions, in each form that they come in."""

import types

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import irlnx
from irlnx import InputError, SampledWorld, learning

RNG = np.random.default_rng(0)
EPISODES = [
    {"obs": RNG.normal(size=(n + 1, 2)).round(3), "acts": RNG.integers(2, size=n), "terminal": end}
    for n, end in [(5, True), (3, False), (6, True), (4, False)]
]


def column(key, part=slice(None)):
    return np.concatenate([x[key][part] for x in EPISODES])


def marks(kind):
    return [
        np.arange(len(x["acts"])) == len(x["acts"]) - 1
        if x["terminal"] == kind
        else np.zeros(len(x["acts"]), bool)
        for x in EPISODES
    ]


def frame():
    """A row for each observation, so an episode's last has no action."""
    parts = (
        pd.DataFrame(x["obs"], columns=["x", "v"]).assign(
            episode=i,
            action=[*map(str, x["acts"]), ""],
            terminated=[0] * len(x["acts"]) + [int(x["terminal"])],
        )
        for i, x in enumerate(EPISODES)
    )
    return pd.concat(parts, ignore_index=True)


def with_next_columns():
    table = pd.DataFrame(np.hstack([column("obs", np.s_[:-1]), column("obs", np.s_[1:])]))
    table.columns = ["x", "v", "next_x", "next_v"]
    ends = {"terminated": np.concatenate(marks(True)), "truncated": np.concatenate(marks(False))}
    return table.assign(action=column("acts"), **ends)


def saved(table, path, **options):
    table.to_csv(path, index=False, **options)
    return SampledWorld.from_table(path, ["x", "v"])


FORMS = {
    "minari": lambda _: SampledWorld.from_trajectories(
        types.SimpleNamespace(
            observations=x["obs"], actions=x["acts"], terminations=a, truncations=b
        )
        for x, a, b in zip(EPISODES, marks(True), marks(False), strict=True)
    ),
    "imitation's trajectories": lambda _: SampledWorld.from_trajectories(
        x | {"terminal": True, "infos": [{"TimeLimit.truncated": flag} for flag in cut]}
        for x, cut in zip(EPISODES, marks(False), strict=True)
    ),
    "imitation's transitions": lambda _: SampledWorld.from_trajectories(
        {
            "obs": column("obs", np.s_[:-1]),
            "next_obs": column("obs", np.s_[1:]),
            "acts": np.eye(2)[column("acts")],
            "dones": np.concatenate(marks(True)),
        }
    ),
    "rows": lambda path: saved(frame(), path),
    "decimal commas": lambda path: saved(frame(), path, sep=";", decimal=","),
    "next columns": lambda path: saved(with_next_columns(), path),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_transitions(form, tmp_path):
    log = FORMS[form](tmp_path / "log.csv")._log
    assert_array_equal(log.observation, column("obs", np.s_[:-1]))
    assert_array_equal(log.following, column("obs", np.s_[1:]))
    assert_array_equal(log.action, column("acts"))
    assert np.flatnonzero(log.terminated).tolist() == [4, 13]
    assert np.bincount(log.episode).tolist() == [5, 3, 6, 4] and log.time[5:8].tolist() == [0, 1, 2]


def test_termination_ends_the_rewards_and_truncation_does_not():
    def value(terminal, **options):
        steps = [{"obs": [0, 0], "acts": [a], "terminal": terminal} for a in (0, 1)]
        world = SampledWorld.from_trajectories(steps, **options)
        agent = irlnx.Agent(irlnx.discounts.Bounded(2), "naive")
        return irlnx.q_values(world, lambda obs: 1 + obs, agent)([[0.0]])

    assert_allclose(value(True), 1, atol=0.02)
    assert_allclose(value(False), 3, atol=1e-4)


def test_extra_transitions_are_no_decisions():
    world = SampledWorld.from_trajectories(EPISODES[:1], extra=EPISODES[1:])
    assert world.demos.n_decisions == 5 and "18 transitions" in repr(world)
    assert_array_equal(world.observations[world.demos.to_frame()["state"]], EPISODES[0]["obs"][:-1])


def test_ends_at_the_horizon_are_no_dynamics_whatever_the_extra_play_did():
    whole = [EPISODES[0]] * 3
    world = SampledWorld.from_trajectories(
        whole, extra=EPISODES[0] | {"terminal": False}, horizon=5
    )
    assert not world._log.terminated.any() and "17 transitions" in repr(world)


def test_other_spellings_of_arguments():
    world = SampledWorld.from_trajectories(EPISODES, actions=["left", "right"])
    assert_array_equal(
        world.demos.to_frame()["action"], np.array(["left", "right"])[column("acts")]
    )
    table = frame().drop(columns="terminated")
    ends = [
        SampledWorld.from_table(table, "x", terminal=x)._log.terminated.sum()
        for x in (0, np.False_, 1)
    ]
    assert ends == [0, 0, 4]


def changed(**fields):
    return [EPISODES[0], {k: x for k, x in (EPISODES[1] | fields).items() if x is not None}]


@pytest.mark.parametrize(
    ("trajectories", "message"),
    [
        ([], "no data"),
        (
            changed(obs=[[0, 1], [0, np.inf], [1, 1], [2, 2]]),
            r"Trajectory 1: obs\[1\] is inf in coordinate 1",
        ),
        (changed(obs=[[0, 1], [0], [1, 1], [2, 2]]), "Trajectory 1: obs .* ragged"),
        (changed(obs=np.zeros((4, 3))), r"shape \(4, 3\), but .* \[n, 2\]"),
        (changed(obs=np.zeros((6, 2))), "6 obs and 3 acts"),
        (changed(acts=[0, 0.37, 1]), "Trajectory 1, step 1: the action is 0.37.* discrete"),
        (changed(acts=RNG.normal(size=(3, 2))), "step 0: .* discrete"),
        (changed(acts=[0, 3, 1]), "outcome of action 2 was never seen"),
        (changed(terminal=None), "Trajectory 1 does not say how it ends"),
    ],
)
def test_bad_trajectories_are_named(trajectories, message):
    with pytest.raises(InputError, match=message):
        SampledWorld.from_trajectories(trajectories)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda x: x.drop(columns="terminated"), {}, "does not say how its episodes end"),
        (lambda x: x, {"terminal": True}, "drop terminal="),
        (lambda x: x.assign(x=x["x"].mask(x.index == 2)), {}, "row 2: 'x' is empty"),
        (
            lambda x: x.assign(action=x["action"].mask(x.index == 1, "")),
            {},
            "row 1: 'action' is empty",
        ),
        (lambda x: x.assign(action=x["v"]), {}, "row 0: .* discrete"),
        (lambda x: x.assign(next_x=0.0), {}, "no column 'next_v'"),
        (lambda x: x, {"terminal": "done"}, "name it 'terminated'"),
        *(
            (
                lambda x, slip=slip: x.assign(action=[slip, "go", "stay", *x["action"][3:]]),
                {},
                f"'{slip}' and 'go' look like one",
            )
            for slip in ("Go", "go.", "\uff47\uff4f")
        ),
        (lambda x: x, {"horizon": 5}, "6 decisions, but the horizon is 5"),
        (lambda x: x, {"basis": "gausian"}, "Did you mean 'gaussian'"),
    ],
)
def test_bad_tables_are_named(change, options, message):
    with pytest.raises(InputError, match=message):
        SampledWorld.from_table(change(frame()), ["x", "v"], **options)


@pytest.mark.parametrize("code", [-999, 9999])
def test_a_code_for_a_missing_value_is_warned_of(code):
    table = frame().assign(v=lambda x: x["v"].mask(x.index == 2, code))
    with pytest.warns(UserWarning, match=f"'v' is {code} in decision 2"):
        SampledWorld.from_table(table, ["x", "v"])


def test_episodes_numbered_within_an_unnamed_subject_are_warned_of():
    one = frame().query("action != ''").drop(columns="terminated")
    table = pd.concat([one.assign(who=name) for name in "ab"], ignore_index=True)
    with pytest.warns(UserWarning, match="row 18 is taken to go on .* row 4. .* subject="):
        SampledWorld.from_table(table, ["x", "v"], terminal=False)
    world = SampledWorld.from_table(table, ["x", "v"], terminal=False, subject="who")
    assert "28 transitions" in repr(world)


def test_play_is_what_gymnasium_does():
    import gymnasium

    episodes = learning.play("CartPole-v1", lambda obs: obs[:, 2] > 0, episodes=40, seed=1)
    assert len(episodes) == 40 and all(x["terminal"] for x in episodes)
    env, last = gymnasium.make("CartPole-v1"), episodes[-1]
    env.reset()
    env.unwrapped.state = last["obs"][0]
    assert_allclose([env.step(a)[0] for a in last["acts"]], last["obs"][1:], atol=1e-3)
    assert_array_equal(last["acts"], last["obs"][:-1, 2] > 0)
    assert sum(len(x["acts"]) for x in learning.play("CartPole-v1", steps=101)) == 101
    with pytest.raises(InputError, match="2 probabilities"):
        learning.play("CartPole-v1", lambda obs: obs[:, :2], steps=1)


def test_play_in_a_jax_environment_draws_from_a_policy_of_time():
    class Line(learning.Environment):
        actions = 2

        def reset(self, key):
            return np.zeros(1)

        def step(self, key, state, action):
            return state + action, 1.0, state[0] + action >= 2

    def policy(obs, time):
        return np.where(time[:, None] == 0, [0.25, 0.75], [0, 1])

    episodes = learning.play(Line(time_limit=2), policy, episodes=2000)
    assert_allclose(np.mean([x["terminal"] for x in episodes]), 0.75, atol=0.03)
    assert all(x["obs"][-1] == 1 + x["terminal"] for x in episodes)
