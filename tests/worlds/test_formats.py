"""Worlds and episodes as other libraries and programs hold them."""

import gc
import gzip
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import irlnx
from irlnx import MDP, Agent, Demonstrations, InputError, envs

P = np.random.default_rng(0).dirichlet(np.ones(3), (3, 2))
WORLD = MDP.from_dense(P, actions=["go", "stay put"])
TABLE = pd.DataFrame(
    {
        "episode": [7, 7, 8],
        "time": [0, 1, 0],
        "state": [2, 0, 1],
        "action": ["go", "stay put", "go"],
    }
)
TEXT = TABLE.assign(note="x").to_csv(index=False)
R_TABLE = (
    '"episode" "time" "state" "action"\n"1" 7 0 2 "go"\n"2" 7 1 0 "stay put"\n"5" 8 0 1 "go"\n'
)


def read(source):
    return Demonstrations.from_table(source, WORLD).to_frame().to_numpy().tolist()


def test_a_matrix_for_each_action():
    matrices = [sparse.csr_matrix(P[:, 0]), sparse.coo_array(P[:, 1])]
    for given in (matrices, np.array(matrices, object)):
        assert_allclose(MDP.from_sparse(given).matrix.toarray(), P.reshape(6, 3))
    assert_allclose(WORLD.transition_reward(matrices).expected, (P**2).sum(-1))
    with pytest.raises(InputError, match=r"MDP\.from_sparse"):
        MDP.from_dense(matrices)
    with pytest.raises(InputError, match="for each action"):
        MDP.from_sparse([matrices[0], matrices[0][:2]])


def test_state_action_pairs(x64):
    """Puterman's two-state example."""
    pairs, rows = ([1, 0, 0], [0, 0, 1]), [[0, 1], [0.5, 0.5], [0, 1]]
    reward = pd.Series([-1.0, 5, 10], pd.MultiIndex.from_arrays(pairs))
    for matrix in (rows, sparse.csr_array(rows)):
        mdp = MDP.from_sparse(matrix, pairs=pairs)
        q = irlnx.q_values(mdp, reward, Agent(irlnx.discounts.Exponential(0.95)))
        assert_allclose(q.max(1), [-60 / 7, -20])
    with pytest.raises(InputError, match="Row 2 repeats the pair"):
        MDP.from_sparse(rows, pairs=([1, 0, 0], [0, 1, 1]))


def test_minari(tmp_path, monkeypatch):
    minari, gymnasium = map(pytest.importorskip, ("minari", "gymnasium"))
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    lake, steps = gymnasium.make("FrozenLake-v1"), []
    with warnings.catch_warnings(action="ignore"):
        env = minari.DataCollector(lake)
        for episode in range(3):
            state, over = env.reset(seed=episode)[0], False
            while not over:
                steps.append([episode, state, action := 1 + len(steps) % 2])
                state, _, over, _, _ = env.step(action)
        dataset = env.create_dataset("lake-v0")
        env.close()
        del env
        gc.collect()  # Minari leaves a temporary folder to the collector, which warns.
    demos = Demonstrations.from_trajectories(dataset, envs.from_gymnasium(lake).mdp)
    assert demos.to_frame().drop(columns="time").to_numpy().tolist() == steps


def test_imitation():
    types = pytest.importorskip("imitation.data.types")
    rollout = pytest.importorskip("imitation.data.rollout")
    trajectories = [
        types.Trajectory(np.array(obs), np.array(acts), None, terminal)
        for obs, acts, terminal in (([2, 0, 1], [0, 1], True), ([1, 1], [0], False))
    ]
    for given in (trajectories, rollout.flatten_trajectories(trajectories)):
        found = Demonstrations.from_trajectories(given, WORLD).to_frame()
        assert_array_equal(found, TABLE.assign(episode=[0, 0, 1]))


def test_flat_transitions_are_split_where_they_do_not_join():
    flat = {"obs": [2, 0, 1], "acts": [0, 1, 0], "next_obs": [0, 2, 1], "dones": [False] * 3}
    assert_array_equal(Demonstrations.from_trajectories(flat, WORLD).to_frame().time, [0, 1, 0])
    with pytest.warns(UserWarning, match="step 2, is not where the step before led"):
        Demonstrations.from_trajectories(flat, WORLD.with_horizon(5))


def test_a_panel():
    assert read(TABLE.set_index(["episode", "time"]).iloc[[1, 0, 2]]) == read(TABLE)


def two_sheets(path):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"about": ["A study"]}).to_excel(book, sheet_name="Notes")
        TABLE.to_excel(book, sheet_name="Data", startrow=2, startcol=1)


WRITERS = {
    "data.xlsx": two_sheets,
    "data.dta": TABLE.astype({"action": "category", "state": np.float32}).to_stata,
    "data.csv.gz": TABLE.to_csv,
    "data.tsv.xz": lambda path: TABLE.to_csv(path, sep="\t"),
    "panel.parquet": TABLE.set_index(["episode", "time"]).to_parquet,
    "spaces.txt": lambda path: path.write_text(R_TABLE),
    "tabs.txt": lambda path: path.write_text(R_TABLE.replace(" ", "\t").replace("y\tp", "y p")),
    "joined.csv": lambda path: path.write_bytes(
        b"".join(x.to_csv(index=False).encode("utf-8-sig") for x in (TABLE[:2], TABLE[2:]))
    ),
    "commas.csv": lambda path: path.write_text(TEXT.replace("x", '"a, b, c, d\ne, f, g, h, i"')),
    "lines.csv": lambda path: path.write_text(TEXT.replace("x", '"two,\nlines"')),
}


@pytest.mark.parametrize("name", WRITERS)
def test_files(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert read(tmp_path / name) == TABLE.to_numpy().tolist()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", TEXT.replace("x", '"so', 1).replace("x", 'it went"', 1), "quote opens on line 2"),
        (
            "a.csv",
            TEXT.replace("x", '"a\nb"', 1).replace("1,go", "1,run"),
            "line 5: unknown action",
        ),
        ("a.csv", TEXT + "time,episode,action,state,note\n0,9,go,1,x\n", "line 5 is a header"),
        (
            "a.txt",
            R_TABLE.replace('"go"\n"2', '"go"\n"2" 3').replace(' 1 "go', ' "go'),
            "cells than",
        ),
        ("a.csv", TEXT + '8,1,0,go,"a\n8,2,0,go\n8,3,0,go,b"\n', "quote opens on line 5"),
        ("a.csv.gz", gzip.compress(TEXT.encode())[:-9], "damaged"),
        ("a.xlsx", TEXT, "damaged"),
        ("a.dta", TEXT, "damaged"),
    ],
    ids=lambda x: x if isinstance(x, str) and len(x) < 30 else "",
)
def test_what_is_wrong_with_a_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)
