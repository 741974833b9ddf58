"""A sparse chain, solved through the LU factors of I − Q, where Q has no moves into the root.

The root changes only the numbers, so one order of elimination serves every root. That order is
chosen once for each graph: a band if there is a narrow one, and otherwise nested dissection.

Jumps (see `Sparse`) would fill the factors, so they are factored as exits. They are a change of
rank one, which Sherman and Morrison's formula puts back.
"""

import functools
from typing import Any, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ..._backend import constant, greatest, matmul, on_cpu, one_hot, row_sums
from .._chain import MOST_ROOTS, Chain, class_status, is_poor_root, leak
from .._pattern import Graph, Sparse
from ._band import Band
from ._dissection import dissect
from ._fronts import Fronts

# A band's loop is quick only while its window is small.
_WIDEST_BAND = 12
# A piece costs the cube of its boundary's length. Between these two lengths, the limit is an eighth
# of all states: a graph that needs more has no small separators, and iteration is quick on it.
_ALWAYS_AFFORDABLE, _NEVER_AFFORDABLE = 1024, 4096


class Elimination(Protocol):
    """Solves with I − Q, given Q's entries off the diagonal and each row's probability of exit.

    As for a dense chain, pivots are sums, so nothing is subtracted.
    """

    def factor(self, moves: Float[Array, " E"], exits: Float[Array, " S"]) -> tuple[Any, Array]:
        """The factors, and the inverse of the smallest pivot."""

    def solve(self, factors: Any, values: Float[Array, "S K"], transposed: bool) -> Array:
        """(I − Q)⁻¹ values, or the same with its transpose."""

    def guess_mode(self, moves: Float[Array, "S D"], successors: Array) -> Int[Array, ""]:
        """A state that the chain probably visits often."""


def chain_elimination(graph: Graph) -> Elimination | None:
    """How to eliminate chains on this graph, or None if the factors would be too large."""
    return _chain_elimination(graph, on_cpu())


@functools.lru_cache(8)
def _chain_elimination(graph: Graph, scalar_loops: bool) -> Elimination | None:
    states, slots = graph.successors.shape
    sources = np.arange(states, dtype=np.int32).repeat(slots)
    return choose_elimination(states, sources, graph.successors.ravel(), scalar_loops)


