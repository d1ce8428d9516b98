"""Steps a second of stable-baselines3's TD3 or PPO, with settings in irlnx's words."""

import json
import os
import time

import numpy as np
import torch
from common import given, reply
from stable_baselines3 import PPO, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise

torch.set_num_threads(len(os.sched_getaffinity(0)))
settings, steps = json.loads(str(given["settings"])), int(given["steps"])
envs = make_vec_env(str(given["task"]), settings["envs"], seed=0)
shared = {
    "batch_size": settings["batch"],
    "learning_rate": settings["learning_rate"],
    "policy_kwargs": {"net_arch": settings["hidden"], "activation_fn": torch.nn.ReLU},
    "device": "cpu",
    "seed": 0,
}
if given["learner"] == "TD3":
    zero = np.zeros(envs.action_space.shape)
    model = TD3(
        "MlpPolicy",
        envs,
        train_freq=settings["rollout"],
        gradient_steps=round(settings["updates"] * settings["envs"] * settings["rollout"]),
        buffer_size=settings["memory"],
        learning_starts=settings["warmup"],
        tau=settings["tracking"],
        action_noise=NormalActionNoise(zero, zero + settings["noise"]),
        **shared,
    )
else:
    model = PPO(
        "MlpPolicy",
        envs,
        n_steps=settings["rollout"],
        n_epochs=settings["epochs"],
        gae_lambda=settings["trace"],
        **shared,
    )
model.learn(settings["envs"] * settings["rollout"])
before, began = model.num_timesteps, time.perf_counter()
model.learn(steps, reset_num_timesteps=False)
reply(rate=(model.num_timesteps - before) / (time.perf_counter() - began))
