"""What an estimator must supply, and what it may promise of itself."""

import abc
from typing import ClassVar, NamedTuple, TypeGuard

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from .._backend import BLOCK
from .._base import Part, check_fields, promised
from ..inference import Estimate
from ..markov import DENSE, Block, Model, Pattern, PoissonSolution, System, Tally


class RunShape(NamedTuple):
    """What an estimator knows in advance. It is not told when the run will end.

    Attributes:
        num_arms: the number of arms.
        num_states: the number of states.
        dtype: that of the rewards.
        pattern: the moves that are possible; see `Tally.successors`.
        num_features: the columns of a block's `features` and `next_features`.
        num_covariates: the columns of its `covariates`.

    Examples:
        >>> from jaxtemporal import models
        >>> RunShape.of(models.queue(10)).num_states
        10
    """

    num_arms: int
    num_states: int
    dtype: DTypeLike
    pattern: Pattern = DENSE
    num_features: int = 1
    num_covariates: int = 0

    @staticmethod
    def of(system: System) -> "RunShape":
        """The shape of a system's runs. It must be static, so it leaves out a fit's jumps."""
        pattern = jax.tree.map(lambda _: None, system.pattern)
        sizes = system.num_arms, system.num_states
        return RunShape(*sizes, system.dtype, pattern, system.num_features, system.num_covariates)

    def empty_tally(self) -> Tally:
        """The tally of such a run before its first step."""
        return Tally.empty(self.num_arms, self.num_states, self.dtype, self.pattern)

    def placeholder(self) -> Block:
        """A block of such a run, with arbitrary values, to trace an estimator with."""
        return Block.placeholder(self.dtype, self.num_features, self.num_covariates)


class LinearForm(eqx.Module):
    """An estimator as the difference between the arms' weighted sums of rewards.

    A step counts for its arm if it comes at least `lag` steps into its window.

    Attributes:
        lag: the steps to leave out.
        streaks: count the lag from the last change of arm, rather than from the window's start.
        weighted: weight a reward by one over the probability that its last lag + 1 arms agree.
        normalised: divide each arm's sum by its total weight, rather than by the number of steps.
        batched: the interval comes from 20 to 40 batches, rather than from every window.

    Examples:
        >>> from jaxtemporal import estimators
        >>> estimators.SampleAverage(20).linear_form()
        LinearForm(lag=20)
    """

    lag: ArrayLike = 0
    streaks: bool = eqx.field(static=True, default=False)
    weighted: bool = eqx.field(static=True, default=False)
    normalised: bool = eqx.field(static=True, default=True)
    batched: bool = eqx.field(static=True, default=True)


class Estimator(Part):
    """A fold over the blocks of one run. Its result must not depend on where the blocks are cut.

    Examples:
        >>> class Total(Estimator):
        ...     def init(self, shape):
        ...         return jnp.zeros((), shape.dtype)
        ...     def update(self, total, block):
        ...         return total + jnp.where(block.valid, block.reward, 0).sum()
        ...     def finish(self, total):
        ...         return Estimate.with_interval(total, jnp.inf)
        >>> print(Total().finish(Total().update(0.0, Block.placeholder(float))).estimate)
        64.0
    """

    @abc.abstractmethod
    def init(self, shape: RunShape) -> PyTree:
        """Start a run.

        Args:
            shape: what is known of the run in advance.

        Returns:
            An empty accumulator: any pytree of arrays.
        """

    @abc.abstractmethod
    def update(self, accumulator: PyTree, block: Block) -> PyTree:
        """Read the next steps.

        Args:
            accumulator: what has been kept of the earlier steps.
            block: the new steps.

        Returns:
            The accumulator with them added.
        """

    @abc.abstractmethod
    def finish(self, accumulator: PyTree) -> Estimate:
        """End a run.

        Args:
            accumulator: what has been kept of all its steps.

        Returns:
            The estimate and its interval.
        """

    def pool(self, accumulators: PyTree) -> PyTree | None:
        """Promise that several units' steps can be analysed together.

        Args:
            accumulators: each unit's, along the first axis of every array.

        Returns:
            One accumulator of them all, for `finish`, or None to promise nothing.
        """
        return None

    def linear_form(self) -> LinearForm | None:
        """Promise that the estimate is a weighted sum of rewards, which gives it an `exact_error`.

        Returns:
            The weights, or None to promise nothing.
        """
        return None


class LongRun(NamedTuple):
    """An endless experiment, as `TallyEstimator.large_sample_limit` is told of it.

    Attributes:
        model: the system.
        arms: each arm's solution of Poisson's equation, for rewards less an offset.
        effect: the true effect.
        policy: the design's table.
        kappa: the share of steps that run each arm in each state.

    Examples:
        >>> LongRun._fields
        ('model', 'arms', 'effect', 'policy', 'kappa')
    """

    model: Model
    arms: PoissonSolution
    effect: Float[Array, "*effects"]
    policy: Float[Array, "A S"]
    kappa: Float[Array, "A S"]


