"""Minimise V(κ) = Σ w/κ over K by scaled projected gradient, and certify the minimum.

Weights span dozens of orders of magnitude and are often zero, so Euclidean steps stall. Here the
gradient of V plus a fading barrier, −Σ b log κ, is projected in the metric of its diagonal Hessian.
The step moves the policy, whose occupancy is then recomputed: every iterate lies in K, tails too.

For any prices c ≥ 0 with total λ, Cauchy–Schwarz gives V* ≥ (Σ √(wc))² / λ. That is the certificate.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..markov._excursions import excursions
from ._projection import Multipliers, net_outflows, prices, project
from ._variance import mixed_chain

_MOST_STEPS = 200
_MOST_HALVINGS = 20


class Point(NamedTuple):
    policy: Float[Array, "A S"]
    kappa: Float[Array, "A S"]
    at_root: Float[Array, " S"]
    variance: Float[Array, ""]
    status: Int[Array, ""]


class Progress(NamedTuple):
    point: Point
    multipliers: Multipliers
    prices: Float[Array, "A S"]
    peak_shares: Float[Array, " S"]
    barrier: Float[Array, ""]
    gap: Float[Array, ""]
    steps: Int[Array, ""]


def minimise(transitions: Array, root_weights: Float[Array, "A S"], tolerance: Array) -> Progress:
    """Step until the relative duality gap is within the tolerance. Takes √w, at most 1."""
    limits = jnp.finfo(transitions.dtype)
    outflows = net_outflows(transitions)

    def evaluate(unnormalised: Array, guess: Array) -> Point:
        policy = unnormalised / unnormalised.sum(axis=0, keepdims=True)
        chain = excursions(mixed_chain(transitions, policy), guess.argmax())
        kappa = jnp.maximum(policy * chain.stationary[None], limits.tiny**0.75)
        variance = (root_weights * (root_weights / kappa)).sum()
        return Point(policy, kappa, chain.at_root, variance, chain.status)

    def duality_gap(point: Point, total: Array, prices: Array) -> Array:
        shortfall = jnp.maximum(-prices.min(), 0)
        bound = (root_weights * jnp.sqrt(prices + shortfall)).sum() ** 2 / (total + shortfall)
        return jnp.maximum(1 - bound / point.variance, 0)

    def search_line(point: Point, direction: Array, barriers: Array) -> Point:
        def attempt(carry: tuple[Point, Array]) -> tuple[Point, Array]:
            change = direction * jnp.exp2(-carry[1])
            # A long step towards zero is bent, to keep the probability positive.
            factor = jnp.where(change < -0.5, jnp.maximum(-0.25 / change, 0.05), 1 + change)
            return evaluate(point.policy * factor, point.kappa.sum(axis=0)), carry[1] + 1

        def is_worse(carry: tuple[Point, Array]) -> Array:
            trial, halvings = carry
            relief = (barriers * jnp.log(trial.kappa / point.kappa)).sum()
            no_rise = trial.variance - relief <= point.variance * (1 + 16 * limits.eps)
            return (halvings == 0) | (~no_rise & (halvings < _MOST_HALVINGS))

        return lax.while_loop(is_worse, attempt, (point, jnp.zeros_like(point.variance)))[0]

    def step(now: Progress) -> Progress:
        point, kappa = now.point, now.point.kappa
        peak_shares = jnp.maximum(now.peak_shares, kappa.sum(axis=0))
        barrier = jnp.maximum(jnp.minimum(now.barrier, now.gap / 50), tolerance / 100)
        barriers = barrier * point.variance / (len(kappa) * peak_shares.sum()) * peak_shares[None]
        pull, push = (root_weights / kappa) ** 2, barriers / kappa
        curvature = 2 * pull + push
        scale = jnp.sqrt(kappa) / jnp.sqrt(curvature)
        left, change = project(outflows, point.at_root, scale, now.prices - pull - push)
        multipliers = Multipliers(*map(jnp.add, now.multipliers, change))
        new_prices = prices(transitions, multipliers)
        point = search_line(point, -left / curvature, barriers)
        gap = duality_gap(point, multipliers.total, new_prices)
        return Progress(point, multipliers, new_prices, peak_shares, barrier, gap, now.steps + 1)

    # Were every κ reachable, the optimum would be κ ∝ √w, with one price for all cells.
    by_state = root_weights.sum(axis=0)
    shares = jnp.where(by_state[None] > 0, root_weights / by_state[None], 1)
    point = evaluate(shares + 1e-3 / len(shares), by_state)
    total = root_weights.sum() ** 2
    flat_prices = jnp.full_like(root_weights, total)
    start = Progress(
        point,
        Multipliers(total, jnp.zeros_like(by_state)),
        flat_prices,
        peak_shares=jnp.zeros_like(by_state),
        barrier=jnp.full_like(total, 0.01),
        gap=duality_gap(point, total, flat_prices),
        steps=jnp.int32(0),
    )
    return lax.while_loop(lambda now: (now.gap > tolerance) & (now.steps < _MOST_STEPS), step, start)
