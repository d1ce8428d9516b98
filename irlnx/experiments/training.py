"""Running a `[train]` config: an agent for each objective, each scored on all of them."""

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from irlnx import learning, plots
from irlnx.archives import kind_of
from irlnx.errors import ConvergenceWarning, InputError, check_choice
from irlnx.experiments import folder, pages
from irlnx.experiments.build import build_objective
from irlnx.experiments.config import naming_table, resolved_again
from irlnx.experiments.periods import Period, periods
from irlnx.experiments.signatures import construct, subclasses_in
from irlnx.experiments.train_schema import Train, TrainConfig
from irlnx.io.files import write_csv, write_text
from irlnx.learning import endless, rounds
from irlnx.learning.keys import seed_keys
from irlnx.learning.learner import Learner
from irlnx.learning.loop import _POINTS, prepare
from irlnx.learning.targets import as_aggregator
from irlnx.plots.grids import is_grid
from irlnx.plots.learning import learning_curve, trajectories
from irlnx.pytree import member

LEARNERS = subclasses_in(learning, Learner)


class _Agent(NamedTuple):
    """One objective's agent in one window, with the episodes that it played in the test period."""

    trained: learning.Trained
    episodes: learning.Episodes
    notes: list[str]


def run_training(config: TrainConfig, out: folder.Folder) -> pd.DataFrame:
    """Train an agent for each objective, or resume from the checkpoints in `out`, and score each.

    The table that is returned has the mean `score` of each `agent`, `seed` and `objective`. Rolling
    windows add a column `window`, and an agent that holds equal weights.
    """
    learner = construct("train.learner", config.train.learner, LEARNERS)
    windows = periods(config)
    env = windows[-1].train
    _check_keep_best(config.train, learner, windows[-1])
    objectives = {k: build_objective(f"objectives.{k}", x) for k, x in config.objectives.items()}
    setups = {name: prepare(env, objective, learner)[1] for name, objective in objectives.items()}
    rewards = rewards_of_zero_actions(env, 1)
    scorers = _scorers(config, objectives, rewards)
    observation_size = math.prod(next(iter(setups.values())).spaces.observation)
    draw_episodes = _episode_painter(config.train, env, rewards, observation_size)
    _make_way(out, config.resolved())
    for name, setup in setups.items():  # Before any agent is trained, and not in its turn.
        if warning := endless.warning_before(env, setup):
            warnings.warn(f"objectives.{name}: {warning}", ConvergenceWarning, stacklevel=2)

    agents = {}
    for number, (name, window) in enumerate(itertools.product(objectives, range(len(windows)))):
        checkpoint = out.path / "checkpoints" / f"{number}.irlnx"
        agents[name, window] = _train(
            config, windows[window], objectives[name], learner, checkpoint
        )
    table = _score_table(agents, scorers, windows)
    _write_results(out, config, agents, table, windows, draw_episodes)
    return table


def _check_keep_best(section: Train, learner: Learner, period: Period) -> None:
    """Raise InputError if `train.keep_best` is set to what the learner or the windows cannot do."""
    if section.keep_best and isinstance(learner, learning.QLearning):
        raise InputError("Q-learning converges on its MDP's values, so drop train.keep_best.")
    if section.keep_best is False and period.validate is not None:
        raise InputError("Windows always keep the best policy in validation. Drop train.keep_best.")


def _scorers(config: TrainConfig, objectives: dict[str, Any], rewards: Any) -> dict[str, Any]:
    """Return everything that trained agents are scored by: `objectives` and the config's metrics.

    Each is an aggregator or a discount, by name. Each is tried on `rewards`, a sample from the
    environment, so that one that does not suit it raises InputError before any training.
    """
    metrics = {k: build_objective(f"metrics.{k}", x) for k, x in (config.metrics or {}).items()}
    if both := objectives.keys() & metrics.keys():
        raise InputError(f"metrics.{min(both)} has the name of an objective. Rename it.")
    for table, scorers in (("objectives", objectives), ("metrics", metrics)):
        for name, scorer in scorers.items():
            with naming_table(f"{table}.{name}"):
                as_aggregator(scorer, 1)(rewards)
    return objectives | metrics


