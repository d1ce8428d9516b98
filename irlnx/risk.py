"""Attitudes to risk: the sure amount that an agent takes to be as good as a gamble.

`Agent(discount, risk=...)` puts one in place of the expectation over the next state. A new one is a
small class:

>>> from irlnx import risk
>>> class Downside(risk.Risk):
...     caution: float = risk.parameter(0, 1)
...     def equivalent(self, outcomes, probabilities):
...         mean = probabilities @ outcomes
...         return mean - self.caution * probabilities @ jnp.maximum(mean - outcomes, 0)
>>> print(Downside(caution=0.5)([0, 8], [0.5, 0.5]))
3.0
"""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from jaxtyping import Float

from irlnx.errors import InputError
from irlnx.kernels import ranks
from irlnx.kernels.actions import Table, each, highest, mean, split, stack, total
from irlnx.kernels.backups import tie_tolerance
from irlnx.parameters import Parameter, Parametric, parameter
from irlnx.pytree import as_floats, at_full_precision, cast, is_traced

__all__ = ["CVaR", "Entropic", "Prospect", "Risk", "parameter"]


class Risk(Parametric):
    """Base class of attitudes to risk, which value a gamble by its certainty equivalent.

    A subclass defines `equivalent`.

    Attributes:
        translation_invariant: Whether adding c to every outcome adds c to the equivalent. Shaping
            and willingness to pay need that.
    """

    translation_invariant: ClassVar[bool] = False
    _sharp: ClassVar[bool] = True

    def __post_init__(self) -> None:
        """Raise InputError if a parameter is out of its range, or is declared as a vector.

        A user's subclass also has its `equivalent` checked on test gambles.
        """
        super().__post_init__()
        vectors = [name for name, limits in self._ranges().items() if limits.ndim]
        if vectors:
            raise InputError(
                f"A risk's parameters are numbers. Make one of each entry of {vectors[0]}."
            )
        if type(self).__module__ != __name__ and not is_traced(self):
            with jax.ensure_compile_time_eval():
                self._check_promises()

    def equivalent(self, outcomes: Float[Array, " K"], probabilities: Float[Array, " K"]) -> Array:
        """Return the sure amount that is as good as one gamble. Assume no batch axes.

        It must not fall when an outcome rises. Outcomes come in any order and may repeat, and some
        may have probability zero. That of a sure x is x.
        """
        raise InputError(f"{type(self).__name__} must define equivalent(outcomes, probabilities).")

    def __call__(self, outcomes: Any, probabilities: Any) -> Array:
        """Return the certainty equivalent of each gamble, with the parameters' batch axes first.

        `outcomes` and `probabilities` are [..., K], for gambles with K outcomes each.
        """
        x, p = as_floats(outcomes), as_floats(probabilities)
        if not x.ndim or x.shape[-1:] != p.shape[-1:]:
            raise InputError(f"Outcomes {x.shape} and probabilities {p.shape} need one last axis.")
        if not is_traced(p) and not (np.all(p >= 0) and np.allclose(p.sum(-1), 1, atol=1e-5)):
            raise InputError("A gamble's probabilities must be at least 0, and sum to 1.")
        x, p = jnp.broadcast_arrays(x, jnp.asarray(p, jnp.asarray(x).dtype))
        return cast(self, x.dtype)._over_batch(lambda one: one._given(split(p, -1))(split(x, -1)))

    def _given(self, chances: Table) -> Callable[[Table], Array]:
        """Fix many gambles' probabilities, and return a map from their outcomes to their values.

        A gamble's value is its certainty equivalent. `chances` and the outcomes each have one array
        for each of the K outcomes, and each position in those arrays is one gamble. The function is
        a pytree, and what depends on the chances alone is computed here, once.
        """
        return Partial(_one_by_one, self, chances)

    @at_full_precision
    def _check_promises(self) -> None:
        """Raise InputError if a user's `equivalent` misbehaves on a test gamble.

        A sure amount must be its own certainty equivalent. If `translation_invariant` is set,
        adding a constant to every outcome must add it to the equivalent.
        """

        def own(x: Any) -> np.ndarray:
            """Return `equivalent` of the three outcomes `x`, at the chances 0.25, 0.75 and 0."""
            arguments = jnp.asarray(x, float), jnp.array([0.25, 0.75, 0.0])
            return np.asarray(cast(self, float)._over_batch(lambda one: one.equivalent(*arguments)))

        name = type(self).__name__
        gamble = np.array([-1.0, 2.0, 2.0])
        if (sure := own([2, 2, 2])).shape != self.batch_shape or not np.allclose(sure, 2, 1e-3):
            raise InputError(
                f"{name} gives {sure} for a sure 2. Return one number in the outcomes' units: "
                "for a utility, apply its inverse."
            )
        if self.translation_invariant and not np.allclose(own(gamble + 3), own(gamble) + 3, 1e-3):
            raise InputError(f"{name} is not translation_invariant. Leave that false.")


