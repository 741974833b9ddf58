"""The trade between what an experiment learns and what it costs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from .._arrays import as_count, as_numbers
from .._display import format_numbers, format_status, format_table
from .._status import is_eager
from ..markov._model import Model
from ._constraints import Constraints
from ._design import OptimalDesign, optimal_design, solve_design
from ._least_loss import check_budget, least_loss

_POINTS = 12
# The variance is infinite at the least loss, so the last point keeps this share of the way to it.
_LAST_POINT = 0.03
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
        return format_table([("lost reward", "variance", "treated", "status"), *rows], 0)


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
    if budgets is None:
        least = least_loss(model, constraints)
        shares = np.geomspace(1, _LAST_POINT, _POINTS, dtype=least.dtype)
        room = loosest.lost_reward - least
        budgets = jnp.where(room > 0, least + room * shares, jnp.inf).at[0].set(jnp.inf)
    else:
        budgets = as_numbers(budgets, "budgets")
        if budgets.ndim != 1:
            raise ValueError(f"budgets must be a list of numbers, not of shape {budgets.shape}.")
        as_count(len(budgets), "The number of budgets", most=_MOST_POINTS)
        if is_eager(model, constraints, budgets):
            check_budget(model, _with_budget(constraints, np.min(budgets)))
    budgets = jnp.asarray(budgets, loosest.variance.dtype)
    budgets = jnp.minimum(budgets, constraints.max_lost_reward)
    if is_eager(model, constraints, budgets):
        # One at a time, they reuse the program that has just been compiled.
        points = [
            solve_design(model, _with_budget(constraints, each), None) for each in budgets.tolist()
        ]
        designs = jax.tree.map(lambda *leaves: jnp.asarray(np.stack(leaves)), *points)
    else:
        designs = lax.map(
            lambda each: solve_design(model, _with_budget(constraints, each)), budgets
        )
    return Frontier(*jax.tree.leaves(designs))


def _with_budget(constraints: Constraints, budget: Array | float) -> Constraints:
    return Constraints(
        max_treated=constraints.max_treated,
        min_probability=constraints.min_probability,
        max_lost_reward=budget,
    )
