"""Durations as users write them, and the clock that counts a log's steps."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from numbers import Real

import numpy as np

Duration = str | timedelta | np.timedelta64 | float

# Lengths of time are whole microseconds.
SECOND = 1_000_000
MINUTE, HOUR, DAY, WEEK = 60 * SECOND, 3_600 * SECOND, 86_400 * SECOND, 604_800 * SECOND
SPELLINGS = {
    WEEK: "w wk wks week weeks",
    DAY: "d day days",
    HOUR: "h hr hrs hour hours",
    MINUTE: "m min mins minute minutes",
    SECOND: "s sec secs second seconds",
    1_000: "ms millisecond milliseconds",
    1: "us microsecond microseconds",
}


def parse_duration(duration: Duration) -> int | float:
    """Whole microseconds (an int) for a length of time, and a float for a bare number."""
    if isinstance(duration, np.timedelta64):
        return int(duration.astype("timedelta64[us]").astype(np.int64))
    if isinstance(duration, timedelta):
        return duration // timedelta(microseconds=1)
    text = str(duration).strip().lower()
    number = r"(\d+\.?\d*|\.\d+)"
    if isinstance(duration, Real | str) and re.fullmatch(rf"-?{number}(e[+-]?\d+)?", text):
        return float(text)
    sizes = {word: size for size, words in SPELLINGS.items() for word in words.split()}
    term = rf"\s*{number}\s*({'|'.join(sizes)})(?![a-z])\s*"
    if re.fullmatch(f"(?:{term})+", text):
        return round(sum(float(count) * sizes[word] for count, word in re.findall(term, text)))
    raise ValueError(f"{duration!r} is not a duration. Write it like '30s', '5min', '6h' or '1d'.")


@dataclass(frozen=True)
class Clock:
    """Times as integers: microseconds since 1970, or a numeric column multiplied by `scale`.

    Attributes:
        start: the time of tick 0.
        step: the length of a step.
        scale: the integers in one unit of a numeric time column. None for date-times.
        zone: the time zone, if the log gave one or an offset from UTC.
        jittered: whether readings come a little early or late, so that `step` is an average.
        local: whether steps follow the local clock, as days of 23 or 25 hours do.
    """

    start: int = 0
    step: int = 1
    scale: int | None = None
    zone: tzinfo | None = None
    jittered: bool = False
    local: bool = False

    @property
    def dated(self) -> bool:
        return self.scale is None

    def length(self, duration: Duration) -> int:
        """A duration in this clock's integers. With date-times a bare number counts steps."""
        amount = parse_duration(duration)
        length = amount * (self.scale or self.step) if isinstance(amount, float) else amount
        if not 0 <= length < 2**62:
            raise ValueError(f"A duration cannot be negative or endless, but got {duration!r}.")
        if isinstance(amount, float):
            return round(length)
        if not self.dated:
            raise ValueError(
                f"The time column holds numbers, so {duration!r} has no meaning. Give a number in "
                "that column's units, or convert the column to date-times."
            )
        return amount

    def whole_steps(self, length: int) -> int:
        """The steps in a length. It must be a whole number of them, unless the log is jittered."""
        count = round(length / self.step)
        if length != count * self.step and not (self.jittered and count):
            nearest = self.describe(max(count, 1) * self.step)
            raise ValueError(
                f"{self.describe(length)} is not a whole number of steps of "
                f"{self.describe(self.step)}. Use {nearest}, for example."
            )
        return count

    def moment(self, time: int) -> datetime | float:
        """One of this clock's integers as the date-time or number that it stands for."""
        if self.scale is not None:
            return time // self.scale if time % self.scale == 0 else time / self.scale
        moment = datetime(1970, 1, 1) + timedelta(microseconds=int(time))
        return moment.replace(tzinfo=UTC).astimezone(self.zone) if self.zone else moment

    def describe(self, length: float, digits: int | None = None) -> str:
        """A length as text, such as '90min', to `digits` significant digits if they are given."""
        if self.scale is not None or not length:
            return _round_to_text(length / (self.scale or 1), digits or 12)
        sizes = {"d": DAY, "h": HOUR, "min": MINUTE, "s": SECOND, "ms": 1_000, "us": 1}
        fitting = [(word, length / size) for word, size in sizes.items() if length >= size]
        whole = [(word, count) for word, count in fitting[:2] if count % 1 == 0 and not digits]
        word, count = (whole or [pair for pair in fitting if pair[1] > 2] or [("us", length)])[0]
        return _round_to_text(count, digits or (12 if whole else 4)) + word


def _round_to_text(value: float, digits: int) -> str:
    return f"{float(f'{value:.{digits}g}'):.12g}"
