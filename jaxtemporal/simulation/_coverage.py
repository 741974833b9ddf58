"""Refuse, before any step is taken, a design that can never give its estimator what it needs."""

import numpy as np

from ..designs import Markov, Switchback
from ..estimators import Estimator, SampleAverage, TallyEstimator
from ..markov import Model, System
from ..optimal import check_reach
from ._setup import Plan, stationary_laws


def check_coverage(model: System, plan: Plan, estimator: Estimator, steps: int) -> None:
    """Other designs' gaps show only as each replication's status."""
    design, policy = plan.design, np.asarray(plan.policy)
    if not isinstance(design, Markov | Switchback):
        return
    if not (ran := policy.any(axis=1)).all() and not isinstance(model, Model):
        raise ValueError(f"This design never runs arm {ran.argmin()}.")
    if not policy.all() and isinstance(model, Model):
        # A fit needs every state that an arm left to itself might reach in this many steps.
        needed = np.asarray(stationary_laws(model, model.num_arms)[0]) * steps > 0.1
        if not isinstance(estimator, TallyEstimator):
            needed &= ~policy.any(axis=1, keepdims=True)
        check_reach(model, plan.policy, needed)
    window = design.window if isinstance(design, Switchback) else 1
    if window > 1 and steps <= window * (len(policy) - 1):
        raise ValueError(
            f"In {steps:,} steps, windows of {window:,} never visit all {len(policy)} arms. "
            "Shorten the window or run for longer."
        )
    if (
        isinstance(estimator, SampleAverage)
        and estimator.after == "window"
        and estimator.burn_in >= window
    ):
        raise ValueError(f"burn_in={estimator.burn_in} drops all of every window of {window}.")
