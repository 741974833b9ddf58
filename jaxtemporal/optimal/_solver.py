"""Minimise V(κ) = Σ w/κ over K by scaled projected gradient, and certify the minimum.

Weights span dozens of orders of magnitude and are often zero, so Euclidean steps stall. Here the
gradient of V plus a fading barrier, −Σ b log κ, is projected in the metric of its diagonal Hessian.
The step moves the policy, whose occupancy is then recomputed: every iterate lies in K, tails too.

For any prices c ≥ 0 with total λ, Cauchy–Schwarz gives V* ≥ (Σ √(wc))² / λ, the certificate.

Visits already made, `past`, turn V into Σ w/(past + κ), whose minimum is the best way to go on.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..markov._excursions import excursions
from ._projection import Multipliers, net_outflows, prices, project
from ._variance import least_occupancy, mixed_chain

_MOST_STEPS = 150
_MOST_HALVINGS = 16
_MOST_STALLS = 5


class Problem(NamedTuple):
    """Weights enter as √w, at most 1, which keeps twice the range that w would."""

    transitions: Float[Array, "A S S"]
    stationary: Float[Array, "A S"]
    root_weights: Float[Array, "A S"]
    past: Float[Array, "A S"] | float = 0.0


class Point(NamedTuple):
    policy: Float[Array, "A S"]
    kappa: Float[Array, "A S"]
    at_root: Float[Array, " S"]
    visits_to_modes: Float[Array, "S A"]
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
    stalls: Int[Array, ""]


def minimise(
    problem: Problem, tolerance: Array, policy: Array | None = None, most_steps: int = _MOST_STEPS
) -> Progress:
    """Step from a policy until the relative duality gap is within the tolerance, or none helps."""
    odds = _first_odds(problem) if policy is None else policy
    point = _evaluate(problem, odds, problem.root_weights)
    problem = _shortcut_transients(problem, point)
    outflows = net_outflows(problem.transitions)

    def step(now: Progress) -> Progress:
        point, kappa = now.point, now.point.kappa
        peak_shares = jnp.maximum(now.peak_shares, kappa.sum(axis=0))
        barrier = jnp.maximum(jnp.minimum(now.barrier, now.gap / 50), tolerance / 100)
        barriers = barrier * point.variance / (len(kappa) * peak_shares.sum()) * peak_shares[None]
        evidence = problem.past + kappa
        pull, push = (problem.root_weights / evidence) ** 2, barriers / kappa
        curvature = 2 * pull * (kappa / evidence) + push
        scale = jnp.sqrt(kappa) / jnp.sqrt(curvature)
        basins = _basins(point)
        left, change = project(outflows, point.at_root, basins, scale, now.prices - pull - push)
        multipliers = Multipliers(*map(jnp.add, now.multipliers, change))
        cost = prices(problem.transitions, multipliers)
        # The new prices may already certify the old point.
        needed = _duality_gap(problem, point, multipliers.total, cost) > tolerance
        point, stalled = _search_line(problem, point, -left / curvature, barriers, needed)
        stalls = now.stalls + stalled.astype(jnp.int32)
        gap = _duality_gap(problem, point, multipliers.total, cost)
        return Progress(point, multipliers, cost, peak_shares, barrier, gap, now.steps + 1, stalls)

    def unfinished(now: Progress) -> Array:
        return (now.gap > tolerance) & (now.steps < most_steps) & (now.stalls < _MOST_STALLS)

    # The first point is optimal if one price serves all cells.
    total, zeros = problem.root_weights.sum() ** 2, jnp.zeros_like(point.at_root)
    flat = jnp.full_like(point.kappa, total)
    start = Progress(
        point,
        Multipliers(total, zeros),
        flat,
        peak_shares=zeros,
        barrier=jnp.full_like(total, 0.01),
        gap=_duality_gap(problem, point, total, flat),
        steps=jnp.int32(0),
        stalls=jnp.int32(0),
    )
    return lax.while_loop(unfinished, step, start)


def _evaluate(problem: Problem, odds: Float[Array, "A S"], shares: Array) -> Point:
    """The point of the policy with these odds. `shares` is a rough guess at its occupancy."""
    policy = odds / odds.sum(axis=0, keepdims=True)
    chain = excursions(mixed_chain(problem.transitions, policy), shares.sum(axis=0).argmax())
    kappa = jnp.maximum(policy * chain.stationary[None], least_occupancy(policy))
    variance = (problem.root_weights * (problem.root_weights / (problem.past + kappa))).sum()
    visits = chain.visits[:, problem.stationary.argmax(axis=1)]
    return Point(policy, kappa, chain.at_root, visits, variance, chain.status)


def _basins(point: Point) -> Float[Array, "S A"]:
    """For each arm, the states that more likely reach its busiest state than the root."""
    visits = point.visits_to_modes
    inside = visits > visits.max(axis=0, keepdims=True) / 2
    return (inside & (jnp.cumsum(inside, axis=1) == 1)).astype(visits.dtype)


def _duality_gap(problem: Problem, point: Point, total: Array, cost: Array) -> Array:
    shortfall = jnp.maximum(-cost.min(), 0)
    # A cell that has had enough already is worth less than its price.
    worth = jnp.fmin(cost + shortfall, (problem.root_weights / problem.past) ** 2)
    budget = total + shortfall + (worth * problem.past).sum()
    bound = (problem.root_weights * jnp.sqrt(worth)).sum() ** 2 / budget
    return jnp.maximum(1 - bound / point.variance, 4 * float(jnp.finfo(cost.dtype).eps))


def _first_odds(problem: Problem) -> Float[Array, "A S"]:
    """Aim at κ ∝ √w, the optimum if every κ were reachable."""
    target = problem.root_weights
    by_state = target.sum(axis=0, keepdims=True)
    return jnp.where(by_state > 0, target / by_state, 1) + 1e-3 / len(target)


def _search_line(
    problem: Problem, point: Point, direction: Array, barriers: Array, needed: Array
) -> tuple[Point, Array]:
    """Halve the step until V plus the barrier does not rise. Also says whether that failed."""
    ceiling = point.variance * (1 + 16 * float(jnp.finfo(direction.dtype).eps))

    def attempt(carry: tuple[Point, Array, Array]) -> tuple[Point, Array, Array]:
        _, length, _ = carry
        change = length * direction
        # A long step towards zero is bent, to keep the probability positive.
        factor = jnp.where(change < -0.5, jnp.maximum(-0.25 / change, 0.05), 1 + change)
        trial = _evaluate(problem, point.policy * factor, point.kappa)
        relief = (barriers * jnp.log(trial.kappa / point.kappa)).sum()
        return trial, length / 2, ~(trial.variance - relief <= ceiling)

    def goes_on(carry: tuple[Point, Array, Array]) -> Array:
        return carry[2] & (carry[1] >= 2.0**-_MOST_HALVINGS)

    start = point, jnp.ones_like(ceiling), needed
    trial, _, rose = lax.while_loop(goes_on, attempt, start)
    return trial, rose


def _shortcut_transients(problem: Problem, point: Point) -> Problem:
    """Send the states that every design leaves for good straight to the root.

    They hold no occupancy, so K is unchanged, but their prices no longer depend on each other.
    """
    possible = (problem.transitions > 0).any(axis=0)

    def spread(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        reached = carry[0]
        wider = reached | (reached[:, None] & possible).any(axis=0)
        return wider, (wider != reached).any()

    known = (problem.stationary > 0).any(axis=0)
    recurrent, _ = lax.while_loop(lambda carry: carry[1], spread, (known, ~known.all()))
    shortcut = jnp.where(recurrent[None, :, None], problem.transitions, point.at_root[None, None])
    return problem._replace(transitions=shortcut)
