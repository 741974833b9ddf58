"""What a design must supply, and what it may tell of itself."""

import abc
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from .._base import Part, as_count
from ..estimators import Estimator
from ..markov import Model, Simulator, System, Tally, model_of

DRAW = -1
HOLD = -2


class Schedule(eqx.Module):
    """When a design draws a new arm, in the terms for which `exact_error` has formulas.

    Attributes:
        window: the steps for which each arm is held, or None to draw at every step.
        renewal: in place of a window, the only state in which arms are drawn.
        order: "random" draws each window's arm, and "alternating" takes the arms in turn. "minimax"
            draws too, but the run's first and last windows are twice as long.
        horizon: the run's length, for "minimax". It is filled in when the design runs.

    Examples:
        >>> steps = jnp.arange(6)
        >>> (Schedule(window=3).decide(steps, 0 * steps) == DRAW).tolist()
        [True, False, False, True, False, False]
    """

    window: ArrayLike | None = None
    renewal: ArrayLike | None = None
    order: str = eqx.field(static=True, default="random")
    horizon: ArrayLike | None = None

    def __check_init__(self) -> None:
        if self.order not in ("random", "alternating", "minimax"):
            raise ValueError(f"order must be random, alternating or minimax, not {self.order!r}.")
        if self.window is not None and self.renewal is not None:
            raise ValueError("A schedule has a window or a renewal state, but not both.")
        if self.window is None and self.order != "random":
            raise ValueError(f"The order {self.order!r} needs a window.")

    @property
    def draws_every_step(self) -> bool:
        """Whether no arm is ever held."""
        return self.window is None and self.renewal is None

    @property
    def is_regular(self) -> bool:
        """Whether all windows have one length."""
        return self.renewal is None and self.order != "minimax"

    @property
    def width(self) -> Int[Array, ""]:
        """The steps in a regular window."""
        return jnp.maximum(jnp.int32(1 if self.window is None else self.window), 1)

    def for_run(self, num_states: int, steps: ArrayLike) -> "Schedule":
        """Check the numbers against a run.

        Args:
            num_states: the system's.
            steps: the run's length.

        Returns:
            This schedule, with that horizon if it needs one.
        """
        window, renewal, minimax = self.window, self.renewal, self.order == "minimax"
        if window is not None:
            window = as_count(window, "window", least=0 if minimax else 1)
        if renewal is not None:
            renewal = as_count(renewal, "renewal", 0, num_states - 1)
        return Schedule(window, renewal, self.order, steps if minimax else None)

    def decide(self, step: Array, state: Array) -> ArrayLike:
        """The rule itself, with the arguments and result of `Design.decide`."""
        if self.renewal is not None:
            return jnp.where(state == self.renewal, DRAW, HOLD)
        if self.window is None:
            return DRAW
        index, age = jnp.divmod(step, self.width.astype(step.dtype))
        holds = age > 0
        if self.order == "minimax":
            window, horizon = (jnp.asarray(x, step.dtype) for x in (self.window, self.horizon))
            holds |= (step < 2 * window) | (step > horizon - 2 * window)
        return jnp.where(holds, HOLD, index if self.order == "alternating" else DRAW)


class Design(Part):
    """A rule for assigning arms: a table of probabilities, and when to draw from it.

    Only `init` is required, and an arm is then drawn at every step. To hold arms for longer, give
    `as_schedule`, or `window_length` for random windows, or for any other rule `decide`. To learn
    from the run, give `next_update` and `update`.

    Examples:
        >>> class Cautious(Design):
        ...     def init(self, model, steps):
        ...         treated = jnp.where(jnp.arange(model.num_states) < 5, 0.5, 0.3)
        ...         return jnp.stack([1 - treated, treated])
        >>> from jaxtemporal import exact_error, models
        >>> print(f"{exact_error(models.queue(10), Cautious()).mse:.4f}")
        0.0142
    """

    def plan(self, model: System, steps: ArrayLike) -> "Design":
        """Give another design to run in this one's place, if the rule depends on the model.

        Args:
            model: the system to be run.
            steps: the run's length.

        Returns:
            The design that runs; by default, this one.
        """
        return self

    @abc.abstractmethod
    def init(self, model: System, steps: ArrayLike) -> Float[Array, "A S"]:
        """Give the first table.

        Args:
            model: the system to be run. A `Simulator` tells only `num_arms` and `num_states`.
            steps: the run's length.

        Returns:
            The probability of each arm in each state.
        """

    def as_schedule(self) -> Schedule:
        """Say when arms are drawn. It has no effect if `decide` is overridden.

        Returns:
            The schedule; by default, a draw at every step.
        """
        return Schedule()

    def decide(self, step: Array, state: Array) -> ArrayLike:
        """Say what to do at a step. The arguments broadcast together, so write it elementwise.

        Args:
            step: the step's number, from 0.
            state: the state before the step.

        Returns:
            `HOLD` to keep the last arm, `DRAW` to draw one from the table, or an arm's number
            (modulo A). Anything but `HOLD` opens a window, and step 0 always does.
        """
        return self.as_schedule().decide(step, state)

    def window_length(self, key: PRNGKeyArray) -> ArrayLike | None:
        """Draw the length of a window, as it opens. `decide` and `as_schedule` then go unused.

        Args:
            key: a fresh one for each window.

        Returns:
            The steps for which the arm is held, rounded up to a whole number from 1.
        """
        return None

    def next_update(self, step: Array) -> Array | None:
        """Say when `update` next runs.

        Args:
            step: the step before which it last ran, or 0.

        Returns:
            The step before which it runs again, or None if the design is fixed.
        """
        return None

    def update(self, probabilities: Float[Array, "A S"], tally: Tally) -> Float[Array, "A S"]:
        """Learn from the run.

        Args:
            probabilities: the current table.
            tally: the run so far.

        Returns:
            The new table.
        """
        return probabilities

    def limiting_design(self, model: Model, steps: ArrayLike) -> "Design | None":
        """Promise that in a long run this design behaves like a fixed one.

        Args:
            model: the system to be run.
            steps: the run's length.

        Returns:
            The design whose error `exact_error` gives for this one, or None to promise nothing.
        """
        return None


