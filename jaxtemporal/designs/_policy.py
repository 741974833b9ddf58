"""Any network from features to probabilities, as a design."""

from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from .._base import Domain, as_count
from ._contract import FeatureDesign, Schedule


class Policy(FeatureDesign):
    """Draw each window's arm with probabilities that a network gives for the state's features.

    `tune` moves the network's floats, and the window if there is one.

    Args:
        network: an Equinox module or a function. It takes the vector of features, and returns the
            probability of treatment, or one for each arm. A stock `eqx.nn.MLP`, `Linear` or
            `Sequential` that ends in a linear layer returns their log-odds instead.
        window: the steps for which each arm is held. By default one is drawn at every step.

    Examples:
        >>> from jaxtemporal import models
        >>> network = eqx.nn.MLP(1, 2, width_size=8, depth=1, key=jax.random.key(0))
        >>> Policy(network, window=20).init(models.queue(10), 1000).shape
        (2, 10)
        >>> Policy(lambda length: 1 / (2 + length[0])).init(models.queue(3), 1000)[1, ::2].tolist()
        [0.5, 0.25]
    """

    weights: PyTree
    window: int | Array | None
    # The rest of the network, such as its activations, which JAX cannot trace.
    layout: Any = eqx.field(static=True)
    gives_log_odds: bool = eqx.field(static=True)

    def __init__(self, network: Callable[[Array], Any], window: ArrayLike | None = None) -> None:
        if not callable(network):
            raise TypeError(f"network must be a function of the features, not {network!r}.")
        self.weights, self.layout = eqx.partition(
            network, lambda leaf: eqx.is_array(leaf) or isinstance(leaf, float)
        )
        self.window = None if window is None else as_count(window, "window")
        self.gives_log_odds = _ends_linearly(network)

    @property
    def network(self) -> Callable[[Array], Any]:
        """The network, with this design's weights."""
        return eqx.combine(self.weights, self.layout)

    def arm_probabilities(self, features: Float[Array, " F"]) -> Array:
        network = self.network
        inputs = getattr(network, "in_size", getattr(network, "in_features", len(features)))
        if len(features) != (1 if inputs == "scalar" else inputs):
            raise ValueError(f"The network takes {inputs} features, but there are {len(features)}.")
        output = jnp.asarray(network(features[0] if inputs == "scalar" else features))
        output = output.reshape(()) if output.size == 1 else output
        if not self.gives_log_odds:
            return output
        return jax.nn.softmax(output) if output.ndim else jax.nn.sigmoid(output)

    def as_schedule(self) -> Schedule:
        return Schedule(self.window)

    def tunable_fields(self) -> Mapping[str, Domain]:
        return {"window": Domain.POSITIVE_INTEGER}


def _ends_linearly(network: object) -> bool:
    if isinstance(network, eqx.nn.Sequential):
        return _ends_linearly(network.layers[-1])
    if isinstance(network, eqx.nn.MLP):
        return not jax.make_jaxpr(network.final_activation)(jnp.zeros(1)).eqns
    return isinstance(network, eqx.nn.Linear)
