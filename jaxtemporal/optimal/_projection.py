"""The set K of occupancies that some design can reach, and projection onto its equalities.

K = {κ ≥ 0 : Σκ = 1, and the flow out of each state equals the flow into it}. With multipliers λ
for the total and v for the flows, a cell's price is c(a,x) = λ + Σ_y P(a,x,y) (v(x) − v(y)), and
every κ in K has Σ κc = λ.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, Float

from .._arrays import matmul
from ..markov._batches import in_small_batches
from ..markov._lanes import row_sums


class Multipliers(NamedTuple):
    total: Float[Array, ""]
    flows: Float[Array, " S"]


def net_outflows(transitions: Array) -> Float[Array, "A S S"]:
    """I − P for each arm, with a diagonal that is summed rather than subtracted."""
    identity = jnp.eye(transitions.shape[1], dtype=transitions.dtype)[None]
    moves = transitions * (1 - identity)
    return identity * jax.vmap(row_sums)(moves)[..., None] - moves


def prices(transitions: Array, multipliers: Multipliers) -> Float[Array, "A S"]:
    """Each cell's price, from differences of v, which stay accurate where v itself is large."""
    drops = multipliers.flows[:, None] - multipliers.flows[None]
    return multipliers.total + jax.vmap(row_sums)(transitions * drops[None])


def project(
    outflows: Array, at_root: Array, basins: Float[Array, "S A"], scale: Array, residual: Array
) -> tuple[Float[Array, "A S"], Multipliers]:
    """Remove from a residual what prices can explain, by least squares with weights scale².

    Returns what is left, and the change of multipliers that leaves it. One flow equality follows
    from the others, so the root's makes way for the total.
    """
    target = -(scale * residual).ravel()

    def weighted(columns: Array) -> tuple[Array, Array]:
        # Scales span dozens of orders of magnitude; unscaled columns would underflow when squared.
        matrix = scale.reshape(-1, 1) * columns
        sizes = matmul(jnp.ones(len(matrix), matrix.dtype), abs(matrix))
        return matrix / sizes[None], sizes

    def result(columns: Array, change: Array, by_state: Array) -> tuple[Array, Multipliers]:
        left = residual + matmul(columns, change).reshape(residual.shape)
        return left, Multipliers(matmul(at_root, change), by_state)

    columns = lax.collapse(outflows, 0, 2) * (1 - at_root[None]) + at_root[None]
    matrix, sizes = weighted(columns)
    change, sound = _by_cholesky(matmul(matrix.T, matrix), matmul(target, matrix))
    change /= sizes
    quick = result(columns, change, change * (1 - at_root))

    def carefully(carry: tuple[Array, tuple]) -> tuple[Array, tuple]:
        """By QR, at three times the cost, and with each basin in place of its busiest state.

        Basins that lie far apart trade so little flow that it is lost in the rounding of their
        states' equalities. A basin's own equality is formed without cancellation.
        """
        # This zero ties the work to the loop, so that XLA cannot hoist it out.
        regions = basins + carry[0].astype(scale.dtype)
        inwards, outwards = matmul(outflows, regions), -matmul(outflows, 1 - regions)
        by_region = lax.collapse(jnp.where(regions[None] > 0, outwards, inwards), 0, 2)
        busiest = (regions * scale.sum(axis=0)[:, None]).argmax(axis=0)
        leaders = regions * jax.nn.one_hot(busiest, len(regions), dtype=scale.dtype, axis=0)
        leaders *= 1 - matmul(at_root, regions)[None]
        kept = 1 - leaders.sum(axis=1)
        merged = columns * kept[None] + matmul(by_region, leaders.T)
        matrix, sizes = weighted(merged)
        change = _by_qr(matrix, target) / sizes
        by_state = change * (kept - at_root) + matmul(regions, matmul(change, leaders))
        return jnp.bool_(True), result(merged, change, by_state)

    # Unlike `cond` under `vmap`, a loop does not run when no element of the batch needs it.
    return lax.while_loop(lambda carry: ~carry[0], carefully, (sound, quick))[1]


@in_small_batches
def _by_cholesky(matrix: Array, target: Array) -> tuple[Array, Array]:
    """The solution, and whether rounding has left it usable."""
    factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
    sound = jnp.diagonal(factor) ** 2 > 1000 * jnp.finfo(factor.dtype).eps * jnp.diagonal(matrix)
    return cho_solve((factor, True), target), sound.all()


@in_small_batches
def _by_qr(matrix: Array, target: Array) -> Array:
    upper = jnp.linalg.qr(jnp.column_stack([matrix, target]), mode="r")[: matrix.shape[1]]
    return solve_triangular(upper[:, :-1], upper[:, -1])
