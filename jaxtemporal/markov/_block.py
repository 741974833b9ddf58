"""Consecutive steps of a run, which is what an estimator reads."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._backend import BLOCK, scan_steps


class _Fields(NamedTuple):
    step: Int[Array, " T"]
    state: Int[Array, " T"]
    arm: Int[Array, " T"]
    propensity: Float[Array, " T"]
    reward: Float[Array, " T"]
    next_state: Int[Array, " T"]
    window: Int[Array, " T"]
    valid: Bool[Array, " T"]
    features: Float[Array, "T F"]
    next_features: Float[Array, "T F"]
    covariates: Float[Array, "T C"]


class Block(_Fields):
    """T consecutive steps of one run, as an estimator's `update` reads them.

    Attributes:
        step: the step's number, from 0.
        state: the state before the step.
        arm: the arm that ran.
        propensity: the probability that the step's window had of getting that arm.
        reward: the reward observed.
        next_state: the state after the step.
        window: the step at which the window opened. The arm is held throughout a window.
        valid: false for the padding after the last step, whose other fields mean nothing.
        features: real numbers that describe the state before the step; by default, its number.
        next_features: the same after the step.
        covariates: real numbers, seen with the reward, that no arm can change; by default, none.

    Examples:
        The total reward on arm 1, without the padding:

        >>> block = Block.placeholder(float)._replace(
        ...     arm=jnp.array([0, 1, 1]),
        ...     reward=jnp.array([1.0, 2.0, 4.0]),
        ...     valid=jnp.array([True, True, False]),
        ... )
        >>> print(jnp.where(block.valid & (block.arm == 1), block.reward, 0).sum())
        2.0
    """

    __slots__ = ()

    def __new__(cls, *fields: ArrayLike, **named: ArrayLike) -> Self:
        given: dict[str, Any] = dict(zip(cls._fields, fields, strict=False)) | named
        if "features" not in given:
            for name, state in ("features", given["state"]), ("next_features", given["next_state"]):
                given[name] = jnp.asarray(state, jnp.result_type(given["reward"]))[:, None]
        if "covariates" not in given:
            given["covariates"] = given["features"][:, :0]
        return super().__new__(cls, **given)

    @staticmethod
    def placeholder(dtype: DTypeLike, num_features: int = 1, num_covariates: int = 0) -> "Block":
        """A block of arbitrary values, with rewards of this dtype, to trace a user's code with."""
        labels, numbers = jnp.zeros(BLOCK, jnp.int32), jnp.ones(BLOCK, dtype)
        widths = num_features, num_features, num_covariates
        columns = (jnp.zeros((BLOCK, width), dtype) for width in widths)
        valid = labels == 0
        return Block(labels, labels, labels, numbers, numbers, labels, labels, valid, *columns)

    def last(self, values: Array) -> Array:
        """Read the block's last valid step.

        Args:
            values: an array with one entry for each step, such as `block.next_state`.

        Returns:
            Its entry at the last step that is not padding.
        """
        return values[self.valid.sum() - 1]


def previous(before: Array, values: Array) -> Array:
    """At each step, the value of the step before. `before` is that for the block's first step."""
    return jnp.concatenate([before[None], values[:-1]])


def latest(before: Array, happens: Array, values: Array) -> Array:
    """At each step, the value from when something last happened, or else `before`."""

    def take(old: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        return (jnp.where(*now, old),) * 2

    return scan_steps(take, before, (happens, values))[1]
