"""What tracing tells of a user's code, and a function fixed as it was when it was traced."""

import copy
import hashlib
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr
from jaxtyping import Array

from ._devices import on_cpu
from ._draws import evaluate

# The operations that XLA can compile inside `as_one_kernel`: arithmetic, reshaping and look-ups.
_IN_ONE_KERNEL = frozenset(
    """abs add and broadcast_in_dim concatenate convert_element_type div dynamic_slice eq gather ge
    gt iota le lt max min mul ne neg not or rem reshape select_n sign slice squeeze sub""".split()  # noqa: SIM905
)


def fits_one_kernel(function: Callable[..., object], *arguments: object) -> bool:
    """Whether a loop that calls this function may be compiled by `as_one_kernel`."""

    def fits(jaxpr: Jaxpr) -> bool:
        return all(
            fits(step.params["jaxpr"].jaxpr)
            if step.primitive.name == "jit"
            else step.primitive.name in _IN_ONE_KERNEL
            for step in jaxpr.eqns
        )

    return fits(jax.make_jaxpr(function)(*arguments).jaxpr)


def calls_lapack(function: jax.stages.Wrapped, *arguments: object) -> bool:
    """Whether a jitted function calls LAPACK, and so must not run on several threads at once.

    A batched LAPACK call blocks one of XLA's threads until others have done its work. When every
    thread does so at once, the process hangs for good (jaxlib 0.10).
    """
    return on_cpu() and "lapack_" in function.lower(*arguments).as_text()


def depends_on_argument(function: Callable[[Any], tuple], argument: Any) -> tuple[bool, ...]:
    """Whether each of a function's arrays is worked out from its argument."""
    jaxpr = jax.make_jaxpr(function)(argument).jaxpr
    reached = set(map(id, jaxpr.invars))
    for step in jaxpr.eqns:
        if reached.intersection(map(id, step.invars)):
            reached.update(map(id, step.outvars))
    return tuple(id(each) in reached for each in jaxpr.outvars)


class _Program:
    """Traced operations, which are equal if their lowered text is."""

    def __init__(self, jaxpr: Any, forms: Any) -> None:
        results: Any = jax.tree.structure(forms)
        self.jaxpr, self.results, self._structure = jaxpr, forms, results
        inputs = [each.aval for each in (*jaxpr.constvars, *jaxpr.invars)]
        forms = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in inputs]
        text = jax.jit(self.run, keep_unused=True).lower(*forms).as_text()
        # The text does not say which Python function a callback calls.
        text += f"{results}{id(jaxpr) if 'callback' in text else ''}"
        self.digest = hashlib.sha256(text.encode()).hexdigest()

    def run_quickly(self, *inputs: Array) -> Any:
        return self._as_results(evaluate(self.jaxpr, *inputs))

    def run(self, *inputs: Array) -> Any:
        closed = len(self.jaxpr.constvars)
        return self._as_results(jax.core.eval_jaxpr(self.jaxpr, inputs[:closed], *inputs[closed:]))

    def _as_results(self, flat: list[Array]) -> Any:
        return self._structure.unflatten(flat)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Program) and self.digest == other.digest


class Traced(eqx.Module):
    """A user's function, fixed as it is now, with its arrays and floats as leaves.

    `jit` knows a function by its identity, so it would miss a change in a global or an attribute
    that the function reads. This one is known by its operations instead. It takes arguments of the
    shapes and dtypes that it was traced with.
    """

    numbers: list[Array]
    program: _Program = eqx.field(static=True)

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        own, rest = eqx.partition(function, lambda x: eqx.is_array(x) or isinstance(x, float))

        def call(own: Any, arguments: tuple) -> Any:
            return eqx.combine(own, rest)(*arguments)

        closed, results = jax.make_jaxpr(call, return_shape=True)(own, arguments)
        self.numbers = [*map(jnp.asarray, (*closed.consts, *jax.tree.leaves(own)))]
        self.program = _Program(closed.jaxpr, results)

    @property
    def results(self) -> Any:
        """The shapes and dtypes of what it returns."""
        return self.program.results

    def only_first(self, count: int) -> "Traced":
        """The function as if it ended once it had these first results."""
        if len(self.results) <= count:
            return self
        jaxpr, results, shorter = self.program.jaxpr, self.results[:count], copy.copy(self)
        kept = jaxpr.outvars[: len(jax.tree.leaves(results))]
        steps = list(jaxpr.eqns)
        while steps and not set(map(id, kept)).intersection(map(id, steps[-1].outvars)):
            steps.pop()
        vars(shorter)["program"] = _Program(jaxpr.replace(eqns=steps, outvars=kept), results)
        return shorter

    def __call__(self, *arguments: Any) -> Any:
        return self.program.run_quickly(*self.numbers, *jax.tree.leaves(arguments))
