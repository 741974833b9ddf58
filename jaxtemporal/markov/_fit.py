"""From a tally to a model: the maximum likelihood fit, and draws from a posterior around it.

Plain frequencies fail at real horizons, since a cell (arm, state) seen once or twice can trap the
fitted chain for ever. Two kinds of pseudo-count prevent that, and both fade as data arrive.

1. Each state's counts are pooled over the arms, with a pseudo-count of up to exp(−visits / 30) for
   a jump to the most visited state. This gives the pooled transitions q(x,·), under which a path's
   last excursion into new states is not a closed class.
2. Each cell, with N visits, gets `prior` pseudo-counts, shared in proportion to q among the moves
   that leave its state. That for a move to y is multiplied by exp(−N q(x,y) / 4).

A cell that was never visited takes q itself.
"""

from typing import overload

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._backend import add_up, cell_sums, check_memory, is_eager, jit_solver, row_sums
from .._base import Status, as_count, as_nonnegative, first_failure, nan_on_failure, ratio, require
from ._family import Family, check_family
from ._family_fit import checked_fit
from ._model import Model
from ._pattern import Pattern, Sparse
from ._tally import Tally

# Half a pseudo-count a cell opens a trap, yet is outweighed by a single real move.
DEFAULT_PRIOR = 0.5
# A move's pseudo-count falls by a factor of e for every this many times that it was expected.
_PRIOR_FADE = 4
# The pseudo-count of a state's jump falls by a factor of e for every this many visits to it.
_JUMP_FADE = 30
# A large model has thousands of rarely seen states, whose jumps would bias the fit if not capped.
_MOST_JUMPS = 32
# The fit's weight in each posterior draw, so that no draw falls into several recurrent classes.
_FIT_WEIGHT = 1e-3


@overload
def fit(tally: Tally, *, prior: ArrayLike = ..., family: None = None) -> Model: ...
@overload
def fit(tally: Tally, *, prior: ArrayLike = ..., family: Family) -> Family: ...
def fit(
    tally: Tally, *, prior: ArrayLike = DEFAULT_PRIOR, family: Family | None = None
) -> Model | Family:
    """Estimate each arm's transitions, mean rewards and reward noise by maximum likelihood.

        P(a,x,y) ∝ count(a,x,y) + pseudo-count(a,x,y)

    Without pseudo-counts, a cell (arm, state) seen once or twice can trap the chain for ever.
    They are shared out like the moves that left the state under any arm, and fade as the cell is
    visited, so that well-visited cells get their plain frequencies. A cell never visited copies the
    other arms, and a state never left leads to the most visited one.

    Args:
        tally: the data.
        prior: the total of each cell's pseudo-counts, before fading. Zero gives the literal MLE.
        family: to fit only its parameters, starting from those that it has. `prior` is then the
            pseudo-counts of each parameter. Nothing checks that the family is right; `MLE` does.

    Returns:
        The fitted model, with rewards and their variances by move. Or the family, with its fitted
        `parameters`, their `covariance` and their `model`.

    Raises:
        ValueError: if an arm has no steps, or the literal MLE has several recurrent classes. With
            a family, if the effect depends on parameters that the tally cannot identify.

    References:
        Glynn, Johari and Rasouli, "Adaptive Experimental Design with Temporal Interference: A
        Maximum Likelihood Approach", NeurIPS 2020. The pseudo-counts are an addition.

    Examples:
        >>> import jaxtemporal as jt
        >>> tally = jt.Tally.from_path([0, 1, 0, 0, 1, 0], [0, 0, 0, 1, 1], [1.0, 0, 1, 3, 0])
        >>> jt.fit(tally, prior=0).transitions[0].tolist()
        [[0.5, 0.5], [1.0, 0.0]]
    """
    check_family(family)
    if family is not None and isinstance(tally, Tally):
        found = checked_fit(tally, family, as_nonnegative(prior, "prior"))
        if is_eager(found) and found.impossible:
            raise ValueError(
                f"The tally has {found.impossible:,.0f} moves that the family cannot make. Give "
                "them a probability in build."
            )
        status = first_failure(found.status, require(found.impossible == 0, Status.INVALID_INPUT))
        return family.at(*nan_on_failure(status, (found.family.point, found.family.covariance)))
    check_every_arm_ran(tally)
    pattern, *arrays = _fit(tally, as_nonnegative(prior, "prior"))
    return Model(*arrays, pattern=pattern)


