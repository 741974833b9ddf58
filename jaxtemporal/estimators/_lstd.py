"""Poisson's equation with features in place of a table: least-squares temporal differences."""

from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ..inference import Estimate
from ..markov import Block
from ._contract import RunShape
from ._regression import Columns, Products, Regression, centred, regress


class LSTD(Regression):
    """The long-run effect, if the potential is linear in the features φ of the state.

    It fits R + θ·(φ(X′) − φ(X)) = c(arm) + β·W + noise, where W are the covariates. The
    instruments are the arms' indicators, φ(X) and W, and an effect is c(arm) − c(0). So each step
    is credited with the state that it leaves behind, and debited with the one that it found.

    Constant or collinear columns do no harm. The status is "not identified" if the effect itself
    is undetermined, as when an arm never ran or the covariates give the arm away.

    The interval comes from 20 to 40 batches of whole windows. It measures noise alone, not the
    carryover that the features miss. It is unbounded if an arm ran in fewer than four batches, no
    feature ever changed, or the fit is exact.

    Args:
        by_arm: give each arm its own θ. That removes the bias of sharing one, but adds noise. With
            an indicator for each state as features, it is the literal `MLE`; it is then not
            identified if an arm entered a state in which it never ran.
        weighted: weight each step by one over its propensity. If probabilities vary with the time
            or the state, that keeps what the equation misses from passing for an effect. By
            default only a shared θ is weighted, since the MLE is not.

    References:
        Bradtke and Barto, "Linear Least-Squares Algorithms for Temporal Difference Learning",
        Machine Learning, 1996.

    Examples:
        >>> import jax
        >>> import jaxtemporal as jt
        >>> queue, length = jt.models.queue(10), jnp.arange(10.0)
        >>> features = jnp.stack([length, length**2, length**3], axis=1)
        >>> model = jt.Model(queue.transitions, queue.rewards, features=features)
        >>> key, coin = jax.random.key(0), jt.designs.Bernoulli()
        >>> runs = jt.simulate(key, model, coin, LSTD(by_arm=True), replications=64)
        >>> print(f"{runs.estimate.mean():.1f}")  # of an effect of 1.727
        1.7
    """

    by_arm: bool = eqx.field(static=True)
    weighted: bool | None = eqx.field(static=True)
    avoids_lapack: ClassVar[bool] = True

    def __init__(self, *, by_arm: bool = False, weighted: bool | None = None) -> None:
        self.by_arm = bool(by_arm)
        self.weighted = None if weighted is None else bool(weighted)

    def init(self, shape: RunShape) -> Products:
        columns = shape.num_features * (shape.num_arms if self.by_arm else 1)
        return Products.empty(shape, columns, jnp.zeros(shape.num_features, shape.dtype))

    def _columns(self, memory: Array, block: Block, arms: Array) -> tuple[Array, Columns]:
        if (found := block.features.shape[1]) != len(memory):
            raise ValueError(f"The block has {found} features, but num_features is {len(memory)}.")
        before, after = (each.astype(arms.dtype) for each in (block.features, block.next_features))
        origin, instruments = centred(memory, before, block)
        falls = before - after
        if self.by_arm:
            falls, instruments = (
                lax.collapse(arms[:, :, None] * each[:, None], 1, 3)
                for each in (falls, instruments)
            )
        weight = jnp.ones(block.valid.shape, arms.dtype)
        if self.weighted or (self.weighted is None and not self.by_arm):
            weight /= jnp.where(block.valid, block.propensity, 1).astype(arms.dtype)
        return origin, Columns(falls, instruments, weight)

    def pool(self, accumulators: Products) -> Products:
        origins, arms = accumulators.memory, accumulators.arm_weights.shape[1]
        owners = (jnp.eye(arms) if self.by_arm else jnp.ones((1, arms))).astype(origins.dtype)
        shifts = owners[None, :, None] * (origins - origins[:1])[:, None, :, None]
        return self._pool(accumulators, lax.collapse(shifts, 1, 3))

    def finish(self, accumulator: Products) -> Estimate:
        arms, falls = len(accumulator.arm_weights), accumulator.own_squares[0]
        changed = falls.reshape(arms if self.by_arm else 1, len(accumulator.memory)) > 0
        # With no features at all, this is a plain regression, which has nothing to wait for.
        moved = changed.any(axis=1).all() | (falls.size == 0)
        return regress(accumulator, jnp.zeros((arms, falls.size), falls.dtype), 0, moved)
