"""Grids of parameters, and the names that a sweep gives to what it runs.

A grid is a dict whose keys are namedtuples. A sweep turns each such key into a `Point`, a name that
keeps its coordinates, and the table gets a column for each coordinate.
"""

import collections
import dataclasses
import inspect
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..designs import Design
from ..estimators import Estimator
from ..markov import Family, System
from ._scores import Scores

Item = TypeVar("Item")

# The columns that hold names, which may be any keys of a dict.
NAMES = "model", "design", "estimator"
# More rows than this are surely a mistake.
MOST_ROWS = 1_000_000


def grid(build: Callable[..., Item], /, **axes: Iterable[Any]) -> dict[Any, Item]:
    """Build a model, design or estimator for each combination of parameters, to give to `sweep`.

    The sweep's table then has a column for each parameter. Join grids to each other, or to other
    dicts, with `|`. A row that lacks a parameter has None in its column.

    Args:
        build: a class or a function, called with one keyword argument for each axis.
        **axes: each parameter's values, as a list, a range or an array. An array's numbers become
            Python's, so that a float32 0.35 is 0.35.

    Returns:
        A dict from a namedtuple of the coordinates to what was built. The last axis varies fastest.

    Raises:
        TypeError: if an axis is not a collection of values.
        ValueError: if an axis is empty, repeats a value or has the name of one of a table's own
            columns, or if there are over a million combinations. Nothing is built then.

    Examples:
        >>> import jaxtemporal as jt
        >>> designs = jt.grid(jt.designs.Switchback, window=[10, 100])
        >>> list(designs)
        [Switchback(window=10), Switchback(window=100)]
        >>> key, model = jax.random.key(0), jt.models.two_state()
        >>> jt.sweep(key, model, designs, steps=1000, progress=False)["window"].tolist()
        [10, 100]
    """
    if not callable(build):
        raise TypeError(f"build must be a class or a function, not a {type(build).__name__}.")
    if not axes:
        raise ValueError("A grid needs at least one axis, such as window=[10, 100].")
    _check_columns(axes)
    listed = {name: _as_axis(name, values) for name, values in axes.items()}
    if math.prod(map(len, listed.values())) > MOST_ROWS:
        raise ValueError(f"This grid has more points than a sweep's limit of {MOST_ROWS:,} rows.")
    by_coordinate = [_by_coordinate(name, values) for name, values in listed.items()]
    built = {}
    for point in itertools.product(*by_coordinate):
        values = (axis[coordinate] for axis, coordinate in zip(by_coordinate, point, strict=True))
        try:
            built[point] = build(**dict(zip(axes, values, strict=True)))
        except Exception as error:
            error.add_note(
                f"This is the grid's point {_as_arguments(zip(axes, point, strict=True))}."
            )
            raise
    # A lambda has no name, so its grid is named after what it builds.
    if not (family := getattr(build, "__name__", "")).isidentifier():
        kinds = {type(each).__name__ for each in built.values()}
        family = kinds.pop() if len(kinds) == 1 else "Point"
    key = type(family, (_Key, collections.namedtuple("Key", axes)), {"__slots__": ()})
    return {key(*point): each for point, each in built.items()}


class _Key(tuple):
    """Never equal to a key of another grid, so that joining two grids loses no point."""

    __slots__ = ()
    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        return type(other) in (type(self), tuple) and tuple.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other


def _as_axis(name: str, values: Any) -> list[Any]:
    if eqx.is_array(values):
        values = np.asarray(values)[()]
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"The axis {name} must be a list of values, not {values!r}.")
    # One past the limit is enough to refuse an endless axis.
    if not (listed := list(itertools.islice(values, MOST_ROWS + 1))):
        raise ValueError(f"The axis {name} is empty.")
    return listed


def _by_coordinate(name: str, values: list[Any]) -> dict[Hashable, Any]:
    """What `build` is given for each coordinate: the value itself, or an array's plain number."""
    found: dict[Hashable, Any] = {}
    for value in values:
        if (coordinate := _as_coordinate(name, value)) in found:
            raise ValueError(f"The axis {name} has {coordinate!r} more than once.")
        found[coordinate] = coordinate if eqx.is_array(value) and not value.ndim else value
    return found


def _as_coordinate(name: str, value: object) -> Hashable:
    if (coordinate := as_plain(value)) != coordinate:
        raise ValueError(f"The coordinate {name} is NaN, by which no row could be found.")
    return coordinate


