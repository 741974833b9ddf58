"""The effect of the fitted chains, and an interval that allows for its skew.

An arm's level α has variance V = Σ π² σ² / N, with N visits to each state. On a slow chain α and V
rise and fall together, so a run that has missed the rare states is both too low and too sure. The
interval therefore needs dV/dα, along the change of the fit that moves α most cheaply. That change
tilts each move by its influence w·d, where w = π / N and d is R + g(X′) less its mean. It moves α
by V, and V by

    Σ π w² E[d³] + 4 Σ π w E[d · h(X′)],

where h is the potential of the rewards w σ². That takes no new elimination.
"""

import functools
from collections.abc import Mapping
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from .._backend import is_eager, jit_solver, matmul, row_sums
from .._base import (
    Domain,
    SolveError,
    Status,
    as_nonnegative,
    first_failure,
    raise_on_failure,
    ratio,
    require,
)
from ..inference import Estimate, fit_support, has_mixed, mixing_time, skewed_estimate, thresholds
from ..markov import (
    DEFAULT_PRIOR,
    Chain,
    Family,
    Model,
    Pattern,
    PoissonSolution,
    Tally,
    against_control,
    check_every_arm_ran,
    check_family,
    check_model,
    checked_fit,
    each_chain,
    fit,
    solve_arms_and_chains,
    unseen_rewards,
)
from ..optimal import effect_variances, reach_status
from ._contract import Limit, LongRun, TallyEstimator
from ._within_family import limit_within_family, within_family


class MLE(TallyEstimator):
    """Fit each arm's chain, and take the difference of their long-run rewards.

    The estimate is π(1)·r(1) − π(0)·r(0), and its variance is Σ π² σ² / visits, both from the fit.
    That variance assumes that the state is Markov. The interval is longer on the side where the
    variance would be larger. It is unbounded if the run shows no noise at all, never left its first
    state, or gave an arm under 20 mixing times.

    The status is "not identified" if a fitted arm spends over a third of its time in cells visited
    at most once. Without a prior, any thin cell can trap the fit, so the limit is then 1% of the
    time in cells visited fewer than 30 times.

    Args:
        prior: the pseudo-counts of each cell, as in `fit`. Zero gives the literal MLE.
        family: to fit only its parameters, starting from those that it has. The result is held
            against the free fit, and gives way to it as the evidence against the family grows.

    References:
        Glynn, Johari and Rasouli, "Adaptive Experimental Design with Temporal Interference:
        A Maximum Likelihood Approach", NeurIPS 2020.

    Examples:
        >>> tally = Tally.from_path([0] * 7, [0, 1, 0, 1, 0, 1], [1.0, 4.0, 2.0, 5.0, 3.0, 6.0])
        >>> print(MLE().finish(tally).estimate)
        3.0
    """

    prior: float | Array
    family: Family | None = eqx.field(default=None, metadata={"added": True})
    avoids_lapack: ClassVar[bool] = True

    def __init__(self, *, prior: ArrayLike = DEFAULT_PRIOR, family: Family | None = None) -> None:
        check_family(family)
        self.prior, self.family = as_nonnegative(prior, "prior"), family

    @property
    def ignores_labels(self) -> bool:  # type: ignore[override]
        return self.family is None

    def finish(self, accumulator: Tally) -> Estimate:
        if self.family is not None:
            fitted = checked_fit(accumulator, self.family, self.prior)
            estimate = within_family(fitted, _estimate(accumulator, self.prior), accumulator.visits)
            raise_on_failure(estimate.status, "The tally contradicts the family, and the free MLE")
            return estimate
        check_every_arm_ran(accumulator)
        estimate = _estimate(accumulator, self.prior)
        if is_eager(accumulator):
            counts = np.asarray(accumulator.counts).sum(axis=0)
            if separate_systems(counts, accumulator.pattern).any():
                raise SolveError(Status.NOT_IDENTIFIED, "The MLE of paths that never meet")
        raise_on_failure(estimate.status, "The MLE")
        return estimate

    def large_sample_limit(self, run: LongRun) -> Limit:
        variance = effect_variances(run.arms, run.kappa)
        reached = reach_status(run.arms, run.kappa, run.policy)
        free = Limit(jnp.zeros_like(variance), variance, run.arms.stationary, reached)
        return free if self.family is None else limit_within_family(self.family, run, free)

    def __repr__(self) -> str:
        """It names a row of an analysis, so a family is not spelled out."""
        named = f"{type(self).__name__}(family=...)"
        return super().__repr__() if self.family is None else named

    def tunable_fields(self) -> Mapping[str, Domain]:
        return {"prior": Domain.FIXED}


