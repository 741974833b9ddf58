"""The usual regression of the reward on the arms of this window and of earlier ones."""

from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from .._backend import is_eager, scan_steps
from .._base import as_count
from ..inference import Estimate
from ..markov import Block
from ._contract import RunShape
from ._regression import Columns, Products, Regression, indicators, regress

# The sums grow as the square of the lags.
_MOST_WINDOWS = 1000


class DistributedLag(Regression):
    """Least squares on the current arm, the arms of earlier windows, and the covariates.

    An effect is the sum of an arm's coefficients: what would change if all of those windows ran
    that arm. It misses any carryover that lasts longer, and each lag adds noise. It reads neither
    the state nor the propensities. The run's first `windows` windows are left out, as their past
    is unknown.

    The status is "not identified" if the schedule leaves that sum undetermined, as alternating
    arms do. The interval comes from 20 to 40 batches of whole windows, and measures noise alone.
    It is unbounded if an arm ran in fewer than four batches, or the lags use up all the windows.

    Args:
        windows: the number of earlier windows, up to 1,000. Under a coin, a window is one step.
            It sets the size of the sums, so it cannot be traced, and a new number compiles again.

    Examples:
        >>> import jax
        >>> import jaxtemporal as jt
        >>> key, model, design = jax.random.key(0), jt.models.queue(10), jt.designs.Switchback(100)
        >>> runs = jt.simulate(key, model, design, DistributedLag(3), replications=256)
        >>> print(f"{runs.estimate.mean():.1f}")  # of an effect of 1.727
        1.7
    """

    windows: int = eqx.field(static=True)
    avoids_lapack: ClassVar[bool] = True

    def __init__(self, windows: int) -> None:
        if not is_eager(windows):
            raise TypeError("windows sets the size of the sums, so it cannot be traced.")
        self.windows = as_count(windows, "windows", 0, _MOST_WINDOWS)

    def init(self, shape: RunShape) -> Products:
        # The arms of the latest windows, newest first, with −1 for those before the run.
        recent = jnp.full(self.windows + 1, -1, jnp.int32)
        return Products.empty(shape, self.windows * (shape.num_arms - 1), recent)

    def _columns(self, memory: Array, block: Block, arms: Array) -> tuple[Array, Columns]:
        def shift(recent: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
            opens, arm = (each[None] for each in now)
            return (jnp.where(opens, jnp.concatenate([arm, recent[:-1]]), recent),) * 2

        opens = block.valid & (block.window == block.step)
        memory, recent = scan_steps(shift, memory, (opens, block.arm.astype(memory.dtype)))
        lags = lax.collapse(indicators(recent[:, 1:], range(1, arms.shape[1]), arms.dtype), 1, 3)
        return memory, Columns(lags, lags, (recent[:, -1] >= 0).astype(arms.dtype))

    def pool(self, accumulators: Products) -> Products:
        units, arms = accumulators.arm_weights.shape
        unmoved = jnp.zeros((units, self.windows * (arms - 1), arms), accumulators.origin.dtype)
        return self._pool(accumulators, unmoved)

    def finish(self, accumulator: Products) -> Estimate:
        lags = np.tile(np.eye(len(accumulator.arm_weights))[:, 1:], self.windows)
        return regress(accumulator, lags, lags.shape[1], True)
