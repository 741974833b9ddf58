"""A design's table fused with a model's transitions, so that one word draws an arm and a move.

A move is coded as the bits (state, arm, next state), each field padded to a power of two. The code
is the walk's whole state, and also the index of the counter that the move adds to.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from ..designs._contract import DRAW, HOLD
from ._alias import alias_table, draw


class Coding(NamedTuple):
    """The layout of a move's code."""

    num_arms: int
    num_states: int

    @property
    def slots(self) -> int:
        return 1 << (self.num_states - 1).bit_length()

    @property
    def outcomes(self) -> int:
        return self.slots << (self.num_arms - 1).bit_length()

    @property
    def size(self) -> int:
        return self.num_states * self.outcomes

    def state(self, code: Array) -> Int[Array, "..."]:
        return (code // self.outcomes).astype(jnp.int32)

    def arm(self, code: Array) -> Int[Array, "..."]:
        return (code % self.outcomes // self.slots).astype(jnp.int32)

    def next_state(self, code: Array) -> Int[Array, "..."]:
        return (code % self.slots).astype(jnp.int32)

    def by_code(self, by_edge: Float[Array, "A S S"]) -> Float[Array, "S outcomes"]:
        unused_arms = self.outcomes // self.slots - self.num_arms
        padded = jnp.pad(by_edge, ((0, unused_arms), (0, 0), (0, self.slots - self.num_states)))
        return padded.swapaxes(0, 1).reshape(self.num_states, self.outcomes)

    def by_edge(self, by_code: Float[Array, "S outcomes"]) -> Float[Array, "A S S"]:
        padded = by_code.reshape(self.num_states, -1, self.slots).swapaxes(0, 1)
        return padded[: self.num_arms, :, : self.num_states]


def fused_table(
    transitions: Float[Array, "A S S"], policy: Float[Array, "A S"]
) -> UInt32[Array, " codes"]:
    """For each state, the alias table over (arm, next state)."""
    joint = Coding(*policy.shape).by_code(policy[..., None] * transitions)
    return jax.vmap(alias_table)(joint).ravel()


def held_tables(transitions: Float[Array, "A S S"]) -> UInt32[Array, "A codes"]:
    """The fused tables of the policies that always run one arm."""
    arms, states = transitions.shape[:2]
    policies = jnp.eye(arms, dtype=transitions.dtype)[..., None].repeat(states, axis=2)
    return jax.vmap(fused_table, (None, 0))(transitions, policies)


def look_up(table: Array, index: Array) -> Array:
    """A gather with no checks, for indices that are in range by construction."""
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def advance(
    coding: Coding,
    tables: UInt32[Array, "tables codes"],
    drawing: int,
    code: UInt32[Array, " lanes"],
    decision: Int[Array, "#lanes"],
    word: UInt32[Array, " lanes"],
) -> UInt32[Array, " lanes"]:
    """The next move in each lane, given the last one and the design's decision.

    The first `drawing` tables draw an arm: one for all lanes, or one each. Any others hold one.
    """
    table = lax.iota(jnp.int32, drawing)
    if len(tables) > drawing:
        arm = jnp.where(decision == HOLD, coding.arm(code), decision % coding.num_arms)
        table = jnp.where(decision == DRAW, table, drawing + arm)
    row = code % coding.slots * coding.outcomes
    index = table.astype(jnp.uint32) * coding.size + (row | word % coding.outcomes)
    return row | draw(look_up(tables.ravel(), index), word, coding.outcomes)
