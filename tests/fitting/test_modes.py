"""Modes that switch within an episode, against a sum over every path of modes."""

import itertools

import hypothesis
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import strategies
from scipy import special

import irlnx
from benchmarks.modes import switching_play
from irlnx import Agent, Demonstrations, InputError, discounts, envs, plots
from irlnx.kernels.hidden_markov import ModeChain
from irlnx.rewards import Linear
from tests.oracle import Oracle

TASK = envs.random_cyclic(0, states=6, features=2)
WORLD, MODEL = TASK.mdp, Linear(TASK.features, ["x", "y"])
AGENT = Agent(discounts.Exponential(0.5), backup="soft")
MODELS, AGENTS = {"a": MODEL, "b": MODEL}, {"a": AGENT, "b": AGENT}
NOWHERE = np.zeros(6)
TRUTH = {"x[a]": -2.0, "y[a]": 1.0, "x[b]": 2.0, "y[b]": 0.5}


def policies(params):
    rewards = (TASK.features @ [params[f"x[{mode}]"], params[f"y[{mode}]"]] for mode in "ab")
    q = [Oracle(WORLD, reward, lambda t: 0.5**t, "soft").naive(45) for reward in rewards]
    return special.softmax(q, -1)


def played(seed, episodes, steps):
    matrix = np.array([[0.9, 0.1], [0.2, 0.8]])
    rng = np.random.default_rng(seed)
    return switching_play(rng, WORLD, policies(TRUTH), [0.5, 0.5], matrix, episodes, steps)


def every_path(likelihoods, initial, matrices):
    """The paths [n, T], and their joint chances. `matrices[t]` is for the switch into step t."""
    steps, modes = likelihoods.shape
    paths, t = np.array(list(itertools.product(range(modes), repeat=steps))), np.arange(steps)
    switches = matrices[t[1:], paths[:, :-1], paths[:, 1:]].prod(1)
    return paths, initial[paths[:, 0]] * switches * likelihoods[t, paths].prod(1)


@hypothesis.given(strategies.integers(0, 1000))
@hypothesis.settings(max_examples=5)
def test_the_chain_against_every_path(seed):
    rng = np.random.default_rng(seed)
    likelihoods, initial = rng.random((7, 3)), rng.dirichlet(np.ones(3))
    matrices = rng.dirichlet(np.ones(3), (7, 3))
    chain = ModeChain(initial[:, None], matrices[..., None], np.isin(range(7), [0, 4])[:, None])
    emissions = jnp.log(likelihoods)[..., None]
    found = chain.filtered(emissions)[0], chain.smoothed(emissions), chain.likeliest(emissions)
    for at in slice(0, 4), slice(4, 7):
        paths, chances = every_path(likelihoods[at], initial, matrices[at])
        logs, smoothed, path = (x[at][..., 0] for x in found)
        assert logs.sum() == pytest.approx(np.log(chances.sum()), rel=1e-4)
        np.testing.assert_allclose(smoothed, np.average(np.eye(3)[paths], 0, chances), atol=1e-5)
        np.testing.assert_array_equal(path, paths[chances.argmax()])


def by_brute_force(table, params, covariate=NOWHERE):
    """The log-likelihood, each row's smoothed chance of "b", and its mode on the likeliest path."""
    policy, total, smoothed, likeliest = policies(params), 0, [], []
    initial = np.array([params["share[a]"], params["share[b]"]])
    for _, rows in table.groupby("episode"):
        rows = rows.set_index("time")
        steps = rows.reindex(range(rows.index[0], rows.index[-1] + 1))
        is_seen, state = steps["state"].notna().to_numpy(), steps["state"].fillna(0).astype(int)
        likelihoods = policy[:, state, steps["action"].fillna(0).astype(int)].T
        ab, ba = (
            special.expit(special.logit(params[x]) + params.get(f"{x}:far", 0) * covariate[state])
            for x in ("switch[a, b]", "switch[b, a]")
        )
        matrices = np.moveaxis([[1 - ab, ab], [ba, 1 - ba]], -1, 0)
        paths, chances = every_path(np.where(is_seen[:, None], likelihoods, 1), initial, matrices)
        total += np.log(chances.sum())
        smoothed += list(np.average(paths, 0, chances)[is_seen])
        likeliest += list(paths[chances.argmax()][is_seen])
    return total, np.array(smoothed), np.array(["a", "b"])[likeliest]


