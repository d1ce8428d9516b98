"""Running a `[paths]` config: where each of several agents goes in one grid."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from irlnx import envs, plots
from irlnx.errors import InputError
from irlnx.experiments import build, folder
from irlnx.experiments.schema import PathsConfig
from irlnx.io.files import write_csv, write_text
from irlnx.planning import simulate

_TRIES = 500
"""Episodes drawn for each agent. Best actions can tie with going back, so the shortest is kept."""


def run_paths(config: PathsConfig, out: folder.Folder) -> pd.DataFrame:
    """Each agent's shortest best path, as a table and a picture."""
    task = build.build_world("world", config.world)
    if not isinstance(task, envs.Task):
        raise InputError("[paths] needs a built-in grid with a reward, such as aggregation_grid.")
    agents = {name: build.build_agent(f"paths.{name}", x) for name, x in config.paths.items()}
    out.check_unused()
    columns = min(len(agents), 3)
    rows = -(-len(agents) // columns)
    figure, walks = Figure(figsize=(3.4 * columns, 2.9 * rows), layout="constrained"), {}
    for number, (name, agent) in enumerate(agents.items(), 1):
        problem = task.mdp, task.reward, agent
        drawn = simulate(config.seed, *problem, _TRIES, steps=config.steps, greedy=True).to_frame()
        walks[name] = drawn[drawn["episode"] == np.argmin(np.bincount(drawn["episode"]))]
        plots.path(
            task.mdp,
            walks[name],
            task.reward,
            title=name,
            ax=figure.add_subplot(rows, columns, number),
        )
    table = pd.concat(walks, names=["agent"]).reset_index("agent").drop(columns="episode")
    with out.staged({"config": config.model_dump(mode="json", exclude_none=True)}) as draft:
        figure.savefig(draft / "paths.png", dpi=110)
        write_csv(draft / "paths.csv", table)
        lines = (f"{name}: {', '.join(walk['action'])}\n" for name, walk in walks.items())
        write_text(draft / "summary.txt", "".join(lines))
    return table.reset_index(drop=True)
