"""From an estimate to its interval: influence terms, batches, quantiles, and enough data."""

import jaxtemporal.inference._thresholds as thresholds

from ._batches import Batches, doublings
from ._influence import Influence, batch_residuals, compare_ratios, influence, robust_estimate
from ._intervals import (
    Estimate,
    check_estimate,
    cluster_test,
    permutation_test,
    sequence_width,
    student_quantile,
    t_quantile,
)
from ._thresholds import (
    AVERAGE_DEGREES_OF_FREEDOM,
    BATCHES,
    CONFIDENCE,
    LARGE_SAMPLE,
    LEAST_COVERED,
    POWER,
    SMOOTHED_FIT,
    Support,
    fit_support,
)
