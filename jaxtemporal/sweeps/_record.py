"""What is kept of one simulation, for all its horizons and estimators."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, Int

from ..markov import System
from ..simulation import Outcome
from ._scores import Scores

# Enough for a histogram.
_MOST_KEPT = 2048


class Record(NamedTuple):
    """The first `done` replications of a simulation. `kept` has the earliest estimates in full."""

    done: Int[np.ndarray, ""]
    origin: Float[np.ndarray, "horizons estimators effects"]
    sums: Float[np.ndarray, "horizons estimators effects terms"]
    statuses: Int[np.ndarray, "horizons estimators codes"]
    kept: Float[np.ndarray, "kept horizons estimators effects"]
    visits: Int[np.ndarray, "horizons A S"]

    @staticmethod
    def empty(model: System, horizons: int, estimators: int, replications: int) -> "Record":
        shape = horizons, estimators, model.num_arms - 1
        kept = np.full((min(replications, _MOST_KEPT), *shape), np.nan, model.dtype)
        visits = np.zeros((horizons, model.num_arms, model.num_states), np.int64)
        return Record(np.array(0, np.int64), *Scores.empty(*shape), kept, visits)

    @staticmethod
    def bytes_a_row(replications: int) -> int:
        """About what a row of the table takes, with its share of a record."""
        return 8 * min(replications, _MOST_KEPT) + 4096

    @property
    def scores(self) -> Scores:
        return Scores(self.origin, self.sums, self.statuses)

    def add(self, outcomes: list[Outcome], effect: ArrayLike) -> "Record":
        """With the next replications, given their outcome at each horizon."""
        count = len(outcomes[0].visits)
        runs = jax.tree.map(
            lambda *leaves: np.stack(leaves, axis=1),
            *(estimate for outcome in outcomes for estimate in outcome.estimates),
        )
        runs = jax.tree.map(
            lambda leaf: leaf.reshape(count, *self.origin.shape[:2], *leaf.shape[2:]), runs
        )
        kept = self.kept.copy()
        room = kept[self.done : self.done + count]
        room[:] = runs.estimate[: len(room)].reshape(room.shape)
        visits = np.stack([outcome.visits.sum(axis=0, dtype=np.int64) for outcome in outcomes])
        done = np.array(self.done + count)
        return Record(done, *self.scores.add(runs, effect), kept, self.visits + visits)
