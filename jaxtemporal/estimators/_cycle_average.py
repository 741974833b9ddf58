"""The sample average of a regenerative design, with the interval that its cycles give."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._backend import fused_sum, scan_steps
from .._base import Status, ratio, require
from ..inference import Estimate, or_unbounded, student_quantile, thresholds
from ..markov import Block, against_control, previous
from ._contract import LaneEstimator, LinearForm, RunShape


class Cycles(NamedTuple):
    """Sums over each arm's finished cycles, of length τ and reward Y, with Z = Y − mean · τ.

    Rewards are measured from the first one, `origin`. `moved` says whether the state has ever
    changed, or cannot. The last three fields are the open cycle.
    """

    mean: Float[Array, "A *lanes"]
    number: Int[Array, "A *lanes"]
    length: Int[Array, "A *lanes"]
    length_squared: Float[Array, "A *lanes"]
    length_by_excess: Float[Array, "A *lanes"]
    excess_squared: Float[Array, "A *lanes"]
    origin: Float[Array, "*lanes"]
    moved: Bool[Array, "*lanes"]
    open_arm: Int[Array, "*lanes"]
    open_length: Int[Array, "*lanes"]
    open_reward: Float[Array, "*lanes"]

    def add(self, arm: Array, opens: Array, length: Array, reward: Array) -> "Cycles":
        """Add steps along a first axis: each first closes the open cycle, if it `opens` another.

        `arm` and `length` are those of the open cycle as the step finds it.
        """
        kind, arms = (
            lax.broadcasted_iota(arm.dtype, (5, *self.mean.shape), axis) for axis in (0, 1)
        )

        def take(carry: tuple[Array, Array], now: tuple[Array, ...]) -> tuple[tuple, None]:
            (sums, earned), (closing, time, reward) = carry, now
            time, excess = time[None, None], (earned[None] - self.mean * time[None])[None]
            # Kinds 0 to 4 are τ·1, τ·τ, τ·Z, Z·1 and Z·Z, so that XLA adds them in one pass.
            terms = jnp.where(kind < 3, time, excess)
            terms *= jnp.where((kind == 0) | (kind == 3), 1, jnp.where(kind == 1, time, excess))
            sums += jnp.where(closing[None, None] == arms, terms, 0)
            return (sums, jnp.where(closing >= 0, 0, earned) + reward), None

        steps = jnp.where(opens, arm, -1), length.astype(reward.dtype), reward
        start = jnp.zeros(kind.shape, reward.dtype), self.open_reward
        # A whole block of these at once would take a minute to compile for a GPU.
        (sums, earned), _ = scan_steps(take, start, steps)
        total = self.length + sums[0].astype(jnp.int32)
        squared, mixed = self.length_squared + sums[1], self.length_by_excess + sums[2]
        # Moving the sums to the new mean keeps them small, where raw squares would cancel.
        shift = ratio(sums[3], total.astype(sums.dtype))
        spread = self.excess_squared + sums[4] - shift * (2 * mixed - shift * squared)
        return self._replace(
            mean=self.mean + shift,
            number=self.number + fused_sum(jnp.int32(steps[0][:, None] == arms[:1]), 0),
            length=total,
            length_squared=squared,
            length_by_excess=mixed - shift * squared,
            excess_squared=jnp.maximum(spread, 0),
            open_reward=earned,
        )

    def closed(self) -> "Cycles":
        """With the open cycle counted as if it ended now."""
        nothing = jnp.zeros_like(self.origin)[None]
        return self.add(self.open_arm[None], nothing == 0, self.open_length[None], nothing)

    @property
    def squared_shares(self) -> Float[Array, " A"]:
        """One over the number of cycles that each arm in effect has."""
        return ratio(self.length_squared, self.length.astype(self.mean.dtype) ** 2)


class CycleAverage(LaneEstimator):
    """The estimate of `SampleAverage()`, with an interval that treats windows as independent.

    That is exact when every window starts in one state, as under `Regenerative`. An arm's mean then
    has variance Σ (Y − ατ)² / (Σ τ)², over its cycles' rewards Y and lengths τ. The interval is
    infinite if an arm has only one cycle, or the run never left its first state.

    Examples:
        >>> from jaxtemporal import designs, exact_error, models
        >>> error = exact_error(models.two_state(), designs.Regenerative(), CycleAverage())
        >>> bool(abs(error.bias) < 0.001)
        True
    """

    avoids_lapack: ClassVar[bool] = True

    def init(self, shape: RunShape) -> Cycles:
        zeros = jnp.zeros(shape.num_arms, shape.dtype)
        sums = zeros, zeros.astype(jnp.int32), zeros.astype(jnp.int32), zeros, zeros, zeros
        moved = jnp.bool_(shape.num_states == 1)
        return Cycles(*sums, zeros[0], moved, jnp.int32(-1), jnp.int32(0), zeros[0])

    def update_lanes(self, accumulators: Cycles, block: Block) -> Cycles:
        cycles, length = accumulators, block.step + 1 - block.window
        origin = jnp.where(block.step[0] == 0, block.reward[0], cycles.origin)
        length = jnp.broadcast_to(length, block.arm.shape)
        cycles = cycles.add(
            previous(cycles.open_arm, block.arm),
            block.valid & (block.window == block.step),
            previous(cycles.open_length, length),
            jnp.where(block.valid, block.reward - origin[None], 0),
        )
        moved = cycles.moved | (block.valid & (block.state != block.next_state)).any(axis=0)
        return cycles._replace(
            origin=origin,
            moved=moved,
            open_arm=block.last(block.arm),
            open_length=block.last(length),
        )

    def pool(self, accumulators: Cycles) -> Cycles:
        units = jax.vmap(Cycles.closed)(accumulators)
        steps = units.length.astype(units.mean.dtype)
        means = units.mean + (units.origin - units.origin[0])[:, None]
        mean = ratio((steps * means).sum(axis=0), steps.sum(axis=0))
        shift = means - mean[None]
        mixed = units.length_by_excess + shift * units.length_squared
        spread = units.excess_squared + shift * (units.length_by_excess + mixed)
        terms = units.number, units.length, units.length_squared, mixed, spread
        sums = [each.sum(axis=0, dtype=each.dtype) for each in terms]
        none_open = jnp.int32(-1), jnp.int32(0), 0 * mean[0]
        return Cycles._make([mean, *sums, units.origin[0], units.moved.any(), *none_open])

    def finish(self, accumulator: Cycles) -> Estimate:
        cycles = accumulator.closed()
        shares, steps = cycles.squared_shares, cycles.length.astype(cycles.mean.dtype)
        # An arm that has shown no noise may only have missed a rare reward that its rival has had.
        noise = cycles.excess_squared / steps
        own, control = (jnp.where(a > 0, a, b) for a, b in ((noise, noise[0]), (noise[0], noise)))
        weights = 1 / (steps * (1 - shares))
        variance = own * weights + control * weights[0]
        variance = jnp.where((shares < 1) & (shares[0] < 1), variance, jnp.inf)
        effect = against_control(cycles.mean - cycles.mean[0])
        # A variance from k values of kurtosis κ has 2k / (κ − 1) degrees of freedom. That applies
        # in full once the lengths vary as an exponential's do, and not at all if they are equal.
        variation = jnp.clip(shares * cycles.number.astype(shares.dtype) - 1, 0, 1)
        doubt = (thresholds.CYCLE_KURTOSIS - 1) / 2 * shares * variation
        degrees = 1 / jnp.maximum(doubt, doubt[0])
        return Estimate.with_interval(
            effect,
            or_unbounded(against_control(jnp.sqrt(variance)), effect, cycles.moved),
            require((steps > 0).all(), Status.NOT_IDENTIFIED),
            against_control(student_quantile(shares, jnp.maximum(degrees, 1))),
        )

    def linear_form(self) -> LinearForm:
        return LinearForm(batched=False)
