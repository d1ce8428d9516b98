"""How often default 95% intervals hold the truth, and default 5% tests reject a true null.

Run `python -m benchmarks.calibration`. It prints a Markdown table for each design, and saves it as
JSON. `IRLNX_SETS` is the number of data sets in each, and `IRLNX_SEED` the first one's seed.

A design takes seeds and yields, for each, whether each interval covered and each test rejected. An
interval that is missing counts as a miss.
"""

import functools
import itertools
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy import optimize, special

import irlnx
from benchmarks import drift, modes, quadratic
from benchmarks.harness import command
from irlnx import Agent, discounts, rewards
from irlnx.envs.task import linear_task
from irlnx.io.files import write_json

Outcomes = Iterator[dict[str, bool]]

SETS, FIRST = int(os.environ.get("IRLNX_SETS", 300)), int(os.environ.get("IRLNX_SEED", 10_000))

# The 27 questions of Kirby, Petry and Bickel (1999): so much now, or so much after some days.
NOW, LATER, DAYS = np.array(
    [
        *[(54, 55, 117), (55, 75, 61), (19, 25, 53), (31, 85, 7), (14, 25, 19), (47, 50, 160)],
        *[(15, 35, 13), (25, 60, 14), (78, 80, 162), (40, 55, 62), (11, 30, 7), (67, 75, 119)],
        *[(34, 35, 186), (27, 50, 21), (69, 85, 91), (49, 60, 89), (80, 85, 157), (24, 35, 29)],
        *[(33, 80, 14), (28, 30, 179), (34, 50, 30), (25, 30, 80), (41, 75, 20), (54, 60, 111)],
        *[(54, 80, 30), (22, 25, 136), (20, 55, 7)],
    ]
).T

K, WEIGHT, K_SPREAD, WEIGHT_SPREAD = 0.01, 0.3, 1.0, 0.3
"""People are log-normal in k and in the weight of money, with these medians and spreads."""

HYPERBOLIC, GUESS = Agent(discounts.Hyperbolic(0.02)), discounts.Hyperbolic(0.3)


def covered(ends: pd.DataFrame, truth: Mapping[str, float]) -> dict[str, bool]:
    """Whether each interval holds its true value."""
    return {
        f"covers {name}": bool(ends.loc[name, "low"] <= value <= ends.loc[name, "high"])
        for name, value in truth.items()
    }


def each_covered(fits: Any, truths: Sequence[Mapping[str, float]]) -> Outcomes:
    """`covered` for each member of a batch."""
    ends = fits.intervals()
    return (covered(ends.loc[name], truth) for name, truth in zip(fits, truths, strict=True))


def log_odds(k: Any, weight: Any) -> np.ndarray:
    """[people, 27]: those of waiting."""
    k, weight = (np.reshape(x, (-1, 1)) for x in (k, weight))
    return weight * (LATER / (1 + k * DAYS) - NOW)


def answers(rng: np.random.Generator, k: Any, weight: Any, **columns: Any) -> Any:
    """The data of people who each answer the 27 questions. `columns` have a value for each."""
    waits = rng.logistic(size=log_odds(k, weight).shape) < log_odds(k, weight)
    people = len(waits)
    questions = {"now": NOW, "later": LATER, "days": DAYS}
    rows = {name: np.tile(x, people) for name, x in questions.items()} | {"waits": waits.ravel()}
    rows |= {name: np.repeat(x, 27) for name, x in (columns | {"subject": range(people)}).items()}
    weight = "sampled" if "sampled" in columns else None
    return irlnx.read_choices(
        pd.DataFrame(rows), ["now", "later"], [0, "days"], "waits", weight=weight
    )


def arguments(data: Any) -> tuple[Any, ...]:
    return data.mdp, data.demos, rewards.Linear(data.features, data.names), HYPERBOLIC


