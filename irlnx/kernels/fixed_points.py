"""Solving x = f(x) by Newton's method, and differentiating the solution implicitly."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.sparse.linalg import gmres
from jaxtyping import Float

from irlnx.kernels.status import Cause, Status, iterated

Map = Callable[[Array], Array]

MAX_FACTORISED = 512
"""Most unknowns for which a linear system is factorised. Larger ones are never formed."""

_SWEEPS = 32
_KRYLOV = 40
_RESTARTS = 50
_MAX_STEPS = 400
_REMEMBERED = 10


def tolerance(dtype: Any) -> float:
    """Largest relative residual that counts as converged: 6e-6 in float32, 2e-12 in float64."""
    return float(jnp.finfo(dtype).eps) ** 0.75


def relative(error: Array, size: Array) -> Array:
    """max |error| / max |size|, and zero when there is no error."""
    tiny = jnp.finfo(error.dtype).tiny
    return jnp.max(jnp.abs(error)) / jnp.maximum(jnp.max(jnp.abs(size)), tiny)


def solve_linear(
    step: Map, b: Float[Array, "*x"], contracts: bool, strict: bool = True
) -> Float[Array, "*x"]:
    """The x with x = b + step(x), for a linear `step`. If `strict`, NaN where iterating fails."""
    if b.size <= MAX_FACTORISED:
        matrix = jax.jacfwd(lambda x: x - step(x))(jnp.zeros_like(b)).reshape(b.size, b.size)
        return jnp.linalg.solve(matrix, b.ravel()).reshape(b.shape)

    def iterate(operator: Map, b: Array) -> Array:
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


def _improving(now: Array, before: Array) -> Array:
    """Go on past the tolerance while it pays: with gamma near 1, the error is many residuals."""
    eps = jnp.finfo(now.dtype).eps
    return (now > tolerance(now.dtype)) | ((now > 2 * eps) & (now < before / 2))


def _accelerated(
    f: Map, start: Array, measure: Callable[[Array, Array], Array]
) -> tuple[Array, Array]:
    """The best of Anderson's extrapolations from rounds of sweeps of `f`, and how many there were.

    A Newton step in a large world takes thousands of sweeps, and is wasted while the policy is
    still changing. These sweeps improve the policy as they go, but nothing guarantees that they
    converge, so Newton's method has the last word.
    """
    floor, exactly = 2 * jnp.finfo(start.dtype).eps, lax.Precision.HIGHEST

    def unfinished(state: tuple[Any, ...]) -> Array:
        *_, least, since, rounds = state
        patience = jnp.where(least <= tolerance(start.dtype), 2, 4 * _REMEMBERED)
        return (least > floor) & (since < patience) & (rounds < _MAX_STEPS)

    def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
        x, images, moves, best, least, since, rounds = state
        image = lax.fori_loop(0, 2 * _SWEEPS, lambda _, x: f(x), x)
        slot, residual = rounds % _REMEMBERED, measure(image, f(image) - image)
        images, moves = images.at[slot].set(image), moves.at[slot].set(image - x)
        # The mixture of remembered images whose moves most nearly cancel.
        others = jnp.where(jnp.arange(_REMEMBERED)[:, None] <= rounds, moves[slot] - moves, 0)
        sizes = jnp.maximum(jnp.linalg.norm(others, axis=1), jnp.finfo(x.dtype).tiny)
        others /= sizes[:, None]
        gram = jnp.matmul(others, others.T, precision=exactly) + 8 * floor * jnp.eye(
            _REMEMBERED, dtype=x.dtype
        )
        mixture = jnp.linalg.solve(gram, jnp.matmul(others, moves[slot], precision=exactly)) / sizes
        x = image - jnp.matmul(mixture, image - images, precision=exactly)
        better = residual < least
        kept = (
            jnp.where(better, image, best),
            jnp.fmin(residual, least),
            jnp.where(better, 0, since + 1),
        )
        return x, images, moves, *kept, rounds + 1

    blank, zero = jnp.zeros((_REMEMBERED, len(start)), start.dtype), jnp.zeros((), jnp.int32)
    state = (start, blank, blank, start, jnp.array(jnp.inf, start.dtype), zero, zero)
    *_, best, _, _, rounds = lax.while_loop(unfinished, advance, state)
    return best, rounds


class _Search(NamedTuple):
    x: Array
    error: Array
    residual: Array
    before: Array
    damping: Array
    steps: Array


def newton(
    f: Map, start: Float[Array, "*x"], monotone: bool, size: Array | float = 0.0
) -> tuple[Float[Array, "*x"], Status]:
    """A fixed point of `f`, with residuals relative to max(|x|, size). Not differentiable.

    For a monotone convex `f`, such as a max or soft Bellman operator, full Newton steps are policy
    iteration and always converge. For any other they may cycle, so each is an implicit Euler step
    along dx/dt = f(x) - x, whose length grows for as long as the linearisation proves accurate.
    """

    large, rounds = monotone and start.size > MAX_FACTORISED, jnp.zeros((), jnp.int32)

    def measure(x: Array, error: Array) -> Array:
        return relative(error, jnp.maximum(jnp.abs(x), size))

    def unfinished(search: _Search) -> Array:
        return _improving(search.residual, search.before) & (search.steps < _MAX_STEPS)

    def advance(search: _Search) -> _Search:
        x, error, residual, _, damping, steps = search
        slope = jax.linearize(f, x)[1]
        change = solve_linear(
            lambda y: slope(y) / (1 + damping), error / (1 + damping), monotone, not monotone
        )
        if large:
            # A step may change the policy in just one state of a long chain. Sweeps go on.
            change = lax.fori_loop(0, _SWEEPS * _KRYLOV, lambda _, x: f(x), x + change) - x
        image = f(x + change)
        new_error = image - (x + change)
        moved = _Search(
            x + change, new_error, measure(image, new_error), residual, damping, steps + 1
        )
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

    if large:
        start, rounds = _accelerated(f, start, measure)
    image = f(start)
    residual = measure(image, image - start)
    first = _Search(
        start,
        image - start,
        residual,
        residual if large else jnp.array(jnp.inf, start.dtype),
        jnp.array(0.0 if monotone else 1.0, start.dtype),
        jnp.zeros((), jnp.int32),
    )
    last = lax.while_loop(unfinished, advance, first)
    status = iterated(
        last.residual, last.steps + rounds, tolerance(start.dtype), Cause.NO_FIXED_POINT
    )
    return last.x, status.requiring(~jnp.isnan(last.residual), Cause.OVERFLOW)


def fixed_point(f: Map, start: Float[Array, "*x"], size: Array) -> Float[Array, "*x"]:
    """`newton` and `implicit` in one, for an `f` that need not be monotone. Check what it gives."""

    def search(error: Map, start: Array) -> Array:
        return newton(lambda x: x - error(x), start, False, lax.stop_gradient(size))[0]

    return implicit(f, start, False, search)


def implicit(
    f: Map, solution: Float[Array, "*x"], contracts: bool, search: Any = lambda _, x: x
) -> Float[Array, "*x"]:
    """`solution`, a fixed point of `f`, with the derivatives that the equation gives it."""

    def tangent(linearised: Map, b: Array) -> Array:
        return solve_linear(lambda x: x - linearised(x), b, contracts)

    return lax.custom_root(lambda x: x - f(x), solution, search, tangent)
