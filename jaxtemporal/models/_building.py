"""Pieces that the ready-made models share."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._arrays import as_count, as_numbers, float_dtype
from ..markov._validation import check_dense_size


def per_arm(values: Any, name: str) -> Float[Array, "A 1"]:
    """A parameter with one value for each arm, as a column."""
    array = as_numbers(values, name)
    if array.ndim != 1:
        raise ValueError(f"{name} needs one value for each arm, not {values}.")
    return jnp.asarray(array[:, None], float_dtype(values))


def count_states(value: Any, name: str, least: int) -> int:
    """A size parameter, refused before any matrix of that size is built."""
    count = as_count(value, name, least)
    check_dense_size(2, count)
    return count


def birth_death(up: Float[Array, "A S"], down: Float[Array, "#A S"]) -> Float[Array, "A S S"]:
    """Chains that move one state up or down, or stay. A move past either end stays too."""
    size = up.shape[1]
    above, stay, below = (jnp.eye(size, k=k, dtype=up.dtype)[None] for k in (1, 0, -1))
    moves = up[..., None] * above + down[..., None] * below
    return moves + (1 - moves.sum(axis=2, keepdims=True)) * stay
