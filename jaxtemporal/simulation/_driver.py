"""The one driver: a tile of replications, from their first state to their last.

    begin ──► go_on ──► `_concluding.py`
                ▲ │
                └─┘     a tile can be concluded at any step, and then go on

`go_on` cuts its steps into *stretches*, between which a design may update its table, and each
stretch into blocks. A block's moves are only counted. When a tally is needed in mid-run, those
counts are *flushed* into it. Estimators that need more than a tally, the *readers*, get each block.
"""

import functools
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from .._backend import BLOCK, blocks_at_once, on_cpu, scatter
from .._base import Status, first_failure, require
from ..designs import (
    HOLD,
    Design,
    StatefulDesign,
    adapts,
    draws_windows,
    has_rule,
    runs_on_features,
)
from ..estimators import Estimator, RunShape, reads_features, reads_lanes
from ..inference import BATCHES
from ..markov import FLOAT32_TERMS, Block, Tally, latest
from ..optimal import normalised_policy
from ._assignment import Propensities, Rule, arm_cutoffs, decide, random_windows
from ._concluding import each_lane, lanes_first, whole_tally
from ._dynamics import Dynamics, Stepped, Tile
from ._random import Purpose, Stream
from ._setup import Setup

Readers = tuple[Estimator, ...]

# The draws for this many blocks outweigh the cost of sharing them among cores.
_SHARED_BLOCKS = 8


def begin(setup: Setup, first: Array, readers: Readers, lanes: int, tallied: bool) -> Tile:
    """Replications `first` to `first + lanes − 1`, each in its first state.

    `tallied` says whether some estimator needs a tally.
    """
    dynamics, design = setup.dynamics, setup.design
    coding, shape, adaptive = dynamics.coding, RunShape.of(dynamics.system), adapts(design)
    readers, batched = _with_observer(design, readers), tallied and not dynamics.is_markov
    flushes = adaptive or batched
    counters = coding.size if tallied or adaptive else coding.size // coding.slots
    empty = shape._replace(pattern=dynamics.system.pattern).empty_tally()
    streams = setup.stream.branch(jnp.int32(first) + jnp.arange(lanes, dtype=jnp.int32))
    if (units := dynamics.system.num_units) > 1:
        streams, lanes = _for_each_unit(streams, units), lanes * units
    tile = Tile(
        streams=streams,
        status=jnp.full(lanes, setup.status),
        position=jnp.zeros(lanes, jnp.uint32),
        counts=jnp.zeros((lanes, counters), jnp.int32),
        tally=_copies(empty, lanes) if flushes else None,
        batches=_copies((empty.counts, empty.mean), lanes, BATCHES) if batched else None,
        accumulators=tuple(_start_reading(each, shape, lanes) for each in readers),
        designs=_copies(design, lanes) if isinstance(design, StatefulDesign) else None,
        policies=_copies(setup.policy, lanes if adaptive else 1),
        next_update=_next_update(design, jnp.int32(0)) if adaptive else None,
        propensity=jnp.ones(lanes, shape.dtype),
    )
    tile = dynamics.init(tile, flushes=flushes, reads=bool(readers))
    if draws_windows(design):
        return tile._replace(
            window=jnp.zeros(lanes, jnp.int32), next_window=jnp.zeros(lanes, jnp.int32)
        )
    # The lanes share their windows if they share their decisions.
    decision = decide(design, tile.designs, jnp.zeros(1, jnp.int32), coding.state_at(tile.position))
    return tile._replace(window=jnp.zeros_like(decision))


