"""From a design's decisions to each step's arm, window and propensity."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt32

from .._backend import add_up, look_up
from .._base import MOST_STEPS
from ..designs import DRAW, HOLD, Design, FeatureDesign, draws_windows
from ._random import Stream
from ._sampler import Coding

Decide = Callable[[Array, Array], Array]


class Rule(NamedTuple):
    """How the lanes' arms are chosen in one block.

    Attributes:
        decide: the design's decision at a step and a state.
        ahead: the whole block's decisions, if they do not depend on the state.
        cutoffs: see `arm_cutoffs`.
        adapts: whether the lanes' tables differ from the one that the system was prepared for.
        reads: whether an estimator reads the steps.
        reads_features: whether one may read their features and covariates.
        on_features: the design, if it draws by the features rather than from a table.
    """

    decide: Decide
    ahead: Int[Array, "T #lanes"] | None
    cutoffs: list[UInt32[Array, "#lanes S"]]
    adapts: bool
    reads: bool
    reads_features: bool
    on_features: FeatureDesign | None

    def draw(self, decision: Array, state: Int[Array, " lanes"], word: Array) -> Array:
        """The decision, with an arm from the lane's table in place of `DRAW`."""
        lanes, states = self.cutoffs[0].shape
        own = state if lanes == 1 else lax.iota(state.dtype, lanes) * states + state
        drawn = draw_arm([look_up(each.ravel(), own) for each in self.cutoffs], word)
        return jnp.where(decision == DRAW, drawn, decision)


def draw_arm(cutoffs: list[UInt32[Array, " lanes"]], word: UInt32[Array, " lanes"]) -> Array:
    return add_up(jnp.int32(word >> 1 >= each) for each in cutoffs)


def arm_cutoffs(policies: Float[Array, "#lanes A S"]) -> list[UInt32[Array, "#lanes S"]]:
    """For each arm but the last, the 31-bit number below which it or an earlier arm is drawn."""
    totals = list(itertools.accumulate(policies.swapaxes(0, 1)))
    return [(each / totals[-1] * 2.0**31).astype(jnp.uint32) for each in totals[:-1]]


def decide(design: Design, own_designs: Design | None, step: Array, state: Array) -> Array:
    """Each lane's decision, by its own design if it has one.

    A rule that ignores the state gives one decision for all lanes, which saves their work.
    """
    if draws_windows(design):
        decision: ArrayLike = DRAW
    elif own_designs is None:
        decision = design.decide(step, state)
    else:
        in_lanes = jax.vmap(type(own_designs).decide, (0, -1, -1), -1)
        decision = in_lanes(own_designs, *jnp.broadcast_arrays(step, state))
    if jnp.issubdtype(jnp.result_type(decision), jnp.floating):
        raise TypeError("decide must give DRAW, HOLD or an arm's number. Chances go in the table.")
    decision = jnp.asarray(decision, jnp.int32)
    return jnp.where((step == 0) & (decision == HOLD), DRAW, decision)


def random_windows(
    design: Design,
    own_designs: Design | None,
    streams: Stream,
    due: Array,
    step: Array,
    stop: Array,
) -> tuple[Int[Array, " lanes"], Int[Array, "T lanes"]]:
    """When each lane's next window is due after these steps, and its decisions at them.

    A length of NaN leaves a lane due at step −1, which fails it.
    """
    end = jnp.minimum(step[-1] + 1, stop)
    designs, axis = (design, None) if own_designs is None else (own_designs, 0)

    def opens(due: Array) -> Array:
        return (due >= 0) & (due < end)

    def open_one(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        due, decisions = carry
        drawn: Any = jax.vmap(type(design).window_length, (axis, 0))(designs, streams.keys(due))
        if jnp.shape(drawn) != due.shape:
            raise TypeError(
                f"window_length must give one number, not shape {jnp.shape(drawn)[1:]}."
            )
        real = jnp.ceil(jnp.asarray(drawn, float))
        length = jnp.minimum(
            jnp.clip(real, 1, float(MOST_STEPS)).astype(due.dtype), MOST_STEPS - due
        )
        following = jnp.where(jnp.isnan(real), -1, due + length)
        return jnp.where(opens(due), following, due), jnp.where(step == due[None], DRAW, decisions)

    held = jnp.full((len(step), len(due)), HOLD, jnp.int32)
    return lax.while_loop(lambda carry: opens(carry[0]).any(), open_one, (due, held))


class Propensities(NamedTuple):
    """The probability that each step's window had of getting its arm, under the lanes' tables.

    `flat` says whether the tables are the same in every state, as most are. Choosing among a few
    numbers is then quicker than a look-up.
    """

    decide: Decide
    coding: Coding
    policies: Float[Array, "#lanes A S"]
    flat: Bool[Array, ""]

    def of(self, window: Array, step: Array, codes: Array, before: Array) -> Array:
        """For windows that opened at these steps. One from before the block keeps `before`."""
        opening = codes if window is step else _at_rows(codes, jnp.maximum(window - step[:1], 0))
        arm, state = self.coding.arm(opening), self.coding.state(opening)
        drawn = jnp.where(self.decide(window, state) == DRAW, self._look_up(arm, state), 1)
        return jnp.where(window < step[:1], before[None], drawn)

    def _look_up(self, arm: Array, state: Array) -> Array:
        lanes, arms, states = self.policies.shape

        def by_state() -> Array:
            own = jnp.arange(lanes, dtype=arm.dtype)[None] * arms
            return look_up(self.policies.ravel(), (own + arm) * states + state)

        def by_arm() -> Array:
            return add_up(jnp.where(arm == a, self.policies[0, a, 0], 0) for a in range(arms))

        return by_state() if lanes > 1 else lax.cond(self.flat, by_arm, by_state)


def _at_rows(values: Int[Array, "T lanes"], rows: Int[Array, "n #lanes"]) -> Array:
    """Each lane's values in its own rows."""
    if rows.shape[1] == 1:
        return look_up(values, rows[:, 0])
    lane = lax.broadcasted_iota(rows.dtype, rows.shape, 1)
    return look_up(values.ravel(), rows * rows.shape[1] + lane)
