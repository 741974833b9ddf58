"""Whether a log bears out what the estimates assume.

A check is a record: a statistic, its threshold, the claim that it bears on, and a remedy. The
headline, the report and the JSON read nothing else. To add one, write a function that returns a
`Check`, list it in `diagnose`, and put its threshold in `inference/_thresholds.py`.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from ...inference import LARGE_SAMPLE, thresholds
from ...markov import Model
from ...optimal import occupancy
from .._log import Log
from ._assignment import Assignment, Balance
from ._chains import Chains, Moves
from ._levels import Levels, Metric, series_of

# The Markov check works through a log in pieces of this length, to bound its memory.
_MOVES_AT_ONCE = 2**18
_PASTS = "outcomes", "arms"
_FINER_STATES = "More bins or state columns may mend that."


class Claim(enum.Enum):
    """What a check bears on."""

    FIT = "the fitted chains describe the system"
    IDENTIFICATION = "the log shows each arm's long run"
    NO_CONFOUNDING = "the difference in means compares like with like"
    NO_CARRYOVER = "the difference in means is the long-run effect"

    @property
    def of_mle(self) -> bool:
        """Whether the MLE rests on this claim. Otherwise the difference in means does."""
        return self in (Claim.FIT, Claim.IDENTIFICATION)


class Check(NamedTuple):
    """One diagnostic of a log.

    Attributes:
        name: as the manual lists it.
        statistic: what was measured. NaN fails.
        threshold: the most that passes, or the least if `at_least`.
        finding: the statistic in words, as a clause.
        bears_on: the claim that a failure puts in doubt.
        remedy: a sentence on what to do about a failure, if there is any advice to give.

    Examples:
        >>> Check("drift", statistic=5.2, threshold=4, finding="the metric drifts").passed
        False
    """

    name: str
    statistic: float
    threshold: float
    finding: str
    bears_on: Claim = Claim.FIT
    remedy: str = ""
    at_least: bool = False

    @property
    def passed(self) -> bool:
        """Whether the statistic is within its threshold."""
        excess = self.statistic - self.threshold
        return bool(excess >= 0 if self.at_least else excess <= 0)


class Diagnosis(NamedTuple):
    """The checks on a metric's estimates, and the figures behind them."""

    checks: list[Check]
    visits: Float[np.ndarray, "A S"]
    fitted_shares: Float[np.ndarray, " S"]
    observed_shares: Float[np.ndarray, " S"]
    permuted: Float[np.ndarray, "methods permutations 2 treatments"]


def diagnose(
    log: Log, assignment: Assignment, metric: Metric, chains: Chains, burn_in: int
) -> Diagnosis:
    """Run every check, and fit the permutations."""
    (by_mle, *_), fits = chains.estimate()
    moves, fitted, series = chains.moves, fits[0], series_of(log, metric)
    swayed, late = Balance(log, assignment, metric).by_state(moves.states.numbers)
    mixing, visits = _mixing_time(fitted.transitions), moves.by_state(chains.visits)
    shares = moves.by_state(_fitted_shares(fitted.transitions, chains.visits), weighted=True)
    observed = np.bincount(moves.states.numbers) / len(log)
    potentials = [moves.by_state(each.potential) for each in fits]
    checks = [
        _assignment(swayed),
        _carryover(log, mixing, burn_in),
        _timing(late),
        _overlap(log, moves.by_state(fitted.stationary, weighted=True), visits),
        _length(mixing, visits),
        _markov(moves, assignment.arm[moves.linked], series, potentials),
        _state_shares(shares, observed),
        _bins(by_mle, Chains(moves.coarser, assignment, series) if moves.coarser else None),
    ]
    return Diagnosis(checks, visits, shares, observed, chains.permuted_z_scores())


def _assignment(z_score: float) -> Check:
    limit = thresholds.MOST_IMBALANCE_Z
    finding = f"the arm {'depends on' if z_score > limit else 'ignores'} the state"
    return Check("assignment", z_score, limit, finding, Claim.NO_CONFOUNDING)


def _timing(z_score: float) -> Check:
    finding = "nothing suggests that the state is logged after the arm has acted"
    if z_score > thresholds.MOST_IMBALANCE_Z:
        finding = "the state seems to be logged after the arm has acted, so shift it one step later"
    return Check("timing", z_score, thresholds.MOST_IMBALANCE_Z, finding)


def _carryover(log: Log, mixing: float, burn_in: int) -> Check:
    assert log.age is not None and log.window_length is not None
    steps = np.bincount(log.age)[burn_in:]
    unsettled = steps @ np.exp(-(burn_in + np.arange(len(steps))) / mixing) / steps.sum()
    finding = (
        f"the mixing time is {log.duration(max(round(mixing), 1))} and a window lasts "
        f"{log.duration(log.window_length)}: {unsettled:.0%} unsettled"
    )
    return Check("carryover", unsettled, thresholds.MOST_UNSETTLED, finding, Claim.NO_CARRYOVER)


def _overlap(log: Log, stationary: np.ndarray, visits: np.ndarray) -> Check:
    fewest, most = map(float, LARGE_SAMPLE)
    thin = np.nan_to_num(LARGE_SAMPLE.thin_share(stationary, visits), nan=1)
    finding = (
        f"arm {log.arm_names[thin.argmax()]!r} alone would spend {thin.max():.0%} of its time "
        f"where it has under {fewest:g} visits"
    )
    return Check("overlap", thin.max(), most, finding, Claim.IDENTIFICATION)


