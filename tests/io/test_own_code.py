"""`load` takes a user's code only if it computes what the saved code did."""

import json
import zipfile

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import irlnx
from irlnx import Agent, InputError, aggregators, discounts, rewards, risk
from tests.fitting.test_inference import AGENT, DEMOS, FEATURES, MDP


class Scaled(rewards.RewardModel):
    def __init__(self, table):
        self.table = table

    def unknowns(self, mdp):
        return {"size": rewards.Unknown(0.0)}

    def __call__(self, params):
        return params["size"] * self.table


def discount(power):
    class Stretched(discounts.Discount):
        rate: float = discounts.parameter(0)

        def log_weight(self, t):
            return -self.rate * t**power

    return Stretched


def attitude(share):
    class Cautious(risk.Risk):
        def equivalent(self, outcomes, probabilities):
            mean = probabilities @ outcomes
            return mean - share * probabilities @ jnp.maximum(mean - outcomes, 0)

    return Cautious()


def module(activation, seed):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(nnx.Linear(2, 1, rngs=rngs), activation)


def penalty(strength):
    return lambda params: strength * params["size"] ** 2


def assert_only_takes(path, value, right, wrong, what):
    irlnx.save(path, value, overwrite=True)
    with pytest.raises(InputError, match=f"gives another {what}"):
        irlnx.load(path, own=wrong)
    return irlnx.load(path, own=right)


def test_the_parts_of_an_agent_and_a_network(tmp_path):
    path, agent = tmp_path / "file", Agent(discount(2)(0.1).truncated(5), risk=attitude(0.5))
    right = [discount(2)(1.0), attitude(0.5)]
    assert_only_takes(path, agent, right, [discount(1)(0.1), right[1]], "discount")
    loaded = assert_only_takes(path, agent, right, [right[0], attitude(0.4)], "certainty")
    assert_allclose(loaded.discount([2, 6]), [np.exp(-0.4), 0], rtol=1e-6)

    best, worst = (aggregators.Aggregator(0.0, f) for f in (jnp.maximum, jnp.minimum))
    loaded = assert_only_takes(path, best - worst, [best, worst], [worst, best], "aggregator")
    assert loaded([3.0, -1.0]) == 4

    network = rewards.Network(module(nnx.tanh, 0), FEATURES)
    assert_only_takes(path, network, module(nnx.tanh, 1), module(nnx.relu, 0), "reward")


TABLE = FEATURES[..., 0]
SHIFTED = Scaled(TABLE + 1)  # It gives the same choices, and so the same likelihood.
RESULTS = {
    "fit": lambda *given: irlnx.fit(*given, AGENT, covariance=None),
    "batch": lambda *given: irlnx.fit_many(*given, AGENT, covariance=None),
    "comparison": lambda *given: irlnx.compare(*given, {"a": AGENT}, folds=None, covariance=None),
    "population": lambda *given: irlnx.fit_population(*given, AGENT, covariance=None),
}


@pytest.mark.parametrize("kind", RESULTS)
def test_the_reward_of_each_kind_of_result(kind, tmp_path):
    result = RESULTS[kind](MDP, DEMOS[:180], Scaled(TABLE))
    loaded = assert_only_takes(tmp_path / "file", result, Scaled(TABLE), SHIFTED, "reward")
    assert loaded.table.equals(result.table)


def test_a_penalty_a_learnt_discount_and_code_that_fails(tmp_path):
    agent = Agent(discount(2)(0.0), backup="soft")  # Every power is the same at this start.
    options = {"penalty": penalty(1), "start": {"rate": 0.3}, "search": False, "covariance": None}
    result = irlnx.fit(MDP, DEMOS[:180], Scaled(TABLE), agent, learn="rate", **options)
    path, right = tmp_path / "file", [Scaled(TABLE), agent.discount, penalty(1)]
    assert_only_takes(path, result, right, [*right[:2], penalty(2)], "penalty")
    assert_only_takes(path, result, right, [discount(1)(0.0), *right[::2]], "discount")
    with pytest.raises(InputError, match="code in own= fails on what was saved"):
        irlnx.load(path, own=[Scaled(None), *right[1:]])


def test_a_file_with_no_outputs_is_checked_by_its_likelihood(tmp_path):
    result = RESULTS["fit"](MDP, DEMOS[:180], Scaled(TABLE))
    irlnx.save(tmp_path / "new", result)
    with zipfile.ZipFile(tmp_path / "new") as new, zipfile.ZipFile(tmp_path / "old", "w") as old:
        header = json.loads(new.read("irlnx.json")) | {"format_version": 2}
        del header["record"]["outputs"]
        old.writestr("irlnx.json", json.dumps(header))
        for name in set(new.namelist()) - {"irlnx.json"}:
            old.writestr(name, new.read(name))
    assert_allclose(irlnx.load(tmp_path / "old", own=Scaled(TABLE)).reward, result.reward)
    with pytest.raises(InputError, match=f"the fit had {result.log_likelihood:.3f}"):
        irlnx.load(tmp_path / "old", own=Scaled(FEATURES[..., 1]))
