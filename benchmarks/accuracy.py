"""How often intervals cover the truth, and how often the true stance, or mix of them, is found.

Run `python -m benchmarks.accuracy`. It prints Markdown tables, and saves them as JSON.
"""

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import pandas as pd

import irlnx
from benchmarks.harness import command
from irlnx import Agent, discounts
from irlnx.envs.task import linear_task
from irlnx.io.files import write_json

TASK = irlnx.envs.random_acyclic(5)
"""Of the seeds 0 to 11, the world in which later selves change their minds the most."""

TELLING = irlnx.envs.random_acyclic(27)
"""Of the seeds 0 to 99, the world in which either stance is worst at imitating the other."""

MODEL = irlnx.rewards.Linear(TASK.features)
SETS = 500
GUESS = discounts.Hyperbolic(0.3)


def largest_jump() -> float:
    """The k between 0.5 and 2 at which a sophisticated agent's policy jumps the most."""
    low, high = 0.5, 2.0
    for _ in range(4):
        k = np.linspace(low, high, 201)
        policies = irlnx.policy(TASK.mdp, TASK.reward, Agent(discounts.Hyperbolic(k)))
        at = int(np.abs(np.diff(policies, axis=0)).max((1, 2)).argmax())
        low, high = k[at : at + 2]
    return float(low)


def coverage(sets: int) -> Iterator[dict[str, Any]]:
    """The share of data sets in which each 95% interval holds the true value.

    Methods that refit get a fifth as many sets.
    """
    jump = largest_jump()
    cases = [(stance, 1.0, 2000, ["wald"]) for stance in ("resolute", "naive", "sophisticated")]
    cases += [("sophisticated", jump, 20_000, ["wald"])]
    cases += [("sophisticated", jump, 2000, ["wald", "profile", "bootstrap"])]
    for stance, k, episodes, methods in cases:
        agent, truth = Agent(discounts.Hyperbolic(k), stance), [*TASK.weights.values(), k]
        data = [irlnx.simulate(i, TASK.mdp, TASK.reward, agent, episodes) for i in range(sets)]
        fits = irlnx.fit_many(TASK.mdp, data, MODEL, agent.replace(discount=GUESS), learn="k")
        for method in methods:
            count = sets if method == "wald" else sets // 5
            found = (fits[i].intervals(method) for i in range(count))
            covered = sum((ends["low"] <= truth) & (truth <= ends["high"]) for ends in found)
            case = {"stance": stance, "true k": round(k, 4), "episodes": episodes}
            yield case | {"method": method, "sets": count, **covered / count}


def stances(sets: int) -> Iterator[dict[str, Any]]:
    """The share of a fifth as many seeds in which the true stance ranks first."""
    rivals = {stance: Agent(GUESS, stance) for stance in ("naive", "sophisticated")}
    model = irlnx.rewards.Linear(TELLING.features)
    for stance in rivals:
        agent, wins = Agent(discounts.Hyperbolic(1.0), stance), []
        for seed in range(sets // 5):
            demos = irlnx.simulate(seed, TELLING.mdp, TELLING.reward, agent, 10_000)
            found = irlnx.compare(TELLING.mdp, demos, model, rivals, learn="k")
            wins.append([found.best == stance, found.table["bic"].idxmin() == stance])
        yield {"truth": stance, **dict(zip(("held_out", "bic"), np.mean(wins, 0), strict=True))}


def loss_aversion(sets: int) -> Iterator[dict[str, Any]]:
    """The reward, k and loss aversion together, from 2,000 episodes. No interval counts as a miss.

    Payments are `uncertain` if their features are drawn for each transition. If they are `sure`,
    only later values can be gains and losses, and say little of loss aversion.
    """
    truth = np.array([*TASK.weights.values(), 1.0, 2.25])
    drawn = np.random.default_rng(0).normal(size=(*TASK.mdp.available.shape, TASK.mdp.n_states, 3))
    models = {"uncertain": irlnx.rewards.Linear(drawn).bind(TASK.mdp), "sure": MODEL}
    cases = [("uncertain", stance, sets) for stance in ("naive", "sophisticated")]
    for payments, stance, count in [*cases, ("sure", "naive", sets // 5)]:
        agent = Agent(discounts.Hyperbolic(1.0), stance, risk=irlnx.risk.Prospect(1, 2.25))
        reward = models[payments](TASK.weights)
        data = [irlnx.simulate(i, TASK.mdp, reward, agent, 2000) for i in range(count)]
        guess = agent.replace(discount=GUESS, risk=irlnx.risk.Prospect())
        fits = irlnx.fit_many(TASK.mdp, data, models[payments], guess, learn=["k", "loss_aversion"])
        ends, true = fits.intervals("wald"), np.tile(truth, count)
        covered = ((ends["low"] <= true) & (true <= ends["high"])).groupby(level=1, sort=False)
        case = {"payments": payments, "stance": stance, "sets": count}
        yield case | {**covered.mean(), "median": round(fits.table["loss_aversion"].median(), 3)}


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


def classes(sets: int) -> Iterator[dict[str, Any]]:
    """200 subjects of 50 episodes in `gyms`, each naive with a chance of 60%, or sophisticated.

    Both classes have k = 1, so only their stances tell them apart. Each learns its own k.
    """
    task, stances = gyms(), ("naive", "sophisticated")
    model = irlnx.rewards.Linear(task.features, task.names)
    guesses = {stance: Agent(GUESS, stance) for stance in stances}
    truth = pd.Series(task.weights | {"k[naive]": 1, "k[sophisticated]": 1, "share[naive]": 0.6})
    estimates, covered = [], []
    for seed in range(sets * 3 // 5):
        naive, parts = np.random.default_rng(seed).random(200) < 0.6, []
        for i, (stance, who) in enumerate(zip(stances, (naive, ~naive), strict=True)):
            agent = Agent(discounts.Hyperbolic(1.0), stance)
            rows = irlnx.simulate(2 * seed + i, task.mdp, task.reward, agent, 200 * 50).to_frame()
            parts.append(rows.assign(subject=rows["episode"] // 50)[who[rows["episode"] // 50]])
        demos = irlnx.Demonstrations.from_table(pd.concat(parts), task.mdp)
        fit = irlnx.fit_population(task.mdp, demos, model, guesses, learn="k", progress=False)
        estimates.append(fit.table["estimate"][truth.index])
        if fit.converged:  # Otherwise it counts as a miss.
            ends = fit.intervals().loc[truth.index]
            covered.append((ends["low"] <= truth) & (truth <= ends["high"]))
    for name, value in truth.items():
        row = {"parameter": name, "truth": value, "sets": len(estimates)}
        mean, hits = sum(estimates)[name] / len(estimates), sum(covered)[name]
        yield row | {"mean estimate": round(mean, 4), "covered": round(hits / len(estimates), 4)}


def main() -> None:
    studies = {study.__name__: study for study in (coverage, stances, loss_aversion, classes)}
    names, out = command("benchmarks.accuracy", __doc__, studies)
    for name in names:
        rows: list[dict[str, Any]] = []
        with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
            for row in studies[name](SETS):
                if not rows:
                    print(f"\n| {' | '.join(row)} |\n{'|---' * len(row)}|")
                print(f"| {' | '.join(map(str, row.values()))} |", flush=True)
                rows.append(row)
        write_json(out / f"{name}.json", {"format_version": 1, "rows": rows})


if __name__ == "__main__":
    main()
