"""What designs and estimators share: how each tells the rest of the package about itself.

A part's methods say what it *does*. It may also make *promises* about that, which buy formulas and
speed: an estimator may promise that it is a weighted sum of rewards, for example. Nothing asks a
part for its class, so a user's part gets all that a built-in one does by making the same promises.
"""

import enum
from collections.abc import Mapping
from typing import Any, ClassVar

import equinox as eqx
import jax
import numpy as np


class Domain(enum.Enum):
    """The values over which `tune` may move a field.

    Attributes:
        FIXED: none; the field stays as it is.
        REAL: any real numbers.
        PROBABILITIES: one probability, or distributions along the first axis. A field left as
            None starts at 0.5.
        POSITIVE_INTEGER: 1, 2, 3 and so on.
        NONNEGATIVE_INTEGER: 0, 1, 2 and so on.

    Examples:
        >>> from jaxtemporal import designs
        >>> designs.Switchback(10).tunable_fields()["window"].name
        'POSITIVE_INTEGER'
    """

    FIXED = enum.auto()
    REAL = enum.auto()
    PROBABILITIES = enum.auto()
    POSITIVE_INTEGER = enum.auto()
    NONNEGATIVE_INTEGER = enum.auto()


class Part(eqx.Module):
    """A design or an estimator.

    Attributes:
        avoids_lapack: a promise to make no batched LAPACK call, which spares a search for one.
    """

    avoids_lapack: ClassVar[bool] = False

    def tunable_fields(self) -> Mapping[str, Domain]:
        """Say how `tune` may move each field.

        Returns:
            Domains by field name. In any other field, floats are `REAL` and the rest is `FIXED`.
        """
        return {}


# The methods of the two contracts that say what a part does.
_BEHAVIOUR = {
    *("plan", "init", "decide", "as_schedule", "window_length", "arm_probabilities"),
    *("next_update", "revise"),
    *("update", "update_lanes", "finish"),
}


def promised(part: Part, name: str, *arguments: object) -> Any:
    """The value of the part's attribute or method of this name, or None if it no longer holds.

    A subclass inherits a promise only while it overrides none of the part's behaviour. Otherwise a
    `SampleAverage` with a new `finish` would be given the formulas of the old one.
    """
    for kind in type(part).__mro__:
        if name in vars(kind):
            promise = getattr(part, name)
            return promise(*arguments) if callable(promise) else promise
        if _BEHAVIOUR & vars(kind).keys():
            break
    return None


def check_fields(part: Part) -> None:
    """Name a field that JAX cannot trace."""
    for path, leaf in jax.tree.leaves_with_path(part):
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
            raise TypeError(
                f"{type(part).__name__}{jax.tree_util.keystr(path)} is {leaf!r}, not a number or "
                "an array. Declare the field with equinox.field(static=True)."
            )
