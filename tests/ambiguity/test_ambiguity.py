import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import irlnx
from irlnx import MDP, Agent, InputError, ambiguity, envs
from irlnx import discounts as D
from tests.oracle import Oracle
from tests.planning.test_oracle import check_gradient, probe
from tests.small_worlds import STANCES, world

pytestmark = pytest.mark.usefixtures("x64")
H = D.Hyperbolic(1.0)
TASK = envs.random_acyclic(0, depth=4, width=2)
POTENTIAL = np.random.default_rng(0).normal(size=TASK.mdp.n_states) * ~TASK.mdp.terminal


@pytest.mark.parametrize("stance", ["naive", "sophisticated"])
def test_shaping_by_layers_in_a_large_world(stance):
    task = envs.random_acyclic(1, depth=5, width=30)
    mdp, rng = task.mdp, np.random.default_rng(0)
    assert mdp._dynamics.expectation.layers is not None
    potentials = rng.normal(size=(2, mdp.n_states)) * ~mdp.terminal

    def shaped(reward, k):
        return ambiguity.shape(
            mdp, reward, Agent(D.Hyperbolic(k), stance, backup="soft"), potentials
        )

    before, after = (
        getattr(Oracle(mdp, r, lambda t: 1 / (1 + t), "soft"), stance)(5)
        for r in (task.reward, shaped(task.reward, 1.0)[1])
    )
    assert_allclose(after, before - potentials[1, :, None], atol=1e-11)
    check_gradient(lambda r, k: probe(shaped(r, k)), (task.reward, 1.0))


def test_own_shaping_is_classical_only_under_exponential_discounting():
    problem = (TASK.mdp, TASK.reward)
    p = TASK.mdp.matrix.toarray().reshape(9, 3, 9)
    classical = ambiguity.shape_classically(*problem, 0.5, POTENTIAL)
    assert_allclose(classical, TASK.reward + 0.5 * p @ POTENTIAL - POTENTIAL[:, None])
    assert_allclose(ambiguity.shape(*problem, Agent(D.Exponential(0.5)), POTENTIAL), classical)
    assert not ambiguity.shaping_between(*problem, classical, Agent(H)).equivalent


def test_one_canonical_member_for_each_class():
    agent = Agent(H, beta=np.array([0.5, 2.0]), backup="boltzmann")
    shaped = ambiguity.shape(TASK.mdp, TASK.reward, agent, POTENTIAL)
    one = ambiguity.canonical(TASK.mdp, TASK.reward, agent)
    assert_allclose(ambiguity.canonical(TASK.mdp, shaped, agent), one, atol=1e-12)
    assert_allclose(ambiguity.invert(TASK.mdp, irlnx.policy(TASK.mdp, shaped, agent), agent), one)


@pytest.mark.parametrize("stance", ["naive", "sophisticated"])
def test_unrolling_keeps_q(stance):
    task = envs.gridworld("@.G", {"G": 1.0}, terminal="G", slip=0.2, step_reward=-0.1, horizon=3)
    mdp, reward = ambiguity.unroll(task.mdp, task.reward)
    q = irlnx.q_values(mdp, reward, Agent(H, stance)).reshape(4, 3, 4)
    assert_allclose(q[:3], irlnx.q_values(task.mdp, task.reward, Agent(H, stance)))
    assert mdp.states[4] == "0,1@1"


@pytest.mark.parametrize("time", ["acyclic", "horizon", "endless"])
@pytest.mark.parametrize("stance", STANCES)
def test_null_space_against_finite_differences(stance, time):
    mdp, reward = world(time)
    agent = Agent(D.QuasiHyperbolic(0.5, 0.8), stance, backup="soft")
    basis = ambiguity.null_space(mdp, reward, agent, steps=3)
    axes = np.eye(reward.size).reshape(-1, *reward.shape)[mdp.available.ravel()]
    up, down = (irlnx.policy(mdp, reward + h * axes, agent, steps=3) for h in (1e-5, -1e-5))
    seen = irlnx.occupancy(mdp, up[0], steps=up.shape[1] if up.ndim == 4 else 9) > 0
    jacobian = np.asarray(up - down)[:, seen if up.ndim == 4 else seen.any(0)] / 2e-5
    assert len(basis) == len(axes) - np.linalg.matrix_rank(jacobian, tol=1e-8)
    flat = basis[:, mdp.available]
    assert_allclose(flat @ jacobian, 0, atol=1e-8)
    assert_allclose(flat @ flat.T, np.eye(len(basis)), atol=1e-12)
    curved = stance == "naive" or (stance, time) == ("resolute", "endless")
    assert basis.local == curved == ("local" in repr(basis))


