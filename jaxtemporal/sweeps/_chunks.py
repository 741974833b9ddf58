"""Running a sweep's simulations in chunks, after each of which its progress can be saved."""

import math
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from .._backend import free_memory
from ..estimators import Estimator
from ..simulation import Layout, launch, plan_layout, prepare, result_bytes
from . import _hosts
from ._grid import Simulation
from ._record import Record
from ._truth import Truth

# A chunk, the most that a kill can cost, gives each core or card about this much work and no more.
_STEPS_A_CHUNK = 2**30
_TILES_A_CHUNK = 128
_CHUNK_BYTES = 2**27


class Request(NamedTuple):
    """What all of a sweep's simulations share."""

    key: PRNGKeyArray
    estimators: list[Estimator]
    replications: int
    start: Any
    truths: dict[Hashable, Truth]


def run_group(
    request: Request,
    group: list[Simulation],
    records: list[Record],
    progress: Callable[[int], Any],
) -> Iterator[tuple[int, Record]]:
    """Run simulations of one shape a stack at a time, and give their records after each chunk."""
    first, hosts = group[0], jax.process_count()
    share = math.ceil(request.replications / hosts)
    layout = plan_layout(
        first.model, first.plan.design, request.estimators, share, simulations=len(group)
    )
    # Hosts may differ, but must cut the work alike.
    size = _chunk_size(first, layout, len(request.estimators)) * hosts
    size, height = _hosts.from_first(np.array([size, layout.stack])).tolist()
    layout = layout._replace(stack=height)

    for bottom in range(0, len(group), height):
        stack = group[bottom : bottom + height]
        resumed = min(int(records[each.number].done) for each in stack)
        if resumed == request.replications:
            continue
        setups = [prepare(request.key, each.model, each.plan, request.start) for each in stack]

        def run(part: range, setups: list = setups) -> Any:
            def report(runs: int) -> None:
                progress(runs * hosts * len(setups) * first.horizons[-1])

            return launch(setups, request.estimators, first.horizons, part, layout, report)

        for begin in range(resumed, request.replications, size):
            chunk = range(begin, min(begin + size, request.replications))
            outcomes = _hosts.share_out(chunk, run)
            for place, each in enumerate(stack):
                # A kill between two files' writes leaves one simulation ahead of the next.
                record = records[each.number]
                if record.done < chunk.stop:
                    new = slice(int(record.done) - begin, None), place
                    own = jax.tree.map(operator.itemgetter(new), outcomes)
                    yield each.number, record.add(own, request.truths[each.model_name].effect)


def _chunk_size(simulation: Simulation, layout: Layout, estimators: int) -> int:
    """Whole rounds of tiles, so that no core waits for another."""
    at_once = layout.replications * layout.threads
    steps = layout.lanes * layout.stack * simulation.horizons[-1]
    held = (
        at_once
        * layout.stack
        * len(simulation.horizons)
        * result_bytes(simulation.model, estimators)
    )
    room = min(_CHUNK_BYTES, free_memory() // 32)
    return at_once * max(min(_STEPS_A_CHUNK // steps, _TILES_A_CHUNK, room // held), 1)
