"""Mice in a binary maze (Rosenberg, Zhang, Perona and Meister 2021, eLife 10:e66175).

The files are those that Ke et al. prepared for SWIRL (BRAINML-GT/SWIRL), under the MIT licence.
"""

import io

import numpy as np
import pandas as pd

from irlnx.data import Demonstrations
from irlnx.datasets.dataset import Archive, Dataset, Folder
from irlnx.errors import check_choice
from irlnx.worlds import MDP

ARCHIVE = Archive(
    "labyrinth",
    "https://raw.githubusercontent.com/BRAINML-GT/SWIRL/"
    "9a5c441278a5351976705df9047a37ec7c3f6dbd/labyrinth/data/",
    {
        "emissions500new.npy": "99cccb73f444fd1bec47590610157014f0662c52a3d391e06abfe6416dcc2321",
        "trans_probs.npy": "e680ffd2ccb7ea768e3c7a7fced084811b29c4cb90c245caa8ceb57264f5e86b",
    },
)
"""Where the raw files are published, with their checksums."""


_WATER = 116
"""The state that has the water port."""

_LEAVE = (0, 3)
"""The (state, action) of leaving the maze and coming back: the only real move that stays in place.
"""


def labyrinth(split: str = "all", *, folder: Folder = None) -> Dataset:
    """Load 238 runs of 500 moves by mice in a maze of 127 junctions (Rosenberg et al. 2021).

    The maze is a binary tree, with water at one leaf.

    State 0 is the entrance and 116 the water port. Actions 0 and 1 enter a child, and 2 or 3
    returns to the parent. The features are irlnx's own: a move that reaches the `water`, one that
    will `leave` the maze, one that goes `deeper`, and one into a `dead_end`.

    Args:
        split: `"all"`, `"test"` (every fifth run, from the first) or `"train"` (the rest).
        folder: Where the raw files are. By default `$IRLNX_DATA`, or else they are downloaded.

    >>> labyrinth("test").demos.n_episodes  # doctest: +SKIP
    48
    """
    check_choice("split", split, ("all", "train", "test"))
    runs, p = (np.load(io.BytesIO(ARCHIVE.read(file, folder))) for file in ARCHIVE.digests)
    lands = p.argmax(-1)
    here = np.arange(len(p))[:, None]
    leaves = np.zeros(lands.shape, bool)
    leaves[_LEAVE] = True
    mdp = MDP.from_dense(p, available=(lands != here) | leaves, initial=0)
    run, time = np.indices(runs.shape[:2]).reshape(2, -1)
    state, action = runs.reshape(-1, 2).astype(np.int64).T
    test = (run % 5 == 0).astype(np.int64)
    table = pd.DataFrame(
        {"trajectory": run, "test": test, "t": time, "state": state, "action": action}
    )
    table = table if split == "all" else table[test == (split == "test")].reset_index(drop=True)
    features = {
        "water": lands == _WATER,
        "leave": leaves,
        "deeper": lands > here,
        "dead_end": lands >= len(p) // 2,
    }
    stacked = np.stack(list(features.values()), -1) & mdp.available[..., None]
    demos = Demonstrations.from_table(table, mdp, episode="trajectory")
    return Dataset(mdp, demos, stacked.astype(float), list(features), table)
