"""The effect of the fitted chains."""

from collections.abc import Mapping
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from .._backend import jit_solver
from .._base import Domain, Status, as_nonnegative, first_failure, raise_on_failure, require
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
from ..optimal import effect_variances, reach_status
from ._contract import Limit, LongRun, TallyEstimator


class MLE(TallyEstimator):
    """Fit each arm's chain, and take the difference of their long-run rewards.

    The estimate is π(1)·r(1) − π(0)·r(0), and its variance is Σ π² σ² / visits, both from the fit.
    That variance assumes that the state is Markov.

    The status is "not identified" if a fitted arm spends over a third of its time in cells visited
    at most once. Without a prior, any thin cell can trap the fit, so the limit is then 1% of the
    time in cells visited fewer than 30 times.

    Args:
        prior: the pseudo-counts of each cell, as in `fit`. Zero gives the literal MLE.

    References:
        Glynn, Johari and Rasouli, "Adaptive Experimental Design with Temporal Interference:
        A Maximum Likelihood Approach", NeurIPS 2020.

    Examples:
        >>> tally = Tally.from_path([0] * 7, [0, 1, 0, 1, 0, 1], [1.0, 4.0, 2.0, 5.0, 3.0, 6.0])
        >>> print(MLE().finish(tally).estimate)
        3.0
    """

    prior: float | Array
    ignores_labels: ClassVar[bool] = True
    avoids_lapack: ClassVar[bool] = True

    def __init__(self, *, prior: ArrayLike = DEFAULT_PRIOR) -> None:
        self.prior = as_nonnegative(prior, "prior")

    def finish(self, accumulator: Tally) -> Estimate:
        check_every_arm_ran(accumulator)
        estimate = _estimate(accumulator, self.prior)
        raise_on_failure(estimate.status, "The MLE")
        return estimate

    def large_sample_limit(self, run: LongRun) -> Limit:
        variance = effect_variances(run.arms, run.kappa)
        reached = reach_status(run.arms, run.kappa, run.policy)
        return Limit(jnp.zeros_like(variance), variance, run.arms.stationary, reached)

    def tunable_fields(self) -> Mapping[str, Domain]:
        return {"prior": Domain.FIXED}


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
