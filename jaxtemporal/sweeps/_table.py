"""The result of a sweep, and how rows of scores are printed."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, overload

import numpy as np
from jaxtyping import Float

from .._base import format_table, html_table
from ._scores import Row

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
# The columns that hold names, which may be any keys of a dict.
NAMES = "model", "design", "estimator"
# About a screenful.
_MOST_ROWS_SHOWN = 60


class Sample(NamedTuple):
    """The runs behind one row of a `Table`.

    Attributes:
        estimates: those of the first 2,048 runs, with NaN where a run failed.
        occupancy: the share of all the runs' steps that ran each arm in each state.
    """

    estimates: Float[np.ndarray, " kept"]
    occupancy: Float[np.ndarray, "A S"]


class Table(Sequence[Row]):
    """A sweep's scores: a sequence of dicts, as `pandas.DataFrame` and `polars.DataFrame` accept.

    `table[0]` is a row and `table["bias"]` a column. A slice, a mask or `where` gives a smaller
    table. These are the columns, and each score has its Monte Carlo standard error as `*_error`:

    - `model`, `design`, `estimator`, `steps`, `arm`: which row this is.
    - `effect`, `least_variance`: the true effect, and V*, which is NaN for a simulator.
    - `bias`, `sd`, `rmse`: the mean error, the estimates' spread, and the root mean squared error.
    - `relative_mse`: n·MSE / V*, summed over the effects.
    - `coverage`, `power`: how often the 95% interval held the true effect, and excluded zero.
    - `width`, `claimed_sd`: the mean width and the mean standard error, over bounded intervals.
      If any run's interval is NaN, so are `coverage`, `power` and `width`.
    - `unbounded`: the runs whose interval was infinite.
    - `failed`, `cause`, `replications`: the runs with no estimate, which the scores leave out,
      their commonest status, and the number of all runs.

    Args:
        rows: dicts that have the same keys.
        samples: one for each row.

    Attributes:
        samples: for each row, the first runs' `estimates` and the `occupancy` of all its runs.

    Examples:
        >>> import jax, jaxtemporal as jt
        >>> key, model, coin = jax.random.key(0), jt.models.two_state(), jt.designs.Bernoulli()
        >>> table = jt.sweep(key, model, coin, steps=[1000, 4000], progress=False)
        >>> table["rmse"].round(1).tolist()
        [0.2, 0.1]
        >>> table[table["steps"] > 1000][0]["estimator"]
        'MLE()'
    """

    def __init__(self, rows: Iterable[Row], samples: Iterable[Sample]) -> None:
        self._rows, self.samples = list(rows), list(samples)

    @property
    def columns(self) -> list[str]:
        """The names of the columns, in order."""
        return list(self._rows[0]) if self._rows else []

    def where(self, **values: object) -> "Table":
        """Choose rows by their values.

        Args:
            **values: for each column named, the value wanted, or a list of values to allow.

        Returns:
            A table of the rows that match in all those columns, with their samples.

        Raises:
            KeyError: if there is no such column.
            ValueError: if no row has one of the values.

        Examples:
            >>> import jax, jaxtemporal as jt
            >>> key, model, coin = jax.random.key(0), jt.models.two_state(), jt.designs.Bernoulli()
            >>> table = jt.sweep(key, model, coin, steps=[1000, 4000], progress=False)
            >>> table.where(estimator="MLE()", steps=4000)["steps"].tolist()
            [4000]
        """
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

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: str) -> np.ndarray: ...
    @overload
    def __getitem__(self, index: slice | list[int] | np.ndarray) -> "Table": ...
    def __getitem__(self, index: Any) -> "Row | np.ndarray | Table":
        """A row by its number, a column by its name, or a table by a slice, mask or numbers."""
        if isinstance(index, str):
            column = self._column(index)
            return np.fromiter(column, object) if index in NAMES else np.array(column)
        if isinstance(index, slice) or np.ndim(index):
            chosen = np.arange(len(self))[index]
            return Table((self._rows[i] for i in chosen), (self.samples[i] for i in chosen))
        return self._rows[index]

    def __eq__(self, other: object) -> bool:
        # Compared as text, which is exact for floats and lets NaN equal NaN.
        return isinstance(other, Table) and repr(self._rows) == repr(other._rows)

    def __repr__(self) -> str:
        return self._format(format_table, "\n")

    def _repr_html_(self) -> str:
        return self._format(html_table, "")

    def _format(self, lay_out: Callable[[list[list[str]], int], str], separator: str) -> str:
        cells, hidden = format_rows(self._rows, _MOST_ROWS_SHOWN), len(self) - _MOST_ROWS_SHOWN
        text = lay_out(cells, sum(heading in NAMES for heading in cells[0]))
        return f"{text}{separator}(and {hidden:,} more rows)" if hidden > 0 else text

    def _column(self, name: str) -> list[Any]:
        if self._rows and name not in self.columns:
            raise KeyError(f"There is no column {name!r}. There are {', '.join(self.columns)}.")
        return [row[name] for row in self._rows]


def format_rows(rows: list[Row], most: int | None = None) -> list[list[str]]:
    """Headings, and the cells of at most so many rows. Columns that say nothing are left out."""
    names = [name for name in _FORMATS if all(name in row for row in rows[:1])]
    names = [n for n in names if n not in ("model", "arm") or len({row[n] for row in rows}) > 1]
    names = [n for n in names if n not in ("cause", "unbounded") or any(row[n] for row in rows)]
    # The true effect is shown only if it was simulated.
    if not any(row.get("effect_error") for row in rows):
        names = [name for name in names if not name.startswith("effect")]
    cells = ([_format_cell(row[name], _FORMATS[name][1]) for name in names] for row in rows[:most])
    return [[_FORMATS[name][0] for name in names], *cells]


def _format_cell(value: object, style: str) -> str:
    return "-" if isinstance(value, float) and math.isnan(value) else format(value, style)
