"""The design that gives the MLE its least variance."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from .._arrays import as_scalar
from .._display import Printable
from .._status import Status, first_failure, is_eager, nan_on_failure, raise_on_failure, require
from ..markov._model import Model, arm_transitions, check_model, solve_arms
from ._projection import Multipliers, prices
from ._solver import Problem, minimise
from ._variance import root_weights, variance_at


class OptimalDesign(Printable):
    """The minimiser of the MLE's asymptotic variance, with its certificate.

    Attributes:
        kappa: the long-run share of steps that run each arm in each state.
        probabilities: the chance of each arm in each state that gives those shares.
        variance: V*, the least n · Var(MLE) of any design.
        gap: the relative duality gap. The true minimum is at least variance · (1 − gap).
        steps: the number of projected-gradient steps taken.
        status: see `Status`.
    """

    kappa: Float[Array, "A S"]
    probabilities: Float[Array, "A S"]
    variance: Float[Array, ""]
    gap: Float[Array, ""]
    steps: Int[Array, ""]
    status: Int[Array, ""]


def optimal_design(model: Model, *, tolerance: ArrayLike | None = None) -> OptimalDesign:
    """Minimise Σ π(a,x)² σ²(a,x) / κ(a,x) over the occupancies κ that a design can reach.

    The variance has first derivatives in the model. Those of kappa and probabilities are NaN.

    Args:
        model: the system.
        tolerance: the gap to certify. The default is 1e-8 in float64 and 5e-5 in float32.

    >>> from jaxtemporal import models
    >>> print(f"{optimal_design(models.queue(10)).variance:.0f}")
    914
    """
    check_model(model)
    known = tolerance is not None and is_eager(tolerance)
    if known and not 0 < as_scalar(tolerance, "tolerance") < 1:
        raise ValueError(f"tolerance must be between 0 and 1, not {tolerance}.")
    design = _optimal_design(model, tolerance)
    raise_on_failure(design.status, "The optimal design")
    return design


@jax.jit
def _optimal_design(model: Model, tolerance: ArrayLike | None) -> OptimalDesign:
    dtype = model.transitions.dtype
    if tolerance is None:
        tolerance = 1e-8 if dtype == jnp.float64 else 5e-5
    fixed = lax.stop_gradient(model)
    arms, _ = solve_arms(fixed)
    relative, unit = root_weights(arms)
    problem = Problem(arm_transitions(fixed), arms.stationary, relative)
    end = minimise(problem, jnp.asarray(tolerance, dtype))
    variance = end.point.variance * unit * unit
    status = first_failure(
        *arms.status,
        end.point.status,
        require(end.gap <= tolerance, Status.NOT_CONVERGED),
        require(jnp.isfinite(variance), Status.IMPRECISE),
    )
    multipliers = Multipliers(*(value * unit * unit for value in end.multipliers))
    optimum = _as_function_of(model, (end.point.kappa, end.point.policy, variance), multipliers)
    kappa, policy, variance = nan_on_failure(status, optimum)
    return OptimalDesign(kappa, policy, variance, end.gap, end.steps, status)


@jax.custom_jvp
def _as_function_of(model: Model, optimum: tuple, multipliers: Multipliers) -> tuple:
    return optimum


@_as_function_of.defjvp
def _envelope(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    """At the optimum, V* moves as the Lagrangian does with κ and the multipliers held still."""
    model, (kappa, policy, variance), multipliers = primals

    def lagrangian(model: Model) -> Array:
        cost = prices(arm_transitions(model), multipliers)
        return variance_at(solve_arms(model)[0], kappa) + (kappa * cost).sum()

    _, change = jax.jvp(lagrangian, (model,), (tangents[0],))
    unknown = jnp.full_like(kappa, jnp.nan) * change
    return (kappa, policy, variance), (unknown, unknown, change)
