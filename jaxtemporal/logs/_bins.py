"""From a log's state columns to a few numbered states."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ._log import Log, renumber

# The fits are dense, so their time is cubic in the states.
MAX_STATES = 256
# Quantiles are taken from at most this many steps, which places them to about 0.1%.
QUANTILE_SAMPLE = 200_000
_LEVEL = "The state should be a level that recurs, such as a queue's length"

Edges = Sequence[float] | np.ndarray
Bins = int | Edges | Mapping[str, int | Edges] | None


class States(NamedTuple):
    """Each step's state, and each state's label."""

    numbers: np.ndarray  # int32, dense from 0
    labels: tuple[str, ...]


def bin_states(log: Log, bins: Bins = None) -> States:
    """Each step's state, and each state's label. A log with no state column has one state.

    `bins` is about how many states to make, or one column's edges, or either of these by column.
    A value on an edge belongs to the bin above it.
    """
    chosen = _by_column(bins, list(log.state))
    columns = {name: _cut(name, log, choice) for name, choice in chosen.items()}
    free = {name: _values(name, log) for name in log.state if name not in chosen}
    if isinstance(bins, int | np.integer):
        most_values = most_bins = float(_count(bins))
    else:
        # Coarse bins bias the MLE, so their number grows with the log.
        most_values = _most_values(log)
        most_bins = max(min(math.sqrt(len(log)) / 2, 64), 2 ** len(free))
    used = math.prod(len(column.labels) for column in columns.values())
    if free and all(free.values()):
        crossed = _cross([*columns.values(), *filter(None, free.values())])
        if len(crossed.labels) <= most_values:
            return crossed
    # Share the states out among the columns. Text cannot be binned, and a column with few values
    # need not be, so those go first.
    sizes = {name: len(values.labels) if values else math.inf for name, values in free.items()}
    order = sorted(free, key=lambda name: (name not in log.state_labels, sizes[name]))
    for done, name in enumerate(order):
        share = max(round((most_bins / used) ** (1 / (len(order) - done))), min(most_bins, 2))
        columns[name] = _at_most(name, log, int(share), free[name])
        used *= len(columns[name].labels)
    states = _cross([columns[name] for name in log.state] or [_single(len(log))])
    if len(states.labels) > MAX_STATES:
        raise ValueError(
            f"The state columns make over {MAX_STATES:,} states, which is the limit. Use fewer "
            "bins, labels or columns."
        )
    return states


def exact_states(log: Log) -> States | None:
    """A state for each combination of values, if they are few. Refuses a counter, or an ID."""
    columns, same_unit = [], log.unit[1:] == log.unit[:-1]
    for name, values in log.state.items():
        start = values[: 16 * MAX_STATES]
        if name not in log.state_labels and len(start) > 20:
            if np.mean(np.diff(start) > 0) > 0.5 and (np.diff(values)[same_unit] > 0).all():
                raise ValueError(f"{name!r} rises at every step, so it looks like an ID. {_LEVEL}.")
            if len(np.unique(start)) > _most_values(log):
                return None
        columns.append(_values(name, log))
    if not all(columns):
        return None
    states = _cross(list(filter(None, columns)))
    return states if len(states.labels) <= _most_values(log) else None


def _most_values(log: Log) -> float:
    """Giving each value a state of its own has no bias, so more are allowed than there are bins."""
    return min(max(math.sqrt(len(log)), min(len(log) / 20, 64), 2), MAX_STATES)


def _by_column(bins: Bins, names: list[str]) -> dict[str, int | Edges]:
    if bins is None or isinstance(bins, int | np.integer):
        return {}
    if not isinstance(bins, Mapping):
        if len(names) != 1:
            raise ValueError(
                f"Edges alone suit one state column, but there are {len(names)}. Give bins as "
                "{column: edges}."
            )
        return {names[0]: bins}
    known = {name.strip().casefold(): name for name in names}
    matched = {key: key if key in names else known.get(str(key).strip().casefold()) for key in bins}
    if unknown := [key for key, name in matched.items() if name is None]:
        raise ValueError(f"bins names {unknown[0]!r}, but the state columns are {names}.")
    return {str(matched[key]): choice for key, choice in bins.items()}


def _count(bins: int | np.integer) -> int:
    if not 1 <= bins <= MAX_STATES:
        raise ValueError(f"A number of bins must be from 1 to {MAX_STATES:,}, but got {bins}.")
    return int(bins)


def _single(steps: int) -> States:
    return States(np.zeros(steps, np.int32), ("all",))


def _values(name: str, log: Log) -> States | None:
    """One state for each value, or None if there are too many. Refuses an ID."""
    values, labels = log.state[name], log.state_labels.get(name)
    if labels is not None:
        distinct, numbers = renumber(values)
    elif (values == np.rint(values)).all() and np.ptp(values) < 2**53:
        distinct, numbers = renumber((values - values.min()).astype(np.int64))
        distinct = distinct + values.min()
    elif len(np.unique(values[:QUANTILE_SAMPLE])) > MAX_STATES:
        return None
    else:
        distinct, numbers = np.unique(values, return_inverse=True)
        return _named(name, distinct, numbers, None)
    if len(distinct) > max(0.95 * len(values), 20):
        raise ValueError(
            f"{name!r} has {len(distinct):,} different values in {len(values):,} steps, so it "
            f"looks like an ID. {_LEVEL}; if this is one, give its edges in bins."
        )
    return _named(name, distinct, numbers, labels)


def _named(
    name: str, distinct: np.ndarray, numbers: np.ndarray, labels: tuple[str, ...] | None
) -> States | None:
    """Label each distinct value. None if there are too many, and they are numbers to be binned."""
    if len(distinct) > MAX_STATES:
        if labels is None:
            return None
        raise ValueError(
            f"{name!r} has {len(distinct):,} labels, like an ID, and the limit is {MAX_STATES:,} "
            "states. Group them, or choose another state column."
        )
    words = [labels[value] if labels else f"{value:.12g}" for value in distinct]
    return States(numbers.astype(np.int32), tuple(f"{name} = {word}" for word in words))


def _cut(name: str, log: Log, choice: int | Edges) -> States:
    """One column, binned by the user's count or edges."""
    if isinstance(choice, int | np.integer):
        return _at_most(name, log, _count(choice), _values(name, log))
    if name in log.state_labels:
        raise ValueError(f"{name!r} holds labels, which edges cannot divide. Leave it out of bins.")
    edges = np.asarray(choice)
    numeric = edges.ndim == 1 and edges.dtype.kind in "iuf" and len(edges) > 0
    if not numeric or np.isnan(edges).any() or not (edges[1:] > edges[:-1]).all():
        raise ValueError(f"The edges of {name!r} must be rising numbers, but got {choice!r}.")
    return _between(name, log.state[name], edges[np.isfinite(edges)])


