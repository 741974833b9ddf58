"""How wide an interval must be, to be read at any time and as often as one likes."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..._arrays import einsum, ratio
from ...estimators._contract import CONFIDENCE
from ...markov._arms import against_control
from ...markov._solution import PoissonSolution
from ._history import Batch

_TIGHTEST_AT = 20_000
# The interval is infinite until the run has lasted this many times the system's memory. Until a
# slow system has shown its rare excursions, the estimate and its error are too low together.
MEMORIES = 80


def sequence_width(steps: int) -> float:
    """The standard errors each side in the Gaussian-mixture asymptotic confidence sequence.

    After Waudby-Smith, Arbour, Sinha, Kennedy and Ramdas, with their approximation of the best ρ².
    """
    surprise = -2 * np.log(1 - CONFIDENCE)
    time = steps * (surprise + np.log1p(surprise)) / _TIGHTEST_AT
    return np.sqrt((1 + 1 / time) * (np.log1p(time) + surprise))


def student_width(width: float, batches: int) -> float:
    """The width with as little chance beyond it, when the error comes from so few batches."""
    from scipy.special import ndtr, stdtrit

    return -stdtrit(batches - 1, ndtr(-width))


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
