import jax
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from scipy import optimize

import irlnx
from irlnx import Agent, Demonstrations, InputError, datasets, envs, rewards
from irlnx import discounts as D
from tests.small_worlds import STANCES

TASK = envs.random_acyclic(0)
TRUTH = Agent(D.Hyperbolic(1.0), backup="soft")
LINEAR = rewards.Linear(TASK.features, TASK.names)


@pytest.fixture(scope="module")
def demos():
    return irlnx.simulate(0, TASK.mdp, TASK.reward, TRUTH, 2000)


def everything(task, agent):
    """Infinite data."""
    with jax.enable_x64(True):
        visits = irlnx.occupancy(task.mdp, irlnx.policy(task.mdp, task.reward, agent))
    return Demonstrations.from_counts(visits, task.mdp)


@pytest.mark.parametrize("stance", STANCES)
def test_fits_are_at_least_as_likely_as_the_truth(x64, stance):
    wins = 0
    for seed in range(100):
        task = envs.random_acyclic(seed)
        truth = Agent(D.Hyperbolic(np.exp(np.random.default_rng(seed).uniform(-1.5, 1.5))), stance)
        demos = irlnx.simulate(seed, task.mdp, task.reward, truth, 300)
        guess = Agent(D.Hyperbolic(1.0), stance)
        model = rewards.Linear(task.features)
        result = irlnx.fit(task.mdp, demos, model, guess, learn=["k"], covariance=None)
        wins += result.log_likelihood >= irlnx.log_likelihood(task.mdp, task.reward, truth, demos)
    assert wins >= 98


def test_a_learning_rate_schedule_starts_again_in_each_stage_of_annealing():
    task, agent = envs.random_acyclic(0, depth=3, width=2), Agent(D.Exponential(0.9))
    data = task.mdp, irlnx.simulate(0, task.mdp, task.reward, agent, 500)
    data += rewards.Linear(task.features), agent
    runs_down = optax.sgd(optax.linear_schedule(2.0, 0.0, 40))
    best, found = (irlnx.fit(*data, optimizer=x, max_steps=1500) for x in (None, runs_down))
    assert_allclose(found.table.estimate, best.table.estimate, atol=1e-4)


