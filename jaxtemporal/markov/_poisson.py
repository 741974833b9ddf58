"""Poisson's equation, (I − P) g = r − α, where α = π·r is the gain and g the potential.

R + g(X′) − g(X) − α is then a martingale difference. Its variance in state x is the step variance
σ²(x), and π·σ² is the limit of n times the variance of an n-step average reward.

`solve` picks a method for the chain, `solve_centred` works out these quantities and whether
rounding has spoilt them, and the public functions check what users bring.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from .._backend import dot, jit_loop, on_cpu, one_hot, over_chains, row_sums, vecmat
from .._base import (
    Printable,
    Status,
    as_numbers,
    as_rewards,
    first_failure,
    float_dtype,
    has_failed,
    nan_on_failure,
    raise_on_failure,
    ratio,
    require,
)
from ._chain import ACCURACY, Chain, invert
from ._pattern import DENSE, Pattern, Sparse
from ._validation import check_by_state_or_move, check_chains, check_size, check_square, normalised
from .sparse import (
    ArrayOrSparse,
    SparseMatrix,
    by_state_or_edge,
    chain_elimination,
    from_scipy,
    holds_scipy,
    is_scipy,
    solve_by_elimination,
    solve_by_iteration,
)


class PoissonSolution(Printable):
    """The long-run behaviour of a chain's rewards. Every field has the chain's batch axes.

    Attributes:
        stationary: the stationary law π.
        gain: the long-run mean reward, α = π·r.
        potential: the g with (I − P) g = r − α and π·g = α.
        step_variance: σ²(x) = Var(R + g(X′) | X = x).
        variance: π·σ², the limit of n times the variance of an n-step average.
        residual: the greatest error left in any state's equation, as a share of max |g| + max |r|.
        status: see `Status`.

    Examples:
        >>> import jaxtemporal as jt
        >>> solution = jt.solve_poisson([[0.5, 0.5], [0.25, 0.75]], [3.0, 0.0])
        >>> print(f"{solution.stationary[0]:.3f} {solution.potential[0]:.3f}")
        0.333 3.667
    """

    stationary: Float[Array, "*batch S"]
    gain: Float[Array, "*batch"]
    potential: Float[Array, "*batch S"]
    step_variance: Float[Array, "*batch S"]
    variance: Float[Array, "*batch"]
    residual: Float[Array, "*batch"]
    status: Int[Array, "*batch"]


def solve_centred(
    pattern: Pattern,
    transitions: Float[Array, "S D *lanes"],
    rewards: Array,
    reward_variance: Array,
    guess: Array | None = None,
) -> tuple[PoissonSolution, Array, Chain]:
    """Solve a normalised chain, whose rewards and their variance are by state or by move.

    The solution is for the rewards less an offset, which comes back beside it, so that a difference
    of two gains keeps its digits. Its potential has mean zero. A failure only sets the status.
    """
    chain = solve(pattern, transitions, guess)
    at_root, stationary = chain.at_root, chain.stationary
    by_move = rewards.ndim == transitions.ndim

    def by_state(values: Array) -> Array:
        return row_sums(transitions * values) if values.ndim == transitions.ndim else values

    # The offset is a reward that is often paid: the root's, or that of its likeliest move.
    if by_move:
        likeliest = one_hot(vecmat(at_root, transitions).argmax(axis=0), transitions.shape[1])
        offset = dot(vecmat(at_root, rewards), likeliest.astype(rewards.dtype))
    else:
        offset = dot(at_root, rewards)
    # It is dropped if the gain is nearer zero, as when only the root pays.
    rough = dot(stationary, by_state(rewards))
    offset = lax.stop_gradient(jnp.where(abs(rough) < abs(rough - offset), 0, offset))
    rewards -= jnp.broadcast_to(offset, rewards.shape)
    mean = by_state(rewards)
    gain = dot(stationary, mean)
    excess = mean - gain[None]
    # Each entry of the potential is a sum whose rounding grows with its terms' magnitudes.
    size = dot(stationary, abs(mean))
    potential, rounding = chain.rounded_potential(excess, abs(excess) + size[None])

    # σ² is the variance of r + g(X′) over the next state, plus that of the reward's noise.
    outcomes = pattern.ahead(potential) + rewards if by_move else pattern.ahead(potential)
    expected = by_state(outcomes) if by_move else pattern.expected(transitions, potential)
    error = expected - potential + (-gain[None] if by_move else excess)
    move_variance = by_state((outcomes - expected[:, None]) ** 2)
    step_variance = move_variance + by_state(reward_variance)
    variance = dot(stationary, step_variance)

    spurious = chain.rounding_variance(potential, rounding)
    potential -= dot(stationary, potential)[None]
    highest = abs(potential).max(axis=0)
    potential_accurate = rounding.max(axis=0) <= ACCURACY * (highest + size)
    residual = lax.stop_gradient(ratio(abs(error).max(axis=0), highest + abs(mean).max(axis=0)))
    # Rounding reaches a step's variance only through moves that are random and change the state.
    exposed = jnp.where(move_variance > 0, 1 - pattern.staying(transitions), 0)
    variance_accurate = (dot(stationary, exposed * spurious) <= ACCURACY**2 * variance) | (
        variance <= (ACCURACY * size) ** 2
    )
    limits = jnp.finfo(gain.dtype)
    underflows = (size > 0) & (variance + size**2 < limits.tiny / limits.eps)
    usable_noise = jnp.where(reward_variance >= 0, reward_variance, jnp.nan)
    valid = jnp.isfinite(transitions[:, 0] + mean + by_state(usable_noise)).all(axis=0)
    status = first_failure(
        require(valid, Status.INVALID_INPUT),
        chain.status,
        require(
            potential_accurate & variance_accurate & jnp.isfinite(variance) & ~underflows,
            Status.IMPRECISE,
        ),
    )
    values = stationary, gain, potential, step_variance, variance, residual
    return PoissonSolution(*values, status), offset, chain


def solve(
    pattern: Pattern, transitions: Float[Array, "S D *lanes"], guess: Array | None = None
) -> Chain:
    """Solve a chain by the method that suits its pattern.

    A good `guess` at its most visited state saves a second elimination.
    """
    if not (isinstance(pattern, Sparse) and pattern.is_large):
        return invert(pattern.as_matrix(transitions), 0 if guess is None else guess)
    if (method := chain_elimination(pattern.graph)) is None:
        return solve_by_iteration(pattern, transitions)
    return solve_by_elimination(method, pattern, transitions, guess)


def each_chain(pattern: Pattern, function: Callable[..., Any], *batches: Any) -> Any:
    """`vmap`, except that a CPU takes large sparse chains in turn, to hold one factor at a time."""
    if pattern.is_large and on_cpu():
        return lax.map(lambda each: function(*each), batches)
    return jax.vmap(function)(*batches)


def solve_poisson(
    transitions: ArrayOrSparse, rewards: ArrayOrSparse, reward_variance: ArrayOrSparse = 0.0
) -> PoissonSolution:
    """Solve Poisson's equation for chains with one recurrent class, periodic or not.

    With π the stationary law and α = π·r the gain, the potential g is the solution of

        (I − P) g = r − α,    π·g = α.

    It works under `jit`, `vmap` and `grad`, where a chain that fails gets a status and NaN.

    Args:
        transitions: P, of shape (..., S, S), or one SciPy sparse matrix. Rows sum to 1.
        rewards: r, the mean reward of each state, (..., S), or of each move, (..., S, S).
        reward_variance: the variance of the noise on a reward: a scalar, or shaped like rewards.

    Returns:
        A `PoissonSolution`, whose fields have the leading axes of `transitions`.

    Raises:
        ValueError: if an input is invalid, or a chain has several recurrent classes.
        SolveError: if rounding would spoil the result, or iteration does not converge.

    Examples:
        >>> import jaxtemporal as jt
        >>> solution = jt.solve_poisson([[0.5, 0.5], [0.25, 0.75]], [3.0, 0.0])
        >>> print(f"{solution.gain:.3f} {solution.variance:.3f}")
        1.000 3.333
    """
    dtype = float_dtype(transitions, rewards)
    if is_scipy(transitions):
        return _solve_sparse(transitions, rewards, reward_variance, dtype)
    if any(map(holds_scipy, (transitions, rewards, reward_variance))):
        raise TypeError("With SciPy's matrices, transitions must be one such matrix, not a batch.")
    matrices = _as_matrices(transitions, dtype)
    arrays = (
        matrices,
        _per_chain(as_rewards(rewards, dtype), "rewards", matrices),
        _per_chain(reward_variance, "reward_variance", matrices),
    )
    solution = _solve_batch(*arrays)
    _explain_failure(solution.status, DENSE, *arrays)
    return solution


def fundamental_matrix(transitions: ArrayOrSparse) -> Float[Array, "*batch S S"]:
    """The fundamental matrix of chains with one recurrent class, periodic or not.

        Z = (I − P + Π)⁻¹,

    where every row of Π is the stationary law. Z r is the potential of the rewards r.

    Args:
        transitions: P, of shape (..., S, S), or one SciPy sparse matrix. Rows sum to 1.

    Returns:
        Z, as a dense array of the same shape.

    Raises:
        ValueError: if a row is not a distribution, or a chain has several recurrent classes.

    Examples:
        >>> import jaxtemporal as jt
        >>> print(jt.fundamental_matrix([[0.0, 1.0], [1.0, 0.0]]))
        [[0.75 0.25]
         [0.25 0.75]]
    """
    if is_scipy(transitions):
        check_size(1, *transitions.shape[-2:])
        transitions = transitions.toarray()
    matrices = _as_matrices(transitions, float_dtype(transitions))
    fundamental, status = _fundamental_batch(matrices)
    _explain_failure(status, DENSE, matrices, 0, 0)
    return fundamental


def _solve_uncentred(
    pattern: Pattern, transitions: Array, rewards: Array, reward_variance: Array
) -> PoissonSolution:
    """A chain's solution as users get it: with the offset put back, and NaN after a failure."""
    rewards, reward_variance = (
        values if values.ndim >= transitions.ndim - 1 else lax.broadcast(values, [len(transitions)])
        for values in (rewards, reward_variance)
    )
    solution, offset, _ = solve_centred(pattern, normalised(transitions), rewards, reward_variance)
    gain, status = solution.gain + offset, solution.status
    unchanged = solution.step_variance, solution.variance, solution.residual
    values = solution.stationary, gain, solution.potential + gain[None], *unchanged
    return PoissonSolution(*nan_on_failure(status, values), status)


