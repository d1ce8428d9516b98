"""Running a `[train]` config: an agent for each objective, each scored on all of them."""

import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from irlnx import envs, learning, plots
from irlnx.archives import kind_of
from irlnx.errors import ConvergenceWarning, InputError, check_choice
from irlnx.experiments import build, folder
from irlnx.experiments.config import validated
from irlnx.experiments.schema import AgentSection
from irlnx.experiments.train_schema import PortfolioTable, PortfolioWorld, TrainConfig
from irlnx.io.files import write_csv, write_text
from irlnx.learning.loop import prepare
from irlnx.plots.learning import learning_curve, trajectories

_LEARNERS = {"q_learning": learning.QLearning, "ppo": learning.PPO, "td3": learning.TD3}
_TABLE_KEYS = {"date", "assets", "date_format", "max_gap"}


def run_training(config: TrainConfig, out: folder.Folder) -> pd.DataFrame:
    """Train, or resume. The table has the mean `score` of each `agent`, `seed` and `objective`."""
    plan = config.train
    check_choice("train.learner.name", plan.learner.name, _LEARNERS)
    settings = plan.learner.model_extra or {}
    learner = build.call("train.learner", _LEARNERS[plan.learner.name], settings)
    env, later = _environments(config)
    objectives = {
        name: build.build_agent(f"objectives.{name}", AgentSection(**dict(section))).discount
        for name, section in config.objectives.items()
    }
    for objective in objectives.values():
        entries = math.prod(prepare(env, objective, learner)[0].spaces.observation)
    for axis in plan.plot:
        check_choice("axis in train.plot", axis, ["time", "reward", "total", *range(entries)])
    record = {"config": config.model_dump(mode="json", exclude_none=True)}
    _make_way(out, record["config"])

    trained, notes = {}, []
    for number, (name, objective) in enumerate(objectives.items()):
        file = out.path / "checkpoints" / f"{number}.irlnx"
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ConvergenceWarning)
            trained[name] = learning.train(
                config.seed, env, objective, learner, plan.steps, seeds=plan.seeds, checkpoint=file
            )
        notes += [f"{name}: {warning.message}" for warning in caught]
    count = plan.episodes if later is env else 1
    played = {name: x.episodes(config.seed + 1, count, env=later) for name, x in trained.items()}
    rows = [
        (agent, seed, name, score)
        for agent, episodes in played.items()
        for name, objective in objectives.items()
        for seed, score in enumerate(episodes.scores(objective).mean(1))
    ]
    table = pd.DataFrame(rows, columns=["agent", "seed", "objective", "score"])
    curves = pd.concat({name: x.curve for name, x in trained.items()}, names=["agent"])
    lines = [f"Mean score (standard error over seeds) in {later!r}\n", crossed(table).to_string()]
    with out.staged(record | {"notes": notes}) as draft:
        write_csv(draft / "scores.csv", table)
        write_csv(draft / "curves.csv", curves.reset_index("agent"))
        write_text(draft / "summary.txt", "\n".join([*lines, *notes, ""]))
        _panels(draft / "curves.png", trained, learning_curve, share=False)
        _panels(draft / "trajectories.png", played, _painter(config, env), share=True)
    return table


def _environments(config: TrainConfig) -> tuple[Any, Any]:
    """The environment to train in, and the one to be scored in."""
    name, arguments = config.world.name, dict(config.world.model_extra or {})
    if name is not None:
        check_choice("world.name", name, ["wind", "portfolio", "gymnasium", *build._WORLDS])
    env: Any
    if name == "portfolio":
        return _portfolio(validated(PortfolioTable, {"world": arguments}).world)
    if name == "wind":
        env = build.call("world", envs.Wind, arguments)
    elif name == "gymnasium":
        if not isinstance(source := arguments.pop("id", None), str):
            raise InputError("The config needs the key 'world.id', such as 'Pendulum-v1'.")
        env = learning.Gymnasium(source, **arguments)
    else:
        limit = arguments.pop("time_limit", None)
        section = type(config.world)(name=name, transitions=config.world.transitions, **arguments)
        world: Any = build.build_world("world", section)
        _, reward = build.true_reward("weights", config.weights, config.reward, world)
        env = learning.MDPSampler(getattr(world, "mdp", world), reward, time_limit=limit)
    return env, env


def _portfolio(world: PortfolioWorld) -> tuple[envs.Portfolio, envs.Portfolio]:
    options = world.model_dump(exclude={"prices", "market", "split"}, exclude_none=True)
    if world.prices is not None:
        if "market" in world.model_fields_set:
            raise InputError("The config has both world.prices and world.market; keep one.")
        return envs.Portfolio.from_table(world.prices, **options).split(world.split)
    for key in sorted(_TABLE_KEYS & options.keys()):
        raise InputError(f"world.{key} describes a file of prices. Name one with world.prices.")
    market = envs.Market(**world.market.model_dump(exclude={"seed", "days"}, exclude_none=True))
    prices = market.prices(world.market.seed, world.market.days)
    return envs.Portfolio(prices, **options).split(world.split)


def _make_way(out: folder.Folder, config: dict[str, Any]) -> None:
    """Refuse a folder that is taken, unless by this run: stopped, or finished at fewer steps."""

    def but_steps(config: dict[str, Any]) -> dict[str, Any]:
        return config | {"train": config.get("train", {}) | {"steps": None}}

    saved = [path for path in out.path.glob("checkpoints/*.irlnx") if path.stem.isdigit()]
    result = out.path / "result.json"
    out.check_replaceable()
    if out.overwrite:
        for path in (path for path in saved if kind_of(path) != "checkpoint"):
            raise InputError(f"{path} is no checkpoint, or is damaged. Move it, and run again.")
        for path in saved:
            path.unlink()
    elif not saved or (
        result.exists()
        and but_steps(folder.read_record(result).get("config", {})) != but_steps(config)
    ):
        out.check_unused()


def crossed(table: pd.DataFrame) -> pd.DataFrame:
    """Agents by objectives: the mean score over seeds, and its standard error, as text."""

    def cell(scores: pd.Series) -> str:
        return f"{scores.mean():.4g}" + (f" ({scores.sem():.2g})" if len(scores) > 1 else "")

    return table.groupby(["agent", "objective"], sort=False)["score"].agg(cell).unstack(sort=False)


def _painter(config: TrainConfig, env: Any) -> Callable[..., Any]:
    """Draws one agent's episodes: a path in a grid, and otherwise the axes in `train.plot`."""

    def lines(episodes: learning.Episodes, **options: Any) -> None:
        trajectories(episodes, *config.train.plot, **options)

    def path(episodes: learning.Episodes, **options: Any) -> None:
        steps = episodes.demonstrations().to_frame()
        shortest = steps[steps["episode"] == episodes.lengths.argmin()]
        plots.path(env.mdp, shortest, env._expected, **options)

    labels = env.mdp.states.astype(str) if isinstance(env, learning.MDPSampler) else pd.Index([""])
    is_grid = labels.str.fullmatch(r"\d+,\d+").all()
    return path if is_grid and "plot" not in config.train.model_fields_set else lines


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
