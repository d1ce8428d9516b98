"""Gradients in the transition probabilities, and rewards that depend on the next state."""

import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from scipy import sparse

import irlnx
from irlnx import MDP, Agent, Demonstrations, InputError, aggregators, ambiguity, envs
from irlnx import discounts as D
from irlnx.rewards import Linear, Network
from tests.small_worlds import grid, skewed, world

SOFT, SMOOTH = Agent(D.Exponential(0.9), backup="soft"), {"backup": "boltzmann"}
SLIPPERY = envs.gridworld(
    ["@.a", "b.G"], {"G": 5, "a": 2, "b": 1}, terminal="G", slip=0.2, horizon=4
)


def pair(task):
    return task.mdp, task.reward


CASES = {
    "dense": (lambda: world("horizon"), Agent(D.Hyperbolic(1.0), **SMOOTH)),
    "banded": (lambda: pair(grid(horizon=4)), SOFT),
    "ragged": (skewed, SOFT),
    "layers": (lambda: pair(envs.random_acyclic(depth=4, width=40)), Agent(D.Hyperbolic(1.0))),
    "fixed point": (lambda: world("endless"), SOFT),
    "equilibrium": (lambda: world("endless"), Agent(D.QuasiHyperbolic(0.6, 0.8), **SMOOTH)),
    "statistic": (lambda: pair(SLIPPERY), Agent(aggregators.Mean(), **SMOOTH)),
    "exact": (lambda: pair(SLIPPERY), Agent(aggregators.Max(), expectation="exact", **SMOOTH)),
}


def tilted(mdp):
    """The world's probabilities, and a direction that keeps each row's sum."""
    table = mdp.transitions
    other = table.probability * np.random.default_rng(0).uniform(0.5, 2, len(table))
    other /= other.groupby([table.state, table.action]).transform("sum")
    return table.probability.to_numpy(), (other - table.probability).to_numpy()


@pytest.mark.parametrize("case", CASES)
def test_the_gradient_in_the_probabilities_is_that_of_worlds_built_anew(x64, case):
    (mdp, reward), agent = CASES[case][0](), CASES[case][1]
    start, direction = tilted(mdp)

    def anew(share):
        table = mdp.transitions.assign(probability=start + share * direction)
        new = MDP.from_table(
            table, mdp.terminal, horizon=mdp.horizon, states=mdp.states, actions=mdp.actions
        )
        paid = new.transition_reward(reward.values) if hasattr(reward, "values") else reward
        return np.sum(np.asarray(irlnx.policy(new, paid, agent)) ** 2)

    def traced(chances):
        return (irlnx.policy(mdp.with_probabilities(chances), reward, agent) ** 2).sum()

    value, slope = jax.jit(jax.value_and_grad(traced))(start + 0.5 * direction)
    assert_allclose(value, anew(0.5), rtol=1e-10)
    assert_allclose(slope @ direction, (anew(0.5 + 1e-6) - anew(0.5 - 1e-6)) / 2e-6, rtol=1e-5)


def test_second_derivatives_batches_and_bad_probabilities(x64, tmp_path):
    mdp, reward = skewed()
    (start, direction), demos = tilted(mdp), irlnx.simulate(0, mdp, reward, SOFT, 50)

    @jax.jit
    def total(share):
        return irlnx.log_likelihood(
            mdp.with_probabilities(start + share * direction), reward, SOFT, demos
        )

    low, middle, high, negative = jax.vmap(total)(np.array([-1e-3, 0, 1e-3, 50]))
    assert_allclose(jax.hessian(total)(0.0), (low - 2 * middle + high) / 1e-6, rtol=1e-4)
    assert np.isnan(negative)
    with pytest.raises(InputError, match=r"state 0, action 0 sum to 2"):
        mdp.with_probabilities(2 * start)
    coin = MDP.from_dense([[[0.5, 0.5]], [[0, 0]]], terminal=[1]).with_probabilities([0, 1])
    irlnx.save(tmp_path / "coin", coin)
    assert irlnx.load(tmp_path / "coin").transitions.probability.tolist() == [0, 1]


def test_equal_worlds_give_equal_answers(tmp_path):
    calm, icy = (envs.gridworld("@.G", {"G": 1.0}, slip=x, horizon=3) for x in (0.2, 0.6))
    changed = calm.mdp.with_probabilities(icy.mdp.transitions.probability)
    irlnx.save(tmp_path / "both", [changed, calm.reward])
    for given in ((changed, calm.reward), irlnx.load(tmp_path / "both"), (icy.mdp, calm.reward)):
        assert_allclose(irlnx.q_values(*given, SOFT), irlnx.q_values(*pair(icy), SOFT), rtol=1e-6)


