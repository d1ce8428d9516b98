"""Building worlds, agents and data, and what is said of bad input."""

import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

import irlnx
from irlnx import MDP, Agent, Demonstrations, InputError, envs
from irlnx import discounts as D

P = np.random.default_rng(0).dirichlet(np.ones(3), (3, 2))
ROWS = pd.DataFrame(
    [
        ("a", "go", "b", 0.75),
        ("a", "go", "a", 0.25),
        ("a", "quit", "end", 1),
        ("b", "go", "end", 1),
    ],
    columns=["state", "action", "next_state", "probability"],
)


def edited(array, index, value):
    array = array.copy()
    (array.loc if isinstance(array, pd.DataFrame) else array)[index] = value
    return array


def test_three_ways_to_one_world():
    dense = MDP.from_dense(P, terminal=[False, False, True])
    others = [
        MDP.from_sparse(sparse.coo_matrix(P.reshape(6, 3)), terminal=[0, 0, 1]),
        MDP.from_table(dense.transitions, terminal=[2]),
    ]
    for other in others:
        assert_allclose(other.matrix.toarray(), dense.matrix.toarray())
        assert other.initial.tolist() == [0.5, 0.5, 0]


def test_a_table_keeps_its_labels_and_order():
    mdp = MDP.from_table(ROWS, terminal="end", initial="a")
    assert mdp.states.tolist() == ["a", "b", "end"]
    assert mdp.available.tolist() == [[True, True], [True, False], [False, False]]
    pd.testing.assert_frame_equal(mdp.transitions, ROWS)
    reward = mdp.transition_reward([4, 8, 1, 2])
    assert_allclose(reward, [[5, 1], [2, 0], [0, 0]])
    assert reward.values.tolist() == [4, 8, 1, 2]


def test_pandas_objects_are_matched_by_label():
    ends, starts = pd.Series({"end": True, "b": False, "a": False}), pd.Series({"b": 0.9, "a": 0.1})
    mdp = MDP.from_table(ROWS, terminal=ends, initial=starts)
    assert mdp.terminal.tolist() == [False, False, True] and mdp.initial.tolist() == [0.1, 0.9, 0]
    assert mdp.state_reward(pd.Series({"end": 3, "a": 1, "b": 2}))[:, 0].tolist() == [1, 2, 3]
    table = pd.DataFrame({"quit": [6, 4, 2], "go": [5, 3, 1]}, ["end", "b", "a"])
    assert mdp._aligned(table).tolist() == [[1, 2], [3, 4], [5, 6]]
    with pytest.raises(InputError, match="one entry for state 'end'"):
        mdp.state_reward(starts)


def test_cells_can_be_labels():
    mdp = MDP.from_dense(P, [(0, 1)], initial=(1, 1), states=[(0, 0), (0, 1), (1, 1)])
    assert mdp.terminal.tolist() == [False, True, False] and mdp.initial.tolist() == [0, 0, 1]


def test_state_and_transition_rewards():
    mdp, full = MDP.from_dense(P), np.arange(36.0).reshape(2, 3, 2, 3)
    assert_allclose(mdp.transition_reward(full), (P * full).sum(-1))
    assert_allclose(jax.jit(MDP.transition_reward)(mdp, full), (P * full).sum(-1), rtol=1e-6)
    assert mdp.state_reward([1, 2, 3]).tolist() == [[1, 1], [2, 2], [3, 3]]


def test_float32_rounding_is_renormalised():
    assert_allclose(MDP.from_dense(P.astype(np.float32)).matrix.sum(1), 1, atol=1e-15)


def test_ignored_rows_may_hold_anything():
    p = edited(edited(P, 2, np.nan), (0, 1), -3)
    mdp = MDP.from_dense(p, terminal=[2], available=[[1, 0], [1, 1], [1, 1]])
    assert mdp.matrix.nnz == 9


def test_sparse_stays_sparse():
    n = 100_000
    matrix = sparse.csr_array(
        (np.ones(2 * n), (np.arange(2 * n), np.arange(2 * n) % 7)), (2 * n, n)
    )
    tracemalloc.start()
    mdp = MDP.from_sparse(matrix)
    assert mdp.depth is None
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < n * n / 100


