"""The kernels and their gradients lower for GPUs and TPUs, with every product at full precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import irlnx
from irlnx import Agent, aggregators, envs
from irlnx import discounts as D
from irlnx.ambiguity import observed
from irlnx.estimation.optimise import lbfgs, search
from irlnx.likelihood.conditions import Condition
from irlnx.likelihood.parameters import Layout
from irlnx.likelihood.penalties import OwnPenalty
from irlnx.likelihood.specification import Specification
from irlnx.planning.sampling import Sampler, play
from irlnx.pytree import cast
from tests.small_worlds import grid, skewed, world

pytestmark = pytest.mark.usefixtures("in_jax")

CASES = {
    "banded": lambda: (grid(horizon=3).mdp, Agent(D.Hyperbolic(1.0), "naive")),
    "ragged": lambda: (skewed()[0], Agent(D.Hyperbolic(1.0), "resolute", backup="soft")),
    "layers": lambda: (envs.random_acyclic(width=30).mdp, Agent(D.Hyperbolic(1.0))),
    "dense": lambda: (world("acyclic")[0], Agent(D.Hyperbolic(1.0), backup="boltzmann")),
    "exponentials": lambda: (grid(horizon=100).mdp, Agent(D.Hyperbolic(1.0), belief={"k": 0.5})),
    "newton": lambda: (world("endless")[0], Agent(D.QuasiHyperbolic(0.5, 0.9))),
    "krylov": lambda: (grid(24).mdp, Agent(D.Exponential(0.9))),
    "statistic": lambda: (world("ending")[0], Agent(aggregators.Variance())),
    "extreme": lambda: (world("horizon")[0], Agent(aggregators.Max(0.9), expectation="exact")),
    "histories": lambda: (world("acyclic")[0], Agent(aggregators.Mean(), expectation="exact")),
}


def assert_exports(function, *arguments):
    text = jax.export.export(jax.jit(function), platforms=["cuda", "tpu"])(*arguments).mlir_module()
    products = [line for line in text.splitlines() if "stablehlo.dot" in line]
    assert [line for line in products if "HIGHEST, HIGHEST" not in line] == []


@pytest.mark.parametrize("name", CASES)
def test_planning(name):
    mdp, agent = CASES[name]()
    both = jax.value_and_grad(lambda reward: (irlnx.policy(mdp, reward, agent) ** 2).sum())
    assert_exports(both, np.zeros(mdp.available.shape, np.float32))


def test_evaluation_occupancy_shaping_and_sampling():
    mdp, reward = world("acyclic")
    agent = Agent(D.Hyperbolic(1.0))

    def total(reward):
        policy = irlnx.policy(mdp, irlnx.ambiguity.canonical(mdp, reward, agent), agent)
        value = irlnx.evaluate(mdp, reward, policy, agent.discount)
        return value.sum() + irlnx.occupancy(mdp, policy).max()

    assert_exports(jax.value_and_grad(total), reward.astype(np.float32))
    sampler = Sampler.of(mdp)
    assert_exports(
        lambda x: play(jax.random.key(0), sampler, x, 2, 3), np.ones((1, 9, 3), np.float32)
    )


def test_the_optimiser_and_the_curvature():
    task, agent = envs.random_acyclic(depth=2), Agent(D.Hyperbolic(1.0), backup="soft")
    demos = irlnx.simulate(0, task.mdp, task.reward, agent, 10)
    condition = Condition(task.mdp, demos, irlnx.rewards.Linear(task.features), agent)
    objective = cast(Specification.of([condition], ["k"], dtype=np.float32).objective, np.float32)

    def step(x):
        first = search.begin(x, lbfgs.empty(x), x)
        return search.lbfgs_step(first, *jax.value_and_grad(objective.loss)(x)).search.direction

    assert_exports(step, np.ones(4, np.float32))
    assert_exports(lambda x: objective.curvature(x, True)[:6], np.ones(4, np.float32))


def test_a_network_multiplies_at_full_precision():
    from flax import nnx

    task = envs.random_acyclic(depth=2)
    model = irlnx.rewards.Network(nnx.Linear(3, 1, rngs=nnx.Rngs(0)), task.features).bind(task.mdp)
    weights = model.unknowns(task.mdp)["network"].start
    assert_exports(jax.grad(lambda x: (model({"network": x}) ** 2).sum()), weights)


class Mixture(D.Discount):
    def weight(self, t):
        return jnp.array([0.5, 0.9]) ** t[..., None] @ jnp.array([0.5, 0.5])


class Downside(irlnx.risk.Risk):
    def equivalent(self, outcomes, probabilities):
        return probabilities @ jnp.minimum(outcomes, probabilities @ outcomes)


class Product(irlnx.rewards.RewardModel):
    def __call__(self, params):
        return np.ones((9, 3, 2), np.float32) @ params["w"]


class Drift(irlnx.learning.Environment):
    def step(self, key, state, action):
        return jnp.eye(2) @ state, state @ state, False


TWO_SUMS = aggregators.Aggregator(
    np.zeros(2), lambda r, later: r + jnp.diag(jnp.array([0.5, 0.9])) @ later, lambda x: x @ x
)


@pytest.mark.parametrize(
    "agent",
    [
        Agent(Mixture(), "naive", risk=Downside()),
        Agent(TWO_SUMS, backup="boltzmann"),
    ],
    ids=["discount and risk", "aggregator"],
)
def test_an_agent_of_your_own_multiplies_at_full_precision(agent):
    mdp, reward = world("acyclic")
    slope = jax.grad(lambda reward: (irlnx.policy(mdp, reward, agent) ** 2).sum())
    assert_exports(slope, np.float32(reward))


def test_other_code_of_your_own_multiplies_at_full_precision():
    layout, two = Layout.of({"w": irlnx.rewards.Unknown(np.zeros(2))}), np.ones(2, np.float32)
    assert_exports(OwnPenalty(lambda params: params["w"] @ params["w"], layout).__call__, two)
    assert_exports(lambda w: Product()({"w": w}), two)
    assert_exports(lambda state: Drift(horizon=2).step(None, state, 0), two)


def test_ambiguity_leaves_a_tpu_for_the_host(monkeypatch):
    places, q_values = [], observed.q_values

    def noted(*arguments, **options):
        places.append(jax.config.jax_default_device)
        return q_values(*arguments, **options)

    monkeypatch.setattr(observed, "q_values", noted)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    gym = envs.gym()
    assert len(irlnx.ambiguity.null_space(gym.mdp, gym.reward, Agent(D.Hyperbolic(1.0)))) == 3
    assert set(places) == {jax.local_devices(backend="cpu")[0]}
