"""A small city, simulated driver by driver, of which an experiment sees only a few totals."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy.typing as npt
from jax.tree_util import Partial
from jaxtyping import Array, Float, PRNGKeyArray

from .._base import as_count
from ..markov import Simulator
from ._parts import per_arm

# The city is a unit square. Driving a unit of distance takes this many steps.
_PACE = 30
# The probability of a ride at a price of 1 with no wait, and the distance to the nearest driver
# that divides it by e.
_REQUESTS, _PATIENCE = 0.7, 0.6
# The logarithm of demand is an autoregression, with this memory and standard deviation.
_MEMORY, _SWING = 0.98, 0.2


# Saved sweeps know this simulator by this class's name and fields, and by the operations of `_step`
# and `_idle`. A change to any of them makes those sweeps count as different.
class _City(NamedTuple):
    places: Float[Array, "drivers 2"]
    busy_for: Float[Array, " drivers"]
    demand: Float[Array, ""]


def ride_hailing(drivers: int = 12, price: npt.ArrayLike = (1.0, 0.8)) -> Simulator:
    """A city whose riders accept a trip more often if the price is low and a driver is near.

    The nearest idle driver takes the trip, and earns the price times its length. The observation
    is the number of idle drivers. It hides where they are, how long the others have to go, and the
    demand, so it is not Markov, and can bias the MLE.

    The features are the steps of driving that the fleet has left, and the drivers who are idle or
    soon will be. The covariates are the demand: its level, how far the arriving rider would wait
    at a price of 1, and that times the trip's length.

    Args:
        drivers: the size of the fleet.
        price: the price of a unit of distance, for each arm.

    Returns:
        A `Simulator`, with drivers + 1 observations.

    Examples:
        >>> import jaxtemporal as jt
        >>> jt.models.ride_hailing()
        Simulator(2 arms, 13 observations, 2 features, 3 covariates)
    """
    drivers, prices = as_count(drivers, "drivers", most=1000), per_arm(price, "price")[:, 0]
    zeros = jnp.zeros(drivers, prices.dtype)
    city = _City(jnp.full((drivers, 2), 0.5, prices.dtype), zeros, zeros[0])
    step = Partial(_step, prices)
    return Simulator(
        step, _idle, city, features=_supply, num_states=drivers + 1, num_arms=len(prices)
    )


def _step(prices: Array, key: PRNGKeyArray, city: _City, arm: Array) -> tuple:
    draws = jax.random.uniform(key, (6,), prices.dtype)
    pickup, dropoff, luck, shock = draws[:2], draws[2:4], draws[4], draws[5]
    distances = jnp.where(city.busy_for > 0, jnp.inf, abs(city.places - pickup[None]).sum(axis=1))
    wait, length = distances.min(), abs(dropoff - pickup).sum()
    rides = luck < _REQUESTS * jnp.exp(city.demand + 2 * (1 - prices[arm]) - wait / _PATIENCE)
    takes = rides & (jnp.arange(len(distances)) == distances.argmin())
    following = _City(
        jnp.where(takes[:, None], dropoff[None], city.places),
        jnp.where(takes, _PACE * (wait + length), jnp.maximum(city.busy_for - 1, 0)),
        _MEMORY * city.demand + _SWING * (12 * (1 - _MEMORY**2)) ** 0.5 * (shock - 0.5),
    )
    fare = jnp.where(rides, prices[arm] * length, 0)
    reach = jnp.clip(_PATIENCE * (city.demand + jnp.log(_REQUESTS / luck)), 0, 1)
    return following, fare, jnp.stack([city.demand, reach, reach * length])


def _supply(city: _City) -> Array:
    return jnp.stack([city.busy_for.sum(), jnp.exp(-2 * city.busy_for / _PACE).sum()])


def _idle(city: _City) -> Array:
    return (city.busy_for == 0).sum()
