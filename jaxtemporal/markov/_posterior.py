"""Models that could have given a tally."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from .._backend import cell_sums, check_memory, jit_solver
from .._base import as_count, ratio
from ._fit import fit
from ._model import Model
from ._tally import Tally

# Every move of the fit keeps this share of its chance, so that no draw falls into several classes.
_KEPT = 1e-3


def posterior(key: PRNGKeyArray, tally: Tally, draws: int = 32) -> Model:
    """A stack of plausible models, scattered around `fit(tally)` as widely as the data allow.

    Each cell's transitions are Dirichlet, and its mean reward is normal. The noise is the fit's.

    >>> tally = Tally.from_path([0, 1, 0, 0, 1, 0], [0, 0, 0, 1, 1], [1.0, 0.0, 1.0, 3.0, 0.0])
    >>> posterior(jax.random.key(0), tally, 5).transitions.shape
    (5, 2, 2, 2)
    """
    fitted, draws = fit(tally), as_count(draws, "draws")
    check_memory(64 * draws * tally.counts.size, f"{draws:,} models", "Take fewer draws.")
    return _draw(jax.random.split(key, draws), fitted, tally)


@jit_solver
def _draw(keys: Array, fitted: Model, tally: Tally) -> Model:
    visits = jnp.maximum(tally.visits, 1).astype(tally.mean.dtype)
    noise = cell_sums(tally.spread) / visits
    # A cell seen once shows no noise, so it takes that of its arm.
    by_arm = ratio(cell_sums(tally.spread).sum(axis=1), visits.sum(axis=1))[:, None]
    error = jnp.sqrt(jnp.where(visits > 1, noise, by_arm) / visits)

    def draw(key: Array) -> Model:
        for_moves, for_rewards = jax.random.split(key)
        possible = fitted.transitions > 0
        weights = jnp.where(possible, fitted.transitions * visits[..., None], 1)
        logs = jax.random.loggamma(for_moves, jnp.maximum(weights, 1e-20), dtype=weights.dtype)
        moves = jax.nn.softmax(logs, where=possible)
        shifts = error * jax.random.normal(for_rewards, error.shape, error.dtype)
        transitions = (1 - _KEPT) * moves + _KEPT * fitted.transitions
        rewards = fitted.rewards + shifts[..., None]
        return Model(transitions, rewards, fitted.reward_variance, pattern=fitted.pattern)

    return jax.vmap(draw)(keys)
