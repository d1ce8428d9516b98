"""The policy over a box of continuous actions, against SciPy's normal laws."""

import dataclasses

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies
from numpy.testing import assert_allclose
from scipy import stats

from irlnx.kernels.boxes import ActionBox
from irlnx.kernels.densities import Density
from irlnx.tables.continuous import TakenAction

LINE = ActionBox((-1.0,), (2.0,), 65)
CLIPPED = dataclasses.replace(LINE, clipped=((1e-3, 1e-3),))


def normal(box, mean, deviation, copies=1, lapse=None):
    q = -(((box.nodes - mean) / deviation) ** 2).sum(1) / 2
    return Density.of(np.tile(q[:, None], copies), 1.0, lapse, box)


def at(density, actions):
    actions = np.reshape(actions, (len(actions), -1)).astype(float)
    return jax.jit(Density.log_density)(density, actions, np.zeros(len(actions), int))


@hypothesis.given(strategies.integers(0, 999), strategies.integers(1, 3), strategies.integers(6, 9))
def test_cubics_are_integrated_and_interpolated_exactly(seed, dimensions, points):
    rng = np.random.default_rng(seed)
    low, widths = rng.normal(size=dimensions), rng.uniform(0.5, 3, dimensions)
    box = ActionBox(tuple(low), tuple(low + widths), points)
    cubics = [np.polynomial.Polynomial(x) for x in rng.normal(size=(dimensions, 4))]

    def product(actions):
        return np.prod([f(x) for f, x in zip(cubics, actions.T, strict=True)], 0)

    areas = [f.integ(lbnd=a)(b) for f, a, b in zip(cubics, box.low, box.high, strict=True)]
    assert_allclose(np.exp(box.log_weights) @ product(box.nodes), np.prod(areas), 1e-9, 1e-9)
    actions = np.vstack([rng.uniform(box.low, box.high, (5, dimensions)), box.low, box.high])
    nodes, weights = box.stencil(actions)
    assert_allclose((product(box.nodes)[nodes] * weights).sum(0), product(actions), 1e-9, 1e-9)


@pytest.mark.parametrize("mean", [0.4, 1.8, 2.5])
def test_a_quadratic_gives_a_truncated_normal_law(x64, mean):
    law = stats.truncnorm((-1 - mean) / 0.4, (2 - mean) / 0.4, mean, 0.4)
    density, actions = normal(LINE, mean, 0.4), [-1, 0.123, 1.99, 2]
    assert_allclose(at(density, actions), law.logpdf(actions), atol=1e-4)
    assert_allclose(np.ravel(jax.jit(Density.moments)(density)), [law.mean(), law.std()], atol=1e-4)


@pytest.mark.parametrize("mean", [-1.2, 1.8, 3.5])
def test_clipped_bounds_have_the_tails_of_the_normal_law(x64, mean):
    law = stats.norm(mean, 0.5)
    expected = [law.logcdf(-1), law.logpdf(0.123), law.logsf(2)]
    assert_allclose(at(normal(CLIPPED, mean, 0.5), [-1, 0.123, 2]), expected, 1e-4, 1e-3)


def test_faces_and_corners_of_a_clipped_square(x64):
    box = ActionBox((-1.0, 0.0), (1.0, 3.0), 33, ((0.0, 1e-3), (1e-3, 0.0)))
    first, second = stats.norm(0.8, 0.3), stats.norm(0.2, 0.5)
    along = [first.logpdf(0.3), first.logsf(1)], [second.logpdf(0.7), second.logcdf(0)]
    actions = [[0.3, 0.7], [0.3, 0], [1, 0.7], [1, 0]]
    found = at(normal(box, [0.8, 0.2], [0.3, 0.5]), actions)
    assert_allclose(found, np.add.outer(*along).ravel(), atol=1e-3)


def test_a_peak_between_the_nodes_gets_no_more_than_a_nodes_density():
    between = LINE.nodes[20:22].mean()
    assert at(normal(LINE, between, 1e-3), [between]) < np.log(3 / LINE.spacing[0])


@pytest.mark.parametrize("lapse", [None, 0.3])
def test_draws_follow_the_density_between_coarse_nodes(lapse):
    coarse = dataclasses.replace(CLIPPED, points=13)
    density = normal(coarse, 1.7, 0.3, 20_000, lapse)
    drawn = np.asarray(jax.jit(Density.sample)(density, jax.random.key(0)))[:, 0]
    points, share = np.linspace(-0.99, 1.99, 50), lapse or 0
    expected = (1 - share) * stats.norm.cdf(points, 1.7, 0.3) + share * (points + 1) / 3
    assert_allclose((drawn[:, None] <= points).mean(0), expected, atol=0.012)
    assert_allclose(np.mean(drawn == 2), (1 - share) * stats.norm.sf(1), atol=0.01)
    mixed = (1 - share) * stats.norm.pdf(0.9, 1.7, 0.3) + share / 3
    assert_allclose(np.exp(at(density, [0.9])), mixed, 0.02)


def test_clipping_is_told_from_rounding():
    rng = np.random.default_rng(0)
    inside = stats.truncnorm.rvs(-9, 0.5, 1.8, 0.4, 5000, random_state=rng)[:, None]
    taken = TakenAction(LINE, ["action"])
    assert not taken.seen_in(inside).box.clipped
    assert not taken.seen_in(inside.round(1)).box.clipped
    assert taken.seen_in(rng.normal(1, 0.45, (5000, 1)).clip(-1, 2)).box.clipped == ((0, 1e-3),)


def test_small_actions_in_a_wide_box_are_not_taken_to_be_clipped():
    taken = TakenAction(ActionBox((0.0,), (1000.0,), 33), ["action"])
    actions = np.random.default_rng(0).exponential(2.25, (400, 1))
    assert not taken.seen_in(actions).box.clipped
    clipped = (actions - 1).clip(0)
    at_bound = taken.seen_in(clipped).box.sides(clipped) != 0
    assert at_bound.mean() == pytest.approx(np.mean(clipped == 0), abs=0.03)


def test_an_upturn_at_a_far_worse_bound_does_not_take_the_probability(x64):
    box = ActionBox((-1.0,), (1.0,), 33, ((1e-3, 1e-3),))
    u = box.nodes
    logits = -20 * (u + 0.5) ** 2 + 600 * (u - 0.7).clip(0) ** 3
    assert_allclose(Density(logits, None, box).moments()[0], -0.5, atol=0.01)
