"""Products, sums, look-ups and loops, each spelled in the way that XLA makes fast.

Several take either one chain or many side by side on a last axis, the *lanes*. A row of 4 or 8
numbers is too short for a CPU's vector unit, and `vmap` puts its batch first, where XLA cannot
vectorise over it. Code written with these helpers runs in either layout.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, UInt32

from ._compiling import as_one_kernel
from ._devices import on_cpu
from ._sharding import may_be_split

# XLA unrolls shorter loops instead of vectorising them.
FEWEST_LANES = 48
MOST_STATES_IN_LANES = 24
# Many rows this short are added up term by term, which XLA fuses.
_FEW_SLOTS = 12


def fused_sum(array: Array, axis: int) -> Array:
    """Spelled so that XLA fuses it. A plain sum goes to a library call, three times slower here."""
    if may_be_split(array):  # Only a plain sum can span devices.
        return array.sum(axis, dtype=array.dtype)
    return lax.reduce(array, array.dtype.type(0), lambda total, term: total - (-term), (axis,))


def row_sums(matrix: Float[Array, "S D *lanes"]) -> Float[Array, "S *lanes"]:
    if matrix.shape[1] <= _FEW_SLOTS < len(matrix) // _FEW_SLOTS:
        return add_up(matrix.swapaxes(0, 1))
    if matrix.ndim == 2:
        return matmul(matrix, jnp.ones(matrix.shape[1], matrix.dtype))
    return fused_sum(matrix, 1)


def cell_sums(by_edge: Float[Array, "A S D"]) -> Float[Array, "A S"]:
    return jax.vmap(row_sums)(by_edge)


def matvec(matrix: Float[Array, "S S *lanes"], vector: Array) -> Float[Array, "S *lanes"]:
    return matmul(matrix, vector) if matrix.ndim == 2 else fused_sum(matrix * vector[None], 1)


def vecmat(vector: Array, matrix: Float[Array, "S S *lanes"]) -> Float[Array, "S *lanes"]:
    return matmul(vector, matrix) if matrix.ndim == 2 else fused_sum(vector[:, None] * matrix, 0)


def dot(left: Float[Array, "S *lanes"], right: Array) -> Float[Array, "*lanes"]:
    return matmul(left, right) if left.ndim == 1 else fused_sum(left * right, 0)


def one_hot(state: Array, states: int) -> Bool[Array, "S *lanes"]:
    return lax.broadcasted_iota(state.dtype, (states, *state.shape), 0) == state[None]


def diagonal(matrix: Float[Array, "S S *lanes"]) -> Float[Array, "S *lanes"]:
    return lax.collapse(matrix, 0, 2)[:: len(matrix) + 1]


# A GPU would otherwise round the factors to TF32.
matmul = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)
einsum = functools.partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)


def add_up(terms: Iterable[Array]) -> Array:
    """A sum of a few arrays, spelled out so that XLA fuses it with the work around it."""
    return functools.reduce(operator.add, terms)


def constant(table: np.ndarray) -> Array:
    """A large table, hidden from XLA, which would take minutes to fold the work on it."""
    return jax.lax.optimization_barrier(jnp.asarray(table))


def look_up(table: Array, index: Any) -> Array:
    """A gather with no checks, for indices that are in range by construction."""
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def add_at(sums: Array, index: Array, terms: Array) -> Array:
    """A scatter of terms, which drops those whose index is past the end."""
    return sums.at[index].add(terms, mode="drop", wrap_negative_indices=False)


def greatest(values: Array) -> Array:
    """A place of the greatest value. `argmax` is not vectorised, and takes five times as long."""
    return jnp.where(values == values.max(), jnp.arange(len(values), dtype=jnp.int32), 0).max()


@jax.custom_batching.custom_vmap
def greatest_in_batch(count: Array) -> Array:
    """Under `vmap`, one value for all elements, so that a loop on it keeps them in step."""
    return count


@greatest_in_batch.def_vmap
def _(size: int, has_axes: list[bool], counts: Array) -> tuple[Array, bool]:
    return greatest_in_batch(counts.max()), False


# The steps that the simulator takes, and estimators read, at a time.
BLOCK = 64
# The blocks that keep a large GPU busy, and that outweigh a CPU's cost of launching their kernels.
_FULL_CARD, _FULL_CORE = 2**18, 32
# The steps in a GPU's kernel. More are no faster, and an adaptive design's take minutes to compile.
_UNROLLED = 16


def scan_steps(
    take: Callable[[Any, Any], tuple[Any, Any]], carry: Any, steps: Any, *, whole: bool = True
) -> Any:
    """`lax.scan` over a block, in few kernels: on a CPU, in one if it may be compiled `whole`."""
    if not on_cpu():
        return lax.scan(take, carry, steps, unroll=_UNROLLED)
    scan = functools.partial(lax.scan, take)
    return as_one_kernel(scan, carry, steps) if whole else scan(carry, steps)


def sum_of_products(
    left: Float[Array, "T I lanes"], right: Float[Array, "T J lanes"]
) -> Float[Array, "I J lanes"]:
    """Of each step's outer product. In one sum, a CPU would first write all of them out."""
    if not on_cpu():
        return fused_sum(left[:, :, None] * right[:, None], 0)

    def add(total: Array, steps: tuple[Array, Array]) -> tuple[Array, None]:
        return total + add_up(x[:, None] * y[None] for x, y in zip(*steps, strict=True)), None

    together = math.gcd(len(left), 4)
    groups = tuple(each.reshape(-1, together, *each.shape[1:]) for each in (left, right))
    return scan_steps(add, jnp.zeros((left.shape[1], *right.shape[1:]), left.dtype), groups)[0]


