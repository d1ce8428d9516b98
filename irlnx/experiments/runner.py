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
from irlnx.experiments.build import BuiltStudy, build_study
from irlnx.experiments.config import Tree, load, locate, paths_in, validated
from irlnx.experiments.schema import Config, PathsConfig, SweepConfig
from irlnx.experiments.sweeps import run_sweep
from irlnx.experiments.walks import run_paths
from irlnx.io.files import write_text
from irlnx.results.result import FitResult


def run(
    config: str | Path, out: str | Path, overrides: Iterable[str] = (), *, overwrite: bool = False
) -> dict[str, FitResult] | pd.DataFrame:
    """Do what a config describes and write the results to a folder, as `irlnx run` does.

    Args:
        config: A TOML file, or the name of a shipped one such as `"quickstart"`.
        out: The folder for the results.
        overrides: Changes to the config, such as `"agent.beta=2"`.
        overwrite: Replace what irlnx wrote in `out` before. Without it, a sweep or a
            training run resumes.

    Returns:
        A table, for a config with `[sweep]`, `[paths]` or `[train]`. For any other, the fits by
        name. A case's pooled fit has the case's name, its populations are `"case/name"` and its
        posterior `"case/posterior"`. With no cases those are `""`, `"name"` and `"posterior"`.

    >>> run("quickstart", "results/quickstart", ["simulate.episodes=500"])  # doctest: +SKIP
    """
    check_type("config", config, str | os.PathLike, "a TOML file's path, or a shipped one's name")
    check_type("out", out, str | os.PathLike, "a folder's path")
    if isinstance(overrides, str | Mapping):
        raise InputError("overrides must be a list of texts, as in ['agent.beta=2'].")
    path = locate(config)
    trees = load(path, overrides)
    with contextlib.ExitStack() as stack:
        # Under jax.distributed every process takes part, and only the first one's files are kept.
        if jax.process_index() != 0:
            out = stack.enter_context(tempfile.TemporaryDirectory())
        inputs = [path, *paths_in(trees)]
        return _run(trees, stack.enter_context(folder.locked(Path(out), overwrite, inputs)))


def _run(trees: dict[str, Tree], out: folder.Folder) -> dict[str, FitResult] | pd.DataFrame:
    """Validate and run a config, and write its results to `out`.

    `trees` has the parsed TOML of each of the config's cases, by name. A config with `[sweep]`,
    `[paths]` or `[train]` returns a table. Any other is fitted, and returns its fits by name.
    """
    tables = {key for tree in trees.values() for key in tree}
    kind = next((key for key in ("sweep", "paths", "train") if key in tables), None)
    if kind is None:
        return _run_fits({name: validated(Config, tree) for name, tree in trees.items()}, out)
    if "" not in trees:
        raise InputError(f"A config with [{kind}] has no [cases]. List its agents instead.")
    if kind == "sweep":
        return run_sweep(validated(SweepConfig, trees[""]), out)
    if kind == "paths":
        return run_paths(validated(PathsConfig, trees[""]), out)
    from irlnx.experiments.training import TrainConfig, run_training  # It loads Flax and optax.

    return run_training(validated(TrainConfig, trees[""]), out)


def _run_fits(configs: dict[str, Config], out: folder.Folder) -> dict[str, FitResult]:
    """Fit each case, write its results to a folder of its own, and return the fits by name."""
    places = {name: re.sub(r"[^\w-]+", "_", name).lower() for name in configs}
    if len(set(places.values())) < len(places):
        raise InputError(f"The cases {list(places)} would share a folder. Rename one.")
    out.check_unused()
    studies = {name: build_study(config) for name, config in configs.items()}
    analyses = {name: analyse(configs[name], study) for name, study in studies.items()}
    records = [_record(name, configs[name], studies[name], analyses[name]) for name in configs]
    summaries = [_summary(name, studies[name], analyses[name]) for name in configs]
    with out.staged({"fits": records}) as draft:
        write_text(draft / "summary.txt", "\n\n".join(summaries) + "\n")
        for name, place in places.items():
            outputs.write_tables(draft / place, analyses[name], studies[name])
            outputs.write_report(draft / place, analyses[name], studies[name], configs[name])
    fits = {name: found.result for name, found in analyses.items()}
    for case, found in analyses.items():
        fits |= {f"{case}/{name}".removeprefix("/"): x for name, x in found.further_fits.items()}
    return fits


def _summary(case: str, study: BuiltStudy, found: Analysis) -> str:
    """Return one case's part of `summary.txt`, under the case's name if it has one."""
    lines = [case, "=" * len(case)] if case else []
    if skipped := getattr(study.world.source, "unanswered", 0):
        lines.append(f"Unanswered      {skipped:,} trials, which were skipped")
    return "\n".join([*lines, found.summary()])


def _fit_record(fit: Any, *more: str) -> dict[str, Any]:
    """Return a fit's `params`, `stderr`, `converged`, `notes` and `more` attributes, by name.

    A network's weights are left out, since the saved fit has them.
    """
    record = {
        name: getattr(fit, name) for name in ("params", "stderr", *more, "converged", "notes")
    }
    for name in ("params", "stderr"):
        record[name] = {k: x for k, x in record[name].items() if jax.tree_util.all_leaves([x])}
    return record


def _record(case: str, config: Config, study: BuiltStudy, found: Analysis) -> dict[str, Any]:
    """Return the dict that `result.json` holds for the config's case of this name.

    It has the estimates, intervals and convergence of the fits in `found`, the true parameters if
    the data were simulated, and the config with its defaults filled in.
    """
    return {
        "case": case,
        **_fit_record(found.result, "log_likelihood"),
        "steps": found.result.steps,
        "n_decisions": found.result.n_decisions,
        "intervals": None if found.intervals is None else found.intervals.to_dict("index"),
        "comparison": found.comparison and found.comparison.table.to_dict("index"),
        "populations": {k: _fit_record(x, "log_likelihood") for k, x in found.populations.items()},
        "posterior": found.posterior and _fit_record(found.posterior),
        "truth": study.truth and study.truth.params,
        "config": config.resolved(),
    }
