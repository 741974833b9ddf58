"""Projection onto the equalities of K, the set of occupancies that some design can reach.

    K = {κ ≥ 0 : Σκ = 1 and κB = 0},    where row (a,x) of B is row x of I − P(a).

κB is the flow out of each state less the flow into it. One of those equalities follows from the
others, so the root's column of B is replaced by ones, which stands for Σκ = 1.

A direction −H⁻¹(r + Bd) keeps the equalities when Bᵀ H⁻¹ (r + Bd) = 0. With H⁻¹ = L Lᵀ, these are
the normal equations of minimising ‖Lᵀ(r + Bd)‖ over d, the change in the Lagrange multipliers.

A dense model solves them by Cholesky's method, or by QR if that loses too many digits. For a sparse
one, G = Bᵀ H⁻¹ B links the states that one state can move to. Its rows sum to zero, like those of
I − P, so it is eliminated as a chain is, with pivots that are sums. That keeps the tiny flows
between distant parts of the chain, which Cholesky's pivots would lose.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array, Float

from .._backend import (
    add_up,
    cell_sums,
    constant,
    einsum,
    fused_sum,
    in_small_batches,
    look_up,
    matmul,
    on_cpu,
    written_out,
)
from ..markov import (
    Elimination,
    Graph,
    Pattern,
    Sparse,
    chain_elimination,
    choose_elimination,
    leak,
)
from ._information import solve_definite
from ._problem import InverseHessian, Iterate, Slopes

# XLA keeps a product of this many rows on one thread.
_GRAM_ROWS = 16
# A sparse G with more terms than this would take too much memory, so it is solved by iteration.
_MOST_ENTRIES = 2**26
# Conjugate gradients stop here at the latest. A rough direction only slows the solver.
_MOST_ITERATIONS = 2000


class DenseFlows(NamedTuple):
    """B as a matrix. Its diagonal is the sum of the row's other moves, to avoid cancellation.

    Unless it is `careful`, a projection that has lost its digits is not done again.
    """

    outflows: Float[Array, "A S S"]
    careful: bool = True

    def imbalance(self, kappa: Float[Array, "A S"]) -> Float[Array, " S"]:
        """κ · B, the flow out of each state less the flow into it."""
        return matmul(kappa.ravel(), lax.collapse(self.outflows, 0, 2))

    def project(
        self, point: Iterate, metric: InverseHessian, residuals: Array, imbalance: Array
    ) -> tuple[Float[Array, "A S K"], Float[Array, "S K"]]:
        """For each residual r on the last axis, r + Bd and the change d in the multipliers.

        `metric` is H⁻¹. The direction −H⁻¹(r + Bd) changes the equalities by `imbalance`. There and
        in d, the root's entry is that of Σκ = 1.
        """
        outflows, at_root, basins = self.outflows, point.at_root, point.basins
        assert basins is not None
        targets = -lax.collapse(metric.whiten(residuals), 0, 2)

        def weighted(columns: Array) -> tuple[Array, Array]:
            # Columns span dozens of orders of magnitude, and would underflow when squared.
            matrix = lax.collapse(metric.whiten(columns), 0, 2)
            sizes = fused_sum(abs(matrix), 0)
            return matrix / sizes[None], sizes[:, None]

        columns = outflows * (1 - at_root[None, None]) + at_root[None, None]
        matrix, sizes = weighted(columns)
        moments = matmul(targets.T, matrix).T - imbalance / sizes
        # Quick solves come in batches, where one product along stored rows is the quickest.
        gram = _gram(matrix) if self.careful else matmul(rows := written_out(matrix.T), rows.T)
        change, accurate = _by_cholesky(gram, moments)
        change /= sizes
        quick = residuals + matmul(columns, change), change
        if not self.careful:
            return quick

        def by_qr(carry: tuple[Array, tuple]) -> tuple[Array, tuple]:
            """The fallback, at three times the cost.

            Arms whose modes lie far apart exchange so little flow that it is lost in the rounding
            of single states' equalities. So the equality of each basin's most visited state is
            replaced by that of the whole basin, which is formed without cancellation.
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
        return lax.while_loop(lambda carry: ~carry[0], by_qr, (accurate, quick))[1]


