"""Logs with any number of rows a step: summing them, and telling a quiet step from an outage."""

from dataclasses import replace

import numpy as np

from .._clock import DAY, WEEK
from .._log import starts_of
from ._closures import TOO_QUIET, link_closures
from ._grid import Dial, Grid, changes_in, fit_grid
from ._order import GIVE_ZONE, clock_may_repeat
from ._readings import sample_gaps
from ._rows import Rows, spread

MAX_STEPS = 50_000_000
MIXED = -2
NEIGHBOURS = 10


def sum_events(rows: Rows, step: int) -> None:
    """Replace the rows by steps, each with its tick and link."""
    events, gaps = len(rows), sample_gaps(rows)
    if len(suspect := np.flatnonzero(clock_may_repeat(rows, rows["time"]))):
        rows.notes.append(
            f"If the times are local and clocks were set back near {rows.place(suspect[0])}, the "
            f"events of two hours were summed as one. {GIVE_ZONE}"
        )
    _sum(rows, _steps(rows, step))
    # Rows as regular as readings are never absent by chance.
    usual = int(np.median(gaps)) if len(gaps) > 20 else step
    regular = usual < step and step % usual == 0 and np.mean(gaps == usual) > 0.95
    if regular:
        skipped = np.append(np.diff(rows.shift()), 0).clip(0) if rows.clock.local else 0
        rows["partial"] = rows["events"] < (step - skipped) // usual
    if "arm" in rows and (mixed := rows["arm"] == MIXED).mean() > 0.2:
        raise ValueError(
            f"{mixed.mean():.0%} of the steps of {rows.clock.describe(step)} hold several arms, "
            f"first at {rows.place(mixed.argmax())}. Shorten step= so that it divides the window, "
            "or give unit= if arms ran side by side in different places."
        )
    rows.notes.append(f"{events:,} rows were summed into steps of {rows.clock.describe(step)}.")
    silent = (np.diff(rows["tick"]) - 1) * rows.same_unit()
    rows["linked"] = np.append((silent == 0) & rows.same_unit(), False)
    at = np.flatnonzero(silent)
    rates = np.full(len(at), np.inf) if regular else _rates(rows, at)
    expected = rates * silent[at]
    # A silence that might be chance on one night is not if it comes every night.
    odd, closed = expected > TOO_QUIET / 4, np.zeros(len(at), bool)
    closed[odd] = link_closures(rows, at[odd], rates[odd])
    outage = ~closed & (expected > TOO_QUIET)
    rows.report("moves across an outage", outage.sum())
    quiet = at[~closed & ~outage]
    if len(quiet):
        _insert_empty_steps(rows, quiet, silent[quiet])


def _steps(rows: Rows, step: int) -> Grid:
    """Steps start on the round local hour, day or Monday, unless the arms switch at other times."""
    local = "offset" in rows and step % DAY == 0
    first = rows["time"].argmin(0, keepdims=True)
    monday = 4 * DAY if rows.clock.dated and step % WEEK == 0 else 0
    grid = Grid(Dial(False, local), step, np.zeros(1, np.int64) + monday)
    if not local:
        grid = grid._replace(phases=grid.phases - rows.shift(first))
    if "arm" in rows:
        switches = changes_in(rows, rows["arm"])
        before, after = (grid.elapsed(rows, at) // step for at in switches)
        if (before == after).any() and (fitted := fit_grid(rows, switches, step)):
            return fitted if len(fitted.phases) == 1 else grid
    return grid


def _sum(rows: Rows, grid: Grid) -> None:
    """Leave one entry for each step that has events."""
    tick = grid.elapsed(rows)
    tick //= grid.length
    starts = starts_of((tick[1:] != tick[:-1]) | ~rows.same_unit())
    counts, tick = np.diff(starts, append=len(rows)), tick[starts]
    into_step = grid.elapsed(rows, starts) % grid.length
    for key, values in rows.columns.items():
        if key == "arm":
            low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
            rows[key] = np.where((low == high) | (low < 0), low, MIXED)
        elif key[0] in ("metric", "covariate"):
            with np.errstate(invalid="ignore"):
                total = np.add.reduceat(values, starts)
            rows[key] = total if key[0] == "metric" else total / counts
        else:
            rows[key] = values[starts]
    rows["time"], rows["tick"] = rows["time"] - into_step, tick - tick.min()
    rows["events"] = counts.astype(np.int32)
    start = int(rows["time"].min())
    rows.clock = replace(rows.clock, start=start, step=grid.length, local=grid.dial.local)


def _rates(rows: Rows, at: np.ndarray) -> np.ndarray:
    """Events a step on the quieter side of each silence, since rates vary through the day."""
    firsts = starts_of(~rows.same_unit())
    unit = np.searchsorted(firsts, at, side="right") - 1
    first, last = firsts[unit], np.append(firsts[1:], len(rows))[unit] - 1
    running, tick = np.concatenate([[0], np.cumsum(rows["events"])]), rows["tick"]
    sides = (
        (np.maximum(at - NEIGHBOURS, first), at),
        (at + 1, np.minimum(at + 1 + NEIGHBOURS, last)),
    )
    # One event fewer, since each side begins with one by its choice.
    before, after = (
        (running[high + 1] - running[low] - 1) / (tick[high] - tick[low] + 1) for low, high in sides
    )
    return np.minimum(before, after)


def _insert_empty_steps(rows: Rows, after: np.ndarray, lengths: np.ndarray) -> None:
    """They have metrics of zero, no arm as yet, and all else from the step before."""
    added, step = int(lengths.sum()), rows.clock.step
    if len(rows) + added > MAX_STEPS:
        raise ValueError(
            f"Steps of {rows.clock.describe(step)} would number {len(rows) + added:,}, and the "
            f"limit is {MAX_STEPS:,}. Lengthen step=."
        )
    copies = np.ones(len(rows), np.int64)
    copies[after] += lengths
    rows["linked"][after] = True
    starts = np.cumsum(copies) - copies
    for key, values in rows.columns.items():
        rows[key] = np.repeat(values, copies)
    later = np.arange(len(rows)) - spread(starts, starts, len(rows))
    rows["tick"] += later
    rows["time"] += later * step
    rows["empty"] = empty = later > 0
    for values in (rows["events"], *rows.named("metric").values()):
        values[empty] = 0
    if "arm" in rows:
        rows["arm"][empty] = -1
    rows.notes.append(f"{added:,} steps have no events. Those kept have metrics of zero.")
