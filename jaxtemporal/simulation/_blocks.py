"""From the codes of a block's moves to the rewards, windows and propensities that readers see."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._backend import add_up, look_up, scatter
from ..designs import DRAW, HOLD, has_rule
from ..markov import Block, Model, by_edge, latest
from ._lanes import Walk, decide
from ._random import Purpose, to_normal
from ._sampler import Coding
from ._setup import Setup


class Rewards(NamedTuple):
    """A model's rewards by code, and whether all have the same noise."""

    means: Float[Array, " codes"]
    deviations: Float[Array, " codes"]
    even: Bool[Array, ""]

    @staticmethod
    def of(model: Model) -> "Rewards":
        variances = model.reward_variance
        means, deviations = (
            Coding.of(model).by_code(by_edge(model, values)).ravel()
            for values in (model.rewards, jnp.sqrt(variances))
        )
        return Rewards(means, deviations, (variances == variances.ravel()[0]).all())


def draw_rewards(
    rewards: Rewards,
    noisy: Array,
    walk: Walk,
    step: Array,
    words: Array,
    codes: Array,
    valid: Array,
) -> tuple[Array, tuple[Array, ...]]:
    """The block's rewards, and the walk's sums of noise with theirs added."""
    (means, deviations, even), stream = rewards, walk.streams.branch(Purpose.STEP_NOISE)

    def with_noise() -> tuple[Array, Array]:
        # Made outside the branches, since fusing them with the normals triples the time.
        fresh = stream.rehash(step, words)

        def add_noise(deviation: Array) -> tuple[Array, Array]:
            normal = to_normal(fresh).astype(means.dtype)
            return look_up(means, codes) + deviation * normal, normal

        return lax.cond(
            even,
            lambda: add_noise(deviations[0]),
            lambda: add_noise(look_up(deviations, codes)),
        )

    silence = jnp.zeros(codes.shape, means.dtype)
    reward, normal = lax.cond(noisy, with_noise, lambda: (look_up(means, codes), silence))

    def add_up_noise(_: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        terms = zip(sums, (normal, normal**2 - 1), strict=False)
        return tuple(scatter(each, codes, valid, term) for each, term in terms)

    # A loop of one turn or none, since a branch would copy the sums.
    return reward, lax.fori_loop(jnp.int32(0), jnp.int32(noisy), add_up_noise, walk.sums)


def spell_out(
    setup: Setup, walk: Walk, flat: Array, step: Array, codes: Array, reward: Array, valid: Array
) -> tuple[Block, Array]:
    """The block of these moves, and its last propensity. XLA drops what no estimator reads."""
    coding = setup.coding
    state, arm = coding.state(codes), coding.arm(codes)
    decision = decide(setup, walk.designs, step, state)
    window = latest(walk.window, decision != HOLD, step) if has_rule(setup.design) else step

    def propensity(window: Array) -> Array:
        opening = jnp.maximum(window - step[:1], 0)
        code = codes if window is step else _at_steps(codes, opening)
        chance = _chance(walk.policies, flat, coding.arm(code), coding.state(code))
        drawn = decide(setup, walk.designs, window, coding.state(code)) == DRAW
        return jnp.where(window < step[:1], walk.propensity[None], jnp.where(drawn, chance, 1))

    next_state = coding.state_at(coding.position(setup.positions, codes))
    block = Block(step, state, arm, propensity(window), reward, next_state, window, valid)
    return block, propensity(block.last(window)[None])[0]


def _at_steps(values: Array, rows: Int[Array, "n #lanes"]) -> Array:
    if rows.shape[1] == 1:
        return look_up(values, rows[:, 0])
    return look_up(
        values.ravel(), rows * rows.shape[1] + lax.broadcasted_iota(rows.dtype, rows.shape, 1)
    )


def _chance(policies: Float[Array, "#lanes A S"], flat: Array, arm: Array, state: Array) -> Array:
    """Most tables are `flat` over the states, and choosing among a few numbers beats a gather."""
    lanes, arms, states = policies.shape
    own = jnp.arange(lanes, dtype=arm.dtype)[None] * arms

    def by_state() -> Array:
        return look_up(policies.ravel(), (own + arm) * states + state)

    def by_arm_alone() -> Array:
        return add_up(jnp.where(arm == each, policies[0, each, 0], 0) for each in range(arms))

    if lanes > 1:
        return by_state()
    return lax.cond(flat, by_arm_alone, by_state)
