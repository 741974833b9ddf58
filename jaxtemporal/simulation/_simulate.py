"""Many independent runs of one experiment."""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._backend import is_eager
from .._base import Printable, as_count, no_derivative
from ..designs import Design
from ..estimators import MLE, Estimator, check_estimator
from ..markov import System
from ._coverage import check_coverage
from ._launch import launch, run_traced
from ._layout import plan_layout
from ._setup import make_plan, prepare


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
    model: System,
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
        model: the system, as a `Model` or a `Simulator`.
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
    check_estimator(estimator)
    steps, replications = as_count(steps, "steps"), as_count(replications, "replications")
    model, design, estimator, start = no_derivative(
        (model, design, estimator, start),
        "A simulation",
        "Use exact_error, or objectives.simulated_mse for its gradient by the score function.",
    )
    plan = make_plan(model, design, steps)
    setup = prepare(key, model, plan, start)
    layout = plan_layout(model, setup.design, [estimator], replications, kept=replications)
    if is_eager(setup, estimator, steps):
        check_coverage(model, plan, estimator, steps)
        outcomes = launch([setup], [estimator], [steps], range(replications), layout, progress)
        (found,), visits = jax.device_put(jax.tree.map(lambda leaf: leaf[:, 0], outcomes[0]))
    else:
        (found,), visits = run_traced(setup, estimator, steps, layout.lanes, replications)
    return Runs(
        found.estimate, found.standard_error, found.lower, found.upper, visits, found.status
    )
