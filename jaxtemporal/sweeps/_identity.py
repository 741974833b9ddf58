"""Digests that tell one sweep from another, in any process and any release."""

import dataclasses
import hashlib
import inspect
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

import jax
import numpy as np

_PACKAGE = __name__.partition(".")[0]


def digest(value: Any) -> str:
    """Covers numbers, names and classes, and the code of classes from outside the package."""
    hashed = hashlib.sha256()
    for piece in _pieces(value):
        data = piece if isinstance(piece, bytes) else repr(piece).encode()
        hashed.update(len(data).to_bytes(8, "little") + data)
    return hashed.hexdigest()


def _pieces(value: Any) -> Iterator[Any]:
    parts: Any = ()
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        parts = [jax.random.key_data(value)]
    elif isinstance(value, jax.Array | np.ndarray | np.generic):
        array = np.asarray(value)
        yield from (array.dtype.name, array.shape, array.tobytes())
    elif isinstance(value, type):
        yield value.__name__
        own = (each for each in value.__mro__ if _is_users(each))
        parts = [_methods(each) for each in own]
    elif dataclasses.is_dataclass(value):
        fields = (field.name for field in dataclasses.fields(value) if field.repr)
        parts = [type(value), {name: getattr(value, name) for name in fields}]
    elif isinstance(value, Mapping | list | tuple):
        yield len(value)
        parts = value.items() if isinstance(value, Mapping) else value
    elif isinstance(value, set | frozenset):
        yield sorted(map(digest, value))
    elif isinstance(value, CodeType):
        parts = value.co_code, value.co_names, value.co_consts
    elif callable(value):
        # A function's repr holds its address, which differs in every process.
        parts = [
            getattr(inspect.unwrap(value), "__code__", getattr(value, "__name__", type(value)))
        ]
    else:
        yield value
    for part in parts:
        yield from _pieces(part)


def _is_users(kind: type) -> bool:
    return kind.__module__.partition(".")[0] not in (_PACKAGE, "equinox", "builtins", "abc")


def _methods(kind: type) -> dict[str, Any]:
    """Equinox wraps each method, and keeps the function as `method`."""
    members = {name: member for name, member in vars(kind).items() if not name.startswith("__")}
    unwrapped = {
        name: getattr(member, "method", member) for name, member in sorted(members.items())
    }
    return {name: member for name, member in unwrapped.items() if callable(member)}
