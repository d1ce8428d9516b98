"""Running a sweep, a batch of cells at a time, so that a killed run can go on where it stopped."""

import hashlib
import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from irlnx import memory
from irlnx.errors import InputError, check_choice
from irlnx.estimation.optimise.devices import from_first_host
from irlnx.experiments import folder, measures, report
from irlnx.experiments.cells import Cell, Experiment, Row
from irlnx.experiments.config import naming_keys, resolved_again
from irlnx.experiments.schema import SweepConfig
from irlnx.io.files import plain, write_csv, write_json, write_text
from irlnx.progress import Progress

KEYS = ("world", "true_agent", "assumed_agent", "episodes", "seed")
MAX_CELLS = 10**7
_BYTES_PER_CELL = 2000
_BATCH_FILES = "[0-9]" * 5 + ".json"
_STATUS = ("failed", "converged", "cause", "steps", "decisions")
_FITS = ("log_likelihood", "held_out", "held_out_truth")


def run_sweep(config: SweepConfig, out: folder.Folder) -> pd.DataFrame:
    """Run a sweep, a grid of fits to simulated data, and return a table with a row for each fit.

    Fits that an earlier run saved in `out` are not repeated. The table, a summary and an HTML
    report are written there.
    """
    cells = list(_cells(config))
    with naming_keys("sweep", config.sweep):
        experiment = Experiment(config)
    columns = _columns(experiment)
    for plot in config.plots:
        for name in (plot.x, *np.atleast_1d(plot.y).tolist(), plot.by or plot.x):
            check_choice("column in plots", name, columns)
    _claim(out, config, _fingerprint(experiment))
    done = _fit_remaining(experiment, cells, out.path / "cells")
    table = pd.DataFrame([done[cell] for cell in cells], columns=columns)
    table["episodes"] = [np.inf if x == "infinite" else x for x in table["episodes"]]
    table = table.astype(dict.fromkeys(["episodes", *columns[columns.index("steps") :]], float))
    counts = {"cells": len(table), "failed": table.failed.sum(), "converged": table.converged.sum()}
    with out.staged({"sweep": counts, "config": config.resolved()}) as draft:
        write_csv(draft / "cells.csv", table)
        write_text(draft / "summary.txt", report.summary(table) + "\n")
        if (picked := report.confusion(table)) is not None:
            write_csv(draft / "confusion.csv", picked.reset_index())
        report.write(draft, config, table)
    return table


def _fit_remaining(experiment: Experiment, cells: list[Cell], batches: Path) -> dict[Cell, Row]:
    """Run those of a sweep's fits, `cells`, that are not saved yet, and return a row for each fit.

    Saved rows are read from the JSON files in the folder `batches`, and each new batch is written
    there. A fit that failed is not saved, so the next run tries it again.
    """
    paths = sorted(batches.glob(_BATCH_FILES))
    rows = from_first_host([row for path in paths for row in folder.read_record(path)["cells"]])
    # A cell may have failed only for want of memory or disk, so each run tries it again.
    done = {_cell_of(row): row for row in rows if not row["failed"]}
    free = (path for n in itertools.count() if not (path := batches / f"{n:05}.json").exists())
    with jax.enable_x64(experiment.dtype == np.float64), Progress() as progress:
        for batch in _batches(experiment, [cell for cell in cells if cell not in done]):
            status = f"{len(done):,} of {len(cells):,} cells done."
            found = _attempt(experiment, batch, progress, status, len(done) / len(cells))
            found = plain([cell._asdict() | row for cell, row in zip(batch, found, strict=True)])
            if fitted := [row for row in found if not row["failed"]]:
                record = {"format_version": folder.FORMAT_VERSION, "cells": fitted}
                write_json(next(free), record, None)
            done |= {_cell_of(row): row for row in found}
    return done


def _cells(config: SweepConfig) -> Iterator[Cell]:
    """Return an iterator over a sweep's fits: each combination of agents, world, size and seed.

    Under `sweep.matched`, a true agent is paired only with the assumed agent of the same name.
    Raise InputError if there are too many fits.
    """
    sweep = config.sweep
    if sweep.matched and config.true_agents.keys() != config.assumed_agents.keys():
        raise InputError("sweep.matched pairs agents by name; give both kinds the same names.")
    axes = config.assumed_agents, config.worlds, config.true_agents, dict.fromkeys(sweep.episodes)
    pairs = dict.fromkeys(sweep.pairs or [0])
    count = math.prod(len(axis) for axis in axes) * sweep.seeds * len(pairs)
    if sweep.matched:
        count //= len(config.assumed_agents)
    if count > MAX_CELLS:
        raise InputError(
            f"The sweep has {count:,} cells, and the limit is {MAX_CELLS:,}. Lower sweep.seeds, or "
            "split it into several, each with its own seed."
        )
    memory.require(_BYTES_PER_CELL * count, f"{count:,} cells", "Lower sweep.seeds.", host=True)
    cells = itertools.starmap(Cell, itertools.product(*axes, range(sweep.seeds), pairs))
    return (cell for cell in cells if not sweep.matched or cell.assumed_agent == cell.true_agent)