def _length(mixing: float, visits: np.ndarray) -> Check:
    times, fewest = visits.sum(axis=1).min() / mixing, thresholds.FEWEST_MIXING_TIMES
    finding = f"each arm ran for at least {times:,.0f} mixing times, and needs {fewest}"
    return Check("length", times, fewest, finding, at_least=True)


def _mixing_time(transitions: Float[np.ndarray, "systems A S S"]) -> float:
    """The steps in which the slowest arm forgets its start by a factor of e, cycles aside."""
    gaps = np.sort(abs(1 - np.linalg.eigvals(transitions)), axis=-1)[..., 1]
    return float(1 / max(gaps.min(), 1e-12))


def _markov(
    moves: Moves, arm: np.ndarray, series: Sequence[np.ndarray], potentials: Sequence[np.ndarray]
) -> Check:
    """Whether the log remembers more than its state, given each series and its arms' potentials g.

    If not, R + g(X′) less its mean for the state and arm is a martingale difference. Its products
    with anything from the past then sum to a normal variable, whose variance is their sum of
    squares.
    """
    z_scores = np.zeros((len(_PASTS), len(thresholds.MARKOV_SPANS)))
    for values, potential in zip(series, potentials, strict=True):
        arrays = arm, moves.state, moves.next_state, values[moves.linked]
        pieces = (np.array_split(each, len(arm) // _MOVES_AT_ONCE + 1) for each in arrays)
        sums, squares = np.sum([_products(potential, *x) for x in zip(*pieces, strict=True)], 0)
        z_scores = np.maximum(z_scores, abs(sums) / np.sqrt(squares + np.finfo(float).tiny))
    finding = (
        f"beyond the state, past {_PASTS[z_scores.max(axis=1).argmax()]} predict outcomes with "
        f"z = {z_scores.max():.1f}, and the limit is {thresholds.MOST_MARKOV_Z}"
    )
    return Check("Markov", z_scores.max(), thresholds.MOST_MARKOV_Z, finding, remedy=_FINER_STATES)


def _products(
    potential: np.ndarray, arm: np.ndarray, state: np.ndarray, after: np.ndarray, reward: np.ndarray
) -> Float[np.ndarray, "2 pasts spans"]:
    """The sums of the Markov check's products, and of their squares."""
    cell = state * np.intp(len(potential)) + arm
    visits = np.maximum(np.bincount(cell), 1)
    totals = np.zeros((2, len(_PASTS), len(thresholds.MARKOV_SPANS)))

    def centred(values: np.ndarray) -> np.ndarray:
        return values - (np.bincount(cell, values) / visits)[cell]

    outcomes = reward - reward[0] + potential[arm, after]
    innovations = centred(outcomes)
    if innovations.std() <= 1e-9 * outcomes.std():
        return totals  # Only rounding is left to predict.
    # A sum is near normal only if the log holds many stretches of the span's length.
    spans = [each for each in thresholds.MARKOV_SPANS if 50 * (each - 1) < len(cell)]
    for row, past in enumerate((innovations, arm)):
        running = np.append(0.0, np.cumsum(past[:-1]))
        for column, span in enumerate(spans):
            recent = np.append(running[:span], running[span:] - running[:-span])
            terms = centred(recent) * innovations
            totals[:, row, column] = terms.sum(), terms @ terms
    return totals


def _state_shares(fitted: np.ndarray, observed: np.ndarray) -> Check:
    apart = np.nan_to_num(abs(fitted - observed).sum() / 2, nan=1)
    finding = f"the fitted and observed shares of time in each state differ by {apart:.1%}"
    return Check("state shares", apart, thresholds.MOST_SHARES_APART, finding)


def _fitted_shares(transitions: np.ndarray, visits: np.ndarray) -> Float[np.ndarray, "systems S"]:
    """Where the fit would spend its time, with the arms as often as they ran in each state."""

    def shares(chains: np.ndarray, odds: np.ndarray) -> np.ndarray:
        try:
            with jax.enable_x64():
                kappa = occupancy(Model(chains, 0 * odds), odds / odds.sum(axis=0))
            return np.asarray(kappa).sum(axis=0)
        except ValueError:  # The chain has several closed classes, so no single long run.
            return np.full(len(odds.T), np.nan)

    # The small term gives a state that was never visited even odds.
    return np.array(list(map(shares, transitions, visits + 1e-9)))


def _bins(levels: Levels, coarser: Chains | None) -> Check:
    """Binning biases the MLE, by no more than halving the bins moves it."""
    if coarser is None:
        return Check("bins", 0, 0, "every value is a state of its own")
    change = coarser.estimate()[0][0].effects.minus(levels.effects)
    allowed = np.maximum(levels.effects.errors, thresholds.MOST_BINNING_Z * change.errors)
    worst = np.nan_to_num(abs(change.values) - allowed, nan=np.inf).argmax()
    finding = f"halving the bins moves the MLE by {change.values[worst]:.3g}"
    finding += f", and the limit is {allowed[worst]:.3g}"
    if np.isnan(change.values[worst]):
        finding = "there is no MLE to compare between bins"
    return Check("bins", abs(change.values[worst]), allowed[worst], finding, remedy=_FINER_STATES)