def choose_elimination(
    states: int, sources: np.ndarray, targets: np.ndarray, scalar_loops: bool, breadth: int = 1
) -> Elimination | None:
    """The elimination for these entries, which may repeat. Those on the diagonal are ignored.

    Args:
        scalar_loops: whether the device is quick at going through the states one by one.
        breadth: how many of the chain's moves an entry can span.
    """
    from scipy.sparse import csgraph, csr_array

    moves = sources != targets
    links = csr_array((moves[moves], (sources[moves], targets[moves])), (states, states))
    links += links.T
    position = np.argsort(csgraph.reverse_cuthill_mckee(links, symmetric_mode=True))
    bandwidth = int(abs(position[sources] - position[targets]).max(initial=1))
    if scalar_loops and bandwidth <= _WIDEST_BAND:
        return Band(position, sources, targets, bandwidth)
    widest = breadth * min(max(states // 8, _ALWAYS_AFFORDABLE), _NEVER_AFFORDABLE)
    pieces = dissect(links, widest)
    return None if pieces is None else Fronts(pieces, sources, targets)


class _Jumps(NamedTuple):
    """The landing law without the root, and each state's mean number of jumps before the root."""

    landing: Float[Array, " S"]
    expected: Float[Array, " S"]


class _Visits(eqx.Module):
    """N, the visits before the root, as an operator. `most` is about its largest entry."""

    method: Elimination = eqx.field(static=True)
    factors: Any
    jumps: _Jumps | None
    most: Float[Array, ""]

    def times_values(self, values: Float[Array, "S *K"]) -> Array:
        found = self._solve(values, False)
        if self.jumps is None:
            return found
        return found + _outer(self.jumps.expected, matmul(self.jumps.landing, found))

    def law_times(self, law: Float[Array, "S *K"]) -> Array:
        if self.jumps is not None:
            law += _outer(self.jumps.landing, matmul(self.jumps.expected, law))
        return self._solve(law, True)

    def _solve(self, values: Array, transposed: bool) -> Array:
        columns = values.reshape(len(values), -1)
        return self.method.solve(self.factors, columns, transposed).reshape(values.shape)


def _outer(column: Array, factors: Array) -> Array:
    return column[:, None] * factors[None] if factors.ndim else column * factors


class Factored(Chain):
    """A sparse chain, with N held as factors."""

    pattern: Sparse
    transitions: Float[Array, "S D"]
    visits: _Visits

    def potential(self, excess: Array) -> Array:
        """`excess` may have several columns."""

        def earned(sums: Array) -> Array:
            return sums - self.pattern.expected(self.transitions, sums * (1 - self.at_root))

        return lax.custom_linear_solve(
            jax.vmap(earned, 1, 1),
            excess.reshape(len(excess), -1),
            lambda _, values: self.visits.times_values(values),
            lambda _, law: self.visits.law_times(law),
        ).reshape(excess.shape)

    def rounded_potential(self, excess: Array, sizes: Array) -> tuple[Array, Array]:
        """Both in one pass over the factors."""
        potential, total = self.potential(jnp.stack([excess, sizes], axis=1)).T
        return potential, self.rounding(total, sizes)

    def rounding_variance(self, potential: Array, rounding: Array) -> Array:
        """Each state's potential is worked out from its neighbours', and shares their error."""
        ahead = self.pattern.ahead(rounding)
        apart = ahead - row_sums(self.transitions * ahead)[:, None]
        return row_sums(self.transitions * apart**2) + (jnp.finfo(ahead.dtype).eps * potential) ** 2

    def law_shift(self, flows: Array) -> Array:
        return lax.custom_linear_solve(
            lambda law: law - (1 - self.at_root) * self.pattern.onward(law, self.transitions),
            flows,
            lambda _, law: self.visits.law_times(law),
            lambda _, values: self.visits.times_values(values),
        )


def solve_by_elimination(
    method: Elimination, pattern: Sparse, transitions: Array, guess: Array | None
) -> Factored:
    """Factor the chain, with `guess` as the first root to try."""
    fixed, states = lax.stop_gradient(transitions), len(transitions)
    if guess is None:
        guess = method.guess_mode(
            fixed[:, : pattern.fixed_width], constant(pattern.graph.successors)
        )
    # An elimination is costly, so a root must be poorer than a dense chain's to be replaced.
    ratio = float(jnp.finfo(fixed.dtype).eps) ** -0.1

    def attempt(carry: tuple) -> tuple:
        *_, root, attempts = carry
        visits = _visits(method, lax.stop_gradient(pattern), fixed, root)
        cycle = visits.law_times(one_hot(root, states).astype(fixed.dtype))
        better = jnp.where(is_poor_root(cycle, 0, ratio)[0], greatest(cycle), root)
        return visits, cycle, root, better, attempts + 1

    def unsettled(carry: tuple) -> Array:
        *_, root, better, attempts = carry
        return (root != better) & (attempts < MOST_ROOTS)

    first = jnp.asarray(guess, jnp.int32), 0
    blanks = jax.tree.map(jnp.empty_like, jax.eval_shape(attempt, first)[:2])
    start: tuple = *blanks, jnp.int32(-1), *first
    visits, cycle, root, *_ = lax.while_loop(unsettled, attempt, start)
    at_root = one_hot(root, states).astype(fixed.dtype)
    chain = Factored(at_root, cycle, class_status(visits.most), pattern, transitions, visits)
    cycle = _cycle(chain)
    return eqx.tree_at(lambda chain: chain.stationary, chain, cycle / cycle.sum())


@jax.custom_jvp
def _cycle(chain: Factored) -> Array:
    """The root's row of N, with a derivative. At this point `stationary` holds that row."""
    return chain.stationary


@_cycle.defjvp
def _cycle_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Solved afresh, because a second derivative through a scan would drop this rule."""
    return jax.jvp(lambda chain: chain.law_shift(chain.at_root), primals, tangents)


def _visits(method: Elimination, pattern: Sparse, transitions: Array, root: Array) -> _Visits:
    moves, ends = transitions[:, : pattern.fixed_width], constant(pattern.graph.successors) == root
    exits = row_sums(jnp.where(ends, moves, 0)) + leak(moves)
    moves = jnp.where(ends, 0, moves).ravel()
    if pattern.landing is None:
        factors, most = method.factor(moves, exits)
        return _Visits(method, factors, None, most)
    jumping, landing = transitions[:, -1], pattern.landing.at[root].set(0)
    factors, most = method.factor(moves, exits + jumping)
    jumps_first, exits_first = method.solve(factors, jnp.stack([jumping, exits], axis=1), False).T
    # The probability that a jump is the last before the root, as a sum to avoid cancellation.
    last = pattern.landing[root] + matmul(landing, exits_first)
    return _Visits(
        method, factors, _Jumps(landing, jumps_first / last), jnp.maximum(most, 1 / last)
    )
