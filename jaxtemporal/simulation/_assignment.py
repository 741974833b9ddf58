"""From a design's decisions to each step's arm, window and propensity."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from .._backend import add_up, look_up
from ..designs import DRAW, HOLD, Design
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
    """

    decide: Decide
    ahead: Int[Array, "T 1"] | None
    cutoffs: list[UInt32[Array, "#lanes S"]]
    adapts: bool
    reads: bool

    def draw(self, decision: Array, state: Int[Array, " lanes"], word: Array) -> Array:
        """The decision, with an arm from the lane's table in place of `DRAW`."""
        lanes, states = self.cutoffs[0].shape
        own = state if lanes == 1 else lax.iota(state.dtype, lanes) * states + state
        passed = (word >> 1 >= look_up(each.ravel(), own) for each in self.cutoffs)
        return jnp.where(decision == DRAW, add_up(map(jnp.int32, passed)), decision)


def arm_cutoffs(policies: Float[Array, "#lanes A S"]) -> list[UInt32[Array, "#lanes S"]]:
    """For each arm but the last, the 31-bit number below which it or an earlier arm is drawn."""
    totals = list(itertools.accumulate(policies.swapaxes(0, 1)))
    return [(each / totals[-1] * 2.0**31).astype(jnp.uint32) for each in totals[:-1]]


def decide(design: Design, own_designs: Design | None, step: Array, state: Array) -> Array:
    """Each lane's decision, by its own design if it has one.

    A rule that ignores the state gives one decision for all lanes, which saves their work.
    """
    if own_designs is None:
        decision = design.decide(step, state)
    else:
        in_lanes = jax.vmap(type(own_designs).decide, (0, -1, -1), -1)
        decision = in_lanes(own_designs, *jnp.broadcast_arrays(step, state))
    if jnp.issubdtype(jnp.result_type(decision), jnp.floating):
        raise TypeError("decide must give DRAW, HOLD or an arm's number. Chances go in the table.")
    decision = jnp.asarray(decision, jnp.int32)
    return jnp.where((step == 0) & (decision == HOLD), DRAW, decision)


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
