"""The inner loop: replications, side by side in lanes, walk through blocks of steps.

A block's random words are drawn at once, its moves are made one step at a time, and they are then
counted in one scatter. Arrays of a block are (steps, lanes), the layout that XLA vectorises.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from .._backend import BLOCK, scan_steps, scatter
from .._base import is_ours
from ..designs import DRAW, adapts
from ..estimators import Estimator
from ..markov import Model, Simulator
from ._blocks import Rewards, draw_rewards, spell_out
from ._lanes import Walk, decide
from ._random import Purpose
from ._readers import read
from ._sampler import advance, arm_thresholds, draw_arm
from ._setup import Setup
from ._stepping import step_block


def take_steps(
    setup: Setup,
    readers: tuple[Estimator, ...],
    noisy: Bool[Array, ""],
    walk: Walk,
    start: Array,
    stop: Array,
) -> Walk:
    """Take steps `start` to `stop − 1` under fixed tables. Blocks are formed only for readers."""
    coding, designs, system = setup.coding, walk.designs, setup.model
    moves = walk.streams.branch(Purpose.MOVES)
    arms = walk.streams.branch(Purpose.ARMS)
    fused = not (adapts(setup.design) or isinstance(system, Simulator))
    thresholds = [] if fused else arm_thresholds(walk.policies)
    # These take time that grows with the model, and XLA would not hoist them out of the loop.
    rewards = Rewards.of(system) if isinstance(system, Model) else None
    flat = (walk.policies == walk.policies[..., :1]).all()

    def choose(step: Array, state: Array, decision: Array | None, word: Array) -> Array:
        if decision is None:
            decision = decide(setup, designs, step, state)
        if fused:
            return decision
        return jnp.where(decision == DRAW, draw_arm(thresholds, coding, state, word), decision)

    def from_tables(walk: Walk, step: Array, decisions: Array | None, valid: Array) -> tuple:
        def move(position: Array, now: tuple) -> tuple[Array, Array]:
            step, decision, word, arm_word = now
            decision = choose(step, coding.state_at(position), decision, arm_word)
            return advance(coding, setup.tables, setup.positions, position, decision, word)

        words = moves.words(step)
        arm_words = None if fused else arms.rehash(step, words)
        # A user's rule may not fit in one kernel, and two look-ups a step are slower in one.
        whole = fused and (decisions is not None or is_ours(setup.design))
        steps = step, decisions, words, arm_words
        _, codes = scan_steps(move, walk.position, steps, whole=whole)
        if rewards is None or not readers:
            return walk, codes, None
        reward, noise = draw_rewards(rewards, noisy, walk, step, words, codes, valid)
        return walk._replace(sums=noise), codes, reward

    def from_function(walk: Walk, step: Array, decisions: Array | None, valid: Array) -> tuple:
        words = arms.words(step)

        def choose_in(row: Array, state: Array) -> Array:
            decision = None if decisions is None else decisions[row]
            return choose(step[row], state, decision, words[row])

        assert isinstance(system, Simulator) and walk.hidden is not None
        block = moves.keys(step), step, valid.sum(dtype=jnp.int32)
        hidden, codes, reward = step_block(
            system, coding, walk.hidden, walk.position, choose_in, *block
        )
        excess = reward - hidden.origin[None]
        terms = zip(walk.sums, (excess, excess**2), strict=False)
        sums = tuple(scatter(each, codes, valid, term) for each, term in terms)
        return walk._replace(hidden=hidden, sums=sums), codes, reward

    def run_block(index: Array, walk: Walk) -> Walk:
        step = start + index * BLOCK + jnp.arange(BLOCK, dtype=jnp.int32)[:, None]
        valid, last = step < stop, jnp.minimum(stop - step[0, 0], BLOCK) - 1
        # Decisions that do not depend on the state can be made ahead.
        ahead = decide(setup, designs, step, coding.state_at(walk.position)[None])
        decisions = ahead if ahead.shape[1] < len(walk.position) else None
        make_moves = from_tables if walk.hidden is None else from_function
        walk, codes, reward = make_moves(walk, step, decisions, valid)
        counters = codes // (coding.size // walk.counts.shape[1])
        counts = scatter(walk.counts, counters, valid, 1)
        if readers:
            block, propensity = spell_out(setup, walk, flat, step, codes, reward, valid)
            walk = walk._replace(
                window=block.window[last],
                propensity=propensity,
                accumulators=tuple(map(read, readers, walk.accumulators, [block] * len(readers))),
            )
        return walk._replace(position=coding.position(setup.positions, codes[last]), counts=counts)

    return lax.fori_loop(jnp.int32(0), (stop - start - 1) // BLOCK + 1, run_block, walk)
