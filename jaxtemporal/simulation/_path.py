"""One run, kept whole."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._backend import BLOCK, check_memory, is_eager, jit_loop
from .._base import as_count, nan_on_failure
from ..designs import Design
from ..estimators import Estimator, RunShape
from ..markov import Block, Simulator, System
from ._driver import begin, go_on
from ._setup import Setup, make_plan, prepare
from ._stepping import check_faults


class Path(NamedTuple):
    """The n + 1 states, n arms and n rewards of a run, in the order `Tally.from_path` takes."""

    states: Int[Array, " n+1"]
    arms: Int[Array, " n"]
    rewards: Float[Array, " n"]


def sample_path(
    key: PRNGKeyArray, model: System, design: Design, *, steps: int, start: Any = None
) -> Path:
    """Every step of one run: the states and arms of replication 0 in `simulate` with this key.

    >>> import jax
    >>> from jaxtemporal import designs, models
    >>> design = designs.Switchback(3, "alternating")
    >>> sample_path(jax.random.key(0), models.ring(5), design, steps=6, start=0).states.tolist()
    [0, 1, 2, 3, 2, 1, 0]
    """
    steps = as_count(steps, "steps")
    check_memory(32 * steps, f"A path of {steps:,} steps", "Use simulate, which keeps no paths.")
    setup = prepare(key, model, make_plan(model, design, steps), start)
    path, hidden = _record(setup, _Recorder(steps))
    if isinstance(model, Simulator) and is_eager(hidden):
        check_faults(model, hidden)
    return path


class _Recorder(Estimator):
    steps: int = eqx.field(static=True)

    def init(self, shape: RunShape) -> Path:
        labels = jnp.zeros(self.steps + BLOCK + 1, jnp.int32)
        return Path(labels, labels, labels.astype(shape.dtype))

    def update(self, accumulator: Path, block: Block) -> Path:
        """A block's padding is overwritten by the next block, or cut off in the end."""
        states = jnp.concatenate([block.state[:1], block.next_state])
        write = functools.partial(lax.dynamic_update_slice, start_indices=block.step[:1])
        return Path(*map(write, accumulator, (states, block.arm, block.reward)))

    def finish(self, accumulator: Path) -> Any:
        return accumulator


@functools.partial(jit_loop, one_core=True)
def _record(setup: Setup, recorder: _Recorder) -> tuple[Path, Any]:
    zero, noisy = jnp.int32(0), setup.has_noise
    tile = begin(setup, zero, (recorder,), lanes=1, tallied=False)
    tile = go_on(setup, tile, (recorder,), noisy, zero, jnp.int32(recorder.steps))
    states, arms, rewards = (each[0] for each in tile.walk.accumulators[0])
    steps = recorder.steps
    path = Path(states[: steps + 1], arms[:steps], nan_on_failure(tile.status[0], rewards[:steps]))
    return path, tile.walk.hidden
