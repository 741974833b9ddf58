"""Ready objectives for `tune`, on one model or over several."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from .._backend import is_eager, reads_argument
from .._base import MOST_STEPS, as_count, no_derivative
from ..designs import Design, schedule_of
from ..estimators import MLE, Estimator, RunShape, linear_form_of, needs_only_tally
from ..exact import exact_error
from ..markov import Model, by_edge, check_model, treatment_effect
from ..optimal import normalised_policy
from ..simulation import Start, make_plan, simulate

Models = Model | Sequence[Model]


class Objective(eqx.Module):
    """A loss of a model and a design, as its mean or its worst over the models.

    `is_pure` promises that the loss reads nothing but its arguments, so that `tune` may reuse its
    compiled programs.
    """

    loss: Callable[..., Array]
    models: Model
    worst: bool = eqx.field(static=True)
    is_pure: bool = eqx.field(static=True, default=True)

    def __call__(self, design: PyTree) -> Float[Array, ""]:
        return self._over_models(design)

    def _over_models(self, *arguments: Any) -> Float[Array, ""]:
        if not self.models.stack_shape:
            return self.loss(self.models, *arguments)
        losses = lax.map(lambda model: self.loss(model, *arguments), self.models)
        if is_eager(losses) and np.isnan(losses).any():
            index = int(np.isnan(losses).argmax())
            try:
                self.loss(jax.tree.map(lambda leaf: leaf[index], self.models), *arguments)
            except ValueError as error:
                raise ValueError(f"Model {index}: {error}") from error
        # Unlike `max`, a sum never drops a NaN.
        return losses.max() + 0 * losses.sum() if self.worst else losses.mean()


class RandomObjective(Objective):
    def __call__(self, design: PyTree, key: PRNGKeyArray) -> Float[Array, ""]:  # type: ignore[override]
        return self._over_models(design, key)


def over_models(loss: Callable[..., Array], models: Models, *, worst: bool = False) -> Objective:
    """Make an objective of your own loss, over plausible models.

    Args:
        loss: `loss(model, design)` returns one number. A random one takes a key as well.
        models: one model, a list of them, or a stack such as `posterior` gives.
        worst: whether to take the worst case over the models, rather than the mean.

    Returns:
        An objective for `tune`.

    Examples:
        >>> from jaxtemporal import designs, models
        >>> queues = [models.queue(10), models.queue(10, (0.3, 0.35))]
        >>> objective = over_models(lambda model, _: treatment_effect(model), queues, worst=True)
        >>> print(f"{objective(designs.Bernoulli()):.2f}")
        1.73
    """
    kind = RandomObjective if takes_key(loss, 2) else Objective
    return kind(loss, _stacked(models), bool(worst), is_pure=False)


def variance(models: Models, *, worst: bool = False) -> Objective:
    """The limit of n · Var(MLE), Σ π² σ² / κ, summed over the effects.

    Args:
        models: one model, a list of them, or a stack such as `posterior` gives.
        worst: whether to take the worst case over the models, rather than the mean.

    Returns:
        An objective for `tune`.

    Examples:
        >>> from jaxtemporal import designs, models
        >>> print(f"{variance(models.queue(10))(designs.Bernoulli()):.1f}")
        1082.6
    """
    return Objective(_variance, _stacked(models), bool(worst))


def mse(
    models: Models,
    estimator: Estimator | None = None,
    *,
    steps: int = 100_000,
    start: Start = None,
    worst: bool = False,
) -> Objective:
    """The mean squared error that `exact_error` gives, summed over the effects.

    Args:
        models: one model, a list of them, or a stack such as `posterior` gives.
        estimator: `MLE()` by default. To tune a burn-in too, leave it out, and tune a pair
            (design, estimator).
        steps: the length of a run.
        start: as in `simulate`.
        worst: whether to take the worst case over the models, rather than the mean.

    Returns:
        An objective for `tune`.

    Examples:
        >>> from jaxtemporal import designs, models
        >>> print(f"{mse(models.queue(10))(designs.Bernoulli()):.4f}")
        0.0108
    """
    loss = eqx.Partial(
        _mse, estimator=estimator, steps=jnp.int32(as_count(steps, "steps")), start=start
    )
    return Objective(loss, _stacked(models), bool(worst))


def simulated_mse(
    models: Models,
    estimator: Estimator | None = None,
    *,
    steps: int = 100_000,
    replications: int = 256,
    start: Start = None,
    worst: bool = False,
) -> Objective:
    """The mean squared error of fresh runs at each call, with its gradient by the score function.

    It is for what has no formula, such as the MLE in a short run. A failed run counts as the worst
    of the others, or as an estimate of zero if that is worse. The design must draw at every step,
    or for windows of one length with probabilities that ignore the state.

    Args:
        models: one model, a list of them, or a stack such as `posterior` gives.
        estimator: `MLE()` by default. To tune a burn-in too, leave it out, and tune a pair
            (design, estimator).
        steps: the length of a run.
        replications: the runs at each call.
        start: as in `simulate`.
        worst: whether to take the worst case over the models, rather than the mean.

    Returns:
        A random objective for `tune`, which takes a design and a key.

    Examples:
        >>> from jaxtemporal import designs, models
        >>> objective = simulated_mse(models.queue(10))
        >>> print(f"{objective(designs.Bernoulli(), jax.random.key(0)):.2f}")
        0.01
    """
    loss = eqx.Partial(
        _simulated_mse,
        estimator=estimator,
        steps=jnp.int32(as_count(steps, "steps")),
        replications=as_count(replications, "replications", least=2),
        start=start,
    )
    return RandomObjective(loss, _stacked(models), bool(worst))


def takes_key(function: Callable[..., Any], others: int, has_key: bool = False) -> bool:
    """Whether the function needs an argument after so many others, or accepts a key at hand."""
    signature = inspect.signature(function)
    try:
        signature.bind(*[None] * others)
    except TypeError:
        return True
    return has_key and list(signature.parameters)[others : others + 1] == ["key"]


def _variance(model: Model, design: Design) -> Array:
    return exact_error(model, design, MLE(), steps=MOST_STEPS).variance.sum() * float(MOST_STEPS)


def _mse(model: Model, tuned: PyTree, *, estimator: Estimator | None, **options: Any) -> Array:
    return exact_error(model, *_pair(tuned, estimator), **options).mse.sum()


def _pair(tuned: PyTree, estimator: Estimator | None) -> tuple[Design, Estimator]:
    if not isinstance(tuned, tuple | list):
        return tuned, MLE() if estimator is None else estimator
    if len(tuned) != 2 or estimator is not None:
        raise ValueError(
            "Tune a design, or a pair (design, estimator) if the objective has no estimator."
        )
    return tuned[0], tuned[1]


def _stacked(models: Models) -> Model:
    if isinstance(models, Model) and len(models.stack_shape) <= 1:
        return models
    if not isinstance(models, list | tuple) or not models:
        raise TypeError(
            f"models must be a model, a stack or a list of them, not {type(models).__name__}."
        )
    for model in models:
        check_model(model)
    forms = {(x.transitions.shape, x.num_features, jax.tree.structure(x)) for x in models}
    if len(forms) > 1:
        raise ValueError(
            "The models must have the same arms, states, features and pattern of moves."
        )
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *map(_by_edge, models))


def _by_edge(model: Model) -> Model:
    def spread(leaf: Array) -> Array:
        return by_edge(model, leaf) if leaf.ndim > 1 and leaf is not model.features else leaf

    return jax.tree.map(spread, model)


def _simulated_mse(
    model: Model, tuned: PyTree, key: Array, *, estimator: Estimator | None, **options: Any
) -> Float[Array, ""]:
    """The mean squared error of fresh runs, with its gradient by the score function.

    A run that drew arm a in state x D(a,x) times has score Σ D ∇log p, and the mean loss has
    gradient E[loss · score]. Taking the other runs' mean from each loss lowers that estimate's
    noise, and adds no bias.
    """
    design, estimator = _pair(tuned, estimator)
    plan = make_plan(model, design, options["steps"])
    policy, schedule = normalised_policy(plan.policy), schedule_of(plan.design)
    if schedule is None or not schedule.is_regular:
        policy, _ = no_derivative(
            (policy, plan.design),
            f"The simulated error of {type(design).__name__}",
            "Tune a Markov, Bernoulli or Switchback design.",
        )
    if _reads_propensities(estimator, model):
        policy = no_derivative(
            policy,
            f"The simulated error of {type(estimator).__name__}, which reads the chances,",
            "Use objectives.mse.",
        )
    fixed = jax.tree.map(lambda x: x if is_eager(x) else lax.stop_gradient(x), plan.design)
    runs = simulate(key, model, fixed, estimator, **options)

    effect = jnp.ravel(treatment_effect(model))
    losses = ((runs.estimate.reshape(len(runs.status), -1) - effect[None]) ** 2).sum(axis=1)
    losses = jnp.where(runs.status == 0, losses, jnp.maximum(jnp.nanmax(losses), (effect**2).sum()))
    draws = runs.visits.astype(policy.dtype)
    log_policy = jnp.log(jnp.where(policy > 0, policy, 1))
    if schedule is not None and schedule.window is not None:
        # Visits tell how many windows each arm had, but not the states in which they opened.
        draws = jnp.ceil(draws.sum(axis=2, keepdims=True) / schedule.width.astype(draws.dtype))
        log_policy = _state_free(log_policy)
    # Zero in value, with the score as its gradient.
    scores = (draws * (log_policy - lax.stop_gradient(log_policy))[None]).sum(axis=(1, 2))
    return losses.mean() + ((losses - losses.mean()) * scores).sum() / (len(losses) - 1)


@jax.custom_jvp
def _state_free(table: Float[Array, "A S"]) -> Float[Array, "A 1"]:
    """A table's first column. Its derivative is NaN unless all columns are the same."""
    return table[:, :1]


@_state_free.defjvp
def _state_free_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (table,), (change,) = primals, tangents
    return table[:, :1], change[:, :1] * jnp.where((table == table[:, :1]).all(), 1, jnp.nan)


def _reads_propensities(estimator: Estimator, model: Model) -> bool:
    """Whether a given run's estimate may move with the probabilities, which the score misses."""
    if (form := linear_form_of(estimator)) is not None:
        return form.weighted
    shape = RunShape.of(model)
    block = shape.placeholder()

    def read(propensity: Array) -> PyTree:
        return estimator.update(estimator.init(shape), block._replace(propensity=propensity))

    return not needs_only_tally(estimator) and reads_argument(read, block.propensity)
