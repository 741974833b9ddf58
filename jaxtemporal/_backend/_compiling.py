"""`jit`, with the compiler options that suit each kind of program on a CPU.

The options only change how fast a program compiles and runs, so any that this jaxlib does not know
are left out. JAX takes options only outside all transforms; inside one, the caller's own apply.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

from ._devices import on_cpu, placed
from ._programs import fetch_program
from ._sharding import call_unsharded, may_be_split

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
_MOST_SMALL_ENTRIES = 2**15

# A quarter of the time to compile, and nine times the time to run.
_UNOPTIMISED: Options = {"xla_backend_optimization_level": 0}
_solving_once = False


@contextlib.contextmanager
def solving_once() -> Iterator[None]:
    """Leave small solves unoptimised, as suits a process that makes each only a few times."""
    global _solving_once
    before, _solving_once = _solving_once, True
    try:
        yield
    finally:
        _solving_once = before


def is_eager(*trees: object) -> bool:
    """Whether every value is known now, rather than traced by a transform."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def shared_length(length: int, width: int = 1) -> int:
    """A length to pad rows of `width` numbers to, so that nearby lengths share a program.

    It adds at most a quarter, unless the whole is then still small.
    """
    small = min(4096, 2**20 // width)
    return small if length <= small else length + -length % (1 << max(length.bit_length() - 3, 0))


def _jit(
    function: Callable[..., Tree],
    *,
    light_if_small: bool,
    one_core: bool = False,
    static_argnums: int | tuple[int, ...] = (),
    donate_argnums: int | tuple[int, ...] = (),
) -> Callable[..., Tree]:
    static = (static_argnums,) if isinstance(static_argnums, int) else static_argnums
    owner = function, light_if_small, one_core, static, donate_argnums

    def make(first: Any) -> Callable[[bool], Callable[..., Tree]]:
        sizes = (getattr(leaf, "size", 1) for leaf in jax.tree.leaves(first))
        light = light_if_small and max(sizes, default=0) <= _MOST_SMALL_ENTRIES
        wanted = _WIDE | (_LIGHT if light else {}) | (_ONE_CORE if one_core else {})
        wanted |= _UNOPTIMISED if light and _solving_once and not one_core else {}

        # JAX keeps programs under the function's identity, so this must be a new one.
        @functools.wraps(function)
        def own(*arguments: Any) -> Tree:
            return call_unsharded(function, *arguments)

        @functools.cache
        def jitted(with_options: bool) -> Callable[..., Tree]:
            options = dict(_known(*wanted.items())) if with_options else None
            return jax.jit(
                own, static_argnums=static, donate_argnums=donate_argnums, compiler_options=options
            )

        return jitted

    @functools.wraps(function)
    def call(*arguments: Any) -> Tree:
        leaves, structure = jax.tree.flatten(arguments)
        eager = is_eager(leaves) and is_eager(_traced_inside_jit())
        shapes = [getattr(leaf, "shape", ()) for leaf in leaves]
        key = owner, _solving_once, structure, *shapes, *[arguments[i] for i in static]
        # Under `vmap` one key covers every size of batch, so it would grow for ever if renewed.
        jitted = fetch_program(key, lambda: make(arguments[0]), renew=eager)
        if not eager or on_cpu():
            return jitted(eager)(*arguments)
        with placed(max(map(math.prod, shapes), default=0) <= _MOST_SMALL_ENTRIES, leaves):
            return jitted(on_cpu())(*arguments)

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


# A tracer inside a `jit`, even one whose arguments do not reach the caller. Every call needs it, so
# it is wrapped, which hides it when the package's plain `jit`s are released.
_traced_inside_jit = functools.partial(jax.jit(lambda: jnp.zeros(())))


def call_compiled(owner: Hashable, function: Callable[..., Tree], *arguments: object) -> Tree:
    """Call a function as `equinox.filter_jit` would. Programs are shared within one `owner`."""
    arrays, others = eqx.partition(arguments, eqx.is_array)
    leaves, structure = jax.tree.flatten(others)
    return _call_with(arrays, (owner, function, tuple(leaves), structure))


@functools.partial(jit_solver, static_argnums=1)
def _call_with(arrays: tuple, static: tuple) -> Any:
    _, function, leaves, structure = static
    return function(*eqx.combine(arrays, structure.unflatten(leaves)))


def as_one_kernel(loop: Callable[..., Tree], *arguments: object) -> Tree:
    """Have a CPU compile a loop whole, where it would launch each operation of each turn.

    XLA does this unasked only for loops that touch under a kilobyte. The loop may not scatter, sort
    or call a library; see `fits_one_kernel`. Nor can one kernel exchange data among devices.
    """
    # jaxlib 0.11 aborts on such kernels, and 0.12 gains under 5% from them.
    if not on_cpu() or may_be_split(arguments) or jax.__version_info__ >= (0, 11):
        return loop(*arguments)
    return _call_apart(loop, arguments, xla_cpu_small_call="true")


def written_out(arrays: Tree) -> Tree:
    """Have a CPU store these arrays, where it would fuse the work behind them into every reader."""
    if not on_cpu() or may_be_split(arrays):
        return arrays
    if jax.__version_info__ >= (0, 11):
        return jax.lax.optimization_barrier(arrays)
    # jaxlib 0.10 drops a barrier before it fuses, but not a call.
    return _call_apart(jax.lax.optimization_barrier, (arrays,))


def _call_apart(function: Callable[..., Tree], arguments: tuple, **marks: str) -> Tree:
    """A call that XLA does not inline. The marks are on it alone, not on the operations inside."""
    marks["inlineable"] = "false"

    def unmarked(*arguments: object) -> Tree:
        with set_xla_metadata(**dict.fromkeys(marks)):
            return function(*arguments)

    with set_xla_metadata(**marks):
        return jax.jit(unmarked)(*arguments)
