"""The gradient of a simulated loss, by the score function.

A run that drew arm a in state x D(a,x) times has score Σ D ∇log p, and the mean loss has gradient
E[loss · score]. Taking the other runs' mean from each loss lowers its noise and adds no bias.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._backend import is_eager
from .._base import no_derivative
from ..designs import Design, Markov, Switchback
from ..estimators import CycleAverage, Estimator, RunShape, SampleAverage, TallyEstimator
from ..markov import Block, Model, treatment_effect
from ..optimal import normalised_policy
from ..simulation import make_plan, simulate


def scored_mse(
    key: Array, model: Model, design: Design, estimator: Estimator, *, steps: Array, **options: Any
) -> Float[Array, ""]:
    plan = make_plan(model, design, steps)
    policy = normalised_policy(plan.policy)
    if type(plan.design) not in (Markov, Switchback):
        policy, _ = no_derivative(
            (policy, plan.design),
            f"The simulated error of {type(design).__name__}",
            "Tune a Markov, Bernoulli or Switchback design.",
        )
    if _reads_chances(estimator, model):
        policy = no_derivative(
            policy,
            f"The simulated error of {type(estimator).__name__}, which reads the chances,",
            "Use objectives.mse.",
        )
    fixed = jax.tree.map(lambda x: x if is_eager(x) else lax.stop_gradient(x), plan.design)
    runs = simulate(key, model, fixed, estimator, steps=steps, **options)

    effect = jnp.ravel(treatment_effect(model))
    losses = ((runs.estimate.reshape(len(runs.status), -1) - effect[None]) ** 2).sum(axis=1)
    losses = jnp.where(runs.status == 0, losses, jnp.maximum(jnp.nanmax(losses), (effect**2).sum()))
    draws = runs.visits.astype(policy.dtype)
    if isinstance(plan.design, Switchback):
        window = jnp.asarray(plan.design.window, policy.dtype)
        draws, policy = jnp.ceil(draws.sum(axis=2, keepdims=True) / window), policy[:, :1]
    log_chances = jnp.log(jnp.where(policy > 0, policy, 1))
    # Zero in value, with the score as its gradient.
    changes = log_chances - lax.stop_gradient(log_chances)
    scores = (draws * changes[None]).sum(axis=(1, 2))
    return losses.mean() + ((losses - losses.mean()) * scores).sum() / (len(losses) - 1)


def _reads_chances(estimator: Estimator, model: Model) -> bool:
    """Whether the estimate of a given run may move with the chances, which the score would miss."""
    if isinstance(estimator, TallyEstimator) or type(estimator) in (SampleAverage, CycleAverage):
        return False
    shape = RunShape.of(model)
    block = Block.placeholder(shape.dtype)

    def read(propensity: Array) -> Any:
        return estimator.update(estimator.init(shape), block._replace(propensity=propensity))

    program = jax.make_jaxpr(read)(block.propensity).jaxpr
    used = [*program.outvars, *(value for step in program.eqns for value in step.invars)]
    return any(value is program.invars[0] for value in used)
