"""Check a request to simulate, and build what its replications share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from .._arrays import as_count, as_numbers
from .._status import Status, first_failure, is_eager, raise_on_failure, require
from ..designs._contract import Design, adapts
from ..designs._markov import Markov
from ..markov._excursions import excursions
from ..markov._model import Model, arm_transitions, check_model
from ..markov._validation import check_distributions, normalised
from ..optimal._variance import as_policy, normalised_policy
from ._alias import alias_table
from ._noise import NoisyEdges, noisy_edges
from ._random import Stream
from ._sampler import Coding, fused_table, held_tables


class Setup(NamedTuple):
    """What all replications share. `drawn`, `held` and `start` are alias tables."""

    model: Model
    policy: Float[Array, "A S"]
    drawn: UInt32[Array, " codes"]
    held: UInt32[Array, "A codes"] | None
    start: UInt32[Array, " slots"]
    noisy: NoisyEdges
    stream: Stream
    steps: Int[Array, ""]
    status: Int[Array, ""]

    @property
    def coding(self) -> Coding:
        return Coding(*self.policy.shape)


def prepare(
    key: PRNGKeyArray, model: Model, design: Design, steps: Any, start: Any
) -> tuple[Setup, Design, Float[Array, "A S"]]:
    """The shared tables, the design as planned for this run, and each arm's stationary law."""
    if not isinstance(key, jax.Array | np.ndarray):
        raise TypeError(f"key must be a JAX random key, such as jax.random.key(0), not {key!r}.")
    check_model(model)
    if not isinstance(design, Design):
        raise TypeError(f"design must be a design, such as designs.Bernoulli(), not {design!r}.")
    steps = as_count(steps, "steps")
    start = _as_law(start, model)
    design = design.plan(model, steps)
    policy = as_policy(design.init(model, steps), model)
    stationary, solved = _stationary_laws(model)
    setup = _build(key, model, policy, steps, stationary, solved, start)
    raise_on_failure(setup.status, "The model")
    if type(design).decide is not Design.decide:
        setup = setup._replace(held=_held_tables(model))
    elif not adapts(design):
        # All such designs then share one compilation.
        design = Markov(policy)
    return setup, design, stationary


def _as_law(start: Any, model: Model) -> Array | None:
    if start is None:
        return None
    law = as_numbers(start, "start")
    if law.ndim == 0:
        state = as_count(start, "start", 0, model.num_states - 1)
        return jax.nn.one_hot(state, model.num_states, dtype=model.transitions.dtype)
    if law.shape != (model.num_states,):
        raise ValueError(f"start must be a state or {model.num_states} chances, not {law.shape}.")
    if is_eager(law):
        check_distributions(law, lambda _: "the starting state")
    return jnp.asarray(law, model.transitions.dtype)


@jax.jit
def _stationary_laws(model: Model) -> tuple[Array, Array]:
    arms = jax.vmap(excursions)(arm_transitions(model))
    return arms.stationary, first_failure(*arms.status)


@jax.jit
def _held_tables(model: Model) -> Array:
    return held_tables(arm_transitions(model))


@jax.jit
def _build(
    key: Array,
    model: Model,
    policy: Array,
    steps: Array,
    stationary: Array,
    solved: Array,
    start: Array | None,
) -> Setup:
    transitions, policy = arm_transitions(model), normalised_policy(policy)
    law = stationary[0] if start is None else normalised(start[None])[0]
    numbers = transitions, policy, law, model.rewards, jnp.sqrt(model.reward_variance)
    valid = jnp.stack([jnp.isfinite(array).all() for array in numbers]).all() & (steps > 0)
    slots = max(Coding(*policy.shape).slots, 2)
    return Setup(
        model,
        policy,
        drawn=fused_table(transitions, policy),
        held=None,
        start=alias_table(jnp.pad(law, (0, slots - len(law)))),
        noisy=noisy_edges(model),
        stream=Stream.from_key(key),
        # Tables built from NaN hold indices out of range, so no step may use them.
        steps=jnp.where(valid, steps, 0).astype(jnp.int32),
        status=first_failure(require(valid, Status.INVALID_INPUT), solved),
    )
