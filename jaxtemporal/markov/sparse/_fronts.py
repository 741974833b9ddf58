"""The numerical part of a multifrontal factorisation of I − Q, for a graph with small separators.

`_dissection.py` cuts the states into pieces. Write Q's entries among a piece and its boundary as

    [ within   outwards ]
    [ columns  among    ].

Eliminating the piece takes a few dense products. With visits = (I − within)⁻¹, its rows become
[visits, visits · outwards], and its columns become columns · visits. The paths through the piece,
columns · visits · outwards, are added to `among`. Each stage is one loop over its tiles.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ..._backend import add_at, constant, fused_sum, look_up, matmul, written_out
from .._elimination import visits_before_exit
from ._dissection import Piece, Stage, Storage

# The length of the walk that looks for a first root. A poor one only costs another elimination.
_SCOUTING_STEPS = 4096


class Fronts:
    """An `Elimination`, whose factors are one flat array."""

    def __init__(self, pieces: list[Piece], sources: np.ndarray, targets: np.ndarray) -> None:
        self._storage = storage = Storage(pieces)
        self._places = storage.places(sources, targets)
        self._ranks = list(map(storage.ranks, storage.stages))

    def factor(self, moves: Array, exits: Array) -> tuple[Array, Array]:
        storage = self._storage
        entries = add_at(jnp.zeros(storage.size, moves.dtype), constant(self._places), moves)
        exits, longest = self._renumbered(exits, 1), jnp.zeros((), moves.dtype)
        starts = constant(np.stack([storage.row, storage.column, storage.stride], axis=1))
        for stage, ranks in zip(storage.stages, self._ranks, strict=True):
            carry = entries, exits, longest, _Tile(stage, 0, stage.boundaries[0]).blocks(entries)
            eliminate = functools.partial(_eliminate, starts)
            entries, exits, longest, _ = _over_tiles(eliminate, stage, carry, *map(constant, ranks))
        return entries, longest

    def solve(self, factors: Array, values: Array, transposed: bool) -> Array:
        forwards, backwards = (
            (_push_rows, _pull_columns) if transposed else (_push_columns, _pull_rows)
        )
        values = self._renumbered(values, 0)
        for stage in self._storage.stages:
            values = _over_tiles(functools.partial(forwards, factors), stage, values)
        for stage in reversed(self._storage.stages):
            values = _over_tiles(functools.partial(backwards, factors), stage, values, reverse=True)
        return look_up(values, constant(self._storage.position))

    def guess_mode(self, moves: Array, successors: Array) -> Int[Array, ""]:
        """Where a short walk ends. Quasi-random draws keep it nearer the mode than random ones."""

        def walk(state: Array, level: Array) -> tuple[Array, None]:
            cumulative = jnp.cumsum(look_up(moves, state))
            return look_up(successors, (state, (cumulative < level * cumulative[-1]).sum())), None

        levels = (np.arange(1, _SCOUTING_STEPS + 1) * (math.sqrt(5) - 1) / 2 % 1).astype(
            moves.dtype
        )
        return lax.scan(walk, jnp.int32(0), jnp.asarray(levels))[0]

    def _renumbered(self, values: Array, fill: float) -> Array:
        padded = jnp.full((self._storage.padding + 1, *values.shape[1:]), fill, values.dtype)
        return padded.at[constant(self._storage.position)].set(values, mode="promise_in_bounds")


class _Tile:
    """One tile's parts of the factors, and of an array by state."""

    def __init__(self, stage: Stage, index: Array | int, boundary: Int[Array, "W q"]) -> None:
        (together, reach), size = boundary.shape, stage.states
        self._stage, self._index, self.boundary, self.size = stage, index, boundary, size
        self.own, self.rows, self.columns = (
            _Part(first + index * math.prod(shape), shape)
            for first, shape in (
                (stage.first_state, (together, size)),
                (stage.first_row, (together, size, size + reach)),
                (stage.first_column, (together, reach, size)),
            )
        )

    def blocks(self, entries: Array) -> tuple[Array, Array, Array]:
        within, outwards = jnp.split(self.rows.read(entries), [self.size], axis=2)
        return within, outwards, self.columns.read(entries)

    def following(self) -> "_Tile":
        return _Tile(self._stage, self._index + 1, self.boundary)


