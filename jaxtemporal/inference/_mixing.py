"""Whether a run has shown enough of how its system moves for a fit's error to mean anything."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._backend import greatest, matmul
from ..markov import Chain
from ._thresholds import FEWEST_MIXING_TIMES


def mixing_time(chain: Chain, visits: Float[Array, " S"]) -> Float[Array, ""]:
    """For how many steps the chain remembers a visit to its busiest state, z.

    With h the potential of a reward of 1 there, a start from z earns h(z) − h(x) more visits than
    one from x, where the run has been. Each remembered step adds 1 − π(z). If z holds most of the
    time, the time to reach it, (h(z) − h(x)) / π(z), is shorter and takes its place.
    """
    law = chain.stationary
    busiest = jax.nn.one_hot(greatest(law), len(law), dtype=law.dtype)
    potential = chain.potential(busiest - law.max())
    extra_visits = matmul(busiest - visits / visits.sum(), potential)
    return extra_visits / jnp.maximum(law.max(), 1 - law.max())


def has_mixed(
    visits: Float[Array, "A S"], mixing_times: Float[Array, "*arms"]
) -> Bool[Array, " A"]:
    """For each arm. A run that never left its first state has seen nothing of how it mixes."""
    moved = visits.any(axis=0).sum() >= min(visits.shape[1], 2)
    return moved & (visits.sum(axis=1) >= FEWEST_MIXING_TIMES * mixing_times)
