"""Linear regression by instruments, from each batch's sums of outer products.

Each step has regressors x, as many instruments z, and a reward y. The coefficients solve

    Σ z (y − x·b) = 0,   so   b = G Σ z y,   where G is an inverse of M = Σ z xᵀ.

An effect is a contrast e·b. If columns are collinear, M has many generalised inverses, but they
all give the same effect so long as e lies in the span of M's rows. That is the test of whether it
is identified.

A batch moves the effect by e·G s, where s is its own sum of z (y − x·b). The fit has shrunk s by
following the batch, which (I − H)^(−½) undoes, with H the batch's part of M times G. This is Bell
and McCaffrey's correction, and for a mean it is the sample average's 1 / √(1 − share).
"""

import abc
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from .._backend import einsum, fused_sum, jit_solver, matmul
from .._base import Status, first_failure, ratio, require
from ..inference import Batches, Estimate, batch_interval, thresholds
from ..markov import Block, against_control
from ._contract import LaneEstimator, RunShape

# Of the series for (I − H)^(−½). They reach 98% of it for a batch whose leverage is three quarters.
_LEVERAGE_TERMS = 8
# Powers of the precision. Below the first, a scaled pivot is the rounding of a long sum, and below
# the second, so is the part of a contrast that lies outside the rows' span.
_PIVOT_POWER, _SPAN_POWER = 0.6, 1 / 3
# A standard error of fewer roundings of the reward than this is that of an exact fit.
_ROUNDINGS = 16


class Columns(NamedTuple):
    """One estimator's own columns of x and of z, and each step's weight. Zero leaves a step out."""

    regressors: Float[Array, "T own lanes"]
    instruments: Float[Array, "T own lanes"]
    weight: Float[Array, "T #lanes"]


class Products(NamedTuple):
    """A regression's accumulator. Its columns are the arms, the estimator's own, the covariates."""

    # Σ z [x, y]ᵀ, flattened.
    batches: Batches
    # The weighted sums of squares, which put the columns on one scale.
    arm_weights: Float[Array, "A *lanes"]
    own_squares: Float[Array, "2 own *lanes"]
    seen_squares: Float[Array, "C+1 *lanes"]
    # The first step's covariates and reward.
    origin: Float[Array, "C+1 *lanes"]
    windows: Int[Array, "*lanes"]
    # What the estimator carries from block to block.
    memory: PyTree

    @staticmethod
    def empty(shape: RunShape, own_columns: int, memory: PyTree) -> "Products":
        size = shape.num_arms + own_columns + shape.num_covariates
        batches = Batches.empty((size * (size + 1), shape.dtype))
        sizes = shape.num_arms, (2, own_columns), shape.num_covariates + 1
        arms, own, seen = (jnp.zeros(each, shape.dtype) for each in sizes)
        return Products(batches, arms, own, seen, seen, jnp.int32(0), memory)


