"""Student's t for a difference of two means, each made of a few clusters of steps."""

from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from .._base import Printable, Status, first_failure, nan_on_failure, ratio
from ..markov import against_control


def welch_freedom(squared_shares: Any, divide: Callable[..., Any] = ratio) -> Any:
    """For each arm against arm 0, given the sums of each arm's clusters' squared shares.

    Such a sum is one over the number of clusters that an arm in effect has.
    """
    noise = divide(squared_shares**3, 1 - squared_shares)
    return divide((squared_shares + squared_shares[0]) ** 2, noise + noise[0])


def student_quantile(
    squared_shares: Float[Array, " A"], most_freedom: ArrayLike = np.inf
) -> Float[Array, " A"]:
    """For each arm against arm 0, with Welch's degrees of freedom."""
    from scipy.special import stdtrit

    # The quantile is nearly linear in one over the degrees of freedom.
    grid = np.linspace(1e-9, 1, 361)
    quantiles = stdtrit(1 / grid, (1 + CONFIDENCE) / 2)
    inverse = 1 / jnp.clip(welch_freedom(squared_shares), 1, most_freedom)
    return jnp.interp(inverse, grid.astype(inverse.dtype), quantiles.astype(inverse.dtype))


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


def batch_interval(
    estimate: Array,
    influence: Float[Array, "batches A"],
    shares: Float[Array, "batches A"],
    status: Array,
    inflation: ArrayLike = 1,
) -> Estimate:
    """Given each batch's influence on each arm's effect, and its share of that arm's steps."""
    variance = (influence**2).sum(axis=0) * inflation
    alone = (shares == 1).any(axis=0) | jnp.isinf(inflation)
    error = jnp.where(alone | alone[0], jnp.inf, jnp.sqrt(variance))
    used = (shares.sum(axis=1) > 0).sum(dtype=shares.dtype)
    quantile = student_quantile((shares**2).sum(axis=0), used - 1)
    return Estimate.with_interval(
        estimate, against_control(error), status, against_control(quantile)
    )


_TIGHTEST_AT = 20_000


def sequence_width(steps: int) -> float:
    """The standard errors each side in the Gaussian-mixture asymptotic confidence sequence.

    After Waudby-Smith, Arbour, Sinha, Kennedy and Ramdas, with their approximation of the best ρ².
    """
    surprise = -2 * np.log(1 - CONFIDENCE)
    time = steps * (surprise + np.log1p(surprise)) / _TIGHTEST_AT
    return np.sqrt((1 + 1 / time) * (np.log1p(time) + surprise))


def student_width(width: float, batches: int) -> float:
    """The width with as little chance beyond it, when the error comes from so few batches."""
    from scipy.special import ndtr, stdtrit

    return -stdtrit(batches - 1, ndtr(-width))
