"""Worlds with no horizon, whose linear systems the compiled kernels factorise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.sparse.linalg import spsolve

import irlnx
from irlnx import Agent
from irlnx import discounts as D
from irlnx.kernels import fixed_points
from irlnx.kernels.native import library, linear
from irlnx.kernels.operators.elimination import narrow_order
from tests.oracle import Oracle
from tests.small_worlds import grid, skewed

pytestmark = [
    pytest.mark.skipif(not library.is_used(), reason="needs the compiled kernels"),
    pytest.mark.usefixtures("x64"),
]


def with_resets(states):
    """A queue that drifts up, in a shuffled order, in which one action returns to its start."""
    name = np.random.default_rng(0).permutation(states)
    up = [name[np.minimum(np.arange(states) + step, states - 1)] for step in (0, 1)]
    rows = np.concatenate([2 * name, 2 * name, 2 * name + 1])
    columns = np.concatenate([*up, np.full(states, name[0])])
    chances = np.repeat([0.4, 0.6, 1.0], states)
    return irlnx.MDP.from_sparse(sparse.csr_array((chances, (rows, columns))))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", ["grid", "resets", "skewed"])
def test_sparse_systems_against_numpy(name, transposed):
    worlds = {"grid": grid(11).mdp, "resets": with_resets(97), "skewed": skewed(horizon=None)[0]}
    mdp, rng = worlds[name], np.random.default_rng(0)
    states, actions = mdp.available.shape
    world = mdp._world_for_fixed_points(np.dtype(float)).expectation.elimination
    # Some weights are negative, as under the Boltzmann backup.
    weights = 0.999 * (1.4 * rng.dirichlet(np.ones(actions), (3, states)).mT - 0.4 / actions)
    right = rng.normal(size=(2, states))

    def solve(weights, b):
        return fixed_points.Jacobian(world, weights, jnp.array(0.999)).solve(b, transposed)

    both = jax.jit(jax.vmap(jax.vmap(solve, (None, 0)), (0, None)))
    p = mdp.matrix.toarray().reshape(states, actions, states)
    matrices = np.eye(states) - np.einsum("bas,sat->bst", weights, p) + 0.999 / states
    expected = np.linalg.solve(matrices.mT if transposed else matrices, right.T).mT
    assert_allclose(both(weights, right), expected, atol=1e-11 * np.abs(expected).max())
    exported = jax.export.export(both)(weights, right)
    assert_allclose(exported.call(weights, right), expected, atol=1e-9 * np.abs(expected).max())


@pytest.mark.parametrize("size", [1, 7, 41])
def test_dense_systems_against_numpy(size):
    rng = np.random.default_rng(size)
    matrices, b = rng.normal(size=(2, size, size)), jnp.asarray(rng.normal(size=size))
    matrices[:, 0, 0] = size == 1  # So that the first step must pivot.
    for transposed in (False, True):
        found = jax.vmap(linear.solve_dense, (0, None, None))(matrices, b, transposed)
        expected = np.linalg.solve(matrices.mT if transposed else matrices, np.asarray(b))
        assert_allclose(found, expected, atol=1e-11)
    assert not np.isfinite(linear.solve_dense(jnp.zeros((size, size)), b, False)).any()


def test_the_order_puts_a_hub_last_and_gives_up_on_a_random_graph():
    mdp = with_resets(20_000)
    position, sweeps = narrow_order(mdp.matrix)
    assert sorted(position) == list(range(20_000))
    assert position[mdp.matrix[[1]].indices[0]] == 19_999
    assert sweeps < 5
    rows = np.arange(12_000)
    targets = np.random.default_rng(0).integers(0, 3000, len(rows))
    assert narrow_order(sparse.csr_array((np.ones(len(rows)), (rows, targets)))) is None


@pytest.mark.parametrize("backup", ["max", "soft", "boltzmann"])
def test_a_large_world_is_factorised_and_its_q_solves_the_bellman_equation(backup):
    mdp = with_resets(601)
    reward = np.random.default_rng(0).normal(size=mdp.available.shape)
    agent = Agent(D.Exponential(0.999), backup=backup)
    solve = jax.jit(lambda reward: irlnx.q_values(mdp, reward, agent))
    assert "@irlnx_solve_sparse" in solve.lower(reward).as_text()
    q = np.asarray(solve(reward))
    policy, bonus = Oracle(mdp, reward, None, backup).play(q)
    later = mdp.matrix @ ((policy * q).sum(1) + bonus)
    assert_allclose(q, reward + 0.999 * later.reshape(q.shape), atol=1e-9)


def test_a_world_that_is_an_argument_to_jit_borrows_no_other_worlds_order():
    mdp, agent = with_resets(601), Agent(D.Exponential(0.9), backup="soft")
    solve = jax.jit(lambda mdp, reward: irlnx.q_values(mdp, reward, agent))
    assert "@irlnx_solve_sparse" not in solve.lower(mdp, np.zeros(mdp.available.shape)).as_text()


def test_policy_iteration_gets_along_a_chain_in_which_each_step_changes_one_state():
    """Going on pays only from the last state, so that news must travel the whole length."""
    states = 3000
    targets = np.stack([np.arange(states), np.minimum(np.arange(states) + 1, states - 1)], 1)
    matrix = sparse.csr_array((np.ones(2 * states), (np.arange(2 * states), targets.ravel())))
    reward = np.zeros((states, 2))
    reward[:, 1], reward[-1] = -1e-6, 1
    q = irlnx.q_values(irlnx.MDP.from_sparse(matrix), reward, Agent(D.Exponential(0.999)))
    assert np.all(q[:-1, 1] > q[:-1, 0])
    assert_allclose(q[0, 1], 1000 * 0.999 ** (states - 1), rtol=1e-4)


def test_an_undiscounted_soft_agent_against_the_recursive_logits_linear_system():
    """With no slips, exp V solves a linear system. The Hessian is checked against its solutions."""
    mdp = irlnx.envs.gridworld(["." * 24] * 23 + ["." * 23 + "G"], terminal="G").mdp
    cost = 2 + np.random.default_rng(0).random(mdp.available.shape)

    def in_scipy(weight):
        odds = sparse.diags_array(np.exp(weight * cost).ravel()) @ mdp.matrix
        moves = sparse.kron(sparse.eye_array(mdp.n_states), np.ones((1, 4))) @ odds
        system = sparse.csc_array(sparse.eye_array(mdp.n_states) - moves)
        return np.log(spsolve(system, mdp.terminal.astype(float))[0])

    def value(weight):
        q = irlnx.q_values(mdp, weight * cost, Agent(D.Exponential(1.0), backup="soft"))
        return jax.nn.logsumexp(q[0])

    second_order = jax.jit(lambda x: jax.jvp(jax.value_and_grad(value), (x,), (1.0,)))
    (found, slope), (_, bend) = second_order(-1.0)
    low, middle, high = map(in_scipy, (-1.001, -1.0, -0.999))
    assert_allclose(found, middle, rtol=1e-9)
    assert_allclose(slope, (high - low) / 2e-3, rtol=1e-6)
    assert_allclose(bend, (high - 2 * middle + low) / 1e-6, rtol=1e-4)
