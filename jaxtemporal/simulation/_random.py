"""Random numbers addressed by position, so that no result depends on how the work is split.

This is Philox-2x32-10 (Salmon, Moraes, Dror and Shaw, 2011), as in `jax.random`. JAX's own
functions cannot start from a given position, and its default generator takes twice as long.
"""

import enum
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, UInt32

from .._backend import greatest_in_batch, high_word

_MULTIPLIER, _GOLDEN_RATIO = np.uint32(0xD256D193), np.uint32(0x9E3779B9)
# Highest power first. Within a quarter turn the next term is below float32's rounding.
_SINE_SERIES = [(-1) ** k / math.factorial(2 * k + 1) for k in reversed(range(7))]


class Purpose(enum.IntEnum):
    """The branches of a replication's stream."""

    START = 0
    MOVES = 1
    STEP_NOISE = 2
    EDGE_NOISE = 3
    ARMS = 4
    WINDOWS = 5
    UNITS = 6


def philox(key: Array, left: Array, right: Array) -> tuple[Array, Array]:
    """Two random words from a key and a two-word counter."""
    key, left, right = jnp.broadcast_arrays(key, left, right)
    for _ in range(10):
        left, right = high_word(left, _MULTIPLIER) ^ key ^ right, left * _MULTIPLIER
        key += _GOLDEN_RATIO
    return left, right


def _unit(word: Array) -> Array:
    """A float32 above 0 and at most 1."""
    return ((word >> 1).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-31


def to_normal(word: UInt32[Array, "..."]) -> Float[Array, "..."]:
    """By Box and Muller, with a series for the sine: XLA vectorises neither it nor erf⁻¹.

    The word's multiple by the golden ratio gives the angle, so the 2³² pairs form an even lattice.
    """
    angle = math.pi * (_unit(word * _GOLDEN_RATIO) - 0.5)
    sine = angle * functools.reduce(lambda rest, term: term + rest * angle**2, _SINE_SERIES)
    return jnp.sqrt(-2 * jnp.log(_unit(word))) * sine


def _log_remainder(t: Array) -> Array:
    """log(1 + t) less the first three terms of its series, which near zero would cancel it."""
    series = -(t**4) * (1 / 4 - t * (1 / 5 - t * (1 / 6 - t * (1 / 7 - t / 8))))
    return jnp.where(abs(t) < 0.1, series, jnp.log(1 + t) - t * (1 - t * (1 / 2 - t / 3)))


class Stream(NamedTuple):
    """A sequence of 2³² random words, or an array of such sequences."""

    key: UInt32[Array, "..."]
    label: UInt32[Array, "..."]

    @staticmethod
    def from_key(key: PRNGKeyArray) -> "Stream":
        return Stream(*jax.random.bits(key, (2,), jnp.uint32))

    def _at(self, position: ArrayLike) -> tuple[Array, Array]:
        return philox(self.key, jnp.asarray(position).astype(jnp.uint32), self.label)

    def branch(self, position: ArrayLike) -> "Stream":
        """An independent stream. Branch from a stream or draw from it, but not both."""
        return Stream(*self._at(position))

    def words(self, position: ArrayLike) -> UInt32[Array, "..."]:
        return self._at(position)[0]

    def keys(self, position: ArrayLike) -> PRNGKeyArray:
        """Keys for `jax.random`."""
        return jax.random.wrap_key_data(jnp.stack(self._at(position), -1), impl="threefry2x32")

    def rehash(self, position: Array, words: Array) -> UInt32[Array, "..."]:
        """A second word for each of another stream's, at a sixth of the cost of a fresh one.

        Each is a bijection of its first word, so the new ones are as uniform and as independent of
        each other. The bijection changes with the position, which unlinks the two of a pair. The
        mixing is MurmurHash3's last step.
        """
        key, label = (jnp.broadcast_to(each, words.shape) for each in self)
        words = (words ^ key) + (position.astype(jnp.uint32) + label) * _GOLDEN_RATIO
        for shift, multiplier in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
            words = (words ^ words >> shift) * np.uint32(multiplier)
        return words ^ words >> 16

    def uniform(self, position: ArrayLike) -> Float[Array, "..."]:
        return _unit(self.words(position))

    def normal(self, position: ArrayLike) -> Float[Array, "..."]:
        return to_normal(self.words(position))

    def chi_square(self, position: Array, degrees: Array) -> Float[Array, "..."]:
        """By Marsaglia and Tsang's rejection, on whole arrays: `jax.random` is ten times slower."""
        shift = jnp.maximum(degrees.astype(jnp.float32) / 2, 1) - 1 / 3

        def propose(attempts: Array) -> Array:
            """A draw, or −1 if it is rejected."""
            normal = self.branch(2 * attempts).normal(position)
            uniform = self.branch(2 * attempts + 1).uniform(position)
            t = normal * lax.rsqrt(9 * shift)
            accepted = jnp.log(uniform) < 3 * shift * _log_remainder(t)
            proposal = jnp.where(accepted, 2 * shift * (1 + t) ** 3, -1)
            return jnp.where(degrees == 1, normal**2, proposal)

        def merged(carry: tuple[Array, Array, Array]) -> Array:
            return jnp.where(carry[0] < 0, carry[1], carry[0])

        # Proposals are carried apart, since XLA may not vectorise a kernel that works in place.
        pending = jnp.where(degrees > 0, jnp.float32(-1), 0)
        end = lax.while_loop(
            lambda carry: greatest_in_batch((merged(carry) < 0).any()),
            lambda carry: (merged(carry), propose(carry[2]), carry[2] + 1),
            (pending, pending, jnp.int32(0)),
        )
        return merged(end)