def test_a_sophisticated_agents_null_space_is_exact():
    basis = ambiguity.null_space(TASK.mdp, TASK.reward, Agent(H))
    assert len(basis) == 8
    far = TASK.reward + 50 * basis.sum(0)
    assert ambiguity.shaping_distance(TASK.mdp, TASK.reward, far, Agent(H)) < 1e-12


def test_states_beyond_the_watched_steps_make_it_local():
    task = envs.gridworld("@.....")
    agent = Agent(D.Exponential(0.9), "resolute")
    spaces = [ambiguity.null_space(task.mdp, task.reward, agent, steps=steps) for steps in (2, 6)]
    assert [space.local for space in spaces] == [True, False]


def test_a_constant_does_not_swamp_float32_distances():
    task = envs.random_cyclic(0, states=6)
    reward = task.reward.astype(np.float32)
    assert_allclose(ambiguity.starc(task.mdp, reward + 100, 100 - reward, 0.9999), 2, rtol=1e-3)
    assert ambiguity.regret(task.mdp, reward + 100, reward, Agent(D.Exponential(0.9999))) == 0


def test_rewards_in_states_that_cannot_be_reached_are_free():
    task = envs.crossroads()
    late = MDP.from_sparse(task.mdp.matrix, task.mdp.terminal, initial=1)
    sizes = [len(ambiguity.null_space(mdp, task.reward, Agent(H))) for mdp in (task.mdp, late)]
    assert sizes == [4, 3 + 2]


def test_a_second_world_leaves_only_a_constant():
    """Cao, Cohen and Szpruch (2021)."""
    one, other = envs.random_cyclic(0, states=6), envs.random_cyclic(1, states=6)
    agent = Agent(D.Exponential(0.9), backup="soft")
    basis = ambiguity.null_space([one.mdp, other.mdp], one.reward, agent)
    assert_allclose(np.abs(basis), np.full((1, 6, 3), 18**-0.5))


def test_null_space_within_features():
    task, agent = envs.random_cyclic(0, states=6), Agent(D.Exponential(0.9))
    assert ambiguity.null_space(task.mdp, task.reward, agent, features=task.features).shape == (
        0,
        6,
        3,
    )
    features = np.concatenate([1e6 * task.features, np.full((6, 3, 1), 2.0)], -1)
    basis = ambiguity.null_space(task.mdp, task.reward, agent, features=features)
    assert_allclose(np.abs(basis.weights), [[0, 0, 0, 18**-0.5 / 2]], atol=1e-12)


def test_the_split():
    mdp, agent = TASK.mdp, Agent(H)
    shaped = np.asarray(ambiguity.shape(mdp, TASK.reward, agent, POTENTIAL))
    fitted = np.stack([shaped, shaped + 0.1 * TASK.features[..., 0]])
    parts = ambiguity.split(mdp, fitted, TASK.reward, agent)
    assert_allclose(parts.classical + parts.further + parts.error, fitted - TASK.reward, atol=1e-12)
    assert parts.sizes["error"][0] < 1e-12 < 0.01 < parts.sizes["error"][1]
    assert ambiguity.shaping_between(mdp, TASK.reward, fitted - parts.error, agent).equivalent.all()
    span = ambiguity.shape_classically(mdp, 0 * shaped, 0.5, np.eye(9)).reshape(9, -1).T
    fit = span @ np.linalg.lstsq(span, (shaped - TASK.reward).ravel())[0]
    assert_allclose(parts.classical[0].ravel(), fit, atol=1e-10)
    assert parts.sizes["further"][0] > 0.01 and not parts.local


