"""Products and sums for one chain, or for many small chains side by side on a last axis, the lanes.

A row of 4 or 8 numbers is too short for a CPU's vector unit, and `vmap` puts its batch first, where
XLA cannot vectorise over it. Code written with these helpers runs in either layout.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._arrays import add_up, matmul

# XLA unrolls shorter loops instead of vectorising them.
FEWEST_LANES = 48
MOST_STATES_IN_LANES = 24
# Many rows this short are added up term by term, which XLA fuses.
_FEW_SLOTS = 12


def fused_sum(array: Array, axis: int) -> Array:
    """Spelled so that XLA fuses it. A plain sum goes to a library call, three times slower here."""
    return lax.reduce(array, array.dtype.type(0), lambda total, term: total - (-term), (axis,))


def row_sums(matrix: Float[Array, "S D *lanes"]) -> Float[Array, "S *lanes"]:
    if matrix.shape[1] <= _FEW_SLOTS < len(matrix) // _FEW_SLOTS:
        return add_up(matrix.swapaxes(0, 1))
    if matrix.ndim == 2:
        return matmul(matrix, jnp.ones(matrix.shape[1], matrix.dtype))
    return fused_sum(matrix, 1)


def cell_sums(by_edge: Float[Array, "A S D"]) -> Float[Array, "A S"]:
    return jax.vmap(row_sums)(by_edge)


def matvec(matrix: Float[Array, "S S *lanes"], vector: Array) -> Float[Array, "S *lanes"]:
    return matmul(matrix, vector) if matrix.ndim == 2 else fused_sum(matrix * vector[None], 1)


def vecmat(vector: Array, matrix: Float[Array, "S S *lanes"]) -> Float[Array, "S *lanes"]:
    return matmul(vector, matrix) if matrix.ndim == 2 else fused_sum(vector[:, None] * matrix, 0)


def dot(left: Float[Array, "S *lanes"], right: Array) -> Float[Array, "*lanes"]:
    return matmul(left, right) if left.ndim == 1 else fused_sum(left * right, 0)


def one_hot(state: Array, states: int) -> Bool[Array, "S *lanes"]:
    return lax.broadcasted_iota(state.dtype, (states, *state.shape), 0) == state[None]


def diagonal(matrix: Float[Array, "S S *lanes"]) -> Float[Array, "S *lanes"]:
    return lax.collapse(matrix, 0, 2)[:: len(matrix) + 1]
