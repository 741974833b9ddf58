"""Lay replications out over devices, cores and memory, and run the driver on each tile.

No result depends on the layout.
"""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Int, PyTree

from .._backend import (
    BLOCK,
    Devices,
    blocks_at_once,
    calls_lapack,
    check_memory,
    copy_to_each,
    cores,
    exclusive,
    fill_on_cores,
    free_memory,
    is_eager,
    jit_loop,
    jit_solver,
    local_devices,
    on_cpu,
    on_each_device,
    placed,
    workers,
)
from .._base import Part, promised
from ..designs import Design, StatefulDesign, adapts
from ..estimators import Estimator, RunShape, needs_only_tally
from ..inference import BATCHES, Estimate
from ..markov import Core, Pattern, Sparse, System, core_around
from ._concluding import conclude_reading, conclude_tallies, count_visits
from ._driver import begin, go_on, update_designs
from ._dynamics import Dynamics, Tile
from ._fitting import conclude_in_batches
from ._random import Stream
from ._setup import Setup, dynamics_of

# On a CPU, a tile with more lanes or counters than this falls out of the cache.
_MOST_LANES, _MOST_COUNTERS = 256, 2**20
_MOST_TILE_BYTES = 2**29
# Fits of more entries than this repay a program made for their tile, which is a fifth quicker.
_MOST_IN_BATCHES = 2**21
# Updates are called one by one for as long as they average this many steps apart.
_STEPS_A_CALL = 32
# About the entries in the factors of a grid, for each state.
_FILL = 512
# Where steps are taken one at a time, a GPU needs this many lanes to match each core of a CPU.
# A simulator's lane counts once more for each so many bytes of its state.
_LANES_A_CORE, _BYTES_A_LANE = 1024, 256


class Layout(NamedTuple):
    """A tile gives each device `lanes` replications of each of `stack` simulations.

    `threads` tiles run at once. Their tallies may go to `conclude_in_batches`.
    """

    devices: Devices
    threads: int
    lanes: int
    stack: int
    in_batches: bool = False

    @property
    def replications(self) -> int:
        return self.lanes * len(self.devices)

    def placed(self) -> AbstractContextManager:
        return placed(self.devices[0].platform == "cpu")


class Outcome(NamedTuple):
    """Replications as they stand at one horizon, with a result for each estimator."""

    estimates: list[Estimate]
    visits: Int[Array, "*replications A S"]


