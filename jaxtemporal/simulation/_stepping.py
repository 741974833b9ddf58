"""A `Simulator`'s steps, taken by calling the user's functions."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, PyTree

from .._backend import scatter
from .._base import ratio
from ..designs import HOLD
from ..markov import Simulator, Tally, previous
from ._assignment import Rule
from ._dynamics import Dynamics, Start, Stepped, Tile
from ._random import Purpose


class _Hidden(NamedTuple):
    """Each lane's true state, and its faults.

    Attributes:
        stray: the first observation that was out of range, or zero.
        non_finite: whether a reward was NaN or infinite.
    """

    state: PyTree
    stray: Int[Array, " lanes"]
    non_finite: Bool[Array, " lanes"]


class FunctionDynamics(Dynamics):
    system: Simulator
    is_markov: ClassVar[bool] = False

    @property
    def hidden_bytes(self) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self.system.initial))

    def first_law(self, start: Start) -> None:
        if start is not None:
            raise ValueError("A simulator takes no start. Give it an initial state, and warm_up=0.")

    def init(self, tile: Tile, *, flushes: bool, reads: bool) -> Tile:
        simulator, streams = self.system, tile.streams.branch(Purpose.START)
        control = jnp.zeros(streams.key.shape, jnp.int32)

        def warm_up(step: Array, state: PyTree) -> PyTree:
            return jax.vmap(simulator.step)(streams.keys(step), state, control)[0]

        state = jax.tree.map(lambda leaf: lax.broadcast(leaf, control.shape), simulator.initial)
        state = lax.fori_loop(jnp.int32(0), jnp.int32(simulator.warm_up), warm_up, state)
        seen, stray = self._observe(state)
        zeros = jnp.zeros(tile.counts.shape, simulator.dtype)
        return tile._replace(
            position=seen.astype(jnp.uint32),
            sums=(zeros, zeros) if flushes else (),
            origin=zeros[:, 0],
            hidden=_Hidden(state, stray, control > 0),
        )

    def step(self, tile: Tile, rule: Rule, step: Array, valid: Array) -> tuple[Tile, Stepped]:
        simulator, coding, hidden = self.system, self.coding, tile.hidden
        keys = tile.streams.branch(Purpose.MOVES).keys(step)
        words = tile.streams.branch(Purpose.ARMS).words(step)

        def take(row: Array, carry: tuple) -> tuple:
            state, stray, seen, arm, record = carry
            decision = rule.decide(step[row], seen) if rule.ahead is None else rule.ahead[row]
            decision = rule.draw(decision, seen, words[row])
            arm = jnp.where(decision == HOLD, arm, decision % simulator.num_arms)
            state, reward = jax.vmap(simulator.step)(keys[row], state, arm)
            seen, strays = self._observe(state)
            now = arm, seen, reward.astype(simulator.dtype)
            record = tuple(rows.at[row].set(new) for rows, new in zip(record, now, strict=True))
            return state, jnp.where(stray != 0, stray, strays), seen, arm, record

        first, blank = coding.state_at(tile.position), jnp.zeros(keys.shape, jnp.int32)
        record = blank, blank, blank.astype(simulator.dtype)
        start = hidden.state, hidden.stray, first, coding.arm_at(tile.position), record
        end = lax.fori_loop(jnp.int32(0), valid.sum(dtype=jnp.int32), take, start)
        state, stray, _, _, (arms, seen, rewards) = end
        codes = coding.code(previous(first, seen), arms, seen)

        # Sums are measured from the run's first reward, so that an offset costs no digits.
        origin = jnp.where(step[0] == 0, rewards[0], tile.origin)
        excess = rewards - origin[None]
        terms = zip(tile.sums, (excess, excess**2), strict=False)
        sums = tuple(scatter(each, codes, valid, term) for each, term in terms)
        hidden = _Hidden(state, stray, hidden.non_finite | ~jnp.isfinite(rewards).all(axis=0))
        return tile._replace(sums=sums, origin=origin, hidden=hidden), Stepped(codes, rewards)

    def _observe(self, states: PyTree) -> tuple[Array, Array]:
        """Observations that are safe to index with, and those that were not, or else zero."""
        seen = jax.vmap(self.system.observe)(states).astype(int)
        valid = (seen >= 0) & (seen < self.system.num_states)
        seen = jnp.clip(seen, -(2**31), 2**31 - 1).astype(jnp.int32)
        return jnp.where(valid, seen, 0), jnp.where(valid, 0, seen)

    def tally(self, lane: Tile, step: Array) -> Tally:
        counts, total, squares = map(self.coding.by_edge, (lane.counts, *lane.sums))
        shift = ratio(total, counts.astype(total.dtype))
        spread = jnp.maximum(squares - shift * total, 0)
        return Tally(counts, jnp.where(counts > 0, lane.origin + shift, 0), spread)

    def faulty(self, tile: Tile) -> Bool[Array, " lanes"]:
        return (tile.hidden.stray != 0) | tile.hidden.non_finite

    def raise_fault(self, tile: Tile) -> None:
        if (strays := np.asarray(tile.hidden.stray)).any():
            raise ValueError(
                f"observe returned {strays[strays != 0][0]}, which is not from 0 to "
                f"{self.system.num_states - 1}. Raise num_states, or cap the observation."
            )
        if np.asarray(tile.hidden.non_finite).any():
            raise ValueError("step returned a reward that is NaN or infinite.")
