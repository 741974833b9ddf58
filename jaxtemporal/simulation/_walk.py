"""The inner loop: replications, side by side in lanes, walk through blocks of steps.

A block's random words are drawn at once, its moves are made one step at a time, and they are then
counted in one scatter. Arrays of a block are (steps, lanes), the layout that XLA vectorises.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from ..designs._contract import DRAW, HOLD, Design
from ..markov._block import Block
from ..markov._model import by_edge
from ._alias import draw
from ._random import Purpose, Stream
from ._sampler import advance, look_up
from ._setup import Setup

BLOCK = 64


class Walk(NamedTuple):
    """Where the lanes stand between blocks. What all lanes share has a lane axis of length 1."""

    streams: Stream
    policies: Float[Array, "#lanes A S"]
    tables: UInt32[Array, "#lanes codes"]
    code: UInt32[Array, " lanes"]
    window: Int[Array, " #lanes"]
    propensity: Float[Array, " lanes"]
    accumulators: Any


def begin(setup: Setup, design: Design, streams: Stream, accumulators: Any) -> Walk:
    """Each lane in its first state."""
    word, slots = streams.branch(Purpose.START).words(0), len(setup.start)
    code = draw(look_up(setup.start, word % slots), word, slots)
    decision = _decide(design, jnp.zeros(1, jnp.int32), setup.coding.next_state(code))
    window, propensity = jnp.zeros_like(decision), jnp.ones(len(code), setup.policy.dtype)
    tables = setup.policy[None], setup.drawn[None]
    return Walk(streams, *tables, code, window, propensity, accumulators)


def take_steps(
    setup: Setup,
    design: Design,
    update: Callable[[Any, Block], Any] | None,
    walk: Walk,
    start: Array,
    stop: Array,
) -> tuple[Walk, Int[Array, "lanes S outcomes"]]:
    """Take steps `start` to `stop − 1` under fixed tables, and count their moves.

    Blocks are spelled out only if there is an `update` to read them.
    """
    coding, lanes = setup.coding, len(walk.code)
    own_counts = lax.iota(jnp.uint32, lanes)[None] * coding.size
    moves = walk.streams.branch(Purpose.MOVES)

    def move(code: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        step, word = now
        decision = _decide(design, step, coding.next_state(code))
        code = advance(coding, walk.tables, setup.held, code, decision, word)
        return code, code

    def run_block(index: Array, carry: tuple[Walk, Array]) -> tuple[Walk, Array]:
        walk, counts = carry
        step = start + index * BLOCK + jnp.arange(BLOCK, dtype=jnp.int32)[:, None]
        valid, last = step < stop, jnp.minimum(stop - step[0, 0], BLOCK) - 1
        _, codes = lax.scan(move, walk.code, (step, moves.words(step)))
        counts = counts.at[(own_counts + codes).ravel()].add(
            jnp.broadcast_to(valid, codes.shape).ravel().astype(counts.dtype),
            mode="promise_in_bounds",
            wrap_negative_indices=False,
        )
        if update is not None:
            block = _spell_out(setup, design, walk, step, codes, valid)
            walk = walk._replace(
                window=block.window[last],
                propensity=block.propensity[last],
                accumulators=_in_each_lane(update, walk.accumulators, block),
            )
        return walk._replace(code=codes[last]), counts

    blocks = (stop - start - 1) // BLOCK + 1
    counts = jnp.zeros(lanes * coding.size, jnp.int32)
    end, counts = lax.fori_loop(jnp.int32(0), blocks, run_block, (walk, counts))
    return end, counts.reshape(lanes, coding.num_states, coding.outcomes)


def _decide(design: Design, step: Array, state: Array) -> Array:
    """A rule that ignores the state gives one decision for all lanes, which saves their work."""
    decision = jnp.asarray(design.decide(step, state), jnp.int32)
    return jnp.where((step == 0) & (decision == HOLD), DRAW, decision)


def _spell_out(
    setup: Setup, design: Design, walk: Walk, step: Array, codes: Array, valid: Array
) -> Block:
    """The block of these moves. XLA drops the fields that the estimator does not read."""
    coding = setup.coding
    state, arm = coding.state(codes), coding.arm(codes)

    def of_each_move(values: Array) -> Array:
        return look_up(coding.by_code(by_edge(values)).ravel(), codes)

    stream, silence = walk.streams.branch(Purpose.STEP_NOISE), jnp.zeros(codes.shape, jnp.float32)
    noise = lax.cond(setup.noisy.total > 0, lambda: stream.normal(step), lambda: silence)
    deviation = of_each_move(jnp.sqrt(setup.model.reward_variance))
    reward = of_each_move(setup.model.rewards) + deviation * noise.astype(deviation.dtype)

    decision = _decide(design, step, state)
    window = lax.associative_scan(jnp.maximum, jnp.where(decision == HOLD, walk.window[None], step))
    own_policy = jnp.arange(len(walk.policies))[None]
    chance = jnp.where(decision == DRAW, walk.policies[own_policy, arm, state], 1)
    at_opening = jnp.take_along_axis(chance, jnp.maximum(window - step[:1], 0), axis=0)
    propensity = jnp.where(window < step[:1], walk.propensity[None], at_opening)
    return Block(step, state, arm, propensity, reward, coding.next_state(codes), window, valid)


def _in_each_lane(update: Callable[[Any, Block], Any], accumulators: Any, block: Block) -> Any:
    """Fields that the lanes share stay unbatched, so that work on them is done once."""
    axes = jax.tree.map(lambda field: None if field.shape[1] == 1 else 1, block)
    fields = jax.tree.map(lambda field: field[:, 0] if field.shape[1] == 1 else field, block)
    return jax.vmap(update, (0, axes))(accumulators, fields)
