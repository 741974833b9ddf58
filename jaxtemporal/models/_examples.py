"""Small examples with known answers, each of which shows one thing about designs or estimators."""

import functools

import jax.numpy as jnp
import numpy.typing as npt
from jaxtyping import Array, ArrayLike

from .._backend import jit_loop
from .._base import as_numbers, as_scalar, check_shape, float_dtype
from ..markov import Model
from ._parts import count_states, per_arm

# In Hu and Wager's example, the number of values of H and of M.
_LEVELS, _PACES = 21, 3


def two_state(
    switch: npt.ArrayLike = ((0.5, 0.8), (1.0, 0.1)),
    rewards: npt.ArrayLike = ((5.0, -1.0), (10.0, 2.0)),
) -> Model:
    """The two-state example of the pymdptoolbox library, on which an average is badly biased.

    By default the effect is 5/143, but under a fair coin the difference in means tends to 15/4.

    Args:
        switch: the probability of moving to the other state, by arm and state.
        rewards: the reward, by arm and state.

    Returns:
        The `Model`.

    Examples:
        >>> import jaxtemporal as jt
        >>> print(f"{143 * jt.treatment_effect(jt.models.two_state()):.2f}")
        5.00
    """
    probabilities = jnp.asarray(as_numbers(switch, "switch"), float_dtype(switch))
    check_shape(probabilities, [(None, 2)], "switch must have shape (arms, 2)")
    stays = jnp.eye(2, dtype=bool)[None]
    return Model(jnp.where(stays, 1 - probabilities[..., None], probabilities[..., None]), rewards)


def ring(states: int = 10, success: npt.ArrayLike = (0.3, 0.6)) -> Model:
    """A ring on which arm 0 steps forwards and arm 1 backwards, and only state 0 pays.

    Each arm can take the system straight back to state 0 after the other has left it, so a good
    design is far better than running each arm alone. The effect is (q[1] − q[0]) / states.

    Args:
        states: the length of the ring.
        success: q, for both arms. The reward in state 0 has mean q and variance q(1 − q).

    Returns:
        The `Model`.

    Examples:
        >>> import jaxtemporal as jt
        >>> print(f"{jt.treatment_effect(jt.models.ring(10)):.3f}")
        0.030
    """
    q = per_arm(success, "success")
    if len(q) != 2:
        raise ValueError(f"The ring has two arms, but success has {len(q)} values.")
    return Model(*_build_ring(count_states(states, "states", 2), q))


def shortcut_ring(states: int = 10, q: ArrayLike = 0.5) -> Model:
    """A `ring` whose only noise is a random shortcut past state 1. States 0, 1 and 2 pay 1.

    The arms mirror each other, so the effect is zero.

    Args:
        states: the length of the ring.
        q: the probability that an arm visits state 1 as it passes, rather than jumping over it.

    Returns:
        The `Model`.

    Examples:
        >>> import jaxtemporal as jt
        >>> jt.models.shortcut_ring(10, q=0.25).transitions[0, 0, :3].tolist()
        [0.0, 0.25, 0.75]
    """
    probability = jnp.asarray(as_scalar(q, "q"), float_dtype(q))
    return Model(*_build_shortcut_ring(count_states(states, "states", 3), probability))


def _both_ways(states: int, like: Array) -> Array:
    forwards = jnp.roll(jnp.eye(states, dtype=like.dtype), 1, axis=1)
    return jnp.stack([forwards, forwards.T])


@functools.partial(jit_loop, static_argnums=0)
def _build_ring(states: int, success: Array) -> tuple[Array, Array, Array]:
    rewards = success * jnp.eye(1, states, dtype=success.dtype)
    return _both_ways(states, success), rewards, rewards * (1 - rewards)


@functools.partial(jit_loop, static_argnums=0)
def _build_shortcut_ring(states: int, q: Array) -> tuple[Array, Array]:
    transitions = _both_ways(states, q)
    for arm, before, after in (0, 0, 2), (1, 2, 0):
        transitions = transitions.at[arm, before, 1].set(q).at[arm, before, after].set(1 - q)
    return transitions, jnp.zeros((2, states), q.dtype).at[:, :3].set(1)


def hu_wager(
    up: npt.ArrayLike = (0.3, 0.7),
    multiplier: npt.ArrayLike = (1.0, 1.5),
    redraw: ArrayLike = 0.5,
    reward_variance: ArrayLike = 9.0,
) -> Model:
    """A level H in 0..20 that moves up or down by a pace M in 1..3.

    Args:
        up: the probability that H moves up, for each arm. Moves stop at 0 and 20.
        multiplier: the mean reward is this times H after the move, for each arm.
        redraw: the probability that M is then redrawn uniformly.
        reward_variance: the variance of the noise on each reward.

    Returns:
        A `Model` of 63 states, numbered 3H + M − 1.

    References:
        Hu and Wager, "Switchback Experiments under Geometric Mixing".

    Examples:
        >>> import jaxtemporal as jt
        >>> print(f"{jt.treatment_effect(jt.models.hu_wager()):.2f}")
        25.66
    """
    ups, factors = per_arm(up, "up"), per_arm(multiplier, "multiplier")
    if len(ups) != len(factors):
        raise ValueError(f"up has {len(ups)} arms, but multiplier has {len(factors)}.")
    moves, rewards = _build_hu_wager(ups, factors.astype(ups.dtype), as_scalar(redraw, "redraw"))
    return Model(moves, rewards, reward_variance)


@jit_loop
def _build_hu_wager(up: Array, multiplier: Array, redraw: Array) -> tuple[Array, Array]:
    level, pace = jnp.divmod(jnp.arange(_LEVELS * _PACES), _PACES)
    next_pace = redraw / _PACES + (1 - redraw) * (pace[:, None] == pace[None]).astype(up.dtype)

    def move(sign: int) -> Array:
        next_level = jnp.clip(level + sign * (pace + 1), 0, _LEVELS - 1)
        return jnp.where(next_level[:, None] == level[None], next_pace, 0)[None]

    transitions = up[..., None] * move(1) + (1 - up[..., None]) * move(-1)
    rewards = multiplier[..., None] * level.astype(up.dtype)[None, None]
    return transitions, jnp.broadcast_to(rewards, transitions.shape)
