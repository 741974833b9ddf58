"""Influence terms: how far each step, or each batch of steps, has moved an estimate.

To first order, a smooth function of a tally is a sum over steps. A step along an edge whose rewards
have mean m, and which pays R, adds

    per_step + per_reward · (R − m) + per_square · (R − m)²,

and the three coefficients are the function's gradient in the tally. If the state hides something,
neighbouring terms are correlated, but the sums over long batches hardly are. Their spread gives a
standard error that does not assume a Markov state.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .._backend import add_up, einsum
from .._base import Numbers, Status, ratio, require
from ..markov import Tally, against_control
from ._intervals import Estimate, batch_interval, check_estimate, with_shape_of

Aux = TypeVar("Aux")


class Influence(NamedTuple):
    """The coefficients above, for each of a function's outputs. They are zero on unseen edges."""

    per_step: Float[Array, "outputs A S D"]
    per_reward: Float[Array, "outputs A S D"]
    per_square: Float[Array, "outputs A S D"]

    def on_totals(self, tally: Tally, origin: ArrayLike = 0) -> tuple[Array, Array]:
        """The weights on an edge's count and its total of R − origin. The spread is left out."""
        return self.per_step - self.per_reward * (tally.mean - origin)[None], self.per_reward

    def on_cell_totals(self, tally: Tally) -> tuple[Array, Array]:
        """The same if rewards are totalled only by cell, whose edges then share their mean weight.

        The MLE weighs the rewards on a cell's edges alike, unless the cell is thin.
        """
        counts = tally.counts.astype(tally.mean.dtype)[None]
        per_reward = ratio((self.per_reward * counts).sum(axis=-1), counts.sum(axis=-1))
        return self.per_step - per_reward[..., None] * tally.mean[None], per_reward


def influence(
    function: Callable[[Tally], tuple[Array, Aux]], tally: Tally
) -> tuple[Influence, Aux]:
    """Differentiate the first result of a function of the tally, and pass its second on."""

    def outputs(counts: Array, mean: Array, spread: Array) -> tuple[Array, Aux]:
        values, aux = function(Tally(counts, mean, spread, tally.pattern))
        return jnp.ravel(values).astype(mean.dtype), aux

    counts = tally.counts.astype(tally.mean.dtype)
    gradient = jax.jacrev(outputs, (0, 1, 2), has_aux=True)
    (per_step, per_mean, per_square), aux = gradient(counts, tally.mean, tally.spread)
    coefficients = per_step, ratio(per_mean, counts[None]), per_square
    return Influence(*(jnp.where(counts[None] > 0, each, 0) for each in coefficients)), aux


def estimate_influence(
    finish: Callable[[Tally], Estimate], tally: Tally
) -> tuple[Influence, Estimate]:
    """The influence terms of an estimator's result on a tally, and that result."""

    def estimate(tally: Tally) -> tuple[Array, Estimate]:
        check_estimate(found := finish(tally), len(tally.counts))
        return found.estimate, found

    return influence(estimate, tally)


def batch_residuals(totals: Numbers, weights: Numbers) -> tuple[Numbers, Numbers]:
    """Each batch's total less its share of all batches', and those shares. Batches come first.

    A batch pulls the overall mean towards itself, and dividing by √(1 − share) undoes that.
    """
    xp = totals.__array_namespace__()
    weight = weights.sum(axis=0, keepdims=True)
    shares = weights / xp.where(weight == 0, 1, weight)
    residuals = totals - shares * totals.sum(axis=0, keepdims=True)
    return residuals / xp.sqrt(xp.where(shares < 1, 1 - shares, 1)), shares


def robust_estimate(
    finish: Callable[[Tally], Estimate], tally: Tally, batches: tuple[Array, Array], origin: Array
) -> Estimate:
    """An estimator's result on a tally, with an interval from batches of the same steps.

    `batches` has each batch's counts by edge, and its totals of R − origin.
    """
    terms, found = estimate_influence(finish, tally)
    counts, earned = (each.astype(tally.mean.dtype) for each in batches)
    pairs = zip(terms.on_totals(tally, origin), (counts, earned), strict=True)
    totals = add_up(einsum("oaxy,baxy->bao", *pair) for pair in pairs)
    residuals, shares = batch_residuals(totals, counts.sum(axis=(2, 3))[..., None])
    by_effect = jnp.pad(residuals.sum(axis=1), ((0, 0), (1, 0)))
    robust = batch_interval(found.estimate, by_effect, shares[..., 0], found.status)
    return with_shape_of(found, robust)


def compare_ratios(
    totals: Float[Array, "batches A"], weights: Float[Array, "batches A"], inflation: ArrayLike = 1
) -> Estimate:
    """Each arm's total over its weight, less arm 0's, with the variance times `inflation`."""
    weight = weights.sum(axis=0)
    means = ratio(totals.sum(axis=0), weight)
    residuals, shares = batch_residuals(ratio(totals, weight[None]), weights)
    status = require((weight > 0).all(), Status.NOT_IDENTIFIED)
    effects = against_control(means - means[0])
    return batch_interval(effects, residuals - residuals[:, :1], shares, status, inflation)
