"""Running a `[train]` config: an agent for each objective, each scored on all of them."""

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from irlnx import learning, plots
from irlnx.archives import kind_of
from irlnx.errors import ConvergenceWarning, InputError, check_choice
from irlnx.experiments import build, folder
from irlnx.experiments.periods import periods
from irlnx.experiments.schema import AgentSection
from irlnx.experiments.train_schema import Objectives, Train, TrainConfig
from irlnx.io.files import write_csv, write_text
from irlnx.learning import endless, rounds
from irlnx.learning.keys import seed_keys
from irlnx.learning.loop import _POINTS, prepare
from irlnx.learning.targets import as_aggregator
from irlnx.plots.learning import learning_curve, trajectories
from irlnx.pytree import member

_LEARNERS = {"q_learning": learning.QLearning, "ppo": learning.PPO, "td3": learning.TD3}


def run_training(config: TrainConfig, out: folder.Folder) -> pd.DataFrame:
    """Train, or resume. The table has the mean `score` of each `agent`, `seed` and `objective`.

    Rolling windows add a column `window`, and an agent that holds equal weights.
    """
    plan = config.train
    check_choice("train.learner.name", plan.learner.name, _LEARNERS)
    settings = plan.learner.model_extra or {}
    learner = build.call("train.learner", _LEARNERS[plan.learner.name], settings)
    if plan.keep_best and isinstance(learner, learning.QLearning):
        raise InputError("Q-learning converges on its MDP's values, so drop train.keep_best.")
    windows = periods(config)
    env, validation, test = windows[-1]
    if plan.keep_best is False and validation is not None:
        raise InputError("Windows always keep the best policy in validation. Drop train.keep_best.")
    objectives = _build_objectives("objectives", config.objectives)
    setups = {name: prepare(env, x, learner)[1] for name, x in objectives.items()}
    sample = rewards_of_zero_actions(env, 1)
    columns = _checked_scores(
        objectives, _build_objectives("metrics", config.metrics or {}), sample
    )
    axes = _plot_axes(plan, sample, math.prod(next(iter(setups.values())).spaces.observation))
    record = {"config": config.model_dump(mode="json", exclude_none=True)}
    _make_way(out, record["config"])
    for name, setup in setups.items():  # Before any agent is trained, and not in its turn.
        if warning := endless.warning_before(env, setup):
            warnings.warn(f"objectives.{name}: {warning}", ConvergenceWarning, stacklevel=2)

    rows, curves, notes, trained, played = [], {}, [], {}, {}
    for number, ((agent, objective), (window, period)) in enumerate(
        itertools.product(objectives.items(), enumerate(windows))
    ):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ConvergenceWarning)
            warnings.filterwarnings("ignore", f".* {endless.PROBE}")
            trained[agent] = found = learning.train(
                config.seed,
                period.train,
                objective,
                learner,
                plan.steps,
                seeds=plan.seeds,
                validation=period.validate or (period.train if plan.keep_best else None),
                keep_best=plan.keep_best is not False,
                checkpoint=out.path / "checkpoints" / f"{number}.irlnx",
            )
        notes += [f"{agent}: {warning.message}" for warning in caught]
        # A run is rounded up to whole rounds, and to whole points of its curve.
        done, size = found.curve["steps"].max(), learner.envs * learner.rollout
        if done > (1 + 1 / _POINTS) * plan.steps + 2 * size:
            notes.append(f"{agent}: It had already trained for {done:,} steps, past train.steps.")
        count = plan.episodes if test is env else 1
        played[agent] = found.episodes(config.seed + 1, count, env=period.test)
        curves[agent, window] = found.curve
        rows += [
            (agent, seed, name, score, window)
            for name, x in columns.items()
            for seed, score in enumerate(played[agent].scores(x).mean(1))
        ]
    for window, period in enumerate(windows if validation else ()):
        paid = rewards_of_zero_actions(period.test, period.test.horizon)
        scores = {name: as_aggregator(x, test.horizon)(paid) for name, x in columns.items()}
        rows += [("equal weights", 0, name, float(x), window) for name, x in scores.items()]
    table = pd.DataFrame(rows, columns=["agent", "seed", "objective", "score", "window"])
    curve = pd.concat(curves, names=["agent", "window"]).reset_index(["agent", "window"])
    if validation is None:
        table, curve = (x.drop(columns="window") for x in (table, curve))
    over, where = (f"{len(windows)} windows", ", the last in") if validation else ("seeds", " in")
    heading = f"Mean score (standard error over {over}){where} {test!r}\n"
    lines = [heading, crossed(table).to_string()]
    with out.staged(record | {"notes": notes}) as draft:
        write_csv(draft / "scores.csv", table)
        write_csv(draft / "curves.csv", curve)
        write_text(draft / "summary.txt", "\n".join([*lines, *notes, ""]))
        _panels(draft / "curves.png", trained, learning_curve, share=False)
        _panels(draft / "trajectories.png", played, _painter(plan, axes, env), share=True)
    return table


def _build_objectives(table: str, sections: Objectives) -> dict[str, Any]:
    return {
        name: build.build_agent(f"{table}.{name}", AgentSection(**dict(section))).discount
        for name, section in sections.items()
    }


