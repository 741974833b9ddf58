"""What an experiment's estimate and interval will be like, from formulas or from simulation."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import ndtr, ndtri
from jaxtyping import Array

from .._backend import is_eager, jit_solver
from .._base import ratio
from ..designs import Design
from ..estimators import MLE, CycleAverage, Estimator, TallyEstimator
from ..inference import CONFIDENCE, student_quantile
from ..markov import Model, treatment_effect
from ..simulation import Runs, simulate, stationary_laws
from ._error import ExactError, error_and_schedule
from ._occupancy import long_run_occupancy
from ._schedule import NoFormulaError, Schedule

_REPLICATIONS = 4096
# An average's interval rests on 20 to 40 batches.
_BATCH_FREEDOM = 28
# A fit is near its limit once all but this share of each arm's time is in cells seen this often.
_MOST_THIN, _ENOUGH_VISITS = 0.1, 20


class Normal(NamedTuple):
    """An error that is normal, and an interval of Student's kind that exists with some chance."""

    bias: Array
    deviation: Array
    freedom: Array
    usable: Array

    @property
    def margin(self) -> Array:
        many_clusters = jnp.full(2, 1e-9, self.bias.dtype)
        return self.deviation * student_quantile(many_clusters, self.freedom)[0]

    @property
    def spread(self) -> Array:
        """Of an end of the interval, which the noise in its length adds to."""
        squared = self.deviation**2 + self.margin**2 / (2 * self.freedom)
        return jnp.sqrt(jnp.maximum(squared, jnp.finfo(squared.dtype).tiny))

    @jit_solver
    def power(self, effect: Array) -> Array:
        lead = abs(effect) + jnp.where(effect < 0, -self.bias, self.bias) - self.margin
        return self.usable * ndtr(lead / self.spread)

    @jit_solver
    def detectable(self, power: Any) -> Array:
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

    def detectable(self, power: Any) -> Array:
        return jnp.maximum(
            *(_quantile(self.margins + sign * self.errors, power) for sign in (-1, 1))
        )

    def width(self) -> Array:
        distances = jnp.where(self.margins < jnp.inf, abs(self.errors), jnp.inf)
        return 2 * jnp.maximum(_quantile(distances, CONFIDENCE), _quantile(self.margins, 0.5))


def _quantile(values: Array, share: Any) -> Array:
    return jnp.quantile(values, share, axis=0, method="higher")


def outlook(
    model: Model, design: Design, estimator: Estimator | None, steps: Any, key: Array | None
) -> Normal | _Simulated:
    estimator = MLE() if estimator is None else estimator
    if key is not None:
        runs = simulate(key, model, design, estimator, steps=steps, replications=_REPLICATIONS)
        return _Simulated.of(runs, treatment_effect(model))
    try:
        error, schedule = error_and_schedule(model, design, estimator, steps)
    except NoFormulaError as missing:
        raise TypeError(f"{missing} Pass a key to do so.") from None
    if isinstance(estimator, TallyEstimator):
        supported = _supports_fit(model, schedule, steps, isinstance(estimator, MLE))
        if is_eager(supported) and not supported:
            raise ValueError(
                f"In {int(steps):,} steps the cells that the fit needs get too few visits for "
                "large-n values to hold. Run for longer, or pass a key to simulate."
            )
        error = eqx.tree_at(
            lambda error: error.bias, error, jnp.where(supported, error.bias, jnp.nan)
        )
    batched = not isinstance(estimator, TallyEstimator | CycleAverage)
    return _normal(error, schedule, jnp.int32(steps), batched)


@jit_solver
def _supports_fit(model: Model, schedule: Schedule, steps: Array, follows_arms: Array) -> Array:
    """Whether the law that the estimator weighs cells by keeps to well-visited ones."""
    laws = stationary_laws(model, model.num_arms)[0]
    kappa, _ = long_run_occupancy(model, schedule, laws[0])
    laws = jnp.where(follows_arms, laws, kappa.sum(axis=0, keepdims=True))
    thin = jnp.exp(-jnp.asarray(steps, kappa.dtype) * kappa / _ENOUGH_VISITS)
    return ((laws * thin).sum(axis=1) <= _MOST_THIN).all()


@functools.partial(jit_solver, static_argnums=3)
def _normal(error: ExactError, schedule: Schedule, steps: Array, batched: bool) -> Normal:
    """Batches need two windows on each arm, and a fit needs one."""
    windows = (steps // schedule.width).astype(error.bias.dtype)
    freedom = (
        jnp.clip(windows - 2, 1, _BATCH_FREEDOM) if batched else jnp.full_like(windows, jnp.inf)
    )
    usable = schedule.chance_of(2 if batched else 1, steps)
    return Normal(error.bias, jnp.sqrt(error.variance), freedom, usable)
