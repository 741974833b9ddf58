"""Digests that tell one sweep from another.

The package's own objects count by name and fields, so their digests last across releases. Users'
code counts by its bytecode and every value that it names, so an edit is a different sweep.
"""

import dataclasses
import functools
import hashlib
import re
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

from ..markov import Graph, Pattern

_PACKAGE = __name__.partition(".")[0]
_LIBRARIES = {_PACKAGE, "chex", "equinox", "jax", "jaxlib", "numpy", "optax", "scipy"}


def digest(value: Any) -> str:
    hashed = hashlib.sha256()
    for piece in _pieces(value, set()):
        data = piece if isinstance(piece, bytes) else repr(piece).encode()
        hashed.update(len(data).to_bytes(8, "little") + data)
    return hashed.hexdigest()


def _pieces(value: Any, inside: set[int]) -> Iterator[Any]:
    """`inside` has the objects that enclose this one, since code can refer to itself."""
    if id(value) not in inside:
        label, parts = _open(value)
        yield label
        for part in parts:
            yield from _pieces(part, inside | {id(value)})


def _open(value: Any) -> tuple[Any, Any]:
    """What a value is, and the values that it holds."""
    match value:
        case jax.Array() if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            return "key", [jax.random.key_data(value)]
        case jax.Array() | np.ndarray() | np.generic():
            return (value.dtype.name, value.shape), [np.asarray(value).tobytes()]
        case None | int() | float() | str() | bytes():
            return value, ()
        case list() | tuple():
            return len(value), value
        case Mapping():
            return len(value), value.items()
        case set() | frozenset():
            return sorted(map(digest, value)), ()
        case Graph():
            return "graph", [value.successors]
        case CodeType():
            return value.co_code, (value.co_names, value.co_consts)
        case ModuleType():
            return value.__name__, ()
        case type():
            return value.__name__, [_members(kind) for kind in value.__mro__ if _is_users(kind)]
        case FunctionType() if _is_users(value):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            named = _named_by(value.__code__, value.__globals__)
            return "function", (
                value.__code__,
                value.__defaults__,
                value.__kwdefaults__,
                cells,
                named,
            )
        case functools.partial():
            return "partial", (value.func, value.args, value.keywords)
        case property():
            return "property", [value.fget]
        case MethodType():
            return "method", (value.__func__, value.__self__)
    if dataclasses.is_dataclass(value):
        kept = [field.name for field in dataclasses.fields(value) if _counts(field, value)]
        return "fields", (type(value), {name: getattr(value, name) for name in kept})
    # `jit` and the like keep a function as `__wrapped__`, and Equinox keeps a method as `method`.
    if wrapped := getattr(value, "__wrapped__", None) or getattr(value, "method", None):
        return "wrapper", [wrapped]
    if _is_users(type(value)) and hasattr(value, "__dict__"):
        return "object", (type(value), vars(value))
    return re.sub(r" at 0x\w+", "", repr(value)), ()


def _counts(field: dataclasses.Field, value: Any) -> bool:
    """Our private fields follow from public ones. An unused option must not change a digest."""
    held = getattr(value, field.name)
    unused = held is field.default is None or type(held) is Pattern
    return _is_users(type(value)) or not (unused or field.name.startswith("_"))


def _is_users(thing: Any) -> bool:
    module = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__ or ""
    package = module.partition(".")[0]
    return package not in _LIBRARIES and package not in sys.stdlib_module_names


def _members(kind: type) -> dict[str, Any]:
    members = sorted(vars(kind).items())
    return {name: each for name, each in members if not name.startswith(("__", "_abc"))}


def _named_by(code: CodeType, namespace: dict[str, Any]) -> list[Any]:
    """The globals that this code mentions, and what it mentions of the user's modules."""
    named = [namespace[name] for name in code.co_names if name in namespace]
    for module in [each for each in named if isinstance(each, ModuleType) and _is_users(each)]:
        named += [vars(module)[name] for name in code.co_names if name in vars(module)]
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return named + [_named_by(each, namespace) for each in inner]