def people(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each one's k and weight."""
    return rng.lognormal(np.log([K, WEIGHT]), [K_SPREAD, WEIGHT_SPREAD], (count, 2)).T


@functools.cache
def pooled_truth() -> dict[str, float]:
    """The single model that fits the whole population best, by quadrature and SciPy."""
    z, chances = special.roots_hermitenorm(80)
    k, weight = np.meshgrid(K * np.exp(K_SPREAD * z), WEIGHT * np.exp(WEIGHT_SPREAD * z))
    waits = np.average(special.expit(log_odds(k, weight)), 0, np.outer(chances, chances).ravel())

    def loss(logs: np.ndarray) -> float:
        odds = log_odds(*np.exp(logs))[0]
        return -(waits @ special.log_expit(odds) + (1 - waits) @ special.log_expit(-odds))

    best = optimize.minimize(loss, np.log([K, WEIGHT]), tol=1e-10).x
    return dict(zip(("k", "amount"), np.exp(best), strict=True))


def coin_tosses(rng: np.random.Generator, count: int) -> pd.DataFrame:
    """A covariate that has no effect. Half of the subjects are drawn to have it."""
    return pd.DataFrame({"coin": rng.permutation(count) % 2}).rename_axis("subject")


def rejections(result: Any, name: str) -> dict[str, bool]:
    """Whether each of the two tests of this coefficient rejects zero."""
    return {
        "rejects by contrast": bool(result.contrast({name: 1})["p"] < 0.05),
        "rejects by likelihood ratio": bool(result.likelihood_ratios().loc[name, "p"] < 0.05),
    }


def one_person(seeds: Sequence[int]) -> Outcomes:
    """One person's 27 answers. Each has their own k, from 0.001 to 0.1, and their own weight."""
    rng = np.random.default_rng(seeds[0])
    k = np.exp(rng.uniform(np.log(0.001), np.log(0.1), len(seeds)))
    weight = rng.lognormal(np.log(WEIGHT), 0.7, len(seeds))
    fits = irlnx.fit_many(*arguments(answers(rng, k, weight)), learn="k")
    return each_covered(fits, [{"k": a, "amount": b} for a, b in zip(k, weight, strict=True)])


def one_agent(seeds: Sequence[int], stance: str) -> Outcomes:
    """2,000 episodes of one agent under `"max"`. A sophisticated one's likelihood has jumps.

    Of the seeds 0 to 11, this world is the one in which later selves change their minds the most.
    """
    task, agent = irlnx.envs.random_acyclic(5), Agent(discounts.Hyperbolic(1.0), stance)
    data = [irlnx.simulate(seed, task.mdp, task.reward, agent, 2000) for seed in seeds]
    model, guess = rewards.Linear(task.features), agent.replace(discount=GUESS)
    fits = irlnx.fit_many(task.mdp, data, model, guess, learn="k")
    return each_covered(fits, [task.weights | {"k": 1.0}] * len(seeds))


def subjects(seeds: Sequence[int], count: int) -> Outcomes:
    """A pooled fit of people who differ, and the test of a covariate that was drawn by lot."""
    for rng in map(np.random.default_rng, seeds):
        given = arguments(answers(rng, *people(rng, count)))
        found = covered(irlnx.fit(*given, learn="k").intervals(), pooled_truth())
        grouped = irlnx.fit_population(
            *given, learn="k", covariates={"k": "coin"}, subjects=coin_tosses(rng, count)
        )
        yield found | rejections(grouped, "k:coin")


def weighted(seeds: Sequence[int]) -> Outcomes:
    """About 100 people, of whom the impatient half were four times as likely to be asked."""
    for rng in map(np.random.default_rng, seeds):
        k, weight = people(rng, 400)
        chance = np.where(k > K, 0.4, 0.1)
        asked = rng.random(len(k)) < chance
        data = answers(rng, k[asked], weight[asked], sampled=1 / chance[asked])
        yield covered(irlnx.fit(*arguments(data), learn="k").intervals(), pooled_truth())


def random_effects(seeds: Sequence[int]) -> Outcomes:
    """60 people who differ in k, and the test of a covariate that was drawn by lot."""
    for rng in map(np.random.default_rng, seeds):
        given = arguments(answers(rng, people(rng, 60)[0], WEIGHT))
        result = irlnx.fit_population(
            *given, learn="k", varying="k", covariates={"k": "coin"}, subjects=coin_tosses(rng, 60)
        )
        truth = {"k": K, "amount": WEIGHT, "spread(k)": K_SPREAD}
        yield covered(result.intervals(), truth) | rejections(result, "k:coin")


def no_spread(seeds: Sequence[int]) -> Outcomes:
    """60 people who are all alike, and the test of a random effect on k."""
    for rng in map(np.random.default_rng, seeds):
        given = arguments(answers(rng, np.full(60, K), WEIGHT))
        result = irlnx.fit_population(*given, learn="k", varying="k")
        p = result.likelihood_ratios(irlnx.fit(*given, learn="k"))["p"].item()
        truth = {"k": K, "amount": WEIGHT, "spread(k)": 0.0}
        yield covered(result.intervals(), truth) | {"rejects the spread of zero": bool(p < 0.05)}


def gyms() -> irlnx.envs.Task:
    """`envs.gym` at each of three prices, efforts and benefits. An episode is in one of the 27."""
    terms = np.array(list(itertools.product([0.5, 1, 2], [8, 12, 17], [14, 22, 30])))
    count, end = len(terms), 3 * len(terms)
    moves, features = np.zeros((end + 1, 2, end + 1)), np.zeros((end + 1, 2, 3))
    moves[np.arange(end), 0, np.minimum(np.arange(end) + count, end)] = moves[:, 1, end] = 1
    features[np.arange(end), 0, np.arange(end) // count] = terms.T.ravel()
    available = np.ones((end + 1, 2), bool)
    available[2 * count :, 1] = False
    starts = (np.arange(end + 1) < count) / count
    mdp = irlnx.MDP.from_dense(moves, [end], available, starts, actions=["go on", "home"])
    return linear_task(mdp, features, {"price": -1.0, "effort": -1.0, "benefit": 1.0})


def stances(seeds: Sequence[int]) -> Outcomes:
    """200 subjects of 50 episodes in `gyms`, each naive with a chance of 60%, or sophisticated.

    Both classes have k = 1, so only their stances tell them apart. Each learns its own k.
    """
    task, kinds = gyms(), ("naive", "sophisticated")
    model = rewards.Linear(task.features, task.names)
    guesses = {stance: Agent(GUESS, stance) for stance in kinds}
    truth = task.weights | {"k[naive]": 1, "k[sophisticated]": 1, "share[naive]": 0.6}
    for seed in seeds:
        naive, parts = np.random.default_rng(seed).random(200) < 0.6, []
        for i, (stance, who) in enumerate(zip(kinds, (naive, ~naive), strict=True)):
            agent = Agent(discounts.Hyperbolic(1.0), stance)
            rows = irlnx.simulate(2 * seed + i, task.mdp, task.reward, agent, 200 * 50).to_frame()
            parts.append(rows.assign(subject=rows["episode"] // 50)[who[rows["episode"] // 50]])
        demos = irlnx.Demonstrations.from_table(pd.concat(parts), task.mdp)
        result = irlnx.fit_population(task.mdp, demos, model, guesses, learn="k")
        yield covered(result.intervals(), truth) if result.converged else {}


def classes(seeds: Sequence[int]) -> Outcomes:
    """100 people, each patient with a chance of 60%, and the test of a covariate of the shares."""
    truth = {"amount": WEIGHT, "k[patient]": 0.005, "k[impatient]": 0.02, "share[patient]": 0.6}
    for rng in map(np.random.default_rng, seeds):
        *given, agent = arguments(
            answers(rng, np.where(rng.random(100) < 0.6, 0.005, 0.02), WEIGHT)
        )
        result = irlnx.fit_population(
            *given,
            {"patient": agent, "impatient": agent},
            learn="k",
            covariates={"share": "coin"},
            subjects=coin_tosses(rng, 100),
        )
        by_contrast = result.contrast({"share[impatient]:coin": 1})["p"]
        yield covered(result.intervals(), truth) | {
            "rejects by contrast": bool(by_contrast < 0.05),
            "rejects by likelihood ratio": bool(result.likelihood_ratios()["p"].item() < 0.05),
        }


def estimated_world(seeds: Sequence[int]) -> Outcomes:
    """500 episodes of a naive agent, in a world that is estimated from them.

    Each of three days offers a sure payment, or a search that may find a prize or lose a day.
    """
    moves, features = np.zeros((5, 2, 5)), np.zeros((5, 2, 2))
    for day, chance in enumerate([0.3, 0.5, 0.2]):
        moves[day, 0, 4], moves[day, 1, [3, 4 if day == 2 else day + 1]] = 1, (chance, 1 - chance)
    moves[3, 0, 4], features[:3, 0, 0], features[3, 0, 1] = 1, [1, 2, 0.5], 1
    available = np.array([[1, 1], [1, 1], [1, 1], [1, 0], [0, 0]], bool)
    mdp = irlnx.MDP.from_dense(moves, [4], available, 0)
    agent, truth = Agent(discounts.Hyperbolic(0.5), "naive"), {"sure": 1.0, "prize": 6.0}
    model, reward = rewards.Linear(features, list(truth)), features @ list(truth.values())
    welfare = irlnx.evaluate(mdp, reward, irlnx.policy(mdp, reward, agent), agent.discount)[0]
    for seed in seeds:
        rows = irlnx.simulate(seed, mdp, reward, agent, 500).to_frame()
        world = irlnx.estimate_world(
            rows, end=4, unseen="unavailable", states=range(5), actions=range(2)
        )
        result = irlnx.fit(world.mdp, world.demos, model, agent)
        ends = result.welfare().rename({"fitted": "welfare"})
        yield covered(result.intervals(), truth) | covered(ends, {"welfare": welfare})


def risk(seeds: Sequence[int], payments: str) -> Outcomes:
    """The reward, k and loss aversion of a naive agent together, from 2,000 episodes.

    Payments are `"uncertain"` if their features are drawn for each transition. If they are
    `"sure"`, only later values can be gains and losses, and say little of loss aversion.
    """
    task = irlnx.envs.random_acyclic(5)
    shape = (*task.mdp.available.shape, task.mdp.n_states, 3)
    features = task.features if payments == "sure" else np.random.default_rng(0).normal(size=shape)
    model = rewards.Linear(features).bind(task.mdp)
    agent = Agent(discounts.Hyperbolic(1.0), "naive", risk=irlnx.risk.Prospect(1, 2.25))
    data = [irlnx.simulate(seed, task.mdp, model(task.weights), agent, 2000) for seed in seeds]
    guess = agent.replace(discount=GUESS, risk=irlnx.risk.Prospect())
    fits = irlnx.fit_many(task.mdp, data, model, guess, learn=["k", "loss_aversion"])
    return each_covered(fits, [task.weights | {"k": 1.0, "loss_aversion": 2.25}] * len(seeds))


def sampled_world(seeds: Sequence[int]) -> Outcomes:
    """An agent that drifts in a plane whose dynamics are a regression. See `benchmarks.drift`."""
    for seed in seeds:
        result, truth = drift.study(seed)
        yield covered(result.intervals(), truth)


def continuous_actions(seeds: Sequence[int]) -> Outcomes:
    """200 episodes of the agent of `benchmarks.quadratic`, whose discount is known."""
    agent = quadratic.agent("sophisticated", quadratic.TRUTH["present_bias"])
    truth = {name: quadratic.TRUTH[name] for name in ("state", "effort")}
    for seed in seeds:
        world = quadratic.world_of(quadratic.episodes(seed, "sophisticated", 200))
        yield covered(irlnx.fit(world, world.demos, quadratic.MODEL, agent).intervals(), truth)


class Wages(irlnx.Evidence):
    """A log wage is the reward of working, plus normal noise."""

    def unknowns(self, mdp: Any) -> dict[str, rewards.Unknown]:
        return {"sigma": rewards.Unknown(1.0, low=0.0)}

    def log_probability(self, row: Any, model: Any) -> Any:
        mean = model.params["base"] + model.params["skill"] * row["x"]
        return jax.scipy.stats.norm.logpdf(row["wage"], mean, model.params["sigma"])


def wages(seeds: Sequence[int], spread: float) -> Outcomes:
    """40 people's choices to work, and the wages offered, for 10 years each, in one pooled fit.

    The wages are a term of the user's own. A person's wages share an error of size `spread`.
    """
    x, features = np.linspace(-2, 2, 8), np.zeros((9, 2, 2))
    features[:8, 1] = np.column_stack([np.ones(8), x])
    mdp = irlnx.MDP.from_dense(np.broadcast_to(np.arange(9) == 8, (9, 2, 9)), [8])
    model, agent = rewards.Linear(features, ["base", "skill"]), Agent(discounts.Exponential(1.0))
    truth = {"base": 0.3, "skill": 0.8, "sigma": np.hypot(0.4, spread), "beta": 1.5}
    for rng in map(np.random.default_rng, seeds):
        subject, state = np.arange(40).repeat(10), rng.integers(0, 8, 400)
        offer = 0.3 + 0.8 * x[state]
        rows = pd.DataFrame({"subject": subject, "episode": range(400), "state": state})
        rows["x"], rows["action"] = x[state], (1.5 * offer + rng.logistic(size=400) > 0).astype(int)
        rows["wage"] = offer + rng.normal(0, spread, 40)[subject] + rng.normal(0, 0.4, 400)
        evidence = [irlnx.Demonstrations.from_table(rows, mdp), Wages(rows)]
        yield covered(irlnx.fit(mdp, evidence, model, agent, learn="beta").intervals(), truth)


def unknown_dynamics(seeds: Sequence[int], believed: float | None) -> Outcomes:
    """150 episodes on a ladder, where a try succeeds with an unknown chance of 0.35.

    An agent who has `believed` another chance has that learnt too, with a level's worth held.
    """

    def step(x: Any, action: str, params: Any) -> Any:
        success = params["luck"] * (action == "try")
        return [(success, {"level": np.minimum(x["level"] + 1, 5)}), (1 - success, {})]

    def ladder(luck: float) -> irlnx.MDP:
        unknowns = {"luck": rewards.Unknown(luck, low=0, high=1)}
        given: Any = {"initial": {"level": 0}, "horizon": 8, "unknowns": unknowns}
        return irlnx.MDP.from_function(step, {"level": range(6)}, ["rest", "try"], **given)

    true, guess = ladder(0.35), ladder(0.5)
    model = rewards.Linear.from_function(
        lambda x, action: {"effort": action == "try", "level": x["level"]}, guess
    )
    agent = Agent(discounts.QuasiHyperbolic(0.7, 0.95), backup="soft")
    truth = {"effort": -1.0, "level": 0.8, "luck": 0.35}
    reward = model(truth)
    options: dict[str, Any] = {"learn": ["luck"]}
    if believed is not None:
        true = true.with_belief({"luck": believed})
        options = {"learn": ["luck", "believed_luck"], "fixed": {"level": truth.pop("level")}}
        truth["believed_luck"] = believed
    data = [irlnx.simulate(seed, true, reward, agent, 150) for seed in seeds]
    return each_covered(irlnx.fit_many(guess, data, model, agent, **options), [truth] * len(seeds))


def pairs(seeds: Sequence[int], rating: str) -> Outcomes:
    """500 pairs among 100 segments of random play, from a hyperbolic rater whose k is learnt."""
    task = irlnx.envs.random_cyclic(0, horizon=8)
    rater = Agent(discounts.Hyperbolic(0.5), backup="soft", rating=rating)
    data = [irlnx.simulate(seed, task.mdp, task.reward, rater, 100, pairs=500) for seed in seeds]
    model, guess = rewards.Linear(task.features), rater.replace(discount=GUESS)
    for prefs in data:
        result = irlnx.fit(task.mdp, prefs, model, guess, learn="k")
        yield covered(result.intervals(), task.weights | {"k": 0.5})


def rankings(seeds: Sequence[int]) -> Outcomes:
    """100 rankings of four segments each, by a rater who adds rewards up."""
    task, rater = irlnx.envs.random_cyclic(0, horizon=4), Agent(discounts.Exponential(1.0))
    for seed in seeds:
        segments = irlnx.simulate(seed, task.mdp, 0 * task.reward, rater, 400)
        steps = segments.to_frame()
        scores = np.asarray(task.reward)[steps["state"], steps["action"]].reshape(400, -1).sum(1)
        liked = scores + np.random.default_rng(seed).gumbel(size=400)
        rows = pd.DataFrame({"episode": np.arange(400) // 4, "segment": range(400), "rank": -liked})
        prefs = irlnx.Preferences.from_rankings(rows, segments)
        result = irlnx.fit(task.mdp, prefs, rewards.Linear(task.features), rater)
        yield covered(result.intervals(), task.weights)


def hidden_actions(seeds: Sequence[int]) -> Outcomes:
    """The states alone of 300 episodes of a hyperbolic agent, whose k is learnt."""
    task = irlnx.envs.random_cyclic(0, successors=4, horizon=8)
    agent = Agent(discounts.Hyperbolic(0.5), backup="soft")
    model, guess = rewards.Linear(task.features), agent.replace(discount=GUESS)
    for seed in seeds:
        rows = irlnx.simulate(seed, task.mdp, task.reward, agent, 300).to_frame()
        demos = irlnx.Demonstrations.from_table(rows, task.mdp, action=None)
        result = irlnx.fit(task.mdp, demos, model, guess, learn="k")
        yield covered(result.intervals(), task.weights | {"k": 0.5})


def switching(seeds: Sequence[int]) -> Outcomes:
    """100 episodes of 20 steps, by an agent who switches between two rewards."""
    task = irlnx.envs.random_cyclic(0, features=2)
    weights = np.array([[-1.0, 1.0], [1.5, 0.5]])
    policies = np.stack([irlnx.policy(task.mdp, task.features @ x, modes.AGENT) for x in weights])
    truth = dict(zip(["x[a]", "y[a]", "x[b]", "y[b]"], weights.ravel(), strict=True))
    truth |= {"share[a]": 0.5, "switch[a, b]": 0.1, "switch[b, a]": 0.2}
    models = dict.fromkeys("ab", rewards.Linear(task.features, ["x", "y"]))
    agents, matrix = dict.fromkeys("ab", modes.AGENT), np.array([[0.9, 0.1], [0.2, 0.8]])
    for rng in map(np.random.default_rng, seeds):
        rows = modes.switching_play(rng, task.mdp, policies, [0.5, 0.5], matrix, 100, 20)
        demos = irlnx.Demonstrations.from_table(rows, task.mdp)
        result = irlnx.fit_population(task.mdp, demos, models, agents, switching=True)
        yield covered(result.intervals(), truth)


DESIGNS: dict[str, Callable[[Sequence[int]], Outcomes]] = {
    "one_person": one_person,
    "naive": functools.partial(one_agent, stance="naive"),
    "sophisticated": functools.partial(one_agent, stance="sophisticated"),
    **{f"subjects_{n}": functools.partial(subjects, count=n) for n in (8, 60, 500)},
    "weighted": weighted,
    "estimated_world": estimated_world,
    "unknown_dynamics": functools.partial(unknown_dynamics, believed=None),
    "mistaken_belief": functools.partial(unknown_dynamics, believed=0.6),
    "sampled_world": sampled_world,
    "continuous_actions": continuous_actions,
    "uncertain_payments": functools.partial(risk, payments="uncertain"),
    "sure_payments": functools.partial(risk, payments="sure"),
    "classes": classes,
    "stances": stances,
    "random_effects": random_effects,
    "no_spread": no_spread,
    "wages": functools.partial(wages, spread=0.0),
    "clustered_wages": functools.partial(wages, spread=0.5),
    "pairs": functools.partial(pairs, rating="return"),
    "pairs_by_regret": functools.partial(pairs, rating="regret"),
    "rankings": rankings,
    "hidden_actions": hidden_actions,
    "switching": switching,
}


def shares(name: str, seeds: Sequence[int]) -> pd.Series:
    """How often each of a design's intervals covered, and each of its tests rejected."""
    with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
        return pd.DataFrame(DESIGNS[name](seeds), dtype=float).fillna(0).mean()


def main() -> None:
    names, out = command("benchmarks.calibration", __doc__, DESIGNS)
    for name in names:
        found = shares(name, range(FIRST, FIRST + SETS))
        print(f"\n| {name}, {SETS} data sets | share |\n|---|---|")
        print("\n".join(f"| {key} | {x:.1%} |" for key, x in found.items()), flush=True)
        record = {"format_version": 1, "sets": SETS, "first seed": FIRST, "shares": found.to_dict()}
        write_json(out / f"calibration_{name}.json", record)


if __name__ == "__main__":
    main()
