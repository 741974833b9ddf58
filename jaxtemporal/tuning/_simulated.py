"""The mean squared error of simulated runs, with a gradient by simultaneous perturbation.

Runs come in pairs on the same random numbers, with every coordinate of the design moved a step one
way and then the other. The difference in their errors, times each coordinate's sign, estimates
that coordinate's slope (Spall, 1992). It asks nothing of the design, the system or the estimator.

The score function would have no bias, but its noise grows with the root of the run's length, and at
100,000 steps it needs thousands of times as many runs. Here the slope is that of the error smoothed
over the step, which differs by about 1%.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PRNGKeyArray

from .._backend import is_eager, matmul
from .._base import MOST_STEPS, Domain, Status, no_derivative
from ..designs import Bernoulli, Design, FeatureDesign
from ..estimators import Estimator
from ..markov import System
from ..simulation import Runs, make_plan, sample_path, simulate, true_effect
from ._parameters import Parameters

# A design's step, in log-odds. A smaller one has less bias and more noise.
_DESIGN_STEP = 0.25
# An estimator's numbers move by this share of their size. They leave the runs as they are, so
# there is no noise to overcome.
_ESTIMATOR_STEP = 0.02
# The runs that share a direction, and so fill a vector unit.
_RUNS_A_DIRECTION = 16
# A step is sized by a trial this short, on the features of a run of this length.
_PROBE, _SAMPLE_STEPS = 1e-3, 512
_FREE = "List it in the part's tunable_fields."


def simulated_error(
    key: PRNGKeyArray,
    system: System,
    design: Design,
    estimator: Estimator,
    *,
    replications: int,
    **options: Any,
) -> Float[Array, ""]:
    """Differentiable in the design's and the estimator's real numbers."""
    system = no_derivative(
        system,
        "A simulated error, as a function of the system,",
        "Use finite differences, with one key.",
    )
    effect = jnp.ravel(true_effect(key, system, options["steps"]).estimate)

    def runs(key: Array, parts: list, count: int) -> Runs:
        return simulate(key, system, *parts, replications=count, **options)

    given = [design, estimator]
    fixed = jax.tree.map(lambda x: x if is_eager(x) else lax.stop_gradient(x), given)
    error = _losses(runs(key, fixed, replications), effect).mean()
    if is_eager(given):
        return error

    directions = 1 << (max(replications // (2 * _RUNS_A_DIRECTION), 1) - 1).bit_length()
    count = math.ceil(replications / (2 * directions))
    for place, own_key in enumerate(jax.random.split(jax.random.fold_in(key, 2))):
        parameters = Parameters(given[place], may_be_fixed=True)
        pairs = zip(parameters.leaves, parameters.domains, strict=True)
        subject = f"A number that {type(given[place]).__name__} holds fixed"
        for leaf in no_derivative([x for x, each in pairs if each is Domain.FIXED], subject, _FREE):
            error += 0 * jnp.nan_to_num(leaf).sum().astype(error.dtype)
        point, unravel = ravel_pytree(parameters.origin().reals)
        if not point.size:
            continue
        held = jax.tree.map(lambda x: x if is_eager(x) else lax.stop_gradient(x), parameters)

        def part_at(point: Array, held: Parameters = held, unravel: Callable = unravel) -> Any:
            return held.design(unravel(point), held.given)

        def run_at(key: Array, point: Array, place: int = place, at: Callable = part_at) -> Runs:
            return runs(key, [*fixed[:place], at(point), *fixed[place + 1 :]], count)

        centre = lax.stop_gradient(point)
        signs = _signs(own_key, directions, len(point)).astype(point.dtype)
        if place:
            steps = _ESTIMATOR_STEP * jnp.where(centre == 0, 1, abs(centre))
        else:
            steps = jnp.full_like(point, _design_step(own_key, system, part_at, centre, signs))
        slope = _slope(own_key, run_at, effect, centre, signs, steps)
        error += _with_slope(point, slope.astype(point.dtype)).astype(error.dtype)
    return error


def _losses(runs: Runs, effect: Array) -> Float[Array, "*batch"]:
    """Each run's squared error. A failed one's is the worst, or that of zero if that is worse.

    A fault in the simulator or the design is no ordinary failure, and leaves NaN.
    """
    estimates = runs.estimate.reshape(-1, len(effect))
    losses = ((estimates - effect[None]) ** 2).sum(axis=1).reshape(runs.status.shape)
    is_known = (runs.status == Status.OK) | (runs.status == Status.INVALID_INPUT)
    return jnp.where(is_known, losses, jnp.maximum(jnp.nanmax(losses), (effect**2).sum()))


def _signs(key: PRNGKeyArray, directions: int, size: int) -> Array:
    """Random columns of a Hadamard matrix. Unless they outnumber its rows, all are orthogonal."""
    order, flips = jax.random.split(key)
    columns = jax.random.permutation(order, max(directions, size))[:size]
    parity = lax.population_count(jnp.arange(directions)[:, None] & columns[None]) % 2
    return (1 - 2 * parity) * jax.random.rademacher(flips, (1, size), parity.dtype)


def _design_step(
    key: PRNGKeyArray,
    system: System,
    design_at: Callable[[Array], Design],
    point: Array,
    signs: Array,
) -> Array:
    """The step in each coordinate, shortened if together they would move the log-odds further."""
    features = None
    if isinstance(design_at(point), FeatureDesign):
        features = sample_path(key, system, Bernoulli(), steps=_SAMPLE_STEPS).features
        features = features.reshape(-1, features.shape[-1])

    def log_odds(point: Array) -> Array:
        design: Any = design_at(point)
        if features is None:
            table = make_plan(system, design, MOST_STEPS).policy
        else:
            table = design.table_at(features, system.num_arms)
        return jnp.log(table[1:] / table[:1])

    nearby = jax.vmap(log_odds)(point[None] + _PROBE * signs[:16])
    changes = (nearby - log_odds(point)[None]) / _PROBE
    gain = jnp.sqrt(jnp.mean(changes**2, where=jnp.isfinite(changes)))
    return (_DESIGN_STEP / jnp.fmax(gain, 1)).astype(point.dtype)


def _slope(
    key: PRNGKeyArray,
    run_at: Callable[[Array, Array], Runs],
    effect: Array,
    point: Array,
    signs: Float[Array, "directions coordinates"],
    steps: Array,
) -> Array:
    keys = jax.random.split(jax.random.fold_in(key, 1), len(signs))
    points = point[None, None] + jnp.stack([signs, -signs]) * steps[None, None]
    losses = _losses(jax.vmap(jax.vmap(run_at), (None, 0))(keys, points), effect).mean(axis=2)
    return matmul((losses[0] - losses[1]).astype(signs.dtype), signs) / (2 * len(signs) * steps)


@jax.custom_jvp
def _with_slope(point: Array, slope: Array) -> Array:
    """Zero, with this gradient. Where none is taken, the compiler drops the runs behind it."""
    return jnp.zeros((), point.dtype)


@_with_slope.defjvp
def _with_slope_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return _with_slope(*primals), matmul(primals[1], tangents[0])
