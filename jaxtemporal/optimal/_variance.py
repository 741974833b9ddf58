"""Where a design spends its time, and the variance that this leaves the MLE."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._backend import add_up, is_eager, jit_solver
from .._base import (
    Status,
    as_numbers,
    first_failure,
    has_failed,
    nan_on_failure,
    raise_on_failure,
    ratio,
    require,
)
from ..markov import (
    Model,
    Pattern,
    PoissonSolution,
    System,
    against_control,
    arm_transitions,
    check_distributions,
    check_model,
    check_one_class,
    least_occupancy,
    normalised,
    recurrent_classes,
    solve,
    solve_arms,
)


def occupancy(model: Model, probabilities: ArrayLike) -> Float[Array, "A S"]:
    """κ(a,x), the long-run share of steps that run arm a in state x.

    Args:
        model: the system.
        probabilities: shape (A, S): the chance of each arm in each state. Columns sum to 1.
    """
    check_model(model)
    policy = as_policy(probabilities, model)
    kappa, status = _occupancy(model, policy)
    _explain_failure(status, model, policy)
    return kappa


def asymptotic_variance(model: Model, probabilities: ArrayLike) -> Float[Array, ""]:
    """The limit of n · Var(MLE) under a Markov design: Σ π(a,x)² σ²(a,x) / κ(a,x).

    With more than two arms it is the sum over the effects against arm 0. The arguments are those
    of `occupancy`.

    >>> from jaxtemporal import models
    >>> print(f"{asymptotic_variance(models.queue(10), np.full((2, 10), 0.5)):.1f}")
    1082.6
    """
    check_model(model)
    policy = as_policy(probabilities, model)
    variance, status = _asymptotic_variance(model, policy)
    _explain_failure(status, model, policy)
    return variance


def as_policy(probabilities: Any, model: System | None = None) -> Float[Array, "A S"]:
    """Check a table of each arm's chance in each state, against a model if one is given."""
    policy = as_numbers(probabilities, "probabilities")
    expected = "(arms, states)" if model is None else (model.num_arms, model.num_states)
    if policy.ndim != 2 or policy.size == 0 or (model is not None and policy.shape != expected):
        raise ValueError(f"probabilities must have shape {expected}, not {policy.shape}.")
    if is_eager(policy):
        check_distributions(np.asarray(policy).T, lambda index: f"the arms in state {index[0]}")
    return jnp.array(policy, float if model is None else model.dtype)


def normalised_policy(policy: Float[Array, "A S"]) -> Float[Array, "A S"]:
    """The table with its rounding removed. An invalid column turns to NaN."""
    return normalised(policy.T).T


def mixed_chain(transitions: Array, policy: Float[Array, "A S"]) -> Float[Array, "S D"]:
    """The chain that draws its arm from the policy at every step."""
    return add_up(policy[..., None] * transitions)


def markov_occupancy(pattern: Pattern, transitions: Array, policy: Array) -> tuple[Array, Array]:
    """The share of steps in each cell under the policy, and a status."""
    chain = solve(pattern, mixed_chain(transitions, policy))
    return policy * chain.stationary[None], chain.status


def step_variances(arms: PoissonSolution) -> Float[Array, "A S"]:
    """Each cell's σ², counted once for each effect that it enters: the control enters all."""
    return arms.step_variance.at[0].multiply(len(arms.gain) - 1)


def root_weights(arms: PoissonSolution) -> tuple[Float[Array, "A S"], Float[Array, ""]]:
    """Each cell's √w = πσ as a share of the largest, and that largest."""
    variances = step_variances(arms)
    # A weight of zero is held fixed, since its root has no derivative.
    silent = variances == 0
    roots = arms.stationary * jnp.where(silent, 0, jnp.sqrt(jnp.where(silent, 1, variances)))
    unit = jax.lax.stop_gradient(roots.max())
    # Without any noise every design is exact; plan as if all cells were equally noisy.
    return jnp.where(unit > 0, ratio(roots, unit), arms.stationary), unit


def effect_variances(arms: PoissonSolution, kappa: Float[Array, "A S"]) -> Array:
    """Each effect's part of V(κ)."""
    # In this form neither value nor derivative takes a power of what is tiny in a long tail.
    unit = jax.lax.stop_gradient(jnp.where(kappa == 0, jnp.inf, kappa))
    relative = jnp.where(kappa == 0, 1, kappa / unit)
    terms = arms.stationary / unit * arms.stationary * arms.step_variance * relative**-1
    by_arm = terms.sum(axis=1)
    return against_control(by_arm) + by_arm[0]


def reach_status(arms: PoissonSolution, kappa: Array, policy: Array) -> Array:
    """Whether a design visits every cell that has a weight."""
    # A cell whose occupancy merely underflows is harmless if its own weight is as negligible.
    matters = (policy == 0) | (arms.stationary > least_occupancy(kappa))
    missed = (kappa == 0) & (arms.stationary * arms.step_variance > 0) & matters
    return require(~missed.any(), Status.NOT_IDENTIFIED)


def check_reach(model: Model, policy: Array, needed: np.ndarray) -> None:
    """Name a needed cell that a Markov design leaves for good, or never enters."""
    visited = np.zeros(needed.shape, bool)
    for states in recurrent_classes(_possible_moves(model, policy)):
        visited[:, states] = np.asarray(policy)[:, states] > 0
    if (missed := needed & ~visited).any():
        arm, state = np.argwhere(missed)[0]
        raise ValueError(
            f"In the long run this design never visits arm {arm} in state {state}, so the effect "
            "is not identified. Give every arm a chance in the states that it reaches."
        )


def _possible_moves(model: Model, policy: Array) -> Any:
    possible = (np.asarray(policy)[..., None] > 0) & (np.asarray(model.transitions) > 0)
    return model.pattern.possible_moves(possible.any(axis=0))


@jit_solver
def _occupancy(model: Model, policy: Array) -> tuple[Array, Array]:
    policy = normalised_policy(policy)
    kappa, reached = markov_occupancy(model.pattern, arm_transitions(model), policy)
    valid = jnp.isfinite(policy).all() & jnp.isfinite(arm_transitions(model)).all()
    status = first_failure(require(valid, Status.INVALID_INPUT), reached)
    return nan_on_failure(status, kappa), status


@jit_solver
def _asymptotic_variance(model: Model, policy: Array) -> tuple[Array, Array]:
    arms, _ = solve_arms(model)
    kappa, reached = _occupancy(model, policy)
    variance = effect_variances(arms, kappa).sum()
    status = first_failure(
        *arms.status,
        reached,
        reach_status(arms, kappa, policy),
        require(jnp.isfinite(variance), Status.IMPRECISE),
    )
    return nan_on_failure(status, variance), status


def _explain_failure(status: Array, model: Model, policy: Array) -> None:
    if not has_failed(status):
        return
    check_one_class(_possible_moves(model, policy), "the chain that this design runs")
    if status == Status.NOT_IDENTIFIED:
        arms, _ = jit_solver(solve_arms)(model)
        check_reach(model, policy, np.asarray(arms.stationary * arms.step_variance > 0))
        status = jnp.asarray(Status.IMPRECISE.value)
    raise_on_failure(status, "The design")
