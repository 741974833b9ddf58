"""Telling a stack of designs or estimators, as `jax.vmap` makes it, from a single one.

A stack has the class of its members, and the same leading axes on all its arrays. A single part
may look like that too. So the axes are counted from what its fields are declared to hold, and
since a user's declarations may be loose or missing, from whether it runs as it is.
"""

import dataclasses
import inspect
import itertools
import operator
from collections.abc import Iterator
from typing import Any, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..designs import Design, adapts
from ..estimators import Estimator, RunShape
from ..inference import check_estimate
from ..markov import System
from ..simulation import make_plan
from ._fingerprint import is_users

_SCALARS = int, float, bool, "int", "float", "bool"


def members(stack: Any, shape: tuple[int, ...]) -> list[Any]:
    """Each member of a stack with these leading axes."""
    arrays, rest = eqx.partition(stack, eqx.is_array)
    picked = (jax.tree.map(operator.itemgetter(at), arrays) for at in np.ndindex(shape))
    return [eqx.combine(each, rest) for each in picked]


def unstacked(part: Design | Estimator, system: System, steps: int) -> list[Any]:
    """The members of a stack, or the part alone. The system is one that it is to run on."""
    shapes = [leaf.shape for leaf in jax.tree.leaves(part) if eqx.is_array(leaf)]
    axes = map(set, zip(*shapes, strict=False))
    shared = tuple(size for (size,) in itertools.takewhile(lambda sizes: len(sizes) == 1, axes))
    declared = min(_declared_depths(part), default=None)
    if not shared or declared == 0 or 0 in shared:
        return [part]
    depths = [*([declared] if declared else []), *range(len(shared) + 1)]
    for depth in depths:
        if _runs(members(part, (1,) * len(shared[:depth]))[0], system, steps):
            return members(part, shared[:depth]) if depth else [part]
    # It will fail again in the sweep, which says why.
    return members(part, shared[:declared]) if declared else [part]


def _declared_depths(node: object) -> Iterator[int]:
    """The number of axes that were added, according to each field that can tell."""
    if (shape := getattr(node, "stack_shape", None)) is not None:
        yield len(shape)
    elif isinstance(node, eqx.Module):
        for field in dataclasses.fields(node):
            if not eqx.is_array(value := getattr(node, field.name)):
                yield from _declared_depths(value)
            elif (rank := _declared_rank(type(node), field)) is not None:
                yield max(value.ndim - rank, 0)


def _declared_rank(kind: type, field: dataclasses.Field) -> int | None:
    options = [each for each in get_args(field.type) or [field.type] if each is not type(None)]
    for option in options:
        if isinstance(axes := getattr(option, "dim_str", None), str):  # one of jaxtyping's
            return None if "*" in axes or "..." in axes else len(axes.split())
    # In the package's own classes, `int | Array` is one number that may be traced.
    owner = next(each for each in kind.__mro__ if field.name in inspect.get_annotations(each))
    return 0 if not is_users(owner) or all(each in _SCALARS for each in options) else None


def _runs(part: Design | Estimator, system: System, steps: int) -> bool:
    """Whether the part's methods give what a single one's must. Their rules are only traced."""
    shape, zero = RunShape.of(system), jnp.int32(0)
    try:
        if isinstance(part, Estimator):
            block = shape.placeholder()
            before = jax.eval_shape(lambda: part.init(shape))
            after = jax.eval_shape(lambda: part.update(part.init(shape), block))
            jax.eval_shape(lambda sums: check_estimate(part.finish(sums), shape.num_arms), after)
            return _shapes(before) == _shapes(after)
        design, policy = make_plan(system, part, steps)
        found = jax.eval_shape(lambda: (design.decide(zero, zero), design.next_update(zero)))
        if adapts(design):
            updated = jax.eval_shape(lambda: design.update(policy, shape.empty_tally()))
            return updated.shape == policy.shape and not any(_shapes(found))
        return not any(_shapes(found))
    except (TypeError, ValueError, IndexError):
        return False


def _shapes(tree: Any) -> list[tuple[int, ...]]:
    return [leaf.shape for leaf in jax.tree.leaves(tree)]
