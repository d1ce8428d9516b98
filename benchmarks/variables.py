"""Worlds from variables: careers, independent shocks, and a life cycle beside pylcm."""

import os
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy import sparse

import irlnx
from benchmarks.harness import (
    AbsentError,
    Timed,
    agreement,
    compare,
    measure,
    peak,
    peer,
    report_peak,
)
from benchmarks.report import Row
from irlnx import MDP, Agent, Demonstrations, discounts
from irlnx.datasets import keane_wolpin
from irlnx.rewards import Linear

JOBS = ["white_collar", "blue_collar", "military"]
ACTIONS = ["school", "home", *JOBS]
PATIENT = Agent(discounts.Exponential(0.9), backup="soft")


def _men() -> pd.DataFrame:
    """The career data, with a column for each variable."""
    folder = Path(os.environ.get("IRLNX_DATA", ""), "careers", "raw")
    if not folder.is_dir():
        raise AbsentError("careers need careers/raw/kw_97_data.csv in IRLNX_DATA")
    return keane_wolpin._with_variables(pd.read_csv(folder / "kw_97_data.csv"))


def from_functions(men: pd.DataFrame, horizon: int = 11) -> tuple[Any, ...]:
    """The career model, as a user would state it."""

    def step(x: Any, a: str) -> Any:
        return {"studied": a == "school"} | ({} if a == "home" else {a: x[a] + 1})

    def features(x: Any, a: str) -> Any:
        if a in JOBS:
            return {
                a: 1,
                f"{a} school": x["school"] - 10,
                f"{a} years": x[a],
                f"{a} new": x[a] == 0,
            }
        years = {"hs": x["school"] >= 12, "college": x["school"] >= 16, "time": x["time"]}
        return {} if a == "home" else {"school": 1, "returning": ~x["studied"]} | years

    variables = {"school": range(21), "studied": [False, True]} | dict.fromkeys(JOBS, range(50))
    mdp = MDP.from_function(
        step,
        variables,
        ACTIONS,
        lambda x, a: (a != "school") | (x["school"] < 20),
        None,
        men,
        horizon,
    )
    return mdp, Demonstrations.from_table(men, mdp), Linear.from_function(features, mdp), PATIENT


def by_hand(men: pd.DataFrame) -> tuple[Any, ...]:
    """The same model as a table, with the variables packed into one integer in NumPy."""
    shape = (12, 22, 2, 12, 12, 12)
    packed = np.ravel_multi_index(men[["time", "school", "studied", *JOBS]].to_numpy(int).T, shape)

    def after(keys: np.ndarray, action: int) -> np.ndarray:
        x = np.array(np.unravel_index(keys, shape))
        x[2] = action == 0
        x[[[0, 1], [0], [0, 3], [0, 4], [0, 5]][action]] += 1
        return np.where(x[1] > 20, -1, np.ravel_multi_index(x, shape))

    layers = [np.unique(packed[men["time"] == 0])]
    while len(layers) < 11:
        layers.append(np.setdiff1d([after(layers[-1], a) for a in range(5)], [-1]))
    keys = np.concatenate(layers)
    following = np.column_stack([after(keys, a) for a in range(5)])
    available = np.vstack([following >= 0, np.zeros(5, bool)])
    at = np.flatnonzero(available), np.searchsorted(keys, following[following >= 0])
    matrix = sparse.csr_array((np.ones(len(at[0])), at), (available.size, len(available)))
    mdp = MDP.from_sparse(matrix, ~available.any(1), available, actions=ACTIONS)
    age, school, studied, *years = np.unravel_index(np.append(keys, 0), shape)
    features = np.zeros((*available.shape, 17))
    features[:, 0, :5] = np.c_[age >= 0, 1 - studied, school >= 12, school >= 16, age]
    for i, own in enumerate(years):
        features[:, 2 + i, 5 + 4 * i : 9 + 4 * i] = np.c_[age >= 0, school - 10, own, own == 0]
    rows = men[["episode", "time", "action"]].assign(state=np.searchsorted(keys, packed))
    return mdp, Demonstrations.from_table(rows, mdp), Linear(features), PATIENT


def careers() -> Iterator[Row]:
    """Building the world, reading the table and fitting with errors, at a horizon of 11."""
    men = _men()
    ours, table = measure(
        lambda: irlnx.fit(*from_functions(men)).log_likelihood,
        lambda: irlnx.fit(*by_hand(men)).log_likelihood,
        budget=30,
    )
    shared: Any = {"dtype": "float64", "difference": agreement(ours.answer, table.answer)}
    yield compare("career fit, warm", "a table by hand", ours, table, 1, **shared)
    runs = [[peak(__name__, job)[1] for job in ("functions", "hand")] for _ in range(5)]
    whole = [Timed(None, statistics.median(x)) for x in zip(*runs, strict=True)]
    yield compare("career fit, whole process", "a table by hand", *whole, 1, **shared)


def long_careers() -> Iterator[Row]:
    """A whole process that builds the world of 50 periods and takes one gradient."""
    _men()
    gigabytes, seconds = peak(__name__, "fifty")
    work = "careers, 6.1 million states, one gradient"
    yield Row(work, "8 GB", "float64", gigabytes, 8, 1, False, unit="GB")
    yield Row(work, "", "float64", seconds, None, None)


