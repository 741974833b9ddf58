"""Poisson's equation, (I − P) g = r − α, and the variances that follow from it."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from .._arrays import as_numbers, as_rewards, float_dtype
from .._display import Printable
from .._status import Status, first_failure, has_failed, nan_on_failure, raise_on_failure, require
from ._batches import over_chains
from ._excursions import excursions, until_root
from ._lanes import diagonal, dot, matvec, one_hot, row_sums, vecmat
from ._validation import check_chains, normalised

_ACCURACY = 1e-4


class PoissonSolution(Printable):
    """The long-run behaviour of a chain's rewards. Every field has the chain's batch axes.

    Attributes:
        stationary: the stationary law π.
        gain: the long-run mean reward, α = π·r.
        potential: the g with (I − P) g = r − α and π·g = α.
        step_variance: σ²(x) = Var(R + g(X′) | X = x).
        variance: π·σ², the limit of n times the variance of an n-step average.
        status: see `Status`.
    """

    stationary: Float[Array, "*batch S"]
    gain: Float[Array, "*batch"]
    potential: Float[Array, "*batch S"]
    step_variance: Float[Array, "*batch S"]
    variance: Float[Array, "*batch"]
    status: Int[Array, "*batch"]


def solve_poisson(
    transitions: ArrayLike, rewards: ArrayLike, reward_variance: ArrayLike = 0.0
) -> PoissonSolution:
    """Solve Poisson's equation for chains with one recurrent class, periodic or not.

    Args:
        transitions: shape (..., S, S), with rows that sum to 1.
        rewards: the mean reward of each state, (..., S), or of each move, (..., S, S).
        reward_variance: the variance of the noise on a reward: a scalar, or shaped like rewards.

    >>> solution = solve_poisson([[0.5, 0.5], [0.25, 0.75]], [3.0, 0.0])
    >>> print(f"{solution.gain:.3f} {solution.variance:.3f}")
    1.000 3.333
    """
    dtype = float_dtype(transitions, rewards)
    matrices = _as_matrices(transitions, dtype)
    arrays = (
        matrices,
        _per_chain(as_rewards(rewards, dtype), "rewards", matrices),
        _per_chain(reward_variance, "reward_variance", matrices),
    )
    solution = _solve_batch(*arrays)
    _explain_failure(solution.status, *arrays)
    return solution


def fundamental_matrix(transitions: ArrayLike) -> Float[Array, "*batch S S"]:
    """Z = (I − P + Π)⁻¹, where every row of Π is the stationary law. Takes shape (..., S, S).

    >>> print(fundamental_matrix([[0.0, 1.0], [1.0, 0.0]]))
    [[0.75 0.25]
     [0.25 0.75]]
    """
    matrices = _as_matrices(transitions, float_dtype(transitions))
    fundamental, status = _fundamental_batch(matrices)
    _explain_failure(status, matrices, 0, 0)
    return fundamental


def solve_chain(
    transitions: Float[Array, "S S *lanes"],
    rewards: Array,
    reward_variance: Array,
    guess: Array | int = 0,
) -> tuple[PoissonSolution, Array]:
    """Solve a normalised chain, whose rewards and their variance are by state or by move.

    The solution is for the rewards less an offset, which comes back beside it, so that a difference
    of two gains keeps its digits. Its potential has mean zero. A failure only sets the status.
    """
    at_root, visits, stationary, reached = excursions(transitions, guess)
    by_move = rewards.ndim == transitions.ndim

    def by_state(values: Array) -> Array:
        return row_sums(transitions * values) if values.ndim == transitions.ndim else values

    # A reward that is often paid; measuring from it keeps a common offset out of every sum.
    if by_move:
        likeliest = one_hot(vecmat(at_root, transitions).argmax(axis=0), len(at_root))
        offset = dot(vecmat(at_root, rewards), likeliest.astype(rewards.dtype))
    else:
        offset = dot(at_root, rewards)
    offset = lax.stop_gradient(offset)
    rewards -= jnp.broadcast_to(offset, rewards.shape)
    mean = by_state(rewards)
    gain = dot(stationary, mean)
    excess = mean - gain[None]
    potential = until_root(visits, at_root, transitions, excess)

    outcomes = potential[None] + rewards if by_move else potential[None]
    expected = by_state(outcomes) if by_move else matvec(transitions, potential)
    move_variance = by_state((outcomes - expected[:, None]) ** 2)
    step_variance = move_variance + by_state(reward_variance)
    variance = dot(stationary, step_variance)

    # Each entry of the potential is a sum whose rounding grows with its terms' magnitudes.
    size = dot(stationary, abs(mean))
    rounding = jnp.finfo(gain.dtype).eps * matvec(visits, abs(excess) + size[None])
    potential -= dot(stationary, potential)[None]
    potential_sound = rounding.max(axis=0) <= _ACCURACY * (abs(potential).max(axis=0) + size)
    # Rounding reaches a step's variance only through moves that are random and change the state.
    exposed = jnp.where(move_variance > 0, 1 - diagonal(transitions), 0)
    variance_sound = (dot(stationary, exposed * rounding**2) <= _ACCURACY**2 * variance) | (
        variance <= (_ACCURACY * size) ** 2
    )
    limits = jnp.finfo(gain.dtype)
    underflows = (size > 0) & (variance + size**2 < limits.tiny / limits.eps)
    usable_noise = jnp.where(reward_variance >= 0, reward_variance, jnp.nan)
    valid = jnp.isfinite(transitions[:, 0] + mean + by_state(usable_noise)).all(axis=0)
    status = first_failure(
        require(valid, Status.INVALID_INPUT),
        reached,
        require(
            potential_sound & variance_sound & jnp.isfinite(variance) & ~underflows,
            Status.IMPRECISE,
        ),
    )
    return PoissonSolution(stationary, gain, potential, step_variance, variance, status), offset


@over_chains
def _solve_batch(transitions: Array, rewards: Array, reward_variance: Array) -> PoissonSolution:
    rewards, reward_variance = (
        values if values.ndim >= transitions.ndim - 1 else lax.broadcast(values, [len(transitions)])
        for values in (rewards, reward_variance)
    )
    solution, offset = solve_chain(normalised(transitions), rewards, reward_variance)
    gain = solution.gain + offset
    values = (
        solution.stationary,
        gain,
        solution.potential + gain[None],
        solution.step_variance,
        solution.variance,
    )
    return PoissonSolution(*nan_on_failure(solution.status, values), solution.status)


@over_chains
def _fundamental_batch(transitions: Array) -> tuple[Array, Array]:
    """Column y of Z is the potential of a reward of 1 in state y."""
    transitions = normalised(transitions)
    _, visits, stationary, reached = excursions(transitions)
    potentials = visits - row_sums(visits)[:, None] * stationary[None]
    fundamental = potentials + (stationary - vecmat(stationary, potentials))[None]
    valid = jnp.isfinite(transitions[:, 0]).all(axis=0)
    status = first_failure(require(valid, Status.INVALID_INPUT), reached)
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


def _explain_failure(status: Array, *arrays: Any) -> None:
    """Inputs are searched only after a failure, which keeps good batches off the host."""
    if has_failed(status):
        transitions, rewards, reward_variance = arrays
        check_chains(transitions, rewards, reward_variance, _name_chain)
        raise_on_failure(status, "Chain" if status.ndim else "The chain")


def _name_chain(index: tuple[int, ...]) -> str:
    return f"chain {', '.join(map(str, index))}" if index else "the chain"
