"""Rewards from 20 expert episodes of a Gymnasium task, beside imitation's AIRL and cloning."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import peer
from irlnx.io.files import write_json

SEEDS, EPISODES, TRIALS, AIRL_STEPS = 5, 20, 100, 200_000

CHANGES = {
    "CartPole-v1": {
        "a pole four times as long": {"length": 2.0, "polemass_length": 0.2},
        "the motor reversed": {"force_mag": -10.0},
    }
}
"""Other dynamics for a task, as attributes of its environment."""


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
