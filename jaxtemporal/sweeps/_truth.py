"""What a sweep's runs are scored against: exact for a model, and simulated for a simulator."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from .._base import MOST_STEPS, SolveError
from ..markov import Model, System, treatment_effect
from ..optimal import optimal_design
from ..simulation import simulated_effect

_FEWEST_TRUE_STEPS = 100_000


class Truth(NamedTuple):
    effect: np.ndarray
    error: np.ndarray
    least_variance: float


def exact_truth(name: Hashable, model: Model) -> Truth:
    try:
        effect = np.asarray(treatment_effect(model), float).reshape(-1)
    except SolveError as error:
        raise SolveError(error.status, f"Model {name!r}, {error.subject.lower()}") from None
    try:
        least_variance = float(optimal_design(model).variance)
    except SolveError:
        least_variance = math.nan
    return Truth(effect, np.zeros_like(effect), least_variance)


def simulated_truth(key: PRNGKeyArray, system: System, horizon: int, replications: int) -> Truth:
    """Each arm takes as many steps as a design does, in fewer and longer runs."""
    runs = min(max(replications // 4, 16), 128)
    steps = min(max(horizon * replications // runs, horizon, _FEWEST_TRUE_STEPS), MOST_STEPS)
    found = simulated_effect(jax.random.fold_in(key, 1), system, steps=steps, replications=runs)
    effect, error = (
        np.asarray(x, float).reshape(-1) for x in (found.estimate, found.standard_error)
    )
    return Truth(effect, error, math.nan)
