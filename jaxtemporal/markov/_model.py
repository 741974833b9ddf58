"""A system under each arm of an experiment."""

import abc
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._backend import is_eager
from .._base import Printable, as_numbers, as_rewards, float_dtype
from ._pattern import DENSE, Pattern, Sparse
from ._validation import check_chains, check_size
from .sparse import (
    by_state_or_edge,
    from_phases,
    from_scipy,
    from_successors,
    holds_scipy,
    is_scipy,
)


class System(Printable):
    """What a design may know of any system: a `Model`, or a user's own `Simulator`."""

    @property
    @abc.abstractmethod
    def stack_shape(self) -> tuple[int, ...]:
        """The leading axes that `jax.vmap` has added: none for a single system."""

    if TYPE_CHECKING:

        @property
        def num_arms(self) -> int: ...
        @property
        def num_states(self) -> int: ...
        @property
        def dtype(self) -> np.dtype: ...
        @property
        def pattern(self) -> Pattern: ...


class Model(System):
    """One Markov chain for each of A arms, on the same S states. Arm 0 is the control.

    Args:
        transitions: shape (A, S, S), or a SciPy sparse matrix for each arm. Rows sum to 1, and each
            arm has one recurrent class.
        rewards: the mean reward of each state, (A, S), or of each move, in the transitions' form.
        reward_variance: the variance of normal noise on a reward: a scalar, or in either form.
        pattern: another model's, to give it new numbers. Moves then have shape (A, S, D).

    >>> from jaxtemporal import treatment_effect
    >>> model = Model([[[0.5, 0.5], [0.5, 0.5]], [[0.2, 0.8], [0.2, 0.8]]], [[0, 1], [0, 1]])
    >>> print(f"{treatment_effect(model):.3f}")
    0.300
    """

    transitions: Float[Array, "A S D"]
    rewards: Float[Array, "A S"] | Float[Array, "A S D"]
    reward_variance: Float[Array, "A S"] | Float[Array, "A S D"]
    pattern: Pattern = eqx.field(default=DENSE, repr=False)

    def __init__(
        self,
        transitions: Any,
        rewards: Any,
        reward_variance: Any = 0.0,
        *,
        pattern: Pattern = DENSE,
    ) -> None:
        if holds_scipy(transitions):
            pattern, transitions, rewards, reward_variance = _read_scipy(
                transitions, rewards, reward_variance
            )
        elif holds_scipy(rewards) or holds_scipy(reward_variance):
            raise TypeError("Rewards may be SciPy's matrices only if the transitions are too.")
        dtype = float_dtype(transitions, rewards)
        transitions = as_numbers(transitions, "transitions")
        rewards = as_rewards(rewards, dtype)
        noise = as_numbers(reward_variance, "reward_variance")
        _check_shapes(pattern, transitions.shape, rewards.shape, noise.shape)
        check_size(*transitions.shape)
        if is_eager(pattern, transitions, rewards, noise):
            check_chains(pattern, transitions, rewards, noise, lambda index: f"arm {index[0]}")
        self.transitions = jnp.array(transitions, dtype)
        self.rewards = jnp.array(rewards, dtype)
        noise = jnp.array(noise, dtype)
        self.reward_variance = noise if noise.ndim else jnp.full(transitions.shape[:2], noise)
        self.pattern = pattern

    @staticmethod
    def from_successors(
        successors: Any, probabilities: Any, rewards: Any, reward_variance: Any = 0.0
    ) -> "Model":
        """A sparse model, which lists the D states that each state can move to.

        Args:
            successors: shape (A, S, D), or (S, D) if the arms share them. A row may repeat a state.
                They must be known values, though the other arguments may be traced.
            probabilities: shape (A, S, D).
            rewards: the mean reward of each state, (A, S), or of each move, (A, S, D).
            reward_variance: a scalar, or of either shape.

        >>> from jaxtemporal import treatment_effect
        >>> successors = [[0, 1], [0, 2], [1, 2]]
        >>> chances = [[[0.5, 0.5]] * 3, [[0.2, 0.8]] * 3]
        >>> model = Model.from_successors(successors, chances, [[0, 1, 2]] * 2)
        >>> print(f"{treatment_effect(model):.3f}")
        0.714
        """
        if holds_scipy(successors) or holds_scipy(probabilities):
            raise TypeError("Pass SciPy's matrices to Model itself: Model([P0, P1], rewards).")
        arrays = _as_arrays("probabilities", probabilities, rewards, reward_variance)
        if (shape := arrays[0].shape)[3:] or len(shape) < 3 or 0 in shape:
            raise ValueError(f"probabilities must have shape (arms, states, slots), not {shape}.")
        _check_values(shape, *(each.shape for each in arrays[1:]))
        pattern, place = from_successors(successors, shape)
        return Model(*map(place, arrays), pattern=pattern)

    @staticmethod
    def periodic(transitions: Any, rewards: Any, reward_variance: Any = 0.0) -> "Model":
        """A model whose dynamics repeat every T steps. State x in phase t becomes state t·S + x.

        Args:
            transitions: shape (A, T, S, S): each phase's moves, which lead into the next phase.
            rewards: the mean reward of each state, (A, T, S), or of each move, (A, T, S, S).
            reward_variance: a scalar, or of either shape.
        """
        arrays = _as_arrays("transitions", transitions, rewards, reward_variance)
        shape = arrays[0].shape
        if len(shape) != 4 or 0 in shape or shape[2] != shape[3]:
            raise ValueError(f"transitions must have shape (arms, phases, S, S), not {shape}.")
        _check_values(shape, *(each.shape for each in arrays[1:]))
        flat = (x.reshape(len(x), -1, *x.shape[3:]) if x.ndim else x for x in arrays)
        return Model(*flat, pattern=from_phases(*shape[1:3]))

    @property
    def num_arms(self) -> int:
        """A, the number of arms."""
        return self.transitions.shape[-3]

    @property
    def num_states(self) -> int:
        """S, the number of states."""
        return self.transitions.shape[-2]

    @property
    def dtype(self) -> np.dtype:
        return self.transitions.dtype

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return self.transitions.shape[:-3]

    @property
    def successors(self) -> Int[Array, "S D"]:
        """The state that each slot of `transitions` leads to."""
        return self.pattern.successors(self.num_states)


