"""Poisson's equation, (I − P) g = r − α, for the batches and the matrices that users bring."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from .._backend import jit_loop, over_chains, row_sums, vecmat
from .._base import (
    Status,
    as_numbers,
    as_rewards,
    first_failure,
    float_dtype,
    has_failed,
    nan_on_failure,
    raise_on_failure,
    require,
)
from ._dense import invert
from ._pattern import DENSE, Pattern
from ._solution import PoissonSolution, solve_chain
from ._validation import check_chains, check_size, normalised
from .sparse import by_state_or_edge, from_scipy, holds_scipy, is_scipy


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