def _one_by_one(risk: Risk, chances: Table, outcomes: Table) -> Array:
    """Return the certainty equivalents of many gambles, by vectorising `risk.equivalent`.

    `chances` and `outcomes` each have one array for each of the K outcomes, and each position in
    those arrays is one gamble. A gamble with no uncertainty is worth its sure amount.
    """

    def one(x: Array, p: Array, sure: Array, *values: Array) -> Array:
        """Return the certainty equivalent of outcomes `x` at chances `p`, or their mean if `sure`.

        `values` are the parameters of `risk`.
        """
        # A standard deviation has no derivative at a sure amount, so a coin toss stands in there.
        toss = jnp.arange(len(x), dtype=x.dtype), jnp.full_like(p, 1 / len(p))
        gamble = (jnp.where(sure, *pair) for pair in zip(toss, (x, p), strict=True))
        equivalent = at_full_precision(risk._filled(iter(values)).equivalent)
        return jnp.where(sure, jnp.sum(p * x), equivalent(*gamble))

    if len(outcomes) == 1:
        return outcomes[0]
    sure = _agree(outcomes) | (highest(chances) >= 1)
    arguments = stack(outcomes, -1), stack(chances, -1), sure, *risk.params.values()
    signature = "(k),(k),()" + ",()" * len(risk.params) + "->()"
    return jnp.vectorize(one, signature=signature)(*arguments)


def _agree(outcomes: Table) -> Array:
    """Tell, for each gamble, whether all its outcomes are equal up to rounding.

    `outcomes` has one array for each of the K outcomes, and each position in those arrays is one
    gamble. A gamble with equal outcomes is a sure amount, whatever the attitude to risk.
    """
    outcomes = lax.stop_gradient(outcomes)
    top, bottom = highest(outcomes), -highest(each(jnp.negative, outcomes))
    return top - bottom <= tie_tolerance(top.dtype) * abs(top)


class _OfTables(Risk):
    """A built-in attitude to risk, whose formula `_for_all` values many gambles at once.

    If a user's subclass overrides `equivalent`, that method is vectorised instead.
    """

    def equivalent(self, outcomes: Float[Array, " K"], probabilities: Float[Array, " K"]) -> Array:
        return self._for_all(probabilities)(outcomes)

    def _given(self, chances: Table) -> Callable[[Table], Array]:
        own = type(self).equivalent is not _OfTables.equivalent
        return super()._given(chances) if own else self._for_all(chances)

    def _for_all(self, chances: Table) -> Callable[[Table], Array]:
        """Fix many gambles' probabilities, and return a map from their outcomes to their values.

        A gamble's value is its certainty equivalent, by the subclass's own formula. `chances` and
        the outcomes each have one array for each of the K outcomes.
        """
        raise NotImplementedError


class Entropic(_OfTables):
    """-log E[exp(-eta X)] / eta: constant absolute risk aversion.

    Args:
        eta: The aversion, for each unit of reward. It is the mean at 0, and seeks risk below.

    >>> print(f"{Entropic(eta=0.05)([100, 0, -20], [0.1, 0.5, 0.4]):.3f}")
    -9.249
    """

    eta: Parameter = parameter()
    translation_invariant: ClassVar[bool] = True
    _sharp: ClassVar[bool] = False

    def _for_all(self, chances: Table) -> Callable[[Table], Array]:
        return Partial(_entropic, self.eta, chances)


def _entropic(eta: Array, chances: Table, outcomes: Table) -> Array:
    """Return the certainty equivalent -log E[exp(-eta X)] / eta of each gamble X.

    `chances` and `outcomes` each have one array for each of the K outcomes. Near eta = 0 a series
    in the cumulants keeps the result accurate.
    """
    # Deviations are from an outcome first, so that those of a sure amount are exactly zero.
    gaps = each(lambda x: x - outcomes[0], outcomes)
    centre = mean(chances, gaps)
    gaps = each(lambda x: x - centre, gaps)
    logs = each(lambda p, x: jnp.where(p > 0, -eta * x, 0), chances, gaps)
    top = lax.stop_gradient(highest(logs))
    # Near eta = 0 the logarithm loses its digits, and the series of cumulants takes over.
    near = highest(each(abs, lax.stop_gradient(logs))) < float(jnp.finfo(top.dtype).eps) ** 0.2
    small = each(lambda x: jnp.where(near, x, 0), gaps)
    second, third, fourth = (mean(chances, each(lambda x, n=n: x**n, small)) for n in (2, 3, 4))
    series = eta * (second / 2 - eta * (third / 6 - eta * (fourth - 3 * second**2) / 24))
    log_mean = top + jnp.log(mean(chances, each(lambda x: jnp.exp(x - top), logs)))
    return outcomes[0] + centre - jnp.where(near, series, log_mean / jnp.where(near, 1, eta))


