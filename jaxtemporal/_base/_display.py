"""Results as short tables, for terminals and notebooks."""

import dataclasses
import html
import re
from collections.abc import Iterable, Sequence
from typing import ClassVar

import equinox as eqx
import jax
import numpy as np
from numpy.typing import ArrayLike

from .._backend import is_eager
from ._status import Status

# About as many numbers as fit on a line.
_LONGEST_LIST = 8
# What a terminal obeys or XML forbids: controls, line breaks, overrides of the text's direction,
# surrogates and noncharacters.
_NOT_TEXT = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def as_text(label: object) -> str:
    """A label that is safe to show: each control character is spelled out, as `repr` would."""
    return _NOT_TEXT.sub(lambda found: ascii(found[0])[1:-1], str(label))


def format_table(rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    """Align the cells: the first `text_columns` to the left, the others to the right."""
    rows = [list(map(as_text, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if column < text_columns else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    )


def html_table(rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    """What `format_table` gives, but as HTML, with the first row as headings."""

    def line(tag: str, cells: Sequence[str]) -> str:
        sides = ("left" if at < text_columns else "right" for at in range(len(cells)))
        return "".join(
            f'<{tag} style="text-align:{side}">{html.escape(as_text(cell))}</{tag}>'
            for cell, side in zip(cells, sides, strict=True)
        )

    lines = line("th", rows[0]), *(line("td", row) for row in rows[1:])
    return f"<table>{''.join(f'<tr>{each}</tr>' for each in lines)}</table>"


def format_numbers(values: ArrayLike) -> str:
    """A few numbers in full, or the shape and range of many."""
    array = np.asarray(values)
    if array.dtype == bool:
        return "yes" if array.all() else "in part" if array.any() else "no"
    if array.ndim == 0:
        return f"{array:,}" if array.dtype.kind in "iu" else f"{array:.6g}"
    if array.size <= _LONGEST_LIST:
        return "[" + ", ".join(map(format_numbers, array)) + "]"
    known = array[~np.isnan(array)]
    shape = " x ".join(map(str, array.shape))
    if known.size == 0:
        return f"{shape} values, all nan"
    low, mean, high = map(format_numbers, (known.min(), known.mean(dtype=float), known.max()))
    return f"{shape} values from {low} to {high}, mean {mean}"


def format_status(status: ArrayLike) -> str:
    """One status by name, or how many there are of each."""
    if np.ndim(status) == 0:
        return Status(np.asarray(status).item()).label
    codes, counts = np.unique(status, return_counts=True)
    return ", ".join(f"{n:,} {Status(code).label}" for code, n in zip(codes, counts, strict=True))


class Printable(eqx.Module):
    """A module that prints one line a field, if all its fields are arrays with known values."""

    # Held by a design, it is an input, which `tune` leaves alone.
    is_data: ClassVar[bool] = True

    def __repr__(self) -> str:
        fields = {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(self)
            if field.repr
        }
        arrays = all(isinstance(value, jax.Array | np.ndarray) for value in fields.values())
        if not (arrays and is_eager(self)):
            return eqx.tree_pformat(self)
        rows = [
            ("", name, format_status(value) if name == "status" else format_numbers(value))
            for name, value in fields.items()
        ]
        return f"{type(self).__name__}\n{format_table(rows, text_columns=3)}"
