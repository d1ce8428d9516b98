"""Penalties, minibatches, held-out stopping, networks, and reward models of one's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from scipy import optimize

import irlnx
from irlnx import Agent, InputError, rewards
from irlnx import discounts as D
from irlnx.estimation.optimise import early_stopping
from irlnx.likelihood.conditions import Condition
from irlnx.likelihood.specification import Specification
from tests.fitting.test_sampled import drifting, gain

TASK = irlnx.envs.random_acyclic(seed=0)
TRUTH = Agent(D.Hyperbolic(1.0), backup="soft")
LINEAR = rewards.Linear(TASK.features)


@pytest.fixture(scope="module")
def demos():
    return irlnx.simulate(0, TASK.mdp, TASK.reward, TRUTH, episodes=100)


def perceptron(*widths, seed=0):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(
        nnx.Linear(*widths[:2], rngs=rngs), nnx.tanh, nnx.Linear(*widths[1:], rngs=rngs)
    )


def test_a_penalty_is_a_prior(demos, x64):
    def prior(params):
        return sum(10 * params[name] ** 2 for name in LINEAR.names) + jnp.log(params["k"]) ** 2

    def log_likelihood(x):
        agent = Agent(D.Hyperbolic(x[3]), backup="soft")
        return irlnx.log_likelihood(TASK.mdp, TASK.features @ x[:3], agent, demos)

    def loss(x):
        return prior(dict(zip([*LINEAR.names, "k"], x, strict=True))) - log_likelihood(x)

    best = optimize.minimize(
        jax.jit(jax.value_and_grad(loss)),
        [0, 0, 0, 1.0],
        jac=True,
        bounds=[(None, None)] * 3 + [(0.01, None)],
        tol=1e-14,
    ).x
    result = irlnx.fit(TASK.mdp, demos, LINEAR, TRUTH, learn=["k"], penalty=prior)
    assert_allclose(result.table["estimate"], best, atol=1e-5)
    assert_allclose(result.log_likelihood, log_likelihood(best), atol=1e-3)
    assert_allclose(
        result.covariance, np.linalg.inv(jax.jit(jax.hessian(loss))(best)), rtol=1e-3, atol=1e-6
    )
    assert_allclose(result.profile("k", [best[3]]), result.log_likelihood, atol=1e-6)
    ridge = irlnx.fit(TASK.mdp, demos, LINEAR, result.agent, penalty=20, covariance=None)
    assert_allclose(ridge.table["estimate"], best[:3], atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"penalty": -1}, "at least 0"),
        ({"penalty": lambda params: params["w9"]}, "failed on the parameters"),
        ({"held_out": 20}, "share of the episodes"),
        ({"batch_size": 0}, "batch_size must be"),
    ],
)
def test_bad_options_are_named(demos, options, message):
    with pytest.raises(InputError, match=message):
        irlnx.fit(TASK.mdp, demos, LINEAR, TRUTH, **options)


def test_a_network_stays_near_the_truth_and_does_not_identify_a_discount(demos, tmp_path):
    model = rewards.Network(perceptron(3, 45, 1), TASK.features)
    result = irlnx.fit(TASK.mdp, demos, model, TRUTH, learn=["k"], search=False)
    assert (
        result.converged
        and np.abs(result.reward)[TASK.mdp.available].max() < 3 * np.abs(TASK.reward).max()
    )
    assert result.table["status"].value_counts().to_dict() == {
        "unchecked": 226,
        "not identified": 1,
    }
    assert "any discount explains" in " ".join(result.notes) and "network/" not in result.summary()
    irlnx.save(tmp_path / "fit", result)
    loaded = irlnx.load(tmp_path / "fit", own=perceptron(3, 45, 1, seed=9))
    assert_allclose(loaded.reward, result.reward)
    assert loaded.summary() == result.summary()
    with pytest.raises(InputError, match="Build it as it was"):
        irlnx.load(tmp_path / "fit", own=[perceptron(3, 4, 1)])


def test_held_out_episodes_stop_a_network_before_it_overfits(demos):
    model = rewards.Network(perceptron(3, 45, 1), TASK.features)
    fresh = irlnx.simulate(1, TASK.mdp, TASK.reward, TRUTH, episodes=5000)
    stopped, overfitted = (
        irlnx.fit(TASK.mdp, demos, model, TRUTH, penalty=0, batch_size=256, held_out=x)
        for x in (0.3, None)
    )
    assert stopped.converged and stopped.log_likelihood < overfitted.log_likelihood
    scores = [irlnx.log_likelihood(TASK.mdp, x.reward, TRUTH, fresh) for x in (stopped, overfitted)]
    assert scores[0] > scores[1]


def test_a_minibatch_in_a_sampled_world_is_the_likelihood_of_its_decisions(x64):
    world = irlnx.SampledWorld.from_trajectories(drifting(50), horizon=8)
    condition = world, world.demos, rewards.Network(perceptron(1, 3, 2)), TRUTH
    spec = Specification.of([Condition(*condition)])
    objective = jax.device_put(spec.objective)
    outcomes, params = np.flatnonzero(objective.counts)[[3, 200, 3, 399]], objective.space.start
    found = jax.jit(lambda x: x.minibatch(outcomes, 2.0).log_likelihood(params))(objective)
    assert_allclose(found, 2 * jax.jit(objective.log_probabilities)(params)[outcomes].sum())


def test_a_network_is_free_only_if_it_tells_all_pairs_apart_and_the_policy_is_stationary(demos):
    def free(model, mdp=TASK.mdp):
        return Specification.of([Condition(mdp, demos, model, TRUTH)], ["k"]).has_free_reward

    assert free(rewards.Network(perceptron(3, 4, 1), TASK.features))
    assert not free(rewards.Network(perceptron(3, 4, 1), TASK.features), TASK.mdp.with_horizon(9))
    assert not free(rewards.Network(perceptron(3, 4, 1), TASK.features[:, 0]))
    flat = nnx.Sequential(perceptron(3, 4, 1), lambda x: x.reshape(TASK.reward.shape))
    assert not free(rewards.Network(flat, TASK.features.reshape(-1, 3)))


def test_worlds_that_share_a_network_share_its_inputs_and_errors_leave_its_penalty():
    worlds = [
        irlnx.SampledWorld.from_trajectories(drifting(20, push=x), horizon=8) for x in (0.5, 3)
    ]
    model = rewards.Network(perceptron(1, 3, 1), errors=True)
    spec = Specification.of([Condition(x, x.demos, model, TRUTH) for x in worlds])
    one, other = (x.model.bind(x.world._at([[0.7]])).features for x in spec.conditions)
    assert one == other and spec.objective.penalty.strength.all()


def test_each_member_of_a_batch_holds_out_episodes_of_its_own(demos, monkeypatch):
    seen, descend = [], early_stopping.descend
    monkeypatch.setattr(
        early_stopping, "descend", lambda x, *rest: seen.append(x) or descend(x, *rest)
    )
    members = [demos[:2], demos[2:4]]
    fits = irlnx.fit_many(
        TASK.mdp, members, LINEAR, TRUTH, held_out=0.2, covariance=None, penalty=1
    )
    for objective, own in zip(seen, members, strict=True):
        held = (
            (objective.counts * objective.held_out)
            .reshape(TASK.mdp.n_actions, -1)
            .T[: TASK.mdp.n_states]
        )
        assert any(np.allclose(held, own[i].counts()) for i in (0, 1))
    with pytest.raises(InputError, match="stop short"):
        fits[0].bootstrap()


def test_a_model_of_ones_own_follows_the_observations_of_a_sampled_world():
    class Place(rewards.RewardModel):
        places: np.ndarray

        def unknowns(self, mdp):
            return {"size": rewards.Unknown(0.0)}

        def __call__(self, params):
            return params["size"] * self.places * np.ones(2)

    class Bound(Place):
        def bind(self, world):
            return Bound(world.observations)

    world = irlnx.SampledWorld.from_trajectories(drifting(20), horizon=8)
    with pytest.raises(InputError, match=r"define bind\(self, world\)"):
        irlnx.fit(world, world.demos, Place(world.observations), TRUTH)
    result = irlnx.fit(world, world.demos, Bound(None), TRUTH, covariance=None)
    assert_allclose(result.reward([[2.0]]), 2 * result.params["size"])


def test_a_config_names_a_network_and_a_sampled_world(tmp_path):
    episodes = drifting(1500)
    columns = {"place": np.concatenate([x["obs"][:-1, 0] for x in episodes])}
    columns |= {
        "action": np.concatenate([x["acts"] for x in episodes]),
        "episode": np.arange(1500).repeat(8),
    }
    pd.DataFrame(columns).to_csv(tmp_path / "log.csv", index=False)
    (tmp_path / "fit.toml").write_text("""
        world = { observations = ["place"], terminal = false, horizon = 8, actions = [false, true] }
        data = { decisions = "log.csv" }
        agent = { discount = { name = "hyperbolic", k = 0.5 }, stance = "naive", backup = "soft" }
        [cases.linear]
        [cases.network]
        reward = { model = "network", hidden = [4] }
        fit = { batch_size = 512, held_out = 0.2 }
    """)
    irlnx.experiments.run(tmp_path / "fit.toml", tmp_path / "out")
    for case in ("linear", "network"):
        result = irlnx.load(tmp_path / "out" / case / "fit.irlnx")
        odds = np.diff(np.log(result.policy([[0.0], [0.0]], [0, 6])))[:, 0]
        assert_allclose(odds, [3 * gain(0.5, steps) - 1.5 for steps in (7, 1)], atol=0.2)
        written = pd.read_csv(tmp_path / "out" / case / "reward.csv")
        assert_allclose(written.iloc[:, 2:], result.reward(written[["place"]]), atol=1e-9)


def test_a_reward_model_may_be_written_as_a_plain_class(demos):
    class Squashed(rewards.RewardModel):
        limit = 1.0

        def __init__(self, features, limit):
            self.features, self.limit, self.names = np.asarray(features), limit, ["a", "b", "c"]

        def unknowns(self, mdp):
            return {name: rewards.Unknown(0.0) for name in self.names}

        def __call__(self, params):
            total = self.features @ jnp.stack([params[name] for name in self.names])
            return self.limit * jnp.tanh(total / self.limit)

    class Child(Squashed):
        pass

    model = Child(TASK.features, 1e4)
    assert len(jax.tree.leaves(model)) == 1
    found, expected = (
        irlnx.fit(TASK.mdp, demos, x, TRUTH, covariance=None) for x in (model, LINEAR)
    )
    assert_allclose(found.table["estimate"], expected.table["estimate"], atol=1e-5)
    with pytest.raises(AttributeError):
        model.limit = 2.0


def test_an_episode_of_little_weight_is_held_out_whole(demos, monkeypatch):
    seen, descend = [], early_stopping.descend
    monkeypatch.setattr(
        early_stopping, "descend", lambda x, *rest: seen.append(x) or descend(x, *rest)
    )
    rows = demos[:2].to_frame()
    rows["w"] = np.where(rows["episode"] == 0, 0.1, 1.0)
    weighted = irlnx.Demonstrations.from_table(rows, TASK.mdp, weight="w")
    for seed in range(4):
        irlnx.fit(
            TASK.mdp, weighted, LINEAR, TRUTH, held_out=0.5, covariance=None, penalty=1, seed=seed
        )
    assert [x.held_out.max() for x in seen] == pytest.approx([1] * 4)


def test_beside_a_network_copies_within_a_cluster_do_not_narrow_the_profile(demos):
    rows = demos.to_frame()
    copies = [
        rows.assign(subject=rows["episode"], episode=rows["episode"] + 100 * i) for i in range(4)
    ]
    repeated = irlnx.Demonstrations.from_table(pd.concat(copies), TASK.mdp)
    model = rewards.Network(nnx.Linear(3, 1, use_bias=False, rngs=nnx.Rngs(0)), TASK.features)
    once, four_times = (
        irlnx.fit(TASK.mdp, x, model, TRUTH, learn="k", search=False).intervals("profile").loc["k"]
        for x in (demos, repeated)
    )
    assert 0.7 < four_times["low"] / once["low"] < 1.1


def test_a_network_with_kinks_stops_where_its_likelihood_has_levelled_off(demos):
    rngs = nnx.Rngs(0)
    module = nnx.Sequential(nnx.Linear(3, 16, rngs=rngs), nnx.relu, nnx.Linear(16, 1, rngs=rngs))
    result = irlnx.fit(TASK.mdp, demos, rewards.Network(module, TASK.features), TRUTH)
    assert result.converged and result.steps <= 300
    assert result.log_likelihood > irlnx.fit(TASK.mdp, demos, LINEAR, TRUTH).log_likelihood - 1
