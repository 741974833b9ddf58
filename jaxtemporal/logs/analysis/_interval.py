"""From a method's levels to its 95% intervals."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ...inference import cluster_test, permutation_test
from ._levels import Contrasts, Levels


class Interval(NamedTuple):
    """One method's effects (row 0) and lifts (row 1), each give or take its margin."""

    control: float
    contrasts: Contrasts
    margins: Float[np.ndarray, "2 treatments"]
    p_values: Float[np.ndarray, " treatments"]

    @staticmethod
    def by_student(levels: Levels, clusters: int, squared_shares: np.ndarray) -> "Interval":
        found, variances = Contrasts.of(levels), levels.errors**2
        quantiles, p_values = cluster_test(found.distances[0], variances, squared_shares, clusters)
        return Interval(levels.values[0], found, quantiles * found.errors, p_values)

    @staticmethod
    def by_swaps(levels: Levels, permuted: np.ndarray) -> "Interval":
        found = Contrasts.of(levels)
        quantiles, p_values = permutation_test(found.distances, permuted)
        with np.errstate(invalid="ignore"):
            margins = quantiles * found.errors
        p_values = np.where(np.isnan(found.estimates), np.nan, p_values)[0]
        return Interval(levels.values[0], found, margins, p_values)
