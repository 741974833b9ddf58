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
    width: float
    failed: int


def score(runs: Runs, effect: ArrayLike) -> list[Score]:
    """A score for each arm against arm 0."""
    columns = (
        _from_truth(each, runs, effect).T for each in (runs.estimate, runs.lower, runs.upper)
    )
    scores = []
    for errors, lower, upper in zip(*columns, strict=True):
        bias, bias_error = _mean_and_error(errors)
        coverage, coverage_error = _mean_and_error((lower <= 0) & (upper >= 0))
        sd, rmse = bias_error * len(errors) ** 0.5, _mean_and_error(errors**2)[0] ** 0.5
        width = float(np.median(upper - lower)) if len(errors) else np.nan
        failed = len(runs.status) - len(errors)
        scores.append(Score(bias, bias_error, sd, rmse, coverage, coverage_error, width, failed))
    return scores


def total_mse(runs: Runs, effect: ArrayLike) -> tuple[float, float]:
    """The mean squared error, summed over the effects, and its Monte Carlo error."""
    return _mean_and_error((_from_truth(runs.estimate, runs, effect) ** 2).sum(axis=1))


def _mean_and_error(values: np.ndarray) -> tuple[float, float]:
    if len(values) < 2:
        return float(values[0]) if len(values) else np.nan, np.nan
    return float(values.mean()), float(values.std(ddof=1) / np.sqrt(len(values)))


def _from_truth(values: ArrayLike, runs: Runs, effect: ArrayLike) -> np.ndarray:
    table = np.asarray(values, float).reshape(len(runs.status), -1)
    return table[np.asarray(runs.status) == 0] - np.asarray(effect, float)
