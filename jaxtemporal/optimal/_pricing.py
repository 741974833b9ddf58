"""The prices of the cap and the budget: at each step, the least under which it would keep both."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._backend import matmul
from .._base import ratio
from ._metric import Metric
from ._problem import Problem

# Far from the optimum a step is a poor guide, so a price changes by at most this factor.
_PRICE_GROWTH = 4


def overruns(problem: Problem, kappa: Array) -> tuple[Float[Array, " J"], Float[Array, " J"]]:
    """Each limit's cost less its bound, and the size of the terms that make it."""
    weighted = kappa[..., None] * problem.excesses
    bounds = 0 if problem.limits is None else jnp.nan_to_num(abs(problem.limits.bounds), posinf=0)
    return weighted.sum(axis=(0, 1)), abs(weighted).sum(axis=(0, 1)) + bounds


def responses(metric: Metric, left: Float[Array, "A S 3"]) -> Float[Array, "2 3"]:
    """How far each cost falls along the steps of three projected residuals. The costs' are last."""
    whitened = metric.whiten(left).reshape(-1, 3)
    return matmul(whitened[:, 1:].T, whitened)


def solve_pair(matrix: Float[Array, "2 2"], target: Array, active: Array) -> Float[Array, " 2"]:
    """Solve for the active entries, and leave the others zero. Parallel limits share their work."""
    own = jnp.diagonal(matrix) * (1 + 64 * jnp.finfo(matrix.dtype).eps)
    alone = jnp.where(active, ratio(target, own), 0)
    coupling = jnp.where(active, ratio(matrix[0, 1], own), 0)
    return (alone - coupling * alone[::-1]) / (1 - coupling.prod())


def reprice(problem: Problem, kappa: Array, prices: Array, falls: Array) -> Float[Array, " 2"]:
    """The change d that minimises ½ d·Qd − d·overrun within its range, where Q is the response."""
    overrun, size = overruns(problem, kappa)
    # Aiming just inside a limit keeps rounding from crossing it.
    overrun += jnp.finfo(size.dtype).eps * size - falls[:, 0]
    response, own = falls[:, 1:], jnp.diagonal(falls[:, 1:])
    reach = prices + ratio(problem.variance(kappa), size) / _PRICE_GROWTH
    lowest = jnp.maximum(-prices, reach / _PRICE_GROWTH - reach)
    highest = reach * _PRICE_GROWTH - reach

    def best_beside(other: Array) -> Array:
        wanted = overrun - response[0, 1] * other
        return jnp.clip(jnp.where(own > 0, wanted / own, jnp.sign(wanted) * reach), lowest, highest)

    # The minimum is inside the rectangle, or on one of its four sides.
    candidates = [jnp.clip(solve_pair(response, overrun, own > 0), lowest, highest)]
    for side in lowest, highest:
        beside = best_beside(side[::-1])
        candidates += [jnp.stack([side[0], beside[1]]), jnp.stack([beside[0], side[1]])]
    changes = jnp.stack(candidates)
    values = (changes * (matmul(changes, response) / 2 - overrun[None])).sum(axis=1)
    return changes[jnp.nanargmin(values)]
