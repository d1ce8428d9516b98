"""A checkpoint or a saved agent goes with its own environment, and with no other."""

import json
import subprocess
import sys
from types import SimpleNamespace

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.wrappers import TransformObservation, TransformReward

import irlnx
from irlnx import InputError, envs
from irlnx.aggregators import Mean, Sum
from irlnx.archives import read_archive, write_archive
from irlnx.learning import PPO, Box, Environment, Gymnasium, MDPSampler, QLearning, train
from irlnx.learning.fingerprints import difference, fingerprint
from irlnx.pytree import static
from tests.conftest import ROOT

SMALL = PPO(hidden=(), envs=2, rollout=4, epochs=1)


def car(**options):
    return gymnasium.make("MountainCar-v0", **options)


def paying(bonus):
    """A bonus for a reward of 0, which random play never gets."""
    return lambda: TransformReward(car(), lambda r: r + bonus * (r == 0))


class Tilted(gymnasium.Wrapper):
    def __init__(self, sign):
        super().__init__(car())
        self._sign = sign

    def step(self, action):
        return super().step(1 + self._sign * (action - 1))


@pytest.mark.parametrize(
    ("first", "second", "trait"),
    [
        (lambda: car(), lambda: TransformReward(car(), abs), "class or wrappers"),
        (paying(1), paying(2), "'func' of TransformReward"),
        (lambda: car(), lambda: car(goal_velocity=0.01), "'goal_velocity' of MountainCarEnv"),
        (lambda: Tilted(1), lambda: Tilted(-1), "observations in random play"),
        (
            lambda: TransformReward(car(), lambda r: r),
            lambda: TransformReward(car(), lambda r: -r),
            "rewards in random play",
        ),
    ],
)
def test_simulators_are_told_apart(first, second, trait):
    saved = json.loads(json.dumps(fingerprint(Gymnasium(first))))
    assert difference(saved, fingerprint(Gymnasium(first))) is None
    assert trait in difference(saved, fingerprint(Gymnasium(second)))


def test_a_simulator_that_ignores_its_seed_is_still_itself():
    rng = np.random.default_rng(0)

    def make():
        env = TransformObservation(car(), lambda x: x + rng.normal(size=2), None)
        env.serial_number = rng.random()
        return env

    assert difference(fingerprint(Gymnasium(make)), fingerprint(Gymnasium(make))) is None


def having(**attributes):
    def make():
        vars((env := car()).unwrapped).update(attributes)
        return env

    return fingerprint(Gymnasium(make))


def test_only_what_belongs_to_the_task_tells_environments_apart():
    calls, started = 0, 1.0

    def shaped(reward):
        nonlocal calls
        calls += 1
        return reward + 0 * started

    rooms = {"size": 3}
    rooms["east"] = {"west": rooms}
    same = {"shaped": shaped, "rooms": rooms, "config": SimpleNamespace(goal=1.0)}
    saved = having(pay={"a": 1, "b": 1 / 3}, **same)
    shaped(0)
    assert difference(saved, having(pay={"b": 0.33333333333333337, "a": 1}, **same)) is None
    assert "'config'" in difference(saved, having(config=SimpleNamespace(goal=100.0)))
    started = _started = 2.0
    assert "variable 'started'" in difference(saved, having(**same))
    assert difference(saved, having(shaped=lambda reward: reward + (0 * _started) ** 1)) is None


def test_a_simulator_that_allows_one_copy_is_trained(tmp_path):
    running = []

    class Licensed(gymnasium.Wrapper):
        def __init__(self):
            assert not running, "already running"
            running.append(super().__init__(car()))

        def close(self):
            running.clear()

    env, learner = Gymnasium(Licensed, horizon=2), PPO(hidden=(), envs=1, rollout=48, epochs=1)
    with pytest.warns(UserWarning, match="cannot be tried.*already running"):
        trained = train(0, env, Sum(), learner, 96, checkpoint=tmp_path / "run")
    irlnx.save(tmp_path / "agents", trained)
    assert irlnx.load(tmp_path / "agents", own=[env]).curve.equals(trained.curve)


