"""A queue with a rush hour."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from .._base import as_count, as_scalar
from ..markov import Model
from ._building import birth_death, count_states, neighbours, per_arm


def daily_queue(
    states: int = 20,
    arrival: Any = (0.2, 0.25),
    departure: ArrayLike = 0.4,
    period: int = 168,
    swing: ArrayLike = 1.0,
) -> Model:
    """A `queue` whose arrivals rise and fall over a day. Length x in phase t is state t·states + x.

    Args:
        states: the number of lengths.
        arrival: the mean chance of an arrival, for each arm.
        departure: the chance of a departure.
        period: the number of steps in a day.
        swing: in phase t the chance of an arrival is its mean times 1 − swing · cos(2πt / period).
    """
    states, period = as_count(states, "states", 2), as_count(period, "period")
    count_states(states * period, "states times period", 2, 3)
    following = (np.arange(period)[:, None, None] + 1) % period
    successors = (following * states + neighbours(states)[None]).reshape(-1, 3)
    numbers = (
        per_arm(arrival, "arrival"),
        as_scalar(departure, "departure"),
        as_scalar(swing, "swing"),
    )
    return Model.from_successors(successors, *_build(states, period, *numbers))


@jax.jit(static_argnums=(0, 1))
def _build(
    states: int, period: int, arrival: Array, departure: Array, swing: Array
) -> tuple[Array, Array]:
    ones = jnp.ones((len(arrival), period, states), arrival.dtype)
    demand = 1 - swing * jnp.cos(2 * jnp.pi / period * jnp.arange(period, dtype=ones.dtype))
    chances = birth_death((arrival * demand[None])[..., None] * ones, departure * ones)
    lengths = ones * jnp.arange(states, dtype=ones.dtype)[None, None]
    return chances.reshape(len(ones), -1, 3), lengths.reshape(len(ones), -1)
