"""The one interface through which the driver runs any system, and the state of its loop.

Replications run side by side, in *lanes*, and a *tile* is the lanes that one program holds. They
advance a *block* of steps at a time. A block's arrays are (steps, lanes), which XLA vectorises.
A replication of several units has a lane for each, next to one another.

A new kind of system subclasses `Dynamics`, and joins the table in `_setup.py`.
"""

import abc
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jaxtyping import Array, Bool, Float, Int, PyTree, UInt32

from .._base import Part, Status
from ..markov import Core, System, Tally
from ._assignment import Rule
from ._random import Stream
from ._sampler import Coding

# The first state, or its distribution, or None to leave it to the system.
Start = npt.ArrayLike | None


class Tile(NamedTuple):
    """Replications between two blocks. A lane axis of length 1 holds what all lanes share.

    Attributes:
        streams: each lane's random numbers.
        status: whether each lane has failed.
        position: the last arm and the current state; see `Coding`.
        counts: the moves since the last flush, by code, or by state and arm if no tally is needed.
        sums: the system's sums of rewards for those moves, by code, if it keeps any.
        origin: the reward from which it measures them, if any.
        hidden: the rest of the system's state.
        tally: the steps up to the last flush, if a design learns or there are batches.
        batches: each batch's counts and first sums by edge, for a robust interval.
        accumulators: one for each estimator that reads the steps.
        designs: each lane's own design, if they can differ.
        policies: the design's current table.
        next_update: the step before which the design is to replace it, if it adapts.
        window: the step at which the current window opened.
        next_window: the step at which the next one opens, if their lengths are random.
        propensity: the probability that the current window had of getting its arm.
    """

    streams: Stream
    status: Int[Array, " lanes"]
    position: UInt32[Array, " lanes"]
    counts: Int[Array, "lanes counters"]
    sums: tuple[Float[Array, "lanes codes"], ...] = ()
    origin: Any = None
    hidden: PyTree = None
    tally: Any = None
    batches: Any = None
    accumulators: tuple[PyTree, ...] = ()
    designs: Any = None
    policies: Any = None
    next_update: Any = None
    window: Any = None
    next_window: Any = None
    propensity: Any = None

    def record(self) -> "Tile":
        """Only what tallies are made from, so that all designs share the code that reads those."""
        kept = "sums", "origin", "tally", "batches"
        return Tile(*self[:4], **{name: getattr(self, name) for name in kept})


class Stepped(NamedTuple):
    """What a system did in a block.

    Attributes:
        codes: each step's state, arm and move; see `Coding`.
        rewards: they may be None if no estimator reads the steps.
        extras: a `Block`'s features, next features and covariates, unless it takes the defaults.
        propensities: each step's, if the arms were not drawn from a table.
    """

    codes: UInt32[Array, "T lanes"]
    rewards: Float[Array, "T lanes"] | None
    extras: tuple[Float[Array, "T columns lanes"], ...] = ()
    propensities: Float[Array, "T lanes"] | None = None


class Dynamics(Part):
    """How a system takes its steps: `init`, and then `step` for each block.

    Attributes:
        is_markov: whether the state that estimators see is all there is. If not, the driver keeps
            batches for robust intervals, and looks for faults as it goes. The system's first `sums`
            must then be of the rewards less its `origin`.
    """

    system: eqx.AbstractVar[System]
    is_markov: eqx.AbstractClassVar[bool]

    @property
    def coding(self) -> Coding:
        return Coding.of(self.system)

    @property
    def state_bytes(self) -> int:
        """The size of one lane's state, beyond its observation."""
        return 0

    @property
    def hidden_bytes(self) -> int:
        """The size of one lane's `hidden`."""
        return 0

    @abc.abstractmethod
    def first_law(self, start: Start) -> Float[Array, " S"] | None:
        """A user's `start`, checked, as the distribution of the first state."""

    def prepared(self, policy: Array, start: Array | None, holds: bool) -> tuple[Self, Array]:
        """With all that the runs share worked out, for a design's table, and a status.

        `holds` says whether the design ever does anything but draw from that table.
        """
        return self, jnp.int32(Status.OK)

    @abc.abstractmethod
    def init(self, tile: Tile, *, flushes: bool, reads: bool) -> Tile:
        """Set each lane's first `position`, and the fields that only the system uses.

        Args:
            flushes: whether the driver will ask for tallies as the run goes.
            reads: whether an estimator will read each step's reward.
        """

    @abc.abstractmethod
    def step(self, tile: Tile, rule: Rule, step: Array, valid: Array) -> tuple[Tile, Stepped]:
        """Take a block's valid steps, with the arms that the rule gives. The driver counts them."""

    def position_after(self, codes: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
        """Where each move leads."""
        return codes % self.coding.outcomes

    @abc.abstractmethod
    def tally(self, lane: Tile, step: Array) -> Tally:
        """One lane's steps since the last flush."""

    def faulty(self, tile: Tile) -> Bool[Array, "*lanes"]:
        """The lanes in which the system has done something invalid."""
        return jnp.bool_(False)

    def raise_fault(self, tile: Tile) -> None:
        """Say what it was."""

    def check_reach(self, policy: Array, steps: int, every_cell: bool) -> None:
        """Refuse a table that never runs some arm or, if asked, some cell that a fit needs."""
        if not (ran := np.asarray(policy).any(axis=1)).all():
            raise ValueError(f"This design never runs arm {ran.argmin()}.")

    def for_tallies(self) -> Self:
        """Without what only `init` and `step` need."""
        return self

    def within(self, core: Core, tile: Tile) -> tuple[Self, Tile]:
        """The same runs, as if the system had no other states. Only sparse patterns need it."""
        raise NotImplementedError
