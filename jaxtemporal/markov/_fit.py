"""A model from a tally: maximum likelihood, with a prior for the cells that were barely seen."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .._arrays import as_nonnegative, ratio
from ._lanes import row_sums
from ._model import Model
from ._tally import Tally

import os
# The prior falls by a factor of e with every this many visits.
_FADE = float(os.environ.get("FADE", 10))


def fit(tally: Tally, *, prior: ArrayLike = 1.0) -> Model:
    """Estimate each arm's transitions, rewards and reward noise.

    Left to its own counts, a cell seen once or twice can trap the fitted chain for ever. So each
    cell gets `prior` imaginary moves, drawn from that state's moves under all arms. They fade as
    the cell is visited, and well-visited cells get their plain frequencies. States that were never
    left lead to the most visited state.

    Args:
        tally: the data.
        prior: the imaginary moves of an unvisited cell. Zero gives the literal MLE.

    >>> tally = Tally.from_path([0, 1, 0, 0, 1, 0], [0, 0, 0, 1, 1], [1.0, 0.0, 1.0, 3.0, 0.0])
    >>> fit(tally, prior=0).transitions[0].tolist()
    [[0.5, 0.5], [1.0, 0.0]]
    """
    return Model(*_fit(tally, as_nonnegative(prior, "prior")))


def imaginary_moves(visits: Float[Array, "A S"], prior: Array) -> Float[Array, "A S"]:
    """The weight of the prior in each cell. An unvisited cell has nothing else to go by."""
    return jnp.where(visits > 0, prior * jnp.exp(-visits / _FADE), 1)


@jax.jit
def _fit(tally: Tally, prior: Array) -> tuple[Array, Array, Array]:
    counts = tally.counts.astype(tally.mean.dtype)
    sums = jax.vmap(row_sums)
    visits = sums(counts)
    by_state = visits.sum(axis=0)

    # One move to the busiest state keeps a path's last excursion from becoming a closed class.
    to_busiest = (jnp.arange(len(by_state)) == by_state.argmax()).astype(counts.dtype)
    pooled = (sum(jnp.unstack(counts)) + to_busiest[None]) / (by_state[:, None] + 1)
    weight = imaginary_moves(visits, jnp.asarray(prior, counts.dtype))
    transitions = (counts + weight[..., None] * pooled[None]) / (visits + weight)[..., None]

    # A move that was not seen pays the mean of its cell, or failing that its state, or all steps.
    earned = sums(counts * tally.mean)
    overall = ratio(earned.sum(), by_state.sum())
    state_mean = jnp.where(by_state > 0, ratio(earned.sum(axis=0), by_state), overall)
    cell_mean = jnp.where(visits > 0, ratio(earned, visits), state_mean[None])
    rewards = jnp.where(counts > 0, tally.mean, cell_mean[..., None])
    return transitions, rewards, ratio(tally.spread, counts)
