"""Designs that draw the arm afresh at every step."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy.typing as npt
from jaxtyping import Array, ArrayLike, Float

from .._backend import is_eager
from .._base import Domain, as_numbers
from ..markov import System, check_distributions
from ..optimal import as_policy
from ._contract import Design, for_each_arm

_BY_ARM = "A coin with a probability for each arm."


class Bernoulli(Design):
    """Draw the arm afresh at every step, whatever the state.

    Args:
        probability: the probability of treatment, which the arms other than 0 share evenly, or one
            probability for each arm. By default all arms are equally likely.

    Examples:
        >>> from jaxtemporal import models
        >>> Bernoulli(0.25).init(models.two_state(), 1000).tolist()
        [[0.75, 0.75], [0.25, 0.25]]
    """

    probability: Float[Array, "*arms"] | None

    def __init__(self, probability: npt.ArrayLike | None = None) -> None:
        self.probability = None if probability is None else _as_probability(probability)

    def __check_init__(self) -> None:
        # A probability for each arm has the leaves of a stack of coins. Only the tree's structure
        # can tell them apart, and a new field would change saved sweeps' fingerprints. Equinox also
        # keeps an instance's own docstring in the structure.
        if getattr(self.probability, "ndim", 0):
            object.__setattr__(self, "__doc__", _BY_ARM)

    @property
    def stack_shape(self) -> tuple[int, ...] | None:
        """The leading axes that `jax.vmap` has added, or None if there is no array to show them."""
        if self.probability is None:
            return None
        shape = jnp.shape(self.probability)
        return shape[:-1] if self.__doc__ == _BY_ARM else shape

    def init(self, model: System, steps: ArrayLike) -> Float[Array, "A S"]:
        arms = model.num_arms
        by_arm = jnp.full(arms, 1 / arms) if self.probability is None else self.probability
        return jnp.broadcast_to(for_each_arm(by_arm, arms)[:, None], (arms, model.num_states))

    def tunable_fields(self) -> Mapping[str, Domain]:
        return {"probability": Domain.PROBABILITIES}


class Markov(Design):
    """Draw the arm at every step, with probabilities that depend on the state.

    Args:
        probabilities: shape (A, S), with columns that sum to 1.

    Examples:
        >>> from jaxtemporal import exact_error, models, optimal_design
        >>> model = models.queue(10)
        >>> best = Markov(optimal_design(model).probabilities)
        >>> print(f"{1e5 * exact_error(model, best, steps=1e5).variance:.0f}")
        914
    """

    probabilities: Float[Array, "A S"]

    def __init__(self, probabilities: npt.ArrayLike) -> None:
        self.probabilities = as_policy(probabilities)

    def init(self, model: System, steps: ArrayLike) -> Float[Array, "A S"]:
        return self.probabilities

    def tunable_fields(self) -> Mapping[str, Domain]:
        return {"probabilities": Domain.PROBABILITIES}


def _as_probability(given: npt.ArrayLike) -> Float[Array, "*arms"]:
    probability = as_numbers(given, "probability")
    if probability.ndim > 1 or probability.size == 0:
        raise ValueError("probability must be a number, or a list with one for each arm.")
    if is_eager(probability) and probability.ndim:
        check_distributions(probability, lambda _: "the arms")
    elif is_eager(probability) and not 0 <= probability <= 1:
        raise ValueError(f"probability must be from 0 to 1, not {probability}.")
    return jnp.asarray(probability, float)
