"""Worlds known only by samples, against tables, closed forms and published estimates."""

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import irlnx
from irlnx import Agent, InputError, SampledWorld, plots, rewards
from irlnx import aggregators as G
from irlnx import discounts as D
from irlnx.estimation import approximation
from irlnx.likelihood.conditions import Condition
from irlnx.likelihood.specification import Specification
from irlnx.planning.acting import Plan
from irlnx.planning.select import select_solver
from irlnx.planning.solvers import sampled
from irlnx.worlds.sampled import bases

SOFT = Agent(D.Hyperbolic(0.7).truncated(4), "naive", backup="soft")
RNG = np.random.default_rng(0)
FEATURES = RNG.normal(size=(7, 3, 2))
REWARD = FEATURES @ [1.0, -0.6]
HIDDEN = irlnx.MDP.from_dense(RNG.dirichlet(np.full(7, 0.6), (7, 3)), terminal=[6])


def log_of(episodes, seed=0):
    """Up to five decisions each, with where they led. State 6 ends an episode."""
    rng, rows = np.random.default_rng(seed), []
    chances = np.asarray(irlnx.policy(HIDDEN, REWARD, SOFT)).cumsum(1)
    moves = HIDDEN.matrix.toarray().cumsum(1)
    episode, state = np.arange(episodes), rng.integers(6, size=episodes)
    for time in range(5):
        action = (chances[state, :-1] < rng.random((len(state), 1))).sum(1)
        after = (moves[3 * state + action, :-1] < rng.random((len(state), 1))).sum(1)
        columns = {"episode": episode, "time": time, "state": state, "action": action}
        rows.append(pd.DataFrame(columns | {"next_state": after, "terminated": after == 6}))
        episode, state = episode[after < 6], after[after < 6]
    return pd.concat(rows).sort_values(["episode", "time"], ignore_index=True)


def both(log, horizon=None):
    table = irlnx.estimate_world(log, horizon=horizon, states=range(7))
    return table, SampledWorld.from_table(log, "state", basis="one_hot", horizon=horizon)


def looked_up(array):
    return lambda obs: array[obs[:, 0].astype(int)]


LOG = log_of(1500)
STATES = np.arange(6.0)[:, None]


@pytest.mark.parametrize(
    ("horizon", "agent"),
    [
        (5, Agent(D.Hyperbolic(0.7), lapse=0.1)),
        (5, Agent(D.Hyperbolic(0.7), "naive", backup="boltzmann")),
        (5, Agent(D.Vector([1, 0, 0.8, 0.5]), "resolute", rescale=False)),
        (None, Agent(D.Bounded(2), "resolute")),
        (None, Agent(D.QuasiHyperbolic(0.6, 0.9), backup="soft")),
        (5, Agent(G.Sharpe(0.1) + G.Max(0.9))),
        (5, Agent(G.Sum(0.9) - G.Variance(), backup="boltzmann")),
        (None, Agent(G.Mean())),
    ],
    ids=str,
)
def test_a_one_hot_basis_has_the_q_of_the_estimated_table(horizon, agent, x64):
    table, world = both(LOG, horizon)
    expected = irlnx.solve(table.mdp, REWARD, agent, steps=5)
    q = irlnx.q_values(world, looked_up(REWARD), agent, steps=5)
    times = range(5) if expected.q.ndim == 3 else [0]
    found = np.array([q(STATES, time) for time in times])
    assert_allclose(found, np.reshape(expected.q, (-1, 7, 3))[:, :6], atol=1e-7)
    chances = irlnx.policy(world, looked_up(REWARD), agent, steps=5)(STATES)
    assert_allclose(chances, np.reshape(expected.policy, (-1, 7, 3))[0, :6], atol=1e-7)


