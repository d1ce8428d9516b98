"""Rewards from 20 expert episodes of a Gymnasium task, beside imitation's AIRL and cloning."""

import functools
import itertools
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

import irlnx
from benchmarks.experts import EXPERTS
from benchmarks.harness import peer
from irlnx.io.files import write_json
from irlnx.learning import Gymnasium, play

SEEDS, EPISODES, TRIALS, AIRL_STEPS = 5, 20, 100, 200_000

RANDOM_STEPS, GUIDED_STEPS = 50_000, 20_000

AGENT = irlnx.Agent(irlnx.discounts.Exponential(0.99).truncated(20), "naive", backup="soft")

CHANGES = {
    "CartPole-v1": {
        "a pole four times as long": {"length": 2.0, "polemass_length": 0.2},
        "the motor reversed": {"force_mag": -10.0},
    }
}
"""Other dynamics for a task, as attributes of its environment."""


def control(out: Path) -> Iterator[dict[str, Any]]:
    """Mean returns of each method's likeliest action, and the CPU seconds that training took."""
    for seed, (task, expert) in itertools.product(range(SEEDS), EXPERTS.items()):
        episodes = play(task, expert, episodes=EPISODES, seed=seed)
        theirs = _imitation(task, seed, episodes, out)
        results, seconds = _fits(task, seed, episodes)
        seconds |= {name: x for name, x in theirs.items() if name.endswith("seconds")}
        for i, (case, changes) in enumerate({"": {}, **CHANGES.get(task, {})}.items()):
            env = Gymnasium(functools.partial(_changed, task, changes))
            fitted = {name: x.policy for name, x in results.items()}
            if changes:
                logged = play(env, steps=RANDOM_STEPS, seed=100 + seed)
                world = irlnx.SampledWorld.from_trajectories(logged)
                fitted = {name: irlnx.policy(world, x.reward, AGENT) for name, x in results.items()}
            policies = {"random": None, "expert": expert}
            policies |= {name: lambda x, f=f: f(x).argmax(1) for name, f in fitted.items()}
            row = {name: _mean_return(env, x, seed) for name, x in policies.items()}
            row |= {name: theirs[name][i] for name in ("BC", "AIRL") if theirs}
            row |= {} if changes else seconds
            yield {"case": f"{task} {case}".strip(), "seed": seed} | row


def _fits(task: str, seed: int, episodes: list[Any]) -> tuple[dict[str, Any], dict[str, float]]:
    """Three fits, and the CPU seconds of each with the play and the compiling that it needs."""
    began = time.process_time()
    extra = play(task, steps=RANDOM_STEPS, seed=100 + seed)
    playing, results, seconds = time.process_time() - began, {}, {}
    for name, by_action in {"r(x)": False, "r(x, a)": True}.items():
        jax.clear_caches()
        began = time.process_time()
        results[name] = _fit(episodes, extra, seed, by_action)
        seconds[f"{name} seconds"] = playing + time.process_time() - began

    def guide(obs: np.ndarray) -> np.ndarray:
        odds = results["r(x, a)"].policy(obs)
        return 0.7 * odds + 0.3 / odds.shape[1]

    extra += play(task, guide, steps=GUIDED_STEPS, seed=300 + seed)
    results["refitted"] = _fit(episodes, extra, seed, by_action=True)
    return results, seconds | {"refitted seconds": playing + time.process_time() - began}


def _fit(episodes: list[Any], extra: list[Any], seed: int, by_action: bool) -> Any:
    world, rngs = irlnx.SampledWorld.from_trajectories(episodes, extra=extra), nnx.Rngs(seed)
    module = nnx.Sequential(
        nnx.Linear(len(world.coordinates), 32, rngs=rngs),
        nnx.tanh,
        nnx.Linear(32, world.n_actions if by_action else 1, rngs=rngs),
    )
    return irlnx.fit(world, world.demos, irlnx.rewards.Network(module), AGENT, max_steps=200)


def _changed(task: str, changes: dict[str, float]) -> Any:
    import gymnasium

    env = gymnasium.make(task)
    vars(env.unwrapped).update(changes)
    return env


def _mean_return(env: Gymnasium, policy: Any, seed: int) -> float:
    return float(
        np.mean([x["rews"].sum() for x in play(env, policy, episodes=TRIALS, seed=200 + seed)])
    )


def _imitation(task: str, seed: int, episodes: list[Any], out: Path) -> dict[str, Any]:
    """The peers' returns in the task and under each change. They are kept, so a run can resume."""
    if not (kept := out / f"imitation_{task}_{seed}.json").exists():
        found = peer(
            "imitation",
            "imitation_control",
            task=task,
            seed=seed,
            steps=AIRL_STEPS,
            trials=TRIALS,
            changes=json.dumps([{}, *CHANGES.get(task, {}).values()]),
            lengths=[len(x["acts"]) for x in episodes],
            terminal=[x["terminal"] for x in episodes],
            **{key: np.concatenate([x[key] for x in episodes]) for key in ("obs", "acts")},
        )
        if not found:
            return {}
        write_json(kept, {key: np.asarray(x).tolist() for key, x in found.items()})
    return json.loads(kept.read_text())
