"""What an experiment may not do, and the same as linear inequalities on its occupancy κ."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from .._backend import add_up, cell_sums, is_eager
from .._base import Status, as_scalar, first_failure, require
from ..markov import Model, PoissonSolution, arm_transitions, by_state

CAP, BUDGET = range(2)


class Constraints(eqx.Module):
    """Limits on a design, in the long run. Give any of them.

    Args:
        max_treated: the greatest share of steps on arms other than 0.
        min_probability: the least chance of each arm, in every state.
        max_lost_reward: the most reward to lose a step, against running the best arm alone.
    """

    max_treated: Any
    min_probability: Any
    max_lost_reward: Any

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


def _as_limit(value: Any, name: str) -> Any:
    as_scalar(value, name)
    return float(value) if is_eager(value) else value


class Limits(NamedTuple):
    """Each cell's chance is at least `floor`, and Σ κ · costs ≤ bounds, for the cap and budget."""

    floor: Float[Array, "A S"]
    costs: Float[Array, "A S 2"]
    bounds: Float[Array, " 2"]


def as_limits(
    constraints: Constraints, losses: Float[Array, "A S"], exploring: Array | None = None
) -> Limits:
    """`exploring` has chances to add to the floor, up to half of the room under the cap."""
    cap, floor, budget = _numbers(constraints, losses)
    treated, treatments = jnp.ones_like(losses).at[0].set(0), len(losses) - 1
    floors = jnp.full_like(losses, floor)
    if exploring is not None:
        spare = jnp.where(cap < 1, jnp.maximum(cap / treatments - floor, 0) / 2, 1)
        floors += room(floors) * jnp.where(treated > 0, jnp.minimum(exploring, spare), exploring)
    costs = jnp.stack([treated, losses], axis=-1)
    return Limits(floors, costs, jnp.stack([jnp.where(cap < 1, cap, jnp.inf), budget]))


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
    rounding = abs(losses) <= 8 * jnp.finfo(losses.dtype).eps * size
    return losses - lax.stop_gradient(jnp.where(rounding, losses, 0))


def room(floor: Float[Array, "A S"]) -> Float[Array, "1 S"]:
    """The share of each state's draws that the floor leaves free."""
    left = 1 - floor.sum(axis=0, keepdims=True)
    return jnp.where(left > 0, left, 0)


def with_floor(floor: Array | None, free: Float[Array, "A S"]) -> Float[Array, "A S"]:
    """The true chances or occupancy, given those of the free draws."""
    return free if floor is None else floor * free.sum(axis=0, keepdims=True) + room(floor) * free


def blended(floor: Array | None, values: Float[Array, "A S ..."]) -> Float[Array, "A S ..."]:
    """The mean of a cell's values when its arm is chosen, but the floor may overrule the choice."""
    if floor is None:
        return values
    floor = floor.reshape(floor.shape + (1,) * (values.ndim - 2))
    return add_up(floor * values)[None] + room(floor) * values


def constraint_status(constraints: Constraints, like: Float[Array, "A S"]) -> Array:
    """The faults that show without a solve, as `check_constraints` names them."""
    cap, floor, budget = _numbers(constraints, like)
    valid = (cap > 0) & (cap <= 1) & (floor >= 0) & (budget > -jnp.inf)
    fits = _fits(len(like), floor, 1) & _fits(len(like) - 1, floor, cap)
    return first_failure(require(valid, Status.INVALID_INPUT), require(fits, Status.INFEASIBLE))


def check_constraints(constraints: Any, arms: int | None = None) -> None:
    """Name a floor that so many arms cannot have."""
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


def _fits(arms: int, floor: Any, share: Any) -> Any:
    return arms * floor <= share * (1 + 2e-7)


def _numbers(constraints: Constraints, like: Array) -> list[Array]:
    fields = constraints.max_treated, constraints.min_probability, constraints.max_lost_reward
    return [jnp.asarray(field, like.dtype) for field in fields]
