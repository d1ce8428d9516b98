"""What states alone and preferences leave unknown, against null spaces that SciPy computes."""

import itertools

import numpy as np
import pytest
from scipy import linalg, special

import irlnx
from irlnx import Agent, Preferences, ambiguity, discounts, envs
from irlnx.rewards import Linear, Tabular
from tests.oracle import Oracle

TASK = envs.random_cyclic(0, states=4)
WORLD, REWARD = TASK.mdp, np.asarray(TASK.reward, float)
AGENT = Agent(discounts.Exponential(0.5), backup="soft")
RATER = Agent(discounts.Hyperbolic(1.0))


@pytest.fixture(scope="module")
def prefs():
    return irlnx.simulate(0, WORLD, REWARD, RATER, 12, steps=3, pairs=3)


def visits(segments):
    """Each segment's count of each state and action, under the rater's discount: [n, S * A]."""
    rows, found = segments.to_frame(), np.zeros((segments.n_episodes, *REWARD.shape))
    np.add.at(found, (rows["episode"], rows["state"], rows["action"]), 1 / (1 + rows["time"]))
    return found.reshape(len(found), -1)


def slopes_of_pairs(prefs):
    pairs, counts = prefs.to_frame(), visits(prefs.segments)
    return counts[pairs["second"]] - counts[pairs["first"]]


def slopes_of(seen, world=WORLD):
    """The Jacobian in the reward of what is `seen` of the agent's policy, by finite differences."""

    def at(reward):
        return seen(special.softmax(Oracle(world, reward, lambda t: 0.5**t, "soft").naive(50), 1))

    steps = 1e-5 * np.eye(REWARD.size).reshape(-1, *REWARD.shape)
    return np.array([(at(REWARD + x) - at(REWARD - x)).ravel() / 2e-5 for x in steps]).T


def assert_spans(basis, slopes):
    expected, found = linalg.null_space(slopes, 1e-7), np.reshape(basis, (len(basis), -1))
    np.testing.assert_allclose(found.T @ found, expected @ expected.T, atol=1e-5)


def test_preferences_alone_and_with_demonstrations(prefs):
    alone = ambiguity.null_space(WORLD, REWARD, RATER, evidence=prefs)
    assert_spans(alone, slopes_of_pairs(prefs))
    both = {"agent": [AGENT, RATER], "evidence": ["actions", prefs]}
    slopes = np.vstack([slopes_of(np.log), slopes_of_pairs(prefs)])
    assert_spans(ambiguity.null_space(WORLD, REWARD, **both), slopes)

    alike = ambiguity.identified_set(WORLD, REWARD, **both)
    assert (alike.dimension, alike.local) == (linalg.null_space(slopes, 1e-7).shape[1], False)
    twin = alike.project(REWARD + 5)
    np.testing.assert_allclose(slopes @ (twin - REWARD).ravel(), 0, atol=1e-5)
    assert np.abs(twin - REWARD).max() > 1


def test_states_alone_hide_more_than_actions():
    moves = WORLD.matrix.toarray().reshape(4, 3, 4)
    moves[:, 2] = moves[:, :2].mean(1)  # The third action looks like a toss between the others.
    world = irlnx.MDP.from_dense(moves)
    slopes = slopes_of(lambda policy: np.einsum("sa,sat->st", policy, moves), world)
    found = ambiguity.null_space(world, REWARD, AGENT, evidence="states")
    assert_spans(found, slopes)
    assert found.local and len(found) > len(ambiguity.null_space(world, REWARD, AGENT))


def test_the_next_pair_is_the_one_that_adds_most_information(prefs):
    seen = irlnx.simulate(1, WORLD, REWARD, RATER, segments=prefs.segments, pairs=30)
    given = WORLD, Linear(TASK.features), TASK.weights, RATER, prefs.segments
    found = ambiguity.rank_designs(*given, evidence=seen, pairs=2)
    sums = visits(prefs.segments) @ TASK.features.reshape(12, -1)

    def information(first, second):
        x = sums[second] - sums[first]
        p = special.expit(x @ list(TASK.weights.values()))
        return p * (1 - p) * np.outer(x, x)

    known = sum(information(*x) for x in seen.to_frame()[["first", "second"]].to_numpy())
    for row in found.itertuples():
        ratios = {
            pair: np.linalg.det(known + information(*pair)) / np.linalg.det(known)
            for pair in itertools.combinations(range(12), 2)
        }
        assert row.bits == pytest.approx(np.log2(ratios[row.first, row.second]) / 2, rel=1e-2)
        if row.Index == 0:
            assert (row.first, row.second) == max(ratios, key=ratios.get)
        known = known + information(row.first, row.second)


def test_the_chosen_pairs_remove_what_demonstrations_leave_unknown(prefs):
    demos = irlnx.simulate(0, WORLD, REWARD, AGENT, 200, steps=5)
    given = WORLD, Tabular(), {"reward": REWARD}, AGENT, prefs.segments
    found = ambiguity.rank_designs(*given, evidence=demos, pairs=4)
    assert found["unidentified"].tolist() == [3, 2, 1, 1]
    asked = Preferences.from_table(found.assign(choice=0), prefs.segments)
    assert len(ambiguity.null_space(WORLD, REWARD, AGENT, evidence=["actions", asked])) == 1


def test_ranked_pairs_give_the_error_of_a_fit_to_a_rater_who_lapses(prefs):
    model, weights = Linear(TASK.features[..., :2]), {"w0": 0.3, "w1": -0.2}
    rater = Agent(discounts.Hyperbolic(5.0), lapse=0.6)
    guess = rater.replace(discount=discounts.Hyperbolic(0.1))
    ranked = ambiguity.rank_designs(
        WORLD, model, weights | {"k": 5.0}, guess, prefs.segments, pairs=20, parameter="w0"
    )
    scores = (1 / (1 + 5.0 * np.arange(3))) @ np.reshape(
        model(weights)[tuple(prefs.segments.to_frame()[["state", "action"]].T.to_numpy())], (-1, 3)
    ).T
    expected = 0.3 + 0.4 * special.expit(scores[ranked["second"]] - scores[ranked["first"]])
    answers = Preferences.from_table(ranked.assign(choice=expected), prefs.segments)
    stderr = irlnx.fit(WORLD, answers, model, rater).stderr["w0"]
    assert ranked["stderr"].iloc[-1] == pytest.approx(stderr, rel=1e-2)
