"""The difference in mean reward between the arms' steps."""

from collections.abc import Mapping
from typing import ClassVar, Literal, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from .._base import Domain, Status, as_count, require
from ..inference import Batches, Estimate, compare_ratios
from ..markov import Block, latest, previous
from ._contract import LaneEstimator, LinearForm, RunShape


class _Sums(NamedTuple):
    batches: Batches
    # The first reward. Totals are measured from it, so that an offset costs no digits.
    origin: Float[Array, "*lanes"]
    last_arm: Int[Array, "*lanes"]
    last_switch: Int[Array, "*lanes"]


class SampleAverage(LaneEstimator):
    """The mean reward on each arm less that on arm 0. It does not look at the state.

    The standard error treats 20 to 40 consecutive batches of whole windows as independent, and the
    interval uses Student's t. Both are infinite if an arm's steps all fall in one batch. They
    measure noise alone, not the bias from carryover.

    Args:
        burn_in: the number of steps to drop at the start of a window.
        after: "window" drops them from every window; "switch" only after the arm has changed, and
            at the start of the run.

    References:
        Hu and Wager, "Switchback Experiments under Geometric Mixing", for the burn-in.

    Examples:
        >>> from jaxtemporal import designs, exact_error, models
        >>> model, design = models.queue(10), designs.Switchback(100, "alternating")
        >>> [round(float(exact_error(model, design, SampleAverage(b)).bias), 2) for b in (0, 50)]
        [-0.71, -0.12]
    """

    burn_in: int | Array
    after: str = eqx.field(static=True)
    avoids_lapack: ClassVar[bool] = True

    def __init__(
        self, burn_in: ArrayLike = 0, after: Literal["window", "switch"] = "window"
    ) -> None:
        if after not in ("window", "switch"):
            raise ValueError(f'after must be "window" or "switch", not {after!r}.')
        self.burn_in = as_count(burn_in, "burn_in", least=0)
        self.after = after

    def init(self, shape: RunShape) -> _Sums:
        batches = Batches.empty((shape.num_arms, jnp.int32), (shape.num_arms, shape.dtype))
        return _Sums(batches, jnp.zeros((), shape.dtype), jnp.int32(-1), jnp.int32(0))

    def update_lanes(self, accumulators: _Sums, block: Block) -> _Sums:
        batches, origin, last_arm, last_switch = accumulators
        origin = jnp.where(block.step[0] == 0, block.reward[0], origin)
        since = block.window
        if self.after == "switch":
            since = latest(last_switch, block.arm != previous(last_arm, block.arm), block.step)
            last_arm, last_switch = block.last(block.arm), block.last(since)
        kept = block.step - since >= self.burn_in
        terms = kept.astype(jnp.int32), jnp.where(kept, block.reward - origin[None], 0)
        return _Sums(batches.add(block, terms), origin, last_arm, last_switch)

    def pool(self, accumulators: _Sums) -> _Sums:
        (counts, totals), origin = accumulators.batches.sums, accumulators.origin
        totals += (origin - origin[0])[:, None, None] * counts.astype(origin.dtype)
        return _Sums(accumulators.batches.pooled(counts, totals), *(x[0] for x in accumulators[1:]))

    def finish(self, accumulator: _Sums) -> Estimate:
        counts, totals = accumulator.batches.sums
        valid = require(self.burn_in >= 0, Status.INVALID_INPUT)
        return compare_ratios(totals, counts.astype(totals.dtype)).unless(valid)

    def linear_form(self) -> LinearForm:
        return LinearForm(self.burn_in, streaks=self.after == "switch")

    def tunable_fields(self) -> Mapping[str, Domain]:
        return {"burn_in": Domain.NONNEGATIVE_INTEGER}