_solve_batch = over_chains(functools.partial(_solve_uncentred, DENSE))
_solve_one = jit_loop(_solve_uncentred)


def _solve_sparse(
    matrix: SparseMatrix, rewards: ArrayOrSparse, noise: ArrayOrSparse, dtype: np.dtype
) -> PoissonSolution:
    pattern, (transitions,) = from_scipy([matrix], dtype)
    noise = by_state_or_edge(pattern, noise, "reward_variance")
    arrays = (
        transitions,
        as_rewards(by_state_or_edge(pattern, rewards, "rewards"), dtype),
        _per_chain(noise, "reward_variance", transitions),
    )
    solution = _solve_one(pattern, *arrays)
    _explain_failure(solution.status, pattern, *arrays)
    return solution


@over_chains
def _fundamental_batch(transitions: Array) -> tuple[Array, Array]:
    """Column y of Z is the potential of a reward of 1 in state y."""
    transitions = normalised(transitions)
    chain = invert(transitions)
    visits, stationary = chain.visits, chain.stationary
    potentials = visits - row_sums(visits)[:, None] * stationary[None]
    fundamental = potentials + (stationary - vecmat(stationary, potentials))[None]
    valid = jnp.isfinite(transitions[:, 0]).all(axis=0)
    status = first_failure(require(valid, Status.INVALID_INPUT), chain.status)
    return nan_on_failure(status, fundamental), status


