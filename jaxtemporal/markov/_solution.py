"""One chain's solution of Poisson's equation, its variances, and whether rounding spoilt them."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._backend import dot, one_hot, row_sums, vecmat
from .._base import Printable, Status, first_failure, ratio, require
from ._chain import ACCURACY
from ._pattern import Pattern
from ._solving import solve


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