@pytest.mark.parametrize(
    ("horizon", "agent", "stored"),
    [
        (5, Agent(D.Hyperbolic(0.3), backup="soft"), 0),
        (5, Agent(G.Max(0.8), backup="boltzmann"), 2**25),
    ],
    ids=["recomputed", "aggregator"],
)
def test_a_one_hot_basis_gives_the_fit_of_the_estimated_table(horizon, agent, stored, monkeypatch):
    monkeypatch.setattr(sampled, "_STORED", stored)
    (table, world), options = (
        both(LOG, horizon),
        {"learn": list(agent.discount.params), "search": False},
    )
    model = rewards.Linear(FEATURES)
    expected = irlnx.fit(table.mdp, table.demos, model, agent, dynamics="estimated", **options)
    result = irlnx.fit(world, world.demos, rewards.Linear(looked_up(FEATURES)), agent, **options)
    columns = ["estimate", "stderr"]
    assert_allclose(result.table[columns], expected.table[columns], atol=1e-6)
    assert_allclose(result.log_likelihood, expected.log_likelihood, atol=1e-6)
    assert_allclose(result.predict()["probability"], expected.predict()["probability"], atol=1e-6)


def test_errors_grow_by_the_spread_that_other_transitions_would_cause(tmp_path):
    table, rng = irlnx.estimate_world(LOG, states=range(7)), np.random.default_rng(1)
    irlnx.save(tmp_path / "world", table)
    table, options = irlnx.load(tmp_path / "world"), {"learn": ["k"], "search": False}
    data = table.demos, rewards.Linear(FEATURES), SOFT
    known, wider = (irlnx.fit(table.mdp, *data, dynamics=x, **options) for x in ("known", None))
    counts, chances = table.demos.counts().astype(int).ravel(), table.mdp.matrix.toarray()

    def refitted():
        drawn = rng.multinomial(counts[:18], chances[:18]) / counts[:18, None]
        mdp = irlnx.MDP.from_dense(np.pad(drawn, ((0, 3), (0, 0))).reshape(7, 3, 7), terminal=[6])
        return irlnx.fit(mdp, *data, covariance=None, **options).table["estimate"]

    spread = np.std([refitted() for _ in range(100)], 0)
    assert_allclose(
        np.sqrt(wider.table["stderr"] ** 2 - known.table["stderr"] ** 2), spread, rtol=0.2
    )
    widths = [np.diff(x.intervals("profile", names="k")[["low", "high"]]) for x in (known, wider)]
    assert_allclose(widths[1] / widths[0], wider.stderr["k"] / known.stderr["k"], rtol=0.02)
    assert "allowing for the estimated dynamics" in wider.summary()
    with pytest.raises(InputError, match="needs a world from estimate_world"):
        irlnx.fit(HIDDEN, *data, dynamics="estimated")


# Action 1 pushes a drifting point at a cost, and the reward is where the point is. With a linear
# reward the gain of a push is the same everywhere: the discounted sum of its fading effect.


def gain(k, steps, push=0.5):
    n = np.arange(1, steps + 1)
    return push * np.sum(0.8 ** (n - 1) / (1 + k * n))


def drifting(episodes, seed=0, irrelevant=0, chance=None, push=0.5):
    rng = np.random.default_rng(seed)
    obs, acts = [rng.normal(size=(episodes, 1 + irrelevant))], []
    for time in range(8):
        odds = np.exp(3 * gain(0.5, 7 - time, push) - 1.5 - obs[-1][:, 0] * (irrelevant > 0))
        acts.append(rng.random(episodes) < (odds / (1 + odds) if chance is None else chance))
        obs.append(0.8 * obs[-1] + 0.2 * rng.normal(size=obs[0].shape))
        obs[-1][:, 0] += push * (acts[-1] - 0.5)
    pairs = zip(np.stack(obs, 1), np.stack(acts, 1), strict=True)
    return [{"obs": x, "acts": a, "terminal": False} for x, a in pairs]


def place_and_push(obs):
    return np.stack(np.broadcast_arrays(obs[:, :1], [0, 1]), -1)


