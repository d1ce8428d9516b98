"""Every stance, backup and kind of time against brute force, and gradients against differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import irlnx
from irlnx import Agent, envs
from irlnx import discounts as D
from irlnx.planning.select import select_solver
from irlnx.planning.solvers.backward import Replanning
from tests.oracle import Oracle
from tests.small_worlds import BACKUPS, STANCES, grid, skewed, world

pytestmark = pytest.mark.usefixtures("x64")

BETA = 1.7
FAR = 160
"""Steps after which nothing matters in the worlds with no horizon."""


def check_against_oracle(mdp, reward, agent, d, solution, atol=1e-9, far=FAR):
    oracle = Oracle(mdp, reward, d, agent.backup, agent.beta)
    q, horizon = np.asarray(solution.q), mdp.horizon
    if agent.stance == "resolute":
        expected = oracle.resolute(horizon or 2 * (mdp.depth or far))[: horizon or mdp.depth or 3]
    elif horizon:
        expected = [getattr(oracle, agent.stance)(horizon - t) for t in range(horizon)]
    elif mdp.depth or agent.stance == "naive":
        expected = getattr(oracle, agent.stance)(mdp.depth or far)
    else:
        # An equilibrium need not be unique, so check that this is one.
        play = oracle.play(q)
        if agent.backup == "max":
            play = np.where(mdp.available, solution.greedy, 0), 0
            assert np.all((q.max(1, keepdims=True) - q)[play[0] > 0] < 1e-8)
        expected = oracle.finish(oracle.q_under([play] * far))
    assert_allclose(q, expected, atol=atol)


def check_gradient(function, point, seed=0):
    """Reverse mode against central differences, along a random direction in each argument."""
    rng = np.random.default_rng(seed)
    gradient = jax.grad(function, range(len(point)))(*point)
    for i, x in enumerate(point):
        step = 1e-6 * rng.normal(size=np.shape(x))
        up, down = (function(*point[:i], x + s, *point[i + 1 :]) for s in (step, -step))
        assert_allclose(np.sum(gradient[i] * step) * 1e6, (up - down) / 2e-6, rtol=2e-5, atol=1e-7)


def probe(q):
    """A scalar that depends on every finite entry."""
    return jnp.sum(jnp.where(jnp.isfinite(q), q, 0) * jnp.cos(jnp.arange(q.size).reshape(q.shape)))


@pytest.mark.parametrize("time", ["acyclic", "horizon", "ending", "endless"])
@pytest.mark.parametrize("backup", BACKUPS)
@pytest.mark.parametrize("stance", STANCES)
def test_every_combination(stance, backup, time):
    mdp, reward = world(time)

    def agent_at(x, beta):
        discount = D.QuasiHyperbolic(x, x + 0.2) if time == "endless" else D.Hyperbolic(x)
        return Agent(discount, stance, beta, backup)

    def d(t):
        return (0.6 * 0.8**t if t else 1) if time == "endless" else 1 / (1 + 0.6 * t)

    agent = agent_at(0.6, BETA)
    check_against_oracle(mdp, reward, agent, d, irlnx.solve(mdp, reward, agent, steps=3))
    check_gradient(
        lambda r, x, beta: probe(irlnx.solve(mdp, r, agent_at(x, beta), steps=3).q),
        (reward, 0.6, BETA),
    )


DISCOUNTS = {
    "exponential": (D.Exponential(0.8), lambda t: 0.8**t),
    "myopic": (D.Exponential(0.0), lambda t: float(t == 0)),
    "quasi": (D.QuasiHyperbolic(0.5, 0.8), lambda t: 0.5 * 0.8**t if t else 1),
    "bounded": (D.Bounded(2), lambda t: float(t <= 2)),
    "revives": (D.Vector([1, 0, 0.7, 0.9]), lambda t: {0: 1, 2: 0.7, 3: 0.9}.get(t, 0)),
    "truncated": (
        D.GeneralizedHyperbolic(2.0, 0.5).truncated(2),
        lambda t: (t <= 2) / (1 + 2 * t) ** 0.5,
    ),
}


@pytest.mark.parametrize("name", DISCOUNTS)
@pytest.mark.parametrize("stance", STANCES)
def test_every_discount(stance, name):
    discount, d = DISCOUNTS[name]
    # A Latin square, so that each pair of axes is covered without compiling every combination.
    turn = STANCES.index(stance) + list(DISCOUNTS).index(name)
    for i, time in enumerate(["acyclic", "horizon", "endless"]):
        mdp, reward = world(time, seed=1)
        agent = Agent(discount, stance, BETA, BACKUPS[(turn + i) % 3])
        check_against_oracle(mdp, reward, agent, d, irlnx.solve(mdp, reward, agent, steps=3))


def test_a_plan_is_the_best_of_all_plans():
    task = envs.random_cyclic(3, states=3, actions=2, horizon=4)
    best = Oracle(task.mdp, task.reward, lambda t: 1 / (1 + t)).best_of_all_plans(4)
    for stance in ("resolute", "naive"):
        q = irlnx.q_values(task.mdp, task.reward, Agent(D.Hyperbolic(1.0), stance))
        assert_allclose(q[0], best, atol=1e-12)


@pytest.mark.parametrize("backup", BACKUPS)
def test_stances_agree_under_exponential_discounting(backup):
    """As a `Vector`, so that each stance runs its own kernel."""
    mdp, reward = world("horizon")
    expected = irlnx.q_values(mdp, reward, Agent(D.Exponential(0.7), backup=backup))
    for stance in STANCES:
        agent = Agent(D.Vector(0.7 ** np.arange(5)), stance, backup=backup)
        assert_allclose(irlnx.q_values(mdp, reward, agent), expected, atol=1e-12)


@pytest.mark.parametrize("stance", ["naive", "sophisticated"])
def test_a_slowly_summable_discount_in_a_world_that_never_ends(stance):
    mdp, reward = world("endless")
    agent = Agent(D.GeneralizedHyperbolic(1.0, 3.0), stance, backup="soft")
    solution = irlnx.solve(mdp, reward, agent)
    check_against_oracle(mdp, reward, agent, lambda t: (1 + t) ** -3.0, solution, 1e-6, far=2000)


def test_a_fitted_tail_has_the_right_sum():
    loop = irlnx.MDP.from_dense([[[1.0]]])
    q = irlnx.q_values(loop, np.ones((1, 1)), Agent(D.GeneralizedHyperbolic(1.0, 2.0), "naive"))
    assert_allclose(q, np.pi**2 / 6, rtol=1e-10)


def test_gradient_through_a_mixed_equilibrium():
    agent, mixed = Agent(D.QuasiHyperbolic(0.4, 0.8)), 0
    for seed in range(40):
        task = envs.random_cyclic(seed, states=6, successors=1)
        solution = irlnx.solve(task.mdp, task.reward, agent)
        check_against_oracle(
            task.mdp, task.reward, agent, lambda t: 0.4 * 0.8**t if t else 1, solution
        )
        if np.any((solution.greedy > 0.01) & (solution.greedy < 0.99)):
            mixed += 1
            check_gradient(lambda r, t=task: probe(irlnx.solve(t.mdp, r, agent).q), (task.reward,))
    assert mixed >= 2


@pytest.mark.parametrize(
    ("kind", "stance", "backup"),
    [
        ("grid", "naive", "max"),
        ("grid", "naive", "boltzmann"),
        ("grid", "naive", "soft"),
        ("grid", "sophisticated", "soft"),
        ("maze", "naive", "max"),
        ("skewed", "naive", "max"),
        ("skewed", "sophisticated", "boltzmann"),
        ("many actions", "naive", "max"),
    ],
)
@pytest.mark.usefixtures("in_jax")
def test_sparse_storage(kind, stance, backup):
    if kind in ("grid", "maze"):
        maze = envs.gridworld(
            [("." * i + "#").ljust(12, ".") for i in range(12)] + [".#" * 6], slip=0.2
        )
        mdp = (grid(terminal="G") if kind == "grid" else maze).mdp.with_horizon(4)
        reward = np.random.default_rng(0).normal(size=mdp.available.shape)
    else:
        mdp, reward = skewed(actions=20 if kind == "many actions" else 3)
    assert mdp._dynamics.expectation.moves[0].dense is None
    agent = Agent(D.Hyperbolic(0.6), stance, BETA, backup)
    solution = irlnx.solve(mdp, reward, agent)
    check_against_oracle(mdp, reward, agent, lambda t: 1 / (1 + 0.6 * t), solution)
    check_gradient(
        lambda r, k, beta: probe(
            irlnx.solve(mdp, r, Agent(D.Hyperbolic(k), stance, beta, backup)).q
        ),
        (reward, 0.6, BETA),
    )


@pytest.mark.parametrize(("side", "backup"), [(9, "max"), (24, "soft")])
def test_gamma_near_one_takes_few_steps(side, backup):
    """The larger grid is past the size at which linear systems are factorised."""
    task, gamma = grid(side), 0.9999
    agent, reward = Agent(D.Exponential(gamma), backup=backup), np.asarray(task.reward)
    solution = irlnx.solve(task.mdp, reward, agent)
    oracle = Oracle(task.mdp, reward, None, backup)
    policy, bonus = oracle.play(np.asarray(solution.q))
    moves = np.einsum("sa,sat->st", policy, oracle.p)
    value = np.linalg.solve(np.eye(len(moves)) - gamma * moves, (policy * reward).sum(1) + bonus)
    assert_allclose(solution.q, reward + gamma * oracle.p @ value, rtol=1e-9)
    assert solution.steps < 40
    gradient = jax.grad(lambda r: irlnx.solve(task.mdp, r, agent).q[0, 0])(reward)
    assert_allclose(gradient.sum(), 1 / (1 - gamma), rtol=1e-8)


def test_present_value_reading():
    mdp, reward = world("horizon")
    agent = Agent(D.Hyperbolic(1.0), "resolute", backup="soft")
    expected = irlnx.q_values(mdp, reward, agent) / (1 + np.arange(5))[:, None, None]
    assert_allclose(irlnx.q_values(mdp, reward, agent.replace(rescale=False)), expected)


@pytest.mark.parametrize("horizon", [3, 4, 7])
@pytest.mark.usefixtures("in_jax")
def test_a_naive_agents_plans_share_lanes(horizon):
    mdp, reward = skewed(70, horizon=horizon)
    agent = Agent(D.Hyperbolic(np.array([0.3, 2.0])), "naive", BETA, "soft")
    assert isinstance(select_solver(mdp, agent, np.dtype(float)), Replanning)
    for k, q in zip([0.3, 2.0], irlnx.q_values(mdp, reward, agent), strict=True):
        oracle = Oracle(mdp, reward, lambda t, k=k: 1 / (1 + k * t), "soft", BETA)
        assert_allclose(q, [oracle.naive(horizon - t) for t in range(horizon)], atol=1e-9)