class _Part:
    """Consecutive entries of a flat array, read and written in a given shape."""

    def __init__(self, start: Array | int, shape: tuple[int, ...]) -> None:
        self._start, self._shape = start, shape

    def read(self, array: Array) -> Array:
        length = math.prod(self._shape)
        part = lax.dynamic_slice_in_dim(array, self._start, length, allow_negative_indices=False)
        return part.reshape(*self._shape, *array.shape[1:])

    def write(self, array: Array, part: Array) -> Array:
        flat = part.reshape(-1, *array.shape[1:])
        return lax.dynamic_update_slice_in_dim(
            array, flat, self._start, 0, allow_negative_indices=False
        )


def _over_tiles(
    work: Callable[..., Any], stage: Stage, carry: Any, *tables: Array, reverse: bool = False
) -> Any:
    def on_tile(carry: Any, tile: tuple) -> tuple[Any, None]:
        return work(carry, _Tile(stage, *tile[:2]), *tile[2:]), None

    indices = jnp.arange(len(stage.boundaries), dtype=jnp.int32)
    return lax.scan(
        on_tile, carry, (indices, constant(stage.boundaries), *tables), reverse=reverse
    )[0]


def _eliminate(starts: Array, carry: tuple, tile: _Tile, which: Array, ranks: Array) -> tuple:
    entries, exits, longest, (within, outwards, columns) = carry
    own_exits = tile.own.read(exits)
    visits = visits_before_exit(within, own_exits + fused_sum(outwards, 2))
    inwards = matmul(columns, visits)
    rows = jnp.concatenate([visits, matmul(visits, outwards)], axis=2)
    through = matmul(inwards, outwards)
    exits = add_at(exits, tile.boundary, fused_sum(inwards * own_exits[:, None], 2))
    entries = tile.columns.write(tile.rows.write(entries, rows), inwards)
    places = _places(look_up(starts, tile.boundary), which, ranks, len(entries))
    entries = add_at(entries, places.ravel(), through.ravel())
    # The next tile is read here. Reading it at the start of its turn makes XLA copy `entries`.
    return entries, exits, jnp.maximum(longest, abs(visits).max()), tile.following().blocks(entries)


def _places(starts: Array, which: Array, ranks: Array, nowhere: int) -> Int[Array, "W q q"]:
    """Where the entries among a boundary lie, as in `Storage.places`."""
    pieces = jnp.arange(len(which), dtype=jnp.int32)[:, None]
    fields, in_row = [starts[..., at] for at in range(3)], look_up(ranks, (pieces, which))
    # Fused into the choice below, these look-ups would be made anew for each entry.
    (row, column, stride), in_row = written_out((fields, in_row.astype(jnp.int32)))
    in_column = in_row.swapaxes(1, 2)
    below = column[:, None] + (in_column - stride[:, None]) * stride[:, None]
    return jnp.where(
        in_row >= 0, row[..., None] + in_row, jnp.where(in_column >= 0, below, nowhere)
    )


# Forward substitution pushes a tile's values to its boundary, and back substitution pulls them in.
def _push_columns(factors: Array, values: Float[Array, "states K"], tile: _Tile) -> Array:
    return add_at(values, tile.boundary, matmul(tile.columns.read(factors), tile.own.read(values)))


def _pull_rows(factors: Array, values: Array, tile: _Tile) -> Array:
    known = jnp.concatenate([tile.own.read(values), look_up(values, tile.boundary)], axis=1)
    return tile.own.write(values, matmul(tile.rows.read(factors), known))


def _push_rows(factors: Array, values: Array, tile: _Tile) -> Array:
    found = matmul(tile.own.read(values).mT, tile.rows.read(factors)).mT
    own, outside = jnp.split(found, [tile.size], axis=1)
    return add_at(tile.own.write(values, own), tile.boundary, outside)


def _pull_columns(factors: Array, values: Array, tile: _Tile) -> Array:
    pulled = matmul(look_up(values, tile.boundary).mT, tile.columns.read(factors)).mT
    return tile.own.write(values, tile.own.read(values) + pulled)
