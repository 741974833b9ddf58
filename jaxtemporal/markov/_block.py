"""A stretch of consecutive steps: what estimators read, from a simulator or a real system."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._backend import BLOCK, scan_steps


class Block(NamedTuple):
    """T consecutive steps of one run.

    Attributes:
        step: the step's number, from 0.
        state: the state before the step.
        arm: the arm that ran.
        propensity: the chance that the step's window had of getting that arm.
        reward: the reward observed.
        next_state: the state after the step.
        window: the step at which the window opened. The arm is held throughout a window.
        valid: false for the padding after the last step, whose other fields mean nothing.
        features: real numbers that describe the state before the step; by default, its number.
        next_features: the same after the step.
        covariates: real numbers, seen with the reward, that no arm can change.
    """

    step: Int[Array, " T"]
    state: Int[Array, " T"]
    arm: Int[Array, " T"]
    propensity: Float[Array, " T"]
    reward: Float[Array, " T"]
    next_state: Int[Array, " T"]
    window: Int[Array, " T"]
    valid: Bool[Array, " T"]
    features: Float[Array, "T F"] | None = None
    next_features: Float[Array, "T F"] | None = None
    covariates: Float[Array, "T C"] | None = None

    @staticmethod
    def placeholder(dtype: Any) -> "Block":
        """A block to trace a user's code with."""
        labels, numbers = jnp.zeros(BLOCK, jnp.int32), jnp.ones(BLOCK, dtype)
        steps = labels, labels, labels, numbers, numbers, labels, labels, labels == 0
        return Block(*steps, numbers[:, None], numbers[:, None], numbers[:, None][:, :0])

    def last(self, values: Array) -> Array:
        """The values at the last valid step."""
        return values[self.valid.sum() - 1]


def previous(before: Array, values: Array) -> Array:
    """At each step, the value of the step before. `before` is that for the block's first step."""
    return jnp.concatenate([before[None], values[:-1]])


def latest(before: Array, happens: Array, values: Array) -> Array:
    """At each step, the value from when something last happened, or else `before`."""

    def take(old: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        return (jnp.where(*now, old),) * 2

    return scan_steps(take, before, (happens, values))[1]
