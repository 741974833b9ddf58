"""The one driver: a tile of replications, from their first state to their estimates."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from .._status import Status, first_failure, nan_on_failure, require
from ..designs._contract import Design, adapts
from ..estimators._contract import Estimate, Estimator, RunShape, TallyEstimator
from ..markov._batches import map_in_tiles
from ..markov._block import Block
from ..markov._model import arm_transitions
from ..markov._tally import Tally
from ..optimal._variance import normalised_policy
from ._noise import draw_tally
from ._random import Purpose, Stream
from ._sampler import fused_table
from ._setup import Setup
from ._walk import Walk, begin, take_steps


class Finished(NamedTuple):
    """A tile after its last step. A fixed design leaves counts, and an adaptive one a tally."""

    streams: Stream
    seen: Int[Array, "lanes S outcomes"] | Tally
    accumulators: Any
    status: Int[Array, " lanes"]


def run_tile(
    setup: Setup, design: Design, estimator: Estimator, first: Array, lanes: int
) -> Finished:
    """Run replications `first` to `first + lanes − 1`."""
    streams = setup.stream.branch(jnp.int32(first) + jnp.arange(lanes, dtype=jnp.int32))
    status = jnp.full(lanes, setup.status)
    update, accumulator = None, None
    if not isinstance(estimator, TallyEstimator):
        update = estimator.update
        accumulator = estimator.init(RunShape(*setup.coding, setup.policy.dtype))
    walk = begin(setup, design, streams, _for_every_lane(accumulator, lanes))
    if adapts(design):
        return _run_adaptively(setup, design, update, walk, status)
    walk, counts = take_steps(setup, design, update, walk, jnp.int32(0), setup.steps)
    return Finished(streams, counts, walk.accumulators, status)


def conclude(
    setup: Setup, estimator: Estimator, tile: Finished
) -> tuple[Estimate, Int[Array, "lanes A S"]]:
    """Each lane's estimate and visits."""

    def conclude_lane(lane: Finished) -> tuple[Estimate, Array]:
        stream, seen, accumulator, status = lane
        tally = seen if isinstance(seen, Tally) else _tally_of(setup, seen, stream, jnp.int32(0))
        found = estimator.finish(tally if isinstance(estimator, TallyEstimator) else accumulator)
        values = found.estimate, found.standard_error, found.lower, found.upper
        status = first_failure(status, jnp.int32(found.status))
        return Estimate(*nan_on_failure(status, values), status), tally.visits

    return map_in_tiles(jax.vmap(conclude_lane), setup.model.num_states, tile)


def _run_adaptively(
    setup: Setup, design: Design, update: Any, walk: Walk, status: Array
) -> Finished:
    """Walk from each of the design's updates to the next, with a table for every lane."""
    lanes, transitions = len(status), arm_transitions(setup.model)

    # An estimator that reads rewards must see the very ones that the design learns from.
    def update_both(accumulators: tuple[Tally, Any], block: Block) -> tuple[Tally, Any]:
        return accumulators[0].add(block), update(accumulators[1], block)

    def run_to_update(carry: tuple[Array, Walk, Array]) -> tuple[Array, Walk, Array]:
        step, walk, status = carry
        until = jnp.clip(design.next_update(step), step + 1, setup.steps).astype(step.dtype)
        walk, counts = take_steps(setup, design, update and update_both, walk, step, until)
        tally, accumulator = walk.accumulators
        if update is None:
            news = jax.vmap(_tally_of, (None, 0, 0, None))(setup, counts, walk.streams, step)
            tally = jax.vmap(Tally.merge)(tally, news)

        proposed = jax.vmap(design.update)(walk.policies, tally)
        chex.assert_equal_shape([proposed, walk.policies], custom_message="Design.update")
        proposed = jax.vmap(normalised_policy)(proposed.astype(walk.policies.dtype))
        usable = jnp.isfinite(proposed).all(axis=(1, 2))
        policies = jnp.where(usable[:, None, None], proposed, walk.policies)
        tables = jax.vmap(fused_table, (None, 0))(transitions, policies)
        walk = walk._replace(policies=policies, tables=tables, accumulators=(tally, accumulator))
        return until, walk, first_failure(status, require(usable, Status.INVALID_INPUT))

    empty = Tally.empty(*setup.coding, setup.policy.dtype)
    policies, tables, tally = _for_every_lane((setup.policy, setup.drawn, empty), lanes)
    walk = walk._replace(policies=policies, tables=tables, accumulators=(tally, walk.accumulators))
    start = jnp.int32(0), walk, status
    _, walk, status = lax.while_loop(lambda carry: carry[0] < setup.steps, run_to_update, start)
    tally, accumulators = walk.accumulators
    return Finished(walk.streams, tally, accumulators, status)


def _for_every_lane(tree: Any, lanes: int) -> Any:
    return jax.tree.map(lambda leaf: lax.broadcast(leaf, (lanes,)), tree)


def _tally_of(setup: Setup, counts: Array, stream: Stream, first_step: Array) -> Tally:
    noise = stream.branch(Purpose.EDGE_NOISE).branch(first_step)
    return draw_tally(setup.model, setup.noisy, setup.coding.by_edge(counts), noise)
