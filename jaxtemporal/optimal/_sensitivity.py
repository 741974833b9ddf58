"""Derivatives of the optimum, by implicit differentiation of the optimality conditions.

Write κ as the solver's answer times a factor. At the optimum, the Lagrangian

    L = V(κ) − Σ b log κ + Σ κc − λ

is stationary in that factor and in the multipliers. By the envelope theorem, V* therefore moves as
L does with both held fixed. They themselves move by −(∇²L)⁻¹ d∇L, and a solve with ∇²L is one more
of the solver's projections. The cost does not depend on how many steps the solver took.

The solver's last barrier stays in L, where it holds at zero the cells that belong there. Limits
that do not bind are left out.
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
from ._duality import responses, solve_pair
from ._problem import Problem
from ._projection import flows_of
from ._solver import SolverState
from ._variance import variance_terms


class Shift(NamedTuple):
    """A move from the solver's answer: κ's relative change, and those of `Multipliers.moved`."""

    cells: Float[Array, "A S"]
    states: Float[Array, " S"]
    limits: Float[Array, " J"]


@jax.custom_jvp
def differentiable_optimum(problem: Problem, end: SolverState) -> tuple[Shift, Array]:
    """The shift from the solver's answer, and V*, with derivatives of any order in the problem.

    The shift's value is zero. It is there to carry the derivatives of κ and the multipliers.
    """
    parts = end.point.kappa, end.multipliers.flows, end.multipliers.limits
    return Shift(*map(jnp.zeros_like, parts)), problem.variance(end.point.kappa)


@differentiable_optimum.defjvp
def _optimum_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    problem, end = primals
    shift, variance = differentiable_optimum(problem, end)
    fixed, point = lax.stop_gradient(problem), end.point
    binding = (end.multipliers.limits > 0).astype(variance.dtype)
    origin, as_shift = ravel_pytree(shift)

    def lagrangian(unknowns: Array, problem: Problem) -> Array:
        shift, problem = as_shift(unknowns), problem.without_transients(point.at_root)
        multipliers = end.multipliers.moved(point.at_root, shift.states, binding * shift.limits)
        kappa = point.kappa * (1 + shift.cells)
        prices = multipliers.prices(problem.pattern, problem.chains, problem.excesses)
        paid = (kappa * prices - end.barrier.weights * jnp.log1p(shift.cells)).sum()
        variance = variance_terms(problem.sqrt_weights, problem.sample(kappa)).sum()
        return variance + paid - multipliers.total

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


def _solve_roughly(problem: Problem, end: SolverState, target: Shift) -> Shift:
    """(∇²L)⁻¹ target, to about half of the digits, which iterative refinement then doubles.

    Cells of no weight have almost no curvature, so a little is added to all.
    """
    point, problem = end.point, problem.without_transients(end.point.at_root)
    least = float(jnp.finfo(point.kappa.dtype).eps) ** 0.5 * problem.variance(point.kappa)
    weights = end.barrier.weights + least * point.kappa
    *_, inverse_hessian = problem.slopes(point._replace(reduced_costs=None), weights)
    gradient = -target.cells / point.kappa
    residuals = jnp.concatenate([gradient[..., None], problem.excesses], axis=2)
    imbalance = jnp.zeros_like(residuals[0]).at[:, 0].set(target.states)
    flows = flows_of(problem.pattern, problem.chains)
    left, changes = flows.project(point, inverse_hessian, residuals, imbalance)

    def step(left: Array) -> Array:
        return -inverse_hessian.times(left) / point.policy

    by_limit = target.limits
    if problem.limits is not None:
        spent = ((point.kappa * step(left[..., 0]))[..., None] * problem.excesses).sum(axis=(0, 1))
        response = responses(inverse_hessian, left)[:, 1:]
        by_limit = solve_pair(response, spent - target.limits, end.multipliers.limits > 0)
    mix = jnp.append(1, by_limit)
    return Shift(step(matmul(left, mix)), matmul(changes, mix), by_limit)
