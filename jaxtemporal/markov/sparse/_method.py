"""Choose how to eliminate a graph's states, or decide that they would fill too much memory."""

import functools
from typing import Any, Protocol

import numpy as np
from jaxtyping import Array, Float, Int

from ..._backend import on_cpu
from .._pattern import Graph
from ._band import Band
from ._dissection import dissect
from ._fronts import Fronts

_WIDEST_BAND = 12
# A front costs the cube of its width. One that holds an eighth of all states shows a graph with no
# structure, on which iteration is quick.
_ALWAYS_AFFORDABLE, _NEVER_AFFORDABLE = 1024, 4096


class Elimination(Protocol):
    """Solves with I − Q, given Q's entries off the diagonal and each row's chance of leaving.

    As for a dense chain, pivots are sums, so nothing is subtracted.
    """

    def factor(self, moves: Float[Array, " E"], exits: Float[Array, " S"]) -> tuple[Any, Array]:
        """The factors, and the inverse of the smallest pivot."""

    def solve(self, factors: Any, values: Float[Array, "S K"], transposed: bool) -> Array:
        """(I − Q)⁻¹ values, or the same with its transpose."""

    def guess_mode(self, moves: Float[Array, "S D"], successors: Array) -> Int[Array, ""]:
        """A state that the chain probably visits often."""


def for_chains(graph: Graph) -> Elimination | None:
    return _for_chains(graph, on_cpu())


@functools.lru_cache(8)
def _for_chains(graph: Graph, scalar_loops: bool) -> Elimination | None:
    states, slots = graph.successors.shape
    sources = np.arange(states, dtype=np.int32).repeat(slots)
    return choose(states, sources, graph.successors.ravel(), scalar_loops)


def choose(
    states: int, sources: np.ndarray, targets: np.ndarray, scalar_loops: bool, breadth: int = 1
) -> Elimination | None:
    """The elimination for these entries, which may repeat. Those on the diagonal are ignored.

    Args:
        scalar_loops: whether the device is quick at going through the states one by one.
        breadth: how many of the chain's moves an entry can span.
    """
    from scipy.sparse import csgraph, csr_array

    moves = sources != targets
    links = csr_array((moves[moves], (sources[moves], targets[moves])), (states, states))
    links += links.T
    position = np.argsort(csgraph.reverse_cuthill_mckee(links, symmetric_mode=True))
    bandwidth = int(abs(position[sources] - position[targets]).max(initial=1))
    if scalar_loops and bandwidth <= _WIDEST_BAND:
        return Band(position, sources, targets, bandwidth)
    widest = breadth * min(max(states // 8, _ALWAYS_AFFORDABLE), _NEVER_AFFORDABLE)
    pieces = dissect(links, widest)
    return None if pieces is None else Fronts(pieces, sources, targets)
