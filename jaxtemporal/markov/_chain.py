"""A solved Markov chain: its stationary law, and solves with I − P.

Fix one often-visited state, the root. Let Q be P without its moves into the root, and

    N = (I − Q)⁻¹,

so that N(x,y) is the mean number of visits to y, from x, before the chain next enters the root.
The root's row of N is proportional to the stationary law π, and N(r − α) solves Poisson's equation.
The terms of that product cancel badly if the root is rarely visited, so a poor root is replaced.

Every state also gets a probability of moving to the root that is far below rounding, the leak. N is
then finite even if the first root is transient, and a second recurrent class shows as a number of
visits of about 1 / leak.

`Chain` is the interface. `Inverted` forms N for a dense chain; `sparse/` has the other two ways.
Small chains may lie side by side on a last axis, the lanes, so that a CPU can vectorise over them.
"""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._backend import (
    diagonal,
    dot,
    einsum,
    flat_vmap,
    map_in_tiles,
    matmul,
    matvec,
    one_hot,
    vecmat,
)
from .._base import Status, require
from ._elimination import expected_visits

# Each root that is tried costs an elimination, so the search for a good one is cut off.
MOST_ROOTS = 8
# A result that rounding could change by more than this share is refused.
ACCURACY = 1e-4


class Chain(eqx.Module):
    """A solved chain. Its methods are differentiable, through the equations that they solve.

    Attributes:
        at_root: 1 in the root state, and 0 elsewhere.
        stationary: the stationary law π.
        status: see `Status`.
    """

    at_root: Float[Array, "S *lanes"]
    stationary: Float[Array, "S *lanes"]
    status: Int[Array, "*lanes"]

    @abc.abstractmethod
    def potential(self, excess: Array) -> Array:
        """A g with (I − P) g = excess, whose stationary mean must be zero."""

    @abc.abstractmethod
    def law_shift(self, flows: Array) -> Array:
        """A μ with μ (I − P) = flows, whose sum must be zero."""

    def times_to_root(self) -> Array:
        """From each state, the mean number of steps before the chain next enters the root."""
        return self.potential(jnp.ones_like(self.stationary))

    @property
    def least_share(self) -> Array | float:
        """The stationary probability below which a state is negligible."""
        return least_occupancy(self.stationary)

    def rounded_potential(self, excess: Array, sizes: Array) -> tuple[Array, Array]:
        """The potential, and the error that rounding leaves in it if its terms have these sizes."""
        return self.potential(excess), self.rounding(self.potential(sizes), sizes)

    def rounding(self, totals: Array, sizes: Array) -> Array:
        """The error in the potential's differences, given the sizes' totals before the root.

        Every state shares the root's error, which cancels but for each term's own rounding. Those
        add in squares, so a chain is not suspect merely for having many states.
        """
        shared = dot(self.at_root, totals)[None]
        scattered = shared * jnp.sqrt(dot(self.stationary, self.stationary))[None]
        apart = abs(totals - shared) + scattered + sizes
        return jnp.finfo(sizes.dtype).eps * jnp.minimum(apart, totals)

    def rounding_variance(self, potential: Array, rounding: Array) -> Array:
        """The variance that this rounding error could add to the potential after one step."""
        return rounding**2


def least_occupancy(like: Array) -> float:
    """The share of steps below which a cell is negligible in this precision."""
    return float(jnp.finfo(like.dtype).tiny) ** 0.75


def leak(like: Array) -> float:
    """The probability that is added to each state's move to the root."""
    limits = jnp.finfo(like.dtype)
    return float(limits.tiny / limits.eps)


def class_status(most_visits: Array) -> Array:
    """Whether the chain always reaches the root, given the most visits that any state can get."""
    return require(
        leak(most_visits) * most_visits < jnp.finfo(most_visits.dtype).eps, Status.SEVERAL_CLASSES
    )


def is_poor_root(cycle: Array, axis: int, ratio: float = 4) -> Array:
    """Whether a cycle from the root is long, and visits some state `ratio` times or more."""
    long_cycle = float(jnp.finfo(cycle.dtype).eps) ** -0.25
    return (cycle.max(axis, keepdims=True) > ratio) & (cycle.sum(axis, keepdims=True) > long_cycle)


class Inverted(Chain):
    """A dense chain, with N formed as `visits`."""

    transitions: Float[Array, "S S *lanes"]
    visits: Float[Array, "S S *lanes"]

    def potential(self, excess: Array) -> Array:
        return _times_values(self.visits, self.at_root, self.transitions, excess)

    def law_shift(self, flows: Array) -> Array:
        return _law_times(self.visits, self.at_root, self.transitions, flows)


def invert(transitions: Float[Array, "S S *lanes"], guess: Array | int = 0) -> Inverted:
    """Solve a dense chain, with `guess` as the first root to try."""
    first_root = jnp.full(transitions.shape[2:], guess, jnp.int32)
    visits, at_root = _visits_and_root(transitions, first_root)
    cycle = _law_times(visits, at_root, transitions, at_root)
    status = class_status(diagonal(visits).max(axis=0))
    return Inverted(at_root, cycle / cycle.sum(axis=0, keepdims=True), status, transitions, visits)


# N · values and law · N. They take the transitions only for their derivatives, which then cost S²,
# where forming dN would cost S³.
@jax.custom_jvp
def _times_values(visits: Array, at_root: Array, transitions: Array, values: Array) -> Array:
    return matvec(visits, values)


@_times_values.defjvp
def _times_values_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    visits, at_root = primals[:2]
    sums = _times_values(*primals)
    change = einsum("xy...,y...->x...", tangents[2], sums * (1 - at_root)) + tangents[3]
    return sums, einsum("xy...,y...->x...", visits, change)


@jax.custom_jvp
def _law_times(visits: Array, at_root: Array, transitions: Array, law: Array) -> Array:
    return vecmat(law, visits)


@_law_times.defjvp
def _law_times_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    visits, at_root = primals[:2]
    found = _law_times(*primals)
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
    """N and a good root for each chain. It takes a whole batch, so that it can choose a layout."""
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
        # For small chains, filling a placeholder costs more than compiling the attempt twice.
        start = attempt(start)
    return lax.while_loop(unsettled, attempt, start)[:2]
