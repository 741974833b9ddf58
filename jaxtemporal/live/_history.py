"""The steps so far, in memory that does not grow with their number."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from ..markov import Block, Tally, check_size

# Steps are tallied in blocks of this many, so one compiled program serves for ever.
BLOCK_STEPS = 128
MOST_BATCHES = 40
# All the batches together take the working memory of this many dense chains an arm.
_CHAINS_AN_ARM = 6

# (state, arm, next state, reward)
Step = tuple[int, int, int, float]


class Batch(NamedTuple):
    """The moves of a stretch of consecutive steps, and the rewards that each cell paid in all."""

    counts: Int[np.ndarray, "A S S"]
    earned: Float[np.ndarray, "A S"]

    def merge(self, other: "Batch") -> "Batch":
        return Batch(self.counts + other.counts, self.earned + other.earned)


class History(NamedTuple):
    """A tally on the host, and the same steps in batches, which double in length as they fill."""

    tally: Tally
    batches: tuple[Batch, ...]
    steps: int

    @staticmethod
    def empty(num_arms: int, num_states: int) -> "History":
        check_size(_CHAINS_AN_ARM * num_arms, num_states, num_states)
        with jax.enable_x64(True):
            return History(jax.device_get(Tally.empty(num_arms, num_states)), (), 0)

    def add(self, steps: tuple[Step, ...]) -> "History":
        """With up to a block of steps more. A history that is kept takes only whole blocks."""
        if not steps:
            return self
        columns = np.zeros((4, BLOCK_STEPS))
        columns[:, : len(steps)] = list(zip(*steps, strict=True))
        labels, reward = columns[:3].astype(np.int32), columns[3]
        with jax.enable_x64(True):
            tally = jax.tree.map(np.asarray, _add(self.tally, labels, reward, len(steps)))
        state, arm, _ = labels
        earned = np.zeros(tally.counts.shape[:2])
        np.add.at(earned, (arm, state), reward)
        batches = self._extended(Batch(tally.counts - self.tally.counts, earned))
        return History(tally, batches, self.steps + len(steps))

    def _extended(self, latest: Batch) -> tuple[Batch, ...]:
        batches, blocks = self.batches, self.steps // BLOCK_STEPS
        if blocks % (1 << (blocks // MOST_BATCHES).bit_length()):
            return *batches[:-1], batches[-1].merge(latest)
        if len(batches) == MOST_BATCHES:
            batches = tuple(map(Batch.merge, batches[::2], batches[1::2]))
        return *batches, latest


@jax.jit
def _add(tally: Tally, labels: jax.Array, reward: jax.Array, count: jax.Array) -> Tally:
    state, arm, next_state = labels
    step = jnp.arange(BLOCK_STEPS)
    # A tally reads neither propensities nor windows.
    unread = jnp.ones_like(reward)
    return tally.add(Block(step, state, arm, unread, reward, next_state, step, step < count))
