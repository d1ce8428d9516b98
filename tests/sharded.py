"""Sharded batches against plain ones. `test_jax.py` runs this in a process with four devices."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

import irlnx
from irlnx import Agent, aggregators
from irlnx import discounts as D
from tests.small_worlds import grid, world

CASES = {
    "sparse": (grid(horizon=3).mdp, lambda x: Agent(D.Hyperbolic(x), backup="soft")),
    "fixed point": (world("endless")[0], lambda x: Agent(D.Exponential(x), backup="soft")),
    "statistic": (world("horizon")[0], lambda x: Agent(aggregators.Max(x), backup="boltzmann")),
}
SPLIT, WHOLE = jax.P("batch"), jax.P()


def check(mdp, agent):
    rewards = np.random.default_rng(0).normal(size=(4, *mdp.available.shape)).astype(np.float32)
    counts = np.ones((2, 1, 1)) * mdp.available

    def score(rewards, x):
        demos = irlnx.Demonstrations.from_counts(counts, mdp)
        return irlnx.log_likelihood(mdp, rewards, agent(x), demos)

    def with_gradients(function):
        def total(*arguments):
            scores = function(*arguments)
            return scores.sum(), scores

        return jax.jit(jax.grad(total, (0, 1), has_aux=True))

    def q(rewards):
        return irlnx.q_values(mdp, rewards, agent(0.5))

    with jax.set_mesh(jax.make_mesh((2, 2), ("batch", "other"))):
        split = jax.device_put(rewards, SPLIT)
        mapped = jax.shard_map(score, in_specs=(SPLIT, WHOLE), out_specs=SPLIT)
        found = [with_gradients(f)(split, 0.5) for f in (score, mapped)]
        qs = [q(split), jax.shard_map(q, in_specs=SPLIT, out_specs=SPLIT)(split)]
        assert all(x.sharding.spec[0] == "batch" for x in (*qs, *(x[1] for x in found)))
    # The same world, used again outside the mesh.
    expected = with_gradients(score)(rewards, 0.5)
    for one in found:
        jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=2e-4, atol=2e-4), one, expected)
    assert_allclose(qs, [q(rewards)] * 2, atol=1e-5)


def check_other_verbs():
    mdp, reward = world("horizon")
    keys, ks = jax.random.split(jax.random.key(0), 4), jnp.linspace(0.5, 2, 4)

    def visits(k):
        return irlnx.occupancy(mdp, irlnx.policy(mdp, reward, Agent(D.Hyperbolic(k))))

    def states(key, k):
        return irlnx.rollout(key, mdp, reward, Agent(D.Hyperbolic(k)), 3).state

    expected = jax.vmap(visits)(ks), jax.vmap(states)(keys, ks)
    with jax.set_mesh(jax.make_mesh((4,), ("batch",))):
        keys, ks = jax.device_put((keys, ks), SPLIT)
        drawn = jax.shard_map(jax.vmap(states), in_specs=SPLIT, out_specs=SPLIT)
        found = jax.vmap(visits)(ks), jax.jit(drawn)(keys, ks)
        assert_allclose(jax.jit(jax.vmap(states))(keys, ks), expected[1])
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-6), found, expected)


if __name__ == "__main__":
    for case in CASES.values():
        check(*case)
    check_other_verbs()