def as_plain(value: Any) -> Hashable:
    """A value as Python's own numbers, strings and tuples. Any other object gives its name."""
    if eqx.is_array(value):
        value = np.asarray(value)[()]
    if isinstance(value, np.generic):
        # The shortest decimal that stands for a float32, which `item` would extend with noise.
        return float(str(value)) if jnp.issubdtype(value.dtype, jnp.floating) else value.item()
    if isinstance(value, list | tuple | np.ndarray):
        return tuple(map(as_plain, value))
    if value is None or isinstance(value, int | float | str):
        return value
    return getattr(value, "__name__", None) or name_of(value)


def _check_columns(coordinates: Iterable[str]) -> None:
    scores = Scores.empty(1).columns((0,), 1, 1.0)
    taken = {*NAMES, "steps", "arm", "effect", "effect_error", "least_variance", *scores}
    taken |= {"family_variance", "family_mse", "family_mse_error"}
    for name in coordinates:
        if name in taken:
            raise ValueError(f"A table already has a column {name!r}. Rename that coordinate.")


class Point(str):
    """A name such as "Switchback(window=10)". It is a string, so that any frame can hold it."""

    family: str
    coordinates: dict[str, Any]


def split_name(name: Hashable) -> tuple[Hashable, dict[str, Any]]:
    """A name without its coordinates, and those coordinates."""
    return (name.family, name.coordinates) if isinstance(name, Point) else (name, {})


def is_namedtuple(key: object) -> bool:
    return isinstance(key, tuple) and hasattr(key, "_fields")


def as_names(keys: Iterable[Any]) -> list[Hashable]:
    """A dict's keys as names: a `Point` for each namedtuple, and the others as they are."""
    keys = list(keys)
    kinds = dict.fromkeys(type(key) for key in keys if is_namedtuple(key))
    families = dict(zip(kinds, numbered(kind.__name__ for kind in kinds), strict=True))
    return [_as_point(families[type(key)], key) if is_namedtuple(key) else key for key in keys]


def _as_point(family: str, key: Any) -> Point:
    coordinates = {name: _as_coordinate(name, x) for name, x in zip(key._fields, key, strict=True)}
    point = Point(f"{family}({_as_arguments(coordinates.items())})")
    point.family, point.coordinates = family, coordinates
    return point


def _as_arguments(coordinates: Iterable[tuple[str, object]]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in coordinates)


def coordinate_columns(axes: Mapping[str, Iterable[Hashable]]) -> list[dict[Hashable, dict]]:
    """For each of a sweep's axes, what each name adds to a row: all that axis's coordinates."""
    owners: dict[str, str] = {}
    columns = []
    for plural, names in axes.items():
        given = {name: split_name(name)[1] for name in names}
        blank: dict[str, Any] = dict.fromkeys(itertools.chain(*given.values()))
        _check_columns(blank)
        rows = {name: blank | coordinates for name, coordinates in given.items()}
        for column in blank:
            if (owner := owners.setdefault(column, plural)) != plural:
                raise ValueError(
                    f"The {owner} and the {plural} both have a coordinate {column!r}. Rename one."
                )
            # Polars takes a column's type from its first rows, and would cut 0.5 to 0 after them.
            if any(isinstance(row[column], float) for row in rows.values()):
                for row in rows.values():
                    row[column] = float(row[column]) if type(row[column]) is int else row[column]
        columns.append(rows)
    return columns


def numbered(names: Iterable[str]) -> Iterator[str]:
    """The names, with a number after any that came before."""
    seen: collections.Counter[str] = collections.Counter()
    for name in names:
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name} #{seen[name]}"


def name_of(thing: object) -> str:
    """The call that would make it, with only the plain settings that are not defaults."""
    if not dataclasses.is_dataclass(thing) or isinstance(thing, type):
        return repr(thing)
    arguments = []
    for name, parameter in inspect.signature(type(thing).__init__).parameters.items():
        value = getattr(thing, name, None)
        if isinstance(value, jax.Array | np.ndarray | np.generic) and value.ndim == 0:
            value = value.item()
        # Any other module is a group of settings, as `Constraints` is.
        if isinstance(value, eqx.Module) and not isinstance(value, System | Design | Estimator):
            arguments.append(f"{name}={name_of(value)}")
        elif isinstance(value, Family):
            arguments.append("family" if name == "model" else f"{name}=...")
        elif isinstance(value, int | float | str) and value != parameter.default:
            shown = f"{value:g}" if isinstance(value, float) else repr(value)
            bare = parameter.default is parameter.empty and parameter.kind != parameter.KEYWORD_ONLY
            arguments.append(shown if bare else f"{name}={shown}")
    return f"{type(thing).__name__}({', '.join(arguments)})"
