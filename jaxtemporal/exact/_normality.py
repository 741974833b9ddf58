"""How long a run must be for its estimate to be normal, with a steady standard error.

An arm's error is a sum of martingale terms d = R + g(X′) − g(X) − α, each of variance σ². That sum
is far from normal if a few terms carry it, as with rare rewards or rare moves: the excess kurtosis
of d is about the number of steps between such terms. It is also if the run sees few of the chain's
excursions, and Var g / σ² is about the length of one. The two add up to a time scale T.

A design that seldom visits the states that matter is worth only the n = σ² / Var(estimate) steps
that would do as well under each arm alone. The normal law is then off by the order of √(T / n).
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._backend import jit_solver
from .._base import ratio
from ..markov import Model, arm_transitions, by_edge, solve_arms

# On slow queues a power is off by up to 2.5 √(T / n), which this keeps below 3 points.
_FEWEST_TIME_SCALES = 10_000
# Even independent normal rewards need some steps to measure their variance.
_LEAST_TIME_SCALE = 0.01


def is_long(model: Model, steps: int, deviation: Float[Array, "*effects"]) -> bool:
    """Whether a run whose estimates have these standard deviations is surely near normal."""
    noise, time = jax.device_get(_noise_and_time_scale(model))
    with np.errstate(all="ignore"):
        worth = np.minimum(steps, np.square(noise / np.asarray(deviation)))
    return bool((worth >= _FEWEST_TIME_SCALES * time).all())


@jit_solver
def _noise_and_time_scale(model: Model) -> tuple[Array, Array]:
    """For each effect, the σ and the T of its two arms together."""
    arms, effect = solve_arms(model)
    moves = arm_transitions(model)
    # In units of the noisiest arm, fourth powers stay in range.
    unit = jnp.sqrt(arms.variance.max())
    terms = by_edge(model, model.rewards) + jax.vmap(model.pattern.rises)(arms.potential)
    terms -= (moves * terms).sum(axis=2, keepdims=True)
    squares = jnp.where(moves > 0, ratio(terms, unit), 0) ** 2
    noise = ratio(by_edge(model, model.reward_variance), unit**2)
    fourth = (moves * (squares**2 + 6 * squares * noise + 3 * noise**2)).sum(axis=2)

    def mean(by_state: Array) -> Array:
        return (arms.stationary * by_state).sum(axis=1)

    def paired(by_arm: Array) -> Array:
        return (by_arm[0] + by_arm[1:]).reshape(effect.shape)

    potential = ratio(arms.potential - mean(arms.potential)[:, None], unit)
    variances = ratio(arms.variance, unit**2)
    variance = paired(variances)
    kurtosis = ratio(paired(abs(mean(fourth) - 3 * variances**2)), variance**2)
    time = _LEAST_TIME_SCALE + kurtosis + ratio(paired(mean(potential**2)), variance)
    return unit * jnp.sqrt(variance), time
