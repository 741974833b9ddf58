"""`jit`, with the compiler settings that suit each kind of program on a CPU.

JAX takes such settings only outside all transforms. Inside one, the user's own apply.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

from ._devices import on_cpu

Tree = TypeVar("Tree")

_WIDE = {"xla_cpu_prefer_vector_width": 512}
# For work that has a core to itself. XLA would share out its kernels, at up to ten times the cost.
_ONE_CORE = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
# Level 1 would be sooner still, but LLVM aborts on some kernels with it.
_SOON = {"xla_backend_optimization_level": 2, "xla_llvm_disable_expensive_passes": True}
if jax.__version_info__ < (0, 11):
    _SOON["xla_cpu_use_fusion_emitters"] = False
# Beyond this, the lighter settings can double the time of a solve.
_MOST_SMALL_ENTRIES = 2**14


def jit_solver(
    function: Callable[..., Tree], *, one_core: bool = False, **options: Any
) -> Callable[..., Tree]:
    """For hundreds of small kernels. If the first argument is small, they are compiled lightly."""
    return _jit(function, _SOON, one_core, options)


def jit_loop(
    function: Callable[..., Tree], *, one_core: bool = False, **options: Any
) -> Callable[..., Tree]:
    """For a few kernels that take all the time."""
    return _jit(function, {}, one_core, options)


def _jit(
    function: Callable[..., Tree], if_small: dict, one_core: bool, options: dict
) -> Callable[..., Tree]:
    cores = _ONE_CORE if one_core else {}
    plain = jax.jit(function, **options)
    small = large = jax.jit(function, compiler_options=_WIDE | cores, **options)
    if if_small:
        small = jax.jit(function, compiler_options=_WIDE | if_small | cores, **options)

    @functools.wraps(function)
    def call(first: Any, *others: Any) -> Tree:
        leaves = jax.tree.leaves(first)
        if not (is_eager(_traced_inside_jit(), leaves, others) and on_cpu()):
            return plain(first, *others)
        is_small = all(getattr(leaf, "size", 1) <= _MOST_SMALL_ENTRIES for leaf in leaves)
        return (small if is_small else large)(first, *others)

    return call


@jax.jit
def _traced_inside_jit() -> jax.Array:
    return jnp.zeros(())


def as_one_kernel(loop: Callable[..., Tree], *arguments: Any) -> Tree:
    """Have a CPU compile a loop whole, where it would launch each operation of each turn.

    XLA does this unasked only for loops that touch under a kilobyte. The loop may not scatter, sort
    or call a library.
    """
    if not on_cpu():
        return loop(*arguments)
    marks = {"xla_cpu_small_call": "true", "inlineable": "false"}

    def unmarked(*arguments: Any) -> Tree:
        with set_xla_metadata(**dict.fromkeys(marks)):
            return loop(*arguments)

    with set_xla_metadata(**marks):
        return jax.jit(unmarked)(*arguments)


def is_eager(*trees: Any) -> bool:
    """Whether every value is known now, rather than traced by a transform."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))