@pytest.fixture(scope="module")
def table():
    """Episodes of unequal length, in some of which a step was not recorded."""
    rows = played(0, 150, 8)
    rows = rows[rows["time"] < 5 + rows["episode"] % 4]
    return rows[(rows["time"] != 2) | (rows["episode"] % 5 > 0)]


@pytest.fixture(scope="module")
def result(table):
    demos = Demonstrations.from_table(table, WORLD)
    return irlnx.fit_population(WORLD, demos, MODELS, AGENTS, switching=True)


def test_a_fit_finds_the_modes_in_order_and_equals_brute_force(result, table):
    total, smoothed, likeliest = by_brute_force(table, result.params)
    assert result.log_likelihood == pytest.approx(total, rel=1e-6)
    np.testing.assert_allclose(result.modes["p(b)"], smoothed, atol=1e-6)
    assert result.modes["mode"].tolist() == likeliest.tolist()
    for name, value in (TRUTH | {"switch[a, b]": 0.1, "switch[b, a]": 0.2}).items():
        assert abs(result.params[name] - value) < 3 * result.stderr[name]
    for name in [*TRUTH, "switch[a, b]"]:
        moved = (result.params | {name: result.params[name] + x} for x in (-1e-4, 1e-4))
        assert abs(np.subtract(*(by_brute_force(table, x)[0] for x in moved))) < 1e-5


def test_a_saved_fit_scores_held_out_episodes_and_plots_its_modes(result, tmp_path):
    irlnx.save(tmp_path / "fit.irlnx", result)
    loaded, fresh = irlnx.load(tmp_path / "fit.irlnx"), played(1, 10, 6)
    found = loaded.predict(Demonstrations.from_table(fresh, WORLD))
    total, smoothed, _ = by_brute_force(fresh, result.params)
    assert np.log(found["probability"]).sum() == pytest.approx(total, rel=1e-6)
    np.testing.assert_allclose(found["p(b)"], smoothed, atol=1e-6)
    pd.testing.assert_frame_equal(loaded.modes, result.modes)
    legend = plots.modes(loaded, 3).get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["a", "b"]


def test_what_a_mode_would_do_is_asked_of_that_mode(result):
    with pytest.raises(InputError, match=r"result.of_class\('a'\)"):
        result.what_if(steps=1)
    found = result.of_class("b").what_if(steps=1, intervals=False)["probability"]
    np.testing.assert_allclose(found, policies(result.params)[1].ravel(), atol=1e-6)


def test_switches_that_depend_on_the_state_against_brute_force(x64):
    table, far = played(2, 10, 6), np.linspace(-1, 2, 6)
    demos = Demonstrations.from_table(table, WORLD)
    problem = irlnx.Problem(WORLD, demos, MODELS, AGENTS, switching=pd.DataFrame({"far": far}))
    params = TRUTH | {"share[a]": 0.3, "share[b]": 0.7, "switch[a, b]": 0.1, "switch[b, a]": 0.4}
    params |= {"switch[a, b]:far": 1.0, "switch[b, a]:far": -0.5}
    expected = by_brute_force(table, params, far)[0]
    assert problem.log_likelihood(params) == pytest.approx(expected, rel=1e-6)


