"""Walker's alias method, packed so that a draw takes one random word and one look-up.

A distribution over K = 2^b outcomes becomes K columns of equal chance. A word's low b bits pick the
column, and its other bits are compared with the column's threshold, to keep the column's own
outcome or take its alias. The threshold fills the entry's high bits and the alias its low ones.

Tables are built in whole units of 2⁻³², so an outcome of probability zero is never drawn.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, UInt32

# From here up, about 1e-12, a probability is worth one unit at least.
_SMALLEST_KEPT = 2.0**-40


def alias_table(probabilities: Float[Array, " K"]) -> UInt32[Array, " K"]:
    """The packed table of one distribution."""
    size = len(probabilities)
    bits = size.bit_length() - 1
    capacity = np.uint32(2**32 // size)
    columns = jnp.arange(size, dtype=jnp.uint32)

    # The likeliest outcome takes up the rounding. If it is certain, its 2³² units wrap to zero.
    likeliest = columns == probabilities.argmax().astype(jnp.uint32)
    units = jnp.round(jnp.where(likeliest, 0, probabilities) * 2.0**32).astype(jnp.uint32)
    units = jnp.maximum(units, (~likeliest & (probabilities >= _SMALLEST_KEPT)).astype(jnp.uint32))
    units = jnp.where(likeliest, -units.sum(dtype=jnp.uint32), units)
    heavy = (units > capacity) | (likeliest & (units == 0))

    # Heavy outcomes fill the light columns in order. Each overshoots on its last column, and the
    # next heavy outcome makes that up, so running totals give every alias without a loop.
    deficit = jnp.where(heavy, 0, capacity - units)
    deficits = lax.cumsum(deficit)
    surpluses = lax.cumsum(jnp.where(heavy, units - capacity, 0))
    alias = jnp.searchsorted(surpluses, jnp.where(heavy, surpluses, deficits - deficit), "right")
    overshoot = deficits[jnp.searchsorted(deficits, surpluses)] - surpluses
    threshold = jnp.where(heavy, capacity - overshoot, units)
    return jnp.where(threshold == capacity, columns, threshold << bits | alias.astype(jnp.uint32))


def draw(
    entry: UInt32[Array, "..."], word: UInt32[Array, "..."], size: int
) -> UInt32[Array, "..."]:
    """The outcome of a word, given the entry in its column, `word & (size - 1)`."""
    return jnp.where(word | (size - 1) < entry, word, entry) & (size - 1)
