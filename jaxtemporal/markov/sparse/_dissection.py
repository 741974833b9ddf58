"""The symbolic part of a multifrontal factorisation: the pieces to eliminate, and their storage.

The states come in an order that causes little fill (`_ordering.py`). Eliminating a state links
its remaining neighbours, its boundary, whose first member is its parent in the elimination tree.
Any connected piece of that tree has the boundary of its top state, so the tree can be cut into
pieces (supernodes) of a few fixed sizes, each of which is eliminated at once.

The factors lie in one flat array, with the states renumbered so that each piece's are consecutive.
A piece of p states with a boundary of q owns two blocks: its rows, (p, p + q), and the boundary's
entries in its columns, (q, p). An entry belongs to the earlier of its two states' pieces.

XLA needs fixed shapes, so the pieces of one size class are padded to one shape, and form a stage.
A stage is cut into tiles, each of W pieces that do not touch and are eliminated together.
"""

import bisect
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from ._ordering import elimination_order

# For each size class, its longest boundary and the most states in one of its pieces.
_BOUNDARIES = 24, 40, 64, 104, 168, 272, 512, 768, 1152, 1728, 2592, 3888, 5832, 8192
_STATES = 12, 16, 24, 32, 48, 80, 112, 160, 192, 256, 256, 256, 256, 256
# Entries are indexed by 32-bit integers, and padding multiplies their number.
_MOST_FILL = 2**29
# A tile's entries should stay in a CPU's cache.
_TILE_ENTRIES = 2**19
# The most empty places in a stage's tiles, as a share of its pieces, since they cost work too.
_MOST_PADDING = 0.15


class Piece(NamedTuple):
    """States that are eliminated at once.

    A parent has a larger size class than its child, or else a greater height. Pieces that are equal
    in both therefore do not touch.
    """

    size_class: int
    height: int
    states: list[int]
    boundary: list[int]


@dataclasses.dataclass(slots=True)
class _Growing:
    """A piece that may yet be merged into its parent."""

    states: list[int]
    boundary: set[int]
    size_class: int
    height: int


def dissect(links: Any, widest: int) -> list[Piece] | None:
    """The pieces of a symmetric graph in order, unless a boundary or the fill is too large."""
    from scipy.sparse import triu

    if (order := elimination_order(links, widest)) is None:
        return None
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


def _grow(
    state: int, neighbours: list[int], children: list[_Growing], close: Callable[[_Growing], None]
) -> _Growing:
    """The state's piece. It absorbs the children that fit, first those with most padding."""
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


class Stage(NamedTuple):
    """Tiles of W pieces, and where their states, rows and columns start."""

    states: int
    first_state: int
    first_row: int
    first_column: int
    boundaries: Int[np.ndarray, "tiles W q"]


