"""Pairs and rankings of segments, against scores that are added up step by step in NumPy."""

import itertools
import types

import hypothesis
import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from hypothesis import strategies
from scipy import optimize, special

import irlnx
from benchmarks.preferences import picked_raters
from irlnx import MDP, Agent, Demonstrations, InputError, Preferences, discounts, envs, plots
from irlnx.aggregators import Last, Max, Mean, Min, Sum
from irlnx.rewards import Linear, Network
from tests.oracle import Oracle

TASK = envs.random_cyclic(0, states=6)
WORLD, REWARD, MODEL = TASK.mdp, np.asarray(TASK.reward), Linear(TASK.features)
PLAIN = Agent(discounts.Exponential(1.0))


def walks(seed, count, mdp=WORLD, longest=5):
    """A table of random play, in segments of unequal length whose times do not start at 0."""
    rng, rows = np.random.default_rng(seed), []
    p = mdp.matrix.toarray().reshape(mdp.n_states, mdp.n_actions, -1)
    for episode in range(count):
        state = rng.integers(mdp.n_states)
        for time in range(rng.integers(1, longest + 1)):
            action = rng.integers(mdp.n_actions)
            following = rng.choice(mdp.n_states, p=p[state, action] / p[state, action].sum())
            rows.append((episode, time + episode % 3, state, action, following))
            state = following
    return pd.DataFrame(rows, columns=["episode", "time", "state", "action", "next_state"])


TABLE = walks(0, 30)
SEGMENTS = Demonstrations.from_table(TABLE, WORLD)


def some_pairs(seed, count=60):
    rng = np.random.default_rng(seed)
    first, second = rng.integers(30, size=(2, count))
    return pd.DataFrame(
        {"first": first, "second": second, "choice": rng.integers(3, size=count) / 2}
    )


def scores(by_step, score, table=TABLE):
    return np.array([score(x.to_numpy()) for _, x in pd.Series(by_step).groupby(table["episode"])])


def at_steps(table):
    return table[TABLE["state"], TABLE["action"]]


def of_pairs(scores, pairs, beta=1.0):
    gap = beta * (scores[pairs["second"]] - scores[pairs["first"]])
    return pairs["choice"] @ special.log_expit(gap) + (1 - pairs["choice"]) @ special.log_expit(
        -gap
    )


def hyperbolic(rewards, k=0.7):
    return np.sum(rewards / (1 + k * np.arange(len(rewards))))


RATERS = {
    "sum": (Sum(), np.sum),
    "hyperbolic": (discounts.Hyperbolic(0.7), hyperbolic),
    "min": (Min(), np.min),
    "mean": (Mean(), np.mean),
    "peak and end": ((Max() + Last()) / 2, lambda x: (x.max() + x[-1]) / 2),
}


@pytest.mark.parametrize("name", RATERS)
@hypothesis.settings(max_examples=5)
@hypothesis.given(strategies.integers(0, 1000))
def test_pairs_with_ties_against_brute_force(name, seed):
    criterion, score = RATERS[name]
    reward, pairs = np.random.default_rng(seed).normal(size=REWARD.shape), some_pairs(1)
    prefs = Preferences.from_table(pairs, SEGMENTS)
    found = irlnx.log_likelihood(WORLD, reward, Agent(criterion, beta=1.5), prefs)
    assert found == pytest.approx(of_pairs(scores(at_steps(reward), score), pairs, 1.5), rel=1e-5)


def test_an_agent_who_cares_only_for_the_last_reward_passes_up_an_earlier_one():
    moves = pd.DataFrame(
        {
            "state": ["a", "a", "b"],
            "action": ["take", "wait", "take"],
            "next_state": ["end", "b", "end"],
        }
    )
    mdp = MDP.from_table(moves, terminal=["end"])
    reward = np.array([[1.0, -9.0], [2.0, 0.0], [0.0, 0.0]])
    np.testing.assert_allclose(irlnx.q_values(mdp, reward, Agent(Last()))[0], [1, 2])


