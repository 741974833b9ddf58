"""A table as the analysis sees it: one entry a step."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np

from ._clock import Clock, Duration

Names = str | Iterable[str] | None

UNKNOWN_ARM = "empty steps whose arm is unknown"


def as_names(names: Any) -> list[str]:
    """One name, several or none, without repeats."""
    if names is None or isinstance(names, str) or not isinstance(names, Iterable):
        return [] if names is None else [names]
    return list(dict.fromkeys(names))


def starts_of(changes: np.ndarray) -> np.ndarray:
    """Where runs start, given whether each entry differs from the next."""
    return np.flatnonzero(np.concatenate([[True], changes]))


def renumber(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The codes that occur, and each entry's place among them, in int32."""
    if codes.max() > 4 * len(codes) + 1_000:
        occurring, places = np.unique(codes, return_inverse=True)
        return occurring, places.astype(np.int32)
    occurs = np.bincount(codes) > 0
    return np.flatnonzero(occurs), (np.cumsum(occurs, dtype=np.int32) - 1)[codes]


@dataclass(frozen=True, repr=False, eq=False)
class Log:
    """One entry for each kept step, sorted by unit and then by time."""

    unit: np.ndarray  # int32, a place in `unit_names`
    tick: np.ndarray  # int64, steps of elapsed time since the log's start, for all units alike
    arm: np.ndarray | None  # int32, a place in `arm_names`; 0 is control
    metrics: dict[str, np.ndarray]  # float64
    state: dict[str, np.ndarray]  # float64, or int32 places in `state_labels`
    state_labels: dict[str, tuple[str, ...]]  # for text and boolean columns alone
    covariates: dict[str, np.ndarray]  # float64
    linked: np.ndarray  # bool: the next entry is this unit's next step
    window: np.ndarray | None  # int32, dense and rising, never shared by units
    age: np.ndarray | None  # int32, steps since the window opened
    hour: np.ndarray | None  # int8, in local time
    weekday: np.ndarray | None  # int8, Monday is 0
    arm_names: tuple[str, ...]
    unit_names: tuple[str, ...]
    window_length: int | None  # in steps; the median, where windows are of unequal lengths
    dropped: dict[str, int]
    notes: tuple[str, ...]
    clock: Clock
    events: np.ndarray | None = None  # int32, the rows summed into each step; None for readings

    def __len__(self) -> int:
        return len(self.tick)

    def __repr__(self) -> str:
        counts = f"units: {len(self.unit_names):,}, arms: {len(self.arm_names)}"
        return f"Log({len(self):,} steps of {self.duration(1)}, {counts})"

    @property
    def step(self) -> timedelta | float:
        clock = self.clock
        return clock.step / clock.scale if clock.scale else timedelta(microseconds=clock.step)

    @property
    def span(self) -> int:
        """The steps of elapsed time from the log's start to its end."""
        return int(self.tick.max()) + 1

    def steps(self, duration: Duration) -> int:
        """The steps in a duration, read as `window=` is.

        A bare number counts steps with date-times, and is in a numeric time column's own units.
        """
        return self.clock.whole_steps(self.clock.length(duration))

    def time_of(self, tick: int) -> datetime | float:
        """When a step starts, even past the log's end."""
        clock, elapsed = self.clock, int(tick) * self.clock.step
        if clock.local and isinstance(start := clock.moment(clock.start), datetime):
            return start + timedelta(microseconds=elapsed)
        return clock.moment(clock.start + elapsed)

    def tick_of(self, time: datetime | str | float) -> int:
        """The step that starts nearest to a time. One with no zone is in the log's own."""
        origin = self.time_of(0)
        if not isinstance(origin, datetime):
            return round((float(str(time)) - origin) / float(self.duration(1)))
        try:
            moment = datetime.fromisoformat(str(time))
        except ValueError:
            raise ValueError(f"Write {time!r} like 2026-03-02 or 2026-03-02T09:00.") from None
        if moment.tzinfo and not origin.tzinfo:
            raise ValueError(f"The log's times have no zone, so give {str(time)!r} without one.")
        if origin.tzinfo and not self.clock.local:
            # Python subtracts times in one zone by the wall clock.
            moment = moment.replace(tzinfo=moment.tzinfo or origin.tzinfo).astimezone(UTC)
        elif not moment.tzinfo:
            origin = origin.replace(tzinfo=None)
        return round((moment - origin) / timedelta(microseconds=self.clock.step))

    def duration(self, steps: float, digits: int | None = None) -> str:
        """A number of steps as text, such as '90min'."""
        return self.clock.describe(steps * self.clock.step, digits)


EXAMPLE_LOG = Path(__file__).with_name("example.csv")
