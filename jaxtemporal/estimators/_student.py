"""Student's t for a difference of two means, each made of a few clusters of steps."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._arrays import ratio
from ._contract import CONFIDENCE


def student_quantile(
    squared_shares: Float[Array, " A"], most_freedom: ArrayLike = np.inf
) -> Float[Array, " A"]:
    """For each arm against arm 0, with Welch's degrees of freedom.

    The sum of its clusters' squared shares is one over the number that an arm in effect has.
    """
    from scipy.special import stdtrit

    noise = ratio(squared_shares**3, 1 - squared_shares)
    welch = ratio((squared_shares + squared_shares[0]) ** 2, noise + noise[0])
    # The quantile is nearly linear in one over the degrees of freedom.
    grid = np.linspace(1e-9, 1, 361)
    quantiles = stdtrit(1 / grid, (1 + CONFIDENCE) / 2)
    inverse = 1 / jnp.clip(welch, 1, most_freedom)
    return jnp.interp(inverse, grid.astype(inverse.dtype), quantiles.astype(inverse.dtype))
