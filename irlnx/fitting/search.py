"""Maximising one model's likelihood for many sets of counts, from many starts, as one batch."""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from irlnx.fitting import uncertainty
from irlnx.fitting.descent import Report, minimise
from irlnx.fitting.inputs import Inputs
from irlnx.fitting.problem import Problem
from irlnx.fitting.report import Finding, conclude
from irlnx.fitting.space import Space
from irlnx.fitting.steps import Descent
from irlnx.pytree import cast, member

_HELD = 2**25
"""Counts that are held at once. More members than that are fitted in turns."""

_CURVED = 2**18
"""Entries of Jacobians that are computed at once, over the members of a batch."""

_natural = jax.jit(jax.vmap(Space.natural))


class Optimum(NamedTuple):
    """The best of a member's starts, and the gap in log-likelihood from it to each of them."""

    natural: np.ndarray
    descent: Descent
    gaps: np.ndarray


def maximise(
    inputs: Inputs, problems: Sequence[Problem], starts: np.ndarray, report: Report
) -> list[Optimum]:
    """Each problem's optimum, from its row of `starts` and from the restarts around that."""
    rng, tries = np.random.default_rng(inputs.seed), inputs.restarts + 1
    noise = np.pad(rng.normal(size=(inputs.restarts, starts.shape[1])), ((1, 0), (0, 0)))
    starts = (starts[:, None] + noise).reshape(-1, starts.shape[1]).astype(inputs.dtype)
    with inputs.precision():
        everyone = [problem for problem in problems for _ in range(tries)]
        descent = minimise(everyone, starts, inputs.settings, report)
        losses = np.nan_to_num(descent.loss.reshape(-1, tries), nan=np.inf)
        best = member(descent, losses.argmin(1) + tries * np.arange(len(problems)))
        spaces = jax.tree.map(lambda *x: np.stack(x), *(problem.space for problem in problems))
        natural = np.asarray(_natural(spaces, best.free), inputs.dtype)
    with np.errstate(invalid="ignore"):
        gaps = losses - losses.min(1, keepdims=True)
    return [
        Optimum(natural[i], member(best, i), gaps[i] * problem.counts.sum())
        for i, problem in enumerate(problems)
    ]


def in_turns(inputs: Inputs, counts: Callable[[slice], Any], size: int) -> Iterator[list[Problem]]:
    """The problems of `size` members, a few at a time. `counts` gives their rows."""
    step = max(_HELD // (inputs.problem.counts.size * (inputs.restarts + 1)), 1)
    for first in range(0, size, step):
        rows = counts(slice(first, min(first + step, size))).astype(inputs.dtype)
        yield [inputs.problem._with(counts=row) for row in rows]


def findings(
    inputs: Inputs,
    problems: Sequence[Problem],
    report: Report,
    clusters: Sequence[sparse.csr_array] | None = None,
    start: np.ndarray | None = None,
) -> list[Finding]:
    """What `fit` finds for each problem. `clusters` are the tallies that make up its counts."""
    problem, kind = inputs.problem, inputs.covariance
    starts = np.tile(
        problem.space.free(problem.space.start if start is None else start), (len(problems), 1)
    )
    curves: Any = [None] * len(problems)
    if kind is None or not uncertainty.affordable(problem):
        optima = maximise(inputs, problems, starts, report)
    else:
        work = max(_CURVED // (problem.counts.size * starts.shape[1]), 1)
        size = 1 if problem.heavy else min(4 ** int(np.log2(min(work, len(problems))) // 2), 64)
        counts = np.stack([problem.counts for problem in problems])
        with inputs.precision(), ThreadPoolExecutor(1) as pool:
            # The curvature compiles on another core while the optimiser does its work.
            shared = cast(problem._with(counts=None), inputs.dtype)
            example = counts[:size], starts[:size].astype(inputs.dtype)
            compiling = pool.submit(_curvatures.lower(shared, *example, kind).compile)
            optima = maximise(inputs, problems, starts, report)
            natural = np.stack([optimum.natural for optimum in optima])
            for first in range(0, len(problems), size):
                at = np.resize(np.arange(first, min(first + size, len(problems))), size)
                found = jax.device_get(compiling.result()(shared, counts[at], natural[at]))
                for i, place in enumerate(at):
                    curves[place] = member(found, i)
    members = zip(problems, optima, curves, clusters or [None] * len(problems), strict=False)
    return [conclude(inputs, problem, *optimum, *rest) for problem, optimum, *rest in members]


@functools.partial(jax.jit, static_argnames="kind")
def _curvatures(problem: Problem, counts: Any, natural: Any, kind: str) -> uncertainty.Curvature:
    def one(counts: Any, natural: Any) -> uncertainty.Curvature:
        return uncertainty.curvature(problem._with(counts=counts), natural, kind)

    if len(counts) == 1:
        return member(one(counts[0], natural[0]), None)
    return jax.vmap(one)(counts, natural)
