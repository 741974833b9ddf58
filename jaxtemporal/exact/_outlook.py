"""What an experiment's estimate and interval will be like, from formulas or from simulation."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.scipy.special import ndtr, ndtri
from jaxtyping import Array, ArrayLike

from .._backend import is_eager, jit_solver
from .._base import ratio
from ..designs import Design
from ..estimators import MLE, Estimator, linear_form_of
from ..inference import AVERAGE_DEGREES_OF_FREEDOM, CONFIDENCE, student_quantile
from ..markov import Model, treatment_effect
from ..simulation import Runs, simulate
from ._error import Prediction, predict
from ._forms import NoFormulaError

# These measure a power to within 0.8 of a point.
_REPLICATIONS = 4096


class Normal(NamedTuple):
    """An estimate whose error is normal, with an interval of Student's kind.

    Attributes:
        usable: the probability that a run has an interval at all.
        calibration: see `Limit`.
    """

    bias: Array
    deviation: Array
    degrees_of_freedom: Array
    usable: Array
    calibration: Array | None = None

    @property
    def margin(self) -> Array:
        """Half of the interval's width."""
        many_clusters = jnp.full(2, 1e-9, self.bias.dtype)
        margin = self.deviation * student_quantile(many_clusters, self.degrees_of_freedom)[0]
        return margin if self.calibration is None else margin * self.calibration

    @property
    def spread(self) -> Array:
        """The standard deviation of an end of the interval, whose width is noisy too."""
        squared = self.deviation**2 + self.margin**2 / (2 * self.degrees_of_freedom)
        return jnp.sqrt(jnp.maximum(squared, jnp.finfo(squared.dtype).tiny))

    @jit_solver
    def power(self, effect: Array) -> Array:
        lead = abs(effect) + jnp.where(effect < 0, -self.bias, self.bias) - self.margin
        return jnp.where(lead == -jnp.inf, 0, self.usable * ndtr(lead / self.spread))

    @jit_solver
    def detectable(self, power: ArrayLike) -> Array:
        needed = ndtri(jnp.minimum(power / self.usable, 1))
        return abs(self.bias) + self.margin + needed * self.spread

    @jit_solver
    def width(self) -> Array:
        """Twice the distance from the truth that 95% of estimates keep within, or the margin."""
        shift = ratio(abs(self.bias), self.deviation)

        def refine(_: Array, beyond: Array) -> Array:
            return (beyond + ndtri(CONFIDENCE + ndtr(-beyond - 2 * shift))) / 2

        beyond = lax.fori_loop(0, 16, refine, jnp.full_like(shift, 2))
        half = jnp.maximum(abs(self.bias) + beyond * self.deviation, self.margin)
        return jnp.where(self.usable < CONFIDENCE, jnp.inf, 2 * half)


class _Simulated(NamedTuple):
    """The same from runs. One that failed finds nothing."""

    errors: Array
    margins: Array

    @staticmethod
    def of(runs: Runs, effect: Array) -> "_Simulated":
        errors = runs.estimate - effect[None]
        margins = jnp.where(jnp.isnan(errors), jnp.inf, (runs.upper - runs.lower) / 2)
        return _Simulated(jnp.nan_to_num(errors), margins)

    @property
    def bias(self) -> Array:
        return self.errors.mean(axis=0)

    def power(self, effect: Array) -> Array:
        lead = abs(effect)[None] + jnp.where(effect[None] < 0, -self.errors, self.errors)
        return (lead > self.margins).mean(axis=0, dtype=self.errors.dtype)

    def detectable(self, power: ArrayLike) -> Array:
        return jnp.maximum(
            *(_quantile(self.margins + sign * self.errors, power) for sign in (-1, 1))
        )

    def width(self) -> Array:
        distances = jnp.where(self.margins < jnp.inf, abs(self.errors), jnp.inf)
        return 2 * jnp.maximum(_quantile(distances, CONFIDENCE), _quantile(self.margins, 0.5))


def _quantile(values: Array, share: ArrayLike) -> Array:
    return jnp.quantile(values, share, axis=0, method="higher")


def outlook(
    model: Model, design: Design, estimator: Estimator | None, steps: Any, key: Array | None
) -> Normal | _Simulated:
    estimator = MLE() if estimator is None else estimator
    if key is not None:
        runs = simulate(key, model, design, estimator, steps=steps, replications=_REPLICATIONS)
        return _Simulated.of(runs, treatment_effect(model))
    try:
        predicted = predict(model, design, estimator, steps)
    except NoFormulaError as missing:
        raise TypeError(f"{missing} Pass a key to do so.") from None
    if is_eager(predicted.supported) and not predicted.supported:
        raise ValueError(
            f"In {int(steps):,} steps the cells that the fit needs get too few visits for "
            "large-n values to hold. Run for longer, or pass a key to simulate."
        )
    form = linear_form_of(estimator)
    return _normal(predicted, jnp.int32(steps), form is not None and form.batched)


@functools.partial(jit_solver, static_argnums=2)
def _normal(predicted: Prediction, steps: Array, batched: bool) -> Normal:
    """An interval from batches needs two windows on each arm, and any other needs one."""
    error, allocation, supported, calibration = predicted
    windows = (steps // allocation.width).astype(error.bias.dtype)
    degrees = jnp.full_like(windows, jnp.inf)
    if batched:
        degrees = jnp.clip(windows - 2, 1, AVERAGE_DEGREES_OF_FREEDOM)
    usable = allocation.probability_of_windows(2 if batched else 1, steps)
    bias = jnp.where(supported, error.bias, jnp.nan)
    return Normal(bias, jnp.sqrt(error.variance), degrees, usable, calibration)