class Projected(NamedTuple):
    """For each residual r, with H⁻¹ the diagonal part alone, a direction is −H⁻¹ left.

    Attributes:
        changes: those of the multipliers, as `project` gives them.
        pulls: in a family, M⁻¹ Gᵀ times the direction, which is −2 times the change in u.
        responses: how far each residual's cost falls along each one's direction.
    """

    left: Float[Array, "A S K"]
    changes: Float[Array, "S K"]
    pulls: Float[Array, "R K"] | None
    responses: Float[Array, "K K"]


def project(
    flows: "DenseFlows | SparseFlows",
    point: Iterate,
    slopes: Slopes,
    residuals: Array,
    imbalance: Array,
) -> Projected:
    """Project in the whole Hessian's metric. A part of low rank joins by Woodbury's identity."""
    metric, coupling, count = slopes.inverse_hessian, slopes.coupling, residuals.shape[2]

    def products(left: Array) -> Array:
        whitened = lax.collapse(metric.whiten(left), 0, 2)
        return matmul(whitened.T, whitened)

    if coupling is None:
        left, changes = flows.project(point, metric, residuals, imbalance)
        return Projected(left, changes, None, products(left))
    both = jnp.concatenate([residuals, coupling.columns], axis=2)
    imbalance = jnp.pad(imbalance, ((0, 0), (0, both.shape[2] - count)))
    left, changes = flows.project(point, metric, both, imbalance)
    moments = products(left)[count:]
    # A direction that changes the equalities is not orthogonal to their columns.
    moved = moments[:, :count] + matmul(changes[:, count:].T, imbalance[:, :count])
    pulls = -solve_definite(coupling.matrix + moments[:, count:], moved)
    left, changes = (x[..., :count] + matmul(x[..., count:], pulls) for x in (left, changes))
    responses = products(left) + matmul(pulls.T, matmul(coupling.matrix, pulls))
    return Projected(left, changes, pulls, responses)


def flows_of(
    pattern: Pattern, transitions: Float[Array, "A S D"], careful: bool = True
) -> "DenseFlows | SparseFlows":
    """B, in the form that suits the pattern."""
    stays = pattern.stays(transitions.shape[1])[None]
    moves = jnp.where(stays, 0, transitions)
    if isinstance(pattern, Sparse):
        return SparseFlows(pattern, moves)
    return DenseFlows(jnp.where(stays, cell_sums(moves)[..., None], -moves), careful)


def _gram(matrix: Array) -> Array:
    """MᵀM. A small one goes in pieces, which is quicker than XLA's sharing it among threads."""
    rows = len(matrix)
    if rows <= _GRAM_ROWS:
        return add_up(row[:, None] * row[None] for row in matrix)
    size = _GRAM_ROWS if rows <= 4 * _GRAM_ROWS else rows
    pieces = (matrix[first : first + size] for first in range(0, rows, size))
    return add_up(matmul(piece.T, piece) for piece in pieces)


@in_small_batches
def _by_cholesky(matrix: Array, target: Array) -> tuple[Array, Array]:
    """The solution, and whether rounding has left it usable."""
    factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
    accurate = jnp.diagonal(factor) ** 2 > 1000 * jnp.finfo(factor.dtype).eps * jnp.diagonal(matrix)
    return cho_solve((factor, True), target), accurate.all()


@in_small_batches
def _by_qr(matrix: Array, targets: Array, shifts: Array) -> Array:
    size = matrix.shape[1]
    upper = jnp.linalg.qr(jnp.column_stack([matrix, targets]), mode="r")[:size]
    factor, rotated = upper[:, :size], upper[:, size:]
    return solve_triangular(factor, rotated - solve_triangular(factor, shifts, trans="T"))


