"""A fit that says it converged is at the maximum, and names every other optimum that is as good."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special

import irlnx
from benchmarks import optima
from irlnx import MDP, Agent, Demonstrations, InputError, aggregators, envs, risk
from irlnx import discounts as D
from irlnx.estimation.optimise import rounds
from irlnx.rewards import Linear
from tests.brute_force import KINDS, Problem

NAIVE = Agent(D.Hyperbolic(0.1), "naive", backup="soft")
SOFT = Agent(D.Exponential(0.2), backup="soft")
ONE_STEP = MDP.from_dense(np.tile([0, 0, 0, 1.0], (4, 2, 1)), terminal=[3])


@pytest.mark.parametrize("first", range(len(KINDS)), ids=[" ".join(kind) for kind in KINDS])
def test_no_fit_converges_below_a_global_search(first):
    for seed in range(first, 200, len(KINDS)):
        problem = Problem.draw(seed)
        result, best = problem.fit(), problem.maximum()
        assert result.converged and abs(result.log_likelihood - best) < 0.01, seed


def sooner_or_later(now, later, delay):
    """A state for each question, and one for each day of waiting for each amount."""
    rows = [(f"q{i}", "now", "end", x) for i, x in enumerate(now)]
    rows += [
        (f"q{i}", "wait", f"{x} in {t - 1}", 0)
        for i, (x, t) in enumerate(zip(later, delay, strict=True))
    ]
    for x in set(later):
        rows += [(f"{x} in {n}", "wait", f"{x} in {n - 1}", 0) for n in range(1, max(delay))]
        rows.append((f"{x} in 0", "wait", "end", x))
    table = pd.DataFrame(rows, columns=["state", "action", "next_state", "money"])
    mdp = MDP.from_table(table, terminal=["end"])
    return mdp, Linear.from_table(table, mdp, ["money"])


def answers(mdp, waits, total):
    counts = np.zeros((1, *mdp.available.shape))
    counts[0, : len(waits)] = np.stack([total - waits, waits], 1)
    return Demonstrations.from_counts(counts, mdp)


def test_a_patient_subject_is_found_from_an_impatient_start_by_every_verb():
    later, delay = (x.ravel() for x in np.meshgrid([21, 25, 40], [5, 30, 90]))
    mdp, model = sooner_or_later([20] * 9, later, delay)
    waits = np.round(10 * special.expit(0.5 * (later / (1 + 0.002 * delay) - 20)))

    def loss(x):
        gap = x[1] * (later / (1 + np.exp(x[0]) * delay) - 20)
        return -np.sum(waits * special.log_expit(gap) + (10 - waits) * special.log_expit(-gap))

    best = -optimize.minimize(loss, [-6, 0.5], method="Nelder-Mead").fun
    demos, agent = answers(mdp, waits, 10), NAIVE.replace(discount=D.Hyperbolic(1.0))
    stuck = irlnx.fit(mdp, demos, model, agent, learn="k", search=False)
    assert stuck.log_likelihood < best - 5
    results = [
        irlnx.fit(mdp, demos, model, agent, learn="k"),
        irlnx.fit_many(mdp, [demos], model, agent, learn="k")[0],
        irlnx.fit_shared(mdp, [demos], model, agent, learn="k")[0],
        irlnx.compare(mdp, demos, model, {"h": agent}, learn="k", folds=None).fits["h"],
    ]
    assert_allclose([x.log_likelihood for x in results], best, atol=1e-4)


def test_consistent_answers_bracket_k_unless_all_are_alike():
    now = np.array([1, 3, 5, 8])
    mdp, model = sooner_or_later(now, [12] * 4, [4] * 4)
    result = irlnx.fit(mdp, answers(mdp, 1 * (now < 4), 1), model, NAIVE, learn="k")
    assert result.table.status.to_dict() == {"money": "unbounded", "k": "bracketed"}
    assert (12 / 5 - 1) / 4 < result.params["k"] < (12 / 3 - 1) / 4
    for k in result.intervals("profile", names="k").loc["k", ["low", "high"]]:
        margins = abs(12 / (1 + 4 * k) - now) * np.where(
            (12 / (1 + 4 * k) > now) == (now < 4), 1, -1
        )
        least = optimize.minimize_scalar(lambda w, x=margins: -special.log_expit(w * x).sum()).fun
        assert least == pytest.approx(1.92, abs=0.05)
    hasty = irlnx.fit(mdp, answers(mdp, 0 * now, 1), model, NAIVE, learn="k")
    assert "bracketed" not in hasty.table.status.tolist()


@pytest.mark.parametrize("covariance", ["hessian", None])
@pytest.mark.parametrize(
    ("level", "elsewhere", "chosen"),
    [(0, 1e9, 0), (0, 1e30, 0), (1e8, 0, 0), (0, 5e3, 500), (0, 1e10, 500)],
    ids=["unvisited", "fill value", "shared level", "easy choice", "huge and visited"],
)
def test_an_extreme_feature_changes_neither_estimate_nor_error(
    level, elsewhere, chosen, covariance
):
    features = np.zeros((4, 2, 2))
    features[0, :, 0], features[1, 1, 0], features[2, 1, 1] = (level, level + 1), elsewhere, 1
    counts = np.array([[[100, 300], [0, chosen], [60, 40], [0, 0]]])
    demos = Demonstrations.from_counts(counts, ONE_STEP)
    result = irlnx.fit(ONE_STEP, demos, Linear(features), SOFT, covariance=covariance)
    assert result.converged
    assert_allclose(result.table.estimate, np.log([3, 2 / 3]), atol=1e-4)
    if covariance:
        assert_allclose(result.table.stderr, [75**-0.5, 24**-0.5], rtol=1e-4)


def test_features_that_nearly_agree_get_a_newton_step():
    features = np.zeros((4, 2, 2))
    features[0, 1], features[1, 1] = (1, 1), (1, 1 + 1e-4)
    counts = np.array([[[1000, 1000], [900, 1100], [0, 0], [0, 0]]])
    demos = Demonstrations.from_counts(counts, ONE_STEP)
    result = irlnx.fit(ONE_STEP, demos, Linear(features), SOFT, tolerance=1e-5)
    assert result.converged and result.params["w1"] == pytest.approx(np.log(11 / 9) * 1e4, 0.01)


def test_two_discounts_that_fit_exactly_are_both_reported(tmp_path):
    """An exclusion restriction, after Abbring and Daljord (2020)."""
    work = np.array([[1 / 4, 1 / 4, 1 / 2], [0, 1 / 4, 3 / 4], [1 / 3] * 3])
    rest, works = np.array([[0.9, 0, 0.1], [0, 0.9, 0.1], [0, 1, 0]]), np.array([0.5, 0.49, 0.1])

    def gap(gamma):  # Inverting the choices gives each state's reward, and two must be equal.
        value = np.linalg.solve(np.eye(3) - gamma * rest, -np.log(1 - works))
        return np.subtract(*(special.logit(works) - gamma * (work - rest) @ value)[:2])

    roots = [optimize.brentq(gap, *ends) for ends in ((0.1, 0.6), (0.6, 0.99))]
    mdp = MDP.from_dense(np.stack([work, rest], 1))
    features = np.array([[1, 0], [1, 0], [0, 1]])[:, None] * np.array([[1], [0]])
    demos = Demonstrations.from_counts(1e7 * np.stack([works, 1 - works], 1)[None], mdp)
    irlnx.save(tmp_path / "fit", irlnx.fit(mdp, demos, Linear(features), SOFT, learn="gamma"))
    result = irlnx.load(tmp_path / "fit")
    assert_allclose(result.optima["gamma"], roots, atol=1e-5)
    assert f"gamma = {roots[1]:.4f}" in " ".join(result.notes)
    pieces = result.intervals(names="gamma").loc["gamma", "pieces"]
    assert [low < x < high for x, (low, high) in zip(roots, pieces, strict=True)] == [True] * 2
    heights = result.profile("gamma", np.ravel(pieces))
    assert_allclose(result.log_likelihood - heights, 1.92, atol=0.02)
    result.what_if()
    with pytest.warns(UserWarning, match="optima disagree"):
        result.what_if(params={"w1": 2.0})


class Stretched(D.Discount):
    rate: float = D.parameter(0, open_low=True)

    def log_weight(self, t):
        return -jnp.sqrt(self.rate * t)


class Rachlin(D.Discount):
    rate: float = D.parameter(0, open_low=True)

    def weight(self, t):
        return 1 / (1 + jnp.sqrt(self.rate * t))


@pytest.mark.parametrize("family", [Stretched, Rachlin])
def test_a_discount_of_ones_own_has_a_gradient_at_time_zero(x64, family):
    task = envs.random_acyclic(depth=3, width=2)

    def total(rate):
        return irlnx.q_values(task.mdp, task.reward, Agent(family(rate), "resolute")).sum()

    assert_allclose(jax.grad(total)(0.3), (total(0.3001) - total(0.2999)) / 2e-4, rtol=1e-5)


def test_parameters_out_of_range_give_no_number():
    gym = envs.gym()
    demos = Demonstrations.from_episodes([[("s0", "buy")]], gym.mdp)

    def total(k, beta=1.0):
        return irlnx.log_likelihood(gym.mdp, gym.reward, Agent(D.Hyperbolic(k), beta=beta), demos)

    found = jax.jit(total)(np.array([1, -0.1, 1, np.inf]), np.array([1, 1, -1, 1]))
    assert np.isnan(found).tolist() == [False, True, True, True]
    with pytest.raises(InputError, match=r"k is -0\.1"):
        jax.grad(total)(-0.1)
    stepped = jax.tree.map(lambda x: x - 0.2, NAIVE)
    with pytest.raises(InputError, match=r"k is -0\.1"):
        irlnx.q_values(gym.mdp, gym.reward, stepped)


def test_a_choice_that_scores_minus_infinity_has_no_likelihood():
    gym, agent = envs.gym(), Agent(aggregators.TopK(2))
    home, buy = (Demonstrations.from_episodes([[("s0", x)]], gym.mdp) for x in ("home", "buy"))
    assert irlnx.log_likelihood(gym.mdp, gym.reward, agent, home) == -np.inf
    assert irlnx.log_likelihood(gym.mdp, gym.reward, agent, buy) == 0
    with pytest.raises(irlnx.ConvergenceError, match="fill="):
        irlnx.fit(gym.mdp, home, Linear(gym.features), agent, covariance=None)


def test_agents_that_tie_share_the_seed():
    scores = {"a": [-0.5, -0.5], "b": [-0.5 + 1e-12, -0.6], "c": [-0.7, -0.7]}
    rows = [(name, *x) for name, each in scores.items() for x in enumerate(each)]
    table = pd.DataFrame(rows, columns=["assumed_agent", "seed", "held_out"])
    from irlnx.experiments import report

    found = report.confusion(table.assign(world="w", true_agent="a", episodes=10))
    assert found.to_numpy().tolist() == [[1.5, 0.5, 0]]


@pytest.mark.parametrize(
    "optimizer",
    [optax.noisy_sgd(1.0, eta=1e-16, key=0), optax.lookahead(optax.sgd(1.0), 5, 0.5)],
    ids=["noisy_sgd", "lookahead"],
)
def test_optimisers_with_a_key_or_with_two_sets_of_parameters(optimizer):
    demos = Demonstrations.from_counts(np.array([[[100, 300], *[[0, 0]] * 3]]), ONE_STEP)
    model = Linear(np.tile([[0], [1]], (4, 1, 1)))
    result = irlnx.fit(ONE_STEP, demos, model, SOFT, optimizer=optimizer, covariance=None)
    assert result.params["w0"] == pytest.approx(np.log(3), abs=1e-5)


@pytest.mark.parametrize("seed", [0, 7])
def test_a_discounted_maximum_is_fitted_with_its_errors(x64, seed):
    """The statistic starts at -inf, which must reach neither the smoothed slope nor the Hessian."""
    task = envs.random_cyclic(seed, states=5, horizon=4)
    agent = Agent(aggregators.Max(0.7), backup="boltzmann", beta=3.0)
    demos = irlnx.simulate(0, task.mdp, task.reward, agent, 3000)
    result = irlnx.fit(task.mdp, demos, Linear(task.features), agent, learn="gamma")

    def loss(x):
        moved = agent.replace(discount=aggregators.Max(x[3]))
        return -float(irlnx.log_likelihood(task.mdp, task.features @ x[:3], moved, demos))

    best = optimize.minimize(loss, [*task.weights.values(), 0.7], method="Nelder-Mead")
    assert result.log_likelihood > -best.fun - 0.01
    assert np.all(
        abs(result.table.estimate - [*task.weights.values(), 0.7]) < 4 * result.table.stderr
    )


@pytest.mark.parametrize("aggregator", [aggregators.Range(), aggregators.Variance()], ids=str)
def test_a_fit_leaves_a_start_with_no_gradient_and_names_both_signs(aggregator):
    task = envs.random_cyclic(10, states=5, horizon=4)
    agent = Agent(aggregator, backup="boltzmann", beta=3.0)
    demos = irlnx.simulate(0, task.mdp, task.reward, agent, 3000)
    result = irlnx.fit(task.mdp, demos, Linear(task.features), agent, covariance="opg")
    found = result.optima.sort_values("w0")[list(task.weights)]
    truth = np.array(list(task.weights.values()))
    assert_allclose(found, [truth, -truth], atol=0.05)


@pytest.mark.parametrize("options", [{"restarts": 1}, {"search": False}], ids=str)
def test_no_option_keeps_a_fit_at_a_start_with_no_gradient(options):
    task = envs.random_cyclic(states=6, horizon=4)
    truth, guess = (
        Agent(x * aggregators.Range() - aggregators.Variance(), backup="boltzmann")
        for x in (2.0, 0.3)
    )
    demos = irlnx.simulate(0, task.mdp, task.reward, truth, 3000)
    learn, agent = ("weight", guess) if "restarts" in options else ((), truth)
    model = Linear(task.features)
    result = irlnx.fit(task.mdp, demos, model, agent, learn=learn, covariance=None, **options)
    assert result.log_likelihood >= irlnx.log_likelihood(task.mdp, task.reward, truth, demos)


def test_a_reward_and_its_opposite_are_both_tried(x64):
    """With the signs reversed the later self exercises, which makes buying look bad as well."""
    gym, agent = irlnx.envs.gym(), irlnx.Agent(irlnx.discounts.QuasiHyperbolic(0.5, 0.9))
    visits = irlnx.occupancy(gym.mdp, irlnx.policy(gym.mdp, gym.reward, agent))
    demos = irlnx.Demonstrations.from_counts(1e4 * visits, gym.mdp)
    model = irlnx.rewards.Linear(np.asarray(gym.reward)[..., None])
    assert irlnx.fit(gym.mdp, demos, model, agent).params["w0"] == pytest.approx(1)
    assert irlnx.fit(gym.mdp, demos, model, agent, search=False).params["w0"] < 0


@pytest.mark.parametrize(
    ("family", "seeds"),
    [
        (optima.cvar_gambles, [5, 14]),
        (optima.prospect_world, [20]),
        (optima.beliefs, [11, 25, 2018]),
        (optima.sophisticated, [97, 288]),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_a_fit_crosses_kinks_and_jumps_to_the_best_optimum(x64, family, seeds):
    """On these seeds, annealing and a coarse profile end at a lower optimum."""
    for problem in map(family, seeds):
        result = problem.fit(covariance=None)
        assert result.converged and not any("may have missed" in x for x in result.notes)
        assert result.log_likelihood > problem.global_search(runs=1)[0] - 0.01
        # An estimate on the very edge of a jump could fall on its other side here.
        assert problem.height(result) == pytest.approx(result.log_likelihood, abs=1e-6)


def test_a_fit_finds_the_optimum_at_an_infinite_loss_aversion(x64):
    """The wide optimum, at a loss aversion of 5, is lower than this point on the way there."""
    problem = optima.prospect_four(1032)
    on_the_way = problem.heights(np.array([[0.593], [3.188], [99.9], [1.967], [2.698]]))[0]
    result = problem.fit()
    assert result.log_likelihood > on_the_way and result.params["loss_aversion"] > 100
    assert (abs(result.optima["loss_aversion"] - 5.13) < 0.05).any()


def test_an_optimum_on_a_cusp_is_not_called_unidentified(x64):
    problem = optima.prospect_two(67)
    result = problem.fit()
    assert any("on a cusp" in x for x in result.notes) and np.isnan(result.stderr["curvature"])
    assert set(result.table["status"]) <= {"no curvature", "several optima"}
    # The data do bound the curvature.
    doubled = np.array(list(result.params.values())) * [1, 2, 1]
    assert problem.heights(doubled[:, None])[0] < result.log_likelihood - 0.1


def test_a_search_that_was_cut_short_says_so_and_its_remedy_works(x64, monkeypatch):
    problem = optima.sophisticated(288)
    monkeypatch.setattr(rounds, "MOST_ROUNDS", 1)
    first = problem.fit(covariance=None)
    assert any(x.startswith("The search may have missed") for x in first.notes)
    again = problem.fit(covariance=None, start=first.params, seed=1)
    assert again.log_likelihood > first.log_likelihood - 1e-3
    assert not any("may have missed" in x for x in again.notes)
    unsearched = problem.fit(covariance=None, start=first.params, search=False)
    assert unsearched.log_likelihood > first.log_likelihood - 1e-3


def test_an_optimum_on_many_kinks_of_a_penalty_is_reached_and_has_converged():
    rng, count = np.random.default_rng(0), 40
    features = rng.normal(size=(60, count)) + rng.normal(size=(60, 1))
    taken = rng.binomial(50, special.expit(features[:, :3].sum(1) / 2))

    def loss(parts):  # Each weight is a positive part less a negative one, so this is smooth.
        odds = features @ (parts[:count] - parts[count:])
        slope = features.T @ (50 * special.expit(odds) - taken)
        fit = taken @ special.log_expit(odds) + (50 - taken) @ special.log_expit(-odds)
        return 30 * parts.sum() - fit, np.concatenate([30 + slope, 30 - slope])

    bounds, precise = [(0, None)] * 2 * count, {"ftol": 1e-15}
    best = optimize.minimize(loss, np.zeros(2 * count), jac=True, bounds=bounds, options=precise).x
    mdp = MDP.from_dense(np.tile(np.eye(61)[60], (61, 2, 1)), terminal=[60])
    model = Linear(np.pad(features[:, None], ((0, 1), (1, 0), (0, 0))))

    def lasso(params):
        return 30 * jnp.abs(jnp.stack(list(params.values()))).sum()

    result = irlnx.fit(mdp, answers(mdp, taken, 50), model, SOFT, penalty=lasso, covariance=None)
    assert result.converged
    assert_allclose(result.table.estimate, best[:count] - best[count:], atol=1e-5)


def test_a_belief_under_the_max_backup_is_bracketed_by_the_later_selves_thresholds():
    """A pass costs 1 and is worth 12. It is used if the believed bias times 12 beats the effort."""
    efforts, count = np.array([3, 6, 7.2, 9.6]), 4
    moves, paid = np.zeros((3 * count + 1, 2, 3 * count + 1)), np.zeros((3 * count + 1, 2, 1))
    live = np.arange(3 * count)
    moves[live, 0, np.minimum(live + count, 3 * count)] = moves[:, 1, -1] = 1
    paid[live, 0, 0] = np.concatenate([[-1] * count, -efforts, [12] * count])
    mdp = MDP.from_dense(moves, terminal=[3 * count])
    # The subject expects to use the pass at the first three efforts, so 0.6 < belief < 0.8.
    worth = -1 + 0.5 * (12 - efforts) * (efforts < 9)
    demos = answers(mdp, np.round(200 * special.expit(-worth)), 200)
    agent = Agent(D.QuasiHyperbolic(0.5, 1.0), belief={"present_bias": 0.65})
    name = "belief_present_bias"
    unsearched = irlnx.fit(mdp, demos, Linear(paid), agent, learn=name, search=False)
    assert unsearched.table.status.to_dict() == {"w0": "ok", name: "bracketed"}
    assert unsearched.params[name] == pytest.approx(0.7, abs=0.005)
    assert_allclose(unsearched.intervals(names=name)[["low", "high"]], [[0.6, 0.8]], atol=1e-3)
    # Choices made just before the reward involve no later self.
    counts = np.zeros((1, *mdp.available.shape))
    counts[0, 2 * count] = 30, 10
    late = irlnx.fit(mdp, Demonstrations.from_counts(counts, mdp), Linear(paid), agent, learn=name)
    assert late.table.status[name] == "not identified"


def test_rounding_gives_an_attitude_to_risk_no_slope_and_no_better_fit(x64):
    outcomes, chances = np.array([0.7, 2.3, 5.1]), np.array([0.3, 0.3, 0.4])
    slope = jax.vmap(jax.grad(lambda x: risk.CVaR(x)(np.roll(outcomes, 1), chances)))
    assert not slope(np.linspace(0.001, 0.29, 30)).any()
    # As the curvature falls to zero, the utility tends to the logarithm.
    found = risk.Prospect(curvature=1e-15)(outcomes, chances)
    assert found == pytest.approx(np.exp(chances @ np.log(outcomes)), rel=1e-6)
