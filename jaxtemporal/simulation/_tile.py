"""A tile of replications between stretches of steps, and the tally that each has made so far."""

from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Int

from .._backend import map_in_tiles
from ..markov import Model, Tally, each_chain
from ._lanes import Walk
from ._noise import add_up_tally, draw_tally, tally_of_sums
from ._random import Purpose, Stream
from ._setup import Setup


class Split(NamedTuple):
    counts: Array
    sums: Array


class Tile(NamedTuple):
    """Where steps are tallied as they go, the walk counts the latest, and `past` has the rest.

    `split` has the same by batch, for the robust intervals that a simulator needs.
    """

    walk: Walk
    past: Tally | None
    split: Split | None
    last_update: Int[Array, ""]
    status: Int[Array, " lanes"]


class Seen(NamedTuple):
    """What each lane's tally is made from."""

    streams: Stream
    counts: Array
    sums: tuple[Array, ...]
    origin: Any
    past: Tally | None
    split: Split | None
    status: Int[Array, " lanes"]


def seen_by(tile: Tile) -> Seen:
    """The part of a tile that outlives its design, so that designs share their estimators' code."""
    walk = tile.walk
    origin = None if walk.hidden is None else walk.hidden.origin
    return Seen(walk.streams, walk.counts, walk.sums, origin, tile.past, tile.split, tile.status)


def tally_of(setup: Setup, lane: Seen, step: Array) -> Tally:
    counts, *sums = map(setup.coding.by_edge, (lane.counts, *lane.sums))
    if not isinstance(setup.model, Model):
        recent = tally_of_sums(lane.origin, counts, *sums)
    elif sums:
        recent = add_up_tally(setup.model, counts, *sums)
    else:
        stream = lane.streams.branch(Purpose.EDGE_NOISE).branch(step)
        recent = draw_tally(setup.model, setup.noisy, counts, stream)
    return recent if lane.past is None else lane.past.merge(recent)


def each_lane(setup: Setup, fit: Any, *lanes: Any) -> Any:
    """Map work that solves chains over the lanes, in batches that suit the model."""
    if setup.model.pattern.is_large:
        return each_chain(setup.model.pattern, fit, *lanes)
    return map_in_tiles(jax.vmap(fit), setup.model.num_states, *lanes)
