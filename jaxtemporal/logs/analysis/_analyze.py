"""`analyze`, and the result that it returns."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from ..._base import Status
from ...estimators import Estimator, check_estimator, needs_only_tally
from ...inference import thresholds
from .._bins import Bins
from .._clock import Duration
from .._document import (
    Cells,
    Document,
    Heading,
    Lead,
    Passage,
    Row,
    Source,
    describe_log,
    merge_notes,
    number,
)
from .._log import UNKNOWN_ARM, Log, Names
from ._assignment import Assignment
from ._checks import Check
from ._findings import Analyst, Finding
from ._levels import Interval, Metric, Ratio, as_metrics, columns_of

Value = TypeVar("Value")
_FIGURES = Interval._fields[: Interval._fields.index("control_error")]


@dataclass(frozen=True, repr=False, eq=False)
class Analysis(Document):
    """A log's effects. Headline figures have an axis for several metrics, then for several arms.

    Attributes:
        findings: by metric, each method's intervals and the checks.
        arms: the arms' names, the control first.
        states: the names of the MLE's states, if there is an MLE.
        dropped: how many rows, steps or moves were left out, by reason.
        notes: what was read and how, in words.

    Examples:
        >>> import jaxtemporal as jt
        >>> result = analyze(jt.EXAMPLE_LOG, time="time", unit="city", arm="arm", metric="rides")
        >>> result.method
        'long-run effect'
    """

    findings: dict[str, Finding]
    arms: tuple[str, ...]
    states: tuple[str, ...]
    dropped: dict[str, int]
    notes: list[str]

    @property
    def estimate(self) -> float | np.ndarray:
        """The headline effect, or NaN if it is not identified."""
        return self._headline("estimate")

    @property
    def standard_error(self) -> float | np.ndarray:
        """The headline's standard error."""
        return self._headline("standard_error")

    @property
    def lower(self) -> float | np.ndarray:
        """The lower end of the headline's 95% interval."""
        return self._headline("lower")

    @property
    def upper(self) -> float | np.ndarray:
        """The upper end of the headline's 95% interval."""
        return self._headline("upper")

    @property
    def lift(self) -> float | np.ndarray:
        """The headline effect as a share of the control's level. `table` has its interval."""
        return self._headline("lift")

    @property
    def method(self) -> str | list[str | None] | None:
        """The headline's method, or None. A list for several metrics."""
        return self._by_metric([each.headline for each in self.findings.values()])

    @property
    def reason(self) -> str | list[str]:
        """What the headline rests on, or why there is none. A list for several metrics."""
        return self._by_metric([each.reason for each in self.findings.values()])

    @property
    def status(self) -> Status | list[Status]:
        """OK, or NOT_IDENTIFIED if there is no headline. A list for several metrics."""
        found = (each.headline for each in self.findings.values())
        return self._by_metric([Status.OK if each else Status.NOT_IDENTIFIED for each in found])

    @property
    def checks(self) -> list[Check] | list[list[Check]]:
        """The checks, of which a log with no state has none. A list for each of several metrics."""
        checks = [each.checks for each in self.findings.values()]
        return self._by_metric(checks)

    def table(self) -> list[Row]:
        """Every estimate, as rows that `pandas.DataFrame` and `polars.DataFrame` accept.

        Returns:
            A row for each metric, arm and method, with its interval, p-value and lift. One that
            `failed` its checks has only its estimate.

        Examples:
            >>> import polars as pl
            >>> rows = {"t": range(8), "arm": [0, 1] * 4, "y": [1, 4, 2, 6, 3, 5, 2, 5]}
            >>> row, _ = analyze(pl.DataFrame(rows), time="t", arm="arm", metric="y").table()
            >>> print(f"{row['method']}: {row['lift']:+.0%}")
            difference in means: +150%
        """
        return [row for metric in self.findings for row in self.rows(metric)]

    def rows(self, metric: str) -> Iterator[Row]:
        """One metric's part of the table."""
        finding = self.findings[metric]
        for place, arm in enumerate(self.arms[1:]):
            for method, interval in finding.intervals.items():
                names = {"metric": metric, "arm": arm, "method": method}
                figures = {name: float(getattr(interval, name)[place]) for name in _FIGURES}
                headline = {"headline": method == finding.headline}
                yield names | headline | figures | {"failed": interval.failed}

    def details(self) -> Row:
        metrics = {
            metric: {
                "method": each.headline,
                "reason": each.reason,
                "checks": [_as_json(check) for check in each.checks],
                "states": each.diagnosis and each.diagnosis.states,
                "visits": each.diagnosis and each.diagnosis.visits.astype(int).tolist(),
            }
            for metric, each in self.findings.items()
        }
        shared = "arms", "states", "dropped", "notes"
        return {"metrics": metrics} | {name: getattr(self, name) for name in shared}

    def parts(self) -> Iterator[Passage]:
        for metric in self.findings:
            yield from self.estimate_parts(metric)
            yield from self.check_parts(metric)
        yield " ".join(self.notes)

    def estimate_parts(self, metric: str) -> Iterator[Passage]:
        """One metric's headline and table of estimates, for display."""
        rows, finding = list(self.rows(metric)), self.findings[metric]
        yield Heading(metric)
        for row in (row for row in rows if row["headline"]):
            effect, lower, upper = (number(row[name]) for name in ("estimate", "lower", "upper"))
            yield Lead(
                f"The {finding.headline} of {row['arm']} against {self.arms[0]} is {effect}, with "
                f"a 95% interval from {lower} to {upper}."
            )
        yield finding.reason if finding.headline else Lead(finding.reason)
        headings = "arm", "method", "effect", "SE", "lower", "upper", "p", "lift", "from", "to"
        yield Cells([headings, *map(_cells, rows)], text_columns=2)

    def check_parts(self, metric: str) -> Iterator[Passage]:
        """One metric's table of checks, for display."""
        if checks := self.findings[metric].checks:
            rows = map(_check_cells, checks)
            yield Cells([("check", "of the", "result", "finding"), *rows], text_columns=4)

    def _headline(self, name: str) -> float | np.ndarray:
        values = [
            [row[name] for row in self.rows(metric) if row["headline"]]
            or [np.nan] * len(self.arms[1:])
            for metric in self.findings
        ]
        array = np.squeeze(values)
        return array if array.ndim else array.item()

    @staticmethod
    def _by_metric(values: list[Value]) -> Value | list[Value]:
        return values if len(values) > 1 else values[0]


