"""Whether a run has shown enough of how its system moves for a fit's error to mean anything."""

import jax
from jaxtyping import Array, Bool, Float

from .._backend import greatest, matmul
from ..markov import Chain
from ._thresholds import FEWEST_MIXING_TIMES


def mixing_time(chain: Chain, visits: Float[Array, " S"]) -> Float[Array, ""]:
    """The mean number of steps to reach the chain's busiest state, from where the run has been.

    With h the potential of a reward of 1 in that state, z, the time from x is (h(z) − h(x)) / π(z).
    """
    law = chain.stationary
    busiest = jax.nn.one_hot(greatest(law), len(law), dtype=law.dtype)
    potential = chain.potential(busiest - law.max())
    return matmul(busiest - visits / visits.sum(), potential) / law.max()


def has_mixed(visits: Float[Array, "A S"], mixing_times: Float[Array, "*arms"]) -> Bool[Array, ""]:
    """A run that never left its first state has seen nothing of how the system mixes."""
    moved = visits.any(axis=0).sum() >= min(visits.shape[1], 2)
    return moved & (visits.sum(axis=1) >= FEWEST_MIXING_TIMES * mixing_times).all()
