"""Draw the figures of the manual's gallery.

A figure that comes from a config runs it first, or resumes it from its folder among the results.
Each figure is written there as gallery/NAME.png, from where it is copied to docs/figures.
"""

import functools
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib import pyplot

import irlnx
from benchmarks.harness import command
from docs.tools.examples import current_figure, small_png
from irlnx import Agent, ambiguity, discounts, envs, experiments, plots
from irlnx.plots.style import FITTED, TRUE, canvas

AGENTS = {
    stance: Agent(discounts.Hyperbolic(k=1.0), stance)
    for stance in ("resolute", "naive", "sophisticated")
}

_GREY = "0.72"


def _best_path(task: envs.Task, agent: Agent) -> pd.DataFrame:
    """Return the decisions of one episode in which the agent takes its best actions."""
    return irlnx.simulate(0, task.mdp, task.reward, agent, episodes=1, greedy=True).to_frame()


def gym(out: Path) -> bytes:
    """Draw each stance's values and choices in the gym."""
    task = envs.gym()
    places = ["start", "door", "fit"]
    _, axes = pyplot.subplots(1, 3, figsize=(9, 2.3), layout="constrained")
    for ax, (stance, agent) in zip(axes, AGENTS.items(), strict=True):
        q = np.asarray(irlnx.q_values(task.mdp, task.reward, agent))
        path = _best_path(task, agent)
        taken = set(zip(path["state"], path["action"], strict=True))
        for time, (state, onward) in enumerate([("s0", "buy"), ("s1", "exercise")]):
            values = (q[time] if stance == "resolute" else q)[task.mdp.states.get_loc(state)]
            for action, end in ((onward, (time + 1, 0)), ("home", (time, -1))):
                colour = FITTED if (state, action) in taken else _GREY
                arrow = {"arrowstyle": "-|>", "color": colour, "lw": 2.5}
                ax.annotate("", end, (time, 0), arrowprops=arrow | {"shrinkA": 19, "shrinkB": 17})
                label = f"Q = {values[task.mdp.actions.get_loc(action)]:.3g}"
                if action == "home":
                    ax.text(time + 0.08, -0.5, label, va="center")
                else:
                    ax.text(time + 0.5, 0.2, f"{action}\n{label}", ha="center")
        nodes = [(x, 0, name) for x, name in enumerate(places)] + [(0, -1, "home"), (1, -1, "home")]
        for x, y, name in nodes:
            box = {"boxstyle": "round", "facecolor": "white", "edgecolor": "0.3"}
            ax.text(x, y, name, ha="center", va="center", bbox=box)
        ax.set(title=stance, xlim=(-0.35, 2.3), ylim=(-1.2, 0.65))
        ax.set_axis_off()
    return current_figure()


def restaurants(out: Path) -> bytes:
    """Draw each stance's route through the town of restaurants."""
    task = envs.restaurants()
    streets = ["####V#", "###...", "##D.#.", "###.#.", "###...", "###.#N", "...@##", "S##.##"]
    cells = np.array([list(row) for row in streets])
    names = {"V": "salad", "D": "doughnuts", "S": "doughnuts", "N": "noodles", "@": "start"}
    moves = {"up": (-1, 0), "right": (0, 1), "down": (1, 0), "left": (0, -1), "eat": (0, 0)}
    _, axes = pyplot.subplots(1, 3, figsize=(7.5, 2.7), layout="constrained")
    for ax, (stance, agent) in zip(axes, AGENTS.items(), strict=True):
        steps = _best_path(task, agent)["action"].map(moves)
        rows, columns = np.cumsum([np.argwhere(cells == "@")[0], *steps], axis=0).T
        ax.imshow(cells == "#", cmap="Greys", vmax=4.5)
        ax.plot(columns, rows, color=FITTED, linewidth=4)
        for row, column in np.argwhere(np.isin(cells, list(names))):
            is_chosen = (row, column) == (rows[-1], columns[-1])
            box = {"boxstyle": "round", "fc": "#ffd9b3" if is_chosen else "white", "ec": "0.4"}
            side = "right" if cells[row, column] == "D" else "center"
            x = column + 0.3 * (side == "right")
            ax.text(x, row, names[cells[row, column]], ha=side, va="center", size=8, bbox=box)
        ax.set_title(stance)
        ax.set_axis_off()
    return current_figure()


