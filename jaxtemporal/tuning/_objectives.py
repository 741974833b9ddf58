"""Ready objectives for `tune`, on one model or over several."""

import inspect
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from .._backend import is_eager
from .._base import MOST_STEPS, as_count
from ..designs import Design
from ..estimators import MLE, Estimator
from ..exact import exact_error
from ..markov import Model, by_edge, check_model
from ._score import scored_mse


class Objective(eqx.Module):
    """A loss of a model and a design, as its mean or its worst over the models."""

    loss: Callable[..., Array]
    models: Model
    worst: bool = eqx.field(static=True)

    def __call__(self, design: Any) -> Float[Array, ""]:
        return self._over_models(design)

    def _over_models(self, *arguments: Any) -> Float[Array, ""]:
        if self.models.transitions.ndim == 3:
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
    def __call__(self, design: Any, key: PRNGKeyArray) -> Float[Array, ""]:  # type: ignore[override]
        return self._over_models(design, key)


def over_models(loss: Callable[..., Array], models: Any, *, worst: bool = False) -> Objective:
    """The mean of `loss(model, design)` over plausible models, or its worst.

    Args:
        loss: returns one number. A random one takes a key as its third argument.
        models: one model, a list of them, or a stack such as `posterior` gives.
        worst: whether to take the worst case.
    """
    kind = RandomObjective if takes_key(loss, 2) else Objective
    return kind(loss, _stacked(models), bool(worst))


def variance(models: Any, *, worst: bool = False) -> Objective:
    """The limit of n · Var(MLE), summed over the effects. The arguments are as in `over_models`."""
    return over_models(_variance, models, worst=worst)


def mse(
    models: Any,
    estimator: Estimator | None = None,
    *,
    steps: int = 100_000,
    start: Any = None,
    worst: bool = False,
) -> Objective:
    """The mean squared error of `exact_error`, summed over the effects.

    To tune a burn-in as well, leave out the estimator, and tune a pair (design, estimator).
    """
    loss = eqx.Partial(
        _mse, estimator=estimator, steps=jnp.int32(as_count(steps, "steps")), start=start
    )
    return Objective(loss, _stacked(models), bool(worst))


def simulated_mse(
    models: Any,
    estimator: Estimator | None = None,
    *,
    steps: int = 100_000,
    replications: int = 256,
    start: Any = None,
    worst: bool = False,
) -> Objective:
    """The same from fresh simulations at each call, with its gradient by the score function.

    It is for what has no formula, such as the MLE in a short run. A failed run counts as the worst
    of the others, or as an estimate of zero if that is worse.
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


def _mse(model: Model, tuned: Any, *, estimator: Estimator | None, **options: Any) -> Array:
    return exact_error(model, *_pair(tuned, estimator), **options).mse.sum()


def _simulated_mse(
    model: Model, tuned: Any, key: Array, *, estimator: Estimator | None, **options: Any
) -> Array:
    return scored_mse(key, model, *_pair(tuned, estimator), **options)


def _pair(tuned: Any, estimator: Estimator | None) -> tuple[Design, Estimator]:
    if not isinstance(tuned, tuple | list):
        return tuned, MLE() if estimator is None else estimator
    if len(tuned) != 2 or estimator is not None:
        raise ValueError(
            "Tune a design, or a pair (design, estimator) if the objective has no estimator."
        )
    return tuned[0], tuned[1]


def _stacked(models: Any) -> Model:
    if isinstance(models, Model) and models.transitions.ndim <= 4:
        return models
    if not isinstance(models, list | tuple) or not models:
        raise TypeError(
            f"models must be a model, a stack or a list of them, not {type(models).__name__}."
        )
    for model in models:
        check_model(model)
    if len({(model.transitions.shape, jax.tree.structure(model)) for model in models}) > 1:
        raise ValueError("The models must have the same arms, states and pattern of moves.")
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *map(_by_edge, models))


def _by_edge(model: Model) -> Model:
    return jax.tree.map(lambda leaf: by_edge(model, leaf) if leaf.ndim > 1 else leaf, model)
