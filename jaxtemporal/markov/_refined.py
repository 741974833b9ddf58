"""Solves with I − P that keep their digits on a sticky or nearly reducible chain.

There a potential is large, and its differences between well-linked states are lost to rounding.
Both equations are therefore written edge by edge, where staying put adds exactly nothing, and are
solved a second time for what the first answer leaves over.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._backend import matmul, row_sums
from ._chain import Chain
from ._pattern import Pattern


def refined_rises(
    chain: Chain, pattern: Pattern, transitions: Array, rewards: Float[Array, " S"]
) -> Float[Array, "S D"]:
    """The change in the potential of these rewards along each edge."""

    def refine(rises: Array, _: None) -> tuple[Array, None]:
        left = rewards + row_sums(transitions * rises)
        left -= matmul(chain.stationary, left)
        # A second pass removes the first mean's rounding error, which a solve would magnify.
        left -= matmul(chain.stationary, left)
        return rises + pattern.rises(chain.potential(left)), None

    return lax.scan(refine, jnp.zeros_like(transitions), length=2)[0]


def refined_law_shift(
    chain: Chain, pattern: Pattern, transitions: Array, change: Float[Array, "S D"]
) -> Float[Array, " S"]:
    """The slope of the stationary law, as the transitions move by this change."""
    law, moving = chain.stationary, ~pattern.stays(len(transitions))

    def refine(shift: Array, _: None) -> tuple[Array, None]:
        flows = jnp.where(moving, law[:, None] * change + shift[:, None] * transitions, 0)
        shift += chain.law_shift(_net_inflow(pattern, flows))
        return shift - shift.sum() * law, None

    return lax.scan(refine, jnp.zeros_like(law), length=2)[0]


def _net_inflow(pattern: Pattern, flows: Float[Array, "S D"]) -> Float[Array, " S"]:
    """What enters each state less what leaves it. Whole multiples of a unit add up exactly."""
    limits = jnp.finfo(flows.dtype)
    least = limits.eps * lax.stop_gradient(abs(flows).sum())
    unit = jnp.ldexp(jnp.ones_like(least), jnp.frexp(jnp.maximum(least, limits.tiny))[1])
    whole = jnp.round(flows / unit) * unit
    coarse, fine = (pattern.inflow(part) - row_sums(part) for part in (whole, flows - whole))
    return coarse + fine