def test_an_exponential_agent_allows_nothing_further():
    task = envs.random_cyclic(0, states=6)
    parts = ambiguity.split(task.mdp, task.features[..., 0], task.reward, Agent(D.Exponential(0.9)))
    assert parts.sizes["further"] < 1e-10 < 0.1 < parts.sizes["classical"]


def gleave():
    """The 3x3 grid of Gleave et al. (2021), and its rewards as [S, A, S']."""
    p, cells = np.zeros((9, 5, 9)), list(itertools.product(range(3), repeat=2))
    for (s, (y, x)), (a, (dy, dx)) in itertools.product(
        enumerate(cells), enumerate([(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)])
    ):
        p[s, a, cells.index((y + dy, x + dx)) if (y + dy, x + dx) in cells else s] = 1
    sparse, path = np.eye(9)[8], np.array([0, -1, -1, 0, 0, 0, -1, -1, 4])
    potential = -3.0 * np.array([4 - y - x for y, x in cells])
    dense = (4 * sparse - 1 - potential)[:, None, None] + 0.99 * potential
    full = [
        np.broadcast_to(r, p.shape) for r in (sparse[:, None, None], dense, path[:, None, None])
    ]
    return MDP.from_dense(p), full[0], np.stack([full[1], full[2], -full[0]])


def test_published_distances():
    mdp, sparse, others = gleave()
    assert_allclose(ambiguity.epic(mdp, sparse, others, 0.99), [0, 0.1602, 1], atol=5e-5)
    sparse, others = mdp.transition_reward(sparse), mdp.transition_reward(others)
    assert_allclose(ambiguity.epic(mdp, sparse.expected, others, 0.99), [0, 0.1602, 1], atol=5e-5)
    assert_allclose(ambiguity.starc(mdp, sparse, others, 0.99), [0, 0.2585, 2], atol=5e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("distance", "apart"), [(ambiguity.epic, 0.5), (ambiguity.starc, 1)])
def test_constant_rewards_have_a_distance(distance, apart, dtype):
    mdp, sparse, _ = gleave()
    rewards = np.stack([np.zeros((9, 5)), np.full((9, 5), 0.7), sparse[..., 0]]).astype(dtype)
    assert_allclose(distance(mdp, rewards[1], rewards, 0.99), [0, 0, apart], rtol=1e-5)
    assert np.isfinite(jax.grad(lambda r: distance(mdp, rewards[1], r, 0.99).sum())(rewards)).all()


def test_regret_in_the_gym():
    gym = envs.gym()
    believed = np.stack([gym.reward, gym.features @ [-1, -16, 0], gym.features @ [-1, 0, 30]])
    assert_allclose(
        ambiguity.regret(gym.mdp, gym.reward, believed, Agent(D.Exponential(1))), [0, 13, 0]
    )
    # Believing that exercise is free takes a naive agent from -1 to 1.
    assert_allclose(ambiguity.regret(gym.mdp, gym.reward, believed[2], Agent(H, "naive")), -2)


def test_bounds_worked_by_hand():
    """Behaviour fixes go + step / 2 - stop at -0.75, and nothing else."""
    task = envs.chain(1)
    found = ambiguity.bounds(task.mdp, task.reward, Agent(H), 0, 1, gamma=0.9)
    assert found.exact
    assert_allclose(found.table, [[0, 0.25], [0.75, 1], [0, 0.5]], atol=1e-7)
    assert found.determined.tolist() == ["yes", "yes"]
    wide = ambiguity.bounds(task.mdp, task.reward, Agent(H), -3, 3, gamma=0.9)
    assert wide.determined.tolist() == ["no", "yes"]
    lopsided = ambiguity.bounds(task.mdp, task.reward, Agent(H), -3, [[3], [1e6], [3]], gamma=0.9)
    assert lopsided.determined.tolist() == ["no", "yes"]
    assert_allclose(lopsided.table, [[-3, 3], [-3, 3], [-3, 10.5]], atol=1e-6)


