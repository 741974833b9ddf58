"""The set K of occupancies that some design can reach, and projection onto its equalities.

K = {κ ≥ 0 : Σκ = 1, and the flow out of each state equals the flow into it}. With multipliers λ for
the total and v for the flows, a cell's price is c(a,x) = λ + Σ_y P(a,x,y) (v(x) − v(y)), and every κ
in K has Σ κc = λ.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, Float

from .._arrays import matmul
from ..markov._lanes import row_sums


class Multipliers(NamedTuple):
    total: Float[Array, ""]
    flows: Float[Array, " S"]


def prices(transitions: Array, multipliers: Multipliers) -> Float[Array, "A S"]:
    """Each cell's price, from differences of v, which stay accurate where v itself is large."""
    drops = multipliers.flows[:, None] - multipliers.flows[None]
    return multipliers.total + jax.vmap(row_sums)(transitions * drops[None])


def net_outflows(transitions: Array) -> Float[Array, "A S S"]:
    """I − P for each arm, with a diagonal that is summed rather than subtracted."""
    identity = jnp.eye(transitions.shape[1], dtype=transitions.dtype)[None]
    moves = transitions * (1 - identity)
    return identity * jax.vmap(row_sums)(moves)[..., None] - moves


def project(
    outflows: Array, at_root: Array, scale: Array, residual: Array
) -> tuple[Float[Array, "A S"], Multipliers]:
    """Remove from a residual what prices can explain, by least squares with weights scale².

    Returns what is left, and the change of multipliers that leaves it. One flow equality follows
    from the others, so the root's makes way for the total.
    """
    constraints = lax.collapse(outflows * (1 - at_root[None, None]) + at_root[None, None], 0, 2)
    weighted = scale.reshape(-1, 1) * constraints
    # Scales span dozens of orders of magnitude; unscaled columns would underflow when squared.
    sizes = abs(weighted).max(axis=0)
    change = _least_squares(weighted / sizes[None], -(scale * residual).ravel()) / sizes
    left = residual + matmul(constraints, change).reshape(residual.shape)
    return left, Multipliers(matmul(at_root, change), change * (1 - at_root))


def _least_squares(matrix: Array, target: Array) -> Array:
    """By Cholesky, or by QR, which costs three times as much, when that would lose its digits."""
    factor = lax.linalg.cholesky(matmul(matrix.T, matrix), symmetrize_input=False)
    solution = cho_solve((factor, True), matmul(target, matrix))
    sound = (jnp.diagonal(factor) ** 2 > 1000 * jnp.finfo(matrix.dtype).eps).all()

    def by_qr(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        # The zero ties the factorisation to the loop, so that XLA cannot hoist it out.
        columns = jnp.column_stack([matrix, target]) + carry[0].astype(matrix.dtype)
        upper = jnp.linalg.qr(columns, mode="r")[: len(factor)]
        return jnp.bool_(True), solve_triangular(upper[:, :-1], upper[:, -1])

    # Unlike `cond` under `vmap`, a loop does not run when no element of the batch needs it.
    return lax.while_loop(lambda carry: ~carry[0], by_qr, (sound, solution))[1]
