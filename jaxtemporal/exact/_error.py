"""An estimator's bias and variance at a finite horizon, with no simulation."""

import dataclasses
from typing import Any, NamedTuple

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
    promised,
    raise_on_failure,
    require,
)
from ..designs import Design, check_design
from ..estimators import (
    Estimator,
    TallyEstimator,
    linear_form_of,
    needs_only_tally,
)
from ..inference import LEAST_COVERED
from ..markov import Family, Model, check_model, model_of, normalised, solve_arms
from ..optimal import normalised_policy
from ..simulation import Start, as_law, check_coverage, estimator_for, make_plan
from ._averages import average_error, limit_of_average
from ._forms import Allocation, Average, NoFormulaError, as_average
from ._tallies import tally_limit


class ExactError(Printable):
    """The error of an estimate: scalars for two arms, else an entry for each treatment.

    Attributes:
        bias: the estimate's mean less the true effect.
        variance: its variance.
        mse: its mean squared error.
        exact: whether these hold at this horizon. Otherwise they are large-n values.
        status: see `Status`.

    Examples:
        >>> from jaxtemporal import designs, models
        >>> error = exact_error(models.queue(10), designs.Bernoulli())
        >>> print(f"{error.mse:.4f} {error.exact}")
        0.0108 False
    """

    bias: Float[Array, "*effects"]
    variance: Float[Array, "*effects"]
    mse: Float[Array, "*effects"]
    exact: Bool[Array, ""]
    status: Int[Array, ""]

    def __repr__(self) -> str:
        approximate = is_eager(self) and isinstance(self.exact, jax.Array) and not self.exact.all()
        return super().__repr__() + "\n  These are large-n values." * approximate


class Prediction(NamedTuple):
    """An error, and what the power functions need beside it.

    Attributes:
        supported: whether the run is long enough for a fit to be near its limit.
        calibration: see `Limit`.
    """

    error: ExactError
    allocation: Allocation
    supported: Bool[Array, ""]
    calibration: Float[Array, "*effects"] | None


def exact_error(
    model: Model | Family,
    design: Design,
    estimator: Estimator | None = None,
    *,
    steps: float | Array = 100_000,
    start: Start = None,
) -> ExactError:
    """Work out what `simulate` would measure with endless replications.

    The answer is exact for a fixed weighted sum of rewards: `HorvitzThompson`, or a `SampleAverage`
    of alternating windows. An average with a random divisor gets its large-n value, and so does any
    differentiable `TallyEstimator`, by the delta method. The cost grows as log(steps).

    Args:
        model: the system.
        design: one with a schedule, or with a limiting design.
        estimator: one with a linear form, or a `TallyEstimator`; `MLE()` by default.
        steps: the length of a run.
        start: as in `simulate`.

    Returns:
        The bias, variance and mean squared error, differentiable in the model and the design.

    Raises:
        TypeError: if there is no formula for this design or estimator.

    Examples:
        >>> from jaxtemporal import designs, estimators, models
        >>> design, estimator = designs.Switchback(100, "alternating"), estimators.SampleAverage()
        >>> print(f"{exact_error(models.queue(10), design, estimator).bias:.2f}")
        -0.71
    """
    return predict(model, design, estimator, steps, start).error


def predict(
    system: Model | Family,
    design: Design,
    estimator: Estimator | None,
    steps: Any,
    start: Start = None,
) -> Prediction:
    check_model(model := model_of(system))
    estimator = estimator_for(system, estimator)
    check_design(design)
    steps, name = as_count(steps, "steps"), type(estimator).__name__
    limiting = promised(design, "limiting_design", system, steps)
    plan = make_plan(system, design if limiting is None else limiting, steps)
    allocation, form = Allocation.of(plan), linear_form_of(estimator)
    if form is None and not needs_only_tally(estimator):
        raise NoFormulaError(f"{name}, which has no linear form and reads more than a tally")
    method = estimator if form is None else as_average(form, allocation)
    found = _predict(model, allocation, method, steps, as_law(start, model), limiting is None)
    if has_failed(status := found.error.status):
        check_coverage(model, plan, estimator, steps)
        if form is None and status == Status.INVALID_INPUT:
            raise NoFormulaError(f"{name}, whose finish has no gradient at the expected tally")
        raise_on_failure(status, "The exact error")
    return found


@jit_solver
def _predict(
    model: Model,
    allocation: Allocation,
    method: Average | TallyEstimator,
    steps: Array,
    start: Array | None,
    fixed: Array,
) -> Prediction:
    """`fixed` is false if the schedule is only that of a limiting design."""
    arms, effect = solve_arms(model)
    steps, policy = jnp.asarray(steps, jnp.int32), normalised_policy(allocation.policy)
    law = arms.stationary[0] if start is None else normalised(start[None])[0]
    allocation, horizon = dataclasses.replace(allocation, policy=policy), steps.astype(model.dtype)
    exact, supported, calibration = False, jnp.bool_(True), None
    if not isinstance(method, Average):
        limit, supported = tally_limit(model, arms, effect, allocation, method, law, steps)
        bias, variance, reached = limit.bias, limit.variance, limit.status
        calibration = limit.calibration
    elif allocation.draws_every_step and method.is_plain and model.pattern.is_large:
        bias, variance, reached = limit_of_average(model, policy, effect)
        # With windows of one step, any burn-in drops every step.
        reached = first_failure(require(method.lag == 0, Status.NOT_IDENTIFIED), reached)
    else:
        bias, variance, reached = average_error(model, arms, allocation, method, law, steps)
        exact = allocation.order == "alternating" or not method.normalised
    limits = jnp.finfo(horizon.dtype)
    least = limits.tiny * jnp.maximum(horizon, 1 / limits.eps)
    underflows = ((variance > 0) & (variance < least)).any()
    variance /= horizon
    mse = bias**2 + variance
    covered = exact or (allocation.probability_of_windows(1, steps) >= LEAST_COVERED).all()
    valid = jnp.isfinite(policy).all() & jnp.isfinite(law).all() & (steps > 0)
    status = first_failure(
        require(valid, Status.INVALID_INPUT),
        *arms.status,
        require(covered, Status.NOT_IDENTIFIED),
        reached,
        require(jnp.isfinite(mse).all() & ~underflows, Status.IMPRECISE),
    )
    error = ExactError(*nan_on_failure(status, (bias, variance, mse)), fixed & exact, status)
    return Prediction(error, allocation, supported, calibration)
