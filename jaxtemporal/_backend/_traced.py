"""A user's function, fixed as it is now, with its arrays and floats as leaves.

`jit` knows a function by its identity, so it would miss a change in a global or an attribute that
the function reads. A traced one is known by its operations instead.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array


class _Program:
    def __init__(self, jaxpr: Any, results: Any) -> None:
        self._jaxpr, self._results = jaxpr, results
        inputs = [each.aval for each in (*jaxpr.constvars, *jaxpr.invars)]
        forms = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in inputs]
        text = jax.jit(self.run, keep_unused=True).lower(*forms).as_text()
        # The text does not say which Python function a callback calls.
        text += f"{results}{id(jaxpr) if 'callback' in text else ''}"
        self._digest = hashlib.sha256(text.encode()).hexdigest()

    def run(self, *inputs: Array) -> Any:
        closed = len(self._jaxpr.constvars)
        flat = jax.core.eval_jaxpr(self._jaxpr, inputs[:closed], *inputs[closed:])
        return self._results.unflatten(flat)

    def __repr__(self) -> str:
        return self._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Program) and self._digest == other._digest


class Traced(eqx.Module):
    """It takes arguments of the shapes and dtypes that it was traced with."""

    numbers: list[Array]
    program: _Program = eqx.field(static=True)

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        own, rest = eqx.partition(function, lambda x: eqx.is_array(x) or isinstance(x, float))

        def call(own: Any, arguments: tuple) -> Any:
            return eqx.combine(own, rest)(*arguments)

        closed, results = jax.make_jaxpr(call, return_shape=True)(own, arguments)
        self.numbers = [*map(jnp.asarray, (*closed.consts, *jax.tree.leaves(own)))]
        self.program = _Program(closed.jaxpr, jax.tree.structure(results))

    def __call__(self, *arguments: Any) -> Any:
        return self.program.run(*self.numbers, *jax.tree.leaves(arguments))
