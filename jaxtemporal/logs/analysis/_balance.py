"""Whether the arms were drawn without regard to anything that also foretells the metric."""

import numpy as np

from .._clock import DAY
from .._log import Log
from ._assignment import Assignment
from ._checks import Check
from ._levels import Metric, as_one_series
from ._usual import FIXED_EFFECTS, labels_of

_MOST_SURPRISE = 3.5
_MOST_WINDOWS = 2**20


class Balance:
    """Score tests of each window's arm against the metric's mean in windows like it."""

    def __init__(self, log: Log, assignment: Assignment, metric: Metric) -> None:
        self._log, self._assignment = log, assignment
        self._residuals = as_one_series(log, metric)
        self._residuals -= _means(assignment.arm, self._residuals)[assignment.arm]

    def confounders(self, controlled: tuple[str, ...]) -> tuple[str, ...]:
        """The fixed effects, beyond those controlled for, with which the arms' chances vary."""
        log, openings = self._log, self._assignment.openings
        sums = _thinned(np.add.reduceat(self._residuals, openings))
        at, surprises = _thinned(openings), {}
        for name in (each for each in FIXED_EFFECTS if each not in controlled):
            if (labels := labels_of(log, name, at)) is not None and np.ptp(labels):
                surprises[name] = self._surprise(at, _means(labels, sums)[labels], 0 * labels)
        return tuple(name for name, each in surprises.items() if each > _MOST_SURPRISE)

    def check_state(self, states: np.ndarray) -> tuple[Check, Check]:
        """Whether the arm ignores the state, and whether the state was read before the arm acted.

        An arm drawn by state has nothing to do with the state before that. If it seems to, the
        logged state is the arm's outcome, and only the earlier one can have swayed the draw.
        """
        at = _thinned(self._decisions())
        now, before = states[at], states[at - 1]
        last_arm = self._assignment.arm[at - 1].astype(np.intp)
        # A run's age foretells both its end and its state.
        assert self._log.age is not None
        age = (8 * np.log2(1 + self._log.age[at - 1])).astype(np.intp)
        past = age * self._assignment.num_arms + last_arm
        # A state's number stands in for its worth where the metric does not show that.
        worths = _means(states, self._residuals), np.arange(states.max() + 1.0)

        def sways(state: np.ndarray, given: np.ndarray) -> bool:
            return max(self._surprise(at, each[state], given) for each in worths) > _MOST_SURPRISE

        swayed = sways(before, past)
        late = not swayed and sways(before, past * len(worths[1]) + now)
        fair = late or not (swayed or sways(now, past))
        timing = (
            "the state seems to be logged after the arm has acted, so shift it one step later"
            if late
            else "nothing suggests that the state is logged after the arm has acted"
        )
        drawn = f"the arm {'ignores' if fair else 'depends on'} the state"
        return Check("assignment", fair, drawn), Check("timing", not late, timing)

    def _decisions(self) -> np.ndarray:
        """The steps that follow another and at which the arm could change."""
        openings, arm, linked = self._assignment.openings, self._assignment.arm, self._log.linked
        switches = (arm[openings[1:]] != arm[openings[:-1]]) | ~linked[openings[1:] - 1]
        lengths = np.diff(openings)
        if switches.all() and np.ptp(np.percentile(lengths, [25, 75])):
            return np.flatnonzero(linked) + 1  # The windows are only runs of one arm.
        return openings[1:][linked[openings[1:] - 1]]

    def _surprise(self, at: np.ndarray, predictor: np.ndarray, given: np.ndarray) -> float:
        """The greatest z of an arm's covariance with the predictor, within groups of `given`."""
        if not len(at):
            return 0
        arm, cluster = self._assignment.arm[at], self._assignment.cluster[at]
        clustered = self._assignment.shared or self._assignment.sticky
        centred, worst = predictor - _means(given, predictor)[given], 0.0
        if not centred.std() > 1e-9 * abs(predictor).max():
            return 0
        for each in range(1, self._assignment.num_arms):
            ran = (arm == each).astype(float)
            terms = (ran - _means(given, ran)[given]) * centred
            sums = np.bincount(cluster, terms) if clustered else terms
            # Terms that cancel within each cluster leave only rounding.
            worst = max(
                worst, abs(sums.sum()) / (np.sqrt(sums @ sums + 1e-12 * terms @ terms) or 1)
            )
        return worst


def locked_cycle(log: Log, assignment: Assignment) -> str | None:
    """A cycle with which the schedule repeats exactly, so that no data tell the two apart."""
    at = _thinned(assignment.openings)
    if log.hour is None or log.weekday is None:
        return None
    days = log.span * log.clock.step / DAY
    for name, labels, period in ("day", log.hour[at], 1), ("week", log.weekday[at], 7):
        means = _means(labels, assignment.arm[at])[labels]
        if days >= 2 * period and (means == assignment.arm[at]).all():
            return name
    return None


def _means(labels: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.bincount(labels, values) / np.maximum(np.bincount(labels), 1)


def _thinned(values: np.ndarray) -> np.ndarray:
    # An odd stride, so as not to fall in step with an alternating schedule.
    return values[:: len(values) // _MOST_WINDOWS | 1]
