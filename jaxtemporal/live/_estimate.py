"""The estimate of a running experiment: the MLE, within a confidence sequence.

After n steps the interval's half-width is

    max(u · model error, t(u) · batch error) / (1 − 80 τ / n).

u is the confidence sequence's quantile, and t(u) is Student's with the same tail. The model error
assumes that the state is Markov. The batch error does not, as it comes from the sums of the MLE's
influence terms over long batches. τ is the fitted autocorrelation time, so the divisor widens the
interval while a slow system may not yet have shown its rare excursions.
"""

import dataclasses
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._backend import einsum, jit_solver
from .._base import format_numbers, format_table, ratio
from ..estimators import gains
from ..inference import CONFIDENCE, Estimate, batch_residuals, influence, sequence_width, thresholds
from ..markov import DEFAULT_PRIOR, PoissonSolution, Tally, fit
from ._snapshot import BLOCK_STEPS, Batch, History


@dataclasses.dataclass(frozen=True, eq=False)
class LiveEstimate:
    """Each arm's effect against the first: numbers for two arms, else arrays.

    Attributes:
        estimate: the MLE, or NaN while there is none.
        standard_error: the larger of the model's and that from batch means.
        lower, upper: a 95% confidence sequence, which holds at all looks together.
        steps: the number of steps recorded.
        arms: the arms' labels.
        waiting: why the interval is still infinite, or None.

    Examples:
        >>> import jaxtemporal as jt
        >>> jt.Experiment(states=10, seed=0).estimate().waiting
        'No interval yet: it takes at least 1,024 steps.'
    """

    estimate: float | np.ndarray
    standard_error: float | np.ndarray
    lower: float | np.ndarray
    upper: float | np.ndarray
    steps: int
    arms: tuple[Hashable, ...]
    waiting: str | None

    def __repr__(self) -> str:
        rows: list[tuple[str, ...]] = [("arm", "effect", "standard error", "lower", "upper")]
        numbers = np.column_stack([self.estimate, self.standard_error, self.lower, self.upper])
        for arm, row in zip(self.arms[1:], numbers, strict=True):
            cells = ("unknown" if np.isnan(each) else format_numbers(each) for each in row)
            rows.append((f"{arm} against {self.arms[0]}", *cells))
        verdict = self.waiting or f"The {CONFIDENCE:.0%} interval allows for repeated looks."
        return f"{format_table(rows)}\nSteps: {self.steps:,}. {verdict}"


def live_estimate(history: History, arms: tuple[Hashable, ...]) -> LiveEstimate:
    steps, batches = history.steps, history.batches
    with jax.enable_x64(True):
        terms, (mle, stationary, settling) = jax.device_get(_solve(history.tally))
    error = margin = np.full_like(mle.estimate, np.inf)
    if not (waiting := _reason_to_wait(history, mle, stationary, settling)):
        by_model, by_batch = mle.standard_error, _batch_error(batches, *terms).reshape(error.shape)
        error = np.maximum(by_model, by_batch)
        margins = sequence_width(steps) * by_model, sequence_width(steps, len(batches)) * by_batch
        margin = np.maximum(*margins) / (1 - settling / steps)
    centre = np.nan_to_num(mle.estimate)
    numbers = (np.array(each) for each in (mle.estimate, error, centre - margin, centre + margin))
    estimate, error, lower, upper = (each if each.ndim else each.item() for each in numbers)
    return LiveEstimate(estimate, error, lower, upper, steps, arms, waiting)


@jit_solver
def _solve(tally: Tally) -> tuple[tuple[Array, Array], tuple[Estimate, Array, Array]]:
    """The MLE's influence terms; then the MLE, its stationary laws, and the steps that it needs."""

    def estimate(tally: Tally) -> tuple[Array, tuple[Estimate, Array, Array]]:
        model = fit(tally)
        mle, chains, _ = gains(model, tally.visits, DEFAULT_PRIOR)
        time = _autocorrelation_time(model.transitions, chains)
        settling = thresholds.FEWEST_AUTOCORRELATION_TIMES * time
        return mle.estimate, (mle, chains.stationary, settling)

    terms, found = influence(estimate, tally)
    return terms.on_cell_totals(tally), found


def _autocorrelation_time(transitions: Float[Array, "A S S"], chains: PoissonSolution) -> Array:
    """The integrated autocorrelation time of the state's mean reward, under the slowest arm."""
    potential, stationary = chains.potential, chains.stationary
    centred = potential - einsum("axy,ay->ax", transitions, potential)
    covariance, variance = (
        (stationary * centred * each).sum(axis=1) for each in (potential, centred)
    )
    return jnp.maximum(2 * ratio(covariance, variance).max() - 1, 0)


def _batch_error(
    batches: tuple[Batch, ...],
    per_move: Float[np.ndarray, "effects A S S"],
    per_reward: Float[np.ndarray, "effects A S"],
) -> Float[np.ndarray, " effects"]:
    """The design changes between batches, so each is compared with the others cell by cell."""
    visits = np.array([counts.sum(axis=-1)[None] for counts, _ in batches])
    totals = [np.vecdot(per_move, counts) + per_reward * earned for counts, earned in batches]
    residuals, _ = batch_residuals(np.array(totals), visits)
    return np.linalg.norm(residuals.sum(axis=(2, 3)), axis=0)


def _reason_to_wait(
    history: History, mle: Estimate, stationary: np.ndarray, settling: float
) -> str | None:
    tally, fewest = history.tally, thresholds.FEWEST_LIVE_BATCHES * BLOCK_STEPS
    if history.steps < fewest:
        return f"No interval yet: it takes at least {fewest:,} steps."
    if mle.status:
        return "No interval yet: an arm has hardly run in the states where it would spend its time."
    if not thresholds.NO_DEAD_ENDS.holds(stationary, np.asarray(tally.visits).sum(axis=0)):
        return "No interval yet: a state is often entered, but no step from it has been recorded."
    if not (np.ptp(tally.mean[tally.counts > 0]) or tally.spread.any()):
        return "No interval yet: every reward has been the same."
    if not history.steps > settling:
        return f"No interval yet: so slow a system takes {settling:,.0f} steps, on the present fit."
    return None