def _as_arrays(name: str, transitions: Any, rewards: Any, noise: Any) -> tuple[Any, Any, Any]:
    dtype = float_dtype(transitions, rewards)
    moves = as_numbers(transitions, name).astype(dtype)
    return moves, as_rewards(rewards, dtype), as_numbers(noise, "reward_variance")


def _read_scipy(matrices: Any, rewards: Any, noise: Any) -> tuple:
    if getattr(matrices, "ndim", 3) != 3:
        raise ValueError("transitions must be a list, with one sparse matrix for each arm.")
    matrices = list(matrices)
    pattern, transitions = from_scipy(matrices, float_dtype(*matrices))

    def each_arm(values: Any, name: str) -> Any:
        if not holds_scipy(values) and as_numbers(values, name).ndim == 0:
            return values
        if is_scipy(values) or len(values) != len(matrices):
            raise ValueError(
                f"{name} must have a row or a matrix for each of {len(matrices)} arms."
            )
        arms = [by_state_or_edge(pattern, each, name) for each in values]
        return np.stack(arms) if is_eager(arms) else jnp.stack(arms)

    return pattern, transitions, each_arm(rewards, "rewards"), each_arm(noise, "reward_variance")


def _check_shapes(pattern: Pattern, transitions: tuple, rewards: tuple, noise: tuple) -> None:
    if isinstance(pattern, Sparse):
        rows = len(pattern.graph.successors), pattern.width(0)
        if transitions[1:] != rows:
            raise ValueError(f"On this pattern, an arm has shape {rows}, not {transitions[1:]}.")
    elif len(transitions) != 3 or 0 in transitions or transitions[1] != transitions[2]:
        raise ValueError(f"transitions must have shape (arms, states, states), not {transitions}.")
    _check_values(transitions, rewards, noise)


def _check_values(transitions: tuple, rewards: tuple, noise: tuple) -> None:
    allowed = transitions[:-1], transitions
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
        advice = " For a simulator, use simulate, sweep or simulated_effect, or fit a model."
        raise TypeError(
            f"Expected a jaxtemporal.Model, not {type(model).__name__}."
            + advice * isinstance(model, System)
        )
    if model.stack_shape:
        raise ValueError("This is a stack of models. Map the call over it with jax.vmap.")
    if model.num_arms < 2:
        raise ValueError("An experiment needs at least two arms, and this model has one.")
