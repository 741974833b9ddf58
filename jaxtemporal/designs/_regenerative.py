"""Designs that change arm only in one state, so that the plain sample average is consistent.

Cycles from that state are independent. With a share q(a) of the time on arm a, the average has
variance Σ σ̄²(a) / q(a), which is least for q ∝ σ̄. A cycle lasts 1/π(a, state) steps on average,
so the best probability of starting one on arm a is proportional to σ̄(a) π(a, state).
"""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from .._backend import is_eager, jit_solver
from .._base import as_count, first_failure, nan_on_failure, raise_on_failure, ratio
from ..estimators import CycleAverage, Cycles
from ..markov import Model, System, Tally, check_model, model_of, solve_arms
from ._contract import HOLD, Design, Schedule, Scheduled, StatefulDesign
from ._planning import FIRST_REFIT, Planner, known_model, next_refit
from ._pooling import borrowed_from

_NOWHERE = -1
# Even an arm with no noise needs some of the time.
_LEAST_SHARE = 0.01
# A change of state leaves one cycle unfinished, which biases the average. So one is made only if
# it shortens the cycles by this factor.
_WORTH_MOVING = 2


class Regenerative(Planner):
    """Draw the arm on each visit to one state, with the best probabilities for a sample average.

    Args:
        state: where the arm may change. By default, the state that the arms return to soonest.
        model: the model to plan on, such as a pilot's fit. By default, the one simulated.

    Examples:
        >>> from jaxtemporal import models
        >>> print(Regenerative().plan(models.queue(10), 100_000).as_schedule().renewal)
        0
    """

    state: int | Array | None
    model: Model | None

    def __init__(self, state: ArrayLike | None = None, *, model: Model | None = None) -> None:
        if model is not None:
            check_model(model)
        self.state = None if state is None else as_count(state, "state", least=0)
        self.model = model

    def plan(self, model: System, steps: ArrayLike) -> Design:
        _check_state(self.state, model)
        planned, returns, status = _plan(
            model_of(known_model(self.model, model)), self.state, steps
        )
        raise_on_failure(status, "The regenerative design")
        if self.state is not None and is_eager(returns) and np.min(returns) * steps < 1:
            raise ValueError(
                f"Arm {np.argmin(returns)} spends {np.min(returns):.2g} of its time in state "
                f"{self.state}, so {steps:,} steps would hardly finish a cycle. Choose a state "
                "that every arm often returns to, or leave the choice to the design."
            )
        return planned


class OnlineRegenerative(Planner):
    """`Regenerative` with no model: it learns σ̄ from its cycles, and π from its visits.

    It revises its choices after 256 steps, and whenever the run has doubled since. If it has to
    find its state, it spends those first steps on each arm in turn, so a shorter run fails.

    Args:
        state: where the arm may change. By default it learns that too.

    Examples:
        >>> from jaxtemporal import models
        >>> OnlineRegenerative().init(models.two_state(), 1000).tolist()
        [[0.5, 0.5], [0.5, 0.5]]
    """

    state: int | Array | None

    def __init__(self, state: ArrayLike | None = None) -> None:
        self.state = None if state is None else as_count(state, "state", least=0)

    def plan(self, model: System, steps: ArrayLike) -> Design:
        _check_state(self.state, model)
        even = jnp.full(model.num_arms, 1 / model.num_arms, model.dtype)
        first = _NOWHERE if self.state is None else self.state
        return _Learning(jnp.int32(first), even, self.state)

    def limiting_design(self, model: Model, steps: ArrayLike) -> Design:
        return Regenerative(self.state)


