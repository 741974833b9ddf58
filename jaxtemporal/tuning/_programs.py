"""Compile a search's programs, and keep only the latest few.

Each is large, and most are for a function that is used once. Kept for ever, as `jit` would keep
them, a few dozen exhaust the memory maps that a process may have.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax

from .._backend import jit_solver
from .._base import is_ours


def runner(objective: Any) -> Callable[..., Any]:
    """Gives `run(function, *arguments)`, which compiles like `equinox.filter_jit`.

    A user's function may read globals that change, so its programs serve only one search.
    """
    functions = filter(callable, jax.tree.leaves(objective))
    owner = None if is_ours(objective) and all(map(is_ours, functions)) else object()

    def run(function: Callable[..., Any], *arguments: Any) -> Any:
        arrays, others = eqx.partition(arguments, eqx.is_array)
        leaves, structure = jax.tree.flatten(others)
        return _program(function, tuple(leaves), structure, owner)(arrays)

    return run


@functools.lru_cache(maxsize=8)
def _program(function: Callable[..., Any], leaves: tuple, structure: Any, owner: Hashable) -> Any:
    return jit_solver(lambda arrays: function(*eqx.combine(arrays, structure.unflatten(leaves))))