@jit_solver
def _estimate(tally: Tally, prior: Array) -> Estimate:
    model = fit(tally, prior=prior)
    wald, arms, chains = gains(model, tally.visits, prior)
    visits = tally.visits.astype(model.dtype)
    extra, noise = unseen_rewards(tally, model)
    moves = model.transitions, model.rewards + extra, model.reward_variance + noise
    skew = functools.partial(_error_and_slope, model.pattern, visits.sum(axis=0))
    errors, slopes, thin, mixing = each_chain(
        model.pattern, skew, chains, arms.potential, visits, *moves
    )
    mixed = has_mixed(visits, mixing)
    return skewed_estimate(wald, errors, slopes, thin, trusted=against_control(mixed & mixed[0]))


def _error_and_slope(
    pattern: Pattern,
    all_visits: Float[Array, " S"],
    chain: Chain,
    potential: Float[Array, " S"],
    visits: Float[Array, " S"],
    transitions: Float[Array, "S D"],
    rewards: Array,
    noise: Array,
) -> tuple[Array, Array, Array, Array]:
    """One arm's √V, its slope in α, the weight of its thin cells, and its mixing time."""
    law, weights = chain.stationary, chain.stationary / jnp.maximum(visits, 1)
    outcomes = rewards + pattern.ahead(potential)
    deviations = outcomes - row_sums(transitions * outcomes)[:, None]
    parts = weights * row_sums(transitions * (deviations**2 + noise))
    error = jnp.sqrt(matmul(law, parts))
    # From here on the unit of reward is the error, so that cubes stay within range.
    unit = ratio(jnp.ones_like(error), error)
    deviations, noise, parts = deviations * unit, noise * unit * unit, parts * unit * unit
    later = pattern.ahead(chain.potential(parts - matmul(law, parts)))
    changes = deviations * (weights[:, None] * (deviations**2 + 3 * noise) + 4 * later)
    slope = matmul(law * weights, row_sums(transitions * changes)) / 2
    mixing = mixing_time(chain, all_visits)
    thin = matmul(law * parts, jnp.exp(-visits / jnp.clip(mixing**2, 1, thresholds.THIN_VISITS)))
    return error, slope, thin / jnp.maximum(mixing, thresholds.QUICKEST_MIXING), mixing


def gains(
    model: Model, counts: Array, prior: Array | float
) -> tuple[Estimate, PoissonSolution, Chain]:
    """The estimate with Wald's interval, were this the fit to so many visits, and its solution."""
    check_model(model)
    visits = counts.astype(model.transitions.dtype)
    arms, effect, chains = solve_arms_and_chains(model, guesses=visits.argmax(axis=1))
    error = jnp.sqrt(effect_variances(arms, jnp.maximum(visits, 1)))
    has_law = (arms.status == Status.OK) | (arms.status == Status.IMPRECISE)
    solved = has_law.all() & jnp.isfinite(error).all()
    status = first_failure(
        require((arms.status != Status.INVALID_INPUT).all(), Status.INVALID_INPUT),
        require(solved & fit_support(prior).holds(arms.stationary, visits), Status.NOT_IDENTIFIED),
    )
    return Estimate.with_interval(effect, error, status), arms, chains


def separate_systems(counts: Int[np.ndarray, "S D"], pattern: Pattern) -> np.ndarray:
    """Number each state's system: the states that the moves seen link. Stray moves make none."""
    from scipy.sparse.csgraph import connected_components

    _, group = connected_components(pattern.possible_moves(counts > 0), directed=False)
    shares = np.bincount(group, counts.sum(axis=1)) / counts.sum()
    group = np.where(shares[group] < thresholds.LEAST_SYSTEM_SHARE, shares.argmax(), group)
    return np.unique(group, return_inverse=True)[1]
