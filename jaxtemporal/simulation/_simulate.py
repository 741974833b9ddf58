"""Simulated experiments: many runs, one run kept whole, and each arm run alone."""

import functools
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from .._backend import BLOCK, check_memory, is_eager, jit_loop
from .._base import Printable, as_count, nan_on_failure, no_derivative
from ..designs import Bernoulli, Design
from ..estimators import MLE, Estimator, RunShape, SampleAverage, check_estimator
from ..inference import Estimate, t_quantile, thresholds
from ..markov import Block, System, against_control, check_system
from ._driver import begin, go_on
from ._dynamics import Start, Tile
from ._launch import launch, plan_layout, run_traced
from ._setup import Setup, check_coverage, make_plan, prepare


class Runs(Printable):
    """One estimate for each of R replications. With A > 2 arms, each has A − 1 entries.

    Attributes:
        estimate: the estimated effect, or NaN where the status is not OK.
        standard_error: its standard error.
        lower: the lower end of its 95% interval.
        upper: the upper end.
        visits: the number of steps that ran each arm in each state.
        status: see `Status`.

    Examples:
        >>> from jaxtemporal import designs, models
        >>> runs = simulate(jax.random.key(0), models.queue(10), designs.Oracle(), replications=64)
        >>> runs.estimate.shape, runs.visits.shape
        ((64,), (64, 2, 10))
    """

    estimate: Float[Array, "R *effects"]
    standard_error: Float[Array, "R *effects"]
    lower: Float[Array, "R *effects"]
    upper: Float[Array, "R *effects"]
    visits: Int[Array, "R A S"]
    status: Int[Array, " R"]


def simulate(
    key: PRNGKeyArray,
    model: System,
    design: Design,
    estimator: Estimator | None = None,
    *,
    steps: float | Array = 100_000,
    replications: int = 1024,
    start: Start = None,
    progress: Callable[[int], object] | None = None,
) -> Runs:
    """Run an experiment many times, in memory that does not grow with the number of steps.

    Replication i depends on the key and on i alone. A replication that fails gets a status and NaN,
    and does not affect the others.

    Args:
        key: a JAX random key.
        model: the system, as a `Model` or a `Simulator`.
        design: how arms are assigned.
        estimator: how a run is analysed; `MLE()` by default.
        steps: the length of each run, up to 2e9.
        replications: the number of runs.
        start: the first state, or its distribution; arm 0's stationary law by default.
        progress: called with the number of replications just finished, unless under a transform.

    Returns:
        Each run's estimate, interval, visits and status.

    Raises:
        ValueError: if the design could never give the estimator what it needs.
        MemoryError: if the results would not fit.

    Examples:
        >>> from jaxtemporal import designs, models
        >>> runs = simulate(jax.random.key(0), models.queue(10), designs.Oracle(), replications=64)
        >>> print(f"{runs.estimate.mean():.1f}")
        1.7
    """
    estimator = MLE() if estimator is None else estimator
    check_estimator(estimator)
    horizon, replications = as_count(steps, "steps"), as_count(replications, "replications")
    model, design, estimator, start = no_derivative(
        (model, design, estimator, start),
        "A simulation",
        "Use exact_error, or objectives.simulated_mse for its gradient by the score function.",
    )
    plan = make_plan(model, design, horizon)
    setup = prepare(key, model, plan, start)
    layout = plan_layout(model, plan.design, [estimator], replications, kept=replications)
    if is_eager(setup, estimator, horizon):
        check_coverage(model, plan, estimator, horizon)
        outcomes = launch([setup], [estimator], [horizon], range(replications), layout, progress)
        (found,), visits = jax.device_put(jax.tree.map(lambda leaf: leaf[:, 0], outcomes[0]))
    else:
        (found,), visits = run_traced(setup, estimator, horizon, layout.lanes, replications)
    return Runs(
        found.estimate, found.standard_error, found.lower, found.upper, visits, found.status
    )


class Path(NamedTuple):
    """Every step of one run, in the order that `Tally.from_path` takes.

    Attributes:
        states: the state before each of n steps, and after the last.
        arms: the arm of each step.
        rewards: the reward of each step.

    Examples:
        >>> from jaxtemporal import Tally, designs, models
        >>> design = designs.Switchback(3, "alternating")
        >>> path = sample_path(jax.random.key(0), models.ring(5), design, steps=6, start=0)
        >>> Tally.from_path(*path).visits.tolist()
        [[1, 1, 1, 0], [0, 1, 1, 1]]
    """

    states: Int[Array, " n+1"]
    arms: Int[Array, " n"]
    rewards: Float[Array, " n"]


