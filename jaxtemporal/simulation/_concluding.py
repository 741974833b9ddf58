"""From a tile, at any step, to each replication's tally, visits and estimates."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PyTree

from .._backend import fused_sum, vmap_in_tiles
from .._base import Status, first_failure, require
from ..estimators import Estimator, pooled, reads_lanes
from ..inference import Estimate, check_estimate, robust_estimate
from ..markov import Core, Tally, each_chain
from ._dynamics import Dynamics, Tile
from ._setup import Setup


class Totals(NamedTuple):
    """All that a tally's estimator needs of a run. Only a simulator's has the last two."""

    tally: Tally
    status: Int[Array, ""]
    batches: tuple[Array, Array] | None = None
    origin: Array | None = None


def conclude_tallies(
    dynamics: Dynamics, tile: Tile, estimator: Estimator | None, step: Array, core: Core | None
) -> Estimate | Totals:
    """Each lane's estimate by an estimator that needs only a tally, on a `core` if one is given.

    With no estimator, it stops at each lane's totals.
    """
    if core is not None:
        dynamics, tile = dynamics.within(core, tile)
    if dynamics.system.num_units > 1:
        tile = jax.vmap(_pooled_tallies)(_by_unit(dynamics, tile))

    def conclude_lane(lane: Tile) -> Estimate | Totals:
        if lane.batches is None:
            totals = Totals(whole_tally(dynamics, lane, step), lane.status)
        else:
            totals = Totals(lane.tally, lane.status, lane.batches, lane.origin)
        return totals if estimator is None else conclude_totals(estimator, totals)

    return each_lane(dynamics, conclude_lane, tile)


def conclude_totals(estimator: Estimator, totals: Totals) -> Estimate:
    tally, status, batches, origin = totals
    if batches is None or origin is None:
        found = estimator.finish(tally)
    else:
        found = robust_estimate(estimator.finish, tally, batches, origin)
    return _checked(len(tally.counts), found, status)


def conclude_reading(dynamics: Dynamics, read: tuple[PyTree, Array], reader: Estimator) -> Estimate:
    """Each lane's estimate by a reader, from its accumulator and the lane's status."""
    accumulators, status = read
    accumulators = lanes_first(reader, accumulators)
    if dynamics.system.num_units > 1:
        accumulators, status = _by_unit(dynamics, (accumulators, status))
        accumulators, status = (
            jax.vmap(functools.partial(pooled, reader))(accumulators),
            status.max(1),
        )
    estimates = jax.vmap(reader.finish)(accumulators)
    return jax.vmap(functools.partial(_checked, dynamics.system.num_arms))(estimates, status)


def count_visits(setup: Setup, tile: Tile) -> Int[Array, "lanes A S"]:
    coding = setup.dynamics.coding
    cells = len(tile.counts), coding.num_states, coding.outcomes // coding.slots
    visits = fused_sum(tile.counts.reshape(*cells, -1).swapaxes(1, 2)[:, : coding.num_arms], 3)
    visits += 0 if tile.tally is None else tile.tally.visits
    if setup.dynamics.system.num_units > 1:
        visits = _by_unit(setup.dynamics, visits).sum(axis=1, dtype=visits.dtype)
    return jnp.where(setup.status == Status.INVALID_INPUT, 0, visits)


def _by_unit(dynamics: Dynamics, lanes: PyTree) -> PyTree:
    """With the first axis split into replications and units."""
    units = dynamics.system.num_units
    return jax.tree.map(
        lambda leaf: leaf.reshape(len(leaf) // units, units, *leaf.shape[1:]), lanes
    )


def _pooled_tallies(units: Tile) -> Tile:
    """One replication's record, from its units', which share their origin."""
    first, rest = (jax.tree.map(lambda leaf, at=at: leaf[at], units) for at in (0, slice(1, None)))
    tally, _ = lax.scan(lambda total, one: (total.merge(one), None), first.tally, rest.tally)
    batches = jax.tree.map(lambda leaf: leaf.sum(axis=0, dtype=leaf.dtype), units.batches)
    return first._replace(tally=tally, batches=batches, status=units.status.max())


def _checked(arms: int, found: Estimate, status: Array) -> Estimate:
    """An estimate that is not a number fails its run, whatever its estimator says."""
    check_estimate(found, arms)
    usable = (found.status != 0) | jnp.isfinite(found.estimate).all()
    return found.unless(first_failure(status, require(usable, Status.NOT_IDENTIFIED)))


def whole_tally(dynamics: Dynamics, lane: Tile, step: Array) -> Tally:
    recent = dynamics.tally(lane, step)
    return recent if lane.tally is None else lane.tally.merge(recent)


def each_lane(dynamics: Dynamics, fit: Callable[..., PyTree], *lanes: PyTree) -> PyTree:
    """Map work that solves chains over the lanes, in batches that suit the system's size."""
    system = dynamics.system
    if system.pattern.is_large:
        return each_chain(system.pattern, fit, *lanes)
    return vmap_in_tiles(fit, system.num_states, *lanes)


def lanes_first(reader: Estimator, accumulators: PyTree) -> PyTree:
    axis = -1 if reads_lanes(reader) else 0
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, axis, 0), accumulators)