@pytest.fixture(scope="module")
def drift():
    world = SampledWorld.from_trajectories(drifting(6000), horizon=8)
    agent = Agent(D.Hyperbolic(0.1), "naive", backup="soft")
    model = rewards.Linear(place_and_push, ["place", "push"])
    return irlnx.fit(world, world.demos, model, agent, learn=["k"], search=False)


def test_a_reward_and_a_discount_from_continuous_states(drift):
    errors = (drift.table["estimate"] - [3, -1.5, 0.5]) / drift.table["stderr"]
    assert drift.converged and not drift.notes and errors.abs().max() < 2.5
    assert drift.stderr["k"] < 0.15
    unseen = np.linspace(-1, 1, 7)[:, None] + 0.0123
    for time in (0, 5, 7):
        odds = np.diff(np.log(drift.policy(unseen, time)))
        assert_allclose(odds, 3 * gain(0.5, 7 - time) - 1.5, atol=0.12)
    assert_allclose(
        drift.reward(unseen), place_and_push(unseen) @ drift.table["estimate"].to_numpy()[:2]
    )
    assert drift.diagnostics["bias"].max() < 0.1 < drift.diagnostics["error"].min()


def test_a_discount_that_only_the_regression_pins_down_is_reported():
    # With no horizon the log-odds are one number, which cannot tell k from the reward's scale.
    world = SampledWorld.from_trajectories(drifting(300, 9, chance=0.7), basis_size=48)
    model = rewards.Linear(lambda obs: obs, ["place"])
    learnt = irlnx.fit(world, world.demos, model, SOFT, learn=["k"], search=False)
    assert (learnt.table["status"] == "poor dynamics").all()
    assert any("hold the agent's parameters fixed" in note for note in learnt.notes)
    assert not irlnx.fit(world, world.demos, model, SOFT).notes


def test_compare_finds_the_stance(drift):
    agents = {x: Agent(D.Hyperbolic(0.5), x, backup="soft") for x in ("resolute", "naive")}
    ranked = irlnx.compare(
        drift.mdp, drift.demos[:600], drift.model, agents, folds=2, covariance=None
    )
    assert (
        ranked.best == "naive"
        and ranked.table["behind"]["resolute"] > 2 * ranked.table["behind_se"]["resolute"]
    )


def test_a_fitted_reward_plans_again_where_the_push_is_reversed(drift):
    world = SampledWorld.from_trajectories(drifting(4000, 1, chance=0.5, push=-0.5), horizon=8)
    chances = irlnx.policy(world, drift.reward, drift.agent)([[0.1], [-0.3]])
    assert_allclose(np.diff(np.log(chances)), 3 * gain(0.5, 7, -0.5) - 1.5, atol=0.2)


def test_a_fit_is_saved_with_its_world_and_knows_its_own_features(drift, tmp_path):
    irlnx.save(path := tmp_path / "fit", drift)
    loaded = irlnx.load(path, own=[place_and_push])
    assert_allclose(loaded.policy([[0.3]], 2), drift.policy([[0.3]], 2))
    assert loaded.summary() == drift.summary()
    with pytest.raises(InputError, match=r"place_and_push.*own=\["):
        irlnx.load(path)

    def doubled(obs):
        return 2 * place_and_push(obs)

    doubled.__name__ = "place_and_push"
    with pytest.raises(InputError, match="another reward than the one that was saved"):
        irlnx.load(path, own=doubled)


