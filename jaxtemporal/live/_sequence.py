"""How wide an interval must be, to be read at any time and as often as one likes."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._backend import einsum
from .._base import ratio
from ..markov import PoissonSolution, against_control
from ._history import Batch

# The interval is infinite until the run has lasted this many times the system's memory. Until a
# slow system has shown its rare excursions, the estimate and its error are too low together.
MEMORIES = 80


def batch_error(
    batches: tuple[Batch, ...], chains: PoissonSolution
) -> Float[np.ndarray, "*effects"]:
    """From each batch's sum of the influence terms π / N · (R + g(X′) − its mean in the cell)."""
    visits = np.array([counts.sum(axis=-1) for counts, _ in batches])
    totals = np.array(
        [earned + np.einsum("axy,ay->ax", counts, chains.potential) for counts, earned in batches]
    )
    seen = np.maximum(visits.sum(axis=0), 1)
    shares = visits / seen
    # A batch pulls a cell's mean towards itself; dividing by √(1 − share) undoes that.
    kept = np.sqrt(np.where(shares < 1, 1 - shares, 1))
    residuals = (totals - shares * totals.sum(axis=0)) / kept
    influence = (chains.stationary / seen * residuals).sum(axis=-1)
    return np.asarray(against_control(np.linalg.norm(influence - influence[:, :1], axis=0)))


def memory(transitions: Float[Array, "A S S"], chains: PoissonSolution) -> Float[Array, ""]:
    """The integrated autocorrelation time of the state's mean reward, under the slowest arm."""
    potential, stationary = chains.potential, chains.stationary
    centred = potential - einsum("axy,ay->ax", transitions, potential)
    covariance, variance = (
        (stationary * centred * each).sum(axis=1) for each in (potential, centred)
    )
    return jnp.maximum(2 * ratio(covariance, variance).max() - 1, 0)