def shaping(out: Path) -> bytes:
    """Draw two rewards against each other, and then the policies that two agents have for them."""
    task, person = envs.random_acyclic(seed=0), AGENTS["sophisticated"]
    mdp = task.mdp
    potential = 3 * np.random.default_rng(0).normal(size=mdp.n_states)
    pair = task.reward, ambiguity.shape(mdp, task.reward, person, potential)
    planner = Agent(discounts.Exponential(0.9))
    panels = {
        "The rewards differ": ("reward", pair, "0.3"),
        "The hyperbolic agent acts alike": (
            "probability",
            [irlnx.policy(mdp, x, person) for x in pair],
            FITTED,
        ),
        "An exponential agent does not": (
            "probability",
            [irlnx.policy(mdp, x, planner) for x in pair],
            TRUE,
        ),
    }
    _, axes = pyplot.subplots(1, 3, figsize=(9.5, 3.2), layout="constrained")
    for ax, (title, (name, tables, colour)) in zip(axes, panels.items(), strict=True):
        canvas(ax, title=title, xlabel=f"{name}, true", ylabel=f"{name}, shaped")
        ax.axline((0, 0), slope=1, color=_GREY, zorder=0)
        ax.scatter(
            *(np.asarray(x)[mdp.available & ~mdp.terminal[:, None]] for x in tables), 14, colour
        )
    return current_figure()


def misspecification(out: Path) -> bytes:
    """Draw the error in the reward against the amount of data, for right and wrong agents."""
    table = experiments.run("misspecification", out / "misspecification")
    _, ax = pyplot.subplots(figsize=(7, 3.6), layout="constrained")
    plots.sweep(table, "episodes", "shaping_distance", by="assumed_agent", log=True, ax=ax)
    return current_figure()


def wrong_model(out: Path) -> bytes:
    """Draw the error in the reward for each kind of mistake, over many random worlds."""
    table = experiments.run("wrong_model", out / "wrong_model")
    _, axes = pyplot.subplots(2, figsize=(8, 6), sharex=True, sharey=True, layout="constrained")
    for ax, (world, rows) in zip(axes, table.groupby("world", sort=False), strict=True):
        plots.sweep(rows, "true_agent", "starc", by="assumed_agent", ax=ax).set_title(world)
    return current_figure()


def _of_config(config: str, file: str, out: Path) -> bytes:
    """Run a shipped config, and return one of the figures that it writes."""
    experiments.run(config, out / config, overwrite=file == "paths.png")
    return small_png(out / config / file)


FIGURES = {f.__name__: f for f in (gym, restaurants, shaping, misspecification, wrong_model)} | {
    "grid": functools.partial(_of_config, "aggregation_grid", "paths.png"),
    "wind": functools.partial(_of_config, "train_wind", "trajectories.png"),
    "portfolio": functools.partial(_of_config, "train_portfolio_costs", "trajectories.png"),
    "hopper": functools.partial(_of_config, "train_hopper_cpu", "trajectories.png"),
    "ant": functools.partial(_of_config, "train_ant_cpu", "trajectories.png"),
}


def main() -> None:
    names, out = command("benchmarks.gallery", __doc__, FIGURES)
    (out / "gallery").mkdir(parents=True, exist_ok=True)
    for name in names:
        path = out / "gallery" / f"{name}.png"
        with warnings.catch_warnings(action="ignore", category=irlnx.ConvergenceWarning):
            path.write_bytes(FIGURES[name](out))
        pyplot.close("all")
        print(path, flush=True)


if __name__ == "__main__":
    main()
