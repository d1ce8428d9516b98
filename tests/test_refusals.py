"""An ordinary mistake gets an InputError that names it, and the remedy in the message works."""

import re

import jax
import numpy as np
import pandas as pd
import pytest

import irlnx
from irlnx import InputError, ambiguity, envs, plots, rewards
from irlnx.ambiguity import linear
from tests.fitting.test_inference import AGENT, DEMOS, MDP, MODEL

TASK = envs.aggregation_grid()
GRID, REWARD = TASK.mdp, np.asarray(TASK.reward)
POLICY = GRID.available / GRID.available.sum(1, keepdims=True).clip(1)
DATA = MDP, DEMOS, MODEL, AGENT


@pytest.fixture(scope="module")
def fit():
    return irlnx.fit(*DATA, covariance=None)


@pytest.fixture(scope="module")
def sampled():
    rng = np.random.default_rng(0)
    episodes = [
        {"obs": rng.normal(size=(6, 1)), "acts": rng.integers(2, size=5), "terminal": False}
        for _ in range(10)
    ]
    return irlnx.SampledWorld.from_trajectories(episodes, basis_size=4)


OF_A_WORLD = {
    "simulate": lambda x: irlnx.simulate(0, x, REWARD, AGENT),
    "evaluate": lambda x: irlnx.evaluate(x, REWARD, POLICY, AGENT.discount),
    "occupancy": lambda x: irlnx.occupancy(x, POLICY),
    "expected_score": lambda x: irlnx.expected_score(x, REWARD, POLICY, irlnx.aggregators.Max()),
    "epic": lambda x: ambiguity.epic(x, REWARD, REWARD, 0.9),
    "starc": lambda x: ambiguity.starc(x, REWARD, REWARD, 0.9),
    "shaping_distance": lambda x: ambiguity.shaping_distance(x, REWARD, REWARD, AGENT),
    "shaping_between": lambda x: ambiguity.shaping_between(x, REWARD, REWARD, AGENT),
    "null_space": lambda x: ambiguity.null_space(x, REWARD, AGENT),
    "invert": lambda x: ambiguity.invert(x, POLICY, AGENT),
    "unroll": lambda x: ambiguity.unroll(x, REWARD),
    "rank_designs": lambda x: ambiguity.rank_designs(x, MODEL, {}, AGENT, {"longer": 3}),
    "rollout": lambda x: irlnx.rollout(0, x, REWARD, AGENT),
    "discounted_occupancy": lambda x: irlnx.discounted_occupancy(x, POLICY, AGENT.discount),
    "regret": lambda x: ambiguity.regret(x, REWARD, REWARD, AGENT),
    "identified_set": lambda x: ambiguity.identified_set(x, REWARD, AGENT),
    "canonical": lambda x: ambiguity.canonical(x, REWARD, AGENT),
    "shape": lambda x: ambiguity.shape(x, REWARD, AGENT, REWARD[:, 0]),
    "reward_map": lambda x: plots.reward_map(x, REWARD),
}


@pytest.mark.parametrize("verb", OF_A_WORLD)
def test_a_world_that_is_no_table(verb, sampled):
    message = "must be a function" if verb in ("epic", "starc") else "needs a tabular world"
    with pytest.raises(InputError, match=message):
        OF_A_WORLD[verb](sampled)
    with pytest.raises(InputError, match=r"an MDP.*Task"):
        OF_A_WORLD[verb](TASK)


