"""What an estimator must supply, and what it returns."""

import abc
from statistics import NormalDist
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from .._arrays import check_fields
from .._display import Printable
from .._status import Status, first_failure, nan_on_failure
from ..markov._block import BLOCK, Block
from ..markov._model import System
from ..markov._pattern import DENSE, Pattern
from ..markov._tally import Tally

CONFIDENCE = 0.95
_NORMAL_QUANTILE = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)


class Estimate(Printable):
    """An effect with its 95% interval: scalars for two arms, else an entry for each treatment."""

    estimate: Float[Array, "*effects"]
    standard_error: Float[Array, "*effects"]
    lower: Float[Array, "*effects"]
    upper: Float[Array, "*effects"]
    status: Int[Array, ""]

    @staticmethod
    def with_interval(
        estimate: ArrayLike,
        standard_error: ArrayLike,
        status: ArrayLike = Status.OK,
        quantile: ArrayLike = _NORMAL_QUANTILE,
    ) -> "Estimate":
        """The estimate give or take `quantile` standard errors, or NaN after a failure."""
        estimate, standard_error = jnp.asarray(estimate), jnp.asarray(standard_error)
        status = jnp.asarray(status, jnp.int32)
        margin = quantile * standard_error
        values = estimate, standard_error, estimate - margin, estimate + margin
        return Estimate(*nan_on_failure(status, values), status)

    def unless(self, failure: Array) -> "Estimate":
        """This estimate, or NaN and the given status if that is not OK."""
        status = first_failure(failure, jnp.int32(self.status))
        values = self.estimate, self.standard_error, self.lower, self.upper
        return Estimate(*nan_on_failure(status, values), status)


def check_estimate(found: Any, arms: int) -> None:
    """Name what is wrong with the result of a user's estimator."""
    if not isinstance(found, Estimate):
        raise TypeError(f"An estimator's finish must return an Estimate, not {found!r}.")
    shape = () if arms == 2 else (arms - 1,)
    if any(jnp.shape(leaf) != shape for leaf in jax.tree.leaves(found)[:-1]):
        raise ValueError(
            f"With {arms} arms, an estimate and its standard error must have shape {shape}, not "
            f"{jnp.shape(found.estimate)} and {jnp.shape(found.standard_error)}."
        )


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
            return jnp.pad(field, (0, -len(field) % BLOCK)).reshape(-1, BLOCK, 1)

        pieces = jax.tree.map(cut, block)
        steps = block.step[0] + jnp.arange(pieces.step.size, dtype=block.step.dtype)
        pieces = pieces._replace(step=cut(steps))

        def read(index: Array, sums: Any) -> Any:
            return self.update_lanes(sums, jax.tree.map(lambda field: field[index], pieces))

        sums = jax.tree.map(lambda leaf: leaf[..., None], accumulator)
        sums = jax.lax.fori_loop(0, -(-block.valid.sum() // BLOCK), read, sums)
        return jax.tree.map(lambda leaf: leaf[..., 0], sums)
