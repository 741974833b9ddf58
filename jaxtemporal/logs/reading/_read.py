"""The stages of reading, in order: parse, sort, make steps, find windows, drop what is missing."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from .._clock import Duration, parse_duration
from .._log import Log, Names, as_names
from ._columns import add_covariate, add_state, drop_unplaced, read_rows
from ._events import sum_events
from ._finish import finish
from ._labels import read_arms, read_labels
from ._order import drop_duplicates, sort
from ._readings import are_readings, infer_step, place_readings
from ._rows import Rows
from ._table import Table
from ._windows import place_windows


def read_log(
    source: Any,
    *,
    time: str,
    arm: str | None = None,
    metrics: Sequence[str],
    state: Names = None,
    covariates: Names = None,
    unit: str | None = None,
    step: Duration | None = None,
    window: Duration | None = None,
    control: object = None,
) -> Log:
    """Read a pandas or Polars frame, or a CSV or Parquet file, as one entry a step.

    Without `step` each row is a reading; with it, rows may be events to sum. `window` is a
    duration or a column of labels, and by default is read from the arm's switches. Without `arm`
    the log is a history. docs/reading-logs.md has the rules.

    >>> table = pl.DataFrame({"t": [0, 1, 2, 3, 5], "arm": list("AABBA"), "y": [3, 1, 4, 1, 5]})
    >>> log = read_log(table, time="t", arm="arm", metrics=["y"], window=2)
    >>> log.window.tolist(), log.linked.tolist(), log.dropped
    ([0, 0, 1, 1, 2], [True, True, True, False, False], {'moves across an outage': 1})
    """
    metrics, state, covariates = map(as_names, (metrics, state, covariates))
    names = [name for name in (time, arm, unit, *metrics, *state, *covariates) if name is not None]
    try:
        table = Table(source, [*names, window] if isinstance(window, str) else names)
        _check_names(table, names, time, arm, state)
        label = _window_column(table, window)
        rows = read_rows(table, time, unit, metrics)
        arm_names: tuple[str, ...] = ()
        if arm is not None:
            rows["arm"], arm_names = read_arms(table.column(arm), control)
        if label is not None:
            rows["label"], window = read_labels(table.column(label)).codes, None
        labels = {name: add_state(rows, table.column(name)) for name in state}
        for name in covariates:
            add_covariate(rows, table.column(name))
    except (pl.exceptions.PolarsError, PermissionError) as error:
        cause = str(error).strip().splitlines()[0]
        raise ValueError(
            f"The log cannot be read ({cause}). A file must be whole, and Parquet or CSV in UTF-8."
        ) from error
    drop_unplaced(rows)
    sort(rows)
    _make_steps(rows, step)
    window_length = place_windows(rows, None if window is None else _length(rows, window))
    state_labels = {name: own for name, own in labels.items() if own is not None}
    return finish(rows, arm_names, state_labels, window_length)


def _check_names(
    table: Table, names: list[str], time: str, arm: str | None, state: list[str]
) -> None:
    """Before any column is parsed, so that a misspelt name is refused at once."""
    for name in names:
        table.place(name)
    for name in state:
        for role, other in (("time", time), ("arm", arm)):
            if other is not None and table.place(name) == table.place(other):
                raise ValueError(
                    f"{name!r} is the {role}, so it cannot be the state too. The state is what "
                    "one step leaves to the next, such as a queue's length."
                )


def _window_column(table: Table, window: Duration | None) -> str | None:
    if not isinstance(window, str):
        return None
    if table.matches(window):
        return window
    try:
        parse_duration(window)
    except ValueError:
        raise ValueError(
            f"window={window!r} is neither a duration, such as '30min', nor a column. "
            f"{table.suggestion(window)}"
        ) from None
    return None


def _make_steps(rows: Rows, step: Duration | None) -> None:
    if step is None:
        advice = "Give step= to sum events into steps, or unit= if they are of different places."
        drop_duplicates(rows, advice)
        return place_readings(rows, infer_step(rows))
    if rows.clock.dated and isinstance(parse_duration(step), float):
        raise ValueError(f"step={step!r} needs a unit of time, as in '{step}min'.")
    if not (length := rows.clock.length(step)):
        raise ValueError(f"step={step!r} is out of range. Give a length of time above zero.")
    if not are_readings(rows, length):
        return sum_events(rows, length)
    drop_duplicates(rows, "The log has one row a step elsewhere, so remove the wrong one.")
    return place_readings(rows, length)


def _length(rows: Rows, window: Duration) -> int:
    length = rows.clock.length(window)
    if not rows.clock.whole_steps(length):
        raise ValueError(f"window={window!r} is out of range. It must hold at least one step.")
    return length
