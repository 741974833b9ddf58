"""From a method's levels to its 95% intervals."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ...inference import CONFIDENCE, welch_freedom
from ._levels import Contrasts, Levels

# The usual interval stands unless it is too short by this factor.
_TOLERATED = 1.05


class Interval(NamedTuple):
    """One method's effects (row 0) and lifts (row 1), each give or take its margin."""

    control: float
    contrasts: Contrasts
    margins: Float[np.ndarray, "2 treatments"]
    p_values: Float[np.ndarray, " treatments"]

    @staticmethod
    def by_student(levels: Levels, clusters: int, squared_shares: np.ndarray) -> "Interval":
        """With one degree of freedom less than the clusters, unless an arm has few of them.

        That arm's variance is then too uncertain, which Welch's test allows for. It may also have
        missed a rare outcome, which the variance pooled over the arms allows for.
        """
        from scipy.special import stdtr, stdtrit

        found, chance, shares = Contrasts.of(levels), (1 + CONFIDENCE) / 2, squared_shares
        freedom = np.full(len(shares) - 1, clusters - 1.0)
        wider = np.ones_like(freedom)

        def both(by_arm: np.ndarray) -> np.ndarray:
            return by_arm[1:] + by_arm[0]

        variances, widest = levels.errors**2, _TOLERATED * stdtrit(freedom, chance)
        unbiased = both(shares / (1 - shares)) / both(shares) * (1 - 1 / clusters)
        pooled = both(variances / shares**2) / both(1 / shares) * both(shares)
        for degrees, squared in (
            (welch_freedom(shares, np.divide)[1:], unbiased),
            (freedom, pooled / np.maximum(both(variances), np.finfo(float).tiny)),
        ):
            width = np.sqrt(squared) * stdtrit(degrees, chance)
            freedom, wider = np.where(width > widest, [degrees, np.sqrt(squared)], [freedom, wider])
            widest = np.maximum(width, widest)
        margins = wider * stdtrit(freedom, chance) * found.errors
        p_values = 2 * stdtr(freedom, -found.distances[0] / wider)
        return Interval(levels.values[0], found, margins, p_values)

    @staticmethod
    def by_swaps(levels: Levels, by_chance: np.ndarray) -> "Interval":
        """As wide as the swapped schedules call for. Those that gave no estimate do not count."""
        found, schedules = Contrasts.of(levels), 1 + np.isfinite(by_chance).sum(axis=0)
        extreme = np.floor((1 - CONFIDENCE) * schedules + 1e-9).astype(int)
        ranked = np.concatenate([np.full_like(by_chance[:1], np.inf), -np.sort(-by_chance, axis=0)])
        with np.errstate(invalid="ignore"):
            margins = np.take_along_axis(ranked, extreme[None], axis=0)[0] * found.errors
        beyond = (1 + (by_chance >= found.distances).sum(axis=0)) / schedules
        p_values = np.where(np.isnan(found.estimates), np.nan, beyond)[0]
        return Interval(levels.values[0], found, margins, p_values)