def check_every_arm_ran(tally: Tally) -> None:
    """Refuse a tally in which some arm has no steps."""
    if not isinstance(tally, Tally):
        raise TypeError(f"Expected a jaxtemporal.Tally, not {type(tally).__name__}.")
    if is_eager(tally) and not (ran := np.asarray(tally.counts).any(axis=(1, 2))).all():
        raise ValueError(f"The tally has no steps on arm {ran.argmin()}. Arms count from 0.")


@jit_solver
def _fit(tally: Tally, prior: Array) -> tuple[Pattern, Array, Array, Array]:
    pattern, counts = tally.pattern, tally.counts.astype(tally.mean.dtype)
    by_state = cell_sums(counts).sum(axis=0)
    busiest = jax.nn.one_hot(by_state.argmax(), len(by_state), dtype=counts.dtype)
    if not (isinstance(pattern, Sparse) and pattern.landing is not None):
        pattern = pattern.with_jumps(busiest)
    counts, mean, spread = map(pattern.widened, (counts, tally.mean, tally.spread))
    jumps = _jump_counts(tally, by_state)[:, None] * pattern.jump(busiest)[None]
    transitions = _transitions(pattern, counts, jumps, jnp.asarray(prior, counts.dtype))
    return pattern, transitions, _rewards(counts, mean), ratio(spread, counts)


def arrivals(tally: Tally) -> Float[Array, " S"]:
    """How many more times each state was entered than left: paths end where this is positive."""
    flows = add_up(tally.counts)
    return tally.pattern.inflow(flows) - flows.sum(axis=1, dtype=flows.dtype)


def _jump_counts(tally: Tally, visits: Float[Array, " S"]) -> Float[Array, " S"]:
    """Each state's pseudo-count of jumps. Where a path ends, it is exempt from the cap."""
    fading = jnp.exp(-visits / _JUMP_FADE)
    share = jnp.minimum(_MOST_JUMPS / jnp.where(visits > 0, fading, 0).sum(), 1)
    return fading * jnp.where(arrivals(tally) > 0, 1, jax.lax.stop_gradient(share))


def _transitions(
    pattern: Pattern, counts: Float[Array, "A S D"], jumps: Float[Array, "S D"], prior: Array
) -> Float[Array, "A S D"]:
    visits = cell_sums(counts)[..., None]
    pooled = add_up(counts) + jumps
    pooled /= row_sums(pooled)[:, None]
    leaving = jnp.where(pattern.stays(len(pooled)), 0, pooled)
    pseudo_counts = leaving * ratio(prior, row_sums(leaving))[:, None]
    fading = jnp.exp(-visits / _PRIOR_FADE * pooled[None])
    unvisited = (visits == 0).astype(counts.dtype)
    moves = counts + (1 - unvisited) * pseudo_counts[None] * fading + unvisited * pooled[None]
    return moves / cell_sums(moves)[..., None]


def _rewards(counts: Float[Array, "A S D"], mean: Array) -> Float[Array, "A S D"]:
    """Mean rewards by edge. An unseen move gets its cell's, its state's or the overall mean."""
    visits, earned = cell_sums(counts), cell_sums(counts * mean)
    by_state = visits.sum(axis=0)
    overall = ratio(earned.sum(), by_state.sum())
    state_mean = jnp.where(by_state > 0, ratio(earned.sum(axis=0), by_state), overall)
    cell_mean = jnp.where(visits > 0, ratio(earned, visits), state_mean[None])
    return jnp.where(counts > 0, mean, cell_mean[..., None])


