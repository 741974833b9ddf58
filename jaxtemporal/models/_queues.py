"""Queues whose arms change the rate of arrivals, and whose reward is their length."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from .._backend import jit_loop
from .._base import as_count, as_scalar
from ..markov import MOST_DENSE_STATES, Model, Simulator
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


def drifting_queue(
    states: int = 20,
    arrival: npt.ArrayLike = (0.3, 0.35),
    departure: ArrayLike = 0.45,
    growth: ArrayLike = 0.5,
    span: ArrayLike = 50_000,
) -> Simulator:
    """A `queue` whose demand grows, so that both its length and the effect drift.

    Arrivals are `arrival` times the demand, which rises in a straight line from 1 − growth / 2 at
    step 0 to 1 + growth / 2 at step `span`, and then stays there. The observation is the length.
    The features are the length and its square, alone and times the demand. The covariates are the
    demand and its square.

    Args:
        states: the number of lengths.
        arrival: the probability of an arrival at a demand of 1, for each arm.
        departure: the probability of a departure.
        growth: how far the demand rises.
        span: the steps that this takes.

    Returns:
        A `Simulator`, whose state is the length and the step's number.

    Examples:
        >>> import jaxtemporal as jt
        >>> jt.models.drifting_queue()
        Simulator(2 arms, 20 observations, 4 features, 2 covariates)
    """
    states, arrivals = as_count(states, "states", 2, MOST_DENSE_STATES), per_arm(arrival, "arrival")
    departure, growth = as_scalar(departure, "departure"), as_scalar(growth, "growth")
    for demand in 1 - growth / 2, 1 + growth / 2:
        queue(3, arrivals[:, 0] * demand, departure)  # It refuses invalid probabilities.
    dtype, warm_up = arrivals.dtype, 1000
    ramp = Partial(_demand, jnp.asarray(growth, dtype), jnp.asarray(as_count(span, "span"), dtype))
    step = Partial(_drifting_step, ramp, arrivals[:, 0], jnp.asarray(departure, dtype), states - 1)
    return Simulator(
        step,
        lambda state: state[0],
        (jnp.int32(0), jnp.int32(-warm_up)),
        features=Partial(_drifting_features, ramp),
        num_states=states,
        num_arms=len(arrivals),
        warm_up=warm_up,
    )


def _demand(growth: Array, span: Array, time: Array) -> Array:
    return 1 + growth * (jnp.clip(time.astype(span.dtype) / span, 0, 1) - 0.5)


def _drifting_step(
    ramp: Partial,
    arrival: Array,
    departure: Array,
    full: int,
    key: PRNGKeyArray,
    state: tuple,
    arm: Array,
) -> tuple:
    (length, time), luck = state, jax.random.uniform(key, dtype=arrival.dtype)
    demand = ramp(time)
    change = jnp.int32(luck < arrival[arm] * demand) - jnp.int32(luck >= 1 - departure)
    following = jnp.clip(length + change, 0, full), time + 1
    return following, length.astype(luck.dtype), jnp.stack([demand, demand**2])


def _drifting_features(ramp: Partial, state: tuple) -> Array:
    demand = ramp(state[1])
    length = state[0].astype(demand.dtype)
    return jnp.stack([length, length**2, length * demand, length**2 * demand])