@pytest.mark.parametrize("backup", ["max", "soft"])
def test_regret_against_brute_force(backup, x64):
    def d(t):
        return 0.5**t

    q = Oracle(WORLD, REWARD, d, backup).naive(45)
    value = q.max(1) if backup == "max" else special.logsumexp(q, 1)
    totals = scores(at_steps(q - value[:, None]), lambda x: x @ d(np.arange(len(x))))
    rater, pairs = Agent(discounts.Exponential(0.5), backup=backup, rating="regret"), some_pairs(2)
    found = irlnx.log_likelihood(WORLD, REWARD, rater, Preferences.from_table(pairs, SEGMENTS))
    assert found == pytest.approx(of_pairs(totals, pairs), rel=1e-6)


def test_a_reward_by_transition_is_scored_by_the_step_that_was_made():
    paid = np.random.default_rng(0).normal(size=(*REWARD.shape, WORLD.n_states))
    reward, pairs = WORLD.transition_reward(paid), some_pairs(3)
    with pytest.raises(InputError, match=r"Episode \d+, time \d of the segments.*next_state=True"):
        irlnx.log_likelihood(WORLD, reward, Agent(Min()), Preferences.from_table(pairs, SEGMENTS))
    prefs = Preferences.from_table(pairs, Demonstrations.from_table(TABLE, WORLD, next_state=True))
    by_step = paid[TABLE["state"], TABLE["action"], TABLE["next_state"]]
    found = irlnx.log_likelihood(WORLD, reward, Agent(Min()), prefs)
    assert found == pytest.approx(of_pairs(scores(by_step, np.min), pairs), rel=1e-5)


def test_a_segment_that_reaches_the_end_gets_the_final_payment():
    def step(x, action):
        return {"level": x["level"] + (action == "try")}

    given = {"initial": {"level": 0}, "horizon": 2, "final": True}
    mdp = MDP.from_function(step, {"level": range(3)}, ["rest", "try"], **given)
    model = Linear.from_function(
        lambda x, action: {"effort": action == "try"}, mdp, final=lambda x: {"prize": x["level"]}
    )
    rows = {"episode": [0, 0, 1], "time": [0, 1, 0], "level": [0, 1, 0], "action": "try"}
    segments = Demonstrations.from_table(pd.DataFrame(rows), mdp)
    prefs = Preferences.from_table(pd.DataFrame([{"first": 0, "second": 1, "choice": 0}]), segments)
    reward, rater = model({"effort": -1.0, "prize": 3.0}), Agent(discounts.Exponential(0.5))
    expected = special.log_expit((-1 - 0.5 + 0.25 * 6) + 1)
    assert irlnx.log_likelihood(mdp, reward, rater, prefs) == pytest.approx(expected, rel=1e-5)


def test_rankings_against_every_order_that_their_ties_allow():
    ranks = [[2, 1, 3, 4], [1, 2, 2, 2, 5], [np.nan, 1, np.nan], [1, 1], [7, 7, np.nan, np.nan]]
    totals, rng = scores(at_steps(REWARD), hyperbolic), np.random.default_rng(0)
    expected, rows = 0, []
    for episode, own in enumerate(ranks):
        shown = rng.choice(30, len(own), replace=False)
        rows += [(episode, *x) for x in zip(shown, own, strict=True)]
        own, logs = np.nan_to_num(own, nan=99), []
        for order in map(list, itertools.permutations(range(len(own)))):
            if np.all(np.diff(own[order]) >= 0):
                g = totals[shown[order]]
                logs.append(sum(g[i] - special.logsumexp(g[i:]) for i in range(sum(own < 99))))
        expected += np.mean(logs)
    table = pd.DataFrame(rows, columns=["episode", "segment", "rank"]).sample(
        frac=1, random_state=0
    )
    prefs = Preferences.from_rankings(table, SEGMENTS)
    for given in prefs, Preferences.from_rankings(prefs.to_frame(), SEGMENTS):
        found = irlnx.log_likelihood(WORLD, REWARD, Agent(discounts.Hyperbolic(0.7)), given)
        assert found == pytest.approx(expected, rel=1e-5)


