"""How a computation ended: an exception when called eagerly, a status and NaN under a transform."""

import enum
import functools
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int

from .._backend import is_eager

Tree = TypeVar("Tree")


class Status(enum.IntEnum):
    """The meaning of the integers in a result's `status`. Zero is success.

    >>> Status(5).label
    'not identified'
    """

    OK = 0
    INVALID_INPUT = 1
    SEVERAL_CLASSES = 2
    IMPRECISE = 3
    NOT_CONVERGED = 4
    NOT_IDENTIFIED = 5
    INFEASIBLE = 6

    @property
    def label(self) -> str:
        """The name in plain words."""
        return self.name.lower().replace("_", " ")

    @property
    def advice(self) -> str:
        """The cause and its remedy."""
        return _ADVICE[self]


_USE_FLOAT64 = 'jax.config.update("jax_enable_x64", True), with float64 inputs'
_ADVICE = {
    Status.OK: "Nothing went wrong.",
    Status.INVALID_INPUT: "A probability or a reward is invalid. Make the same call outside jit, "
    "vmap and grad to learn which.",
    Status.SEVERAL_CLASSES: "The chain has several recurrent classes, or parts too weakly linked "
    f"for this precision. Link them, or enable x64: {_USE_FLOAT64}.",
    Status.IMPRECISE: "Rounding or overflow would spoil the result. In float32, enable x64: "
    f"{_USE_FLOAT64}. Or centre and rescale the rewards, or model barely linked parts separately.",
    Status.NOT_CONVERGED: "The duality gap did not reach the tolerance, or a chain too tangled to "
    f"eliminate mixes too slowly to iterate. In float32, enable x64: {_USE_FLOAT64}. In float64, "
    "pass a larger tolerance, or use fewer states.",
    Status.NOT_IDENTIFIED: "An arm was hardly run in the states where it would spend its time. "
    "Run for longer, explore more, or hold each arm for longer windows.",
    Status.INFEASIBLE: "No design meets all the constraints. Make the same call outside jit, vmap "
    "and grad to learn which to loosen.",
}


class SolveError(ValueError):
    """Raised in place of a failed status by an eager call."""

    def __init__(self, status: Status, subject: str) -> None:
        super().__init__(status, subject)
        self.status, self.subject = status, subject

    def __str__(self) -> str:
        return f"{self.subject}: {self.status.label}. {self.status.advice}"


def has_failed(status: Array) -> bool:
    """Whether an eager call must raise."""
    return is_eager(status) and bool(np.asarray(status).any())


def raise_on_failure(status: Array, subject: str) -> None:
    """Raise for the first failed element, unless under a transform."""
    if has_failed(status):
        codes = np.asarray(status)
        index = tuple(np.argwhere(codes)[0].tolist())
        where = f" {', '.join(map(str, index))}" if index else ""
        raise SolveError(Status(codes[index]), subject + where)


def require(holds: ArrayLike, otherwise: Status) -> Int[Array, "..."]:
    """`Status.OK` where the condition holds, and the given failure elsewhere."""
    return jnp.where(holds, np.int32(Status.OK), np.int32(otherwise))


def first_failure(*statuses: Array) -> Int[Array, "..."]:
    """The first of the statuses that is not OK, element by element."""
    return functools.reduce(lambda first, then: jnp.where(first == 0, then, first), statuses)


def nan_on_failure(status: Array, values: Tree) -> Tree:
    """The values, or NaN in their place. A product, so that derivatives turn NaN as well."""
    factor = jnp.where(status == 0, 1.0, jnp.nan)
    return jax.tree.map(lambda leaf: leaf * jnp.broadcast_to(factor, leaf.shape), values)


def no_derivative(values: Tree, subject: str, remedy: str) -> Tree:
    """The values. To differentiate through them raises, where JAX would give zero or a riddle."""
    guard = jax.custom_jvp(lambda leaf: leaf)

    @guard.defjvp
    def refuse(primals: tuple, tangents: tuple) -> tuple:
        raise TypeError(f"{subject} is not differentiable. {remedy}")

    def guarded(leaf: Any) -> Any:
        return (
            leaf if is_eager(leaf) or not jnp.issubdtype(leaf.dtype, jnp.floating) else guard(leaf)
        )

    return jax.tree.map(guarded, values)
