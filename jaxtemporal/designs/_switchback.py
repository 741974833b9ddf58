"""One arm for a whole window of steps."""

from typing import Any, Literal

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .._base import as_count
from ..markov import System
from ._bernoulli import Bernoulli
from ._contract import DRAW, HOLD, Design


class Switchback(Design):
    """Hold each arm for a window of steps.

    Args:
        window: the number of steps in a window.
        order: "random" draws each window's arm; "alternating" takes the arms in turn, from arm 0.
        probability: the chances of a random window, as `Bernoulli` takes them.
    """

    window: Any
    order: str = eqx.field(static=True)
    coin: Bernoulli

    def __init__(
        self,
        window: ArrayLike,
        order: Literal["random", "alternating"] = "random",
        probability: Any = None,
    ) -> None:
        if order not in ("random", "alternating"):
            raise ValueError(f'order must be "random" or "alternating", not {order!r}.')
        if order == "alternating" and probability is not None:
            raise ValueError("Alternating windows are not drawn, so they take no probability.")
        self.window = as_count(window, "window")
        self.order = order
        self.coin = Bernoulli(probability)

    @property
    def probability(self) -> Any:
        return self.coin.probability

    def init(self, model: System, steps: ArrayLike) -> Float[Array, "A S"]:
        # A traced window cannot raise; NaN gives its runs a status instead.
        return jnp.where(self.window >= 1, self.coin.init(model, steps), jnp.nan)

    def decide(self, step: Array, state: Array) -> Array:
        index, age = jnp.divmod(step, jnp.asarray(self.window, step.dtype))
        return jnp.where(age > 0, HOLD, DRAW if self.order == "random" else index)