def test_plots_and_what_needs_a_table(drift):
    from matplotlib.figure import Figure

    ax = plots.reward(drift, ax=Figure().subplots())
    x, y = ax.lines[1].get_data()
    assert_allclose(y, drift.reward(x)[:, 1])
    dots = plots.choices(drift, ax=Figure().subplots()).collections[0].get_offsets()
    assert_allclose(*dots.T, atol=0.1)
    world, model, agent = drift.mdp, drift.model, drift.agent
    other = SampledWorld.from_trajectories(drifting(6000, 1), horizon=8)
    for call, message in [
        (lambda: irlnx.simulate(0, world, drift.reward, agent, episodes=1), "needs a tabular"),
        (lambda: irlnx.fit(world, world.demos, rewards.Tabular(), agent), "needs a tabular"),
        (lambda: irlnx.fit(world, other.demos, model, agent), "not this world's demonstrations"),
        (lambda: irlnx.fit(world, world.demos, rewards.Linear(FEATURES), agent), "be a function"),
        (lambda: irlnx.fit(world, world.demos, rewards.Linear(np.ravel), agent), r"\[n, A, F\]"),
        (
            lambda: irlnx.policy(world, drift.reward, agent.replace(risk=irlnx.risk.CVaR(0.5))),
            "risk=",
        ),
        (lambda: drift.policy([[0.0, 1.0]]), r"observations are \[n, 1\]"),
        (lambda: drift.policy([[np.nan]]), "must be finite"),
        (lambda: drift.policy([[0.0], [1.0, 2.0]]), "ragged"),
        (
            lambda: rewards.Linear(lambda obs: obs - obs.mean()).bind(world),
            "which others come with",
        ),
        (lambda: drift.policy([[0.0]], 8), "covers steps 0 to 7"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_a_learnt_basis_keeps_only_what_bears_on_decisions():
    world = SampledWorld.from_trajectories(drifting(3000, irrelevant=20), horizon=8)
    axes = world._approximation.basis.axes
    assert axes.shape == (21, 1) and not axes[1:].any()


def test_little_support_and_a_poor_fit_are_reported():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (4000, 2))
    acts = (x[:, 0] > 0).astype(int)
    log = {"obs": x, "acts": acts, "next_obs": np.sin(9 * x + acts[:, None]), "dones": 0 * acts}
    world = SampledWorld.from_trajectories(log)
    agent = Agent(D.Exponential(0.95).truncated(40), "naive", backup="soft")
    model = rewards.Linear(lambda obs: obs[:, :1])
    with pytest.warns(irlnx.ConvergenceWarning):
        result = irlnx.fit(
            world,
            world.demos,
            model,
            agent,
            start={"w0": 9.0},
            max_steps=1,
            search=False,
            covariance=None,
            optimizer=optax.sgd(0.0),
        )
    text = " ".join(result.notes)
    assert "Little support" in text and "the expectation is off by" in text
    assert "np.int" not in text
    assert np.abs(result.q_values(x)).max() < 9 * 20 + 20


def test_a_regression_that_would_diverge_is_held_in_range_and_reported():
    x = np.random.default_rng(0).normal(size=(2000, 1))
    acts = np.arange(2000) % 2
    world = SampledWorld.from_trajectories(
        {"obs": x, "acts": acts, "next_obs": 1.5 * x, "dones": 0 * acts}, basis_size=1
    )
    plan = Plan(world, lambda obs: obs, Agent(D.Bounded(30), "naive"), None)
    assert approximation.growth(plan) > 100
    assert "recursion diverges" in " ".join(
        approximation.notes(plan, approximation.diagnostics(plan, world.demos))
    )
    assert np.abs(plan.q_values(x)).max() < 2 * 31 * np.abs(1.5 * x).max()


def test_the_gradient_is_right_at_a_reward_of_zero(x64):
    world = SampledWorld.from_trajectories(drifting(300), horizon=8)
    spec = Specification.of([Condition(world, world.demos, rewards.Linear(place_and_push), SOFT)])
    slope = jax.jit(jax.grad(jax.device_put(spec.objective).loss))
    assert_allclose(slope(np.zeros(2)), slope(np.full(2, 1e-5)), rtol=0.05)


def test_a_fitted_agent_looks_as_far_ahead_as_it_did_in_the_fit():
    episodes = [x | {"terminal": True} for x in drifting(100)]
    world = SampledWorld.from_trajectories(episodes, basis_size=4)
    agent = Agent(D.Exponential(0.9), backup="soft")
    depths = [
        select_solver(world, x, np.float32, learn=learn).assumed_depth
        for x, learn in [
            (agent, ()),
            (Agent(G.Sum(0.9)), ()),
            (Agent(D.Exponential(1.0)), ("gamma",)),
            (Agent(D.Exponential(1.0)), ()),
            *((Agent(D.GeneralizedHyperbolic(1.0, s)), ("s",)) for s in (0.5, 2.0)),
        ]
    ]
    assert depths == [None, None, None, 8, 8, 8]


def test_a_finite_game_is_as_good_as_the_equilibrium(x64, monkeypatch):
    monkeypatch.setattr(bases.Approximation, "is_exact", False)
    (table, world), agent = both(LOG), Agent(D.Hyperbolic(0.7).truncated(4), backup="soft")
    found = irlnx.q_values(world, looked_up(REWARD), agent)(STATES)
    assert 0 < np.abs(found - irlnx.q_values(table.mdp, REWARD, agent)[:6]).max() < 1e-4


def test_a_rare_reset_leaks_no_value():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, 2000)
    resets = (x > 0.7) & (rng.random(2000) < 0.05)
    log = {"obs": x, "acts": resets, "next_obs": np.where(resets, 0.1, x), "dones": 0 * resets}
    world = SampledWorld.from_trajectories(log)
    q = irlnx.q_values(world, lambda obs: 1000 + obs, Agent(D.Bounded(1), "naive"))([0.3, 0.9])
    assert_allclose(q, 2000 + np.array([[0.6, 0.4], [1.8, 1.0]]), atol=0.02)


