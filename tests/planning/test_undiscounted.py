"""gamma = 1 in a world with a goal, where some policy never ends."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import irlnx
from irlnx import MDP, Agent, ConvergenceError, InputError, ambiguity, envs
from irlnx import discounts as D
from tests.oracle import Oracle
from tests.small_worlds import grid

ONE = D.Exponential(1.0)
ROOM = envs.gridworld(["@..", "..G"], terminal="G", slip=0.1, step_reward=-3.0)


@pytest.mark.parametrize(("wide", "tolerance"), [(True, 1e-6), (False, 1e-3)])
@pytest.mark.parametrize(
    ("name", "best"), [("CliffWalking-v1", -13), ("Taxi", 7.93), ("FrozenLake-v1", 14 / 17)]
)
def test_textbook_values(name, best, wide, tolerance):
    known = pytest.importorskip("gymnasium").registry
    task = envs.from_gymnasium(max(x for x in known if x.startswith(name)))
    with jax.enable_x64(wide):
        q = np.asarray(irlnx.q_values(task.mdp, task.reward, Agent(ONE)))
    assert task.mdp.initial @ q.max(1) == pytest.approx(best, abs=tolerance)


@pytest.mark.parametrize(
    ("stance", "backup", "bias"),
    [("naive", "soft", 0.7), ("sophisticated", "max", 0.7), ("sophisticated", "boltzmann", 0.7)],
)
def test_q_is_the_limit_of_long_horizons(x64, stance, backup, bias):
    agent = Agent(D.QuasiHyperbolic(bias, 1.0), stance, backup=backup)
    oracle = Oracle(ROOM.mdp, ROOM.reward, lambda t: bias if t else 1.0, backup)
    limit = getattr(oracle, stance)(90)
    assert_allclose(irlnx.q_values(ROOM.mdp, ROOM.reward, agent), limit, atol=1e-6)


def test_every_verb_follows_the_rule(x64):
    mdp, reward, agent = ROOM.mdp, ROOM.reward, Agent(ONE)
    solution = irlnx.solve(mdp, reward, agent)
    best = np.max(solution.q, 1)
    assert_allclose(irlnx.evaluate(mdp, reward, solution.greedy, ONE), best, atol=1e-9)
    visits = irlnx.discounted_occupancy(mdp, solution.greedy, ONE)
    assert_allclose(-3 * visits.sum(), best[0], rtol=1e-7)
    slope = jax.grad(lambda r: irlnx.q_values(mdp, r, agent)[0].max())(reward.expected)
    assert_allclose(slope.sum(), visits.sum(), rtol=1e-7)
    assert abs(ambiguity.regret(mdp, reward, 2 * reward.expected, agent)) < 1e-8
    assert ambiguity.starc(mdp, reward, 2 * reward.expected, 1.0) < 1e-8
    both = jax.jit(irlnx.q_values)(mdp, reward, Agent(D.Exponential([0.9, 1.0])))
    assert_allclose(both[1], solution.q)
    assert_allclose(both[0], irlnx.q_values(mdp, reward, Agent(D.Exponential(0.9))))


def test_a_soft_fit_finds_weights_at_which_the_values_exist():
    agent, model = Agent(ONE, backup="soft"), irlnx.rewards.Linear(ROOM.features, ROOM.names)
    demos = irlnx.simulate(0, ROOM.mdp, ROOM.reward, agent, 2000, steps=50)
    result = irlnx.fit(ROOM.mdp, demos, model, agent)
    assert result.converged and abs(result.params["step"] + 3) < 3 * result.stderr["step"] < 0.3


def test_the_gradient_in_gamma_and_a_weight_that_no_choice_depends_on(x64):
    def value(gamma):
        return irlnx.q_values(ROOM.mdp, ROOM.reward, Agent(D.Exponential(gamma)))[0].max()

    assert_allclose(jax.grad(value)(1.0), (value(1.0) - value(1 - 1e-6)) / 1e-6, rtol=1e-4)
    demos = irlnx.simulate(0, ROOM.mdp, ROOM.reward, Agent(ONE), 500, steps=50)
    entered = ROOM.mdp.transition_reward(ROOM.mdp.terminal[ROOM.mdp._target]).expected
    model = irlnx.rewards.Linear(np.dstack([ROOM.features, entered]), ["step", "goal"])
    result = irlnx.fit(ROOM.mdp, demos, model, Agent(ONE))
    assert result.converged and result.table.status.tolist() == ["ok", "not identified"]


def test_a_world_too_large_to_factorise(x64):
    task = grid(24, terminal="G")
    value, matrix = np.zeros(task.mdp.n_states), task.mdp.matrix
    for _ in range(400):
        q = task.reward.expected + (matrix @ value).reshape(-1, 4)
        value = q.max(1)
    assert_allclose(irlnx.q_values(task.mdp, task.reward, Agent(ONE)), q, atol=1e-8)


def test_true_divergence_is_refused(x64):
    mdp, bumping = ROOM.mdp, np.tile([1.0, 0, 0, 0], (6, 1))
    slight = envs.gridworld(["@..", "..G"], {"G": 1e3}, terminal="G", step_reward=1e-6)
    walls = envs.gridworld(["@..", "..G"], terminal="G", step_reward=-1.0)
    for call in (
        lambda: irlnx.q_values(mdp, -ROOM.reward.expected, Agent(ONE)),
        lambda: irlnx.q_values(slight.mdp, slight.reward, Agent(ONE)),
        lambda: irlnx.q_values(mdp, ROOM.reward.expected / 10, Agent(ONE, backup="soft")),
        lambda: irlnx.evaluate(walls.mdp, walls.reward, bumping, ONE),
        lambda: irlnx.discounted_occupancy(walls.mdp, bumping, ONE),
    ):
        with pytest.raises(ConvergenceError, match="diverges"):
            call()
    with pytest.raises(InputError, match="terminal="):
        irlnx.q_values(MDP.from_dense(np.ones((1, 1, 1))), [[0.0]], Agent(ONE))
