"""Users' arguments as checked numbers and arrays, and two small operations on arrays."""

import contextlib
import operator
from collections.abc import Sequence
from typing import Any, TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from .._backend import is_eager
from ._status import SolveError, Status, no_derivative

MOST_STEPS = 2_000_000_000

# For code that serves both the simulator, in JAX, and real logs, in NumPy.
Numbers = TypeVar("Numbers", Array, np.ndarray)


def ratio(numerator: Array, denominator: Array) -> Array:
    """Division in which an empty denominator gives zero, in value and in gradient."""
    empty = denominator == 0
    return jnp.where(empty, 0, numerator / jnp.where(empty, 1, denominator))


def bit_length(number: ArrayLike) -> Array:
    """The least k for which 2^k exceeds the number."""
    return 32 - jax.lax.clz(jnp.maximum(number, 0).astype(jnp.int32))


def as_numbers(value: Any, name: str) -> Any:
    """The value as a real array, left on the host if it is there."""
    if isinstance(value, jax.Array):
        array: Any = value
    else:
        try:
            array = np.asarray(value) if is_eager(value) else jnp.asarray(value)
        except ValueError:
            raise ValueError(f"The rows of {name} differ in length.") from None
    if array.dtype.kind in "OSUcmM":
        raise ValueError(f"{name} must hold only real numbers, with no text or missing entries.")
    return array


def float_dtype(*values: Any) -> np.dtype:
    """The widest float among the values, at least float32; JAX's default if none has a say."""
    widths = [8 for value in values if isinstance(value, list | tuple)] + [
        max(value.dtype.itemsize, 4)
        for value in values
        if hasattr(value, "dtype")
        and jnp.issubdtype(value.dtype, jnp.floating)
        and not getattr(value, "weak_type", False)
    ]
    return jax.dtypes.canonicalize_dtype(np.dtype(f"float{8 * max(widths, default=8)}"))


def as_rewards(value: Any, dtype: np.dtype) -> Any:
    """Rewards in the working precision, unless rounding to it would blur their differences."""
    exact = as_numbers(value, "rewards")
    if exact.dtype == dtype:
        return exact
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = exact.astype(dtype)
        if isinstance(exact, np.ndarray) and exact.size:
            spread = float(exact.max()) - float(exact.min())
            if 0 < spread < 5000 * abs(rounded - exact).max():
                raise SolveError(Status.IMPRECISE, f"Rewards near {exact.max():.3g}, in {dtype}")
    return rounded


def as_count(value: Any, name: str, least: int = 1, most: int = MOST_STEPS) -> Any:
    """A whole number within bounds, such as 100_000 or 1e5. A traced one that is not becomes −1."""
    if not is_eager(value):
        remedy = "jaxtemporal.tune can tune windows and burn-ins."
        real = no_derivative(value, f"{name}, a whole number,", remedy).astype(float)
        valid = (real >= least) & (real <= float(most)) & (real == jnp.floor(real))
        return jnp.where(valid, value.astype(jnp.int32), -1)
    try:
        count = operator.index(value)
    except TypeError:
        if not (isinstance(value, float | np.floating) and value.is_integer()):
            raise ValueError(f"{name} must be a whole number, not {value!r}.") from None
        count = int(value)
    if not least <= count <= most:
        raise ValueError(f"{name} must be from {least:,} to {most:,}, not {count:,}.")
    return count


def as_seed(value: Any) -> int:
    return as_count(value, "seed", 0, 2**63 - 1)


def as_nonnegative(value: Any, name: str) -> Any:
    """A finite number from zero up. A traced one passes unchecked."""
    if not is_eager(value):
        return value
    if not 0 <= as_scalar(value, name) < np.inf:
        raise ValueError(f"{name} must be a number from 0 up, not {value}.")
    return float(value)


def as_scalar(value: Any, name: str) -> Any:
    """One real number, as it was given."""
    if as_numbers(value, name).ndim:
        raise ValueError(f"{name} must be one number, not {value}.")
    return value


def check_shape(array: Array | np.ndarray, shapes: Sequence[tuple], message: str) -> None:
    """Refuse an array that has none of these shapes, in chex's notation.

    The message is completed with the shape that was found.
    """
    for shape in shapes:
        with contextlib.suppress(AssertionError):
            return chex.assert_shape(array, shape)
    raise ValueError(f"{message}, not {array.shape}.")
