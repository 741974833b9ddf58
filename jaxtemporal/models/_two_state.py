"""The two-state example of the pymdptoolbox library."""

from typing import Any

import jax.numpy as jnp

from .._base import as_numbers, float_dtype
from ..markov import Model


def two_state(
    switch: Any = ((0.5, 0.8), (1.0, 0.1)), rewards: Any = ((5.0, -1.0), (10.0, 2.0))
) -> Model:
    """Two states. By default the effect is 5/143, but a coin and a sample average tend to 15/4.

    Args:
        switch: the chance of moving to the other state, by arm and state.
        rewards: the reward, by arm and state.
    """
    chances = jnp.asarray(as_numbers(switch, "switch"), float_dtype(switch))
    if chances.shape[1:] != (2,):
        raise ValueError(f"switch must have shape (arms, 2), not {chances.shape}.")
    stays = jnp.eye(2, dtype=bool)[None]
    return Model(jnp.where(stays, 1 - chances[..., None], chances[..., None]), rewards)
