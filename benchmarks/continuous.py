"""Rewards from 50 episodes of an expert with continuous actions, beside imitation's methods.

Run `python -m benchmarks.continuous`, or name a task. Each of three experts is trained by irlnx,
and plays without exploration. Every stage is kept in the folder of results, so a run can resume.
It needs irlnx[box2d,mujoco], and `make peers` for cloning and AIRL.
"""

import json
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from flax import nnx

import irlnx
from benchmarks.harness import command, device_peak, peer, process
from irlnx import aggregators, discounts, learning, rewards
from irlnx.io.files import write_json

SEEDS, EPISODES, TRIALS, RANDOM_STEPS = 3, 50, 50, 20_000


class Effort(nnx.Module):
    """A reward for the observation, less a quadratic cost of the action."""

    def __init__(self, observed: int, entries: int, rngs: nnx.Rngs) -> None:
        self.layers = nnx.Sequential(
            nnx.Linear(observed, 32, rngs=rngs),
            nnx.tanh,
            nnx.Linear(32, 32, rngs=rngs),
            nnx.tanh,
            nnx.Linear(32, self.outputs(entries), rngs=rngs),
        )
        self.log_cost = nnx.Param(jnp.zeros(entries))

    def outputs(self, entries: int) -> int:
        return 1

    def __call__(self, obs: Any, acts: Any) -> Any:
        return self.layers(obs)[:, 0] - acts**2 @ jnp.exp(self.log_cost[...])


class Aim(Effort):
    """The same, with the cost measured from an action that depends on the observation."""

    def outputs(self, entries: int) -> int:
        return 1 + entries

    def __call__(self, obs: Any, acts: Any) -> Any:
        outputs = self.layers(obs)
        return outputs[:, 0] - (acts - outputs[:, 1:]) ** 2 @ jnp.exp(self.log_cost[...])


class Control(NamedTuple):
    """How one task is run.

    Attributes:
        expert: The learner of the experts.
        expert_steps: How long they are trained.
        module: The class of the reward's network.
        gamma: The discount of the fitted agent, and of the new one.
        look_ahead: The delay at which the fitted agent's discount is truncated.
        rate: Adam's learning rate.
        points: The nodes along each dimension of the action.
        fresh_steps: How long TD3, with its defaults, is trained on a fitted reward.
        airl: AIRL's CPU seconds, its steps between checkpoints and its PPO's settings; or None.
    """

    expert: Any
    expert_steps: int
    module: type[Effort]
    gamma: float
    look_ahead: int
    rate: float
    points: int
    fresh_steps: int
    airl: dict[str, Any] | None


