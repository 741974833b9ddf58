"""Poisson's equation, (I − P) g = r − α, and the variances that follow from it."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from .._arrays import as_numbers, as_rewards, float_dtype, ratio
from .._compiling import jit_loop
from .._display import Printable
from .._status import Status, first_failure, has_failed, nan_on_failure, raise_on_failure, require
from ._batches import over_chains
from ._chain import ACCURACY
from ._dense import invert
from ._lanes import dot, one_hot, row_sums, vecmat
from ._pattern import DENSE, Pattern
from ._solving import solve
from ._validation import check_chains, check_size, normalised
from .sparse._building import from_scipy, is_scipy, on_edges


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
    """

    stationary: Float[Array, "*batch S"]
    gain: Float[Array, "*batch"]
    potential: Float[Array, "*batch S"]
    step_variance: Float[Array, "*batch S"]
    variance: Float[Array, "*batch"]
    residual: Float[Array, "*batch"]
    status: Int[Array, "*batch"]


def solve_poisson(transitions: Any, rewards: Any, reward_variance: Any = 0.0) -> PoissonSolution:
    """Solve Poisson's equation for chains with one recurrent class, periodic or not.

    Args:
        transitions: shape (..., S, S), or one SciPy sparse matrix. Rows sum to 1.
        rewards: the mean reward of each state, (..., S), or of each move, (..., S, S).
        reward_variance: the variance of the noise on a reward: a scalar, or shaped like rewards.

    >>> solution = solve_poisson([[0.5, 0.5], [0.25, 0.75]], [3.0, 0.0])
    >>> print(f"{solution.gain:.3f} {solution.variance:.3f}")
    1.000 3.333
    """
    dtype = float_dtype(transitions, rewards)
    if is_scipy(transitions):
        return _solve_sparse(transitions, rewards, reward_variance, dtype)
    matrices = _as_matrices(transitions, dtype)
    arrays = (
        matrices,
        _per_chain(as_rewards(rewards, dtype), "rewards", matrices),
        _per_chain(reward_variance, "reward_variance", matrices),
    )
    solution = _solve_batch(*arrays)
    _explain_failure(solution.status, DENSE, *arrays)
    return solution


def fundamental_matrix(transitions: Any) -> Float[Array, "*batch S S"]:
    """Z = (I − P + Π)⁻¹, where every row of Π is the stationary law. Takes shape (..., S, S).

    >>> print(fundamental_matrix([[0.0, 1.0], [1.0, 0.0]]))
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


def solve_chain(
    pattern: Pattern,
    transitions: Float[Array, "S D *lanes"],
    rewards: Array,
    reward_variance: Array,
    guess: Array | None = None,
) -> tuple[PoissonSolution, Array]:
    """Solve a normalised chain, whose rewards and their variance are by state or by move.

    The solution is for the rewards less an offset, which comes back beside it, so that a difference
    of two gains keeps its digits. Its potential has mean zero. A failure only sets the status.
    """
    chain = solve(pattern, transitions, guess)
    at_root, stationary = chain.at_root, chain.stationary
    by_move = rewards.ndim == transitions.ndim

    def by_state(values: Array) -> Array:
        return row_sums(transitions * values) if values.ndim == transitions.ndim else values

    # A reward that is often paid; measuring from it keeps a common offset out of every sum.
    if by_move:
        likeliest = one_hot(vecmat(at_root, transitions).argmax(axis=0), transitions.shape[1])
        offset = dot(vecmat(at_root, rewards), likeliest.astype(rewards.dtype))
    else:
        offset = dot(at_root, rewards)
    offset = lax.stop_gradient(offset)
    rewards -= jnp.broadcast_to(offset, rewards.shape)
    mean = by_state(rewards)
    gain = dot(stationary, mean)
    excess = mean - gain[None]
    # Each entry of the potential is a sum whose rounding grows with its terms' magnitudes.
    size = dot(stationary, abs(mean))
    potential, rounding = chain.rounded_potential(excess, abs(excess) + size[None])

    outcomes = pattern.ahead(potential) + rewards if by_move else pattern.ahead(potential)
    expected = by_state(outcomes) if by_move else pattern.expected(transitions, potential)
    error = expected - potential + (-gain[None] if by_move else excess)
    move_variance = by_state((outcomes - expected[:, None]) ** 2)
    step_variance = move_variance + by_state(reward_variance)
    variance = dot(stationary, step_variance)

    jitter = chain.jitter(potential, rounding)
    potential -= dot(stationary, potential)[None]
    highest = abs(potential).max(axis=0)
    potential_sound = rounding.max(axis=0) <= ACCURACY * (highest + size)
    residual = lax.stop_gradient(ratio(abs(error).max(axis=0), highest + abs(mean).max(axis=0)))
    # Rounding reaches a step's variance only through moves that are random and change the state.
    exposed = jnp.where(move_variance > 0, 1 - pattern.staying(transitions), 0)
    variance_sound = (dot(stationary, exposed * jitter) <= ACCURACY**2 * variance) | (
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
            potential_sound & variance_sound & jnp.isfinite(variance) & ~underflows,
            Status.IMPRECISE,
        ),
    )
    values = stationary, gain, potential, step_variance, variance, residual
    return PoissonSolution(*values, status), offset


def solve_whole(
    pattern: Pattern, transitions: Array, rewards: Array, reward_variance: Array
) -> PoissonSolution:
    """A chain's solution as users get it: with the offset put back, and NaN after a failure."""
    rewards, reward_variance = (
        values if values.ndim >= transitions.ndim - 1 else lax.broadcast(values, [len(transitions)])
        for values in (rewards, reward_variance)
    )
    solution, offset = solve_chain(pattern, normalised(transitions), rewards, reward_variance)
    gain = solution.gain + offset
    values = (
        solution.stationary,
        gain,
        solution.potential + gain[None],
        solution.step_variance,
        solution.variance,
        solution.residual,
    )
    return PoissonSolution(*nan_on_failure(solution.status, values), solution.status)