def _cell_of(row: Row) -> Cell:
    """Return the key of the sweep's fit that gave `row`: its agents, world, size and seed."""
    return Cell(*(row[name] for name in Cell._fields if name in row))


def _columns(experiment: Experiment) -> list[str]:
    """Return the column names of a sweep's table of results, in order.

    They are each fit's settings, status and log-likelihoods, the measures that the config asks for,
    and the fitted and true value of each scalar parameter.
    """
    scalars = [
        name
        for unknowns in experiment.unknowns.values()
        for name, unknown in unknowns.items()
        if np.ndim(unknown.start) == 0
    ]
    measured = (
        name for measure in experiment.config.sweep.measures for name in measures.COLUMNS[measure]
    )
    estimates = (f"{side}_{name}" for name in scalars for side in ("fit", "true"))
    keys = KEYS if experiment.config.sweep.pairs is None else (*KEYS, "pairs")
    return list(dict.fromkeys([*keys, *_STATUS, *_FITS, *measured, *estimates]))


def _batches(experiment: Experiment, cells: list[Cell]) -> Iterator[list[Cell]]:
    """Divide a sweep's fits, `cells`, into lists that can each be optimised as one batch.

    The likelihoods in a list have the same array shapes, and there are at most `sweep.batch`.
    """
    groups: dict[Any, list[Cell]] = {}
    for _, alike in itertools.groupby(cells, lambda cell: experiment.located(cell)[:2]):
        members = list(alike)
        try:
            shape = experiment.shape(members[0])
        except InputError:  # Running them will record the cause.
            shape = members[0]
        groups.setdefault(shape, []).extend(members)
    size = experiment.config.sweep.batch
    return (group[i : i + size] for group in groups.values() for i in range(0, len(group), size))


def _attempt(
    experiment: Experiment, cells: Sequence[Cell], progress: Progress, status: str, done: float
) -> list[Row]:
    """Run a batch of a sweep's fits, and return a row of results for each, even if some fail.

    If the batch raises, its halves are run separately until the failing fit is alone. Its row then
    has `failed` set, and the error as its `cause`. `progress` shows the text `status`, and `done`,
    the share of the sweep that is finished.
    """
    try:
        rows = experiment.run(cells, lambda text, _=None: progress(f"{status} {text}", done))
        return [{"failed": False} | row for row in rows]
    except Exception as error:
        if len(cells) == 1:
            return [
                {"failed": True, "converged": False, "cause": f"{type(error).__name__}: {error}"}
            ]
    halves = cells[: len(cells) // 2], cells[len(cells) // 2 :]
    return [row for half in halves for row in _attempt(experiment, half, progress, status, done)]


def _fingerprint(experiment: Experiment) -> str:
    """Return a digest of the worlds, features and rewards, to tell if their files have changed."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves((experiment.mdps, experiment.models, experiment.rewards)):
        digest.update(np.asarray(leaf).tobytes())
    return digest.hexdigest()


def _claim(out: folder.Folder, config: SweepConfig, fingerprint: str) -> None:
    """Prepare the folder `out` for a sweep: either to resume it, or to start it afresh.

    It resumes if `sweep.json` there records the same `config` and `fingerprint` of the inputs, and
    overwriting is off. To start afresh, saved fits are deleted and a new `sweep.json` is written.
    Raise InputError if `out` holds anything else and may not be overwritten.
    """
    path = out.path / "sweep.json"
    identity = plain(folder.header() | {"config": config.resolved(), "inputs": fingerprint})
    saved = folder.read_record(path) if path.exists() else None
    out.check_replaceable()
    if saved is not None and not out.overwrite:
        saved["config"] = plain(resolved_again(SweepConfig, saved.get("config")))
        if changed := [key for key in ("config", "inputs") if saved.get(key) != identity[key]]:
            raise InputError(
                f"{out.path} holds a sweep with other {changed[0]}, so it cannot be resumed. Name "
                f"another folder, or pass {folder.OVERWRITE}."
            )
        if saved.get("versions") != identity["versions"]:
            warnings.warn(
                f"{out.path} was begun with {saved.get('versions')}. Its saved cells are kept, and "
                f"the rest are fitted with {identity['versions']}. To fit all anew, pass "
                f"{folder.OVERWRITE}.",
                stacklevel=2,
            )
        return
    out.check_unused()
    stale = list((out.path / "cells").glob(_BATCH_FILES))
    if saved is None:  # With no sweep.json, each file must show that it is irlnx's.
        for batch in stale:
            folder.read_record(batch)
    for batch in stale:
        batch.unlink()
    write_json(path, identity)
