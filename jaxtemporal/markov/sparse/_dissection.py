"""Cut a graph into pieces, each eliminated at once, in an order that causes little fill.

METIS orders the states by nested dissection. Eliminating a state links its remaining neighbours,
its boundary, whose first member is its parent. Any connected piece of that tree has the boundary of
its top state, so the tree can be cut into pieces of a few fixed sizes.
"""

import bisect
import dataclasses
from typing import Any, NamedTuple

import numpy as np

# For each size class, its longest boundary and the most states in one of its pieces.
_BOUNDARIES = 24, 40, 64, 104, 168, 272, 512, 768, 1152, 1728, 2592, 3888, 5832, 8192
_STATES = 12, 16, 24, 32, 48, 80, 112, 160, 192, 256, 256, 256, 256, 256
_MOST_FILL = 2**29


class Piece(NamedTuple):
    """Pieces of one size class and height do not touch. A parent is larger, or else higher."""

    size_class: int
    height: int
    states: list[int]
    boundary: list[int]


@dataclasses.dataclass(slots=True)
class _Growing:
    """A piece that its parent may yet take over, and the rank that its closed children give it."""

    states: list[int]
    boundary: set[int]
    size_class: int
    height: int


def dissect(links: Any, widest: int) -> list[Piece] | None:
    """The pieces of a symmetric graph in order, unless a boundary or the fill is too large."""
    import pymetis
    from scipy.sparse import triu

    order = np.asarray(
        pymetis.nested_dissection(pymetis.CSRAdjacency(links.indptr, links.indices))[0]
    )
    later = triu(links[order][:, order], 1, "csr")
    starts, labels = later.indptr.tolist(), order.tolist()
    children: dict[int, list[_Growing]] = {}
    pieces: list[Piece] = []
    fill = 0

    def close(piece: _Growing) -> None:
        states, boundary = ([labels[x] for x in each] for each in (piece.states, piece.boundary))
        pieces.append(Piece(piece.size_class, piece.height, states, boundary))

    for state in range(len(order)):
        neighbours = later.indices[starts[state] : starts[state + 1]].tolist()
        piece = _grow(state, neighbours, children.pop(state, []), close)
        fill += 2 * len(piece.boundary)
        if len(piece.boundary) > widest or fill > _MOST_FILL:
            return None
        if piece.boundary:
            children.setdefault(min(piece.boundary), []).append(piece)
        else:
            close(piece)
    return sorted(pieces, key=lambda piece: piece[:2])


def _grow(state: int, neighbours: list[int], children: list[_Growing], close: Any) -> _Growing:
    """The state's piece, which takes over the children that would be dearest to leave alone."""
    boundary = set(neighbours).union(*(child.boundary for child in children))
    boundary.discard(state)
    needed = bisect.bisect_left(_BOUNDARIES, min(len(boundary), _BOUNDARIES[-1]))
    piece = _Growing([state], boundary, max([needed, *(each.size_class for each in children)]), 0)
    children.sort(key=lambda child: len(child.states) / _BOUNDARIES[child.size_class] ** 2)
    for child in children:
        fits = len(piece.states) + len(child.states) <= _STATES[piece.size_class]
        if fits:
            piece.states += child.states
        else:
            close(child)
        if child.size_class == piece.size_class:
            piece.height = max(piece.height, child.height + (not fits))
    return piece
