"""Maximising a likelihood that is an integral, with one compiled program for every step.

The program takes a block of points, and gives each subject's log-likelihood, score and posterior.
A finer integral is more blocks, the scores precondition L-BFGS, and the Hessian is from their
differences. So nothing else has to be compiled.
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
from irlnx.likelihood.population.random_effects import Evaluation, Pins, Posteriors, RandomEffects
from irlnx.progress import Report
from irlnx.pytree import cast, member

_SETTLED, _ADAPTATIONS, _ROUNDS = 0.05, 25, 12
"""Points are moved until the log-likelihood changes by less than this, at most so many times at
one set of parameters, and at most at so many sets."""

_WIDE = 0.3
"""The least spread at which points are placed. Under a smaller one a posterior is nearly the prior,
so its moments would show the integral's error rather than the subject's likelihood."""

_STEADIER = 0.05
"""How much less noisy the subjects' scores must be with the points pinned, for that to be chosen.

The measure is the fall in the log of the product of the scores' singular values, so 0.05 means that
their spread shrinks by about 5% over all directions together."""

_NO_GAIN = 0.002
"""A spread that adds less than this to the log-likelihood is zero."""


@dataclasses.dataclass(frozen=True)
class Integral:
    """An objective, with as many points as are wanted.

    Attributes:
        objective: It has one block of points.
        draws: About how many points there are in all.
        temperature: How much maxima are smoothed, if they are.
        settings: The fit's.
        report: Takes reports of progress.
    """

    objective: RandomEffects
    draws: int
    temperature: float | None
    settings: Settings
    report: Report
    _last: dict[bytes, Evaluation] = dataclasses.field(default_factory=dict, init=False)

    def replace(self, **changes: Any) -> "Integral":
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    def at(self, params: np.ndarray) -> Evaluation:
        """The evaluation with all the points, in NumPy. The last one is remembered."""
        if (key := params.tobytes()) not in self._last:
            self._last.clear()
            self._last[key] = self._evaluated(params)
        return self._last[key]

    @property
    def _smoothed(self) -> RandomEffects:
        if self.temperature is None:
            return self.objective
        temperature: Any = np.array(self.temperature)
        return self.objective.smoothed(temperature)

    def _evaluated(self, params: np.ndarray) -> Evaluation:
        objective = self._smoothed
        rules = [Rule.of(len(x.units), self.draws) for x in objective.groups]
        sizes = [len(x.log_weights) for x in objective.rules]
        pairs = list(zip(rules, sizes, strict=True))
        objective, params = cast((objective, params), self.settings.dtype)
        # The program runs briefly for its size, so it does not repay XLA's slower code generator.
        effort: Any = {"work": min(objective.work, compiling.MEDIUM), "repeated": True}
        blocks = []
        for i in range(max(-(-len(rule.log_weights) // size) for rule, size in pairs)):
            block = cast(tuple(rule.block(i, size) for rule, size in pairs), self.settings.dtype)
            found = compiling.run(_evaluate, objective._with(rules=block), params, **effort)
            blocks.append(jax.device_get(found))
        with np.errstate(invalid="ignore"):
            return _summed(jax.tree.map(lambda *x: np.stack(x, dtype=np.float64), *blocks))

    def total(self, found: Evaluation) -> float:
        """The log-likelihood of the subjects who count."""
        return float(self.objective.counts @ found.values)

    @property
    def _spreads(self) -> np.ndarray:
        """Which entries of the vector are spreads."""
        places = [i for group in self.objective.groups for i in group.places.spreads.flat]
        return np.isin(np.arange(self.objective.space.size), places)

    def _widened(self, params: np.ndarray) -> np.ndarray:
        """`params` with no spread near zero."""
        return np.where(self._spreads & (abs(params) < _WIDE), np.copysign(_WIDE, params), params)

    def adapted(self, params: np.ndarray) -> "Integral":
        """The integral with its points on the posteriors at about `params`."""
        params = self._widened(params)
        now = self._unpinned(params)
        found = now.at(params)
        for _ in range(_ADAPTATIONS):
            if not (np.isfinite(found.values).all() and np.isfinite(found.scores).all()):
                raise ConvergenceError(
                    "A subject's likelihood is not finite at a value that their random effects "
                    "can take. Check that irlnx.solve works over the range of those parameters."
                )
            now, before = (
                now.replace(objective=now.objective.adapted(params, found.posteriors)),
                found,
            )
            found = now.at(params)
            if np.sqrt(np.mean((found.values - before.values) ** 2)) < _SETTLED / 2:
                break
        return now

    def _unpinned(self, params: np.ndarray) -> "Integral":
        if not self.objective.is_pinned:
            return self
        return self.replace(objective=self.objective.pinned(params, Pins.none))

    def steadied(self, params: np.ndarray) -> "Integral":
        """The integral with its points pinned at `params`, if that takes noise out of its scores.

        Both kinds estimate the same scores, so those that vary less between subjects are better.
        """
        moving = self._unpinned(params)
        pinned = self.replace(objective=self.objective.pinned(params))
        if not pinned.objective.is_pinned:
            return moving
        loose, steady = (x.at(params).scores for x in (moving, pinned))
        _, sizes, axes = np.linalg.svd(
            loose / (unit := np.linalg.norm(loose, axis=0) + 1e-300), False
        )
        seen = sizes > 1e-6 * sizes[0]
        ratios = np.linalg.svdvals(np.nan_to_num(steady / unit) @ axes[seen].T / sizes[seen])
        return pinned if np.log(ratios + 1e-300).sum() < -_STEADIER else moving

    def polished(
        self, params: np.ndarray, negligible: float
    ) -> tuple[Descent, np.ndarray, Evaluation, "Integral"]:
        """Climb the last of the way to the optimum from `params`, which must be near it.

        If the scores are less noisy with the integral's points pinned, the points are placed,
        pinned and climbed on in turns, until a turn gains little. Each climb stops once it expects
        a `negligible` gain in log-likelihood.

        Returns:
            The last descent, the parameters at which it ended, the evaluation there, and the
            integral with its points as they then lay.
        """
        now = self.steadied(params)
        for _ in range(_ROUNDS):
            if now.objective.is_pinned:
                now = now.adapted(params).steadied(params)
            before = now.at(params)
            descent, params, found = now.climbed(params, before, negligible)
            if not now.objective.is_pinned or now.total(found) - now.total(before) < _SETTLED / 2:
                break
        return descent, params, found, now

    def settled(self, params: np.ndarray) -> tuple[float, np.ndarray, "Integral"]:
        """Place the points and climb, in turns. It gives the log-likelihood, where, and how.

        It starts with no spread near zero, where the gradient vanishes even at a minimum.
        """
        now, params = self, self._widened(params)
        for _ in range(_ROUNDS):
            now = now.adapted(params)
            found = now.at(params)
            _, params, end = now.climbed(params, found, _SETTLED / 5)
            if now.total(end) - now.total(found) < 10 * _SETTLED:
                break
        return now.total(end), params, now

    def climbed(
        self, params: np.ndarray, found: Evaluation, negligible: float
    ) -> tuple[Descent, np.ndarray, Evaluation]:
        """L-BFGS from `params`, where it was `found` so, until it expects a `negligible` gain.

        It runs in coordinates in which the scores have unit covariance, as if its first step were
        that of Berndt, Hall, Hall and Hausman (1974). The descent is given in the space's own.
        """
        space, counts = self.objective.space, self.objective.counts
        origin = space.unconstrain(params)

        def scores(position: np.ndarray, found: Evaluation) -> np.ndarray:
            return found.scores * space.constrain(position + 1e-30j).imag * 1e30

        first = scores(origin, found)
        reach = np.where(
            np.isfinite(space.low) | np.isfinite(space.high), 1, np.fmax(abs(origin), 1)
        )
        information = (first.T * counts) @ first + np.diag(reach**-2.0)
        # A spread's scores vanish with it, and its curvature does not.
        small = self._spreads & (abs(origin) < _WIDE)
        information += np.diag(np.where(small, np.sqrt(counts.sum()), 0))
        axes = np.linalg.inv(np.linalg.cholesky(information)).T
        zero = np.zeros((1, len(origin)))
        descent, end = begin(zero, lbfgs.empty(zero), zero + 1), (origin, found)
        with np.errstate(all="ignore"):
            while not descent.stalled[0] and descent.steps[0] < self.settings.max_steps:
                position = origin + axes @ descent.trial[0]
                if not np.allclose(values := space.constrain(position), params, 1e-12, 0):
                    found, params = self.at(values), values
                loss, slope = -self.total(found), -counts @ scores(position, found) @ axes
                descent = lbfgs_step(descent, np.array([loss]), slope[None])
                end = (position, found) if descent.loss[0] == loss else end
                self.report(f"Integrating: step {descent.steps[0]}, {-descent.loss[0]:.3f}", None)
                if (
                    np.sum(descent.gradient**2) / 2 < negligible
                    or descent.gain[0] < negligible / 100
                ):
                    break
        position, found = end
        mean = {"loss": -self.total(found), "gradient": -counts @ scores(position, found)}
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
        """The optimum near `params`, with errors from a Hessian that has only so many points."""
        exact = self.temperature is None and max(len(x.units) for x in self.objective.groups) < 3
        precise = exact and self.settings.dtype == np.float64
        descent, params, found, final = self.polished(params, 1e-11 if precise else 1e-4)
        curve, kind = None, self.settings.covariance
        space, zero = self.objective.space, np.zeros(len(params), bool)
        if kind is not None:
            outer = (found.scores.T * self.objective.counts) @ found.scores
            rough = final.replace(draws=min(self.draws, hessian_draws))
            hessians = rough._hessians(params, np.diag(outer))
            hessian = np.tensordot(self.objective.counts, hessians, 1)
            if rough.draws < self.draws and _curves_up(hessian):
                hessians = final._hessians(params, np.diag(outer))
                hessian = np.tensordot(self.objective.counts, hessians, 1)
            gradient, fisher = self.objective.counts @ found.scores, _information(outer, hessian)
            curve = Curvature(
                gradient, hessian, outer, fisher, fisher, np.diag(fisher), found.scores.T
            )
            if clusters is not None:
                curve = curve._replace(pieces=_pieces(hessians))
            gains = np.diag(hessian) * params**2 / 2
            zero = self._spreads & (abs(params) < _WIDE) & (gains >= 0) & (gains < _NO_GAIN)
        for entry in np.flatnonzero(zero).tolist():
            space = space.holding(entry, 0.0)
        optima = Optima(
            descent, member(descent, None), np.ones(len(params)), np.zeros(len(params), bool)
        )
        # A gain that L-BFGS was told to leave must not count against it.
        tolerance = max(self.settings.tolerance, 0.02 / self.objective.counts.sum())
        settings = self.settings._replace(restarts=0, optimizer=None, tolerance=tolerance)
        objective = final._smoothed._with(space=space)
        best = concluded(Diagnosis(settings, objective, optima, curve, clusters), first_stage)
        if best.covariance is not None and best.rank is not None:
            best.status[zero], best.covariance[zero], best.covariance[:, zero] = (
                "at bound",
                np.nan,
                np.nan,
            )
            best = best._replace(rank=best.rank + int(zero.sum()))
        return best, found

    def _hessians(self, params: np.ndarray, information: np.ndarray) -> np.ndarray:
        """Minus each subject's Hessian, by differences of scores. Wide ones smooth any ripples."""
        space = self.objective.space
        narrow = self.temperature is None and self.settings.dtype == np.float64
        size = np.where(space.open_low, params - space.low, np.maximum(abs(params), space.scale))
        size = np.where(self._spreads, abs(self._widened(params)) / 2, size)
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
    """Whether the likelihood seems to in some direction, as ripples in an integral make it."""
    unit = np.sqrt(abs(np.diag(hessian)) + 1e-300)
    return bool(np.linalg.eigvalsh(np.nan_to_num(hessian / np.outer(unit, unit)))[0] < -1e-6)


