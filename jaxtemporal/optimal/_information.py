"""The variance of the MLE within a family of models.

With a share κ of the steps in each cell, the information is I(κ) = Σ κ(a,x) I(a,x), and

    n · Var(MLE) → V(κ) = cᵀ I(κ)⁻¹ c,

where c is the effect's gradient in the parameters. With u = I(κ)⁻¹ c, a cell's *gain* −∂V/∂κ is
uᵀ I(a,x) u. The Hessian is 2 Gᵀ I(κ)⁻¹ G, where G has the column I(a,x) u for each cell, so its
rank is at most the number of parameters. For any u, V ≥ (cᵀu)² / max Σ κ uᵀ I u over all designs.
With several effects, c and u have a column for each, and these are summed.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._backend import einsum, matmul
from .._base import ratio
from ..markov import Family, PoissonSolution, cell_information, whitening


class Information(NamedTuple):
    """I(a,x) and c, for parameters that are uncorrelated if each arm is run alone.

    Attributes:
        by_cell: I(a,x).
        gradient: c, scaled to a length of one.
        idle: ones on the diagonal for the directions that do not change the model.
    """

    by_cell: Float[Array, "A S P P"]
    gradient: Float[Array, "P treatments"]
    idle: Float[Array, "P P"]

    @staticmethod
    def of(family: Family, arms: PoissonSolution) -> tuple["Information", Float[Array, ""]]:
        """Also the length that c had."""
        by_cell, gradient = cell_information(family, arms)
        root = whitening(einsum("ax,axij->ij", arms.stationary, by_cell))
        by_cell = einsum("ik,axij,jl->axkl", root, by_cell, root)
        gradient, used = matmul(root.T, gradient), root.any(axis=0)
        unit = lax.stop_gradient(jnp.sqrt((gradient**2).sum()))
        # If no parameter moves the effect, every design is exact. Plan as if they all did.
        even = jnp.broadcast_to(used[:, None], gradient.shape).astype(unit.dtype)
        gradient = jnp.where(unit > 0, ratio(gradient, unit), even)
        return Information(by_cell, gradient, jnp.diag(~used).astype(unit.dtype)), unit

    def total(self, sample: Float[Array, "A S"]) -> Float[Array, "P P"]:
        flat = matmul(sample.ravel(), self.by_cell.reshape(sample.size, -1))
        return self.idle + flat.reshape(self.idle.shape)

    def weights(self, sample: Float[Array, "A S"]) -> Float[Array, "P treatments"]:
        """u."""
        return solve_definite(self.total(sample), self.gradient)

    def variances(self, sample: Float[Array, "A S"]) -> Float[Array, " treatments"]:
        return (self.gradient * self.weights(sample)).sum(axis=0)

    def columns(self, weights: Array) -> Float[Array, "A S P treatments"]:
        """G."""
        rows = lax.collapse(self.by_cell, 0, 3)
        flat = jnp.stack([matmul(rows, each) for each in weights.T], axis=1)
        return flat.reshape(*self.by_cell.shape[:3], -1)

    def gains(self, weights: Array) -> Float[Array, "A S"]:
        return jnp.maximum(einsum("axit,it->ax", self.columns(weights), weights), 0)


def solve_definite(matrix: Float[Array, "P P"], targets: Float[Array, "P K"]) -> Array:
    """By Gauss and Jordan. Unlike LAPACK it is safe under `vmap`, and these matrices are small."""
    size = len(matrix)

    def solve(_: object, targets: Array) -> Array:
        def eliminate(at: Array, rows: Array) -> Array:
            row = rows[at] / rows[at, at]
            is_pivot = (jnp.arange(size) == at)[:, None]
            return jnp.where(is_pivot, row[None], rows - rows[:, at, None] * row[None])

        rows = jnp.hstack([lax.stop_gradient(matrix), targets])
        return lax.fori_loop(0, size, eliminate, rows)[:, size:]

    product = jax.tree_util.Partial(matmul, matrix)
    return lax.custom_linear_solve(product, targets, solve, symmetric=True)
