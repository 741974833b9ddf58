"""The optimal design for a known model, made safe for a finite run."""

from collections.abc import Mapping

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._backend import add_up, is_eager, jit_solver, matmul
from .._base import Domain, as_nonnegative
from ..markov import (
    Family,
    Model,
    System,
    arm_transitions,
    check_model,
    each_chain,
    model_of,
    solve,
)
from ..optimal import (
    Constraints,
    OptimalDesign,
    check_constraints,
    mixed_chain,
    optimal_design,
    with_floor,
)
from ._coins import Markov
from ._contract import DRAW, Design
from ._planning import Planner, explore_within, exploring, known_model, with_checking

# A policy needs no steering if it can reach its busiest state this many times over in a run.
_ENOUGH_CROSSINGS = 50
# Steering holds an arm for this many times the mean time that it needs to arrive.
_STEERING_MARGIN = 2
# A run has as many rounds as keep the steering within this share of it, up to a limit.
_STEERING_SHARE, _MOST_ROUNDS = 0.05, 16
# In one round the last arm is never led back, so the fit cannot tell that the first would return.
_FEWEST_ROUNDS = 2
# An arm is astray in a state that it would visit less often than this in a run of its own.
_VISITS_AT_HOME = 10
# Multiples of 2³² over the golden ratio are evenly spread, and in step with no chain's period.
_GOLDEN, _PHASE_BITS = 2654435769, 24


class Oracle(Planner):
    """The policy of `optimal_design`, with the exploration that a finite run needs.

    The literal policy starves the cells that it gives little weight, and the fit then fails. So in
    a state that it expects to visit m times, a share `exploration` / √m of the draws is uniform.
    Visits in quick succession say little, so m is at most the number of times that the slowest arm
    could, within the run, get back to where it lives. A very short run thus flips a coin.

    If the arms live far apart, the policy could stay with one of them for the whole run. The run is
    then cut into turns, one for each arm, and a turn's arm is held until the system has arrived
    where that arm lives, and again whenever it strays.

    Args:
        model: the model to plan on, such as a pilot's fit. By default, the one simulated. For
            a `Family`, a fifth of the draws explore for good, so that a wrong one shows.
        constraints: as in `optimal_design`. Exploration keeps within them. Steering keeps the cap
            and the budget only roughly, and a floor rules it out.
        exploration: zero gives the literal policy, with no steering either.

    References:
        Glynn, Johari and Rasouli, "Adaptive Experimental Design with Temporal Interference:
        A Maximum Likelihood Approach", NeurIPS 2020.

    Examples:
        >>> from jaxtemporal import models
        >>> table = Oracle().init(models.queue(10), 100_000)
        >>> print(f"{table[1, 0]:.1f} when empty, and {table[1, 9]:.1f} when full")
        0.7 when empty, and 0.8 when full
    """

    model: Model | Family | None
    exploration: float | Array
    constraints: Constraints | None = None

    def __init__(
        self,
        model: Model | Family | None = None,
        *,
        constraints: Constraints | None = None,
        exploration: ArrayLike = 2.0,
    ) -> None:
        if model is not None:
            check_model(model_of(model))
        check_constraints(constraints)
        self.model, self.constraints = model, constraints
        self.exploration = as_nonnegative(exploration, "exploration")

    def plan(self, model: System, steps: ArrayLike) -> Design:
        known = known_model(self.model, model)
        best = optimal_design(known, self.constraints)
        steered = _make_safe(known, best, self.constraints, self.exploration, steps)
        if is_eager(steered) and not any(steered.holds.tolist()):
            return Markov(steered.probabilities)
        return steered

    def limiting_design(self, model: Model, steps: ArrayLike) -> Design:
        planned = self.plan(model, steps)
        if not isinstance(planned, _Steered):
            return planned
        # Steering gives each arm the share that the literal policy has in the long run.
        literal = optimal_design(known_model(self.model, model), self.constraints).probabilities
        return Markov(jnp.where(planned.holds.any(), literal, planned.probabilities))

    def tunable_fields(self) -> Mapping[str, Domain]:
        return {"exploration": Domain.FIXED}


