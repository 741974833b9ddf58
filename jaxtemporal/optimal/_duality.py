"""Lagrange multipliers, and the lower bound on V that they prove.

Take a multiplier λ for Σκ = 1, one v(x) for each state's flow balance, and μ ≥ 0 for each limit
Σ κe ≤ 0. They give each cell a price,

    c(a,x) = λ + Σ_y P(a,x,y) (v(x) − v(y)) + μ·e(a,x).

The flows of a feasible κ balance, so v drops out of Σ κc, which is at most λ. If c ≥ 0, then by
Cauchy–Schwarz (Σ √(wc))² ≤ (Σ w/κ)(Σ κc) ≤ V(κ) λ, and so

    V* ≥ (Σ √(wc))² / λ.

This holds for any multipliers, and is an equality at the optimum, where c = w/κ². If c ≥ 0 while
λ < 0, no κ is feasible.

The projection finds λ and v. The two μ, of the cap and the budget, are set by `reprice` to the
least under which the next Newton step would keep both limits.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._backend import cell_sums, matmul
from .._base import ratio
from ..markov import Model, Pattern
from ._constraints import blended, free_share
from ._control import optimal_control
from ._problem import Iterate, Problem, overruns

# Far from the optimum a Newton step is a poor guide, so a μ changes by at most this factor.
_MOST_GROWTH = 4


class Multipliers(NamedTuple):
    """λ for the total, v for the flows, and μ for the limits."""

    total: Float[Array, ""]
    flows: Float[Array, " S"]
    limits: Float[Array, " J"]

    def prices(self, pattern: Pattern, transitions: Array, excesses: Array) -> Float[Array, "A S"]:
        """c, from differences of v, which stay accurate where v itself is large."""
        rises = cell_sums(transitions * pattern.rises(self.flows)[None])
        return self.total - rises + matmul(excesses, self.limits)

    def moved(self, at_root: Array, by_state: Array, by_limit: Array) -> "Multipliers":
        """After a change. As `project` gives it, the root's entry of `by_state` is that of λ."""
        total = self.total + matmul(at_root, by_state)
        return Multipliers(total, self.flows + by_state * (1 - at_root), self.limits + by_limit)

    def clipped(self, terms: Float[Array, "A S"], visited: Array) -> "Multipliers":
        """With v capped at its highest value in the states whose terms of V are not negligible.

        Far out in a queue, v is so large that float32 loses its differences, which spoils the
        bound. Any v gives a valid bound, so this one is tried too.
        """
        matters = terms.sum(axis=0) > jnp.finfo(terms.dtype).eps / 1000 * terms.max()
        highest = jnp.where(matters, self.flows, -jnp.inf).max()
        return self._replace(flows=jnp.where(visited, jnp.minimum(self.flows, highest), highest))


def lower_bound(problem: Problem, multipliers: Multipliers, prices: Array, slopes: Array) -> Array:
    """The bound on V*, or infinity if the limits are infeasible. `slopes` estimates w/κ²."""
    # Raising λ raises all prices alike, until none is negative.
    shortfall = jnp.maximum(-prices.min(), 0)
    values = prices = prices + shortfall
    if (floor := problem.floor) is not None:
        # The prices are those of free draws. The true cells may have any values whose blends do not
        # exceed them, and the best are near w/κ².
        values = jnp.fmin(jnp.maximum(slopes, 0), prices / (floor + free_share(floor)))
        blends = blended(floor, values)
        fit = jnp.where(blends > 0, prices / blends, jnp.inf).min(axis=0, keepdims=True)
        values = jnp.where(values > 0, values * fit, 0)
    # With past visits, Σ (past + κ) c ≤ λ + Σ past · c, and a value above w/past² gains nothing.
    values = jnp.fmin(values, (problem.sqrt_weights / problem.past) ** 2)
    total = multipliers.total + shortfall + (values * problem.past).sum()
    bound = (problem.sqrt_weights * jnp.sqrt(values)).sum() ** 2 / total
    return bound if floor is None else jnp.where(total < 0, jnp.inf, bound)


