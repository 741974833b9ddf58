"""A model from a tally: maximum likelihood, with a prior for the cells that were barely seen."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._backend import add_up, cell_sums, is_eager, jit_solver, row_sums
from .._base import as_nonnegative, ratio
from ._model import Model
from ._pattern import Pattern, Sparse
from ._tally import Tally

DEFAULT_PRIOR = 0.5
# An imaginary move fades by a factor of e for every this many real ones that were to be expected.
_PRIOR_FADE = 4
# The same for the imaginary move to the busiest state, in visits to the state that it leaves.
_LIFELINE_FADE = 30
# A large model has thousands of thin states, whose moves to the busiest would bias the fit.
_MOST_LIFELINES = 32


def fit(tally: Tally, *, prior: ArrayLike = DEFAULT_PRIOR) -> Model:
    """Estimate each arm's transitions, rewards and reward noise.

    Left to its own counts, a cell seen once or twice can trap the fitted chain for ever. So each
    cell gets a few imaginary moves, shared out like the moves that left its state under any arm.
    They fade as the cell is visited, and well-visited cells get their plain frequencies. A cell
    never visited copies the other arms, and a state never left leads to the most visited one.

    Args:
        tally: the data.
        prior: the number of imaginary moves a cell. Zero gives the literal MLE.

    >>> tally = Tally.from_path([0, 1, 0, 0, 1, 0], [0, 0, 0, 1, 1], [1.0, 0.0, 1.0, 3.0, 0.0])
    >>> fit(tally, prior=0).transitions[0].tolist()
    [[0.5, 0.5], [1.0, 0.0]]
    """
    check_every_arm_ran(tally)
    pattern, *arrays = _fit(tally, as_nonnegative(prior, "prior"))
    return Model(*arrays, pattern=pattern)


def check_every_arm_ran(tally: Tally) -> None:
    """Name an arm with no steps, which a fit could only invent."""
    if not isinstance(tally, Tally):
        raise TypeError(f"Expected a jaxtemporal.Tally, not {type(tally).__name__}.")
    if is_eager(tally) and not (ran := np.asarray(tally.counts).any(axis=(1, 2))).all():
        raise ValueError(f"The tally has no steps on arm {ran.argmin()}. Arms count from 0.")


@jit_solver
def _fit(tally: Tally, prior: Array) -> tuple[Pattern, Array, Array, Array]:
    pattern, counts = tally.pattern, tally.counts.astype(tally.mean.dtype)
    by_state = cell_sums(counts).sum(axis=0)
    busiest = jax.nn.one_hot(by_state.argmax(), len(by_state), dtype=counts.dtype)
    if not (isinstance(pattern, Sparse) and pattern.landing is not None):
        pattern = pattern.with_jumps(busiest)
    counts, mean, spread = map(pattern.widened, (counts, tally.mean, tally.spread))
    lifelines = _lifelines(tally, by_state)[:, None] * pattern.jump(busiest)[None]
    transitions = _transitions(pattern, counts, lifelines, jnp.asarray(prior, counts.dtype))
    return pattern, transitions, _rewards(counts, mean), ratio(spread, counts)


def arrivals(tally: Tally) -> Float[Array, " S"]:
    """How many more times each state was entered than left: paths end where this is positive."""
    flows = add_up(tally.counts)
    return tally.pattern.inflow(flows) - flows.sum(axis=1, dtype=flows.dtype)


def _lifelines(tally: Tally, visits: Float[Array, " S"]) -> Float[Array, " S"]:
    """Without these, a path's last excursion into new states would be a closed class."""
    fading = jnp.exp(-visits / _LIFELINE_FADE)
    share = jnp.minimum(_MOST_LIFELINES / jnp.where(visits > 0, fading, 0).sum(), 1)
    return fading * jnp.where(arrivals(tally) > 0, 1, jax.lax.stop_gradient(share))


def _transitions(
    pattern: Pattern, counts: Float[Array, "A S D"], lifelines: Float[Array, "S D"], prior: Array
) -> Float[Array, "A S D"]:
    visits = cell_sums(counts)[..., None]
    pooled = add_up(counts) + lifelines
    pooled /= row_sums(pooled)[:, None]
    leaving = jnp.where(pattern.stays(len(pooled)), 0, pooled)
    imaginary = leaving * ratio(prior, row_sums(leaving))[:, None]
    fading = jnp.exp(-visits / _PRIOR_FADE * pooled[None])
    unvisited = (visits == 0).astype(counts.dtype)
    moves = counts + (1 - unvisited) * imaginary[None] * fading + unvisited * pooled[None]
    return moves / cell_sums(moves)[..., None]


def _rewards(counts: Float[Array, "A S D"], mean: Array) -> Float[Array, "A S D"]:
    """A move that was not seen pays the mean of its cell, or else its state, or else all steps."""
    visits, earned = cell_sums(counts), cell_sums(counts * mean)
    by_state = visits.sum(axis=0)
    overall = ratio(earned.sum(), by_state.sum())
    state_mean = jnp.where(by_state > 0, ratio(earned.sum(axis=0), by_state), overall)
    cell_mean = jnp.where(visits > 0, ratio(earned, visits), state_mean[None])
    return jnp.where(counts > 0, mean, cell_mean[..., None])