def blocks_at_once(lanes: int) -> int:
    """How many of each lane's blocks to take together, so that few lanes keep the device busy."""
    return min(max((_FULL_CORE if on_cpu() else _FULL_CARD) // lanes, 1), 1024)


def scan_blocks(
    take: Callable[[Array, Any], tuple[Array, Array]],
    start: Array,
    steps: Any,
    valid: Array,
    whole: bool,
) -> Array:
    """The outputs of `scan_steps` over one or more blocks, which a GPU takes side by side.

    Each block starts from a guess, and then again from where the one before it ended, until no
    start changes. A chain forgets its start, so a few passes do, and never more than one a block.
    """
    if on_cpu() or (blocks := len(valid) // BLOCK) == 1:
        return scan_steps(take, start, steps, whole=whole)[1]
    steps = jax.tree.map(lambda each: each.reshape(blocks, BLOCK, -1).swapaxes(0, 1), steps)

    def correct(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        starts = carry[1]
        ends, outputs = scan_steps(jax.vmap(take), starts, steps)
        better = jnp.concatenate([start[None], ends[:-1]])
        return ((better != starts) & valid[::BLOCK]).any(), better, outputs

    guess = lax.broadcast(start, (blocks,))
    first = jnp.bool_(True), guess, lax.broadcast(guess, (BLOCK,))
    *_, outputs = lax.while_loop(lambda carry: carry[0], correct, first)
    return lax.collapse(outputs.swapaxes(0, 1), 0, 2)


def scatter(sums: Array, counters: UInt32[Array, "T lanes"], valid: Array, terms: Any) -> Array:
    """Add each valid step's term to the one of its lane's sums that its counter picks."""
    lanes, size = sums.shape
    position = lax.iota(jnp.uint32, counters.size)
    if on_cpu():
        # XLA vectorises the indices only if they are made flat.
        step, lane = divmod(position, lanes)
    else:
        # Neighbouring threads then add to neighbouring sums, which is up to four times faster.
        lane, step = divmod(position, len(counters))
        counters, terms = counters.T, jnp.transpose(terms)
    index = jnp.where(step < valid.sum(dtype=jnp.uint32), lane * size + counters.ravel(), sums.size)
    terms = jnp.broadcast_to(terms, counters.shape).ravel()
    flat = add_at(sums.ravel(), index, terms)
    return flat.reshape(sums.shape)


def high_word(word: UInt32[Array, "..."], factor: np.uint32) -> UInt32[Array, "..."]:
    """The upper half of the 64-bit product of two 32-bit words."""
    if jax.local_device_count() == 1 or jax.__version_info__ >= (0, 12):
        return lax.mulhi(word, factor)
    # Twice as slow, but jaxlib 0.10 cannot compile `mulhi` for several devices.
    high, low, upper, lower = word >> 16, word & 0xFFFF, factor >> 16, factor & 0xFFFF
    middle = high * lower + (low * lower >> 16)
    return high * upper + (middle >> 16) + ((middle & 0xFFFF) + low * upper >> 16)
