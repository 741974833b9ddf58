"""What a history or a pilot shows, found by the analysis that the experiment itself will get."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ...markov import Model
from .._bins import Bins
from .._log import Log, Names
from ..analysis import (
    Adjustments,
    Analyst,
    Assignment,
    Metric,
    Regression,
    as_one_series,
    with_fake_arms,
)
from ._noise import Noise
from ._treatment import fit_log


class Evidence(NamedTuple):
    """`objection` is the reason, if there is one, why the MLE would not be the headline."""

    noise: Noise
    fitted: Model | None = None
    states: tuple[str, ...] = ()
    objection: str | None = None

    @staticmethod
    def of(
        log: Log, metric: Metric, bins: Bins, fixed_effects: Names, shared: bool | None, seed: int
    ) -> "Evidence":
        series, adjustments = as_one_series(log, metric), Adjustments.of(log, 0, fixed_effects)
        if not np.ptp(series):
            raise ValueError(f"{str(metric)!r} never changes, so there is no noise to plan for.")
        if log.arm is None:
            trial, assignment = with_fake_arms(np.random.default_rng(seed), _by_step(log), False)
        else:
            trial, assignment = log, Assignment.of(log)
        residuals = Regression(trial, assignment, adjustments).fit(series)[1]
        noise = Noise(log, residuals, assignment.shared if shared is None else shared)
        analyst = Analyst(log, bins, adjustments)
        if (states := analyst.states) is None:
            return Evidence(noise)
        if len(analyst.moves.weights) > 1:
            raise ValueError(
                "The states fall into groups that never meet, and a plan is for one system. Leave "
                "the unit out of the state, or plan for each unit alone."
            )
        (finding,) = analyst.find(trial, assignment, {metric: None})
        objection = None if finding.headline == "MLE" else finding.reason.partition(". ")[0]
        return Evidence(noise, fit_log(log, states, series), states.labels, objection)


def _by_step(log: Log) -> Log:
    """With a window for every step, so that fake arms take out none of the slow noise."""
    steps = np.arange(len(log), dtype=np.int32)
    return dataclasses.replace(log, window=steps, age=0 * steps, window_length=1)
