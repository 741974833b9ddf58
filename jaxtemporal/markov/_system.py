"""What an experiment runs on: the `System` contract, and a user's own `Simulator`.

The other kind of system, a table of transitions, is the `Model`.
"""

import abc
from collections.abc import Callable
from typing import TYPE_CHECKING

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from .._backend import Traced, is_eager
from .._base import Printable, as_count, float_dtype
from ._pattern import DENSE, MOST_DENSE_STATES, Pattern


class System(Printable):
    """What an experiment runs on, as a design sees it: a `Model` or a `Simulator`.

    A design's `plan` and `init` are given the system. These attributes are all that they can rely
    on. A design that needs the true transitions must check that it has a `Model`.

    Attributes:
        num_arms: A, the number of arms. Arm 0 is the control.
        num_states: S, the number of states that an experiment can observe.
        num_features: F, the number of real features that describe a state to an estimator.
        dtype: the floating-point type of the rewards, and so of all work on them.
        pattern: the moves that can be observed, which a `Tally` needs.
        stack_shape: the leading axes that `jax.vmap` has added: none for a single system.

    Examples:
        >>> import jaxtemporal as jt
        >>> def fair_coin(system):
        ...     return jnp.full((system.num_arms, system.num_states), 0.5, system.dtype)
        >>> fair_coin(jt.models.two_state()).tolist()
        [[0.5, 0.5], [0.5, 0.5]]
    """

    @property
    @abc.abstractmethod
    def stack_shape(self) -> tuple[int, ...]: ...

    @property
    def num_features(self) -> int:
        """F. Unless the system has features of its own, the only one is the state's number."""
        return 1

    # A subclass may give these as fields, which properties here would hide at run time.
    if TYPE_CHECKING:

        @property
        def num_arms(self) -> int: ...
        @property
        def num_states(self) -> int: ...
        @property
        def dtype(self) -> np.dtype: ...
        @property
        def pattern(self) -> Pattern: ...


# A simulator's tally is dense, with A · S · S entries, so both counts are bounded.
_MOST_ARMS = 1024

Step = Callable[[PRNGKeyArray, PyTree, Array], tuple[PyTree, ArrayLike]]


class Simulator(System):
    """Your own system, given by its step function, for `simulate`, `sweep` and `sample_path`.

    Designs and estimators see only `observe(state)`, which need not be Markov.

    Both functions are pure JAX, and are traced once, here: a later change to a global that they
    read has no effect. Simulators that differ only in their arrays share compiled code, as do those
    that differ in the floats of an Equinox module or a `jax.tree_util.Partial`.

    Args:
        step: `step(key, state, arm)` gives the next state and a reward. A state is any pytree.
        observe: `observe(state)` gives a whole number from 0 to `num_states` − 1.
        initial: a state to start from.
        num_states: the number of observations, up to 1,024.
        num_arms: the number of arms.
        warm_up: the steps of arm 0 that each run takes from `initial` before it is observed.

    Raises:
        TypeError: if `step` or `observe` returns something of the wrong structure, shape or dtype.

    Examples:
        >>> import jaxtemporal as jt
        >>> def step(key, level, arm):
        ...     level = 0.9 * level + jnp.where(arm == 1, 1.0, 0.0) + jax.random.normal(key)
        ...     return level, level
        >>> def observe(level):
        ...     return jnp.digitize(level, jnp.arange(10.0))
        >>> jt.Simulator(step, observe, 0.0, num_states=11)
        Simulator(2 arms, 11 observations)
    """

    step: Traced
    observe: Traced
    initial: PyTree
    warm_up: Array
    num_states: int = eqx.field(static=True)
    num_arms: int = eqx.field(static=True)
    dtype: np.dtype = eqx.field(static=True)

    def __init__(
        self,
        step: Step,
        observe: Callable[[PyTree], ArrayLike],
        initial: PyTree,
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


def step_inputs(state: PyTree) -> tuple[PRNGKeyArray, PyTree, Array]:
    """Arguments to trace a step with."""
    return jax.random.key(0, impl="threefry2x32"), state, jnp.int32(0)


def _checked_step(step: Step, initial: PyTree) -> tuple[PyTree, jax.ShapeDtypeStruct]:
    """The first state, cast to the dtypes that `step` returns, and a reward's shape and dtype."""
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


def _form_of_step(step: Step, state: PyTree) -> tuple[PyTree, jax.ShapeDtypeStruct]:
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


def _widened(leaf: Array, form: jax.ShapeDtypeStruct) -> Array:
    """The leaf in the dtype of `form`: 0 may become 0.0, but 0.5 must not become 0."""
    truncates = jnp.issubdtype(leaf.dtype, jnp.floating) > jnp.issubdtype(form.dtype, jnp.floating)
    return leaf if truncates else jax.lax.convert_element_type(leaf, form.dtype)


def _describe(tree: PyTree) -> str:
    return str(jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", tree)).replace("'", "")
