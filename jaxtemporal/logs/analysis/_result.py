"""What `analyze` returns."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._base import Status
from .._document import Cells, Document, Heading, Lead, Part, Row, describe_log, number
from .._log import Log
from ._assignment import Assignment
from ._checks import Check
from ._findings import Analyst, Finding
from ._headline import FOR_USUAL, USUAL


@dataclass(frozen=True, repr=False, eq=False)
class Analysis(Document):
    """A log's effects. Headline figures have an axis for several metrics, then for several arms.

    Attributes:
        findings: by metric, each method's intervals and the diagnosis.
        arms: the arms' names, the control first.
        states: the states' names.
        dropped: how many rows, steps or moves were left out, by reason.
        notes: what was read and how, in words.
    """

    findings: dict[str, Finding]
    arms: tuple[str, ...]
    states: tuple[str, ...]
    dropped: dict[str, int]
    notes: list[str]

    @staticmethod
    def of(
        log: Log, assignment: Assignment, analyst: Analyst, findings: dict[str, Finding]
    ) -> "Analysis":
        notes, (burn_in, fixed_effects) = describe_log(log), analyst.adjustments
        if assignment.sticky:
            notes.append("Arms outlast their windows, so each run of one arm forms one cluster.")
        if assignment.shared:
            notes.append("Units switch together, so all windows of one time form one cluster.")
        if burn_in:
            notes.append(f"The {USUAL} drops the first {log.duration(burn_in)} of each window.")
        if controls := [*fixed_effects, *log.covariates]:
            notes.append(f"The {USUAL} controls for {', '.join(controls)}.")
        states = analyst.states.labels if analyst.states else ()
        return Analysis(findings, log.arm_names, states, log.dropped, notes)

    @property
    def estimate(self) -> Any:
        """The headline effect, or NaN if it is not identified."""
        return self._headline("estimate")

    @property
    def standard_error(self) -> Any:
        return self._headline("standard_error")

    @property
    def lower(self) -> Any:
        """The lower end of the headline's 95% interval."""
        return self._headline("lower")

    @property
    def upper(self) -> Any:
        return self._headline("upper")

    @property
    def lift(self) -> Any:
        """The headline effect as a share of the control's level. `table` has its interval."""
        return self._headline("lift")

    @property
    def method(self) -> Any:
        """The headline's method, or None. Like the next three, a list for several metrics."""
        return self._by_metric([each.headline for each in self.findings.values()])

    @property
    def reason(self) -> Any:
        return self._by_metric([each.reason for each in self.findings.values()])

    @property
    def status(self) -> Any:
        found = (each.headline for each in self.findings.values())
        return self._by_metric([Status.OK if each else Status.NOT_IDENTIFIED for each in found])

    @property
    def checks(self) -> Any:
        return self._by_metric([_checks(each) for each in self.findings.values()])

    def table(self) -> list[Row]:
        return [row for metric in self.findings for row in self.rows(metric)]

    def rows(self, metric: str) -> Iterator[Row]:
        """One metric's part of the table."""
        finding = self.findings[metric]
        for place, arm in enumerate(self.arms[1:]):
            for method, (control, found, margins, p_values) in finding.intervals.items():
                (effect, lift), (margin, lift_margin) = found.estimates[:, place], margins[:, place]
                figures = {
                    "estimate": effect,
                    "standard_error": found.errors[0, place],
                    "lower": effect - margin,
                    "upper": effect + margin,
                    "p_value": p_values[place],
                    "control": control,
                    "lift": lift,
                    "lift_lower": lift - lift_margin,
                    "lift_upper": lift + lift_margin,
                }
                names = {"metric": metric, "arm": arm, "method": method}
                headline = {"headline": method == finding.headline}
                yield names | headline | {name: float(value) for name, value in figures.items()}

    def details(self) -> Row:
        metrics = {
            metric: {
                "method": each.headline,
                "reason": each.reason,
                "checks": [check._asdict() for check in _checks(each)],
                "visits": each.diagnosis and each.diagnosis.visits.astype(int).tolist(),
            }
            for metric, each in self.findings.items()
        }
        shared = "arms", "states", "dropped", "notes"
        return {"metrics": metrics} | {name: getattr(self, name) for name in shared}

    def parts(self) -> Iterator[Part]:
        for metric in self.findings:
            yield from self.estimate_parts(metric)
            yield from self.check_parts(metric)
        yield " ".join(self.notes)

    def estimate_parts(self, metric: str) -> Iterator[Part]:
        rows, finding = list(self.rows(metric)), self.findings[metric]
        yield Heading(metric)
        for row in (row for row in rows if row["headline"]):
            effect, lower, upper = (number(row[name]) for name in ("estimate", "lower", "upper"))
            yield Lead(
                f"{row['arm']} against {self.arms[0]}: {effect}, with a 95% interval from {lower} "
                f"to {upper}, by the {finding.headline}."
            )
        yield finding.reason if finding.headline else Lead(finding.reason)
        headings = "arm", "method", "effect", "SE", "lower", "upper", "p", "lift", "from", "to"
        yield Cells([headings, *map(_cells, rows)], text_columns=2)

    def check_parts(self, metric: str) -> Iterator[Part]:
        if checks := _checks(self.findings[metric]):
            rows = [
                (name, "means" if name in FOR_USUAL else "MLE", "passed" if ok else "FAILED", text)
                for name, ok, text in checks
            ]
            yield Cells([("check", "of the", "result", "finding"), *rows], text_columns=4)

    def _headline(self, name: str) -> Any:
        values = [
            [row[name] for row in self.rows(metric) if row["headline"]]
            or [np.nan] * len(self.arms[1:])
            for metric in self.findings
        ]
        array = np.squeeze(values)
        return array if array.ndim else array.item()

    @staticmethod
    def _by_metric(values: list[Any]) -> Any:
        return values if len(values) > 1 else values[0]


def _checks(finding: Finding) -> list[Check]:
    return finding.diagnosis.checks if finding.diagnosis else []


def _cells(row: Row) -> list[str]:
    return [
        row["arm"],
        row["method"] + " (headline)" * row["headline"],
        *(number(row[name]) for name in ("estimate", "standard_error", "lower", "upper")),
        "<0.001" if row["p_value"] < 0.001 else number(row["p_value"], ".3f"),
        *(number(row[name], "+.1%") for name in ("lift", "lift_lower", "lift_upper")),
    ]