def _as_json(check: Check) -> Row:
    numbers = {"statistic": float(check.statistic), "threshold": float(check.threshold)}
    return {"name": check.name, "passed": check.passed, "finding": check.finding} | numbers


def _check_cells(check: Check) -> tuple[str, ...]:
    method = "MLE" if check.bears_on.of_mle else "others"
    return check.name, method, "passed" if check.passed else "FAILED", check.finding


def _cells(row: Row) -> list[str]:
    if row["failed"]:
        return [row["arm"], f"{row['method']} (failed)", *"-" * 8]
    return [
        row["arm"],
        row["method"] + " (headline)" * row["headline"],
        *(number(row[name]) for name in ("estimate", "standard_error", "lower", "upper")),
        "<0.001" if row["p_value"] < 0.001 else number(row["p_value"], ".3f"),
        *(number(row[name], "+.1%") for name in ("lift", "lift_lower", "lift_upper")),
    ]


def analyze(
    source: Source,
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
    randomised: bool = False,
    estimators: Sequence[Estimator] = (),
    probability: str | None = None,
) -> Analysis:
    """Estimate each arm's long-run effect on each metric's mean per step, against the control.

    Name the state and covariates, and the headline needs nothing else. The usual regression is
    given beside it, and so are the MLE and Differences-in-Q if the state has few values.

    Args:
        source: a frame of any kind that Narwhals takes, or the path of a CSV or Parquet file.
        time: the column of date-times or numbers.
        arm: the column of arms.
        metric: a column, a `Ratio` of two, or a list of these.
        state: the column or columns through which one step affects the next.
        unit: the column of regions or other separate systems.
        step: a step's length, such as "5min", to sum events into. By default each row is a step.
        window: a window's length, or a column of labels. By default it is read from the switches.
        control: the arm to compare with, unless it is 0, false or has a name such as "control".
        bins: for the MLE, a number of states, a column's edges, or either of these by column.
        burn_in: how much the usual regression drops from the start of each window.
        fixed_effects: those of the usual regression: any of "hour", "weekday", "unit", "period".
        covariates: columns that the arm cannot affect.
        randomised: say that the arms were drawn with no regard to the state, so that it goes
            unchecked.
        estimators: more rows for the table, such as `LSTD()` or your own.
        probability: for those estimators, the column of each window's probability of getting its
            arm.

    Returns:
        Each method's estimate and interval, the checks, and the headline with its reason.

    Raises:
        ValueError: if the table cannot be read as given, or an arm has too few windows.

    Examples:
        >>> import polars as pl
        >>> rows = {"t": range(8), "arm": [0, 1] * 4, "y": [1, 4, 2, 6, 3, 5, 2, 5]}
        >>> result = analyze(pl.DataFrame(rows), time="t", arm="arm", metric="y")
        >>> print(f"{result.estimate:.1f}")
        3.0
    """
    from ..reading import read_logs

    metrics = as_metrics(metric)
    estimators = estimators if isinstance(estimators, list | tuple) else [estimators]  # type: ignore[list-item]
    for each in estimators:
        check_estimator(each)
    if probability is not None and not estimators:
        raise ValueError("Only estimators read probability. Give some, such as [LSTD()].")
    logs = read_logs(
        source,
        time=time,
        arm=arm,
        metrics=list(map(columns_of, metrics)),
        state=state,
        covariates=covariates,
        unit=unit,
        step=step,
        window=window,
        control=control,
        probability=probability,
    )
    findings, arms, dropped, notes = {}, set(), Counter[str](), []
    for own, log in zip(metrics, logs, strict=True):
        assignment = Assignment.of(log)
        _refuse_silent_windows(log, own)
        analyst = Analyst(log, bins, burn_in, fixed_effects, any(map(needs_only_tally, estimators)))
        findings[str(own)] = analyst.find(log, assignment, own, bool(randomised), estimators)
        arms.add(log.arm_names)
        dropped |= Counter(log.dropped)
        notes.append(_notes(log, assignment, analyst))
    if len(arms) > 1:
        raise ValueError("Some metric has no values on one of the arms. Analyse it on its own.")
    states = next((each.diagnosis.states for each in findings.values() if each.diagnosis), ())
    return Analysis(findings, arms.pop(), states, dict(dropped), merge_notes(list(findings), notes))


def _notes(log: Log, assignment: Assignment, analyst: Analyst) -> list[str]:
    notes, (burn_in, fixed_effects) = describe_log(log), analyst.adjustments
    if assignment.sticky:
        notes.append("Arms outlast their windows, so each run of one arm forms one cluster.")
    if assignment.shared:
        notes.append("Units switch together, so all windows of one time form one cluster.")
    if burn_in:
        notes.append(f"The {analyst.usual} drops the first {log.duration(burn_in)} of each window.")
    if controls := [*fixed_effects, *log.covariates]:
        notes.append(f"The {analyst.usual} controls for {', '.join(controls)}.")
    return notes


def _refuse_silent_windows(log: Log, metric: Metric) -> None:
    """Leaving out the windows in which nothing happened shrinks the effect on a sum."""
    silent = log.dropped.get(UNKNOWN_ARM, 0)
    share = silent / (silent + len(log))
    if share > thresholds.MOST_SILENT and not isinstance(metric, Ratio):
        raise ValueError(
            f"{share:.0%} of the steps are in windows with no events, so their arms are unknown, "
            "and leaving them out would bias a sum. Add a row with zero metrics for each window, "
            "or use Ratio for a mean over the rows."
        )
