"""Choosing the pairs of segments whose comparison would reveal most of a reward and a rater."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import linalg, special

from irlnx.ambiguity.precision import in_float64
from irlnx.data import Demonstrations, comparisons
from irlnx.errors import InputError, check_count
from irlnx.likelihood.conditions import Condition
from irlnx.likelihood.objective import Pooled, outcome_slices
from irlnx.likelihood.specification import Specification
from irlnx.planning import rating

MOST_SEGMENTS = 2000
"""The most segments, all of whose pairs are judged."""

MOST_PARAMETERS = 2000

_VAGUE = 1e-4
"""The prior precision of each parameter in its own units, which keeps every variance finite."""

_UNSEEN = 1e-10
"""A direction is unidentified if its information is less than this share of the largest effect."""


def next_pairs(
    design: Condition,
    params: Mapping[str, Any],
    segments: Demonstrations,
    learn: tuple[str, ...],
    parameter: str | None,
    count: int,
) -> pd.DataFrame:
    """Choose `count` pairs one at a time, each as if the earlier ones had been answered.

    `design` has the world, the model, the rater, and a list of the evidence so far. The other
    arguments, and the result, are those of `rank_designs`.
    """
    if "lapse" in learn:
        raise InputError("Pairs are ranked for a lapse rate that is known. Drop it from learn=.")
    names = comparisons.checked_segments(segments).index
    check_count("The number of segments", len(names), 2, MOST_SEGMENTS)
    count = min(check_count("pairs", count), len(names) * (len(names) - 1) // 2)
    each = rating.unanswered(segments, np.arange(len(names))[:, None].repeat(2, 1))
    conditions = [design._replace(evidence=x) for x in (*design.evidence, each)]
    with in_float64():
        held = {name: params[name] for name in design.keys_in(params) if name not in learn}
        spec = Specification.of(conditions, learn, fixed=held)
        check_count("The number of parameters", spec.space.size, most=MOST_PARAMETERS)
        given = {name: params[name] for name in spec.unknowns if name in params}
        if missing := [name for name in spec.of_reward if name not in given]:
            raise InputError(f"params has no value for the reward's {missing[0]!r}. Add one.")
        vector = spec.vector_of(given, "params", whole=False)
        logits, slopes, curve = jax.device_get(_derivatives(spec.objective, vector))
    free = np.flatnonzero(spec.space.estimated)
    unit = spec.space.scale[free]
    fisher, seen = (
        x[np.ix_(free, free)] * np.outer(unit, unit) for x in (curve.fisher, curve.design)
    )
    lapse = spec.conditions[0].agent_at(given).lapse
    weights = _information(logits, 0.0 if lapse is None else float(lapse))
    known = _Knowledge(weights, slopes[:, free] * unit, fisher, seen, curve.effect[free] * unit**2)
    wanted = None
    if parameter is not None:
        wanted = int(np.searchsorted(free, spec.row_positions([parameter])[0]))

    rows = []
    before = known.unseen.shape[1]
    for _ in range(count):
        first, second = known.best_pair(wanted)
        row = {"first": names[first], "second": names[second], "bits": known.ask(first, second)}
        row |= {"unidentified": known.unseen.shape[1], "removed": before - known.unseen.shape[1]}
        if wanted is not None:
            row["stderr"] = known.stderr(wanted) * unit[wanted]
        rows.append(row)
    return pd.DataFrame(rows)


@jax.jit
def _derivatives(objective: Pooled, vector: Any) -> tuple[Any, ...]:
    """Return beta times each segment's score, its Jacobian, and the curvature of what is known.

    The objective's last term compares each segment with itself, and the others are the evidence.
    """
    term: Any = objective.terms[-1]

    def logits(vector: Any) -> Any:
        return term._policy_and_logits(vector)[1][0]

    counts = objective.counts.at[outcome_slices(objective.terms)[-1]].set(0)
    curve = objective.with_counts(counts).curvature(vector, hessian=False)
    return logits(vector), jax.jacfwd(logits)(vector), curve._replace(scores=None, pieces=None)


def _information(logits: Float[np.ndarray, " n"], lapse: float) -> Float[np.ndarray, "n n"]:
    """Return the Fisher information of each pair's answer on the difference of its logits.

    It is p (1 - p) for a rater who never lapses.
    """
    gaps = logits[:, None] - logits
    spread = special.expit(gaps) * special.expit(-gaps)
    slope = (1 - lapse) * spread
    variance = (1 - lapse) * slope + lapse / 2 * (1 - lapse / 2)
    return slope**2 / variance if lapse else spread


class _Knowledge:
    """What is known of P parameters, as pairs of n segments are asked about one after another.

    A pair's answer depends on the difference of two scores. So its Fisher information is a weight
    times the outer product of the difference of their gradients.

    Attributes:
        slopes: The gradient of beta times each segment's score.
        weights: That weight for each pair, and -1 for one that is not to be asked about.
        covariance: The inverse of the information so far, with a vague prior.
        unseen: An orthonormal basis of the directions that nothing so far depends on.
    """

    def __init__(
        self,
        weights: Float[np.ndarray, "n n"],
        slopes: Float[np.ndarray, "n P"],
        fisher: Float[np.ndarray, "P P"],
        design: Float[np.ndarray, "P P"],
        effect: Float[np.ndarray, " P"],
    ) -> None:
        """Start from the evidence's `fisher`, `design` and `effect`, as `Curvature` has them."""
        self._faintest = _UNSEEN * np.square(slopes).sum(1).max()
        self.slopes = slopes - slopes.mean(0)
        self.weights = np.where(np.tri(len(weights), k=-1, dtype=bool).T, weights, -1)
        self.covariance = np.linalg.inv(fisher + _VAGUE * np.eye(len(fisher)))
        values, vectors = np.linalg.eigh(design)
        self.unseen = vectors[:, values <= _UNSEEN * effect.max()]

    def _distances(self, matrix: Float[np.ndarray, "P P"]) -> Float[np.ndarray, "n n"]:
        """Return d' matrix d for the difference d of each two segments' gradients."""
        products = self.slopes @ matrix @ self.slopes.T
        return np.maximum(np.add.outer(np.diag(products), np.diag(products)) - 2 * products, 0)

    def best_pair(self, wanted: int | None) -> tuple[int, int]:
        """Return the pair that tells most of all the parameters, or of the one that is `wanted`.

        While that is unidentified, pairs that identify a further direction come first.
        """
        gains = self.weights.clip(0) * self._distances(self.covariance)
        is_known = wanted is not None and np.isfinite(self.stderr(wanted))
        if is_known:
            along = self.slopes @ self.covariance[wanted]
            gains = self.weights * np.subtract.outer(along, along) ** 2 / (1 + gains)
        candidates = self.weights >= 0
        if not is_known and self.unseen.size:
            reveals = candidates & (self._distances(self.unseen @ self.unseen.T) > self._faintest)
            candidates = reveals if reveals.any() else candidates
        first, second = np.unravel_index(np.where(candidates, gains, -1).argmax(), gains.shape)
        return int(first), int(second)

    def ask(self, first: int, second: int) -> float:
        """Add the information of this pair, and return how many bits of entropy that removes."""
        difference = self.slopes[second] - self.slopes[first]
        weight = self.weights[first, second]
        moved = self.covariance @ difference
        ratio = 1 + weight * difference @ moved
        self.covariance -= weight * np.outer(moved, moved) / ratio
        self.weights[first, second] = -1
        if np.square(within := difference @ self.unseen).sum() > self._faintest:
            self.unseen = self.unseen @ linalg.null_space(within[None])
        return float(np.log2(ratio) / 2)

    def stderr(self, entry: int) -> float:
        """Return the standard error of one parameter, which is infinite if it is unidentified."""
        if np.linalg.norm(self.unseen[entry]) > 1e-6:
            return np.inf
        return float(np.sqrt(self.covariance[entry, entry]))
