"""Run the driver on every device and core of this host, or inside a user's own program."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int

from .._backend import fill_on_cores, is_eager, jit_loop, jit_solver
from .._base import is_ours
from ..estimators import Estimator, TallyEstimator
from ..inference import Estimate
from ..markov import Simulator
from ._conclusions import conclude_reading, conclude_tallies, count_visits, visited_core
from ._driver import begin, go_on
from ._layout import Layout
from ._setup import Setup
from ._stepping import check_faults
from ._tile import Tile, seen_by

_AXIS = "replications"
_LOCK = threading.Lock()


class Outcome(NamedTuple):
    """Replications as they stand at one horizon, with a result for each estimator."""

    estimates: list[Estimate]
    visits: Int[Array, "*replications A S"]


def launch(
    setups: Sequence[Setup],
    estimators: Sequence[Estimator],
    horizons: Sequence[int],
    replications: range,
    layout: Layout,
    progress: Callable[[int], object] | None = None,
) -> list[Outcome]:
    """An outcome for each horizon, in NumPy arrays with leading axes (replication, setup)."""
    devices, threads, lanes, stack = layout
    noisy = np.bool_(any(setup.noisy and np.asarray(setup.noisy.total) for setup in setups))
    setup = setups[0]
    if stack > 1:
        filled = [*setups] + [setup] * (stack - len(setups))
        setup = jax.tree.map(lambda *leaves: jax.device_put(np.stack(leaves)), *filled)
    if len(devices) > 1:
        everywhere = NamedSharding(_mesh(devices), PartitionSpec())
        setup, estimators = jax.device_put((setup, estimators), everywhere)

    def compiled(stage: Callable[..., Any], **static: Any) -> Callable[..., Any]:
        # Threads that each made their own program would each compile it.
        with _LOCK:
            return _program(stage, devices=devices, stacked=stack > 1, **static)

    def by_replication(leaf: Array) -> np.ndarray:
        inner = leaf.shape[1 + (len(devices) > 1) + (stack > 1) :]
        array = np.asarray(leaf).reshape(len(devices), stack, lanes, *inner)[:, : len(setups)]
        return array.swapaxes(1, 2).reshape(layout.replications, len(setups), *inner)

    def run(offset: int) -> list[Outcome]:
        first = replications.start + offset + lanes * np.arange(len(devices), dtype=np.int32)
        first = first[:, None].repeat(stack, axis=1).squeeze()
        tile = _run_tile(compiled, setup, estimators, horizons, noisy, first, lanes)
        return jax.tree.map(by_replication, tile)

    return fill_on_cores(run, len(replications), layout.replications, threads, progress)


@jax.jit(static_argnums=(3, 4))
def run_traced(
    setup: Setup, estimator: Estimator, steps: Array, lanes: int, replications: int
) -> Outcome:
    """All replications in one program, a tile at a time."""

    def run(first: Array) -> Outcome:
        # Inside one program, a stage only needs its static arguments bound.
        inline, noisy = functools.partial, setup.has_noise
        return _run_tile(inline, setup, [estimator], [steps], noisy, first, lanes)[0]

    tiles = lax.map(run, jnp.arange(0, replications, lanes))
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[:replications], tiles)


def _run_tile(
    program: Callable[..., Callable[..., Any]],
    setup: Setup,
    estimators: Sequence[Estimator],
    horizons: Sequence[Any],
    noisy: Any,
    first: Any,
    lanes: int,
) -> list[Outcome]:
    """Each stage is its own program, so that none is compiled again for what it does not use."""
    readers = tuple(each for each in estimators if not isinstance(each, TallyEstimator))
    tile = program(begin, lanes=lanes, tallied=len(readers) < len(estimators))(
        setup, first, readers
    )
    without_design = setup._replace(design=None, tables=None)  # type: ignore[arg-type]
    halts = tile.walk.hidden is not None and is_eager(tile)
    outcomes = []
    for start, stop in zip([0, *horizons], horizons, strict=False):
        tile, visits = program(_reach, halts=halts)(setup, tile, readers, noisy, start, stop)
        if halts and isinstance(setup.model, Simulator):
            check_faults(setup.model, tile.walk.hidden)
        accumulators = iter(tile.walk.accumulators)
        # A user's estimator may know the states by their numbers.
        ours = [is_ours(each) for each in estimators if isinstance(each, TallyEstimator)]
        core = visited_core(setup.model, visits) if ours and all(ours) else None
        estimates = [
            program(conclude_tallies)(without_design, seen_by(tile), each, stop, core)
            if isinstance(each, TallyEstimator)
            else program(conclude_reading)(without_design, (next(accumulators), tile.status), each)
            for each in estimators
        ]
        outcomes.append(Outcome(estimates, visits))
    return outcomes


def _reach(setup: Setup, tile: Tile, *arguments: Any, halts: bool) -> tuple[Tile, Array]:
    tile = go_on(setup, tile, *arguments, halts=halts)
    return tile, count_visits(setup, seen_by(tile))


@functools.cache
def _program(
    stage: Callable[..., Any], *, devices: tuple[jax.Device, ...], stacked: bool, **static: Any
) -> Callable[..., Any]:
    """Compile `stage(setup, own, *shared)`, where `own` differs between devices and setups."""

    def on_stack(setup: Any, own: Any, shared: tuple) -> Any:
        def run(setup: Any, own: Any) -> Any:
            return stage(setup, own, *shared, **static)

        return (jax.vmap(run) if stacked else run)(setup, own)

    def on_device(setup: Any, own: Any, shared: tuple) -> Any:
        result = on_stack(setup, jax.tree.map(lambda leaf: leaf[0], own), shared)
        return jax.tree.map(lambda leaf: leaf[None], result)

    def on_devices(setup: Any, own: Any, *shared: Any) -> Any:
        if len(devices) == 1:
            return on_stack(setup, own, shared)
        split, whole = PartitionSpec(_AXIS), PartitionSpec()
        sharded = jax.shard_map(
            on_device,
            mesh=_mesh(devices),
            in_specs=(whole, split, whole),
            out_specs=split,
            check_vma=False,
        )
        return sharded(setup, own, shared)

    if stage is _reach:
        return jit_loop(on_devices, one_core=True, donate_argnums=1)
    return jit_solver(on_devices, one_core=True)


def _mesh(devices: tuple[jax.Device, ...]) -> Mesh:
    return Mesh(np.array(devices), (_AXIS,))