class StatefulDesign(Design):
    """An adaptive design that learns more than a table. Each run has its own copy of it.

    Examples:
        >>> from jaxtemporal import designs, models
        >>> learning = designs.OnlineRegenerative().plan(models.queue(10), 1000)
        >>> isinstance(learning, StatefulDesign), learning.observer
        (True, CycleAverage())
    """

    @property
    @abc.abstractmethod
    def observer(self) -> Estimator:
        """An estimator that reads the run's steps on the design's behalf."""

    @abc.abstractmethod
    def revise(self, tally: Tally, observed: PyTree) -> Self:
        """Learn from the run, just before each `update`.

        Args:
            tally: the run so far.
            observed: the observer's accumulator.

        Returns:
            This design with new numbers.
        """


class FeatureDesign(Design):
    """A design whose probabilities are a function of the state's features, in place of a table.

    Examples:
        >>> class Cautious(FeatureDesign):
        ...     def arm_probabilities(self, features):
        ...         return jnp.where(features[0] < 2, 0.5, 0.25)
        >>> from jaxtemporal import models
        >>> Cautious().init(models.queue(4), 1000)[1].tolist()
        [0.5, 0.5, 0.25, 0.25]
    """

    @abc.abstractmethod
    def arm_probabilities(self, features: Float[Array, " F"]) -> ArrayLike:
        """Give the probabilities with which an arm is drawn.

        Args:
            features: those of the state in which a window opens.

        Returns:
            The probability of treatment, or one for each arm, as `Bernoulli` takes them.
        """

    def init(self, model: System, steps: ArrayLike) -> Float[Array, "A S"]:
        """The table that it comes down to, if each state has its own features; otherwise a coin."""
        if isinstance(model := model_of(model), Model) and model.features is not None:
            return self.table_at(model.features, model.num_arms)
        if not runs_on_features(self, model):
            numbers = jnp.arange(model.num_states, dtype=model.dtype)
            return self.table_at(numbers[:, None], model.num_arms)
        return jnp.full((model.num_arms, model.num_states), 1 / model.num_arms)

    def table_at(self, features: Float[Array, "N F"], arms: int) -> Float[Array, "A N"]:
        """Each arm's probability at each row of features."""

        def column(row: Array) -> Array:
            return for_each_arm(jnp.asarray(self.arm_probabilities(row), row.dtype), arms)

        return jax.vmap(column, out_axes=1)(features)


class Scheduled(Design):
    """A table and a schedule. Every fixed design with no rule of its own comes down to this."""

    probabilities: Float[Array, "A S"]
    schedule: Schedule

    def init(self, model: System, steps: ArrayLike) -> Float[Array, "A S"]:
        return self.probabilities

    def as_schedule(self) -> Schedule:
        return self.schedule


def for_each_arm(probability: Float[Array, "*arms"], arms: int) -> Float[Array, " A"]:
    """A probability of treatment is shared evenly by the arms other than 0."""
    if probability.ndim == 0:
        return jnp.where(jnp.arange(arms) == 0, 1 - probability, probability / (arms - 1))
    if probability.shape != (arms,):
        found = " x ".join(map(str, probability.shape))
        raise ValueError(f"The design has {found} arms, but the model has {arms}.")
    return probability


def runs_on_features(design: Design, system: System) -> bool:
    """Whether no table can stand in for the design, which must then see each step's features."""
    has_features = isinstance(system, Simulator) and system.features is not None
    return has_features and isinstance(design, FeatureDesign)


def draws_windows(design: Design) -> bool:
    """Whether the lengths of the design's windows are random."""
    return type(design).window_length is not Design.window_length


def adapts(design: Design) -> bool:
    """Whether the design ever changes its table."""
    return design.next_update(jnp.int32(0)) is not None


def has_rule(design: Design) -> bool:
    """Whether the design does anything but draw at every step."""
    return _has_own_rule(design) or not design.as_schedule().draws_every_step


def schedule_of(design: Design) -> Schedule | None:
    """The design's schedule, if that and a fixed table are all there is to it."""
    return None if adapts(design) or _has_own_rule(design) else design.as_schedule()


def _has_own_rule(design: Design) -> bool:
    rules = type(design).decide, type(design.as_schedule()).decide
    return rules != (Design.decide, Schedule.decide) or draws_windows(design)


def check_design(design: object) -> None:
    if callable(design) and not isinstance(design, Design | type):
        raise TypeError("To run a function of the features, give designs.Policy(it, window).")
    if not isinstance(design, Design):
        raise TypeError(f"design must be a design, such as designs.Bernoulli(), not {design!r}.")
