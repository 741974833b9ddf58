"""The time column as integers, with each row's offset from UTC where it has one."""

import math
from datetime import timedelta, timezone
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from .._clock import DAY, HOUR, MINUTE, SECOND, Clock
from ._dates import days_since_1970
from ._labels import read_labels
from ._numbers import PRESENT, TEXT, holds_numbers, read_numbers
from ._table import VALUE, Column

NO_TIME = np.iinfo(np.int64).min
# Whatever is not a time of day is left in the date, where it will be refused.
DATE_AND_TIME = (
    r"(?i)^(?<date>.*?)(?:(?:T|[\s,_]+)(?<hour>[01]?\d|2[0-4]):(?<minute>[0-5]\d)"
    r"(?::(?<second>[0-5]\d(?:[.,]\d+)?))?\s*(?:(?<half>[ap])\.?m\.?)?"
    r"\s*(?<utc>Z|UTC|GMT)?\s*(?:(?<sign>[+-])(?<hours>\d\d?):?(?<minutes>\d\d)?)?)?$"
)


class Times(NamedTuple):
    time: np.ndarray  # int64, NO_TIME where missing
    offset: np.ndarray | None  # int16 minutes to add for local time
    clock: Clock


def read_times(column: Column) -> Times:
    if column.dtype in (pl.Datetime, pl.Date):
        return _from_datetimes(column.get())
    if column.dtype == pl.Duration:
        return _from_numbers(column.name, column.get(VALUE / timedelta(seconds=1)).to_numpy())
    if holds_numbers(column):
        return _from_numbers(column.name, read_numbers(column))
    start = column.frame.filter(PRESENT).head(1).select(TEXT).collect(engine="streaming").item()
    if len(start) >= 19 and start[4] == "-" and start[10] in "T ":
        fraction = "%.f" if "." in start else ""
        pattern = f"%Y-%m-%d{start[10]}%H:%M:%S{fraction}"
        iso = TEXT.str.to_datetime(pattern, time_unit="us", strict=False, cache=False)
        if column.first(iso.is_null() & PRESENT) is None:
            return _from_datetimes(column.get(iso))
    return _from_text(column)


def _from_datetimes(series: pl.Series) -> Times:
    zone = getattr(series.dtype, "time_zone", None)
    series = series.cast(pl.Datetime("us", zone))
    time = series.to_physical().fill_null(NO_TIME).to_numpy()
    if zone in (None, "UTC"):
        return Times(time, None, Clock(zone=ZoneInfo(zone) if zone else None))
    return Times(time, _offsets(time, zone), Clock(zone=ZoneInfo(zone)))


def _offsets(time: np.ndarray, zone: str) -> np.ndarray:
    """Clocks change only on the quarter hour, so one look-up serves for each."""
    quarter = time // (15 * MINUTE)
    quarter[time == NO_TIME] = quarter.max(initial=0)
    first, last = (quarter.min(), quarter.max()) if len(time) else (0, 0)
    dense = last - first < len(time)
    utc = pl.Series((np.arange(first, last + 1) if dense else quarter) * 15 * MINUTE)
    local = utc.cast(pl.Datetime("us", zone)).dt.replace_time_zone(None).to_physical()
    offsets = ((local - utc) // MINUTE).to_numpy().astype(np.int16)
    return offsets[quarter - first] if dense else offsets


def _from_numbers(name: str, values: np.ndarray) -> Times:
    present = np.isfinite(values)
    low, high = values.min(initial=np.inf, where=present), values.max(initial=0, where=present)
    if low >= 1900_01_01 and high <= 2100_12_31:
        text = pl.Series(values, nan_to_null=True).cast(pl.String)
        dates = text.str.strip_suffix(".0").str.to_date("%Y%m%d", strict=False)
        if dates.null_count() == text.null_count():
            return _from_datetimes(dates)
    largest = max(high, -low, 1)
    if largest > 4e18:
        raise ValueError(f"{name!r} holds numbers as large as {largest:.3g}. Is it the time?")
    # As many decimals as float64 holds exactly, so that 0.1 + 0.2 is 0.3.
    scale = 10 ** min(max(math.floor(math.log10(1e15 / largest)), 0), 9)
    time = np.full(len(values), NO_TIME)
    np.rint(values * scale, out=time, where=present, casting="unsafe")
    return Times(time, None, Clock(scale=scale))


def _from_text(column: Column) -> Times:
    hour, minute, hours, minutes = (
        pl.col(name).cast(pl.Int64, strict=False).fill_null(0)
        for name in ("hour", "minute", "hours", "minutes")
    )
    half = pl.col("half").str.to_lowercase()
    hour = (
        pl.when(half.is_null() | (hour > 12)).then(hour).otherwise(hour % 12 + 12 * (half == "p"))
    )
    second = pl.col("second").str.replace(",", ".").cast(pl.Float64, strict=False).fill_null(0)
    east = (60 * hours + minutes) * pl.when(pl.col("sign") == "-").then(-1).otherwise(1)
    parts = (
        column.frame.select(pl.when(PRESENT).then(TEXT).str.extract_groups(DATE_AND_TIME))
        .unnest("value")
        .select(
            value=pl.col("date").cast(pl.Categorical),
            within_day=hour * HOUR + minute * MINUTE + (second * SECOND).round().cast(pl.Int64),
            offset=pl.when(pl.coalesce("utc", "sign").is_not_null()).then(east).cast(pl.Int16),
        )
        .collect(engine="streaming")
    )
    codes, dates = read_labels(Column(column.name, parts.lazy().select(VALUE)))
    time = np.append(days_since_1970(column.name, dates), 0)[codes] * DAY
    time += parts["within_day"].to_numpy()
    offset, zone = None, None
    if zoned := parts["offset"].count():
        if zoned < np.count_nonzero(codes >= 0):
            raise ValueError(
                f"Some times in {column.name!r} have an offset from UTC and some have none. "
                "Give one to all."
            )
        offset = parts["offset"].fill_null(0).to_numpy()
        time -= offset.astype(np.int64) * MINUTE
        zone = timezone(timedelta(minutes=int(offset[time.argmax()])))
    time[codes < 0] = NO_TIME
    return Times(time, offset, Clock(zone=zone))
