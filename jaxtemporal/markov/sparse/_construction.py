"""Building sparse patterns, on the host.

They come from a list of moves, a table of successors, SciPy's matrices or the phases of a period.
A `Core` is the pattern among the few states of a large model that some runs have visited.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeGuard

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jaxtyping import Array, Bool, Int

from ..._backend import exclusive, is_eager
from ..._base import as_numbers, check_shape
from .._pattern import Graph, Sparse, quick_hash
from .._validation import check_by_state_or_move, check_size

# Each new core is compiled anew, so cores are made to be reused. One has at least this many states,
_FEWEST_STATES = 256
# and this many times those that are needed. It serves again until it is so many times too large.
_ROOM, _MOST_WASTE = 1.25, 4
# The number of graphs, and of cores for each, that are remembered.
_MOST_KEPT = 8


class SparseMatrix(Protocol):
    """One of SciPy's sparse arrays or matrices. Naming their classes would load SciPy."""

    shape: tuple[int, ...]

    def toarray(self) -> np.ndarray: ...


ArrayOrSparse = npt.ArrayLike | SparseMatrix


def from_moves(
    states: int, sources: np.ndarray, targets: np.ndarray, repeat: np.ndarray | int = 0
) -> tuple[Sparse, Int[np.ndarray, " moves"]]:
    """The pattern of these moves, and the slot of each.

    Equal moves share a slot if their `repeat` is equal too. Spare slots lead to their own state.
    """
    repeats = int(np.max(repeat, initial=0)) + 1
    keys = (sources.astype(np.int64) * states + targets) * repeats + repeat
    distinct, which = np.unique(keys, return_inverse=True)
    rows, columns = np.divmod(distinct // repeats, states)
    slots = np.arange(len(rows)) - np.searchsorted(rows, rows)
    width = int(slots.max(initial=0)) + 1
    check_size(2, states, width)
    successors = np.arange(states, dtype=np.int32)[:, None].repeat(width, axis=1)
    successors[rows, slots] = columns
    return Sparse.of(successors), slots[which.ravel()]


def from_successors(successors: npt.ArrayLike, shape: tuple[int, ...]) -> tuple[Sparse, Callable]:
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

    def place(values: Array) -> Array | np.ndarray:
        if values.shape != shape:
            return values
        placed = np.zeros((*shape[:2], pattern.fixed_width), values.dtype)
        if not is_eager(values):
            return jnp.asarray(placed).at[arms, states, slots.reshape(shape)].set(values)
        placed[arms, states, slots.reshape(shape)] = values
        return placed

    return pattern, place


def _checked_successors(successors: npt.ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    if not is_eager(successors):
        raise ValueError(
            "successors must be known, not traced, since the states are ordered on the host. "
            "Build them with NumPy, outside jit, vmap and grad."
        )
    table = np.asarray(as_numbers(successors, "successors"))
    check_shape(table, [shape[1:], shape], f"successors must have shape {shape} or {shape[1:]}")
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


def is_scipy(value: object) -> TypeGuard[SparseMatrix]:
    """Whether this is one of SciPy's sparse matrices. If it is, SciPy is loaded already."""
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(value)


def holds_scipy(value: object) -> bool:
    return is_scipy(value) or (isinstance(value, list | tuple) and any(map(is_scipy, value)))


def from_scipy(matrices: Sequence[SparseMatrix], dtype: np.dtype) -> tuple[Sparse, np.ndarray]:
    """The pattern of all stored entries, and the transitions on it, of shape (A, S, D)."""
    rows = [_as_rows(each, "transitions") for each in matrices]
    if any(each.shape != (rows[0].shape[0],) * 2 or 0 in each.shape for each in rows):
        shapes = ", ".join(str(each.shape) for each in rows)
        raise ValueError(f"Sparse transitions must be square, and of one size, not {shapes}.")
    pattern, places = _pattern_of(_Structure(rows))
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
    check_by_state_or_move(values, (states, states), f"A chain's {name} must")
    sources = np.arange(states).repeat(successors.shape[1])
    entries = values[sources, successors.ravel()]
    return (np.asarray(entries) if is_scipy(values) else entries).reshape(successors.shape)


def _as_rows(matrix: Any, name: str) -> Any:
    """The matrix in SciPy's compressed rows, sorted and without duplicates."""
    from scipy.sparse import csr_array

    if getattr(matrix, "format", None) != "csr" or not matrix.has_canonical_format:
        matrix = csr_array(matrix, copy=True)
        matrix.sum_duplicates()
    as_numbers(matrix.data, name)
    return matrix


class _Structure:
    """A cache key for where some matrices have entries, so that new numbers reuse a pattern."""

    def __init__(self, matrices: list[Any]) -> None:
        self.arrays = [array.copy() for each in matrices for array in (each.indptr, each.indices)]

    def __hash__(self) -> int:
        return hash(tuple(map(quick_hash, self.arrays)))

    def __eq__(self, other: Any) -> bool:
        return len(self.arrays) == len(other.arrays) and all(
            map(np.array_equal, self.arrays, other.arrays)
        )


@functools.lru_cache(8)
def _pattern_of(structure: _Structure) -> tuple[Sparse, list[np.ndarray]]:
    """The pattern, and where each matrix's entries go in an arm's flattened transitions."""
    states, targets = len(structure.arrays[0]) - 1, np.concatenate(structure.arrays[1::2])
    if not ((targets >= 0) & (targets < states)).all():
        raise ValueError(f"A sparse matrix of {states} states has a column index out of range.")
    sources = [np.arange(states).repeat(np.diff(starts)) for starts in structure.arrays[::2]]
    pattern, slots = from_moves(states, np.concatenate(sources), targets)
    places = np.concatenate(sources) * pattern.fixed_width + slots
    return pattern, np.split(places, np.cumsum(list(map(len, sources)))[:-1])


class Core(NamedTuple):
    """Some states of a large model, and the pattern among them. Moves out of them stay put."""

    states: Int[np.ndarray, " C"]
    pattern: Sparse


@exclusive
def core_around(graph: Graph, visited: Bool[np.ndarray, " S"]) -> Core | None:
    """A core with these states and their successors, unless it would hold over half of all."""
    needed = _with_successors(graph, visited)
    # Sizes are powers of two, so that a queue's cores often share a pattern and its compiled code.
    size = max(1 << int(_ROOM * needed.sum()).bit_length(), _FEWEST_STATES)
    if 2 * size > len(needed):
        return None
    known = _known_cores(graph)
    for core in known:
        if len(core.states) <= _MOST_WASTE * size and needed[core.states].sum() == needed.sum():
            return core
    known[:] = [_among(graph, _nearest(graph, needed, size)), *known[: _MOST_KEPT - 1]]
    return known[0]


@functools.lru_cache(_MOST_KEPT)
def _known_cores(graph: Graph) -> list[Core]:
    return []


def _with_successors(graph: Graph, chosen: np.ndarray) -> np.ndarray:
    wider = chosen.copy()
    wider[graph.successors[chosen]] = True
    return wider


def _nearest(graph: Graph, chosen: np.ndarray, size: int) -> np.ndarray:
    """The `size` states that are the fewest moves away from those chosen, in ascending order."""
    from scipy.sparse import csgraph

    moves = Sparse(graph).possible_moves(np.ones(graph.successors.shape, bool))
    distances = csgraph.dijkstra(moves, indices=chosen.nonzero()[0], unweighted=True, min_only=True)
    return np.sort(distances.argsort(kind="stable")[:size]).astype(np.int32)


def _among(graph: Graph, states: np.ndarray) -> Core:
    own = np.arange(len(states), dtype=np.int32)
    labels = np.full(len(graph.successors), -1, np.int32)
    labels[states] = own
    successors = labels[graph.successors[states]]
    return Core(states, Sparse.of(np.where(successors < 0, own[:, None], successors)))
