"""A tile's estimates and visits, as they would be if its runs ended now."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from .._backend import fused_sum, is_eager, look_up
from .._base import Status, first_failure, ratio, require
from ..estimators import Estimator
from ..inference import Estimate, check_estimate, robust_estimate
from ..markov import Core, Model, Sparse, System, Tally, core_around
from ._noise import edge_names, noisy_edges
from ._readers import lanes_first
from ._setup import Setup
from ._tile import Seen, each_lane, tally_of


def visited_core(model: System, visits: Array) -> Core | None:
    """Where a tile's runs have been, if that is known and is a small part of a large model."""
    pattern = model.pattern
    if not (isinstance(pattern, Sparse) and pattern.is_large and is_eager(visits)):
        return None
    visited = np.zeros(model.num_states, bool)
    for each in [visits] if pattern.landing is None else [visits, pattern.landing]:
        visited |= np.asarray(each).reshape(-1, model.num_states).max(axis=0) > 0
    return core_around(pattern.graph, visited)


def conclude_tallies(
    setup: Setup, seen: Seen, estimator: Estimator, step: Array, core: Core | None
) -> Estimate:
    """Each lane's estimate, by an estimator that needs only a tally."""
    if core is not None:
        setup, seen = _within(core, setup, seen)

    def conclude_lane(lane: Seen) -> Estimate:
        if lane.split is None or lane.past is None:
            found = estimator.finish(tally_of(setup, lane, step))
        else:
            counts, sums = lane.split
            mean = lane.origin + ratio(sums, counts.astype(sums.dtype))
            found = robust_estimate(estimator.finish, lane.past, Tally(counts, mean, 0 * mean))
        return _checked(setup, found, lane.status)

    return each_lane(setup, conclude_lane, seen)


def conclude_reading(setup: Setup, read: tuple[Any, Array], reader: Estimator) -> Estimate:
    """Each lane's estimate from its accumulator and status."""
    accumulators, status = read
    estimates = jax.vmap(reader.finish)(lanes_first(reader, accumulators))
    return jax.vmap(_checked, (None, 0, 0))(setup, estimates, status)


def count_visits(setup: Setup, seen: Seen) -> Int[Array, "lanes A S"]:
    coding = setup.coding
    cells = len(seen.counts), coding.num_states, coding.outcomes // coding.slots
    visits = fused_sum(seen.counts.reshape(*cells, -1).swapaxes(1, 2)[:, : coding.num_arms], 3)
    visits += 0 if seen.past is None else seen.past.visits
    return jnp.where(setup.status == Status.INVALID_INPUT, 0, visits)


def _within(core: Core, setup: Setup, seen: Seen) -> tuple[Setup, Seen]:
    """The same runs, as if the model had no other states."""
    model = setup.model
    assert isinstance(model, Model) and isinstance(model.pattern, Sparse)

    def kept(values: Array, axis: int) -> Array:
        return look_up(values, (slice(None),) * axis + (core.states,))

    def by_code(values: Array) -> Array:
        return kept(values.reshape(len(values), model.num_states, -1), 1).reshape(len(values), -1)

    landing = model.pattern.landing
    pattern = core.pattern if landing is None else core.pattern.with_jumps(kept(landing, 0))
    arrays = model.transitions, model.rewards, model.reward_variance
    part = Model(*(kept(each, 1) for each in arrays), pattern=pattern)
    counts, sums = jax.tree.map(by_code, (seen.counts, seen.sums))
    if (past := seen.past) is not None:
        past = Tally(kept(past.counts, 2), kept(past.mean, 2), kept(past.spread, 2), pattern)
    noisy = noisy_edges(part, kept(edge_names(model), 1))
    setup = setup._replace(model=part, noisy=noisy)
    return setup, seen._replace(counts=counts, sums=sums, past=past)


def _checked(setup: Setup, found: Estimate, status: Array) -> Estimate:
    """An estimate that is not a number fails its run, whatever its estimator says."""
    check_estimate(found, len(setup.policy))
    finite = require(
        (found.status != 0) | jnp.isfinite(found.estimate).all(), Status.NOT_IDENTIFIED
    )
    return found.unless(first_failure(status, finite))
