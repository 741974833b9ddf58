"""Designs that hold one arm for a whole window of steps."""

from collections.abc import Mapping
from typing import Literal

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jaxtyping import Array, ArrayLike, Float

from .._backend import is_eager
from .._base import Domain, as_count
from ..markov import System
from ._coins import Bernoulli
from ._contract import Design, Schedule, Scheduled
from ._planning import Planner


class Switchback(Design):
    """Hold each arm for a window of steps.

    Args:
        window: the number of steps in a window.
        order: "random" draws each window's arm; "alternating" takes the arms in turn, from arm 0.
        probability: the probabilities of a random window, as `Bernoulli` takes them.

    Examples:
        >>> import jax
        >>> from jaxtemporal import models, sample_path
        >>> design = Switchback(3, "alternating")
        >>> sample_path(jax.random.key(0), models.ring(5), design, steps=6).arms.tolist()
        [0, 0, 0, 1, 1, 1]
    """

    window: int | Array
    order: str = eqx.field(static=True)
    coin: Bernoulli

    def __init__(
        self,
        window: ArrayLike,
        order: Literal["random", "alternating"] = "random",
        probability: npt.ArrayLike | None = None,
    ) -> None:
        if order not in ("random", "alternating"):
            raise ValueError(f'order must be "random" or "alternating", not {order!r}.')
        if order == "alternating" and probability is not None:
            raise ValueError("Alternating windows are not drawn, so they take no probability.")
        self.window = as_count(window, "window")
        self.order = order
        self.coin = Bernoulli(probability)

    @property
    def probability(self) -> Float[Array, "*arms"] | None:
        """The probabilities of a random window, as they were given."""
        return self.coin.probability

    def init(self, model: System, steps: ArrayLike) -> Float[Array, "A S"]:
        # A traced window cannot raise; NaN gives its runs a status instead.
        return jnp.where(self.window >= 1, self.coin.init(model, steps), jnp.nan)

    def as_schedule(self) -> Schedule:
        return Schedule(self.window, order=self.order)

    def tunable_fields(self) -> Mapping[str, Domain]:
        unused = {"coin": Domain.FIXED} if self.order == "alternating" else {}
        return {"window": Domain.POSITIVE_INTEGER} | unused


class OptimalSwitchback(Planner):
    """The minimax schedule of Bojinov, Simchi-Levi and Zhao, for `HorvitzThompson(carryover)`.

    In T steps counted from 1, it flips fair coins at steps 1, 2m + 1, 3m + 1, ..., T − 2m + 1. This
    is minimax only if m divides T. Otherwise the last window takes the remainder, and the worst
    risk can be above the least: by 7% for m = 10 and T = 49.

    Args:
        carryover: m, the number of later steps that an arm can affect. T must be at least 4m.

    Examples:
        >>> from jaxtemporal import designs, models
        >>> step = jnp.arange(12)
        >>> decisions = OptimalSwitchback(2).plan(models.two_state(), 12).decide(step, 0 * step)
        >>> (step[decisions == designs.DRAW] + 1).tolist()  # after the coin at step 1
        [5, 7, 9]
    """

    carryover: int | Array

    def __init__(self, carryover: ArrayLike) -> None:
        self.carryover = as_count(carryover, "carryover", 0, 500_000_000)

    def plan(self, model: System, steps: ArrayLike) -> Design:
        if is_eager(self, steps) and 4 * self.carryover > np.asarray(steps):
            raise ValueError(
                f"A carryover of {self.carryover:,} needs at least {4 * self.carryover:,} steps, "
                f"not {steps:,}."
            )
        schedule = Schedule(self.carryover, order="minimax", horizon=steps)
        return Scheduled(Bernoulli().init(model, steps), schedule)