class _Steered(Design):
    """A Markov design in rounds, in each of which arm a's turn starts at `turns[a]`.

    The arm is held for the first `holds[a]` steps of its turn, and wherever it is `astray`.
    Steering must explore too, so at `lapses` of a step's phases the arm is arbitrary instead.
    """

    probabilities: Float[Array, "A S"]
    astray: Bool[Array, "A S"]
    round_length: Int[Array, ""]
    turns: Int[Array, " A"]
    holds: Int[Array, " A"]
    lapses: Int[Array, ""]

    def init(self, model: System, steps: ArrayLike) -> Float[Array, "A S"]:
        return self.probabilities

    def decide(self, step: Array, state: Array) -> Array:
        time = step % self.round_length
        arm = add_up(jnp.int32(time >= turn) for turn in self.turns) - 1
        steer = (time - self.turns[arm] < self.holds[arm]) | self.astray[arm, state]
        phase = jnp.int32(jnp.uint32(step) * jnp.uint32(_GOLDEN) >> (32 - _PHASE_BITS))
        return jnp.where(steer, jnp.where(phase < self.lapses, phase, arm), DRAW)


@jit_solver
def _make_safe(
    system: Model | Family,
    best: OptimalDesign,
    constraints: Constraints | None,
    exploration: Array,
    steps: Array,
) -> _Steered:
    model = model_of(system)
    horizon, strength = (jnp.asarray(value, best.kappa.dtype) for value in (steps, exploration))
    strength = jnp.where(strength >= 0, strength, jnp.nan)
    shares, transitions = best.kappa.sum(axis=0), arm_transitions(model)

    def law_and_times(chain: Array, guess: Array) -> tuple[Array, Array]:
        """The stationary law, and the mean time from each state to the busiest."""
        solved = solve(model.pattern, chain, guess)
        return solved.stationary, solved.times_to_root()

    guesses = best.kappa.argmax(axis=1)
    stationary, times = each_chain(model.pattern, law_and_times, transitions, guesses)
    # Successive visits are alike. The run starts afresh only once an arm has had time to get home.
    fresh_starts = horizon / matmul(times, shares).max()
    even = jnp.full(model.num_arms, 1 / model.num_arms, shares.dtype)
    floor = exploring(jnp.minimum(horizon * shares, fresh_starts), strength, even)
    floor, may_steer = with_checking(system, floor, strength), strength > 0
    if constraints is None:
        policy = with_floor(floor, best.probabilities)
    else:
        policy = explore_within(system, best, constraints, floor)
        may_steer &= constraints.min_probability == 0

    crossing = matmul(law_and_times(mixed_chain(transitions, policy), shares.argmax())[1], shares)
    arrivals = jnp.where(shares[None] * horizon >= 1, times, 0).max(axis=1)
    is_slow = may_steer & (crossing * _ENOUGH_CROSSINGS > horizon)

    holds = jnp.where(is_slow, jnp.minimum(_STEERING_MARGIN * arrivals, horizon), 0)
    rounds = jnp.floor(_STEERING_SHARE * horizon / holds.sum())
    round_length = jnp.ceil(horizon / jnp.clip(rounds, _FEWEST_ROUNDS, _MOST_ROUNDS))
    by_arm = best.kappa.sum(axis=1)
    turns = round_length * (jnp.cumsum(by_arm) - by_arm)
    astray = is_slow & (stationary * horizon < _VISITS_AT_HOME)
    # Constraints may have cut the exploration, which then shows in the policy.
    lapses = model.num_arms * jnp.minimum(floor, policy).min() * 2**_PHASE_BITS
    return _Steered(policy, astray, *map(jnp.int32, (round_length, turns, holds, lapses)))
