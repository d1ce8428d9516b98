"""Episodes that each have a goal, against a world written out for each goal and against routes."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import irlnx
from irlnx import MDP, Agent, Demonstrations, InputError, aggregators, discounts, envs, prediction
from irlnx.planning.select import select_solver
from irlnx.planning.solvers.routes import RecursiveLogit
from irlnx.rewards import Linear, Tabular, Unknown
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
    if not loop:
        with pytest.raises(InputError, match="each episode needs a goal"):
            Demonstrations.from_table(trip, mdp)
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
    assert np.isfinite(jax.hessian(value)(np.array([-100.0, 0.0]))).all()  # Here exp(V) is tiny.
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


def test_second_derivatives_are_right_when_each_goal_has_a_fixed_point(x64):
    task = envs.roads(3)
    agent = Agent(discounts.Exponential(0.9), backup="soft")
    demos = irlnx.simulate(0, task.mdp, task.reward, LOGIT, 20, steps=9, goals=[4, 8])
    slope = jax.jit(
        jax.grad(lambda s: irlnx.log_likelihood(task.mdp, s * task.reward, agent, demos))
    )
    assert jax.jvp(slope, (1.0,), (1.0,))[1] == pytest.approx(
        (slope(1.0001) - slope(0.9999)) / 2e-4
    )


def test_welfare_under_an_aggregator_is_a_mean_over_the_trips(x64):
    mdp = MDP.from_table(pd.DataFrame(FORK, columns=COLUMNS), dead_ends=True)
    trips = {"episode": [0, 0, 1], "state": list("oab"), "action": 0, "goal": list("ddc")}
    demos = Demonstrations.from_table(pd.DataFrame(trips), mdp, goal="goal")
    reward = mdp.state_reward(pd.Series({"o": -1.0, "a": -2, "b": -3, "c": -8, "d": 0, "x": 0}))
    agent = Agent(aggregators.Mean())
    result = irlnx.fit(mdp, demos, reward, agent, learn=["beta"], penalty=lambda p: p["beta"])
    routes = np.array([-1.5, -4.0])
    expected = (softmax(result.params["beta"] * routes) @ routes - 3) / 2
    assert result.welfare(intervals=False)["estimate"].item() == pytest.approx(expected)


def test_a_problem_with_goals_works_in_float32(fitted):
    problem = irlnx.Problem(fitted.mdp, fitted.demos, fitted.model, LOGIT)
    assert problem.log_likelihood(fitted.params) == pytest.approx(fitted.log_likelihood, rel=1e-4)


@pytest.mark.parametrize("options", [{"search": False}, {"held_out": 0.2}, {}], ids=str)
def test_every_kind_of_descent_finds_weights_at_which_values_are_finite(fitted, options):
    model = fitted.model if options else Tabular()
    penalty = {} if options else {"penalty": 0.01}
    result = irlnx.fit(fitted.mdp, fitted.demos, model, LOGIT, **options, **penalty)
    assert result.log_likelihood > fitted.log_likelihood - 3


def test_a_trip_may_end_where_a_closure_leaves_no_way_out():
    rows = [
        (0, "a", 1),
        (0, "b", 3),
        (3, "a", 1),
        (1, "a", 2),
        (0, "c", 2),
        (2, "a", 0),
        (3, "b", 0),
    ]
    mdp = MDP.from_table(pd.DataFrame(rows, columns=COLUMNS))
    trips = {"episode": [0, 1, 2, 2], "state": [0, 0, 0, 3], "action": list("aaba"), "goal": 1}
    demos = Demonstrations.from_table(pd.DataFrame(trips), mdp, goal="goal")
    result = irlnx.fit(mdp, demos, Linear(np.ones((4, 3, 1)), ["step"]), LOGIT)
    flow = result.what_if(mdp.without(2)).set_index(["state", "action"])["flow"]
    assert flow[0, "a"] + flow[3, "a"] == pytest.approx(3)


def test_values_may_be_large_along_a_long_path(x64):
    rows = [(state, action, state + 1) for state in range(120) for action in (0, 1)]
    mdp = MDP.from_table(pd.DataFrame(rows, columns=COLUMNS), terminal=[120])
    trip = pd.DataFrame({"episode": 0, "state": range(120), "action": 0, "goal": 120})
    demos = Demonstrations.from_table(trip, mdp, goal="goal")
    found = irlnx.log_likelihood(mdp, np.tile([5.0, 4.0], (121, 1)), LOGIT, demos)
    assert found == pytest.approx(120 * np.log(softmax([5, 4])[0]))


def test_flows_follow_the_drivers_belief_and_the_true_roads(x64):
    rows = [(0, "a", 1), (0, "b", 2), (1, "a", 3), (2, "a", 3)]
    true = MDP.from_table(pd.DataFrame(rows, columns=COLUMNS), terminal=[3], states=range(4))
    jammed = true.transitions.assign(probability=[0.5, 1, 1, 1])
    jammed.loc[4] = 0, "a", 0, 0.5
    mdp = true.with_belief(MDP.from_table(jammed, terminal=[3], states=range(4)))
    trips = {"episode": np.arange(8) // 2, "state": [0, 1, 0, 2, 0, 2, 0, 2], "goal": 3}
    trips = pd.DataFrame(trips | {"action": list("aabababa")})
    demos = Demonstrations.from_table(trips, mdp, goal="goal")
    result = irlnx.fit(mdp, demos, Linear(np.ones((4, 2, 1)), ["step"]), LOGIT)
    np.testing.assert_allclose(result.what_if()["flow"], [1, 3, 1, 3], atol=1e-4)


def test_drivers_with_covariates_make_their_own_trips(fitted):
    mdp, model = fitted.mdp, fitted.model
    groups = []
    for group, (minutes, goal) in enumerate([(-3.0, 0), (-1.6, 15)]):
        reward = model({"minutes": minutes, "side_street": -0.5})
        trips = irlnx.simulate(group, mdp, reward, LOGIT, 100 + 50 * group, steps=60, goals=[goal])
        groups.append(trips.to_frame().assign(subject=lambda x, g=group: x["episode"] % 5 + 5 * g))
    demos = Demonstrations.from_table(pd.concat(groups), mdp, goal="goal")
    subjects = pd.DataFrame({"group": np.arange(10) // 5})
    covariates = dict.fromkeys(model.names, "group")
    result = irlnx.fit_population(
        mdp, demos, model, LOGIT, covariates=covariates, subjects=subjects
    )
    apart = [
        irlnx.fit(mdp, Demonstrations.from_table(x, mdp, goal="goal"), model, LOGIT) for x in groups
    ]
    expected = sum(x.what_if()["flow"] for x in apart)
    np.testing.assert_allclose(result.what_if()["flow"], expected, rtol=2e-3, atol=1e-3)


def test_a_random_effect_may_reach_values_that_diverge(fitted):
    trips = fitted.demos.to_frame()
    trips["subject"] = trips["episode"] % 10
    demos = Demonstrations.from_table(trips, fitted.mdp, goal="goal")
    arguments = fitted.mdp, demos, fitted.model, LOGIT
    result = irlnx.fit_population(*arguments, varying=["minutes"], fixed={"spread(minutes)": 0.2})

    # The integral again, on a grid. Where values diverge no trip ends, so the likelihood is zero.
    grid = np.linspace(-8, 8, 161)
    minutes, side_street = result.params["minutes"] + 0.2 * grid, result.params["side_street"]
    rewards = np.asarray(fitted.model.features) @ np.broadcast_arrays(minutes, side_street)
    with jax.enable_x64(True):
        chances = jax.vmap(
            lambda reward: prediction.by_decision(fitted.mdp, reward, LOGIT, demos)["probability"],
            2,
        )(rewards)
    frame = demos.to_frame()
    taken = np.asarray(chances)[:, frame.index, fitted.mdp.actions.get_indexer(frame["action"])]
    assert np.isnan(taken[-1]).all()
    by_subject = pd.DataFrame(np.nan_to_num(taken.T)).groupby(frame["subject"]).prod()
    expected = np.log(by_subject @ softmax(-(grid**2) / 2)).sum()
    assert result.log_likelihood == pytest.approx(expected, abs=1e-3)
    assert result.what_if()["flow"].sum() == pytest.approx(len(trips), rel=0.05)


def line(step=lambda x, action: {"node": np.clip(x["node"] + action, 0, 3)}, **keywords):
    return MDP.from_function(step, {"node": range(4)}, [-1, 1], **keywords)


def test_where_time_is_a_variable_a_trip_must_arrive_by_the_horizon(x64):
    trip = pd.DataFrame({"episode": 0, "node": [0, 1, 2], "action": 1, "goal": 3})
    with pytest.raises(InputError, match="final=True"):
        Demonstrations.from_table(trip, line(horizon=4), goal="goal")
    with pytest.raises(InputError, match="final=True"):
        line(horizon=4).without({"node": 2})
    mdp = line(horizon=4, final=True)
    demos = Demonstrations.from_table(trip, mdp, goal="goal")
    model = Linear.from_function(lambda x, a: {"step": 1}, mdp, final=lambda x: {"late": x["time"]})
    # The only other way to arrive in time is to bump into the wall first.
    found = irlnx.log_likelihood(mdp, model({"step": -1.0, "late": 0.0}), LOGIT, demos)
    assert found == pytest.approx(np.log(softmax([-3, -4])[0]))
    with pytest.raises(InputError, match="no final payment"):
        irlnx.fit(mdp, demos, model, LOGIT)


def test_unknown_dynamics_are_learnt_from_trips():
    def slipping(x, action, params):
        moved = {"node": np.clip(x["node"] + action, 0, 3)}
        return [(params["grip"], moved), (1 - params["grip"], {})]

    true, mdp = (line(slipping, unknowns={"grip": Unknown(x, low=0, high=1)}) for x in (0.7, 0.5))
    model = Linear.from_function(lambda x, a: {"step": 1}, mdp)
    demos = irlnx.simulate(0, true, model({"step": -1.5}), LOGIT, 200, steps=60, goals=[0, 3])
    trips = demos.to_frame()
    could_move = (trips["node"] + trips["action"]).between(0, 3)
    share = (trips["next_node"] != trips["node"])[could_move].mean()
    result = irlnx.fit(mdp, demos, model, LOGIT, learn=["grip"])
    assert result.params["grip"] == pytest.approx(share, abs=2e-3)
    unfinished = Demonstrations.from_table(trips.drop(columns="next_node"), mdp, goal="goal")
    with pytest.raises(InputError, match="may have ended or been cut short"):
        irlnx.fit(mdp, unfinished, model, LOGIT, learn=["grip"])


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