class Regression(LaneEstimator):
    """A regression of the reward on the arms' indicators, the covariates, and some more columns."""

    # Long pieces make the sums large matrix products.
    _longest_piece: ClassVar[int] = 2048

    @abc.abstractmethod
    def _columns(
        self, memory: PyTree, block: Block, arms: Float[Array, "T A lanes"]
    ) -> tuple[PyTree, Columns]:
        """The memory after a block in lanes, and its columns, given its arms' indicators."""

    def update_lanes(self, accumulators: Products, block: Block) -> Products:
        sums, dtype = accumulators, accumulators.origin.dtype
        arms = indicators(block.arm, range(len(sums.arm_weights)), dtype)
        memory, own = self._columns(sums.memory, block, arms)
        if (found := block.covariates.shape[1]) != (expected := len(sums.origin) - 1):
            raise ValueError(f"The block has {found} covariates, but num_covariates is {expected}.")
        parts = [block.covariates.astype(dtype), block.reward[:, None].astype(dtype)]
        origin, seen = centred(sums.origin, jnp.concatenate(parts, 1), block)

        weight = jnp.where(block.valid, own.weight, 0)[:, None]
        regressors, instruments, seen = (
            jnp.where(weight != 0, each, 0) for each in (own.regressors, own.instruments, seen)
        )
        z = jnp.concatenate([arms, instruments, seen[:, :-1]], 1)
        xy = jnp.concatenate([arms, regressors, seen], 1)

        def squares(columns: Array) -> Array:
            return fused_sum(lax.stop_gradient(weight * columns**2), 0)

        opened = (weight[:, 0] != 0) & (block.window == block.step)
        return Products(
            sums.batches.add_products(block, weight * z, xy),
            sums.arm_weights + squares(arms),
            sums.own_squares + jnp.stack([squares(regressors), squares(instruments)]),
            sums.seen_squares + squares(seen),
            origin,
            sums.windows + fused_sum(opened.astype(jnp.int32), 0),
            memory,
        )

    def _pool(self, units: Products, own_shifts: Float[Array, "U own A"]) -> Products:
        """Add up the units' sums, once their columns are measured from the first unit's origins.

        A new origin adds a multiple of the arms' indicators to a column. `own_shifts` has those
        multiples for the estimator's own instruments.
        """
        (table,), (count, _, arms) = units.batches.sums, own_shifts.shape
        shifts = units.origin - units.origin[:1]
        seen = shifts[..., None].repeat(arms, axis=2)

        def moved(own_part: Array, seen_part: Array) -> Array:
            rows = jnp.concatenate([own_part, seen_part], axis=1)
            rows = jnp.pad(rows, ((0, 0), (arms, 0), (0, rows.shape[1])))
            return jnp.eye(rows.shape[1], dtype=table.dtype)[None] + rows

        left, right = moved(own_shifts, seen[:, :-1]), moved(0 * own_shifts, seen)
        products = table.reshape(count, -1, len(left[0]), len(right[0]))
        table = einsum("uij,ubjk,ulk->ubil", left, products, right).reshape(table.shape)
        weights = units.arm_weights[:, None]
        return Products(
            units.batches.pooled(table),
            units.arm_weights.sum(axis=0),
            units.own_squares.at[:, 1].add((own_shifts**2 * weights).sum(axis=2)).sum(axis=0),
            (units.seen_squares + (seen**2 * weights).sum(axis=2)).sum(axis=0),
            units.origin[0],
            units.windows.sum(dtype=jnp.int32),
            units.memory[0],
        )


def indicators(arm: Int[Array, "... lanes"], arms: range, dtype: np.dtype) -> Array:
    """A column for each of these arms, on a new axis before the lanes."""
    return jnp.stack([arm == each for each in arms], -2).astype(dtype)


def centred(origin: Array, values: Array, block: Block) -> tuple[Array, Array]:
    """The run's first values, and these less them, so that an offset costs no digits."""
    # The arms' indicators absorb any origin, so it has no part in a derivative.
    origin = jnp.where(block.step[0, 0] == 0, lax.stop_gradient(values[0]), origin)
    return origin, values - origin[None]