@pytest.fixture(scope="module")
def rated():
    return irlnx.simulate(
        0, WORLD, REWARD, Agent(discounts.Hyperbolic(0.7)), segments=SEGMENTS, pairs=600
    )


def test_a_fit_finds_the_maximum_and_survives_saving(rated, tmp_path):
    result = irlnx.fit(WORLD, rated, MODEL, Agent(discounts.Hyperbolic(0.1)), learn="k")
    pairs = rated.to_frame()

    def loss(x):
        totals = scores(at_steps(TASK.features @ x[:3]), lambda r: hyperbolic(r, x[3]))
        return -of_pairs(totals, pairs)

    best = optimize.minimize(loss, [0, 0, 0, 1], bounds=[(None, None)] * 3 + [(0, 9)], tol=1e-12)
    np.testing.assert_allclose(result.table["estimate"], best.x, atol=1e-3)
    assert abs(result.params["k"] - 0.7) < 3 * result.stderr["k"]
    irlnx.save(tmp_path / "fit.irlnx", result)
    loaded = irlnx.load(tmp_path / "fit.irlnx")
    pd.testing.assert_frame_equal(loaded.demos.to_frame(), pairs)
    assert np.log(loaded.predict()["probability"]).sum() == pytest.approx(-best.fun)
    assert plots.choices(loaded).has_data()


def test_a_known_discount_gives_logistic_regression_and_its_errors(rated):
    result = irlnx.fit(WORLD, rated, MODEL, Agent(discounts.Hyperbolic(0.7)))
    sums = np.column_stack([scores(at_steps(TASK.features[..., i]), hyperbolic) for i in range(3)])
    pairs = rated.to_frame()
    x = sums[pairs["second"]] - sums[pairs["first"]]
    p = special.expit(x @ result.table["estimate"].to_numpy())
    np.testing.assert_allclose(x.T @ (pairs["choice"] - p), 0, atol=1e-4)
    np.testing.assert_allclose(result.covariance, np.linalg.inv(x.T * p * (1 - p) @ x), rtol=1e-4)


def test_preferences_add_to_demonstrations(rated):
    agent = Agent(discounts.Exponential(0.8), backup="soft")
    demos = irlnx.simulate(0, WORLD, REWARD, agent, 30, steps=5)
    result = irlnx.fit(WORLD, [demos, rated], MODEL, agent)
    q = Oracle(WORLD, result.reward, lambda t: 0.8**t, "soft").naive(90)
    totals = scores(at_steps(result.reward), lambda x: x @ 0.8 ** np.arange(len(x)))
    expected = np.sum(demos.counts() * special.log_softmax(q, 1)) + of_pairs(
        totals, rated.to_frame()
    )
    assert result.log_likelihood == pytest.approx(expected, rel=1e-6)


