"""Where a design spends its time, and the variance that this leaves the MLE.

To first order, the MLE's error in arm a's gain is Σ π(a,x) times the mean, over the visits to the
cell (a,x), of R + g(X′) − g(x) − α. These terms are martingale differences of variance σ²(a,x). A
design with occupancy κ makes n κ(a,x) such visits, so

    n · Var(MLE) → V(κ) = Σ w(a,x) / κ(a,x),    with weights w = π² σ².
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jaxtyping import Array, Bool, Float

from .._backend import add_up, is_eager, jit_solver, matmul
from .._base import (
    Status,
    as_numbers,
    check_shape,
    first_failure,
    has_failed,
    nan_on_failure,
    raise_on_failure,
    ratio,
    require,
)
from ..markov import (
    Family,
    Model,
    Pattern,
    PoissonSolution,
    System,
    against_control,
    arm_transitions,
    check_distributions,
    check_model,
    check_one_class,
    kinked,
    least_occupancy,
    model_of,
    normalised,
    one_sided,
    recurrent_classes,
    solve,
    solve_arms,
    whitening,
)
from ._information import Information, solve_definite


def occupancy(model: Model | Family, probabilities: npt.ArrayLike) -> Float[Array, "A S"]:
    """The long-run share of steps that run each arm in each state, under a Markov design.

        κ(a,x) = p(a,x) ρ(x),

    where ρ is the stationary law of the chain that draws its arm from p at every step.

    Args:
        model: the system.
        probabilities: p, each arm's probability in each state, of shape (A, S). Columns sum to 1.

    Returns:
        κ, of shape (A, S), which sums to 1.

    Raises:
        ValueError: if p is invalid, or its chain has several recurrent classes. Under a transform
            the result is NaN.

    Examples:
        >>> import jaxtemporal as jt
        >>> kappa = jt.occupancy(jt.models.queue(10), np.full((2, 10), 0.5))
        >>> print(f"{kappa[1].sum():.3f} {kappa[:, 0].sum():.3f}")
        0.500 0.242
    """
    return _under_policy(_occupancy, model_of(model), probabilities)


def asymptotic_variance(model: Model | Family, probabilities: npt.ArrayLike) -> Float[Array, ""]:
    """The limit of n times the variance of the MLE of the effect, under a Markov design.

        V = Σ π(a,x)² σ²(a,x) / κ(a,x),

    where π and σ² are each arm's stationary law and step variance, and κ is the `occupancy`.
    For a `Family` it is that of the MLE within it, cᵀ I(κ)⁻¹ c.

    Args:
        model: the system.
        probabilities: each arm's probability in each state, of shape (A, S). Columns sum to 1.

    Returns:
        V. With more than two arms it is the sum over the effects against arm 0.

    Raises:
        ValueError: as for `occupancy`, or if the design never visits a cell that the effect needs.

    References:
        Glynn, Johari and Rasouli, "Adaptive Experimental Design with Temporal Interference: A
        Maximum Likelihood Approach", NeurIPS 2020.

    Examples:
        >>> import jaxtemporal as jt
        >>> print(f"{jt.asymptotic_variance(jt.models.queue(10), np.full((2, 10), 0.5)):.1f}")
        1082.6
    """
    if isinstance(model, Family):
        variance, status = _variance_in_family(model, occupancy(model, probabilities))
        raise_on_failure(status, "The design")
        return variance
    return _under_policy(_asymptotic_variance, model, probabilities)


def as_policy(probabilities: npt.ArrayLike, model: System | None = None) -> Float[Array, "A S"]:
    """Check a table of each arm's probability in each state, against a model if one is given."""
    policy = as_numbers(probabilities, "probabilities")
    expected = "(arms, states)" if model is None else (model.num_arms, model.num_states)
    shape = (None, None) if isinstance(expected, str) else expected
    check_shape(policy, [shape] if policy.size else [], f"probabilities must have shape {expected}")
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


def counted_variances(arms: PoissonSolution) -> Float[Array, "A S"]:
    """Each cell's σ². The control enters every effect, so its own counts once for each."""
    return arms.step_variance.at[0].multiply(len(arms.gain) - 1)


def sqrt_weights(arms: PoissonSolution) -> tuple[Float[Array, "A S"], Float[Array, ""]]:
    """Each cell's √w = πσ as a share of the largest, and that largest."""
    variances = counted_variances(arms)
    # The square root of zero has no derivative, so `_sensitivity.py` treats those cells apart.
    noiseless = variances == 0
    roots = arms.stationary * jnp.where(noiseless, 0, jnp.sqrt(jnp.where(noiseless, 1, variances)))
    unit = jax.lax.stop_gradient(roots.max())
    # Without any noise every design is exact; plan as if all cells were equally noisy.
    return jnp.where(unit > 0, ratio(roots, unit), arms.stationary), unit


