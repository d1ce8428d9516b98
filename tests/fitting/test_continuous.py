"""Continuous actions in a sampled world, against the closed form of `benchmarks.quadratic`."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from scipy import stats

import irlnx
from benchmarks import quadratic
from benchmarks.quadratic import GAMMA, HORIZON, MODEL, TRUTH
from irlnx import Agent, InputError, SampledWorld, discounts, plots, rewards

MYOPIC = Agent(discounts.Bounded(0))


def cost(obs, acts):
    return -jnp.sum(obs**2 + acts**2, 1)


def squares(obs, acts):
    return -jnp.hstack([(acts - obs) ** 2])


def following(seed, count, deviation, dimensions=1, bound=np.inf):
    """One episode whose actions are normal about its observations, which they do not affect."""
    rng = np.random.default_rng(seed)
    obs = rng.uniform(-1, 1, (count + 1, dimensions))
    acts = rng.normal(obs[:-1], deviation).clip(-bound, bound)
    return {"obs": obs, "acts": acts, "terminal": False}


def small(episode, bound, **options):
    return SampledWorld.from_trajectories(
        episode, action_bounds=(-bound, bound), basis_size=4, **options
    )


@pytest.fixture(scope="module")
def world():
    played = quadratic.episodes(0, "sophisticated", 1500)
    return SampledWorld.from_trajectories(
        played, horizon=HORIZON, action_bounds=(-8, 8), basis_size=8
    )


@pytest.fixture(scope="module")
def result():
    world = small(following(0, 400, 0.3), 3)
    return irlnx.fit(world, world.demos, rewards.Linear(squares, ["miss"]), MYOPIC)


@pytest.mark.parametrize("stance", ["sophisticated", "naive"])
def test_present_bias_is_that_of_the_exact_fit(optimised, stance):
    played = quadratic.episodes(0, stance, 2000)
    found, exact = quadratic.study(played, stance), quadratic.exact_fit(played, stance)
    assert found.converged and found.integration_error < 0.1
    assert found.params["present_bias"] == pytest.approx(exact["present_bias"], rel=0.1)
    assert found.params["effort"] == pytest.approx(exact["effort"], rel=0.01)


@pytest.mark.parametrize("stance", ["sophisticated", "naive", "resolute"])
def test_the_policy_is_the_normal_law_of_the_closed_form(world, stance):
    expected = quadratic.policy("naive" if stance == "resolute" else stance, **TRUTH)
    if stance == "resolute":  # After its first step it is an exponential agent.
        expected[:, 1:] = quadratic.policy("naive", 1, 1, 1)[:, 1:]
    policy = irlnx.policy(world, cost, quadratic.agent(stance, TRUTH["present_bias"]))
    found = policy(np.full((HORIZON, 1), 1.5), np.arange(HORIZON))
    assert_allclose([-found.mean[:, 0] / 1.5, found.std[:, 0]], expected, atol=0.01)


def test_the_likelihood_is_the_sum_of_log_densities(world, x64):
    table = world.demos.to_frame()
    gain, deviation = quadratic.policy("sophisticated", **TRUTH)[:, table["time"]]
    exact = stats.norm.logpdf(
        table["action"], -gain * world.observations[table["state"], 0], deviation
    )
    found = irlnx.log_likelihood(world, cost, quadratic.agent("sophisticated", 0.6), world.demos)
    assert_allclose(found, exact.sum(), atol=3)


@pytest.mark.parametrize("backup", ["soft", "boltzmann", "max"])
def test_each_backup_has_its_own_worth_of_the_noise(world, backup):
    """One step from the end, Q is the cost now, the next state's, and what the last choice adds."""
    agent = Agent(discounts.Exponential(GAMMA), backup=backup)
    last_choice = {"soft": np.log(np.pi) / 2, "boltzmann": -0.5, "max": 0}[backup]
    q = irlnx.q_values(world, cost, agent)([[0.0]], HORIZON - 2)[0, world.actions.get_loc(0.0)]
    assert q == pytest.approx(GAMMA * (last_choice - quadratic.NOISE**2), abs=0.02)


