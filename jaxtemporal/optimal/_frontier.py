"""The trade between what an experiment learns and what it costs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from .._backend import is_eager
from .._base import (
    Status,
    as_count,
    as_numbers,
    format_numbers,
    format_status,
    format_table,
    has_failed,
)
from ..markov import Model
from ._constraints import Constraints
from ._design import OptimalDesign, optimal_design, solve_design
from ._least_loss import check_budget, least_loss

_POINTS = 12
# The variance is infinite at the least loss, so the last point keeps this share of the way to it.
_LAST_POINT, _LAST_POINT_AT_WORST = 0.03, 0.9
_MOST_POINTS = 10_000


class Frontier(OptimalDesign):
    """Optimal designs along a first axis, one for each budget. One that failed is NaN."""

    def __repr__(self) -> str:
        if not is_eager(self) or self.variance.ndim != 1:
            return super().__repr__()
        treated = np.asarray(self.kappa)[:, 1:].sum(axis=(1, 2))
        columns = *np.asarray([self.lost_reward, self.variance]), treated, np.asarray(self.status)
        rows = [
            (*map(format_numbers, (lost, variance)), f"{share:.1%}", format_status(status))
            for lost, variance, share, status in zip(*columns, strict=True)
        ]
        table = format_table([("lost reward", "variance", "treated", "status"), *rows], 0)
        failures = set(self.status.tolist()) - {Status.OK}
        return "\n".join([table, *(Status(code).advice for code in sorted(failures))])


def frontier(
    model: Model, constraints: Constraints | None = None, *, budgets: Any = None
) -> Frontier:
    """The least variance for each budget on the reward lost a step.

    Args:
        model: the system.
        constraints: what no point may do.
        budgets: values of `max_lost_reward`. By default there are twelve, from the loss of the
            optimal design down to nearly the least that any design has.

    >>> from jaxtemporal import models
    >>> print(frontier(models.queue(10), budgets=[1.0, 0.1]).variance.round().tolist())
    [914.0, 2505.0]
    """
    constraints = Constraints() if constraints is None else constraints
    loosest = optimal_design(model, constraints)
    if budgets is not None:
        budgets = as_numbers(budgets, "budgets")
        if budgets.ndim != 1:
            raise ValueError(f"budgets must be a list of numbers, not of shape {budgets.shape}.")
        as_count(len(budgets), "The number of budgets", most=_MOST_POINTS)
        if is_eager(model, constraints, budgets):
            check_budget(model, _with_budget(constraints, np.min(budgets)))
        return _solve_each(model, constraints, jnp.asarray(budgets, loosest.variance.dtype))

    least, last = least_loss(model, constraints), _LAST_POINT
    room = loosest.lost_reward - least
    while True:
        shares = np.geomspace(1, last, _POINTS, dtype=least.dtype)
        budgets = jnp.where(room > 0, least + room * shares, jnp.inf).at[0].set(jnp.inf)
        curve = _solve_each(model, constraints, budgets)
        if not has_failed(curve.status) or last > _LAST_POINT_AT_WORST:
            return curve
        # Near the least loss float32 runs out of digits, so the points draw back from it.
        last = float(shares[max(int(np.argmax(curve.status != 0)) - 1, 0)])


def _solve_each(model: Model, constraints: Constraints, budgets: Array) -> Frontier:
    def solve(budget: Any) -> OptimalDesign:
        return solve_design(model, _with_budget(constraints, budget), None)

    budgets = jnp.minimum(budgets, constraints.max_lost_reward)
    if not is_eager(model, constraints, budgets):
        return Frontier(*jax.tree.leaves(lax.map(solve, budgets)))
    # One at a time, they reuse the program that has just been compiled.
    points = [jax.tree.leaves(solve(budget)) for budget in budgets.tolist()]
    return Frontier(*(jax.device_put(np.stack(field)) for field in zip(*points, strict=True)))


def _with_budget(constraints: Constraints, budget: Array | float) -> Constraints:
    return Constraints(
        max_treated=constraints.max_treated,
        min_probability=constraints.min_probability,
        max_lost_reward=budget,
    )
