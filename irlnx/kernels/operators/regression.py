"""The expectation as a regression of v(x') on a basis of x, for each action.

Values are held at M anchor observations, and at one more state for an episode's end. They are
projected on the basis, whose expectation one step later is a K by K matrix for each action. So a
backup costs the same however many transitions were logged.

Least squares is no contraction: where an action was seldom taken it overshoots, and the recursion
would magnify that without end. A true expectation lies within the range of the values, so the
prediction is clipped to that range. That keeps every value as bounded as in a tabular world, at the
price of linearity.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Integer

from irlnx.kernels.actions import Table
from irlnx.kernels.aggregated.aggregation import Reward, Statistic, unchanged
from irlnx.kernels.operators.expectation import Expectation, ExpectedUpdate, Update
from irlnx.kernels.operators.storage import widen
from irlnx.pytree import AnyArray, array_module

_NEVER = 1e-8
"""A transition frequency below this is taken to be rounding error."""

_SPARSE = 0.1
"""The largest share of the states for which gathering successors beats a matrix product."""


class Regression(Expectation):
    """The expectation over next observations in a sampled world, estimated by least squares.

        E[v(X') | x, a] = basis(x) @ coefficients[a] @ (projection @ v(anchors), v(end))

    Values v are given at M anchor observations, followed by one state for the end of an episode.

    Attributes:
        basis: The K basis functions at each observation where the expectation is wanted. The row
            for the end state is zero.
        coefficients: For each action, the regression of the next observation's basis on the present
            one. The last column predicts the probability that the episode ends.
        projection: The map from values at the anchors to their least-squares weights on the basis.
    """

    basis: Float[AnyArray, "rows K"]
    coefficients: Float[AnyArray, "groups inputs targets"]
    projection: Float[AnyArray, "K M"]

    linear: ClassVar[bool] = False

    @property
    def stacks(self) -> bool:
        """True, since a regression always stacks its results over actions."""
        return True

    @property
    def estimates(self) -> Float[Array, " estimates"]:
        """The regression's coefficients and then its projection matrix, as one flat vector."""
        return jnp.concatenate([self.coefficients.ravel(), self.projection.ravel()])

    def with_estimates(self, estimates: Float[Array, " estimates"]) -> "Regression":
        """Return a copy whose coefficients and projection are read from the vector `estimates`."""
        coefficients, projection = jnp.split(estimates, [self.coefficients.size])
        moved = self._with(projection=projection.reshape(self.projection.shape))
        return moved.with_coefficients(coefficients.reshape(self.coefficients.shape))

    def with_coefficients(
        self, coefficients: Float[AnyArray, "groups inputs targets"]
    ) -> "Regression":
        """Return a copy that predicts the next values with these coefficients in place of its own.

        Inference uses it to see how a likelihood would change under another estimate.
        """
        return self._with(coefficients=coefficients)

    def ending(self, chance: float) -> "Regression":
        """Return the regression of a world in which each step has a further `chance` of ending.

        For the expected future value, that acts as an extra discount factor of 1 - chance.
        """
        coefficients = (1 - chance) * np.asarray(self.coefficients)
        coefficients[:, 0, -1] += chance  # The first function of the basis is 1.
        return self.with_coefficients(coefficients)

    def at(self, basis: Float[AnyArray, "rows K"]) -> "Regression":
        """Return the same regression, set to predict at other observations, given their `basis`."""
        return self._with(basis=basis)

    def expect(self, values: Float[Array, "states *batch"]) -> Table:
        """Predict E[values(X') | x, a] as [A, rows, ...], clipped to the range that is possible.

        `values` has a row for each anchor, and a last row for the end of an episode.
        """
        weights = jnp.concatenate([product(self.projection, values[:-1]), values[-1:]])
        expected = self._at_rows(product(self.coefficients, weights))
        return self._in_range(expected, *self._range(values, expected.ndim))

    def _at_rows(
        self, weights: Float[Array, "groups inputs *rest"]
    ) -> Float[Array, "A rows *rest"]:
        """Evaluate, for each action and row, the linear function that has these coefficients."""
        return jnp.swapaxes(product(self.basis, jnp.swapaxes(weights, 0, 1)), 0, 1)

    def _range(self, values: Array, ndim: int) -> tuple[Array, Array]:
        """Return the least and the greatest that a true expectation of `values` could be.

        With p the predicted chance of ending, they are p * v(end) + (1 - p) * v, where v is the
        least or the greatest value at the anchors. Each has `ndim` axes.
        """
        chance = jnp.clip(self._at_rows(self.coefficients[..., -1]), 0, 1)
        ending = widen(chance, ndim)
        going = widen(self.basis[:, 0] - chance, ndim)
        low, high = (
            ending * values[-1] + going * x for x in (values[:-1].min(0), values[:-1].max(0))
        )
        return low, high

    def _in_range(self, expected: Array, low: Array, high: Array) -> Array:
        """Clip the predictions `expected` to the range of any true expectation."""
        return _within(expected, low, high)

    def expected_update(self, reward: Reward, infinite: bool) -> ExpectedUpdate:
        """Return a function `(update, mix, tau)` that estimates E[update(R, tau(X')) | x, a].

        `reward` is [rows, A]. A quantity that does not depend on the observation and action is
        regressed once. Any other is evaluated at every anchor for each pair, and averaged with the
        regression's weights on the anchors.
        """
        paid = jax.tree.map(jnp.transpose, reward)
        on_anchors = product(self.coefficients[..., :-1], self.projection)
        on_states = jnp.concatenate([on_anchors, self.coefficients[..., -1:]], -1)

        def expected(update: Update, mix: Any, later: Statistic) -> Any:
            def mean(function: Callable[..., Any], *rows: Array) -> Any:
                def for_pair(weights: Array, reward: Reward, *own: Array) -> Any:
                    def spread(x: Array) -> Array:
                        return jnp.broadcast_to(x, (len(weights), *x.shape))

                    reward, own = jax.tree.map(spread, (reward, own))
                    values = function(update(reward, later), *own)
                    return jax.tree.map(
                        lambda x: _within(product(weights, x), x.min(0), x.max(0)), values
                    )

                if update is unchanged and not rows:
                    return jax.tree.map(self.expect, function(later))
                return jax.vmap(jax.vmap(for_pair))(self._at_rows(on_states), paid, *rows)

            return mix(mean)

        return expected


class SmoothRegression(Regression):
    """A regression on the products of the basis with J functions of a continuous action.

    Its `coefficients` are [1, J * K, K + 1]: the actions form one group.

    Attributes:
        loadings: The value of each of those functions at each node of the box of actions.
    """

    loadings: Float[AnyArray, "A J"]

    def _at_rows(self, weights: Array) -> Array:
        by_function = weights.reshape(self.loadings.shape[1], -1, *weights.shape[2:])
        return product(self.loadings, super()._at_rows(by_function))

    def _in_range(self, expected: Array, low: Array, high: Array) -> Array:
        """Cut the predictions from above, and lift all of a row's if even its best is too low.

        An extreme action often leads beyond the anchors, where the value is truly below theirs. A
        cut from below would flatten Q there. Lifting keeps its shape, and V bounded all the same.
        """
        lift = (_within(expected, low, jnp.maximum(low, expected)) - expected).min(0)
        return _within(expected + lift, jnp.minimum(expected + lift, high), high)


class Frequencies(Regression):
    """A regression on a one-hot basis, which is applied as a table of transition frequencies.

    Attributes:
        successors: The states that may follow each state and action, padded with some that do not;
            or None if `chances` covers all states.
        chances: The probabilities of those states.
    """

    successors: Integer[AnyArray, "A rows width"] | None
    chances: Float[AnyArray, "A rows width"]

    linear: ClassVar[bool] = True

    @classmethod
    def of(cls, regression: Regression) -> "Frequencies":
        """Build the table of transition probabilities that a one-hot `regression` amounts to.

        With one basis function for each state, regressing the next state on the current one gives
        how often each next state was seen. The regression's arrays must be NumPy's, not traced.
        """
        chances = _on_states(regression)
        width = 2 ** int(np.ceil(np.log2(np.sum(chances > _NEVER, -1).max())))
        fields = regression.basis, regression.coefficients, regression.projection
        if width > _SPARSE * chances.shape[-1]:
            return cls(*fields, None, chances)
        successors = np.argsort(-chances, -1)[..., :width].astype(np.int32)
        return cls(*fields, successors, np.take_along_axis(chances, successors, -1))

    def at(self, basis: Float[AnyArray, "rows K"]) -> Regression:
        return Regression(basis, self.coefficients, self.projection)

    def with_coefficients(
        self, coefficients: Float[AnyArray, "groups inputs targets"]
    ) -> "Frequencies":
        """Return a copy with these regression coefficients, and the frequencies that they imply."""
        moved = self._with(coefficients=coefficients)
        chances = _on_states(moved)
        if self.successors is not None:
            chances = array_module(chances).take_along_axis(chances, self.successors, -1)
        return moved._with(chances=chances)

    def expect(self, values: Float[Array, "states *batch"]) -> Table:
        """Return E[values(S') | s, a] as [A, rows, ...], under the transition frequencies."""
        if self.successors is None:
            return product(self.chances, values)
        following = values[self.successors]
        return jnp.sum(widen(self.chances, following.ndim) * following, 2)


def _on_states(regression: Regression) -> Float[AnyArray, "A rows states"]:
    """Return the transition matrix that a regression implies, as [A, rows, states].

    Entry [a, x, s] is the weight of state s's value in the predicted E[v(X') | x, a]. The states
    are the anchor observations and then the end of an episode. The result is a NumPy array if the
    coefficients are.
    """
    coefficients = regression.coefficients
    xp = array_module(coefficients)
    with jax.default_matmul_precision("highest"):
        on_anchors = coefficients[..., :-1] @ xp.asarray(regression.projection)
        basis = xp.asarray(regression.basis)
        return basis @ xp.concatenate([on_anchors, coefficients[..., -1:]], -1)


def _within(x: Array, low: Array, high: Array) -> Array:
    """Clip `x` to [low, high], widened slightly so that rounding error alone never triggers it."""
    # Where the two are equal, as at a reward of zero, rounding must not set the gradient.
    slack = jnp.finfo(x.dtype).eps ** 0.6 * lax.stop_gradient(abs(low) + abs(high))
    # The cut is continuous, or the recursion might have no fixed point.
    low, high = low - slack, high + slack
    return jnp.where(x < low, low, jnp.where(x > high, high, x))


def product(matrix: AnyArray, x: AnyArray) -> Array:
    """Contract the last axis of `matrix` with the first of `x`, at full precision on any device."""
    return jnp.tensordot(matrix, x, 1, precision=lax.Precision.HIGHEST)
