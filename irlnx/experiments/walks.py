"""Running a `[paths]` config: where each of several agents goes in one grid."""

import functools

import numpy as np
import pandas as pd

from irlnx import envs, plots
from irlnx.errors import InputError
from irlnx.experiments import folder, pages
from irlnx.experiments.build import build_agents
from irlnx.experiments.schema import PathsConfig
from irlnx.experiments.worlds import build_world
from irlnx.io.files import write_csv, write_text
from irlnx.planning import simulate

_TRIES = 500
"""Episodes drawn for each agent. Best actions can tie with going back, so the shortest is kept."""


def run_paths(config: PathsConfig, out: folder.Folder) -> pd.DataFrame:
    """Simulate each agent of a `[paths]` config greedily in a grid, and keep its shortest episode.

    The paths are drawn and written to `out`. Return a table with a row for each step of each.
    """
    world = build_world("world", config.world)
    task = world.source
    if not isinstance(task, envs.Task) or world.product is not None:
        raise InputError(
            "[paths] needs a built-in grid with a reward, such as aggregation_grid, and no machine."
        )
    agents = build_agents("paths", config.paths)
    out.check_unused()
    walks = {}
    for name, agent in agents.items():
        steps = simulate(
            config.seed, task.mdp, task.reward, agent, _TRIES, steps=config.steps, greedy=True
        ).to_frame()
        walks[name] = steps[steps["episode"] == np.argmin(np.bincount(steps["episode"]))]
    table = pd.concat(walks, names=["agent"]).reset_index("agent").drop(columns="episode")
    with out.staged({"config": config.resolved()}) as draft:
        draw = functools.partial(plots.path, task.mdp, reward=task.reward)
        pages.panels(draft / "paths.png", walks, draw)
        write_csv(draft / "paths.csv", table)
        lines = (f"{name}: {', '.join(walk['action'])}\n" for name, walk in walks.items())
        write_text(draft / "summary.txt", "".join(lines))
    return table.reset_index(drop=True)