@given(st.integers(0, 10_000))
def test_structure_against_powers_of_the_graph(seed):
    rng = np.random.default_rng(seed)
    edges = (rng.random((6, 2, 6)) < 0.4) & (
        np.tri(6, k=-1, dtype=bool)[:, None] | (rng.random((6, 2, 6)) < 0.1)
    )
    edges[~edges.any(-1), 0] = True
    mdp = MDP.from_dense(edges / edges.sum(-1, keepdims=True), terminal=[0])
    can_go_on = must_risk_it = np.arange(6) > 0
    longest = 0
    for _ in range(7):
        longest += can_go_on.any()
        can_go_on = (edges & can_go_on).any((1, 2)) & ~mdp.terminal
        must_risk_it = (~edges | must_risk_it).all(2).any(1) & ~mdp.terminal
    assert mdp.depth == (None if can_go_on.any() else longest)
    assert (mdp._structure.endless_state is not None) == must_risk_it.any()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: MDP.from_dense(edited(P, (1, 0), 0.3)), "state 1, action 0 sum to 0.9"),
        (lambda: MDP.from_dense(edited(P, (1, 0), 0)), "sum to 0.*Mark it unavailable"),
        (
            lambda: MDP.from_dense(edited(P, (2, 1), [-1, 1, 1])),
            "state 2, action 1 to state 0 is -1",
        ),
        (lambda: MDP.from_dense(edited(P, (0, 1, 2), np.nan)), "action 1 to state 2 is nan"),
        (lambda: MDP.from_dense(P.transpose(1, 0, 2)), r"transposed.*transpose\(1, 0, 2\)"),
        (lambda: MDP.from_dense(P.transpose(2, 1, 0)), r"transposed.*transpose\(2, 1, 0\)"),
        (lambda: MDP.from_dense(P.transpose(0, 2, 1)), r"transposed.*transpose\(0, 2, 1\)"),
        (lambda: MDP.from_sparse(sparse.csr_array(P.reshape(6, 3).T)), "transposed"),
        (lambda: MDP.from_dense(P, available=[[1, 1], [0, 0], [1, 1]]), "state 1 has no available"),
        (lambda: MDP.from_dense(P, terminal=[True] * 3), "Every state is terminal"),
        (lambda: MDP.from_dense(P, terminal=[True]), r"terminal has shape \(1,\)"),
        (lambda: MDP.from_dense(P, initial=[1, 1, 0]), "initial sums to 2"),
        (lambda: MDP.from_dense(P, horizon=0), "horizon must be a whole number"),
        (lambda: MDP.from_dense(P, states="aab"), "'a' is given twice"),
        (lambda: MDP.from_table(ROWS), r"state 'end' has no available.*terminal=\['end'\]"),
        (lambda: MDP.from_table(ROWS, terminal="ned"), "unknown state 'ned'. Did you mean 'end'"),
        (
            lambda: MDP.from_table(edited(ROWS, (1, "next_state"), "b")),
            "row 1 is a duplicate of.*row 0",
        ),
        (
            lambda: MDP.from_table(ROWS.iloc[:, :3], terminal="end"),
            "row 0.*sum to 2.*no 'probability'",
        ),
        (lambda: MDP.from_table(ROWS.iloc[:, :2]), "no column 'next_state'"),
        (lambda: MDP.from_dense(P).transition_reward(np.ones(5)), "mdp.transitions"),
        (lambda: D.Exponential(1.2), r"gamma is 1.2; it must lie in \[0, 1\]"),
        (lambda: D.Hyperbolic([1, -1]), r"k is -1 at index \[1\]"),
        (lambda: D.QuasiHyperbolic(np.nan, 1), "present_bias is nan"),
        (lambda: D.Vector([0.5, 0.2]), r"d\(0\) = 0.5"),
        (lambda: D.Bounded(1.5), "whole number"),
        (lambda: Agent(0.9), "takes a discount"),
        (lambda: Agent(D.Bounded(1), "naïve"), "Did you mean 'naive'"),
        (lambda: Agent(D.Bounded(1), beta=0), r"beta is 0; it must lie in \(0, inf\)"),
        (lambda: envs.gridworld("... .."), "Row 1 of the map has 2 cells"),
        (lambda: envs.gridworld("..G", {"g": 1}), "Unknown cell 'g'"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(InputError, match=message):
        build()


def test_a_custom_discount_is_checked():
    class Growing(D.Discount):
        rate: float

        def weight(self, t):
            return 1 + self.rate * t

    with pytest.raises(InputError, match=r"Growing has d\(1\) = 1.5"):
        Growing(0.5)


def decisions(*rows):
    return pd.DataFrame(rows, columns=["episode", "state", "action"])


def test_episodes_of_unequal_length():
    mdp = MDP.from_table(ROWS, terminal="end")
    table = decisions(("x", "a", "go"), ("y", "b", "go"), ("x", "a", "go"), ("x", "b", "go"))
    demos = Demonstrations.from_table(table, mdp)
    assert (demos.n_decisions, demos.n_episodes) == (4, 2)
    assert demos.counts(3)[:, :2, 0].tolist() == [[1, 1], [1, 0], [0, 1]]
    assert demos.to_frame().episode.tolist() == ["x", "x", "x", "y"]
    shuffled = table.assign(t=[1, 1, 2, 3]).iloc[::-1]
    assert_allclose(Demonstrations.from_table(shuffled, mdp, time="t").counts(3), demos.counts(3))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (decisions((0, "a", "go"), (0, "c", "go")), "row 1: unknown state 'c'"),
        (decisions((0, "a", "og")), "row 0: unknown action 'og'"),
        (decisions((0, "b", "quit")), "row 0: action 'quit' is unavailable in state 'b'"),
        (decisions((0, "b", "go"), (0, "end", "go")), "row 1: state 'end' is terminal"),
        (decisions((0, "b", "go"), (0, "a", "go")), "row 1.*probability zero.*allow_impossible"),
        (decisions(*[(0, "a", "go")] * 4), "row 3: the episode is longer than the horizon of 3"),
        (decisions((0, "a", "go"), (None, "a", "go")), "row 1: 'episode' is empty"),
        (decisions(), "no rows"),
    ],
)
def test_bad_decisions_are_named(table, message):
    with pytest.raises(InputError, match=message):
        Demonstrations.from_table(table, MDP.from_table(ROWS, terminal="end", horizon=3))


