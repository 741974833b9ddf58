"""Two rings on which one arm steers the system to where the other needs data."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from .._base import as_scalar, float_dtype
from ..markov import Model
from ._building import count_states, per_arm


def ring(states: int = 10, success: Any = (0.3, 0.6)) -> Model:
    """Arm 0 steps forwards round a ring and arm 1 backwards. Only state 0 pays.

    Args:
        states: the length of the ring.
        success: q, for both arms. The reward in state 0 has mean q and variance q(1 − q).
    """
    success = per_arm(success, "success")
    if len(success) != 2:
        raise ValueError(f"The ring has two arms, but success has {len(success)} values.")
    return Model(*_build_ring(count_states(states, "states", 2), success))


def shortcut_ring(states: int = 10, q: ArrayLike = 0.5) -> Model:
    """Arm 0 steps forwards round a ring and arm 1 backwards. States 0, 1 and 2 pay 1.

    Args:
        states: the length of the ring.
        q: the chance that an arm visits state 1 as it passes, rather than jumping over it.
    """
    chance = jnp.asarray(as_scalar(q, "q"), float_dtype(q))
    return Model(*_build_shortcut_ring(count_states(states, "states", 3), chance))


def _both_ways(states: int, like: Array) -> Array:
    forwards = jnp.roll(jnp.eye(states, dtype=like.dtype), 1, axis=1)
    return jnp.stack([forwards, forwards.T])


@jax.jit(static_argnums=0)
def _build_ring(states: int, success: Array) -> tuple[Array, Array, Array]:
    rewards = success * jnp.eye(1, states, dtype=success.dtype)
    return _both_ways(states, success), rewards, rewards * (1 - rewards)


@jax.jit(static_argnums=0)
def _build_shortcut_ring(states: int, q: Array) -> tuple[Array, Array]:
    transitions = _both_ways(states, q)
    for arm, before, after in (0, 0, 2), (1, 2, 0):
        transitions = transitions.at[arm, before, 1].set(q).at[arm, before, after].set(1 - q)
    return transitions, jnp.zeros((2, states), q.dtype).at[:, :3].set(1)
