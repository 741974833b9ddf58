"""How a computation ended: an exception when called eagerly, a status and NaN under a transform."""

import enum
import functools
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int

from .._backend import is_eager

Tree = TypeVar("Tree")


class Status(enum.IntEnum):
    """How a computation ended: the meaning of the integers in a result's `status`.

    An eager call that fails raises `SolveError`. Under `jit`, `vmap` or `grad`, and for one of many
    replications, nothing is raised: the failed element alone has NaN values and a status above 0.

    Attributes:
        OK: success.
        INVALID_INPUT: a probability or a reward is invalid.
        SEVERAL_CLASSES: a chain has several recurrent classes, so no single long-run reward.
        IMPRECISE: rounding or overflow would spoil the result.
        NOT_CONVERGED: an iterative solver did not reach its tolerance.
        NOT_IDENTIFIED: an arm was hardly run in the states where it would spend its time.
        INFEASIBLE: no design meets all the constraints.

    Examples:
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
        """The name in lower-case words, as tables and messages show it."""
        return self.name.lower().replace("_", " ")

    @property
    def advice(self) -> str:
        """The likely cause and its remedy, in a few sentences."""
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
    Status.NOT_CONVERGED: "The duality gap did not reach the tolerance, or a chain is too large to "
    "solve directly and mixes too slowly to solve by iteration. In float32, enable x64: "
    f"{_USE_FLOAT64}. In float64, pass a larger tolerance, or use fewer states.",
    Status.NOT_IDENTIFIED: "An arm was hardly run in the states where it would spend its time. "
    "Run for longer, explore more, or hold each arm for longer windows.",
    Status.INFEASIBLE: "No design meets all the constraints. Make the same call outside jit, vmap "
    "and grad to learn which to loosen.",
}


class SolveError(ValueError):
    """What an eager call raises where, under a transform, it would return a failed status.

    Its message says what failed, why, and what to try.

    Args:
        status: why it failed.
        subject: what failed, in words.

    Attributes:
        status: the `Status`, to branch on.
        subject: the words that start the message.

    Examples:
        One step on each arm is too little to estimate an effect.

        >>> import jaxtemporal as jt
        >>> tally = jt.Tally.from_path([0, 0, 0], [0, 1], [1.0, 4.0])
        >>> try:
        ...     jt.estimators.MLE().finish(tally)
        ... except SolveError as error:
        ...     print(error.subject, "is", error.status.label)
        The MLE is not identified
    """

    def __init__(self, status: Status, subject: str) -> None:
        super().__init__(status, subject)
        self.status, self.subject = status, subject

    def __str__(self) -> str:
        return f"{self.subject}: {self.status.label}. {self.status.advice}"


def has_failed(status: Array) -> bool:
    """Whether any element has failed. Under a transform this is unknown, and so False."""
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
    """The values, or NaN on failure. It multiplies, so that derivatives become NaN as well."""
    factor = jnp.where(status == 0, 1.0, jnp.nan)
    return jax.tree.map(lambda leaf: leaf * jnp.broadcast_to(factor, leaf.shape), values)


def no_derivative(values: Tree, subject: str, remedy: str) -> Tree:
    """The same values, but differentiating them raises a TypeError that says what to do.

    JAX alone would silently give zero, or raise an error about its own internals.
    """
    guard = jax.custom_jvp(lambda leaf: leaf)

    @guard.defjvp
    def refuse(primals: tuple, tangents: tuple) -> tuple:
        raise TypeError(f"{subject} is not differentiable. {remedy}")

    def guarded(leaf: Array) -> Array:
        traced_float = not is_eager(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)
        return guard(leaf) if traced_float else leaf

    return jax.tree.map(guarded, values)
