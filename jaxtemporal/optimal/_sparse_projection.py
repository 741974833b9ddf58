"""The projection onto K's equalities for a large sparse model, by its normal equations.

Row (a,x) of B is the net outflow of a cell. Whitened, G = BᵀB links the states that one state can
move to. Its rows sum to zero, like those of I − P, so it is eliminated as a chain is, with pivots
that are sums. That keeps the faint flow between distant basins, which Cholesky's pivots would lose.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array, Float

from .._backend import add_up, cell_sums, constant, einsum, look_up, matmul, on_cpu
from ..markov import Elimination, Graph, Sparse, choose, for_chains, leak
from ._metric import Metric

_MOST_ENTRIES = 2**26
_MOST_ITERATIONS = 2000


class SparseFlows(NamedTuple):
    """B, as each cell's chances of leaving its state along each edge."""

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
        self, at_root: Array, basins: Any, metric: Metric, residuals: Array, imbalance: Array
    ) -> tuple[Float[Array, "A S K"], Float[Array, "S K"]]:
        """As for `DenseFlows`. The total's column is dense, so it is projected out afterwards."""
        whitened = SparseFlows(self.pattern, metric.whiten(self.moves))
        solve = _solver(whitened, at_root)
        columns = jnp.concatenate([residuals, jnp.ones_like(residuals[..., :1])], axis=2)
        wanted = jnp.pad(imbalance, ((0, 0), (0, 1)))
        each_drops, each_imbalance = (
            jax.vmap(function, -1, -1) for function in (self.drops, whitened.imbalance)
        )

        def refine(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            left, change = carry
            step = -solve((each_imbalance(metric.whiten(left)) + wanted) * (1 - at_root[:, None]))
            return left + each_drops(step), change + step

        left, change = lax.fori_loop(0, 2, refine, (columns, jnp.zeros_like(wanted)))
        flat = lax.collapse(metric.whiten(left), 0, 2)
        moments = matmul(flat[:, -1], flat)
        total = -(moments[:-1] + matmul(at_root + change[:, -1], imbalance)) / moments[-1]
        by_state = change[:, :-1] + (change[:, -1] + at_root)[:, None] * total[None]
        return left[..., :-1] + left[..., -1:] * total[None, None], by_state


def _solver(flows: SparseFlows, at_root: Array) -> Callable[[Array], Array]:
    """G⁻¹, without the root's row and column. Rows are scaled to a diagonal of one."""
    pattern, leaving = flows.pattern, cell_sums(flows.moves)
    diagonal = add_up(leaving**2) + pattern.inflow(add_up(flows.moves**2))
    scale = jnp.where(diagonal > 0, (1 - at_root) / diagonal, 0)

    def apply(values: Array) -> Array:
        return flows.imbalance(flows.drops(values))

    def iterate(target: Array) -> Array:
        def pinned(values: Array) -> Array:
            return apply(values) * (1 - at_root)

        tolerance = float(jnp.finfo(scale.dtype).eps) ** 0.4
        return cg(pinned, target, M=scale.__mul__, tol=tolerance, maxiter=_MOST_ITERATIONS)[0]

    if (plan := _plan(pattern.graph, on_cpu())) is None:
        return lambda targets: lax.map(iterate, targets.T).T

    method, group, sources, targets = plan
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
    factors, _ = method.factor(entries, exits)
    return lambda targets: method.solve(factors, scale[:, None] * targets, False)


@functools.lru_cache(8)
def _plan(
    graph: Graph, scalar_loops: bool
) -> tuple[Elimination, int, np.ndarray, np.ndarray] | None:
    """How to eliminate G, and the rows and columns of its terms.

    Neighbouring states with the same successors, as in a phase, form a group whose terms are added.
    """
    successors, (states, slots) = graph.successors, graph.successors.shape
    changes = np.flatnonzero((successors[1:] != successors[:-1]).any(axis=1)) + 1
    group = int(np.gcd.reduce(np.append(changes, states)))
    if for_chains(graph) is None or states // group * slots**2 > _MOST_ENTRIES:
        return None
    own, ahead = np.arange(states, dtype=np.int32).repeat(slots), successors.ravel()
    first, second = np.broadcast_arrays(successors[::group, :, None], successors[::group, None])
    sources = np.concatenate([own, ahead, first.ravel()])
    targets = np.concatenate([ahead, own, second.ravel()])
    method = choose(states, sources, targets, scalar_loops, breadth=2)
    return None if method is None else (method, group, sources, targets)
