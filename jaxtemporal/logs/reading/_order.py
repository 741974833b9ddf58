"""Sorting rows, and what it means when two have the same time."""

from datetime import date, timedelta

import numpy as np

from .._clock import DAY, HOUR
from ._rows import Rows, missing

GIVE_ZONE = "Give the times a zone or an offset, or export them in UTC."


def sort(rows: Rows) -> None:
    """By unit and then time. Rows with equal times keep their order."""
    if _in_order(rows):
        return
    _sort_by_unit(rows)
    if not _in_order(rows):
        _refuse_clock_set_back(rows)
        rows.take(np.argsort(rows["time"], kind="stable"))
        _sort_by_unit(rows)


def _in_order(rows: Rows) -> bool:
    unit, time = rows["unit"], rows["time"]
    if (unit[1:] < unit[:-1]).any():
        return False
    return not ((time[1:] < time[:-1]) & rows.same_unit()).any()


def _sort_by_unit(rows: Rows) -> None:
    if len(rows.unit_names) > 1:
        # NumPy sorts integers of 16 bits or fewer in linear time.
        unit = rows["unit"].astype(np.min_scalar_type(len(rows.unit_names)))
        rows.take(np.argsort(unit, kind="stable"))


def repeats(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """The rows whose time and unit are those of the row before, and which of them differ."""
    later = np.flatnonzero((rows["time"][1:] == rows["time"][:-1]) & rows.same_unit()) + 1
    differs = np.zeros(len(later), bool)
    for key, values in rows.columns.items():
        if key not in ("time", "offset", "unit"):
            own, before = values[later], values[later - 1]
            differs |= (own != before) & ~(missing(own) & missing(before))
    return later, differs


def drop_duplicates(rows: Rows, advice: str) -> None:
    later, differs = repeats(rows)
    if differs.any():
        row = int(later[differs][0])
        if clock_may_repeat(rows, rows["time"][later[differs]]).all():
            advice = f"Local clocks may have been set back then. {GIVE_ZONE}"
        raise ValueError(
            f"Conflicting duplicates: two rows at {rows.place(row)} differ in "
            f"{_difference(rows, row)} (conflicts in all: {differs.sum():,}). {advice}"
        )
    unwanted = np.zeros(len(rows), bool)
    unwanted[later] = True
    rows.drop("duplicate rows", unwanted)


def _difference(rows: Rows, row: int) -> str:
    for key, values in rows.columns.items():
        before, own = pair = values[row - 1 : row + 1]
        if key != "offset" and before != own and not missing(pair).all():
            name = f"their {key}" if isinstance(key, str) else repr(key[1])
            return f"{name}, {before:.12g} against {own:.12g}" if pair.dtype == float else name
    raise AssertionError


def clock_may_repeat(rows: Rows, time: np.ndarray) -> np.ndarray:
    """Which times have no zone and lie in a night when many countries set their clocks back."""
    suspect = np.zeros(len(time), bool)
    if rows.clock.dated and rows.clock.zone is None and len(time):
        first, last = (
            date(1970, 1, 1) + timedelta(int(t // DAY)) for t in (time.min(), time.max())
        )
        for year in range(first.year, last.year + 1):
            # The Sundays on or after these days, in Europe, North America and Australasia.
            for earliest in (date(year, 10, 25), date(year, 11, 1), date(year, 4, 1)):
                sunday = earliest + timedelta(6 - earliest.weekday())
                if first <= sunday <= last:
                    midnight = (sunday - date(1970, 1, 1)).days * DAY
                    suspect |= (time >= midnight + HOUR) & (time < midnight + 4 * HOUR)
    return suspect


def _refuse_clock_set_back(rows: Rows) -> None:
    """Sorting would shuffle together the two passes of a log that is otherwise in order."""
    time = rows["time"]
    back = np.flatnonzero((time[1:] < time[:-1]) & rows.same_unit())
    if clock_may_repeat(rows, time[back]).all() and (time[back] - time[back + 1] <= HOUR).all():
        raise ValueError(
            f"The times run backwards after {rows.place(int(back[0]))}, as when a clock is set "
            f"back, so an hour occurs twice. {GIVE_ZONE}"
        )
