"""The sparsity pattern of a model: which state each entry of its transitions leads to.

Transitions have shape (A, S, D): each state has D slots, and a (state, slot) pair is an edge. In a
dense model D = S and slot y leads to state y. In a sparse one a table of successors says where each
slot leads. All arms share one pattern.

Code written with a pattern's methods serves both kinds. They take one arm's values by edge, (S, D).
"""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._backend import (
    add_at,
    constant,
    diagonal,
    is_eager,
    look_up,
    matmul,
    matvec,
    row_sums,
    vecmat,
)

# The ready-made models, and the tallies of paths, are sparse above this size.
MOST_DENSE_STATES = 1024
# Up to this size a sparse chain is solved as a dense one, which compiles much sooner.
_MOST_SOLVED_DENSELY = 200


class Pattern(eqx.Module):
    """The dense pattern, in which slot y leads to state y."""

    @property
    def is_large(self) -> bool:
        """Whether the sparse solvers are needed."""
        return False

    def matches(self, other: "Pattern") -> bool:
        """Whether the slots mean the same. Of traced patterns, only the structure is compared."""
        if is_eager(self, other):
            return bool(eqx.tree_equal(self, other))
        return len({jax.tree.structure(each) for each in (self, other)}) == 1

    def width(self, states: int) -> int:
        """D, the number of slots."""
        return states

    def successors(self, states: int) -> Int[Array, "S D"]:
        """The state that each edge leads to."""
        return lax.broadcasted_iota(jnp.int32, (states, states), 1)

    def slot(self, state: Array, next_state: Array) -> Array:
        """The slot of each move, or −1 if it has none."""
        return next_state

    def stays(self, states: int) -> Bool[Array, "S D"]:
        """Whether each edge leads back to its own state."""
        return self.successors(states) == jnp.arange(states, dtype=jnp.int32)[:, None]

    def staying(self, transitions: Array) -> Float[Array, "S *lanes"]:
        """Each state's probability of staying put."""
        return diagonal(transitions)

    def ahead(self, values: Float[Array, "S *lanes"]) -> Float[Array, "#S D *lanes"]:
        """Each edge's value of the state that it leads to."""
        return values[None]

    def rises(self, values: Float[Array, " S"]) -> Float[Array, "S D"]:
        """The change in value along each edge."""
        return self.ahead(values) - values[:, None]

    def expected(self, transitions: Array, values: Array) -> Float[Array, "S *lanes"]:
        """P · values."""
        return matvec(transitions, values)

    def onward(self, law: Array, transitions: Array) -> Float[Array, " S"]:
        """law · P."""
        return vecmat(law, transitions)

    def inflow(self, flows: Array) -> Array:
        """The sum over the edges into each state."""
        return flows.sum(axis=0, dtype=flows.dtype)

    def as_matrix(self, by_edge: Array) -> Float[Array, "S S"]:
        """The values as a dense matrix. Edges between the same two states are added."""
        return by_edge

    def with_jumps(self, landing: Float[Array, " S"]) -> "Pattern":
        """A pattern in which any state can jump to one drawn from this law."""
        return self

    def widened(self, by_edge: Array) -> Array:
        """Values by edge from before `with_jumps`, with zeros in the slot that it added."""
        return by_edge

    def jump(self, landing: Float[Array, " S"]) -> Float[Array, " D"]:
        """The transitions of a state that is sure to jump."""
        return landing

    def restarting(
        self, transitions: Array, probability: Array, landing: Array
    ) -> tuple["Pattern", Array]:
        """The arms' chains and their pattern, when every step jumps with this probability."""
        pattern = self.with_jumps(landing)
        jumps = probability * pattern.jump(landing)[None, None]
        return pattern, (1 - probability) * pattern.widened(transitions) + jumps

    def possible_moves(self, possible: Bool[np.ndarray, "S D"]) -> Any:
        """A SciPy matrix with an entry for each of these edges."""
        from scipy.sparse import csr_array

        return csr_array(possible)


DENSE = Pattern()


class Graph:
    """A table of successors. It is static under `jit`, so it can be analysed on the host."""

    def __init__(self, successors: Int[np.ndarray, "S D"]) -> None:
        self.successors = np.array(successors, np.int32, order="C")
        self.successors.flags.writeable = False
        self._hash = quick_hash(self.successors)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and np.array_equal(self.successors, other.successors)

    def __repr__(self) -> str:
        return f"Graph{self.successors.shape}"


