"""The inner loop: replications, side by side in lanes, walk through blocks of steps.

A block's random words are drawn at once, its moves are made one step at a time, and they are then
counted in one scatter. Arrays of a block are (steps, lanes), the layout that XLA vectorises.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from .._arrays import add_up
from ..designs._contract import DRAW, HOLD, Design, adapts, has_rule
from ..estimators._contract import Estimator
from ..markov._block import BLOCK, Block, latest
from ..markov._model import by_edge
from ._random import Purpose, Stream, to_normal
from ._readers import read
from ._sampler import advance, arm_thresholds, draw_arm, look_up
from ._setup import Setup


class Walk(NamedTuple):
    """Where the lanes stand between blocks. What all lanes share has a lane axis of length 1.

    Attributes:
        designs: each lane's own design, if they can differ.
        counts: moves by their code, or only by state and arm if nothing needs a tally.
        noise: if a tally must hold the very rewards that were read, its sums by code.
        accumulators: one for each estimator that reads the steps.
    """

    streams: Stream
    designs: Design | None
    policies: Float[Array, "#lanes A S"]
    code: UInt32[Array, " lanes"]
    window: Int[Array, " #lanes"]
    propensity: Float[Array, " lanes"]
    counts: Int[Array, "lanes counters"]
    noise: tuple[Float[Array, "lanes codes"], ...]
    accumulators: tuple[Any, ...]


def take_steps(
    setup: Setup,
    readers: tuple[Estimator, ...],
    noisy: Bool[Array, ""],
    walk: Walk,
    start: Array,
    stop: Array,
) -> Walk:
    """Take steps `start` to `stop − 1` under fixed tables. Blocks are formed only for readers."""
    coding, designs = setup.coding, walk.designs
    moves = walk.streams.branch(Purpose.MOVES)
    arms = walk.streams.branch(Purpose.ARMS)
    thresholds = arm_thresholds(walk.policies) if adapts(setup.design) else []

    def move(code: Array, now: tuple) -> tuple[Array, Array]:
        step, decision, word, arm_word = now
        state = coding.next_state(code)
        if decision is None:
            decision = decide(setup, designs, step, state)
        if thresholds:
            decision = jnp.where(decision == DRAW, draw_arm(thresholds, state, arm_word), decision)
        code = advance(coding, setup.tables, code, decision, word)
        return code, code

    def run_block(index: Array, walk: Walk) -> Walk:
        step = start + index * BLOCK + jnp.arange(BLOCK, dtype=jnp.int32)[:, None]
        valid, last = step < stop, jnp.minimum(stop - step[0, 0], BLOCK) - 1
        # Decisions that do not depend on the state can be made ahead.
        ahead = decide(setup, designs, step, coding.next_state(walk.code)[None])
        decisions = ahead if ahead.shape[1] < len(walk.code) else None
        words = moves.words(step)
        arm_words = arms.rehash(step, words) if thresholds else None
        _, codes = lax.scan(move, walk.code, (step, decisions, words, arm_words))
        counters = codes // (coding.size // walk.counts.shape[1])
        counts = _scatter(walk.counts, counters, valid, 1)
        if readers:
            reward, noise = _draw_rewards(setup, noisy, walk, step, words, codes, valid)
            block, propensity = _spell_out(setup, walk, step, codes, reward, valid)
            walk = walk._replace(
                window=block.window[last],
                propensity=propensity,
                noise=noise,
                accumulators=tuple(map(read, readers, walk.accumulators, [block] * len(readers))),
            )
        return walk._replace(code=codes[last], counts=counts)

    return lax.fori_loop(jnp.int32(0), (stop - start - 1) // BLOCK + 1, run_block, walk)


def decide(setup: Setup, designs: Design | None, step: Array, state: Array) -> Array:
    """A rule that ignores the state gives one decision for all lanes, which saves their work."""
    if designs is None:
        decision = setup.design.decide(step, state)
    else:
        in_lanes = jax.vmap(type(designs).decide, (0, -1, -1), -1)
        decision = in_lanes(designs, *jnp.broadcast_arrays(step, state))
    if jnp.issubdtype(jnp.result_type(decision), jnp.floating):
        raise TypeError("decide must give DRAW, HOLD or an arm's number. Chances go in the table.")
    decision = jnp.asarray(decision, jnp.int32)
    return jnp.where((step == 0) & (decision == HOLD), DRAW, decision)


def _scatter(sums: Array, counters: UInt32[Array, "T lanes"], valid: Array, terms: Any) -> Array:
    """Add terms to each lane's own sums. XLA vectorises the indices only if they are made flat."""
    lanes, size = sums.shape
    position = lax.iota(jnp.uint32, counters.size)
    index = position % lanes * size + counters.ravel()
    index = jnp.where(position < lanes * valid.sum(dtype=jnp.uint32), index, sums.size)
    flat = sums.ravel().at[index].add(terms, mode="drop", wrap_negative_indices=False)
    return flat.reshape(sums.shape)


