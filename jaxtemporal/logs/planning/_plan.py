"""Which design to run next, and for how long."""

import math
from numbers import Real

import jax
import numpy as np

from ..._base import MOST_STEPS, as_seed
from ...designs import Markov, Oracle, Switchback
from ...inference import thresholds
from ...markov import treatment_effect
from .._bins import Bins
from .._clock import DAY, HOUR, MINUTE, SECOND, Duration
from .._document import Source, describe_log, number
from .._log import Log, Names, as_names
from ..analysis import Metric, Ratio, columns_of
from ._evidence import Evidence, with_treatment
from ._options import Forecast, Horizon, Option, choose, with_mle
from ._result import Plan

# Round lengths for a window: for a log with dates, and in steps for one without.
_LENGTHS = [
    *(count * size for size in (SECOND, MINUTE) for count in (1, 2, 5, 10, 15, 30)),
    *(count * HOUR for count in (1, 2, 3, 6, 12)),
    *(count * DAY for count in (1, 2, 7, 14)),
]
_COUNTS = [digit * 10**power for power in range(5) for digit in (1, 2, 5)]


def plan(
    history: Source,
    *,
    time: str,
    metric: Metric,
    seed: int,
    effect: float | None = None,
    carryover: float | None = None,
    duration: Duration | None = None,
    window: Duration | None = None,
    burn_in: Duration = 0,
    state: Names = None,
    unit: str | None = None,
    step: Duration | None = None,
    bins: Bins = None,
    fixed_effects: Names = None,
    covariates: Names = None,
    shared: bool | None = None,
    arm: str | None = None,
    control: object = None,
) -> Plan:
    """Compare switchbacks of each window and burn-in with the best design by state.

    A history cannot show what a treatment will do, so that is an input. The arguments not listed
    are those of `analyze`.

    Args:
        history: a log with no experiment in it, or a pilot with two arms.
        seed: fixes the exported schedule.
        effect: the long-run change in the metric that is assumed. A pilot with a state has its own.
        carryover: the share of it, from 0 to 1, that comes by way of the state. It goes with
            `effect`, and is 0 if there is no state.
        duration: the experiment's length. By default, the history's.
        window: with `burn_in`, the switchback that you run today. A pilot has its own.
        shared: whether all units follow one schedule. By default, only if a pilot's do.
        arm: a pilot's column of arms.

    Returns:
        Each design's bias, noise and power, a verdict, and the means to export a schedule.

    Raises:
        ValueError: if the assumptions are missing or cannot hold, or the log is too short.

    Examples:
        >>> import polars as pl
        >>> history = pl.DataFrame({"t": range(1000), "y": np.sin(np.arange(1000) ** 2)})
        >>> plan(history, time="t", metric="y", effect=0.1, window=5, seed=0).verdict
        'Keep your switchback: no other design is clearly better.'
    """
    from ..reading import read_log

    if not isinstance(metric, str | Ratio):
        raise ValueError(f"A plan is for one metric, a column or a Ratio, not {metric!r}.")
    _check_assumptions(effect, carryover, bool(as_names(state)), arm is not None)
    log = read_log(
        history,
        time=time,
        arm=arm,
        metrics=columns_of(metric),
        state=state,
        covariates=covariates,
        unit=unit,
        step=step,
        window=window,
        control=control,
    )
    if arm is not None and len(log.arm_names) != 2:
        raise ValueError(f"A pilot must have two arms, and this has {len(log.arm_names)}.")
    ticks = log.span if duration is None else log.steps(duration)
    horizon = Horizon(round(len(log) * ticks / log.span), ticks / log.span)
    source, model, table = f"{carryover or 0:.0%} of it by way of the state", None, None
    with jax.enable_x64():
        evidence = Evidence.of(log, metric, bins, fixed_effects, shared, seed := as_seed(seed))
        noise, fitted, states, objection = evidence
        if effect is None:
            if objection or fitted is None:
                raise ValueError(f"{objection}. Give effect= and carryover= in place of the fit.")
            model, source = fitted, "as the pilot's fit has it"
            effect, carryover = float(treatment_effect(model)), 1
        elif fitted is not None:
            model = with_treatment(fitted, effect, carryover or 0)
        pilot_window = None if arm is None else log.window_length
        forecast = Forecast(noise, horizon, model if carryover else None, fitted, pilot_window)
        options, current = _switchbacks(log, forecast, log.steps(burn_in))
        notes = [f"This assumes an effect of {number(effect)} on {metric}, {source}."]
        if objection:
            notes.append(f"{objection}. So designs that need the MLE are left out.")
        elif model is not None:
            table = np.asarray(Oracle().init(model, min(horizon.steps, MOST_STEPS)))
            held = (current or choose(options, None)).window
            options += with_mle(model, Switchback(held), held, horizon)
            options += with_mle(model, Markov(table), 1, horizon)
    notes += ["All units follow one schedule."] * noise.shared + describe_log(log)
    best = choose(options, current)
    return Plan(
        options, current, best, effect, ticks, seed, noise.shared, notes, states, table, log
    )


def _check_assumptions(effect: object, carryover: object, stateful: bool, pilot: bool) -> None:
    if effect is None:
        if not (pilot and stateful) or carryover is not None:
            raise ValueError(
                "Give effect=, the change in the metric to plan for. Only a pilot with arm= and "
                "state= can do without, and then takes no carryover=."
            )
    elif not (isinstance(effect, Real) and math.isfinite(effect) and effect):
        raise ValueError(f"effect must be a number other than 0, not {effect!r}.")
    elif stateful and not (isinstance(carryover, Real) and 0 <= float(carryover) <= 1):
        raise ValueError(
            "Give carryover=, the share of the effect that comes by way of the state: 0 if the "
            "treatment only changes each step's metric, and 1 if it only changes the state."
        )
    elif not stateful and carryover:
        raise ValueError("Carryover passes through the state, so give state= as well.")


def _switchbacks(log: Log, forecast: Forecast, burn_in: int) -> tuple[list[Option], Option | None]:
    """All the switchbacks whose noise the log can measure, and which of them runs today."""
    shorter, today = log.span * min(forecast.horizon.histories, 1), log.window_length
    schedules = 1 if forecast.noise.shared else len(log.unit_names)
    fewest = thresholds.FEWEST_MEASURED_WINDOWS
    longest = min(shorter * schedules / fewest, shorter)
    if longest < 1 or 4 * longest < (today or 0):
        raise ValueError(
            "Too few windows: the history and the duration must each hold "
            f"{fewest} steps and {fewest // 4} of today's windows."
        )
    if burn_in and burn_in >= (today or 0):
        raise ValueError("burn_in must be shorter than today's window, which window= gives.")
    options: list[Option] = []
    for window in sorted({*_round_windows(log, longest), today or 1}):
        # With no carryover, a burn-in only loses data.
        worth_trying = [window // 4, window // 2] * (forecast.assumed is not None)
        burn_ins = sorted({0, *worth_trying, burn_in * (window == today)})
        options += forecast.switchbacks(window, burn_ins)
    current = (each for each in options if (each.window, each.burn_in) == (today, burn_in))
    return options, next(current, None)


def _round_windows(log: Log, longest: float) -> list[int]:
    """Windows, in steps, that someone might really choose."""
    step = log.clock.step
    lengths = [length // step for length in _LENGTHS if log.clock.dated and length % step == 0]
    return [each for each in sorted({1, *(lengths or _COUNTS)}) if each <= longest]
