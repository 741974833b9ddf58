"""A queue whose arms change the rate of arrivals."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from .._base import as_scalar
from ..markov import Model
from ._building import birth_death, count_states, from_edges, neighbours, per_arm


def queue(states: int = 30, arrival: Any = (0.3, 0.4), departure: ArrayLike = 0.45) -> Model:
    """A queue of length 0 to states − 1, whose reward is its length.

    Each step brings one arrival, unless the queue is full, or one departure, unless it is empty.

    Args:
        states: the number of lengths. Above 1,024 the model is sparse.
        arrival: the chance of an arrival, for each arm.
        departure: the chance of a departure.
    """
    states, departure = count_states(states, "states", 2, 3), as_scalar(departure, "departure")
    return from_edges(neighbours(states), *_build(states, per_arm(arrival, "arrival"), departure))


@jax.jit(static_argnums=0)
def _build(states: int, arrival: Array, departure: Array) -> tuple[Array, Array]:
    ones = jnp.ones((len(arrival), states), arrival.dtype)
    lengths = ones * jnp.arange(states, dtype=ones.dtype)[None]
    return birth_death(arrival * ones, departure * ones), lengths
