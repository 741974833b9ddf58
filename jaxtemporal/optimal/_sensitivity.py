"""How the optimum moves with the problem, from the optimality conditions rather than the steps.

Write κ as the solver's answer times a factor. At the optimum, the Lagrangian

    L = V(κ) − Σ b log κ + Σ κc − λ

is stationary in that factor and in the multipliers. So V* moves as L does with both held still, and
they move by −(∇²L)⁻¹ d∇L, which is one more of the solver's projections. The faint barrier that is
left pins a cell that belongs at zero. Limits that do not bind stay out.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from .._backend import matmul
from ._pricing import responses, solve_pair
from ._problem import Problem
from ._projection import flows_of, prices
from ._solver import Progress


class _Shift(NamedTuple):
    """From the solver's answer: κ's factor less one, and the multipliers as `project` has them."""

    cells: Float[Array, "A S"]
    states: Float[Array, " S"]
    limits: Float[Array, " J"]


def follow_optimum(problem: Problem, end: Progress) -> tuple[Float[Array, "A S"], Float[Array, ""]]:
    """κ's factor, which is one, and V*, both with derivatives of any order in the problem."""
    shift, variance = _optimum(problem, end)
    return 1 + shift.cells, variance


@jax.custom_jvp
def _optimum(problem: Problem, end: Progress) -> tuple[_Shift, Array]:
    parts = end.point.kappa, end.multipliers.flows, end.multipliers.limits
    return _Shift(*map(jnp.zeros_like, parts)), problem.variance(end.point.kappa)


@_optimum.defjvp
def _optimum_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    problem, end = primals
    shift, variance = _optimum(problem, end)
    fixed, point = lax.stop_gradient(problem), end.point
    binding = (end.multipliers.limits > 0).astype(variance.dtype)
    origin, as_shift = ravel_pytree(shift)

    def lagrangian(unknowns: Array, problem: Problem) -> Array:
        shift, problem = as_shift(unknowns), problem.without_transients(point.at_root)
        multipliers = end.multipliers.moved(point.at_root, shift.states, binding * shift.limits)
        kappa = point.kappa * (1 + shift.cells)
        cost = prices(problem.pattern, problem.chains, problem.excesses, multipliers)
        paid = (kappa * cost - end.barriers * jnp.log1p(shift.cells)).sum()
        return _variance(problem, kappa) + paid - multipliers.total

    def solve(hessian: Callable[[Array], Array], target: Array) -> Array:
        def refine(_: Array, guess: Array) -> Array:
            error = as_shift(target - hessian(guess))
            return guess + ravel_pytree(_solve_roughly(fixed, end, error))[0]

        return lax.fori_loop(0, 2, refine, jnp.zeros_like(target))

    conditions = jax.value_and_grad(lagrangian)
    _, (slope, drift) = jax.jvp(functools.partial(conditions, origin), (problem,), tangents[:1])
    _, hessian = jax.linearize(lambda unknowns: conditions(unknowns, problem)[1], origin)
    change = lax.custom_linear_solve(hessian, -drift, solve, symmetric=True)
    return (shift, variance), (as_shift(change), slope)


def _variance(problem: Problem, kappa: Array) -> Array:
    """V, in a form whose derivatives take no power of a tiny κ."""
    evidence = problem.evidence(kappa)
    unit = lax.stop_gradient(evidence)
    return (problem.root_weights * (problem.root_weights / unit) * (evidence / unit) ** -1).sum()


def _solve_roughly(problem: Problem, end: Progress, target: _Shift) -> _Shift:
    """(∇²L)⁻¹ target, with enough curvature in cells of no weight to keep half of the digits."""
    point, problem = end.point, problem.without_transients(end.point.at_root)
    least = float(jnp.finfo(point.kappa.dtype).eps) ** 0.5 * problem.variance(point.kappa)
    metric = problem.slopes(point._replace(regrets=None), end.barriers + least * point.kappa)[2]
    residuals = jnp.concatenate(
        [(-target.cells / point.kappa)[..., None], problem.excesses], axis=2
    )
    imbalance = jnp.zeros_like(residuals[0]).at[:, 0].set(target.states)
    flows = flows_of(problem.pattern, problem.chains)
    left, changes = flows.project(point.at_root, point.basins, metric, residuals, imbalance)

    def step(left: Array) -> Array:
        return -metric.solve(left) / point.policy

    repricing = target.limits
    if problem.limits is not None:
        spent = ((point.kappa * step(left[..., 0]))[..., None] * problem.excesses).sum(axis=(0, 1))
        response = responses(metric, left)[:, 1:]
        repricing = solve_pair(response, spent - target.limits, end.multipliers.limits > 0)
    mix = jnp.append(1, repricing)
    return _Shift(step(matmul(left, mix)), matmul(changes, mix), repricing)
