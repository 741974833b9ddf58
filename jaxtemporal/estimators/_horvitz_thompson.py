"""Inverse-probability weights on the steps that have had one arm for long enough."""

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._backend import BLOCK, is_eager, scan_steps
from .._base import Status, as_count, first_failure, require
from ..inference import Batches, Estimate, compare_ratios, thresholds
from ..markov import Block, previous
from ._contract import LaneEstimator, LinearForm, RunShape

_LONGEST_CARRYOVER = 1_000_000
# Carryovers up to this share one compilation; a traced one cannot be longer.
_LEAST_MEMORY = 1024


class _Sums(NamedTuple):
    batches: Batches
    origin: Float[Array, "*lanes"]
    last_arm: Int[Array, "*lanes"]
    # The current streak of one arm: one over its probability, and its length.
    streak: Float[Array, "2 *lanes"]
    # For each recent step, one over the probability of its streak's earlier windows.
    recent: Float[Array, "memory *lanes"]
    certain: Bool[Array, "*lanes"]


class HorvitzThompson(LaneEstimator):
    """Weight each step whose last m + 1 arms agree by one over the probability that they do.

    This is the estimator of Bojinov, Simchi-Levi and Zhao. It is unbiased if an arm's effect is
    gone after m steps, and windows are fixed in time and drawn at random. A run is "not
    identified" if no step qualifies, or a window's arm was certain. The interval is that of
    `SampleAverage`, widened for the windows that neighbouring batches share.

    Args:
        carryover: m, up to 1,000,000.
        normalised: divide by each arm's sum of weights, as Hájek does. That gives up exact
            unbiasedness for far less variance when the rewards' mean is far from zero.

    Examples:
        >>> from jaxtemporal import designs, exact_error, models
        >>> design = designs.OptimalSwitchback(9)
        >>> error = exact_error(models.two_state(), design, HorvitzThompson(9))
        >>> bool(error.exact), bool(abs(error.bias) < 0.001)
        (True, True)
    """

    carryover: int | Array
    normalised: bool = eqx.field(static=True)
    _memory: int = eqx.field(static=True, repr=False)
    avoids_lapack: ClassVar[bool] = True

    def __init__(self, carryover: ArrayLike, *, normalised: bool = False) -> None:
        self.carryover = as_count(carryover, "carryover", 0, _LONGEST_CARRYOVER)
        self.normalised = bool(normalised)
        known = self.carryover if is_eager(carryover) else 0
        self._memory = 1 << (max(known, _LEAST_MEMORY) - 1).bit_length()

    def init(self, shape: RunShape) -> _Sums:
        by_arm = shape.num_arms, shape.dtype
        ones = jnp.ones(self._memory + BLOCK, shape.dtype)
        batches = Batches.empty(by_arm, by_arm, (1, jnp.int32))
        return _Sums(batches, ones[0], jnp.int32(-1), ones[:2], ones, jnp.bool_(False))

    def update_lanes(self, accumulators: _Sums, block: Block) -> _Sums:
        batches, origin, last_arm, streak, recent, certain = accumulators
        lag = jnp.asarray(self.carryover, jnp.int32)
        origin = jnp.where(block.step[0] == 0, block.reward[0], origin)
        streaks = _follow_streaks(streak, block.arm != previous(last_arm, block.arm), block)
        earlier, recent = _delay(streaks[:, 0] * block.propensity, recent, lag, block)
        weight = jnp.where(streaks[:, 1] > lag.astype(origin.dtype), streaks[:, 0] / earlier, 0)

        terms = (
            weight,
            weight * (block.reward - origin[None]),
            (block.step >= lag).astype(jnp.int32),
        )
        batches = batches.add(block, terms, shortest=thresholds.CARRYOVERS_A_BATCH * lag)
        if not self.normalised:
            certain |= jnp.where(block.valid, block.propensity, 0).max(axis=0) == 1
        return _Sums(batches, origin, block.last(block.arm), block.last(streaks), recent, certain)

    def pool(self, accumulators: _Sums) -> _Sums:
        batches, origin, *memory, certain = accumulators
        weights, totals, steps = batches.sums
        totals += (origin - origin[0])[:, None, None] * weights
        first = [each[0] for each in (origin, *memory)]
        return _Sums._make([batches.pooled(weights, totals, steps), *first, certain.any()])

    def finish(self, accumulator: _Sums) -> Estimate:
        weights, totals, steps = accumulator.batches.sums
        lag = jnp.asarray(self.carryover, totals.dtype)
        inflation = 1 + 2 * lag / 2 ** accumulator.batches.doublings.astype(lag.dtype)
        usable = weights.any() & ~accumulator.certain
        if not self.normalised:
            inflation = jnp.where(weights.any(axis=0).all(), inflation, jnp.inf)
            totals += accumulator.origin * weights
            weights = jnp.broadcast_to(steps.astype(weights.dtype), weights.shape)
        status = first_failure(
            require((lag >= 0) & (lag <= self._memory), Status.INVALID_INPUT),
            require(usable, Status.NOT_IDENTIFIED),
        )
        return compare_ratios(totals, weights, inflation).unless(status)

    def linear_form(self) -> LinearForm:
        return LinearForm(self.carryover, streaks=True, weighted=True, normalised=self.normalised)


def _follow_streaks(before: Array, switched: Array, block: Block) -> Float[Array, "T 2 lanes"]:
    """At each step, one over the probability of the streak so far, and its length."""
    is_length = jnp.arange(2)[:, None] == 1

    def extend(streak: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        goes_on, factor = (each[None] for each in now)
        longer = jnp.where(goes_on, streak, 0) + 1
        streak = jnp.where(is_length, longer, jnp.where(goes_on, streak, 1) * factor)
        return streak, streak

    factors = jnp.where(block.window == block.step, 1 / block.propensity, 1)
    return scan_steps(extend, before, (~switched, factors))[1]


def _delay(values: Array, ring: Array, lag: Array, block: Block) -> tuple[Array, Array]:
    """Each step's value from `lag` steps before, and the ring that keeps such values."""
    step, length = block.step[:, 0], lag + BLOCK
    ring = ring.at[step % length].set(values)
    return ring[(step - lag) % length], ring
