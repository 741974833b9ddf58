"""What the unit and the time explain, taken out of any column by least squares.

It is always taken out, since the arms' probabilities may have varied with either. The effects are
each unit's hour of the day, the weekday, a few periods and a trend, as far as the log has the
windows for them.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ...inference import thresholds
from .._log import Log, renumber, starts_of

# Below this share of its sum of squares, what is left of a column is rounding.
_ROUNDING = 1e-18
# What is given up, in turn, if it determines the arm; and the warning that goes with that.
_RETREATS = {
    "unit's hour": "each unit's schedule repeats every day",
    "hour": "the schedule repeats every day",
    "weekday": "the schedule repeats every week",
    "period": "the arm follows the calendar",
    "unit": "each unit keeps one arm",
}


class Labels(NamedTuple):
    """A fixed effect's label for each row, and the share of the draws that estimating it uses."""

    codes: np.ndarray
    cost: float


class FixedEffects:
    """A weighted projection. The first effect may have any number of labels, and the others few."""

    def __init__(self, effects: list[Labels], trend: np.ndarray, weights: np.ndarray) -> None:
        from scipy.sparse import csr_array

        self.cost = sum(each.cost for each in effects)
        ends = np.cumsum([each.codes.max() + 1 for each in effects])
        places = [each.codes + end for each, end in zip(effects, [0, *ends], strict=False)]
        columns = np.stack([*places, np.full(len(trend), ends[-1])], axis=1, dtype=np.int32)
        entries = np.ones(columns.shape)
        entries[:, -1] = trend
        layout = columns.ravel(), np.arange(0, columns.size + 1, columns.shape[1], dtype=np.int32)
        self._design = csr_array((entries.ravel(), *layout))
        self._totals = csr_array(((entries * weights[:, None]).ravel(), *layout)).T
        gram, first = self._totals @ self._design, ends[0]
        # The first effect's block is diagonal, so it is eliminated before the rest is inverted.
        self._counts, rest = gram.diagonal()[:first, None], gram[:, first:].toarray()
        self._coupling = rest[:first] / self._counts
        reduced = rest[first:] - rest[:first].T @ self._coupling
        self._inverse, _ = pseudo_inverse(reduced, np.diag(rest[first:]))

    def residuals(self, columns: Float[np.ndarray, "K N"]) -> Float[np.ndarray, "K N"]:
        """A column that the effects explain becomes exactly zero."""
        left = columns - columns[:, :1]
        before = np.einsum("kn,kn->k", left, left)
        first, rest = np.split(self._totals @ left.T, [len(self._counts)])
        others = self._inverse @ (rest - self._coupling.T @ first)
        left -= (
            self._design @ np.vstack([first / self._counts - self._coupling @ others, others])
        ).T
        left[np.einsum("kn,kn->k", left, left) <= _ROUNDING * before] = 0
        return left

    @staticmethod
    def of(
        log: Log, at: np.ndarray, cluster: np.ndarray, weights: np.ndarray
    ) -> tuple["FixedEffects", str | None]:
        """For these steps, and a warning if an effect had to be left out for the arm to show."""
        assert log.arm is not None
        unit, tick = log.unit[at], log.tick[at]
        time = (tick - tick.min()) / (np.ptp(tick) + 1)
        draws = np.count_nonzero(np.bincount(cluster))
        # Periods must be long beside the state's memory, or taking them out would shorten it.
        periods = round(np.cbrt(draws))
        codes = {"unit": unit, "period": (time * periods).astype(np.int32)}
        if log.hour is not None and log.weekday is not None:
            hour = log.hour[at]
            codes = {"unit's hour": unit * 24 + hour, **codes}
            codes |= {"hour": hour, "weekday": log.weekday[at]}
        effects = {name: _labels(each, cluster) for name, each in codes.items()}
        # The trend comes with the periods, and costs one draw more.
        effects["period"] = Labels(effects["period"].codes, effects["period"].cost + 1 / draws)
        most = dict.fromkeys(effects, thresholds.MOST_EFFECT_COST) | {"unit": 1 / 2}
        effects = {name: each for name, each in effects.items() if each.cost <= most[name]}
        arms, warning = log.indicators(at), None
        retreats = [name for name in _RETREATS if name in effects]
        while True:
            implied = ("unit", "hour") if "unit's hour" in effects else ()
            used = [each for name, each in effects.items() if name not in implied]
            found = FixedEffects(
                used or [Labels(0 * unit, 0)], time * ("period" in effects), weights
            )
            varied = np.ptp(arms, axis=1) > 0
            if not retreats or found.residuals(arms[varied]).any(axis=1).all():
                return found, warning
            del effects[name := retreats.pop(0)]
            # A unit's own hours only refine the others, so giving them up alone needs no warning.
            warning = None if name == "unit's hour" and "hour" in effects else _RETREATS[name]


def _labels(codes: np.ndarray, cluster: np.ndarray) -> Labels:
    """The cost is one over the mean number of draws that a label meets."""
    occurring, codes = renumber(codes)
    runs = starts_of((codes[1:] != codes[:-1]) | (cluster[1:] != cluster[:-1]))
    pairs = np.sort(cluster[runs] * np.int64(len(occurring)) + codes[runs])
    return Labels(codes, len(occurring) / (np.count_nonzero(np.diff(pairs)) + 1))


def pseudo_inverse(gram: np.ndarray, sizes: np.ndarray | None = None) -> tuple[np.ndarray, int]:
    """Also its rank. Rounding is judged against the columns' squared `sizes`, or the diagonal."""
    sizes = np.sqrt(abs(np.diag(gram) if sizes is None else sizes))
    scales = np.divide(1, sizes, out=np.zeros_like(sizes), where=sizes > 0)[:, None]
    values, vectors = np.linalg.eigh(gram * scales * scales.T)
    kept = abs(values) > 1e-10
    basis = scales * vectors[:, kept]
    return basis / values[kept] @ basis.T, int(kept.sum())
