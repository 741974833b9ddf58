"""Many independent runs of one experiment."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._arrays import as_count
from .._display import Printable
from .._machine import check_memory, fill_on_cores, free_memory, jit_widely, on_cpu, workers
from .._status import is_eager
from ..designs._contract import Design
from ..estimators._contract import Estimator
from ..estimators._mle import MLE
from ..markov._model import Model
from ._coverage import check_coverage
from ._driver import Finished, conclude, run_tile
from ._sampler import Coding
from ._setup import Setup, prepare
from ._walk import BLOCK

# On a CPU, more lanes than this, or more counters, fall out of the cache.
_MOST_LANES = 256
_MOST_COUNTERS = 2**20


class Runs(Printable):
    """One estimate for each of R replications. With A > 2 arms, each has A − 1 entries.

    Attributes:
        estimate: the estimated effect, or NaN where the status is not OK.
        standard_error: its standard error.
        lower: the lower end of its 95% interval.
        upper: the upper end.
        visits: the number of steps that ran each arm in each state.
        status: see `Status`.
    """

    estimate: Float[Array, "R *effects"]
    standard_error: Float[Array, "R *effects"]
    lower: Float[Array, "R *effects"]
    upper: Float[Array, "R *effects"]
    visits: Int[Array, "R A S"]
    status: Int[Array, " R"]


def simulate(
    key: PRNGKeyArray,
    model: Model,
    design: Design,
    estimator: Estimator | None = None,
    *,
    steps: Any = 100_000,
    replications: int = 1024,
    start: Any = None,
    progress: Callable[[int], object] | None = None,
) -> Runs:
    """Run an experiment many times, in memory that does not grow with the number of steps.

    Replication i depends on the key and on i alone. A replication that fails gets a status and NaN,
    and does not affect the others.

    Args:
        key: a JAX random key.
        model: the system.
        design: how arms are assigned.
        estimator: how a run is analysed; `MLE()` by default.
        steps: the length of each run, up to 2e9.
        replications: the number of runs.
        start: the first state, or its distribution; arm 0's stationary law by default.
        progress: called with the number of replications just finished, unless under a transform.

    >>> from jaxtemporal import designs, models
    >>> runs = simulate(jax.random.key(0), models.queue(10), designs.Oracle(), replications=64)
    >>> print(f"{runs.estimate.mean():.1f}")
    1.7
    """
    estimator = MLE() if estimator is None else estimator
    if not isinstance(estimator, Estimator):
        raise TypeError(f"estimator must be an estimator, such as MLE(), not {estimator!r}.")
    replications = as_count(replications, "replications")
    setup, design, stationary = prepare(key, model, design, steps, start)
    lanes = _plan_lanes(model, replications)
    if not is_eager(setup, design, estimator):
        return _run_traced(setup, design, estimator, lanes, replications)
    check_coverage(setup, design, estimator, stationary)

    def run(first: int) -> Runs:
        tile = _run_in_worker(setup, design, estimator, first, lanes)
        return _report_in_worker(setup._replace(held=None), estimator, tile)

    return fill_on_cores(run, replications, lanes, progress)


def _report(setup: Setup, estimator: Estimator, tile: Finished) -> Runs:
    found, visits = conclude(setup, estimator, tile)
    return Runs(
        found.estimate, found.standard_error, found.lower, found.upper, visits, found.status
    )


# Two programs, so that designs share the compilation of their estimator.
_run_in_worker = jit_widely(run_tile, static_argnums=4)
_report_in_worker = jit_widely(_report)


@jax.jit(static_argnums=(3, 4))
def _run_traced(
    setup: Setup, design: Design, estimator: Estimator, lanes: int, replications: int
) -> Runs:
    def run(first: Array) -> Runs:
        return _report(setup, estimator, run_tile(setup, design, estimator, first, lanes))

    tiles = lax.map(run, jnp.arange(0, replications, lanes))
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[:replications], tiles)


def _plan_lanes(model: Model, replications: int) -> int:
    """Replications a tile: what the cache or the card holds, in tiles that share out evenly."""
    counters = Coding(model.num_arms, model.num_states).size
    width = model.transitions.dtype.itemsize
    lane_bytes = 4 * counters + 12 * width * model.transitions.size + 64 * BLOCK
    result_bytes = replications * model.num_arms * (4 * model.num_states + 4 * width)
    request = f"{replications:,} replications of {model.num_states:,} states"
    check_memory(result_bytes + workers() * lane_bytes, request, "Run fewer at a time.")

    most = min((free_memory() - result_bytes) // (4 * workers() * lane_bytes), 2**31 // counters)
    if on_cpu():
        most = min(most, _MOST_LANES, max(_MOST_COUNTERS // counters, 64))
    most = 1 << max(most, 1).bit_length() - 1
    share = math.ceil(replications / workers())
    lanes = math.ceil(share / math.ceil(share / most))
    return lanes + -lanes % min(1 << (lanes - 1).bit_length(), 32)
