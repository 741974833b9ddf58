"""What a history or a pilot shows: its noise, and a model of each arm.

The noise of a difference in means is measured on the log itself, with no model. The bias needs one.
A pilot's fit has both arms. A history's has only the control, and the treatment is made from it by
exponential tilting: P(x, y) is multiplied by exp(θ g(y)), where g is the potential, and each row is
normalised. θ is chosen to give the effect that the user assumes.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from ...markov import Model, fit, solve_poisson, treatment_effect
from .._bins import Bins
from .._log import Log, Names, starts_of
from ..analysis import Analyst, Assignment, Metric, Regression, as_one_series, with_fake_arms

# θ, in units of the potential's spread over one step. Beyond this, each state all but surely makes
# its best move.
_STRONGEST_TILT = 16


class Noise:
    """The variance of a difference in means, were a fair coin tossed for each window of the log.

    It is 4 Σ (a window's sum of residuals)² / (steps kept)². If one schedule is `shared` by the
    units, all their windows of one time are summed as one.
    """

    def __init__(self, log: Log, residuals: np.ndarray, shared: bool) -> None:
        self._tick, self._running = log.tick, np.append(0, np.cumsum(residuals))
        if log.age is not None and log.window_length:
            # Align the clock with the log's own windows.
            self._tick = log.tick + (log.age[0] - log.tick[0]) % log.window_length
        self._place = log.unit * (self._tick.max() + 1) + self._tick
        self._new_unit, self.shared = log.unit[1:] != log.unit[:-1], shared

    def variances(self, window: int, burn_ins: Sequence[int]) -> tuple[list[float], int]:
        """By burn-in, for an experiment as long as the log; and the number of its coins."""
        index = self._tick // window
        starts = starts_of((index[1:] != index[:-1]) | self._new_unit)
        ends = np.append(starts[1:], len(index))
        opened = self._place[starts] - self._tick[starts] % window
        coin = np.unique(index[starts], return_inverse=True)[1] if self.shared else None
        coins = len(starts) if coin is None else int(coin.max()) + 1

        def variance(burn_in: int) -> float:
            first = np.searchsorted(self._place, opened + burn_in) if burn_in else starts
            first = first.clip(starts, ends)
            sums, steps = self._running[ends] - self._running[first], ends - first
            if coin is not None:
                sums, steps = np.bincount(coin, sums), np.bincount(coin, steps)
            if np.count_nonzero(steps) < 2:
                return np.inf
            sums -= steps * (sums.sum() / steps.sum())
            return 4 * (sums @ sums) / float(steps.sum()) ** 2 * coins / (coins - 1)

        return [variance(each) for each in burn_ins], coins


class Evidence(NamedTuple):
    """What the log shows, by the same analysis that the experiment will get.

    Attributes:
        noise: of a difference in means, for any window.
        fitted: the two arms' chains, if the log has a state.
        states: their labels.
        objection: why the MLE cannot be trusted, or None if it can.
    """

    noise: Noise
    fitted: Model | None = None
    states: tuple[str, ...] = ()
    objection: str | None = None

    @staticmethod
    def of(
        log: Log, metric: Metric, bins: Bins, fixed_effects: Names, shared: bool | None, seed: int
    ) -> "Evidence":
        series, analyst = as_one_series(log, metric), Analyst(log, bins, 0, fixed_effects, True)
        if not np.ptp(series):
            raise ValueError(f"{str(metric)!r} never changes, so there is no noise to plan for.")
        if log.arm is None:
            trial, assignment = with_fake_arms(np.random.default_rng(seed), _by_step(log), False)
        else:
            trial, assignment = log, Assignment.of(log)
        residuals = Regression(trial, assignment, analyst.adjustments, by_window=False).fit(series)[
            1
        ]
        noise = Noise(log, residuals, assignment.shared if shared is None else shared)
        if (moves := analyst.moves) is None:
            return Evidence(noise)
        if len(moves.weights) > 1:
            raise ValueError(
                "The states fall into groups that never meet, and a plan is for one system. Leave "
                "the unit out of the state, or plan for each unit alone."
            )
        finding = analyst.find(trial, assignment, metric, randomised=True)
        # A history has one arm, whose tally serves for both.
        arm, arms = (np.zeros(len(log), np.int32), 1) if log.arm is None else (log.arm, 2)
        (padded,) = moves.tallies(*moves.totals(arm, arms, series, series**2))
        count = len(moves.states.labels)
        fitted = fit(jax.tree.map(lambda leaf: leaf[[0, -1], :count, :count], padded))
        return Evidence(noise, fitted, moves.states.labels, finding.objection)


def _by_step(log: Log) -> Log:
    """With a window for every step, so that regressing on fake arms removes no slow noise."""
    steps = np.arange(len(log), dtype=np.int32)
    return dataclasses.replace(log, window=steps, age=0 * steps, window_length=1)


def with_treatment(fitted: Model, effect: float, carryover: float) -> Model:
    """The control's chain, beside one whose long-run reward is higher by `effect`.

    The share `carryover` of it comes from moves tilted towards states of higher potential. The
    rest is added to every step's reward.
    """
    moves, rewards, noise = (
        np.asarray(each[0]) for each in (fitted.transitions, fitted.rewards, fitted.reward_variance)
    )
    wanted = effect * carryover
    potential = np.asarray(solve_poisson(moves, rewards).potential)
    lead = np.where(moves > 0, potential[None] - (moves @ potential)[:, None], 0)
    lead *= np.sign(wanted) / (np.sqrt((moves * lead**2).sum(axis=1).mean()) or 1)

    def tilted(strength: float, direct: float = 0) -> Model:
        odds = moves * np.exp(strength * (lead - lead.max(axis=1, keepdims=True)))
        treated = odds / odds.sum(axis=1, keepdims=True)
        # The tilt itself leaves each state's mean reward as it was.
        shift = direct - ((treated - moves) * rewards).sum(axis=1, keepdims=True)
        pairs = (moves, treated), (rewards, rewards + shift), (noise, noise)
        return Model(*map(np.stack, pairs))

    strength = _find_tilt(lambda each: abs(float(treatment_effect(tilted(each)))), abs(wanted))
    return tilted(strength, effect - wanted)


def _find_tilt(carried: Callable[[float], float], wanted: float) -> float:
    """The tilt that carries the wanted effect. It is doubled until it brackets the root."""
    from scipy.optimize import brentq

    if not wanted:
        return 0
    weak, strong, most = 0.0, 2.0**-10, 0.0
    while strong <= _STRONGEST_TILT:
        try:
            most = max(most, carried(strong))
        except ValueError:  # So strong a tilt splits the chain.
            break
        if most >= wanted:
            return brentq(lambda each: carried(each) - wanted, weak, strong, rtol=1e-9)
        weak, strong = strong, 2 * strong
    raise ValueError(
        f"The state can carry an effect of at most {most:.3g}, and effect × carryover is "
        f"{wanted:.3g}. Assume less, or choose a state that the metric depends on."
    )
