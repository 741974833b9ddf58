"""Minimise V(κ) = Σ w/κ over K by scaled projected gradient, and certify the minimum.

Weights span dozens of orders of magnitude and are often zero, so Euclidean steps stall. Here the
gradient of V plus a fading barrier, −Σ b log κ, is projected in the metric of its Hessian. A long
step moves the policy, whose occupancy is then recomputed: every iterate lies in K, tails too.

For any prices c ≥ 0 with total λ, Cauchy–Schwarz gives V* ≥ (Σ √(wc))² / λ, the certificate. If λ
is negative, no κ meets the limits.

Visits already made, `past`, turn V into Σ w/(past + κ), whose minimum is the best way to go on.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._backend import matmul
from .._base import ratio
from ._constraints import blended, room, with_floor
from ._pricing import overruns, reprice, responses
from ._problem import Point, Problem
from ._projection import Multipliers, flows_of, prices

_MOST_STEPS = 150
_MOST_HALVINGS = 16
_MOST_STALLS = 5
_MOST_UNCHECKED_STEPS = 5
# A Newton step that changes no cell by more than this share is sure to descend.
_TRUSTED_REACH = 0.3
# The gap does not see the policy in rare states, so it gets up to this many more steps to settle.
_MOST_REFINEMENTS = 12


class Progress(NamedTuple):
    point: Point
    multipliers: Multipliers
    prices: Float[Array, "A S"]
    peak_shares: Float[Array, " S"]
    strength: Float[Array, ""]
    barriers: Float[Array, "A S"]
    bound: Float[Array, ""]
    gap: Float[Array, ""]
    unsettled: Array
    steps: Int[Array, ""]
    stalls: Int[Array, ""]
    refinements: Int[Array, ""]


def minimise(
    problem: Problem, tolerance: Array, policy: Array | None = None, most_steps: int | None = None
) -> Progress:
    """Step from a policy until the relative duality gap is within the tolerance, or none helps.

    With a limit on its steps the solve is a rough one, and does not wait for the policy to settle.
    """
    most_refinements = _MOST_REFINEMENTS if most_steps is None else 0
    odds = _first_odds(problem) if policy is None else policy
    point = problem.evaluate(odds, problem.root_weights)
    problem = problem.without_transients(point.at_root)
    chains, excesses = problem.chains, problem.excesses
    flows = flows_of(problem.pattern, chains)
    eps = float(jnp.finfo(chains.dtype).eps)
    weighted = (problem.root_weights > 0).any(axis=0)

    def step(now: Progress) -> Progress:
        point, kappa = now.point, now.point.kappa
        mass = kappa.sum(axis=0)
        peak_shares = jnp.maximum(now.peak_shares, mass)
        strength = jnp.maximum(jnp.minimum(now.strength, now.gap / 50), tolerance / 100)
        terms = problem.terms(kappa)
        unit = terms.sum() / (len(kappa) * peak_shares.sum())
        barriers = strength * unit * peak_shares[None]
        # A barrier is a bias, so it is faint in the end, and wherever a cell's weight holds it up.
        faintest = tolerance / 100 * unit * jnp.where(weighted, mass, peak_shares)[None]
        held_up = (terms > 10 * barriers) & (problem.limits is None)
        barriers = jnp.where(held_up | (now.gap <= tolerance), faintest, barriers)
        pull, push, metric = problem.slopes(point, barriers)
        gradient = now.prices - blended(problem.floor, pull) - push
        residuals = jnp.concatenate([gradient[..., None], excesses], axis=2)
        balanced = jnp.zeros_like(residuals[0])
        left, changes = flows.project(point.at_root, point.basins, metric, residuals, balanced)
        repricing = now.multipliers.limits
        if problem.limits is not None:
            repricing = reprice(problem, kappa, repricing, responses(metric, left))
        mix = jnp.append(1, repricing)
        multipliers = now.multipliers.moved(point.at_root, matmul(changes, mix), repricing)
        cost = prices(problem.pattern, chains, excesses, multipliers)
        move = -metric.solve(matmul(left, mix))

        growth = with_floor(problem.floor, move) * (metric.mass[None] / problem.evidence(kappa))
        proofs = [cost]
        if problem.limits is None and most_steps is None and cost.dtype == jnp.float32:
            levelled = _levelled(multipliers, terms, point.visited[0])
            proofs.append(prices(problem.pattern, chains, excesses, levelled))
        bounds = (_lower_bound(problem, multipliers, c, pull * (1 - 2 * growth)) for c in proofs)
        bound = functools.reduce(jnp.fmax, bounds, now.bound)
        direction = move / point.policy
        # A step that stays in K to rounding needs no elimination. Rounding must not pile up.
        reach, moved = abs(direction).max(), kappa * (1 + direction)
        imbalance = flows.imbalance(moved)
        in_k = (abs(imbalance) <= 32 * eps * mass).all() & (now.steps < _MOST_UNCHECKED_STEPS)
        last = (reach < eps**0.25) & (_duality_gap(problem, kappa, bound) <= tolerance)
        trusted = last | (in_k & (reach < _TRUSTED_REACH))
        point, stalled = _search_line(
            problem, point, direction, barriers, multipliers.limits, trusted
        )
        gap = _duality_gap(problem, point.kappa, bound)
        # Newton's error is the square of its step, and the barrier adds a bias.
        error = abs(move) * jnp.minimum(abs(direction), 1)
        error += abs(metric.solve(push - faintest / kappa))
        overrun, _ = overruns(problem, point.kappa)
        return Progress(
            point,
            multipliers,
            cost,
            peak_shares,
            strength,
            barriers,
            bound,
            gap,
            unsettled=(point.visited & (error > tolerance / 4)).any() | (overrun > 0).any(),
            steps=now.steps + 1,
            stalls=now.stalls + jnp.int32(stalled),
            refinements=now.refinements + jnp.int32(now.gap <= tolerance),
        )

    def unfinished(now: Progress) -> Array:
        wanted = (now.gap > tolerance) | (now.unsettled & (now.refinements < most_refinements))
        able = (
            (now.steps < (most_steps or _MOST_STEPS))
            & (now.stalls < _MOST_STALLS)
            & (now.bound < jnp.inf)
        )
        return wanted & able

    # The first point is optimal if one price serves all cells.
    total, zeros = problem.root_weights.sum() ** 2, jnp.zeros_like(point.at_root)
    multipliers = Multipliers(total, zeros, jnp.zeros_like(excesses[0, 0]))
    flat = jnp.full_like(point.kappa, total)
    bound = _lower_bound(problem, multipliers, flat, flat)
    start = Progress(
        point,
        multipliers,
        flat,
        peak_shares=zeros,
        strength=jnp.full_like(total, 0.01),
        barriers=jnp.zeros_like(flat),
        bound=bound,
        gap=_duality_gap(problem, point.kappa, bound),
        unsettled=jnp.bool_(True),
        steps=jnp.int32(0),
        stalls=jnp.int32(0),
        refinements=jnp.int32(0),
    )
    return lax.while_loop(unfinished, step, start)


def _levelled(multipliers: Multipliers, terms: Float[Array, "A S"], visited: Array) -> Multipliers:
    """With v made level beyond the states that matter. Any v gives a true bound.

    In a long tail v is so great that float32 loses its differences, and with them the certificate.
    """
    matters = terms.sum(axis=0) > jnp.finfo(terms.dtype).eps / 1000 * terms.max()
    highest = jnp.where(matters, multipliers.flows, -jnp.inf).max()
    flows = jnp.where(visited, jnp.minimum(multipliers.flows, highest), highest)
    return multipliers._replace(flows=flows)


def _lower_bound(problem: Problem, multipliers: Multipliers, cost: Array, pull: Array) -> Array:
    """The certificate. With a floor, the true cells' prices are `pull`, cut down to fit `cost`."""
    shortfall = jnp.maximum(-cost.min(), 0)
    worth = cost = cost + shortfall
    if (floor := problem.floor) is not None:
        worth = jnp.fmin(jnp.maximum(pull, 0), cost / (floor + room(floor)))
        spent = blended(floor, worth)
        fit = jnp.where(spent > 0, cost / spent, jnp.inf).min(axis=0, keepdims=True)
        worth = jnp.where(worth > 0, worth * fit, 0)
    # A cell that has had enough already is worth less than its price.
    worth = jnp.fmin(worth, (problem.root_weights / problem.past) ** 2)
    budget = multipliers.total + shortfall + (worth * problem.past).sum()
    bound = (problem.root_weights * jnp.sqrt(worth)).sum() ** 2 / budget
    return bound if floor is None else jnp.where(budget < 0, jnp.inf, bound)


