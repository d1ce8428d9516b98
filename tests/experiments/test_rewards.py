"""Machines and channels in a config give what the same calls give in Python."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import irlnx
from irlnx import Agent, InputError, aggregators, discounts, experiments, machines, rewards
from irlnx.experiments import build, config, schema

TASK = irlnx.envs.random_cyclic(0, states=4, horizon=5)
SOFT = Agent(discounts.Exponential(0.9), backup="soft")
AGENT = 'discount = { name = "exponential", gamma = 0.9 }, backup = "soft"'
WORLD = 'name = "random_cyclic", states = 4, horizon = 5'
ERRAND = "memory,event,next_memory,reward\nempty,key,holding,0\nholding,door,empty,5\n"
MACHINE = "name = 'reward_machine', transitions = 'errand.csv', events = { 1 = 'key', 2 = 'door' }"


def write_pairs(path, mdp, **columns):
    """Write arrays [S, A] as the columns of a file with a row for each state and action."""
    pairs = pd.MultiIndex.from_product([mdp.states, mdp.actions], names=["state", "action"])
    pd.DataFrame({name: np.ravel(x) for name, x in columns.items()}, pairs).to_csv(path)


def run(folder, text, *overrides):
    (folder / "errand.csv").write_text(ERRAND)
    (folder / "run.toml").write_text(text)
    return experiments.run(folder / "run.toml", folder / "out", overrides)


def study_of(folder, text):
    (folder / "errand.csv").write_text(ERRAND)
    (folder / "run.toml").write_text(text)
    return build.build_study(config.validated(schema.Config, config.load(folder / "run.toml")[""]))


def test_decisions_and_features_are_lifted_to_the_product(tmp_path):
    demos = irlnx.simulate(0, TASK.mdp, TASK.reward, SOFT, 300)
    demos.to_frame().to_csv(tmp_path / "choices.csv", index=False)
    moved = irlnx.envs.random_cyclic(1, states=4).mdp.transitions
    moved.to_csv(tmp_path / "moved.csv", index=False)
    text = f"""
        world = {{ {WORLD}, machine = {{ name = "has_visited", states = [3] }} }}
        data.decisions = "choices.csv"
        agent = {{ {AGENT} }}
        fit.intervals = "none"
        what_if.moved.transitions = "moved.csv"
    """
    result = run(tmp_path, text)[""]
    # Lifted features ignore the memory, so the fit is that in the world without it.
    plain = irlnx.fit(TASK.mdp, demos, rewards.Linear(TASK.features), SOFT)
    assert "3|True" in result.mdp.states and result.params == pytest.approx(plain.params)
    labels = {"states": TASK.mdp.states, "actions": TASK.mdp.actions}
    other = irlnx.MDP.from_table(moved, initial=TASK.mdp.initial, horizon=5, **labels)
    expected = plain.what_if(other).groupby("action").visits.sum()
    written = pd.read_csv(tmp_path / "out/what_if.csv").groupby("action").visits.sum()
    assert_allclose(written, expected, rtol=1e-5)


def test_a_file_of_features_may_be_by_the_products_states(tmp_path):
    world = machines.product(TASK.mdp, machines.HasVisited([3]))
    after = world.lift(TASK.features)[..., 0] * world.states["memory"].to_numpy(bool)[:, None]
    write_pairs(tmp_path / "features.csv", world.mdp, after=after)
    text = f"""
        world = {{ {WORLD}, machine = {{ name = "has_visited", states = [3] }} }}
        simulate = {{ episodes = 5, weights.after = 2, agent = {{ {AGENT} }} }}
        reward = {{ features = "features.csv", lift = false }}
        agent = {{ {AGENT} }}
    """
    study = study_of(tmp_path, text)
    assert_allclose(study.model({"after": 1.0}), after)
    assert_allclose(study.truth.reward, 2 * after)


def test_features_by_transition_stay_so_in_the_product(tmp_path):
    agent = 'aggregator = "Max()"'
    text = f"""
        simulate = {{ episodes = 5, agent = {{ {agent} }} }}
        agent = {{ {agent} }}
        [world]
        name = "gridworld"
        layout = ["@.G"]
        rewards.G = 1
        slip = 0.2
        horizon = 3
        machine.name = "previous_state"
    """
    study = study_of(tmp_path, text)
    paid = study.model({name: float(name == "G") for name in study.model.names})
    lands_on_goal = study.world.mdp.transitions.next_state.str.startswith("0,2")
    assert_allclose(paid.values, lands_on_goal)


def test_known_rewards_are_the_worlds_the_machines_or_a_files(tmp_path):
    fee = np.arange(12.0).reshape(4, 3)
    write_pairs(tmp_path / "fee.csv", TASK.mdp, reward=fee, other=-fee)
    text = f"""
        world = {{ {WORLD}, machine = {{ {MACHINE} }} }}
        simulate = {{ episodes = 5, agent = {{ {AGENT} }} }}
        agent = {{ {AGENT} }}
        [[reward.terms]]
        model = "known"
        [[reward.terms]]
        model = "machine"
        [[reward.terms]]
        model = "known"
        features = "fee.csv"
    """
    study = study_of(tmp_path, text)
    events = {1: "key", 2: "door"}
    machine = machines.RewardMachine.from_table(tmp_path / "errand.csv", events)
    world = machines.product(TASK.mdp, machine)
    expected = world.lift(np.asarray(TASK.reward) + fee) + np.asarray(world.reward)
    assert np.asarray(world.reward).max() > 0
    assert_allclose(study.model, expected, rtol=1e-6)
    assert_allclose(study.truth.reward, expected, rtol=1e-6)
    assert tmp_path / "fee.csv" in config.paths_in(config.load(tmp_path / "run.toml"))


def test_channels_are_simulated_fitted_and_written(tmp_path):
    agent = """aggregator = "Sum().of('gain') - 0.5 * Max().of('risk')", backup = "boltzmann" """
    text = f"""
        world = {{ name = "random_acyclic", depth = 3 }}
        simulate = {{ episodes = 500, weights."gain.w0" = 1.5, agent = {{ {agent} }} }}
        agent = {{ {agent} }}
        fit.intervals = "wald"
        reward.channels.gain.names = ["w0", "w1"]
        reward.channels.risk = {{ model = "known", names = ["w2"] }}
    """
    result = run(tmp_path, text)[""]
    task = irlnx.envs.random_acyclic(0, depth=3)
    model = rewards.Channels(
        {"gain": rewards.Linear(task.features[..., :2]), "risk": task.features[..., 2]}
    )
    score = aggregators.Sum().of("gain") - 0.5 * aggregators.Max().of("risk")
    expected = irlnx.fit(task.mdp, result.demos, model, Agent(score, backup="boltzmann"))
    assert result.params == pytest.approx(expected.params)
    table = pd.read_csv(tmp_path / "out/estimates.csv")
    assert_allclose(table.truth, [1.5, task.weights["w1"]])
    assert (abs(table.estimate - table.truth) < 3 * table.stderr).all()
    written = pd.read_csv(tmp_path / "out/reward.csv")
    assert_allclose(written["reward.risk"], task.features[..., 2][task.mdp.available], rtol=1e-6)


def test_a_sweep_takes_a_machine(tmp_path):
    text = f"""
        worlds.w = {{ {WORLD}, machine.name = "previous_state" }}
        true_agents.a = {{ {AGENT} }}
        assumed_agents.a = {{ {AGENT} }}
        sweep = {{ episodes = ["infinite"], measures = [] }}
    """
    table = run(tmp_path, text)
    assert_allclose(table[["fit_w0", "fit_w1", "fit_w2"]], [[*TASK.weights.values()]], atol=1e-4)


def test_a_learner_is_paid_by_a_machine(tmp_path):
    (tmp_path / "line.csv").write_text(
        "state,action,next_state\n0,go,1\n0,skip,2\n1,go,2\n1,skip,0\n2,go,0\n2,skip,0\n"
    )
    text = f"""
        reward.model = "machine"
        train = {{ learner.name = "q_learning", steps = 5000, episodes = 1 }}
        objectives.sum = "Sum(0.9)"
        [world]
        transitions = "line.csv"
        initial = [1, 0, 0]
        horizon = 2
        machine = {{ {MACHINE} }}
    """
    assert run(tmp_path, text)["score"].tolist() == pytest.approx([0.9 * 5])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("world.machine.name=has_visited", "needs the key 'world.machine.states'"),
        ("world.machine.name=reward_machine", "needs the key 'world.machine.transitions'"),
        ("reward.model=machine", "needs a world.machine that pays"),
        ("reward.lift=false", "reward.lift describes a file"),
        ("reward={names=['w0'], terms=[{}]}", "move 'names' into one of its terms"),
        ("reward.terms=[{}, {nams=['w0']}]", "Did you mean 'reward.terms.1.names'"),
        ("reward.channels.a.names=['w9']", "feature in reward.channels.a.names 'w9'"),
        ("reward.channels.a.model=tabular", "cannot give a table or a network"),
        ("reward.channels.a.model=power", "needs the key 'simulate.weights.a.exponent'"),
        ("posterior.priors.w0={name='Normal', scale=-1}", "posterior.priors.w0: NumPyro cannot"),
        ("posterior.priors.w0={name='Normal', sd=1}", "key 'posterior.priors.w0.sd'"),
        ("what_if.a.params.w9=1", "what_if.a: .*'w9'"),
    ],
)
def test_mistakes_are_named_before_any_fit(tmp_path, override, message):
    text = f"""
        world = {{ {WORLD} }}
        simulate = {{ episodes = 5, agent = {{ {AGENT} }} }}
        agent = {{ {AGENT} }}
    """
    with pytest.raises(InputError, match=message):
        run(tmp_path, text, override)
    assert not (tmp_path / "out").exists()
