"""The one loop: a tile of replications, side by side in lanes, walks through blocks of steps.

A block's random words are drawn at once, its moves are made one step at a time, and they are then
counted in one scatter. Arrays of a block are (steps, lanes), the layout that XLA vectorises.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from ..designs._contract import DRAW, HOLD, Design
from ..estimators._contract import Estimate, Estimator, RunShape, TallyEstimator
from ..markov._batches import map_in_tiles
from ..markov._block import Block
from ..markov._model import Model, arm_transitions, by_edge
from ..markov._tally import Tally
from ._alias import draw
from ._noise import NoisyEdges, draw_tally
from ._random import Stream
from ._sampler import Coding, advance, fused_table, look_up

BLOCK = 64
_START, _MOVES, _STEP_NOISE, _EDGE_NOISE = range(4)


class Setup(NamedTuple):
    """What all replications share."""

    model: Model
    policy: Float[Array, "A S"]
    drawn: UInt32[Array, " codes"]
    held: UInt32[Array, "A codes"] | None
    start: UInt32[Array, " slots"]
    noisy: NoisyEdges
    stream: Stream
    steps: Int[Array, ""]
    status: Int[Array, ""]


class Finished(NamedTuple):
    """A tile after its last step. A fixed design leaves counts, and an adaptive one a tally."""

    streams: Stream
    seen: Int[Array, "lanes S outcomes"] | Tally
    accumulator: Any


class _Walk(NamedTuple):
    """Where the lanes stand between blocks. Fields that all lanes share have a lane axis of 1."""

    code: UInt32[Array, " lanes"]
    window: Int[Array, " #lanes"]
    propensity: Float[Array, " lanes"]
    accumulator: Any
    tally: Tally | None


def adapts(design: Design) -> bool:
    """Whether the design ever changes its table."""
    return design.next_update(jnp.int32(0)) is not None


def run_tile(
    setup: Setup, design: Design, estimator: Estimator, first: Array, lanes: int
) -> Finished:
    """Run replications `first` to `first + lanes − 1`."""
    model = setup.model
    coding = Coding(model.num_arms, model.num_states)
    streams = setup.stream.branch(jnp.int32(first) + jnp.arange(lanes, dtype=jnp.int32))
    reads_tally = isinstance(estimator, TallyEstimator)

    def in_every_lane(tree: Any) -> Any:
        return jax.tree.map(lambda leaf: lax.broadcast(leaf, (lanes,)), tree)

    word = streams.branch(_START).words(0)
    code = draw(look_up(setup.start, word % len(setup.start)), word, len(setup.start))
    shape = RunShape(*coding, model.rewards.dtype)
    walk = _Walk(
        code,
        window=jnp.zeros_like(_decide(design, jnp.int32([0]), coding.next_state(code))),
        propensity=jnp.ones(lanes, shape.dtype),
        accumulator=None if reads_tally else in_every_lane(estimator.init(shape)),
        tally=in_every_lane(Tally.empty(*coding, shape.dtype)) if adapts(design) else None,
    )

    if not adapts(design):
        tables = setup.policy[None], setup.drawn[None]
        walk, counts = _run(setup, design, estimator, streams, tables, walk, 0, setup.steps)
        return Finished(streams, counts, walk.accumulator)

    def run_to_update(carry: tuple[Array, Array, _Walk]) -> tuple[Array, Array, _Walk]:
        step, policies, walk = carry
        until = jnp.clip(design.next_update(step), step + 1, setup.steps).astype(step.dtype)
        tables = policies, jax.vmap(fused_table, (None, 0))(arm_transitions(model), policies)
        walk, counts = _run(setup, design, estimator, streams, tables, walk, step, until)
        if reads_tally:
            news = jax.vmap(_tally_of, (None, 0, 0, None))(setup, counts, streams, step)
            walk = walk._replace(tally=jax.vmap(Tally.merge)(walk.tally, news))
        return until, jax.vmap(design.update)(policies, walk.tally), walk

    start = jnp.int32(0), in_every_lane(setup.policy), walk
    _, _, walk = lax.while_loop(lambda carry: carry[0] < setup.steps, run_to_update, start)
    assert walk.tally is not None
    return Finished(streams, walk.tally, walk.accumulator)


def conclude(
    setup: Setup, estimator: Estimator, tile: Finished
) -> tuple[Estimate, Int[Array, "lanes A S"]]:
    """Each lane's estimate and visits."""

    def conclude_lane(lane: Finished) -> tuple[Estimate, Array]:
        stream, seen, accumulator = lane
        tally = seen if isinstance(seen, Tally) else _tally_of(setup, seen, stream, 0)
        return estimator.finish(tally if accumulator is None else accumulator), tally.visits

    return map_in_tiles(jax.vmap(conclude_lane), setup.model.num_states, tile)


