"""Batches, JAX's transformations, dtypes, extremes, and solves that fail."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import irlnx
from irlnx import Agent, InputError, envs
from irlnx import discounts as D
from irlnx.kernels import scan
from tests.small_worlds import BACKUPS, STANCES, grid, world


@pytest.mark.parametrize(
    ("stance", "time"),
    [
        ("resolute", "acyclic"),
        ("naive", "horizon"),
        ("naive", "endless"),
        ("sophisticated", "endless"),
    ],
)
def test_batch_axes_broadcast_and_lead(x64, stance, time):
    mdp, reward = world(time)
    rewards = np.stack([reward, -reward])[:, None, None]
    bias, beta = np.array([0.3, 0.6, 0.9]), np.array([0.5, 2.0])
    batch = Agent(D.QuasiHyperbolic(bias[:, None], 0.8), stance, beta, "soft")
    solution = irlnx.solve(mdp, rewards, batch)
    assert solution.converged.shape == (2, 3, 2)
    for i, j, k in [(0, 0, 0), (1, 2, 0), (0, 1, 1)]:
        one = Agent(D.QuasiHyperbolic(bias[j], 0.8), stance, beta[k], "soft")
        assert_allclose(solution.policy[i, j, k], irlnx.solve(mdp, rewards[i, 0, 0], one).policy)


def test_a_batch_of_vectors():
    mdp, reward = world("acyclic")
    weights = np.array([[1, 0.5, 0.2], [1, 0, 1]])
    q = irlnx.q_values(mdp, reward, Agent(D.Vector(weights)))
    assert_allclose(q[1], irlnx.q_values(mdp, reward, Agent(D.Vector(weights[1]))), rtol=1e-6)


@pytest.mark.parametrize(
    ("time", "backup"), [("horizon", "max"), ("endless", "soft"), ("grid", "boltzmann")]
)
def test_transformations(x64, time, backup):
    mdp, reward = (
        world(time) if time != "grid" else (grid(horizon=3).mdp, np.asarray(grid().reward))
    )

    def agent_at(x):
        return Agent(D.QuasiHyperbolic(x[1], 0.8), "naive", x[2], backup)

    x = jnp.array([1.0, 0.6, 1.5])
    demos = irlnx.simulate(0, mdp, reward, agent_at(x), 50, steps=3)

    @jax.jit
    @chex.assert_max_traces(n=1)
    def score(x, mdp=mdp, demos=demos):
        return irlnx.log_likelihood(mdp, x[0] * reward, agent_at(x), demos)

    chex.clear_trace_counter()
    eager = irlnx.log_likelihood(mdp, reward, agent_at(x), demos)
    assert_allclose(score(x, mdp, demos), eager)
    steps = 1e-5 * np.eye(3)
    slope = jax.jit(jax.vmap(jax.grad(score), (0, None, None)))
    differences = (slope(x + steps, mdp, demos) - slope(x - steps, mdp, demos)) / 2e-5
    assert_allclose(jax.hessian(score)(x, mdp, demos), differences, rtol=1e-6, atol=1e-7)
    forward = jax.jvp(lambda x: score(x, mdp, demos), (x,), (jnp.ones(3),))[1]
    assert_allclose(forward, slope(x + 0 * steps, mdp, demos)[0].sum())


def test_worlds_of_one_shape_share_compiled_code():
    chex.clear_trace_counter()
    solve = jax.jit(chex.assert_max_traces(irlnx.q_values, n=1))
    for seed in range(3):
        task = envs.random_acyclic(seed, successors=1)
        agent = Agent(D.Hyperbolic(1.0 + seed))
        assert_allclose(
            solve(task.mdp, task.reward, agent), irlnx.q_values(task.mdp, task.reward, agent)
        )


def test_the_reward_decides_the_dtype(x64):
    mdp, reward = world("endless")
    for dtype in (np.float32, np.float64):
        solution = irlnx.solve(mdp, reward.astype(dtype), Agent(D.Exponential(0.9), backup="soft"))
        assert solution.q.dtype == solution.policy.dtype == solution.residual.dtype == dtype


def test_a_world_built_outside_x64_loses_nothing():
    mdp = irlnx.MDP.from_dense([[[1 / 3, 2 / 3]], [[0, 0]]], terminal=[1])
    agent = Agent(D.Exponential(0.9))
    irlnx.q_values(mdp, np.ones((2, 1)), agent)
    with jax.enable_x64(True):
        assert_allclose(irlnx.q_values(mdp, np.ones((2, 1)), agent)[0], 1 / 0.7, rtol=1e-15)


def test_terminal_states_and_unavailable_actions():
    mdp, reward = world("horizon")
    reward = np.where(mdp.available, reward, np.nan)
    agent = Agent(D.Hyperbolic(1.0), backup="boltzmann")
    solution = irlnx.solve(mdp, reward, agent)
    closed = ~mdp.available & ~mdp.terminal[:, None]
    assert np.all(solution.q[:, closed] == -np.inf) and np.all(solution.policy[:, closed] == 0)
    assert np.all(solution.q[:, mdp.terminal] == 0)
    assert_allclose(solution.policy.sum(-1), 1, rtol=1e-6)
    gradient = jax.grad(lambda r: (irlnx.policy(mdp, r, agent) ** 2).sum())(reward)
    assert np.isfinite(gradient).all() and not gradient[~mdp.available].any()


@pytest.mark.parametrize(
    ("stance", "backup", "discount"),
    [
        ("resolute", "soft", D.Exponential(0.5)),
        ("resolute", "boltzmann", D.GeneralizedHyperbolic(0.01, 200.0)),
        ("naive", "max", D.QuasiHyperbolic(0.5, 0.9)),
        ("sophisticated", "soft", D.Hyperbolic(1.0)),
    ],
)
def test_extremes_stay_finite(stance, backup, discount):
    task = envs.random_cyclic(0, states=3, actions=2, horizon=5000)
    demos = irlnx.Demonstrations.from_counts(np.ones((5000, 3, 2)), task.mdp)
    value, gradients = jax.value_and_grad(irlnx.log_likelihood, (1, 2))(
        task.mdp, 1e4 * task.reward, Agent(discount, stance, 1e3, backup), demos
    )
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((value, gradients)))


def test_a_resolute_agent_outlives_underflow():
    task = envs.random_cyclic(0, horizon=400)
    q = irlnx.q_values(task.mdp, task.reward, Agent(D.Exponential(0.5), "resolute"))
    assert_allclose(q[300], q[0], rtol=1e-5)


def test_float32_choices_ignore_a_large_common_level():
    task, agent = envs.random_cyclic(0, states=6), Agent(D.Exponential(0.9999))
    single = irlnx.solve(task.mdp, task.reward + 100, agent)
    with jax.enable_x64(True):
        double = jax.device_get(irlnx.solve(task.mdp, task.reward, agent))
    assert_allclose(single.policy, double.policy, atol=1e-4)
    assert_allclose(single.greedy, double.greedy)
    assert_allclose(single.q, double.q + 1e6, rtol=1e-3)


def test_an_own_discount_that_underflows():
    class Plain(D.Discount):
        def weight(self, t):
            return 0.1**t

    class Logged(D.Discount):
        def log_weight(self, t):
            return t * np.log(0.1)

    task = envs.random_cyclic(0, horizon=60)
    q = irlnx.q_values(task.mdp, task.reward, Agent(Logged(), "resolute"))
    assert_allclose(q[50], q[0], rtol=1e-3)
    with pytest.raises(InputError, match=r"underflows at t = 16.*log_weight"):
        irlnx.q_values(task.mdp, task.reward, Agent(Plain(), "resolute"))


def test_a_steep_equilibrium_converges_in_float32():
    agent = Agent(D.QuasiHyperbolic(0.5, 0.95), backup="soft", beta=1e3)
    for task in (envs.random_cyclic(seed, successors=1) for seed in range(20)):
        assert irlnx.solve(task.mdp, task.reward, agent).converged


def test_gradients_at_the_edge_of_a_range(x64):
    mdp, reward = world("endless")

    def total(discount):
        return irlnx.q_values(mdp, reward, Agent(discount, "naive"))[mdp.available].sum()

    for make in (D.Exponential, lambda x: D.Vector([1.0, x, 0.5])):
        one_sided = (total(make(1e-8)) - total(make(0.0))) / 1e-8
        assert_allclose(jax.grad(lambda x, make=make: total(make(x)))(0.0), one_sided, rtol=1e-5)


def test_checkpointing_changes_nothing(x64, monkeypatch):
    task = envs.random_cyclic(0, horizon=11)

    def both():
        jax.clear_caches()
        return jax.value_and_grad(
            lambda r: jnp.sin(
                irlnx.q_values(task.mdp, r, Agent(D.Hyperbolic(1.0), "resolute"))
            ).sum()
        )(task.reward)

    plain = both()
    monkeypatch.setattr(scan, "BUDGET", 0)
    chex.assert_trees_all_close(both(), plain, rtol=1e-12)


def test_ties_survive_rounding():
    """0.1 + 0.2 - 0.3 is not 0 in floating point, but the two ways are equally good."""
    p = np.zeros((4, 2, 4))
    p[0, 0, 1] = p[1, :, 2] = p[0, 1, 3] = p[2, :, 3] = 1
    mdp = irlnx.MDP.from_dense(p, terminal=[3])
    reward = np.array([[-0.3, 0], [0.1, 0.1], [0.2, 0.2], [0, 0]])
    with jax.enable_x64(True):
        solution = irlnx.solve(mdp, reward, Agent(D.Bounded(5)))
    assert solution.q[0, 0].item() != 0
    assert solution.greedy[0].tolist() == [0.5, 0.5]


@given(st.integers(0, 1000), st.sampled_from(STANCES), st.sampled_from(BACKUPS), st.floats(0.1, 10))
def test_choices_depend_on_beta_times_reward(seed, stance, backup, scale):
    mdp, reward = world("horizon", seed)
    with jax.enable_x64(True):
        scaled = irlnx.solve(mdp, scale * reward, Agent(D.Hyperbolic(1.0), stance, 1.0, backup))
        sharper = irlnx.solve(mdp, reward, Agent(D.Hyperbolic(1.0), stance, scale, backup))
        assert_allclose(scaled.policy, sharper.policy, atol=1e-10)


@pytest.mark.parametrize(
    "discount", [D.Hyperbolic(1.0), D.Exponential(1.0), D.GeneralizedHyperbolic(1, 1)]
)
def test_a_divergent_value_is_refused(discount):
    mdp, reward = world("endless")
    with pytest.raises(InputError, match=r"diverges.*from state 0 some policy never ends"):
        irlnx.q_values(mdp, reward, Agent(discount))


def test_failure_under_jit_is_flagged():
    mdp, reward = world("endless")
    agent = Agent(D.Exponential(np.array([0.9, 1.0])))
    assert jax.jit(irlnx.solve)(mdp, reward, agent).converged.tolist() == [True, False]
    q = jax.jit(irlnx.q_values)(mdp, reward, agent)
    assert not np.isnan(q[0]).any() and np.isnan(q[1]).all()


def test_a_limit_that_has_not_settled_raises(x64):
    mdp = irlnx.MDP.from_dense([[[1 - 1e-5, 1e-5]], [[0, 0]]], terminal=[1])
    with pytest.raises(irlnx.ConvergenceError, match="did not converge"):
        irlnx.q_values(mdp, np.ones((2, 1)), Agent(D.Hyperbolic(1.0), "naive"))


def test_bad_arguments_are_named():
    gym, agent = envs.gym(), Agent(D.Exponential(1.0))
    reward = gym.reward.copy()
    reward[1, 1] = np.nan
    with pytest.raises(InputError, match="state 's1', action 'exercise' is not finite"):
        irlnx.q_values(gym.mdp, reward, agent)
    with pytest.raises(irlnx.ConvergenceError, match="overflows float32"):
        irlnx.q_values(gym.mdp, np.full((4, 4), 3e38), agent)
    with pytest.raises(InputError, match="state_reward"):
        irlnx.q_values(gym.mdp, np.ones(4), agent)
    with pytest.raises(InputError, match="do not broadcast"):
        irlnx.q_values(gym.mdp, np.ones((3, 4, 4)), agent.replace(beta=[1, 2]))
    with pytest.raises(InputError, match="steps="):
        irlnx.q_values(*world("endless"), Agent(D.Exponential(0.9), "resolute"))
