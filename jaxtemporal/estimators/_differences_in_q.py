"""The slope of the long-run reward in the probability of treatment, at a fair coin."""

import functools
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._backend import add_up, cell_sums, jit_solver, matmul, row_sums
from .._base import Status, first_failure, raise_on_failure, require
from ..inference import SMOOTHED_FIT, Estimate, has_mixed, mixing_time, or_unbounded
from ..markov import (
    Model,
    Tally,
    arm_transitions,
    by_edge,
    check_every_arm_ran,
    check_model,
    fit,
    kinked,
    refined_law_shift,
    refined_rises,
    solve,
    unseen_rewards,
)
from ..optimal import feeds_empty_cells
from ._contract import Limit, LongRun, TallyEstimator


class DifferencesInQ(TallyEstimator):
    """The estimator of Farias, Li, Peng and Zheng: ρ·(r(1) − r(0) + (P(1) − P(0)) g).

    ρ and g are the stationary law and potential of the fitted chains mixed half and half, whatever
    design ran; a fair coin suits it best. With more arms, each is mixed with arm 0.

    Its bias is of third order in the arms' difference, and it never has to guess where one arm
    alone would go. The standard error is by the delta method, and measures noise alone. It
    is infinite where the `MLE`'s would be.

    Examples:
        >>> from jaxtemporal import designs, exact_error, models
        >>> error = exact_error(models.queue(10), designs.Bernoulli(), DifferencesInQ())
        >>> print(f"{error.bias:.3f}")  # of an effect of 1.727
        0.033
    """

    ignores_labels: ClassVar[bool] = True
    avoids_lapack: ClassVar[bool] = True

    def finish(self, accumulator: Tally) -> Estimate:
        check_every_arm_ran(accumulator)
        estimate = _estimate(accumulator)
        raise_on_failure(estimate.status, "Differences-in-Q")
        return estimate

    def large_sample_limit(self, run: LongRun) -> Limit:
        """The estimator's own result, on a run so long that no cell is thin."""
        model, steps = run.model, float(jnp.finfo(run.kappa.dtype).eps) ** -2
        rewards = (by_edge(model, each) for each in (model.rewards, model.reward_variance))
        fitted = Model(arm_transitions(model), *rewards, pattern=model.pattern)
        values, variances, status, _ = _slopes(fitted, run.kappa * steps)
        law = jnp.broadcast_to(run.kappa.sum(axis=0, keepdims=True), run.kappa.shape)
        edges = feeds_empty_cells(model, law, run.kappa)
        return Limit(values - run.effect, kinked(variances, model.transitions, edges), law, status)


@jit_solver
def _estimate(tally: Tally) -> Estimate:
    model = fit(tally)
    extra, noise = unseen_rewards(tally, model)
    noise += model.reward_variance + extra**2
    return slopes(
        Model(model.transitions, model.rewards, noise, pattern=model.pattern), tally.visits
    )


def slopes(model: Model, visits: Array) -> Estimate:
    """The estimate, were this model the fit to so many visits."""
    values, variances, status, mixed = _slopes(model, visits)
    error = jnp.sqrt(variances) * visits.astype(variances.dtype).sum() ** -0.5
    return Estimate.with_interval(values, or_unbounded(error, values, mixed), status)


def _slopes(model: Model, counts: Array) -> tuple[Array, Array, Array, Array]:
    """Each estimate, n times its variance, a status, and whether the run has mixed."""
    check_model(model)
    visits = counts.astype(model.dtype)
    shares = jnp.maximum(visits, 1) * (1 / jnp.maximum(visits.sum(), 1))

    def for_treatment(arm: Array) -> tuple[Array, Array, Array, Array]:
        arrays = model.transitions, model.rewards, model.reward_variance, visits, shares
        *pair, seen, share = (jnp.stack([each[0], each[arm]]) for each in arrays)
        return _slope(Model(*pair, pattern=model.pattern), seen, share)

    if model.num_arms == 2:
        return _slope(model, visits, shares)
    values, variances, statuses, mixed = jax.vmap(for_treatment)(jnp.arange(1, model.num_arms))
    return values, variances, first_failure(*statuses), mixed


def _slope(pair: Model, visits: Array, shares: Array) -> tuple[Array, Array, Array, Array]:
    """The same for two arms, whose cells have these shares of the n steps."""
    moves, pattern = pair.transitions, pair.pattern
    mixed = add_up(moves) / 2
    chain = solve(pattern, mixed, visits.sum(axis=0).argmax())
    law = chain.stationary
    rises = functools.partial(refined_rises, chain, pattern, mixed)

    # Rewards are measured from one that is often paid, so that an offset costs no digits.
    rewards = pair.rewards - matmul(law, row_sums(moves[0] * pair.rewards[0]))
    outcomes = rewards + rises(add_up(cell_sums(moves * rewards)) / 2)[None]
    control, treated = cell_sums(moves * outcomes)
    advantage = treated - control

    # A move also shifts the estimate through g, by way of ρ's slope, and through ρ itself.
    law_slope = refined_law_shift(chain, pattern, mixed, moves[1] - moves[0])
    # Dividing by the root of a share before squaring keeps rare cells from underflowing.
    scale = lax.rsqrt(shares)[..., None]
    pull = scale * jnp.stack([law_slope / 2 - law, law_slope / 2 + law])[..., None]
    influence = pull * outcomes + scale * (law[:, None] * rises(advantage) / 2)[None]
    noise = cell_sums(moves * pull**2 * pair.reward_variance)
    variance = (_variances(moves, influence) + noise).sum()

    # Each arm makes only half of the mixed chain's moves, and both arms' must have been seen.
    mixing = 2 * mixing_time(chain, visits.sum(axis=0))
    supported = SMOOTHED_FIT.holds(jnp.stack([law, law]), visits)
    status = first_failure(
        require(jnp.isfinite(pair.rewards).all(), Status.INVALID_INPUT),
        require((chain.status == 0) & supported & jnp.isfinite(variance), Status.NOT_IDENTIFIED),
    )
    return matmul(law, advantage), variance, status, has_mixed(visits, mixing).all()


def _variances(moves: Array, values: Float[Array, "2 S D"]) -> Float[Array, "2 S"]:
    return cell_sums(moves * (values - cell_sums(moves * values)[..., None]) ** 2)
