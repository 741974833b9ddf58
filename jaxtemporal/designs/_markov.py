"""A coin whose bias depends on the state."""

from typing import Any

from jaxtyping import Array, ArrayLike, Float

from ..markov import System
from ..optimal import as_policy
from ._contract import Design


class Markov(Design):
    """Draw the arm at every step, with chances that depend on the state.

    Args:
        probabilities: shape (A, S), with columns that sum to 1.
    """

    probabilities: Float[Array, "A S"]

    def __init__(self, probabilities: Any) -> None:
        self.probabilities = as_policy(probabilities)

    def init(self, model: System, steps: ArrayLike) -> Float[Array, "A S"]:
        return self.probabilities