def test_raters_differ_as_latent_classes(rated):
    worst = irlnx.simulate(1, WORLD, 3 * REWARD, Agent(Min()), segments=SEGMENTS, pairs=600)
    table = pd.concat([rated.to_frame(), worst.to_frame()]).drop(columns="episode")
    table = table.assign(subject=np.arange(1200) // 60).reset_index(drop=True)
    classes = {"early": Agent(discounts.Hyperbolic(0.7)), "worst": Agent(Min(), beta=3.0)}
    prefs = Preferences.from_table(table, SEGMENTS)
    result = irlnx.fit_population(WORLD, prefs, MODEL, classes, restarts=0)
    assert result.subjects["class"].tolist() == ["early"] * 10 + ["worst"] * 10
    paid = at_steps(result.rewards["early"])
    by_class = [
        [of_pairs(scores(paid, hyperbolic), own), of_pairs(scores(paid, np.min), own, 3)]
        for _, own in table.groupby("subject")
    ]
    expected = special.logsumexp(by_class, 1, result.shares.to_numpy()).sum()
    assert result.log_likelihood == pytest.approx(expected, rel=1e-6)


def test_comparisons_in_perfect_order_are_unbounded_and_the_remedy_works():
    prefs = irlnx.simulate(0, WORLD, REWARD, PLAIN, segments=SEGMENTS, pairs=100, greedy=True)
    result = irlnx.fit(WORLD, prefs, MODEL, PLAIN)
    assert set(result.table["status"]) == {"unbounded"}
    assert any("penalty=1" in note for note in result.notes)
    mended = irlnx.fit(WORLD, prefs, MODEL, PLAIN, penalty=1)
    assert mended.converged and np.isfinite(mended.table[["estimate", "stderr"]]).all(axis=None)
    assert np.corrcoef(mended.reward.ravel(), REWARD.ravel())[0, 1] > 0.95


def test_the_aggregator_of_a_rater_is_picked_in_18_of_20_studies():
    assert sum(truth == picked for truth, picked in picked_raters(range(20))) >= 18


def fragments(observe, count=400):
    """Pairs as imitation keeps them, whose rater adds up the square of the position."""
    rng = np.random.default_rng(0)
    places = rng.normal(size=(2, count, 5, 1))
    first, second = np.square(places[:, :, :-1]).sum((2, 3))
    sides = [
        [
            types.SimpleNamespace(obs=observe(x), acts=rng.integers(2, size=4), terminal=False)
            for x in side
        ]
        for side in places
    ]
    prefers_first = np.float32(rng.random(count) < special.expit(first - second))
    dataset = types.SimpleNamespace(
        fragments1=sides[0], fragments2=sides[1], preferences=prefers_first
    )
    return dataset, places[:, :, :-1, 0]


def test_imitations_pairs_in_a_sampled_world():
    dataset, places = fragments(np.asarray)
    world = irlnx.SampledWorld.from_trajectories(dataset, basis_size=4)
    prefs = Preferences.from_fragments(dataset, world)
    result = irlnx.fit(world, prefs, Linear(np.square, ["square"]), PLAIN)
    weight = result.params["square"]
    gap = weight * -np.diff(np.square(places).sum(2), axis=0)[0]
    expected = special.log_expit(np.where(dataset.preferences, gap, -gap)).sum()
    assert result.log_likelihood == pytest.approx(expected, rel=1e-5)
    assert abs(weight - 1) < 3 * result.stderr["square"]

    module = nnx.Sequential(
        nnx.Linear(1, 8, rngs=nnx.Rngs(0)), jax.nn.tanh, nnx.Linear(8, 1, rngs=nnx.Rngs(1))
    )
    learnt = irlnx.fit(world, prefs, Network(module), PLAIN)
    by_length = irlnx.fit(world, prefs, Network(module), PLAIN, penalty=4)
    assert learnt.log_likelihood == by_length.log_likelihood
    grid = np.linspace(-2, 2, 20)
    assert np.corrcoef(learnt.reward(grid[:, None])[:, 0], grid**2)[0, 1] > 0.95


def test_imitations_pairs_in_a_table():
    mdp = MDP.from_dense(np.full((2, 2, 2), 0.5))
    dataset, places = fragments(lambda x: 1 * (x[:, 0] > 0), 20)
    reward = np.array([[0.0, 0.0], [1.0, 1.0]])
    gap = -np.diff((places > 0).sum(2), axis=0)[0]
    found = irlnx.log_likelihood(mdp, reward, PLAIN, Preferences.from_fragments(dataset, mdp))
    assert found == pytest.approx(special.log_expit(np.where(dataset.preferences, gap, -gap)).sum())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("first,second,choice\n0,1,0\n2,77,1\n", r"line 3.*segment.*77"),
        ("first,second,choice\n0,1,0\n2,,1\n", r"line 3"),
        ("first,second,choice\n0,1,2\n", r"line 2.*Write 0 if the first"),
        ("first,second,choice\n0,1,0\n1,2,\n", r"line 3.*choice"),
        ("episode,segment,rank\n0,1,1\n0,2,2\n0,1,3\n", r"line 4.*twice"),
        ("episode,segment,rank\n0,1,1\n0,2,2\n1,1,1\n", r"line 4.*only one segment"),
        ("episode,segment,rank\n0,1,\n0,2,\n", r"line 2.*no segment of this ranking has a rank"),
    ],
)
def test_bad_comparisons_are_refused_with_their_row(text, message, tmp_path):
    (tmp_path / "rated.csv").write_text(text)
    read = Preferences.from_rankings if "rank" in text else Preferences.from_table
    with pytest.raises(InputError, match=message):
        read(tmp_path / "rated.csv", SEGMENTS)


