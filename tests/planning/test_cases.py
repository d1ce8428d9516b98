"""Published examples: Skalse and Abate (2025), and restaurant choice from agentmodels.org."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import irlnx
from irlnx import Agent, envs
from irlnx.discounts import Hyperbolic

pytestmark = pytest.mark.usefixtures("x64")
H = Hyperbolic(k=1.0)


def q_of(task, stance):
    return np.asarray(irlnx.q_values(task.mdp, task.reward, Agent(H, stance)))


def test_gym():
    task = envs.gym()
    buy, exercise, home = task.mdp.actions.get_indexer(["buy", "exercise", "home"])
    naive, resolute = q_of(task, "naive"), q_of(task, "resolute")
    assert_allclose(naive[0, [buy, home]], [1, 0])
    assert_allclose(naive[1, [exercise, home]], [-1, 0])
    assert_allclose(q_of(task, "sophisticated")[0, [buy, home]], [-1, 0])
    assert_allclose(resolute[0, 0, [buy, home]], [1, 0])
    assert_allclose(resolute[1, 1, [exercise, home]], [4, 0])


def test_delay():
    assert_allclose(q_of(envs.delay(), "resolute")[:3, 2], [[2, 1.5], [2, 2], [2, 2.25]])


def test_crossroads():
    assert_allclose(q_of(envs.crossroads(), "sophisticated")[0], [7 / 12, 1 / 2])
    assert_allclose(q_of(envs.crossroads(), "naive")[0], [2 / 3, 1 / 2])


@pytest.mark.parametrize(("nudge", "expected"), [(1e-9, 1 / 2), (-1e-9, 2 / 3)])
def test_crossroads_jumps(nudge, expected):
    task = envs.crossroads()
    reward = task.features @ [0.5, 1 + nudge, 2]
    assert_allclose(irlnx.q_values(task.mdp, reward, Agent(H))[0, 0], expected, atol=1e-8)


@pytest.mark.parametrize(("later", "expected"), [([1, 0], 3.008302), ([0, 1], 4.09375)])
def test_tempt_under_fixed_later_selves(later, expected):
    task = envs.tempt()
    policy = np.array([[[1, 0]] * 32, [later] * 32], float)
    assert_allclose(irlnx.evaluate(task.mdp, task.reward, policy, H)[0], expected, atol=1e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-6), (np.float32, 1e-3)])
def test_tempt_has_a_mixed_equilibrium(dtype, tolerance):
    task = envs.tempt()
    solution = irlnx.solve(task.mdp, task.reward.astype(dtype), Agent(H))
    assert_allclose(solution.greedy[0, 0], 0.986833, atol=tolerance)
    assert_allclose(solution.q[0], [10 / 3, 10 / 3], atol=tolerance)


@pytest.mark.parametrize(
    ("stance", "path", "place"),
    [("naive", "UUUUL", "D"), ("sophisticated", "UURRUUULU", "V"), ("resolute", "UUUUURU", "V")],
)
def test_restaurants(stance, path, place):
    task = envs.restaurants()
    walk = irlnx.simulate(0, task.mdp, task.reward, Agent(H, stance), 1, greedy=True).to_frame()
    assert "".join(action[0].upper() for action in walk.action) == path + "EE"
    assert walk.state.iloc[-2] == place