def _one_gradient(mdp: MDP, demos: Demonstrations, model: Any, agent: Agent) -> None:
    weights = dict.fromkeys(model.names, 0.01)
    gradient = jax.grad(lambda x: irlnx.log_likelihood(mdp, model(x), agent, demos))(weights)
    assert np.isfinite(jax.tree.leaves(gradient)).all()


def inventory() -> tuple[Any, ...]:
    """10,000 levels of stock, 10 prices, 10 demands and 10 orders; 500 episodes of 20 steps."""
    rng = np.random.default_rng(0)
    most = 9999
    variables = {
        "stock": range(most + 1),
        "price": irlnx.Markov(np.arange(1, 11), rng.dirichlet(np.ones(10), 10)),
        "demand": irlnx.Markov(range(10), rng.dirichlet(np.ones(10), 10)),
    }
    mdp = MDP.from_function(
        lambda x, order: {"stock": np.clip(x["stock"] + order - x["demand"], 0, most)},
        variables,
        range(10),
        horizon=20,
    )
    model = Linear.from_function(
        lambda x, order: {
            "cost": order * x["price"],
            "sold": np.minimum(x["stock"], x["demand"]),
            "held": x["stock"] / most,
        },
        mdp,
    )
    order, price, demand = rng.integers(10, size=(3, 500, 20))
    stock = rng.integers(200, most - 200, (500, 1)) + np.cumsum(order - demand, 1) - order + demand
    columns = {"stock": stock, "price": price + 1, "demand": demand, "action": order}
    rows = pd.DataFrame({name: x.ravel() for name, x in columns.items()})
    demos = Demonstrations.from_table(rows.assign(episode=rows.index // 20), mdp)
    return mdp, demos, model


SHOPKEEPERS = {
    "exponential": PATIENT,
    "quasi-hyperbolic": Agent(discounts.QuasiHyperbolic(0.7, 0.9), backup="soft"),
}


def shocks() -> Iterator[Row]:
    """A whole process that builds the world and takes one gradient. P has 1e9 entries."""
    for name in SHOPKEEPERS:
        gigabytes, seconds = peak(__name__, name)
        work = f"10 million pairs, two shocks, one gradient, {name}"
        yield Row(work, "2 GB", "float32", gigabytes, 2, 1, False, unit="GB")
        yield Row(work, "", "float32", seconds, None, None)


LIFE = {
    "wealths": np.linspace(0, 40, 200),
    "shares": np.linspace(0.01, 1, 100),
    "wages": np.exp(np.linspace(-0.6, 0.6, 5)),
    "chain": 0.7 * np.eye(5) + 0.3 * np.array([1, 4, 6, 4, 1]) / 16,
    "profile": np.where(np.arange(40) < 30, 1 + np.arange(40) / 30, 0.6),
    "interest": 1.03,
    "gamma": 0.95,
}
"""40 periods of saving, with a wage that has a shock and depends on age, and log utility."""


def life_cycle() -> Iterator[Row]:
    """Every period's values. A warm call computes the reward from its weight, and solves."""
    life: Any = LIFE

    def cash(x: Any) -> Any:
        return x["wealth"] + x["wage"] * life["profile"][x["time"]]

    def step(x: Any, share: float) -> Any:
        return {"wealth": np.minimum(life["interest"] * (1 - share) * cash(x), life["wealths"][-1])}

    def values() -> Any:
        return irlnx.q_values(mdp, model({"utility": 1.0}), agent).max(1)

    with jax.enable_x64():
        began = time.perf_counter()
        wage = irlnx.Markov(life["wages"], life["chain"])
        variables = {"wealth": irlnx.Grid(life["wealths"]), "wage": wage}
        mdp = MDP.from_function(step, variables, life["shares"], horizon=len(life["profile"]))
        model = Linear.from_function(lambda x, share: {"utility": np.log(share * cash(x))}, mdp)
        agent = Agent(discounts.Exponential(life["gamma"]))
        jax.block_until_ready(values())
        first = time.perf_counter() - began
        (ours,) = measure(values)
    theirs = peer("pylcm", **LIFE)
    found = np.asarray(ours.answer)[:-1].reshape(40, 200, 5)
    shared: Any = {"dtype": "float64", "difference": agreement(found, theirs.get("values"), 1e-8)}
    yield compare(
        "life cycle, warm", "pylcm", ours, Timed(None, theirs.get("seconds")), 2, **shared
    )
    firsts = Timed(None, first), Timed(None, theirs.get("first"))
    yield compare("life cycle, built and solved once", "pylcm", *firsts, 2, **shared)


def _job(name: str) -> None:
    """Do the work of one whole process."""
    if name in SHOPKEEPERS:
        _one_gradient(*inventory(), SHOPKEEPERS[name])
    elif name == "fifty":
        with jax.enable_x64():
            _one_gradient(*from_functions(_men(), 50))
    else:
        irlnx.fit(*{"functions": from_functions, "hand": by_hand}[name](_men()))


if __name__ == "__main__":
    _job(sys.argv[1])
    report_peak()
