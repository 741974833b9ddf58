"""A system known only by its step function, and by what an experiment would observe of it."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from .._backend import Traced, is_eager
from .._base import as_count, float_dtype
from ._model import System
from ._pattern import DENSE, MOST_DENSE_STATES, Pattern

_MOST_ARMS = 1024


class Simulator(System):
    """Your own system, for `simulate`, `sweep` and `sample_path`. Both functions are pure JAX.

    The observation need not be Markov. Designs and estimators see it as the state.

    The functions are fixed as they are now. New arrays in them never compile anew, and nor do the
    floats of an Equinox module or a `jax.tree_util.Partial`.

    Args:
        step: `step(key, state, arm)` gives the next state and a reward. A state is any pytree.
        observe: `observe(state)` gives a whole number from 0 to `num_states` − 1.
        initial: a state to start from.
        num_states: the number of observations, up to 1,024.
        num_arms: the number of arms.
        warm_up: the steps of arm 0 that each run takes from `initial` before it is observed.

    >>> def step(key, level, arm):
    ...     level = 0.9 * level + jnp.where(arm == 1, 1.0, 0.0) + jax.random.normal(key)
    ...     return level, level
    >>> Simulator(step, lambda level: jnp.digitize(level, jnp.arange(10.0)), 0.0, num_states=11)
    Simulator(2 arms, 11 observations)
    """

    step: Traced
    observe: Traced
    initial: Any
    warm_up: Array
    num_states: int = eqx.field(static=True)
    num_arms: int = eqx.field(static=True)
    dtype: np.dtype = eqx.field(static=True)

    def __init__(
        self,
        step: Callable[..., Any],
        observe: Callable[[Any], Any],
        initial: Any,
        *,
        num_states: int,
        num_arms: int = 2,
        warm_up: int = 1000,
    ) -> None:
        if not (callable(step) and callable(observe)):
            raise TypeError(f"step and observe must be functions, not {step!r} and {observe!r}.")
        self.num_states = as_count(num_states, "num_states", most=MOST_DENSE_STATES)
        self.num_arms = as_count(num_arms, "num_arms", 2, _MOST_ARMS)
        self.warm_up = jnp.int32(as_count(warm_up, "warm_up", least=0))
        self.initial, reward = _checked_step(step, initial)
        self.dtype = float_dtype(reward)
        self.step = Traced(step, *step_inputs(self.initial))
        self.observe = Traced(observe, self.initial)
        first = jax.eval_shape(lambda: self.observe(self.initial))
        if getattr(first, "shape", None) != () or first.dtype.kind not in "iub":
            raise TypeError(f"observe must return one integer, not {_describe(first)}.")

    @property
    def pattern(self) -> Pattern:
        return DENSE

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return self.warm_up.shape

    def __repr__(self) -> str:
        if not is_eager(self):
            return super().__repr__()
        return f"Simulator({self.num_arms} arms, {self.num_states} observations)"


def step_inputs(state: Any) -> tuple[PRNGKeyArray, Any, Array]:
    """Arguments to trace a step with."""
    return jax.random.key(0, impl="threefry2x32"), state, jnp.int32(0)


def _checked_step(step: Any, initial: Any) -> tuple[Any, Any]:
    """The first state, in the dtypes that `step` settles on, and the form of a reward."""
    try:
        initial = jax.tree.map(jnp.asarray, initial)
    except TypeError:
        raise TypeError(f"initial must be a state, made of arrays, not {initial!r}.") from None
    following, _ = _form_of_step(step, initial)
    initial = jax.tree.map(_widened, initial, following)
    following, reward = _form_of_step(step, initial)
    if _describe(following) != _describe(initial):
        raise TypeError(f"step turns a state of {_describe(initial)} into {_describe(following)}.")
    if getattr(reward, "shape", None) != () or jnp.issubdtype(reward.dtype, jnp.complexfloating):
        raise TypeError(f"step's reward must be one real number, not {_describe(reward)}.")
    return initial, reward


def _form_of_step(step: Any, state: Any) -> tuple[Any, Any]:
    result = jax.eval_shape(lambda inputs: step(*inputs), step_inputs(state))
    if type(result) not in (tuple, list) or len(result) != 2:
        raise TypeError(f"step must return a pair (next state, reward), not {_describe(result)}.")
    before, after = (
        (jax.tree.structure(x), [*map(jnp.shape, jax.tree.leaves(x))]) for x in (state, result[0])
    )
    if before != after:
        raise TypeError(
            f"step must return a state like the one it is given, {_describe(state)}, and then "
            f"the reward. Its first result is {_describe(result[0])}."
        )
    return result[0], result[1]


def _widened(leaf: Array, form: Any) -> Array:
    """A start of 0 may stand for 0.0, but 0.5 must not become 0."""
    truncates = jnp.issubdtype(leaf.dtype, jnp.floating) > jnp.issubdtype(form.dtype, jnp.floating)
    return leaf if truncates else jax.lax.convert_element_type(leaf, form.dtype)


def _describe(tree: Any) -> str:
    return str(jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", tree)).replace("'", "")
