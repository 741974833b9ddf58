"""The effect of a system that has no formula, from long runs of each arm alone."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._base import as_count
from ..designs import Bernoulli, Design
from ..estimators import SampleAverage
from ..inference import CONFIDENCE, Estimate
from ..markov import System, against_control
from ._setup import check_system
from ._simulate import simulate

# This share of each run is dropped, for the system to forget arm 0.
_SETTLING = 0.1


def simulated_effect(
    key: PRNGKeyArray, model: System, *, steps: Any = 1_000_000, replications: int = 64
) -> Estimate:
    """The long-run effect of each arm against arm 0, with its Monte Carlo error.

    Each arm runs alone, on the same random numbers, and the first tenth of a run is dropped.

    Args:
        key: a JAX random key.
        model: the system, usually a `Simulator`.
        steps: the length of each run, of which a tenth must be enough for the system to settle.
        replications: the number of runs of each arm.
    """
    from scipy.special import stdtrit

    check_system(model)
    steps, replications = as_count(steps, "steps"), as_count(replications, "replications", least=2)
    level = _Level(int(_SETTLING * steps), "switch")
    runs = [
        simulate(key, model, _Alone(arm), level, steps=steps, replications=replications)
        for arm in range(model.num_arms)
    ]
    excesses, origins = (
        jnp.stack([getattr(each, name).reshape(replications, -1)[:, 0] for each in runs])
        for name in ("estimate", "standard_error")
    )
    effects = against_control((origins - origins[:1]) + (excesses - excesses[:1]))
    return Estimate.with_interval(
        effects.mean(axis=-1),
        effects.std(axis=-1, ddof=1) / float(np.sqrt(replications)),
        jnp.stack([each.status for each in runs]).max(),
        float(stdtrit(replications - 1, (1 + CONFIDENCE) / 2)),
    )


class _Alone(Design):
    arm: Any

    def init(self, model: System, steps: ArrayLike) -> Float[Array, "A S"]:
        return Bernoulli().init(model, steps)

    def decide(self, step: Array, state: Array) -> Array:
        return jnp.full_like(step, self.arm)


class _Level(SampleAverage):
    """The mean reward, split over an estimate's two fields, so that an offset costs no digits."""

    def finish(self, accumulator: Any) -> Estimate:
        counts, totals = accumulator.batches.sums
        parts = totals.sum() / counts.astype(totals.dtype).sum(), accumulator.origin
        excess, origin = (against_control(jnp.full(totals.shape[1], part)) for part in parts)
        return Estimate.with_interval(excess, origin)
