"""How a move is coded, and how one random word and one look-up draw it.

A move's *code* is the bits (state, arm, slot), each field padded to a power of two. It is the index
of the counter that the move adds to. Its last two fields are the *outcome*, which is what is drawn.
The next move depends only on the *position*, the bits (arm, next state); in a dense model that is
the outcome itself.

Draws use Walker's alias method. A distribution over K = 2^b outcomes becomes K columns of equal
probability. A word's low b bits pick the column, and its other bits are compared with the column's
threshold, to keep the column's own outcome or take its alias. The threshold fills a table entry's
high bits, and the alias its low ones. Tables are built in whole units of 2⁻³², so an outcome of
probability zero is never drawn.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from .._backend import look_up
from ..designs import DRAW, HOLD
from ..markov import Model, Sparse, System


class Coding(NamedTuple):
    """The sizes of a code's fields. `width` is the pattern's number of slots, before padding."""

    num_arms: int
    num_states: int
    width: int

    @staticmethod
    def of(system: System) -> "Coding":
        return Coding(system.num_arms, system.num_states, system.pattern.width(system.num_states))

    @property
    def slots(self) -> int:
        return _power_of_two(self.width)

    @property
    def places(self) -> int:
        return _power_of_two(self.num_states)

    @property
    def outcomes(self) -> int:
        return self.slots * _power_of_two(self.num_arms)

    @property
    def size(self) -> int:
        return self.num_states * self.outcomes

    def code(self, state: Array, arm: Array, slot: Array) -> UInt32[Array, "..."]:
        return (state * self.outcomes + arm * self.slots + slot).astype(jnp.uint32)

    def state(self, code: Array) -> Int[Array, "..."]:
        return (code // self.outcomes).astype(jnp.int32)

    def arm(self, code: Array) -> Int[Array, "..."]:
        return (code % self.outcomes // self.slots).astype(jnp.int32)

    def state_at(self, position: Array) -> Int[Array, "..."]:
        return (position % self.places).astype(jnp.int32)

    def arm_at(self, position: Array) -> Int[Array, "..."]:
        return (position // self.places).astype(jnp.int32)

    def by_code(self, by_edge: Float[Array, "A S D"]) -> Float[Array, "S outcomes"]:
        unused_arms = self.outcomes // self.slots - self.num_arms
        padded = jnp.pad(by_edge, ((0, unused_arms), (0, 0), (0, self.slots - self.width)))
        return padded.swapaxes(0, 1).reshape(self.num_states, self.outcomes)

    def by_edge(self, by_code: Float[Array, "S outcomes"]) -> Float[Array, "A S D"]:
        padded = by_code.reshape(self.num_states, -1, self.slots).swapaxes(0, 1)
        return padded[: self.num_arms, :, : self.width]


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def position_table(model: Model) -> UInt32[Array, " codes"] | None:
    """The position after each move of a sparse model."""
    if not isinstance(model.pattern, Sparse):
        return None
    coding, arms = Coding.of(model), jnp.arange(model.num_arms, dtype=jnp.int32)
    positions = arms[:, None, None] * coding.places + model.successors[None]
    return coding.by_code(positions).ravel().astype(jnp.uint32)


def fused_tables(
    transitions: Float[Array, "A S D"], policy: Float[Array, "A S"], holds: bool
) -> UInt32[Array, "tables codes"]:
    """For each state, the alias table over (arm, slot): the policy's, then each arm's."""
    coding, policies = Coding(*transitions.shape), policy[None]
    if holds:
        always = jnp.eye(len(policy), dtype=policy.dtype)[..., None]
        policies = jnp.concatenate([policies, always.repeat(coding.num_states, axis=2)])
    joint = jax.vmap(coding.by_code)(policies[..., None] * transitions[None])
    return jax.vmap(alias_table)(lax.collapse(joint, 0, 2)).reshape(len(policies), -1)


def advance(
    coding: Coding,
    tables: UInt32[Array, "tables codes"],
    positions: UInt32[Array, " codes"] | None,
    position: UInt32[Array, " lanes"],
    decision: Int[Array, "#lanes"],
    word: UInt32[Array, " lanes"],
) -> tuple[UInt32[Array, " lanes"], UInt32[Array, " lanes"]]:
    """The next position and move in each lane, given the last position and the design's decision.

    The first table draws an arm. The others, if the design needs them, each hold one. A GPU fuses
    about 30 steps into a kernel if only positions pass between them, and 4 if whole codes do.
    """
    row = position % coding.places * coding.outcomes
    index = row | word % coding.outcomes
    if len(tables) > 1:
        arm = jnp.where(decision == HOLD, coding.arm_at(position), decision % coding.num_arms)
        index += jnp.where(decision == DRAW, 0, 1 + arm).astype(jnp.uint32) * coding.size
    outcome = draw(look_up(tables.ravel(), index), word, coding.outcomes)
    return outcome if positions is None else look_up(positions, row | outcome), row | outcome


# From here up, about 1e-12, a probability is worth one unit at least.
_SMALLEST_KEPT = 2.0**-40


def alias_table(probabilities: Float[Array, " K"]) -> UInt32[Array, " K"]:
    """The packed table of one distribution."""
    size = len(probabilities)
    bits = size.bit_length() - 1
    capacity = np.uint32(2**32 // size)
    columns = jnp.arange(size, dtype=jnp.uint32)

    # The likeliest outcome takes up the rounding. If it is certain, its 2³² units wrap to zero.
    likeliest = columns == probabilities.argmax().astype(jnp.uint32)
    units = jnp.round(jnp.where(likeliest, 0, probabilities) * 2.0**32).astype(jnp.uint32)
    units = jnp.maximum(units, (~likeliest & (probabilities >= _SMALLEST_KEPT)).astype(jnp.uint32))
    units = jnp.where(likeliest, -units.sum(dtype=jnp.uint32), units)
    heavy = (units > capacity) | (likeliest & (units == 0))

    # Heavy outcomes fill the light columns in order. Each overshoots on its last column, and the
    # next heavy outcome makes that up, so running totals give every alias without a loop.
    deficit = jnp.where(heavy, 0, capacity - units)
    deficits = lax.cumsum(deficit)
    surpluses = lax.cumsum(jnp.where(heavy, units - capacity, 0))
    alias = jnp.searchsorted(surpluses, jnp.where(heavy, surpluses, deficits - deficit), "right")
    overshoot = deficits[jnp.searchsorted(deficits, surpluses)] - surpluses
    threshold = jnp.where(heavy, capacity - overshoot, units)
    return jnp.where(threshold == capacity, columns, threshold << bits | alias.astype(jnp.uint32))


def draw(
    entry: UInt32[Array, "..."], word: UInt32[Array, "..."], size: int
) -> UInt32[Array, "..."]:
    """The outcome of a word, given the entry in its column, `word & (size - 1)`."""
    return jnp.where(word | (size - 1) < entry, word, entry) & (size - 1)
