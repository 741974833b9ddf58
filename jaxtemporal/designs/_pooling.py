"""The model that an adaptive design plans on: a fit that believes no variance it has hardly seen.

A cell that has missed a rare event looks noiseless. A design that believed this would starve the
cell, and never learn better. So each cell borrows from the others, until the data tell them apart.

Where k events are behind a difference in variance, the means differ too, by about √k standard
errors. That z-score is therefore the evidence, and what is borrowed fades as exp(−z²/4).

1. Each move's probability is drawn towards the one that is pooled over the arms. The cell's own
   count of the move adds to the evidence, since a move that it often makes hides no variance.
2. A cell's noise is raised towards the variance of the cell whose rewards have varied most.
3. It is also raised towards that of the state's noisiest arm, whatever the means. A tally cannot
   tell wide noise from one outlier, and an arm's cost can shift its mean.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._backend import add_up, cell_sums
from .._base import ratio
from ..markov import Model, Tally, fit

# Borrowing falls by a factor of e as z² grows by this much, so two standard errors leave 37%.
_EVIDENCE = 4
# With this share of another arm's variance, an arm gets at least a third of two arms' steps. Should
# they be alike after all, that has 9/8 of a coin's variance.
_BORROWED = 0.25
# The share is halved at this many visits, so that equal means do not hide unequal noise for ever.
_LONG_RUN = 1e6


def pooled_fit(tally: Tally) -> Model:
    """The tally's fit, with its arms drawn together and its noise raised, as far as is in doubt."""
    model = fit(tally)
    counts = model.pattern.widened(tally.counts).astype(model.dtype)
    visits = cell_sums(counts)[..., None]
    total = add_up(visits)[None]
    shift = ratio(add_up(visits * model.transitions)[None] - total * model.transitions, total)
    pooled = model.transitions + shift
    error = pooled * (1 - pooled) * (total - visits)
    z_squared = ratio(shift**2 * visits * total, jnp.maximum(error, 0))
    moves = model.transitions + _doubt(z_squared + counts) * shift
    # A move that only other arms have made pays what it paid them.
    seen = add_up(counts)[None]
    paid = ratio(add_up(counts * model.rewards)[None], seen)
    rewards = jnp.where((counts == 0) & (seen > 0), paid, model.rewards)
    moves /= cell_sums(moves)[..., None]
    return Model(moves, rewards, _raised_noise(tally), pattern=model.pattern)


def borrowed_from(lender: Array, sizes: Array, means: Array, variances: Array) -> Array:
    """What to add to the variances of samples that may be like the one at this flat index."""
    size, mean, variance = (each.ravel()[lender] for each in (sizes, means, variances))
    z_squared = ratio(sizes, sizes + size) * size * ratio((means - mean) ** 2, variance)
    return _doubt(z_squared) * _borrowed(variances, variance, sizes)


def _borrowed(own: Array, other: Array, visits: Array) -> Array:
    return _BORROWED / (1 + visits / _LONG_RUN) * jnp.maximum(other - own, 0)


def _doubt(evidence: Array) -> Array:
    return jnp.exp(-evidence / _EVIDENCE)


def _raised_noise(tally: Tally) -> Float[Array, "A S"]:
    counts = tally.counts.astype(tally.mean.dtype)
    visits, within = cell_sums(counts), cell_sums(tally.spread)
    mean = ratio(cell_sums(counts * tally.mean), visits)
    spread = within + cell_sums(counts * (tally.mean - mean[..., None]) ** 2)
    noise = ratio(within, visits)
    return noise + jnp.maximum(
        borrowed_from(spread.argmax(), visits, mean, ratio(spread, visits)),
        _borrowed(noise, noise.max(axis=0, keepdims=True), visits),
    )
