"""imitation's behaviour cloning or AIRL, on expert episodes with continuous actions.

The answer has the policy's weights and the CPU seconds so far, at each of several checkpoints. So
the caller plays every method's policy in the same way.
"""

import json
import time
from typing import Any

import numpy as np
import torch
from common import given, reply
from gymnasium.spaces import Box
from imitation.algorithms import bc
from imitation.data.types import Trajectory
from imitation.util import logger, util
from imitation_airl import airl
from stable_baselines3 import PPO

torch.set_num_threads(1)
vars(np)["float_"] = np.float64  # The Gymnasium that imitation pins has this name from NumPy 1.
seed, lengths = int(given["seed"]), given["lengths"]
rng, quiet = np.random.default_rng(seed), logger.configure(format_strs=[])
torch.manual_seed(seed)
answer: dict[str, list[Any]] = {}


def episodes(observations: np.ndarray) -> list[Trajectory]:
    seen = np.split(observations.astype(np.float32), np.cumsum(lengths + 1)[:-1])
    taken = np.split(given["acts"].astype(np.float32), np.cumsum(lengths)[:-1])
    parts = zip(seen, taken, given["terminal"], strict=True)
    return [Trajectory(obs, acts, None, bool(terminal)) for obs, acts, terminal in parts]


def checkpoint(policy: Any, began: float, mean: Any = 0.0, scale: Any = 1.0) -> None:
    """Keep the three layers that give the mean action, with any standardisation in the first."""
    layers = [*policy.mlp_extractor.policy_net[::2], policy.action_net]
    weights = [x.weight.detach().numpy().T.copy() for x in layers]
    biases = [x.bias.detach().numpy().copy() for x in layers]
    weights[0] = (weights[0].T / scale).T
    biases[0] = biases[0] - np.sum(weights[0].T * mean, 1)
    for i, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        answer.setdefault(f"weight{i}", []).append(weight)
        answer.setdefault(f"bias{i}", []).append(bias)
    answer.setdefault("seconds", []).append(time.process_time() - began)


def clone() -> None:
    began, mean, scale = time.process_time(), given["obs"].mean(0), given["obs"].std(0)
    trainer = bc.BC(
        observation_space=Box(-np.inf, np.inf, mean.shape),
        action_space=Box(given["low"], given["high"]),
        demonstrations=episodes((given["obs"] - mean) / scale),
        batch_size=128,
        rng=rng,
        custom_logger=quiet,
    )
    trainer.train(n_batches=5000, progress_bar=False)
    checkpoint(trainer.policy, began, mean, scale)


def take_float32() -> None:
    """Let Box2D take the float32 impulses that the older lander gives it under NumPy 2."""
    from Box2D import b2Body

    apply = b2Body.ApplyLinearImpulse

    def in_doubles(body: Any, impulse: Any, point: Any, wake: bool) -> None:
        apply(body, tuple(map(float, impulse)), tuple(map(float, point)), wake)

    b2Body.ApplyLinearImpulse = in_doubles


def adversarial() -> None:
    # imitation pins an older Gymnasium, in which the same lander is version 2.
    task = str(given["task"]).replace("Continuous-v3", "Continuous-v2")
    take_float32()
    began, envs = time.process_time(), util.make_vec_env(task, rng=rng, n_envs=8)
    learner = PPO("MlpPolicy", envs, n_steps=256, seed=seed, **json.loads(str(given["ppo"])))
    trainer = airl(episodes(given["obs"]), envs, learner, quiet)
    while time.process_time() - began < given["budget"]:
        trainer.train(int(given["between"]))
        checkpoint(learner.policy, began)


{"BC": clone, "AIRL": adversarial}[str(given["method"])]()
reply(**answer)
