"""What an experiment runs on. A `Model` is a table of moves, and a `Simulator` a step function."""

import abc
import copy
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from .._base import Printable
from ._pattern import Pattern


class System(Printable):
    """What an experiment runs on, as a design sees it: a `Model` or a `Simulator`.

    A design's `plan` and `init` are given the system. These attributes are all that they can rely
    on. A design that needs the true transitions must check that it has a `Model`.

    Attributes:
        num_arms: A, the number of arms. Arm 0 is the control.
        num_states: S, the number of states that an experiment can observe.
        num_features: F, the number of real features that describe a state to an estimator.
        num_covariates: C, the number of real numbers that come with each reward.
        num_units: the number of units that run side by side, each with its own arm.
        dtype: the floating-point type of the rewards, and so of all work on them.
        pattern: the moves that can be observed, which a `Tally` needs.
        stack_shape: the leading axes that `jax.vmap` has added: none for a single system.

    Examples:
        >>> import jax.numpy as jnp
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

    @property
    def num_covariates(self) -> int:
        """C."""
        return 0

    @property
    def num_units(self) -> int:
        """U."""
        return 1

    def with_fields(self, **fields: Any) -> Self:
        """A copy with these fields in place of its own, unchecked."""
        changed = copy.copy(self)
        vars(changed).update(fields)
        return changed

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
