"""Queues whose arms change the rate of arrivals, and whose reward is their length."""

import functools

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jaxtyping import Array, ArrayLike

from .._backend import jit_loop
from .._base import as_count, as_scalar
from ..markov import Model
from ._parts import birth_death, count_states, from_edges, neighbours, per_arm


def queue(
    states: int = 30, arrival: npt.ArrayLike = (0.3, 0.4), departure: ArrayLike = 0.45
) -> Model:
    """A queue of length 0 to states − 1, whose reward is its length.

    Each step brings at most one arrival, unless the queue is full, or one departure, unless it is
    empty. Under arm a the stationary law is π(x) ∝ (arrival[a] / departure)^x.

    Args:
        states: the number of lengths. Above 1,024 the model is sparse.
        arrival: the probability of an arrival, for each arm.
        departure: the probability of a departure.

    Returns:
        The `Model`, whose state is the length.

    Examples:
        >>> import jaxtemporal as jt
        >>> print(f"{jt.treatment_effect(jt.models.queue(10)):.3f}")
        1.727
    """
    states, departure = count_states(states, "states", 2, 3), as_scalar(departure, "departure")
    return from_edges(
        neighbours(states), *_build_queue(states, per_arm(arrival, "arrival"), departure)
    )


@functools.partial(jit_loop, static_argnums=0)
def _build_queue(states: int, arrival: Array, departure: Array) -> tuple[Array, Array]:
    ones = jnp.ones((len(arrival), states), arrival.dtype)
    lengths = ones * jnp.arange(states, dtype=ones.dtype)[None]
    return birth_death(arrival * ones, departure * ones), lengths


def daily_queue(
    states: int = 20,
    arrival: npt.ArrayLike = (0.2, 0.25),
    departure: ArrayLike = 0.4,
    period: int = 168,
    swing: ArrayLike = 1.0,
) -> Model:
    """A `queue` with a rush hour: its arrivals rise and fall over a day.

    In phase t, an arrival has probability arrival · (1 − swing · cos(2πt / period)).

    Args:
        states: the number of lengths.
        arrival: the mean probability of an arrival, for each arm.
        departure: the probability of a departure.
        period: the number of steps in a day.
        swing: how far arrivals vary, as a share of their mean.

    Returns:
        A sparse `Model`, in which length x in phase t is state t·states + x.

    Examples:
        >>> import jaxtemporal as jt
        >>> model = jt.models.daily_queue(5, period=48)
        >>> model.num_states, model.successors[2].tolist()
        (240, [6, 7, 8])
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
    return Model.from_successors(successors, *_build_daily_queue(states, period, *numbers))


@functools.partial(jit_loop, static_argnums=(0, 1))
def _build_daily_queue(
    states: int, period: int, arrival: Array, departure: Array, swing: Array
) -> tuple[Array, Array]:
    ones = jnp.ones((len(arrival), period, states), arrival.dtype)
    demand = 1 - swing * jnp.cos(2 * jnp.pi / period * jnp.arange(period, dtype=ones.dtype))
    probabilities = birth_death((arrival * demand[None])[..., None] * ones, departure * ones)
    lengths = ones * jnp.arange(states, dtype=ones.dtype)[None, None]
    return probabilities.reshape(len(ones), -1, 3), lengths.reshape(len(ones), -1)
