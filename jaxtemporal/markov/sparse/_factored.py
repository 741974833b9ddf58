"""A sparse chain, solved through the factors of I − Q, where Q has no moves into the root.

The root only changes numbers, so one order of elimination serves every root. Jumps are left out of
the factors, as exits, and put back by Sherman and Morrison's formula.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._backend import constant, greatest, matmul, one_hot, row_sums
from .._chain import MOST_ROOTS, Chain, class_status, is_poor_root, leak
from .._pattern import Sparse
from ._method import Elimination


class _Jumps(NamedTuple):
    """Where jumps land, the root aside, and from each state the mean number before the root."""

    landing: Float[Array, " S"]
    expected: Float[Array, " S"]


class _Visits(eqx.Module):
    """N, as an operator."""

    method: Elimination = eqx.field(static=True)
    factors: Any
    jumps: _Jumps | None
    most: Float[Array, ""]

    def sums(self, values: Float[Array, "S *K"]) -> Array:
        found = self._solve(values, False)
        if self.jumps is None:
            return found
        return found + _outer(self.jumps.expected, matmul(self.jumps.landing, found))

    def starting(self, law: Float[Array, "S *K"]) -> Array:
        if self.jumps is not None:
            law += _outer(self.jumps.landing, matmul(self.jumps.expected, law))
        return self._solve(law, True)

    def _solve(self, values: Array, transposed: bool) -> Array:
        columns = values.reshape(len(values), -1)
        return self.method.solve(self.factors, columns, transposed).reshape(values.shape)


def _outer(column: Array, factors: Array) -> Array:
    return column[:, None] * factors[None] if factors.ndim else column * factors


class Factored(Chain):
    pattern: Sparse
    transitions: Float[Array, "S D"]
    visits: _Visits

    def potential(self, excess: Array) -> Array:
        """Of one column or several."""

        def earned(sums: Array) -> Array:
            return sums - self.pattern.expected(self.transitions, sums * (1 - self.at_root))

        return lax.custom_linear_solve(
            jax.vmap(earned, 1, 1),
            excess.reshape(len(excess), -1),
            lambda _, values: self.visits.sums(values),
            lambda _, law: self.visits.starting(law),
        ).reshape(excess.shape)

    def rounded_potential(self, excess: Array, sizes: Array) -> tuple[Array, Array]:
        """Both in one pass over the factors."""
        potential, total = self.potential(jnp.stack([excess, sizes], axis=1)).T
        return potential, jnp.finfo(sizes.dtype).eps * total

    def jitter(self, potential: Array, rounding: Array) -> Array:
        """Each state's potential is worked out from its neighbours', and shares their error."""
        ahead = self.pattern.ahead(rounding)
        apart = ahead - row_sums(self.transitions * ahead)[:, None]
        return row_sums(self.transitions * apart**2) + (jnp.finfo(ahead.dtype).eps * potential) ** 2

    def law_shift(self, flows: Array) -> Array:
        return lax.custom_linear_solve(
            lambda law: law - (1 - self.at_root) * self.pattern.onward(law, self.transitions),
            flows,
            lambda _, law: self.visits.starting(law),
            lambda _, values: self.visits.sums(values),
        )


def factor(method: Elimination, pattern: Sparse, transitions: Array, guess: Any) -> Factored:
    fixed, states = lax.stop_gradient(transitions), len(transitions)
    if guess is None:
        guess = method.guess_mode(
            fixed[:, : pattern.fixed_width], constant(pattern.graph.successors)
        )
    # An elimination is dear, so a root has to be poorer than a dense chain's to be replaced.
    ratio = float(jnp.finfo(fixed.dtype).eps) ** -0.1

    def attempt(carry: tuple) -> tuple:
        *_, root, attempts = carry
        visits = _visits(method, lax.stop_gradient(pattern), fixed, root)
        cycle = visits.starting(one_hot(root, states).astype(fixed.dtype))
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
    """The root's row of N, which the search for the root has left in place of the law."""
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
    # The chance that a jump is the last, as a sum rather than as one less another.
    last = pattern.landing[root] + matmul(landing, exits_first)
    return _Visits(
        method, factors, _Jumps(landing, jumps_first / last), jnp.maximum(most, 1 / last)
    )