_solve_batch = over_chains(functools.partial(solve_whole, DENSE))
_solve_one = jit_loop(solve_whole)


def _solve_sparse(matrix: Any, rewards: Any, noise: Any, dtype: np.dtype) -> PoissonSolution:
    pattern, (transitions,) = from_scipy([matrix], dtype)

    def by_state_or_edge(values: Any, name: str) -> Any:
        if is_scipy(values) or np.ndim(values) == 2:
            return on_edges(pattern, values, name)
        if np.shape(values) not in ((), matrix.shape[:1]):
            allowed = f"{matrix.shape[:1]} or {matrix.shape}"
            raise ValueError(f"{name} must have shape {allowed}, not {np.shape(values)}.")
        return values

    arrays = (
        transitions,
        as_rewards(by_state_or_edge(rewards, "rewards"), dtype),
        _per_chain(by_state_or_edge(noise, "reward_variance"), "reward_variance", transitions),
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


def _as_matrices(transitions: ArrayLike, dtype: np.dtype) -> Any:
    matrices = as_numbers(transitions, "transitions")
    if matrices.ndim < 2 or matrices.size == 0 or matrices.shape[-1] != matrices.shape[-2]:
        raise ValueError(f"transitions must have shape (..., S, S), not {matrices.shape}.")
    return matrices if matrices.dtype == dtype else matrices.astype(dtype)


def _per_chain(values: ArrayLike, name: str, matrices: Any) -> Any:
    array = as_numbers(values, name)
    by_move, by_state = matrices.shape, matrices.shape[:-1]
    if array.shape == by_state[-1:] != by_state:
        array = jnp.broadcast_to(array, by_state)
    if array.shape not in ((), by_state, by_move):
        raise ValueError(f"{name} must have shape {by_state} or {by_move}, not {array.shape}.")
    return array if array.dtype == matrices.dtype else array.astype(matrices.dtype)


def _explain_failure(status: Array, pattern: Pattern, *arrays: Any) -> None:
    """Inputs are searched only after a failure, which keeps good batches off the host."""
    if has_failed(status):
        transitions, rewards, reward_variance = arrays
        check_chains(pattern, transitions, rewards, reward_variance, _name_chain)
        raise_on_failure(status, "Chain" if status.ndim else "The chain")


def _name_chain(index: tuple[int, ...]) -> str:
    return f"chain {', '.join(map(str, index))}" if index else "the chain"