def _train(
    config: TrainConfig, period: Period, objective: Any, learner: Learner, checkpoint: Path
) -> _Agent:
    """Train an agent on `objective` in `period.train`, and play test episodes in `period.test`.

    Training resumes from the file `checkpoint` if that exists. Return the trained agent, its test
    episodes, and the text of any warnings as notes.
    """
    section = config.train
    validation = period.validate or (period.train if section.keep_best else None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConvergenceWarning)
        warnings.filterwarnings("ignore", f".* {endless.PROBE}")
        trained = learning.train(
            config.seed,
            period.train,
            objective,
            learner,
            validation=validation,
            checkpoint=checkpoint,
            **section.keywords(),
        )
    notes = [str(warning.message) for warning in caught]
    # A run is rounded up to whole rounds, and to whole points of its curve.
    done = trained.curve["steps"].max()
    if done > (1 + 1 / _POINTS) * section.steps + 2 * learner.envs * learner.rollout:
        notes.append(f"It had already trained for {done:,} steps, past train.steps.")
    count = section.episodes if period.test is period.train else 1
    return _Agent(trained, trained.episodes(config.seed + 1, count, env=period.test), notes)


def _score_table(
    agents: dict[tuple[str, int], _Agent], scorers: dict[str, Any], windows: list[Period]
) -> pd.DataFrame:
    """Return each agent's mean score on its test episodes, by each of the aggregators `scorers`.

    `agents` is keyed by (name, index in `windows`). The columns are `agent`, `seed`, `objective`
    and `score`. Rolling windows of a portfolio add a column `window`, and rows for a baseline that
    holds equal weights.
    """
    rows = [
        (name, seed, objective, score, window)
        for (name, window), agent in agents.items()
        for objective, scorer in scorers.items()
        for seed, score in enumerate(agent.episodes.scores(scorer).mean(1))
    ]
    columns = ["agent", "seed", "objective", "score", "window"]
    if windows[-1].validate is None:
        return pd.DataFrame(rows, columns=columns).drop(columns="window")
    for window, period in enumerate(windows):
        paid = rewards_of_zero_actions(period.test, period.test.horizon)
        for objective, scorer in scorers.items():
            score = float(as_aggregator(scorer, period.test.horizon)(paid))
            rows.append(("equal weights", 0, objective, score, window))
    return pd.DataFrame(rows, columns=columns)


def _write_results(
    out: folder.Folder,
    config: TrainConfig,
    agents: dict[tuple[str, int], _Agent],
    table: pd.DataFrame,
    windows: list[Period],
    draw_episodes: Callable[..., Any],
) -> None:
    """Write a training run's scores, learning curves, summary and plots to the folder `out`.

    `agents` is keyed by (name, index in `windows`), and `table` has their scores. Only the last
    window's agents are plotted, and `draw_episodes` draws their test episodes.
    """
    curves = {key: agent.trained.curve for key, agent in agents.items()}
    curve = pd.concat(curves, names=["agent", "window"]).reset_index(["agent", "window"])
    if "window" in table:
        heading = f"Mean score (standard error over {len(windows)} windows), the last in"
    else:
        heading = "Mean score (standard error over seeds) in"
        curve = curve.drop(columns="window")
    notes = [f"{name}: {note}" for (name, _), agent in agents.items() for note in agent.notes]
    lines = [f"{heading} {windows[-1].test!r}\n", crossed(table).to_string(), *notes, ""]
    last = {name: agents[name, len(windows) - 1] for name in config.objectives}
    with out.staged({"config": config.resolved(), "notes": notes}) as draft:
        write_csv(draft / "scores.csv", table)
        write_csv(draft / "curves.csv", curve)
        write_text(draft / "summary.txt", "\n".join(lines))
        trained = {name: agent.trained for name, agent in last.items()}
        pages.panels(draft / "curves.png", trained, learning_curve)
        played = {name: agent.episodes for name, agent in last.items()}
        pages.panels(draft / "trajectories.png", played, draw_episodes, share_axes=True)


