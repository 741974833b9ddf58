"""Several designs on one model, and a verdict."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._backend import exclusive, side_by_side
from .._base import Part, as_count, as_text, format_numbers, format_table, promised
from ..designs import (
    Bernoulli,
    Design,
    Online,
    OnlineRegenerative,
    OptimalSwitchback,
    Oracle,
    Regenerative,
    Switchback,
    adapts,
)
from ..estimators import (
    LSTD,
    MLE,
    CycleAverage,
    DifferencesInQ,
    Estimator,
    HorvitzThompson,
    SampleAverage,
    needs_only_tally,
)
from ..markov import Model, Simulator, System, check_system, model_of
from ..optimal import OptimalDesign, optimal_design
from ..simulation import Runs, simulate, true_effect
from ._scores import Row, Scores
from ._table import format_rows

# A printed policy takes at most a screenful, in lines of under 100 characters.
_MOST_STATES_SHOWN = 120
_STATES_A_LINE = 16
# Scores leave out failed runs, which flatters a design that fails more often than this.
_MOST_FAILURES = 0.01
# The states of a model whose candidates may run side by side.
_MOST_SHARED = 200


def usual_candidates(
    window: int = 200,
    burn_in: int | None = None,
    *,
    quick: bool = False,
    system: System | None = None,
) -> dict[str, tuple[Design, Estimator]]:
    """The pairs of a design and an estimator that `compare` tries by default.

    Six are quick to simulate: a coin and a switchback, each with the difference in means and with
    the MLE, the switchback with a burn-in, and the oracle. The other five are the online,
    regenerative and online regenerative designs, a coin with differences in Q, and the optimal
    switchback, which takes the burn-in as its carryover, up to a quarter of the window.

    Args:
        window: the steps in each of the switchback's windows.
        burn_in: the steps dropped from the start of each; a quarter of the window by default.
        quick: whether to give only the first six.
        system: for a `Simulator`, the coin and the switchback also come with `LSTD`, and pairs
            that need a model, or observations that it lacks, are left out.

    Returns:
        A dict from each candidate's name to its design and estimator.

    Examples:
        >>> candidates = usual_candidates(window=40, quick=True)
        >>> list(candidates)[:3]
        ['coin, average', 'switchback 40, average', 'switchback 40, burn-in 10']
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
    weighted = HorvitzThompson(carryover, normalised=True)
    slower: dict[str, tuple[Design, Estimator]] = {
        "online, MLE": (Online(), MLE()),
        "regenerative, average": (Regenerative(), CycleAverage()),
        "online regenerative, average": (OnlineRegenerative(), CycleAverage()),
        "coin, differences in Q": (coin, DifferencesInQ()),
        f"optimal switchback {carryover}, Hájek": (OptimalSwitchback(carryover), weighted),
    }
    candidates |= {} if quick else slower
    if not isinstance(system, Simulator):
        return candidates
    del candidates["oracle, MLE"]
    candidates.pop("regenerative, average", None)
    if system.observe is None:
        candidates = {name: x for name, x in candidates.items() if not needs_only_tally(x[1])}
        candidates.pop("online regenerative, average", None)
    with_lstd = {"coin, LSTD": (coin, LSTD()), f"switchback {window}, LSTD": (switchback, LSTD())}
    return candidates | with_lstd


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """The result of `compare`. It prints as a report: the optimal policy, scores and a verdict.

    Attributes:
        effect: the true effect: a scalar for two arms, else an entry for each arm after arm 0.
        optimal: the model's optimal design, whose variance V* is the benchmark for the scores. A
            simulator has None.
        steps: the length of each run.
        runs: what `simulate` gave for each candidate, by name.
        effect_error: the Monte Carlo error of a simulated `effect`.

    Examples:
        >>> import jax, jaxtemporal as jt
        >>> pairs = {"average": (Bernoulli(), SampleAverage()), "MLE": (Bernoulli(), MLE())}
        >>> result = jt.compare(jax.random.key(0), jt.models.two_state(), pairs, steps=1000)
        >>> errors = result.runs["average"].estimate - result.effect
        >>> print(errors.shape, f"{errors.mean():.1f}")
        (2000,) 3.7
    """

    effect: Float[Array, "*effects"]
    optimal: OptimalDesign | None
    steps: int
    runs: dict[str, Runs]
    effect_error: Float[Array, "*effects"] | float = 0.0

    def table(self) -> list[Row]:
        """Score the candidates.

        Returns:
            A dict for each candidate and effect, ready for a data frame. It has the candidate's
            name as `design`, the `arm`, the true `effect`, and the scores of a sweep's `Table`.

        Examples:
            >>> import jax, jaxtemporal as jt
            >>> pairs = {"average": (Bernoulli(), SampleAverage()), "MLE": (Bernoulli(), MLE())}
            >>> result = jt.compare(jax.random.key(0), jt.models.two_state(), pairs, steps=1000)
            >>> {row["design"]: round(row["rmse"], 1) for row in result.table()}
            {'average': 3.7, 'MLE': 0.2}
        """
        return self._rows(float(self.optimal.variance) / self.steps if self.optimal else math.nan)

    def _rows(self, least_mse: float) -> list[Row]:
        effects, rows = np.ravel(self.effect), []
        errors = np.broadcast_to(self.effect_error, effects.shape)
        for name, runs in self.runs.items():
            scores = Scores.empty(len(effects)).add(runs, effects)
            rows += [
                {"design": name, "arm": arm + 1, "effect": float(effect)}
                | scores.columns((arm,), len(runs.status), least_mse, errors[arm])
                for arm, effect in enumerate(effects)
            ]
        return rows

    def verdict(self) -> str:
        """Say which candidate has the least mean squared error, summed over the effects.

        The best two are too close to call unless they differ by more than twice the Monte Carlo
        standard error of that difference. A candidate that fails in over 1% of its runs is ignored.

        Returns:
            The verdict in words.

        Examples:
            >>> import jax, jaxtemporal as jt
            >>> pairs = {"average": (Bernoulli(), SampleAverage()), "MLE": (Bernoulli(), MLE())}
            >>> result = jt.compare(jax.random.key(0), jt.models.two_state(), pairs, steps=1000)
            >>> result.verdict()  # doctest: +ELLIPSIS
            "'MLE' has the least error. The next best, 'average', has ... times its MSE."
        """
        # V* may be zero, so the candidates are ranked by their plain MSE.
        ranked = sorted(
            (row["relative_mse"], row["relative_mse_error"], as_text(row["design"]))
            for row in self._rows(least_mse=1)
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
        known = f"True effect: {format_numbers(self.effect)}"
        if np.any(self.effect_error):
            known += f" (standard error {np.max(self.effect_error):.2g})"
        if (best := self.optimal) is not None:
            known += f"\nLeast variance: V* = {best.variance:.6g} (gap {best.gap:.0e})\n\n"
            known += f"Optimal policy, in percent:\n{_format_policy(best)}"
        return (
            f"{known}\n\n"
            f"{rows[0]['replications']:,} runs of {self.steps:,} steps:\n"
            f"{format_table(format_rows(rows))}\n\n{self.verdict()}"
        )


def compare(
    key: PRNGKeyArray,
    model: System,
    candidates: Mapping[str, tuple[Design, Estimator]] | None = None,
    *,
    steps: int = 100_000,
    replications: int = 2000,
    progress: Callable[[int], object] | None = None,
) -> Comparison:
    """Simulate several designs on one system, and score them against its true effect.

    All the candidates use the same key, and so the same random numbers. Unlike `sweep`, this pairs
    each design with its own estimator and keeps every run.

    Args:
        key: a JAX random key.
        model: the system. A `Simulator` has no optimal design, and its effect is simulated too.
        candidates: a design and an estimator for each name; `usual_candidates()` by default.
        steps: the length of each run.
        replications: the number of runs of each candidate.
        progress: called with the number of runs just finished.

    Returns:
        A `Comparison`, which prints as a report.

    Raises:
        SolveError: if the model's effect or its optimal design cannot be found.

    Examples:
        >>> import jax, jaxtemporal as jt
        >>> pairs = {"average": (Bernoulli(), SampleAverage()), "MLE": (Bernoulli(), MLE())}
        >>> result = jt.compare(jax.random.key(0), jt.models.two_state(), pairs, steps=1000)
        >>> print(result.verdict().partition(".")[0])
        'MLE' has the least error
    """
    check_system(model)
    candidates = usual_candidates(system=model) if candidates is None else candidates
    pairs = candidates.values() if isinstance(candidates, Mapping) else ()
    if not (pairs and all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs)):
        raise TypeError("candidates must be a dict of the form {name: (design, estimator)}.")
    steps = as_count(steps, "steps")
    replications = as_count(replications, "replications")
    truth = true_effect(key, model, steps, replications)
    optimal = optimal_design(known) if isinstance(known := model_of(model), Model) else None
    options: dict[str, Any] = {"steps": steps, "replications": replications}
    options["progress"] = exclusive(progress) if callable(progress) else progress
    jobs = [functools.partial(simulate, key, model, *pair, **options) for pair in pairs]
    # Two LAPACK calls at once could hang, and large models need their memory one at a time.
    parts = [x for pair in pairs for x in pair if not isinstance(x, Design) or adapts(x)]
    safe = isinstance(known, Model) and known.num_states <= _MOST_SHARED
    safe = safe and all(isinstance(x, Part) and promised(x, "avoids_lapack") for x in parts)
    # Of two jobs, one compiles while the other traces or runs.
    found = side_by_side(jobs, 2) if safe else [job() for job in jobs]
    runs = dict(zip(candidates, found, strict=True))
    return Comparison(truth.estimate, optimal, steps, runs, truth.standard_error)


def _format_policy(optimal: OptimalDesign) -> str:
    """The probability of each treatment by state, in the most visited states if there are many."""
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
