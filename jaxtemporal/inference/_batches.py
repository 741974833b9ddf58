"""Sums over 20 to 40 consecutive batches of whole windows.

Neighbouring steps and windows are correlated, but long batches hardly are. A run's length is not
known in advance, so as it grows, batches double in length by merging with their neighbours.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._backend import einsum, fused_sum, matmul, sum_of_products
from .._base import bit_length
from ..markov import Block
from ._thresholds import MOST_BATCHES

Position = TypeVar("Position", int, Array)
Sums = TypeVar("Sums")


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
        grown, places = self._make_room(block, shortest)

        def add_batch(tables: tuple, batch: Array, inside: Array) -> tuple:
            owner = jnp.where(inside, block.arm, -1)

            def add_to(sums: Array, values: Array) -> Array:
                columns = sums.shape[1]
                masks = [inside] if columns == 1 else [owner == arm for arm in range(columns)]
                totals = (fused_sum(jnp.where(mask, values, 0), 0) for mask in masks)
                row = jnp.stack([jnp.broadcast_to(total, sums.shape[2:]) for total in totals])
                return _add_row(sums, batch, row)

            return tuple(add_to(*each) for each in zip(tables, terms, strict=True))

        return grown._replace(sums=places.for_each_batch(add_batch, grown.sums))

    def add_products(
        self, block: Block, left: Float[Array, "T I lanes"], right: Float[Array, "T J lanes"]
    ) -> "Batches":
        """Add each step's outer product to the only table, which has I · J columns.

        Both factors must be finite on the padding. It is differentiable in both modes.
        """
        grown, places = self._make_room(block, 1)
        (sums,) = grown.sums
        return grown._replace(sums=(_add_products(sums, left, right, places),))

    def pooled(self, *tables: Array) -> "Batches":
        """One run's batches from its units', which lie along a first axis, in these tables.

        A batch then holds all units' steps of one time, so the units need not be independent.
        """
        sums = tuple(each.sum(axis=0, dtype=each.dtype) for each in tables)
        return Batches(sums, self.doublings[0])

    def _make_room(self, block: Block, shortest: ArrayLike) -> tuple["Batches", "_Places"]:
        """The batches, merged as far as this block needs, and where its steps go in them."""
        first, last = block.step[0, 0], block.last(block.step)[0]
        least = bit_length(shortest - 1)
        before, after = (jnp.maximum(doublings(step), least) for step in (first - 1, last))

        def merge(sums: Array) -> Array:
            merged = jnp.arange(MOST_BATCHES, dtype=after.dtype) >> (after - before)
            return jax.ops.segment_sum(sums, merged, MOST_BATCHES)

        grows = doublings(last) > doublings(first - 1)
        sums = lax.cond(grows, lambda: tuple(map(merge, self.sums)), lambda: self.sums)
        final = block.last(block.window) >> after
        places = _Places(block.window >> after, block.valid, first >> after, final)
        return Batches(sums, jnp.full_like(self.doublings, after)), places


class _Places(NamedTuple):
    """The batch of each of a block's steps, which is the one in which its window opened."""

    batch: Int[Array, "T #lanes"]
    valid: Bool[Array, "T 1"]
    # The earliest batch of a window that opens in this block, and the batch of its last step.
    current: Int[Array, ""]
    final: Int[Array, " #lanes"]

    def for_each_batch(self, add: Callable[[Sums, Array, Array], Sums], sums: Sums) -> Sums:
        """Fold `add(sums, batch, its steps)` over the batches that the block touches."""

        def turn(carry: tuple[Sums, Array]) -> tuple[Sums, Array]:
            sums, batch = carry
            inside = self.valid & (self.batch == batch[None])
            return add(sums, batch, inside), jnp.maximum(batch + 1, self.current)

        # Nearly every block lies in one batch, or ends a window from an earlier one.
        start = turn((sums, self.batch[0]))
        return lax.while_loop(lambda carry: (carry[1] <= self.final).any(), turn, start)[0]


def _add_row(sums: Array, batch: Int[Array, " #lanes"], row: Array) -> Array:
    if len(batch) == 1:
        return sums.at[batch[0]].add(row, mode="drop")
    column, lane = jnp.indices(row.shape, jnp.int32, sparse=True)
    return sums.at[batch[None], column, lane].add(row, mode="drop")


@jax.custom_jvp
def _add_products(sums: Array, left: Array, right: Array, places: _Places) -> Array:
    def add_batch(sums: Array, batch: Array, inside: Array) -> Array:
        kept = jnp.where(inside[:, None], left, 0)
        if sums.shape[-1] == 1:
            row = matmul(kept[..., 0].T, right[..., 0])
        else:
            row = sum_of_products(kept, right)
        return _add_row(sums, batch, row.reshape(sums.shape[1:]))

    return places.for_each_batch(add_batch, sums)


@_add_products.defjvp
def _add_products_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The loop over batches cannot be reversed, so the tangent goes to all batches at once."""
    (sums, left, right, places), (d_sums, d_left, d_right, _) = primals, tangents
    batches = jnp.arange(MOST_BATCHES, dtype=places.batch.dtype)[None, :, None]
    inside = (places.valid[:, None] & (places.batch[:, None] == batches)).astype(sums.dtype)
    for pair in (d_left, right), (left, d_right):
        d_sums += einsum("tbl,til,tjl->bijl", inside, *pair).reshape(sums.shape)
    return _add_products(*primals), d_sums
