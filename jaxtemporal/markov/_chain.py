"""What every exact quantity needs of a chain, however it was solved.

Let N(x,y) be the mean number of visits to y, from x, before the chain next enters one much-visited
state, the root. The root's row is proportional to the stationary law, and N(r − α) solves Poisson's
equation. That second sum cancels badly if the root is rarely visited, so a poor root is replaced.

Each step also leaks to the root with a chance far below rounding. N then stays finite when the
first root is transient, and a second recurrent class shows as visits that only the leak ends.
"""

import abc
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._base import Status, require

MOST_ROOTS = 8
# A result that rounding could change by more than this share is refused.
ACCURACY = 1e-4


class Chain(eqx.Module):
    """A solved chain. Its methods are differentiable, by the equations that they solve."""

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
    def least_share(self) -> Any:
        """The stationary chance below which a state is negligible."""
        return least_occupancy(self.stationary)

    def rounded_potential(self, excess: Array, sizes: Array) -> tuple[Array, Array]:
        """The potential, and the error that rounding leaves in it if its terms have these sizes."""
        return self.potential(excess), jnp.finfo(sizes.dtype).eps * self.potential(sizes)

    def jitter(self, potential: Array, rounding: Array) -> Array:
        """The variance that this error could add to the potential after one step."""
        return rounding**2


def least_occupancy(like: Array) -> float:
    """The share of steps below which a cell is negligible in this precision."""
    return float(jnp.finfo(like.dtype).tiny) ** 0.75


def leak(like: Array) -> float:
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
