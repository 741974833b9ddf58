"""A tally from counts, if need be with no random number spent on any single step's reward.

The n normal rewards of an edge have a normal mean and, independently, a chi-square spread with
n − 1 degrees of freedom. Drawing those two is exact.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from .._base import ratio
from ..markov import Model, Tally, by_edge
from ._random import Stream

_EDGES_AT_ONCE = 256


class NoisyEdges(NamedTuple):
    """The possible edges whose reward is noisy, listed first, and how many they are.

    An edge's name picks its random numbers.
    """

    indices: Int[Array, "chunks edges"]
    names: Int[Array, "chunks edges"]
    total: Int[Array, ""]


def edge_names(model: Model) -> Int[Array, "A S D"]:
    return lax.iota(jnp.int32, model.transitions.size).reshape(model.transitions.shape)


def noisy_edges(model: Model, names: Int[Array, "A S D"]) -> NoisyEdges:
    noisy = ((model.transitions > 0) & (by_edge(model, model.reward_variance) > 0)).ravel()
    chunk = min(_EDGES_AT_ONCE, noisy.size)
    indices = jnp.flatnonzero(noisy, size=noisy.size + -noisy.size % chunk, fill_value=noisy.size)
    indices = indices.reshape(-1, chunk)
    return NoisyEdges(indices, names.ravel()[indices], noisy.sum())


def draw_tally(
    model: Model, noisy: NoisyEdges, counts: Int[Array, "A S D"], stream: Stream
) -> Tally:
    """A tally with these counts, distributed as if every reward had been drawn."""
    variances, dtype = by_edge(model, model.reward_variance).ravel(), model.rewards.dtype
    for_means, for_spreads = stream.branch(0), stream.branch(1)

    def add_noise(chunk: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        edges, names = noisy.indices[chunk], noisy.names[chunk]
        n, variance = counts.ravel()[edges], variances[edges]
        deviation = jnp.where(n > 0, jnp.sqrt(variance / n.astype(dtype)), 0)
        shift = deviation * for_means.normal(names).astype(dtype)
        spread = variance * for_spreads.chi_square(names, n - 1).astype(dtype)
        return sums[0].at[edges].add(shift, mode="drop"), sums[1].at[edges].set(spread, mode="drop")

    mean = jnp.where(counts > 0, by_edge(model, model.rewards), 0).ravel()
    chunks = -(-noisy.total // noisy.indices.shape[1])
    mean, spread = lax.fori_loop(0, chunks, add_noise, (mean, jnp.zeros_like(mean)))
    return Tally(counts, mean.reshape(counts.shape), spread.reshape(counts.shape), model.pattern)


def add_up_tally(model: Model, counts: Array, noise: Array, excess: Array) -> Tally:
    """The tally of rewards that were drawn, from each edge's sums of z and of z² − 1.

    Both sums of standard normals stay near zero, so float32 can add any number of them.
    """
    variance, n = by_edge(model, model.reward_variance), counts.astype(noise.dtype)
    mean = jnp.where(counts > 0, by_edge(model, model.rewards), 0) + jnp.sqrt(variance) * ratio(
        noise, n
    )
    spread = variance * jnp.maximum(n + excess - ratio(noise**2, n), 0)
    return Tally(counts, mean, spread, model.pattern)


def tally_of_sums(origin: Array, counts: Array, total: Array, squares: Array) -> Tally:
    """The tally of a short stretch, from each edge's sums of r − origin and of its square."""
    shift = ratio(total, counts.astype(total.dtype))
    spread = jnp.maximum(squares - shift * total, 0)
    return Tally(counts, jnp.where(counts > 0, origin + shift, 0), spread)
