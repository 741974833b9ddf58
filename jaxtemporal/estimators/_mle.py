"""The effect of the fitted chains."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from .._backend import jit_solver
from .._base import Status, as_nonnegative, first_failure, raise_on_failure, require
from ..inference import Estimate, fit_support
from ..markov import (
    DEFAULT_PRIOR,
    Model,
    PoissonSolution,
    Tally,
    check_every_arm_ran,
    check_model,
    fit,
    solve_arms,
)
from ..optimal import effect_variances
from ._contract import TallyEstimator


class MLE(TallyEstimator):
    """Fit each arm's chain, and take the difference of their long-run rewards.

    The standard error is the root of Σ π² σ² / visits, from the fit. It assumes that the state is
    Markov.

    The status is "not identified" if a fitted arm spends over a third of its time in cells visited
    at most once. Without a prior, any thin cell can trap the fit, so the limit is then 1% of the
    time in cells visited fewer than 30 times.

    Args:
        prior: as in `fit`. Zero gives the literal MLE.

    >>> tally = Tally.from_path([0] * 7, [0, 1, 0, 1, 0, 1], [1.0, 4.0, 2.0, 5.0, 3.0, 6.0])
    >>> print(MLE().finish(tally).estimate)
    3.0
    """

    prior: Any

    def __init__(self, *, prior: ArrayLike = DEFAULT_PRIOR) -> None:
        self.prior = as_nonnegative(prior, "prior")

    def finish(self, accumulator: Tally) -> Estimate:
        check_every_arm_ran(accumulator)
        estimate = _estimate(accumulator, self.prior)
        raise_on_failure(estimate.status, "The MLE")
        return estimate


@jit_solver
def _estimate(tally: Tally, prior: Array) -> Estimate:
    return gains(fit(tally, prior=prior), tally.visits, prior)[0]


def gains(model: Model, counts: Array, prior: Array | float) -> tuple[Estimate, PoissonSolution]:
    """The estimate, were this model the fit to so many visits, and each arm's solution."""
    check_model(model)
    visits = counts.astype(model.transitions.dtype)
    arms, effect = solve_arms(model, guesses=visits.argmax(axis=1))
    error = jnp.sqrt(effect_variances(arms, jnp.maximum(visits, 1)))
    has_law = (arms.status == Status.OK) | (arms.status == Status.IMPRECISE)
    solved = has_law.all() & jnp.isfinite(error).all()
    status = first_failure(
        require((arms.status != Status.INVALID_INPUT).all(), Status.INVALID_INPUT),
        require(solved & fit_support(prior).holds(arms.stationary, visits), Status.NOT_IDENTIFIED),
    )
    return Estimate.with_interval(effect, error, status), arms
