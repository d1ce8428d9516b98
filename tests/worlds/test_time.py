"""Tables and arrays that change with time, against backward induction in NumPy."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp

import irlnx
from irlnx import MDP, Agent, Demonstrations, InputError, ambiguity, discounts
from irlnx.rewards import Linear

T, S, A = 4, 5, 2
RNG = np.random.default_rng(0)
P = (
    RNG.dirichlet(np.ones(S), (T, S, A)) * (RNG.random((T, S, A, S)) < 0.4)
    + 0.1 * np.eye(S)[:, None]
)
P /= P.sum(-1, keepdims=True)
REWARD = RNG.normal(size=(T, S, A))
FINAL = RNG.normal(size=(T + 1, S))
RESOLUTE = Agent(discounts.Hyperbolic(0.8), "resolute", backup="soft")


def resolute_q(final):
    """Q [T, S, A] of `RESOLUTE` when state 4 is terminal, with a payment one step after the end."""
    q, value = np.zeros((T, S, A)), final[T]
    for t in reversed(range(T)):
        q[t] = REWARD[t] + (1 + 0.8 * t) / (1 + 0.8 * (t + 1)) * P[t] @ value
        value = np.where(np.arange(S) == 4, final[t], logsumexp(q[t], 1))
    return q


def as_table(values, columns):
    index = pd.MultiIndex.from_product(map(range, values.shape), names=columns)
    return pd.Series(values.ravel(), index)


@pytest.mark.parametrize("final", [False, True])
def test_arrays_and_tables_by_time(x64, final):
    expected = resolute_q(FINAL * final)
    dense = MDP.from_dense(P, terminal=[4], initial=0, final=final)
    moves = as_table(P, ["time", "state", "action", "next_state"]).reset_index(name="probability")
    listed = MDP.from_table(moves, terminal=[4], initial=0, time="time", final=final)
    assert dense.states.equals(listed.states)
    assert dense.n_states < T * S + final * S
    paid = as_table(REWARD, ["time", "state", "action"]).reset_index(name="pay")
    if final:
        last = as_table(FINAL, ["time", "state"]).reset_index(name="pay")
        paid = pd.concat([paid, last.assign(action="end")])
    rewards = [
        dense.timed_reward(REWARD, FINAL if final else None),
        Linear.from_table(paid, listed)({"pay": 1.0}),
    ]
    decides = np.flatnonzero(dense.available[:, 0])
    time, state = np.array(dense.states[decides].tolist(), int).T
    for mdp, reward in zip((dense, listed), rewards, strict=True):
        q = irlnx.q_values(mdp, reward, RESOLUTE)
        np.testing.assert_allclose(q[decides, :A], expected[time, state])


def test_a_fit_with_features_by_time_has_the_likelihood_of_its_rows(x64):
    mdp = MDP.from_dense(P, terminal=[4], final=True)
    table = irlnx.simulate(0, mdp, mdp.timed_reward(REWARD), RESOLUTE, 50).to_frame()
    assert set(table["action"]) == {0, 1}
    demos = Demonstrations.from_table(table, mdp)
    problem = irlnx.Problem(mdp, demos, Linear(REWARD[..., None], ["pay"]), RESOLUTE)
    q = resolute_q(0 * FINAL)
    log_policy = q - logsumexp(q, -1, keepdims=True)
    expected = log_policy[table["time"], table["state"], table["action"].astype(int)].sum()
    assert problem.log_likelihood({"pay": 1.0}) == pytest.approx(expected)


def test_with_time_changes_no_q(x64):
    mdp = MDP.from_dense(P[0], terminal=[4], horizon=T)
    timed = mdp.with_time()
    agent = Agent(discounts.Hyperbolic(0.8))
    q = irlnx.q_values(timed, timed.timed_reward(REWARD[0]), agent)
    time, state = np.array(timed.states[:-1].tolist(), int).T
    np.testing.assert_allclose(q[:-1], irlnx.q_values(mdp, REWARD[0], agent)[time, state])


def test_a_resolute_agents_reward_can_be_shaped_at_every_time(x64):
    mdp = MDP.from_dense(P, terminal=[4], initial=0)
    reward = mdp.timed_reward(REWARD)
    potential = np.where(mdp.terminal, 0, np.arange(mdp.n_states) % 3)
    shaped = ambiguity.shape(mdp, reward, RESOLUTE, potential)
    before, after = (irlnx.q_values(mdp, x, RESOLUTE) for x in (reward, shaped))
    np.testing.assert_allclose(after, before - potential[:, None], atol=1e-9)


def test_mistakes_in_time_name_the_time():
    broken = P.copy()
    broken[2, 1, 0] *= 0.5
    with pytest.raises(InputError, match=r"state \(time=2, state=1\), action 0 sum to 0.5"):
        MDP.from_dense(broken)
    moves = as_table(P, ["time", "state", "action", "next_state"]).reset_index(name="probability")
    with pytest.raises(InputError, match="time='time'"):
        MDP.from_table(moves)
    with pytest.raises(InputError, match="no row has the time 0"):
        MDP.from_table(moves[moves["time"] > 0], time="time")
    with pytest.raises(InputError, match=r"state \(time=2, state=1\) has no available action"):
        MDP.from_table(moves[(moves["time"] != 2) | (moves["state"] != 1)], time="time")
