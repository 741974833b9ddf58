"""Each metric's estimates, and the rule that picks one of them as the headline.

The MLE is the headline if it passes its checks. Otherwise the difference in means is, unless it is
confounded. The rule never compares estimates, since choosing by them would spoil the interval.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._bins import Bins
from .._clock import Duration
from .._log import Log, Names
from ._assignment import Assignment, Balance, locked_cycle
from ._chains import METHODS, Chains, Moves, mle_stretch
from ._checks import Check, Claim, Diagnosis, diagnose
from ._levels import Interval, Metric, as_one_series, series_of
from ._regression import Adjustments, Regression

MEANS, STRATIFIED = "difference in means", "stratified difference"


class Finding(NamedTuple):
    """All that was found about one metric.

    Attributes:
        intervals: by method.
        headline: a method, or None if the effect is not identified.
        reason: why it is that one.
        objection: why it is not the MLE, as a sentence with no full stop; or None if it is.
        diagnosis: None if the log has no state.
    """

    intervals: dict[str, Interval]
    headline: str | None
    reason: str
    objection: str | None
    diagnosis: Diagnosis | None

    @property
    def checks(self) -> list[Check]:
        return self.diagnosis.checks if self.diagnosis else []


class Analyst:
    """Analyses a log under any schedule of arms. What does not depend on the arms is done once."""

    def __init__(self, log: Log, bins: Bins, burn_in: Duration, fixed_effects: Names) -> None:
        self.adjustments = Adjustments.of(log, burn_in, fixed_effects)
        if bins is not None and not log.state:
            raise ValueError("bins needs a state column. Give state=, or leave bins out.")
        self.moves = Moves(log, bins) if log.state else None

    def find(
        self, log: Log, assignment: Assignment, metrics: dict[Metric, Diagnosis | None]
    ) -> Iterator[Finding]:
        """A finding for each metric. One that comes with a diagnosis is not diagnosed again."""
        burn_in, controlled = self.adjustments
        regression = Regression(log, assignment, self.adjustments)
        by_means = [regression.interval(log, metric) for metric in metrics]
        del regression  # It holds several arrays as long as the log.
        for (metric, diagnosis), interval in zip(metrics.items(), by_means, strict=True):
            intervals = {MEANS: interval}
            if strata := Balance(log, assignment, metric).confounders(controlled):
                stratified = Regression(log, assignment, Adjustments(burn_in, controlled + strata))
                intervals[STRATIFIED] = stratified.interval(log, metric)
            if self.moves is not None:
                chains = Chains(self.moves, assignment, series_of(log, metric))
                diagnosis = diagnosis or diagnose(log, assignment, metric, chains, burn_in)
                stretch = mle_stretch(self.moves, assignment, as_one_series(log, metric))
                fits = zip(METHODS, chains.estimate()[0], diagnosis.permuted, strict=True)
                for name, levels, permuted in fits:
                    sides = stretch if name == "MLE" else np.ones_like(stretch)
                    intervals[name] = Interval.by_permutation(levels, permuted, sides)
            yield _choose(intervals, diagnosis, strata, locked_cycle(log, assignment))


def _choose(
    intervals: dict[str, Interval],
    diagnosis: Diagnosis | None,
    strata: tuple[str, ...],
    cycle: str | None,
) -> Finding:
    """`strata` are the fixed effects that predict the arm. The schedule repeats every `cycle`."""
    failed = [check for check in diagnosis.checks if not check.passed] if diagnosis else []
    objection, remedy = _against_mle(intervals.get("MLE"), failed)
    if objection is None:
        reason = "The MLE passes its checks, and it has no bias from carryover."
        return Finding(intervals, "MLE", reason, None, diagnosis)
    method, reasons = STRATIFIED if strata else MEANS, [f"{objection}. {remedy}".strip()]
    doubts = {check.bears_on: check.finding for check in failed}
    if why := doubts.get(Claim.NO_CONFOUNDING):
        reason = f"{reasons[0]} {why[0].upper()}{why[1:]}, so the {MEANS} is confounded too."
        return Finding(intervals, None, reason, objection, diagnosis)
    if strata:
        reasons.append(
            f"The arms' chances vary with the {' and the '.join(strata)}, which confounds "
            f"the {MEANS}, so the headline controls for that."
        )
    if cycle:
        reasons.append(
            f"Beware: the schedule repeats every {cycle}, so anything else that does will pass for "
            "an effect. The interval does not allow for that."
        )
    elif Claim.NO_CARRYOVER in doubts:
        reasons.append(
            f"The {method} is valid for the effect within these windows, and as a test of no "
            "effect. Carryover may put the long-run effect outside its interval."
        )
    elif diagnosis:
        reasons.append(f"The {method} assumes less, and windows are long enough for it.")
    return Finding(intervals, method, " ".join(reasons), objection, diagnosis)


def _against_mle(mle: Interval | None, failed: list[Check]) -> tuple[str | None, str]:
    """The first objection to the MLE, if there is one, and its remedy."""
    unidentified = "The long-run effect is not identified from the states"
    if mle is None:
        return "With no state column, carryover between windows is neither measured nor removed", ""
    for check in failed:
        if check.bears_on is Claim.IDENTIFICATION:
            return f"{unidentified}: {check.finding}", check.remedy
        if check.bears_on is Claim.FIT:
            return f"The MLE fails the {check.name} check: {check.finding}", check.remedy
    if not np.isfinite(mle.margins[0]).all():
        return f"{unidentified}: the fitted chains have no single long run", ""
    return None, ""
