"""Estimators that read the steps themselves, applied to every lane of a tile."""

from typing import Any

import jax
import jax.numpy as jnp

from ..estimators import Estimator, LaneEstimator, RunShape
from ..markov import Block


def start_reading(reader: Estimator, shape: RunShape, lanes: int) -> Any:
    """An empty accumulator for each lane."""
    axis = _lane_axis(reader)
    return jax.tree.map(
        lambda leaf: jnp.expand_dims(leaf, axis).repeat(lanes, axis), reader.init(shape)
    )


def read(reader: Estimator, accumulators: Any, block: Block) -> Any:
    """Fields that the lanes share stay unbatched, so that work on them is done once."""
    if isinstance(reader, LaneEstimator):
        return reader.update_lanes(accumulators, block)
    axes = jax.tree.map(lambda field: None if field.shape[1] == 1 else 1, block)
    fields = jax.tree.map(lambda field: field[:, 0] if field.shape[1] == 1 else field, block)
    return jax.vmap(reader.update, (0, axes))(accumulators, fields)


def lanes_first(reader: Estimator, accumulators: Any) -> Any:
    """The accumulators, ready for `vmap`."""
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, _lane_axis(reader), 0), accumulators)


def _lane_axis(reader: Estimator) -> int:
    return -1 if isinstance(reader, LaneEstimator) else 0
