"""The design that gives the MLE its least variance."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from .._backend import is_eager, jit_solver
from .._base import (
    Printable,
    Status,
    as_scalar,
    first_failure,
    has_failed,
    nan_on_failure,
    raise_on_failure,
    require,
)
from ..markov import Model, check_model, solve_arms
from ._constraints import (
    Constraints,
    as_limits,
    check_constraints,
    constraint_status,
    lost_rewards,
    with_floor,
)
from ._least_loss import check_budget
from ._problem import Problem
from ._sensitivity import follow_optimum
from ._solver import minimise
from ._variance import root_weights


class OptimalDesign(Printable):
    """The minimiser of the MLE's asymptotic variance, with its certificate.

    Attributes:
        kappa: the long-run share of steps that run each arm in each state.
        probabilities: the chance of each arm in each state that gives those shares.
        variance: V*, the least n · Var(MLE) of any design within the constraints.
        lost_reward: how much less it earns a step than the best arm would alone.
        gap: the relative duality gap. The true minimum is at least variance · (1 − gap).
        steps: the number of projected-gradient steps taken.
        status: see `Status`.
    """

    kappa: Float[Array, "A S"]
    probabilities: Float[Array, "A S"]
    variance: Float[Array, ""]
    lost_reward: Float[Array, ""]
    gap: Float[Array, ""]
    steps: Int[Array, ""]
    status: Int[Array, ""]


def optimal_design(
    model: Model, constraints: Constraints | None = None, *, tolerance: ArrayLike | None = None
) -> OptimalDesign:
    """Minimise Σ π(a,x)² σ²(a,x) / κ(a,x) over the occupancies κ that a design can reach.

    The result is differentiable in the model and the constraints.

    Args:
        model: the system.
        constraints: what the design may not do.
        tolerance: the gap to certify. The default is 1e-8 in float64 and 5e-5 in float32.

    >>> from jaxtemporal import models
    >>> print(f"{optimal_design(models.queue(10)).variance:.0f}")
    914
    """
    check_model(model)
    check_constraints(constraints, model.num_arms)
    known = tolerance is not None and is_eager(tolerance)
    if known and not 0 < as_scalar(tolerance, "tolerance") < 1:
        raise ValueError(f"tolerance must be between 0 and 1, not {tolerance}.")
    design = solve_design(model, constraints, tolerance)
    if constraints is not None and has_failed(design.status):
        check_budget(model, constraints)
    raise_on_failure(design.status, "The optimal design")
    return design


@jit_solver
def solve_design(
    model: Model,
    constraints: Constraints | None,
    tolerance: ArrayLike | None = None,
    exploring: Float[Array, "A S"] | None = None,
) -> OptimalDesign:
    """A failure only sets the status. `exploring` is as `as_limits` takes it."""
    dtype = model.transitions.dtype
    if tolerance is None:
        tolerance = 1e-8 if dtype == jnp.float64 else 5e-5
    tolerance = lax.stop_gradient(jnp.asarray(tolerance, dtype))
    arms, effect = solve_arms(model)
    relative, unit = root_weights(arms)
    losses = lost_rewards(model, arms, effect)
    problem = Problem.of(model, arms.stationary, relative)
    status = first_failure(*arms.status)
    if constraints is not None:
        problem = problem._replace(limits=as_limits(constraints, losses, exploring))
        status = first_failure(status, constraint_status(constraints, losses))

    end = minimise(lax.stop_gradient(problem), tolerance)
    factor, variance = follow_optimum(problem, end)
    best = end.point.scaled(jnp.where(end.point.visited, factor, 1))
    kappa, policy = (with_floor(problem.floor, free) for free in (best.kappa, best.policy))
    variance = variance * unit * unit
    status = first_failure(
        status,
        best.status,
        require(end.bound != jnp.inf, Status.INFEASIBLE),
        require(end.gap <= tolerance, Status.NOT_CONVERGED),
        require(jnp.isfinite(variance), Status.IMPRECISE),
    )
    values = kappa, policy, variance, (kappa * losses).sum()
    return OptimalDesign(*nan_on_failure(status, values), end.gap, end.steps, status)
