"""Episodes, counts and batches under JAX's transformations."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import irlnx
from irlnx import Agent, Demonstrations, InputError, aggregators, envs
from irlnx import discounts as D
from tests.conftest import finished, python
from tests.planning.test_oracle import check_gradient
from tests.small_worlds import world

MDP, REWARD = world("horizon")
AGENT = Agent(D.Hyperbolic(1.0), backup="soft")
ROWS = pd.DataFrame(
    {
        "subject": ["ann", "ann", "ann", "bo", "bo", "cy"],
        "episode": [1, 1, 2, 1, 1, 7],
        "time": [0, 1, 0, 0, 1, 0],
        "state": ["s0", "s1", "s0", "s0", "s1", "s0"],
        "action": ["buy", "home", "home", "buy", "exercise", "buy"],
    }
)
GYM = envs.gym().mdp
DEMOS = Demonstrations.from_table(ROWS, GYM)


def test_sharded_batches():
    finished(python("-m", "tests.sharded", JAX_NUM_CPU_DEVICES="4", JAX_PLATFORMS="cpu"))


@pytest.mark.parametrize(
    "agent", [AGENT, Agent(aggregators.Max(), "resolute", expectation="exact")]
)
def test_a_rollout_has_the_episodes_that_simulate_draws(agent):
    keys = jax.random.split(jax.random.key(3), 2)
    drawn = jax.jit(jax.vmap(lambda key: irlnx.rollout(key, MDP, REWARD, agent, 30)))(keys)
    assert drawn.state.shape == drawn.action.shape == (2, 30, 5)
    demos, live = irlnx.simulate(keys[1], MDP, REWARD, agent, 30), drawn.state[1] >= 0
    assert not live.all() and np.all(drawn.action[1][~live] == -1)
    assert_array_equal(drawn.state[1][live], demos.to_frame().state)
    assert_array_equal(drawn.counts()[1], demos.counts(5))


def test_rollouts_in_a_traced_world_follow_its_occupancy():
    chances = MDP.transitions.groupby(["state", "action"]).probability.transform(np.flip).to_numpy()

    @jax.jit
    def visits(chances):
        mdp = MDP.with_probabilities(chances)
        return irlnx.rollout(0, mdp, REWARD, AGENT, 40_000).counts() / 40_000

    mdp = MDP.with_probabilities(chances)
    expected = irlnx.occupancy(mdp, irlnx.policy(mdp, REWARD, AGENT))
    assert_allclose(visits(chances), expected / expected[0].sum(), atol=0.008)


@pytest.mark.parametrize("greedy", [False, True])
def test_a_failed_solve_gives_no_episodes(greedy):
    def draw(reward):
        return irlnx.rollout(0, MDP, reward, AGENT, 4, greedy=greedy)

    drawn = jax.vmap(draw)(jnp.array([REWARD, REWARD + np.inf]))
    assert drawn.converged.tolist() == [True, False] and np.all(drawn.state[1] == -1)
    assert np.isnan(drawn.counts()).all((1, 2, 3)).tolist() == [False, True]
    with pytest.raises(InputError, match=r"use irlnx\.rollout"):
        jax.jit(lambda reward: irlnx.simulate(0, MDP, reward, AGENT))(REWARD)


@pytest.mark.parametrize("time", ["horizon", "acyclic"])
def test_one_compiled_loss_serves_all_counts(time):
    (mdp, reward), traces = world(time), []

    @jax.jit
    def loss(reward, counts):
        traces.append(1)
        return irlnx.log_likelihood(mdp, reward, AGENT, Demonstrations.from_counts(counts, mdp))

    for episodes in (3, 50):
        demos = irlnx.simulate(episodes, mdp, reward, AGENT, episodes)
        expected = irlnx.log_likelihood(mdp, reward, AGENT, demos)
        assert_allclose(loss(reward, counts := demos.counts(6)), expected, rtol=1e-5)
    offered, other = (tuple(np.argwhere(x)[0]) for x in (mdp.available, ~mdp.available))
    late = [((5, *offered), 1)] * (time == "horizon")
    for at, count in [((0, *offered), -1), ((0, *offered), np.inf), ((0, *other), 1), *late]:
        wrong = counts.copy()
        wrong[at] = count
        assert np.isnan(loss(reward, wrong))
    assert len(traces) == 1


def test_counts_that_leave_jit_can_be_saved(tmp_path):
    counts = DEMOS.counts(2)
    irlnx.save(tmp_path / "x", jax.jit(lambda x: Demonstrations.from_counts(x, GYM))(counts))
    assert_array_equal(irlnx.load(tmp_path / "x").counts(2), counts)


@given(st.lists(st.integers(-4, 3), min_size=1, max_size=6), st.integers(1, 5))
def test_picking_and_joining_episodes_against_pandas(picks, cut):
    episodes = [rows for _, rows in ROWS.groupby(["subject", "episode"])]
    expected = pd.concat([episodes[i] for i in picks], ignore_index=True)
    parts = [DEMOS[some] for some in (picks[:cut], picks[cut:]) if some]
    for demos in (DEMOS[picks], Demonstrations.concatenate(parts)):
        repeats = len({i % 4 for i in picks}) < len(picks)
        same = ROWS.columns.drop(["episode"] * repeats)
        pd.testing.assert_frame_equal(demos.to_frame()[same], expected[same], check_dtype=False)
        assert demos.subjects.tolist() == expected.subject.unique().tolist()
        assert Demonstrations.from_table(demos.to_frame(), GYM).n_episodes == len(picks)


def test_slices_masks_and_counts_alone():
    assert DEMOS[1:3].to_frame().equals(DEMOS[np.array([False, True, True, False])].to_frame())
    assert [one.n_decisions for one in DEMOS] == [2, 1, 2, 1]
    counts = Demonstrations.from_counts(DEMOS.counts(3), GYM)
    assert_array_equal(Demonstrations.concatenate([counts, DEMOS]).counts(3), 2 * DEMOS.counts(3))
    plain = Demonstrations.from_table(ROWS[:3].drop(columns="subject"), GYM)
    for call, message in [
        (lambda: DEMOS[4:], "at least one of the 4 episodes"),
        (lambda: counts[:1], "counts, with no episodes"),
        (lambda: Demonstrations.concatenate([DEMOS, plain]), "some have none"),
        (
            lambda: Demonstrations.concatenate([DEMOS, irlnx.simulate(0, MDP, REWARD, AGENT)]),
            "Part 1",
        ),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def first_axis_sizes(function, *arguments):
    """Those of the arrays that loops carry."""
    text = jax.jit(function).lower(*arguments).as_text()
    loops = [line for line in text.splitlines() if "stablehlo.while" in line]
    return {int(size) for line in loops for size in re.findall(r"tensor<(\d+)x\d+xf", line)}


@pytest.mark.parametrize("around", [jax.jit, jax.grad, jax.value_and_grad, jax.hessian])
def test_vmap_around_a_transformation_becomes_a_batch_axis(x64, in_jax, around):
    demos, points = (
        irlnx.simulate(0, MDP, REWARD, AGENT, 20),
        jnp.linspace(0.2, 2, 22).reshape(11, 2),
    )

    @around
    def score(x):
        agent = AGENT.replace(discount=D.Hyperbolic(x[1]))
        return irlnx.log_likelihood(MDP, x[0] * REWARD, agent, demos)

    found = jax.jit(jax.vmap(score))(points)
    for a, b in zip(*map(jax.tree.leaves, (found, score(points[3]))), strict=True):
        assert_allclose(a[3], b, rtol=1e-10)
    sizes = first_axis_sizes(jax.vmap(score), points)
    assert around is jax.hessian or (MDP.n_states in sizes and 11 not in sizes)


def test_members_that_share_a_parameter_each_have_their_own_gradient_in_it(x64):
    demos, scales = irlnx.simulate(0, MDP, REWARD, AGENT, 20), jnp.array([0.5, 1.0, 2.0])

    def score(k, scale, beta):
        agent = AGENT.replace(discount=D.Hyperbolic(k), beta=beta)
        return irlnx.log_likelihood(MDP, scale * REWARD, agent, demos)

    slopes = jax.vmap(jax.vmap(jax.grad(score), (None, 0, None)), (None, None, 0))
    found = jax.jit(slopes)(0.7, scales, scales[:2])
    assert_allclose(found[1, 2], jax.grad(score)(0.7, 2.0, 1.0), rtol=1e-10)
    check_gradient(lambda k, betas: (slopes(k, scales, betas) ** 2).sum(), (0.7, scales[:2]))


def test_a_gradient_through_vmap_of_jit_reaches_what_the_members_share(x64):
    demos, scales = irlnx.simulate(0, MDP, REWARD, AGENT, 20), jnp.array([0.5, 1.0, 2.0])

    def total(k, chances):
        mdp, agent = MDP.with_probabilities(chances), AGENT.replace(discount=D.Hyperbolic(k))
        score = jax.jit(lambda x: irlnx.log_likelihood(mdp, x * REWARD, agent, demos))
        return jax.vmap(score)(scales).sum()

    chances = MDP.transitions.probability.to_numpy()
    check_gradient(lambda k, x: total(k, chances * (1 + x / 100)), (0.7, 0 * chances))


def test_a_solve_keeps_the_callers_settings():
    expected = irlnx.q_values(MDP, REWARD, AGENT)
    with jax.disable_jit():
        assert_allclose(irlnx.q_values(MDP, jnp.asarray(REWARD), AGENT), expected, atol=1e-5)

    @jax.jit
    def precise(reward):
        with jax.enable_x64(True):
            return irlnx.q_values(MDP, reward.astype(float), AGENT)

    assert precise(REWARD).dtype == np.float64
    assert_allclose(precise(REWARD), expected, atol=1e-5)


def test_a_seed_may_be_traced():
    drawn = jax.vmap(lambda seed: irlnx.rollout(seed, MDP, REWARD, AGENT, 9))(jnp.arange(3))
    assert_array_equal(drawn.action[2], irlnx.rollout(2, MDP, REWARD, AGENT, 9).action)


def test_a_tiny_beta_loses_nothing_in_float32():
    def q(beta, scale=1.0):
        agent = Agent(D.Exponential(0.9), beta=beta, backup="boltzmann")
        return irlnx.q_values(MDP, scale * REWARD, agent)[0, 0, 1] / scale

    with jax.enable_x64(True):
        up, middle, down = (q(beta) for beta in (2e-4, 1e-4, 1e-12))
        slope, curve = float(middle - down) / 1e-4, float(up - 2 * middle + down) / 1e-8
    assert_allclose(jax.jvp(jax.grad(q), (1e-6,), (1.0,)), [slope, curve], rtol=5e-3)
    assert_allclose(q(1e-16, 1e16), q(1.0), rtol=1e-5)