def _checked_scores(
    objectives: dict[str, Any], metrics: dict[str, Any], rewards: Any
) -> dict[str, Any]:
    """The objectives and the metrics, once each has shown that it can score these rewards."""
    if both := sorted(objectives.keys() & metrics.keys()):
        raise InputError(f"metrics.{both[0]} has the name of an objective. Rename it.")
    for name, x in (objectives | metrics).items():
        try:
            as_aggregator(x, 1)(rewards)
        except InputError as error:
            table = "metrics" if name in metrics else "objectives"
            raise InputError(f"{table}.{name}: {error}") from error
    return objectives | metrics


def _plot_axes(plan: Train, rewards: Any, entries: int) -> tuple[Any, Any]:
    """The axes of `train.plot`, checked. By default, time and the reward or its first channel."""
    paid = ["reward", "total"]
    if isinstance(rewards, dict):
        paid = [*rewards, *(f"total {name}" for name in rewards)]
    if "plot" not in plan.model_fields_set and "reward" not in paid:
        return "time", paid[0]
    for axis in plan.plot:
        check_choice("axis in train.plot", axis, dict.fromkeys(["time", *paid, *range(entries)]))
    return plan.plot


def rewards_of_zero_actions(env: Any, length: int) -> Any:
    """The rewards [length] of actions of 0, which in a portfolio are equal weights."""
    with contextlib.closing(env._pool()) as pool:
        zeros = np.zeros((length, 1, 1, pool.spaces.n_actions), np.float32)
        steps = rounds.open_loop(pool, pool.start(seed_keys(0, 1)[None]), zeros)
    return member(steps.reward, np.s_[:, 0, 0])


def _make_way(out: folder.Folder, config: dict[str, Any]) -> None:
    """Refuse a folder that is taken, unless by this run: stopped, or with less asked of it."""
    saved = [path for path in out.path.glob("checkpoints/*.irlnx") if path.stem.isdigit()]
    result = out.path / "result.json"
    out.check_replaceable()
    if out.overwrite:
        if others := [path for path in saved if kind_of(path) != "checkpoint"]:
            raise InputError(
                f"{others[0]} is no checkpoint, or is damaged. Move it, and run again."
            )
        for path in saved:
            path.unlink()
        if saved:
            out.drop_record()
    elif not saved:
        out.check_unused()
    elif result.exists():
        old = _keys_to_match(folder.read_record(result).get("config", {}))
        first = itertools.islice(config["objectives"].items(), len(old.get("objectives", ())))
        new = _keys_to_match(config | {"objectives": dict(first)})
        if changed := sorted(key for key in old | new if old.get(key) != new.get(key)):
            raise InputError(
                f"{out.path} already exists, from a run that differs in {', '.join(changed)}. Name "
                f"another folder, or pass {folder.OVERWRITE}, which deletes its trained agents."
            )


def _keys_to_match(config: dict[str, Any]) -> dict[str, Any]:
    """The keys that must be unchanged to resume. Each checkpoint checks its own learner."""
    seeds = {"train.seeds": config.get("train", {}).get("seeds")}
    return {key: x for key, x in config.items() if key not in ("train", "metrics")} | seeds


def crossed(table: pd.DataFrame) -> pd.DataFrame:
    """Agents by objectives: the mean score over seeds, and its standard error, as text.

    Where there are windows, the seeds of each are averaged first, since they share its days.
    """
    if "window" in table:
        table = table.groupby(["agent", "objective", "window"], sort=False).mean().reset_index()

    def cell(scores: pd.Series) -> str:
        return f"{scores.mean():.4g}" + (f" ({scores.sem():.2g})" if len(scores) > 1 else "")

    return table.groupby(["agent", "objective"], sort=False)["score"].agg(cell).unstack(sort=False)


def _painter(plan: Train, axes: tuple[Any, Any], env: Any) -> Callable[..., Any]:
    """Draws one agent's episodes: a path in a grid, and otherwise the axes in `train.plot`."""

    def lines(episodes: learning.Episodes, **options: Any) -> None:
        trajectories(episodes, *axes, **options)

    def path(episodes: learning.Episodes, **options: Any) -> None:
        steps = episodes.demonstrations().to_frame()
        shortest = steps[steps["episode"] == episodes.lengths.argmin()]
        plots.path(env.mdp, shortest, env._expected, **options)

    labels = env.mdp.states.astype(str) if isinstance(env, learning.MDPSampler) else pd.Index([""])
    is_grid = labels.str.fullmatch(r"\d+,\d+").all()
    return path if is_grid and "plot" not in plan.model_fields_set else lines


def _panels(file: Path, results: dict[str, Any], draw: Callable[..., Any], share: bool) -> None:
    """A picture with a panel for each agent."""
    columns = len(results) if len(results) <= 4 else 3
    rows = -(-len(results) // columns)
    figure = Figure(figsize=(3.6 * columns, 3.2 * rows), layout="constrained")
    for number, (name, result) in enumerate(results.items(), 1):
        first = figure.axes[0] if share and figure.axes else None
        ax = figure.add_subplot(rows, columns, number, sharex=first, sharey=first)
        draw(result, title=name, ax=ax)
    figure.savefig(file, dpi=110)
