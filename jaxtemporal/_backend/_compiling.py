"""`jit`, with the compiler options that suit each kind of program on a CPU.

The options only change how fast a program compiles and runs, so any that this jaxlib does not know
are left out. JAX takes options only outside all transforms; inside one, the caller's own apply.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

from ._devices import on_cpu
from ._threads import exclusive

Tree = TypeVar("Tree")
Options = dict[str, bool | int | str]

_WIDE: Options = {"xla_cpu_prefer_vector_width": 512}
# For work that has a core to itself. XLA would share out its kernels, at up to ten times the cost.
_ONE_CORE: Options = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
# These halve the time to compile. Level 1 is quicker still, but LLVM aborts on some kernels.
_LIGHT: Options = {"xla_backend_optimization_level": 2, "xla_llvm_disable_expensive_passes": True}
if jax.__version_info__ < (0, 11):
    _LIGHT["xla_cpu_use_fusion_emitters"] = False
# On arrays larger than this, the light options can double the time of a solve.
_MOST_SMALL_ENTRIES = 2**14


def is_eager(*trees: object) -> bool:
    """Whether every value is known now, rather than traced by a transform."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def _jit(
    function: Callable[..., Tree], *, light_if_small: bool, one_core: bool = False, **arguments: Any
) -> Callable[..., Tree]:
    plain = jax.jit(function, **arguments)

    @exclusive
    @functools.cache
    def with_options(light: bool) -> Callable[..., Tree]:
        wanted = _WIDE | (_LIGHT if light else {}) | (_ONE_CORE if one_core else {})
        return jax.jit(function, compiler_options=dict(_known(*wanted.items())), **arguments)

    @functools.wraps(function)
    def call(first: Any, *others: Any) -> Tree:
        leaves = jax.tree.leaves(first)
        if not (is_eager(_traced_inside_jit(), leaves, others) and on_cpu()):
            return plain(first, *others)
        is_small = all(getattr(leaf, "size", 1) <= _MOST_SMALL_ENTRIES for leaf in leaves)
        return with_options(light_if_small and is_small)(first, *others)

    return call


# For hundreds of small kernels, which compile lightly if the first argument is small.
jit_solver = functools.partial(_jit, light_if_small=True)
# For a few kernels that take all the time.
jit_loop = functools.partial(_jit, light_if_small=False)


@functools.cache
def _known(*options: tuple[str, Any]) -> list[tuple[str, Any]]:
    """The options with which this jaxlib compiles an empty program."""
    try:
        jax.jit(lambda: (), compiler_options=dict(options)).lower().compile()
    except (RuntimeError, ValueError, TypeError):
        return [option for option in options if len(options) > 1 and _known(option)]
    return list(options)


@jax.jit
def _traced_inside_jit() -> jax.Array:
    """A tracer inside a `jit`, even one whose arguments do not reach the caller."""
    return jnp.zeros(())


def call_compiled(owner: Hashable, function: Callable[..., Tree], *arguments: object) -> Tree:
    """Call a function as `equinox.filter_jit` would, but keep only the latest few programs.

    This is for large programs that are seldom used again. Kept for ever, a few dozen exhaust the
    memory maps that a process may have. Calls share a program only if they have the same `owner`.
    """
    arrays, others = eqx.partition(arguments, eqx.is_array)
    leaves, structure = jax.tree.flatten(others)
    return _recent_program(owner, function, tuple(leaves), structure)(arrays)


@functools.lru_cache(maxsize=8)
def _recent_program(
    owner: Hashable, function: Callable[..., Tree], leaves: tuple, structure: Any
) -> Callable[..., Tree]:
    return jit_solver(lambda arrays: function(*eqx.combine(arrays, structure.unflatten(leaves))))


def as_one_kernel(loop: Callable[..., Tree], *arguments: object) -> Tree:
    """Have a CPU compile a loop whole, where it would launch each operation of each turn.

    XLA does this unasked only for loops that touch under a kilobyte. The loop may not scatter, sort
    or call a library; see `fits_one_kernel`.
    """
    if not on_cpu():
        return loop(*arguments)
    marks = {"xla_cpu_small_call": "true", "inlineable": "false"}

    def unmarked(*arguments: object) -> Tree:
        with set_xla_metadata(**dict.fromkeys(marks)):
            return loop(*arguments)

    with set_xla_metadata(**marks):
        return jax.jit(unmarked)(*arguments)
