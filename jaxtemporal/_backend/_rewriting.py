"""Running a user's traced operations, with some of them spelled in a way that XLA makes faster."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Var
from jaxtyping import Array

from ._devices import on_cpu
from ._kernels import fused_sum

# A product with a matrix of more entries than this is worth a call to a library.
_MOST_FUSED_ENTRIES = 512


def interpret(rule: Callable[..., Array | None], jaxpr: Jaxpr, *inputs: Any) -> list[Any]:
    """`rule(operation, *its inputs)` gives an operation's result, or None to leave it to JAX."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atom: Any) -> Any:
        return values[atom] if isinstance(atom, Var) else atom.val

    def apply(step: JaxprEqn) -> list[Any]:
        inputs = [*map(read, step.invars)]
        if step.primitive.name == "jit":
            return interpret(
                rule, step.params["jaxpr"].jaxpr, *step.params["jaxpr"].consts, *inputs
            )
        if (result := rule(step, *inputs)) is not None:
            return [result]
        # The way to bind one operation changes between JAX's releases, but this does not.
        variables = [*dict.fromkeys(atom for atom in step.invars if isinstance(atom, Var))]
        alone = jaxpr.replace(constvars=[], invars=variables, outvars=step.outvars, eqns=[step])
        return jax.core.eval_jaxpr(alone, (), *map(read, variables))

    for step in jaxpr.eqns:
        values.update(zip(step.outvars, apply(step), strict=True))
    return [*map(read, jaxpr.outvars)]


def with_fused_products(function: Callable[[Array], Array], argument: Array) -> Array:
    """Call a small network. On a CPU, a library takes 50 µs over each of its products."""
    if not on_cpu():
        return function(argument)
    closed = jax.make_jaxpr(function)(argument)
    return interpret(_fused_product, closed.jaxpr, *closed.consts, argument)[0]


def _fused_product(step: JaxprEqn, *factors: Array) -> Array | None:
    if step.primitive.name != "dot_general" or min(x.size for x in factors) > _MOST_FUSED_ENTRIES:
        return None
    contracted, batched = step.params["dimension_numbers"]
    if len(contracted[0]) != 1 or batched[0]:
        return None
    dtype = step.outvars[0].aval.dtype  # type: ignore[attr-defined]
    left, right = (
        jnp.moveaxis(jnp.asarray(each, dtype), axis, 0)
        for each, (axis,) in zip(factors, contracted, strict=True)
    )
    terms = left.reshape(len(left), -1, 1) * right.reshape(len(right), 1, -1)
    return fused_sum(terms, 0).reshape(*left.shape[1:], *right.shape[1:])
