"""Checking that the code passed to `load` computes what the code in a saved object did.

A file cannot hold a user's code. It holds some of that code's outputs, which `load` computes again.
The inputs at which they are computed are part of the file format.
"""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from irlnx import compiling
from irlnx.aggregators import Aggregator
from irlnx.discounts import Discount
from irlnx.errors import InputError
from irlnx.io.variable_codecs import WithRules, expectations
from irlnx.likelihood.evidence import Evidence
from irlnx.parameters import Parametric
from irlnx.pytree import at_full_precision, cast, each_channel
from irlnx.results.batch import FitBatch
from irlnx.results.finding import Finding
from irlnx.results.pooled import PooledMaximum
from irlnx.results.result import FitResult
from irlnx.rewards import Network
from irlnx.risk import Risk
from irlnx.worlds import MDP, TransitionReward

Outputs = dict[str, list[np.ndarray]]
"""Arrays under the name of what gave them, such as `"reward"` or `"discount"`."""

REMEDY = "Pass the code as it was, with the same data and settings, in the order of its mention."

_TIMES = np.r_[np.arange(32), 2 ** np.arange(5, 15)]
_WAVE = np.sin(np.arange(1, 25) ** 2).reshape(4, 6)
_REWARDS = np.multiply.outer([0.1, 1, 30], [_WAVE, abs(_WAVE)]).reshape(-1, 6)
"""Sequences of rewards, or outcomes of gambles: of three sizes, and of both signs or positive."""

_PROBABILITIES = np.arange(1, 7) / 21


def outputs_of(value: Any) -> Outputs:
    """Compute sample outputs of the user's code in `value`, as lists of arrays by name.

    A discount, aggregator or risk is evaluated at fixed inputs, and a fit's reward and agent at its
    estimates. `save` stores the outputs, and `load` compares them with those of the code passed to
    it.
    """
    outputs: Outputs = {}
    with jax.enable_x64(compiling.widest_dtype() == np.float64), np.errstate(all="ignore"):
        for name, output in _outputs(value):
            outputs.setdefault(name, []).extend(map(np.asarray, jax.tree.leaves(output)))
    return outputs


def check_outputs(now: Outputs, saved: Outputs) -> None:
    """Raise InputError unless the user's code gives `now` the sample outputs that were `saved`.

    Arrays are compared by name, to a relative tolerance of 1e-3. Extra names in `now` are ignored.
    """
    for name, arrays in saved.items():
        others = now.get(name, [])
        if len(others) != len(arrays) or not all(map(_agree, others, arrays)):
            raise InputError(
                f"The code in own= gives another {name} than the one that was saved. {REMEDY}"
            )


def check_likelihood(value: Any) -> None:
    """Raise InputError if a loaded fit's log-likelihood, recomputed, is not the one it saved.

    This checks the user's code for an old file, which has no sample outputs of it. Only a pooled
    fit in a tabular world is checked, or one member of a batch of those. A likelihood with jumps is
    not: its optimum may lie at one, and another machine's rounding may put it on the other side.
    """
    fit = _representative(value) if isinstance(value, FitBatch) else value
    if not isinstance(fit, FitResult) or not isinstance(fit._finding, PooledMaximum):
        return
    spec, saved = fit._finding.study, fit.log_likelihood
    if not fit.mdp._is_tabular or spec.objective.hints.has_jumps or not np.isfinite(saved):
        return
    with spec.settings.precision():
        objective, params = cast(
            (spec.objective.sized(1), fit._finding.estimate.params), spec.settings.dtype
        )
        now = float(
            compiling.run(
                type(objective).log_likelihood, objective, params, work=objective.hints.work
            )
        )
    if not np.isclose(now, saved, rtol=1e-4, atol=1e-2):
        raise InputError(
            f"The code in own= gives a log-likelihood of {now:.3f}, and the fit had {saved:.3f}. "
            f"{REMEDY}"
        )


def _agree(now: np.ndarray, saved: np.ndarray) -> bool:
    """Return whether two arrays have one shape and agree to about 0.1%. NaN equals NaN."""
    size = np.max(abs(saved[np.isfinite(saved)]), initial=0)
    return now.shape == saved.shape and np.allclose(now, saved, 1e-3, 1e-5 * size, equal_nan=True)


def _outputs(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield (name, sample output) pairs by which the user's code in `value` can be recognised.

    A discount, aggregator or risk is evaluated at fixed inputs, a network at its own features, and
    a fit at its estimates. Custom evidence yields its data. Other values yield nothing.
    """
    match value:
        case Discount():
            yield "discount", value(_TIMES)
        case Aggregator():
            lengths = 1 + np.arange(len(_REWARDS)) % 5
            yield "aggregator's score", value(value._for_each_channel(_REWARDS), lengths)
        case Risk():
            yield "certainty equivalent", value(_REWARDS, _PROBABILITIES)
        case Network() if value._function is None and value.features is not None:
            module = value.trained({"network": value._weights})
            yield "reward", at_full_precision(module)(value.features)
        case WithRules():
            yield from _outputs(value.mdp)
        case MDP():
            yield "world", expectations(value)
        case Evidence():
            yield "table of evidence", value._columns
        case FitResult() if value._has_model:
            yield from _at_estimates(value._finding)
        case FitBatch():
            yield from _outputs(_representative(value))


def _at_estimates(finding: Finding) -> Iterator[tuple[str, Any]]:
    """Yield (name, output) for each part of a fitted model that may hold the user's code.

    They are its rewards, any custom parts of its agents, the log-probabilities of custom evidence,
    and any penalty function. Each is evaluated at the estimates in `finding`; for a population, at
    those of each latent class's typical subject.
    """
    for spec, params in zip(
        finding.study.classes.values(), finding.typical().values(), strict=True
    ):
        for condition, term in zip(spec.conditions, spec.terms, strict=True):
            yield "reward", each_channel(_values, condition.reward_at(params))
            for part in filter(_has_own_code, condition.agent_at(params)._parts().values()):
                yield from _outputs(part)
            if isinstance(condition.evidence, Evidence):
                vector = jax.numpy.asarray(spec.vector_of(params, "params"))
                yield "log-probability", cast(term, vector.dtype).log_probabilities(vector)
    if callable(penalty := spec.penalty):
        yield "penalty", at_full_precision(penalty)(finding.params)


def _has_own_code(part: Parametric) -> bool:
    """Tell whether a user wrote some of this discount, aggregator or risk."""
    built_in = type(part).__module__.startswith("irlnx.") and type(part) is not Aggregator
    return not built_in or any(map(_has_own_code, part._parts().values()))


def _values(reward: Any) -> Any:
    """Return a `TransitionReward`'s value for each transition, and any other reward unchanged."""
    return reward.values if isinstance(reward, TransitionReward) else reward


def _representative(batch: FitBatch) -> FitResult:
    """Return the first fit in `batch` that converged, or the first of all if none did."""
    return batch[batch._names[np.argmax([x.converged for x in batch._estimates])]]
