"""The set K of occupancies that some design can reach, and projection onto its equalities.

K = {κ ≥ 0 : Σκ = 1, and the flow out of each state equals the flow into it}. With multipliers λ
for the total and v for the flows, a cell's price is c(a,x) = λ + Σ_y P(a,x,y) (v(x) − v(y)), and
every κ in K has Σ κc = λ. A limit Σ κe ≤ 0 adds μe to the prices, with μ ≥ 0, and then Σ κc ≤ λ.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, Float

from .._backend import add_up, cell_sums, in_small_batches, matmul
from ..markov import Pattern, Sparse
from ._metric import Metric
from ._sparse_projection import SparseFlows

_PIECE = 16


class Multipliers(NamedTuple):
    total: Float[Array, ""]
    flows: Float[Array, " S"]
    limits: Float[Array, " J"]

    def moved(self, at_root: Array, by_state: Array, by_limit: Array) -> "Multipliers":
        """After a change in the form that `project` gives it."""
        total = self.total + matmul(at_root, by_state)
        return Multipliers(total, self.flows + by_state * (1 - at_root), self.limits + by_limit)


class DenseFlows(NamedTuple):
    """B, whose row (a,x) is that of I − P(a), with a diagonal that is summed, not subtracted."""

    outflows: Float[Array, "A S S"]

    def imbalance(self, kappa: Float[Array, "A S"]) -> Float[Array, " S"]:
        """κ · B, the flow out of each state less the flow into it."""
        return matmul(kappa.ravel(), lax.collapse(self.outflows, 0, 2))

    def project(
        self,
        at_root: Array,
        basins: Any,
        metric: Metric,
        residuals: Float[Array, "A S K"],
        imbalance: Float[Array, "S K"],
    ) -> tuple[Float[Array, "A S K"], Float[Array, "S K"]]:
        """Remove from K residuals what prices can explain, by least squares in the metric.

        Returns what is left, and the change of multipliers that leaves it. The step −H⁻¹ · left
        changes K's equalities by `imbalance`. One flow equality follows from the others, so the
        root's makes way for the total, in the multipliers and in the imbalance.
        """
        return _project(self.outflows, at_root, basins, metric, residuals, imbalance)


def flows_of(pattern: Pattern, transitions: Float[Array, "A S D"]) -> DenseFlows | SparseFlows:
    stays = pattern.stays(transitions.shape[1])[None]
    moves = jnp.where(stays, 0, transitions)
    if isinstance(pattern, Sparse):
        return SparseFlows(pattern, moves)
    return DenseFlows(jnp.where(stays, cell_sums(moves)[..., None], -moves))


def prices(
    pattern: Pattern, transitions: Array, excesses: Float[Array, "A S J"], multipliers: Multipliers
) -> Float[Array, "A S"]:
    """Each cell's price, from differences of v, which stay accurate where v itself is large."""
    rises = cell_sums(transitions * pattern.rises(multipliers.flows)[None])
    return multipliers.total - rises + matmul(excesses, multipliers.limits)


def _project(
    outflows: Array,
    at_root: Array,
    basins: Array,
    metric: Metric,
    residuals: Array,
    imbalance: Array,
) -> tuple[Array, Array]:
    targets = -lax.collapse(metric.whiten(residuals), 0, 2)

    def weighted(columns: Array) -> tuple[Array, Array]:
        # Scales span dozens of orders of magnitude; unscaled columns would underflow when squared.
        matrix = lax.collapse(metric.whiten(columns), 0, 2)
        sizes = matmul(jnp.ones(len(matrix), matrix.dtype), abs(matrix))
        return matrix / sizes[None], sizes[:, None]

    columns = outflows * (1 - at_root[None, None]) + at_root[None, None]
    matrix, sizes = weighted(columns)
    moments = matmul(targets.T, matrix).T - imbalance / sizes
    change, sound = _by_cholesky(_gram(matrix), moments)
    change /= sizes
    quick = residuals + matmul(columns, change), change

    def carefully(carry: tuple[Array, tuple]) -> tuple[Array, tuple]:
        """By QR, at three times the cost, and with each basin in place of its busiest state.

        Basins that lie far apart trade so little flow that it is lost in the rounding of their
        states' equalities. A basin's own equality is formed without cancellation.
        """
        # This zero ties the work to the loop, so that XLA cannot hoist it out.
        regions = basins + carry[0].astype(basins.dtype)
        inwards, outwards = matmul(outflows, regions), -matmul(outflows, 1 - regions)
        by_region = jnp.where(regions[None] > 0, outwards, inwards)
        busiest = (regions * metric.mass[:, None]).argmax(axis=0)
        leaders = regions * jax.nn.one_hot(busiest, len(regions), dtype=regions.dtype, axis=0)
        leaders *= 1 - matmul(at_root, regions)[None]
        kept = 1 - leaders.sum(axis=1, keepdims=True)
        merged = columns * kept.T[None] + matmul(by_region, leaders.T)
        matrix, sizes = weighted(merged)
        shifts = imbalance * kept + matmul(leaders, matmul(regions.T, imbalance))
        change = _by_qr(matrix, targets, shifts / sizes) / sizes
        by_state = change * kept + matmul(regions, matmul(leaders.T, change))
        return jnp.bool_(True), (residuals + matmul(merged, change), by_state)

    # Unlike `cond` under `vmap`, a loop does not run when no element of the batch needs it.
    return lax.while_loop(lambda carry: ~carry[0], carefully, (sound, quick))[1]


def _gram(matrix: Array) -> Array:
    """A small product goes in pieces, since sharing it among XLA's threads costs more than it."""
    rows = len(matrix)
    if rows <= _PIECE:
        return add_up(row[:, None] * row[None] for row in matrix)
    size = _PIECE if rows <= 4 * _PIECE else rows
    pieces = (matrix[first : first + size] for first in range(0, rows, size))
    return add_up(matmul(piece.T, piece) for piece in pieces)


@in_small_batches
def _by_cholesky(matrix: Array, target: Array) -> tuple[Array, Array]:
    """The solution, and whether rounding has left it usable."""
    factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
    sound = jnp.diagonal(factor) ** 2 > 1000 * jnp.finfo(factor.dtype).eps * jnp.diagonal(matrix)
    return cho_solve((factor, True), target), sound.all()


@in_small_batches
def _by_qr(matrix: Array, targets: Array, shifts: Array) -> Array:
    size = matrix.shape[1]
    upper = jnp.linalg.qr(jnp.column_stack([matrix, targets]), mode="r")[:size]
    factor, rotated = upper[:, :size], upper[:, size:]
    return solve_triangular(factor, rotated - solve_triangular(factor, shifts, trans="T"))
