"""Marketplaces, in which a sale under one arm uses up supply that the other would have had."""

import functools

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jaxtyping import Array

from .._backend import jit_loop
from .._base import as_count
from ..markov import Model
from ._parts import birth_death, count_states, from_edges, neighbours, per_arm

# Changes in (idle drivers, waiting riders): a match, two arrivals, two departures, none.
_EVENTS = np.array([(-1, -1), (1, 0), (0, 1), (-1, 0), (0, -1), (0, 0)])


def rental(listings: int = 100, appeal: npt.ArrayLike = (0.315, 0.3937)) -> Model:
    """A rental marketplace that earns 1 a booking, after Farias, Li, Peng and Zheng (2022).

    With s of its N listings free and an appeal of v, a step brings

        a booking, with probability sv / 2(N + sv),
        or a return, with probability (N − s) / 2N.

    Args:
        listings: N. From 1,024 up the model is sparse.
        appeal: v, for each arm.

    Returns:
        The `Model`, whose state is s.

    Examples:
        >>> import jaxtemporal as jt
        >>> model = jt.models.rental(9)
        >>> print(model.num_states, f"{model.transitions[0, 9, 8]:.4f}")
        10 0.1198
    """
    listings = count_states(listings, "listings", 1, 3)
    return from_edges(neighbours(listings + 1), *_build_rental(listings, per_arm(appeal, "appeal")))


@functools.partial(jit_loop, static_argnums=0)
def _build_rental(listings: int, appeal: Array) -> tuple[Array, Array]:
    free = jnp.arange(listings + 1, dtype=appeal.dtype)[None]
    booking = free * appeal / (2 * (listings + free * appeal))
    returning = jnp.broadcast_to((listings - free) / (2 * listings), booking.shape)
    transitions = birth_death(returning, booking)
    return transitions, jnp.zeros_like(transitions).at[:, 1:, 0].set(1)


def marketplace(size: int = 300, price: npt.ArrayLike = (1.0, 0.9)) -> Model:
    """A two-sided marketplace, with up to size − 1 idle drivers d and waiting riders w.

    With x = d / size, y = w / size and a price p, a step brings at most one of these events:

        a match, which earns p     with probability 0.3 √(xy)
        a driver arrives           0.14 p
        a rider arrives            0.3 exp(−p) / p
        a driver gives up          0.1 x
        a rider gives up           0.1 y

    Nobody joins a side that is full.

    Args:
        size: the length of the grid's sides. Above 32 the model is sparse.
        price: p, for each arm. Prices from 0.7 to 2 keep the probabilities' sum below 1.

    Returns:
        The `Model`, whose state is d·size + w.

    Examples:
        >>> import jaxtemporal as jt
        >>> model = jt.models.marketplace(3)
        >>> print(model.num_states, f"{model.transitions[0, 0, 3]:.2f}")  # A driver arrives.
        9 0.14
    """
    size = as_count(size, "size", 2)
    count_states(size**2, "size squared", 4, len(_EVENTS))
    places = np.stack(np.divmod(np.arange(size**2), size), axis=1)
    drivers, riders = np.moveaxis(np.clip(places[:, None] + _EVENTS[None], 0, size - 1), 2, 0)
    return from_edges(drivers * size + riders, *_build_marketplace(size, per_arm(price, "price")))


@functools.partial(jit_loop, static_argnums=0)
def _build_marketplace(size: int, price: Array) -> tuple[Array, Array]:
    x, y = (each[None].astype(price.dtype) / size for each in jnp.divmod(jnp.arange(size**2), size))
    drivers, riders = 0.14 * price, 0.3 * jnp.exp(-price) / price
    events = 0.3 * jnp.sqrt(x * y), drivers, riders, 0.1 * x, 0.1 * y
    probabilities = jnp.stack(jnp.broadcast_arrays(*events, 1 - sum(events)), axis=-1)
    return probabilities, jnp.zeros_like(probabilities).at[..., 0].set(
        price * (x * y > 0).astype(x.dtype)
    )
