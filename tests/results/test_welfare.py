"""Intervals on counterfactuals, welfare and commitments, against sums worked by hand."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import irlnx
from irlnx import Agent, InputError, discounts, rewards
from tests.datasets.test_choices import arguments, read, trials

GYM = irlnx.envs.gym()


def exact_fit(agent, task=GYM, steps=None):
    """One weight, which is 1, from as good as infinite data."""
    policy = irlnx.policy(task.mdp, task.reward, agent)
    demos = irlnx.Demonstrations.from_counts(
        1e4 * irlnx.occupancy(task.mdp, policy, steps=steps), task.mdp
    )
    return irlnx.fit(task.mdp, demos, rewards.Linear(np.asarray(task.reward)[..., None]), agent)


def entropy(p):
    return special.entr(p) + special.entr(1 - p)


def test_welfare_in_the_gym(x64):
    """The sophisticated Q of buying is -1, and that of exercising -16 + 0.5 * 0.9 * 30."""
    found = exact_fit(Agent(discounts.QuasiHyperbolic(0.5, 0.9)))
    buys, goes = special.expit(-1), special.expit(-2.5)

    def value(bias, buys=buys, goes=goes):
        return buys * (-1 + bias * goes * (-16 * 0.9 + 30 * 0.81))

    assert found.welfare(intervals=False).estimate["fitted"] == pytest.approx(value(0.5))
    surplus = entropy(buys) + 0.9 * buys * entropy(goes)
    long_run = found.welfare(preferences="long_run", surplus=True, intervals=False)
    assert long_run.estimate["fitted"] == pytest.approx(value(1) + surplus)
    cured = found.welfare(params={"present_bias": 1.0})
    changed = value(0.5, special.expit(-1 + 9.9), special.expit(11))
    assert_allclose(cured.estimate, [value(0.5), changed, changed - value(0.5)], rtol=1e-6)
    assert ((cured.low < cured.estimate) & (cured.estimate < cured.high)).all()


@pytest.mark.parametrize(("stance", "pays", "buys"), [("sophisticated", 1, -1), ("naive", 0, 1)])
def test_only_a_sophisticated_agent_pays_to_be_made_to_exercise(stance, pays, buys, x64):
    found = exact_fit(Agent(discounts.Hyperbolic(1.0), stance))
    table = found.willingness_to_pay([("s1", "home")], money="w0", intervals=False)
    gain = special.expit(1) * 1 - special.expit(buys) * (-1 + 2 * special.expit(-1))
    assert_allclose(table.estimate, [pays, gain], atol=1e-6)
    with pytest.raises(InputError, match="no action in state 's2'"):
        found.willingness_to_pay(["enjoy"])


def test_a_soft_agents_welfare_with_its_surplus_is_its_value(x64):
    task, agent = (
        irlnx.envs.random_cyclic(0),
        Agent(discounts.Exponential(0.8), backup="soft", beta=2.0),
    )
    found = exact_fit(agent, task, steps=20).welfare(surplus=True, intervals=False)
    values = special.logsumexp(2 * irlnx.q_values(task.mdp, task.reward, agent), 1) / 2
    assert found.estimate["fitted"] == pytest.approx(task.mdp.initial @ values, rel=1e-6)


def test_intervals_of_a_what_if_against_the_delta_method():
    data = read(trials(20, 100))
    found = irlnx.fit(*arguments(data), learn="k", covariance="hessian")
    new = irlnx.read_choices(data.table[:1].assign(chose=1), [10, 20], [0, 7.5], "chose")
    model = rewards.Linear(new.features, new.names)
    table = found.what_if(new.mdp, model=model, intervals=True)
    weight, k = found.params.values()
    gap = 20 / (1 + 7.5 * k) - 10
    slope = np.array([gap, -weight * 150 / (1 + 7.5 * k) ** 2])
    ends = weight * gap + np.array([-1.96, 1.96]) * np.sqrt(slope @ found.covariance @ slope)
    assert_allclose(
        table[["probability_low", "probability_high"]].iloc[1], special.expit(ends), atol=0.004
    )
    logsum = special.logsumexp([10 * weight, weight * (gap + 10)]) / weight
    welfare = found.welfare(new.mdp, model=model, surplus=True, money="amount", intervals=False)
    assert welfare.estimate["changed"] == pytest.approx(logsum)


def test_what_is_not_identified_has_no_interval():
    found = irlnx.fit(*arguments(read(trials())), learn=["k", "beta"])
    with pytest.raises(InputError, match="no interval"):
        found.what_if(intervals=True)