def go_on(
    setup: Setup,
    tile: Tile,
    readers: Readers,
    start: Array,
    stop: Array,
    *,
    eager: bool = False,
    updates: bool = True,
) -> Tile:
    """Take steps `start` to `stop − 1`, with the design's `updates` unless the caller makes them.

    An `eager` call is a program of its own. It ends soon after the system's first fault, which the
    caller is to raise.
    """
    dynamics, adaptive = setup.dynamics, updates and adapts(setup.design)
    readers, start, stop = _with_observer(setup.design, readers), jnp.int32(start), jnp.int32(stop)
    if dynamics.is_markov and not adaptive:
        if on_cpu() and not (eager or readers):
            # A user's `jit` gives the loop one core, but XLA shares out large arrays of draws.
            end = stop - jnp.fmod(stop - start, _SHARED_BLOCKS * BLOCK)
            start, tile = end, _take_steps(setup, tile, (), start, end, _SHARED_BLOCKS)
        return _take_steps(setup, tile, readers, start, stop)
    batch_length = (stop - 1) // BATCHES + 1
    # Few enough steps for float32's sums of rewards, but enough to pay for a flush.
    longest = min(max(FLOAT32_TERMS, dynamics.coding.size), 8 * FLOAT32_TERMS)

    def run_stretch(carry: tuple[Array, Tile]) -> tuple[Array, Tile]:
        (step, tile), until = carry, stop
        # Keep the batches out of the `cond` below, which would copy them.
        tile, batches = tile._replace(batches=None), tile.batches
        if adaptive:
            update = functools.partial(update_designs, setup)
            tile = lax.cond(step == tile.next_update, update, lambda tile: tile, tile)
            until = jnp.minimum(tile.next_update, stop)
        if dynamics.is_markov:
            return until, _take_steps(setup, tile, readers, step, until)
        left = jnp.minimum(batch_length - step % batch_length, longest)
        until = step + jnp.minimum(until - step, left)
        tile = _take_steps(setup, tile, readers, step, until)._replace(batches=batches)
        return until, _flush(dynamics, tile, step // batch_length, until)

    def unfinished(carry: tuple[Array, Tile]) -> Array:
        step, tile = carry
        # Under `vmap`, a test that read the lanes would give each member its own step.
        return (step < stop) & ~dynamics.faulty(tile).any() if eager else step < stop

    return lax.while_loop(unfinished, run_stretch, (start, tile))[1]


def _take_steps(
    setup: Setup, tile: Tile, readers: Readers, start: Array, stop: Array, together: int = 1
) -> Tile:
    """One stretch, in which the tables do not change. Blocks only counted may go `together`."""
    dynamics, coding, design = setup.dynamics, setup.dynamics.coding, setup.design
    decisions = functools.partial(decide, design, tile.designs)
    reading = bool(readers), any(map(reads_features, readers))
    on_features: Any = design if runs_on_features(design, dynamics.system) else None
    # These take time that grows with the model, and XLA would not hoist them out of the loop.
    cutoffs, flat = arm_cutoffs(tile.policies), (tile.policies == tile.policies[..., :1]).all()
    propensities = Propensities(decisions, coding, tile.policies, flat)

    length = BLOCK
    if dynamics.is_markov and not readers:
        length *= max(blocks_at_once(len(tile.position)), together)

    def run_block(index: Array, tile: Tile) -> Tile:
        step = start + index * length + jnp.arange(length, dtype=jnp.int32)[:, None]
        valid, last = step < stop, jnp.minimum(stop - step[0, 0], length) - 1
        # Decisions that all lanes share do not depend on the state, and can be made ahead.
        first = decisions(step, coding.state_at(tile.position)[None])
        ahead = first if first.shape[1] < len(tile.position) else None
        if draws_windows(design):
            own = tile.designs, tile.streams.branch(Purpose.WINDOWS), tile.next_window
            due, ahead = random_windows(design, *own, step, stop)
            status = first_failure(tile.status, require(due >= 0, Status.INVALID_INPUT))
            tile = tile._replace(next_window=due, status=status)
        rule = Rule(decisions, ahead, cutoffs, adapts(design), *reading, on_features)
        tile, moves = dynamics.step(tile, rule, step, valid)
        if readers:
            tile = _read(setup, tile, readers, ahead, propensities, moves, step, valid)
        counters = moves.codes // (coding.size // tile.counts.shape[1])
        return tile._replace(
            position=dynamics.position_after(moves.codes[last]),
            counts=scatter(tile.counts, counters, valid, 1),
        )

    blocks = (stop - start - 1) // length + 1
    end = lax.fori_loop(jnp.int32(0), blocks, run_block, tile._replace(tally=None))
    return end._replace(tally=tile.tally)


def _read(
    setup: Setup,
    tile: Tile,
    readers: Readers,
    ahead: Array | None,
    propensities: Propensities,
    moves: Stepped,
    step: Array,
    valid: Array,
) -> Tile:
    """Spell out a block for the readers. XLA drops the fields that none of them uses."""
    coding, (codes, rewards, extras, drawn) = setup.dynamics.coding, moves
    assert rewards is not None
    state, next_state = coding.state(codes), coding.state_at(setup.dynamics.position_after(codes))
    window = step
    if has_rule(setup.design):
        decisions = propensities.decide(step, state) if ahead is None else ahead
        window = latest(tile.window, decisions != HOLD, step)
    propensity = propensities.of(window, step, codes, tile.propensity) if drawn is None else drawn
    arm = coding.arm(codes)
    block = Block(step, state, arm, propensity, rewards, next_state, window, valid, *extras)

    def update(reader: Estimator, accumulators: PyTree) -> PyTree:
        if reads_lanes(reader):
            return reader.update_lanes(accumulators, block)
        # Fields that the lanes share stay unbatched, so that work on them is done once.
        axes = jax.tree.map(lambda field: None if field.shape[-1] == 1 else -1, block)
        fields = jax.tree.map(lambda field: field[..., 0] if field.shape[-1] == 1 else field, block)
        return jax.vmap(reader.update, (0, axes))(accumulators, fields)

    # Worked out afresh, so that the other steps' propensities cost nothing if they are not read.
    last_window = block.last(window)
    if drawn is None:
        last = propensities.of(last_window[None], step, codes, tile.propensity)[0]
        tile = tile._replace(propensity=last)
    return tile._replace(
        accumulators=tuple(map(update, readers, tile.accumulators)), window=last_window
    )


def _flush(dynamics: Dynamics, tile: Tile, batch: Array, step: Array) -> Tile:
    """Move the latest steps into the tally and the batch, and fail the faulty lanes."""
    status = first_failure(tile.status, require(~dynamics.faulty(tile), Status.INVALID_INPUT))
    tile = tile._replace(status=status)
    if tile.tally is None:
        return tile
    recent = jax.vmap(dynamics.tally, (0, None))(tile.record(), step)
    if (batches := tile.batches) is not None:
        totals = recent.counts, jax.vmap(dynamics.coding.by_edge)(tile.sums[0])
        batches = jax.tree.map(lambda old, new: old.at[:, batch].add(new), batches, totals)
    return _emptied(tile)._replace(tally=jax.vmap(Tally.merge)(tile.tally, recent), batches=batches)


def update_designs(setup: Setup, tile: Tile) -> Tile:
    """Give each lane the table that its design asks for. One that cannot be used fails the lane."""
    step, observed = tile.next_update, None
    if isinstance(setup.design, StatefulDesign):
        observed = lanes_first(setup.design.observer, tile.accumulators[-1])

    def update_lane(lane: Tile, policy: Array, own: StatefulDesign | None, seen: PyTree) -> tuple:
        tally = whole_tally(setup.dynamics, lane, step)
        own = None if own is None else own.revise(tally, seen)
        proposed = (setup.design if own is None else own).update(policy, tally)
        chex.assert_equal_shape([proposed, policy], custom_message="Design.update")
        proposed = normalised_policy(proposed.astype(policy.dtype))
        usable = jnp.isfinite(proposed).all()
        status = first_failure(lane.status, require(usable, Status.INVALID_INPUT))
        return tally, own, jnp.where(usable, proposed, policy), status

    lanes = tile.record(), tile.policies, tile.designs, observed
    tally, designs, policies, status = each_lane(setup.dynamics, update_lane, *lanes)
    tile = _emptied(tile)._replace(tally=tally, designs=designs, policies=policies, status=status)
    return tile._replace(next_update=_next_update(setup.design, step))


def _next_update(design: Design, step: Array) -> Array:
    return jnp.maximum(jnp.asarray(design.next_update(step), jnp.int32), step + 1)


def _for_each_unit(streams: Stream, units: int) -> Stream:
    """The first unit keeps its replication's stream, from which the system draws its moves."""
    unit = jnp.arange(units)[:, None]
    shared = Stream(*(each[None] for each in streams))
    own = shared.branch(Purpose.UNITS).branch(unit)
    return Stream(
        *(jnp.where(unit == 0, *pair).T.ravel() for pair in zip(shared, own, strict=True))
    )


def _emptied(tile: Tile) -> Tile:
    counts, sums = jax.tree.map(jnp.zeros_like, (tile.counts, tile.sums))
    return tile._replace(counts=counts, sums=sums)


def _with_observer(design: Design, readers: Readers) -> Readers:
    return (*readers, design.observer) if isinstance(design, StatefulDesign) else readers


def _start_reading(reader: Estimator, shape: RunShape, lanes: int) -> PyTree:
    """An empty accumulator for each lane."""
    axis, empty = -1 if reads_lanes(reader) else 0, reader.init(shape)
    return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, axis).repeat(lanes, axis), empty)


def _copies(tree: PyTree, *counts: int) -> PyTree:
    return jax.tree.map(lambda leaf: lax.broadcast(leaf, counts), tree)
