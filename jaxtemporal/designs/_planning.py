"""What designs that plan, before the run or during it, have in common."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from ..markov import Model, System
from ._contract import Design

FIRST_REFIT = 256


class Planner(Design):
    """A design that only makes a plan, which is the design that runs."""

    def init(self, model: System, steps: ArrayLike) -> Float[Array, "A S"]:
        return self.plan(model, steps).init(model, steps)


def known_model(given: Model | None, simulated: System) -> Model:
    """The model to plan on."""
    known = simulated if given is None else given
    if not isinstance(known, Model):
        raise TypeError(
            "This design plans on a model, which a simulator is not. Give it a pilot's fit, or use "
            "Online or OnlineRegenerative, which need none."
        )
    if (known.num_arms, known.num_states) != (simulated.num_arms, simulated.num_states):
        raise ValueError(
            f"The design plans on {known.num_arms} arms and {known.num_states} states, but the "
            f"simulated model has {simulated.num_arms} and {simulated.num_states}. For a fit, pass "
            "num_states and num_arms to Tally.from_path."
        )
    return known


def exploring(visits: Array, strength: ArrayLike, chances: Float[Array, " A"]) -> Array:
    """In a state with so many visits, give a share strength / √visits of the draws to `chances`."""
    share = jnp.where(strength == 0, 0, jnp.minimum(strength / jnp.sqrt(visits), 1))
    return chances[:, None] * share[None]


def next_refit(step: Array, growth: ArrayLike) -> Array:
    """The step by which the run has grown by this factor."""
    grown = step.astype(jnp.float32) * jnp.float32(growth)
    return jnp.clip(grown, FIRST_REFIT, 2.1e9).astype(jnp.int32)
