"""A tile's estimates and visits, as they would be if its runs ended now."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from .._status import Status, first_failure, require
from ..estimators._contract import Estimate, Estimator, check_estimate
from ..estimators._robust import robustly
from ._readers import lanes_first
from ._setup import Setup
from ._tile import Seen, each_lane, tally_of


def conclude_tallies(setup: Setup, seen: Seen, estimator: Estimator, step: Array) -> Estimate:
    """Each lane's estimate, by an estimator that needs only a tally."""

    def conclude_lane(lane: Seen) -> Estimate:
        if lane.split is None or lane.past is None:
            found = estimator.finish(tally_of(setup, lane, step))
        else:
            found = robustly(estimator, lane.past, lane.split, lane.origin)
        return _checked(setup, found, lane.status)

    return each_lane(setup, conclude_lane, seen)


def conclude_reading(setup: Setup, read: tuple[Any, Array], reader: Estimator) -> Estimate:
    """Each lane's estimate from its accumulator and status."""
    accumulators, status = read
    estimates = jax.vmap(reader.finish)(lanes_first(reader, accumulators))
    return jax.vmap(_checked, (None, 0, 0))(setup, estimates, status)


def count_visits(setup: Setup, seen: Seen) -> Int[Array, "lanes A S"]:
    coding = setup.coding
    by_cell = seen.counts.reshape(
        len(seen.counts), coding.num_states, coding.outcomes // coding.slots, -1
    )
    visits = by_cell.sum(axis=3, dtype=jnp.int32).swapaxes(1, 2)[:, : coding.num_arms]
    visits += 0 if seen.past is None else seen.past.visits
    return jnp.where(setup.status == Status.INVALID_INPUT, 0, visits)


def _checked(setup: Setup, found: Estimate, status: Array) -> Estimate:
    """An estimate that is not a number fails its run, whatever its estimator says."""
    check_estimate(found, len(setup.policy))
    finite = require(
        (found.status != 0) | jnp.isfinite(found.estimate).all(), Status.NOT_IDENTIFIED
    )
    return found.unless(first_failure(status, finite))