def _draw_rewards(
    setup: Setup, noisy: Array, walk: Walk, step: Array, words: Array, codes: Array, valid: Array
) -> tuple[Array, tuple[Array, ...]]:
    """The block's rewards, and the walk's sums of noise with theirs added."""
    means, deviations = (
        setup.coding.by_code(by_edge(values)).ravel()
        for values in (setup.model.rewards, jnp.sqrt(setup.model.reward_variance))
    )
    variances, stream = setup.model.reward_variance.ravel(), walk.streams.branch(Purpose.STEP_NOISE)

    def with_noise() -> tuple[Array, Array]:
        # Made outside the branches, since fusing them with the normals triples the time.
        fresh = stream.rehash(step, words)

        def add_noise(deviation: Array) -> tuple[Array, Array]:
            normal = to_normal(fresh).astype(means.dtype)
            return look_up(means, codes) + deviation * normal, normal

        return lax.cond(
            (variances == variances[0]).all(),
            lambda: add_noise(deviations[0]),
            lambda: add_noise(look_up(deviations, codes)),
        )

    silence = jnp.zeros(codes.shape, means.dtype)
    reward, normal = lax.cond(noisy, with_noise, lambda: (look_up(means, codes), silence))

    def add_up_noise(_: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        terms = zip(sums, (normal.ravel(), normal.ravel() ** 2 - 1), strict=False)
        return tuple(_scatter(each, codes, valid, term) for each, term in terms)

    # A loop of one turn or none, since a branch would copy the sums.
    return reward, lax.fori_loop(jnp.int32(0), jnp.int32(noisy), add_up_noise, walk.noise)


def _spell_out(
    setup: Setup, walk: Walk, step: Array, codes: Array, reward: Array, valid: Array
) -> tuple[Block, Array]:
    """The block of these moves, and its last propensity. XLA drops what no estimator reads."""
    coding = setup.coding
    state, arm = coding.state(codes), coding.arm(codes)
    decision = decide(setup, walk.designs, step, state)
    window = latest(walk.window, decision != HOLD, step) if has_rule(setup.design) else step

    def propensity(window: Array) -> Array:
        opening = jnp.maximum(window - step[:1], 0)
        code = codes if window is step else _at_steps(codes, opening)
        chance = _chance(walk.policies, coding.arm(code), coding.state(code))
        drawn = decide(setup, walk.designs, window, coding.state(code)) == DRAW
        return jnp.where(window < step[:1], walk.propensity[None], jnp.where(drawn, chance, 1))

    next_state = coding.next_state(codes)
    block = Block(step, state, arm, propensity(window), reward, next_state, window, valid)
    return block, propensity(block.last(window)[None])[0]


def _at_steps(values: Array, rows: Int[Array, "n #lanes"]) -> Array:
    if rows.shape[1] == 1:
        return look_up(values, rows[:, 0])
    return look_up(
        values.ravel(), rows * rows.shape[1] + lax.broadcasted_iota(rows.dtype, rows.shape, 1)
    )


def _chance(policies: Float[Array, "#lanes A S"], arm: Array, state: Array) -> Array:
    """Most tables ignore the state, and choosing among a few numbers is quicker than a gather."""
    lanes, arms, states = policies.shape
    own = jnp.arange(lanes, dtype=arm.dtype)[None] * arms

    def by_state() -> Array:
        return look_up(policies.ravel(), (own + arm) * states + state)

    def by_arm_alone() -> Array:
        return add_up(jnp.where(arm == each, policies[0, each, 0], 0) for each in range(arms))

    if lanes > 1:
        return by_state()
    return lax.cond((policies == policies[..., :1]).all(), by_arm_alone, by_state)
