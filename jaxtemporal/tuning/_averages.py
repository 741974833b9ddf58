"""The error of an estimator that averages rewards.

With fixed divisors it is a weighted sum. With random ones it is replaced by its linear part: the sum
of the rewards' distances from their usual mean, over the divisor's mean.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._arrays import matmul, ratio
from .._status import Status, first_failure, require
from ..markov._model import against_control
from ..optimal._variance import mixed_chain
from ._powers import iterate
from ._schedule import Average, Schedule
from ._sums import Draws, alternating_sum, drawn_sum, usual_law
from ._windows import Row


def average_error(
    row: Row,
    schedule: Schedule,
    average: Average,
    law: Array,
    gains: Float[Array, " A"],
    steps: Array,
) -> tuple[Array, Array, Array]:
    """Each effect's bias and variance, and a status. The row's rewards are less each arm's gain."""
    horizon, zeros = steps.astype(law.dtype), jnp.zeros_like(gains)
    if schedule.order == "alternating":
        divisors = _alternating_steps(row).astype(law.dtype)
        errors = _for_each_effect(
            lambda row: alternating_sum(row, law), row, divisors, zeros, horizon
        )
        return *errors, require((divisors > 0).all(), Status.NOT_IDENTIFIED)

    policy = schedule.policy
    weights = ratio(jnp.ones_like(policy), policy) if average.weighted else jnp.ones_like(policy)
    draws = Draws(policy, policy * weights, policy * weights * weights)
    usual = usual_law(law, mixed_chain(row.regular.moves, policy), row.count)
    chances, earnings = _chances_and_earnings(row, draws, usual, average.memory)
    counted = _drawn_steps(row, average, steps).astype(law.dtype)
    divisors = matmul(chances, counted)
    identified = (divisors > 0).all()
    if average.normalised:
        kept = matmul(chances, row.lengths[1].astype(law.dtype))
        centres = ratio(earnings.sum(axis=1), kept)
    else:
        centres, divisors = -gains, jnp.full_like(gains, counted.sum())
        identified &= (policy > 0).all()

    def total(row: Row) -> tuple[Array, Array]:
        return drawn_sum(row, draws, law, usual, average.memory)

    bias, variance = _for_each_effect(total, row, divisors, centres, horizon)
    if average.normalised:
        variance *= _few_windows(matmul(policy, usual), row.count.astype(law.dtype))
    lag_fits = row.back < average.memory
    if schedule.order == "minimax":
        lag_fits &= (jnp.int32(average.lag) <= schedule.width) & (row.count >= 0)
    status = first_failure(
        require(lag_fits, Status.INVALID_INPUT),
        require(identified, Status.NOT_IDENTIFIED),
    )
    return bias, variance, status


def _for_each_effect(
    total: Callable[[Row], tuple[Array, Array]],
    row: Row,
    divisors: Array,
    centres: Array,
    steps: Array,
) -> tuple[Array, Array]:
    arms = jnp.eye(len(centres), dtype=centres.dtype)

    def error(contrast: Array) -> tuple[Array, Array]:
        mean, variance = total(row.paying(contrast * ratio(steps, divisors), -centres))
        return matmul(contrast, centres) + mean / steps, variance / steps / steps

    contrasts = arms[1:] - arms[:1]
    return error(contrasts[0]) if len(contrasts) == 1 else jax.vmap(error)(contrasts)


def _alternating_steps(row: Row) -> Array:
    """The late steps on each arm."""
    arms = jnp.arange(len(row.regular.moves), dtype=row.count.dtype)
    rounds, spare = jnp.divmod(row.count, len(arms))
    full = rounds + (arms < spare).astype(rounds.dtype)
    return full * row.lengths[1, 1] + jnp.where(arms == spare, row.lengths[2, 1], 0)


def _drawn_steps(row: Row, average: Average, steps: Array) -> Array:
    """The early and the late steps that have enough of the run behind them."""
    first, regular, last = row.lengths[:, 1]
    late = first + jnp.maximum(row.count - row.back, 0) * regular
    late += jnp.where(row.count >= row.back, last, 0)
    early = jnp.maximum(steps - jnp.int32(average.lag), 0) - late if average.streaks else 0
    return jnp.stack([early, late])


def _chances_and_earnings(row: Row, draws: Draws, usual: Array, memory: int) -> tuple[Array, Array]:
    """The usual weight of an early and a late step on each arm, and each part's weighted reward."""

    def onward(laws: Array, _: Array | None, constants: tuple) -> Array:
        once, moves = constants
        return once * jax.vmap(matmul)(laws, moves)

    constants = draws.once, row.regular.moves
    late = iterate(onward, draws.once * usual[None], constants, row.back, memory - 1)
    laws = jnp.stack([onward(late, None, constants), late], axis=1)
    return laws.sum(axis=2), (laws * row.regular.mean).sum(axis=2)


def _few_windows(shares: Float[Array, " A"], windows: Array) -> Array:
    """One over a binomial count exceeds one over its mean. This is the factor, to first order."""
    inverse = ratio(jnp.ones_like(shares), shares)
    excess = inverse * (inverse - 1) / jnp.maximum(windows, 1)
    return 1 + (against_control(excess) + excess[0]) / (against_control(inverse) + inverse[0])
