"""Whether a log bears out what the estimates assume."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from ...markov import Model
from ...optimal import occupancy
from .._log import Log
from ._chains import Chains
from ._levels import Levels

_FEWEST_VISITS, _MOST_THIN = 10, 0.05
_FEWEST_MIXINGS = 20
_MOST_UNSETTLED = 0.05
_MOST_SHARES_APART = 0.05


class Check(NamedTuple):
    """One diagnostic, and what it found, in words."""

    name: str
    passed: bool
    finding: str


def check_overlap(log: Log, stationary: np.ndarray, visits: np.ndarray) -> Check:
    thin = np.nan_to_num(np.where(visits < _FEWEST_VISITS, stationary, 0).sum(axis=1), nan=1)
    arm = thin.argmax()
    finding = (
        f"arm {log.arm_names[arm]!r} alone would spend {thin[arm]:.0%} of its time where it has "
        f"under {_FEWEST_VISITS} visits"
    )
    return Check("overlap", bool(thin[arm] <= _MOST_THIN), finding)


def mixing_time(transitions: Float[np.ndarray, "systems A S S"]) -> float:
    """The steps in which the slowest arm forgets its start by a factor of e, cycles aside."""
    gaps = np.sort(abs(1 - np.linalg.eigvals(transitions)), axis=-1)[..., 1]
    return float(1 / max(gaps.min(), 1e-12))


def check_length(mixing: float, visits: np.ndarray) -> Check:
    times = visits.sum(axis=1).min() / mixing
    finding = f"each arm ran for at least {times:,.0f} mixing times, and needs {_FEWEST_MIXINGS}"
    return Check("length", bool(times >= _FEWEST_MIXINGS), finding)


def check_carryover(log: Log, mixing: float, burn_in: int) -> Check:
    assert log.age is not None and log.window_length is not None
    steps = np.bincount(log.age)[burn_in:]
    unsettled = steps @ np.exp(-(burn_in + np.arange(len(steps))) / mixing) / steps.sum()
    finding = (
        f"the mixing time is {log.duration(max(round(mixing), 1))} and a window lasts "
        f"{log.duration(log.window_length)}: {unsettled:.0%} unsettled"
    )
    return Check("carryover", bool(unsettled <= _MOST_UNSETTLED), finding)


def fitted_shares(transitions: np.ndarray, visits: np.ndarray) -> Float[np.ndarray, "systems S"]:
    """Where the fit would spend its time, with the arms as often as they ran in each state."""

    def shares(chains: np.ndarray, odds: np.ndarray) -> np.ndarray:
        try:
            with jax.enable_x64():
                kappa = occupancy(Model(chains, 0 * odds), odds / odds.sum(axis=0))
            return np.asarray(kappa).sum(axis=0)
        except ValueError:  # The chain can be trapped in several ways.
            return np.full(len(odds.T), np.nan)

    return np.array(list(map(shares, transitions, visits + 1e-9)))


def check_shares(fitted: np.ndarray, observed: np.ndarray) -> Check:
    apart = np.nan_to_num(abs(fitted - observed).sum() / 2, nan=1)
    finding = f"the fitted and observed shares of time in each state differ by {apart:.1%}"
    return Check("state shares", bool(apart <= _MOST_SHARES_APART), finding)


def check_bins(levels: Levels, coarser: Chains | None) -> Check:
    """Binning biases the MLE, by no more than halving the bins moves it."""
    if coarser is None:
        return Check("bins", True, "every value is a state of its own")
    change = coarser.estimate()[0][0].effects.minus(levels.effects)
    allowed = np.maximum(levels.effects.errors, 3 * change.errors)
    worst = np.nan_to_num(abs(change.values) - allowed, nan=np.inf).argmax()
    finding = f"halving the bins moves the MLE by {change.values[worst]:.3g}"
    finding += f", and the limit is {allowed[worst]:.3g}"
    if np.isnan(change.values[worst]):
        finding = "there is no MLE to compare between bins"
    return Check("bins", bool((abs(change.values) <= allowed).all()), finding)
