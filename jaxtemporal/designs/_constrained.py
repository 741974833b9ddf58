"""Keep constraints in a finite run, which must also explore."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._base import no_derivative
from ..markov import Model
from ..optimal import (
    BUDGET,
    CAP,
    Constraints,
    Limits,
    OptimalDesign,
    Problem,
    as_limits,
    minimise,
    overruns,
    solve_design,
    with_floor,
)

# On a known model, exploration is halved until it adds at most this factor to the variance.
_DEAREST_EXPLORATION = 1.25
_MOST_HALVINGS = 10
# On a fit, it may spend this share of the budget, but never shrinks below this share of itself.
_EXPLORING_BUDGET, _LEAST_EXPLORATION = 0.25, 0.02
# An overrun is to be made up in this fraction of the run so far, by at most this share of the room.
_CATCH_UP, _DEEPEST_CUT = 0.25, 0.75
_MOST_STEPS, _GAP = 24, 2e-3


def explore_within(
    model: Model, best: OptimalDesign, constraints: Constraints, floor: Array
) -> Float[Array, "A S"]:
    """Solve again with the exploration as a floor, so that the constraints pay for it."""
    model, best, constraints, floor = no_derivative(
        (model, best, constraints, floor), "An Oracle with constraints", "Use optimal_design."
    )

    def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        halvings = carry[0]
        found = solve_design(model, constraints, None, floor / 2**halvings)
        affordable = found.variance <= _DEAREST_EXPLORATION * best.variance
        policy = jnp.where(affordable, found.probabilities, best.probabilities)
        return halvings + 1, policy, ~affordable & (halvings < _MOST_HALVINGS)

    start = jnp.zeros_like(best.variance), best.probabilities, best.status == 0
    return lax.while_loop(lambda carry: carry[2], attempt, start)[1]


def replan(
    problem: Problem,
    constraints: Constraints,
    losses: Float[Array, "A S"],
    exploring: Float[Array, "A S"],
    policy: Float[Array, "A S"],
    shares: Float[Array, "A S"],
) -> Float[Array, "A S"]:
    """The next policy, from the last, for a run that has spent these shares of its steps."""
    cost = (exploring * shares.sum(axis=0)[None] * jnp.maximum(losses, 0)).sum()
    affordable = jnp.fmin(_EXPLORING_BUDGET * constraints.max_lost_reward / cost, 1)
    limits = as_limits(constraints, losses, exploring * jnp.maximum(affordable, _LEAST_EXPLORATION))

    def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """If the two cannot both be kept, try again without the budget."""
        bounds = carry[0]
        stretch = problem._replace(limits=limits._replace(bounds=bounds))
        end = minimise(stretch, jnp.asarray(_GAP, bounds.dtype), policy, _MOST_STEPS)
        overrun, size = overruns(stretch, end.point.kappa)
        again = (overrun[CAP] > _GAP * size[CAP]) & (bounds[BUDGET] < jnp.inf)
        return bounds.at[BUDGET].set(jnp.inf), with_floor(limits.floor, end.point.policy), again

    start = _tightened(limits, shares), policy, jnp.bool_(True)
    return lax.while_loop(lambda carry: carry[2], attempt, start)[1]


def _tightened(limits: Limits, shares: Array) -> Float[Array, " 2"]:
    """The bounds, less what the run has to make up."""
    floor, costs, bounds = limits
    spent = (shares[..., None] * costs).sum(axis=(0, 1))
    forced = (floor * costs[..., CAP]).sum(axis=0).max()
    room = abs(bounds).at[CAP].add(-forced)
    cut = jnp.minimum((spent - bounds) / _CATCH_UP, _DEEPEST_CUT * room)
    return bounds - jnp.where(spent > bounds, cut, 0)