def test_a_geometric_tail_needs_no_look_ahead_and_others_do():
    world = SampledWorld.from_trajectories(drifting(3000, chance=0.5))
    with jax.enable_x64(True):
        q = irlnx.q_values(world, lambda obs: obs, Agent(D.Exponential(0.9)))([[0.0], [0.4]])
    assert_allclose(np.diff(q), 0.5 * 0.9 / (1 - 0.9 * 0.8), atol=0.1)
    with pytest.raises(InputError, match=r"discount.truncated\(n\)"):
        irlnx.policy(world, lambda obs: obs, Agent(D.Hyperbolic(1.0)))


def test_the_basis_does_not_depend_on_units():
    plain = drifting(300, irrelevant=1)
    scaled = [x | {"obs": x["obs"] * [1e-6, 1e6] + [1, 1e9]} for x in plain]
    one, other = (SampledWorld.from_trajectories(x) for x in (plain, scaled))
    agent, at = Agent(D.Bounded(3), "naive"), np.array([[0.2, -0.1]])
    found = irlnx.q_values(other, lambda obs: 1e6 * (obs[:, 0] - 1), agent)(
        at * [1e-6, 1e6] + [1, 1e9]
    )
    assert_allclose(found, irlnx.q_values(one, lambda obs: obs[:, 0], agent)(at), atol=1e-4)
    assert len(bases.distinct(np.array([[0.0], [-0.0]]))[0]) == 1


def test_rusts_buses_from_raw_mileage(data):
    table = irlnx.datasets.rust_bus(4, folder=data).table.query("month > 0")
    world = SampledWorld.from_table(table, "mileage", "bus", "replace", terminal=False)

    def costs(obs):
        return -np.stack([np.ones(len(obs)), 0.001 * obs[:, 0] / 5000], 1)[:, None] * [
            [0, 1],
            [1, 0],
        ]

    agent = Agent(D.Exponential(0.9999), backup="soft")
    model = rewards.Linear(costs, ["RC", "theta11"])
    result = irlnx.fit(world, world.demos, model, agent)
    assert result.converged and np.all(
        abs(result.table["estimate"] - [10.075, 2.293]) < [1.582, 0.639]
    )