def rewards_of_zero_actions(env: Any, length: int) -> Any:
    """Take `length` all-zero actions in `env`, and return the rewards [length].

    Rewards with channels come as a dict of such arrays. In a portfolio, an action of 0 holds equal
    weights. If actions are discrete, the first available one is taken.
    """
    with contextlib.closing(env._pool()) as pool:
        zeros = np.zeros((length, 1, 1, pool.spaces.n_actions), np.float32)
        steps = rounds.open_loop(pool, pool.start(seed_keys(0, 1)[None]), zeros)
    return member(steps.reward, np.s_[:, 0, 0])


def _make_way(out: folder.Folder, config: dict[str, Any]) -> None:
    """Check that a training run may use the folder `out`. If overwriting, delete its checkpoints.

    Raise InputError unless `out` is empty, may be overwritten, or holds a run to resume. A run can
    be resumed if it was interrupted, or if `config`, with its defaults filled in, only extends the
    recorded one, as with more steps or more objectives.
    """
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
        recorded = folder.read_record(result).get("config", {})
        old = _keys_to_match(resolved_again(TrainConfig, recorded))
        first = itertools.islice(config["objectives"].items(), len(old.get("objectives", ())))
        new = _keys_to_match(config | {"objectives": dict(first)})
        if changed := sorted(key for key in old | new if old.get(key) != new.get(key)):
            raise InputError(
                f"{out.path} already exists, from a run that differs in {', '.join(changed)}. Name "
                f"another folder, or pass {folder.OVERWRITE}, which deletes its trained agents."
            )


def _keys_to_match(config: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of a training config that must be unchanged for its run to be resumed.

    They are `train.seeds`, and everything outside `[train]` and `[metrics]`. The learner is not
    among them, since each checkpoint checks its own.
    """
    seeds = {"train.seeds": config.get("train", {}).get("seeds")}
    return {key: x for key, x in config.items() if key not in ("train", "metrics")} | seeds


def crossed(table: pd.DataFrame) -> pd.DataFrame:
    """Pivot a long table of scores to a row for each agent and a column for each objective.

    Each entry is the text "mean (standard error)" over seeds. If `table` has a column `window`, it
    is over the windows, and the seeds of each are averaged first, since they share its days.
    """
    if "window" in table:
        table = table.groupby(["agent", "objective", "window"], sort=False).mean().reset_index()

    def cell(scores: pd.Series) -> str:
        """Format the mean of `scores`, with its standard error in brackets if there are several."""
        return f"{scores.mean():.4g}" + (f" ({scores.sem():.2g})" if len(scores) > 1 else "")

    return table.groupby(["agent", "objective"], sort=False)["score"].agg(cell).unstack(sort=False)


def _episode_painter(
    section: Train, env: Any, rewards: Any, observation_size: int
) -> Callable[..., Any]:
    """Check `train.plot`, and return a function that draws one agent's episodes.

    It draws the two axes of `train.plot`. Without that key it draws the shortest path in a grid,
    and elsewhere the reward, or its first channel, against time. `rewards` is a sample from `env`,
    which shows what channels there are.
    """
    paid = ["reward", "total"]
    if isinstance(rewards, dict):
        paid = [*rewards, *(f"total {name}" for name in rewards)]
    is_given = "plot" in section.model_fields_set
    axes = section.plot if is_given or "reward" in paid else ("time", paid[0])
    for axis in axes:
        known = dict.fromkeys(["time", *paid, *range(observation_size)])
        check_choice("axis in train.plot", axis, known)

    def draw_lines(episodes: learning.Episodes, **options: Any) -> None:
        """Plot the two chosen quantities against each other along each of an agent's `episodes`."""
        trajectories(episodes, *axes, **options)

    def draw_path(episodes: learning.Episodes, **options: Any) -> None:
        """Draw the shortest of an agent's `episodes` as a path on a map of the grid."""
        steps = episodes.demonstrations().to_frame()
        shortest = steps[steps["episode"] == episodes.lengths.argmin()]
        shading = None if isinstance(rewards, dict) else env._expected
        plots.path(env.mdp, shortest, shading, **options)

    in_grid = isinstance(env, learning.MDPSampler) and is_grid(env.mdp)
    return draw_path if in_grid and not is_given else draw_lines
