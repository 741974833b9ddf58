"""A block of steps of a user's own simulator, and the faults that it can show."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..designs import HOLD
from ..markov import Simulator, previous
from ._random import Stream
from ._sampler import Coding


class Hidden(NamedTuple):
    """What each lane has beside its observation.

    Attributes:
        origin: its first reward. Sums are measured from it, so that an offset costs no digits.
        stray: an observation that was out of range, or zero.
        unreal: whether a reward was NaN or infinite.
    """

    state: Any
    origin: Float[Array, " lanes"]
    stray: Int[Array, " lanes"]
    unreal: Bool[Array, " lanes"]

    @property
    def faulty(self) -> Bool[Array, " lanes"]:
        return (self.stray != 0) | self.unreal


def warm_up(simulator: Simulator, streams: Stream) -> tuple[Hidden, Array]:
    """Each lane's first state, and its observation."""
    control = jnp.zeros(streams.key.shape, jnp.int32)
    state = jax.tree.map(lambda leaf: lax.broadcast(leaf, control.shape), simulator.initial)
    state = lax.fori_loop(
        jnp.int32(0),
        jnp.int32(simulator.warm_up),
        lambda step, state: jax.vmap(simulator.step)(streams.keys(step), state, control)[0],
        state,
    )
    seen, stray = _observe(simulator, state)
    return Hidden(state, control.astype(simulator.dtype), stray, control > 0), seen.astype(
        jnp.uint32
    )


def step_block(
    simulator: Simulator,
    coding: Coding,
    hidden: Hidden,
    position: Array,
    choose: Callable[[Array, Array], Array],
    keys: Array,
    step: Int[Array, "T 1"],
    length: Array,
) -> tuple[Hidden, Array, Array]:
    """The codes and rewards of `length` steps. `choose(row, state)` gives an arm or `HOLD`."""

    def take(row: Array, carry: tuple) -> tuple:
        state, stray, seen, arm, record = carry
        decision = choose(row, seen)
        arm = jnp.where(decision == HOLD, arm, decision % simulator.num_arms)
        state, reward = jax.vmap(simulator.step)(keys[row], state, arm)
        seen, strays = _observe(simulator, state)
        now = arm, seen, reward.astype(simulator.dtype)
        record = tuple(rows.at[row].set(new) for rows, new in zip(record, now, strict=True))
        return state, jnp.where(stray != 0, stray, strays), seen, arm, record

    first, blank = coding.state_at(position), jnp.zeros(keys.shape, jnp.int32)
    record = blank, blank, blank.astype(simulator.dtype)
    start = hidden.state, hidden.stray, first, coding.arm_at(position), record
    state, stray, _, _, (arms, seen, rewards) = lax.fori_loop(jnp.int32(0), length, take, start)
    origin = jnp.where(step[0] == 0, rewards[0], hidden.origin)
    hidden = Hidden(state, origin, stray, hidden.unreal | ~jnp.isfinite(rewards).all(axis=0))
    return hidden, coding.code(previous(first, seen), arms, seen), rewards


def _observe(simulator: Simulator, states: Any) -> tuple[Array, Array]:
    """Observations that are safe to index with, and those that were not. These fail their run."""
    seen = jax.vmap(simulator.observe)(states).astype(int)
    valid = (seen >= 0) & (seen < simulator.num_states)
    seen = jnp.clip(seen, -(2**31), 2**31 - 1).astype(jnp.int32)
    return jnp.where(valid, seen, 0), jnp.where(valid, 0, seen)


def check_faults(simulator: Simulator, hidden: Hidden) -> None:
    if (strays := np.asarray(hidden.stray)).any():
        raise ValueError(
            f"observe returned {strays[strays != 0][0]}, which is not from 0 to "
            f"{simulator.num_states - 1}. Raise num_states, or cap the observation."
        )
    if np.asarray(hidden.unreal).any():
        raise ValueError("step returned a reward that is NaN or infinite.")
