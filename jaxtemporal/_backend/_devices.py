"""The machine's devices, cores and memory, and the other hosts."""

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax
import numpy as np
import psutil

Tree = TypeVar("Tree")


def local_devices() -> tuple[jax.Device, ...]:
    """This host's devices, or only the one that `jax.default_device` names."""
    chosen = jax.default_device.value
    return (chosen,) if isinstance(chosen, jax.Device) else tuple(jax.local_devices(backend=chosen))


def on_cpu() -> bool:
    """Whether new work runs on the CPU rather than on an accelerator."""
    return local_devices()[0].platform == "cpu"


def workers() -> int:
    """How many programs to run at once. XLA runs a loop on one core, but fills a GPU alone."""
    if not on_cpu():
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, thread_name_prefix="jaxtemporal")


def fill_on_cores(
    compute: Callable[[int], Tree],
    total: int,
    size: int,
    threads: int,
    progress: Callable[[int], object] | None = None,
) -> Tree:
    """Build `total` rows from `compute(start)`, which gives `size` of them, on several threads.

    Parts of one size share one compilation, so the last part overlaps the one before it.
    `progress` is told the number of new rows after each part. The result is in NumPy arrays.
    """
    # These settings are thread-local: a worker would silently fall back to float32.
    x64, device = jax.enable_x64.value, jax.default_device.value
    lock = threading.Lock()
    outputs: list[Tree] = []

    def fill(start: int) -> int:
        first = max(min(start, total - size), 0)
        with jax.enable_x64(x64), jax.default_device(device):
            part = jax.tree.map(np.asarray, compute(first))
        with lock:
            if not outputs:
                outputs.append(jax.tree.map(lambda leaf: _aligned(leaf, total), part))
        stop = min(start + size, total)
        for output, leaf in zip(jax.tree.leaves(outputs), jax.tree.leaves(part), strict=True):
            output[start:stop] = leaf[start - first : stop - first]
        return stop - start

    parts = [_pool(threads).submit(fill, start) for start in range(0, total, size)]
    try:
        for part in parts:
            rows = part.result()
            if progress is not None:
                progress(rows)
    finally:
        # After an interrupt, the queue must not go on working.
        for part in parts:
            part.cancel()
    return outputs[0]


def _aligned(like: np.ndarray, rows: int) -> np.ndarray:
    """An empty array on a 64-byte boundary, which JAX can adopt without a copy."""
    size = rows * like[0].nbytes
    buffer = np.empty(size + 64, np.uint8)
    start = -buffer.ctypes.data % 64
    return buffer[start : start + size].view(like.dtype).reshape(rows, *like.shape[1:])


def from_each_host(array: np.ndarray) -> np.ndarray:
    """Every process's array of this shape, along a new first axis. All of them must call it."""
    if jax.process_count() == 1:
        return array[None]
    from jax.experimental import multihost_utils

    # As bytes, since JAX might round 64-bit numbers to 32.
    gathered = multihost_utils.process_allgather(np.ascontiguousarray(array).view(np.uint8))
    return gathered.view(array.dtype).reshape(-1, *array.shape)


def free_memory() -> int:
    """Bytes that new arrays can take on the device."""
    stats = local_devices()[0].memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return psutil.virtual_memory().available


def check_memory(needed: int, request: str, remedy: str) -> None:
    """Refuse work that cannot fit, before any of it is done."""
    if needed > 2**26 and needed > (free := free_memory()):
        raise MemoryError(
            f"{request} would need about {needed / 1e9:,.1f} GB of memory, and "
            f"{free / 1e9:,.1f} GB is free. {remedy}"
        )


def exclusive(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """Let one thread at a time call a function that keeps a cache."""
    lock = threading.Lock()

    @functools.wraps(function)
    def call(*arguments: object, **options: object) -> Tree:
        with lock:
            return function(*arguments, **options)

    return call