class Limit(NamedTuple):
    """An estimator's bias and n times its variance, in a long run.

    Attributes:
        bias: the estimate's limit less the true effect.
        variance: the limit of n times its variance.
        weights: how much each arm's part of the estimate rests on each state. Rows sum to 1.
        status: see `Status`.
        calibration: its interval's width over the right one, or None if they are the same.

    Examples:
        >>> from jaxtemporal import designs, exact_error, models
        >>> class Known(TallyEstimator):
        ...     def finish(self, tally):
        ...         return Estimate.with_interval(1.0, 0.0)
        ...     def large_sample_limit(self, run):
        ...         return Limit(1 - run.effect, 0 * run.effect, run.arms.stationary, jnp.int32(0))
        >>> print(f"{exact_error(models.queue(10), designs.Bernoulli(), Known()).bias:.3f}")
        -0.727
    """

    bias: Float[Array, "*effects"]
    variance: Float[Array, "*effects"]
    weights: Float[Array, "A S"]
    status: Int[Array, ""]
    calibration: Float[Array, "*effects"] | None = None


class TallyEstimator(Estimator):
    """An estimator that needs only a tally, so that only `finish` has to be written.

    The simulator builds a tally without forming blocks, which is faster. If `finish` is
    differentiable in the tally, whose counts are then floats, the estimator also gets a large-n
    `exact_error` and power, and an interval on a `Simulator`.

    Attributes:
        ignores_labels: a promise that the states' numbers and any unvisited states do not matter.
            On a large model, it is then given a tally of the visited region alone.

    Examples:
        >>> class Naive(TallyEstimator):
        ...     def finish(self, tally):
        ...         counts = tally.counts.astype(tally.mean.dtype)
        ...         means = jnp.average(tally.mean, axis=(1, 2), weights=counts)
        ...         return Estimate.with_interval(means[1] - means[0], jnp.inf)
        >>> from jaxtemporal import designs, exact_error, models
        >>> print(f"{exact_error(models.two_state(), designs.Bernoulli(), Naive()).bias:.3f}")
        3.715
    """

    ignores_labels: ClassVar[bool] = False

    def init(self, shape: RunShape) -> Tally:
        return shape.empty_tally()

    def update(self, accumulator: Tally, block: Block) -> Tally:
        return accumulator.add(block)

    def large_sample_limit(self, run: LongRun) -> Limit | None:
        """Promise a closed form for the large-n error, in place of differentiating `finish`.

        Args:
            run: the experiment.

        Returns:
            The error, or None to promise nothing.
        """
        return None


class LaneEstimator(Estimator):
    """An estimator that reads many runs at once, several times faster than `vmap` would have it."""

    # The most steps that `update` passes on at once. Raise it if `update_lanes` takes any number.
    _longest_piece: ClassVar[int] = BLOCK

    @abc.abstractmethod
    def update_lanes(self, accumulators: PyTree, block: Block) -> PyTree:
        """`update` for `BLOCK` steps, with runs on every last axis; length 1 if they share it."""

    def update(self, accumulator: PyTree, block: Block) -> PyTree:
        length = min(max(len(block.step), BLOCK), self._longest_piece)

        def cut(field: Array) -> Array:
            pieces, rest = -(-len(field) // length), field.shape[1:]
            padded = jnp.pad(field, [(0, -len(field) % length)] + [(0, 0)] * len(rest))
            return padded.reshape(pieces, length, *rest, 1)

        pieces = jax.tree.map(cut, block)
        steps = block.step[0] + jnp.arange(pieces.step.size, dtype=block.step.dtype)
        pieces = pieces._replace(step=cut(steps))

        # A loop that stopped at the padding could not be differentiated in reverse.
        def read(sums: PyTree, piece: Block) -> tuple[PyTree, None]:
            has_steps = piece.valid[0, 0]
            return lax.cond(has_steps, lambda: self.update_lanes(sums, piece), lambda: sums), None

        sums = jax.tree.map(lambda leaf: leaf[..., None], accumulator)
        sums, _ = lax.scan(read, sums, pieces)
        return jax.tree.map(lambda leaf: leaf[..., 0], sums)


def needs_only_tally(estimator: Estimator) -> bool:
    """Whether the estimator's accumulator is the plain tally of the run."""
    kind = type(estimator)
    return kind.init is TallyEstimator.init and kind.update is TallyEstimator.update


def reads_lanes(estimator: Estimator) -> TypeGuard[LaneEstimator]:
    """Whether `update_lanes` may stand in for `update`."""
    return type(estimator).update is LaneEstimator.update


def linear_form_of(estimator: Estimator) -> LinearForm | None:
    return promised(estimator, "linear_form")


def reads_features(estimator: Estimator) -> bool:
    """Whether it might: neither a tally nor a weighted sum of rewards has any use for them."""
    return not needs_only_tally(estimator) and linear_form_of(estimator) is None


def pooled(estimator: Estimator, accumulators: PyTree) -> PyTree:
    if (together := promised(estimator, "pool", accumulators)) is None:
        raise TypeError(
            f"{type(estimator).__name__} cannot analyse several units. Give it a method "
            "pool(accumulators), which makes one accumulator of theirs."
        )
    return together


def check_estimator(estimator: object) -> None:
    if not isinstance(estimator, Estimator):
        raise TypeError(f"estimator must be an estimator, such as MLE(), not {estimator!r}.")
    check_fields(estimator)
