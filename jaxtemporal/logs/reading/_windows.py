"""The windows in which the arm is held: given by length or by label, or read from the switches."""

import math

import numpy as np

from .._clock import MINUTE
from .._log import starts_of
from ._grid import Dial, Grid, Switches, best_phase, changes_in, fit_grid
from ._rows import Rows, spread


def place_windows(rows: Rows, length: int | None) -> int | None:
    """Give each entry its window and age, and each empty step its arm. Returns a window's steps."""
    if "arm" not in rows and "label" not in rows and length is None:
        return None
    nowhere = np.zeros(0, np.intp)
    switches = changes_in(rows, rows["arm"]) if "arm" in rows else Switches(nowhere, nowhere)
    grid, changes = None, ~rows.same_unit()
    if "label" in rows:
        changes[changes_in(rows, rows["label"]).after - 1] = True
        _refuse_switch_inside(rows, switches, changes)
    elif length is not None:
        grid = fit_grid(rows, switches, length) or _refuse_length(rows, switches, length)
    elif (grid := _infer_grid(rows, switches)) is None:
        changes[switches.after - 1] = True
        rows.notes.append(
            "The log shows no even schedule of switches, so each run of one arm is taken as a "
            "window. Give window= if it was drawn more often."
        )
    if grid and grid.length == rows.clock.step:
        changes[:] = True
    elif grid:
        number = grid.elapsed(rows)
        number //= grid.length
        changes |= number[1:] != number[:-1]
        del number
    starts = starts_of(changes)
    rows["window"] = spread(np.arange(len(starts), dtype=np.int32), starts, len(rows))
    rows["age"] = _ages(rows, starts, grid)
    if "empty" in rows and "arm" in rows:
        _give_arms_to_empty_steps(rows, starts, grid)
    if grid:
        return max(round(grid.length / rows.clock.step), 1)
    return round(float(np.median(np.diff(starts, append=len(rows)))))


def _infer_grid(rows: Rows, switches: Switches) -> Grid | None:
    """The longest windows that hold every switch, if the arm may have been drawn for each."""
    step, tick = rows.clock.step, rows["tick"]
    before, after = (at[:20_000] for at in switches)
    spacings = np.zeros(0, np.int64)
    # A switch during an outage has no exact time, and serves only if the others are too few.
    for some in (after[tick[after] - tick[before] == 1], after):
        if len(spacings) < 3:
            spacings = np.append(spacings, np.diff(tick[some])[np.diff(rows["unit"][some]) == 0])
    distinct, counts = np.unique(spacings, return_counts=True)
    common = distinct[np.argsort(-counts, kind="stable")[:8]].tolist()
    lengths = {divisor * step for spacing in common for divisor in _divisors(spacing)}
    if rows.clock.jittered and rows.clock.dated:
        # A logger that sleeps between readings has an odd step, but its windows are round.
        rounded = {round(length / (5 * MINUTE)) * 5 * MINUTE for length in lengths}
        lengths |= {length for length in rounded if length > 2 * step}
    for length in sorted(lengths, reverse=True):
        if grid := fit_grid(rows, switches, length):
            runs = np.diff(grid.elapsed(rows, after) // grid.length)
            runs = runs[np.diff(rows["unit"][after]) == 0]
            # Half of the runs of any coin, however unfair, last for one toss.
            brief = np.mean(runs == 1)
            return grid if brief > max(0.4 - 1.5 / math.sqrt(len(runs)), 0) else None
    return None


def _divisors(number: int) -> list[int]:
    small = np.arange(1, math.isqrt(number) + 1)
    small = small[number % small == 0]
    return [*small.tolist(), *(number // small).tolist()]


def _ages(rows: Rows, starts: np.ndarray, grid: Grid | None) -> np.ndarray:
    """A closure is one step, whereas steps go on through an outage and before the log starts."""
    linked, tick = rows["linked"], rows["tick"]
    advance = np.ones(len(rows), np.int32)
    breaks = np.flatnonzero(~linked[:-1])
    advance[breaks + 1] = tick[breaks + 1] - tick[breaks]
    advance[starts] = 0
    # Only differences within a window are used, so it does no harm if this wraps around.
    age = np.cumsum(advance, out=advance)
    opened = age[starts]
    if grid:
        late = ~linked[starts - 1]
        opened[late] -= grid.elapsed(rows, starts[late]) % grid.length // rows.clock.step
    age -= spread(opened, starts, len(rows))
    return age


def _give_arms_to_empty_steps(rows: Rows, starts: np.ndarray, grid: Grid | None) -> None:
    arm, window, sure = rows["arm"], rows["window"], rows["empty"]
    if grid is None:
        # Without a grid, a window may have ended at any time after its last event.
        places = np.arange(len(rows))
        sure = sure & (places < np.maximum.reduceat(np.where(arm >= 0, places, 0), starts)[window])
    arm[sure] = np.maximum.reduceat(arm, starts)[window[sure]]


def _refuse_switch_inside(rows: Rows, switches: Switches, changes: np.ndarray) -> None:
    number = np.concatenate([[0], np.cumsum(changes, dtype=np.int32)])
    inside = (number[switches.before] == number[switches.after]) & (
        rows["label"][switches.after] >= 0
    )
    if inside.any():
        raise ValueError(
            f"The arm changes at {rows.place(switches.after[inside][0])}, inside a labelled "
            "window. Check the labels, or leave window= out to have it read from the log."
        )


def _refuse_length(rows: Rows, switches: Switches, length: int) -> Grid:
    before, after = (Dial(True, False).read(rows, at) for at in switches)
    phase = best_phase(before, after, length)
    first = switches.after[((before - phase) // length == (after - phase) // length).argmax()]
    found = _infer_grid(rows, switches)
    seen = f" Its switches fit windows of {rows.clock.describe(found.length)}." if found else ""
    raise ValueError(
        f"The arm changes at {rows.place(first)}, inside a window of {rows.clock.describe(length)}."
        f"{seen} Correct window=, or leave it out to have it read from the log."
    )
