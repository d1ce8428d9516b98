"""A cake of which any share may be eaten, against integrals by SciPy."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

import irlnx
from irlnx import MDP, Agent, Demonstrations, InputError, discounts, rewards

LOW, HIGH = 0.05, 0.9
AGENT = Agent(discounts.QuasiHyperbolic(0.6, 0.9), backup="soft")


def step(x, share):
    return {"log_cake": np.maximum(x["log_cake"] + np.log1p(-share), -9)}


def eaten(x, share):
    return {"utility": x["log_cake"] + np.log(share)}


def cake(horizon=3, **options):
    variables = {"log_cake": irlnx.Grid([-9, -5, 0])}  # Values are linear in the log of the cake.
    return MDP.from_function(step, variables, horizon=horizon, action_bounds=(LOW, HIGH), **options)


def shapes(weight, time):
    """The share eaten has a beta law, cut to the bounds. These are its two parameters."""
    return weight + 1, 0.6 * weight * sum(0.9**n for n in range(1, 3 - time)) + 1


def log_density(weight, table):
    law = stats.beta(*np.transpose([shapes(weight, t) for t in table["time"]]))
    return law.logpdf(table["action"]) - np.log(law.cdf(HIGH) - law.cdf(LOW))


def meals(seed, weight, count):
    rng, rows = np.random.default_rng(seed), []
    log_cake = rng.uniform(-1, 0, count)
    for time in range(3):
        law = stats.beta(*shapes(weight, time))
        share = law.ppf(rng.uniform(law.cdf(LOW), law.cdf(HIGH), count))
        columns = {"episode": range(count), "time": time, "log_cake": log_cake, "action": share}
        rows.append(pd.DataFrame(columns))
        log_cake = log_cake + np.log1p(-share)
    return pd.concat(rows).sort_values(["episode", "time"], ignore_index=True)


def test_a_fit_has_the_beta_laws_likelihood(tmp_path):
    table, world = meals(0, 6.0, 150), cake(action_points=None)
    demos = Demonstrations.from_table(table, world)
    result = irlnx.fit(world, demos, rewards.Linear.from_function(eaten, world), AGENT)
    weight = result.params["utility"]
    assert abs(weight - 6) < 2.5 * result.stderr["utility"] and result.integration_error < 0.22
    assert_allclose(np.log(result.predict()["probability"]), log_density(weight, table), atol=0.01)
    assert log_density(weight, table).sum() > max(
        log_density(weight * x, table).sum() for x in (0.99, 1.01)
    )
    irlnx.save(tmp_path / "fit", result)
    assert irlnx.load(tmp_path / "fit", own=[step, eaten]).summary() == result.summary()


@pytest.mark.parametrize("final", [False, True])
def test_the_soft_value_is_the_log_of_an_integral(x64, final):
    world = cake(2, action_points=129, final=final)
    reward = rewards.Linear.from_function(eaten, world)({"utility": 2.0})
    start, share = world.states.get_loc((0, 0.0)), world.actions[40]
    last_choice = np.log(integrate.quad(np.square, LOW, HIGH)[0])
    expected = 2 * np.log(share) + 0.54 * (2 * np.log1p(-share) + last_choice)
    assert_allclose(irlnx.q_values(world, reward, AGENT)[start, 40], expected, 1e-6)

    chances = irlnx.policy(world, reward, AGENT)[start, :129]
    mean = stats.beta(3, 2.08).expect(lb=LOW, ub=HIGH, conditional=True)
    assert_allclose(chances @ np.array(world.actions[:129], float), mean, 1e-6)
    drawn = irlnx.simulate(0, world, reward, AGENT, 2000).to_frame().query("time == 1")
    assert drawn["action"].mean() == pytest.approx(0.675, abs=0.02)


def test_a_limit_that_depends_on_the_state_names_the_remedy():
    with pytest.raises(InputError, match="share"):
        cake(available=lambda x, action: action < x["log_cake"])


def test_a_narrow_policy_is_not_simulated_and_its_changed_worlds_are_refined():
    def choice():
        return MDP.from_function(lambda x, u: {}, {"x": [0]}, action_bounds=(0, 1), horizon=1)

    world, actions = choice(), np.random.default_rng(0).normal(0.3, 0.01, 200)
    model = rewards.Linear.from_function(lambda x, u: {"miss": -((u - 0.3) ** 2)}, world)
    with pytest.raises(InputError, match="larger action_points="):
        irlnx.simulate(0, world, model({"miss": 5000.0}), AGENT, 10)
    rows = pd.DataFrame({"episode": range(200), "x": 0, "action": actions})
    result = irlnx.fit(world, Demonstrations.from_table(rows, world), model, AGENT)
    assert result.welfare(choice()).loc["gain", "estimate"] == pytest.approx(0, abs=1e-9)
    table = result.what_if(choice())
    assert table["action"] @ table["probability"] == pytest.approx(0.3, abs=1e-3)
