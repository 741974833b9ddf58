"""How long must an experiment run? Every answer counts the bias.

Each function uses `exact_error` and a normal law, or with a key, 4,096 simulated runs. Simulate
for a design that has no formula, or to check a run too short for large-n values.
"""

import contextlib
import math
from collections.abc import Callable

import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from .._backend import is_eager
from .._base import MOST_STEPS, as_scalar, format_numbers
from ..designs import Design
from ..estimators import Estimator
from ..inference import POWER
from ..markov import Model, treatment_effect
from ._outlook import outlook

# One trial of this length takes about a minute and a half.
_MOST_SIMULATED_STEPS = 20_000_000
_FIRST_GUESS = 4096


def power(
    model: Model,
    design: Design,
    estimator: Estimator | None = None,
    *,
    steps: float | Array = 100_000,
    key: PRNGKeyArray | None = None,
) -> Array:
    """Find the probability that the 95% interval excludes zero, on the side of the true effect.

    For an effect τ > 0, with bias b and standard deviation s, it is about Φ((τ + b) / s − 1.96).

    Args:
        model: the system.
        design: how arms are assigned.
        estimator: how a run is analysed; `MLE()` by default.
        steps: the length of the run.
        key: to answer from 4,096 simulated runs, in place of `exact_error` and a normal law.

    Returns:
        The power, for each treatment if there are several.

    Examples:
        >>> from jaxtemporal import designs, models
        >>> print(f"{power(models.queue(10, (0.3, 0.31)), designs.Bernoulli()):.2f}")
        0.44
    """
    return outlook(model, design, estimator, steps, key).power(treatment_effect(model))


def detectable_effect(
    model: Model,
    design: Design,
    estimator: Estimator | None = None,
    *,
    steps: float | Array = 100_000,
    power: ArrayLike = POWER,
    key: PRNGKeyArray | None = None,
) -> Array:
    """Find the least effect, of either sign, that a run would detect with this power.

    It is about |b| + (1.96 + Φ⁻¹(power)) s, with the bias b and standard deviation s held at those
    of the model given.

    Args:
        model: the system.
        design: how arms are assigned.
        estimator: how a run is analysed; `MLE()` by default.
        steps: the length of the run.
        power: as `power` defines it.
        key: to answer from 4,096 simulated runs, in place of `exact_error` and a normal law.

    Returns:
        The effect's size, for each treatment if there are several.

    Examples:
        >>> from jaxtemporal import designs, models
        >>> print(f"{detectable_effect(models.queue(10), designs.Bernoulli()):.2f}")
        0.29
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
    """Find how long a run must be for every effect to have this power, or this width.

    Args:
        model: the system.
        design: how arms are assigned.
        estimator: how a run is analysed; `MLE()` by default.
        power: as `power` defines it. The default is 0.8, unless a width is given.
        width: of the 95% interval, widened if need be to cover the truth in spite of the bias.
        key: to answer from 4,096 simulated runs, in place of `exact_error` and a normal law.

    Returns:
        The number of steps, found by bisection.

    Raises:
        ValueError: if no run is long enough, as when the bias is too large.

    Examples:
        >>> from jaxtemporal import designs, models
        >>> print(round(steps_needed(models.queue(10), designs.Bernoulli(), width=0.5), -3))
        67000
    """
    if not is_eager(model, design, estimator, power, width, key):
        raise TypeError("steps_needed searches in Python, and cannot run under jit, vmap or grad.")
    if power is None and width is None:
        power = POWER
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


def _check_power(power: ArrayLike) -> None:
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
