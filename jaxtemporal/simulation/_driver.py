"""The one driver: a tile of replications, from their first state to their last.

A tile can be concluded at any step and then go on, with the results of a run that ended there.
A simulator's batches divide its whole run, so its tile goes in one call.
"""

from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from .._backend import look_up
from .._base import Status, first_failure, require
from ..designs import StatefulDesign, adapts
from ..estimators import Estimator, RunShape
from ..inference import BATCHES
from ..markov import PIECE, Simulator, Tally
from ..optimal import normalised_policy
from ._alias import draw
from ._lanes import Walk, decide
from ._random import Purpose
from ._readers import lanes_first, start_reading
from ._setup import Setup
from ._stepping import warm_up
from ._tile import Seen, Split, Tile, each_lane, seen_by, tally_of
from ._walk import take_steps


def begin(
    setup: Setup, first: Array, readers: tuple[Estimator, ...], lanes: int, tallied: bool
) -> Tile:
    """Replications `first` to `first + lanes − 1`, each in its first state."""
    system, coding, adaptive = setup.model, setup.coding, adapts(setup.design)
    readers, shape = _with_observer(setup, readers), RunShape.of(system)
    streams = setup.stream.branch(jnp.int32(first) + jnp.arange(lanes, dtype=jnp.int32))
    if isinstance(system, Simulator):
        hidden, position = warm_up(system, streams.branch(Purpose.START))
        sums_rewards = keeps_tally = tallied or adaptive
    else:
        word, places = streams.branch(Purpose.START).words(0), len(setup.start)
        hidden, position = None, draw(look_up(setup.start, word % places), word, places)
        # An estimator that reads rewards must see the very ones that the design learns from.
        sums_rewards, keeps_tally = adaptive and bool(readers), adaptive
    designs = _copies(setup.design, lanes) if isinstance(setup.design, StatefulDesign) else None
    decision = decide(setup, designs, jnp.zeros(1, jnp.int32), coding.state_at(position))
    counters = coding.size if tallied or adaptive else coding.size // coding.slots
    walk = Walk(
        streams,
        designs,
        _copies(setup.policy, lanes if adaptive else 1),
        position,
        window=jnp.zeros_like(decision),
        propensity=jnp.ones(lanes, shape.dtype),
        counts=jnp.zeros((lanes, counters), jnp.int32),
        sums=(jnp.zeros((lanes, counters), shape.dtype),) * 2 if sums_rewards else (),
        hidden=hidden,
        accumulators=tuple(start_reading(each, shape, lanes) for each in readers),
    )
    empty = Tally.empty(*shape._replace(pattern=system.pattern))
    past = _copies(empty, lanes) if keeps_tally else None
    split = None
    if hidden is not None and tallied:
        split = _copies(_copies(Split(empty.counts, empty.mean), BATCHES), lanes)
    return Tile(walk, past, split, jnp.int32(0), jnp.full(lanes, setup.status))


