"""What an estimator must supply, and what it returns."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._backend import BLOCK
from .._base import check_fields
from ..inference import Estimate
from ..markov import DENSE, Block, Pattern, System, Tally


class RunShape(NamedTuple):
    """What an estimator knows in advance. It is not told when the run will end."""

    num_arms: int
    num_states: int
    dtype: Any
    pattern: Pattern = DENSE

    @staticmethod
    def of(system: System) -> "RunShape":
        """It must be static, so it leaves out a fitted model's jumps."""
        pattern = jax.tree.map(lambda _: None, system.pattern)
        return RunShape(system.num_arms, system.num_states, system.dtype, pattern)


class Estimator(eqx.Module):
    """A fold over the blocks of one run. Its result must not depend on where the blocks are cut."""

    @abc.abstractmethod
    def init(self, shape: RunShape) -> Any:
        """An empty accumulator: any pytree of arrays."""

    @abc.abstractmethod
    def update(self, accumulator: Any, block: Block) -> Any:
        """The accumulator after another block."""

    @abc.abstractmethod
    def finish(self, accumulator: Any) -> Estimate:
        """The estimate."""


def check_estimator(estimator: Any) -> None:
    if not isinstance(estimator, Estimator):
        raise TypeError(f"estimator must be an estimator, such as MLE(), not {estimator!r}.")
    check_fields(estimator)


class TallyEstimator(Estimator):
    """An estimator that needs only a tally. The simulator builds that without forming blocks."""

    def init(self, shape: RunShape) -> Tally:
        return Tally.empty(*shape)

    def update(self, accumulator: Tally, block: Block) -> Tally:
        return accumulator.add(block)


class LaneEstimator(Estimator):
    """An estimator that reads many runs at once, several times faster than `vmap` would have it."""

    @abc.abstractmethod
    def update_lanes(self, accumulators: Any, block: Block) -> Any:
        """`update` for `BLOCK` steps, with runs on every last axis; length 1 if they share it."""

    def update(self, accumulator: Any, block: Block) -> Any:
        def cut(field: Array) -> Array:
            pieces, rest = -(-len(field) // BLOCK), field.shape[1:]
            padded = jnp.pad(field, [(0, -len(field) % BLOCK)] + [(0, 0)] * len(rest))
            return padded.reshape(pieces, BLOCK, *rest, 1)

        pieces = jax.tree.map(cut, block)
        steps = block.step[0] + jnp.arange(pieces.step.size, dtype=block.step.dtype)
        pieces = pieces._replace(step=cut(steps))

        def read(index: Array, sums: Any) -> Any:
            return self.update_lanes(sums, jax.tree.map(lambda field: field[index], pieces))

        sums = jax.tree.map(lambda leaf: leaf[..., None], accumulator)
        sums = jax.lax.fori_loop(0, -(-block.valid.sum() // BLOCK), read, sums)
        return jax.tree.map(lambda leaf: leaf[..., 0], sums)
