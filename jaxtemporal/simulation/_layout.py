"""How replications are laid out over devices, cores and memory. No result depends on it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from .._backend import BLOCK, check_memory, free_memory, local_devices, on_cpu, workers
from ..designs import Design, adapts
from ..estimators import Estimator, RunShape, TallyEstimator
from ..inference import BATCHES
from ..markov import Simulator, System
from ._probe import calls_lapack
from ._sampler import Coding

# On a CPU, more lanes than this, or more counters, fall out of the cache.
_MOST_LANES = 256
_MOST_COUNTERS = 2**20
_TILE_BYTES = 2**29
# About the factors of a grid, for each state.
_FILL = 512


class Layout(NamedTuple):
    """A tile gives each device `lanes` replications of each of `stack` simulations.

    `threads` tiles run at once.
    """

    devices: tuple[jax.Device, ...]
    threads: int
    lanes: int
    stack: int

    @property
    def replications(self) -> int:
        return self.lanes * len(self.devices)


def plan_layout(
    model: System,
    design: Design,
    estimators: Sequence[Estimator],
    replications: int,
    *,
    simulations: int = 1,
    kept: int = 0,
) -> Layout:
    """The largest tiles that the cache or the card holds, and that share out evenly.

    Args:
        simulations: how many of this shape are waiting, and could share a tile.
        kept: the number of replications whose results must fit in memory too.
    """
    shape = RunShape.of(model)
    devices = local_devices()[:replications]
    threads = math.ceil(workers() / len(devices))
    if on_cpu() and calls_lapack(model, design, estimators, shape):
        devices, threads = devices[:1], 1
    counters = Coding.of(model).size
    lane_bytes = _lane_bytes(model, design, estimators)
    # CPU devices all draw on one memory.
    at_once = threads * (len(devices) if on_cpu() else 1)
    kept_bytes = kept * result_bytes(model, len(estimators))
    request = f"{replications:,} replications of {model.num_states:,} states"
    check_memory(kept_bytes + at_once * lane_bytes, request, "Run fewer at a time, or use sweep.")

    most = min((free_memory() - kept_bytes) // (4 * at_once * lane_bytes), 2**31 // counters)
    if on_cpu():
        most = min(
            most, _MOST_LANES, max(_MOST_COUNTERS // counters, 64), _TILE_BYTES // lane_bytes
        )
    most = 1 << max(most, 1).bit_length() - 1
    share = math.ceil(replications / (threads * len(devices)))
    lanes = math.ceil(share / math.ceil(share / most))
    lanes += -lanes % min(1 << (lanes - 1).bit_length(), 32)
    # Adaptive designs update at times of their own, so they cannot keep in step.
    stack = 1 if adapts(design) or isinstance(model, Simulator) else min(most // lanes, simulations)
    return Layout(devices, threads, lanes, math.ceil(simulations / math.ceil(simulations / stack)))


def result_bytes(model: System, estimators: int) -> int:
    """The size of one replication's estimates and visits."""
    width = model.dtype.itemsize
    return model.num_arms * (4 * model.num_states + 4 * width * estimators)


def _lane_bytes(model: System, design: Design, estimators: Sequence[Estimator]) -> int:
    shape, coding = RunShape.of(model), Coding.of(model)
    readers = [each for each in estimators if not isinstance(each, TallyEstimator)]
    leaves = jax.tree.leaves(_accumulators.eval_shape(readers, shape)) if readers else []
    reading = sum(leaf.size * leaf.dtype.itemsize for leaf in leaves) + 64 * BLOCK * len(estimators)
    # How many numbers a lane needs for each cell. A CPU fits large sparse chains one at a time.
    numbers = 12 * coding.width
    if isinstance(model, Simulator):
        numbers += 4 * BATCHES * coding.width
        reading += 4 * sum(leaf.nbytes for leaf in jax.tree.leaves(model.initial))
    elif model.pattern.is_large and not on_cpu():
        numbers += _FILL
    elif model.pattern.is_large and not adapts(design):
        numbers = 1
    elif not model.pattern.is_large:
        numbers = 12 * max(coding.width, model.num_states)
    return (
        4 * coding.size
        + numbers * shape.dtype.itemsize * shape.num_arms * shape.num_states
        + reading
    )


@jax.jit(static_argnums=1)
def _accumulators(readers: list[Estimator], shape: RunShape) -> list[Any]:
    return [reader.init(shape) for reader in readers]
