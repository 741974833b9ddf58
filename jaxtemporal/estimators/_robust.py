"""An interval for any estimator of a tally that does not assume the state is Markov.

To first order an estimate is a sum over steps, with the terms that its gradient in the tally gives.
If the state hides something, neighbouring terms are correlated, but long batches hardly are.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._arrays import einsum, ratio
from ..markov._tally import Tally
from ._batches import batch_interval
from ._contract import Estimate, Estimator, check_estimate

BATCHES = 20


class Split(NamedTuple):
    """A tally's counts, and its rewards' sums less `origin` for each, by batch."""

    counts: Int[Array, "batches A S D"]
    sums: Float[Array, "batches A S D"]


def robustly(estimator: Estimator, tally: Tally, split: Split, origin: Array) -> Estimate:
    def finish(counts: Array, mean: Array) -> tuple[Array, Estimate]:
        found = estimator.finish(Tally(counts, mean, tally.spread, tally.pattern))
        check_estimate(found, len(counts))
        return found.estimate.astype(mean.dtype), found

    total, counts = (each.astype(tally.mean.dtype) for each in (tally.counts, split.counts))
    slopes, found = jax.jacrev(finish, (0, 1), has_aux=True)(total, tally.mean)
    by_count, by_mean = (each.reshape(-1, *total.shape) for each in slopes)
    by_sum = jnp.where(total[None] > 0, by_mean / total[None], 0)
    by_count = jnp.where(total[None] > 0, by_count - by_sum * (tally.mean - origin)[None], 0)
    terms = einsum("eaxy,baxy->bae", by_count, counts) + einsum(
        "eaxy,baxy->bae", by_sum, split.sums
    )

    steps = counts.sum(axis=(2, 3))
    shares = ratio(steps, steps.sum(axis=0, keepdims=True))
    terms -= shares[..., None] * terms.sum(axis=0, keepdims=True)
    influence = ratio(terms, jnp.sqrt(1 - shares)[..., None]).sum(axis=1)
    return batch_interval(
        found.estimate, jnp.pad(influence, ((0, 0), (1, 0))), shares, found.status
    )