def _as_matrices(transitions: ArrayOrSparse, dtype: np.dtype) -> Array:
    matrices = as_numbers(transitions, "transitions")
    check_square(matrices, (...,), "(..., S, S)")
    return matrices if matrices.dtype == dtype else matrices.astype(dtype)


def _per_chain(values: ArrayOrSparse, name: str, matrices: Array | np.ndarray) -> Array:
    """Checked values for these chains. One vector by state serves a whole batch."""
    array = as_numbers(values, name)
    by_state = matrices.shape[:-1]
    if array.shape == by_state[-1:] != by_state:
        array = jnp.broadcast_to(array, by_state)
    if array.ndim:
        check_by_state_or_move(array, matrices.shape, f"{name} must")
    return array if array.dtype == matrices.dtype else array.astype(matrices.dtype)


def _explain_failure(status: Array, pattern: Pattern, *arrays: ArrayLike) -> None:
    """Raise for a failed status. Only then are the inputs copied to the host to find the fault."""
    if has_failed(status):
        transitions, rewards, reward_variance = arrays
        check_chains(pattern, transitions, rewards, reward_variance, _name_chain)
        raise_on_failure(status, "Chain" if status.ndim else "The chain")


def _name_chain(index: tuple[int, ...]) -> str:
    return f"chain {', '.join(map(str, index))}" if index else "the chain"
