"""The MLE and Differences-in-Q on a log's moves, with errors that do not assume a Markov state.

Moves are tallied in batches of consecutive windows. An estimate's gradient in the tally then gives
each batch's score, and swapping the arms within batches gives schedules that had no effect.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..._backend import jit_solver, matmul
from ..._base import ratio
from ...estimators import gains, slopes
from ...markov import DEFAULT_PRIOR, Tally, by_state, fit
from ._assignment import Assignment
from ._levels import Contrasts, Levels, levels_of
from ._moves import Moves

METHODS = "MLE", "Differences-in-Q"
_BATCHES = 128
# With the log's own schedule they make 200, of which exactly 10 are the most extreme 5%.
_SWAPS = 199
_MOST_CELLS = 1024


class Fitted(NamedTuple):
    """The chain of each system and arm, on its padded states."""

    transitions: Any
    stationary: Any
    potential: Any


class Chains:
    """One metric's moves under one schedule, by batch, arm and edge."""

    def __init__(self, moves: Moves, assignment: Assignment, series: Sequence[np.ndarray]) -> None:
        if moves.size > (most := _MOST_CELLS // assignment.num_arms):
            raise ValueError(f"With this many arms the limit is {most} states. Give fewer bins.")
        self.moves, clusters = moves, assignment.num_clusters
        self.arm = assignment.arm[moves.linked]
        shape = min(clusters, _BATCHES), assignment.num_arms, moves.num_edges
        # In place, since there may be tens of millions.
        cell = assignment.cluster[moves.linked] * np.intp(shape[0])
        cell //= clusters
        for size, place in zip(shape[1:], (self.arm, moves.edge), strict=True):
            cell *= size
            cell += place

        def total(values: np.ndarray | None) -> np.ndarray:
            return np.bincount(cell, values, np.prod(shape)).astype(float).reshape(shape)

        self._counts = total(None)
        self._sums = [(each[0], total(each[moves.linked] - each[0])) for each in series]

    @property
    def visits(self) -> Float[np.ndarray, "systems A S"]:
        return self.moves.dense(self._counts.sum(axis=0)).sum(axis=-1)

    def estimate(self, shifts: np.ndarray | int = 0) -> tuple[list[Levels], list[Fitted]]:
        """Each method's levels and each series' fit, with each batch's arms shifted round."""
        batches, arms, _ = self._counts.shape
        labels = np.add.outer(np.broadcast_to(shifts, batches), np.arange(arms)) % arms
        relabel = np.eye(arms)[:, labels.ravel()]
        counts = self._counts.reshape(batches * arms, -1)
        by_series, fits = [], []
        for origin, sums in self._sums:
            tables = counts, sums.reshape(counts.shape)
            systems = zip(*(self.moves.dense(relabel @ table) for table in tables), strict=True)
            with jax.enable_x64():
                found = [_solve(*system) for system in systems]
            values, gradients, fitted = jax.tree.map(lambda *each: np.stack(each), *found)
            values = np.tensordot(self.moves.weights, values, 1)
            by_edge = map(self.moves.by_edge, gradients)
            pulls = sum(table @ each for table, each in zip(tables, by_edge, strict=True))
            own = np.transpose(pulls).reshape(*values.shape, *relabel.shape) * relabel
            scores = own.reshape(*values.shape, arms, batches, arms).sum(axis=(2, 4))
            scores = (scores - scores.mean(axis=2, keepdims=True)) * (1 - 1 / batches) ** -0.5
            by_series.append(map(Levels, origin + values, scores))
            fits.append(fitted)
        return list(map(levels_of, zip(*by_series, strict=True))), fits

    def distances_by_chance(self) -> Float[np.ndarray, "methods swaps 2 treatments"]:
        """How many standard errors from zero the estimates fall when the arms are swapped.

        The swaps are a fixed pattern. The log's own schedule is what makes them random.
        """
        batches, arms, _ = self._counts.shape
        # NumPy promises never to change this generator's stream.
        patterns = np.random.RandomState(0).randint(arms, size=(_SWAPS, batches))
        swapped = [self.estimate(shifts)[0] for shifts in patterns]
        return np.swapaxes([[Contrasts.of(x).distances for x in each] for each in swapped], 0, 1)


@jit_solver
def _solve(counts: Array, sums: Array) -> tuple[Array, tuple[Array, Array], Fitted]:
    """Each method's level for each arm, its gradients in the tally, and the fit."""

    def levels(counts: Array, sums: Array) -> tuple[Array, tuple[Array, Fitted]]:
        tally = Tally(counts, ratio(sums, counts), jnp.zeros_like(sums))
        model, visits = fit(tally), tally.visits
        by_mle, arms = gains(model, visits, DEFAULT_PRIOR)
        control = matmul(arms.stationary[0], by_state(model.transitions, model.rewards)[0])
        slope = jnp.atleast_1d(slopes(model, visits).estimate)
        # The slope is taken halfway between the arms, so that is where it is anchored.
        means = ratio(sums.sum(axis=(1, 2)), visits.sum(axis=1))
        anchor = (means[0] + means[1:] - slope).mean() / 2
        values = jnp.stack(
            [control + jnp.append(0.0, by_mle.estimate), anchor + jnp.append(0.0, slope)]
        )
        return values, (values, Fitted(model.transitions, arms.stationary, arms.potential))

    gradients, (values, fitted) = jax.jacrev(levels, (0, 1), has_aux=True)(counts, sums)
    return values, gradients, fitted
