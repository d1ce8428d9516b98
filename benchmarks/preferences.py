"""Preferences: a linear reward beside logistic regression, and a network beside imitation's."""

import time
import types
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx
from scipy import special

import irlnx
from benchmarks.harness import Timed, agreement, compare, measure, peer
from benchmarks.report import Row
from irlnx import Agent, Preferences, discounts
from irlnx.aggregators import Last, Max, Min
from irlnx.rewards import Linear, Network

PLAIN = Agent(discounts.Exponential(1.0))

RATERS = {
    "sum": PLAIN,
    "hyperbolic": Agent(discounts.Hyperbolic(0.5)),
    "min": Agent(Min()),
    "peak-end": Agent((Max() + Last()) / 2),
}

_WAYS: dict[str, dict[str, Any]] = {
    "default": {},
    "in float32": {"dtype": "float32"},
    "minibatches": {"dtype": "float32", "batch_size": 32},
}
"""The options with which a network is fitted. imitation computes in float32."""


def picked_raters(seeds: Iterable[int]) -> Iterator[tuple[str, str]]:
    """For each study, the true kind of rater and the one that BIC picks, with the weights learnt.

    Each study has a random world and weights of its own, and 500 pairs of segments of 8 steps.
    """
    guesses = RATERS | {"hyperbolic": Agent(discounts.Hyperbolic(0.1))}
    for seed in seeds:
        task, truth = irlnx.envs.random_cyclic(seed), list(RATERS)[seed % len(RATERS)]
        prefs = irlnx.simulate(seed, task.mdp, task.reward, RATERS[truth], 100, steps=8, pairs=500)
        with warnings.catch_warnings(action="ignore"):
            found = irlnx.compare(
                task.mdp, prefs, Linear(task.features), guesses, learn="k", folds=None
            )
        yield truth, found.best


def linear_pairs() -> Iterator[Row]:
    """A whole fit with errors, of ten features, from pairs among as many segments of ten steps."""
    task = irlnx.envs.random_cyclic(0, states=1000, features=10)
    reward, model = 0.1 * task.reward, Linear(task.features)
    prefs, fewer = (
        irlnx.simulate(0, task.mdp, reward, PLAIN, n, steps=10, pairs=n) for n in (100_000, 10_000)
    )
    steps, pairs = prefs.segments.to_frame(), prefs.to_frame()
    sums = task.features[steps["state"], steps["action"]].reshape(-1, 10, 10).sum(1)
    differences = sums[pairs["second"]] - sums[pairs["first"]]
    theirs = peer("imitation", "logistic", x=differences, y=pairs["choice"].to_numpy())

    def fit(prefs: Preferences, agent: Agent = PLAIN, **options: Any) -> Any:
        return lambda: (
            irlnx.fit(task.mdp, prefs, model, agent, **options).table["estimate"].to_numpy()
        )

    many, few = measure(fit(prefs), fit(fewer))
    difference = agreement(many.answer, theirs.get("weights"), 1e-2)
    work, other = "fit to 100,000 pairs", Timed(None, theirs.get("seconds"))
    yield compare(work, "logistic regression", many, other, 3, faster=False, difference=difference)
    yield compare(work, "10,000 pairs", many, few, 13, faster=False)
    many, few = measure(*(fit(x, RATERS["hyperbolic"], learn="k") for x in (prefs, fewer)))
    yield compare(f"{work}, with k learnt", "10,000 pairs", many, few, 13, faster=False)


def _swings(seed: int, pairs: int, steps: int = 25) -> dict[str, np.ndarray]:
    """Pairs of fragments of random play in Acrobot, whose rater likes a high, slow tip."""
    episodes = irlnx.learning.play("Acrobot-v1", episodes=2 * pairs * steps // 500, seed=seed)
    cuts = [(x, t) for x in episodes for t in range(0, len(x["acts"]) - steps + 1, steps)]
    rng = np.random.default_rng(seed)
    picked = [cuts[i] for i in rng.choice(len(cuts), 2 * pairs, replace=len(cuts) < 2 * pairs)]
    obs = np.reshape([x["obs"][t : t + steps + 1] for x, t in picked], (2, pairs, steps + 1, 6))
    acts = np.reshape([x["acts"][t : t + steps] for x, t in picked], (2, pairs, steps))
    cos_1, sin_1, cos_2, sin_2, speed, _ = np.moveaxis(obs[:, :, :-1], -1, 0)
    height = -cos_1 - cos_1 * cos_2 + sin_1 * sin_2
    first, second = (0.5 * height - 0.1 * speed**2).sum(-1)
    chances = special.expit(first - second)
    return {"obs": obs, "acts": acts, "chances": chances, "answers": rng.random(pairs) < chances}


def neural_pairs() -> Iterator[Row]:
    """A network with two layers of 32, from 2,000 pairs, judged by its loss on 2,000 fresh ones.

    The loss is the mean divergence from the rater's true chances. irlnx is timed from the arrays,
    with its compiling. imitation trains for 30 epochs, and is timed to its best on the fresh pairs.
    """
    seen, fresh = _swings(2, 2000), _swings(3, 2000)
    theirs = peer("imitation", "imitation_preferences", **seen, fresh=fresh["obs"])
    sides = [
        [{"obs": o, "acts": a, "terminal": False} for o, a in zip(*side, strict=True)]
        for side in zip(seen["obs"], seen["acts"], strict=True)
    ]
    dataset = types.SimpleNamespace(
        fragments1=sides[0], fragments2=sides[1], preferences=seen["answers"]
    )

    def loss(scores: np.ndarray) -> float:
        p, gap = fresh["chances"], np.float64(scores[0]) - scores[1]
        surprise = -p * special.log_expit(gap) - (1 - p) * special.log_expit(-gap)
        return float(np.mean(surprise - special.entr(p) - special.entr(1 - p)))

    their_loss = their_seconds = None
    if theirs:
        losses = [loss(x) for x in theirs["scores"]]
        their_loss, their_seconds = min(losses), theirs["seconds"][np.argmin(losses)]
    for name, options in _WAYS.items():
        jax.clear_caches()
        began = time.perf_counter()
        world = irlnx.SampledWorld.from_trajectories(dataset)
        rngs = nnx.Rngs(0)
        layers = [nnx.Linear(m, n, rngs=rngs) for m, n in ((6, 32), (32, 32), (32, 1))]
        module = nnx.Sequential(layers[0], nnx.relu, layers[1], nnx.relu, layers[2])
        result = irlnx.fit(
            world, Preferences.from_fragments(dataset, world), Network(module), PLAIN, **options
        )
        seconds = time.perf_counter() - began
        rewards = result.reward(fresh["obs"][:, :, :-1].reshape(-1, 6))[:, 0]
        ours = loss(rewards.reshape(2, 2000, -1).sum(-1))
        work, dtype = f"a network from pairs, {name}", options.get("dtype", "float64")
        yield Row(work, "imitation", dtype, seconds, their_seconds, 5)
        yield Row(f"{work}: loss", "imitation", dtype, ours, their_loss, 1, unit="nats")
