"""A two-sided marketplace, whose state is a point on a grid."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._base import as_count
from ..markov import Model
from ._building import count_states, from_edges, per_arm

# Changes in (idle drivers, waiting riders): a match, two arrivals, two departures, none.
_EVENTS = np.array([(-1, -1), (1, 0), (0, 1), (-1, 0), (0, -1), (0, 0)])
_MATCHING, _DRIVERS, _RIDERS, _IMPATIENCE = 0.3, 0.14, 0.3, 0.1


def marketplace(size: int = 300, price: Any = (1.0, 0.9)) -> Model:
    """Up to size − 1 idle drivers d and waiting riders w. The state is d·size + w.

    With x = d / size and y = w / size, a step brings one of these, and a match earns the price p:
    a match, with chance 0.3 √(xy); a driver, 0.14 p; a rider, 0.3 exp(−p) / p; a driver who gives
    up, 0.1 x; a rider who gives up, 0.1 y. Nobody joins a side that is full.

    Args:
        size: the length of the grid's sides. Above 32 the model is sparse.
        price: p, for each arm. Prices from 0.7 to 2 keep the chances' sum below 1.
    """
    size = as_count(size, "size", 2)
    count_states(size**2, "size squared", 4, len(_EVENTS))
    places = np.stack(np.divmod(np.arange(size**2), size), axis=1)
    drivers, riders = np.moveaxis(np.clip(places[:, None] + _EVENTS[None], 0, size - 1), 2, 0)
    return from_edges(drivers * size + riders, *_build(size, per_arm(price, "price")))


@jax.jit(static_argnums=0)
def _build(size: int, price: Array) -> tuple[Array, Array]:
    x, y = (each[None].astype(price.dtype) / size for each in jnp.divmod(jnp.arange(size**2), size))
    arrivals = _DRIVERS * price, _RIDERS * jnp.exp(-price) / price
    events = _MATCHING * jnp.sqrt(x * y), *arrivals, _IMPATIENCE * x, _IMPATIENCE * y
    chances = jnp.stack(jnp.broadcast_arrays(*events, 1 - sum(events)), axis=-1)
    return chances, jnp.zeros_like(chances).at[..., 0].set(price * (x * y > 0).astype(x.dtype))
