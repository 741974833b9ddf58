"""Small models' estimates on a CPU, from programs that designs and numbers of runs share.

A fit is the slowest stage to compile, so it takes tallies in batches whose size is not the tile's.
"""

import functools

import jax
import numpy as np

from .._backend import jit_solver, vmap_in_tiles
from ..estimators import Estimator
from ..inference import Estimate
from ._concluding import Totals, conclude_totals

# A batch has up to this many entries for each arm, which outweigh the fresh memory of a call.
_BATCH_ENTRIES = 2**17
# A tile is padded to the first of these sizes that holds it.
_SIZES = 8, 64, 256


def conclude_in_batches(estimator: Estimator, totals: Totals) -> Estimate:
    """The estimates in NumPy arrays, with the leading axes of the totals."""
    shape = totals.status.shape
    flat = jax.tree.map(lambda x: np.asarray(x).reshape(-1, *x.shape[len(shape) :]), totals)
    count, _, states, _ = flat.tally.counts.shape
    most = next((each for each in _SIZES if each >= count), _SIZES[-1])
    size = min(1 << max(_BATCH_ENTRIES // states**2, 1).bit_length() - 1, most)

    def batch(first: int) -> Totals:
        """The last is padded with copies of its last run."""
        stop = first + size
        rows = slice(first, stop) if stop <= count else np.arange(first, stop).clip(max=count - 1)
        return jax.tree.map(lambda leaf: leaf[rows], flat)

    def joined(*parts: np.ndarray) -> np.ndarray:
        return np.concatenate(parts)[:count].reshape(*shape, *parts[0].shape[1:])

    return jax.tree.map(joined, *(_conclude(estimator, batch(x)) for x in range(0, count, size)))


@functools.partial(jit_solver, one_core=True)
def _conclude(estimator: Estimator, totals: Totals) -> Estimate:
    each = functools.partial(conclude_totals, estimator)
    return vmap_in_tiles(each, totals.tally.counts.shape[2], totals)
