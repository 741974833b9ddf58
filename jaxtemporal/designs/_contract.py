"""What a design must supply."""

import abc
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from ..estimators import Estimator
from ..markov import System, Tally

DRAW = -1
HOLD = -2


class Design(eqx.Module):
    """A rule for assigning arms. With only `init`, an arm is drawn at every step."""

    def plan(self, model: System, steps: ArrayLike) -> "Design":
        """The design to run in this one's place, if `decide` depends on the model or horizon."""
        return self

    @abc.abstractmethod
    def init(self, model: System, steps: ArrayLike) -> Float[Array, "A S"]:
        """The chance of each arm in each state, for a run of this many steps."""

    def decide(self, step: Array, state: Array) -> ArrayLike:
        """`HOLD` the last step's arm, `DRAW` one from the table, or give an arm (modulo A).

        Anything but `HOLD` opens a window; step 0 always does. The arguments are integer arrays
        that broadcast together, so write the rule elementwise.
        """
        return DRAW

    def next_update(self, step: Array) -> Array | None:
        """The first step after this one before which `update` runs, or None for a fixed design."""
        return None

    def update(self, probabilities: Float[Array, "A S"], tally: Tally) -> Float[Array, "A S"]:
        """A new table, given the current one and the run so far."""
        return probabilities


class StatefulDesign(Design):
    """An adaptive design that learns more than a table. Each run has its own copy of it."""

    @property
    @abc.abstractmethod
    def observer(self) -> Estimator:
        """An estimator that reads the run's steps on the design's behalf."""

    @abc.abstractmethod
    def revise(self, tally: Tally, observed: Any) -> Self:
        """The design with new numbers, given its observer's accumulator. Runs before `update`."""


def has_rule(design: Design) -> bool:
    """Whether the design does anything but draw at every step."""
    return type(design).decide is not Design.decide


def adapts(design: Design) -> bool:
    """Whether the design ever changes its table."""
    return design.next_update(jnp.int32(0)) is not None