def _pieces(hessians: np.ndarray) -> Pieces:
    """Each subject's information: the part of their Hessian in which the likelihood curves down."""
    unit = np.sqrt(abs(np.diagonal(hessians, 0, 1, 2)).mean(0) + 1e-300)
    values, vectors = np.linalg.eigh(np.nan_to_num(hessians / unit / unit[:, None]))
    scores = (vectors.mT * unit).reshape(-1, len(unit)).T
    subjects = np.arange(len(hessians))
    return Pieces(scores, values.clip(0).ravel(), subjects.repeat(len(unit)), subjects)


def _information(outer: np.ndarray, hessian: np.ndarray) -> np.ndarray:
    """The scores' outer product, with the Hessian's curvature where subjects are too few to vary.

    The Hessian alone would not do, since its differences blur a direction that is exactly flat.
    """
    unit = np.sqrt(np.fmax(np.fmax(np.diag(outer), np.diag(hessian)), 1e-300))
    scale = np.outer(unit, unit)
    values, vectors = np.linalg.eigh(outer / scale)
    curved = np.sum(vectors * (hessian / scale @ vectors), 0)
    values = np.where(curved > np.maximum(100 * values, 1e-3), curved, values)
    return (vectors * values) @ vectors.T * scale


def _evaluate(objective: RandomEffects, params: Any) -> Evaluation:
    return objective.evaluate(params)


def _summed(blocks: Evaluation) -> Evaluation:
    """The sum of the blocks that are stacked along a first axis."""

    def shares(logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        total = np.logaddexp.reduce(logs)
        return total, np.exp(logs - total)[..., None]

    def mixed(parts: Posteriors) -> Posteriors:
        total, share = shares(parts.log_likelihood)
        first = (share * parts.first).sum(0)
        gaps = parts.first - first
        second = parts.second + gaps[..., None] * gaps[..., None, :]
        return Posteriors(total, first, (share[..., None] * second).sum(0))

    values, share = shares(blocks.values)
    return Evaluation(values, (share * blocks.scores).sum(0), list(map(mixed, blocks.posteriors)))
