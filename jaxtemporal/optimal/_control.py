"""The policy that earns the most in the long run, by policy iteration.

It solves g(x) + α = max_a [r(a,x) + P(a) g(x)]. The policy's occupancy then solves the dual, the
linear program max Σ κr over K.

A policy that mixes arms can have several recurrent classes, though no arm has. A first pass
therefore lets every step restart at random with a small chance, which finds the best class; the
second pass, with no restarts, is exact.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._backend import cell_sums, jit_solver, matmul
from .._base import Printable, Status, first_failure, nan_on_failure, raise_on_failure, require
from ..markov import Model, Pattern, arm_transitions, by_edge, check_model, solve
from ._variance import mixed_chain

# Differences within this many roundings are ties.
_ROUNDINGS = 8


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
    """

    gain: Float[Array, ""]
    probabilities: Float[Array, "A S"]
    occupancy: Float[Array, "A S"]
    potential: Float[Array, " S"]
    steps: Int[Array, ""]
    status: Int[Array, ""]


class _Iterate(NamedTuple):
    arms: Int[Array, " S"]
    stationary: Float[Array, " S"]
    potential: Float[Array, " S"]
    gap: Float[Array, ""]
    changed: Array
    steps: Int[Array, ""]


def optimal_control(model: Model) -> OptimalControl:
    """Maximise the long-run mean reward over all ways of choosing an arm from the state.

    The gain, occupancy and potential have the derivatives of the best policy, held fixed.

    >>> from jaxtemporal import models
    >>> print(f"{9 * optimal_control(models.two_state()).gain:.3f}")
    35.000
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
    best = _search(*lax.stop_gradient((model.pattern, transitions, rewards)))

    policy = jax.nn.one_hot(best.arms, model.num_arms, dtype=rewards.dtype, axis=0)
    stationary, gain, potential = _evaluate(
        model.pattern, transitions, rewards, policy, best.stationary.argmax()
    )
    stranded = _stranded(potential)
    potential = jnp.where(stranded, 0, potential)
    gain = lowest + unit * gain
    potential = gain + unit * (potential - matmul(stationary, potential))
    status = first_failure(
        require(jnp.isfinite(rewards).all(), Status.INVALID_INPUT),
        require(best.gap <= (1e-8 if rewards.dtype == jnp.float64 else 1e-4), Status.IMPRECISE),
    )
    values = gain, policy, policy * stationary[None], jnp.where(stranded, -jnp.inf, potential)
    return OptimalControl(*nan_on_failure(status, values), best.steps, status)


def _search(pattern: Pattern, transitions: Array, rewards: Array) -> _Iterate:
    eps, states = float(jnp.finfo(rewards.dtype).eps), rewards.shape[1]
    anywhere = jnp.full(states, 1 / states, rewards.dtype)

    def settle(start: _Iterate, restart: Array) -> tuple[_Iterate, None]:
        restarting, chains = pattern.restarting(transitions, restart, anywhere)
        end = lax.while_loop(
            lambda now: now.changed & (now.steps < start.steps + 2 * states + 50),
            lambda now: _improve(restarting, chains, rewards, now),
            start,
        )
        # The state of most potential leads to the best class; the next pass starts from it.
        richest = jax.nn.one_hot(end.potential.argmax(), states, dtype=rewards.dtype)
        stationary = jnp.where(restart > 0, richest, end.stationary)
        return end._replace(stationary=stationary, changed=jnp.bool_(True)), None

    greedy, zeros = rewards.argmax(axis=0).astype(jnp.int32), jnp.zeros_like(rewards[0])
    start = _Iterate(greedy, zeros, zeros, zeros[0], jnp.bool_(True), jnp.int32(0))
    return lax.scan(settle, start, jnp.array([eps**0.6, 0], rewards.dtype))[0]


def _improve(pattern: Pattern, transitions: Array, rewards: Array, now: _Iterate) -> _Iterate:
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
    rounding = _ROUNDINGS * jnp.finfo(size.dtype).eps * size
    certain = jnp.where(advantage > rounding, advantage, 0)
    switch = certain.max(axis=0) > 0
    arms = jnp.where(switch, certain.argmax(axis=0).astype(jnp.int32), now.arms)
    # No policy gains more than the greatest advantage that rounding could be hiding.
    gap = jnp.where(_stranded(potential)[None], 0, advantage + rounding).max()
    return _Iterate(arms, stationary, potential, gap, switch.any(), now.steps + 1)


def _evaluate(
    pattern: Pattern, transitions: Array, rewards: Array, policy: Array, guess: Array
) -> tuple[Array, ...]:
    """The stationary law, gain and potential of the class that `guess` leads to.

    Another class's potential is huge, with the sign of the difference in gain. A slight handicap
    makes a tie count against it, so that improvement leads away from it.
    """
    chain = solve(pattern, mixed_chain(transitions, policy), guess)
    earned = (policy * rewards).sum(axis=0)
    gain = matmul(chain.stationary, earned)
    handicap = jnp.where(
        _stranded(chain.times_to_root()), _ROUNDINGS * jnp.finfo(gain.dtype).eps, 0
    )
    return chain.stationary, gain, chain.potential(earned - gain - handicap)


def _stranded(values: Array) -> Array:
    """Where a sum over visits was ended only by the elimination's leak."""
    return abs(values) > float(jnp.finfo(values.dtype).max) ** 0.4
