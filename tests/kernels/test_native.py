"""The compiled kernels against the JAX kernels, the oracle and finite differences.

Other test files reach the compiled kernels too, through the public functions.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from scipy import sparse

import irlnx
from irlnx import Agent, aggregators
from irlnx import discounts as D
from irlnx.kernels.native import library
from irlnx.planning.likelihood import total_log_probability
from irlnx.planning.running import prepare
from tests.conftest import jax_kernels
from tests.oracle import Oracle
from tests.small_worlds import BACKUPS, STANCES, grid, skewed

pytestmark = pytest.mark.skipif(not library.is_used(), reason="needs the compiled kernels")


def awkward(seed, states, actions, horizon=None):
    """A world with terminal states, unavailable actions, twin actions and rows of any width.

    It is acyclic if it has no horizon. The second result is a reward under which the twins tie.
    """
    rng = np.random.default_rng(seed)
    level = rng.integers(0, 5, states)
    level[:5] = np.arange(5)
    p = np.zeros((states, actions, states))
    for s, a in np.ndindex(states, actions):
        later = np.flatnonzero(level < max(level[s], 1)) if horizon is None else np.arange(states)
        targets = rng.choice(later, rng.integers(1, 4))
        p[s, a, targets] = 0.1 + rng.random(len(targets))
    reward = rng.normal(size=(states, actions))
    twins = rng.random(states) < 0.3
    p[twins, -1], reward[twins, -1] = p[twins, 0], reward[twins, 0]
    available = rng.random((states, actions)) < 0.8
    available[np.arange(states), rng.integers(0, actions, states)] = True
    matrix = sparse.csr_array((p / p.sum(2, keepdims=True)).reshape(-1, states))
    return irlnx.MDP.from_sparse(matrix, level == 0, available, horizon=horizon), reward


def likelihood_of(mdp, reward, agent, temperature=None, seed=0):
    """Return the likelihood of random counts and Q as functions of one vector, and its value."""
    solver, _ = prepare(mdp, reward, agent)
    if temperature is not None:
        solver = solver.smoothed(np.asarray(temperature, reward.dtype))
    shape = (solver.times, *mdp.available.T.shape) if solver.times else mdp.available.T.shape
    counts = (np.random.default_rng(seed).poisson(1, shape) * mdp.available.T).astype(reward.dtype)
    params = {name: np.asarray(x, reward.dtype) for name, x in agent.params.items()}
    start, unravel = ravel_pytree((reward, params))

    def log_likelihood(x):
        reward, params = unravel(x)
        return total_log_probability(solver, counts, reward, agent._with_params(params))[0]

    def q(x):
        reward, params = unravel(x)
        found = solver.solve(reward, agent._with_params(params), lambda now: now.full_q())[0]
        found = jnp.stack(found) if isinstance(found, tuple) else jnp.moveaxis(found, -2, 0)
        return jnp.where(jnp.isneginf(found), 0, found)

    return log_likelihood, q, start


def calls_cpp(function, *arguments):
    return "@irlnx_induct" in jax.jit(function).lower(*arguments).as_text()


BIASED = D.QuasiHyperbolic(0.6, 0.9)
REVIVING = D.Vector([1, 0.7, 0, 0.4, 0.2])
CASES = {
    # An agent, a temperature, and the world's states, actions and horizon.
    "exponential": (Agent(D.Exponential(0.9), beta=1.3, backup="soft"), None, (83, 3, 6)),
    "resolute": (Agent(D.Hyperbolic(0.7), "resolute", lapse=0.1), None, (17, 5, None)),
    "present value": (
        Agent(REVIVING, "resolute", backup="boltzmann", rescale=False),
        None,
        (9, 2, 7),
    ),
    "naive": (Agent(D.Hyperbolic(0.7), "naive", beta=0.6), 0.3, (21, 4, 7)),
    "naive with a gap": (Agent(REVIVING, "naive", backup="soft"), None, (7, 3, 9)),
    "naive in layers": (Agent(BIASED, "naive", backup="boltzmann"), None, (131, 2, None)),
    "sophisticated": (Agent(D.Rachlin(0.5, 0.8), backup="soft", lapse=0.05), None, (33, 9, None)),
    "exponentials": (Agent(D.Hyperbolic(0.7), backup="boltzmann"), 0.0, (5, 2, 120)),
    "frozen": (Agent(BIASED), 0.0, (15, 3, 5)),
    "partly naive": (Agent(D.Hyperbolic(1.0), backup="soft", belief=BIASED), None, (19, 3, 6)),
    "sum": (Agent(aggregators.Sum(0.9), backup="boltzmann"), None, (11, 3, 4)),
    "max": (Agent(aggregators.Max(0.9), beta=2.0), 0.5, (13, 5, None)),
    "min": (Agent(aggregators.Min(0.8), backup="boltzmann"), None, (18, 2, 5)),
    "mean": (Agent(aggregators.Mean(), lapse=0.2), None, (23, 3, 5)),
    "variance": (Agent(aggregators.Variance(), backup="boltzmann"), None, (35, 6, None)),
    "Sharpe": (Agent(aggregators.Sharpe(0.1)), 0.4, (10, 3, 5)),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_against_the_jax_kernels(name, x64):
    agent, temperature, shape = CASES[name]
    mdp, reward = awkward(len(name), *shape)

    def answers(reward, is_compiled):
        log_likelihood, q, x = likelihood_of(mdp, reward, agent, temperature)
        if is_compiled:
            assert calls_cpp(log_likelihood, x)
        return jax.jit(lambda x: (*jax.value_and_grad(log_likelihood)(x), q(x)))(x)

    with jax_kernels():
        expected = answers(reward, False)
    for dtype, tolerance in ((np.float64, 1e-12), (np.float32, 2e-5)):
        for found, wanted in zip(answers(reward.astype(dtype), True), expected, strict=True):
            assert found.dtype == dtype
            assert_allclose(found, wanted, atol=tolerance * np.abs(wanted).max(), rtol=0)


@pytest.mark.parametrize("name", CASES)
def test_tangents_pullbacks_and_second_derivatives_against_differences(name, x64):
    agent, temperature, shape = CASES[name]
    mdp, reward = awkward(len(name), *shape)
    rng = np.random.default_rng(0)
    log_likelihood, q, x = likelihood_of(mdp, reward + rng.random(reward.shape), agent, temperature)
    direction = rng.normal(size=x.shape) * (x != 0) * (x != 1)  # A weight of 0 or 1 is at a kink.

    def both(x):
        gradient = jax.grad(lambda x: jnp.sum(jnp.sin(q(x))))(x)
        return log_likelihood(x), jnp.sum(jnp.sin(q(x))), gradient, jax.grad(log_likelihood)(x)

    with_tangents = jax.jit(lambda x: jax.jvp(both, (x,), (direction,)))
    (_, _, gradient, _), slopes = with_tangents(x)
    up, down = (with_tangents(x + step * direction)[0] for step in (1e-6, -1e-6))
    for slope, high, low in zip(slopes, up, down, strict=True):
        assert_allclose(slope, (high - low) / 2e-6, atol=1e-6 * (1 + np.abs(slope).max()))
    assert_allclose(gradient @ direction, slopes[1], rtol=1e-10)


@pytest.mark.parametrize("seed", range(18))
def test_q_against_the_oracle_in_random_worlds(seed, x64):
    rng = np.random.default_rng(seed)
    stance, backup, horizon = STANCES[seed % 3], BACKUPS[seed // 3 % 3], (None, 6)[seed // 9]
    mdp, reward = awkward(seed, rng.integers(5, 100), rng.integers(1, 7), horizon)
    reward = np.round(reward) if seed % 2 else reward * 10.0 ** rng.integers(-8, 9)
    k, beta = rng.random(2) + 0.2
    oracle = Oracle(mdp, reward, lambda t: 1 / (1 + k * t), backup, beta)
    if stance == "resolute":
        expected = oracle.resolute(horizon or 2 * mdp.depth)[: horizon or mdp.depth]
    elif horizon:
        expected = [getattr(oracle, stance)(horizon - t) for t in range(horizon)]
    else:
        expected = getattr(oracle, stance)(mdp.depth)
    found = irlnx.q_values(mdp, reward, Agent(D.Hyperbolic(k), stance, beta=beta, backup=backup))
    assert_allclose(found, expected, rtol=1e-10, atol=1e-12 * max(np.abs(reward).max(), 1))


@pytest.mark.parametrize("name", ["exponential", "frozen", "mean"])
def test_extreme_rewards_give_the_jax_kernels_answers_and_overflow_gives_nan(name):
    agent, _, shape = CASES[name]
    mdp, reward = awkward(0, *shape)
    reward = reward.astype(np.float32)
    log_likelihood, _, x = likelihood_of(mdp, reward, agent)
    with jax_kernels():
        reference = jax.jit(likelihood_of(mdp, reward, agent)[0])
        reference(x)
    compiled = jax.jit(jax.value_and_grad(log_likelihood))
    is_reward = np.arange(len(x)) < reward.size
    for scale in (1e-35, 1e-3, 1e4, 1e11, 1e16):
        scaled = np.where(is_reward, x * np.float32(scale), x)
        value, gradient = compiled(scaled)
        assert_allclose(value, reference(scaled), rtol=1e-4)
        assert np.isfinite(gradient).all()
    hidden = np.flatnonzero(mdp.available)[-1]
    for bad in (np.nan, np.inf, -np.inf):
        assert np.isnan(compiled(x.at[hidden].set(bad))[0])


@pytest.mark.parametrize(("kind", "temperature"), [(aggregators.Max, 0.3), (aggregators.Min, None)])
def test_infinite_rewards_under_an_extreme_give_the_jax_kernels_answers(kind, temperature, x64):
    mdp, reward = awkward(3, 12, 3, 4)
    agent = Agent(kind(0.9), lapse=0.0)
    log_likelihood, q, x = likelihood_of(mdp, reward, agent, temperature)
    with jax_kernels():
        in_jax = likelihood_of(mdp, reward, agent, temperature)[:2]
    compiled = jax.jit(lambda x: (log_likelihood(x), q(x)))
    reference = jax.jit(lambda x: [function(x) for function in in_jax])
    slope = jax.jit(jax.grad(log_likelihood))
    likelihoods = []
    for value in (-np.inf, np.inf, -1e200):
        for lapse in (0.0, 0.1):
            point = x.at[np.flatnonzero(mdp.available)[[2, -1]]].set(value).at[-1].set(lapse)
            for found, wanted in zip(compiled(point), reference(point), strict=True):
                assert_allclose(found, wanted, rtol=1e-10)
            likelihoods.append(compiled(point)[0])
            assert not lapse or np.isfinite(slope(point)).all()
    assert np.isneginf(likelihoods).any()
    assert np.isfinite(likelihoods[1::2]).all()


@pytest.mark.parametrize("order", ["own", "shuffled"])
def test_many_chunks_with_a_hub_and_a_wide_row(order, x64):
    """Over 1,024 states in a scattered order are reordered. Chunks then exchange messages."""
    if order == "own":
        mdp = grid(19, horizon=5).mdp
        reward = np.random.default_rng(0).normal(size=mdp.available.shape)
    else:
        mdp, reward = skewed(1100, horizon=5)
    agent = Agent(D.Hyperbolic(1.0), backup="soft")

    def answers():
        log_likelihood, q, x = likelihood_of(mdp, reward, agent)
        return jax.jit(lambda x: (jax.grad(log_likelihood)(x), q(x)))(x)

    with jax_kernels():
        expected = answers()
    for found, wanted in zip(answers(), expected, strict=True):
        assert_allclose(found, wanted, atol=1e-10)


def test_a_tape_that_is_too_long_is_recomputed_in_segments(x64):
    """The values at all times take 310 MB, so the gradient keeps only one time in 37."""
    mdp = grid(35, horizon=1300).mdp
    rng = np.random.default_rng(0)
    agent = Agent(D.Vector(1 / np.arange(1, 26)), backup="soft")
    log_likelihood, _, x = likelihood_of(mdp, rng.normal(size=mdp.available.shape), agent)
    direction = rng.normal(size=x.shape) * (x != 1) * 1e-6
    value = jax.jit(log_likelihood)
    slope = jax.jit(jax.grad(log_likelihood))(x) @ direction
    assert_allclose(slope, (value(x + direction) - value(x - direction)) / 2, rtol=1e-6)


def test_nested_vmaps_over_worlds_rewards_and_tangents_equal_a_loop(x64):
    agent = Agent(BIASED, backup="soft")
    mdp, reward = awkward(0, 6, 2, 3)
    rng = np.random.default_rng(0)
    odds = rng.random((2, len(mdp._pair))) + 0.5
    chances = odds / np.array([np.bincount(mdp._pair, row)[mdp._pair] for row in odds])
    rewards = rng.normal(size=(3, *reward.shape))

    def jacobian(chance, reward):
        world = mdp.with_probabilities(chance)
        return jax.jacrev(lambda r: irlnx.policy(world, r, agent)[0, :, 0])(reward)

    found = jax.jit(jax.vmap(jax.vmap(jacobian, (None, 0)), (0, None)))(chances, rewards)
    one = jax.jit(jacobian)
    assert_allclose(found, [[one(p, r) for r in rewards] for p in chances], atol=1e-13)


@pytest.mark.parametrize("name", ["present value", "naive in layers", "partly naive", "max"])
def test_the_route_through_jax_gives_the_same_second_derivatives(name, x64):
    """C++ has forward over reverse. Reverse over reverse is derived from the JAX kernels."""
    agent, temperature, (_, actions, horizon) = CASES[name]
    mdp, reward = awkward(1, 7, actions, horizon)
    log_likelihood, _, x = likelihood_of(mdp, reward, agent, temperature)
    direction = np.random.default_rng(0).normal(size=x.shape) * (x != 0) * (x != 1)
    gradient = jax.grad(log_likelihood)
    forward = jax.jit(lambda x: jax.jvp(gradient, (x,), (direction,))[1])(x)
    reverse = jax.jit(jax.grad(lambda x: gradient(x) @ direction))(x)
    assert_allclose(reverse * (direction != 0), forward * (direction != 0), atol=1e-9)


def test_a_third_derivative_and_an_exported_program(x64):
    mdp, reward = awkward(2, 6, 2, 3)
    log_likelihood, _, x = likelihood_of(mdp, reward, Agent(D.Exponential(0.9), backup="soft"))
    direction = np.random.default_rng(0).normal(size=x.shape)
    second = jax.jit(jax.jacfwd(jax.grad(lambda t: log_likelihood(x + t * direction))))
    third = jax.jit(jax.jacfwd(second))(0.0)
    assert_allclose(third, (second(1e-5) - second(-1e-5)) / 2e-5, rtol=1e-6)
    exported = jax.export.export(jax.jit(log_likelihood))(x)
    assert "@irlnx_induct" not in exported.mlir_module()
    assert_allclose(exported.call(x), log_likelihood(x), rtol=1e-13)
