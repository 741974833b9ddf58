"""What `plan` returns, and what it exports."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta

import numpy as np

from ...inference import thresholds
from .._clock import Duration
from .._document import Cells, Document, Lead, Passage, Row, number
from .._log import Log
from ._options import (
    BY_STATE,
    SWITCHBACK,
    WITH_MLE,
    Option,
    choose,
    detectable,
    power,
    times_longer,
)

# A schedule's rows are dictionaries, and this many take about a gigabyte.
_MOST_SCHEDULED = 5_000_000


@dataclass(frozen=True, repr=False, eq=False)
class Plan(Document):
    """Each design's error at the planned duration, and a verdict. Lengths are in steps.

    Attributes:
        options: the designs compared, in the order of `table`.
        current: the one that runs today, if any.
        best: the one that the verdict names.
        effect: the long-run effect that is assumed.
        duration: the experiment's length.
        seed: fixes the schedule.
        shared: whether all units follow one schedule.
        notes: what was assumed and read, in words.

    Examples:
        >>> import polars as pl
        >>> import jaxtemporal as jt
        >>> history = pl.DataFrame({"t": range(1000), "y": np.sin(np.arange(1000) ** 2)})
        >>> plan = jt.plan(history, time="t", metric="y", effect=0.1, window=5, seed=0)
        >>> plan.best.design, plan.best.window
        ('switchback', 5)
    """

    options: list[Option]
    current: Option | None
    best: Option
    effect: float
    duration: int
    seed: int
    shared: bool
    notes: list[str]
    _states: tuple[str, ...]
    _probabilities: np.ndarray | None
    _log: Log

    @property
    def verdict(self) -> str:
        """What to run, in a sentence or two."""
        best, current, length = self.best, self.current, self._log.duration
        if best is current:
            return "Keep your switchback: no other design is clearly better."
        rival = current or choose([x for x in self.options if x.design == SWITCHBACK], None)
        gain = f"Its error is {best.rmse / rival.rmse:.0%} of "
        gain += "today's." if current else "the best plain switchback's."
        if best.design == BY_STATE:
            return f"Draw the arm by state, from the table of probabilities. {gain}"
        start = "Keep your switchback, but" if current else "Run a switchback, and"
        change = f"use windows of {length(best.window)}"
        if best.design == WITH_MLE:
            change = "" if current else f"{change}. Then "
            return f"{start} {change}analyse it with the state, by the MLE. {gain}"
        change += (
            f" with a burn-in of {length(best.burn_in)}" if best.burn_in else " with no burn-in"
        )
        return f"{start} {change}." + f" {gain}" * bool(current)

    def table(self) -> list[Row]:
        """Every design's figures, as rows that `pandas.DataFrame` and `polars.DataFrame` accept.

        Returns:
            A row for each option, with its bias, standard error and power. `detectable_effect` and
            `duration_needed` are for 80% power.

        Examples:
            >>> import polars as pl
            >>> import jaxtemporal as jt
            >>> history = pl.DataFrame({"t": range(1000), "y": np.sin(np.arange(1000) ** 2)})
            >>> plan = jt.plan(history, time="t", metric="y", effect=0.1, window=5, seed=0)
            >>> [row["window"] for row in plan.table()]
            [1, 2, 5, 10, 20]
        """
        least = detectable(self.options, self.effect)
        powers = self.power([self.effect])[:, 0]
        needed = np.ceil(self.duration * times_longer(self.options, self.effect))
        return [
            {
                "design": option.design,
                "window": option.window,
                "burn_in": option.burn_in,
                "bias": option.bias,
                "standard_error": option.error,
                "rmse": option.rmse,
                "power": float(powers[place]),
                "detectable_effect": float(least[place]),
                "duration_needed": float(needed[place]),
                "current": option is self.current,
                "best": option is self.best,
            }
            for place, option in enumerate(self.options)
        ]

    def power(self, effects: Sequence[float] | np.ndarray) -> np.ndarray:
        """The probability that each design's interval excludes zero, on the side of the effect.

        Args:
            effects: true effects.

        Returns:
            A row for each row of the table, and a column for each effect.

        Examples:
            >>> import polars as pl
            >>> import jaxtemporal as jt
            >>> history = pl.DataFrame({"t": range(1000), "y": np.sin(np.arange(1000) ** 2)})
            >>> plan = jt.plan(history, time="t", metric="y", effect=0.1, window=5, seed=0)
            >>> plan.power([0.1, 0.2])[0].round(2).tolist()
            [0.61, 0.99]
        """
        return power(self.options, self.effect, np.array(effects, float, ndmin=1))

    def schedule(
        self, *, window: Duration | None = None, start: date | str | float | None = None
    ) -> list[Row]:
        """Draw the arms: a fair coin for each window, fixed by the seed.

        Args:
            window: by default, the verdict's.
            start: by default, the day after the history, or its next step if times are numbers.

        Returns:
            A row for each window and unit, with its `unit`, `start`, `end` and `arm`.

        Raises:
            ValueError: if the verdict is to draw by state, and no window is given.

        Examples:
            >>> import polars as pl
            >>> import jaxtemporal as jt
            >>> history = pl.DataFrame({"t": range(1000), "y": np.sin(np.arange(1000) ** 2)})
            >>> plan = jt.plan(history, time="t", metric="y", effect=0.1, window=5, seed=0)
            >>> [row["arm"] for row in plan.schedule(window=250)]
            ['treatment', 'treatment', 'treatment', 'control']
        """
        log, length = self._log, self.best.window if window is None else self._log.steps(window)
        if window is None and self.best.design == BY_STATE:
            raise ValueError("The verdict is to draw by state. For a switchback, give a window.")
        if length < 1:
            raise ValueError("window must be at least one step.")
        end = log.time_of(log.span - 1)
        if start is None and isinstance(end, datetime):
            start = end.date() + timedelta(days=1)
        first = log.span if start is None else log.tick_of(str(start))
        ticks, units = range(first, first + self.duration, length), log.unit_names
        if len(ticks) * len(units) > _MOST_SCHEDULED:
            raise ValueError(
                f"A schedule is limited to {_MOST_SCHEDULED:,} rows. Lengthen the window."
            )
        names = log.arm_names or ("control", "treatment")
        arms = np.random.default_rng(self.seed).integers(2, size=(len(ticks), len(units)))
        arms = arms[:, :1].repeat(len(units), axis=1) if self.shared else arms
        try:
            times = [log.time_of(tick) for tick in (*ticks, ticks.stop)]
        except OverflowError:
            raise ValueError("The schedule would run past the year 9999.") from None
        stamps = [each.isoformat() if isinstance(each, datetime) else each for each in times]
        return [
            {"unit": unit, "start": stamps[at], "end": stamps[at + 1], "arm": names[arm]}
            for at, drawn in enumerate(arms.tolist())
            for unit, arm in zip(units, drawn, strict=True)
        ]

    def probabilities(self) -> list[Row]:
        """The optimal design by state, whose arm is to be drawn afresh at every step.

        Returns:
            A row for each state, with its `state` and `treatment_probability`.

        Raises:
            ValueError: unless the log has a state on which the MLE passes its checks.

        Examples:
            >>> import jaxtemporal as jt
            >>> columns = {"time": "time", "unit": "city", "arm": "arm", "state": "idle"}
            >>> plan = jt.plan(jt.EXAMPLE_LOG, metric="rides", seed=0, **columns)
            >>> row = plan.probabilities()[-1]
            >>> print(f"{row['state']}: {row['treatment_probability']:.1f}")
            idle = 8: 0.2
        """
        if self._probabilities is None:
            raise ValueError(
                "A table of probabilities needs a state= on which the MLE passes its checks."
            )
        pairs = zip(self._states, self._probabilities[1].tolist(), strict=True)
        return [{"state": state, "treatment_probability": treated} for state, treated in pairs]

    def details(self) -> Row:
        shared = "verdict", "effect", "duration", "seed", "notes"
        by_state = {} if self._probabilities is None else {"probabilities": self.probabilities()}
        step = {"step": self._log.duration(1)}
        return {name: getattr(self, name) for name in shared} | step | by_state

    def parts(self) -> Iterator[Passage]:
        yield Lead(self.verdict)
        planned, aim = self._log.duration(self.duration), thresholds.POWER
        yield f"Figures are for a duration of {planned}. The last two are for {aim:.0%} power."
        headings = "bias", "SE", "RMSE", "power", "detectable", "duration"
        cells = map(self._cells, self.table())
        yield Cells([("", "design", "window", "burn-in", *headings), *cells], text_columns=2)
        yield " ".join(self.notes)

    def _cells(self, row: Row) -> list[str]:
        length, needed = self._log.duration, row["duration_needed"]
        return [
            " ".join(word for word, key in (("today", "current"), ("best", "best")) if row[key]),
            row["design"],
            length(row["window"]),
            length(row["burn_in"]),
            *(number(row[name], ",.3g") for name in ("bias", "standard_error", "rmse")),
            number(row["power"], ".0%"),
            number(row["detectable_effect"], ",.3g"),
            length(needed, digits=3) if math.isfinite(needed) else "never",
        ]
