"""The switchback that suits the Horvitz–Thompson estimator best."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .._backend import is_eager
from .._base import as_count
from ..markov import System
from ._bernoulli import Bernoulli
from ._contract import DRAW, HOLD, Design
from ._planning import Planner


class OptimalSwitchback(Planner):
    """The minimax schedule of Bojinov, Simchi-Levi and Zhao, for `HorvitzThompson(carryover)`.

    In T steps counted from 1, it flips fair coins at steps 1, 2m + 1, 3m + 1, ..., T − 2m + 1. If m
    does not divide T, the last window takes the remainder.

    Args:
        carryover: m, the number of later steps that an arm can affect. T must be at least 4m.
    """

    carryover: Any

    def __init__(self, carryover: ArrayLike) -> None:
        self.carryover = as_count(carryover, "carryover", 0, 500_000_000)

    def plan(self, model: System, steps: ArrayLike) -> Design:
        if is_eager(self, steps) and 4 * self.carryover > steps:
            raise ValueError(
                f"A carryover of {self.carryover:,} needs at least {4 * self.carryover:,} steps, "
                f"not {steps:,}."
            )
        return Scheduled(self.carryover, steps)


class Scheduled(Design):
    carryover: Any
    steps: Any

    def init(self, model: System, steps: ArrayLike) -> Float[Array, "A S"]:
        return jnp.where(self.carryover >= 0, Bernoulli().init(model, steps), jnp.nan)

    def decide(self, step: Array, state: Array) -> Array:
        lag, steps = (jnp.asarray(value, step.dtype) for value in (self.carryover, self.steps))
        inside = (step >= 2 * lag) & (step <= steps - 2 * lag)
        return jnp.where(inside & (step % jnp.maximum(lag, 1) == 0), DRAW, HOLD)
