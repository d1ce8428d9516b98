"""Maximum-likelihood estimation: maximise each objective, then compute its standard errors."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from irlnx import compiling
from irlnx.estimation.clusters import Clusters
from irlnx.estimation.diagnosis import NOT_IDENTIFIED, Diagnosis, Estimate
from irlnx.estimation.dynamics import FirstStage
from irlnx.estimation.fitted import Fitted
from irlnx.estimation.nuisance import between_clusters, efficient
from irlnx.estimation.optimise import placement
from irlnx.estimation.optimise.early_stopping import holding_out
from irlnx.estimation.optimise.multistart import Optima, minimise
from irlnx.estimation.reliability import allowing_for_bias
from irlnx.likelihood.curvature import Curvature
from irlnx.likelihood.objective import Objective
from irlnx.likelihood.options import Settings
from irlnx.likelihood.specification import Specification
from irlnx.progress import Report
from irlnx.pytree import cast, members_of

_HELD = 2**25
"""The most counts to hold in memory at once. A batch of fits with more is run in groups."""


_MAX_PARAMETERS = 2000
_MAX_JACOBIAN = 10**8
"""The most parameters, and entries in the Jacobian of log p, for which curvature is computed."""

_NEWTON_STEPS = 4
"""How often a fit that stopped short of its optimum is resumed."""

_JACOBIANS_AT_ONCE = 2**18
"""The most entries of Jacobians that are computed at once, over all the fits of a batch."""


def estimate_pooled(
    spec: Specification,
    report: Report,
    objectives: Sequence[Objective] | None = None,
    clusters: Sequence[Clusters | None] | None = None,
) -> list[Estimate]:
    """Fit a model whose parameters all subjects share, and return an estimate for each objective.

    If the reward is flexible enough to explain any policy, the agent's learnt parameters, other
    than its lapse rate, are marked as not identified.

    Args:
        spec: The model, the data and the settings.
        report: Takes reports of progress.
        objectives: Versions of `spec.objective` with other counts, such as one for each subject. By
            default there is one fit, to `spec`'s own data.
        clusters: The independent units of each of the `objectives`, if those are given.
    """
    if objectives is None:
        objectives, clusters = [spec.objective], [spec.clusters()]
        if spec.settings.held_out:
            objectives = [holding_out(spec.objective, spec.units.counts("episode"), spec.settings)]
    found = estimate(objectives, spec.settings, report, clusters, first_stage=FirstStage.of(spec))
    if not spec.has_free_reward:
        return found
    traded = np.zeros(spec.layout.size, bool)
    for key, name in spec.learnt(spec.conditions[0]).items():
        traded[spec.layout.positions[key]] = name != "lapse"
    return [x.marked(traded, NOT_IDENTIFIED) for x in found]


def estimate(
    objectives: Sequence[Objective],
    settings: Settings,
    report: Report,
    clusters: Sequence[Clusters | None] | None = None,
    start: np.ndarray | None = None,
    first_stage: FirstStage | None = None,
) -> list[Estimate]:
    """Maximise each objective, and return the estimates with their standard errors and statuses.

    Args:
        objectives: One model, with other data in each.
        settings: How to search, and which errors to compute.
        report: Takes reports of progress.
        clusters: For each objective, the subjects or episodes by which to cluster its errors, or
            None if its decisions are independent.
        start: The parameters to start from, in place of the parameter space's own start.
        first_stage: The worlds, if the errors are to allow for their dynamics being estimated.
    """
    space = objectives[0].space
    starts = np.tile(
        space.unconstrain(space.start if start is None else start), (len(objectives), 1)
    )
    affordable = space.size <= min(_MAX_PARAMETERS, _MAX_JACOBIAN / objectives[0].counts.size)
    by_cluster = list(clusters or [None] * len(objectives))
    with settings.precision(), ThreadPoolExecutor(1) as thread:
        wanted = settings.covariance is not None and affordable and not space.nuisance
        scores = any(x is not None for x in by_cluster)
        curvatures = _compile_curvatures(objectives, settings, scores, thread) if wanted else None

        def diagnoses(at: Sequence[int], optima: Sequence[Optima]) -> list[Diagnosis]:
            """Compute the curvature at the optima of the objectives `at`, and check each."""
            params = space.constrain(np.stack([x.best.position for x in optima]))
            curves = curvatures(np.array(at), params) if curvatures else [None] * len(at)
            return [
                Diagnosis(settings, objectives[i], found, curve, by_cluster[i])
                for i, found, curve in zip(at, optima, curves, strict=True)
            ]

        found = diagnoses(range(len(objectives)), maximise(objectives, starts, settings, report))
        for _ in range(_NEWTON_STEPS):
            better = _after_newton_step(found, settings, report)
            if not better:
                break
            for i, new in zip(better, diagnoses(list(better), list(better.values())), strict=True):
                found[i] = new
        return [concluded(diagnosis, first_stage) for diagnosis in found]


def concluded(diagnosis: Diagnosis, first_stage: FirstStage | None) -> Estimate:
    """Return the final `Estimate` of a diagnosed fit, with two adjustments to its standard errors.

    If the model has nuisance parameters, such as a network's weights, the other parameters' errors
    come from their efficient scores. If `first_stage` gives worlds whose dynamics were estimated,
    the variance and any bias from that estimation are added.
    """
    found, objective, space = diagnosis.estimate(), diagnosis.objective, diagnosis.space
    influence = diagnosis.uncertainty and diagnosis.uncertainty.influence
    if space.nuisance and diagnosis.settings.covariance is not None and found.converged:
        free = space.estimated & ~diagnosis.at_bound
        found = found._replace(has_error=space.has_error)
        if (free & space.has_error).any():
            covariance, influence = efficient(objective, found.params, free)
            found = found._replace(covariance=covariance)
            found.status[np.isfinite(found.stderr) & (found.status == "unchecked")] = "ok"
            found.status[np.isinf(found.stderr)] = NOT_IDENTIFIED
            if diagnosis.clusters is not None:
                found = between_clusters(found, objective, influence, diagnosis.clusters)
    known = np.flatnonzero((np.isfinite(found.stderr) & space.estimated)[found.covered])
    if first_stage is None or influence is None or found.covariance is None or not known.size:
        return found
    covariance = found.covariance.copy()
    influence = np.nan_to_num(influence)
    slopes = first_stage.slopes(objective, found.params, influence)
    added = sum((world._variance(x) for world, x in slopes), np.zeros_like(covariance))
    covariance[np.ix_(known, known)] += added[np.ix_(known, known)]
    wider = found._replace(covariance=covariance)
    with np.errstate(invalid="ignore"):
        inflation = wider.stderr / found.stderr
    # An entry with no standard error, such as one at a bound, is taken to suffer as the worst does.
    inflation[~np.isfinite(inflation)] = np.max(inflation[np.isfinite(inflation)], initial=1)
    fitted = Fitted(objective, diagnosis.settings, wider._replace(inflation=inflation))
    return allowing_for_bias(fitted, first_stage.worlds, slopes, influence)


def maximise(
    objectives: Sequence[Objective], starts: np.ndarray, settings: Settings, report: Report
) -> list[Optima]:
    """Search for the maximum of each objective, and return the optima found for each.

    `starts` [N, P] has a starting point for each objective, in unconstrained coordinates.
    """
    found = minimise(objectives, starts, settings, report)
    return members_of(found)


def _after_newton_step(
    found: Sequence[Diagnosis], settings: Settings, report: Report
) -> dict[int, Optima]:
    """Resume, after one Newton step, each of the fits `found` that stopped short of its optimum.

    L-BFGS can stop short where features are nearly collinear. Return the new optima of the fits
    that improved, by their position in `found`.
    """
    starts = {i: x.newton_start for i, x in enumerate(found) if x.newton_start is not None}
    if not starts:
        return {}
    objectives = [found[i].objective for i in starts]
    once = settings._replace(restarts=0, search=False)
    again = maximise(objectives, np.array(list(starts.values())), once, report)
    return {
        i: found[i].optima._replace(best=new.best)
        for i, new in zip(starts, again, strict=True)
        if new.best.loss < found[i].optima.best.loss
    }


def in_groups(
    objective: Objective, settings: Settings, counts: Callable[[slice], Any], size: int
) -> Iterator[list[Objective]]:
    """Yield `size` copies of `objective` with other counts, in lists small enough to fit in memory.

    `counts` takes a slice of `range(size)`, and returns a row of counts for each copy in it.
    """
    step = max(_HELD // (objective.counts.size * (settings.restarts + 1)), 1)
    for first in range(0, size, step):
        rows = counts(slice(first, min(first + step, size))).astype(settings.dtype)
        yield [objective.with_counts(row) for row in rows]


def _compile_curvatures(
    objectives: Sequence[Objective], settings: Settings, scores: bool, thread: ThreadPoolExecutor
) -> Callable[[np.ndarray, np.ndarray], list[Curvature]]:
    """Start compiling the objectives' `Curvature` on `thread`, and return a function that runs it.

    The function takes the indices [n] of some `objectives` and their parameters [n, P]. It waits
    for the compiler, and returns a `Curvature` for each. If `scores` is true they include each
    outcome's score, which clustered errors need.
    """
    first, count, dtype = objectives[0], len(objectives), settings.dtype
    most = max(_JACOBIANS_AT_ONCE // (first.counts.size * first.space.size), 1)
    width = 1
    if first.hints.gains_from_batching:  # A power of four, so that like batches share a program.
        width = min(4 ** int(np.log2(min(most, count)) // 2), 64)
    columns, differs = placement.leaves_of(objectives)
    is_reused = count > width  # Only then is it quicker to put shared arrays on the device first.
    held = [
        x if varies else cast(x[0], dtype, place=is_reused)
        for x, varies in zip(columns, differs, strict=True)
    ]

    def leaves(at: np.ndarray, params: np.ndarray) -> list[Any]:
        """Return the compiled program's arguments for the objectives numbered `at`."""

        def stacked(column: Any) -> Any:
            """Return one leaf's values for the objectives `at`, stacked unless the width is 1."""
            leaf = column[at[0]] if width == 1 else np.stack([column[i] for i in at])
            return cast(leaf, dtype, place=False)

        own = (stacked(x) if varies else x for x, varies in zip(held, differs, strict=True))
        return [*own, params.astype(dtype)]

    example = leaves(np.zeros(width, int), np.zeros((width, first.space.size)))
    program: Any = compiling.program(
        _curvatures,
        jax.tree.structure((first.sized(width), 0)),
        example,
        first.hints.work * width,
        batched=None if width == 1 else differs,
        hessian=settings.covariance != "opg",
        scores=scores,
    )
    compiled = thread.submit(program.lower(*example).compile)

    def curvatures(members: np.ndarray, params: np.ndarray) -> list[Curvature]:
        """Return the `Curvature` of each objective in `members`, at its row of `params`."""
        found = []
        for start in range(0, len(members), width):
            at = np.arange(start, start + width) % len(members)
            some = jax.device_get(compiled.result()(*leaves(members[at], params[at])))
            found += members_of(some)
        return found[: len(members)]

    return curvatures


def _curvatures(
    objective: Objective, params: Any, batched: Any, hessian: bool, scores: bool
) -> Curvature:
    """Compute the derivatives of the penalised log-likelihood, for one objective or a batch.

    Args:
        objective: The objective, in which leaves that differ over the batch have a first axis.
        params: The parameters of each member of the batch, [members, P].
        batched: Which of the objective's leaves have that axis, or None if there is no batch.
        hessian: Whether to compute the Hessian.
        scores: Whether to keep each outcome's score and information, for clustered errors.
    """

    def one(objective: Objective, params: Any) -> Curvature:
        """Return one objective's `Curvature`, allowing for any penalty."""
        curve = objective.curvature(params, hessian)
        if objective.penalty is not None:
            curve = _penalised(curve, objective.penalty, params)
        return curve if scores else curve._replace(scores=None, pieces=None)

    return placement.over_members(one, objective, batched, params)


def _penalised(curve: Curvature, penalty: Any, params: Any) -> Curvature:
    """Return `curve` with the gradient of `penalty` at `params` subtracted from its gradient.

    The penalty's Hessian is stored separately, as `prior`.
    """
    return curve._replace(
        gradient=curve.gradient - jax.grad(penalty)(params), prior=jax.hessian(penalty)(params)
    )
