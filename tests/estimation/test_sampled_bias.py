"""A sampled world's default basis and intervals, against worlds whose dynamics are known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import irlnx
from benchmarks import drift, lattice
from irlnx import Agent, SampledWorld, discounts

TRUTH = np.array(list(drift.TRUTH.values()))

AGENT = Agent(discounts.Hyperbolic(0.5), "resolute", backup="soft")


def world_of(seed, design, **options):
    episodes = drift.trajectories(seed, design)
    return SampledWorld.from_trajectories(episodes, horizon=drift.HORIZON, **options)


def with_true_dynamics(seed, design):
    """The estimate from the same decisions under the true dynamics, by a step of Fisher scoring."""
    episodes = drift.trajectories(seed, design)
    places, actions = (np.stack([x[key] for x in episodes], 1) for key in ("obs", "acts"))

    def log_policy(params):
        q = [drift.q_values(places[t], t, design, tuple(params)) for t in range(drift.HORIZON)]
        return special.log_softmax(np.concatenate(q), 1)

    centre = log_policy(TRUTH)
    scores = np.array([log_policy(TRUTH + 1e-6 * x) - centre for x in np.eye(4)]) / 1e-6
    information = np.einsum("na,ina,jna->ij", np.exp(centre), scores, scores)
    gradient = scores[:, np.arange(actions.size), actions.ravel()].sum(1)
    return TRUTH + np.linalg.solve(information, gradient)


def test_intervals_reach_over_the_bias_that_the_regression_causes():
    design, before, after = drift.DESIGNS["line"], [], []
    for seed in range(6):
        result = drift.fit(world_of(seed, design), design, search=False)
        estimate, stderr = result.table["estimate"], result.table["stderr"]
        # An interval spans Wald's about the estimate, and Wald's about the corrected estimate.
        ends, oracle = result.intervals("wald"), with_true_dynamics(seed, design)
        before.append((estimate - oracle) / stderr)
        after.append((ends["low"] + ends["high"] - estimate - oracle) / stderr)
    assert np.abs(np.mean(before, 0)).max() > 0.5
    assert np.abs(np.mean(after, 0)).max() < 0.3


def test_held_out_error_finds_a_basis_that_follows_ripples():
    design = drift.Design(episodes=2500)
    world, places = world_of(0, design), np.random.default_rng(0).uniform(-0.7, 1, (200, 2))
    q = irlnx.q_values(world, lambda obs: drift.features(obs) @ TRUTH[:3], AGENT)(places, 6)
    errors = q - drift.q_values(places, 6, design, tuple(TRUTH))
    assert np.sqrt(np.mean(errors**2)) < 0.12  # Broad Gaussians alone give 0.18.


@pytest.mark.parametrize(
    ("case", "cause"),
    [("six irrelevant coordinates", "the agent's values"), ("fine ripples", "the transitions")],
)
def test_a_coarse_basis_gives_no_interval(case, cause):
    design = drift.DESIGNS[case]
    result = drift.fit(world_of(0, design), design, search=False)
    assert result.converged and (result.table["status"] == "poor dynamics").all()
    assert result.intervals()[["low", "high"]].isna().all(axis=None)
    assert f"too coarse for {cause}" in result.notes[0]
    if case == "fine ripples":
        assert result.intervals("profile", names="effort")[["low", "high"]].isna().all(axis=None)


def on_lattice(decisions):
    rng, moves = np.random.default_rng(0), lattice.table().matrix.toarray().cumsum(1)
    states, actions = rng.integers(225, size=decisions), rng.integers(4, size=decisions)
    following = (moves[4 * states + actions, :-1] < rng.random((decisions, 1))).sum(1)
    log = {"obs": lattice.PLACES[states], "acts": actions, "next_obs": lattice.PLACES[following]}
    counts = np.zeros((225, 4, 225))
    np.add.at(counts, (states, actions, following), 1)
    return SampledWorld.from_trajectories(log | {"dones": 0 * actions}), counts


def test_observations_that_take_few_values_get_a_table_of_frequencies():
    world, counts = on_lattice(30_000)
    reward = np.random.default_rng(1).normal(size=225)
    agent = Agent(discounts.Bounded(1), "naive")
    q = irlnx.q_values(world, lambda obs: reward[(obs @ [15, 1]).astype(int)], agent)
    expected = reward[:, None] + counts @ reward / counts.sum(-1)
    assert_allclose(q(lattice.PLACES), expected, atol=1e-6)


def test_few_values_that_were_each_seldom_seen_are_smoothed():
    world, counts = on_lattice(1500)
    assert (counts.sum(-1) == 0).mean() > 0.1
    q = irlnx.q_values(world, lambda obs: obs[:, 0], Agent(discounts.Bounded(1), "naive"))
    place = lattice.PLACES[:, 0]
    expected = place[:, None] + (lattice.table().matrix @ place).reshape(225, 4)
    assert np.sqrt(np.mean((q(lattice.PLACES) - expected) ** 2)) < 0.25
