"""A chain's excursions from one much-visited state, the root. Every exact quantity follows.

Let N(x,y) be the mean number of visits to y, from x, before the chain next enters the root. The
root's row is proportional to the stationary law, and N(r − α) solves Poisson's equation. That
second sum cancels badly if the root is rarely visited, so a poor root is replaced by a better one.

Each step also leaks to the root with a chance far below rounding. N then stays finite when the
first root is transient, and a second recurrent class shows as visits that only the leak ends.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._arrays import einsum, matmul
from .._status import Status, require
from ._batches import flat_vmap, map_in_tiles
from ._elimination import expected_visits
from ._lanes import diagonal, matvec, one_hot, vecmat

_MOST_ROOTS = 8


class Excursions(NamedTuple):
    at_root: Float[Array, "S *lanes"]
    visits: Float[Array, "S S *lanes"]
    stationary: Float[Array, "S *lanes"]
    status: Int[Array, "*lanes"]


def excursions(transitions: Float[Array, "S S *lanes"], guess: Array | int = 0) -> Excursions:
    """Analyse a chain. A good guess at its most visited state saves a second elimination."""
    first_root = jnp.full(transitions.shape[2:], guess, jnp.int32)
    visits, at_root = _visits_and_root(transitions, first_root)
    cycle = _cycle(visits, at_root, transitions)
    leaked = _leak(cycle) * diagonal(visits).max(axis=0)
    status = require(leaked < jnp.finfo(cycle.dtype).eps, Status.SEVERAL_CLASSES)
    return Excursions(at_root, visits, cycle / cycle.sum(axis=0, keepdims=True), status)


# The next two take the chain only for their derivatives, which then cost S², where dN costs S³.
@jax.custom_jvp
def until_root(visits: Array, at_root: Array, transitions: Array, values: Array) -> Array:
    """N · values: from each state, their expected sum before the chain next enters the root."""
    return matvec(visits, values)


@until_root.defjvp
def _until_root_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    visits, at_root = primals[:2]
    sums = until_root(*primals)
    change = einsum("xy...,y...->x...", tangents[2], sums * (1 - at_root)) + tangents[3]
    return sums, einsum("xy...,y...->x...", visits, change)


@jax.custom_jvp
def _cycle(visits: Array, at_root: Array, transitions: Array) -> Array:
    return vecmat(at_root, visits)


@_cycle.defjvp
def _cycle_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    visits, at_root, _ = primals
    cycle = _cycle(*primals)
    change = einsum("x...,xy...->y...", cycle, tangents[2]) * (1 - at_root)
    return cycle, einsum("x...,xy...->y...", change, visits)


def _leak(like: Array) -> float:
    limits = jnp.finfo(like.dtype)
    return float(limits.tiny / limits.eps)


@jax.custom_jvp
def _visits_and_root(transitions: Array, guess: Array) -> tuple[Array, Array]:
    states = len(transitions)
    visits, root = _search(transitions.reshape(1, states, states, -1), guess.reshape(1, 1, 1, -1))
    at_root = one_hot(root.reshape(guess.shape), states).astype(visits.dtype)
    visits = visits.reshape(transitions.shape) * (1 - at_root[None])
    return visits + at_root[None] * at_root[:, None], at_root


@_visits_and_root.defjvp
def _visits_and_root_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    """N = (I − Q)⁻¹ gives dN = N dQ N, where Q is the chain less its moves into the root."""
    visits, at_root = _visits_and_root(*primals)
    inverse, change = (
        jnp.moveaxis(matrix, (0, 1), (-2, -1))
        for matrix in (visits, tangents[0] * (1 - at_root[None]))
    )
    tangent = jnp.moveaxis(matmul(matmul(inverse, change), inverse), (-2, -1), (0, 1))
    return (visits, at_root), (tangent, jnp.zeros_like(at_root))


@flat_vmap
def _search(transitions: Float[Array, "first S S last"], guess: Array) -> tuple[Array, Array]:
    """Takes a whole batch, so that the elimination can choose its own layout."""
    return map_in_tiles(_search_tile, transitions.shape[1], transitions, guess)


def _search_tile(transitions: Array, guess: Array) -> tuple[Array, Array]:
    long_cycle = float(jnp.finfo(transitions.dtype).eps) ** -0.25

    def attempt(carry: tuple) -> tuple:
        _, _, root, attempts = carry
        visits = expected_visits(transitions, root, _leak(transitions))
        cycle = jnp.take_along_axis(visits, root, axis=1, mode="promise_in_bounds")
        most = cycle.max(axis=2, keepdims=True)
        poor = (most > 4) & (cycle.sum(axis=2, keepdims=True) > long_cycle)
        states = lax.broadcasted_iota(root.dtype, cycle.shape, 2)
        most_visited = jnp.where(cycle == most, states, 0).max(axis=2, keepdims=True)
        return visits, root, jnp.where(poor, most_visited, root), attempts + 1

    def unsettled(carry: tuple) -> Array:
        _, root, better, attempts = carry
        return (root != better).any() & (attempts < _MOST_ROOTS)

    start = jnp.empty_like(transitions), jnp.full_like(guess, -1), guess, 0
    if transitions.shape[3] > 1:
        # Lanes are cheap to compile twice, and too quick to afford filling a placeholder.
        start = attempt(start)
    return lax.while_loop(unsettled, attempt, start)[:2]
