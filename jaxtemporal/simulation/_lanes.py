"""Replications side by side in lanes: where they stand, and what each decides and counts."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from ..designs import DRAW, HOLD, Design
from ._random import Stream
from ._setup import Setup
from ._stepping import Hidden


class Walk(NamedTuple):
    """Where the lanes stand between blocks. What all lanes share has a lane axis of length 1.

    Attributes:
        designs: each lane's own design, if they can differ.
        counts: moves by their code, or only by state and arm if nothing needs a tally.
        sums: by code, if a tally must hold the very rewards that were read: the first two powers of
            a model's noise, or of a simulator's rewards.
        hidden: the rest of a simulator's state.
        accumulators: one for each estimator that reads the steps.
    """

    streams: Stream
    designs: Design | None
    policies: Float[Array, "#lanes A S"]
    position: UInt32[Array, " lanes"]
    window: Int[Array, " #lanes"]
    propensity: Float[Array, " lanes"]
    counts: Int[Array, "lanes counters"]
    sums: tuple[Float[Array, "lanes codes"], ...]
    hidden: Hidden | None
    accumulators: tuple[Any, ...]


def decide(setup: Setup, designs: Design | None, step: Array, state: Array) -> Array:
    """A rule that ignores the state gives one decision for all lanes, which saves their work."""
    if designs is None:
        decision = setup.design.decide(step, state)
    else:
        in_lanes = jax.vmap(type(designs).decide, (0, -1, -1), -1)
        decision = in_lanes(designs, *jnp.broadcast_arrays(step, state))
    if jnp.issubdtype(jnp.result_type(decision), jnp.floating):
        raise TypeError("decide must give DRAW, HOLD or an arm's number. Chances go in the table.")
    decision = jnp.asarray(decision, jnp.int32)
    return jnp.where((step == 0) & (decision == HOLD), DRAW, decision)