def sample_path(
    key: PRNGKeyArray, model: System, design: Design, *, steps: int, start: Start = None
) -> Path:
    """Keep every step of one run, whose states and arms are those of replication 0 in `simulate`.

    Args:
        key: a JAX random key.
        model: the system, as a `Model` or a `Simulator`.
        design: how arms are assigned.
        steps: the length of the run.
        start: as in `simulate`.

    Returns:
        The run's states, arms and rewards.

    Examples:
        >>> from jaxtemporal import designs, models
        >>> design = designs.Switchback(3, "alternating")
        >>> sample_path(jax.random.key(0), models.ring(5), design, steps=6, start=0).states.tolist()
        [0, 1, 2, 3, 2, 1, 0]
    """
    steps = as_count(steps, "steps")
    check_memory(32 * steps, f"A path of {steps:,} steps", "Use simulate, which keeps no paths.")
    setup = prepare(key, model, make_plan(model, design, steps), start)
    path, tile = _record(setup, _Recorder(steps))
    if is_eager(tile):
        setup.dynamics.raise_fault(tile)
    return path


class _Recorder(Estimator):
    """A reader that keeps every step."""

    steps: int = eqx.field(static=True)

    def init(self, shape: RunShape) -> Path:
        labels = jnp.zeros(self.steps + BLOCK + 1, jnp.int32)
        return Path(labels, labels, labels.astype(shape.dtype))

    def update(self, accumulator: Path, block: Block) -> Path:
        """A block's padding is overwritten by the next block, or cut off in the end."""
        states = jnp.concatenate([block.state[:1], block.next_state])
        write = functools.partial(lax.dynamic_update_slice, start_indices=block.step[:1])
        return Path(*map(write, accumulator, (states, block.arm, block.reward)))

    def finish(self, accumulator: Path) -> PyTree:
        return accumulator


@functools.partial(jit_loop, one_core=True)
def _record(setup: Setup, recorder: _Recorder) -> tuple[Path, Tile]:
    zero, steps = jnp.int32(0), recorder.steps
    tile = begin(setup, zero, (recorder,), lanes=1, tallied=False)
    tile = go_on(setup, tile, (recorder,), zero, jnp.int32(steps))
    states, arms, rewards = (each[0] for each in tile.accumulators[0])
    path = Path(states[: steps + 1], arms[:steps], nan_on_failure(tile.status[0], rewards[:steps]))
    return path, tile._replace(accumulators=())


def simulated_effect(
    key: PRNGKeyArray, model: System, *, steps: float | Array = 1_000_000, replications: int = 64
) -> Estimate:
    """The long-run effect of each arm against arm 0, with its Monte Carlo error.

    Each arm runs alone, on the same random numbers, and the first tenth of a run is dropped.

    Args:
        key: a JAX random key.
        model: the system, usually a `Simulator`.
        steps: the length of each run, of which a tenth must be enough for the system to settle.
        replications: the number of runs of each arm.

    Returns:
        The mean difference between the arms' runs, with Student's interval.

    Examples:
        >>> from jaxtemporal import models
        >>> truth = simulated_effect(jax.random.key(0), models.queue(10), steps=100_000)
        >>> print(f"{truth.estimate:.1f}")
        1.7
    """
    check_system(model)
    steps, replications = as_count(steps, "steps"), as_count(replications, "replications", least=2)
    level = _Level(int(thresholds.SETTLING_SHARE * steps), "switch")
    runs = [
        simulate(key, model, _Alone(arm), level, steps=steps, replications=replications)
        for arm in range(model.num_arms)
    ]
    # `_Level` returns a mean in two parts, the second in place of a standard error.
    excesses, origins = (
        jnp.stack([getattr(each, name).reshape(replications, -1)[:, 0] for each in runs])
        for name in ("estimate", "standard_error")
    )
    effects = against_control((origins - origins[:1]) + (excesses - excesses[:1]))
    return Estimate.with_interval(
        effects.mean(axis=-1),
        effects.std(axis=-1, ddof=1) / float(np.sqrt(replications)),
        jnp.stack([each.status for each in runs]).max(),
        float(t_quantile(replications - 1)),
    )


class _Alone(Design):
    """One arm, for the whole run."""

    arm: int

    def init(self, model: System, steps: ArrayLike) -> Float[Array, "A S"]:
        return Bernoulli().init(model, steps)

    def decide(self, step: Array, state: Array) -> Array:
        return jnp.full_like(step, self.arm)


class _Level(SampleAverage):
    """The mean reward, split over an estimate's two fields, so that an offset costs no digits."""

    avoids_lapack: ClassVar[bool] = True

    def finish(self, accumulator: PyTree) -> Estimate:
        counts, totals = accumulator.batches.sums
        parts = totals.sum() / counts.astype(totals.dtype).sum(), accumulator.origin
        excess, origin = (against_control(jnp.full(totals.shape[1], part)) for part in parts)
        return Estimate.with_interval(excess, origin)
