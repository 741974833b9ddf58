"""The one driver: a tile of replications, from their first state to their estimates.

A tile can be concluded at any step and then go on, with the results of a run that ended there.
"""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from .._status import Status, first_failure, require
from ..designs._contract import StatefulDesign, adapts
from ..estimators._contract import Estimate, Estimator, RunShape
from ..markov._batches import map_in_tiles
from ..markov._model import against_control
from ..markov._tally import Tally
from ..optimal._variance import normalised_policy
from ._alias import draw
from ._lanes import Walk, decide
from ._noise import add_up_tally, draw_tally
from ._random import Purpose, Stream
from ._readers import lanes_first, start_reading
from ._sampler import look_up
from ._setup import Setup
from ._walk import take_steps


class Tile(NamedTuple):
    """Under an adaptive design, the walk counts from the last update, and `past` has the rest."""

    walk: Walk
    past: Tally | None
    last_update: Int[Array, ""]
    status: Int[Array, " lanes"]


class Seen(NamedTuple):
    """What each lane's tally is made from."""

    streams: Stream
    counts: Array
    noise: tuple[Array, ...]
    past: Tally | None
    status: Int[Array, " lanes"]


def begin(
    setup: Setup, first: Array, readers: tuple[Estimator, ...], lanes: int, tallied: bool
) -> Tile:
    """Replications `first` to `first + lanes − 1`, each in its first state."""
    coding, dtype, adaptive = setup.coding, setup.policy.dtype, adapts(setup.design)
    readers = _with_observer(setup, readers)
    streams = setup.stream.branch(jnp.int32(first) + jnp.arange(lanes, dtype=jnp.int32))
    word, slots = streams.branch(Purpose.START).words(0), len(setup.start)
    code = draw(look_up(setup.start, word % slots), word, slots)
    designs = _copies(setup.design, lanes) if isinstance(setup.design, StatefulDesign) else None
    decision = decide(setup, designs, jnp.zeros(1, jnp.int32), coding.next_state(code))
    counters = coding.size if tallied or adaptive else coding.size // coding.slots
    walk = Walk(
        streams,
        designs,
        _copies(setup.policy, lanes if adaptive else 1),
        code=code,
        window=jnp.zeros_like(decision),
        propensity=jnp.ones(lanes, dtype),
        counts=jnp.zeros((lanes, counters), jnp.int32),
        # An estimator that reads rewards must see the very ones that the design learns from.
        noise=(jnp.zeros((lanes, counters), dtype),) * 2 if adaptive and readers else (),
        accumulators=tuple(
            start_reading(each, RunShape(*coding, dtype), lanes) for each in readers
        ),
    )
    past = _copies(Tally.empty(*coding, dtype), lanes) if adaptive else None
    return Tile(walk, past, jnp.int32(0), jnp.full(lanes, setup.status))


def go_on(
    setup: Setup,
    tile: Tile,
    readers: tuple[Estimator, ...],
    noisy: Bool[Array, ""],
    start: Array,
    stop: Array,
) -> Tile:
    """Take steps `start` to `stop − 1`, with the design's updates between them."""
    readers = _with_observer(setup, readers)
    start, stop = jnp.int32(start), jnp.int32(stop)
    if tile.past is None:
        return tile._replace(walk=take_steps(setup, readers, noisy, tile.walk, start, stop))

    def next_update(tile: Tile) -> Array:
        wanted = jnp.asarray(setup.design.next_update(tile.last_update), jnp.int32)
        return jnp.maximum(wanted, tile.last_update + 1)

    def run_to_update(carry: tuple[Array, Tile]) -> tuple[Array, Tile]:
        step, tile = carry
        due = step == next_update(tile)
        tile = lax.cond(due, lambda: _update(setup, tile, step), lambda: tile)
        until = jnp.minimum(next_update(tile), stop)
        return until, tile._replace(walk=take_steps(setup, readers, noisy, tile.walk, step, until))

    return lax.while_loop(lambda carry: carry[0] < stop, run_to_update, (start, tile))[1]


def seen_by(tile: Tile) -> Seen:
    """The part of a tile that outlives its design, so that designs share their estimators' code."""
    return Seen(tile.walk.streams, tile.walk.counts, tile.walk.noise, tile.past, tile.status)


