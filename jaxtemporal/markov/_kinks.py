"""Derivatives where a variance has a kink, at a transition of zero.

Opening a move by ε can change a variance by √ε, or by an amount that is proportional to ε but is
not a sum over the moves that open. Forward mode knows the direction, so it can give that amount, or
NaN. Reverse mode does not. A NaN or an infinity on the closed move would be multiplied by zero in
every direction that keeps it closed, and spoil those too, so the move gets an absurdly steep slope.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

Tree = TypeVar("Tree")


def kinked(values: Tree, zeros: Array, where: Array, forward: float = jnp.nan) -> Tree:
    """The same values, with no derivative in a direction that raises `zeros` in these places.

    Forward mode adds `forward` to such a derivative.
    """
    opened = jnp.where(where, zeros, 0).sum()

    def mark(leaf: Array) -> Array:
        change = jnp.broadcast_to(opened, leaf.shape).astype(leaf.dtype)
        return leaf + _zero(
            lambda slope, _: jnp.where(slope == 0, slope, forward), _steep, change, ()
        )

    return jax.tree.map(mark, values)


def one_sided(slope: Callable[[Array, Any], Array], values: Array, constants: Any) -> Array:
    """Zeros, whose forward derivative is `slope(tangent, constants)`. It need not be linear."""
    return _zero(slope, jnp.zeros_like, values, constants)


def _steep(cotangent: Array) -> Array:
    """Far beyond any real slope, yet with room to be multiplied before it meets a zero."""
    return (cotangent != 0).astype(cotangent.dtype) * float(jnp.finfo(cotangent.dtype).max) ** 0.6


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _zero(forward: Callable, reverse: Callable, values: Array, constants: Any) -> Array:
    return jnp.zeros_like(values)


@_zero.defjvp
def _zero_jvp(forward: Callable, reverse: Callable, primals: tuple, tangents: tuple) -> tuple:
    # A linear solve is the one operation whose transpose can be given, and that `vmap` can batch.
    change = lax.custom_linear_solve(
        lambda same: same,
        tangents[0],
        lambda _, tangent: forward(tangent, primals[1]),
        lambda _, cotangent: reverse(cotangent),
    )
    return _zero(forward, reverse, *primals), change