class Storage:
    """Where each entry of the factors lies in their flat array, of length `size`.

    `position` gives each state's new number. The number `padding` stands for no state.
    """

    def __init__(self, pieces: list[Piece]) -> None:
        self.position = np.zeros(sum(len(piece.states) for piece in pieces), np.int32)
        self.stages: list[Stage] = []
        self.padding = self.size = 0
        tiled = [
            _tiles(list(same)) for _, same in itertools.groupby(pieces, lambda x: x.size_class)
        ]
        for tiles in tiled:
            self._add_stage(tiles)
        for stage, tiles in zip(self.stages, tiled, strict=True):
            stage.boundaries.fill(self.padding)
            for tile, rows in zip(tiles, stage.boundaries, strict=True):
                for piece, row in zip(tile, rows, strict=False):
                    row[: len(piece.boundary)] = np.sort(self.position[piece.boundary])
        tables = zip(*map(_by_state, self.stages), strict=True)
        # For each state: its piece's first state and size, and its own row's and column's start.
        self.owner, self.stride, self.row, self.column = (
            np.concatenate([*table, [last]]).astype(np.int32)
            for table, last in zip(tables, (self.padding, 0, self.size, self.size), strict=True)
        )
        self._members = np.concatenate([self._keys(stage).ravel() for stage in self.stages])

    def _add_stage(self, tiles: list[list[Piece]]) -> None:
        pieces = list(itertools.chain(*tiles))
        together, size = max(map(len, tiles)), max(len(piece.states) for piece in pieces)
        reach = max(max(len(piece.boundary) for piece in pieces), 1)
        for index, tile in enumerate(tiles):
            for place, piece in enumerate(tile, index * together):
                first = self.padding + place * size
                self.position[piece.states] = np.arange(first, first + len(piece.states))
        states = len(tiles) * together * size
        columns = self.size + states * (size + reach)
        boundaries = np.empty((len(tiles), together, reach), np.int32)
        self.stages.append(Stage(size, self.padding, self.size, columns, boundaries))
        self.padding, self.size = self.padding + states, columns + states * reach

    def _keys(self, stage: Stage) -> np.ndarray:
        boundaries = stage.boundaries.reshape(-1, stage.boundaries.shape[2])
        owners = stage.first_state + stage.states * np.arange(len(boundaries))
        return self._key(owners[:, None], boundaries)

    def _key(self, owner: np.ndarray, state: np.ndarray | int) -> np.ndarray:
        return owner.astype(np.int64) * (self.padding + 1) + state

    def rank(self, owner: np.ndarray, state: np.ndarray) -> np.ndarray:
        """A state's place in a piece's rows, which is negative if it comes before the piece."""
        first = np.searchsorted(self._members, self._key(owner, 0))
        in_boundary = np.searchsorted(self._members, self._key(owner, state)) - first
        size = self.stride[owner]
        return np.where(state < owner + size, state - owner, size + in_boundary)

    def places(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Where the entries between these states lie."""
        rows, columns = self.position[sources], self.position[targets]
        owner = self.owner[np.minimum(rows, columns)]
        in_row = self.owner[rows] == owner
        rank, size = self.rank(owner, np.where(in_row, columns, rows)), self.stride[owner]
        places = np.where(
            in_row, self.row[rows] + rank, self.column[columns] + (rank - size) * size
        )
        return places.astype(np.int32)

    def ranks(self, stage: Stage) -> tuple[Int[np.ndarray, "tiles W q"], np.ndarray]:
        """For each state of each boundary: which piece it is in, and its `rank` in each piece.

        The pieces are the few that this boundary meets, counted from 0.
        """
        owners = self.owner[stage.boundaries]
        which = (np.diff(owners, prepend=owners[..., :1]) > 0).cumsum(axis=2)
        distinct = np.full((*owners.shape[:2], which.max() + 1), self.padding, np.int32)
        np.put_along_axis(distinct, which, owners, axis=2)
        members = stage.boundaries[:, :, None]
        ranks = np.where(members < self.padding, self.rank(distinct[..., None], members), -1)
        return which.astype(np.int32), np.maximum(ranks, -1).astype(np.int16)


def _tiles(pieces: list[Piece]) -> list[list[Piece]]:
    levels = [list(level) for _, level in itertools.groupby(pieces, lambda x: x.height)]
    front = max(len(piece.states) + len(piece.boundary) for piece in pieces)
    together = 1 << max(_TILE_ENTRIES // front**2, 1).bit_length() - 1
    while sum(-len(level) % together for level in levels) > _MOST_PADDING * len(pieces):
        together //= 2
    return [level[i : i + together] for level in levels for i in range(0, len(level), together)]


def _by_state(stage: Stage) -> tuple[np.ndarray, ...]:
    tiles, together, reach = stage.boundaries.shape
    size = stage.states
    states = np.arange(tiles * together * size)
    first, within = states - states % size, states % size
    return (
        stage.first_state + first,
        np.full_like(states, size),
        stage.first_row + states * (size + reach),
        stage.first_column + first * reach + within,
    )
