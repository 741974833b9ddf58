"""The large-n error of an estimator that fits a model, which follows from where time is spent."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._backend import matmul
from .._base import first_failure
from ..estimators import MLE, Estimator, slopes
from ..markov import DENSE, Model, PoissonSolution, arm_transitions, by_edge, invert
from ..optimal import effect_variances, markov_occupancy, mixed_chain, reach_status
from ._moments import chained, repeat, visits
from ._schedule import Schedule, for_powers, remembering


def long_run_occupancy(
    model: Model, schedule: Schedule, law: Array
) -> tuple[Float[Array, "A S"], Array]:
    """The share of steps in each cell, and a status."""
    policy = schedule.policy
    if schedule.renewal is None and schedule.window is None:
        return markov_occupancy(model.pattern, arm_transitions(model), policy)
    transitions = arm_transitions(for_powers(model))
    if schedule.renewal is not None:
        schedule, law, (transitions,) = remembering(schedule, law, [transitions])
        kappa, status = markov_occupancy(DENSE, transitions, schedule.policy)
        return kappa.reshape(len(policy), *policy.shape).sum(axis=1), status

    window = schedule.width
    identity = jnp.eye(len(law), dtype=law.dtype)
    moves = jax.vmap(lambda step: repeat(chained, step, [window], [identity])[0])(transitions)
    alternates = schedule.order == "alternating"
    between = functools.reduce(chained, moves) if alternates else mixed_chain(moves, policy)
    # Windows can split a periodic chain into classes. A faint restart weighs them by the start.
    restart = float(jnp.finfo(law.dtype).eps) ** 3
    chain = invert(between + restart * law[None])
    opening = policy * chain.stationary[None]
    if alternates:
        laws = [chain.stationary]
        for arm_moves in moves[:-1]:
            laws.append(matmul(laws[-1], arm_moves))
        opening = jnp.stack(laws)
    kappa = jax.vmap(visits, (0, 0, None))(opening, transitions, window)
    return kappa / kappa.sum(), chain.status


def fit_error(
    model: Model,
    arms: PoissonSolution,
    effect: Array,
    schedule: Schedule,
    estimator: Estimator,
    law: Array,
    steps: Array,
) -> tuple[Array, Array, Array]:
    """Each effect's bias and variance, and a status."""
    kappa, mixes = long_run_occupancy(model, schedule, law)
    horizon = steps.astype(kappa.dtype)
    if schedule.order == "alternating":
        kappa *= (len(kappa) * schedule.turns(steps).astype(kappa.dtype) / horizon)[:, None]
    if isinstance(estimator, MLE):
        variance, reached = (
            effect_variances(arms, kappa),
            reach_status(arms, kappa, schedule.policy),
        )
        bias = jnp.zeros_like(variance)
    else:
        bias, variance, reached = _slope_error(model, effect, kappa)
    if schedule.window is not None and schedule.order != "alternating":
        variance *= schedule.few_windows(kappa.sum(axis=1), steps)
    return bias, variance / horizon, first_failure(mixes, reached)


def _slope_error(model: Model, effect: Array, kappa: Array) -> tuple[Array, Array, Array]:
    """For Differences-in-Q, with n times the variance, from a run so long that no cell is thin."""
    steps = float(jnp.finfo(kappa.dtype).eps) ** -2
    edges = (
        arm_transitions(model),
        by_edge(model, model.rewards),
        by_edge(model, model.reward_variance),
    )
    limit = slopes(Model(*edges, pattern=model.pattern), kappa * steps)
    return limit.estimate - effect, limit.standard_error**2 * steps, limit.status
