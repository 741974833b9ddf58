"""A system under each arm of an experiment, and the true effect."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .._arrays import as_numbers, as_rewards, float_dtype, matmul
from .._display import Printable
from .._status import Status, first_failure, is_eager, nan_on_failure, raise_on_failure
from ._lanes import cell_sums
from ._poisson import PoissonSolution, solve_chain
from ._validation import check_chains, check_dense_size, normalised


class Model(Printable):
    """One Markov chain for each of A arms, on the same S states. Arm 0 is the control.

    Args:
        transitions: shape (A, S, S). Rows sum to 1, and each arm has one recurrent class.
        rewards: the mean reward of each state, (A, S), or of each move, (A, S, S).
        reward_variance: the variance of normal noise on a reward: a scalar, or shaped like rewards.

    >>> model = Model([[[0.5, 0.5], [0.5, 0.5]], [[0.2, 0.8], [0.2, 0.8]]], [[0, 1], [0, 1]])
    >>> print(f"{treatment_effect(model):.3f}")
    0.300
    """

    transitions: Float[Array, "A S S"]
    rewards: Float[Array, "A S"] | Float[Array, "A S S"]
    reward_variance: Float[Array, "A S"] | Float[Array, "A S S"]

    def __init__(self, transitions: Any, rewards: Any, reward_variance: ArrayLike = 0.0) -> None:
        dtype = float_dtype(transitions, rewards)
        transitions = as_numbers(transitions, "transitions")
        rewards = as_rewards(rewards, dtype)
        noise = as_numbers(reward_variance, "reward_variance")
        _check_shapes(transitions.shape, rewards.shape, noise.shape)
        check_dense_size(*transitions.shape[:2])
        if is_eager(transitions, rewards, noise):
            check_chains(transitions, rewards, noise, lambda index: f"arm {index[0]}")
        self.transitions = jnp.array(transitions, dtype)
        self.rewards = jnp.array(rewards, dtype)
        noise = jnp.array(noise, dtype)
        self.reward_variance = noise if noise.ndim else jnp.full(transitions.shape[:2], noise)

    @property
    def num_arms(self) -> int:
        """A, the number of arms."""
        return self.transitions.shape[-3]

    @property
    def num_states(self) -> int:
        """S, the number of states."""
        return self.transitions.shape[-2]


def _check_shapes(transitions: tuple, rewards: tuple, noise: tuple) -> None:
    if len(transitions) != 3 or 0 in transitions or transitions[1] != transitions[2]:
        raise ValueError(f"transitions must have shape (arms, states, states), not {transitions}.")
    allowed = transitions[:2], transitions
    if rewards not in allowed:
        raise ValueError(f"rewards must have shape {allowed[0]} or {allowed[1]}, not {rewards}.")
    if noise and noise not in allowed:
        raise ValueError(
            f"reward_variance must be a scalar or have shape {allowed[0]} or {allowed[1]}, "
            f"not {noise}."
        )


def check_model(model: Any) -> None:
    """Refuse anything but one model with arms to compare."""
    if not isinstance(model, Model):
        raise TypeError(f"Expected a jaxtemporal.Model, not {type(model).__name__}.")
    if model.transitions.ndim != 3:
        raise ValueError("This is a stack of models. Map the call over it with jax.vmap.")
    if model.num_arms < 2:
        raise ValueError("An experiment needs at least two arms, and this model has one.")


def arm_transitions(model: Model) -> Float[Array, "A S S"]:
    """The transitions with their rounding removed, as every solver and the sampler use them.

    An impossible move has no derivative, since opening it by ε can move a variance by √ε.
    """
    return _normalised_arms(model.transitions)


_normalised_arms = jax.custom_jvp(jax.vmap(normalised))


@_normalised_arms.defjvp
def _normalised_arms_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    rows, totals = _normalised_arms(*primals), cell_sums(*primals)[..., None]
    change = jnp.where(rows == 0, 0, tangents[0]) / totals
    # A product in place of a broadcast, whose transpose is a sum that XLA does not vectorise.
    growth = matmul(cell_sums(change)[..., None], jnp.ones_like(rows[0, :1]))
    return rows, jnp.where(rows == 0, 0, change - rows * growth)


def by_edge(values: Array) -> Float[Array, "A S S"]:
    """Rewards or their variances, with one entry for each (arm, state, next state)."""
    arms, states = values.shape[:2]
    return jnp.broadcast_to(values.reshape(arms, states, -1), (arms, states, states))


def by_state(transitions: Array, values: Array) -> Float[Array, "A S"]:
    """The mean of rewards, or of their variances, over the next state."""
    return cell_sums(transitions * values) if values.ndim == 3 else values


def against_control(values: Float[Array, " A"]) -> Array:
    """The entries for arms 1 and up: a scalar when there are two arms."""
    return values[1] if len(values) == 2 else values[1:]


def solve_arms(model: Model, guesses: Array | None = None) -> tuple[PoissonSolution, Array]:
    """Each arm's solution, as `solve_chain` gives it, and the effects against arm 0."""
    guesses = jnp.zeros(model.num_arms, jnp.int32) if guesses is None else guesses
    solution, offset = jax.vmap(solve_chain)(
        arm_transitions(model), model.rewards, model.reward_variance, guesses
    )
    return solution, against_control((offset - offset[0]) + (solution.gain - solution.gain[0]))


def treatment_effect(model: Model) -> Array:
    """The long-run reward of each arm less that of arm 0: a scalar when there are two arms."""
    check_model(model)
    effect, statuses = _treatment_effect(model)
    raise_on_failure(statuses, "Arm")
    return effect


@jax.jit
def _treatment_effect(model: Model) -> tuple[Array, Array]:
    solution, effect = solve_arms(model)
    # Gains need only the stationary laws, which rounding does not spoil.
    statuses = jnp.where(solution.status == Status.IMPRECISE, 0, solution.status)
    return nan_on_failure(first_failure(*statuses), effect), statuses
