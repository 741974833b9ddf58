"""Designs and estimators in the few terms that the formulas need."""

from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._backend import is_eager
from .._base import ratio
from ..designs import (
    Cycling,
    Design,
    Markov,
    Online,
    OnlineRegenerative,
    Oracle,
    Regenerative,
    Scheduled,
    Steered,
    Switchback,
    known_model,
)
from ..estimators import CycleAverage, Estimator, HorvitzThompson, SampleAverage
from ..markov import Model, against_control, as_dense
from ..optimal import optimal_design
from ..simulation import Plan, make_plan

# A step whose weight looks back over more windows than this is almost never counted.
MOST_WINDOWS_BACK = 31
_MOST_STATES_IN_POWERS = 2048


class NoFormulaError(TypeError):
    def __init__(self, subject: str) -> None:
        super().__init__(f"There is no formula for {subject}. Simulate it instead.")


class Schedule(eqx.Module):
    """Arms drawn from a table for each window, or taken in turn.

    Attributes:
        policy: the table.
        window: the length of a window, or None for one step.
        renewal: the only state in which arms are drawn, if there is one.
        order: "random", "alternating", or "minimax", whose first and last windows are longer.
    """

    policy: Float[Array, "A S"]
    window: Any = None
    renewal: Any = None
    order: str = eqx.field(static=True, default="random")

    @property
    def width(self) -> Int[Array, ""]:
        """The steps in a regular window."""
        return jnp.maximum(jnp.int32(1 if self.window is None else self.window), 1)

    def turns(self, steps: Array, burn_in: Any = 0) -> Int[Array, " A"]:
        """The steps on each arm when they alternate, less each window's burn-in."""
        arms = jnp.arange(len(self.policy), dtype=jnp.int32)
        windows, rest = jnp.divmod(steps, self.width)
        rounds, spare = jnp.divmod(windows, len(arms))
        full, rest = (jnp.maximum(length - jnp.int32(burn_in), 0) for length in (self.width, rest))
        return (rounds + jnp.int32(arms < spare)) * full + jnp.where(arms == spare, rest, 0)

    def chance_of(self, least: Literal[1, 2], steps: Array) -> Array:
        """For each effect, the chance that both of its arms get so many windows."""
        if self.order == "alternating":
            short = (self.turns(steps) <= (least - 1) * self.width).astype(self.policy.dtype)
        else:
            windows, chances = (
                (steps // self.width).astype(self.policy.dtype),
                self.policy.mean(axis=1),
            )
            short = (1 - chances) ** windows
            short += (least - 1) * windows * chances * (1 - chances) ** jnp.maximum(windows - 1, 0)
        return jnp.maximum(1 - against_control(short) - short[0], 0)

    def few_windows(self, shares: Float[Array, " A"], steps: Array) -> Array:
        """One over a binomial count exceeds one over its mean, by this factor to first order."""
        inverse = ratio(jnp.ones_like(shares), shares)
        excess = (
            inverse * (inverse - 1) * self.width.astype(shares.dtype) / steps.astype(shares.dtype)
        )
        return 1 + (against_control(excess) + excess[0]) / (against_control(inverse) + inverse[0])


class Average(eqx.Module):
    """A mean of the rewards that come `lag` steps or more into a window, or a streak of one arm.

    Attributes:
        streaks: whether the lag carries over from earlier windows on the same arm.
        weighted: whether a reward is weighted by one over the chance of those windows.
        normalised: whether the divisor is the sum of the weights, rather than of the steps.
        memories: sizes to choose from, of at least the windows that a step can look back over.
    """

    lag: Any
    streaks: bool = eqx.field(static=True)
    weighted: bool = eqx.field(static=True)
    normalised: bool = eqx.field(static=True)
    memories: tuple[int, ...] = eqx.field(static=True)


def settled_plan(model: Model, design: Design, steps: Any) -> Plan:
    """The design's plan. One that learns gets the plan that it tends to."""
    if isinstance(design, Online):
        design = Oracle(constraints=design.constraints, exploration=design.exploration)
    elif isinstance(design, OnlineRegenerative):
        design = Regenerative(design.state)
    plan = make_plan(model, design, steps)
    if isinstance(design, Oracle) and isinstance(plan.design, Steered):
        # Steering is there to give each arm the share that the literal policy has in the long run.
        literal = optimal_design(known_model(design.model, model), design.constraints)
        policy = jnp.where(plan.design.holds.any(), literal.probabilities, plan.policy)
        return Plan(Markov(policy), policy)
    return plan


def as_schedule(plan: Plan) -> Schedule:
    design, policy = plan
    if type(design) is Markov:
        return Schedule(policy)
    if type(design) is Switchback:
        return Schedule(policy, design.window, order=design.order)
    if type(design) is Scheduled:
        return Schedule(policy, design.carryover, order="minimax")
    if type(design) is Cycling:
        return Schedule(policy, renewal=design.state)
    raise NoFormulaError(f"a design with its own rule or updates, such as {type(design).__name__}")


def as_average(estimator: Estimator, schedule: Schedule) -> Average:
    streaks, weighted, normalised = False, False, True
    if type(estimator) is CycleAverage:
        lag = 0
    elif type(estimator) is SampleAverage:
        lag, streaks = estimator.burn_in, estimator.after == "switch"
    elif type(estimator) is HorvitzThompson:
        lag, streaks, weighted, normalised = estimator.carryover, True, True, estimator.normalised
    else:
        raise NoFormulaError(type(estimator).__name__)
    window = 1 if schedule.window is None else schedule.window
    known = is_eager(lag, window)
    if schedule.renewal is not None and (weighted or (known and lag and not streaks)):
        raise NoFormulaError("weights or a burn-in on the windows of a regenerative design")
    if schedule.order == "minimax" and known and lag > max(window, 1):
        raise NoFormulaError("a lag above the carryover of an OptimalSwitchback")
    if schedule.order == "alternating" and not normalised:
        raise ValueError("Horvitz–Thompson weights need windows that are drawn at random.")

    streaks = streaks and schedule.order != "alternating"
    back = -(-lag // max(window, 1)) if known else MOST_WINDOWS_BACK
    if streaks and back > MOST_WINDOWS_BACK:
        raise ValueError(
            f"A lag of {lag:,} spans {back:,} windows of {window:,}, and the limit is "
            f"{MOST_WINDOWS_BACK}: so many would almost never agree. Use longer windows."
        )
    if not streaks or schedule.order == "minimax":
        back = 1
    memory = next(size for size in (1, 7, MOST_WINDOWS_BACK) if back <= size)
    memories = (memory,) if known or memory == 1 else (1, memory)
    return Average(lag, streaks, weighted, normalised, memories)


def is_plain(schedule: Schedule, average: Average) -> bool:
    """Whether every step draws its own arm, and counts alike."""
    return schedule.window is None and schedule.renewal is None and not average.streaks


def for_powers(model: Model) -> Model:
    """The model in the dense form that powers of its chains need."""
    if model.pattern.is_large and model.num_states > _MOST_STATES_IN_POWERS:
        raise NoFormulaError(
            f"windows, cycles or lags on a sparse model of over {_MOST_STATES_IN_POWERS:,} states"
        )
    return as_dense(model)


def remembering(
    schedule: Schedule, law: Array, by_edge: list[Array]
) -> tuple[Schedule, Array, list[Array]]:
    """A regenerative design as a Markov one, on the states (last arm, state)."""
    arms, states = schedule.policy.shape
    same = jnp.eye(arms, dtype=law.dtype)
    renews = jax.nn.one_hot(schedule.renewal, states, dtype=bool)[None, None]
    policy = jnp.where(renews, schedule.policy[:, None], same[..., None]).reshape(arms, -1)

    def lift(values: Array) -> Array:
        moved = (values[:, :, None] * same[:, None, :, None]).reshape(arms, states, -1)
        return jnp.tile(moved, (1, arms, 1))

    return Schedule(policy), (schedule.policy * law[None]).ravel(), list(map(lift, by_edge))