def posterior(key: PRNGKeyArray, tally: Tally, draws: int = 32) -> Model:
    """Draw plausible models, scattered around `fit(tally)` as widely as the data allow.

    For a cell with N visits, fitted transitions p and reward noise of variance s², the transitions
    are drawn from Dirichlet(N p), and the mean rewards are shifted by a Normal(0, s² / N) draw.
    The reward noise itself is the fit's.

    Args:
        key: a JAX random key.
        tally: the data.
        draws: the number of models.

    Returns:
        A stack of models: one `Model` whose arrays have a leading axis, to map with `jax.vmap`.

    Examples:
        >>> import jaxtemporal as jt
        >>> tally = jt.Tally.from_path([0, 1, 0, 0, 1, 0], [0, 0, 0, 1, 1], [1.0, 0, 1, 3, 0])
        >>> jt.posterior(jax.random.key(0), tally, 5).transitions.shape
        (5, 2, 2, 2)
    """
    fitted, draws = fit(tally), as_count(draws, "draws")
    check_memory(64 * draws * tally.counts.size, f"{draws:,} models", "Take fewer draws.")
    return _draw(jax.random.split(key, draws), fitted, tally)


@jit_solver
def _draw(keys: Array, fitted: Model, tally: Tally) -> Model:
    visits = jnp.maximum(tally.visits, 1).astype(tally.mean.dtype)
    noise = cell_sums(tally.spread) / visits
    # A cell seen once has no sample variance, so it takes that of its arm.
    by_arm = ratio(cell_sums(tally.spread).sum(axis=1), visits.sum(axis=1))[:, None]
    error = jnp.sqrt(jnp.where(visits > 1, noise, by_arm) / visits)

    def draw(key: Array) -> Model:
        for_moves, for_rewards = jax.random.split(key)
        possible = fitted.transitions > 0
        weights = jnp.where(possible, fitted.transitions * visits[..., None], 1)
        logs = jax.random.loggamma(for_moves, jnp.maximum(weights, 1e-20), dtype=weights.dtype)
        moves = jax.nn.softmax(logs, where=possible)
        shifts = error * jax.random.normal(for_rewards, error.shape, error.dtype)
        transitions = (1 - _FIT_WEIGHT) * moves + _FIT_WEIGHT * fitted.transitions
        rewards = fitted.rewards + shifts[..., None]
        return Model(transitions, rewards, fitted.reward_variance, pattern=fitted.pattern)

    return jax.vmap(draw)(keys)


def unseen_rewards(tally: Tally, fitted: Model) -> tuple[Array, Array]:
    """What each edge's reward and its variance may well be, beyond the fit's, by another arm.

    An arm that has not yet had a rare payout is fitted with no trace of it. So a move that it never
    made pays what that move added under the other arm, and a move whose rewards never varied
    takes its noise. The noise fades as the arm should have shown it: with pooled variance v and
    a mean that differs by δ, about count · δ² / v rare events were to be expected.

    Each treatment borrows from the control, which borrows the least that any treatment would lend.
    A noisy third arm then widens no comparison but its own.
    """
    counts = fitted.pattern.widened(tally.counts.astype(tally.mean.dtype))
    rewards, noise = fitted.rewards, fitted.reward_variance
    shares = ratio(counts[1:], counts[1:] + counts[:1])

    def pooled(values: Array) -> Array:
        return shares * values[1:] + (1 - shares) * values[:1]

    extra = rewards - ratio(cell_sums(counts * rewards), cell_sums(counts))[..., None]

    def loans(arms: slice) -> tuple[Array, Array]:
        expected = ratio(counts[arms] * (rewards[arms] - pooled(rewards)) ** 2, pooled(noise))
        borrowed = pooled(noise) * jnp.exp(-expected / _PRIOR_FADE)
        paid = jnp.where(counts[arms] > 0, 0, pooled(extra))
        return paid, jnp.where(noise[arms] > 0, 0, borrowed)

    def by_arm(control: Array, treatments: Array) -> Array:
        least = jnp.take_along_axis(control, abs(control).argmin(axis=0)[None], axis=0)
        return jnp.concatenate([least, treatments])

    if len(counts) == 2:  # The same result, without the join.
        return loans(slice(None))
    return jax.tree.map(by_arm, loans(slice(1)), loans(slice(1, None)))
