"""From an estimate to its interval: influence terms, batches, quantiles, and enough data."""

from ._batches import BATCHES, Batches
from ._influence import Influence, batch_residuals, compare_ratios, influence, robust_estimate
from ._intervals import (
    CONFIDENCE,
    Estimate,
    check_estimate,
    sequence_width,
    student_quantile,
    student_width,
    welch_freedom,
)
from ._support import LARGE_SAMPLE, SMOOTHED_FIT, Support, fit_support
