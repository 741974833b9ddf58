"""Fingerprints of a sweep's arguments, by which saved progress is matched to the call that made it.

A value is read as a tree. Each node has a label and children, and the fingerprint is the SHA-256 of
the labels in depth-first order. Saved sweeps hold these fingerprints, so none may ever change.

- The package's own objects count by class name and public fields, not by their code, so that a
  fingerprint lasts from one release to the next.
- A simulator's functions count by their traced operations and the numbers in them. A `Simulator`
  traces them once, when it is made, and runs that trace from then on. Their source could mislead,
  since a global that they read may have changed since.
- A user's other code, such as a design or an estimator, counts by its source: its bytecode and all
  the values that it names. It has no single trace, since its methods are traced anew for each
  model and horizon, and some of them run as plain Python.
"""

import dataclasses
import functools
import hashlib
import re
import sys
from collections.abc import Iterable, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType

import jax
import numpy as np

from .._backend import Traced
from ..markov import Graph, Pattern, Simulator, System

# Code from these packages and from the standard library counts by its name alone.
_LIBRARIES = {"chex", "equinox", "jax", "jaxlib", "jaxtemporal", "numpy", "optax", "scipy"}


def fingerprint(value: object) -> str:
    """A hash that is the same in every process, and changes if the value or its code is edited."""
    hashed = hashlib.sha256()

    def visit(node: object, ancestors: set[int]) -> None:
        label, children = _label_and_children(node)
        data = label if isinstance(label, bytes) else repr(label).encode()
        hashed.update(len(data).to_bytes(8, "little") + data)
        # Code can refer to itself, so a cycle is cut where it closes.
        ancestors = ancestors | {id(node)}
        for child in children:
            if id(child) not in ancestors:
                visit(child, ancestors)

    visit(value, set())
    return hashed.hexdigest()


def as_in_version_1(system: System) -> System:
    """Without the features and covariates that `ride_hailing` has since gained."""
    if not isinstance(system, Simulator):
        return system
    return system.with_fields(step=system.step.only_first(2), features=None)


def _label_and_children(value: object) -> tuple[object, Iterable[object]]:
    match value:
        # Data.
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
            return sorted(map(fingerprint, value)), ()
        case Graph():
            return "graph", [value.successors]
        # A simulator's function, by the hash of its operations.
        case Traced():
            return "fields", ("Traced", {"numbers": value.numbers, "program": value.program.digest})
        # Source code.
        case CodeType():
            return value.co_code, (value.co_names, value.co_consts)
        case ModuleType():
            return value.__name__, ()
        case type():
            return value.__name__, [_members(kind) for kind in value.__mro__ if is_users(kind)]
        case FunctionType(__code__=code) if is_users(value):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            named = _globals_named(code, value.__globals__)
            return "function", (code, value.__defaults__, value.__kwdefaults__, cells, named)
        case functools.partial():
            return "partial", (value.func, value.args, value.keywords)
        case property():
            return "property", [value.fget]
        case MethodType():
            return "method", (value.__func__, value.__self__)
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if _matters(field, value)]
        return "fields", (type(value), {name: getattr(value, name) for name in names})
    # `jit` and the like keep a function as `__wrapped__`, and Equinox keeps a method as `method`.
    if wrapped := getattr(value, "__wrapped__", None) or getattr(value, "method", None):
        return "wrapper", [wrapped]
    if is_users(type(value)) and hasattr(value, "__dict__"):
        return "object", (type(value), vars(value))
    # A library's function or object. Its address differs in each process.
    return re.sub(r" at 0x\w+", "", repr(value)), ()


def _matters(field: dataclasses.Field, owner: object) -> bool:
    """Whether a field is hashed. All those of a user's class are, unless `added` since version 1.

    In the package's classes, private fields follow from the public ones. An option left at None, or
    a dense pattern, is skipped, so that a release can add an option and keep saved sweeps valid.
    """
    value = getattr(owner, field.name)
    unused = value is field.default is None or type(value) is Pattern
    if unused and field.metadata.get("added"):
        return False
    return is_users(type(owner)) or not (unused or field.name.startswith("_"))


def is_users(thing: type | FunctionType | ModuleType) -> bool:
    module = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__ or ""
    package = module.partition(".")[0]
    return package not in _LIBRARIES and package not in sys.stdlib_module_names


def _members(kind: type) -> dict[str, object]:
    members = sorted(vars(kind).items())
    return {name: each for name, each in members if not name.startswith(("__", "_abc"))}


def _globals_named(code: CodeType, namespace: dict[str, object]) -> list[object]:
    """The globals that code and its inner functions name, also by way of the user's modules."""
    named = [namespace[name] for name in code.co_names if name in namespace]
    for module in [each for each in named if isinstance(each, ModuleType) and is_users(each)]:
        named += [vars(module)[name] for name in code.co_names if name in vars(module)]
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return named + [_globals_named(each, namespace) for each in inner]
