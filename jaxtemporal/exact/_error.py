"""An estimator's bias and variance at a finite horizon, with no simulation."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._backend import is_eager, jit_solver
from .._base import (
    Printable,
    Status,
    as_count,
    first_failure,
    has_failed,
    nan_on_failure,
    raise_on_failure,
    require,
)
from ..designs import Design, Online, OnlineRegenerative, Oracle
from ..estimators import MLE, DifferencesInQ, Estimator, check_estimator
from ..markov import Model, check_model, normalised, solve_arms
from ..optimal import normalised_policy
from ..simulation import as_law, check_coverage
from ._averages import average_error
from ._limits import limit_of_average
from ._occupancy import fit_error
from ._schedule import Average, Schedule, as_average, as_schedule, is_plain, settled_plan


class ExactError(Printable):
    """The error of an estimate: scalars for two arms, else an entry for each treatment.

    Attributes:
        bias: the estimate's mean less the true effect.
        variance: its variance.
        mse: its mean squared error.
        exact: whether these hold at this horizon. Otherwise they are large-n values.
        status: see `Status`.
    """

    bias: Float[Array, "*effects"]
    variance: Float[Array, "*effects"]
    mse: Float[Array, "*effects"]
    exact: Bool[Array, ""]
    status: Int[Array, ""]

    def __repr__(self) -> str:
        approximate = is_eager(self) and isinstance(self.exact, jax.Array) and not self.exact.all()
        return super().__repr__() + "\n  These are large-n values." * approximate


def exact_error(
    model: Model,
    design: Design,
    estimator: Estimator | None = None,
    *,
    steps: Any = 100_000,
    start: Any = None,
) -> ExactError:
    """What `simulate` would measure with endless replications. The arguments are the same.

    It is exact for a fixed weighted sum of rewards: `HorvitzThompson`, or a `SampleAverage` of
    alternating windows. A fit or a random divisor gets its large-n value, and `exact` is false.

    >>> from jaxtemporal import designs, estimators, models
    >>> design, estimator = designs.Switchback(100, "alternating"), estimators.SampleAverage()
    >>> print(f"{exact_error(models.queue(), design, estimator).bias:.2f}")
    -4.22
    """
    return error_and_schedule(model, design, estimator, steps, start)[0]


def error_and_schedule(
    model: Model, design: Design, estimator: Estimator | None, steps: Any, start: Any = None
) -> tuple[ExactError, Schedule]:
    estimator = MLE() if estimator is None else estimator
    check_estimator(estimator)
    check_model(model)
    steps = as_count(steps, "steps")
    plan = settled_plan(model, design, steps)
    schedule = as_schedule(plan)
    fits = type(estimator) in (MLE, DifferencesInQ)
    reader = estimator if fits else as_average(estimator, schedule)
    settled = not isinstance(design, Online | OnlineRegenerative | Oracle)
    error = _exact_error(model, schedule, reader, steps, as_law(start, model), settled)
    if has_failed(error.status):
        check_coverage(model, plan, estimator, steps)
        raise_on_failure(error.status, "The exact error")
    return error, schedule


@jit_solver
def _exact_error(
    model: Model, schedule: Schedule, reader: Any, steps: Array, start: Array | None, settled: Array
) -> ExactError:
    arms, effect = solve_arms(model)
    steps, policy = jnp.asarray(steps, jnp.int32), normalised_policy(schedule.policy)
    law = arms.stationary[0] if start is None else normalised(start[None])[0]
    schedule = dataclasses.replace(schedule, policy=policy)
    if isinstance(reader, Average) and is_plain(schedule, reader) and model.pattern.is_large:
        bias, variance, reached = limit_of_average(model, policy, effect)
        valid = require(reader.lag == 0, Status.NOT_IDENTIFIED)
        found = bias, variance / steps.astype(model.dtype), first_failure(valid, reached)
        linear = False
    elif isinstance(reader, Average):
        found = average_error(model, arms.stationary, schedule, reader, law, steps)
        linear = schedule.order == "alternating" or not reader.normalised
    else:
        found, linear = fit_error(model, arms, effect, schedule, reader, law, steps), False
    bias, variance, reached = found
    mse = bias**2 + variance
    # A large-n value means nothing if most runs miss an arm.
    covered = linear or (schedule.chance_of(1, steps) >= 0.5).all()
    valid = jnp.isfinite(policy).all() & jnp.isfinite(law).all() & (steps > 0)
    status = first_failure(
        require(valid, Status.INVALID_INPUT),
        *arms.status,
        require(covered, Status.NOT_IDENTIFIED),
        reached,
        require(jnp.isfinite(mse).all(), Status.IMPRECISE),
    )
    return ExactError(*nan_on_failure(status, (bias, variance, mse)), settled & linear, status)
