"""A rental marketplace in the manner of Farias, Li, Peng and Zheng (2022)."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..markov import Model
from ._building import birth_death, count_states, from_edges, neighbours, per_arm


def rental(listings: int = 100, appeal: Any = (0.315, 0.3937)) -> Model:
    """A marketplace whose state s is the number of free listings, and which earns 1 a booking.

    With N listings and appeal v, a step brings a booking with chance sv / 2(N + sv), or a return
    with chance (N − s) / 2N.

    Args:
        listings: N. From 1,024 up the model is sparse.
        appeal: v, for each arm.
    """
    listings = count_states(listings, "listings", 1, 3)
    return from_edges(neighbours(listings + 1), *_build(listings, per_arm(appeal, "appeal")))


@jax.jit(static_argnums=0)
def _build(listings: int, appeal: Array) -> tuple[Array, Array]:
    free = jnp.arange(listings + 1, dtype=appeal.dtype)[None]
    booking = free * appeal / (2 * (listings + free * appeal))
    returning = jnp.broadcast_to((listings - free) / (2 * listings), booking.shape)
    transitions = birth_death(returning, booking)
    return transitions, jnp.zeros_like(transitions).at[:, 1:, 0].set(1)
