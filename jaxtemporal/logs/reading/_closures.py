"""Gaps that recur at one time of the day or week, such as nights. Each counts as one step.

A system fills by day and empties by night, so a fit without the nights would have it ever filling.
"""

import numpy as np

from .._clock import DAY, MINUTE
from .._log import starts_of
from ._rows import Rows

# A silence is no accident if this many events were expected in it: the chance is 3e-7.
TOO_QUIET = 15


def link_closures(rows: Rows, gaps: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """Link and tell the closures among `gaps`, the entries after which steps are missing.

    `rates` are the rows a step near each gap, infinite for readings, none of which may be missed.
    """
    clock, closed = rows.clock, np.zeros(len(gaps), bool)
    if not clock.dated or clock.step > DAY or len(gaps) < 2:
        return closed
    per_day = round(DAY / max(clock.step, MINUTE))
    size = DAY / per_day

    def slot(at: np.ndarray) -> np.ndarray:
        return np.rint((rows["time"][at] + rows.shift(at) - clock.start) / size).astype(np.int64)

    opens, ends = slot(gaps) + 1, slot(gaps + 1)
    spare = np.maximum(TOO_QUIET / rates * clock.step / size, size != clock.step)
    firsts = starts_of(~rows.same_unit())
    spans = np.stack([slot(firsts), slot(np.append(firsts[1:], len(rows)) - 1) + 1], axis=1)
    bounds = np.append(np.searchsorted(gaps, firsts), len(gaps))
    for unit in np.flatnonzero((np.diff(bounds) > 1) & (np.diff(spans)[:, 0] > per_day)):
        own = slice(bounds[unit], bounds[unit + 1])
        closed[own] = _recurring(opens[own], ends[own], spare[own], spans[unit], per_day)
    if closed.any():
        rows["linked"][gaps[closed]] = True
        rows.notes.append(
            f"{closed.sum():,} regular closures, such as nights, each count as one step."
        )
    return closed


def _recurring(
    opens: np.ndarray, ends: np.ndarray, spare: np.ndarray, span: np.ndarray, per_day: int
) -> np.ndarray:
    """Which of a unit's gaps miss at most `spare` of the slots in which it is usually open."""
    week, lengths = 7 * per_day, ends - opens
    shut = np.zeros(week, bool)
    for period in (per_day, week):
        short = (lengths > 0) & (lengths < period)
        long, hours_long = lengths >= period, short & (lengths >= max(4 * per_day / 24, 2))
        due = _cover(span[:1], span[1:], period) - _cover(opens[long], ends[long], period)
        times = _cover(opens[short], ends[short], period)
        # Brief gaps coincide by chance, so they must recur more often.
        recurs = (times >= 4) | (_cover(opens[hours_long], ends[hours_long], period) >= 2)
        shut |= np.tile(recurs & (3 * times > 2 * due), week // period)
    running = np.concatenate([[0], np.cumsum(np.tile(shut, 2))])
    inside = running[opens % week + np.clip(lengths, 0, week)] - running[opens % week]
    missed, candidate = lengths - inside, (inside > 0) & (lengths < week)
    # In a log kept in UTC, a change of the clocks moves the closures by an hour.
    _, kind, alike = np.unique(lengths * candidate, return_inverse=True, return_counts=True)
    usual = (alike[kind] >= max(0.15 * candidate.sum(), 2)) & (missed < inside)
    return candidate & ((missed <= spare) | (usual & (missed <= per_day / 24)))


def _cover(opens: np.ndarray, ends: np.ndarray, period: int) -> np.ndarray:
    """How often the ranges from `opens` up to `ends` hold each slot of a period."""
    change = np.bincount(opens % period, minlength=period)
    change -= np.bincount(ends % period, minlength=period)
    return np.cumsum(change) + (ends // period - opens // period).sum()
