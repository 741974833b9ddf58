"""The estimate of a running experiment: the MLE, within a confidence sequence."""

import dataclasses
from typing import Any

import jax
import numpy as np

from .._backend import jit_solver
from .._base import format_numbers, format_table
from ..estimators import gains
from ..inference import CONFIDENCE, Estimate, sequence_width
from ..markov import DEFAULT_PRIOR, PoissonSolution, Tally, fit
from ._history import BLOCK_STEPS, History
from ._sequence import MEMORIES, batch_error, memory

# Enough batches to give an error.
_FEWEST_STEPS = 8 * BLOCK_STEPS
# The fit invents what follows a state that was entered but never left, such as an episode's end.
_MOST_IN_DEAD_ENDS = 0.01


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
    """

    estimate: Any
    standard_error: Any
    lower: Any
    upper: Any
    steps: int
    arms: tuple[Any, ...]
    waiting: str | None

    def __repr__(self) -> str:
        rows: list[tuple[str, ...]] = [("arm", "effect", "standard error", "lower", "upper")]
        numbers = np.column_stack([self.estimate, self.standard_error, self.lower, self.upper])
        for arm, row in zip(self.arms[1:], numbers, strict=True):
            cells = ("unknown" if np.isnan(each) else format_numbers(each) for each in row)
            rows.append((f"{arm} against {self.arms[0]}", *cells))
        verdict = self.waiting or f"The {CONFIDENCE:.0%} interval allows for repeated looks."
        return f"{format_table(rows)}\nSteps: {self.steps:,}. {verdict}"


def live_estimate(history: History, arms: tuple[Any, ...]) -> LiveEstimate:
    steps, batches = history.steps, history.batches
    with jax.enable_x64(True):
        mle, chains, settling = jax.device_get(_solve(history.tally))
    error = margin = np.full_like(mle.estimate, np.inf)
    if not (waiting := _reason_to_wait(history, mle, chains, settling)):
        width, between = sequence_width(steps), batch_error(batches, chains)
        error = np.maximum(mle.standard_error, between)
        margins = width * mle.standard_error, sequence_width(steps, len(batches)) * between
        margin = np.maximum(*margins) / (1 - settling / steps)
    centre = np.nan_to_num(mle.estimate)
    numbers = (np.array(each) for each in (mle.estimate, error, centre - margin, centre + margin))
    estimate, error, lower, upper = (each if each.ndim else each.item() for each in numbers)
    return LiveEstimate(estimate, error, lower, upper, steps, arms, waiting)


@jit_solver
def _solve(tally: Tally) -> tuple[Estimate, PoissonSolution, jax.Array]:
    """The MLE, its fitted chains, and the steps that they need before an interval means much."""
    model = fit(tally)
    mle, chains = gains(model, tally.visits, DEFAULT_PRIOR)
    return mle, chains, MEMORIES * memory(model.transitions, chains)


def _reason_to_wait(
    history: History, mle: Estimate, chains: PoissonSolution, settling: float
) -> str | None:
    tally = history.tally
    if history.steps < _FEWEST_STEPS:
        return f"No interval yet: it takes at least {_FEWEST_STEPS:,} steps."
    if mle.status:
        return "No interval yet: an arm has hardly run in the states where it would spend its time."
    if (chains.stationary @ ~tally.counts.any(axis=(0, 2))).max() > _MOST_IN_DEAD_ENDS:
        return "No interval yet: a state is often entered, but no step from it has been recorded."
    if not (np.ptp(tally.mean[tally.counts > 0]) or tally.spread.any()):
        return "No interval yet: every reward has been the same."
    if not history.steps > settling:
        return f"No interval yet: so slow a system takes {settling:,.0f} steps, on the present fit."
    return None
