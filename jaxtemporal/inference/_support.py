"""The rule for enough data.

An estimate weighs each cell (arm, state); the MLE does so by the arm's stationary law. It has
enough data when little of that weight rests on thin cells, those with few visits.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from .._base import Numbers


class Support(NamedTuple):
    """At most `most_thin` of each arm's weight may lie in cells with under `fewest_visits`."""

    fewest_visits: float | Array
    most_thin: float | Array

    def thin_share(self, weights: Numbers, visits: Numbers) -> Numbers:
        """The share of each arm's weight that lies in thin cells."""
        xp = weights.__array_namespace__()
        return xp.where(visits < self.fewest_visits, weights, 0).sum(axis=-1)

    def holds(self, weights: Float[Array, "A S"], visits: Array) -> Bool[Array, ""]:
        return (self.thin_share(weights, visits) <= self.most_thin).all()


# Below this, a fit with pseudo-counts says more about them than about the data.
SMOOTHED_FIT = Support(fewest_visits=2, most_thin=1 / 3)
# With no pseudo-counts, any thin cell can trap the fitted chain.
LITERAL_FIT = Support(fewest_visits=30, most_thin=0.01)
# Below this, an estimate is far from its normal limit.
LARGE_SAMPLE = Support(fewest_visits=10, most_thin=0.05)


def fit_support(prior: ArrayLike) -> Support:
    """What a fit with so many pseudo-counts needs."""
    pairs = zip(SMOOTHED_FIT, LITERAL_FIT, strict=True)
    return Support(*(jnp.where(jnp.greater(prior, 0), *pair) for pair in pairs))
