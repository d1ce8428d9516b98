"""Running a config: fit each case, and write what was found."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import pandas as pd

from irlnx.errors import InputError, check_type
from irlnx.experiments import folder, outputs
from irlnx.experiments.analysis import Analysis, analyse
from irlnx.experiments.build import Study, build_study
from irlnx.experiments.config import Tree, load, locate, paths_in, validated
from irlnx.experiments.schema import Config, PathsConfig, SweepConfig
from irlnx.experiments.sweeps import run_sweep
from irlnx.experiments.train_schema import TrainConfig
from irlnx.experiments.walks import run_paths
from irlnx.fitting import FitResult
from irlnx.io.files import write_csv, write_text


def run(
    config: str | Path, out: str | Path, overrides: Iterable[str] = (), *, overwrite: bool = False
) -> dict[str, FitResult] | pd.DataFrame:
    """What `irlnx run` does.

    It returns a table for `[sweep]`, `[paths]` or `[train]`. Otherwise it returns each case's fit
    by name, or a single one under `""`; and each population's under `"case/name"` or `"name"`.

    Args:
        config: A TOML file, or the name of a shipped one such as `"quickstart"`.
        out: The folder for the results.
        overrides: Changes to the config, such as `"agent.beta=2"`.
        overwrite: Replace what irlnx wrote in `out` before. Without it, a sweep or a
            training run resumes.
    """
    check_type("config", config, str | os.PathLike, "a TOML file's path, or a shipped one's name")
    check_type("out", out, str | os.PathLike, "a folder's path")
    if isinstance(overrides, str | Mapping):
        raise InputError("overrides must be a list of texts, as in ['agent.beta=2'].")
    trees = load(path := locate(config), overrides)
    with contextlib.ExitStack() as stack:
        # Under jax.distributed every process takes part, and only the first one's files are kept.
        if jax.process_index() != 0:
            out = stack.enter_context(tempfile.TemporaryDirectory())
        inputs = [path, *paths_in(trees)]
        return _run(trees, stack.enter_context(folder.locked(Path(out), overwrite, inputs)))


def _run(trees: dict[str, Tree], out: folder.Folder) -> dict[str, FitResult] | pd.DataFrame:
    kinds: dict[str, Any] = {
        "sweep": (SweepConfig, run_sweep),
        "paths": (PathsConfig, run_paths),
        "train": (TrainConfig, _run_training),
    }
    for key, (schema, run_kind) in kinds.items():
        if any(key in tree for tree in trees.values()):
            if "" not in trees:
                raise InputError(f"A config with [{key}] has no [cases]. List its agents instead.")
            return run_kind(validated(schema, trees[""]), out)
    configs = {name: validated(Config, tree) for name, tree in trees.items()}
    places = {name: re.sub(r"[^\w-]+", "_", name).lower() for name in configs}
    if len(set(places.values())) < len(places):
        raise InputError(f"The cases {list(places)} would share a folder. Rename one.")
    out.check_unused()
    studies = {name: build_study(config) for name, config in configs.items()}
    analyses = {name: analyse(configs[name], study) for name, study in studies.items()}
    records = [_record(name, configs[name], studies[name], analyses[name]) for name in configs]
    with out.staged({"fits": records}) as draft:
        write_text(draft / "summary.txt", _summary(analyses, studies) + "\n")
        for name, place in places.items():
            outputs.write_tables(draft / place, analyses[name], studies[name].truth)
            outputs.write_report(draft / place, analyses[name], studies[name], configs[name])
            if studies[name].unseen is not None:
                write_csv(draft / place / "unseen.csv", studies[name].unseen)
    fits: dict[str, Any] = {name: found.result for name, found in analyses.items()}
    for case, found in analyses.items():
        fits |= {f"{case}/{name}".removeprefix("/"): x for name, x in found.populations.items()}
    return fits


def _run_training(config: TrainConfig, out: folder.Folder) -> pd.DataFrame:
    from irlnx.experiments.training import run_training  # It loads Flax and optax.

    return run_training(config, out)


def _summary(analyses: dict[str, Analysis], studies: dict[str, Study]) -> str:
    """Every case's summary, under its name."""
    parts = []
    for name, found in analyses.items():
        skipped = getattr(studies[name].world, "unanswered", 0)
        heading = f"{name}\n{'=' * len(name)}\n" * bool(name)
        heading += f"Unanswered      {skipped:,} trials, which were skipped\n" * bool(skipped)
        parts.append(heading + found.summary())
    return "\n\n".join(parts)


def _fields_of(fit: Any, fields: Iterable[str]) -> dict[str, Any]:
    """These of its attributes, without a network's weights, which are in the saved fit."""
    found = {name: getattr(fit, name) for name in fields}
    for name in ("params", "stderr"):
        found[name] = {k: x for k, x in found[name].items() if jax.tree_util.all_leaves([x])}
    return found


def _record(name: str, config: Config, study: Study, found: Analysis) -> dict[str, Any]:
    fields = ("params", "stderr", "log_likelihood", "converged", "notes", "steps", "n_decisions")
    return (
        {"case": name}
        | _fields_of(found.result, fields)
        | {"intervals": None if found.intervals is None else found.intervals.to_dict("index")}
        | {"comparison": found.comparison and found.comparison.table.to_dict("index")}
        | {"populations": {k: _fields_of(fit, fields[:5]) for k, fit in found.populations.items()}}
        | {"truth": study.truth and study.truth.params}
        | {"config": config.model_dump(mode="json", exclude_none=True)}
    )