def test_a_narrow_policy_gets_more_nodes():
    episode = following(0, 300, 0.02)
    world = small(episode, 3)
    found = irlnx.fit(world, world.demos, rewards.Linear(squares), MYOPIC, covariance=None)
    exact = 1 / (2 * np.mean((episode["acts"] - episode["obs"][:-1]) ** 2))
    assert found.params["w0"] == pytest.approx(exact, rel=2e-3)
    assert found.mdp.n_actions > 200 and found.integration_error < 0.2

    world = small(episode, 3, action_points=33)
    with pytest.warns(UserWarning, match="integral over actions is rough"):
        rough = irlnx.fit(world, world.demos, rewards.Linear(squares), MYOPIC, covariance=None)
    assert rough.mdp.n_actions == 33 and rough.integration_error > 10


@pytest.mark.parametrize("dimensions", [1, 2])
def test_clipped_actions_do_not_distort_the_fit(dimensions):
    episode = following(1, 2000, 0.5, dimensions, bound=0.8)
    assert np.mean(abs(episode["acts"]) == 0.8) > 0.25
    world = small(episode, 0.8)
    found = irlnx.fit(world, world.demos, rewards.Linear(squares), MYOPIC, dynamics="known")
    assert_allclose(found.table["estimate"], 2, atol=2.5 * found.table["stderr"].max())
    assert found.table["stderr"].max() < 0.1


def test_predictions_and_errors_are_those_of_a_normal_law(result):
    table = result.predict()
    obs = result.mdp.observations[table["state"], 0]
    deviation = np.sqrt(np.mean((table["action"] - obs) ** 2))
    assert_allclose(table["probability"], stats.norm.pdf(table["action"], obs, deviation), 1e-3)
    assert_allclose(
        table[["mean[action]", "std[action]"]], np.c_[obs, obs * 0 + deviation], atol=1e-3
    )
    assert result.stderr["miss"] == pytest.approx(result.params["miss"] * (2 / 400) ** 0.5, 1e-2)
    held = result.policy(obs[:5]).log_prob(table["action"][:5])
    assert_allclose(held, np.log(table["probability"][:5]), atol=1e-6)
    assert result.diagnostics["transitions"].sum() == 400
    assert len(plots.choices(result).collections) == len(plots.reward(result).collections) == 1


def test_the_reward_and_the_policy_are_jax_functions(result):
    weight = result.params["miss"]
    obs, acts = jnp.array([[0.2], [-0.5]]), jnp.array([[0.7], [0.1]])
    assert_allclose(jax.jit(result.reward)(obs, acts), -weight * np.array([0.25, 0.36]), 1e-5)
    slopes = jax.vmap(jax.grad(lambda x, u: result.reward(x, u).sum(), 1))(obs, acts)
    assert_allclose(slopes, -2 * weight * (acts - obs), 1e-5)
    gain = jax.jit(jax.grad(lambda x: result.policy(x).mean.sum()))(obs)
    assert_allclose(gain, 1, 1e-3)
    drawn = jax.jit(lambda key: result.policy(obs.repeat(2000, 0)).sample(key))(jax.random.key(0))
    assert_allclose(drawn.reshape(2, -1).mean(1), obs[:, 0], atol=0.03)


def test_features_in_numpy_cannot_be_traced(result):
    world = result.mdp
    policy = irlnx.policy(world, lambda obs, acts: -np.hypot(obs, acts)[:, 0], MYOPIC)
    with pytest.raises(InputError, match=r"must compute with jax\.numpy"):
        jax.jit(policy)(jnp.zeros((1, 1)))


def test_a_fit_is_saved_with_its_box(result, tmp_path):
    irlnx.save(tmp_path / "fit", result)
    loaded = irlnx.load(tmp_path / "fit", own=squares)
    assert loaded.summary() == result.summary()
    pd.testing.assert_frame_equal(loaded.predict(), result.predict())


