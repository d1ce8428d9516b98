"""imitation's reward network of the state, trained on given pairs with its default settings."""

import tempfile
import time

import gymnasium
import numpy as np
import torch
from common import given, reply
from imitation.algorithms import preference_comparisons as comparisons
from imitation.data.types import TrajectoryWithRew
from imitation.rewards.reward_nets import BasicRewardNet
from imitation.util import logger, networks

torch.manual_seed(0)
sides = [
    [TrajectoryWithRew(o, a, None, False, np.zeros(len(a))) for o, a in zip(*side, strict=True)]
    for side in zip(given["obs"].astype(np.float32), given["acts"], strict=True)
]
dataset = comparisons.PreferenceDataset()
dataset.push(list(zip(*sides, strict=True)), given["answers"].astype(np.float32))

observations, actions = gymnasium.spaces.Box(-np.inf, np.inf, (6,)), gymnasium.spaces.Discrete(3)
net = BasicRewardNet(
    observations, actions, use_action=False, normalize_input_layer=networks.RunningNorm
)
fresh = given["fresh"][:, :, :-1]
rows = fresh.reshape(-1, 6).astype(np.float32)
scores, seconds = [], []
with tempfile.TemporaryDirectory() as scratch:
    trainer = comparisons.BasicRewardTrainer(
        comparisons.PreferenceModel(net),
        comparisons.CrossEntropyRewardLoss(),
        np.random.default_rng(0),
        custom_logger=logger.configure(scratch, []),
    )
    for _ in range(30):
        began = time.perf_counter()
        trainer.train(dataset)
        seconds.append(time.perf_counter() - began)
        rewards = net.predict(rows, np.zeros(len(rows), int), rows, np.zeros(len(rows), bool))
        scores.append(rewards.reshape(fresh.shape[:-1]).sum(-1, dtype=np.float64))
reply(scores=scores, seconds=np.cumsum(seconds))
