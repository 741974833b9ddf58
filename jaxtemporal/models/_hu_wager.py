"""The example in Hu and Wager, "Switchback Experiments under Geometric Mixing"."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from .._base import as_scalar
from ..markov import Model
from ._building import per_arm

_LEVELS, _PACES = 21, 3


def hu_wager(
    up: Any = (0.3, 0.7),
    multiplier: Any = (1.0, 1.5),
    redraw: ArrayLike = 0.5,
    reward_variance: ArrayLike = 9.0,
) -> Model:
    """A level H in 0..20 that moves up or down by a pace M in 1..3. The state is 3H + M − 1.

    Args:
        up: the chance that H moves up, for each arm. Moves stop at 0 and 20.
        multiplier: the mean reward is this times H after the move, for each arm.
        redraw: the chance that M is then redrawn uniformly.
        reward_variance: the variance of the noise on each reward.
    """
    up, multiplier = per_arm(up, "up"), per_arm(multiplier, "multiplier")
    if up.shape != multiplier.shape:
        raise ValueError(f"up has {len(up)} arms, but multiplier has {len(multiplier)}.")
    transitions, rewards = _build(up, multiplier.astype(up.dtype), as_scalar(redraw, "redraw"))
    return Model(transitions, rewards, reward_variance)


@jax.jit
def _build(up: Array, multiplier: Array, redraw: Array) -> tuple[Array, Array]:
    level, pace = jnp.divmod(jnp.arange(_LEVELS * _PACES), _PACES)
    next_pace = redraw / _PACES + (1 - redraw) * (pace[:, None] == pace[None]).astype(up.dtype)

    def move(sign: int) -> Array:
        next_level = jnp.clip(level + sign * (pace + 1), 0, _LEVELS - 1)
        return jnp.where(next_level[:, None] == level[None], next_pace, 0)[None]

    transitions = up[..., None] * move(1) + (1 - up[..., None]) * move(-1)
    rewards = multiplier[..., None] * level.astype(up.dtype)[None, None]
    return transitions, jnp.broadcast_to(rewards, transitions.shape)
