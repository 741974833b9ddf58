"""An order in which to eliminate a graph's states, so that few new links arise."""

from typing import Any

import numpy as np
from jaxtyping import Int


def elimination_order(links: Any, widest: int) -> Int[np.ndarray, " S"] | None:
    """The states of a symmetric graph, or None if boundaries seem sure to exceed `widest`.

    METIS's nested dissection is best, but it has no wheels for some platforms. SciPy's minimum
    degree then serves.
    """
    try:
        import pymetis
    except ImportError:
        # Older versions of SciPy take only 32-bit indices.
        links = type(links)(
            (links.data, np.intc(links.indices), np.intc(links.indptr)), links.shape
        )
        # Minimum degree would take minutes on a graph that has no small separators.
        return _minimum_degree(links) if _breadth(links) <= 2 * widest else None
    adjacency = pymetis.CSRAdjacency(links.indptr, links.indices)
    return np.asarray(pymetis.nested_dissection(adjacency)[0])


def _minimum_degree(links: Any) -> Int[np.ndarray, " S"]:
    """SciPy gives its order only with a factorisation, so this is one that drops everything."""
    from scipy.sparse import diags_array
    from scipy.sparse.linalg import spilu

    matrix = (diags_array(np.diff(links.indptr) + 1.0) - links.astype(float)).tocsc()
    factors = spilu(
        matrix,
        1,
        1,
        permc_spec="MMD_AT_PLUS_A",
        diag_pivot_thresh=0,
        options={"SymmetricMode": True},
    )
    return np.argsort(factors.perm_c)


def _breadth(links: Any) -> int:
    """The most states that close a cycle in one level of a breadth-first search.

    Hubs are left out. They bring all states close together, but add only themselves to a boundary.
    """
    from scipy.sparse import csgraph

    degrees = np.diff(links.indptr)
    ordinary = degrees <= 10 * degrees.mean()
    links = links[ordinary][:, ordinary]
    _, roots = np.unique(csgraph.connected_components(links)[1], return_index=True)
    levels = csgraph.dijkstra(links, indices=roots, min_only=True).astype(int)
    sources, targets = links.nonzero()
    closes = np.bincount(sources[levels[targets] <= levels[sources]], minlength=len(levels)) > 1
    return int(np.bincount(levels[closes]).max(initial=0))