def test_an_aggregator_recovers_the_weights_of_a_slippery_grid(tmp_path):
    task, agent = SLIPPERY, Agent(aggregators.Max(), **SMOOTH)
    visits = irlnx.occupancy(task.mdp, irlnx.policy(task.mdp, task.reward, agent))
    demos = Demonstrations.from_counts(500 * visits, task.mdp)
    model = Linear(task.transition_features.iloc[::-1], ["G", "a", "b"])
    irlnx.save(tmp_path / "fit", irlnx.fit(task.mdp, demos, model, agent, covariance=None))
    result = irlnx.load(tmp_path / "fit")
    assert_allclose(result.table.estimate, [5, 2, 1], atol=1e-3)
    assert_allclose(result.reward.values, task.reward.values, atol=1e-3)


def test_every_way_to_give_features_by_transition():
    mdp, table = SLIPPERY.mdp, SLIPPERY.transition_features
    dense = np.zeros((mdp.n_states, mdp.n_actions, mdp.n_states, 4))
    labels = (mdp.states, mdp.actions, mdp.states)
    dense[*(x.get_indexer(table.index.get_level_values(i)) for i, x in enumerate(labels))] = table
    shuffled = table.sample(frac=1, random_state=0)
    for model in (
        Linear(dense, SLIPPERY.names),
        Linear(shuffled.reorder_levels([2, 0, 1])),
        Linear.from_table(shuffled.reset_index().assign(probability=0.5), mdp),
    ):
        paid = model.bind(mdp)(SLIPPERY.weights)
        assert_allclose(paid.values, SLIPPERY.reward.values)
        assert paid[0, 1] == SLIPPERY.reward.expected[0, 1]
    layer = nnx.Linear(4, 1, use_bias=False, rngs=nnx.Rngs(0))
    for features in (dense, shuffled):
        model = Network(layer, features).bind(mdp)
        paid = model({"network": model.unknowns(mdp)["network"].start})
        assert_allclose(paid.values, table @ np.ravel(layer.kernel[...]), atol=1e-6)
    with pytest.raises(InputError, match="no row for state '0,0', action 'up', next state '0,0'"):
        Linear(table[1:]).bind(mdp)


def test_epic_between_a_reward_and_its_expectation():
    mdp, table = SLIPPERY.mdp, SLIPPERY.features @ list(SLIPPERY.weights.values())
    assert ambiguity.epic(mdp, SLIPPERY.reward, table, 0.9) < 1e-6
    entered = mdp.transition_reward(np.broadcast_to(np.arange(6.0) ** 2, (6, 4, 6)))
    with pytest.warns(UserWarning, match="same expectation"):
        assert ambiguity.epic(mdp, entered, entered.expected, 0.9) > 0.1


def test_gymnasium_wrappers_are_applied_or_named():
    gymnasium = pytest.importorskip("gymnasium")
    lake, wrappers = gymnasium.make("FrozenLake-v1"), gymnasium.wrappers
    scaled = wrappers.ClipReward(wrappers.TransformReward(lake, lambda r: 10 * r - 1), -5, 5)
    assert set(envs.from_gymnasium(scaled).reward.values.round(9)) == {-1, 5}
    with pytest.warns(UserWarning, match="StickyAction"):
        envs.from_gymnasium(wrappers.StickyAction(lake, 0.25))


def test_a_fickle_passenger_is_refused_with_the_remedy():
    gymnasium = pytest.importorskip("gymnasium")
    taxi = max(name for name in gymnasium.registry if name.startswith("Taxi"))
    with pytest.raises(InputError, match="fickle_passenger=False"):
        envs.from_gymnasium(gymnasium.make(taxi, fickle_passenger=True))


def test_no_start_has_probability_zero_in_a_large_world():
    count, rng = 300_000, np.random.default_rng(0)
    initial = rng.random(count) * (np.arange(count) % 3 == 0)
    mdp = MDP.from_sparse(sparse.eye_array(count), initial=initial / initial.sum(), horizon=1)
    seen = irlnx.simulate(0, mdp, np.zeros((count, 1)), SOFT, 400_000).counts()[:, 0]
    assert not seen[initial == 0].any()
    by_size = pd.DataFrame({"seen": seen, "due": 400_000 * mdp.initial}).groupby(initial // 0.25)
    assert_allclose(by_size.seen.sum(), by_size.due.sum(), rtol=0.03)
