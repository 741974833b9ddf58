"""A dense chain, solved by forming N, the expected visits before it enters its root."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._backend import diagonal, einsum, flat_vmap, map_in_tiles, matmul, matvec, one_hot, vecmat
from ._chain import MOST_ROOTS, Chain, class_status, is_poor_root, leak
from ._elimination import expected_visits


class Inverted(Chain):
    transitions: Float[Array, "S S *lanes"]
    visits: Float[Array, "S S *lanes"]

    def potential(self, excess: Array) -> Array:
        return _sums(self.visits, self.at_root, self.transitions, excess)

    def law_shift(self, flows: Array) -> Array:
        return _starting(self.visits, self.at_root, self.transitions, flows)


def invert(transitions: Float[Array, "S S *lanes"], guess: Array | int = 0) -> Inverted:
    first_root = jnp.full(transitions.shape[2:], guess, jnp.int32)
    visits, at_root = _visits_and_root(transitions, first_root)
    cycle = _starting(visits, at_root, transitions, at_root)
    status = class_status(diagonal(visits).max(axis=0))
    return Inverted(at_root, cycle / cycle.sum(axis=0, keepdims=True), status, transitions, visits)


# The next two take the chain only for their derivatives, which then cost S², where dN costs S³.
@jax.custom_jvp
def _sums(visits: Array, at_root: Array, transitions: Array, values: Array) -> Array:
    return matvec(visits, values)


@_sums.defjvp
def _sums_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    visits, at_root = primals[:2]
    sums = _sums(*primals)
    change = einsum("xy...,y...->x...", tangents[2], sums * (1 - at_root)) + tangents[3]
    return sums, einsum("xy...,y...->x...", visits, change)


@jax.custom_jvp
def _starting(visits: Array, at_root: Array, transitions: Array, law: Array) -> Array:
    return vecmat(law, visits)


@_starting.defjvp
def _starting_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    visits, at_root = primals[:2]
    found = _starting(*primals)
    change = einsum("x...,xy...->y...", found, tangents[2]) * (1 - at_root) + tangents[3]
    return found, einsum("x...,xy...->y...", change, visits)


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
    def attempt(carry: tuple) -> tuple:
        _, _, root, attempts = carry
        visits = expected_visits(transitions, root, leak(transitions))
        cycle = jnp.take_along_axis(visits, root, axis=1, mode="promise_in_bounds")
        most = cycle.max(axis=2, keepdims=True)
        states = lax.broadcasted_iota(root.dtype, cycle.shape, 2)
        most_visited = jnp.where(cycle == most, states, 0).max(axis=2, keepdims=True)
        return visits, root, jnp.where(is_poor_root(cycle, 2), most_visited, root), attempts + 1

    def unsettled(carry: tuple) -> Array:
        _, root, better, attempts = carry
        return (root != better).any() & (attempts < MOST_ROOTS)

    start = jnp.empty_like(transitions), jnp.full_like(guess, -1), guess, 0
    if transitions.shape[3] > 1:
        # Lanes are cheap to compile twice, and too quick to afford filling a placeholder.
        start = attempt(start)
    return lax.while_loop(unsettled, attempt, start)[:2]
