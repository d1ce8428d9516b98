"""A new objective or expectation needs no change elsewhere, and compiled code is shared."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, sparse, special, stats

import irlnx
from irlnx import Agent, aggregators, compiling, envs, rewards
from irlnx import discounts as D
from irlnx.estimation import profiles
from irlnx.estimation.fitted import Fitted
from irlnx.estimation.maximum import estimate
from irlnx.estimation.optimise import lbfgs, multistart, pool
from irlnx.kernels.actions import stack
from irlnx.kernels.operators.expectation import Expectation
from irlnx.kernels.status import Cause
from irlnx.likelihood.objective import Objective
from irlnx.likelihood.options import Settings
from irlnx.likelihood.parameters import ParameterSpace
from irlnx.planning.running import prepare
from irlnx.planning.select import select_solver
from irlnx.progress import Progress
from tests.small_worlds import world

RNG = np.random.default_rng(0)
X = np.column_stack([np.ones(300), RNG.normal(size=300)])
Y = RNG.poisson(np.exp(X @ [0.5, -0.7])).astype(float)
QUIET = Progress(False)


class Poisson(Objective):
    """A regression that has nothing to do with worlds or agents."""

    x: np.ndarray
    y: np.ndarray

    def log_probabilities(self, params):
        return jax.scipy.stats.poisson.logpmf(self.y, jnp.exp(self.x @ params))


POISSON = Poisson(ParameterSpace.of({"b": rewards.Unknown(np.zeros(2))}, {}), np.ones(300), X, Y)


def test_an_objective_of_ones_own_gets_estimates_errors_and_intervals(x64):
    settings = Settings.of()
    (found,) = estimate([POISSON], settings, QUIET)
    best = optimize.root(lambda b: X.T @ (Y - np.exp(X @ b)), [0, 0]).x
    rate = np.exp(X @ best)
    assert found.converged and found.rank == 2
    assert_allclose(found.params, best, atol=1e-7)
    assert_allclose(found.covariance, np.linalg.inv(X.T * rate @ X), rtol=1e-6)
    subjects = sparse.csr_array((np.ones(300), (np.arange(300) // 10, np.arange(300))))
    by_subject = stats.poisson.logpmf(Y, rate).reshape(30, 10).sum(1)
    assert_allclose(POISSON.by_unit(found.params, subjects), by_subject, rtol=1e-6)
    fitted = Fitted(POISSON, settings, found)
    ends = np.concatenate(profiles.accepted([(fitted, np.arange(2))], 0.95, QUIET)[0])
    assert_allclose(ends, fitted.wald(0.95), atol=0.01)


def test_host_and_device_take_the_same_steps(x64, monkeypatch):
    objectives = [POISSON.with_counts(x) for x in RNG.poisson(1.0, (20, 300)).astype(float)]
    settings, ends = Settings.of(max_steps=5), []
    for most in (10**6, 0):
        monkeypatch.setattr(pool, "_HOST_MEMBERS", most)
        ends.append(multistart.minimise(objectives, np.zeros((20, 2)), settings, QUIET).best)
    assert (ends[0].steps == 5).all() and np.ptp(ends[0].position[:, 0]) > 0.01
    assert_allclose(ends[0].position, ends[1].position, rtol=1e-9)


@given(st.integers(0, 10**6), st.integers(1, 30), st.integers(0, 25))
def test_the_lbfgs_direction_is_the_bfgs_update_of_the_remembered_pairs(seed, size, count):
    rng = np.random.default_rng(seed)
    steps = rng.normal(size=(count, size))
    pairs = list(zip(steps, steps * rng.uniform(0.5, 5, (count, size)), strict=True))
    gradient = 3 * rng.normal(size=size)
    history, inverse = lbfgs.empty(gradient), np.eye(size) / max(np.linalg.norm(gradient), 1)
    for s, y in pairs:
        history, inverse = lbfgs.remember(history, s, y), np.eye(size) * (s @ y) / (y @ y)
    for s, y in pairs[-len(history.steps) :]:
        v = np.eye(size) - np.outer(y, s) / (s @ y)
        inverse = v.T @ inverse @ v + np.outer(s, s) / (s @ y)
    assert_allclose(lbfgs.newton_step(history, gradient), inverse @ gradient, atol=1e-9)


class Entropic(Expectation):
    """The certainty equivalent -log E[exp(-v)]."""

    transitions: np.ndarray

    def expect(self, values):
        return tuple(-jnp.log(jnp.einsum("sat,t...->as...", self.transitions, jnp.exp(-values))))


@pytest.mark.parametrize("layered", [False, True])
def test_a_solver_takes_an_expectation_that_is_not_linear(x64, layered):
    """Neither padding nor layers may put the world's own expectation back."""
    mdp = envs.random_acyclic(0, depth=10 if layered else 4, width=40 if layered else 3).mdp
    assert (mdp._dynamics.expectation.layers is not None) == layered
    p = mdp.matrix.toarray().reshape(*mdp.available.shape, -1)
    p[-1, :, -1] = 1
    reward, agent = RNG.normal(size=mdp.available.shape), Agent(D.Exponential(0.9), backup="soft")
    solver = select_solver(mdp, agent, np.dtype(float))
    solver = solver._with(world=solver.world._with(expectation=Entropic(p))).padded()
    found, _ = solver.solve(jnp.asarray(reward), agent, lambda now: stack(now.full_q(), 1))
    value = np.zeros(mdp.n_states)
    for _ in range(mdp.depth):
        q = reward - np.log(p @ np.exp(-0.9 * value))
        value = special.logsumexp(q, 1) * ~mdp.terminal
    assert_allclose(found[:-1], q[:-1])


