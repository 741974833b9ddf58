"""One sweep on several processes joined by `jax.distributed`. With one process, all is local."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from .._backend import from_each_host

Tree = TypeVar("Tree")


def is_first() -> bool:
    """Whether this is the process that shows progress, and reads and writes the files."""
    return jax.process_index() == 0


def check_agreement(identity: dict[str, str]) -> None:
    """Processes that were given different sweeps would silently mix their results."""
    digests = np.array([list(bytes.fromhex(each)) for each in identity.values()], np.uint8)
    differs = (from_each_host(digests) != digests).any(axis=(0, 2))
    if names := [name for name, differ in zip(identity, differs, strict=True) if differ]:
        raise ValueError(
            f"Every process must run the same sweep, but they have other {' and '.join(names)}."
        )


def on_first(work: Callable[[], Tree]) -> Tree | None:
    """Do something on the first process. If it fails, the others raise too, rather than wait."""
    try:
        result = work() if is_first() else None
    except BaseException:
        from_each_host(np.ones(1, bool))
        raise
    if from_each_host(np.zeros(1, bool)).any():
        raise ValueError("The first process could not use the sweep's folder; its error says why.")
    return result


def from_first(tree: Tree) -> Tree:
    """The first process's arrays, on every process."""
    return jax.tree.map(lambda leaf: from_each_host(np.asarray(leaf))[0, ...], tree)


def share_out(replications: range, run: Callable[[range], Any]) -> Any:
    """Run an equal part on each process, and give all of them every result, in order."""
    if jax.process_count() == 1:
        return run(replications)
    size = -(-len(replications) // jax.process_count())
    first = replications.start + size * jax.process_index()
    return jax.tree.map(
        lambda leaf: from_each_host(leaf).reshape(-1, *leaf.shape[1:])[: len(replications)],
        run(range(first, first + size)),
    )
