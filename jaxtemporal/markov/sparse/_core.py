"""The small part of a large model that some runs have visited, which is all that a fit needs."""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from ..._backend import exclusive
from .._pattern import Graph, Sparse

_FEWEST_STATES = 256
# Each core compiles anew, so it leaves room for other runs, and serves until it is far too large.
_ROOM, _MOST_WASTE = 1.25, 4
_MOST_KEPT = 8


class Core(NamedTuple):
    """Some states, and the pattern among them. A move to any other state stays put."""

    states: Int[np.ndarray, " C"]
    pattern: Sparse


@exclusive
def core_around(graph: Graph, visited: Bool[np.ndarray, " S"]) -> Core | None:
    """A core with these states and their successors, unless it would hold over half of all."""
    needed = _widened(graph, visited)
    # Stretches of a line that have one length have one pattern too.
    size = max(1 << int(_ROOM * needed.sum()).bit_length(), _FEWEST_STATES)
    if 2 * size > len(needed):
        return None
    known = _known_cores(graph)
    for core in known:
        if len(core.states) <= _MOST_WASTE * size and needed[core.states].sum() == needed.sum():
            return core
    known[:] = [_among(graph, _nearest(graph, needed, size)), *known[: _MOST_KEPT - 1]]
    return known[0]


@functools.lru_cache(8)
def _known_cores(graph: Graph) -> list[Core]:
    return []


def _widened(graph: Graph, chosen: np.ndarray) -> np.ndarray:
    wider = chosen.copy()
    wider[graph.successors[chosen]] = True
    return wider


def _nearest(graph: Graph, chosen: np.ndarray, size: int) -> np.ndarray:
    """So many states, in order, that are the fewest moves away from those chosen."""
    from scipy.sparse import csgraph

    moves = Sparse(graph).possible_moves(np.ones(graph.successors.shape, bool))
    distances = csgraph.dijkstra(moves, indices=chosen.nonzero()[0], unweighted=True, min_only=True)
    return np.sort(distances.argsort(kind="stable")[:size]).astype(np.int32)


def _among(graph: Graph, states: np.ndarray) -> Core:
    own = np.arange(len(states), dtype=np.int32)
    labels = np.full(len(graph.successors), -1, np.int32)
    labels[states] = own
    successors = labels[graph.successors[states]]
    return Core(states, Sparse.of(np.where(successors < 0, own[:, None], successors)))
