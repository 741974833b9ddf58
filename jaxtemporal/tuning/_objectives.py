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

from .._backend import is_eager
from .._base import MOST_STEPS, as_count
from ..designs import Design
from ..estimators import Estimator
from ..exact import exact_error
from ..markov import Family, Model, Simulator, System, by_edge, check_system
from ..simulation import Start, estimator_for, true_effect
from ._simulated import simulated_error

Models = System | Sequence[System]

# A simulator's true effect is found once, from this seed.
_TRUTH_SEED = 0x7207


class Objective(eqx.Module):
    """A loss of a model and a design, as its mean or its worst over the models.

    `is_pure` promises that the loss reads nothing but its arguments, so that `tune` may reuse its
    compiled programs.
    """

    loss: Callable[..., Array]
    models: System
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
        >>> from jaxtemporal import designs, models, treatment_effect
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
    return Objective(_variance, _tables(models), bool(worst))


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
    return Objective(loss, _tables(models), bool(worst))


def simulated_mse(
    models: Models,
    estimator: Estimator | None = None,
    *,
    steps: int = 100_000,
    replications: int = 256,
    start: Start = None,
    worst: bool = False,
) -> Objective:
    """The mean squared error of fresh runs at each call, with an estimate of its gradient.

    It is for what has no formula: a simulator, or the MLE in a short run. A failed run counts as
    the worst of the others, or as an estimate of zero if that is worse. The gradient comes from as
    many runs again, of designs a little to either side, so any design and estimator will do.

    Args:
        models: one model or simulator, a list of them, or a stack such as `posterior` gives.
            Simulators in a list may differ only in their numbers.
        estimator: by default as in `simulate`. To tune its own numbers too, leave it out, and tune
            a pair (design, estimator).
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
    steps = as_count(steps, "steps")
    loss = eqx.Partial(
        _simulated_mse,
        estimator=estimator,
        steps=jnp.int32(steps),
        replications=as_count(replications, "replications", least=2),
        start=start,
    )
    return RandomObjective(loss, _with_effects(_stacked(models), steps), bool(worst))


def takes_key(function: Callable[..., Any], others: int, has_key: bool = False) -> bool:
    """Whether the function needs an argument after so many others, or accepts a key at hand."""
    signature = inspect.signature(function)
    try:
        signature.bind(*[None] * others)
    except TypeError:
        return True
    return has_key and list(signature.parameters)[others : others + 1] == ["key"]


def _variance(model: Model, design: Design) -> Array:
    return exact_error(model, design, steps=MOST_STEPS).variance.sum() * float(MOST_STEPS)


def _mse(model: Model, tuned: PyTree, *, estimator: Estimator | None, **options: Any) -> Array:
    return exact_error(model, *_pair(model, tuned, estimator), **options).mse.sum()


def _simulated_mse(
    system: System, tuned: PyTree, key: Array, *, estimator: Estimator | None, **options: Any
) -> Array:
    return simulated_error(key, system, *_pair(system, tuned, estimator), **options)


def _pair(system: System, tuned: PyTree, estimator: Estimator | None) -> tuple[Design, Estimator]:
    if not isinstance(tuned, tuple | list):
        return tuned, estimator_for(system, estimator)
    if len(tuned) != 2 or estimator is not None:
        raise ValueError(
            "Tune a design, or a pair (design, estimator) if the objective has no estimator."
        )
    return tuned[0], tuned[1]


def _stacked(models: Models) -> System:
    if isinstance(models, System) and len(models.stack_shape) <= 1:
        return models
    if not isinstance(models, list | tuple) or not models:
        raise TypeError(
            f"models must be a model, a stack or a list of them, not {type(models).__name__}."
        )
    for model in models:
        check_system(model)
    alike = [_by_edge(each) if isinstance(each, Model) else each for each in models]
    if len({(jax.tree.structure(x), *map(jnp.shape, jax.tree.leaves(x))) for x in alike}) > 1:
        raise ValueError(
            "The models must have the same arms, states, features and pattern of moves. Families "
            "and simulators must share their functions, and differ only in their numbers."
        )
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *alike)


def _tables(models: Models) -> Model | Family:
    if not isinstance(stack := _stacked(models), Model | Family):
        raise TypeError("A simulator has no formulas. Use objectives.simulated_mse.")
    return stack


def _with_effects(systems: System, steps: int) -> System:
    """Simulators that know their effects, which would otherwise be simulated at every call."""
    if not isinstance(systems, Simulator):
        return systems

    def effect(index: tuple[int, ...]) -> Array:
        member = jax.tree.map(lambda leaf: leaf[index], systems)
        return true_effect(jax.random.key(_TRUTH_SEED), member, steps).estimate

    effects = jnp.stack([*map(effect, np.ndindex(systems.stack_shape))])
    return systems.with_fields(effect=effects.reshape(*systems.stack_shape, -1))


def _by_edge(model: Model) -> Model:
    def spread(leaf: Array) -> Array:
        return by_edge(model, leaf) if leaf.ndim > 1 and leaf is not model.features else leaf

    return jax.tree.map(spread, model)
