"""Banded LU factorisation of I − Q, for states in a line along which all moves are short.

With bandwidth b, eliminating a state changes only the b × b entries among the next b states. A scan
carries that window along the line. Its body is so small that XLA compiles the loop into one kernel.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ..._backend import add_at, add_up, constant, greatest, look_up, row_sums
from ..._base import ratio


class _Factors(NamedTuple):
    """For each state in the line: 1 / pivot, and its row and column divided by the pivot."""

    stay: Float[Array, " S"]
    row: Float[Array, "S b"]
    column: Float[Array, "S b"]


class Band:
    """An `Elimination`, given each state's `position` in the line and the bandwidth.

    Each entry is stored with the later of its two states, which brings it into the window.
    """

    def __init__(
        self, position: np.ndarray, sources: np.ndarray, targets: np.ndarray, width: int
    ) -> None:
        self._position, self._order = position.astype(np.int32), position.argsort().astype(np.int32)
        self._width = width
        rows, columns = position[sources], position[targets]
        place = np.where(rows > columns, width + columns - rows, 2 * width + rows - columns)
        self._places = (np.maximum(rows, columns) * (2 * width + 1) + place).astype(np.int32)

    def factor(self, moves: Array, exits: Array) -> tuple[_Factors, Array]:
        width, length = self._width, len(exits) + self._width
        entries = jnp.zeros(length * (2 * width + 1), moves.dtype)
        entries = add_at(entries, constant(self._places), moves)
        exits = jnp.pad(look_up(exits, constant(self._order)), (0, width), constant_values=1)

        def eliminate(window: tuple[Array, Array], entering: tuple[Array, Array]) -> tuple:
            """One state enters the window, and the oldest leaves it."""
            (among, leaving), (new, its_exit) = window, entering
            among = jnp.concatenate([among, new[None, :width]])
            among = jnp.concatenate([among, new[width:, None]], axis=1)
            leaving = jnp.append(leaving, its_exit)
            stay = 1 / (leaving[0] + add_up(among[0, 1:]))
            row, column = among[0, 1:], among[1:, 0] * stay
            window = among[1:, 1:] + column[:, None] * row[None], leaving[1:] + column * leaving[0]
            return window, _Factors(stay, row * stay, column)

        empty = jnp.zeros((width, width), moves.dtype), jnp.ones(width, moves.dtype)
        found: _Factors
        _, found = lax.scan(eliminate, empty, (entries.reshape(length, -1), exits))
        factors = _Factors(*(each[width:] for each in found))
        return factors, abs(factors.stay).max()

    def solve(self, factors: _Factors, values: Array, transposed: bool) -> Array:
        stay, row, column = factors
        pushed, pulled = (row, column) if transposed else (column, row)

        def forwards(pending: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            own, shares = state
            total = own + pending[0]
            return jnp.pad(pending[1:], ((0, 1), (0, 0))) + shares[:, None] * total[None], total

        def backwards(later: Array, state: tuple[Array, ...]) -> tuple[Array, Array]:
            total, stay, shares = state
            found = total * stay + add_up(shares[:, None] * later)
            return jnp.concatenate([found[None], later[:-1]]), found

        zeros = jnp.zeros((self._width, values.shape[1]), values.dtype)
        _, totals = lax.scan(forwards, zeros, (look_up(values, constant(self._order)), pushed))
        _, found = lax.scan(backwards, zeros, (totals, stay, pulled), reverse=True)
        return look_up(found, constant(self._position))

    def guess_mode(self, moves: Array, successors: Array) -> Int[Array, ""]:
        """The state where the sum of the drifts along the line peaks, as log π roughly does."""
        position, order = constant(self._position), constant(self._order)
        strides = (look_up(position, successors) - position[:, None]).astype(moves.dtype)
        drift = ratio(row_sums(moves * strides), row_sums(moves * abs(strides)))
        slopes = look_up(drift, order)
        _, heights = lax.scan(lambda height, slope: (height + slope, height), slopes[0], slopes)
        return order[greatest(heights)]
