"""Maximising a likelihood in which each subject's random effects are integrated out by quadrature.

One compiled program takes a block of quadrature points, and gives each subject's log-likelihood,
score and posterior. A finer integral is more blocks, the scores precondition L-BFGS, and the
Hessian comes from their differences. So nothing else has to be compiled.

A spread is the standard deviation of a random effect. A pinned point keeps its value of the random
effects as the parameters change, and only its weight changes. Any other moves with them.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from irlnx import compiling
from irlnx.errors import ConvergenceError
from irlnx.estimation.clusters import Clusters
from irlnx.estimation.diagnosis import Diagnosis, Estimate
from irlnx.estimation.dynamics import FirstStage
from irlnx.estimation.maximum import concluded
from irlnx.estimation.optimise import lbfgs
from irlnx.estimation.optimise.multistart import Optima
from irlnx.estimation.optimise.search import Descent, begin, lbfgs_step
from irlnx.likelihood.curvature import Curvature, Pieces
from irlnx.likelihood.options import Settings
from irlnx.likelihood.population.quadrature import Rule
from irlnx.likelihood.population.random_effects import (
    WIDE,
    Evaluation,
    Pins,
    Posteriors,
    RandomEffects,
)
from irlnx.progress import Report
from irlnx.pytree import cast, member

_SETTLED, _ADAPTATIONS, _ROUNDS = 0.05, 25, 12
"""Points are moved until the log-likelihood changes by less than this, at most so many times at
one set of parameters, and at most at so many sets."""

_STEADIER = 0.05
"""How much less noisy the subjects' scores must be with the points pinned, for that to be chosen.