def _tally_of(setup: Setup, counts: Array, stream: Stream, first_step: Array | int) -> Tally:
    noise = stream.branch(_EDGE_NOISE).branch(first_step)
    return draw_tally(setup.model, setup.noisy, Coding(*setup.policy.shape).by_edge(counts), noise)


def _run(
    setup: Setup,
    design: Design,
    estimator: Estimator,
    streams: Stream,
    tables: tuple[Float[Array, "#lanes A S"], UInt32[Array, "#lanes codes"]],
    walk: _Walk,
    start: Array | int,
    stop: Array,
) -> tuple[_Walk, Int[Array, "lanes S outcomes"]]:
    """Take steps `start` to `stop − 1` under fixed tables, and count their moves."""
    coding = Coding(*setup.policy.shape)
    policies, drawn = tables
    lanes = len(walk.code)
    own_counts = lax.iota(jnp.uint32, lanes)[None] * coding.size
    moves = streams.branch(_MOVES)

    def move(code: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        decision = _decide(design, now[0], coding.next_state(code))
        code = advance(coding, drawn, setup.held, code, decision, now[1])
        return code, code

    def run_block(index: Array, carry: tuple[_Walk, Array]) -> tuple[_Walk, Array]:
        walk, counts = carry
        step = start + index * BLOCK + jnp.arange(BLOCK, dtype=jnp.int32)[:, None]
        valid = step < stop
        _, codes = lax.scan(move, walk.code, (step, moves.words(step)))
        counts = counts.at[(own_counts + codes).ravel()].add(
            jnp.broadcast_to(valid, codes.shape).ravel().astype(counts.dtype),
            mode="promise_in_bounds",
            wrap_negative_indices=False,
        )
        last = jnp.minimum(stop - step[0, 0], BLOCK) - 1
        if not isinstance(estimator, TallyEstimator):
            block = _describe(setup, design, streams, policies, walk, step, codes, valid)
            walk = _Walk(
                walk.code,
                block.window[last],
                block.propensity[last],
                _for_each_lane(estimator.update, walk.accumulator, block),
                walk.tally and _for_each_lane(Tally.add, walk.tally, block),
            )
        return walk._replace(code=codes[last]), counts

    blocks = (stop - start - 1) // BLOCK + 1
    counts = jnp.zeros(lanes * coding.size, jnp.int32)
    walk, counts = lax.fori_loop(jnp.int32(0), blocks, run_block, (walk, counts))
    return walk, counts.reshape(lanes, coding.num_states, coding.outcomes)


def _decide(design: Design, step: Array, state: Array) -> Array:
    """A rule that ignores the state gives one decision for all lanes, which saves their work."""
    decision = jnp.asarray(design.decide(step, state), jnp.int32)
    return jnp.where((step == 0) & (decision == HOLD), DRAW, decision)


def _describe(
    setup: Setup,
    design: Design,
    streams: Stream,
    policies: Array,
    walk: _Walk,
    step: Array,
    codes: Array,
    valid: Array,
) -> Block:
    """Spell out a block of moves. XLA drops the fields that the estimator does not read."""
    coding = Coding(*setup.policy.shape)
    state, arm = coding.state(codes), coding.arm(codes)

    def of_each_move(values: Array) -> Array:
        return look_up(coding.by_code(by_edge(values)).ravel(), codes)

    # Apart from the look-ups, which XLA does not vectorise, and skipped if there is no noise.
    stream, silence = streams.branch(_STEP_NOISE), jnp.zeros(codes.shape, jnp.float32)
    noise = lax.cond(setup.noisy.count > 0, lambda: stream.normal(step), lambda: silence)
    deviation = of_each_move(jnp.sqrt(setup.model.reward_variance))
    reward = of_each_move(setup.model.rewards) + deviation * noise.astype(deviation.dtype)

    decision = _decide(design, step, state)
    window = lax.associative_scan(jnp.maximum, jnp.where(decision == HOLD, walk.window[None], step))
    chance = jnp.where(decision == DRAW, policies[jnp.arange(len(policies))[None], arm, state], 1)
    at_opening = jnp.take_along_axis(chance, jnp.maximum(window - step[:1], 0), axis=0)
    propensity = jnp.where(window < step[:1], walk.propensity[None], at_opening)
    return Block(step, state, arm, propensity, reward, coding.next_state(codes), window, valid)


def _for_each_lane(update: Any, accumulators: Any, block: Block) -> Any:
    shared = [field.shape[1] == 1 for field in block]
    fields = Block(
        *(field[:, 0] if one else field for field, one in zip(block, shared, strict=True))
    )
    return jax.vmap(update, (0, Block(*(None if one else 1 for one in shared))))(
        accumulators, fields
    )
