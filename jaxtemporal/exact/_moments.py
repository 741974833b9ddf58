"""Repeat a stretch of steps any number of times, at a cost that grows with the logarithm.

Counts may be traced, so that a new horizon or window never recompiles. A loop of unknown length has
no reverse derivative, so under differentiation it runs to a fixed length, skipping the spare turns.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._backend import greatest_in_batch, matmul
from .._base import bit_length

Tree = TypeVar("Tree")

_MOST_BITS = 31


class Moments(NamedTuple):
    """A stretch of steps from state x to state y, and a sum Y earned on the way.

    Attributes:
        moves: the chance of y.
        joint: E[Y; y].
        mean: E[Y].
        square: E[Y²].
    """

    moves: Float[Array, "S S"]
    joint: Float[Array, "S S"]
    mean: Float[Array, " S"]
    square: Float[Array, " S"]

    @staticmethod
    def nothing(moves: Array) -> "Moments":
        """A stretch that earns nothing."""
        zeros = jnp.zeros_like(moves)
        return Moments(moves, zeros, zeros[:, 0], zeros[:, 0])

    def then(self, later: "Moments") -> "Moments":
        """This stretch followed by another, whose end states may be lumped into one column."""
        return Moments(
            chained(self.moves, later.moves),
            matmul(self.joint, later.moves) + matmul(self.moves, later.joint),
            self.mean + matmul(self.moves, later.mean),
            self.square + 2 * matmul(self.joint, later.mean) + matmul(self.moves, later.square),
        )

    def charged(self, charge: Array) -> "Moments":
        """The moments of Y − charge."""
        square = self.square + charge * (charge - 2 * self.mean)
        return Moments(self.moves, self.joint - charge * self.moves, self.mean - charge, square)


def chained(first: Array, second: Array) -> Float[Array, "S S"]:
    """A product of transitions. Rows are rescaled, since each squaring doubles their rounding."""
    product = matmul(first, second)
    return product / matmul(product, jnp.ones_like(product[0]))[:, None]


def repeat(
    then: Callable[[Any, Any], Any], stretch: Tree, counts: list[Array], ends: list[Any]
) -> list[Any]:
    """For each count, the stretch that many times and then its end. `then` joins two stretches."""

    def use_bit(carry: tuple, bit: Array, counts: list[Array]) -> tuple:
        stretch, ends = carry
        ends = [
            lax.cond(count >> bit & 1, then, lambda _, end: end, stretch, end)
            for count, end in zip(counts, ends, strict=True)
        ]
        return then(stretch, stretch), ends

    counts = [jnp.maximum(count, 0).astype(jnp.int32) for count in counts]
    bits = bit_length(jnp.stack(counts).max())
    return iterate(use_bit, (stretch, ends), counts, bits, _MOST_BITS, overrun=True)[1]


def visits(law: Float[Array, " S"], moves: Array, count: Array) -> Float[Array, " S"]:
    """The expected visits to each state in so many moves from this law."""

    def then(first: tuple, second: tuple) -> tuple:
        return chained(first[0], second[0]), first[1] + matmul(second[1], first[0])

    lumped = jnp.ones_like(moves[:, :1]), jnp.zeros_like(law)
    return repeat(then, (moves, law), [count], [lumped])[0][1]


def iterate(
    body: Callable[[Tree, Array, Any], Tree],
    start: Tree,
    constants: Any,
    turns: Array,
    most: int,
    overrun: bool = False,
) -> Tree:
    """Apply `body(carry, turn, constants)` up to `most` times. It must close over no array.

    Under `vmap` all elements take as many turns as the one that needs most, and discard the spare
    ones unless these may `overrun` harmlessly. What the elements share is then worked out once.
    """

    def take(carry: Tree, turn: Array, constants: Any, turns: Array) -> Tree:
        new = body(carry, turn, constants)
        if overrun:
            return new
        return jax.tree.map(lambda new, old: jnp.where(turn < turns, new, old), new, carry)

    @jax.custom_jvp
    def quickly(start: Tree, constants: Any, turns: Array, longest: Array) -> Tree:
        return lax.fori_loop(
            jnp.int32(0), longest, lambda turn, carry: take(carry, turn, constants, turns), start
        )

    @quickly.defjvp
    def differentiably(primals: tuple, tangents: tuple) -> tuple:
        turns, longest = primals[2:]

        def run(start: Tree, constants: Any) -> Tree:
            # Only the carry is kept for the way back, since every turn reserves room for it.
            @jax.checkpoint
            def maybe(carry: Tree, turn: Array) -> tuple[Tree, None]:
                taken = lambda: take(carry, turn, constants, turns)  # noqa: E731
                return lax.cond(turn < longest, taken, lambda: carry), None

            return lax.scan(maybe, start, jnp.arange(most, dtype=jnp.int32))[0]

        return jax.jvp(run, primals[:2], tangents[:2])

    turns = jnp.minimum(turns, most).astype(jnp.int32)
    return quickly(start, constants, turns, greatest_in_batch(turns))
