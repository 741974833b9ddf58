"""The large-n error of a plain average under a Markov design, which needs no power of a chain."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._backend import add_up, cell_sums, matmul
from .._base import Status, first_failure, ratio, require
from ..markov import Model, against_control, arm_transitions, by_edge, solve
from ..optimal import mixed_chain


def limit_of_average(
    model: Model, policy: Float[Array, "A S"], effect: Array
) -> tuple[Array, Array, Array]:
    """Each effect's bias, n times its variance, and a status."""
    transitions, rewards = arm_transitions(model), by_edge(model, model.rewards)
    chain = solve(model.pattern, mixed_chain(transitions, policy))
    kappa = policy * chain.stationary[None]
    shares = kappa.sum(axis=1)

    def arm_means(values: Array) -> Float[Array, " A"]:
        return ratio((kappa * cell_sums(transitions * values)).sum(axis=1), shares)

    # Measured twice, so that an offset costs no digits.
    rewards -= arm_means(rewards)[0]
    means = arm_means(rewards)

    def variance(contrast: Float[Array, " A"]) -> Array:
        """The estimate's linear part is a sum of scaled rewards, so the chain's CLT gives it."""
        scales = ratio(contrast, shares)[:, None, None]
        terms = scales * (rewards - means[:, None, None])
        earned = add_up(policy * cell_sums(transitions * terms))
        potential = chain.potential(earned - matmul(chain.stationary, earned))
        surprises = terms + model.pattern.rises(potential)[None]
        squares = surprises**2 + scales**2 * by_edge(model, model.reward_variance)
        return (kappa * cell_sums(transitions * squares)).sum()

    arms = jnp.eye(len(policy), dtype=policy.dtype)
    variances = lax.map(variance, arms[1:] - arms[:1]).reshape(effect.shape)
    status = first_failure(chain.status, require((shares > 0).all(), Status.NOT_IDENTIFIED))
    return against_control(means - means[0]) - effect, variances, status
