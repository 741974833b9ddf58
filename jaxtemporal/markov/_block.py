"""A stretch of consecutive steps: what estimators read, from a simulator or a real system."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._compiling import as_one_kernel
from .._machine import on_cpu

BLOCK = 64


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
    """

    step: Int[Array, " T"]
    state: Int[Array, " T"]
    arm: Int[Array, " T"]
    propensity: Float[Array, " T"]
    reward: Float[Array, " T"]
    next_state: Int[Array, " T"]
    window: Int[Array, " T"]
    valid: Bool[Array, " T"]

    @staticmethod
    def placeholder(dtype: Any) -> "Block":
        """A block to trace a user's code with."""
        labels, numbers = jnp.zeros(BLOCK, jnp.int32), jnp.ones(BLOCK, dtype)
        return Block(labels, labels, labels, numbers, numbers, labels, labels, labels == 0)

    def last(self, values: Array) -> Array:
        """The values at the last valid step."""
        return values[self.valid.sum() - 1]


def scan_steps(
    take: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    steps: Any,
    at_once: int = BLOCK,
    *,
    whole: bool = True,
) -> Any:
    """`lax.scan` over a block, in few kernels: on a CPU, in one if it may be compiled `whole`."""
    if not on_cpu():
        return lax.scan(take, carry, steps, unroll=at_once)
    scan = functools.partial(lax.scan, take)
    return as_one_kernel(scan, carry, steps) if whole else scan(carry, steps)


def previous(before: Array, values: Array) -> Array:
    """At each step, the value of the step before. `before` is that for the block's first step."""
    return jnp.concatenate([before[None], values[:-1]])


def latest(before: Array, happens: Array, values: Array) -> Array:
    """At each step, the value from when something last happened, or else `before`."""

    def take(old: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        return (jnp.where(*now, old),) * 2

    return scan_steps(take, before, (happens, values))[1]
