"""Work shared among a CPU's cores. XLA runs a loop on one core, so each core gets a thread."""

import contextlib
import functools
import operator
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np

from ._devices import on_cpu

Tree = TypeVar("Tree")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def workers() -> int:
    """How many programs to run at once. XLA runs a loop on one core, but fills a GPU alone."""
    return cores() if on_cpu() else 1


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
    compute = _with_these_settings(compute)
    lock = threading.Lock()
    outputs: list[Tree] = []

    def fill(start: int) -> int:
        first = max(min(start, total - size), 0)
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
            if progress:
                progress(rows)
    finally:
        # After an interrupt, the queue must not go on working.
        for part in parts:
            part.cancel()
    return outputs[0]


def side_by_side(jobs: Sequence[Callable[[], Tree]], threads: int) -> list[Tree]:
    """Run jobs so many at a time, if there are that many cores.

    The first one's error is raised first. An interrupt starts no more, and waits for none.
    """
    pool = ThreadPoolExecutor(min(threads, cores()), thread_name_prefix="jaxtemporal-job")
    try:
        return list(pool.map(_with_these_settings(operator.call), jobs))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _with_these_settings(compute: Callable[[Any], Tree]) -> Callable[[Any], Tree]:
    """Carry JAX's thread-local settings to a worker, which would fall back to float32, say."""
    # JAX has no public list of them.
    settings: list[Any] = list(filter(callable, jax.config._value_holders.values()))
    local = [(each, each.value) for each in settings if each.value is not each.get_global()]

    def call(job: Any) -> Tree:
        with contextlib.ExitStack() as stack:
            for setting, value in local:
                stack.enter_context(setting(value))
            return compute(job)

    return call


def _aligned(like: np.ndarray, rows: int) -> np.ndarray:
    """An empty array on a 64-byte boundary, which JAX can adopt without a copy."""
    size = rows * like[0].nbytes
    buffer = np.empty(size + 64, np.uint8)
    start = -buffer.ctypes.data % 64
    return buffer[start : start + size].view(like.dtype).reshape(rows, *like.shape[1:])


def exclusive(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """Let one thread at a time call a function that keeps a cache."""
    lock = threading.Lock()

    @functools.wraps(function)
    def call(*arguments: object, **options: object) -> Tree:
        with lock:
            return function(*arguments, **options)

    return call