class CVaR(_OfTables):
    """The conditional value at risk: the mean of the worst `alpha` of the probability.

    Args:
        alpha: In (0, 1]. It is the mean at 1, and tends to the worst outcome at 0.

    >>> print(f"{CVaR(alpha=0.5)([100, 0, -20], [0.1, 0.5, 0.4]):.0f}")
    -16
    """

    alpha: Parameter = parameter(0, 1, open_low=True)
    translation_invariant: ClassVar[bool] = True

    def _for_all(self, chances: Table) -> Callable[[Table], Array]:
        return Partial(_cvar, self.alpha, chances)


def _cvar(alpha: Array, chances: Table, outcomes: Table) -> Array:
    """Return each gamble's conditional value at risk: the mean of its worst `alpha` share.

    `chances` and `outcomes` each have one array for each of the K outcomes.
    """

    def share(p: Array, below: Array) -> Array:
        """Return an outcome's weight in the mean over the worst `alpha` of the probability.

        `p` is its probability, and `below` is the total probability of the worse outcomes.
        """
        # At alpha = 1 the best outcome must count as cut despite rounding, or there is no slope.
        room, rounding = alpha - below, 4 * jnp.finfo(p.dtype).eps
        # Written so, the slope is exactly zero while alpha is below the worst outcome's chance.
        return jnp.where(room > p + rounding, p / alpha, jnp.where(room > 0, 1 - below / alpha, 0))

    shares = each(share, chances, ranks.chance_below(chances, outcomes))
    return outcomes[0] + mean(shares, each(lambda x: x - outcomes[0], outcomes))


class Prospect(_OfTables):
    """The sure amount with the same cumulative prospect value (Tversky and Kahneman 1992).

    Gains and losses are measured from 0, and have the utilities x^c and -lambda (-x)^c. The chance
    p of doing at least as well as a gain, or as badly as a loss, has the weight

        w(p) = p^g / (p^g + (1 - p)^g)^(1 / g)

    Args:
        curvature: c, above 0.
        loss_aversion: lambda, above 0.
        gain_weighting: g for gains. It is at least 0.28, below which w would not always rise.
        loss_weighting: g for losses.

    >>> print(f"{Prospect(0.88, 2.25, 0.61, 0.69)([100, 0, -20], [0.1, 0.5, 0.4]):.3f}")
    -0.670
    """

    curvature: Parameter = parameter(0, open_low=True, default=1.0)
    loss_aversion: Parameter = parameter(0, open_low=True, default=1.0)
    gain_weighting: Parameter = parameter(0.28, default=1.0)
    loss_weighting: Parameter = parameter(0.28, default=1.0)

    def _for_all(self, chances: Table) -> Callable[[Table], Array]:
        weights = (
            ranks.decision_weights(Partial(_weight, g), chances)
            for g in (self.gain_weighting, self.loss_weighting)
        )
        return Partial(_prospect, self, chances, *weights)


def _prospect(risk: Prospect, chances: Table, gains: Any, losses: Any, outcomes: Table) -> Array:
    """Return each gamble's certainty equivalent under cumulative prospect theory.

    `chances` and `outcomes` each have one array for each of the K outcomes. `gains(-outcomes)` and
    `losses(outcomes)` give each outcome's decision weight as a gain and as a loss.
    """

    def term(x: Array, as_gain: Array, as_loss: Array) -> Array:
        """Return the utility of the outcome `x / size`, times its weight as a gain or as a loss."""
        weight = jnp.where(x >= 0, as_gain, -risk.loss_aversion * as_loss)
        return weight * _power(jnp.where(x >= 0, x, -x) * (1 / size), curvature)

    # The inverse utility magnifies rounding by 1 / c, which a fit would take for a better model.
    curvature = jnp.maximum(risk.curvature, float(jnp.finfo(outcomes[0].dtype).eps) ** 0.5)
    # Outcomes are in units of the largest, so that no power overflows.
    size = (
        lax.stop_gradient(highest(each(abs, outcomes))) + jnp.finfo(outcomes[0].dtype).tiny ** 0.4
    )
    value = total(each(term, outcomes, gains(each(jnp.negative, outcomes)), losses(outcomes)))
    gain = value >= 0
    amount = _power(value * jnp.where(gain, 1, -1 / risk.loss_aversion), 1 / curvature)
    return jnp.where(
        _agree(outcomes), mean(chances, outcomes), jnp.where(gain, size, -size) * amount
    )


def _weight(g: Array, p: Array, rest: Array) -> Array:
    """Return the probability weight w(p) = p^g / (p^g + rest^g)^(1 / g), where rest = 1 - p.

    `rest` is passed in because w is so steep at 1 that the rounding of a subtraction would show.
    """
    own = _power(p, g)
    return own * _power(own + _power(rest, g), -1 / g)


def _power(x: Array, exponent: Array) -> Array:
    """Return x^exponent, and 0 at x = 0. The slope at 0 is 1 if the exponent is 1, and else 0."""
    real = x > jnp.finfo(x.dtype).tiny ** 0.4
    return jnp.where(real, jnp.exp(exponent * jnp.log(jnp.where(real, x, 1))), x * (exponent == 1))
