"""EPIC and STARC between reward functions in a sampled world."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import irlnx
from benchmarks import quadratic
from irlnx import SampledWorld, ambiguity


def cost(obs, acts):
    return -(obs**2 + acts**2)[:, 0]


@pytest.fixture(scope="module")
def world():
    played = quadratic.episodes(0, "naive", 500, bound=2)
    return SampledWorld.from_trajectories(played, action_bounds=(-2, 2), basis_size=6)


@pytest.mark.parametrize(("distance", "opposite"), [(ambiguity.epic, 1), (ambiguity.starc, 2)])
def test_shaping_and_scale_are_no_difference(world, distance, opposite):
    def shaped(obs, acts, next_obs):
        return 3 * cost(obs, acts) + 5 * (0.7 * next_obs**2 - obs**2)[:, 0] + 1

    assert distance(world, cost, shaped, 0.7) < 0.05
    assert_allclose(distance(world, cost, lambda x, u: -cost(x, u), 0.7), opposite, 1e-5)
    assert distance(world, cost, lambda x, u: -(u[:, 0] ** 2), 0.7) > 0.2


def test_epic_of_rewards_of_the_action_is_their_pearson_distance(world, x64):
    acts = world.demos.to_frame()["action"]

    def distance(weight):
        return ambiguity.epic(
            world, lambda x, u: u[:, 0], lambda x, u: (u + weight * u**2)[:, 0], 0.9
        )

    def pearson(weight):
        return np.sqrt((1 - np.corrcoef(acts, acts + weight * acts**2)[0, 1]) / 2)

    found, slope = jax.value_and_grad(distance)(0.5)
    assert_allclose([found, slope], [pearson(0.5), (pearson(0.501) - pearson(0.499)) / 0.002], 1e-4)


def test_starc_is_the_tables_where_every_state_is_logged_equally_often():
    rng = np.random.default_rng(0)
    successors, (one, other) = rng.integers(5, size=(5, 2)), rng.normal(size=(2, 5, 2))
    steps = [
        {"obs": np.eye(5)[[s, successors[s, a]]], "acts": [a], "terminal": False}
        for s, a in np.ndindex(5, 2)
    ]
    found = ambiguity.starc(
        SampledWorld.from_trajectories(steps), lambda x: x @ one, lambda x: x @ other, 0.8
    )
    mdp = irlnx.MDP.from_dense(np.eye(5)[successors])
    assert_allclose(found, ambiguity.starc(mdp, one, other, 0.8), 1e-4)