def bound_in_family(
    problem: Problem, multipliers: Multipliers, prices: Array, u: Array, point: Iterate
) -> Array:
    """The same for a family: if no cell's gain is above its price, then Σ κ uᵀ I u ≤ λ.

    A large chain's prices mean nothing where it all but never goes. There this only guides the
    solver, and `bound_by_control` gives the proof.
    """
    assert problem.information is not None
    if problem.pattern.is_large:
        u = problem.information.weights(problem.sample(point.kappa))
    gains = problem.information.gains(u)
    shortfalls = blended(problem.floor, gains) - prices
    if problem.pattern.is_large:
        mass = point.kappa.sum(axis=0, keepdims=True)
        shortfalls = jnp.where(mass > jnp.finfo(mass.dtype).eps, shortfalls, -jnp.inf)
    total = multipliers.total + shortfalls.max() + (gains * problem.past).sum()
    bound = (problem.information.gradient * u).sum() ** 2 / total
    return bound if problem.floor is None else jnp.where(total < 0, jnp.inf, bound)


def bound_by_control(problem: Problem, multipliers: Multipliers, kappa: Array) -> Array:
    """The most that any design can make of Σ κ uᵀ I u is an average-reward control problem."""
    assert problem.information is not None
    u = problem.information.weights(problem.sample(kappa))
    gains = blended(problem.floor, problem.information.gains(u))
    rewards = gains - matmul(problem.excesses, multipliers.limits)
    most = optimal_control(Model(problem.chains, rewards, pattern=problem.pattern)).gain
    return (problem.information.gradient * u).sum() ** 2 / most


def duality_gap(problem: Problem, kappa: Array, bound: Array) -> Array:
    """The relative distance of V from its bound, or a limit's relative overrun if that is more."""
    gap = abs(1 - bound / problem.variance(kappa))
    overrun = ratio(*overruns(problem, kappa)).max(initial=4 * jnp.finfo(gap.dtype).eps)
    return jnp.maximum(gap, overrun)


def solve_pair(matrix: Float[Array, "2 2"], target: Array, active: Array) -> Float[Array, " 2"]:
    """Solve for the active entries, and leave the others zero.

    The diagonal is raised by a few roundings, so that two parallel limits share the multiplier.
    """
    own = jnp.diagonal(matrix) * (1 + 64 * jnp.finfo(matrix.dtype).eps)
    alone = jnp.where(active, ratio(target, own), 0)
    coupling = jnp.where(active, ratio(matrix[0, 1], own), 0)
    return (alone - coupling * alone[::-1]) / (1 - coupling.prod())


def reprice(problem: Problem, kappa: Array, current: Array, falls: Array) -> Float[Array, " 2"]:
    """The change d in the limits' multipliers, given the limits' rows of the `responses`.

    After the Newton step the limits' overruns would be o − Qd, where Q is their response to their
    own costs. Minimising ½ d·Qd − d·o over a box that keeps μ ≥ 0 gives complementary slackness.
    """
    overrun, size = overruns(problem, kappa)
    # Aiming just inside a limit keeps rounding from crossing it.
    overrun += jnp.finfo(size.dtype).eps * size - falls[:, 0]
    response, own = falls[:, 1:], jnp.diagonal(falls[:, 1:])
    scale = current + ratio(problem.variance(kappa), size) / _MOST_GROWTH
    lowest = jnp.maximum(-current, scale / _MOST_GROWTH - scale)
    highest = scale * _MOST_GROWTH - scale

    def best_beside(other: Array) -> Array:
        wanted = overrun - response[0, 1] * other
        return jnp.clip(jnp.where(own > 0, wanted / own, jnp.sign(wanted) * scale), lowest, highest)

    # The minimum is inside the box, or on one of its four sides.
    candidates = [jnp.clip(solve_pair(response, overrun, own > 0), lowest, highest)]
    for side in lowest, highest:
        beside = best_beside(side[::-1])
        candidates += [jnp.stack([side[0], beside[1]]), jnp.stack([beside[0], side[1]])]
    changes = jnp.stack(candidates)
    values = (changes * (matmul(changes, response) / 2 - overrun[None])).sum(axis=1)
    return changes[jnp.nanargmin(values)]
