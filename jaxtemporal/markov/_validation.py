"""Checks on chains and their rewards.

Known values get an error that names the fault. Traced values cannot raise, so they turn to NaN.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from .._backend import check_memory, row_sums
from .._base import check_shape
from ._pattern import Pattern, Sparse

# Rows stored in float32, or printed to six decimals, miss 1 by less than this.
_SUM_TOLERANCE = 1e-4
# What 1 − p − q can come to in float32 when it should be zero.
_LEAST_PROBABILITY = -2.5e-7
# Copies of the transitions that the heaviest solver keeps alive.
_WORKING_COPIES = 10
# A sparse solver's arrays by state take as much room as this many more slots.
_SLOTS_A_STATE = 3

# Turns an index into words for a message, such as "arm 1, row 3".
Namer = Callable[[tuple[int, ...]], str]


def cleared(values: Array, rounding: Array) -> Array:
    """Zero where the values are only rounding error. They keep their derivative there."""
    return values - lax.stop_gradient(jnp.where(rounding, values, 0))


def normalised(rows: Float[Array, "rows n *lanes"]) -> Float[Array, "rows n *lanes"]:
    """Rows of probabilities with their rounding removed. An invalid row turns to NaN."""
    rows = jnp.where(rows < _LEAST_PROBABILITY, jnp.nan, cleared(rows, rows < 0))
    sums = row_sums(rows)[:, None]
    return rows * jnp.where(abs(sums - 1) <= _SUM_TOLERANCE, 1 / sums, jnp.nan)


def check_size(chains: int, states: int, slots: int) -> None:
    """Refuse transitions that could not be solved in memory."""
    if slots == states:
        kind, remedy = "dense ", "Use fewer states, or Model.from_successors."
    else:
        kind, remedy = "", f"Use fewer states, or fewer than {slots:,} successors from any one."
    needed = _WORKING_COPIES * 8 * chains * states * (slots + _SLOTS_A_STATE * (slots < states))
    check_memory(needed, f"{chains} {kind}chains of {states:,} states", remedy)


def check_square(transitions: Array | np.ndarray, leading: tuple, layout: str) -> None:
    """Refuse all but square matrices, not empty, whose leading axes are as chex's `leading`."""
    shapes = [(*leading, size, size) for size in transitions.shape[-1:] if transitions.size]
    check_shape(transitions, shapes, f"transitions must have shape {layout}")


def check_by_state_or_move(values: Array | np.ndarray, moves: tuple[int, ...], lead: str) -> None:
    """Refuse values unless they have shape `moves`, with or without its last axis."""
    # A failed comparison is slow in chex, so only the shape of the right rank is tried.
    shape = moves if values.ndim == len(moves) else moves[:-1]
    check_shape(values, [shape], f"{lead} have shape {moves[:-1]} or {moves}")


def check_distributions(rows: npt.ArrayLike, place: Namer) -> None:
    """Name the first row that is not a probability distribution."""
    rows = np.asarray(rows)
    sums = rows.sum(axis=-1, dtype=float)
    valid = (abs(sums - 1) <= _SUM_TOLERANCE) & (rows.min(axis=-1) >= _LEAST_PROBABILITY)
    if valid.all():
        return
    index = _first(~valid)
    row = rows[index]
    if not np.isfinite(row).all():
        problem = f"must be finite, but include {_spelled(row[~np.isfinite(row)][0])}"
    elif row.min() < _LEAST_PROBABILITY:
        problem = f"must not be negative, but include {row.min():.6g}"
    else:
        problem = f"must sum to 1, but sum to {sums[index]:.6g}"
    raise ValueError(f"The probabilities of {place(index)} {problem}.")


def check_chains(
    pattern: Pattern,
    transitions: ArrayLike,
    rewards: ArrayLike,
    reward_variance: ArrayLike,
    chain: Namer,
) -> None:
    """Name the first fault in a batch of chains. `chain` names one by its leading indices."""
    axes = np.ndim(transitions) - 2

    def place(index: tuple[int, ...]) -> str:
        return f"{chain(index[:axes])}, row {index[axes]}" if index else "every row"

    check_distributions(transitions, place)
    for name, values, least in (
        ("reward", rewards, -np.inf),
        ("reward variance", reward_variance, 0),
    ):
        values = np.asarray(values)
        if (invalid := ~np.isfinite(values) | (values < least)).any():
            index = _first(invalid)
            rule = "finite" if least < 0 else "finite and not negative"
            raise ValueError(
                f"The {name} of {place(index)} must be {rule}, but is {_spelled(values[index])}."
            )
    possible = np.asarray(transitions) > 0
    # If every state can move to some one state, there is only one recurrent class.
    doubtful = ~possible.all(axis=-2).any(axis=-1) | isinstance(pattern, Sparse)
    for index in map(tuple, np.argwhere(doubtful).tolist()):
        check_one_class(pattern.possible_moves(possible[index]), chain(index))


def check_one_class(possible: Any, chain: str) -> None:
    """Name the recurrent classes of a chain that has several."""
    classes = recurrent_classes(possible)
    if len(classes) > 1:
        listed = _abridged(["{" + _abridged(list(map(str, states))) + "}" for states in classes])
        raise ValueError(
            f"There are {len(classes)} recurrent classes in {chain}: states {listed}. Its long-run "
            "reward depends on where it starts. Link the classes, or keep only one."
        )


def recurrent_classes(possible: Any) -> list[np.ndarray]:
    """The states of each closed class, given a SciPy matrix of the possible moves."""
    from scipy.sparse import csgraph

    count, labels = csgraph.connected_components(possible, connection="strong")
    sources, targets = possible.nonzero()
    closed = np.setdiff1d(np.arange(count), labels[sources[labels[sources] != labels[targets]]])
    members = np.flatnonzero(np.isin(labels, closed))
    members = members[labels[members].argsort(kind="stable")]
    return sorted(np.split(members, np.flatnonzero(np.diff(labels[members])) + 1), key=min)


def _first(mask: np.ndarray) -> tuple[int, ...]:
    return tuple(np.argwhere(mask)[0].tolist())


def _spelled(value: float) -> str:
    return "NaN" if np.isnan(value) else f"{value:.6g}"


def _abridged(items: list[str]) -> str:
    return ", ".join(items if len(items) <= 8 else [*items[:6], "...", items[-1]])
