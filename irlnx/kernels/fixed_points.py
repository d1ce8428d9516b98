"""Solving x = f(x) by Newton's method, and differentiating the solution implicitly."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.sparse.linalg import gmres
from jaxtyping import Float

from irlnx import sharding
from irlnx.kernels.lasting_derivatives import with_derivatives_of
from irlnx.kernels.native import library, linear
from irlnx.kernels.operators.elimination import Elimination
from irlnx.kernels.status import Cause, Status, iterated

Map = Callable[[Array], Array]
"""A function from an array to another of the same shape."""

MAX_FACTORISED = 512
"""The most unknowns for which a linear system is factorised as a dense matrix.

A larger one is solved by iteration, unless it is a `Jacobian` whose factors stay sparse.
"""

_SWEEPS = 32
"""How many applications of a contracting map make one preconditioned step."""

_KRYLOV = 40
"""The dimension of the Krylov space between restarts of GMRES."""

_RESTARTS = 50
"""The most restarts of GMRES in a strict linear solve."""

_MAX_STEPS = 400
"""The most Newton steps, and the most rounds of Anderson acceleration."""

_REMEMBERED = 10
"""How many past iterates Anderson acceleration combines."""


class Jacobian(NamedTuple):
    """The linear map from x to sum_a weights[a] * (P[a] @ x) - drift * mean(x), in a known world.

    A Bellman operator's derivative has this form. Knowing so, a solver can factorise it sparsely.
    Nothing is differentiated through it.
    """

    world: Elimination
    weights: Float[Array, "A S"]
    drift: Float[Array, ""]

    def scaled(self, factor: Array) -> "Jacobian":
        """Return the map times a scalar `factor`."""
        return Jacobian(self.world, factor * self.weights, factor * self.drift)

    def solve(self, b: Array, transposed: bool) -> Array:
        """Solve x = b + J x, where J is this map or its transpose."""
        return linear.solve_sparse(*self, b, transposed, _solve_in_jax)


def tolerance(dtype: Any) -> float:
    """Return the largest relative residual that counts as converged.

    It is 6e-6 in float32, and 2e-12 in float64.
    """
    return float(jnp.finfo(dtype).eps) ** 0.75


def relative(error: Array, size: Array) -> Array:
    """Return the relative error max |error| / max |size|, which is zero if `error` is all zero."""
    tiny = jnp.finfo(error.dtype).tiny
    return jnp.max(jnp.abs(error)) / jnp.maximum(jnp.max(jnp.abs(size)), tiny)


def solve_linear(
    step: Map,
    b: Float[Array, "*x"],
    contracts: bool,
    strict: bool = True,
    jacobian: Jacobian | None = None,
) -> Float[Array, "*x"]:
    """Solve x = b + step(x) for x, where `step` is linear. The solution is differentiable.

    A small or sparse system is factorised. Any other is solved by restarted GMRES, with no matrix
    formed.

    Args:
        step: The linear map.
        b: The constant term.
        contracts: Whether `step` is a contraction, so that repeating it speeds up GMRES.
        strict: Whether to return NaN if GMRES does not converge. Otherwise it gets only a few
            restarts, and its last iterate is returned.
        jacobian: The same map as `step`, if it has that form and its factors stay sparse.
    """
    if jacobian is not None:
        return _solve_by(lambda x: x - step(x), b, jacobian.solve)
    if b.size <= MAX_FACTORISED:
        matrix = jax.jacfwd(lambda x: x - step(x))(jnp.zeros_like(b)).reshape(b.size, b.size)
        return _solve_dense(matrix, b.ravel()).reshape(b.shape)

    def iterate(operator: Map, b: Array) -> Array:
        """Solve operator(x) = b by restarted GMRES."""

        # A Krylov step carries information one transition. Where `step` contracts, solving
        # (I - step^n) x = (I + ... + step^(n-1)) b carries it n, at little more cost.
        def sweeps(x: Array, b: Any) -> Array:
            count = _SWEEPS if contracts else 1
            return lax.fori_loop(0, count, lambda _, x: b + x - operator(x), x)

        def error(x: Array) -> Array:
            return relative(b - operator(x), jnp.abs(x) + jnp.abs(b))

        def unfinished(state: tuple[Array, Array, Array, Array]) -> Array:
            _, now, before, restarts = state
            return _improving(now, before) & (restarts < (_RESTARTS if strict else 4))

        def restart(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
            x, now, _, restarts = state
            right = sweeps(jnp.zeros_like(b), b - operator(x))
            scale = jnp.maximum(jnp.max(jnp.abs(right)), jnp.finfo(b.dtype).tiny)
            change, _ = gmres(
                lambda y: y - sweeps(y, 0),
                right / scale,
                tol=float(jnp.finfo(b.dtype).eps) ** 0.5,
                restart=_KRYLOV,
                maxiter=1,
                solve_method="incremental",
            )
            x = x + jnp.where(jnp.isfinite(change).all(), scale * change, right)
            return x, error(x), now, restarts + 1

        zero = jnp.zeros_like(b)
        start = (zero, error(zero), jnp.array(jnp.inf, b.dtype), jnp.array(0))
        x, residual, _, _ = lax.while_loop(unfinished, restart, start)
        return jnp.where(residual <= tolerance(b.dtype), x, jnp.nan) if strict else x

    return lax.custom_linear_solve(lambda x: x - step(x), b, iterate, iterate)


def _solve_by(operator: Map, b: Array, solve: Callable[[Array, bool], Array]) -> Array:
    """Solve operator(x) = b by `solve(b, transposed)`, with derivatives taken from `operator`."""
    return lax.custom_linear_solve(
        operator, b, lambda _, b: solve(b, False), lambda _, b: solve(b, True)
    )


def _solve_dense(matrix: Float[Array, "N N"], b: Float[Array, " N"]) -> Float[Array, " N"]:
    """Solve matrix @ x = b, if possible without LAPACK, whose threads stall on a busy machine."""
    if not library.is_used() or sharding.is_partitioned((matrix, b)):
        return jnp.linalg.solve(matrix, b)
    product = functools.partial(jnp.matmul, matrix, precision=lax.Precision.HIGHEST)
    return _solve_by(product, b, functools.partial(linear.solve_dense, lax.stop_gradient(matrix)))


def _solve_in_jax(operator: Map, b: Array) -> Array:
    """Solve operator(x) = b, where x - operator(x) contracts, without its sparse factors."""
    return solve_linear(lambda x: x - operator(x), b, contracts=True)


def _improving(now: Array, before: Array) -> Array:
    """Tell whether to go on iterating, given the relative residual `now` and one step `before`.

    Iteration goes on above the tolerance. Below it, iteration goes on while each step halves the
    residual, down to rounding error: with gamma near 1, the error is many times the residual.
    """
    eps = jnp.finfo(now.dtype).eps
    return (now > tolerance(now.dtype)) | ((now > 2 * eps) & (now < before / 2))


def _accelerated(
    f: Map, start: Array, measure: Callable[[Array, Array], Array]
) -> tuple[Array, Array]:
    """Approach a fixed point of `f` from `start` by iterating `f`, with Anderson acceleration.

    This gives Newton's method a warm start in a large world, where a Newton step takes thousands of
    applications of `f` and is wasted while the policy is still changing. Nothing guarantees that it
    converges. `measure(x, f(x) - x)` gives the relative residual at x.

    Returns:
        The iterate with the least residual, and the number of rounds that were run.
    """
    floor = 2 * jnp.finfo(start.dtype).eps
    exactly = lax.Precision.HIGHEST

    def unfinished(state: tuple[Any, ...]) -> Array:
        *_, least, since, rounds = state
        patience = jnp.where(least <= tolerance(start.dtype), 2, 4 * _REMEMBERED)
        return (least > floor) & (since < patience) & (rounds < _MAX_STEPS)

    def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
        x, images, moves, best, least, since, rounds = state
        image = lax.fori_loop(0, 2 * _SWEEPS, lambda _, x: f(x), x)
        slot = rounds % _REMEMBERED
        residual = measure(image, f(image) - image)
        images, moves = images.at[slot].set(image), moves.at[slot].set(image - x)
        # The mixture of remembered images whose moves most nearly cancel.
        others = jnp.where(jnp.arange(_REMEMBERED)[:, None] <= rounds, moves[slot] - moves, 0)
        sizes = jnp.maximum(jnp.linalg.norm(others, axis=1), jnp.finfo(x.dtype).tiny)
        others /= sizes[:, None]
        gram = jnp.matmul(others, others.T, precision=exactly)
        gram += 8 * floor * jnp.eye(_REMEMBERED, dtype=x.dtype)
        mixture = jnp.linalg.solve(gram, jnp.matmul(others, moves[slot], precision=exactly)) / sizes
        x = image - jnp.matmul(mixture, image - images, precision=exactly)
        better = residual < least
        best = jnp.where(better, image, best)
        least = jnp.fmin(residual, least)
        since = jnp.where(better, 0, since + 1)
        return x, images, moves, best, least, since, rounds + 1

    blank = jnp.zeros((_REMEMBERED, len(start)), start.dtype)
    zero = jnp.zeros((), jnp.int32)
    state = (start, blank, blank, start, jnp.array(jnp.inf, start.dtype), zero, zero)
    *_, best, _, _, rounds = lax.while_loop(unfinished, advance, state)
    return best, rounds


class _Iterate(NamedTuple):
    """The state of Newton's method for x = f(x).

    Attributes:
        x: The current estimate of the fixed point.
        error: f(x) - x.
        residual: The relative size of the error.
        before: The residual one step earlier.
        damping: The inverse length of an implicit Euler step. At zero the step is Newton's.
        steps: How many steps have been tried.
    """

    x: Array
    error: Array
    residual: Array
    before: Array
    damping: Array
    steps: Array


def newton(
    f: Map,
    start: Float[Array, "*x"],
    monotone: bool,
    size: Array | float = 0.0,
    jacobian_at: Callable[[Array], Jacobian] | None = None,
) -> tuple[Float[Array, "*x"], Status]:
    """Solve x = f(x) by Newton's method, and return x with a `Status`. It is not differentiable.

    Args:
        f: The map.
        start: The first guess.
        monotone: Whether `f` is monotone and convex, as a max or soft Bellman operator is. Full
            Newton steps are then policy iteration, and always converge. For any other map they may
            cycle, so each step is an implicit Euler step along dx/dt = f(x) - x, whose length grows
            for as long as the linearisation proves accurate.
        size: A floor on the scale of x. Residuals are relative to max(|x|, size).
        jacobian_at: Gives the derivative of `f` at x, if that can be factorised sparsely.
    """
    large = monotone and start.size > MAX_FACTORISED
    rounds = jnp.zeros((), jnp.int32)

    def measure(x: Array, error: Array) -> Array:
        return relative(error, jnp.maximum(jnp.abs(x), size))

    def unfinished(search: _Iterate) -> Array:
        return _improving(search.residual, search.before) & (search.steps < _MAX_STEPS)

    def advance(search: _Iterate) -> _Iterate:
        x, error, residual, _, damping, steps = search
        if jacobian_at is None:
            slope = jax.linearize(f, x)[1]
            change = solve_linear(
                lambda y: slope(y) / (1 + damping), error / (1 + damping), monotone, not monotone
            )
        else:
            change = jacobian_at(x).scaled(1 / (1 + damping)).solve(error / (1 + damping), False)
        if large:
            # A step may change the policy in just one state of a long chain. Sweeps go on. Beside a
            # factorisation they are dear, so they begin only once the steps prove slow.
            most = _SWEEPS * _KRYLOV
            sweeps = most if jacobian_at is None else jnp.minimum(steps**2, most)
            change = lax.fori_loop(0, sweeps, lambda _, x: f(x), x + change) - x
        image = f(x + change)
        new_error = image - (x + change)
        new_x = x + change
        moved = _Iterate(new_x, new_error, measure(image, new_error), residual, damping, steps + 1)
        if monotone:
            return moved
        # Were f linear, the new error would be damping * change.
        surprise = jnp.linalg.norm(new_error - damping * change) / jnp.linalg.norm(error)
        factor = jnp.clip(jnp.nan_to_num(3 * surprise, nan=4.0), 0.1, 4.0)
        kept = jax.tree.map(lambda new, old: jnp.where(surprise < 1, new, old), moved, search)
        # Where f is steep, rounding x alone leaves a large error. The step shows how near x is.
        nearness = jnp.fmin(kept.residual, measure(x, (1 + damping) * change))
        return kept._replace(
            residual=nearness, before=residual, damping=damping * factor, steps=steps + 1
        )

    if large and jacobian_at is None:
        start, rounds = _accelerated(f, start, measure)
    elif large and jacobian_at is not None:
        # With a low discount these sweeps leave little to factorise for. If not, they cost no more
        # than two steps.
        start = lax.fori_loop(0, jacobian_at(start).world.sweeps, lambda _, x: f(x), start)
    image = f(start)
    residual = measure(image, image - start)
    first = _Iterate(
        start,
        image - start,
        residual,
        residual if large and jacobian_at is None else jnp.array(jnp.inf, start.dtype),
        jnp.array(0.0 if monotone else 1.0, start.dtype),
        jnp.zeros((), jnp.int32),
    )
    last = lax.while_loop(unfinished, advance, first)
    steps = last.steps + rounds
    status = iterated(last.residual, steps, tolerance(start.dtype), Cause.NO_FIXED_POINT)
    return last.x, status.requiring(~jnp.isnan(last.residual), Cause.OVERFLOW)


def fixed_point(f: Map, start: Float[Array, "*x"], size: Array) -> Float[Array, "*x"]:
    """Solve x = f(x) from `start` by damped Newton steps, with implicit derivatives.

    `f` need not be monotone. Residuals are relative to max(|x|, size). No status is returned, so
    the caller must check that the result is a fixed point.
    """
    explicit, parameters = jax.closure_convert(f, start)
    start, size, parameters = lax.stop_gradient((start, size, parameters))
    found, _ = newton(lambda x: explicit(x, *parameters), start, False, size)
    return implicit(f, found, contracts=False)


def implicit(
    f: Map,
    solution: Float[Array, "*x"],
    contracts: bool,
    jacobian: Jacobian | None = None,
) -> Float[Array, "*x"]:
    """Return `solution`, a fixed point of `f`, with derivatives by the implicit function theorem.

    The result is then differentiable in whatever `f` closes over.

    Args:
        f: The map.
        solution: A point with f(x) = x.
        contracts: Whether `f` is a contraction, which speeds up the linear solve.
        jacobian: The derivative of `f` at the solution, if that can be factorised sparsely.
    """

    def tangent(linearised: Map, b: Array) -> Array:
        return solve_linear(lambda x: x - linearised(x), b, contracts, jacobian=jacobian)

    def as_root(point: Array) -> Array:
        return lax.custom_root(lambda x: x - f(x), point, lambda _, x: x, tangent)

    return with_derivatives_of(as_root, solution)
