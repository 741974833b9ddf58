"""A design's table fused with a model's transitions, so that one word draws an arm and a move.

A move is coded as the bits (state, arm, slot), each field padded to a power of two. The code is the
index of the counter that the move adds to. The next move depends only on its position, the bits
(arm, next state). In a dense model those are the code's last two fields, the outcome.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from .._backend import add_up, look_up
from ..designs import DRAW, HOLD
from ..markov import Model, Sparse, System
from ._alias import alias_table, draw


class Coding(NamedTuple):
    """The layout of a move's code."""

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

    def position(self, positions: Array | None, code: Array) -> UInt32[Array, "..."]:
        return code % self.outcomes if positions is None else look_up(positions, code)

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


def arm_thresholds(policies: Float[Array, "lanes A S"]) -> list[UInt32[Array, " lanes*S"]]:
    """For each arm but the last, the 31-bit number below which it or an earlier arm is drawn."""
    totals = list(itertools.accumulate(policies.swapaxes(0, 1)))
    return [(each / totals[-1] * 2.0**31).astype(jnp.uint32).ravel() for each in totals[:-1]]


def draw_arm(
    thresholds: list[Array], coding: Coding, state: Int[Array, " lanes"], word: Array
) -> Array:
    """An arm from each lane's table, where that cannot be fused with the moves."""
    shared = len(thresholds[0]) == coding.num_states
    own = state if shared else lax.iota(state.dtype, len(state)) * coding.num_states + state
    return add_up((word >> 1 >= look_up(each, own)).astype(jnp.int32) for each in thresholds)
