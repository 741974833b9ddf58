"""The error of an estimator that averages rewards.

With fixed divisors it is a weighted sum. With random ones it is replaced by its linear part: the
sum of the rewards' distances from their usual mean, over the divisor's mean.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._backend import greatest_in_batch, matmul
from .._base import Status, first_failure, ratio, require
from ..markov import Model, arm_transitions, by_edge, by_state
from ..optimal import mixed_chain
from ._moments import iterate
from ._schedule import Average, Schedule, for_powers, remembering
from ._sums import Draws, alternating_sum, drawn_sum, usual_law
from ._windows import Row, lay_out


def average_error(
    model: Model, stationary: Array, schedule: Schedule, average: Average, law: Array, steps: Array
) -> tuple[Array, Array, Array]:
    """Each effect's bias and variance, and a status."""
    model = for_powers(model)
    transitions, rewards = arm_transitions(model), by_edge(model, model.rewards)
    # Rewards are measured from each arm's gain, found twice so that an offset costs no digits.
    gains = jnp.zeros_like(stationary[:, 0])
    for _ in range(2):
        mean = jax.vmap(matmul)(stationary, by_state(transitions, rewards))
        rewards, gains = rewards - mean[:, None, None], gains + mean
    edges = [transitions, rewards, by_edge(model, model.reward_variance)]
    if schedule.renewal is not None:
        schedule, law, edges = remembering(schedule, law, edges)
    row = lay_out(*edges, schedule=schedule, average=average, steps=steps)
    if schedule.order == "alternating":
        bias, variance, identified = _alternating_error(row, schedule, average, law, steps)
    else:
        bias, variance, identified = _drawn_error(row, schedule, average, law, gains, steps)

    lag = jnp.int32(average.lag)
    valid = (lag >= 0) & (row.back < average.memories[-1])
    if schedule.order == "minimax":
        valid &= (lag <= schedule.width) & (row.regulars >= 0)
    status = first_failure(
        require(valid, Status.INVALID_INPUT), require(identified, Status.NOT_IDENTIFIED)
    )
    return bias, variance, status


def _alternating_error(
    row: Row, schedule: Schedule, average: Average, law: Array, steps: Array
) -> tuple[Array, Array, Array]:
    divisors = schedule.turns(steps, average.lag).astype(law.dtype)
    total = functools.partial(alternating_sum, law=law)
    bias, variance = _for_each_effect(total, row, divisors, jnp.zeros_like(divisors), steps)
    return bias, variance, (divisors > 0).all()


def _drawn_error(
    row: Row, schedule: Schedule, average: Average, law: Array, gains: Array, steps: Array
) -> tuple[Array, Array, Array]:
    policy = schedule.policy
    weights = ratio(jnp.ones_like(policy), policy) if average.weighted else jnp.ones_like(policy)
    draws = Draws(policy, policy * weights, policy * weights * weights)
    usual = usual_law(law, mixed_chain(row.regular.moves, policy), row.regulars)
    chances, earnings = _chances_and_earnings(row, draws, usual, average.memories[-1])
    counted = _drawn_steps(row, average, steps).astype(law.dtype)
    divisors = matmul(chances, counted)
    identified = (divisors > 0).all()
    if average.normalised:
        centres = ratio(earnings.sum(axis=1), matmul(chances, row.lengths[1].astype(law.dtype)))
    else:
        centres, divisors = -gains, jnp.full_like(gains, counted.sum())
        identified &= (policy > 0).all()

    def total(row: Row) -> tuple[Array, Array]:
        # A long memory is slow, so it is used only if some element of a batch needs it.
        sums = [functools.partial(drawn_sum, memory=each) for each in average.memories]
        chosen = functools.partial(lax.switch, greatest_in_batch(row.back), sums)
        return (jax.checkpoint(chosen) if len(sums) > 1 else chosen)(row, draws, law, usual)

    bias, variance = _for_each_effect(total, row, divisors, centres, steps)
    if average.normalised:
        variance *= schedule.few_windows(matmul(policy, usual), steps)
    return bias, variance, identified


def _for_each_effect(
    total: Callable[[Row], tuple[Array, Array]],
    row: Row,
    divisors: Array,
    centres: Array,
    steps: Array,
) -> tuple[Array, Array]:
    arms, steps = jnp.eye(len(centres), dtype=centres.dtype), steps.astype(centres.dtype)

    def error(contrast: Array) -> tuple[Array, Array]:
        mean, variance = total(row.paying(contrast * ratio(steps, divisors), -centres))
        return matmul(contrast, centres) + mean / steps, variance / steps / steps

    contrasts = arms[1:] - arms[:1]
    return error(contrasts[0]) if len(contrasts) == 1 else jax.vmap(error)(contrasts)


def _drawn_steps(row: Row, average: Average, steps: Array) -> Array:
    """The early and the late steps that have enough of the run behind them."""
    first, regular, last = row.lengths[:, 1]
    late = first + jnp.maximum(row.regulars - row.back, 0) * regular
    late += jnp.where(row.regulars >= row.back, last, 0)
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
