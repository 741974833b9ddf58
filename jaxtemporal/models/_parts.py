"""Pieces that the ready-made models share."""

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jaxtyping import Array, Float, Int

from .._backend import jit_loop
from .._base import as_count, as_numbers, float_dtype
from ..markov import MOST_DENSE_STATES, Model, Sparse, check_size


def per_arm(values: npt.ArrayLike, name: str) -> Float[Array, "A 1"]:
    """A parameter with one value for each arm, as a column."""
    array = as_numbers(values, name)
    if array.ndim != 1:
        raise ValueError(f"{name} needs one value for each arm, not {values!s}.")
    return jnp.asarray(array[:, None], float_dtype(values))


def count_states(value: int, name: str, least: int, slots: int | None = None) -> int:
    """A size parameter, refused before any table of that size is built. No `slots` means dense."""
    count = as_count(value, name, least)
    check_size(2, count, slots or count)
    return count


def from_edges(successors: np.ndarray, probabilities: Array, rewards: Array) -> Model:
    """A model that is dense if it is small, so that its arrays can be read by state."""
    model = Model(probabilities, rewards, pattern=Sparse.of(successors))
    if len(successors) > MOST_DENSE_STATES:
        return model
    return Model(*_as_matrices(model))


@jit_loop
def _as_matrices(model: Model) -> tuple[Array, Array]:
    matrices = jax.vmap(model.pattern.as_matrix)
    rewards = model.rewards
    return matrices(model.transitions), rewards if rewards.ndim == 2 else matrices(rewards)


def neighbours(states: int) -> Int[np.ndarray, "S 3"]:
    """One state down, the state itself, and one up. A move past either end stays."""
    return np.clip(np.arange(states)[:, None] + np.array([-1, 0, 1]), 0, states - 1)


def birth_death(up: Float[Array, "*rest S"], down: Array) -> Float[Array, "*rest S 3"]:
    """The probabilities of moving to the `neighbours`."""
    up, down = jnp.broadcast_arrays(up, down)
    up, down = up.at[..., -1].set(0), down.at[..., 0].set(0)
    return jnp.stack([down, 1 - (up + down), up], axis=-1)
