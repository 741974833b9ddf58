"""What an estimator must supply, and what it returns."""

import abc
from statistics import NormalDist
from typing import Any, NamedTuple

import equinox as eqx
from jaxtyping import Array, ArrayLike, Float, Int

from .._display import Printable
from .._status import nan_on_failure
from ..markov._block import Block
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
        estimate: Array,
        standard_error: Array,
        status: Array,
        quantile: ArrayLike = _NORMAL_QUANTILE,
    ) -> "Estimate":
        """The estimate give or take `quantile` standard errors, or NaN after a failure."""
        margin = quantile * standard_error
        values = estimate, standard_error, estimate - margin, estimate + margin
        return Estimate(*nan_on_failure(status, values), status)


class RunShape(NamedTuple):
    """What an estimator knows in advance. It is not told when the run will end."""

    num_arms: int
    num_states: int
    dtype: Any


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


class TallyEstimator(Estimator):
    """An estimator that needs only a tally. The simulator builds that without forming blocks."""

    def init(self, shape: RunShape) -> Tally:
        return Tally.empty(shape.num_arms, shape.num_states, shape.dtype)

    def update(self, accumulator: Tally, block: Block) -> Tally:
        return accumulator.add(block)
