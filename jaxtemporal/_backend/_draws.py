"""The random numbers in a user's function, which take most of a typical step's time.

Two changes make them several times faster, and leave every number the same to the last bit.

- On a CPU, JAX spells its Threefry hash (Salmon, Moraes, Dror and Shaw, 2011) as a loop that XLA
  cannot fuse. `evaluate` writes it out.
- Whatever depends on the key alone is set apart by `split_draws`, and done for many steps at once.

Draws inside the function's own loops and branches are left to JAX.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var
from jaxtyping import Array

from ._rewriting import interpret

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)
# More numbers a step than this would fall out of the cache, and are drawn as they are needed.
MOST_DRAWS = 256


def split_draws(function: Callable[..., Any], key: Array, *rest: Any) -> tuple[Callable, Callable]:
    """Two functions, such that `use(draw(key), *rest)` is `function(key, *rest)`."""
    closed, results = jax.make_jaxpr(function, return_shape=True)(key, *rest)
    jaxpr, (key_var, *rest_vars) = closed.jaxpr, closed.jaxpr.invars
    random, late = {key_var}, set(rest_vars)
    before, after = [], []
    for step in jaxpr.eqns:
        inputs = {atom for atom in step.invars if isinstance(atom, Var)}
        if inputs & late or step.effects:
            late.update(step.outvars)
            after.append(step)
        elif inputs & random:
            random.update(step.outvars)
            before.append(step)
        else:
            before.append(step)
            after.append(step)
    used = [atom for step in after for atom in step.invars] + jaxpr.outvars
    draws = [*dict.fromkeys(atom for atom in used if isinstance(atom, Var) and atom in random)]
    if sum(each.aval.size for each in draws) > MOST_DRAWS:  # type: ignore[attr-defined]
        return lambda key: key, function

    def draw(key: Array) -> list[Array]:
        part = jaxpr.replace(invars=[key_var], outvars=draws, eqns=before)
        return jax.core.eval_jaxpr(part, closed.consts, key)

    def use(drawn: list[Array], *rest: Any) -> Any:
        part = jaxpr.replace(invars=[*draws, *rest_vars], eqns=after)
        flat = jax.core.eval_jaxpr(part, closed.consts, *drawn, *jax.tree.leaves(rest))
        return jax.tree.unflatten(jax.tree.structure(results), flat)

    return draw, use


def evaluate(jaxpr: Jaxpr, *inputs: Any) -> list[Any]:
    """Run traced operations on their constants and then their arguments, with our own hash."""
    return interpret(_draw, jaxpr, *inputs)


def _draw(step: JaxprEqn, *inputs: Any) -> Array | None:
    name, options = step.primitive.name, step.params
    if name == "random_split" and _is_threefry(inputs[0]):
        words = jnp.stack(_hash(inputs[0], options["shape"]), -1)
        return jax.random.wrap_key_data(words, impl="threefry2x32")
    if name == "random_bits" and options["bit_width"] == 32 and _is_threefry(inputs[0]):
        return operator.xor(*_hash(inputs[0], options["shape"]))
    return None


def _is_threefry(key: Array) -> bool:
    is_partitionable = jax.config.values["jax_threefry_partitionable"]
    return is_partitionable and jax.random.key_impl(key) == "threefry2x32"


def _hash(key: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Two words for each key, and each position in this shape."""
    data, whole = jax.random.key_data(key), (*key.shape, *shape)
    keys = [lax.broadcast_in_dim(data[..., at], whole, range(key.ndim)) for at in (0, 1)]
    keys.append(keys[0] ^ keys[1] ^ _PARITY)
    position = lax.broadcast(lax.iota(jnp.uint32, math.prod(shape)).reshape(shape), key.shape)
    left, right = keys[0], keys[1] + position
    for turn in range(1, 6):
        for bits in _ROTATIONS[1 - turn % 2]:
            left += right
            right = (right << bits | right >> 32 - bits) ^ left
        left, right = left + keys[turn % 3], right + keys[(turn + 1) % 3] + np.uint32(turn)
    return left, right
