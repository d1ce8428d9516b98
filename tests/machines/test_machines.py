"""Worlds with memory, against enumerated histories."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special

import irlnx
from irlnx import Agent, Demonstrations, InputError, aggregators, discounts, machines, rewards
from tests.small_worlds import world

ERRAND = pd.DataFrame(
    [
        ["empty", "key", "holding", 0],
        ["holding", "door", "empty", 3],
        ["empty", "door", "empty", -1],
    ],
    columns=["memory", "event", "next_memory", "reward"],
)


def errand(path):
    """Keys lie in states 1 and 2, and 3 is the door."""
    for state in path[:0:-1]:
        if state in (1, 2, 3):
            return "empty" if state == 3 else "holding"
    return "empty"


class Parity(machines.Machine):
    def memories(self, mdp):
        return ["even", "odd"]

    def step(self, mdp, memory, state, action, landed):
        return memory ^ (action == 1)


CASES = {
    "previous": (machines.PreviousState(), lambda path, _: ["(start)", *path][-2]),
    "visited": (machines.HasVisited([1, 3]), lambda path, _: 1 in path or 3 in path),
    "errand": (
        machines.RewardMachine.from_table(ERRAND, {1: "key", 2: "key", 3: "door"}),
        lambda path, _: errand(path),
    ),
    "own": (Parity(), lambda _, taken: ["even", "odd"][taken.count(1) % 2]),
}


@pytest.mark.parametrize("name", CASES)
@given(st.integers(0, 1000))
def test_planning_and_lifting_agree_with_every_history(name, seed):
    mdp, (machine, memory) = world("horizon", seed)[0].with_horizon(3), CASES[name]
    found, p = (
        machines.product(mdp, machine),
        mdp.matrix.toarray().reshape(*mdp.available.shape, -1),
    )
    at = {pair: i for i, pair in enumerate(found.states.itertuples(index=False, name=None))}
    reward = np.random.default_rng(seed).normal(size=found.mdp.available.shape)
    moves = found.mdp.matrix.toarray().reshape(*reward.shape, -1)

    def q(path, taken):
        here, values = at[path[-1], memory(path, taken)], np.full(mdp.n_actions, -np.inf)
        for a in np.flatnonzero(mdp.available[path[-1]]):
            values[a] = reward[here, a]
            for s in np.flatnonzero(p[path[-1], a]).tolist() if len(path) < 3 else ():
                longer = [*path, s], [*taken, a]
                assert moves[here, a, at[s, memory(*longer)]] == pytest.approx(p[path[-1], a, s])
                if not mdp.terminal[s]:
                    values[a] += 0.9 * p[path[-1], a, s] * special.logsumexp(q(*longer))
        return values

    rows, rng = [], np.random.default_rng(seed)
    for episode, first in enumerate(np.flatnonzero(mdp.initial).tolist()):
        path, taken = [first], []
        while len(taken) < 3 and not mdp.terminal[path[-1]]:
            action = rng.choice(np.flatnonzero(mdp.available[path[-1]]))
            chance = special.log_softmax(q(path, taken))[action]
            rows.append((episode, path[-1], action, at[path[-1], memory(path, taken)], chance))
            path, taken = (
                [*path, int(rng.choice(mdp.n_states, p=p[path[-1], action]))],
                [*taken, action],
            )
    rows = pd.DataFrame(rows, columns=["episode", "state", "action", "lifted", "chance"])
    lifted = found.lift(Demonstrations.from_table(rows, mdp))
    assert lifted.to_frame().state.tolist() == found.mdp.states[rows.lifted].tolist()
    if seed % 8 == 0:  # Each size of product compiles anew.
        agent = Agent(discounts.Exponential(0.9), backup="soft")
        total = irlnx.log_likelihood(found.mdp, reward, agent, lifted)
        assert_allclose(total, rows.chance.sum(), rtol=1e-5)


def test_labels_beat_positions():
    gym = irlnx.envs.gym()
    found, frame = (
        machines.product(gym.mdp, Parity()),
        pd.DataFrame(gym.reward, gym.mdp.states, gym.mdp.actions),
    )
    assert_allclose(found.lift({"a": frame.iloc[::-1, ::-1]})["a"], found.lift(gym.reward))


def test_only_what_can_be_reached_is_kept():
    mdp = irlnx.envs.gridworld(["." * 100] * 100).mdp
    pairs = len(mdp.transitions[["state", "next_state"]].drop_duplicates())
    assert machines.product(mdp, machines.PreviousState()).mdp.n_states == pairs + np.count_nonzero(
        mdp.initial
    )


def test_a_reward_machine_pays_and_is_fitted_and_saved(tmp_path):
    mdp, table = world("horizon")
    ERRAND.to_csv(tmp_path / "errand.csv", index=False)
    machine = machines.RewardMachine.from_table(
        tmp_path / "errand.csv", {1: "key", 2: "key", 3: "door"}
    )
    irlnx.save(tmp_path / "product", machines.product(mdp, machine))
    found = irlnx.load(tmp_path / "product")
    steps = found.mdp.transitions
    holding, door = (
        found.states.memory[steps.state] == "holding",
        found.states.state[steps.next_state] == 3,
    )
    assert found.reward.values.tolist() == (np.where(holding, 3, -1) * door).tolist()
    paid = mdp.transition_reward(np.arange(len(mdp._pair)))
    assert_allclose(found.lift(paid), found.lift(np.asarray(paid)))

    features, agent = (
        np.stack([found.reward, found.lift(table)], -1),
        Agent(discounts.Hyperbolic(1.0), backup="soft"),
    )
    seen = irlnx.simulate(0, found.mdp, features @ [1, 0.5], agent, 3000).to_frame()
    demos = Demonstrations.from_table(
        seen.assign(state=found.states.state[seen.state].to_numpy()), mdp
    )
    fit = irlnx.fit(found.mdp, found.lift(demos), rewards.Linear(features), agent, learn="k")
    assert (abs(fit.table.estimate - [1, 0.5, 1]) < 3 * fit.table.stderr).all()


def test_what_leaves_the_memory_unknown_is_refused():
    line = irlnx.MDP.from_dense(np.roll(np.eye(3), 1, 1)[:, None], initial=0)
    found = machines.product(line, machines.PreviousState())
    cases = {
        "step before is missing": [(0, 0), None, (2, 0)],
        "starts where": [(1, 0)],
        "no such step": [(0, 0), (2, 0)],
    }
    for why, episode in cases.items():
        demos = Demonstrations.from_episodes([[(0, 0)], episode], line, allow_impossible=True)
        with pytest.raises(InputError, match=f"episode '1' is unknown.*{why}"):
            found.lift(demos)
    with pytest.raises(InputError, match=r"row 3.*earlier row"):
        machines.RewardMachine.from_table(pd.concat([ERRAND, ERRAND], ignore_index=True))
    with pytest.raises(InputError, match="both memory 'empty' and memory 'Empty'"):
        machines.RewardMachine.from_table(ERRAND.replace({"next_memory": {"empty": "Empty"}}))
    with pytest.raises(InputError, match="row 1: no row leads to memory 'holdng'"):
        machines.RewardMachine.from_table(ERRAND.replace({"memory": {"holding": "holdng"}}))
    with pytest.raises(InputError, match="Name it 'reward'"):
        machines.RewardMachine.from_table(ERRAND.rename(columns={"reward": "Rewards"}))
    with pytest.raises(InputError, match="no state has the event 'door'"):
        machines.product(line, machines.RewardMachine.from_table(ERRAND, {1: "key"}))

    class Lost(Parity):
        def step(self, mdp, memory, state, action, landed):
            return memory + 1

    with pytest.raises(InputError, match=r"Lost\.step must give"):
        machines.product(line, Lost())


@pytest.mark.parametrize(
    "automaton",
    [
        aggregators.Aggregator(0, lambda r, u: jnp.where(r > 0, 1 - u, u)),
        aggregators.Aggregator(0, lambda r, u: jnp.where(r > 500, 2, u)),
        aggregators.Aggregator(False, lambda r, seen: (r > 0.5) | (seen > 0)),
        aggregators.Aggregator(0.0, lambda r, u: jnp.array([1, 2, 0])[u.astype(int)]),
    ],
)
def test_an_automaton_is_not_averaged(automaton):
    mdp, reward = world("acyclic")
    with pytest.raises(InputError, match=r"irlnx\.machines\.product"):
        irlnx.q_values(mdp, reward, Agent(aggregators.Sum() + automaton))
    exact = irlnx.q_values(mdp, reward, Agent(automaton, expectation="exact"))
    assert np.isfinite(exact[mdp.available]).all()


def test_a_count_must_be_a_float():
    mdp, reward = world("acyclic")
    rule = lambda r, x: (x[0] + 1, x[1] + r), lambda x: x[1] / x[0]
    with pytest.raises(InputError, match=r"start it at 0\.0"):
        irlnx.q_values(mdp, reward, Agent(aggregators.Aggregator((0, 0), *rule)))
    mean = aggregators.Aggregator((0.0, 0), *rule)
    own = jax.jit(lambda r: irlnx.q_values(mdp, r, Agent(mean)))(reward)
    assert_allclose(own, irlnx.q_values(mdp, reward, Agent(aggregators.Mean())), atol=1e-6)


def test_an_update_that_needs_floats_may_start_from_a_whole_number():
    mdp, reward = world("acyclic")
    strict, loose = (aggregators.Aggregator(0, x) for x in (jax.lax.max, jnp.maximum))
    assert_allclose(*(irlnx.q_values(mdp, reward, Agent(x)) for x in (strict, loose)))


CORRIDOR = irlnx.MDP.from_table(
    pd.DataFrame(
        [(s, a, min(max(s + d, 0), 4)) for s in range(5) for a, d in (("left", -1), ("right", 1))],
        columns=["state", "action", "next_state"],
    ),
    initial=0,
)
OFFICE = {1: ["coffee", "plant"], 2: "mail", 3: {"coffee"}, 4: "front door"}


def office(rows, **options):
    table = pd.DataFrame(rows, columns=["memory", "event", "next_memory", "reward"])
    return machines.product(CORRIDOR, machines.RewardMachine.from_table(table, OFFICE, **options))


@pytest.mark.parametrize(
    ("condition", "cells"),
    [
        ("coffee", {1, 3}),
        ("coffee and not plant", {3}),
        ("coffee&!plant", {3}),
        ("NOT (coffee or mail)", {0, 4}),
        ("front door | plant & coffee", {1, 4}),
    ],
)
def test_a_condition_on_events_pays_where_it_holds(condition, cells):
    world = office([["a", condition, "a", 1]])
    paid_in = world.mdp.transitions["next_state"][world.reward.values > 0]
    assert set(world.states["state"][paid_in]) == cells


def test_conditions_that_are_wrong_or_clash_are_refused():
    for condition, message in {"coffee and": "cannot read", "cofee or mail": "'coffee'"}.items():
        with pytest.raises(InputError, match=message):
            office([["a", condition, "b", 1]])
    with pytest.raises(InputError, match=r"row 1.*state 1.*'\(coffee\) and not \(plant\)'"):
        office([["a", "plant", "broken", 0], ["a", "coffee", "b", 1]])
    world = office([["a", "plant", "broken", 0], ["a", "(coffee) and not (plant)", "b", 1]])
    assert set(world.states["memory"]) == {"a", "broken"}


def test_a_terminal_memory_ends_the_episode():
    """Coffee is one step away and the door four, so the payment is discounted three times."""
    rows = [["empty", "coffee", "holding", 0], ["holding", "front door", "done", 1]]
    world = office(rows, terminal="done")
    assert list(world.mdp.states[world.mdp.terminal]) == ["4|done"]
    for gamma in (0.9, 1.0):
        q = irlnx.q_values(world.mdp, world.reward, Agent(irlnx.discounts.Exponential(gamma)))
        assert q[world.mdp.initial.argmax()].max() == pytest.approx(gamma**3, abs=1e-4)
    walk = [(s, "right") for s in range(5)]
    assert world.lift(irlnx.Demonstrations.from_episodes([walk[:4]], CORRIDOR)).n_decisions == 4
    with pytest.raises(InputError, match="time 4: the machine has ended"):
        world.lift(irlnx.Demonstrations.from_episodes([walk], CORRIDOR))
