"""The optimal design for a known model, made safe for a finite run."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .._arrays import as_nonnegative
from ..markov._model import Model
from ..optimal._design import optimal_design
from ._contract import Design


class Oracle(Design):
    model: Model | None
    exploration: Any

    def __init__(self, model: Model | None = None, *, exploration: ArrayLike = 1.0) -> None:
        self.model = model
        self.exploration = as_nonnegative(exploration, "exploration")

    def init(self, model: Model, steps: ArrayLike) -> Float[Array, "A S"]:
        best = optimal_design(model if self.model is None else self.model)
        eps = jnp.minimum(self.exploration / jnp.sqrt(steps * best.kappa.sum(0)), 1)
        return (1 - eps) * best.probabilities + eps / len(best.kappa)
