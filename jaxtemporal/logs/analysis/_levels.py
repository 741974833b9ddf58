"""Each arm's level of a metric, and from those its effects and lifts, by the delta method."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from .._log import Log, as_names


class Ratio(NamedTuple):
    """A metric that is one column's sum over another's, or over the number of rows."""

    numerator: str
    denominator: str | None = None

    def __str__(self) -> str:
        return f"{self.numerator} per {self.denominator or 'row'}"


Metric = str | Ratio


class Levels(NamedTuple):
    """A value for each arm, and how far each of many independent clusters has moved it."""

    values: Float[np.ndarray, " A"]
    scores: Float[np.ndarray, "A clusters"]

    def over(self, other: "Levels") -> "Levels":
        with np.errstate(divide="ignore", invalid="ignore"):
            ratios = np.where(other.values == 0, np.nan, self.values / other.values)
            moves = self.scores - ratios[:, None] * other.scores
            return Levels(ratios, moves / other.values[:, None])

    def minus(self, other: "Levels") -> "Levels":
        return Levels(self.values - other.values, self.scores - other.scores)

    @property
    def errors(self) -> Float[np.ndarray, " A"]:
        return np.sqrt(np.einsum("ac,ac->a", self.scores, self.scores))

    @property
    def control(self) -> "Levels":
        return Levels(self.values[:1], self.scores[:1])

    @property
    def effects(self) -> "Levels":
        """Each treatment against the control."""
        return Levels(self.values[1:], self.scores[1:]).minus(self.control)


class Contrasts(NamedTuple):
    """Row 0 holds each treatment's effect, and row 1 its lift."""

    estimates: Float[np.ndarray, "2 treatments"]
    errors: Float[np.ndarray, "2 treatments"]

    @staticmethod
    def of(levels: Levels) -> "Contrasts":
        effects, control = levels.effects, levels.control
        # A share of what may be zero means nothing.
        known = abs(control.values) > 2 * control.errors + 1e-12 * abs(levels.values).max()
        lifts = effects.over(control._replace(values=control.values * known))
        # A lift has its effect's sign, even where the metric is negative.
        estimates = effects.values, lifts.values * np.sign(control.values)
        return Contrasts(np.stack(estimates), np.stack([effects.errors, lifts.errors]))

    @property
    def distances(self) -> Float[np.ndarray, "2 treatments"]:
        """From zero, in standard errors."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(self.estimates == 0, 0, abs(self.estimates) / self.errors)


def as_metrics(metric: Metric | Sequence[Metric]) -> list[Metric]:
    metrics: list[Metric] = [metric] if isinstance(metric, Ratio) else [*as_names(metric)]
    if not metrics:
        raise ValueError("metric must name at least one column.")
    return metrics


def columns_of(*metrics: Metric) -> list[str]:
    parts = (each if isinstance(each, Ratio) else (each,) for each in metrics)
    return [name for names in parts for name in names if name is not None]


def series_of(log: Log, metric: Metric) -> list[np.ndarray]:
    """The metric at each step, or its numerator and denominator."""
    if not isinstance(metric, Ratio):
        return [log.metrics[metric]]
    rows = np.ones(len(log)) if log.events is None else log.events.astype(float)
    below = rows if metric.denominator is None else log.metrics[metric.denominator]
    return [log.metrics[metric.numerator], below]


def as_one_series(log: Log, metric: Metric) -> np.ndarray:
    """A new array whose mean changes as the metric does, to first order."""
    above, *below = series_of(log, metric)
    if not below:
        return above - above[0]
    if not below[0].sum():
        raise ValueError(f"The denominator of {str(metric)!r} sums to zero.")
    return (above - above.sum() / below[0].sum() * below[0]) / below[0].mean()


def levels_of(by_series: Iterable[Levels]) -> Levels:
    """A metric's levels, given those of its one or two series."""
    return functools.reduce(Levels.over, by_series)
