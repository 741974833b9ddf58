"""Logs with one row a step: the step's length, each row's tick, and the links."""

from dataclasses import replace

import numpy as np

from .._clock import DAY, HOUR, MINUTE, SECOND
from .._log import starts_of
from ._closures import link_closures
from ._order import repeats
from ._rows import Rows, spread

SAMPLE = 100_000
# The share of gaps that must be about one step. Events at random times reach 0.4.
EVEN = 0.6


def sample_gaps(rows: Rows) -> np.ndarray:
    """Times from a row to the next of its unit, where they are not zero."""
    time, unit = rows["time"], rows["unit"]
    at = np.arange(min(len(rows) - 1, SAMPLE))
    if len(rows) - 1 > SAMPLE:
        # Stretches from all over the log, since a stride could fall in step with the closures.
        at = at + at // 1_000 * ((len(rows) - 1 - SAMPLE) // (SAMPLE // 1_000))
    gaps = time[at + 1] - time[at]
    return gaps[(gaps > 0) & (unit[at + 1] == unit[at])]


def _near(gaps: np.ndarray, step: float) -> np.ndarray:
    return gaps[(gaps > 0.5 * step) & (gaps < 1.5 * step)]


def infer_step(rows: Rows) -> int:
    gaps = sample_gaps(rows)
    if not len(gaps):
        raise ValueError("No unit has rows at two different times. Check time= and unit=.")
    shortest = int(gaps.min())
    if np.mean(gaps == shortest) >= 0.25 and not (gaps % shortest).any():
        return shortest
    near = _near(gaps, np.quantile(gaps, 0.4, method="lower"))
    near = _near(gaps, near.mean())
    if len(near) < EVEN * len(gaps):
        raise ValueError(
            "The rows are not evenly spaced in time. If they are events, give step= to sum them "
            "into steps; if they come from several places, give unit=."
        )
    mean = float(near.mean())
    doubt = max(0.005 * mean, min(3 * near.std() / np.sqrt(len(near)), 0.1 * mean))
    dated = (DAY, HOUR, 5 * MINUTE, MINUTE, 5 * SECOND) if rows.clock.dated else ()
    sizes = (*dated, *(10**power for power in range(6 if dated else 18, -1, -1)))
    rounded = (round(mean / size) * size for size in sizes)
    return next((step for step in rounded if abs(step - mean) <= doubt), round(mean))


def are_readings(rows: Rows, step: int) -> bool:
    """Whether a log plainly has one row a step, but for duplicates."""
    gaps = sample_gaps(rows)
    if not len(gaps):
        return False
    usual = float(np.median(gaps))
    if usual > 1.5 * step and len(gaps) > 10 and np.mean(abs(gaps - usual) < 0.1 * usual) > 0.8:
        raise ValueError(
            f"The rows are {rows.clock.describe(usual)} apart, so most steps of "
            f"{rows.clock.describe(step)} would be empty. Lengthen step=, or leave it out."
        )
    near = _near(gaps, step)
    if len(near) < EVEN * len(gaps) or np.mean(gaps <= step / 2) > 0.05:
        return False
    if abs(near.mean() - step) > 0.1 * step:
        return False
    later, differs = repeats(rows)
    # Copies of rows that differ from one another are no events, however many there are.
    varied = any(len(np.unique(values[:SAMPLE])) > 2 for values in rows.named("metric").values())
    return len(later) < 0.1 * len(rows) or (varied and not differs.any())


def place_readings(rows: Rows, step: int) -> None:
    """Give each row its tick and link, and the clock its start and step."""
    time, same_unit = rows["time"], rows.same_unit()
    start = int(time.min())
    elapsed = time - start
    local = False
    if "offset" in rows and step > HOUR and (elapsed % step).any():
        wall = elapsed + rows.shift() - rows.shift(time.argmin(0, keepdims=True))
        if local := not (wall % step).any():
            elapsed = wall
    tick = elapsed // step
    elapsed -= tick * step
    jittered = bool(elapsed.any())
    if jittered:
        del tick, elapsed
        start, tick = _nearest_ticks(rows, start, step)
        adjacent, gap = np.diff(tick) <= 1, np.diff(time)
        # After a reading that came early, the next may be long in coming and still be on time.
        linked = (gap <= 1.5 * step) | (adjacent & (gap < 1.9 * step))
    else:
        linked = np.subtract(tick[1:], tick[:-1], out=elapsed[1:]) == 1
    rows.clock = replace(rows.clock, start=start, step=step, jittered=jittered, local=local)
    rows["tick"], rows["linked"] = tick, np.append(linked & same_unit, False)
    gaps = np.flatnonzero(same_unit & ~linked)
    closed = link_closures(rows, gaps, np.full(len(gaps), np.inf))
    rows.report("moves across an outage", np.count_nonzero(~closed))


def _nearest_ticks(rows: Rows, start: int, step: int) -> tuple[int, np.ndarray]:
    """Round about each unit's own mean phase, so that no unit straddles two ticks."""
    same_unit = rows.same_unit()
    firsts = starts_of(~same_unit)
    place = np.subtract(rows["time"], start, out=np.empty(len(rows)))
    place /= step
    angle = np.mod(place, 1, out=np.empty(len(rows), np.float32))
    angle *= 2 * np.pi
    pulls = np.add.reduceat(np.cos(angle), firsts) + 1j * np.add.reduceat(np.sin(angle), firsts)
    shared = float(np.angle(pulls.sum())) / (2 * np.pi)
    own = np.angle(pulls * np.exp(-2j * np.pi * shared)) / (2 * np.pi)
    del angle
    place -= spread((shared + own).astype(np.float32), firsts, len(rows))
    tick = np.rint(place, out=place).astype(np.int64)
    del place
    # Of two readings on one tick, one moves to an empty tick beside it, if there is one.
    for forwards in (True, False):
        tied = np.flatnonzero((tick[1:] == tick[:-1]) & same_unit)
        room = np.concatenate([[True], (np.diff(tick) > 1) | ~same_unit, [True]])
        if forwards:
            tick[tied[room[tied + 2]] + 1] += 1
        else:
            tick[tied[room[tied]]] -= 1
    start += round((shared + int(tick.min())) * step)
    # A schedule that is within jitter of the round hour or minute is taken to be on it.
    beyond = (start + step // 2) % step - step // 2
    tick -= tick.min()
    return start - beyond * (abs(beyond) < 0.1 * step), tick
