"""The parsed columns while they are sorted, thinned and summed, and the account of what went."""

from dataclasses import dataclass, field

import numpy as np

from .._clock import MINUTE, Clock

# A column's role (time, offset, unit, arm, metric, ...), and its name if several share that role.
Key = str | tuple[str, str]


@dataclass
class Rows:
    """Changed in place, a column at a time, so that a large log is never held twice."""

    columns: dict[Key, np.ndarray]
    clock: Clock
    unit_names: tuple[str, ...]
    dropped: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self["unit"])

    def __getitem__(self, key: Key) -> np.ndarray:
        return self.columns[key]

    def __setitem__(self, key: Key, values: np.ndarray) -> None:
        self.columns[key] = values

    def __contains__(self, key: Key) -> bool:
        return key in self.columns

    def named(self, role: str) -> dict[str, np.ndarray]:
        pairs = self.columns.items()
        return {key[1]: values for key, values in pairs if key[0] == role}

    def take(self, selection: np.ndarray) -> None:
        for key in self.columns:
            self[key] = self[key][selection]

    def report(self, reason: str, count: int | np.integer) -> None:
        if count:
            self.dropped[reason] = self.dropped.get(reason, 0) + int(count)

    def drop(self, reason: str, unwanted: np.ndarray) -> None:
        """Once there are links, none is left to span a dropped entry."""
        if not unwanted.any():
            return
        if unwanted.all():
            raise ValueError(f"Nothing is left of the log after dropping the {reason}.")
        self.report(reason, np.count_nonzero(unwanted))
        if "linked" in self:
            self["linked"][:-1] &= ~unwanted[1:]
        self.take(~unwanted)

    def same_unit(self) -> np.ndarray:
        """For each entry but the last, whether the next is of its unit."""
        return self["unit"][1:] == self["unit"][:-1]

    def shift(self, at: np.ndarray | slice = slice(None)) -> np.ndarray | int:
        """What turns these entries' times into local ones."""
        return self["offset"][at].astype(np.int64) * MINUTE if "offset" in self else 0

    def place(self, row: int) -> str:
        """A row's time and unit, in words."""
        unit = f" in {self.unit_names[self['unit'][row]]!r}" if len(self.unit_names) > 1 else ""
        return f"{self.clock.moment(int(self['time'][row]))}{unit}"


def missing(values: np.ndarray) -> np.ndarray:
    return ~np.isfinite(values) if values.dtype.kind == "f" else values < 0


def spread(values: np.ndarray, starts: np.ndarray, total: int) -> np.ndarray:
    """One value a run, repeated for each of its entries."""
    return np.repeat(values, np.diff(starts, append=total))
