"""The numbers in a design that can be tuned, as coordinates in which every value is valid."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._base import MOST_STEPS, is_ours
from ..designs import Bernoulli, Design, Markov, Switchback
from ..estimators import Estimator, SampleAverage

# Whole numbers are tuned as log(n + 4), in which a step of 1/4 is never less than one.
_OFFSET = 4
LATTICE = 0.25
LARGEST = float(MOST_STEPS)


class _Kind(enum.Enum):
    FIXED = enum.auto()
    REAL = enum.auto()
    CHANCE = enum.auto()
    CHANCES = enum.auto()
    WINDOW = enum.auto()
    BURN_IN = enum.auto()


_TUNABLE = Bernoulli, Markov, Switchback, SampleAverage
_FIELDS = {
    "probability": _Kind.CHANCES,
    "probabilities": _Kind.CHANCES,
    "window": _Kind.WINDOW,
    "burn_in": _Kind.BURN_IN,
}
_LEAST = {_Kind.WINDOW: 1, _Kind.BURN_IN: 0}


class Coordinates(NamedTuple):
    """Log-odds and other reals; and for whole numbers, the logarithm of their change."""

    reals: list[Array]
    wholes: Float[Array, " k"]


class Knobs(eqx.Module):
    """A design, or any pytree that holds designs and estimators, taken apart."""

    leaves: list[Any]
    kinds: tuple[_Kind, ...] = eqx.field(static=True)
    structure: Any = eqx.field(static=True)

    def __init__(self, design: Any) -> None:
        parts = jax.tree.leaves(design, is_leaf=lambda node: isinstance(node, Design | Estimator))
        if not any(isinstance(part, Design | Estimator) for part in parts):
            raise TypeError(
                "design must be a design, such as designs.Markov(probabilities), or a pair of a "
                f"design and an estimator, not {type(design).__name__}."
            )
        design = jax.tree.map(_spelled_out, design, is_leaf=is_ours)
        self.leaves, self.structure = jax.tree.flatten(design)
        self.kinds = tuple(_kinds(design))
        if set(self.kinds) <= {_Kind.FIXED}:
            names = " with ".join(type(part).__name__ for part in parts)
            raise TypeError(
                f"{names} is not differentiable: it has no chance, window or burn-in to tune. "
                "Tune a Markov, Bernoulli or Switchback design."
            )
        self.leaves = [
            leaf
            if kind is _Kind.FIXED
            else jnp.asarray(leaf, jnp.int32 if kind in _LEAST else None)
            for leaf, kind in zip(self.leaves, self.kinds, strict=True)
        ]

    def origin(self) -> Coordinates:
        """The design as it was given."""
        encode: dict[_Kind, Callable[[Array], Array]] = {
            _Kind.REAL: lambda x: x,
            _Kind.CHANCE: jax.scipy.special.logit,
            _Kind.CHANCES: jnp.log,
        }
        reals = [
            jnp.nan_to_num(encode[kind](leaf), posinf=_far(leaf), neginf=-_far(leaf))
            for leaf, kind in zip(self.leaves, self.kinds, strict=True)
            if kind in encode
        ]
        # Dropping weak types spares the optimiser's loop a change of type.
        reals = [jnp.asarray(real, real.dtype) for real in reals]
        return Coordinates(reals, jnp.zeros(len(self.given), float))

    def bounded(self, point: Coordinates) -> Coordinates:
        given, least = (each.astype(float) + _OFFSET for each in (self.given, self.least))
        wholes = jnp.clip(point.wholes, jnp.log(least / given), jnp.log(LARGEST / given))
        return point._replace(wholes=wholes)

    def whole_numbers(self, wholes: Float[Array, " k"]) -> Int[Array, " k"]:
        numbers = (self.given.astype(float) + _OFFSET) * jnp.exp(wholes) - _OFFSET
        return jnp.maximum(jnp.round(jnp.minimum(numbers, LARGEST)).astype(jnp.int32), self.least)

    def design(self, reals: list[Array], numbers: Any) -> Any:
        """The design with these coordinates and whole numbers."""
        next_real, next_number = iter(reals).__next__, iter(numbers).__next__

        def decode(leaf: Any, kind: _Kind) -> Any:
            if kind is _Kind.FIXED:
                return leaf
            if kind in _LEAST:
                return next_number()
            real = next_real()
            if kind is _Kind.CHANCE:
                return jax.nn.sigmoid(jnp.clip(real, -_far(real), _far(real)))
            if kind is _Kind.CHANCES:
                return jax.nn.softmax(
                    jnp.maximum(real - real.max(axis=0, keepdims=True), -2 * _far(real)), axis=0
                )
            return real

        return self.structure.unflatten(map(decode, self.leaves, self.kinds))

    @property
    def given(self) -> Int[Array, " k"]:
        """The whole numbers, as they came."""
        pairs = zip(self.leaves, self.kinds, strict=True)
        return jnp.array([leaf for leaf, kind in pairs if kind in _LEAST], jnp.int32)

    @property
    def least(self) -> Int[Array, " k"]:
        return jnp.array([_LEAST[kind] for kind in self.kinds if kind in _LEAST], jnp.int32)


def _far(like: Array) -> float:
    """Log-odds at which a chance is still told apart from 1."""
    return -0.8 * float(np.log(jnp.finfo(like.dtype).eps))


def _spelled_out(node: Any) -> Any:
    """With an even coin in place of a default one, which has no number to tune."""
    if type(node) is Bernoulli and node.probability is None:
        return Bernoulli(0.5)
    if type(node) is Switchback and node.order == "random" and node.probability is None:
        return Switchback(node.window, probability=0.5)
    return node


def _kinds(node: Any) -> list[_Kind]:
    """One for each leaf. A subclass of ours keeps the bounds of the fields that it inherits."""
    if not isinstance(node, _TUNABLE) and is_ours(node):
        return [_Kind.FIXED] * len(jax.tree.leaves(node))
    if node is None:
        return []
    if jax.tree_util.all_leaves([node]):
        return [_Kind.REAL if eqx.is_inexact_array_like(node) else _Kind.FIXED]
    kinds = []
    for (key,), child in jax.tree.leaves_with_path(node, is_leaf=lambda part: part is not node):
        kind = _FIELDS.get(key.name) if isinstance(node, _TUNABLE) else None
        if kind is None or child is None:
            kinds += _kinds(child)
        else:
            kinds.append(_Kind.CHANCE if kind is _Kind.CHANCES and not child.ndim else kind)
    return kinds
