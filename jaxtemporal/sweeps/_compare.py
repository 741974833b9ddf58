"""Several designs on one model, and a verdict."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Array, PRNGKeyArray

from .._base import as_count, format_numbers, format_table
from ..designs import (
    Bernoulli,
    Design,
    Online,
    OnlineRegenerative,
    OptimalSwitchback,
    Oracle,
    Regenerative,
    Switchback,
)
from ..estimators import (
    MLE,
    CycleAverage,
    DifferencesInQ,
    Estimator,
    HorvitzThompson,
    SampleAverage,
)
from ..markov import Model, treatment_effect
from ..optimal import OptimalDesign, optimal_design
from ..simulation import Runs, simulate
from ._scores import Scores
from ._table import format_rows

Candidates = Mapping[str, tuple[Design, Estimator]]

_MOST_STATES_SHOWN = 120
_STATES_A_LINE = 16
# A design that fails more often than this is left out of the verdict.
_MOST_FAILURES = 0.01


def usual_candidates(
    window: int = 200, burn_in: int | None = None, *, quick: bool = False
) -> Candidates:
    """Today's practice, the same designs read by the MLE, the oracle, and the other methods.

    Args:
        window: the switchback's window.
        burn_in: the steps that it drops from each; a quarter of the window by default.
        quick: leave out the other methods, which take most of the time.
    """
    window = as_count(window, "window")
    burn_in = window // 4 if burn_in is None else as_count(burn_in, "burn_in", 0, window - 1)
    coin, switchback, carryover = Bernoulli(), Switchback(window), min(burn_in, window // 4)
    candidates: dict[str, tuple[Design, Estimator]] = {
        "coin, average": (coin, SampleAverage()),
        f"switchback {window}, average": (switchback, SampleAverage()),
        f"switchback {window}, burn-in {burn_in}": (switchback, SampleAverage(burn_in)),
        "coin, MLE": (coin, MLE()),
        f"switchback {window}, MLE": (switchback, MLE()),
        "oracle, MLE": (Oracle(), MLE()),
    }
    if quick:
        return candidates
    weighted = HorvitzThompson(carryover, normalised=True)
    return candidates | {
        "online, MLE": (Online(), MLE()),
        "regenerative, average": (Regenerative(), CycleAverage()),
        "online regenerative, average": (OnlineRegenerative(), CycleAverage()),
        "coin, differences in Q": (coin, DifferencesInQ()),
        f"optimal switchback {carryover}, Hájek": (OptimalSwitchback(carryover), weighted),
    }


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """The truth, the optimal design, and the runs of each candidate. Prints as a report."""

    effect: Array
    optimal: OptimalDesign
    steps: int
    runs: dict[str, Runs]

    def table(self) -> list[dict[str, Any]]:
        """One row for each candidate and effect, ready for a data frame."""
        return self._rows(float(self.optimal.variance) / self.steps)

    def _rows(self, least: float) -> list[dict[str, Any]]:
        effects, rows = np.ravel(self.effect), []
        for name, runs in self.runs.items():
            scores = Scores.empty(len(effects)).add(runs, effects)
            rows += [
                {"design": name, "arm": arm + 1, "effect": float(effect)}
                | scores.columns((arm,), len(runs.status), least)
                for arm, effect in enumerate(effects)
            ]
        return rows

    def verdict(self) -> str:
        """Which candidate has the least error, and whether the runs can tell it from the next."""
        ranked = sorted(
            (row["relative_mse"], row["relative_mse_error"], row["design"])
            for row in self._rows(least=1)
            if row["arm"] == 1 and row["failed"] <= _MOST_FAILURES * row["replications"]
        )
        if len(ranked) < 2:
            usable = f"Only '{ranked[0][2]}'" if ranked else "No design"
            return f"{usable} gives an estimate in at least {1 - _MOST_FAILURES:.0%} of its runs."
        (least, noise, best), (next_least, next_noise, second) = ranked[:2]
        if not next_least - least > 2 * math.hypot(noise, next_noise):
            return f"'{best}' and '{second}' have the least error, and are too close to call."
        margin = f"{next_least / least:,.2f} times its MSE" if least else "more"
        return f"'{best}' has the least error. The next best, '{second}', has {margin}."

    def __repr__(self) -> str:
        rows = self.table()
        return (
            f"True effect: {format_numbers(self.effect)}\n"
            f"Least variance: V* = {self.optimal.variance:.6g} (gap {self.optimal.gap:.0e})\n\n"
            f"Optimal policy, in percent:\n{_format_policy(self.optimal)}\n\n"
            f"{rows[0]['replications']:,} runs of {self.steps:,} steps:\n"
            f"{format_table(format_rows(rows, rows))}\n\n{self.verdict()}"
        )


def compare(
    key: PRNGKeyArray,
    model: Model,
    candidates: Candidates | None = None,
    *,
    steps: int = 100_000,
    replications: int = 2000,
    progress: Callable[[int], object] | None = None,
) -> Comparison:
    """Simulate each candidate on the model, with common random numbers.

    Args:
        key: a JAX random key.
        model: the system.
        candidates: a design and an estimator for each name; `usual_candidates()` by default.
        steps: the length of each run.
        replications: the number of runs of each candidate.
        progress: as in `simulate`.
    """
    candidates = usual_candidates() if candidates is None else candidates
    pairs = candidates.values() if isinstance(candidates, Mapping) else ()
    if not (pairs and all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs)):
        raise TypeError("candidates must be a dict of the form {name: (design, estimator)}.")
    steps = as_count(steps, "steps")
    effect, optimal = treatment_effect(model), optimal_design(model)
    runs = {
        name: simulate(key, model, *pair, steps=steps, replications=replications, progress=progress)
        for name, pair in candidates.items()
    }
    return Comparison(effect, optimal, steps, runs)


def _format_policy(optimal: OptimalDesign) -> str:
    """The chance of each treatment by state, in the busiest states if there are too many."""
    policy, shares = np.asarray(optimal.probabilities), np.asarray(optimal.kappa).sum(axis=0)
    shown = np.sort(np.argsort(-shares, kind="stable")[:_MOST_STATES_SHOWN])
    rows = []
    for first in range(0, len(shown), _STATES_A_LINE):
        states = shown[first : first + _STATES_A_LINE]
        blanks = [""] * (_STATES_A_LINE - len(states))
        rows.append(["state", *map(str, states), *blanks])
        for arm in range(1, len(policy)):
            rows.append([f"arm {arm}", *(f"{100 * p:.0f}" for p in policy[arm, states]), *blanks])
    hidden = len(shares) - len(shown)
    return format_table(rows) + (f"\n(and {hidden:,} states visited less often)" if hidden else "")