def _duality_gap(problem: Problem, kappa: Array, bound: Array) -> Array:
    """The share by which V is off its bound, or a limit is overrun."""
    gap = abs(1 - bound / problem.variance(kappa))
    overrun = ratio(*overruns(problem, kappa)).max(initial=4 * jnp.finfo(gap.dtype).eps)
    return jnp.maximum(gap, overrun)


def _first_odds(problem: Problem) -> Float[Array, "A S"]:
    """Aim at κ ∝ √w, the optimum if every κ were reachable."""
    target = problem.root_weights
    by_state = target.sum(axis=0, keepdims=True)
    return jnp.where(by_state > 0, target / by_state, 1) + 1e-3 / len(target)


def _search_line(
    problem: Problem,
    point: Point,
    direction: Array,
    barriers: Array,
    limit_prices: Array,
    trusted: Array,
) -> tuple[Point, Array]:
    """Halve the step until the Lagrangian does not rise. Also says whether that failed."""
    eps = float(jnp.finfo(direction.dtype).eps)
    charges = matmul(problem.excesses, limit_prices)
    variance = problem.variance(point.kappa)
    ceiling = variance + 16 * eps * (variance + (abs(charges) * point.kappa).sum())

    def attempt(carry: tuple[Point, Array, Array]) -> tuple[Point, Array, Array]:
        _, length, _ = carry
        change = length * direction
        # A long step towards zero is bent, to keep the probability positive.
        factor = jnp.where(change < -0.5, jnp.maximum(-0.25 / change, 0.05), 1 + change)
        trial = problem.evaluate(point.policy * factor, point.kappa, charges)
        relief = barriers * jnp.log(trial.kappa / point.kappa)
        relief -= charges * (trial.kappa - point.kappa)
        return trial, length / 2, ~(problem.variance(trial.kappa) - relief.sum() <= ceiling)

    def goes_on(carry: tuple[Point, Array, Array]) -> Array:
        return carry[2] & (carry[1] >= 2.0**-_MOST_HALVINGS)

    start = point.scaled(1 + direction), jnp.ones_like(ceiling), ~trusted
    trial, _, rose = lax.while_loop(goes_on, attempt, start)
    lost = jnp.isnan(trial.kappa).any()
    return jax.tree.map(lambda old, new: jnp.where(lost, old, new), point, trial), rose
