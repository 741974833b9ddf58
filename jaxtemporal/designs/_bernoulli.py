"""A coin flip at every step."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .._backend import is_eager
from .._base import as_numbers
from ..markov import System, check_distributions
from ._contract import Design


class Bernoulli(Design):
    """Draw the arm afresh at every step, whatever the state.

    Args:
        probability: the chance of treatment, which the arms other than 0 share evenly, or one
            chance for each arm. By default all arms are equally likely.
    """

    probability: Any

    def __init__(self, probability: Any = None) -> None:
        if probability is not None:
            probability = as_numbers(probability, "probability")
            if probability.ndim > 1 or probability.size == 0:
                raise ValueError("probability must be a number, or a list with one for each arm.")
            if is_eager(probability) and probability.ndim:
                check_distributions(probability, lambda _: "the arms")
            elif is_eager(probability) and not 0 <= probability <= 1:
                raise ValueError(f"probability must be from 0 to 1, not {probability}.")
            probability = jnp.asarray(probability, float)
        self.probability = probability

    def init(self, model: System, steps: ArrayLike) -> Float[Array, "A S"]:
        arms = model.num_arms
        chances = jnp.full(arms, 1 / arms) if self.probability is None else self.probability
        if chances.ndim == 0:
            chances = jnp.full(arms, chances / (arms - 1)).at[0].set(1 - chances)
        if len(chances) != arms:
            raise ValueError(f"The design has {len(chances)} arms, but the model has {arms}.")
        return jnp.broadcast_to(chances[:, None], (arms, model.num_states))
