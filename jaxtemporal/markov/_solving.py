"""Solve a chain by the method that suits its pattern."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jaxtyping import Array, Float

from .._backend import on_cpu
from ._chain import Chain
from ._dense import invert
from ._pattern import Pattern, Sparse
from .sparse import factor, for_chains, iterate


def solve(pattern: Pattern, transitions: Float[Array, "S D *lanes"], guess: Any = None) -> Chain:
    """A good guess at the chain's most visited state saves a second elimination."""
    if not (isinstance(pattern, Sparse) and pattern.is_large):
        return invert(pattern.as_matrix(transitions), 0 if guess is None else guess)
    if (method := for_chains(pattern.graph)) is None:
        return iterate(pattern, transitions)
    return factor(method, pattern, transitions, guess)


def each_chain(pattern: Pattern, function: Callable[..., Any], *batches: Any) -> Any:
    """`vmap`, except that a CPU takes large sparse chains in turn, to hold one factor at a time."""
    if pattern.is_large and on_cpu():
        return lax.map(lambda each: function(*each), batches)
    return jax.vmap(function)(*batches)
