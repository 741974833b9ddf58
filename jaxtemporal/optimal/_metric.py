"""The metric of a step: a factor L of the inverse Hessian, H⁻¹ = L Lᵀ, one block for each state."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._backend import add_up
from ._constraints import room


class Metric(NamedTuple):
    """L is √mass times `factor`, which holds only its diagonal if there is no floor."""

    mass: Float[Array, " S"]
    factor: Float[Array, "A S"] | Float[Array, "A A S"]

    @staticmethod
    def of(mass: Array, on_cells: Array, on_draws: Array, floor: Array | None) -> "Metric":
        """Takes the curvatures, times the state's mass, in the true cells and in the free draws."""
        if floor is None:
            return Metric(mass, 1 / jnp.sqrt(on_cells + on_draws))
        # Completing the squares leaves a diagonal plus rank one, with nothing subtracted.
        diagonal = on_cells * room(floor) ** 2 + on_draws
        shear = on_cells * room(floor) * floor / diagonal
        growth = 1 + shear.sum(axis=0, keepdims=True)
        on_total = (floor**2 * on_cells * (on_draws / diagonal)).sum(axis=0) / growth[0] ** 2
        scale = 1 / jnp.sqrt(diagonal)
        length = (scale**2).sum(axis=0)
        shrink = (1 - 1 / jnp.sqrt(1 + on_total * length)) / length
        identity = jnp.eye(len(floor), dtype=floor.dtype)[..., None]
        factor = scale[:, None] * (identity - shrink[None, None] * scale[:, None] * scale[None])
        return Metric(mass, factor - (shear / growth)[:, None] * factor.sum(axis=0, keepdims=True))

    def whiten(self, values: Float[Array, "A S K"]) -> Float[Array, "A S K"]:
        """Lᵀ values."""
        root = jnp.sqrt(self.mass)[None]
        if self.factor.ndim == 2:
            return (root * self.factor)[..., None] * values
        return add_up((root[None] * self.factor)[..., None] * values[:, None])

    def solve(self, values: Float[Array, "A S"]) -> Float[Array, "A S"]:
        """H⁻¹ values, as a share of each state's mass."""
        if self.factor.ndim == 2:
            return self.factor**2 * values
        return (self.factor * add_up(self.factor * values[:, None])[None]).sum(axis=1)
