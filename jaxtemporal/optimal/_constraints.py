"""What an experiment may not do: its constraints, as users give them and for the solver.

With κ the occupancy, the three constraints are linear:

    the cap      Σ κ(a,x) over a > 0  ≤  max_treated
    the budget   Σ κ(a,x) loss(a,x)   ≤  max_lost_reward
    the floor    κ(a,x)               ≥  min_probability · Σ_b κ(b,x)

The cap and the budget get Lagrange multipliers. The floor is built into the variables: each step
makes a free draw of an arm, which the floor overrules now and then.
"""

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from .._backend import add_up, cell_sums, is_eager
from .._base import Status, as_scalar, first_failure, require
from ..markov import Model, PoissonSolution, arm_transitions, by_state

# Places on the last axis of costs and bounds.
CAP, BUDGET = range(2)
# Two sums of rewards that differ by no more than this many roundings are taken as equal.
TIE_ROUNDINGS = 8


class Constraints(eqx.Module):
    """Long-run limits on a design, for `optimal_design`, `frontier`, `Oracle` and `Online`.

    Give any of them. Each is linear in the occupancy κ, so the optimal design stays a convex
    problem, and is differentiable in all three.

    Args:
        max_treated: the cap: the greatest share of steps on arms other than 0.
        min_probability: the floor: the least probability of each arm, in every state.
        max_lost_reward: the budget: the most reward to lose a step, against the best arm alone.

    Raises:
        ValueError: if a value is out of range. Whether they can all be met is checked on use.

    Examples:
        >>> import jaxtemporal as jt
        >>> design = jt.optimal_design(jt.models.queue(10), jt.Constraints(max_treated=0.2))
        >>> print(f"{design.kappa[1].sum():.3f}")
        0.200
    """

    max_treated: float | Array
    min_probability: float | Array
    max_lost_reward: float | Array
    is_data: ClassVar[bool] = True

    def __init__(
        self,
        *,
        max_treated: ArrayLike = 1.0,
        min_probability: ArrayLike = 0.0,
        max_lost_reward: ArrayLike = float("inf"),
    ) -> None:
        self.max_treated = _as_limit(max_treated, "max_treated")
        self.min_probability = _as_limit(min_probability, "min_probability")
        self.max_lost_reward = _as_limit(max_lost_reward, "max_lost_reward")
        if is_eager(max_treated) and not 0 < self.max_treated <= 1:
            raise ValueError(f"max_treated must be above 0 and at most 1, not {max_treated}.")
        if is_eager(min_probability) and not 0 <= self.min_probability <= 0.5:
            raise ValueError(f"min_probability must be from 0 to 0.5, not {min_probability}.")
        if is_eager(max_lost_reward) and not self.max_lost_reward > -float("inf"):
            raise ValueError(f"max_lost_reward must be a number, not {max_lost_reward}.")


def _as_limit(value: ArrayLike, name: str) -> float | Array:
    number = as_scalar(value, name)
    return float(number) if is_eager(number) else number


class LinearConstraints(NamedTuple):
    """`Constraints` as arrays for one model.

    Attributes:
        floor: the least probability of each arm in each state.
        costs: what a step in each cell costs the cap and the budget.
        bounds: the most that Σ κ · costs may be, which is infinite where there is no limit.
    """

    floor: Float[Array, "A S"]
    costs: Float[Array, "A S 2"]
    bounds: Float[Array, " 2"]


def as_limits(
    constraints: Constraints, losses: Float[Array, "A S"], exploring: Array | None = None
) -> LinearConstraints:
    """`losses` are the `lost_rewards`. `exploring` has probabilities to add to the floor.

    Exploration may use up to half of what the floor leaves of the cap.
    """
    cap, floor, budget = _numbers(constraints, losses)
    treated, treatments = jnp.ones_like(losses).at[0].set(0), len(losses) - 1
    floors = jnp.full_like(losses, floor)
    if exploring is not None:
        spare = jnp.where(cap < 1, jnp.maximum(cap / treatments - floor, 0) / 2, 1)
        floors += free_share(floors) * jnp.where(
            treated > 0, jnp.minimum(exploring, spare), exploring
        )
    costs = jnp.stack([treated, losses], axis=-1)
    return LinearConstraints(floors, costs, jnp.stack([jnp.where(cap < 1, cap, jnp.inf), budget]))


