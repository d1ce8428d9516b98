"""Rewards from 20 expert episodes of a Gymnasium task, beside imitation's AIRL and cloning."""

import functools
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import irlnx
from benchmarks.experts import EXPERTS
from benchmarks.harness import peer
from irlnx.io.files import write_json
from irlnx.learning import Gymnasium, play

SEEDS, EPISODES, TRIALS, AIRL_STEPS = 5, 20, 100, 200_000

RANDOM_STEPS = 50_000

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
    for seed, (task, expert) in ((seed, x) for seed in range(SEEDS) for x in EXPERTS.items()):
        episodes = play(task, expert, episodes=EPISODES, seed=seed)
        theirs, (result, seconds) = (
            _imitation(task, seed, episodes, out),
            _fitted(task, seed, episodes),
        )
        for i, (name, changes) in enumerate({"": {}, **CHANGES.get(task, {})}.items()):
            env, policy = Gymnasium(functools.partial(_changed, task, changes)), result.policy
            if changes:
                world = irlnx.SampledWorld.from_trajectories(
                    play(env, steps=RANDOM_STEPS, seed=100 + seed)
                )
                policy = irlnx.policy(world, result.reward, AGENT)
            policies = {
                "random": None,
                "expert": expert,
                "irlnx": lambda x, f=policy: f(x).argmax(1),
            }
            row = {k: _mean_return(env, x, seed) for k, x in policies.items()}
            row |= {k: theirs[k][i] for k in ("BC", "AIRL") if theirs}
            times = seconds | {k: x for k, x in theirs.items() if k.endswith("seconds")}
            yield (
                {"case": f"{task} {name}".strip(), "seed": seed} | row | ({} if changes else times)
            )


def _fitted(task: str, seed: int, episodes: list[Any]) -> tuple[Any, dict[str, float]]:
    """A network of the observation alone. Its time includes the random play, and all compiling."""
    import jax
    from flax import nnx

    jax.clear_caches()
    began, rngs = time.process_time(), nnx.Rngs(seed)
    world = irlnx.SampledWorld.from_trajectories(
        episodes, extra=play(task, steps=RANDOM_STEPS, seed=100 + seed)
    )
    module = nnx.Sequential(
        nnx.Linear(len(world.coordinates), 32, rngs=rngs), nnx.tanh, nnx.Linear(32, 1, rngs=rngs)
    )
    result = irlnx.fit(world, world.demos, irlnx.rewards.Network(module), AGENT, max_steps=200)
    return result, {"irlnx seconds": time.process_time() - began}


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