def test_the_status_names_each_members_cause():
    mdp, reward = world("endless")
    agent = Agent(D.Exponential(0.9))
    solver = select_solver(mdp, agent, np.dtype(np.float32))
    batch = jnp.asarray(np.stack([reward, reward, np.full_like(reward, 3e38)]))
    agent = agent._with_params({"gamma": np.array([0.9, 1.0, 0.9])})
    _, status = solver.solve(batch, agent, lambda _: None)
    assert status.cause.tolist() == [Cause.NONE, Cause.DIVERGES, Cause.OVERFLOW]


def test_one_program_at_temperature_zero_is_the_exact_solver(x64):
    mdp, reward = world("acyclic")
    agent = Agent(D.Hyperbolic(1.0))
    solver = select_solver(mdp, agent, np.dtype(float)).for_small_job()

    def q(solver):
        return solver.solve(jnp.asarray(reward), agent, lambda now: stack(now.full_q()))[0]

    assert solver.exact_at_zero
    assert_allclose(q(solver.smoothed(0.0)), q(solver), rtol=1e-14)
    assert not np.allclose(q(solver.smoothed(1.0)), q(solver), rtol=1e-2)


@pytest.mark.parametrize(
    ("time", "agent"),
    [
        ("acyclic", Agent(D.Hyperbolic(1.0))),
        ("horizon", Agent(D.Hyperbolic(1.0), "naive", backup="soft")),
        ("endless", Agent(D.QuasiHyperbolic(0.5, 0.8), backup="boltzmann")),
        ("horizon", Agent(aggregators.Max() - aggregators.Mean(), backup="boltzmann")),
    ],
    ids=["acyclic", "offsets", "equilibrium", "statistic"],
)
def test_small_and_large_jobs_give_one_answer(x64, monkeypatch, time, agent):
    mdp, reward = world(time)

    def answer():
        assert prepare(mdp, reward, agent)[0].world.expectation.stacks == (compiling.SMALL > 0)
        return jax.value_and_grad(lambda r: (irlnx.policy(mdp, r, agent) ** 2).sum())(reward)

    small = answer()
    monkeypatch.setattr(compiling, "SMALL", 0)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-11), small, answer())


def test_other_names_labels_and_a_similar_size_compile_nothing():
    agent = Agent(D.Hyperbolic(1.0))

    def prepared(width, names, prefix):
        task = envs.random_acyclic(width, depth=2, width=width)
        labels = [f"{prefix}{i}" for i in range(task.mdp.n_states)]
        mdp = irlnx.MDP.from_sparse(task.mdp.matrix, task.mdp.terminal, states=labels)
        counts = RNG.integers(1, 50, (1, *mdp.available.shape)) * mdp.available
        return (
            mdp,
            irlnx.Demonstrations.from_counts(counts, mdp),
            rewards.Linear(task.features, names),
        )

    first, second = prepared(4, ["a", "b", "c"], "x"), prepared(7, ["tea", "cake", "walk"], "y")
    irlnx.fit(*first, agent, learn="k")
    compiled = compiling._kept.cache_info().misses
    result = irlnx.fit(*second, agent.replace(beta=2.0), learn="k")
    assert compiling._kept.cache_info().misses == compiled
    with jax.enable_x64(True):
        unpadded = irlnx.log_likelihood(result.mdp, result.reward, result.agent, result.demos)
    assert_allclose(result.log_likelihood, unpadded)


def test_a_program_that_is_dropped_from_the_cache_is_freed():
    def program(size):
        leaves, structure = jax.tree.flatten((np.zeros(size, np.float32),))
        return compiling.program(jnp.sin, structure, leaves, 1), leaves

    first, leaves = program(1)
    assert first(*leaves) == 0
    first = weakref.ref(first)
    for size in range(2, compiling.KEPT + 2):
        program(size)
    gc.collect()
    assert first() is None


def test_a_live_progress_bar_keeps_text_as_text(monkeypatch, capsys):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True, raising=False)
    with Progress(True) as report:
        report("[bold]naive[/]: 1 of 2 done", 0.5)
    shown = capsys.readouterr().err
    assert "[bold]naive[/]: 1 of 2 done" in shown and "━" in shown and "\n" not in shown