def test_impossible_steps_can_be_allowed():
    mdp, table = MDP.from_table(ROWS, terminal="end"), decisions((0, "b", "go"), (0, "a", "go"))
    assert Demonstrations.from_table(table, mdp, allow_impossible=True).n_decisions == 2


def test_a_slippery_grid():
    task = envs.gridworld("@.G .#.", {"G": 10}, terminal="G", slip=0.2, step_reward=-1)
    rows = task.mdp.transitions.query("state == '0,1' and action == 'right'")
    assert dict(zip(rows.next_state, rows.probability, strict=True)) == {"0,1": 0.2, "0,2": 0.8}
    assert task.reward.values[rows.index].tolist() == [-1, 9]
    assert_allclose(task.features @ [10, -1], task.reward, atol=1e-15)
    assert task.mdp.initial[0] == 1


def test_an_episode_never_starts_in_a_terminal_state():
    mdp = irlnx.MDP.from_dense([[[0, 1]], [[0, 1]]], terminal=[1], initial=[0.5, 0.5])
    assert (
        irlnx.simulate(0, mdp, np.ones((2, 1)), irlnx.Agent(irlnx.discounts.Exponential(1.0)), 100)
        .counts()
        .sum()
        == 100
    )
    assert irlnx.occupancy(mdp, np.ones((2, 1))).sum() == 1


def test_seeds_are_checked():
    with pytest.raises(InputError, match="seed"):
        irlnx.envs.random_acyclic(-1)
    gym = irlnx.envs.gym()
    with pytest.raises(InputError, match="not several seeds"):
        irlnx.simulate(
            np.array([1, 2]), gym.mdp, gym.reward, irlnx.Agent(irlnx.discounts.Exponential(1.0)), 1
        )