def go_on(
    setup: Setup,
    tile: Tile,
    readers: tuple[Estimator, ...],
    noisy: Bool[Array, ""],
    start: Array,
    stop: Array,
    *,
    halts: bool = False,
) -> Tile:
    """Take steps `start` to `stop − 1`, with the design's updates between them.

    If it `halts`, it ends soon after a simulator's first fault, which the caller is to raise.
    """
    readers, adaptive = _with_observer(setup, readers), adapts(setup.design)
    start, stop = jnp.int32(start), jnp.int32(stop)
    if not adaptive and tile.walk.hidden is None:
        return tile._replace(walk=take_steps(setup, readers, noisy, tile.walk, start, stop))
    batch_length = (stop - 1) // BATCHES + 1

    def next_update(tile: Tile) -> Array:
        wanted = jnp.asarray(setup.design.next_update(tile.last_update), jnp.int32)
        return jnp.maximum(wanted, tile.last_update + 1)

    def run_stretch(carry: tuple[Array, Tile]) -> tuple[Array, Tile]:
        (step, tile), until = carry, stop
        if adaptive:
            due = step == next_update(tile)
            tile = _if_due(due, lambda tile: _update(setup, tile, step), tile)
            until = jnp.minimum(next_update(tile), stop)
        if tile.walk.hidden is not None:
            left = jnp.minimum(batch_length - step % batch_length, _stretch(setup))
            until = step + jnp.minimum(until - step, left)
        tile = tile._replace(walk=take_steps(setup, readers, noisy, tile.walk, step, until))
        return until, tile if tile.walk.hidden is None else _bank(setup, tile, step // batch_length)

    def unfinished(carry: tuple[Array, Tile]) -> Array:
        step, hidden = carry[0], carry[1].walk.hidden
        if halts and hidden is not None:
            return (step < stop) & ~hidden.faulty.any()
        return step < stop

    return lax.while_loop(unfinished, run_stretch, (start, tile))[1]


def _if_due(due: Array, update: Any, tile: Tile) -> Tile:
    """A branch would copy the batches, which an update does not need."""
    bare = tile._replace(split=None)
    return lax.cond(due, update, lambda tile: tile, bare)._replace(split=tile.split)


def _stretch(setup: Setup) -> int:
    """Steps between bankings: few enough for float32's sums, but enough to pay for a banking."""
    return min(max(PIECE, setup.coding.size), 8 * PIECE)


def _bank(setup: Setup, tile: Tile, batch: Array) -> Tile:
    """Move a simulator's latest steps into the tally and the batch, and fail the faulty lanes."""
    walk, split = tile.walk, tile.split
    assert walk.hidden is not None
    status = first_failure(tile.status, require(~walk.hidden.faulty, Status.INVALID_INPUT))
    if tile.past is None:
        return tile._replace(status=status)
    if split is not None:
        latest = map(jax.vmap(setup.coding.by_edge), (walk.counts, walk.sums[0]))
        split = Split(*(old.at[:, batch].add(new) for old, new in zip(split, latest, strict=True)))
    past = jax.vmap(lambda lane: tally_of(setup, lane, batch))(seen_by(tile))
    return Tile(_emptied(walk), past, split, tile.last_update, status)


def _update(setup: Setup, tile: Tile, step: Array) -> Tile:
    """Give each lane the table that its design asks for. One that cannot be used fails the lane."""
    walk, observed = tile.walk, None
    if isinstance(setup.design, StatefulDesign):
        observed = lanes_first(setup.design.observer, walk.accumulators[-1])

    def update_lane(lane: Seen, policy: Array, own: Any, observed: Any) -> tuple:
        tally = tally_of(setup, lane, step)
        own = None if own is None else own.revise(tally, observed)
        proposed = (setup.design if own is None else own).update(policy, tally)
        chex.assert_equal_shape([proposed, policy], custom_message="Design.update")
        proposed = normalised_policy(proposed.astype(policy.dtype))
        usable = jnp.isfinite(proposed).all()
        policy = jnp.where(usable, proposed, policy)
        status = first_failure(lane.status, require(usable, Status.INVALID_INPUT))
        return tally, own, policy, status

    lanes = seen_by(tile), walk.policies, walk.designs, observed
    tally, designs, policies, status = each_lane(setup, update_lane, *lanes)
    walk = _emptied(walk)._replace(designs=designs, policies=policies)
    return Tile(walk, tally, tile.split, step, status)


def _emptied(walk: Walk) -> Walk:
    counts, sums = jax.tree.map(jnp.zeros_like, (walk.counts, walk.sums))
    return walk._replace(counts=counts, sums=sums)


def _with_observer(setup: Setup, readers: tuple[Estimator, ...]) -> tuple[Estimator, ...]:
    return (
        (*readers, setup.design.observer) if isinstance(setup.design, StatefulDesign) else readers
    )


def _copies(tree: Any, lanes: int) -> Any:
    return jax.tree.map(lambda leaf: lax.broadcast(leaf, (lanes,)), tree)