class Pulled(nnx.Module):
    def __init__(self):
        self.mean = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        self.log_weight = nnx.Param(jnp.zeros(()))

    def __call__(self, obs, acts):
        return -jnp.exp(self.log_weight[...]) * (acts - self.mean(obs)) ** 2


def test_networks_take_the_action_apart_or_appended(result):
    world = result.mdp
    apart = irlnx.fit(world, world.demos, rewards.Network(Pulled()), MYOPIC)
    table = world.demos.to_frame()
    line = stats.linregress(world.observations[table["state"], 0], table["action"])
    assert_allclose(
        apart.policy([[0.0], [1.0]]).mean[:, 0], line.intercept + np.r_[0, line.slope], 1e-3, 1e-4
    )

    layer = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    joined = rewards.Network(layer).bind(world)
    table = joined({"network": nnx.state(layer, nnx.Param)})
    assert_allclose(table[:, -1] - table[:, 0], 2 * layer.kernel[1, 0], 1e-5)
    with pytest.raises(InputError, match="2 inputs"):
        rewards.Network(nnx.Linear(3, 1, rngs=nnx.Rngs(0))).bind(world)


def test_a_rater_scores_the_actions_that_were_taken(world, x64):
    pairs = pd.DataFrame({"first": [0, 1], "second": [2, 3], "choice": [1, 0]})
    prefs = irlnx.Preferences.from_table(pairs, world.demos)
    played = quadratic.episodes(0, "sophisticated", 1500)[:4]
    scores = [cost(x["obs"][:-1], x["acts"]).sum() for x in played]
    expected = stats.logistic.logcdf([scores[2] - scores[0], scores[1] - scores[3]]).sum()
    rater = Agent(discounts.Exponential(1.0))
    assert_allclose(irlnx.log_likelihood(world, cost, rater, prefs), expected)
    problem = irlnx.Problem(world, prefs, MODEL, rater)
    assert_allclose(problem.log_likelihood({"state": 1.0, "effort": 1.0}), expected)


def test_a_table_has_a_column_for_each_entry():
    episode = following(0, 30, 0.3, 2)
    rows = pd.DataFrame(np.hstack([episode["obs"][:-1], episode["acts"]]), columns=list("xyuv"))
    options = {"terminal": False, "action_bounds": (-3, 3), "basis_size": 4}
    world = SampledWorld.from_table(
        rows.assign(episode=0), ["x", "y"], action=["u", "v"], **options
    )
    assert_allclose(world.demos.to_frame()[["u", "v"]], episode["acts"])
    rows.loc[7, "v"] = 3.5
    with pytest.raises(InputError, match=r"7.*entry 1 of the action is 3\.5"):
        SampledWorld.from_table(rows.assign(episode=0), ["x", "y"], action=["u", "v"], **options)


@pytest.mark.parametrize(
    ("dimensions", "options", "message"),
    [
        (4, {"action_bounds": (-9, 9)}, "4 dimensions, and the limit is 3"),
        (1, {}, r"Trajectory 0, step 0.*action_bounds=\(low, high\)"),
        (1, {"action_bounds": (-0.1, 0.1)}, r"Trajectory 0, step \d+.*np\.clip"),
        (1, {"action_bounds": (9, -9)}, "the lower first"),
        (1, {"action_bounds": (-np.inf, np.inf)}, "finite bounds"),
        (2, {"action_bounds": ([-9] * 3, [9] * 3)}, "3 entries, and the actions have 2"),
        (1, {"action_bounds": 9}, r"Pass \(low, high\)"),
        (1, {"action_bounds": (-9, 9), "action_points": 3}, "action_points"),
        (1, {"action_bounds": (-9, 9), "actions": ["a"]}, "no labels"),
    ],
)
def test_bad_actions_and_bounds_are_refused(dimensions, options, message):
    with pytest.raises(InputError, match=message):
        SampledWorld.from_trajectories(following(0, 20, 0.3, dimensions), **options)
