"""Steps a second in Gymnasium, beside stable-baselines3 at equal networks, batch and updates."""

import dataclasses
import json
import time

import pandas as pd

from benchmarks.harness import peer
from irlnx import learning
from irlnx.aggregators import Sum
from irlnx.learning import PPO, TD3

_LANDER = "LunarLanderContinuous-v3"

CASES = {
    "TD3, Pendulum": ("Pendulum-v1", TD3(warmup=0), 6_400),
    "TD3, LunarLander, [400, 300]": (
        _LANDER,
        TD3(hidden=(400, 300), batch=256, updates=0.25, warmup=0),
        6_400,
    ),
    "PPO, CartPole": ("CartPole-v1", PPO(), 102_400),
    "PPO, Pendulum, one copy": (
        "Pendulum-v1",
        PPO(envs=1, rollout=2048, batch=64, epochs=10),
        10_240,
    ),
    "PPO, LunarLander": (_LANDER, PPO(rollout=1024, batch=64), 49_152),
}
"""Each learner's defaults; the authors' TD3; stable-baselines3's defaults; and its Zoo's PPO."""


def rates() -> pd.DataFrame:
    """Those of whole calls to `train` once compiled, with one seed and with four as a batch."""
    rows = {}
    for name, (task, learner, steps) in CASES.items():
        settings = json.dumps(dataclasses.asdict(learner))
        given = {"task": task, "learner": type(learner).__name__, "settings": settings}
        theirs = peer("stable_baselines3", steps=steps, **given).get("rate")
        compiling, one = _timed(task, learner, steps, seeds=1)
        rows[name] = {
            "stable-baselines3": theirs,
            "irlnx": one,
            "ratio": theirs and one / theirs,
            "irlnx, 4 seeds": _timed(task, learner, steps, seeds=4)[1],
            "seconds to compile": compiling,
        }
    return pd.DataFrame(rows).T


def _timed(task: str, learner: PPO | TD3, steps: int, seeds: int) -> tuple[float, float]:
    """The seconds of a first, short call; and the steps a second, over all seeds, of a second."""
    seconds = []
    for count in (1, steps):
        began = time.perf_counter()
        env = learning.Gymnasium(task)
        trained = learning.train(
            0, env, Sum(0.99), learner, count, seeds=seeds, keep_best=False, progress=False
        )
        seconds.append(time.perf_counter() - began)
    return seconds[0], seeds * trained.curve["steps"].max() / seconds[1]


if __name__ == "__main__":
    print(rates().round(1).to_string())