def test_a_new_process_finds_the_same_environment():
    source = (
        "Gymnasium(lambda scale: gymnasium.wrappers.TransformReward("
        "gymnasium.make('CartPole-v1'), scale), scale=lambda r: 2 * r)"
    )
    program = (
        "import json, gymnasium; from irlnx.learning import Gymnasium;"
        "from irlnx.learning.fingerprints import fingerprint;"
        f"env = {source}; print(json.dumps([env._identity(), fingerprint(env)]))"
    )
    there = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT)
    here = eval(source, {"Gymnasium": Gymnasium, "gymnasium": gymnasium})
    assert json.loads(there) == [here._identity(), fingerprint(here)]


def test_a_simulators_checkpoint_and_agents_need_its_own_function(tmp_path):
    def run(make, steps, name="run"):
        env = Gymnasium(make, horizon=3)
        return train(0, env, Sum(), SMALL, steps, checkpoint=tmp_path / name)

    first = run(paying(1), 16)
    with pytest.raises(InputError, match=r"in the variable 'bonus'.* underscore"):
        run(paying(2), 16)
    assert run(paying(1), 24).curve[:2].equals(first.curve)
    with pytest.raises(InputError, match=r"repeating the call train\("):
        irlnx.load(tmp_path / "run")

    irlnx.save(tmp_path / "agents", first)
    with pytest.raises(InputError, match=r"Open it with irlnx\.load"):
        run(paying(1), 16, "agents")
    with pytest.raises(InputError, match=r"<lambda>.* own="):
        irlnx.load(tmp_path / "agents")
    with pytest.raises(InputError, match="trained in another environment"):
        irlnx.load(tmp_path / "agents", own=[paying(2)])
    assert_same_agents(irlnx.load(tmp_path / "agents", own=[paying(1)]), first)

    # An id needs no code, and a file cannot make Gymnasium import any.
    irlnx.save(tmp_path / "id", by_id := run("MountainCar-v0", 16, "other run"))
    assert_same_agents(irlnx.load(tmp_path / "id"), by_id)
    kind, record, arrays = read_archive(tmp_path / "id")
    forged = json.dumps(record).replace('"MountainCar-v0"', '"colorsys:MountainCar-v0"')
    write_archive(tmp_path / "id", kind, json.loads(forged), arrays)
    with pytest.raises(InputError, match="names a module"):
        irlnx.load(tmp_path / "id")


def assert_same_agents(loaded, trained):
    assert loaded.curve.equals(trained.curve) and loaded.learner == trained.learner
    ours, theirs = (x.episodes(3, 2, greedy=False) for x in (loaded, trained))
    np.testing.assert_array_equal(ours.actions, theirs.actions)
    np.testing.assert_array_equal(ours.scores(), theirs.scores())
    seen = theirs.observations[0, 0, 0]
    np.testing.assert_array_equal(loaded.act(seen, 0), trained.act(seen, 0))


class Paid(Environment):
    """Pays a function of the action. It keeps a key in its state, as some environments do."""

    pay: object = static()
    actions = Box(-1, 1)

    def reset(self, key):
        return key

    def observe(self, state):
        return jnp.zeros(1)

    def step(self, key, state, action):
        return key, self.pay(action[0]) + jax.random.normal(state), False


def test_an_environment_with_a_function_for_a_field(tmp_path):
    def run(env, steps):
        return train(0, env, Sum(), SMALL, steps, keep_best=False, checkpoint=tmp_path / "run")

    up, down = (Paid(pay, horizon=2) for pay in (lambda a: a, lambda a: -a))
    first = run(up, 8)
    with pytest.raises(InputError, match="its rewards in random play"):
        run(down, 8)
    assert run(up, 16).curve[:1].equals(first.curve)
    irlnx.save(tmp_path / "agents", first)
    with pytest.raises(InputError, match="trained in another environment"):
        irlnx.load(tmp_path / "agents", own=[down])
    assert_same_agents(irlnx.load(tmp_path / "agents", own=[up]), first)


def test_a_table_of_q_loads_by_itself(tmp_path):
    grid = envs.aggregation_grid()
    trained = train(0, MDPSampler(grid.mdp, grid.reward), Mean(), QLearning(), 1280)
    irlnx.save(tmp_path / "agents", {"mean": trained})
    loaded = irlnx.load(tmp_path / "agents")["mean"]
    assert_same_agents(loaded, trained)
    np.testing.assert_array_equal(loaded.q, trained.q)
