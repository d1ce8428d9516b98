"""imitation's behaviour cloning and AIRL, on expert episodes of a Gymnasium task.

AIRL has the settings of imitation's tutorial, but in rounds an eighth as long, to suit fewer steps.
"""

import json
import time
from typing import Any

import gymnasium
import numpy as np
import torch
from common import given, reply
from imitation.algorithms import bc
from imitation.data.types import Trajectory
from imitation.util import logger, util
from imitation_airl import airl
from stable_baselines3 import PPO

torch.set_num_threads(1)
vars(np)["float_"] = np.float64  # The Gymnasium that imitation pins has this name from NumPy 1.
# imitation pins an older Gymnasium, in which the same lander is version 2.
task, seed = str(given["task"]).replace("LunarLander-v3", "LunarLander-v2"), int(given["seed"])
rng, quiet = np.random.default_rng(seed), logger.configure(format_strs=[])
torch.manual_seed(seed)
lengths = given["lengths"]
observations = np.split(given["obs"], np.cumsum(lengths + 1)[:-1])
actions = np.split(given["acts"].astype(np.int64), np.cumsum(lengths)[:-1])
parts = zip(observations, actions, given["terminal"], strict=True)
episodes = [Trajectory(obs, acts, None, bool(terminal)) for obs, acts, terminal in parts]
# AIRL's reward is negative at first, so where it can end an episode by failing it learns to. Its
# authors train on a CartPole that never ends early.
envs = util.make_vec_env(task.replace("CartPole-v1", "seals:seals/CartPole-v0"), rng=rng, n_envs=8)
spaces = {"observation_space": envs.observation_space, "action_space": envs.action_space}


def cloned() -> Any:
    trainer = bc.BC(**spaces, demonstrations=episodes, rng=rng, custom_logger=quiet)
    trainer.train(n_batches=5000, progress_bar=False)
    return trainer.policy


def adversarial() -> Any:
    settings = {"learning_rate": 5e-4, "clip_range": 0.1, "vf_coef": 0.1, "n_epochs": 5}
    learner = PPO("MlpPolicy", envs, n_steps=256, batch_size=64, gamma=0.95, seed=seed, **settings)
    airl(episodes, envs, learner, quiet).train(int(given["steps"]))
    return learner.policy


def mean_return(policy: Any, changes: dict[str, float]) -> float:
    copies = [gymnasium.make(task) for _ in range(int(given["trials"]))]
    for env in copies:
        vars(env.unwrapped).update(changes)
    seen = np.array([env.reset(seed=1000 * seed + i)[0] for i, env in enumerate(copies)])
    going, total = np.ones(len(copies), bool), 0.0
    while going.any():
        chosen = policy.predict(seen, deterministic=True)[0]
        for i in np.flatnonzero(going):
            seen[i], reward, terminated, truncated, _ = copies[i].step(chosen[i])
            total, going[i] = total + reward, not (terminated or truncated)
    return total / len(copies)


found = {}
for name, train in {"BC": cloned, "AIRL": adversarial}.items():
    began = time.process_time()
    policy = train()
    found[f"{name} seconds"] = time.process_time() - began
    found[name] = [mean_return(policy, x) for x in json.loads(str(given["changes"]))]
reply(**found)
