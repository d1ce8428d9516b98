"""Running a config: fit each case, and write what was found."""

import importlib
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from irlnx import plots
from irlnx.discounts import Discount
from irlnx.errors import InputError
from irlnx.experiments import folder
from irlnx.experiments.build import Study, build_study, fit_options
from irlnx.experiments.config import load, locate, validated
from irlnx.experiments.schema import Config, PathsConfig, SweepConfig
from irlnx.experiments.sweeps import run_sweep
from irlnx.experiments.walks import run_paths
from irlnx.fitting import FitResult, fit
from irlnx.io.files import write_csv, write_text
from irlnx.model import MDP
from irlnx.planning import solve
from irlnx.planning.staging import remembers


def run(
    config: str | Path, out: str | Path, overrides: Iterable[str] = (), *, overwrite: bool = False
) -> dict[str, FitResult] | pd.DataFrame:
    """What `irlnx run` does.

    It returns a table for `[sweep]` or `[paths]`. Otherwise it returns each case's fit by name, or
    a single one under `""`.

    Args:
        config: A TOML file, or the name of a shipped one such as `"quickstart"`.
        out: The folder for the results.
        overrides: Changes to the config, such as `"agent.beta=2"`.
        overwrite: Replace the results that are in `out` already. Without it, a sweep resumes.
    """
    out, trees = Path(out), load(locate(config), overrides)
    kinds: dict[str, Any] = {"sweep": (SweepConfig, run_sweep), "paths": (PathsConfig, run_paths)}
    if any("train" in tree for tree in trees.values()):
        training = importlib.import_module("irlnx.experiments.training")
        kinds["train"] = training.TrainConfig, training.run_training
    for key, (schema, run_kind) in kinds.items():
        if any(key in tree for tree in trees.values()):
            if "" not in trees:
                raise InputError(f"A config with [{key}] has no [cases]. List its agents instead.")
            return run_kind(validated(schema, trees[""]), out, overwrite)
    configs = {name: validated(Config, tree) for name, tree in trees.items()}
    places = {name: re.sub(r"[^\w-]+", "_", name).lower() for name in configs}
    if len(set(places.values())) < len(places):
        raise InputError(f"The cases {list(places)} would share a folder. Rename one.")
    folder.check_unused(out, overwrite)
    studies = {name: build_study(config) for name, config in configs.items()}
    results = {
        name: fit(
            study.mdp, study.demos, study.model, study.agent, **fit_options(configs[name].fit)
        )
        for name, study in studies.items()
    }
    records = [_record(name, configs[name], studies[name], results[name]) for name in configs]
    with folder.staged(out, {"fits": records}) as draft:
        write_text(draft / "summary.txt", _summary(results) + "\n")
        for name, place in places.items():
            _write_tables(draft / place, studies[name], results[name])
            _write_plots(draft / place, studies[name], results[name])
    return results


def _summary(results: dict[str, FitResult]) -> str:
    """Every case's summary, under its name."""
    return "\n\n".join(
        (f"{name}\n{'=' * len(name)}\n" if name else "") + result.summary()
        for name, result in results.items()
    )


def _record(name: str, config: Config, study: Study, result: FitResult) -> dict[str, Any]:
    fields = ("params", "stderr", "log_likelihood", "converged", "notes", "steps", "n_decisions")
    return (
        {"case": name}
        | {field: getattr(result, field) for field in fields}
        | {"truth": study.truth and study.truth.params}
        | {"config": config.model_dump(mode="json", exclude_none=True)}
    )


def _write_tables(place: Path, study: Study, result: FitResult) -> None:
    estimates, rewards = result.table.reset_index(), {"reward": result.reward}
    if study.truth is not None:
        estimates["truth"] = [study.truth.params.get(name) for name in result.table.index]
        rewards["truth"] = study.truth.reward
        write_csv(place / "decisions.csv", study.demos.to_frame())
    solution = solve(study.mdp, result.reward, result.agent, steps=study.demos._steps)
    write_csv(place / "estimates.csv", estimates)
    write_csv(place / "reward.csv", _by_pair(study.mdp, **rewards))
    choices = _by_pair(study.mdp, q=solution.q, probability=solution.policy)
    # An agent that remembers has other policies later on, one for each past.
    write_csv(place / "policy.csv", choices.assign(time=0) if remembers(result.agent) else choices)


def _by_pair(mdp: MDP, **arrays: Any) -> pd.DataFrame:
    """Arrays [(T,) S, A] as columns, with a row for each available action."""
    shape = np.shape(next(iter(arrays.values())))
    *time, state, action = at = np.nonzero(np.broadcast_to(mdp.available, shape))
    labels = {"time": time[0]} if time else {}
    labels |= {"state": mdp.states[state], "action": mdp.actions[action]}
    return pd.DataFrame(labels | {name: np.asarray(array)[at] for name, array in arrays.items()})


def _write_plots(place: Path, study: Study, result: FitResult) -> None:
    truth = study.truth
    pictures: dict[str, tuple[Callable[..., Any], Any]] = {
        "estimates": (plots.weights, truth and truth.params),
        "reward": (plots.reward, truth and truth.reward),
        "discount": (plots.discount, truth and truth.agent.discount),
        "choices": (plots.choices, study.demos),
    }
    if not isinstance(result.agent.discount, Discount):
        del pictures["discount"]
    if remembers(result.agent):
        del pictures["choices"]
    for name, (draw, against) in pictures.items():
        figure = Figure(figsize=(6, 4.2), layout="constrained")
        draw(result, against, ax=figure.subplots())
        figure.savefig(place / f"{name}.png", dpi=130)
