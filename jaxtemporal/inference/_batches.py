"""Sums over 20 to 40 consecutive batches of whole windows, and the interval that they give.

Neighbouring steps and windows are correlated, but long batches hardly are. A run's length is not
known in advance, so as it grows, batches double in length by merging with their neighbours.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from .._backend import fused_sum
from .._base import bit_length
from ..markov import Block

_BATCHES = 40
# A run whose length is known in advance is cut into this many.
BATCHES = 20


class Batches(NamedTuple):
    """Several tables of sums, each with a row for every batch of 2^doublings steps."""

    sums: tuple[Float[Array, "batches columns *lanes"], ...]
    doublings: Int[Array, "*lanes"]

    @staticmethod
    def empty(*tables: tuple[int, Any]) -> "Batches":
        """Takes each table's number of columns and dtype."""
        sums = tuple(jnp.zeros((_BATCHES, columns), dtype) for columns, dtype in tables)
        return Batches(sums, jnp.int32(0))

    def add(self, block: Block, terms: Sequence[Array], shortest: ArrayLike = 1) -> "Batches":
        """Add a block in lanes, given each table's terms. A table of one column takes all arms."""
        first, last = block.step[0, 0], block.last(block.step)[0]
        least = bit_length(shortest - 1)
        before, after = (
            jnp.maximum(bit_length(step // _BATCHES), least) for step in (first - 1, last)
        )

        def merge(sums: Array) -> Array:
            merged = jnp.arange(_BATCHES, dtype=after.dtype) >> (after - before)
            return jax.ops.segment_sum(sums, merged, _BATCHES)

        def add_batch(carry: tuple[tuple, Array]) -> tuple[tuple, Array]:
            tables, batch = carry
            inside = block.valid & (block.window >> after == batch[None])
            owner = jnp.where(inside, block.arm, -1)
            tables = tuple(
                _add_row(
                    sums,
                    batch,
                    values,
                    [inside]
                    if sums.shape[1] == 1
                    else [owner == arm for arm in range(sums.shape[1])],
                )
                for sums, values in zip(tables, terms, strict=True)
            )
            return tables, jnp.maximum(batch + 1, first >> after)

        grows = bit_length(last // _BATCHES) > bit_length((first - 1) // _BATCHES)
        sums = lax.cond(grows, lambda: tuple(map(merge, self.sums)), lambda: self.sums)
        # Nearly every block lies in one batch, or ends a window from an earlier one.
        start = add_batch((sums, block.window[0] >> after))
        final = block.last(block.window) >> after
        sums, _ = lax.while_loop(lambda carry: (carry[1] <= final).any(), add_batch, start)
        return Batches(sums, jnp.full_like(self.doublings, after))


def _add_row(sums: Array, batch: Int[Array, " #lanes"], values: Array, masks: list[Array]) -> Array:
    columns = (fused_sum(jnp.where(mask, values, 0), 0) for mask in masks)
    row = jnp.stack([jnp.broadcast_to(column, sums.shape[2:]) for column in columns])
    if len(batch) == 1:
        return sums.at[batch[0]].add(row, mode="drop")
    column, lane = jnp.indices(row.shape, jnp.int32, sparse=True)
    return sums.at[batch[None], column, lane].add(row, mode="drop")
