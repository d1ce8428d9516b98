"""The log-likelihood in a sampled world, against the estimated table and against a fit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import irlnx
from irlnx import Agent, InputError, SampledWorld, rewards
from irlnx import aggregators as G
from irlnx import discounts as D
from tests.fitting.test_sampled import FEATURES, LOG, REWARD, SOFT, both, looked_up

WEIGHTS = np.array([0.8, -0.5])


@pytest.mark.parametrize(
    ("horizon", "agent_at"),
    [
        (5, lambda x: Agent(D.Hyperbolic(x), backup="boltzmann", lapse=x / 10)),
        (5, lambda x: Agent(D.Hyperbolic(x), "resolute", rescale=False)),
        (None, lambda x: Agent(D.Exponential(x), beta=2 * x, backup="soft")),
        (5, lambda x: Agent(G.Max(x) + G.Mean(), backup="boltzmann")),
    ],
    ids=["sophisticated", "resolute", "endless", "aggregator"],
)
def test_a_one_hot_basis_has_the_likelihood_and_gradient_of_the_table(horizon, agent_at, x64):
    table, world = both(LOG, horizon)

    def in_table(weights, x):
        return irlnx.log_likelihood(table.mdp, FEATURES @ weights, agent_at(x), table.demos)

    def of_function(weights, x):
        return irlnx.log_likelihood(world, looked_up(FEATURES @ weights), agent_at(x), world.demos)

    points = WEIGHTS * np.array([[1.0], [-0.5], [2.0]]), np.array([0.7, 0.4, 0.9])
    expected, found = (
        jax.jit(jax.vmap(jax.value_and_grad(f, (0, 1))))(*points) for f in (in_table, of_function)
    )
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-7), found, expected)
    at_observations = looked_up(FEATURES)(world.observations) @ WEIGHTS
    batch = irlnx.log_likelihood(world, at_observations, agent_at(points[1]), world.demos)
    assert_allclose(batch[0], expected[0][0], rtol=1e-8)
    assert batch.shape == (3,)


def test_channels_and_some_of_the_episodes(x64):
    table, world = both(LOG, 5)
    agent = Agent(G.Sum(0.9).of("gain") - G.Max().of("harm"), backup="boltzmann")
    channels = {"gain": FEATURES[..., 0], "harm": FEATURES[..., 1]}
    found = irlnx.log_likelihood(
        world,
        lambda obs: {name: looked_up(x)(obs) for name, x in channels.items()},
        agent,
        world.demos[:100],
    )
    assert_allclose(found, irlnx.log_likelihood(table.mdp, channels, agent, table.demos[:100]))


def test_the_likelihood_of_a_fit_on_gaussians_and_its_slope_there(x64):
    noise = 0.05 * np.random.default_rng(0).random(len(LOG))
    log = LOG[["episode", "time", "action", "terminated"]].assign(x=LOG.state + noise)
    world = SampledWorld.from_table(log, "x", basis="gaussian", basis_size=6)
    model = rewards.Linear(looked_up(FEATURES))
    fit = irlnx.fit(world, world.demos, model, SOFT, covariance=None, search=False)
    found = irlnx.log_likelihood(world, fit.reward, fit.agent, world.demos)
    assert_allclose(found, fit.log_likelihood, rtol=1e-9)
    at_observations = jnp.asarray(fit.reward(world.observations))
    slope = jax.grad(irlnx.log_likelihood, 1)(world, at_observations, SOFT, world.demos)
    along_features = np.einsum("sa,saf->f", slope, looked_up(FEATURES)(world.observations))
    assert abs(along_features).max() < 0.05 < abs(slope).max()


def test_episodes_of_one_decision_are_a_logit(x64):
    log = LOG[LOG.time == 0].assign(terminated=True).drop(columns="next_state")
    world = SampledWorld.from_table(log, "state")
    found = irlnx.log_likelihood(world, looked_up(REWARD), Agent(D.Hyperbolic(1.0)), world.demos)
    assert_allclose(found, special.log_softmax(REWARD, 1)[log.state, log.action].sum())


def test_mistakes_are_refused():
    table, world = both(LOG)
    nan = np.full(world.available.shape, np.nan)
    for reward, demos, message in [
        (REWARD, world.demos, "at world.observations"),
        (lambda obs: obs.T, world.demos, r"it must be \[n, A\]"),
        (nan, world.demos, r"observation \[.\.\], action 0 is not finite"),
        ("high", world.demos, "must be numbers"),
        (looked_up(REWARD), table.demos, "Pass world.demos"),
    ]:
        with pytest.raises(InputError, match=message):
            irlnx.log_likelihood(world, reward, SOFT, demos)
    with pytest.raises(InputError, match="Close over the demonstrations"):
        jax.jit(lambda x: irlnx.log_likelihood(world, looked_up(REWARD), SOFT, x))(world.demos)
