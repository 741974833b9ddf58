"""The user's names for states and arms, and their numbers."""

import math
from collections.abc import Iterable, Set
from typing import Any

from .._base import as_count

_MOST_LABELS = 100_000
_MOST_SHOWN = 6


class Labels:
    """A count, which stands for 0 to count − 1, or a list of labels that JSON can hold."""

    def __init__(self, given: Any, kind: str, least: int) -> None:
        self.kind = kind
        if isinstance(given, str | bytes | Set):
            raise ValueError(f"{kind}s must be a count or an ordered list, not {given!r}.")
        if not isinstance(given, Iterable) or getattr(given, "ndim", 1) == 0:
            given = range(as_count(given, f"{kind}s", least, _MOST_LABELS))
        self.names = tuple(map(self._plain, given))
        as_count(len(self.names), f"The number of {kind}s", least, _MOST_LABELS)
        self._numbers = {name: number for number, name in enumerate(self.names)}
        for number, name in enumerate(self.names):
            if self._numbers[name] != number:
                raise ValueError(f"The {kind} {name!r} is listed twice.")

    def __len__(self) -> int:
        return len(self.names)

    def __str__(self) -> str:
        shown = list(map(repr, self.names))
        if len(shown) > _MOST_SHOWN:
            shown[_MOST_SHOWN - 2 : -1] = ["..."]
        return ", ".join(shown)

    def number(self, label: Any) -> int:
        """The label's place in the list."""
        try:
            return self._numbers[label if type(label) in (int, str) else self._plain(label)]
        except (KeyError, ValueError):
            raise ValueError(
                f"{label!r} is not one of this experiment's {self.kind}s, which are {self}."
            ) from None

    def _plain(self, label: Any) -> Any:
        """The label as it will come back from a file."""
        if hasattr(label, "tolist"):
            label = label.tolist()
        if isinstance(label, tuple | list):
            return tuple(map(self._plain, label))
        if isinstance(label, str | int) or (isinstance(label, float) and math.isfinite(label)):
            return label
        raise ValueError(
            f"Label each {self.kind} with text, a finite number or a tuple of them, not {label!r}."
        )
