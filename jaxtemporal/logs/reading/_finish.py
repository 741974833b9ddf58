"""From placed steps to a `Log`: the calendar, and dropping the steps that lack a value."""

import numpy as np

from .._clock import HOUR
from .._log import UNKNOWN_ARM, Log, renumber, starts_of
from ._events import MIXED
from ._rows import Rows, missing, spread


def finish(
    rows: Rows,
    arm_names: tuple[str, ...],
    state_labels: dict[str, tuple[str, ...]],
    window_length: int | None,
) -> Log:
    _add_calendar(rows)
    _drop_incomplete(rows)
    return Log(
        tick=rows["tick"],
        linked=rows["linked"],
        unit_names=_occurring(rows, "unit", rows.unit_names),
        unit=rows["unit"],
        arm_names=_occurring_arms(rows, arm_names),
        arm=rows.columns.get("arm"),
        window=rows.columns.get("window"),
        age=rows.columns.get("age"),
        hour=rows.columns.get("hour"),
        weekday=rows.columns.get("weekday"),
        events=rows.columns.get("events"),
        metrics=rows.named("metric"),
        state=rows.named("state"),
        state_labels=state_labels,
        covariates=rows.named("covariate"),
        window_length=window_length,
        dropped=rows.dropped,
        notes=tuple(rows.notes),
        clock=rows.clock,
    )


def _add_calendar(rows: Rows) -> None:
    time = rows.columns.pop("time")
    if rows.clock.jittered and rows.clock.step <= HOUR:
        time = rows.clock.start + rows["tick"] * rows.clock.step  # 07:59:42 is 08:00's reading
    if rows.clock.dated:
        hours = np.empty(len(time), np.int32)
        local = time + rows.shift() if "offset" in rows else time
        np.floor_divide(local, HOUR, out=hours, casting="unsafe")
        hours += 3 * 24  # 1970 began on a Thursday
        hours -= hours // 168 * 168
        of_week = hours.astype(np.uint8)
        weekday = of_week // 24
        rows["hour"], rows["weekday"] = (
            (of_week - 24 * weekday).view(np.int8),
            weekday.view(np.int8),
        )


def _drop_incomplete(rows: Rows) -> None:
    steps = len(rows)
    if "partial" in rows:
        rows.drop("steps with some of their rows missing", rows["partial"])
    if "arm" in rows and rows["arm"].min() < 0:
        rows.drop("steps that mix arms", rows["arm"] == MIXED)
        if "empty" in rows:
            rows.drop(UNKNOWN_ARM, rows["empty"] & (rows["arm"] < 0))
        rows.drop("steps with no arm", rows["arm"] < 0)
    if "label" in rows:
        rows.drop("steps with no window", rows["label"] < 0)
    for key in rows.columns:
        if isinstance(key, tuple):
            rows.drop(f"steps with no value of {key[1]!r}", missing(rows[key]))
    if len(rows) < steps and "window" in rows:
        starts = starts_of(np.diff(rows["window"]) != 0)
        rows["window"] = spread(np.arange(len(starts), dtype=np.int32), starts, len(rows))


def _occurring(rows: Rows, key: str, names: tuple[str, ...]) -> tuple[str, ...]:
    """Forget the labels whose every row was dropped."""
    if not rows.dropped:
        return names
    occurring, rows[key] = renumber(rows[key])
    return tuple(names[code] for code in occurring)


def _occurring_arms(rows: Rows, names: tuple[str, ...]) -> tuple[str, ...]:
    kept = _occurring(rows, "arm", names) if names else ()
    if kept[:1] != names[:1]:
        raise ValueError(f"Every step of the control, {names[0]!r}, was dropped: {rows.dropped}.")
    return kept
