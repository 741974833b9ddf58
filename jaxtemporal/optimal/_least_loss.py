"""The least reward that a design must lose, given its cap and floor: a linear program over K.

With a price on treatment, the cap drops out and optimal control solves it. The chord between a
policy over the cap and one under it gives the next price to try, until no policy lies below it.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._backend import jit_solver, matmul
from ..markov import Model, arm_transitions, solve_arms
from ._constraints import BUDGET, CAP, Constraints, as_limits, blended, lost_rewards
from ._control import optimal_control

_MOST_CHORDS = 32


@jit_solver
def least_loss(model: Model, constraints: Constraints) -> Float[Array, ""]:
    floor, costs, bounds = as_limits(constraints, lost_rewards(model, *solve_arms(model)))
    chains, costs, cap = blended(floor, arm_transitions(model)), blended(floor, costs), bounds[CAP]

    def cheapest(prices: Array) -> Float[Array, " 2"]:
        control = optimal_control(Model(chains, -matmul(costs, prices), pattern=model.pattern))
        return (control.occupancy[..., None] * costs).sum(axis=(0, 1))

    def narrow(carry: tuple) -> tuple:
        under, over, chords, _ = carry
        prices = jnp.stack([under[BUDGET] - over[BUDGET], over[CAP] - under[CAP]])
        found = cheapest(prices)
        lower = (prices * (under - found)).sum() > 1e-6 * prices.prod()
        fits = found[CAP] <= cap
        under, over = jnp.where(lower & fits, found, under), jnp.where(lower & ~fits, found, over)
        return under, over, chords + 1, lower & (chords < _MOST_CHORDS)

    under, over = jax.vmap(cheapest)(jnp.eye(2, dtype=costs.dtype))
    binds = (over[CAP] > cap) & (over[CAP] > under[CAP])
    under, over, *_ = lax.while_loop(lambda carry: carry[3], narrow, (under, over, 0, binds))
    share = jnp.where(binds, (cap - under[CAP]) / (over[CAP] - under[CAP]), 1)
    return under[BUDGET] + share * (over[BUDGET] - under[BUDGET])


def check_budget(model: Model, constraints: Constraints) -> None:
    """Name a budget that cannot be kept, and the least that could."""
    cap, floor = constraints.max_treated, constraints.min_probability
    budget = constraints.max_lost_reward
    if budget < jnp.inf and budget <= (least := least_loss(model, constraints)):
        others = [f"max_treated={cap:g}"] * int(cap < 1)
        others += [f"min_probability={floor:g}"] * int(floor > 0)
        beside = f" with {' and '.join(others)}" if others else ""
        raise ValueError(
            f"max_lost_reward={budget:g} is infeasible{beside}: a design that tests every arm "
            f"loses more than {least + 0:.6g} a step against the best arm."
        )
