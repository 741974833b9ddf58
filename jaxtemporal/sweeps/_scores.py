"""How well runs estimated the true effect, kept as sums whose size does not grow with the runs.

Runs are added strictly in order, so the sums are the same wherever the chunks were cut.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float, Int

from .._base import Status
from ..inference import Estimate

# Each of these is summed over the runs that did not fail. An error is measured from the first
# run's, so that a large bias costs the higher powers no digits.
_TERMS = (
    "runs", "error", "error²", "error³", "error⁴", "loss", "loss²",
    "covered", "rejected", "bounded", "width", "width²", "claimed", "claimed²",
)  # fmt: skip
# Saved sweeps count each status, so there is room for more of them.
_CODES = 16


class Scores(NamedTuple):
    """Sums for each effect. Leading axes, if any, hold several estimators or horizons."""

    origin: Float[np.ndarray, "*batch effects"]
    sums: Float[np.ndarray, "*batch effects terms"]
    statuses: Int[np.ndarray, "*batch codes"]

    @staticmethod
    def empty(*shape: int) -> "Scores":
        return Scores(
            np.zeros(shape),
            np.zeros((*shape, len(_TERMS))),
            np.zeros((*shape[:-1], _CODES), np.int64),
        )

    def add(self, runs: Estimate | Any, effect: ArrayLike) -> "Scores":
        """With more runs, whose arrays have shape (runs, *batch, *effects)."""
        status = np.moveaxis(np.asarray(runs.status), 0, -1)
        succeeded = status[..., None, :] == 0
        statuses = np.stack([(status == code).sum(axis=-1) for code in range(_CODES)], axis=-1)
        estimate, claimed, lower, upper = (
            np.moveaxis(np.asarray(values, float).reshape(-1, *self.origin.shape), 0, -1)
            for values in (runs.estimate, runs.standard_error, runs.lower, runs.upper)
        )
        truth = np.asarray(effect, float).reshape(-1, 1)
        with np.errstate(over="ignore", invalid="ignore"):
            error = np.where(succeeded, estimate - truth, 0)
            first = np.take_along_axis(error, succeeded.argmax(axis=-1)[..., None], axis=-1)[..., 0]
            origin = np.where(self.sums[..., 0] > 0, self.origin, first)
            moved = np.where(succeeded, error - origin[..., None], 0)
            squared, loss = moved * moved, (error * error).sum(axis=-2, keepdims=True)
            bounded = np.isfinite(upper - lower)
            width, claimed = np.where(bounded, upper - lower, 0), np.where(bounded, claimed, 0)
            terms = (
                succeeded, moved, squared, squared * moved, squared * squared, loss, loss * loss,
                (lower <= truth) & (truth <= upper), (lower > 0) | (upper < 0),
                bounded, width, width * width, claimed, claimed * claimed,
            )  # fmt: skip
            sums = [_in_order(self.sums[..., index], term) for index, term in enumerate(terms)]
        return Scores(origin, np.stack(sums, axis=-1), self.statuses + statuses)

    def columns(
        self, index: tuple[int, ...], replications: int, least_mse: float
    ) -> dict[str, Any]:
        """One effect's scores. Each `*_error` is the Monte Carlo standard error of its namesake."""
        total = dict(zip(_TERMS, self.sums[index], strict=True))
        runs, bounded, failed = total["runs"], total["bounded"], replications - total["runs"]
        with np.errstate(all="ignore"):
            m1, m2, m3, m4 = (total[name] / runs for name in _TERMS[1:5])
            variance, skew = np.maximum(m2 - m1**2, 0), m3 - 3 * m1 * m2 + 2 * m1**3
            tails = m4 - 4 * m1 * m3 + 6 * m1**2 * m2 - 3 * m1**4 - variance**2
            bias, sd = self.origin[index] + m1, np.sqrt(variance * runs / (runs - 1))
            rmse = np.sqrt(bias**2 + variance)
            mse_error = _error(4 * bias**2 * variance + 4 * bias * skew + tails, runs)
            scores = {
                "bias": (bias, _error(variance, runs)),
                "sd": (sd, _error(tails, runs) / (2 * sd or 1)),
                "rmse": (rmse, mse_error / (2 * rmse or 1)),
                "relative_mse": _mean(total["loss"], total["loss²"], runs) / (least_mse or np.nan),
                "coverage": _mean(total["covered"], total["covered"], runs),
                "power": _mean(total["rejected"], total["rejected"], runs),
                "width": _mean(total["width"], total["width²"], bounded),
                "claimed_sd": _mean(total["claimed"], total["claimed²"], bounded),
            }
        columns: dict[str, Any] = {}
        for name, (value, error) in scores.items():
            columns |= {name: float(value), f"{name}_error": float(error)}
        return columns | {
            "unbounded": int(runs - bounded),
            "failed": int(failed),
            "failed_error": math.sqrt(failed * runs / replications),
            "cause": Status(1 + self.statuses[index[:-1]][1:].argmax()).label if failed else "",
            "replications": replications,
        }


def _in_order(total: np.ndarray, terms: np.ndarray) -> np.ndarray:
    if terms.dtype == bool:
        return total + terms.sum(axis=-1)
    running = np.broadcast_to(terms, (*total.shape, terms.shape[-1])).copy()
    running[..., 0] += total
    return np.cumsum(running, axis=-1, out=running)[..., -1]


def _error(variance: Any, count: Any) -> Any:
    return np.sqrt(np.maximum(variance, 0) / (count - 1)) if count > 1 else np.nan


def _mean(total: Any, squares: Any, count: Any) -> np.ndarray:
    return np.array([total / count, _error(squares / count - (total / count) ** 2, count)])
