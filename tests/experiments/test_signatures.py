"""A config's keys follow the library's signatures, and nothing in a config runs code."""

import json
import math
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import pandas as pd
import pytest

from irlnx import InputError, experiments
from irlnx.experiments import config, schema
from irlnx.experiments.signatures import toml_type
from irlnx.tables.reader import Source
from tests.experiments.test_cli import SMALL

EXTEND_THE_LIBRARY = '''
import dataclasses, inspect, json, os, sys
import irlnx
from irlnx import aggregators, discounts, fitting, machines, rewards, risk
from irlnx.pytree import static

def export(module):
    def add(kind):
        setattr(module, kind.__name__, kind)
        module.__all__.append(kind.__name__)
        return kind
    return add

@export(discounts)
class HalfLife(discounts.Exponential):
    pass

@export(risk)
class VeryEntropic(risk.Entropic):
    pass

@export(aggregators)
class Total(aggregators.Sum):
    pass

@export(machines)
@dataclasses.dataclass(frozen=True)
class StepCounter(machines.Machine):
    period: int

    def memories(self, mdp):
        return range(self.period)

    def step(self, mdp, memory, state, action, landed):
        return (memory + 1) % self.period

@export(rewards)
class Scaled(rewards.Linear):
    factor: float = static(default=1.0)

    def __call__(self, params):
        return self.factor * super().__call__(params)

seen = {}

def add_keyword(owner, name, annotation):
    """Give a function of the library the keyword `new_NAME`, and record what it is passed."""
    real = getattr(owner, name)
    def wrapper(*arguments, **keywords):
        seen[name] = str(keywords.pop(f"new_{name}"))
        return real(*arguments, **keywords)
    new = inspect.Parameter(
        f"new_{name}", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
    kept = [x for x in inspect.signature(real).parameters.values() if x.kind != x.VAR_KEYWORD]
    wrapper.__signature__ = inspect.Signature([*kept, new])
    setattr(owner, name, wrapper)

add_keyword(fitting, "fit", int | None)
add_keyword(irlnx.MDP, "from_table", str | os.PathLike[str] | None)

class Agent(irlnx.Agent):
    mood: str = static(default="calm")

irlnx.agent.Agent = Agent

from irlnx.experiments import build, config, run, schema

path, out = sys.argv[1:]
result = run(path, out)[""]
rival = build.build_agent("rival", schema.AgentSection(aggregator="Total(0.5)"))
risky = {"discount": {"name": "bounded", "n": 1}, "risk": {"name": "very_entropic", "eta": 1}}
seen["risk"] = type(build.build_agent("risky", schema.AgentSection(**risky)).risk).__name__
seen["aggregator"] = type(rival.discount).__name__
seen["discount"] = type(result.agent.discount).__name__
seen["moods"] = [result.agent.mood, rival.mood]
seen["states"] = result.mdp.states.tolist()
seen["weight"] = result.params["sweet"]
try:
    run(path, out + "2", ["fit.new_fit=many"])
except irlnx.InputError as error:
    seen["error"] = str(error)
print(json.dumps(seen))
'''


def test_what_is_added_to_the_library_can_be_named_with_no_change_to_configs(tmp_path):
    (tmp_path / "world.csv").write_text("state,action,next_state\na,tea,end\na,cake,end\n")
    (tmp_path / "features.csv").write_text("state,action,sweet\na,tea,0\na,cake,1\n")
    actions = ["tea"] * 10 + ["cake"] * 30
    pd.DataFrame({"state": "a", "action": actions}).to_csv(
        tmp_path / "choices.csv", index_label="episode"
    )
    (tmp_path / "new.toml").write_text("""
        data.decisions = "choices.csv"
        reward = { model = "scaled", factor = 2, features = "features.csv" }
        agent = { discount = { name = "half_life", gamma = 0.5 }, mood = "keen" }
        fit = { new_fit = 3, intervals = "none" }
        [world]
        transitions = "world.csv"
        terminal = ["end"]
        new_from_table = "other.csv"
        machine = { name = "step_counter", period = 2 }
    """)
    command = [sys.executable, "-c", EXTEND_THE_LIBRARY, tmp_path / "new.toml", tmp_path / "out"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    assert "'fit.new_fit' is 'many'" in seen.pop("error")
    assert seen == {
        "fit": "3",
        "from_table": str(tmp_path / "other.csv"),
        "discount": "HalfLife",
        "risk": "VeryEntropic",
        "aggregator": "Total",
        "moods": ["keen", "calm"],
        "states": ["a|0", "end|1"],
        "weight": pytest.approx(math.log(30 / 10) / 2),
    }


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        (Source | None, Path | None),
        (float | Callable[..., float] | None, float | None),
        (Mapping[int, Iterable[str]], dict[str, list[str]]),
        (tuple[int, ...], list[int]),
        (Callable[..., float], None),
    ],
)
def test_annotations_become_the_types_that_toml_has(annotation, expected):
    assert toml_type(annotation) == expected


def test_a_run_from_before_a_key_was_added_is_the_same_run():
    tree = config.load(config.locate("recovery"))[""]
    today = config.validated(schema.SweepConfig, tree).resolved()
    older = json.loads(json.dumps(today))
    del older["reward"]["per"]
    assert config.resolved_again(schema.SweepConfig, older) == today
    older["reward"]["per"] = "state"
    assert config.resolved_again(schema.SweepConfig, older) != today


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("agent.discount.name=parameter", "Unknown agent.discount.name"),
        ("agent.risk.name=risk", "Unknown agent.risk.name"),
        ("agent.aggregator=1", "'agent.aggregator' is 1"),
        ("agent.discount.k=[1, 2]", r"'agent.discount.k' is \[1, 2\]"),
        ("agent.discount.truncted=1", "Did you mean 'agent.discount.truncated'"),
        ("agent.discount={name='bounded', n=true}", "must be a whole number"),
        ("agent.stance=naiv", "agent: Unknown stance 'naiv'. Did you mean 'naive'"),
        ("fit.penalty=os.getcwd", "'fit.penalty' is 'os.getcwd'"),
        ("fit.progress=true", "Unknown config key 'fit.progress'"),
        ("reward.featurs=x.csv", "Did you mean 'reward.features'"),
        ("reward={model='tabular', _mdp=1}", "Unknown config key 'reward._mdp'"),
        ("world.machine.name=product", "Unknown world.machine.name"),
        ("populations.a.classes.b.betta=1", "'populations.a.classes.b.betta'. Did you mean 'beta'"),
        ("posterior.priors.k.name=biject_to", "Unknown posterior.priors.k.name"),
        ("world={name='from_gymnasium', env='mine:Lake-v0'}", "would import a module"),
    ],
)
def test_only_the_librarys_own_names_and_plain_values_are_taken(tmp_path, override, message):
    (tmp_path / "small.toml").write_text(SMALL)
    with pytest.raises(InputError, match=message):
        experiments.run(tmp_path / "small.toml", tmp_path / "out", [override])
    assert not (tmp_path / "out").exists()


def test_an_environments_id_imports_no_module(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=r"world\.id .* would import a module"):
        experiments.run("train_pendulum", tmp_path / "out", ["world.id=mine:Pendulum-v1"])
    assert not (tmp_path / "ran").exists()
