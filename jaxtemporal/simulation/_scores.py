"""How well a batch of runs estimated the true effect."""

from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike

from ._simulate import Runs


class Score(NamedTuple):
    """The errors of one effect, over the runs that did not fail. `*_error` is Monte Carlo error."""

    bias: float
    bias_error: float
    sd: float
    rmse: float
    coverage: float
    coverage_error: float
    failed: int


def score(runs: Runs, effect: ArrayLike) -> list[Score]:
    """A score for each arm against arm 0."""
    errors, lower, upper = (
        _from_truth(values, runs, effect) for values in (runs.estimate, runs.lower, runs.upper)
    )
    covered = (lower <= 0) & (upper >= 0)
    return [
        Score(
            *mean_and_error(error),
            mean_and_error(error)[1] * np.sqrt(len(error)),
            np.sqrt(mean_and_error(error**2)[0]),
            *mean_and_error(hits),
            failed=len(runs.status) - len(error),
        )
        for error, hits in zip(errors.T, covered.T, strict=True)
    ]


def total_mse(runs: Runs, effect: ArrayLike) -> tuple[float, float]:
    """The mean squared error, summed over the effects, and its Monte Carlo error."""
    return mean_and_error((_from_truth(runs.estimate, runs, effect) ** 2).sum(axis=1))


def mean_and_error(values: np.ndarray) -> tuple[float, float]:
    if len(values) < 2:
        return float(values[0]) if len(values) else np.nan, np.nan
    return float(values.mean()), float(values.std(ddof=1) / np.sqrt(len(values)))


def _from_truth(values: ArrayLike, runs: Runs, effect: ArrayLike) -> np.ndarray:
    table = np.asarray(values, float).reshape(len(runs.status), -1)
    return table[np.asarray(runs.status) == 0] - np.asarray(effect, float)
