"""An objective as a continuous function of the coordinates.

Windows and burn-ins are whole, and the error is jagged in them, since a run ends mid-window. So the
objective is read at the nodes of a coarse lattice and interpolated, which smooths the teeth away.
"""

import itertools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float, Int

from ._knobs import LARGEST, LATTICE, Coordinates, Knobs

# The last search scans each whole number's least values, where a chain's period would show; then
# these spans of its logarithm; then its neighbours. Each scan has this many points on either side.
_SPANS = 3.0, 0.4, 0.05
_SCAN = 16


class Landscape(eqx.Module):
    objective: Callable[..., Array]
    knobs: Knobs
    random: bool = eqx.field(static=True)

    def at(self, reals: list[Array], numbers: Any, key: Array) -> Float[Array, ""]:
        design = self.knobs.design(reals, numbers)
        loss = self.objective(design, key) if self.random else self.objective(design)
        if jnp.shape(loss) != ():
            raise ValueError(f"The objective must return one number, not shape {jnp.shape(loss)}.")
        if not jnp.issubdtype(jnp.result_type(loss), jnp.floating):
            raise TypeError(
                f"The objective is not differentiable: it returns {jnp.result_type(loss)}."
            )
        return jnp.asarray(loss, float)

    def __call__(self, point: Coordinates, key: Array) -> Float[Array, ""]:
        """NaN if the nearest node has no value. Others with none, like too long a window, repel."""
        if not point.wholes.size:
            return self.at(point.reals, (), key)
        corners = np.array(list(itertools.product([False, True], repeat=len(point.wholes))))
        position = point.wholes / LATTICE
        cell = lax.stop_gradient(jnp.floor(position))
        reals = lax.stop_gradient(point.reals)

        def read(corner: Array) -> tuple[Array, list[Array]]:
            numbers = self.knobs.whole_numbers((cell + corner.astype(cell.dtype)) * LATTICE)
            return jax.value_and_grad(self.at)(reals, numbers, key)

        # Slopes are put back by hand, since zero times a missing corner's would be NaN.
        losses, slopes = lax.map(read, corners)
        known = jnp.isfinite(losses)
        for slope, real, fixed in zip(slopes, point.reals, reals, strict=True):
            slope = jnp.where(known[:, None], slope.reshape(len(known), -1), 0)
            losses += (slope * (real - fixed).reshape(1, -1)).sum(axis=1).astype(losses.dtype)
        highest = lax.stop_gradient(jnp.where(known, losses, -jnp.inf).max())
        along = (position - cell)[None]
        weights = jnp.where(corners, along, 1 - along).prod(axis=1)
        loss = (weights * jnp.where(known, losses, highest + abs(highest))).sum()
        return jnp.where(known[weights.argmax()], loss, jnp.nan)

    def settle(self, point: Coordinates, key: Array) -> tuple[Int[Array, " k"], Array]:
        """The best whole numbers near the point, and the objective there."""
        knobs, count = self.knobs, len(point.wholes)
        if not count:
            return jnp.zeros(0, jnp.int32), self.at(point.reals, (), key)
        offsets = jnp.arange(-_SCAN, _SCAN + 1, dtype=jnp.int32)

        def scan(carry: tuple[Array, Array], move: tuple[Array, Array]) -> tuple[tuple, None]:
            (numbers, least), (axis, kind) = carry, move
            spans = jnp.array(_SPANS, float)[:, None] * offsets.astype(float)[None] / _SCAN
            scaled = jnp.minimum(numbers[axis].astype(float) * jnp.exp(spans), LARGEST)
            tried = [offsets + _SCAN, *jnp.round(scaled).astype(jnp.int32), numbers[axis] + offsets]
            along = (jnp.arange(count) == axis)[None]
            candidates = jnp.where(along, jnp.stack(tried)[kind, :, None], numbers[None])
            candidates = jnp.maximum(candidates, knobs.least[None])
            losses = lax.map(lambda numbers: self.at(point.reals, numbers, key), candidates)
            best = jnp.where(jnp.isfinite(losses), losses, jnp.inf).argmin()
            found = candidates[best], losses[best]
            return optax.tree.where(losses[best] < least, found, carry), None

        nearest = knobs.whole_numbers(jnp.round(point.wholes / LATTICE) * LATTICE)
        # The scan of neighbours comes first too, so that the others must beat this very point.
        kinds, axes = np.meshgrid([-1, *range(len(_SPANS) + 2)], range(count), indexing="ij")
        return lax.scan(
            scan, (nearest, jnp.asarray(jnp.inf, float)), (axes.ravel(), kinds.ravel())
        )[0]