@pytest.mark.parametrize("stance", STANCES)
def test_bounds_hold_for_sampled_members(stance):
    task = envs.random_acyclic(
        2, depth=3, width=2, actions=2, skip=0, anywhere=stance != "resolute"
    )
    agent, box = Agent(H, stance), np.abs(task.reward).max() + 0.5
    found = ambiguity.bounds(task.mdp, task.reward, agent, -box, box, gamma=0.9)
    assert found.exact == (stance != "naive") == ("Inner" not in repr(found))
    assert np.all(
        (-box - 1e-5 <= found.low) & (found.low <= task.reward) & (task.reward <= found.high)
    )
    assert np.all(found.table.high - found.table.low > 0.3)
    if found.exact:
        potentials = np.random.default_rng(0).normal(size=(2000, task.mdp.n_states))
        if stance == "resolute":
            potentials = potentials[:, None].repeat(3, 1)
        members = np.asarray(ambiguity.shape(task.mdp, task.reward, agent, potentials))
        members = members[np.abs(members).max((1, 2)) <= box]
        assert len(members) > 50 and np.all((found.low <= members) & (members <= found.high))
        best = irlnx.q_values(task.mdp, members, Agent(D.Exponential(0.9))).argmax(-1)[:, :-1]
        assert not np.any((best != best[0]).any(0) & (found.determined == "yes").to_numpy())


def test_an_agent_has_no_witness_against_itself():
    outcome = ambiguity.witness(TASK.mdp, TASK.reward, Agent(H), Agent(H, beta=3.0))
    assert not outcome.found and "There is no witness" in outcome.message


def test_bad_input_is_named():
    problem, cyclic = (TASK.mdp, TASK.reward), envs.random_cyclic(0)
    with pytest.raises(InputError, match=r"resolute.*null_space"):
        ambiguity.canonical(cyclic.mdp, cyclic.reward, Agent(D.Exponential(0.9), "resolute"))
    with pytest.raises(InputError, match=r"No reward gives this potential.*at time"):
        ambiguity.shape(*problem, Agent(H, "resolute"), POTENTIAL)
    with pytest.raises(InputError, match="unroll"):
        ambiguity.shape(TASK.mdp.with_horizon(2), TASK.reward, Agent(H), POTENTIAL)
    with pytest.raises(InputError, match="potential of state 0 is not finite"):
        ambiguity.shape(*problem, Agent(H), POTENTIAL * np.nan)
    with pytest.raises(InputError, match=r"state 0 is \[0.5, 0.5, 0.0\].*probability zero"):
        ambiguity.invert(TASK.mdp, np.tile([0.5, 0.5, 0], (9, 1)), Agent(H))
    with pytest.raises(InputError, match="box is empty or unbounded at state 0, action 0"):
        ambiguity.bounds(*problem, Agent(H), 1, -1, gamma=0.9)
    with pytest.raises(InputError, match="No reward in the box"):
        ambiguity.bounds(*problem, Agent(H), 0, 0.01, gamma=0.9)
    large = envs.random_acyclic(0, depth=2, width=20_000)
    with pytest.raises(InputError, match=r"Jacobian would have.*GB.*features="):
        ambiguity.null_space(large.mdp, large.reward, Agent(H))


@pytest.mark.parametrize("gamma", [0.7, 1.0])
def test_epic_removes_shaping_whatever_the_rows_of_terminal_states_hold(gamma, x64):
    rng = np.random.default_rng(0)
    mdp = MDP.from_dense(rng.dirichlet(np.ones(6), (6, 2)), terminal=[4, 5])
    reward, other = rng.normal(size=(2, 6, 2, 6))
    potential = np.where(mdp.terminal, 0, 5 * rng.normal(size=6))
    shaped = reward + gamma * potential - potential[:, None, None]
    shaped[mdp.terminal] = 10 * other[mdp.terminal]
    assert ambiguity.epic(mdp, reward, shaped, gamma) < 1e-12
    assert ambiguity.epic(mdp, reward, other, gamma) > 0.3
