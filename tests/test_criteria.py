"""What discounts and aggregators share: a score, and the checks on their parameters."""

import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from irlnx import Agent, InputError, risk
from irlnx import aggregators as G
from irlnx import discounts as D

REWARDS = np.array([[4.0, 2.0, 9.0], [1.0, -3.0, np.nan]])
LENGTHS = np.array([3, 2])


def test_scores_against_sums_by_hand():
    assert_allclose(D.Hyperbolic(1.0).score(REWARDS, LENGTHS), [4 + 1 + 3, 1 - 1.5])
    assert_allclose(G.Min().score(REWARDS, LENGTHS), [2, -3])
    for kind in (D.Exponential, G.Sum):
        assert_allclose(kind([0.5, 1.0]).score(REWARDS, LENGTHS), [[7.25, -0.5], [15, -2]])


@pytest.mark.parametrize("kind", [D.Exponential, G.Sum])
def test_a_score_is_differentiable_under_jit(kind):
    def total(gamma, rewards, lengths):
        return kind(gamma).score(rewards, lengths).sum()

    slopes = jax.jit(jax.grad(total, (0, 1)))(0.5, np.nan_to_num(REWARDS), LENGTHS)
    assert_allclose(slopes[0], 2 + 9 - 3)
    assert_allclose(slopes[1], [[1, 0.5, 0.25], [1, 0.5, 0]])


def test_a_discount_scores_no_channels():
    with pytest.raises(InputError, match="has the channels"):
        D.Hyperbolic(1.0).score({"speed": [1.0]})


VALID = [
    D.Exponential(0.5),
    D.QuasiHyperbolic(0.5, 0.5),
    D.Hyperbolic(1.0),
    D.Rachlin(1.0, 1.0),
    D.GeneralizedHyperbolic(1.0, 1.0),
    D.ConstantSensitivity(1.0, 1.0),
    D.Bounded(1),
    D.Vector([1.0]),
    G.Sum(),
    G.Max(),
    G.Min(),
    G.Sharpe(),
    G.TopK(2),
    risk.Entropic(1.0),
    risk.CVaR(0.5),
    risk.Prospect(),
]


@pytest.mark.parametrize("wrong", [D.Hyperbolic(1.0), G.Mean(), None, "high", {}, len], ids=repr)
def test_a_parameter_that_is_no_number_is_refused(wrong):
    for valid in VALID:
        for name in (field.name for field in dataclasses.fields(valid) if field.init):
            with pytest.raises(InputError, match=f"'s {name} .*must be a"):
                valid.replace(**{name: wrong})
    for options in ({"beta": wrong}, {"belief": {"k": wrong}}):
        with pytest.raises(InputError, match="Pass one in"):
            Agent(D.Hyperbolic(1.0), **options)


def test_a_discount_inside_an_aggregator_is_sent_to_the_agent():
    for build in (G.Sum, lambda discount: G.Mean() + discount):
        with pytest.raises(InputError, match=r"Agent\(discount\)"):
            build(D.Hyperbolic(1.0))


def test_a_subclass_cannot_replace_the_formula_behind_a_discounts_shortcuts():
    with pytest.raises(InputError, match="Subclass Discount instead"):

        class Squared(D.Exponential):
            def weight(self, t):
                return self.gamma ** (t**2)


def test_constant_sensitivity_of_one_is_its_own_long_run():
    discount = D.ConstantSensitivity(0.3, 1.0)
    assert_allclose(discount._long_run()(np.arange(4)), discount(np.arange(4)), rtol=1e-6)


def test_an_empty_batch_has_no_scores():
    assert G.Min().score(np.zeros((0, 3)), np.zeros(0, int)).shape == (0,)