def _at_most(name: str, log: Log, count: int, exact: States | None) -> States:
    """Quantile bins, unless the column has no more values than that or is text."""
    if exact and (len(exact.labels) <= count or name in log.state_labels):
        return exact
    values = log.state[name]
    # Drawn at random, since a stride could fall in step with the time of day.
    picks = np.random.default_rng(0).integers(len(values), size=QUANTILE_SAMPLE)
    distinct, counts = np.unique(
        values[picks] if len(values) > QUANTILE_SAMPLE else values, return_counts=True
    )
    below, edges, start = np.cumsum(counts) - counts, [], 0
    # Each bin aims at an equal share of the remaining steps, so a common value uses up one bin.
    for left in range(count, 1, -1):
        if start + 1 < len(distinct):
            aim = below[start] + (counts.sum() - below[start]) / left
            start += 1 + int(np.abs(below[start + 1 :] - aim).argmin())
            edges.append(distinct[start])
    return _between(name, values, np.array(edges))


def _between(name: str, values: np.ndarray, edges: np.ndarray) -> States:
    """The bins between these edges, labelled with enough digits to tell them apart."""
    if not len(edges):
        return _single(len(values))
    for digits in (4, 8, 17):
        words = [f"{edge:.{17 if edge == round(edge) else digits}g}" for edge in edges]
        if len(set(words)) == len(words):
            break
    inner = [f"{low} <= {name} < {high}" for low, high in pairwise(words)]
    labels = [f"{name} < {words[0]}", *inner, f"{name} >= {words[-1]}"]
    occurring, numbers = renumber(np.searchsorted(edges, values, side="right"))
    return States(numbers, tuple(labels[code] for code in occurring))


def _cross(columns: list[States]) -> States:
    """The combinations that occur. Stops early, once they are past the limit."""
    numbers, labels = columns[0]
    for column in columns[1:]:
        if len(labels) > MAX_STATES:
            break
        width = len(column.labels)
        pairs, numbers = renumber(numbers.astype(np.int64) * width + column.numbers)
        labels = tuple(f"{labels[pair // width]}, {column.labels[pair % width]}" for pair in pairs)
    return States(numbers, labels)