def quick_hash(array: np.ndarray) -> int:
    """A hash of a sample, since hashing a whole table can take longer than solving its chain."""
    return hash((array.shape, array.ravel()[:: array.size // 61 + 1].tobytes()))


@functools.lru_cache(16)
def _shared(graph: Graph) -> Graph:
    """Equal graphs become one object, which `jit` recognises without comparing tables."""
    return graph


class Sparse(Pattern):
    """Slots that lead where a graph says. Given `landing`, a last slot jumps to a draw from it.

    A fitted model's jumps land in one state. A law over several states is right for means only,
    since one slot cannot carry the variance of where the jump lands.
    """

    graph: Graph = eqx.field(static=True)
    landing: Float[Array, " S"] | None = None

    @staticmethod
    def of(successors: Int[np.ndarray, "S D"]) -> "Sparse":
        """The pattern with this table of successors."""
        return Sparse(_shared(Graph(successors)))

    @property
    def is_large(self) -> bool:
        return len(self.graph.successors) > _MOST_SOLVED_DENSELY

    @property
    def fixed_width(self) -> int:
        """The number of slots, without the one for jumps."""
        return self.graph.successors.shape[1]

    def width(self, states: int) -> int:
        return self.fixed_width + (self.landing is not None)

    def successors(self, states: int) -> Int[Array, "S D"]:
        fixed = constant(self.graph.successors)
        if self.landing is None:
            return fixed
        # A jump with several targets gets −1, so that it never counts as staying put.
        target = jnp.where(self.landing.max() == 1, self.landing.argmax(), -1)
        return _with_column(fixed, target.astype(jnp.int32))

    def slot(self, state: Array, next_state: Array) -> Array:
        matches = self.successors(0)[state] == next_state[..., None]
        return jnp.where(matches.any(axis=-1), matches.argmax(axis=-1).astype(state.dtype), -1)

    def staying(self, transitions: Array) -> Array:
        return row_sums(jnp.where(self.stays(len(transitions)), transitions, 0))

    def ahead(self, values: Array) -> Array:
        fixed = look_up(values, constant(self.graph.successors))
        if self.landing is None:
            return fixed
        return _with_column(fixed, matmul(lax.stop_gradient(self.landing), values))

    def expected(self, transitions: Array, values: Array) -> Array:
        return row_sums(transitions * self.ahead(values))

    def onward(self, law: Array, transitions: Array) -> Array:
        return self.inflow(law[:, None] * transitions)

    def inflow(self, flows: Array) -> Array:
        successors, fixed = constant(self.graph.successors), flows[:, : self.fixed_width]
        total = add_at(jnp.zeros_like(flows[:, 0]), successors.ravel(), fixed.ravel())
        if self.landing is None:
            return total
        jumps = flows[:, -1].sum(dtype=flows.dtype)
        return total + jumps * lax.stop_gradient(self.landing).astype(flows.dtype)

    def as_matrix(self, by_edge: Array) -> Array:
        rows = jnp.arange(states := len(by_edge), dtype=jnp.int32)[:, None]
        matrix = jnp.zeros((states, states), by_edge.dtype)
        matrix = matrix.at[rows, self.graph.successors].add(by_edge[:, : self.fixed_width])
        if self.landing is None:
            return matrix
        return matrix + by_edge[:, -1:] * lax.stop_gradient(self.landing)[None]

    def with_jumps(self, landing: Array) -> "Sparse":
        """Earlier jumps, if any, go to the new landing too."""
        return Sparse(self.graph, landing)

    def widened(self, by_edge: Array) -> Array:
        missing = self.width(0) - by_edge.shape[-1]
        return jnp.pad(by_edge, [(0, 0)] * (by_edge.ndim - 1) + [(0, missing)])

    def jump(self, landing: Array) -> Array:
        return jnp.zeros(self.width(0), landing.dtype).at[-1].set(1)

    def possible_moves(self, possible: Bool[np.ndarray, "S D"]) -> Any:
        from scipy.sparse import csr_array

        successors = self.graph.successors
        if self.landing is not None:
            hub = np.full(len(successors), np.asarray(self.landing).argmax())
            successors = np.column_stack([successors, hub])
        moves = np.nonzero(possible)[0], successors[possible]
        return csr_array((np.ones(len(moves[0]), bool), moves), (len(possible),) * 2)


def _with_column(table: Array, value: Array) -> Array:
    return jnp.concatenate([table, jnp.broadcast_to(value, (len(table), 1))], axis=1)
