"""Check a request to simulate, and build what its replications share."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._backend import is_eager, jit_solver
from .._base import Status, check_fields, first_failure, require
from ..designs import (
    Design,
    Scheduled,
    adapts,
    check_design,
    has_rule,
    runs_on_features,
    schedule_of,
)
from ..estimators import LSTD, MLE, Estimator, check_estimator, linear_form_of, needs_only_tally
from ..markov import Family, Model, Simulator, System, check_system, model_of
from ..optimal import as_policy, normalised_policy
from ._dynamics import Dynamics, Start
from ._random import Stream
from ._stepping import FunctionDynamics
from ._tables import TableDynamics

_DYNAMICS: dict[type[System], type[Dynamics]] = {Model: TableDynamics, Simulator: FunctionDynamics}


class PlannedDesign(NamedTuple):
    """A design as it will run on one system for one horizon, and its first table."""

    design: Design
    policy: Float[Array, "A S"]


class Setup(NamedTuple):
    """What all replications share. `status` fails them all if an input is invalid."""

    dynamics: Dynamics
    design: Design
    policy: Float[Array, "A S"]
    stream: Stream
    status: Int[Array, ""]


def dynamics_of(system: System) -> Dynamics:
    """The system as the driver runs it."""
    system = model_of(system)
    dynamics = next(_DYNAMICS[kind] for kind in _DYNAMICS if isinstance(system, kind))
    return dynamics(system)  # type: ignore[call-arg]


def can_checkpoint(system: System) -> bool:
    """Whether one run serves several horizons. It cannot if batches must divide each of them."""
    return dynamics_of(system).is_markov


def as_law(start: Start, system: System) -> Float[Array, " S"] | None:
    """The distribution of the first state, unless it is left to the system."""
    return dynamics_of(system).first_law(start)


def estimator_for(system: System, estimator: Estimator | None) -> Estimator:
    """The estimator given, or else the MLE, or LSTD if the system has no table to fit."""
    if estimator is None and not has_observations(system) and system.features is None:  # type: ignore[attr-defined]
        raise TypeError(
            "This simulator shows nothing of its state. Give it features or observe, or name an "
            "estimator that needs neither, such as SampleAverage()."
        )
    if estimator is None:
        family = system if isinstance(system, Family) else None
        return MLE(family=family) if has_observations(system) else LSTD()
    check_estimator(estimator)
    return estimator


def has_observations(system: System) -> bool:
    return not isinstance(system, Simulator) or system.observe is not None


def check_key(key: object) -> None:
    if not isinstance(key, jax.Array | np.ndarray):
        raise TypeError(f"key must be a JAX random key, such as jax.random.key(0), not {key!r}.")


def make_plan(system: System, design: Design, steps: int | Array) -> PlannedDesign:
    check_system(system)
    check_design(design)
    design = design.plan(system, steps)
    check_fields(design)
    if type(design).update is not Design.update and not adapts(design):
        raise TypeError(f"{type(design).__name__} has an update, but no next_update to say when.")
    policy, counts = as_policy(design.init(system, steps), system), [steps]
    if runs_on_features(design, system):
        if adapts(design):
            raise TypeError(
                f"{type(design).__name__} runs on features, so it has no table to update."
            )
        counts += jax.tree.leaves(design.as_schedule().for_run(system.num_states, steps))
    elif (schedule := schedule_of(design)) is not None:
        # Whatever their classes, designs with one kind of schedule then share a compilation.
        design = Scheduled(policy, schedule.for_run(system.num_states, steps))
        counts += jax.tree.leaves(design.schedule)
    # A traced count cannot raise. It is −1 if it was invalid, and NaN then fails its runs.
    for count in (each for each in counts if not is_eager(each)):
        policy = jnp.where(count >= 0, policy, jnp.nan)
    return PlannedDesign(design, policy)


def prepare(key: PRNGKeyArray, system: System, plan: PlannedDesign, start: Start) -> Setup:
    check_key(key)
    dynamics, holds = dynamics_of(system), has_rule(plan.design) or adapts(plan.design)
    policy, stream, status = _policy_and_stream(plan.policy, key)
    dynamics, prepared = dynamics.prepared(policy, dynamics.first_law(start), holds)
    return Setup(dynamics, plan.design, policy, stream, _first_failure(status, prepared))


_first_failure = jax.jit(first_failure)


@jit_solver
def _policy_and_stream(policy: Array, key: Array) -> tuple[Array, Stream, Array]:
    """An invalid table gives way to a fair coin, so that the failed runs index nothing amiss."""
    policy = normalised_policy(policy)
    valid = jnp.isfinite(policy).all()
    usable = jnp.where(valid, policy, 1 / len(policy))
    return usable, Stream.from_key(key), require(valid, Status.INVALID_INPUT)


def check_coverage(system: System, plan: PlannedDesign, estimator: Estimator, steps: int) -> None:
    """Refuse, before any step, a design that can never give its estimator what it needs.

    Only regular windows are checked. Other designs' gaps show as each replication's status.
    """
    if needs_only_tally(estimator) and not has_observations(system):
        raise TypeError(
            f"{type(estimator).__name__} counts moves between observations, and this simulator has "
            "none. Use LSTD() on its features, or give it observe and num_states."
        )
    schedule, arms = schedule_of(plan.design), len(plan.policy)
    if schedule is None or not schedule.is_regular:
        return
    dynamics_of(system).check_reach(plan.policy, steps, needs_only_tally(estimator))
    window = 1 if schedule.window is None else int(np.asarray(schedule.window))
    if window > 1 and steps <= window * (arms - 1):
        raise ValueError(
            f"In {steps:,} steps, windows of {window:,} never visit all {arms} arms. "
            "Shorten the window or run for longer."
        )
    form = linear_form_of(estimator)
    if form is not None and not form.streaks and np.asarray(form.lag) >= window:
        raise ValueError(f"burn_in={form.lag} drops all of every window of {window}.")
