"""Batches of chains, cut into tiles that stay in a CPU's cache and shared among its cores."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from ._compiling import is_eager, jit_loop, written_out
from ._devices import on_cpu
from ._kernels import FEWEST_LANES, MOST_STATES_IN_LANES
from ._threads import fill_on_cores, workers

# Below this many matrix entries, starting a thread costs more than it saves.
_FEWEST_SHARED_ENTRIES = 2**17
# Parts this small reuse their memory, where larger ones would fault in fresh pages.
_PART_ENTRIES = 2**19
# jaxlib keeps a batched LAPACK call on one thread if it takes fewer operations than this.
_UNSHARED_FLOPS = 200_000


def _tile_size(states: int) -> int:
    return 256 if states <= 6 else 64 if states <= MOST_STATES_IN_LANES else 8


def map_in_tiles(function: Callable[..., Any], states: int, *batches: Any) -> Any:
    """Apply a batched function to tiles of the leading axis, sized for chains of so many states."""
    size = _tile_size(states)
    if len(jax.tree.leaves(batches)[0]) < 2 * size or not on_cpu():
        return function(*batches)
    return _map_in_parts(function, size, *batches)


def vmap_in_tiles(function: Callable[..., Any], states: int, *batches: Any) -> Any:
    """`vmap` a function of one chain, a tile at a time."""
    # XLA may not vectorise a kernel that cuts out its own tile, which is then eight times slower.
    return map_in_tiles(lambda *tile: jax.vmap(function)(*written_out(tile)), states, *batches)


def _map_in_parts(function: Callable[..., Any], size: int, *batches: Any) -> Any:
    chains = len(jax.tree.leaves(batches)[0])
    if chains <= size:
        return function(*batches)
    tiles = -(-chains // size)

    def cut(array: Array) -> Array:
        padding = [(0, tiles * size - chains)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding, mode="edge").reshape(tiles, size, *array.shape[1:])

    results = lax.map(lambda tile: function(*tile), jax.tree.map(cut, batches))
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[:chains], results)


def flat_vmap(batched: Callable[..., Any]) -> Callable[..., Any]:
    """Have `vmap` merge its axis into the leading one of a function that is already batched."""
    merging = jax.custom_batching.custom_vmap(batched)

    @merging.def_vmap
    def merge(size: int, has_axes: list[bool], *arrays: Array) -> tuple[Any, Any]:
        merged = [
            lax.collapse(array if has_axis else lax.broadcast(array, (size,)), 0, 2)
            for array, has_axis in zip(arrays, has_axes, strict=True)
        ]
        results = jax.tree.map(lambda x: x.reshape(size, -1, *x.shape[1:]), merging(*merged))
        return results, jax.tree.map(lambda _: True, results)

    return merging


def in_small_batches(solve: Callable[..., Any]) -> Callable[..., Any]:
    """Under `vmap`, give LAPACK too few matrices at a time for it to share them among threads.

    It would block one of XLA's threads meanwhile, and the process hangs if all of them are blocked.
    """

    @flat_vmap
    def batched(matrices: Array, *targets: Array) -> Any:
        count, rows, columns = matrices.shape
        flops = 2 * rows * (columns + targets[0].shape[-1]) ** 2
        size = max(_UNSHARED_FLOPS // flops, 1) if on_cpu() else count
        return _map_in_parts(jax.vmap(solve), size, matrices, *targets)

    return lambda *arrays: jax.tree.map(lambda x: x[0], batched(*(x[None] for x in arrays)))


def over_chains(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lift a function of one chain, written for lanes, to leading batch axes.

    Its first argument is the transitions. The others have the same leading axes, or are scalars.
    """

    def on_tile(*arrays: Array) -> Any:
        chains, states = arrays[0].shape[:2]
        if chains < FEWEST_LANES or states > MOST_STATES_IN_LANES:
            return jax.vmap(function)(*arrays)
        results = function(*(jnp.moveaxis(array, 0, -1) for array in arrays))
        return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), results)

    def batched(*arrays: Array) -> Any:
        batch = arrays[0].shape[:-2]
        if not batch:
            return function(*arrays)
        full = (array if array.ndim else lax.broadcast(array, batch) for array in arrays)
        flat = (lax.collapse(array, 0, len(batch)) for array in full)
        results = map_in_tiles(on_tile, arrays[0].shape[-1], *flat)
        return jax.tree.map(lambda leaf: leaf.reshape(batch + leaf.shape[1:]), results)

    whole, in_part = jit_loop(batched), jit_loop(batched, one_core=True)

    def on_all_cores(*arrays: Array) -> Any:
        chains, states = arrays[0].shape[0], arrays[0].shape[-1]
        entries = arrays[0].size
        shared = arrays[0].ndim > 2 and chains > 1 and entries >= _FEWEST_SHARED_ENTRIES
        if not (shared and on_cpu() and is_eager(arrays)):
            return whole(*arrays)
        size = math.ceil(chains / (workers() * math.ceil(entries / workers() / _PART_ENTRIES)))
        if size > (tile := _tile_size(states)):
            size = min(size + -size % tile, chains)
        views = [np.asarray(array) for array in arrays]

        def solve(start: int) -> Any:
            part = slice(start, start + size)
            return in_part(*(view[part] if view.ndim else view for view in views))

        return jax.device_put(fill_on_cores(solve, chains, size, workers()))

    return on_all_cores
