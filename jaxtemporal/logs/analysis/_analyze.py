"""From the log of an experiment to its effects."""

from collections.abc import Sequence
from typing import Any

from .._bins import Bins
from .._clock import Duration
from .._log import UNKNOWN_ARM, Log, Names
from ._assignment import Assignment
from ._findings import Analyst
from ._levels import Metric, Ratio, as_metrics, columns_of
from ._result import Analysis
from ._usual import Adjustments

_MOST_SILENT = 0.05


def analyze(
    source: Any,
    *,
    time: str,
    arm: str,
    metric: Metric | Sequence[Metric],
    state: Names = None,
    unit: str | None = None,
    step: Duration | None = None,
    window: Duration | None = None,
    control: object = None,
    bins: Bins = None,
    burn_in: Duration = 0,
    fixed_effects: Names = None,
    covariates: Names = None,
) -> Analysis:
    """Estimate each arm's effect on each metric, a step at a time, against the control.

    The difference in means is always given. With a state, so are the MLE and Differences-in-Q, and
    the MLE is the headline if it passes its checks. The last three arguments adjust only the
    difference in means.

    Args:
        source: a pandas or Polars frame, or the path of a CSV or Parquet file.
        time: the column of date-times or numbers.
        arm: the column of arms.
        metric: a column, a `Ratio` of two, or a list of these.
        state: the column or columns through which one step affects the next.
        unit: the column of regions or other separate systems.
        step: a step's length, such as "5min", to sum events into. By default each row is a step.
        window: a window's length, or a column of labels. By default it is read from the switches.
        control: the arm to compare with, unless it is 0, false or has a usual name.
        bins: a number of states, a column's edges, or either of these by column.
        burn_in: how much to drop from the start of each window.
        fixed_effects: any of "hour", "weekday", "unit" and "period".
        covariates: columns that the arm cannot affect.

    >>> import polars as pl
    >>> rows = {"t": range(8), "arm": [0, 1] * 4, "y": [1, 4, 2, 6, 3, 5, 2, 5]}
    >>> print(f"{analyze(pl.DataFrame(rows), time='t', arm='arm', metric='y').estimate:.1f}")
    3.0
    """
    from ..reading import read_log

    metrics = as_metrics(metric)
    log = read_log(
        source,
        time=time,
        arm=arm,
        metrics=columns_of(*metrics),
        state=state,
        covariates=covariates,
        unit=unit,
        step=step,
        window=window,
        control=control,
    )
    assignment = Assignment.of(log)
    _refuse_silent_windows(log, metrics)
    analyst = Analyst(log, bins, Adjustments.of(log, burn_in, fixed_effects))
    findings = analyst.find(log, assignment, dict.fromkeys(metrics))
    by_metric = dict(zip(map(str, metrics), findings, strict=True))
    return Analysis.of(log, assignment, analyst, by_metric)


def _refuse_silent_windows(log: Log, metrics: list[Metric]) -> None:
    """Leaving out the windows in which nothing happened shrinks the effect on a sum."""
    silent = log.dropped.get(UNKNOWN_ARM, 0)
    share = silent / (silent + len(log))
    if share > _MOST_SILENT and not all(isinstance(each, Ratio) for each in metrics):
        raise ValueError(
            f"{share:.0%} of the steps are in windows with no events, so their arms are unknown, "
            "and leaving them out would bias a sum. Add a row with zero metrics for each window, "
            "or use Ratio for a mean over the rows."
        )