def lost_rewards(model: Model, arms: PoissonSolution, effect: Array) -> Float[Array, "A S"]:
    """What a step in each cell loses against the best arm, its later consequences included.

    Under any κ in K these average to the best arm's gain less Σ κr. Unlike that difference, they
    are exactly zero for the best arm, so a small budget keeps its digits.
    """
    best = jnp.append(0, effect).argmax()
    transitions = arm_transitions(model)
    rewards = by_state(transitions, model.rewards - model.rewards[best].ravel()[0])
    rises = model.pattern.rises(arms.potential[best])
    later = cell_sums((transitions[best][None] - transitions) * rises[None])
    losses = rewards[best][None] - rewards + later
    # Where the arms agree, rounding must not pass for a gain that a budget of zero could spend.
    size = abs(rewards) + cell_sums(transitions * abs(rises)[None])
    rounding = abs(losses) <= TIE_ROUNDINGS * jnp.finfo(losses.dtype).eps * size
    return losses - lax.stop_gradient(jnp.where(rounding, losses, 0))


def free_share(floor: Float[Array, "A S"]) -> Float[Array, "1 S"]:
    """The share of each state's draws that the floor leaves free."""
    left = 1 - floor.sum(axis=0, keepdims=True)
    return jnp.where(left > 0, left, 0)


def with_floor(floor: Array | None, free: Float[Array, "A S"]) -> Float[Array, "A S"]:
    """The true policy or occupancy, given that of the free draws."""
    return (
        free
        if floor is None
        else floor * free.sum(axis=0, keepdims=True) + free_share(floor) * free
    )


def blended(floor: Array | None, values: Float[Array, "A S ..."]) -> Float[Array, "A S ..."]:
    """The mean value after each free draw, which the floor may overrule."""
    if floor is None:
        return values
    floor = floor.reshape(floor.shape + (1,) * (values.ndim - 2))
    return add_up(floor * values)[None] + free_share(floor) * values


def constraint_status(constraints: Constraints, like: Float[Array, "A S"]) -> Array:
    """The faults that show without a solve, as `check_constraints` names them."""
    cap, floor, budget = _numbers(constraints, like)
    valid = (cap > 0) & (cap <= 1) & (floor >= 0) & (budget > -jnp.inf)
    fits = _fits(len(like), floor, 1) & _fits(len(like) - 1, floor, cap)
    return first_failure(require(valid, Status.INVALID_INPUT), require(fits, Status.INFEASIBLE))


def check_constraints(constraints: object, arms: int | None = None) -> None:
    """Refuse anything but `Constraints` or None, and a floor that so many arms cannot have."""
    if not isinstance(constraints, Constraints | None):
        raise TypeError(f"constraints must be jaxtemporal.Constraints, not {constraints!r}.")
    if constraints is None or arms is None or not is_eager(constraints):
        return
    cap, floor = constraints.max_treated, constraints.min_probability
    if not _fits(arms, floor, 1):
        raise ValueError(
            f"min_probability={floor:g} is infeasible: {arms} arms cannot each have that chance."
        )
    if not _fits(arms - 1, floor, cap):
        raise ValueError(
            f"max_treated={cap:g} is infeasible: min_probability={floor:g} already puts "
            f"{(arms - 1) * floor:g} of the steps on treatment."
        )


def _fits(arms: int, floor: float | Array, share: float | Array) -> bool | Array:
    """Whether these arms' floors fit within the share, to float32's rounding."""
    return arms * floor <= share * (1 + 2e-7)


def _numbers(constraints: Constraints, like: Array) -> list[Array]:
    fields = constraints.max_treated, constraints.min_probability, constraints.max_lost_reward
    return [jnp.asarray(field, like.dtype) for field in fields]