The measure is the fall in the log of the product of the scores' singular values, so 0.05 means that
their spread shrinks by about 5% over all directions together."""

_NO_GAIN = 0.002
"""A spread that adds less than this to the log-likelihood is zero."""


@dataclasses.dataclass(frozen=True)
class Integral:
    """A population's likelihood, with each subject's random effects integrated out by quadrature.

    Attributes:
        objective: The likelihood with one block of quadrature points, and where those are placed.
        draws: About how many points there are for each subject, over all blocks.
        temperature: The temperature at which maxima over actions are smoothed, or None for none.
        settings: The settings of the fit.
        report: Takes reports of progress.
    """

    objective: RandomEffects
    draws: int
    temperature: float | None
    settings: Settings
    report: Report
    _last: dict[bytes, Evaluation] = dataclasses.field(default_factory=dict, init=False)

    def replace(self, **changes: Any) -> "Integral":
        """Return a copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    def at(self, params: np.ndarray) -> Evaluation:
        """Return each subject's log-likelihood, score and posterior at the parameters `params`.

        It uses all the quadrature points. The last result is cached.
        """
        if (key := params.tobytes()) not in self._last:
            self._last.clear()
            self._last[key] = self._evaluated(params)
        return self._last[key]

    @property
    def smoothed(self) -> RandomEffects:
        """The objective with its maxima smoothed at `temperature`, or unchanged if that is None."""
        if self.temperature is None:
            return self.objective
        temperature: Any = np.array(self.temperature)
        return self.objective.smoothed(temperature)

    def _evaluated(self, params: np.ndarray) -> Evaluation:
        """Compute each subject's log-likelihood, score and posterior at `params`, with no caching.

        The compiled program runs on each block of quadrature points, and the results are combined.
        """
        objective = self.smoothed
        rules = [Rule.of(len(x.units), self.draws) for x in objective.groups]
        sizes = [len(x.log_weights) for x in objective.rules]
        pairs = list(zip(rules, sizes, strict=True))
        objective, params = cast((objective, params), self.settings.dtype)
        # The program runs briefly for its size, so it does not repay XLA's slower code generator.
        effort: Any = {"work": min(objective.hints.work, compiling.MEDIUM), "repeated": True}
        blocks = []
        for i in range(max(-(-len(rule.log_weights) // size) for rule, size in pairs)):
            block = cast(tuple(rule.block(i, size) for rule, size in pairs), self.settings.dtype)
            on_block = objective._with(rules=block)
            found = compiling.run(RandomEffects.evaluate, on_block, params, **effort)
            blocks.append(jax.device_get(found))
        with np.errstate(invalid="ignore"):
            return _summed(jax.tree.map(lambda *x: np.stack(x, dtype=np.float64), *blocks))

    def log_likelihood(self, found: Evaluation) -> float:
        """Return the sum of the subjects' log-likelihoods in `found`, each times their weight."""
        return float(self.objective.counts @ found.values)

    def total(self, found: Evaluation) -> float:
        """Return the subjects' total log-likelihood in the evaluation `found`, less any penalty."""
        return self.log_likelihood(found) - float(found.penalty)

    def _gradient(self, found: Evaluation) -> np.ndarray:
        """Return the gradient [P] of the penalised log-likelihood, from the evaluation `found`."""
        return self.objective.counts @ found.scores - found.penalty_gradient

    @property
    def _spreads(self) -> np.ndarray:
        """A mask [P] of the estimated parameters that are random effects' standard deviations."""
        space = self.objective.space
        return np.isin(np.arange(space.size), self.objective.spreads) & space.estimated

    def adapted(self, params: np.ndarray) -> "Integral":
        """Return a copy whose quadrature points are placed on each subject's posterior at `params`.

        The points are unpinned, and moved repeatedly until the subjects' log-likelihoods settle.
        Raise ConvergenceError if a log-likelihood or a score is not finite.
        """
        params = self.objective.widened(params)
        now = self._unpinned(params)
        found = now.at(params)
        for _ in range(_ADAPTATIONS):
            if not (np.isfinite(found.values).all() and np.isfinite(found.scores).all()):
                raise ConvergenceError(
                    "A subject's likelihood is not finite at a value that their random effects "
                    "can take. Check that irlnx.solve works over the range of those parameters."
                )
            before = found
            now = now.replace(objective=now.objective.adapted(params, found.posteriors))
            found = now.at(params)
            if np.sqrt(np.mean((found.values - before.values) ** 2)) < _SETTLED / 2:
                break
        return now

    def _unpinned(self, params: np.ndarray) -> "Integral":
        """Return the integral with all its quadrature points free to move with the parameters.

        A pinned point would keep its value of the random effects as the parameters leave `params`.
        """
        if not self.objective.is_pinned:
            return self
        return self.replace(objective=self.objective.pinned(params, Pins.none))

    def steadied(self, params: np.ndarray) -> "Integral":
        """Return the integral with its quadrature points pinned or not, whichever is less noisy.

        A pinned point keeps the value of the random effects that it has at `params`, and is only
        reweighted as the parameters change. Pinned and moving points estimate the same scores, so
        whichever vary less between subjects have less noise.
        """
        moving = self._unpinned(params)
        pinned = self.replace(objective=self.objective.pinned(params))
        if not pinned.objective.is_pinned:
            return moving
        loose, steady = (x.at(params).scores for x in (moving, pinned))
        unit = np.linalg.norm(loose, axis=0) + 1e-300
        _, sizes, axes = np.linalg.svd(loose / unit, full_matrices=False)
        seen = sizes > 1e-6 * sizes[0]
        ratios = np.linalg.svdvals(np.nan_to_num(steady / unit) @ axes[seen].T / sizes[seen])
        return pinned if np.log(ratios + 1e-300).sum() < -_STEADIER else moving

    def polished(
        self, params: np.ndarray, negligible: float
    ) -> tuple[Descent, np.ndarray, Evaluation, "Integral"]:
        """Maximise the likelihood precisely, from `params` that are already near the maximum.

        L-BFGS runs until it expects a `negligible` gain in log-likelihood. If the scores are less
        noisy with the quadrature points pinned in place, then placing the points and maximising
        alternate until a round gains little.

        Returns:
            The last descent, the parameters at which it ended, the evaluation there, and the
            integral with its final points.
        """
        now = self.steadied(params)
        for _ in range(_ROUNDS):
            if now.objective.is_pinned:
                now = now.adapted(params).steadied(params)
            before = now.at(params)
            descent, params, found = now.maximised(params, before, negligible)
            if not now.objective.is_pinned or now.total(found) - now.total(before) < _SETTLED / 2:
                break
        return descent, params, found, now

    def settled(self, params: np.ndarray) -> tuple[float, np.ndarray, "Integral"]:
        """Maximise the likelihood roughly from `params`, adapting the quadrature points as it goes.

        Placing the points on the subjects' posteriors alternates with L-BFGS, until a round gains
        little. The random effects' standard deviations are first moved away from zero, where their
        gradient always vanishes.

        Returns:
            The penalised log-likelihood, the parameters, and the integral with its final points.
        """
        now, params = self, self.objective.widened(params)
        for _ in range(_ROUNDS):
            now = now.adapted(params)
            found = now.at(params)
            _, params, end = now.maximised(params, found, _SETTLED / 5)
            if now.total(end) - now.total(found) < 10 * _SETTLED:
                break
        return now.total(end), params, now

    def maximised(
        self, params: np.ndarray, found: Evaluation, negligible: float
    ) -> tuple[Descent, np.ndarray, Evaluation]:
        """Maximise the likelihood by L-BFGS from `params`, without adapting the quadrature points.

        `found` is the evaluation at `params`. The descent stops once it expects a `negligible` gain
        in log-likelihood. It runs in coordinates in which the scores have unit covariance, as if
        its first step were that of Berndt, Hall, Hall and Hausman (1974).

        Returns:
            The descent, in the usual unconstrained coordinates; the parameters at its end; and the
            evaluation there.
        """
        space, counts = self.objective.space, self.objective.counts
        origin = space.unconstrain(params)

        def stretch(position: np.ndarray) -> np.ndarray:
            """Return the derivative of each parameter in its coordinate, by a complex step."""
            return space.constrain(position + 1e-30j).imag * 1e30

        first = found.scores * stretch(origin)
        reach = np.where(
            np.isfinite(space.low) | np.isfinite(space.high), 1, np.fmax(abs(origin), 1)
        )
        information = (first.T * counts) @ first + np.diag(reach**-2.0)
        # A spread's scores vanish with it, and its curvature does not.
        small = self._spreads & (abs(origin) < WIDE)
        information += np.diag(np.where(small, np.sqrt(counts.sum()), 0))
        axes = np.linalg.inv(np.linalg.cholesky(information)).T
        zero = np.zeros((1, len(origin)))
        descent, end = begin(zero, lbfgs.empty(zero), zero + 1), (origin, found)
        with np.errstate(all="ignore"):
            while not descent.stalled[0] and descent.steps[0] < self.settings.max_steps:
                position = origin + axes @ descent.trial[0]
                if not np.allclose(values := space.constrain(position), params, 1e-12, 0):
                    found, params = self.at(values), values
                loss, slope = -self.total(found), -self._gradient(found) * stretch(position) @ axes
                descent = lbfgs_step(descent, np.array([loss]), slope[None])
                end = (position, found) if descent.loss[0] == loss else end
                self.report(f"Integrating: step {descent.steps[0]}, {-descent.loss[0]:.3f}", None)
                if (
                    np.sum(descent.gradient**2) / 2 < negligible
                    or descent.gain[0] < negligible / 100
                ):
                    break
        position, found = end
        mean = {"loss": -self.total(found), "gradient": -self._gradient(found) * stretch(position)}
        mean = {name: np.asarray(x / counts.sum()) for name, x in mean.items()}
        descent = member(descent, 0)._replace(position=position, unit=abs(np.diag(axes)), **mean)
        return descent, np.clip(space.constrain(position), space.low, space.high), found

    def estimate(
        self,
        params: np.ndarray,
        hessian_draws: int,
        clusters: Clusters | None,
        first_stage: FirstStage | None,
    ) -> tuple[Estimate, Evaluation]:
        """Finish a fit from near the maximum, and return its `Estimate` and the last evaluation.

        A random effect's standard deviation that adds almost nothing to the likelihood is set to
        zero, with the status "at bound". That is checked only if standard errors are wanted.

        Args:
            params: The parameters to start from.
            hessian_draws: How many quadrature points to try first for the Hessian.
            clusters: The independent units, if the standard errors are to be cluster-robust.
            first_stage: The worlds, if the errors are to allow for their dynamics being estimated.
        """
        exact = self.temperature is None and max(len(x.units) for x in self.objective.groups) < 3
        precise = exact and self.settings.dtype == np.float64
        descent, params, found, final = self.polished(params, 1e-11 if precise else 1e-4)
        curve, kind = None, self.settings.covariance
        space, zero = self.objective.space, np.zeros(len(params), bool)
        if kind is not None:
            curve = final._curvature(params, found, hessian_draws, clusters is not None)
            assert curve.hessian is not None
            gains = np.diag(curve.hessian) * params**2 / 2
            zero = self._spreads & (abs(params) < WIDE) & (gains >= 0) & (gains < _NO_GAIN)
        space = space.holding(np.flatnonzero(zero), 0.0)
        optima = Optima(
            descent, member(descent, None), np.ones(len(params)), np.zeros(len(params), bool)
        )
        # A gain that L-BFGS was told to leave must not count against it.
        tolerance = max(self.settings.tolerance, 0.02 / self.objective.counts.sum())
        settings = self.settings._replace(restarts=0, optimizer=None, tolerance=tolerance)
        objective = final.smoothed._with(space=space)
        best = concluded(Diagnosis(settings, objective, optima, curve, clusters), first_stage)
        if best.covariance is not None and best.rank is not None:
            best.status[zero] = "at bound"
            best.covariance[zero] = best.covariance[:, zero] = np.nan
            best = best._replace(rank=best.rank + int(zero.sum()))
        return best, found

    def _curvature(
        self, params: np.ndarray, found: Evaluation, hessian_draws: int, by_subject: bool
    ) -> Curvature:
        """Return the log-likelihood's gradient and information matrices at `params`.

        `found` is the evaluation there. The Hessian is taken by finite differences with at most
        `hessian_draws` quadrature points, and again with all if that one curves up. If
        `by_subject`, each subject's share of the information is included, as clustered errors need.
        """
        counts, penalty = self.objective.counts, self.objective.penalty
        outer = (found.scores.T * counts) @ found.scores
        rough = self.replace(draws=min(self.draws, hessian_draws))
        hessians = rough._hessians(params, np.diag(outer))
        prior = None
        if penalty is not None:
            arguments = cast((penalty, params), self.settings.dtype)
            prior = np.asarray(compiling.run(_hessian, *arguments, work=params.size**2))
        if rough.draws < self.draws and _curves_up(np.tensordot(counts, hessians, 1)):
            hessians = self._hessians(params, np.diag(outer))
        hessian = np.tensordot(counts, hessians, 1)
        fisher = _information(outer, hessian)
        return Curvature(
            gradient=self._gradient(found),
            hessian=hessian,
            outer=outer,
            fisher=fisher,
            design=fisher,
            effect=np.diag(fisher),
            scores=found.scores.T,
            prior=prior,
            pieces=_pieces(hessians) if by_subject else None,
        )

    def _hessians(self, params: np.ndarray, information: np.ndarray) -> np.ndarray:
        """Return minus each subject's Hessian, [N, P, P], by finite differences of their scores.

        `information` is the diagonal of the scores' outer product, which sets the steps. They are
        wide if the integral may have ripples, so as to smooth those.
        """
        space = self.objective.space
        narrow = self.temperature is None and self.settings.dtype == np.float64
        size = np.where(space.open_low, params - space.low, np.maximum(abs(params), space.scale))
        size = np.where(self._spreads, abs(self.objective.widened(params)) / 2, size)
        steps = (1e-5 if narrow else 0.5) * np.minimum(1 / np.sqrt(information + 1e-300), size)
        here = self.at(params).scores
        rows = np.zeros((*here.shape, len(params)))
        for i in np.flatnonzero(space.estimated & ~space.at_bound(params, self.settings.margin)):
            self.report(f"Standard errors: {i} of {len(params)}", i / len(params))
            room = np.array([space.high[i] - params[i], params[i] - space.low[i]]) / 2
            ahead, behind = np.minimum(steps[i], room)
            moves = (np.arange(len(params)) == i) * [[ahead], [-behind]]
            if narrow:
                move = moves[int(behind > ahead)]
                rows[:, i] = (here - self.at(params + move).scores) / move[i]
            else:
                after, before = (self.at(params + move).scores for move in moves)
                rows[:, i] = (before - after) / (ahead + behind)
        return (rows + rows.mT) / 2


def _curves_up(hessian: np.ndarray) -> bool:
    """Tell whether a log-likelihood curves upwards in some direction, given minus its Hessian.

    That is so if `hessian` has a clearly negative eigenvalue, as a coarse quadrature can cause.
    """
    unit = np.sqrt(abs(np.diag(hessian)) + 1e-300)
    return bool(np.linalg.eigvalsh(np.nan_to_num(hessian / np.outer(unit, unit)))[0] < -1e-6)


def _pieces(hessians: np.ndarray) -> Pieces:
    """Split each subject's observed information into rank-one pieces, for cluster-robust errors.

    `hessians` [N, P, P] has minus the Hessian of each subject's log-likelihood. The pieces are its
    eigenvectors, after scaling, and one with a negative eigenvalue gets a weight of zero.
    """
    unit = np.sqrt(abs(np.diagonal(hessians, 0, 1, 2)).mean(0) + 1e-300)
    values, vectors = np.linalg.eigh(np.nan_to_num(hessians / unit / unit[:, None]))
    scores = (vectors.mT * unit).reshape(-1, len(unit)).T
    subjects = np.arange(len(hessians))
    return Pieces(scores, values.clip(0).ravel(), subjects.repeat(len(unit)), subjects)


def _information(outer: np.ndarray, hessian: np.ndarray) -> np.ndarray:
    """Return an information matrix [P, P] by which to judge which parameters are identified.

    It is `outer`, the outer product of the subjects' scores. Along any of its eigenvectors where
    `hessian`, minus the log-likelihood's Hessian, is far larger, that curvature is used instead.
    The Hessian alone would not do, since its finite differences blur a direction that is exactly
    flat.
    """
    unit = np.sqrt(np.fmax(np.fmax(np.diag(outer), np.diag(hessian)), 1e-300))
    scale = np.outer(unit, unit)
    values, vectors = np.linalg.eigh(outer / scale)
    curved = np.sum(vectors * (hessian / scale @ vectors), 0)
    values = np.where(curved > np.maximum(100 * values, 1e-3), curved, values)
    return (vectors * values) @ vectors.T * scale


def _hessian(function: Any, params: Any) -> Any:
    """Return the Hessian of `function` at `params`, in a form that can be compiled."""
    return jax.hessian(function)(params)


def _summed(blocks: Evaluation) -> Evaluation:
    """Combine the subjects' integrals over several blocks of quadrature points into one evaluation.

    `blocks` has each block's evaluation, stacked on a first axis. Likelihoods are added. Scores and
    posterior moments are averaged, with each block weighted by its share of the likelihood.
    """

    def shares(logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log of the blocks' total likelihood, and each block's share of it."""
        total = np.logaddexp.reduce(logs)
        return total, np.exp(logs - total)[..., None]

    def mixed(parts: Posteriors) -> Posteriors:
        """Combine the blocks' likelihoods, posterior means and posterior covariances."""
        total, share = shares(parts.log_likelihood)
        first = (share * parts.first).sum(0)
        gaps = parts.first - first
        second = parts.second + gaps[..., None] * gaps[..., None, :]
        return Posteriors(total, first, (share[..., None] * second).sum(0))

    values, share = shares(blocks.values)
    scores, posteriors = (share * blocks.scores).sum(0), list(map(mixed, blocks.posteriors))
    return Evaluation(values, scores, posteriors, blocks.penalty[0], blocks.penalty_gradient[0])