def test_a_one_step_world_is_a_logit():
    """Estimates from SciPy, and all three covariances from their textbook formulas."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 2))
    yes = rng.binomial(20, rng.uniform(0.2, 0.8, 40))
    p = np.zeros((41, 2, 41))
    p[..., 40] = 1
    mdp = irlnx.MDP.from_dense(p, terminal=[40])
    counts, features = np.zeros((1, 41, 2)), np.zeros((41, 2, 2))
    counts[0, :40], features[:40, 1] = np.stack([20 - yes, yes], 1), x
    best = optimize.root(lambda w: x.T @ (yes - 20 / (1 + np.exp(-x @ w))), [0, 0], tol=1e-13).x
    chance = 1 / (1 + np.exp(-x @ best))
    hessian = np.linalg.inv(x.T * (20 * chance * (1 - chance)) @ x)
    outer = x.T * (yes * (1 - chance) ** 2 + (20 - yes) * chance**2) @ x
    expected = {
        "hessian": hessian,
        "opg": np.linalg.inv(outer),
        "sandwich": hessian @ outer @ hessian,
    }
    data = Demonstrations.from_counts(counts, mdp)
    for kind, covariance in expected.items():
        result = irlnx.fit(mdp, data, rewards.Linear(features), TRUTH, covariance=kind)
        assert_allclose(result.table.estimate, best, atol=1e-8)
        assert_allclose(result.covariance, covariance, rtol=1e-6)
        assert_allclose(result.stderr["w1"], covariance[1, 1] ** 0.5, rtol=1e-6)


def test_rust_hessian_errors_and_free_gamma(data):
    bus = datasets.rust_bus(4, folder=data)
    model, agent = (
        rewards.Linear(bus.features, bus.names),
        Agent(D.Exponential(0.9999), backup="soft"),
    )
    result = irlnx.fit(bus.mdp, bus.demos, model, agent)
    assert_allclose(result.table.stderr, [1.351, 0.554], rtol=5e-3)
    single = irlnx.fit(bus.mdp, bus.demos, model, agent, dtype=np.float32)
    assert_allclose(single.table.stderr, [1.351, 0.554], rtol=5e-3)
    free = irlnx.fit(bus.mdp, bus.demos, model, agent, learn=["gamma"], start={"gamma": 0.9})
    assert free.converged and free.params["gamma"] > 0.99999
    assert np.isnan(free.stderr["gamma"]) and "At a bound: gamma" in free.summary()


def test_the_result_is_consistent_and_settings_are_untouched(demos):
    result = irlnx.fit(TASK.mdp, demos, LINEAR, TRUTH, learn=["k"], start={"k": 0.0})
    assert not jax.config.jax_enable_x64
    assert result.converged and not result.notes and result.reward.dtype == np.float64
    assert result.agent.discount.k == result.params["k"]
    with jax.enable_x64(True):
        again = irlnx.log_likelihood(TASK.mdp, result.reward, result.agent, demos)
    assert_allclose(result.log_likelihood, again, rtol=1e-12)
    errors = (result.table.estimate - [*TASK.weights.values(), 1.0]) / result.table.stderr
    assert errors.abs().max() < 3
    assert f"{result.params['w0']:.6g}" in result.summary()
    assert "<table" in result._repr_html_()


def test_the_units_of_a_feature_do_not_matter(demos):
    units = np.array([1e-6, 1, 1e6])
    plain, scaled = (
        irlnx.fit(TASK.mdp, demos, rewards.Linear(TASK.features * u), TRUTH, learn=["k"])
        for u in (1, units)
    )
    for column in ("estimate", "stderr"):
        assert_allclose(scaled.table[column] * [*units, 1], plain.table[column], rtol=1e-6)


@pytest.mark.parametrize(
    ("truth", "guess", "learn"),
    [
        (D.QuasiHyperbolic(0.6, 0.9), D.QuasiHyperbolic(1.0, 0.5), ["present_bias", "gamma"]),
        (D.Vector([1, 0.2, 0.8, 0]), D.Vector([1, 0.5, 0.5, 0.5]), ["weights"]),
        (D.Hyperbolic(3.0).truncated(2), D.Hyperbolic(0.1).truncated(2), ["k"]),
    ],
)
def test_infinite_data_recover_a_discount(truth, guess, learn):
    data = everything(TASK, Agent(truth, backup="soft"))
    result = irlnx.fit(
        TASK.mdp, data, LINEAR, Agent(guess, backup="soft"), learn=learn, covariance=None
    )
    for name in learn:
        assert_allclose(result.params[name], truth.params[name], atol=1e-4)


def test_beta_is_learnt_when_the_reward_is_known(demos):
    class Known(rewards.RewardModel):
        def unknowns(self, mdp):
            return {}

        def __call__(self, params):
            return TASK.reward

    result = irlnx.fit(TASK.mdp, demos, Known(), TRUTH.replace(beta=5.0), learn=["beta"])
    assert abs(result.params["beta"] - 1) < 3 * result.stderr["beta"] < 0.1


def test_what_is_not_identified_is_named_and_the_rest_stay_right(demos):
    plain = irlnx.fit(TASK.mdp, demos, LINEAR, TRUTH, learn=["k"])
    with_beta = irlnx.fit(TASK.mdp, demos, LINEAR, TRUTH, learn=["k", "beta"])
    assert np.isinf(with_beta.table.stderr.drop("k")).all() and "fix beta" in with_beta.summary()
    assert_allclose(with_beta.stderr["k"], plain.stderr["k"], rtol=1e-5)
    features = np.concatenate(
        [TASK.features, 2 * TASK.features[..., :1], 0 * TASK.features[..., :1]], -1
    )
    twice = irlnx.fit(TASK.mdp, demos, rewards.Linear(features), TRUTH, learn=["k"])
    assert twice.table.query("status == 'not identified'").index.tolist() == ["w0", "w3", "w4"]
    assert_allclose(twice.table.stderr[["w1", "w2", "k"]], plain.table.stderr[1:], rtol=1e-5)


def test_a_table_fits_any_policy_and_absorbs_the_discount():
    data = everything(TASK, TRUTH)
    other = TRUTH.replace(discount=D.Hyperbolic(5.0))
    result = irlnx.fit(TASK.mdp, data, rewards.Tabular(), other, learn=["k"])
    policies = (
        irlnx.policy(TASK.mdp, *pair)
        for pair in [(result.reward, result.agent), (TASK.reward, TRUTH)]
    )
    assert_allclose(*policies, atol=1e-4)
    assert result.stderr["k"] == np.inf and "discount is not identified" in " ".join(result.notes)
    assert result.table.index[0] == "reward[0, 0]" and len(result.table) == 24 * 3 + 1


@pytest.mark.parametrize("per", ["state", "next_state"])
def test_tables_over_states(per):
    mdp, values = envs.random_cyclic(1, states=4, horizon=4).mdp, np.array([0, 1, -1, 0.5])
    model = rewards.Tabular(per)
    task = envs.Task(mdp, None, {}, model.bind(mdp)({"reward": values}))
    result = irlnx.fit(mdp, everything(task, TRUTH), model, TRUTH, covariance=None)
    assert_allclose(result.params["reward"] - result.params["reward"][0], values, atol=1e-5)


def test_perfectly_predicted_choices_are_reported():
    gym = envs.gym()
    data = Demonstrations.from_episodes([[("s0", "home")]] * 10, gym.mdp)
    result = irlnx.fit(gym.mdp, data, rewards.Linear(gym.features[..., :1], ["buy"]), TRUTH)
    assert result.stderr["buy"] == np.inf and "Unbounded: buy" in result.summary()


def test_any_optax_optimiser_and_float32(demos):
    best = irlnx.fit(TASK.mdp, demos, LINEAR, TRUTH, learn=["k"])
    for options in ({"optimizer": optax.adam(0.05)}, {"dtype": np.float32}):
        result = irlnx.fit(TASK.mdp, demos, LINEAR, TRUTH, learn=["k"], **options)
        assert result.converged
        assert_allclose(
            result.table[["estimate", "stderr"]], best.table[["estimate", "stderr"]], rtol=2e-3
        )


def test_a_network(demos):
    module = nnx.Linear(3, 1, use_bias=False, rngs=nnx.Rngs(0))
    before = np.array(module.kernel[...])
    result = irlnx.fit(TASK.mdp, demos, rewards.Network(module, TASK.features), TRUTH, learn=["k"])
    best = irlnx.fit(TASK.mdp, demos, LINEAR, TRUTH, learn=["k"], covariance="opg")
    kernel = result.model.trained(result.params).kernel[...]
    assert_allclose(kernel[:, 0], best.table.estimate[:3], rtol=1e-5)
    assert_allclose(result.stderr["k"], best.stderr["k"], rtol=1e-5)
    assert_allclose(module.kernel[...], before)


def test_a_network_with_state_of_its_own(demos):
    rngs = nnx.Rngs(0)
    layers = (
        nnx.Linear(3, 8, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
        nnx.tanh,
        nnx.Linear(8, 1, rngs=rngs),
    )
    model = rewards.Network(nnx.Sequential(*layers), TASK.features)
    with pytest.warns(irlnx.ConvergenceWarning):
        result = irlnx.fit(TASK.mdp, demos, model, TRUTH, max_steps=60, covariance=None)
    assert result.log_likelihood > irlnx.log_likelihood(TASK.mdp, TASK.reward, TRUTH, demos) - 5


def test_a_fit_that_stops_short_says_so(demos, capsys):
    with pytest.warns(irlnx.ConvergenceWarning, match="ran out of steps"):
        result = irlnx.fit(
            TASK.mdp, demos, LINEAR, TRUTH, optimizer=optax.sgd(1e-3), max_steps=20, progress=True
        )
    assert not result.converged and "NO, after 20 steps" in result.summary()
    assert (result.table.status == "unchecked").all() and result.table.stderr.isna().all()
    assert "Fitting: step" in capsys.readouterr().err


def test_features_from_a_table():
    mdp = envs.gym().mdp
    table = pd.DataFrame({"state": ["s2", "s0", "s1"], "depth": [2, 0, 1]})
    model = rewards.Linear.from_table(table, mdp)
    assert model({"depth": 2.0})[:, 0].tolist() == [0, 2, 4, 0]
    with pytest.raises(InputError, match="no row for state 's1'"):
        rewards.Linear.from_table(table[:2], mdp)
    with pytest.raises(InputError, match="row 2 is a duplicate"):
        rewards.Linear.from_table(table.assign(state=["s0", "s1", "s0"]), mdp)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learn": ["gamma"]}, "learn= 'gamma'. Choose from: 'k', 'beta'"),
        ({"start": {"w9": 1}}, "start= 'w9'"),
        ({"learn": ["k"], "start": {"k": -1}}, "k is -1"),
        ({"covariance": "robust"}, "Unknown covariance"),
        ({"optimizer": "adam"}, "optax.adam"),
        ({"model": rewards.Linear(TASK.features[1:])}, r"this world needs \[S, A, F\]"),
        ({"model": rewards.Linear(TASK.features, ["a", "b", "k"])}, "both have a 'k'"),
        ({"model": rewards.Linear(TASK.features * np.nan)}, "'w0' of state 0, action 0"),
        ({"model": TASK.features}, r"are features, pass irlnx.rewards.Linear"),
    ],
)
def test_bad_options_are_named(demos, options, message):
    with pytest.raises(InputError, match=message):
        irlnx.fit(TASK.mdp, demos, **{"model": LINEAR, "agent": TRUTH} | options)