def test_a_long_episode_does_not_underflow_in_float32():
    table = played(3, 1, 5000)
    problem = irlnx.Problem(
        WORLD, Demonstrations.from_table(table, WORLD), MODELS, AGENTS, switching=True
    )
    params = TRUTH | {"share[a]": 0.5, "share[b]": 0.5, "switch[a, b]": 0.1, "switch[b, a]": 0.2}
    emissions = np.log(policies(TRUTH)[:, table["state"], table["action"]].T)
    forward = np.log(0.5) + emissions[0]
    for now in emissions[1:]:
        forward = now + np.logaddexp(*(forward[:, None] + np.log([[0.9, 0.1], [0.2, 0.8]])))
    assert problem.log_likelihood(params) == pytest.approx(special.logsumexp(forward), rel=1e-4)


@pytest.mark.parametrize(
    ("fixed", "message"),
    [
        ({"x[a]": 1, "y[a]": 0, "x[b]": 1, "y[b]": 0}, "modes 'a' and 'b' are identical"),
        ({"x[a]": 0, "y[a]": 0, "x[b]": 300, "y[b]": 0}, "mode 'b' is empty"),
    ],
)
def test_identical_and_empty_modes_are_flagged(fixed, message):
    table = irlnx.simulate(0, WORLD, TASK.features @ [-1.0, 0.0], AGENT, 40, steps=8).to_frame()
    demos = Demonstrations.from_table(table, WORLD)
    with pytest.warns(Warning, match=message):
        irlnx.fit_population(WORLD, demos, MODELS, AGENTS, switching=True, fixed=fixed, restarts=0)


def coin_flips(rng, lengths):
    """Episodes in a world of one state. The mode that favours action 0 is much the stickier."""
    rows = []
    for episode, length in enumerate(lengths):
        mode = rng.integers(2)
        for _ in range(length):
            rows.append((episode % 6, episode, 0, int(rng.random() < (0.15, 0.85)[mode])))
            mode = mode if rng.random() < (0.97, 0.7)[mode] else 1 - mode
    return pd.DataFrame(rows, columns=["subject", "episode", "state", "action"])


def fit_to_flips(rows, **options):
    world = irlnx.MDP.from_dense(np.ones((1, 2, 1)))
    models = dict.fromkeys("ab", Linear([[[0.0], [1.0]]], ["x"]))
    demos = Demonstrations.from_table(rows, world)
    return irlnx.fit_population(world, demos, models, AGENTS, switching=True, restarts=2, **options)


def test_the_likeliest_path_ends_with_its_episode():
    result = fit_to_flips(coin_flips(np.random.default_rng(0), [60] + [31] * 30))
    p = result.params
    away, back = p["switch[a, b]"], p["switch[b, a]"]
    moves = np.log([[1 - away, away], [back, 1 - back]])
    emissions = special.log_expit(np.outer([-1, 1], [p["x[a]"], p["x[b]"]]))
    for _, rows in result.modes.groupby("episode"):
        first, *rest = rows["action"]
        best = np.log(result.shares.to_numpy()) + emissions[first]
        for action in rest:
            best = (best[:, None] + moves).max(0) + emissions[action]
        assert rows["mode"].iloc[-1] == "ab"[best.argmax()]

    with pytest.raises(InputError, match="of_class"):
        plots.reward(result)
    (line,) = (x for x in plots.reward(result.of_class("b")).lines if x.get_ydata()[0])
    assert line.get_ydata()[0] == pytest.approx(p["x[b]"])


def test_predictions_of_modes_use_each_subjects_covariates():
    rng = np.random.default_rng(0)
    rows = coin_flips(rng, [30] * 24)
    rows.loc[(rows["subject"] > 2) & (rng.random(len(rows)) < 0.4), "action"] = 1
    people = pd.DataFrame({"subject": range(6), "age": [0, 0, 0, 1, 1, 1.0]})
    result = fit_to_flips(rows, covariates={"x": "age"}, subjects=people, covariance=None)
    assert np.log(result.predict()["probability"]).sum() == pytest.approx(result.log_likelihood)
    with pytest.raises(InputError, match="compare"):
        result.predict(result.demos[:2])
