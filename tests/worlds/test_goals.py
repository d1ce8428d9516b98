"""Episodes that each have a goal, against a world written out for each goal and against routes."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import irlnx
from irlnx import MDP, Agent, Demonstrations, InputError, aggregators, discounts, envs
from irlnx.planning.select import select_solver
from irlnx.planning.solvers.routes import RecursiveLogit
from irlnx.rewards import Linear
from tests.conftest import jax_kernels

LOGIT = Agent(discounts.Exponential(1.0), backup="soft")
COLUMNS = ["state", "action", "next_state"]
FORK = [("o", 0, "a"), ("o", 1, "b"), ("a", 0, "d"), ("b", 0, "c"), ("c", 0, "d"), ("o", 2, "x")]


@pytest.mark.parametrize("loop", [[], [("x", 0, "y"), ("y", 0, "x")]], ids=["no exit", "a loop"])
def test_a_dead_end_is_never_entered(x64, loop):
    mdp = MDP.from_table(pd.DataFrame(FORK + loop, columns=COLUMNS), dead_ends=True)
    reward = -np.ones(mdp.available.shape)
    expected = softmax([-2, -3, -np.inf])
    np.testing.assert_allclose(
        irlnx.policy(mdp.with_goal("d"), reward, LOGIT)[0], expected, atol=1e-7
    )
    trip = pd.DataFrame({"episode": 0, "state": list("obc"), "action": [1, 0, 0], "to": "d"})
    demos = Demonstrations.from_table(trip, mdp, goal="to")
    assert irlnx.log_likelihood(mdp, reward, LOGIT, demos) == pytest.approx(np.log(expected[1]))
    if loop:
        with pytest.raises(irlnx.ConvergenceError, match=r"from state 'x', state 'y'.*with_goal"):
            irlnx.policy(mdp, reward, LOGIT)
    with pytest.raises(InputError, match=r"row 0: after state 'o', action 2, the goal, state 'd'"):
        Demonstrations.from_table(trip[:1].assign(action=2), mdp, goal="to")
    with pytest.raises(InputError, match="row 2: the episode is at its goal"):
        Demonstrations.from_table(trip.assign(to="c"), mdp, goal="to")
    with pytest.raises(InputError, match="one goal"):
        Demonstrations.from_table(trip.assign(to=list("ddc")), mdp, goal="to")


def town(size, slip=0.0):
    """A generated town in which a move may go wrong, and leave the driver where they were."""
    task = envs.roads(size)
    moves = task.mdp.transitions.assign(probability=1 - slip)
    slips = moves.assign(next_state=moves["state"], probability=slip)
    return MDP.from_table(pd.concat([moves, slips]), actions=task.mdp.actions), task


CASES = {
    "logit": (LOGIT.replace(beta=1.2, lapse=0.1), 0.0, None, 3),
    "hyperbolic": (Agent(discounts.Hyperbolic(0.3), backup="soft"), 0.2, 6, 9),
    "resolute": (Agent(discounts.Hyperbolic(0.3), "resolute"), 0.0, 6, 3),
    "present bias": (
        Agent(discounts.QuasiHyperbolic(0.7, 1.0), "naive", backup="soft"),
        0.2,
        None,
        9,
    ),
    "risk": (Agent(discounts.Exponential(0.9), risk=irlnx.risk.CVaR(0.5)), 0.2, 4, 3),
    "aggregator": (Agent(aggregators.Mean(), backup="boltzmann"), 0.2, 4, 3),
}


@pytest.mark.parametrize("case", CASES)
def test_each_trip_is_planned_in_the_world_where_its_goal_is_terminal(x64, case):
    agent, slip, horizon, size = CASES[case]
    mdp, task = town(size, slip)
    mdp = mdp.with_horizon(horizon)
    random = mdp.available / mdp.available.sum(1, keepdims=True)
    demos = irlnx.simulate(0, mdp, policy=random, episodes=21, steps=4, goals=[4, 8])
    assert isinstance(select_solver(mdp, agent, np.float64, demos=demos), RecursiveLogit) == (
        case == "logit"
    )
    expected = 0
    for goal, rows in demos.to_frame().groupby("goal"):
        own = MDP.from_table(mdp.transitions, terminal=[goal], horizon=horizon, actions=mdp.actions)
        expected += irlnx.log_likelihood(
            own, task.reward, agent, Demonstrations.from_table(rows, own)
        )
    assert irlnx.log_likelihood(mdp, task.reward, agent, demos) == pytest.approx(
        float(expected), rel=1e-7
    )


def test_a_gamble_may_lead_where_the_goal_is_out_of_reach(x64):
    rows = [
        ("o", 0, "d", 0.5),
        ("o", 0, "x", 0.5),
        ("o", 1, "d", 1),
        ("o", 2, "e", 1),
        ("x", 0, "e", 1),
    ]
    mdp = MDP.from_table(pd.DataFrame(rows, columns=[*COLUMNS, "probability"]), dead_ends=True)
    q = irlnx.q_values(mdp.with_goal("d"), -np.ones((4, 3)), LOGIT)
    np.testing.assert_allclose(q[0], [-1.5, -1, -np.inf])


@pytest.fixture(scope="module")
def fitted():
    task = envs.roads(4)
    demos = irlnx.simulate(0, task.mdp, task.reward, LOGIT, 300, steps=60, goals=[0, 6, 15])
    return irlnx.fit(task.mdp, demos, Linear(task.features, task.names), LOGIT)


def test_the_factorisation_has_the_derivatives_of_the_likelihood(x64, fitted):
    problem = irlnx.Problem(fitted.mdp, fitted.demos, fitted.model, LOGIT)

    def value(weights):
        return problem.log_likelihood(dict(zip(fitted.params, weights, strict=True)))

    best, steps = np.array(list(fitted.params.values())), 1e-3 * np.eye(2)
    hessian = [
        [
            value(best + u + v) - value(best + u - v) - value(best - u + v) + value(best - u - v)
            for u in steps
        ]
        for v in steps
    ]
    np.testing.assert_allclose(
        fitted.covariance, np.linalg.inv(-np.array(hessian) / 4e-6), rtol=1e-3
    )
    assert np.isnan(value([-0.1, 0.0]))
    assert np.isfinite(jax.hessian(value)(np.array([-150.0, 0.0]))).all()  # Here z is 1e-400.
    with jax_kernels():
        found = irlnx.log_likelihood(
            fitted.mdp, fitted.reward, LOGIT.replace(lapse=0.0), fitted.demos
        )
    assert found == pytest.approx(fitted.log_likelihood)


def test_flows_when_a_crossing_is_closed_or_tolled(fitted, tmp_path):
    irlnx.save(tmp_path / "fit.irlnx", fitted)
    result = irlnx.load(tmp_path / "fit.irlnx")
    flows = result.what_if()
    features = np.asarray(result.model.features)[result.mdp.available]
    seen = result.demos.counts()[result.mdp.available]
    np.testing.assert_allclose(flows["flow"] @ features, seen @ features, rtol=1e-6)
    closed = result.what_if(result.mdp.without(5)).set_index(["state", "action"])["flow"]
    stepwise = result.what_if(result.mdp.without(5), steps=60)
    np.testing.assert_allclose(stepwise["flow"], closed, atol=1e-4)
    trips = result.demos.to_frame().groupby("episode").first()
    assert closed[5].sum() == pytest.approx((trips["state"] == 5).sum())
    toll = 40.0 * (result.mdp.matrix @ (result.mdp.states == 5)).reshape(16, 4)
    tolled = result.what_if(reward=result.reward - toll).set_index(["state", "action"])["flow"]
    np.testing.assert_allclose(tolled[closed.index], closed, atol=1e-6)
    with pytest.raises(InputError, match="of the trips cannot be made"):
        result.what_if(result.mdp.without([1, 4]))


def test_route_choice(data, optimised):
    turns = data / "routes" / "turns.csv"
    mdp = MDP.from_table(turns, dead_ends=True)
    trips = data / "routes" / "trips.csv"
    demos = Demonstrations.from_table(trips, mdp, episode="trip", goal="destination")
    result = irlnx.fit(mdp, demos, Linear.from_table(turns, mdp), LOGIT)
    assert result.log_likelihood == pytest.approx(-6302.929, abs=1e-3)
    np.testing.assert_allclose(
        result.table["estimate"], [-2.4941, -0.9331, -0.4111, -4.4588], atol=1e-4
    )
    np.testing.assert_allclose(result.table["stderr"], [0.0644, 0.0263, 0.0103, 0.1128], atol=1e-4)
