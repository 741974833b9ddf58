"""Each metric's estimates, and the checks on them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from .._bins import Bins, States, bin_states
from .._log import Log
from . import _checks
from ._assignment import Assignment
from ._balance import Balance, locked_cycle
from ._chains import METHODS, Chains, Fitted
from ._checks import Check
from ._headline import STRATIFIED, USUAL, choose
from ._interval import Interval
from ._levels import Levels, Metric, levels_of, series_of
from ._memory import check_markov
from ._moves import Moves
from ._usual import Adjustments, Regression


class Diagnosis(NamedTuple):
    """The checks on a metric's Markov estimates, and the figures behind them."""

    checks: list[Check]
    visits: Float[np.ndarray, "A S"]
    fitted_shares: Float[np.ndarray, " S"]
    observed_shares: Float[np.ndarray, " S"]
    by_chance: Float[np.ndarray, "methods swaps 2 treatments"]


class Finding(NamedTuple):
    """`headline` is a method, or None if the effect is not identified."""

    intervals: dict[str, Interval]
    headline: str | None
    reason: str
    diagnosis: Diagnosis | None


class Analyst:
    """What does not depend on the arms, so that many schedules can share it."""

    def __init__(self, log: Log, bins: Bins, adjustments: Adjustments) -> None:
        if bins is not None and not log.state:
            raise ValueError("bins needs a state column. Give state=, or leave bins out.")
        self.adjustments, self.states, self._coarser = adjustments, None, None
        if log.state:
            self.states = states = bin_states(log, bins)
            self.moves = Moves(states, log.linked)
            if _merges_values(log, states):
                fewer = bin_states(log, max(len(states.labels) // 2, 1))
                self._coarser = Moves(fewer, log.linked, self.moves.size)

    def find(
        self, log: Log, assignment: Assignment, metrics: dict[Metric, Diagnosis | None]
    ) -> Iterator[Finding]:
        """A finding for each metric. One that comes with a diagnosis is not diagnosed again."""
        usual = _regress(log, assignment, self.adjustments, list(metrics))
        for (metric, diagnosis), interval in zip(metrics.items(), usual, strict=True):
            intervals, (burn_in, controlled) = {USUAL: interval}, self.adjustments
            if strata := Balance(log, assignment, metric).confounders(controlled):
                adjustments = Adjustments(burn_in, controlled + strata)
                (intervals[STRATIFIED],) = _regress(log, assignment, adjustments, [metric])
            if self.states is not None:
                chains = Chains(self.moves, assignment, series_of(log, metric))
                levels, fits = chains.estimate()
                if diagnosis is None:
                    diagnosis = self._diagnose(log, assignment, metric, chains, levels[0], fits)
                found = map(Interval.by_swaps, levels, diagnosis.by_chance)
                intervals |= dict(zip(METHODS, found, strict=True))
            checks = diagnosis.checks if diagnosis else []
            headline = choose(intervals, checks, strata, locked_cycle(log, assignment))
            yield Finding(intervals, *headline, diagnosis)

    def _diagnose(
        self,
        log: Log,
        assignment: Assignment,
        metric: Metric,
        chains: Chains,
        by_mle: Levels,
        fits: list[Fitted],
    ) -> Diagnosis:
        assert self.states is not None
        moves = self.moves
        visits, fitted, series = chains.visits, fits[0], series_of(log, metric)
        drawn, timing = Balance(log, assignment, metric).check_state(self.states.numbers)
        mixing = _checks.mixing_time(fitted.transitions)
        shares = moves.by_state(_checks.fitted_shares(fitted.transitions, visits), weighted=True)
        stationary = moves.by_state(fitted.stationary, weighted=True)
        visits = moves.by_state(visits)
        observed = np.bincount(self.states.numbers) / len(log)
        coarser = Chains(self._coarser, assignment, series) if self._coarser else None
        checks = [
            drawn,
            _checks.check_carryover(log, mixing, self.adjustments.burn_in),
            timing,
            _checks.check_overlap(log, stationary, visits),
            _checks.check_length(mixing, visits),
            check_markov(moves, chains.arm, series, [moves.by_state(x.potential) for x in fits]),
            _checks.check_shares(shares, observed),
            _checks.check_bins(by_mle, coarser),
        ]
        return Diagnosis(checks, visits, shares, observed, chains.distances_by_chance())


def _regress(
    log: Log, assignment: Assignment, adjustments: Adjustments, metrics: list[Metric]
) -> list[Interval]:
    regression = Regression(log, assignment, adjustments)

    def estimate(metric: Metric) -> Interval:
        levels = levels_of(map(regression.levels, series_of(log, metric)))
        if np.isnan(levels.values).any():
            raise ValueError(f"The denominator of {str(metric)!r} sums to zero on one arm.")
        return Interval.by_student(levels, regression.clusters, regression.squared_shares)

    return list(map(estimate, metrics))


def _merges_values(log: Log, states: States) -> bool:
    for values in log.state.values():
        one_of_each = np.empty(len(states.labels), values.dtype)
        one_of_each[states.numbers] = values
        if (one_of_each[states.numbers] != values).any():
            return True
    return False
