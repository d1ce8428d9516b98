"""A size past its limit is refused before anything is allocated."""

import functools
import sys
import types

import jax
import numpy as np
import pytest

import irlnx
from irlnx import Agent, InputError, aggregators, envs, learning, memory
from irlnx import discounts as D

HUGE, GYM, AGENT = 10**9, envs.gym(), Agent(D.Hyperbolic(1.0), backup="soft")
DEMOS = irlnx.Demonstrations.from_episodes([[("s0", "buy")], [("s0", "home")]], GYM.mdp)
DATA = GYM.mdp, DEMOS, irlnx.rewards.Linear(GYM.features[..., :1]), AGENT
LOOP = envs.random_cyclic()
EVEN = GYM.mdp.available / GYM.mdp.available.sum(1, keepdims=True).clip(1)


def train(learner, **options):
    return learning.train(0, envs.Wind(), aggregators.Max(), learner, 10, **options)


CALLS = {
    "states": lambda: envs.random_cyclic(states=HUGE),
    "depth": lambda: envs.random_acyclic(depth=HUGE),
    "features": lambda: envs.random_acyclic(features=HUGE),
    "length": lambda: envs.chain(HUGE),
    "days": lambda: envs.Market().prices(0, HUGE),
    "TopK": lambda: aggregators.TopK(HUGE),
    "restarts": lambda: irlnx.fit(*DATA, restarts=HUGE),
    "draws": lambda: irlnx.fit(*DATA).bootstrap(HUGE),
    "band": lambda: irlnx.fit(*DATA).discount_band(HUGE),
    "horizon": lambda: irlnx.q_values(LOOP.mdp.with_horizon(HUGE), LOOP.reward, AGENT),
    "look-ahead": lambda: irlnx.q_values(LOOP.mdp, LOOP.reward, Agent(D.Bounded(HUGE))),
    "episodes": lambda: irlnx.simulate(0, GYM.mdp, GYM.reward, AGENT, HUGE),
    "scores": lambda: irlnx.expected_score(
        GYM.mdp, GYM.reward, EVEN, aggregators.Max(), episodes=HUGE
    ),
    "seeds": lambda: train(learning.PPO(), seeds=HUGE),
    "envs": lambda: train(learning.PPO(envs=HUGE)),
    "hidden": lambda: train(learning.PPO(hidden=(HUGE,))),
    "memory": lambda: train(learning.TD3(memory=HUGE)),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_size_of_a_billion(monkeypatch, name):
    monkeypatch.setenv("IRLNX_MEMORY_GB", "8")
    with pytest.raises(InputError, match=r"the limit is|would take about"):
        CALLS[name]()


def test_a_sweep_of_a_billion_cells(tmp_path):
    with pytest.raises(InputError, match="cells, and the limit is 10,000,000"):
        irlnx.experiments.run("recovery", tmp_path / "out", [f"sweep.seeds={HUGE}"])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("line", "tree", "name"),
    [("0::", ".", "memory.max"), ("4:cpu,memory:", "memory", "memory.limit_in_bytes")],
)
def test_the_limit_of_a_group_above_this_process(tmp_path, line, tree, name):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"9:pids:/other\n{line}/slurm/job/step\n")
    (step := tmp_path / "sys/fs/cgroup" / tree / "slurm/job/step").mkdir(parents=True)
    (step / name).write_text("max\n")
    (step.parent / name).write_text("4096\n")
    assert list(memory._group_limits(tmp_path)) == [4096]


def test_windows_has_a_limit(monkeypatch):
    psutil = types.SimpleNamespace(virtual_memory=lambda: types.SimpleNamespace(total=4096))
    monkeypatch.setitem(sys.modules, "psutil", psutil)
    monkeypatch.setattr(memory, "sys", types.SimpleNamespace(platform="win32"))
    assert memory._machine_limit.__wrapped__() == 4096


@pytest.mark.parametrize("wide", [False, True])
def test_float64_is_advised_only_to_those_without_it(wide):
    with jax.enable_x64(wide), pytest.raises(irlnx.ConvergenceError) as error:
        largest = np.finfo(np.float64 if wide else np.float32).max
        irlnx.q_values(LOOP.mdp.with_horizon(3), np.full((12, 3), largest), AGENT)
    assert ("compute in float64" in str(error.value)) != wide


@pytest.mark.parametrize(
    "call",
    [
        lambda: irlnx.q_values(LOOP.mdp.with_horizon(10**30), LOOP.reward, AGENT),
        lambda: irlnx.ambiguity.unroll(LOOP.mdp.with_horizon(10**15), LOOP.reward),
        lambda: irlnx.simulate(10**30, GYM.mdp, GYM.reward, AGENT),
        lambda: irlnx.fit(*DATA, batch_size=10**30),
        lambda: functools.reduce(lambda x, _: x + x, range(8), aggregators.Max()),
    ],
    ids=["horizon", "unroll", "seed", "batch_size", "terms"],
)
def test_a_size_that_no_machine_holds(call):
    with pytest.raises(InputError, match=r"would take about|limit is|at most|below 2"):
        call()


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("a = " + "[" * 2000 + "]" * 2000, [], "more than 32 deep"),
        ("a." * 500 + "a = 1", [], "more than 32 deep"),
        ("", ["a." * 2000 + "a=1"], "more than 32 deep"),
        ("", ["agent.aggregator=" + "-" * 1500 + "Sum()"], "Write it as in"),
        ("", ["agent.aggregator=" + "Max() + " * 2000 + "1"], "16,001 characters"),
        ("", ["reward.model=network", "reward.hidden=[1000000, 1000000]"], "Lower reward.hidden"),
        ("episode,state,action\n" * 500_000, [], "too much for a config"),
    ],
    ids=["arrays", "keys", "override", "signs", "formula", "network", "data"],
)
def test_a_config_that_is_too_large(text, overrides, message, tmp_path):
    start = 'world.name = "gym"\nagent.aggregator = "Sum()"\n'
    (path := tmp_path / "config.toml").write_text(start + text)
    with pytest.raises(InputError, match=message):
        irlnx.experiments.run(path, tmp_path / "out", overrides)
