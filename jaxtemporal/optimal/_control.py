"""Average-reward control: the policy that earns the most, and the least that a design must lose.

Policy iteration solves the optimality equation g(x) + α = max_a [r(a,x) + P(a) g(x)]. The policy's
occupancy then solves its dual, the linear program max Σ κr over K.

A policy that mixes arms can have several recurrent classes, though no arm has. A first pass
therefore lets every step restart at random with a small probability, which finds the best class.
The second pass, with no restarts, is exact.

The least lost reward under a cap is the same linear program with one more inequality. Given a
multiplier for the cap, it is a control problem. Plot each policy's loss against its treated share:
the slope of the chord between a policy over the cap and one under it is the next multiplier to try,
until no policy lies below the chord.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._backend import cell_sums, jit_solver, matmul
from .._base import Printable, Status, first_failure, nan_on_failure, raise_on_failure, require
from ..markov import (
    Model,
    Pattern,
    arm_transitions,
    by_edge,
    check_model,
    kinked,
    solve,
    solve_arms,
)
from ._constraints import BUDGET, CAP, TIE_ROUNDINGS, Constraints, as_limits, blended, lost_rewards
from ._variance import mixed_chain

# Each chord finds a new vertex of a convex polygon, nearer the cap, so a few are enough.
_MOST_CHORDS = 32


class OptimalControl(Printable):
    """The best way to run the system for its rewards, rather than to learn about it.

    Attributes:
        gain: the greatest long-run mean reward.
        probabilities: 1 for the best arm in each state, and 0 for the others.
        occupancy: the long-run share of steps that run each arm in each state.
        potential: the g of the optimality equation, with mean `gain` under the occupancy. It is
            −∞ in states from which no policy earns that much.
        steps: the number of policies evaluated.
        status: see `Status`.

    Examples:
        >>> import jaxtemporal as jt
        >>> jt.optimal_control(jt.models.two_state()).probabilities.tolist()
        [[0.0, 1.0], [1.0, 0.0]]
    """

    gain: Float[Array, ""]
    probabilities: Float[Array, "A S"]
    occupancy: Float[Array, "A S"]
    potential: Float[Array, " S"]
    steps: Int[Array, ""]
    status: Int[Array, ""]


class _Policy(NamedTuple):
    """The next arms to try, and the evaluation of the policy before them."""

    arms: Int[Array, " S"]
    stationary: Float[Array, " S"]
    potential: Float[Array, " S"]
    ties: Bool[Array, "A S"]
    gap: Float[Array, ""]
    changed: Array
    steps: Int[Array, ""]


def optimal_control(model: Model) -> OptimalControl:
    """Maximise the long-run mean reward over all ways of choosing an arm from the state.

    It solves the average-reward optimality equation by policy iteration:

        g(x) + α = max_a [r(a,x) + Σ_y P(a,x,y) g(y)].

    The gain α is certified to 1e-8 of the rewards' range, or 1e-4 in float32. The gain, occupancy
    and potential have the derivatives of the best policy, held fixed. They have none in a
    direction that opens a closed move of an arm that ties for best.

    Args:
        model: the system.

    Returns:
        An `OptimalControl`.

    Raises:
        SolveError: if the gain cannot be certified. Under a transform, the status says so.

    Examples:
        >>> import jaxtemporal as jt
        >>> print(f"{jt.optimal_control(jt.models.two_state()).gain:.3f}")
        3.889
    """
    check_model(model)
    control = _optimal_control(model)
    raise_on_failure(control.status, "The optimal control")
    return control


@jit_solver
def _optimal_control(model: Model) -> OptimalControl:
    transitions = arm_transitions(model)
    # Rewards run from 0 to 1, so that neither an offset nor a unit costs digits.
    paid = by_edge(model, model.rewards)
    lowest = lax.stop_gradient(jnp.where(transitions > 0, paid, jnp.inf).min())
    rewards = cell_sums(transitions * (paid - lowest))
    unit = lax.stop_gradient(jnp.where(rewards.any(), rewards.max(), 1))
    rewards /= unit
    best = _policy_iteration(*lax.stop_gradient((model.pattern, transitions, rewards)))

    policy = jax.nn.one_hot(best.arms, model.num_arms, dtype=rewards.dtype, axis=0)
    stationary, gain, potential = _evaluate(
        model.pattern, transitions, rewards, policy, best.stationary.argmax()
    )
    cut_off = _is_cut_off(potential)
    potential = jnp.where(cut_off, 0, potential)
    # Where arms tie, a move that opens can change which is best.
    contested = (best.ties.sum(axis=0) > 1) & (stationary > 0)
    edges = (transitions == 0) & (best.ties & contested[None])[..., None]
    gain = lowest + unit * gain
    potential = gain + unit * (potential - matmul(stationary, potential))
    status = first_failure(
        require(jnp.isfinite(rewards).all(), Status.INVALID_INPUT),
        require(best.gap <= (1e-8 if rewards.dtype == jnp.float64 else 1e-4), Status.IMPRECISE),
    )
    values = gain, policy, policy * stationary[None], jnp.where(cut_off, -jnp.inf, potential)
    values = kinked(values, transitions, edges)
    return OptimalControl(*nan_on_failure(status, values), best.steps, status)


def _policy_iteration(pattern: Pattern, transitions: Array, rewards: Array) -> _Policy:
    eps, states = float(jnp.finfo(rewards.dtype).eps), rewards.shape[1]
    anywhere = jnp.full(states, 1 / states, rewards.dtype)

    def settle(start: _Policy, restart: Array) -> tuple[_Policy, None]:
        restarting, chains = pattern.restarting(transitions, restart, anywhere)
        end = lax.while_loop(
            lambda now: now.changed & (now.steps < start.steps + 2 * states + 50),
            lambda now: _improve(restarting, chains, rewards, now),
            start,
        )
        # The state of highest potential leads to the best class, so it is the next pass's root.
        richest = jax.nn.one_hot(end.potential.argmax(), states, dtype=rewards.dtype)
        stationary = jnp.where(restart > 0, richest, end.stationary)
        return end._replace(stationary=stationary, changed=jnp.bool_(True)), None

    greedy, zeros = rewards.argmax(axis=0).astype(jnp.int32), jnp.zeros_like(rewards[0])
    start = _Policy(greedy, zeros, zeros, rewards < 0, zeros[0], jnp.bool_(True), jnp.int32(0))
    return lax.scan(settle, start, jnp.array([eps**0.6, 0], rewards.dtype))[0]


def _improve(pattern: Pattern, transitions: Array, rewards: Array, now: _Policy) -> _Policy:
    """Evaluate a policy, and switch arm wherever another is better beyond rounding."""
    policy = jax.nn.one_hot(now.arms, len(rewards), dtype=rewards.dtype, axis=0)
    stationary, _, potential = _evaluate(
        pattern, transitions, rewards, policy, now.stationary.argmax()
    )
    rises = transitions * pattern.rises(potential)[None]
    values = rewards + cell_sums(rises)
    advantage = values - (policy * values).sum(axis=0, keepdims=True)

    differs = abs(transitions - mixed_chain(transitions, policy)[None])
    size = 1 + cell_sums(differs * (pattern.ahead(abs(potential)) + abs(potential)[:, None])[None])
    rounding = TIE_ROUNDINGS * jnp.finfo(size.dtype).eps * size
    certain = jnp.where(advantage > rounding, advantage, 0)
    switch = certain.max(axis=0) > 0
    arms = jnp.where(switch, certain.argmax(axis=0).astype(jnp.int32), now.arms)
    # No policy gains more than the greatest advantage that rounding could be hiding.
    gap = jnp.where(_is_cut_off(potential)[None], 0, advantage + rounding).max()
    ties = abs(advantage) <= rounding
    return _Policy(arms, stationary, potential, ties, gap, switch.any(), now.steps + 1)


def _evaluate(
    pattern: Pattern, transitions: Array, rewards: Array, policy: Array, guess: Array
) -> tuple[Array, ...]:
    """The stationary law, gain and potential of the class that `guess` leads to.

    In any other class the potential is huge, with the sign of its advantage in gain. Its rewards
    are lowered by a few roundings, so that a class that only ties is left.
    """
    chain = solve(pattern, mixed_chain(transitions, policy), guess)
    earned = (policy * rewards).sum(axis=0)
    gain = matmul(chain.stationary, earned)
    handicap = jnp.where(
        _is_cut_off(chain.times_to_root()), TIE_ROUNDINGS * jnp.finfo(gain.dtype).eps, 0
    )
    return chain.stationary, gain, chain.potential(earned - gain - handicap)


def _is_cut_off(values: Array) -> Array:
    """The states that never reach the root: only the leak keeps their sums over visits finite."""
    return abs(values) > float(jnp.finfo(values.dtype).max) ** 0.4


@jit_solver
def least_loss(model: Model, constraints: Constraints) -> Float[Array, ""]:
    """The least reward that any design loses a step, given the cap and the floor."""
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