class _Learning(StatefulDesign):
    """A regenerative design with its current guesses at the best state and probabilities."""

    state: Int[Array, ""]
    probabilities: Float[Array, " A"]
    given_state: int | Array | None
    avoids_lapack: ClassVar[bool] = True

    @property
    def observer(self) -> CycleAverage:
        return CycleAverage()

    def init(self, model: System, steps: ArrayLike) -> Float[Array, "A S"]:
        return self.probabilities[:, None].repeat(model.num_states, axis=1)

    def decide(self, step: Array, state: Array) -> Array:
        turn, age = jnp.divmod(step, max(FIRST_REFIT // len(self.probabilities), 1))
        in_turn = jnp.where((age == 0) & (turn < len(self.probabilities)), turn, HOLD)
        cycling = Schedule(renewal=self.state).decide(step, state)
        return jnp.where(self.state == _NOWHERE, in_turn, cycling)

    def next_update(self, step: Array) -> Array:
        return next_refit(step, 2)

    def revise(self, tally: Tally, observed: Cycles) -> "_Learning":
        visits = tally.visits.astype(self.probabilities.dtype)
        # One pseudo-count keeps some probability for an arm that has not yet come back.
        returns = (visits + 1 / visits.shape[1]) / (visits.sum(axis=1, keepdims=True) + 1)
        state, lengths = self.state, _cycle_lengths(returns)
        if self.given_state is None:
            moves = (state == _NOWHERE) | (lengths[state] > _WORTH_MOVING * lengths.min())
            state = jnp.where(moves, lengths.argmin().astype(state.dtype), state)
        cycles = observed.closed()
        variances = _raised_variances(cycles)
        # Few cycles say little about their variance, so they leave the time evenly shared.
        doubt = jnp.where(cycles.length > 0, jnp.sqrt(cycles.squared_shares), 1).max()
        shares = (1 - doubt) * _best_shares(variances) + doubt / len(visits)
        # The run will double before the next revision; an arm that is behind catches up by then.
        ahead = jnp.maximum(2 * shares - visits.sum(axis=1) / visits.sum(), shares / 4)
        odds = ahead * returns[:, state]
        return _Learning(state, odds / odds.sum(), self.given_state)

    def update(self, probabilities: Float[Array, "A S"], tally: Tally) -> Float[Array, "A S"]:
        return jnp.broadcast_to(self.probabilities[:, None], probabilities.shape)


def _check_state(state: int | Array | None, model: System) -> None:
    if state is not None:
        as_count(state, "state", 0, model.num_states - 1)


@jit_solver
def _plan(model: Model, state: Array | None, steps: Array) -> tuple[Scheduled, Array, Array]:
    """The design, each arm's share of time in its state, and a status."""
    arms, _ = solve_arms(model)
    # No cycle outlasts the run.
    returns = jnp.maximum(arms.stationary, 1 / jnp.asarray(steps, arms.stationary.dtype))
    shares = jnp.maximum(_best_shares(arms.variance), _LEAST_SHARE)
    state = jnp.int32(_cycle_lengths(returns).argmin() if state is None else state)
    odds = shares * returns.at[:, state].get(mode="fill", wrap_negative_indices=False)
    status = first_failure(*arms.status)
    table = nan_on_failure(status, odds / odds.sum())[:, None].repeat(model.num_states, axis=1)
    planned = Scheduled(table, Schedule(renewal=state))
    return planned, arms.stationary[:, state], status


def _raised_variances(cycles: Cycles) -> Float[Array, " A"]:
    """Each arm's σ̄², allowing for rare rewards that only the noisiest arm has shown so far."""
    steps = cycles.length.astype(cycles.mean.dtype)
    variances = ratio(cycles.excess_squared, steps)
    return variances + borrowed_from(variances.argmax(), steps, cycles.mean, variances)


def _cycle_lengths(returns: Float[Array, "A S"]) -> Float[Array, " S"]:
    """The mean length of a cycle from each state, summed over the arms."""
    return (1 / returns).sum(axis=0)


def _best_shares(variances: Float[Array, " A"]) -> Float[Array, " A"]:
    """Each arm's share of the time. The control enters every effect."""
    deviations = jnp.sqrt(variances.at[0].multiply(len(variances) - 1))
    return jnp.where(deviations.any(), deviations / deviations.sum(), 1 / len(deviations))
