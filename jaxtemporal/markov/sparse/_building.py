"""From tables of successors, SciPy matrices and phases to one pattern, and values by edge on it."""

import functools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from ..._backend import is_eager
from ..._base import as_numbers
from .._pattern import Sparse, quick_hash
from .._validation import check_size


class Placed(NamedTuple):
    """A pattern, and the slot in it of each entry that it was built from."""

    pattern: Sparse
    slots: Int[np.ndarray, " entries"]


def from_moves(states: int, sources: np.ndarray, targets: np.ndarray, repeat: Any = 0) -> Placed:
    """Equal moves share a slot, if their `repeat` is equal too. Spare slots stay put."""
    repeats = int(np.max(repeat, initial=0)) + 1
    keys = (sources.astype(np.int64) * states + targets) * repeats + repeat
    distinct, which = np.unique(keys, return_inverse=True)
    rows, columns = np.divmod(distinct // repeats, states)
    slots = np.arange(len(rows)) - np.searchsorted(rows, rows)
    width = int(slots.max(initial=0)) + 1
    check_size(2, states, width)
    successors = np.arange(states, dtype=np.int32)[:, None].repeat(width, axis=1)
    successors[rows, slots] = columns
    return Placed(Sparse.of(successors), slots[which.ravel()])


def from_successors(successors: Any, shape: tuple[int, ...]) -> tuple[Sparse, Any]:
    """The pattern that all arms share, and a function that puts their values by edge onto it."""
    table = _checked_successors(successors, shape)
    if (table == table[0]).all():
        return Sparse.of(table[0]), lambda values: values
    # A successor that a state lists twice keeps two slots, since their rewards may differ.
    order = table.argsort(axis=2, kind="stable")
    ranked, rank = np.take_along_axis(table, order, 2), np.arange(shape[2])
    repeat = np.empty_like(table)
    firsts = np.maximum.accumulate(np.where(np.diff(ranked, prepend=-1) > 0, rank, 0), axis=2)
    np.put_along_axis(repeat, order, rank - firsts, 2)
    arms, states, _ = np.indices(shape)
    pattern, slots = from_moves(shape[1], states.ravel(), table.ravel(), repeat.ravel())

    def place(values: Any) -> Any:
        if values.shape != shape:
            return values
        placed = np.zeros((*shape[:2], pattern.fixed_width), values.dtype)
        if not is_eager(values):
            return jnp.asarray(placed).at[arms, states, slots.reshape(shape)].set(values)
        placed[arms, states, slots.reshape(shape)] = values
        return placed

    return pattern, place


def _checked_successors(successors: Any, shape: tuple[int, ...]) -> np.ndarray:
    if not is_eager(successors):
        raise ValueError(
            "successors must be known, not traced, since the states are ordered on the host. "
            "Build them with NumPy, outside jit, vmap and grad."
        )
    table = np.asarray(as_numbers(successors, "successors"))
    if table.shape not in (shape, shape[1:]):
        raise ValueError(f"successors must have shape {shape} or {shape[1:]}, not {table.shape}.")
    table = np.broadcast_to(table, shape)
    if not (valid := (table >= 0) & (table < shape[1]) & (table == np.floor(table))).all():
        arm, state, slot = np.argwhere(~valid)[0]
        raise ValueError(
            f"Successor {slot} of arm {arm}, state {state} is {table[arm, state, slot]}, not a "
            f"whole number from 0 to {shape[1] - 1}. Pad a row with any state, at probability 0."
        )
    return table.astype(np.int32)


def from_phases(period: int, states: int) -> Sparse:
    """State t·S + x leads to every state of phase t + 1."""
    following = (np.arange(period * states) // states + 1) % period
    return Sparse.of(following[:, None] * states + np.arange(states))


def is_scipy(value: Any) -> bool:
    """Whether this is one of SciPy's sparse matrices. If it is, SciPy is loaded already."""
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(value)


def holds_scipy(value: Any) -> bool:
    return is_scipy(value) or (isinstance(value, list | tuple) and any(map(is_scipy, value)))


def from_scipy(matrices: Sequence[Any], dtype: np.dtype) -> tuple[Sparse, np.ndarray]:
    """The pattern of all stored entries, and the transitions on it, of shape (A, S, D)."""
    rows = [_as_rows(each, "transitions") for each in matrices]
    if any(each.shape != (rows[0].shape[0],) * 2 or 0 in each.shape for each in rows):
        shapes = ", ".join(str(each.shape) for each in rows)
        raise ValueError(f"Sparse transitions must be square, and of one size, not {shapes}.")
    pattern, places = _laid_out(_Structure(rows))
    transitions = np.zeros((len(rows), *pattern.graph.successors.shape), dtype)
    for arm, matrix, place in zip(transitions, rows, places, strict=True):
        arm.ravel()[place] = matrix.data
    return pattern, transitions


def by_state_or_edge(pattern: Sparse, values: Any, name: str) -> Any:
    """One arm's values. An (S, S) matrix gives its entry for each edge."""
    successors, states = pattern.graph.successors, len(pattern.graph.successors)
    values = _as_rows(values, name) if is_scipy(values) else as_numbers(values, name)
    if values.shape in ((), (states,)):
        return values
    if values.shape != (states, states):
        allowed = f"{(states,)} or {(states, states)}"
        raise ValueError(f"A chain's {name} must have shape {allowed}, not {values.shape}.")
    sources = np.arange(states).repeat(successors.shape[1])
    entries = values[sources, successors.ravel()]
    return (np.asarray(entries) if is_scipy(values) else entries).reshape(successors.shape)


def _as_rows(matrix: Any, name: str) -> Any:
    from scipy.sparse import csr_array

    if getattr(matrix, "format", None) != "csr" or not matrix.has_canonical_format:
        matrix = csr_array(matrix, copy=True)
        matrix.sum_duplicates()
    as_numbers(matrix.data, name)
    return matrix


class _Structure:
    """Where some matrices have entries, as a key, so that new numbers need no new pattern."""

    def __init__(self, matrices: list[Any]) -> None:
        self.arrays = [array.copy() for each in matrices for array in (each.indptr, each.indices)]

    def __hash__(self) -> int:
        return hash(tuple(map(quick_hash, self.arrays)))

    def __eq__(self, other: Any) -> bool:
        return len(self.arrays) == len(other.arrays) and all(
            map(np.array_equal, self.arrays, other.arrays)
        )


@functools.lru_cache(8)
def _laid_out(structure: _Structure) -> tuple[Sparse, list[np.ndarray]]:
    states, targets = len(structure.arrays[0]) - 1, np.concatenate(structure.arrays[1::2])
    if not ((targets >= 0) & (targets < states)).all():
        raise ValueError(f"A sparse matrix of {states} states has a column index out of range.")
    sources = [np.arange(states).repeat(np.diff(starts)) for starts in structure.arrays[::2]]
    pattern, slots = from_moves(states, np.concatenate(sources), targets)
    places = np.concatenate(sources) * pattern.fixed_width + slots
    return pattern, np.split(places, np.cumsum(list(map(len, sources)))[:-1])
