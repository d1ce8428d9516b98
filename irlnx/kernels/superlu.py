"""The sparse system (I - M) x = b by SciPy's SuperLU, where the compiled kernels are not used."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse


def sparse_order(rows: np.ndarray, columns: np.ndarray, size: int) -> np.ndarray:
    """Return each state's place in a minimum-degree order, given where M has entries."""
    return _factorised(rows, columns, np.full(len(rows), 0.5 / len(rows)), size).perm_c


def solve(rows: Any, columns: Any, weights: Array, b: Array, transposed: bool) -> Array:
    """Solve (I - M) x = b, or the transposed system, on the host. A singular one gives NaN.

    M has the float64 `weights` at these `rows` and `columns`, and `b` is [S, G].
    """
    # A callback runs on a thread that has no x64 mode, so each float goes to it as two integers.
    words = [lax.bitcast_convert_type(x, jnp.uint32) for x in (weights, b)]
    on_host = functools.partial(_solved, transposed=transposed)
    like = jax.ShapeDtypeStruct(words[1].shape, jnp.uint32)
    found = jax.pure_callback(on_host, like, rows, columns, *words, vmap_method="sequential")
    return lax.bitcast_convert_type(found, b.dtype)


def _solved(rows: Any, columns: Any, weights: Any, b: Any, transposed: bool) -> np.ndarray:
    """Do the work of `solve`, on floats that are each viewed as two integers."""
    weights, b = (np.asarray(x).view(np.float64)[..., 0] for x in (weights, b))
    try:
        factors = _factorised(np.asarray(rows), np.asarray(columns), weights, len(b))
        found = factors.solve(b, "T" if transposed else "N")
    except RuntimeError:
        found = np.full(b.shape, np.nan)
    return np.ascontiguousarray(found)[..., None].view(np.uint32)


def _factorised(rows: np.ndarray, columns: np.ndarray, weights: np.ndarray, size: int) -> Any:
    """Return the LU factors of I - M. With no pivoting, even tiny entries of x are accurate."""
    from scipy.sparse.linalg import splu

    matrix = sparse.csc_array((weights, (rows, columns)), (size, size))
    system = sparse.eye_array(size, format="csc") - matrix
    return splu(system, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
