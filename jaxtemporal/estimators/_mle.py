"""The effect of the fitted chains."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .._arrays import as_nonnegative
from .._status import Status, first_failure, raise_on_failure, require
from ..markov._fit import fit, imaginary_moves
from ..markov._model import against_control, solve_arms
from ..markov._tally import Tally
from ._contract import Estimate, TallyEstimator

_ENOUGH_VISITS = 30


class MLE(TallyEstimator):
    """Fit each arm's chain, and take the difference of their long-run rewards.

    The standard error is the root of Σ π² σ² / visits, from the fit. It assumes that the state is
    Markov.

    Args:
        prior: as in `fit`. Zero gives the literal MLE.
    """

    prior: Any

    def __init__(self, *, prior: ArrayLike = 1.0) -> None:
        self.prior = as_nonnegative(prior, "prior")

    def finish(self, accumulator: Tally) -> Estimate:
        estimate = _estimate(accumulator, self.prior)
        raise_on_failure(estimate.status, "The MLE")
        return estimate


@jax.jit
def _estimate(tally: Tally, prior: Array) -> Estimate:
    visits = tally.visits.astype(tally.mean.dtype)
    arms, effect = solve_arms(fit(tally, prior=prior), guesses=visits.argmax(axis=1))
    evidence = visits + imaginary_moves(visits, jnp.asarray(prior, visits.dtype))
    variances = (arms.stationary**2 * arms.step_variance / evidence).sum(axis=1)
    error = jnp.sqrt(against_control(variances) + variances[0])
    solved = (arms.status != Status.SEVERAL_CLASSES).all() & jnp.isfinite(error).all()
    status = first_failure(
        require((arms.status != Status.INVALID_INPUT).all(), Status.INVALID_INPUT),
        require(solved & _well_supported(arms.stationary, visits).all(), Status.NOT_IDENTIFIED),
    )
    return Estimate.with_interval(effect, error, status)


def _well_supported(stationary: Float[Array, "A S"], visits: Float[Array, "A S"]) -> Array:
    unseen = jnp.where(visits == 0, stationary, 0).sum(axis=1)
    leverage = jnp.where(visits > 0, stationary**2 / visits, 0).sum(axis=1) + unseen**2
    total = visits.sum(axis=1)
    return (total > 0) & (leverage * jnp.minimum(jnp.sqrt(total), _ENOUGH_VISITS) <= 1)