def plan_layout(
    system: System,
    design: Design,
    estimators: Sequence[Estimator],
    replications: int,
    *,
    simulations: int = 1,
    kept: int = 0,
    eager: bool = True,
    inputs: object = None,
) -> Layout:
    """The largest tiles that the cache or the card holds, and that share out evenly.

    Args:
        simulations: how many of this shape are waiting, and could share a tile.
        kept: the number of replications whose results must fit in memory too.
        eager: whether the work is free to leave a GPU that it could not fill.
        inputs: the work's other arrays, which the caller may have committed to a device.
    """
    dynamics, adaptive = dynamics_of(system), adapts(design)
    one_stretch = dynamics.is_markov and not adaptive
    # Only counting can take many of a lane's blocks side by side.
    stepwise = not (one_stretch and all(map(needs_only_tally, estimators)))
    width = replications * system.num_units * (1 + dynamics.state_bytes // _BYTES_A_LANE)
    narrow = stepwise and width * (simulations if one_stretch else 1) < _LANES_A_CORE * cores()
    with placed(eager and narrow, (system, design, estimators, inputs) if eager else None):
        return _layout(dynamics, design, estimators, replications, simulations, kept)


def _layout(
    dynamics: Dynamics,
    design: Design,
    estimators: Sequence[Estimator],
    replications: int,
    simulations: int,
    kept: int,
) -> Layout:
    system, adaptive = dynamics.system, adapts(design)
    devices = local_devices()[:replications]
    threads = math.ceil(workers() / len(devices))
    parts: list[Part] = [dynamics, *estimators, *[design] * adaptive]
    unknown = [part for part in parts if not promised(part, "avoids_lapack")]
    if unknown and calls_lapack(_rehearse, unknown, RunShape.of(system)):
        devices, threads = devices[:1], 1
    units = system.num_units
    counters = units * dynamics.coding.size
    lane_bytes = units * _lane_bytes(dynamics, estimators, adaptive)
    # CPU devices all draw on one memory.
    at_once = threads * (len(devices) if on_cpu() else 1)
    kept_bytes = kept * result_bytes(system, len(estimators))
    request = f"{replications:,} replications of {system.num_states:,} states"
    check_memory(kept_bytes + at_once * lane_bytes, request, "Run fewer at a time, or use sweep.")

    most = min((free_memory() - kept_bytes) // (4 * at_once * lane_bytes), 2**31 // counters)
    if on_cpu():
        # A simulator launches several kernels at every step, whose cost more lanes share.
        widest = _MOST_LANES if dynamics.is_markov else 2 * _MOST_LANES // units
        in_cache = min(widest, max(_MOST_COUNTERS // counters, 64))
        most = min(most, in_cache, _MOST_TILE_BYTES // lane_bytes)
    most = 1 << max(most, 1).bit_length() - 1
    share = math.ceil(replications / (threads * len(devices)))
    lanes = math.ceil(share / math.ceil(share / most))
    # Rounded up to a power of two or a multiple of 32, which vectorise, and share compilations.
    lanes += -lanes % min(1 << (lanes - 1).bit_length(), 32)
    # Simulations can share a tile only if each is one stretch, or they would not keep in step.
    room = max(most // (lanes * blocks_at_once(lanes)), 1)
    stack = min(room, simulations) if dynamics.is_markov and not adaptive else 1
    stack = math.ceil(simulations / math.ceil(simulations / stack))
    entries = replications * simulations * system.num_states**2
    small = entries <= _MOST_IN_BATCHES and not system.pattern.is_large
    return Layout(devices, threads, lanes, stack, small and on_cpu() and len(devices) == 1)


def result_bytes(system: System, estimators: int) -> int:
    """The size of one replication's estimates and visits."""
    return system.num_arms * (4 * system.num_states + 4 * system.dtype.itemsize * estimators)


def _lane_bytes(dynamics: Dynamics, estimators: Sequence[Estimator], adaptive: bool) -> int:
    system, coding = dynamics.system, dynamics.coding
    readers = [each for each in estimators if not needs_only_tally(each)]
    accumulators = _accumulators.eval_shape(readers, RunShape.of(system)) if readers else []
    own = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(accumulators))
    own += 4 * coding.size + 64 * BLOCK * len(estimators) + 4 * dynamics.hidden_bytes
    # The numbers that a fit needs for each cell. A CPU fits large sparse chains one at a time.
    if not system.pattern.is_large:
        numbers = 12 * max(coding.width, system.num_states)
    elif not on_cpu():
        numbers = 12 * coding.width + _FILL
    else:
        numbers = 12 * coding.width if adaptive else 1
    numbers += 0 if dynamics.is_markov else 4 * BATCHES * coding.width
    return own + numbers * system.dtype.itemsize * system.num_arms * system.num_states


@jax.jit(static_argnums=1)
def _accumulators(readers: list[Estimator], shape: RunShape) -> list[PyTree]:
    return [reader.init(shape) for reader in readers]


@jax.jit(static_argnums=1)
def _rehearse(parts: list[Part], shape: RunShape) -> list[PyTree]:
    """Call each part's methods once, so that their operations can be looked at."""
    tally, block = shape.empty_tally(), shape.placeholder()

    def rehearse(part: Any) -> PyTree:
        if isinstance(part, Dynamics):
            lane = jnp.zeros(part.system.num_units, jnp.uint32)
            tile = Tile(Stream(lane, lane), lane, lane, lane[:, None])
            return part.init(tile, flushes=False, reads=False)
        if isinstance(part, Estimator):
            return part.finish(part.update(part.init(shape), block))
        if isinstance(part, StatefulDesign):
            part = part.revise(tally, part.observer.update(part.observer.init(shape), block))
        return part, part.update(jnp.ones(shape[:2], shape.dtype), tally)

    return list(map(rehearse, parts))


def launch(
    setups: Sequence[Setup],
    estimators: Sequence[Estimator],
    horizons: Sequence[int],
    replications: range,
    layout: Layout,
    progress: Callable[[int], object] | None = None,
) -> list[Outcome]:
    """An outcome for each horizon, in NumPy arrays with leading axes (replication, setup)."""
    (devices, threads, lanes, stack, in_batches), setup = layout, setups[0]
    if stack > 1:
        filled = [*setups] + [setup] * (stack - len(setups))
        with layout.placed():
            setup = jax.tree.map(lambda *leaves: jax.device_put(np.stack(leaves)), *filled)
    setup, estimators = copy_to_each((setup, estimators), devices)
    compiled = functools.partial(_compiled, devices=devices, stacked=stack > 1)

    def by_replication(leaf: Array) -> np.ndarray:
        inner = leaf.shape[1 + (len(devices) > 1) + (stack > 1) :]
        array = np.asarray(leaf).reshape(len(devices), stack, lanes, *inner)[:, : len(setups)]
        return array.swapaxes(1, 2).reshape(layout.replications, len(setups), *inner)

    def run(offset: int) -> list[Outcome]:
        first = replications.start + offset + lanes * np.arange(len(devices), dtype=np.int32)
        first = first[:, None].repeat(stack, axis=1).squeeze()
        outcomes = _run_tile(compiled, setup, estimators, horizons, first, lanes, in_batches)
        return jax.tree.map(by_replication, outcomes)

    with layout.placed():
        return fill_on_cores(run, len(replications), layout.replications, threads, progress)


@functools.partial(jit_loop, static_argnums=(3, 4))
def run_traced(
    setup: Setup, estimator: Estimator, steps: Array, lanes: int, replications: int
) -> Outcome:
    """All replications in one program, a tile at a time, for use inside a user's transform."""

    def run(first: Array) -> Outcome:
        # Inside one program, a stage only needs its static arguments bound.
        return _run_tile(functools.partial, setup, [estimator], [steps], first, lanes)[0]

    tiles = lax.map(run, jnp.arange(0, replications, lanes))
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[:replications], tiles)


def _run_tile(
    program: Callable[..., Callable[..., Any]],
    setup: Setup,
    estimators: Sequence[Estimator],
    horizons: Sequence[int | Array],
    first: ArrayLike,
    lanes: int,
    in_batches: bool = False,
) -> list[Outcome]:
    """Each stage is its own program, so that none is compiled again for what it does not use."""
    readers = tuple(each for each in estimators if not needs_only_tally(each))
    fits = [each for each in estimators if needs_only_tally(each)]
    tile = program(begin, lanes=lanes, tallied=bool(fits))(setup, first, readers)
    dynamics, eager, outcomes = setup.dynamics.for_tallies(), is_eager(tile), []
    on_a_core = eager and fits and all(promised(each, "ignores_labels") for each in fits)
    # An update with a call of its own is compiled as a solver is, apart from the steps.
    apart = eager and dynamics.is_markov and adapts(setup.design) and _due(tile) >= _STEPS_A_CALL
    reach, calls = functools.partial(program, _reach, eager=eager), 1
    for start, stop in zip([0, *horizons], horizons, strict=False):
        while apart and (due := _due(tile)) < stop:
            tile, _ = reach(updates=False)(setup, tile, readers, start, due)
            start, tile, calls = due, program(update_designs)(setup, tile), calls + 1
            apart = _due(tile) >= _STEPS_A_CALL * calls
        tile, visits = reach(updates=not apart)(setup, tile, readers, start, stop)
        if eager:
            dynamics.raise_fault(tile)
        core = _visited_core(dynamics.system.pattern, visits) if on_a_core else None
        conclude = functools.partial(program(conclude_tallies), dynamics, tile.record())
        totals = conclude(None, stop, None) if fits and in_batches else None
        accumulators, estimates = iter(tile.accumulators), []
        for each in estimators:
            if not needs_only_tally(each):
                read = next(accumulators), tile.status
                estimates.append(program(conclude_reading)(dynamics, read, each))
            elif totals is None:
                estimates.append(conclude(each, stop, core))
            else:
                estimates.append(conclude_in_batches(each, totals))
        outcomes.append(Outcome(estimates, visits))
    return outcomes


def _reach(setup: Setup, tile: Tile, *arguments: Any, **options: Any) -> tuple[Tile, Array]:
    tile = go_on(setup, tile, *arguments, **options)
    return tile, count_visits(setup, tile)


def _due(tile: Tile) -> int:
    """The step of the next update, which all devices share."""
    return int(np.asarray(tile.next_update).flat[0])


def _visited_core(pattern: Pattern, visits: Array) -> Core | None:
    """Where a tile's runs have been, if that is a small part of a large model."""
    if not (isinstance(pattern, Sparse) and pattern.is_large):
        return None
    visited = np.zeros(visits.shape[-1], bool)
    for each in [visits] if pattern.landing is None else [visits, pattern.landing]:
        visited |= np.asarray(each).reshape(-1, len(visited)).max(axis=0) > 0
    return core_around(pattern.graph, visited)


@exclusive
@functools.cache
def _compiled(
    stage: Callable[..., PyTree], *, devices: Devices, stacked: bool, **static: object
) -> Callable[..., PyTree]:
    """Compile `stage(common, own, *shared)`. Setups differ in the first two, devices in `own`."""

    def on_stack(common: PyTree, own: PyTree, *shared: PyTree) -> PyTree:
        def run(common: PyTree, own: PyTree) -> PyTree:
            return stage(common, own, *shared, **static)

        return (jax.vmap(run) if stacked else run)(common, own)

    jit = jit_loop if stage is _reach else jit_solver
    donated = (1,) * (stage in (_reach, update_designs))
    return jit(on_each_device(on_stack, devices), one_core=True, donate_argnums=donated)