def test_memory_changes_no_score_of_a_reward_by_transition():
    paid = WORLD.transition_reward(np.random.default_rng(0).normal(size=len(WORLD.transitions)))
    prefs = irlnx.simulate(0, WORLD, paid, PLAIN, episodes=30, steps=4, pairs=100)
    product = irlnx.machines.product(WORLD, irlnx.machines.HasVisited([3]))
    lifted = irlnx.log_likelihood(product.mdp, product.lift(paid), PLAIN, product.lift(prefs))
    np.testing.assert_allclose(lifted, irlnx.log_likelihood(WORLD, paid, PLAIN, prefs), rtol=1e-5)


def test_comparisons_of_trips_predict_no_world_without_their_goals():
    line = MDP.from_dense(np.eye(4)[np.clip(np.arange(4)[:, None] + [-1, 1], 0, 3)])
    model = Linear(np.ones((4, 2, 1)))
    prefs = irlnx.simulate(0, line, -np.ones((4, 2)), PLAIN, 20, goals=[0, 3], steps=9, pairs=50)
    with pytest.raises(InputError, match="with_goal"):
        irlnx.fit(line, prefs, model, PLAIN).welfare()


def test_a_choice_in_words_is_told_the_coding():
    segments = Demonstrations.from_table(walks(0, 2), WORLD)
    with pytest.raises(InputError, match=r"0\.5 for a tie"):
        Preferences.from_table(pd.DataFrame({"first": [0], "second": 1, "choice": "tie"}), segments)


def test_a_table_that_runs_off_says_so_though_it_is_not_identified():
    segments = Demonstrations.from_table(walks(0, 8), WORLD)
    prefs = irlnx.simulate(0, WORLD, REWARD, PLAIN, pairs=5, segments=segments, greedy=True)
    result = irlnx.fit(WORLD, prefs, irlnx.rewards.Tabular(), PLAIN)
    assert set(result.table["status"]) == {"not identified"}
    assert "penalty=1" in " ".join(result.notes)


def test_segments_with_no_actions_count_every_row():
    rng = np.random.default_rng(0)
    episode = np.arange(40).repeat(rng.integers(1, 6, 40))
    steps = pd.DataFrame(rng.normal(size=(len(episode), 2)), columns=["x", "y"])
    steps["episode"] = episode
    pairs = pd.DataFrame({"first": range(20), "second": range(20, 40), "choice": [0, 1] * 10})
    world = irlnx.SampledWorld.from_table(steps, ["x", "y"], action=None)
    model, rater = Linear(lambda obs: obs, ["x", "y"]), Agent((Max() + Last()) / 2)
    problem = irlnx.Problem(world, Preferences.from_table(pairs, world.demos), model, rater)

    by_episode = (steps["x"] - 2 * steps["y"]).groupby(episode)
    score = ((by_episode.max() + by_episode.last()) / 2).to_numpy()
    expected = special.log_expit((2 * pairs["choice"] - 1) * (score[20:] - score[:20])).sum()
    assert problem.log_likelihood({"x": 1.0, "y": -2.0}) == pytest.approx(expected, rel=1e-5)
    with pytest.raises(InputError, match="no actions, so they show no choices"):
        irlnx.fit(world, world.demos, model, Agent(discounts.Exponential(0.5)))
