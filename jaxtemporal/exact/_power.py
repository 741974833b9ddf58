"""How long must an experiment run? Every answer counts the bias.

Each function uses `exact_error` and a normal law, or with a key, 4,096 simulated runs. Simulate
for a design that has no formula, or to check a run too short for large-n values.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from .._backend import is_eager
from .._base import MOST_STEPS, as_scalar, format_numbers
from ..designs import Design
from ..estimators import Estimator
from ..markov import Model, treatment_effect
from ._outlook import outlook

_MOST_SIMULATED_STEPS = 20_000_000
_FIRST_GUESS = 4096


def power(
    model: Model,
    design: Design,
    estimator: Estimator | None = None,
    *,
    steps: Any = 100_000,
    key: PRNGKeyArray | None = None,
) -> Array:
    """The chance that the 95% interval excludes zero, on the side of the model's true effect."""
    return outlook(model, design, estimator, steps, key).power(treatment_effect(model))


def detectable_effect(
    model: Model,
    design: Design,
    estimator: Estimator | None = None,
    *,
    steps: Any = 100_000,
    power: ArrayLike = 0.8,
    key: PRNGKeyArray | None = None,
) -> Array:
    """The least effect, of either sign, that would be found with this power.

    The bias and the noise are held at those of the model given.
    """
    _check_power(power)
    return outlook(model, design, estimator, steps, key).detectable(power)


def steps_needed(
    model: Model,
    design: Design,
    estimator: Estimator | None = None,
    *,
    power: float | None = None,
    width: float | None = None,
    key: PRNGKeyArray | None = None,
) -> int:
    """The steps after which every effect has this power, or is known to within this width.

    Args:
        model: the system.
        design: how arms are assigned.
        estimator: how a run is analysed; `MLE()` by default.
        power: as `power` defines it. The default is 0.8, unless a width is given.
        width: of the 95% interval, widened if need be to cover the truth in spite of the bias.
        key: to answer by simulation.

    >>> from jaxtemporal import designs, models
    >>> print(round(steps_needed(models.queue(10), designs.Bernoulli(), width=0.5), -3))
    67000
    """
    if not is_eager(model, design, estimator, power, width, key):
        raise TypeError("steps_needed searches in Python, and cannot run under jit, vmap or grad.")
    if power is None and width is None:
        power = 0.8
    effect = treatment_effect(model)
    if power is not None:
        _check_power(power)
        if not np.all(effect):
            raise ValueError("The model's effect is zero, so no run finds it. Ask for a width.")
    if width is not None and not 0 < as_scalar(width, "width") < math.inf:
        raise ValueError(f"width must be a number above 0, not {width}.")

    def enough(steps: int, key: Array | None = key) -> bool:
        seen = outlook(model, design, estimator, steps, key)
        powerful = power is None or np.all(seen.power(effect) >= power)
        return bool(powerful and (width is None or np.all(seen.width() <= width)))

    most, precision = (MOST_STEPS, 1e-4) if key is None else (_MOST_SIMULATED_STEPS, 0.01)
    hopeless = False
    # Where there is a formula, it spares minutes of simulating towards an aim out of reach.
    with contextlib.suppress(TypeError, ValueError):
        hopeless = not enough(most, None)
    if not hopeless and (steps := _least_steps(enough, most, precision)) is not None:
        return steps
    last = outlook(model, design, estimator, most, None if hopeless else key)
    aim = f"a width of {width:g}" if power is None else f"a power of {power:.0%}"
    raise ValueError(
        f"No run of up to {most:,} steps reaches {aim}. At that length the bias is "
        f"{format_numbers(last.bias)} and the width {format_numbers(last.width())}, for an "
        f"effect of {format_numbers(effect)}. Longer windows, a burn-in or the MLE lessen a bias."
    )


def _check_power(power: Any) -> None:
    if is_eager(power) and not 0.05 < as_scalar(power, "power") < 1:
        raise ValueError(f"power must be above 0.05 and below 1, not {power}.")


def _least_steps(enough: Callable[[int], bool], most: int, precision: float) -> int | None:
    """Grow, and then bisect. A run too short to be valid is not enough, unless all are invalid."""

    def suffices(steps: int) -> bool:
        try:
            return enough(steps)
        except ValueError:
            if steps == most:
                raise
            return False

    short, long = 1, _FIRST_GUESS
    while not suffices(long):
        if long == most:
            return None
        short, long = long, min(4 * long, most)
    while long - short > max(precision * long, 1):
        middle = max(math.isqrt(short * long), short + 1)
        short, long = (short, middle) if suffices(middle) else (middle, long)
    return long
