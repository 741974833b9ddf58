"""The difference in mean reward between the arms' steps."""

from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from .._arrays import as_count, ratio
from .._status import Status, require
from ..markov._block import Block
from ..markov._model import against_control
from ._contract import CONFIDENCE, Estimate, Estimator, RunShape

_BATCHES = 40


class _Sums(NamedTuple):
    counts: Int[Array, "A batches"]
    totals: Float[Array, "A batches"]
    # The first reward. Totals are measured from it, so that an offset costs no digits.
    origin: Float[Array, ""]
    last_arm: Int[Array, ""]
    last_switch: Int[Array, ""]


class SampleAverage(Estimator):
    """The mean reward on each arm less that on arm 0. It does not look at the state.

    The standard error treats 20 to 40 consecutive batches of whole windows as independent, and the
    interval uses Student's t. Both are infinite if an arm's steps all fall in one batch. They
    measure noise alone, not the bias from carryover.

    Args:
        burn_in: the number of steps to drop at the start of a window.
        after: "window" drops them from every window; "switch" only after the arm has changed, and
            at the start of the run.
    """

    burn_in: Any
    after: str = eqx.field(static=True)

    def __init__(
        self, burn_in: ArrayLike = 0, after: Literal["window", "switch"] = "window"
    ) -> None:
        if after not in ("window", "switch"):
            raise ValueError(f'after must be "window" or "switch", not {after!r}.')
        self.burn_in = as_count(burn_in, "burn_in", least=0)
        self.after = after

    def init(self, shape: RunShape) -> _Sums:
        counts = jnp.zeros((shape.num_arms, _BATCHES), jnp.int32)
        totals = counts.astype(shape.dtype)
        return _Sums(counts, totals, totals[0, 0], jnp.int32(-1), jnp.int32(0))

    def update(self, accumulator: _Sums, block: Block) -> _Sums:
        counts, totals, origin, last_arm, last_switch = accumulator
        origin = jnp.where(block.step[0] == 0, block.reward[0], origin)
        since = block.window
        if self.after == "switch":

            def track(last: tuple[Array, Array], now: Block) -> tuple[tuple[Array, Array], Array]:
                arm = jnp.where(now.valid, now.arm, last[0])
                switch = jnp.where(arm == last[0], last[1], now.step)
                return (arm, switch), switch

            (last_arm, last_switch), since = lax.scan(track, (last_arm, last_switch), block)
        kept = block.valid & (block.step - since >= self.burn_in)
        arms = jnp.arange(len(counts), dtype=block.arm.dtype)
        used = kept[None] & (block.arm[None] == arms[:, None])
        rewards = jnp.where(used, block.reward[None] - origin, 0)

        # As the run grows, batches double in length by merging with their neighbours.
        before, after = (
            _doublings(block.step[0] - 1),
            _doublings(jnp.where(block.valid, block.step, 0).max()),
        )
        merged = jnp.arange(_BATCHES, dtype=after.dtype) >> (after - before)
        batch = block.window >> after

        def regroup(sums: Array, news: Array) -> Array:
            sums = lax.cond(after > before, lambda: _by_batch(sums, merged), lambda: sums)
            return sums + _by_batch(news, batch)

        counts, totals = regroup(counts, used.astype(counts.dtype)), regroup(totals, rewards)
        return _Sums(counts, totals, origin, last_arm, last_switch)

    def finish(self, accumulator: _Sums) -> Estimate:
        totals = accumulator.totals.T
        counts = accumulator.counts.T.astype(totals.dtype)
        steps = counts.sum(axis=0, keepdims=True)
        means, shares = ratio(totals.sum(axis=0, keepdims=True), steps), ratio(counts, steps)
        # A batch pulls the mean towards itself; dividing by √(1 − share) undoes that.
        influence = ratio(totals - counts * means, steps * jnp.sqrt(1 - shares))
        error = jnp.sqrt(((influence - influence[:, :1]) ** 2).sum(axis=0))
        error = jnp.where((shares[:, :1] == 1).any() | (shares == 1).any(axis=0), jnp.inf, error)
        status = require((steps > 0).all(), Status.NOT_IDENTIFIED)
        effect = means[0] - means[0, 0]
        return Estimate.with_interval(
            against_control(effect),
            against_control(error),
            status,
            against_control(_student_quantile(shares)),
        )


def _by_batch(values: Float[Array, "A n"], batch: Int[Array, " n"]) -> Float[Array, "A batches"]:
    return jax.vmap(lambda row: jax.ops.segment_sum(row, batch, _BATCHES))(values)


def _doublings(last_step: Array) -> Array:
    """The least k for which batches of 2^k steps hold a run."""
    return 32 - lax.clz(jnp.maximum(last_step, 0).astype(jnp.int32) // _BATCHES)


def _student_quantile(shares: Float[Array, "batches A"]) -> Float[Array, " A"]:
    """With Welch's degrees of freedom, from the number of batches that each arm in effect has."""
    from scipy.special import stdtrit

    variance = (shares**2).sum(axis=0)
    noise = ratio(variance**3, 1 - variance)
    welch = ratio((variance + variance[0]) ** 2, noise + noise[0])
    freedom = jnp.minimum(welch, (shares.sum(axis=1) > 0).sum(dtype=shares.dtype) - 1)
    grid = np.arange(1, _BATCHES, 0.25)
    quantiles = stdtrit(grid, (1 + CONFIDENCE) / 2)
    return jnp.interp(freedom, grid.astype(shares.dtype), quantiles.astype(shares.dtype))
