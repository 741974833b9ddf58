"""Check a request to simulate, and build what its replications share."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._backend import is_eager, jit_solver
from .._base import (
    Status,
    as_count,
    as_numbers,
    check_fields,
    first_failure,
    raise_on_failure,
    require,
)
from ..designs import Design, Markov, adapts, has_rule
from ..markov import (
    Model,
    Simulator,
    System,
    arm_transitions,
    check_distributions,
    check_model,
    each_chain,
    normalised,
    solve,
)
from ..optimal import as_policy, normalised_policy
from ._alias import alias_table
from ._noise import edge_names, noisy_edges
from ._random import Stream
from ._sampler import Coding, fused_tables, position_table


class Plan(NamedTuple):
    """A design as it will run on one model for one horizon, and its first table."""

    design: Design
    policy: Float[Array, "A S"]


class Setup(NamedTuple):
    """What all replications share. `tables` and `start` are alias tables; a simulator has none."""

    model: System
    design: Design
    policy: Float[Array, "A S"]
    stream: Stream
    status: Int[Array, ""]
    tables: Any = None
    positions: Any = None
    start: Any = None
    noisy: Any = None

    @property
    def coding(self) -> Coding:
        return Coding.of(self.model)

    @property
    def has_noise(self) -> Any:
        return np.False_ if self.noisy is None else self.noisy.total > 0


def check_system(system: Any) -> None:
    if not isinstance(system, Simulator):
        check_model(system)
    elif system.warm_up.ndim:
        raise ValueError("This is a stack of simulators. Map the call over it with jax.vmap.")


def check_key(key: Any) -> None:
    if not isinstance(key, jax.Array | np.ndarray):
        raise TypeError(f"key must be a JAX random key, such as jax.random.key(0), not {key!r}.")


def make_plan(model: System, design: Design, steps: Any) -> Plan:
    check_system(model)
    if not isinstance(design, Design):
        raise TypeError(f"design must be a design, such as designs.Bernoulli(), not {design!r}.")
    design = design.plan(model, steps)
    check_fields(design)
    if type(design).update is not Design.update and not adapts(design):
        raise TypeError(f"{type(design).__name__} has an update, but no next_update to say when.")
    policy = as_policy(design.init(model, steps), model)
    if not (has_rule(design) or adapts(design)):
        # All such designs then share one compilation.
        design = Markov(policy)
    return Plan(design, policy if is_eager(steps) else jnp.where(steps > 0, policy, jnp.nan))


def prepare(key: PRNGKeyArray, model: System, plan: Plan, start: Any) -> Setup:
    check_key(key)
    law = as_law(start, model)
    if not isinstance(model, Model):
        return Setup(model, plan.design, *_for_simulator(key, plan.policy))
    # Known arms have been checked for their classes, and a large one is dear to solve.
    arms = 1 if model.pattern.is_large and is_eager(model) else model.num_arms
    stationary, solved = stationary_laws(model, arms)
    holds = has_rule(plan.design) or adapts(plan.design)
    setup = _build(key, model, plan.policy, stationary, solved, law, holds)
    raise_on_failure(setup.status, "The model")
    return setup._replace(design=plan.design)


def as_law(start: Any, model: System) -> Array | None:
    """The distribution of the first state, unless it is left to the model."""
    if start is None:
        return None
    if isinstance(model, Simulator):
        raise ValueError("A simulator takes no start. Give it an initial state, and warm_up=0.")
    law = as_numbers(start, "start")
    if law.ndim == 0:
        state = as_count(start, "start", 0, model.num_states - 1)
        return jax.nn.one_hot(state, model.num_states, dtype=model.dtype)
    if law.shape != (model.num_states,):
        raise ValueError(f"start must be a state or {model.num_states} chances, not {law.shape}.")
    if is_eager(law):
        check_distributions(law, lambda _: "the starting state")
    return jnp.asarray(law, model.dtype)


@functools.partial(jit_solver, static_argnums=1)
def stationary_laws(model: Model, arms: int) -> tuple[Array, Array]:
    """Those of the first so many arms, and a status."""

    def law(transitions: Array) -> tuple[Array, Array]:
        chain = solve(model.pattern, transitions)
        return chain.stationary, chain.status

    laws, statuses = each_chain(model.pattern, law, arm_transitions(model)[:arms])
    return laws, first_failure(*statuses)


@jit_solver
def _for_simulator(key: Array, policy: Array) -> tuple[Array, Stream, Array]:
    policy = normalised_policy(policy)
    valid = jnp.isfinite(policy).all()
    usable = jnp.where(valid, policy, 1 / len(policy))
    return usable, Stream.from_key(key), require(valid, Status.INVALID_INPUT)


@functools.partial(jit_solver, static_argnums=6)
def _build(
    key: Array,
    model: Model,
    policy: Array,
    stationary: Array,
    solved: Array,
    start: Array | None,
    holds: bool,
) -> Setup:
    law = stationary[0] if start is None else normalised(start[None])[0]
    chances = arm_transitions(model), normalised_policy(policy).T, law
    numbers = *chances, model.rewards, jnp.sqrt(model.reward_variance)
    valid = jnp.stack([jnp.isfinite(array).all() for array in numbers]).all()
    # Tables built from NaN would hold indices out of range.
    transitions, by_state, law = (jnp.where(valid, each, 1 / each.shape[-1]) for each in chances)
    policy = by_state.T
    slots = max(Coding.of(model).places, 2)
    return Setup(
        model,
        Markov(policy),
        policy,
        tables=fused_tables(transitions, policy, holds),
        positions=position_table(model),
        start=alias_table(jnp.pad(law, (0, slots - len(law)))),
        noisy=noisy_edges(model, edge_names(model)),
        stream=Stream.from_key(key),
        status=first_failure(require(valid, Status.INVALID_INPUT), solved),
    )