ZOO_PPO = {"gamma": 0.9, "learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4}
"""The settings for Pendulum in the RL Baselines3 Zoo."""

TUTORIAL_PPO = {
    "gamma": 0.95,
    "learning_rate": 5e-4,
    "clip_range": 0.1,
    "vf_coef": 0.1,
    "n_epochs": 5,
}
"""The settings in imitation's tutorial of AIRL."""

LANDER_TD3 = learning.TD3(
    hidden=(128, 128),
    learning_rate=1e-3,
    warmup=10_000,
    memory=400_000,
    updates=0.5,
    noise=0.3,
    n_steps=8,
    pessimism=0,
)

TASKS = {
    "Pendulum-v1": Control(
        expert=learning.TD3(),
        expert_steps=20_000,
        module=Effort,
        gamma=0.99,
        look_ahead=20,
        rate=0.03,
        points=33,
        fresh_steps=20_000,
        airl={"budget": 200, "between": 16_384, "ppo": json.dumps(ZOO_PPO)},
    ),
    "LunarLanderContinuous-v3": Control(
        expert=LANDER_TD3,
        expert_steps=400_000,
        module=Aim,
        gamma=0.7,
        look_ahead=6,
        rate=0.01,
        points=9,
        fresh_steps=40_000,
        airl={"budget": 450, "between": 49_152, "ppo": json.dumps(TUTORIAL_PPO)},
    ),
    "Hopper-v5": Control(
        expert=learning.PPO(epochs=10, trace=0.95),
        expert_steps=400_000,
        module=Aim,
        gamma=0.7,
        look_ahead=6,
        rate=0.01,
        points=6,
        fresh_steps=60_000,
        airl=None,
    ),
}


def demonstrations(task: str, seed: int, out: Path) -> list[dict[str, Any]]:
    """The episodes of one of the experts, who are trained if they have not been."""
    if not (kept := out / f"experts_{task}.irlnx").exists():
        learner, steps, *_ = TASKS[task]
        env, objective = learning.Gymnasium(task), aggregators.Sum(0.99)
        irlnx.save(kept, learning.train(0, env, objective, learner, steps, seeds=SEEDS))
    if not (played := out / f"episodes_{task}.json").exists():
        episodes = irlnx.load(kept).episodes(1, EPISODES).trajectories()
        write_json(played, [{k: np.asarray(v).tolist() for k, v in x.items()} for x in episodes])
    own = json.loads(played.read_text())[seed * EPISODES : (seed + 1) * EPISODES]
    return [{key: np.array(value) for key, value in x.items()} for x in own]


def mean_return(task: str, policy: Any, seed: int) -> float:
    """A policy's mean return in the task's own reward."""
    played = learning.play(task, policy, episodes=TRIALS, seed=200 + seed)
    return float(np.mean([x["rews"].sum() for x in played]))


def ours(task: str, seed: int, out: Path) -> dict[str, float]:
    """Fit a reward, and play its policy and a new agent's. It needs a process of its own."""
    episodes, space = demonstrations(task, seed, out), gymnasium.make(task).action_space
    control = TASKS[task]
    discount = discounts.Exponential(control.gamma).truncated(control.look_ahead)
    agent = irlnx.Agent(discount, "naive", beta=10.0)
    began = time.process_time()
    extra = learning.play(task, steps=RANDOM_STEPS, seed=100 + seed)
    world = irlnx.SampledWorld.from_trajectories(
        episodes, extra=extra, action_bounds=space, action_points=control.points
    )
    model = rewards.Network(control.module(len(world.coordinates), space.shape[0], nnx.Rngs(seed)))
    options: Any = {"batch_size": 256, "optimizer": optax.adam(control.rate), "dtype": "float32"}
    result = irlnx.fit(world, world.demos, model, agent, **options)
    found = {"fit seconds": time.process_time() - began, "fit GB": device_peak()}

    # If no episode terminates, a constant changes no policy, and so the fit leaves it to chance.
    # TD3 explores better if it is such that the expert earns zero.
    paid = np.concatenate([result.reward(x["obs"][:-1], x["acts"]) for x in episodes])
    level = 0.0 if any(x["terminal"] for x in episodes + extra) else paid.mean()
    paying = learning.with_reward(task, lambda obs, acts: result.reward(obs, acts) - level)
    objective = aggregators.Sum(control.gamma)
    fresh = learning.train(seed, paying, objective, learning.TD3(), control.fresh_steps)
    played = fresh.episodes(200 + seed, TRIALS, env=learning.Gymnasium(task))
    return found | {
        "integration error": result.integration_error / world.demos.n_decisions,
        "random": mean_return(task, None, seed),
        "expert": float(np.mean([x["rews"].sum() for x in episodes])),
        "fitted policy": mean_return(task, lambda obs: result.policy(obs).mean, seed),
        "new agent": float(played.scores(aggregators.Sum()).mean()),
    }


def theirs(task: str, seed: int, out: Path, method: str) -> dict[str, list[float]]:
    """The CPU seconds and the mean return at each checkpoint of one of imitation's methods."""
    episodes, space = demonstrations(task, seed, out), gymnasium.make(task).action_space
    found = peer(
        "imitation",
        "imitation_continuous",
        **(TASKS[task].airl or {}),
        **{key: np.concatenate([x[key] for x in episodes]) for key in ("obs", "acts")},
        lengths=[len(x["acts"]) for x in episodes],
        terminal=[x["terminal"] for x in episodes],
        method=method,
        task=task,
        seed=seed,
        low=space.low,
        high=space.high,
    )
    if not found:
        return {}

    def policy_at(checkpoint: int) -> Callable[[Any], Any]:
        def policy(x: Any) -> Any:
            for i in range(3):
                x = x @ found[f"weight{i}"][checkpoint] + found[f"bias{i}"][checkpoint]
                x = np.tanh(x) if i < 2 else x
            return x

        return policy

    returns = [mean_return(task, policy_at(i), seed) for i in range(len(found["seconds"]))]
    return {"seconds": found["seconds"].tolist(), "returns": returns}


def stage(task: str, seed: int, out: Path, method: str) -> dict[str, Any]:
    """What `ours` or `theirs` gives, from a process of its own or from an earlier run."""
    if not (kept := out / f"continuous_{task}_{seed}_{method}.json").exists():
        demonstrations(task, seed, out)
        process(sys.executable, "-m", "benchmarks.continuous", "--stage", task, seed, method, kept)
    return json.loads(kept.read_text()) if kept.exists() else {}


def row(task: str, seed: int, out: Path) -> dict[str, float]:
    """All the figures of one expert. AIRL's seconds are until it closes 90% of the gap, or inf."""
    found = stage(task, seed, out, "irlnx")
    if cloned := stage(task, seed, out, "BC"):
        found |= {"cloning": cloned["returns"][0], "cloning seconds": cloned["seconds"][0]}
    if TASKS[task].airl and (curve := stage(task, seed, out, "AIRL")):
        enough = found["random"] + 0.9 * (found["expert"] - found["random"])
        seconds = np.where(np.array(curve["returns"]) >= enough, curve["seconds"], np.inf)
        found |= {"AIRL at its best": max(curve["returns"]), "AIRL seconds": seconds.min()}
    return found


def main() -> None:
    if sys.argv[1:2] == ["--stage"]:
        task, seed, method, kept = sys.argv[2], int(sys.argv[3]), sys.argv[4], Path(sys.argv[5])
        with warnings.catch_warnings(action="ignore"):
            arguments = task, seed, kept.parent
            found: Any = ours(*arguments) if method == "irlnx" else theirs(*arguments, method)
        if found:
            write_json(kept, found)
        return
    names, out = command("benchmarks.continuous", __doc__, TASKS)
    out.mkdir(parents=True, exist_ok=True)
    for task in names:
        table = pd.DataFrame([row(task, seed, out) for seed in range(SEEDS)]).T
        print(f"{task}\n{table.assign(mean=table.mean(axis=1)).round(3).to_string()}\n", flush=True)


if __name__ == "__main__":
    main()