def test_what_else_needs_a_table(sampled):
    for call in (
        lambda: irlnx.solve(sampled, REWARD, AGENT),
        lambda: irlnx.machines.product(sampled, irlnx.machines.PreviousState()),
        lambda: irlnx.Demonstrations.from_table(sampled.demos.to_frame(), sampled),
        lambda: irlnx.Demonstrations.from_episodes([[(20, 0)]], sampled),
        lambda: irlnx.Demonstrations.from_trajectories([{"obs": [20], "acts": [0]}], sampled),
        lambda: irlnx.Demonstrations.from_counts(sampled.available[None], sampled),
    ):
        with pytest.raises(InputError, match="needs a tabular world"):
            call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: irlnx.simulate(0, GRID, REWARD, POLICY), "To play a policy"),
        (lambda _: irlnx.simulate(None, GRID, REWARD, AGENT, steps=2), "random key or a whole"),
        (lambda _: irlnx.q_values(GRID, MODEL, AGENT), "reward must be an array.*Linear"),
        (lambda _: irlnx.occupancy(GRID, AGENT), "policy must be an array.*Agent"),
        (lambda _: irlnx.evaluate(GRID, REWARD, POLICY, AGENT), "agent's .discount, not Agent"),
        (lambda _: irlnx.discounted_occupancy(GRID, POLICY, 0.9), "discount must be.*float"),
        (lambda _: irlnx.log_likelihood(TASK, REWARD, AGENT, DEMOS), "an MDP.*Task"),
        (lambda _: irlnx.fit_many([MDP] * 2, [DEMOS] * 2, MODEL, AGENT), "in one world"),
        (lambda _: jax.grad(lambda x: x * irlnx.fit(*DATA).params["a"])(1.0), "inside jit, grad"),
        (lambda _: irlnx.fit(*DATA, learn=True), "learn= must be the name"),
        (lambda _: irlnx.fit(*DATA, start=[1, 2]), "start= must be a dict"),
        (lambda _: irlnx.fit(*DATA, tolerance="1e-3"), "tolerance is '1e-3'"),
        (lambda _: irlnx.fit(*DATA, dtype="float 64"), "Did you mean 'float64'"),
        (lambda fit: fit.what_if(params=[2]), "params= must be a dict"),
        (lambda fit: fit.profile("a", ["high"]), "values must be an array"),
        (lambda _: ambiguity.regret(GRID, REWARD, REWARD, 0.9), "must be an Agent.*float"),
        (lambda _: ambiguity.canonical(GRID, REWARD, AGENT.discount), "an Agent.*Hyperbolic"),
        (lambda _: ambiguity.split(GRID, REWARD, REWARD, 0.9), "must be an Agent"),
        (lambda _: ambiguity.epic(GRID, REWARD, REWARD, AGENT), "gamma is Agent"),
        (lambda _: jax.jit(lambda r: ambiguity.split(GRID, r, r, AGENT))(REWARD), "outside jit"),
        (lambda fit: plots.discount(fit, AGENT), "truth must be a discount"),
        (lambda fit: plots.choices(fit, DEMOS.to_frame()), "Expected Demonstrations"),
        (lambda _: plots.path(GRID, DEMOS, REWARD), "columns state and action"),
        (lambda _: plots.sweep(pd.DataFrame({"error": [1]}), "eror", "error"), "mean 'error'"),
        (lambda fit: plots.learning_curve(fit), "not a FitResult"),
        (lambda fit: irlnx.load(fit), "path must be"),
    ],
)
def test_a_mistaken_argument(call, message, fit):
    with pytest.raises(InputError, match=message):
        call(fit)


def test_a_counterfactual_is_told_of_intervals_that_it_can_have():
    counts = irlnx.Demonstrations.from_counts(DEMOS.counts(1), MDP)
    result = irlnx.fit(MDP, counts, MODEL, AGENT, covariance=None)
    with pytest.raises(InputError, match="Pass intervals=False"):
        result.what_if(intervals=True)
    assert len(result.what_if(intervals=False)) == 24


def test_a_null_space_that_is_too_large(monkeypatch):
    monkeypatch.setattr(linear, "MOST_ENTRIES", 30)
    reward, features = np.zeros(MDP.available.shape), MODEL.features
    with pytest.raises(InputError, match="null_space with features="):
        ambiguity.null_space(MDP, reward, AGENT)
    with pytest.raises(InputError, match="Pass fewer features"):
        ambiguity.null_space(MDP, reward, AGENT, features=features)
    assert len(ambiguity.null_space(MDP, reward, AGENT, features=features[..., :1])) == 0


def test_a_posterior_of_what_is_not_learnt():
    pytest.importorskip("numpyro")
    with pytest.raises(InputError, match="'k' is in varying=, so add it to learn="):
        irlnx.posterior(0, *DATA, varying="k")


EXPONENTIAL = 'discount = { name = "exponential", gamma = 0.5 }'
ENDLESS = {
    "simulate": f"""
        world.name = "random_cyclic"
        simulate = {{ episodes = 5, agent.{EXPONENTIAL} }}
        agent.{EXPONENTIAL}
    """,
    "sweep": f"""
        worlds.a.name = "random_cyclic"
        true_agents.a.{EXPONENTIAL}
        assumed_agents.a.{EXPONENTIAL}
        sweep.episodes = [5]
    """,
}


@pytest.mark.parametrize("table", ENDLESS)
def test_a_config_is_told_its_own_key(table, tmp_path):
    from irlnx.experiments import build, cells, config, run, schema

    (path := tmp_path / "config.toml").write_text(ENDLESS[table])
    with pytest.raises(InputError, match="no horizon") as refusal:
        run(path, tmp_path / "out")
    key = re.search(r"Pass (\S+) to say", str(refusal.value))[1]
    tree = config.load(path, [f"{key}=3"])[""]
    if table == "sweep":
        experiment = cells.Experiment(config.validated(schema.SweepConfig, tree))
        assert len(experiment.source("a", "a").visits) == 3
    else:
        assert build.build_study(config.validated(schema.Config, tree)).demos.n_decisions == 15


def test_a_reward_model_is_no_features():
    with pytest.raises(InputError, match="or a Linear model, not Tabular"):
        ambiguity.null_space(MDP, np.zeros((13, 2)), AGENT, features=rewards.Tabular())
