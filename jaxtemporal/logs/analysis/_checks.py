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
from jaxtyping import Array, Float

from ..._backend import jit_solver
from ...inference import LARGE_SAMPLE, thresholds
from ...markov import Model
from ...optimal import occupancy
from .._log import Log
from ._assignment import Assignment, imbalance
from ._chains import Chains, Fitted, Moves
from ._levels import Levels

# The Markov check works through a log in pieces of this length, to bound its memory.
_MOVES_AT_ONCE = 2**18
MARKOV, TIMING = "Markov", "timing"
_PASTS = "outcomes", "arms"
_FINER_STATES = "More bins or state columns may mend that."


class Claim(enum.Enum):
    """What a check bears on."""

    FIT = "the fitted chains describe the system"
    IDENTIFICATION = "the log shows each arm's long run"
    NO_CONFOUNDING = "the arms were drawn with no regard to the state"

    @property
    def of_mle(self) -> bool:
        """Whether the MLE rests on this claim. Otherwise the other methods do."""
        return self is not Claim.NO_CONFOUNDING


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
    """The checks on a metric's MLE, and the figures behind them."""

    checks: list[Check]
    states: tuple[str, ...]
    visits: Float[np.ndarray, "A S"]
    fitted_shares: Float[np.ndarray, " S"]
    observed_shares: Float[np.ndarray, " S"]


def check_assignment(log: Log, assignment: Assignment) -> tuple[Check, Check]:
    """Whether the arms ignore the state, and whether it is logged before they act."""
    (swayed, late), limit = imbalance(log, assignment), thresholds.MOST_IMBALANCE_Z
    finding = f"the arm {'depends on' if swayed > limit else 'ignores'} the state"
    remedy = (
        "If the state is measured after the arm has acted, shift it one step later. If the arms "
        "were drawn by coins that could not see it, say randomised=True."
    )
    timing = "nothing suggests that the state is logged after the arm has acted"
    if late > limit:
        timing = "the state seems to be logged after the arm has acted, so shift it one step later"
    by_state = Check("assignment", swayed, limit, finding, Claim.NO_CONFOUNDING, remedy)
    return by_state, Check(TIMING, late, limit, timing)


def diagnose(
    log: Log,
    assignment: Assignment,
    series: Sequence[np.ndarray],
    chains: Chains,
    by_mle: Levels,
    fits: list[Fitted],
) -> Diagnosis:
    """Run the checks on a fitted table of states."""
    moves, fitted = chains.moves, fits[0]
    mixing, visits = _mixing_time(fitted.transitions), moves.by_state(chains.visits)
    shares = moves.by_state(_fitted_shares(fitted.transitions, chains.visits), weighted=True)
    observed = np.bincount(moves.states.numbers) / len(log)
    potentials = [moves.by_state(each.potential) for each in fits]
    checks = [
        _overlap(log, moves.by_state(fitted.stationary, weighted=True), visits),
        _length(mixing, visits),
        _markov(moves, assignment.arm[moves.linked], series, potentials),
        _state_shares(shares, observed),
        _bins(by_mle, Chains(moves.coarser, assignment, series) if moves.coarser else None),
    ]
    return Diagnosis(checks, moves.states.labels, visits, shares, observed)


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
    return Check(MARKOV, z_scores.max(), thresholds.MOST_MARKOV_Z, finding, remedy=_FINER_STATES)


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
    spans = [x for x in thresholds.MARKOV_SPANS if thresholds.SPANS_TO_TEST * (x - 1) < len(cell)]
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
    # The small term gives a state that was never visited even odds.
    with jax.enable_x64():
        return np.array(list(map(_shares, transitions, visits + 1e-9)))


@jit_solver
def _shares(chains: Array, odds: Array) -> Float[Array, " S"]:
    """NaN if the chain has several closed classes, and so no single long run."""
    return occupancy(Model(chains, 0 * odds), odds / odds.sum(axis=0)[None]).sum(axis=0)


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
