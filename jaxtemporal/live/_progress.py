"""All that changes as an experiment runs, as one immutable value.

Each call makes a new value and swaps it in. A call that is refused or interrupted thus changes
nothing, and a thread that reads or saves always sees a whole experiment.
"""

import hashlib
import struct
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from .._base import as_count
from ..designs import Online
from ..markov import Model
from ._history import BLOCK_STEPS, History, Step


class Progress(NamedTuple):
    """`buffer` has the steps after the last whole block, and `pending` an open (state, arm)."""

    history: History
    buffer: tuple[Step, ...]
    table: Float[np.ndarray, "A S"]
    next_update: int
    assignments: int
    pending: tuple[int, int] | None

    @staticmethod
    def start(design: Online, num_arms: int, num_states: int) -> "Progress":
        history = History.empty(num_arms, num_states)
        with jax.enable_x64(True):
            # The design reads only the model's shape.
            even = np.full(history.tally.counts.shape, 1 / num_states)
            table = np.asarray(design.init(Model(even, even), 0))
            return Progress(history, (), table, _next_update(design, 0), 0, None)

    @property
    def steps(self) -> int:
        return self.history.steps + len(self.buffer)

    def whole_history(self) -> History:
        """With the buffer. It is not kept, so that rounding never depends on who looked when."""
        return self.history.add(self.buffer)

    def assigned(self, seed: int, state: int) -> "Progress":
        """With an arm drawn for this state. A skipped assignment uses up its random number too."""
        history, buffer, table, next_update, assignments, _ = self
        left, arm = uniform(seed, assignments), 0
        while arm < len(table) - 1 and (left := left - table.item(arm, state)) >= 0:
            arm += 1
        return Progress(history, buffer, table, next_update, assignments + 1, (state, arm))

    def recorded(self, design: Online, step: Step) -> "Progress":
        """With the pending step complete, and the design's update if one is due."""
        history, buffer, table, next_update, assignments, _ = self
        buffer += (step,)
        steps = history.steps + len(buffer)
        if len(buffer) == BLOCK_STEPS:
            as_count(steps, "The number of steps in one experiment")
            history, buffer = history.add(buffer), ()
        if steps >= next_update:
            with jax.enable_x64(True):
                table = np.asarray(design.update(table, history.add(buffer).tally))
                next_update = _next_update(design, steps)
        return Progress(history, buffer, table, next_update, assignments, None)


def uniform(seed: int, index: int) -> float:
    """A number in [0, 1) from a standard hash, which no release of NumPy or JAX can change."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed, index), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def _next_update(design: Online, steps: int) -> int:
    return int(_compiled_next_update(design, np.int32(steps)))


_compiled_next_update = jax.jit(Online.next_update)