class SparseFlows(NamedTuple):
    """B as an operator, given each cell's probabilities of leaving its state along each edge."""

    pattern: Sparse
    moves: Float[Array, "A S D"]

    def drops(self, values: Float[Array, " S"]) -> Float[Array, "A S"]:
        """B · values."""
        return -cell_sums(self.moves * self.pattern.rises(values)[None])

    def imbalance(self, kappa: Float[Array, "A S"]) -> Float[Array, " S"]:
        """κ · B, the flow out of each state less the flow into it."""
        flows = add_up(kappa[..., None] * self.moves)
        return cell_sums(flows[None])[0] - self.pattern.inflow(flows)

    def project(
        self, point: Iterate, metric: InverseHessian, residuals: Array, imbalance: Array
    ) -> tuple[Float[Array, "A S K"], Float[Array, "S K"]]:
        """As for `DenseFlows`. The total's column is dense, so it is projected out afterwards."""
        at_root, whitened = point.at_root, SparseFlows(self.pattern, metric.whiten(self.moves))
        solve = _gram_solver(whitened, at_root, ~point.visited[0])
        columns = jnp.concatenate([residuals, jnp.ones_like(residuals[..., :1])], axis=2)
        wanted = jnp.pad(imbalance, ((0, 0), (0, 1)))
        each_drops, each_imbalance = (
            jax.vmap(function, -1, -1) for function in (self.drops, whitened.imbalance)
        )

        def refine(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            left, change = carry
            step = -solve((each_imbalance(metric.whiten(left)) + wanted) * (1 - at_root[:, None]))
            return left + each_drops(step), change + step

        # The second pass is iterative refinement.
        left, change = lax.fori_loop(0, 2, refine, (columns, jnp.zeros_like(wanted)))
        flat = lax.collapse(metric.whiten(left), 0, 2)
        moments = matmul(flat[:, -1], flat)
        total = -(moments[:-1] + matmul(at_root + change[:, -1], imbalance)) / moments[-1]
        by_state = change[:, :-1] + (change[:, -1] + at_root)[:, None] * total[None]
        return left[..., :-1] + left[..., -1:] * total[None, None], by_state


def _gram_solver(flows: SparseFlows, at_root: Array, remote: Array) -> Callable[[Array], Array]:
    """G⁻¹, without the root's row and column. Rows are scaled to a diagonal of one."""
    pattern, leaving = flows.pattern, cell_sums(flows.moves)
    diagonal = add_up(leaving**2) + pattern.inflow(add_up(flows.moves**2))
    scale = jnp.where(diagonal > 0, (1 - at_root) / diagonal, 0)

    def apply(values: Array) -> Array:
        return flows.imbalance(flows.drops(values))

    def conjugate_gradients(target: Array) -> Array:
        def pinned(values: Array) -> Array:
            return apply(values) * (1 - at_root)

        tolerance = float(jnp.finfo(scale.dtype).eps) ** 0.4
        return cg(pinned, target, M=scale.__mul__, tol=tolerance, maxiter=_MOST_ITERATIONS)[0]

    if (found := _gram_elimination(pattern.graph, on_cpu())) is None:
        return lambda targets: lax.map(conjugate_gradients, targets.T).T

    method, group, sources, targets = found
    moves = flows.moves[..., : pattern.fixed_width]
    grouped = moves.reshape(len(moves), -1, group, moves.shape[2])
    if group == 1:
        among = add_up(grouped[:, :, 0, :, None] * grouped[:, :, 0, None])
    else:
        among = einsum("agxy,agxz->gyz", grouped, grouped)
    direct = add_up(leaving[..., None] * moves).ravel()
    entries = jnp.concatenate([direct, direct, -among.ravel()]) * look_up(scale, constant(sources))
    entries = jnp.where(constant(targets) == at_root.argmax().astype(jnp.int32), 0, entries)
    exits = jnp.where(scale > 0, leak(scale) - scale * apply(at_root), 1)
    # Where κ is all but zero G is singular to rounding, which would spread to the other states.
    exits += 8 * jnp.finfo(exits.dtype).eps * remote.astype(exits.dtype)
    factors, _ = method.factor(entries, exits)
    return lambda targets: method.solve(factors, scale[:, None] * targets, False)


@functools.lru_cache(8)
def _gram_elimination(
    graph: Graph, scalar_loops: bool
) -> tuple[Elimination, int, np.ndarray, np.ndarray] | None:
    """How to eliminate G, and the rows and columns of its terms.

    Consecutive states with the same successors, as in one phase of a periodic model, form a group
    whose terms are added first. The group's size is returned too.
    """
    successors, (states, slots) = graph.successors, graph.successors.shape
    changes = np.flatnonzero((successors[1:] != successors[:-1]).any(axis=1)) + 1
    group = int(np.gcd.reduce(np.append(changes, states)))
    if chain_elimination(graph) is None or states // group * slots**2 > _MOST_ENTRIES:
        return None
    own, ahead = np.arange(states, dtype=np.int32).repeat(slots), successors.ravel()
    first, second = np.broadcast_arrays(successors[::group, :, None], successors[::group, None])
    sources = np.concatenate([own, ahead, first.ravel()])
    targets = np.concatenate([ahead, own, second.ravel()])
    method = choose_elimination(states, sources, targets, scalar_loops, breadth=2)
    return None if method is None else (method, group, sources, targets)
