"""Sums over 20 to 40 consecutive batches of whole windows.

Neighbouring steps and windows are correlated, but long batches hardly are. A run's length is not
known in advance, so as it grows, batches double in length by merging with their neighbours.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Int

from .._backend import fused_sum
from .._base import bit_length
from ..markov import Block
from ._thresholds import MOST_BATCHES

Position = TypeVar("Position", int, Array)


def doublings(position: Position) -> Position:
    """How often batches have doubled, once a run has reached this position, counted from 0.

    Every position p so far then lies in batch p >> doublings.
    """
    full = position // MOST_BATCHES
    return max(full, 0).bit_length() if isinstance(full, int) else bit_length(full)


class Batches(NamedTuple):
    """Several tables of sums, each with a row for every batch of 2^doublings steps."""

    sums: tuple[Float[Array, "batches columns *lanes"], ...]
    doublings: Int[Array, "*lanes"]

    @staticmethod
    def empty(*tables: tuple[int, DTypeLike]) -> "Batches":
        """Takes each table's number of columns and dtype."""
        sums = tuple(jnp.zeros((MOST_BATCHES, columns), dtype) for columns, dtype in tables)
        return Batches(sums, jnp.int32(0))

    def add(self, block: Block, terms: Sequence[Array], shortest: ArrayLike = 1) -> "Batches":
        """Add a block of steps, whose last axis is the replications, given each table's terms.

        A table has a column for each arm, or one for them all. No batch is under `shortest` steps.
        """
        first, last = block.step[0, 0], block.last(block.step)[0]
        least = bit_length(shortest - 1)
        before, after = (jnp.maximum(doublings(step), least) for step in (first - 1, last))

        def merge(sums: Array) -> Array:
            merged = jnp.arange(MOST_BATCHES, dtype=after.dtype) >> (after - before)
            return jax.ops.segment_sum(sums, merged, MOST_BATCHES)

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

        grows = doublings(last) > doublings(first - 1)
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
