"""The result of a sweep."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from .._base import format_table, html_table

# Each printed column's heading and format.
_FORMATS = {
    "model": ("model", ""),
    "design": ("design", ""),
    "estimator": ("estimator", ""),
    "steps": ("steps", ",d"),
    "arm": ("arm", "d"),
    "effect": ("effect", "#.4g"),
    "effect_error": ("±", "#.2g"),
    "bias": ("bias", "#.3g"),
    "bias_error": ("±", "#.2g"),
    "sd": ("SD", "#.3g"),
    "rmse": ("RMSE", "#.3g"),
    "relative_mse": ("n·MSE/V*", ",.2f"),
    "coverage": ("coverage", ".1%"),
    "power": ("power", ".1%"),
    "width": ("width", "#.3g"),
    "failed": ("failed", ",d"),
    "cause": ("cause", ""),
    "unbounded": ("unbounded", ",d"),
}
NAMES = "model", "design", "estimator"
_MOST_ROWS_SHOWN = 60


class Sample(NamedTuple):
    """What lies behind a row: its first estimates, and the share of all steps in each cell."""

    estimates: Float[np.ndarray, " kept"]
    occupancy: Float[np.ndarray, "A S"]


class Table(Sequence[Any]):
    """A tidy table: a sequence of dicts, which `pandas.DataFrame` and `polars.DataFrame` accept.

    `table[0]` is a row, `table["bias"]` a column, and `table.where(steps=1000)` a smaller table,
    as is `table[table["failed"] == 0]`.

    Attributes:
        samples: for each row, a `Sample` of its runs.
    """

    def __init__(self, rows: Iterable[dict[str, Any]], samples: Iterable[Sample]) -> None:
        self._rows, self.samples = list(rows), list(samples)

    @property
    def columns(self) -> list[str]:
        return list(self._rows[0]) if self._rows else []

    def where(self, **values: Any) -> "Table":
        """The rows that have these values. A list stands for any of its items."""
        chosen = np.ones(len(self), bool)
        for name, wanted in values.items():
            column, options = self._column(name), wanted if isinstance(wanted, list) else [wanted]
            if missing := [each for each in options if self._rows and each not in column]:
                known = ", ".join(map(repr, list(dict.fromkeys(column))[:12]))
                raise ValueError(f"No row has {name}={missing[0]!r}. There are {known}.")
            chosen &= np.array([each in options for each in column], bool)
        return self[chosen]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            column = self._column(index)
            return np.fromiter(column, object) if index in NAMES else np.array(column)
        if isinstance(index, slice) or np.ndim(index):
            chosen = np.arange(len(self))[index]
            return Table((self._rows[i] for i in chosen), (self.samples[i] for i in chosen))
        return self._rows[index]

    def __eq__(self, other: object) -> bool:
        # Text compares floats exactly, and lets NaN equal NaN.
        return isinstance(other, Table) and repr(self._rows) == repr(other._rows)

    def __repr__(self) -> str:
        return format_table(*self._shown()) + self._rest("\n")

    def _repr_html_(self) -> str:
        return html_table(*self._shown()) + self._rest("")

    def _shown(self) -> tuple[list[list[str]], int]:
        cells = format_rows(self._rows[:_MOST_ROWS_SHOWN], self._rows)
        return cells, sum(heading in NAMES for heading in cells[0])

    def _rest(self, separator: str) -> str:
        hidden = len(self) - _MOST_ROWS_SHOWN
        return f"{separator}(and {hidden:,} more rows)" if hidden > 0 else ""

    def _column(self, name: str) -> list[Any]:
        if self._rows and name not in self.columns:
            raise KeyError(f"There is no column {name!r}. There are {', '.join(self.columns)}.")
        return [row[name] for row in self._rows]


def format_rows(shown: list[dict[str, Any]], rows: list[dict[str, Any]]) -> list[list[str]]:
    """Headings and cells for the rows shown. Some columns appear only when they tell something."""
    names = [name for name in _FORMATS if all(name in row for row in rows[:1])]
    names = [n for n in names if n not in ("model", "arm") or len({row[n] for row in rows}) > 1]
    names = [n for n in names if n not in ("cause", "unbounded") or any(row[n] for row in rows)]
    if not any(row.get("effect_error") for row in rows):
        names = [name for name in names if not name.startswith("effect")]
    cells = ([_format_cell(row[name], _FORMATS[name][1]) for name in names] for row in shown)
    return [[_FORMATS[name][0] for name in names], *cells]


def _format_cell(value: Any, style: str) -> str:
    return "-" if isinstance(value, float) and math.isnan(value) else format(value, style)