@jit_solver
def regress(
    sums: Products, own_part: Float[Array, "A own"], by_window: int, trusted: ArrayLike
) -> Estimate:
    """Each arm's level less arm 0's, where a level is its indicator's coefficient and some more.

    Args:
        sums: one run's accumulator.
        own_part: the weights of the estimator's own coefficients in each arm's level.
        by_window: how many of those columns change only with the window. Each of them, like each
            arm, costs the windows a degree of freedom.
        trusted: if false, the interval is unbounded.
    """
    (arms, own), (table,) = own_part.shape, sums.batches.sums
    dtype, eps = table.dtype, float(jnp.finfo(table.dtype).eps)
    x_norms, z_norms = (
        jnp.sqrt(lax.stop_gradient(jnp.hstack([sums.arm_weights, each, sums.seen_squares[:-1]])))
        for each in sums.own_squares
    )
    x_scale, z_scale = (ratio(jnp.ones_like(each), each) for each in (x_norms, z_norms))
    size = len(x_scale)
    table = table.reshape(-1, size, size + 1)
    moments = table[..., :-1] * z_scale[None, :, None] * x_scale[None, None]
    targets = table[..., -1] * z_scale[None]

    exogenous = (np.arange(size) < arms) | (np.arange(size) >= arms + own)
    inverse, null = _generalised_inverse(moments.sum(axis=0), exogenous, eps**_PIVOT_POWER)
    coefficients = matmul(inverse, targets.sum(axis=0))
    levels = jnp.hstack([jnp.eye(arms, dtype=dtype), own_part.astype(dtype)])
    wanted = jnp.pad(levels[1:] - levels[:1], ((0, 0), (0, size - arms - own)))
    contrasts = wanted * x_scale[None]
    effects = jnp.pad(matmul(contrasts, coefficients), (1, 0))
    scores = _without_leverage(targets - matmul(moments, coefficients), moments, inverse)
    influence = matmul(scores, matmul(contrasts, inverse).T)

    outside = abs(matmul(contrasts, null)).max(axis=1)
    in_span = outside <= eps**_SPAN_POWER * abs(contrasts).max(axis=1)
    # Scaling has taken an empty column out of the contrasts, so it is looked for apart.
    identified = in_span.all() & ~((wanted != 0) & (x_norms == 0)[None]).any()
    finite = jnp.isfinite(table).all() & jnp.isfinite(x_norms + z_norms).all()
    status = first_failure(
        require(finite, Status.INVALID_INPUT), require(identified, Status.NOT_IDENTIFIED)
    )

    weights = jnp.diagonal(table[:, :arms, :arms], axis1=1, axis2=2)
    spread = (weights > 0).sum(axis=0) >= thresholds.FEWEST_WINDOWS
    degrees = (sums.windows - arms - by_window).astype(dtype)
    rounding = _ROUNDINGS * eps * jnp.sqrt(sums.seen_squares[-1] / sums.arm_weights.sum())
    noisy = jnp.pad(abs(influence).sum(axis=0) > rounding, (1, 0), constant_values=True)
    bounded = spread & spread[0] & noisy & (degrees >= 1) & trusted
    return batch_interval(
        against_control(effects),
        jnp.pad(influence, ((0, 0), (1, 0))),
        ratio(weights, weights.sum(axis=0, keepdims=True)),
        status,
        inflation=jnp.where(bounded, 1, jnp.inf).astype(dtype),
        most_degrees=jnp.maximum(degrees, 1),
    )


def _generalised_inverse(
    matrix: Float[Array, "K K"], exogenous: Bool[np.ndarray, " K"], tolerance: float
) -> tuple[Array, Array]:
    """G and I − G M, by elimination with complete pivoting until only rounding is left.

    Eliminating M from [[M, I], [I, 0]] leaves both in the lower half. Unlike a singular value
    decomposition, this calls no LAPACK, and has a derivative where singular values coincide.
    """
    size = len(matrix)
    identity = jnp.eye(size, dtype=matrix.dtype)
    # Columns that are their own instruments go first, so that their equations are never dropped.
    priority = jnp.where(np.outer(exogenous, exogenous), 1 / tolerance**2, 1).astype(matrix.dtype)

    def eliminate(_: Array, bordered: Array) -> Array:
        sizes = abs(bordered[:size, :size])
        best = jnp.where(sizes > tolerance, sizes * priority, 0).argmax()
        row, column = jnp.divmod(best, size)
        pivot = jnp.where(sizes[row, column] > tolerance, bordered[row, column], 0)
        return bordered - bordered[:, column, None] * ratio(bordered[row], pivot)[None]

    bordered = jnp.block([[matrix, identity], [identity, 0 * identity]])
    bordered = lax.fori_loop(0, size, eliminate, bordered)
    return -bordered[size:, size:], bordered[size:, :size]


def _without_leverage(
    scores: Float[Array, "batches K"], moments: Float[Array, "batches K K"], inverse: Array
) -> Float[Array, "batches K"]:
    """(I − H)^(−½) times each batch's scores, by Horner's rule on the binomial series."""

    def nest(inner: Array, factor: Array) -> tuple[Array, None]:
        return scores + factor * einsum("bij,bj->bi", moments, matmul(inner, inverse.T)), None

    factors = 1 - 0.5 / np.arange(_LEVERAGE_TERMS, 0, -1)
    return lax.scan(nest, scores, jnp.asarray(factors, scores.dtype))[0]
