"""`jit`, with the compiler settings that suit each kind of program on a CPU.

JAX takes such settings only outside all transforms. Inside one, the user's own apply.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

from ._machine import on_cpu
from ._status import is_eager

Tree = TypeVar("Tree")

_WIDE = {"xla_cpu_prefer_vector_width": 512}
# For work that has a core to itself. XLA would share out its kernels, at up to ten times the cost.
_ONE_CORE = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
# Level 1 would be sooner still, but LLVM aborts on some kernels with it.
_SOON = {"xla_backend_optimization_level": 2, "xla_llvm_disable_expensive_passes": True}
if jax.__version_info__ < (0, 11):
    _SOON["xla_cpu_use_fusion_emitters"] = False


def jit_solver(
    function: Callable[..., Tree], *, one_core: bool = False, **options: Any
) -> Callable[..., Tree]:
    """For hundreds of small kernels, which then compile much sooner and run no slower."""
    return _jit(function, _WIDE | _SOON | (_ONE_CORE if one_core else {}), options)


def jit_loop(
    function: Callable[..., Tree], *, one_core: bool = False, **options: Any
) -> Callable[..., Tree]:
    """For a few kernels that take all the time."""
    return _jit(function, _WIDE | (_ONE_CORE if one_core else {}), options)


def _jit(function: Callable[..., Tree], settings: dict, options: dict) -> Callable[..., Tree]:
    plain = jax.jit(function, **options)
    tuned = jax.jit(function, compiler_options=settings, **options)

    @functools.wraps(function)
    def call(*arguments: Any) -> Tree:
        outermost = is_eager(_traced_inside_jit(), arguments)
        return (tuned if outermost and on_cpu() else plain)(*arguments)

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
