"""Whether a user's design, estimator or simulator can run on several cores at once.

On a CPU, a batched LAPACK call blocks one of XLA's threads until others have done its work. When
every thread does so at once, the process hangs for good (jaxlib 0.10).
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._base import is_ours
from ..designs import Design, StatefulDesign, adapts
from ..estimators import Estimator, RunShape
from ..markov import Block, Simulator, System, Tally, step_inputs


def calls_lapack(
    system: System, design: Design, estimators: Sequence[Estimator], shape: RunShape
) -> bool:
    """The package's own make only calls that are too small to be shared out."""
    parts: list[Any] = [design, *estimators] if adapts(design) else [*estimators]
    foreign = [part for part in parts if not is_ours(part)]
    foreign += [system] * isinstance(system, Simulator)
    return bool(foreign) and "lapack_" in _exercise.lower(foreign, shape).as_text()


@jax.jit(static_argnums=1)
def _exercise(parts: list[Any], shape: RunShape) -> list[Any]:
    tally, table = Tally.empty(*shape), jnp.ones(shape[:2], shape.dtype)
    block = Block.placeholder(shape.dtype)

    def exercise(part: Any) -> Any:
        if isinstance(part, Simulator):
            state, reward = part.step(*step_inputs(part.initial))
            return state, reward, part.observe(state)
        if isinstance(part, Estimator):
            return part.finish(part.update(part.init(shape), block))
        if isinstance(part, StatefulDesign):
            part = part.revise(tally, part.observer.update(part.observer.init(shape), block))
        return part, part.update(table, tally)

    return [exercise(part) for part in parts]
