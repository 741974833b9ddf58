"""Where each entry of the factors lies in one flat array, and which pieces share a tile.

States are renumbered so that each piece's are consecutive. A piece of p states with a boundary of q
owns two blocks: its rows, (p, p + q), and the boundary's entries in its columns, (q, p). An entry
belongs to the earlier of its two states' pieces. Pieces of one size class are padded to one shape,
and form a stage.
"""

import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from ._dissection import Piece

# A tile's fronts should stay in a CPU's cache, and few tiles should be part empty.
_TILE_ENTRIES = 2**19
_MOST_PADDING = 0.15


class Stage(NamedTuple):
    """Tiles of W pieces, and where their states, rows and columns start."""

    states: int
    first_state: int
    first_row: int
    first_column: int
    boundaries: Int[np.ndarray, "tiles W q"]


class Storage:
    """`position` gives each state's new number. The number `padding` stands for no state."""

    def __init__(self, pieces: list[Piece]) -> None:
        self.position = np.zeros(sum(len(piece.states) for piece in pieces), np.int32)
        self.stages: list[Stage] = []
        self.padding = self.size = 0
        tiled = [_tiles(list(same)) for _, same in _runs(pieces, 0)]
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
        """A boundary lies in a few pieces. Which each member is in, and its rank in all of them."""
        owners = self.owner[stage.boundaries]
        which = (np.diff(owners, prepend=owners[..., :1]) > 0).cumsum(axis=2)
        distinct = np.full((*owners.shape[:2], which.max() + 1), self.padding, np.int32)
        np.put_along_axis(distinct, which, owners, axis=2)
        members = stage.boundaries[:, :, None]
        ranks = np.where(members < self.padding, self.rank(distinct[..., None], members), -1)
        return which.astype(np.int32), np.maximum(ranks, -1).astype(np.int16)


def _runs(pieces: list[Piece], field: int) -> "itertools.groupby[object, Piece]":
    return itertools.groupby(pieces, lambda piece: piece[field])


def _tiles(pieces: list[Piece]) -> list[list[Piece]]:
    levels = [list(level) for _, level in _runs(pieces, 1)]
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