def variance_terms(roots: Array, kappa: Array, scale: Array | int = 1) -> Float[Array, "A S"]:
    """roots² · scale / κ, and zero where κ is.

    In a long tail both roots and κ are tiny, and their squares underflow. Here κ is its value, held
    fixed, times a factor of one that carries the derivative, so no derivative forms such a square.
    """
    unit = jax.lax.stop_gradient(jnp.where(kappa == 0, jnp.inf, kappa))
    relative = jnp.where(kappa == 0, 1, kappa / unit)
    return roots / unit * roots * scale * relative**-1


def effect_variances(arms: PoissonSolution, kappa: Float[Array, "A S"]) -> Array:
    """Each effect's part of V(κ)."""
    parts = arms.stationary, arms.step_variance, kappa
    terms = variance_terms(arms.stationary, kappa, arms.step_variance)
    by_arm = (terms + one_sided(_slopes_at_empty_cells, jnp.stack(parts), parts)[0]).sum(axis=1)
    return against_control(by_arm) + by_arm[0]


def _slopes_at_empty_cells(tangents: Array, parts: tuple[Array, Array, Array]) -> Array:
    """If π and κ both grow from zero in proportion to ε, so does π²σ²/κ."""
    (law, variance, kappa), (law_slope, variance_slope, kappa_slope) = parts, tangents
    least = least_occupancy(kappa)
    slopes = jnp.where(kappa_slope > 0, variance_terms(law_slope, kappa_slope, variance), 0)
    missed = (law_slope > least) & (variance > 0) & (kappa_slope == 0)
    missed |= (law > least) & (variance_slope > 0)
    slopes = jnp.where(_is_empty(law, kappa), jnp.where(missed, jnp.inf, slopes), 0)
    return jnp.broadcast_to(slopes, tangents.shape)


def _is_empty(weights: Array, kappa: Array) -> Array:
    """The cells with no occupancy, or with no weight and far less occupancy than rounding."""
    return kappa <= jnp.where(weights == 0, jnp.finfo(kappa.dtype).eps ** 2, 0)


def feeds_empty_cells(model: Model, weights: Array, kappa: Array) -> Bool[Array, "A S D"]:
    """The closed moves whose opening may give weight to a cell that the design never visits."""
    empty, least = _is_empty(weights, kappa), least_occupancy(kappa)
    # From a state that the design visits, only an arm that it skips can lead to an empty cell.
    skipped = ((kappa == 0) & (kappa > least).any(axis=0)[None]).any(axis=1, keepdims=True)
    leads_there = ((weights == 0) & (empty | skipped)).astype(kappa.dtype)
    feeds = empty[..., None] | (jax.vmap(model.pattern.ahead)(leads_there) > 0)
    return (model.transitions <= 0) & (weights > least)[..., None] & feeds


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
    return model.pattern.possible_moves(np.asarray(possible.any(axis=0)))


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
    edges = feeds_empty_cells(model, arms.stationary, kappa)
    variance = kinked(effect_variances(arms, kappa).sum(), model.transitions, edges, forward=0)
    status = first_failure(
        *arms.status,
        reached,
        reach_status(arms, kappa, policy),
        require(jnp.isfinite(variance), Status.IMPRECISE),
    )
    return nan_on_failure(status, variance), status


@jit_solver
def _variance_in_family(family: Family, kappa: Array) -> tuple[Array, Array]:
    arms, _ = solve_arms(family.model)
    information, unit = Information.of(family, arms)
    # The design may miss parameters altogether, which matters only if the effect needs them.
    root = whitening(matrix := information.total(kappa))
    unseen = jnp.diag(~root.any(axis=0)).astype(root.dtype)
    gradient = matmul(root.T, information.gradient)
    weights = solve_definite(matmul(root.T, matmul(matrix, root)) + unseen, gradient)
    missed = information.gradient - matmul(matrix, matmul(root, weights))
    status = first_failure(*arms.status, require((abs(missed) < 1e-3).all(), Status.NOT_IDENTIFIED))
    return nan_on_failure(status, (gradient * weights).sum() * unit * unit), status


def _under_policy(compute: Callable, model: Model, probabilities: npt.ArrayLike) -> Array:
    """Check the arguments, compute a value and a status, and name the cause of a failure."""
    check_model(model)
    policy = as_policy(probabilities, model)
    value, status = compute(model, policy)
    if has_failed(status):
        check_one_class(_possible_moves(model, policy), "the chain that this design runs")
        if status == Status.NOT_IDENTIFIED:
            arms, _ = jit_solver(solve_arms)(model)
            check_reach(model, policy, np.asarray(arms.stationary * arms.step_variance > 0))
            # The design reaches every cell, so an occupancy must have underflowed.
            status = jnp.asarray(Status.IMPRECISE.value)
        raise_on_failure(status, "The design")
    return value