def conclude_tallies(setup: Setup, seen: Seen, estimator: Estimator, step: Array) -> Estimate:
    """Each lane's estimate, by an estimator that needs only a tally."""

    def conclude_lane(lane: Seen) -> Estimate:
        return _checked(setup, estimator.finish(_tally_of(setup, lane, step)), lane.status)

    return map_in_tiles(jax.vmap(conclude_lane), setup.model.num_states, seen)


def conclude_reading(setup: Setup, read: tuple[Any, Array], reader: Estimator) -> Estimate:
    """Each lane's estimate from its accumulator and status."""
    accumulators, status = read
    estimates = jax.vmap(reader.finish)(lanes_first(reader, accumulators))
    return jax.vmap(_checked, (None, 0, 0))(setup, estimates, status)


def count_visits(setup: Setup, seen: Seen) -> Int[Array, "lanes A S"]:
    coding = setup.coding
    by_cell = seen.counts.reshape(
        len(seen.counts), coding.num_states, coding.outcomes // coding.slots, -1
    )
    visits = by_cell.sum(axis=3, dtype=jnp.int32).swapaxes(1, 2)[:, : coding.num_arms]
    visits += 0 if seen.past is None else seen.past.visits
    return jnp.where(setup.status == Status.INVALID_INPUT, 0, visits)


def _update(setup: Setup, tile: Tile, step: Array) -> Tile:
    """Give each lane the table that its design asks for. One that cannot be used fails the lane."""
    walk, observed = tile.walk, None
    if isinstance(setup.design, StatefulDesign):
        observed = lanes_first(setup.design.observer, walk.accumulators[-1])

    def update_lane(lane: Seen, policy: Array, own: Any, observed: Any) -> tuple:
        tally = _tally_of(setup, lane, step)
        own = None if own is None else own.revise(tally, observed)
        proposed = (setup.design if own is None else own).update(policy, tally)
        chex.assert_equal_shape([proposed, policy], custom_message="Design.update")
        proposed = normalised_policy(proposed.astype(policy.dtype))
        usable = jnp.isfinite(proposed).all()
        policy = jnp.where(usable, proposed, policy)
        status = first_failure(lane.status, require(usable, Status.INVALID_INPUT))
        return tally, own, policy, status

    lanes = seen_by(tile), walk.policies, walk.designs, observed
    tally, designs, policies, status = map_in_tiles(
        jax.vmap(update_lane), setup.model.num_states, *lanes
    )
    counts, noise = jax.tree.map(jnp.zeros_like, (walk.counts, walk.noise))
    walk = walk._replace(designs=designs, policies=policies, counts=counts, noise=noise)
    return Tile(walk, tally, step, status)


def _tally_of(setup: Setup, lane: Seen, step: Array) -> Tally:
    counts, *noise = map(setup.coding.by_edge, (lane.counts, *lane.noise))
    if noise:
        recent = add_up_tally(setup.model, counts, *noise)
    else:
        stream = lane.streams.branch(Purpose.EDGE_NOISE).branch(step)
        recent = draw_tally(setup.model, setup.noisy, counts, stream)
    return recent if lane.past is None else lane.past.merge(recent)


def _checked(setup: Setup, found: Estimate, status: Array) -> Estimate:
    """An estimate that is not a number fails its run, whatever its estimator says."""
    if not isinstance(found, Estimate):
        raise TypeError(f"An estimator's finish must return an Estimate, not {found!r}.")
    shape = against_control(setup.policy[:, 0]).shape
    if any(jnp.shape(leaf) != shape for leaf in jax.tree.leaves(found)[:-1]):
        raise ValueError(
            f"With {len(setup.policy)} arms, an estimate and its standard error must have shape "
            f"{shape}, not {jnp.shape(found.estimate)} and {jnp.shape(found.standard_error)}."
        )
    finite = require(
        (found.status != 0) | jnp.isfinite(found.estimate).all(), Status.NOT_IDENTIFIED
    )
    return found.unless(first_failure(status, finite))


def _with_observer(setup: Setup, readers: tuple[Estimator, ...]) -> tuple[Estimator, ...]:
    return (
        (*readers, setup.design.observer) if isinstance(setup.design, StatefulDesign) else readers
    )


def _copies(tree: Any, lanes: int) -> Any:
    return jax.tree.map(lambda leaf: lax.broadcast(leaf, (lanes,)), tree)
