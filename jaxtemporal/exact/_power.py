"""How long must an experiment run? Every answer counts the bias.

Each function starts from `exact_error` and a normal law. These hold only in a run that is long for
its system, so a plain call checks any other against runs simulated from a fixed key. The formula's
answer stands if they agree with it, and theirs replaces it if not. With a key of the caller's, the
answer is simulated alone, which serves a design that has no formula. A simulator never has one.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from .._backend import is_eager
from .._base import MOST_STEPS, as_count, as_scalar, format_numbers
from ..designs import Design
from ..estimators import Estimator
from ..inference import POWER
from ..markov import Family, Model, System, check_system, model_of, treatment_effect
from ._normality import is_long
from ._outlook import (
    REPLICATIONS,
    Normal,
    ShortRunError,
    Simulated,
    normal_outlook,
    outlook,
    simulated_outlook,
)

# One trial of this length takes about a minute and a half.
_MOST_SIMULATED_STEPS = 20_000_000
_FIRST_GUESS = 4096
# Fitting a run costs about as much as this many steps for each of the model's edges.
_STEPS_AN_EDGE = 30
# A simulator's step costs about this many of a model's.
_STEPS_A_CALL = 50
# From this length on, a simulator's bias is taken to be all that a longer run would have.
_LASTING_BIAS_STEPS = 2**16
_CHECKING_SEED = 0x5EED
# A simulation contradicts a formula if they differ by more than so many of its standard errors.
_DISAGREEMENT = 2.5


def power(
    model: System,
    design: Design,
    estimator: Estimator | None = None,
    *,
    steps: float | Array = 100_000,
    key: PRNGKeyArray | None = None,
) -> Array:
    """Find the probability that the 95% interval excludes zero, on the side of the true effect.

    For an effect τ > 0, with bias b and standard deviation s, it is about Φ((τ + b) / s − 1.96).
    A run that is short for its system is checked by simulation. Under `jit`, `vmap` or `grad` the
    formula answers alone.

    Args:
        model: the system. A `Simulator` has no formula, so its runs alone answer.
        design: how arms are assigned.
        estimator: how a run is analysed; by default as in `simulate`.
        steps: the length of the run.
        key: to answer from 4,096 simulated runs, in place of `exact_error` and a normal law.

    Returns:
        The power, for each treatment if there are several.

    Examples:
        >>> from jaxtemporal import designs, models
        >>> print(f"{power(models.queue(10, (0.3, 0.31)), designs.Bernoulli()):.2f}")
        0.44
    """
    formula, runs = _outlooks(model, design, estimator, steps, key)
    effect = _effect(model, runs)
    if formula is None or runs is None:
        return _either(formula, runs).power(effect)
    said, seen = formula.power(effect), runs.power(effect)
    return jnp.where(abs(said - seen) <= _DISAGREEMENT * runs.noise(seen), said, seen)


def detectable_effect(
    model: System,
    design: Design,
    estimator: Estimator | None = None,
    *,
    steps: float | Array = 100_000,
    power: ArrayLike = POWER,
    key: PRNGKeyArray | None = None,
) -> Array:
    """Find the least effect, of either sign, that a run would detect with this power.

    It is about |b| + (1.96 + Φ⁻¹(power)) s, with the bias b and standard deviation s held at those
    of the model given. A short run is checked by simulation, as in `power`.

    Args:
        model: the system. A `Simulator` has no formula, so its runs alone answer.
        design: how arms are assigned.
        estimator: how a run is analysed; by default as in `simulate`.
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
    formula, runs = _outlooks(model, design, estimator, steps, key)
    if formula is None or runs is None or not is_eager(power):
        return _either(formula, runs).detectable(power)
    said, slack = formula.detectable(power), _DISAGREEMENT * float(runs.noise(power))
    least, most = (
        runs.detectable(min(max(float(np.asarray(power)) + x, 0.0), 1.0)) for x in (-slack, slack)
    )
    return jnp.where((least <= said) & (said <= most), said, runs.detectable(power))


def steps_needed(
    model: System,
    design: Design,
    estimator: Estimator | None = None,
    *,
    power: float | None = None,
    width: float | None = None,
    key: PRNGKeyArray | None = None,
) -> int:
    """Find how long a run must be for every effect to have this power, or this width.

    Args:
        model: the system. A `Simulator` has no formula, so its runs alone answer.
        design: how arms are assigned.
        estimator: how a run is analysed; by default as in `simulate`.
        power: as `power` defines it. The default is 0.8, unless a width is given.
        width: of the 95% interval, widened if need be to cover the truth in spite of the bias.
        key: to answer from 4,096 simulated runs, in place of `exact_error` and a normal law.

    Returns:
        The number of steps, found by bisection. A short run is simulated, as in `power`.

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
    check_system(model)
    if power is not None:
        _check_power(power)
        if isinstance(model, Model | Family) and not np.all(treatment_effect(model)):
            raise ValueError("The model's effect is zero, so no run finds it. Ask for a width.")
    if width is not None and not 0 < as_scalar(width, "width") < math.inf:
        raise ValueError(f"width must be a number above 0, not {width}.")

    aim = f"a width of {width:g}" if power is None else f"a power of {power:.0%}"
    if not isinstance(model, Model | Family):
        return _simulated_steps_needed((model, design, estimator), key, power, width, aim)
    experiment, effect = (model, design, estimator), treatment_effect(model)

    def surplus(seen: Normal | Simulated) -> float:
        return _surplus(seen, effect, power, width)

    def by_formula(steps: int) -> bool:
        return surplus(normal_outlook(*experiment, steps)) >= 0

    @functools.cache
    def by_runs(steps: int) -> float:
        formula, runs = _outlooks(*experiment, steps, key, most_unbounded=1)
        return surplus(_either(runs, formula))

    most = MOST_STEPS if key is None else _MOST_SIMULATED_STEPS
    try:
        guess = _least_steps(by_formula, _FIRST_GUESS, most, 1e-4)
    except (TypeError, ValueError):
        if key is None:
            raise
        guess = _FIRST_GUESS
    # A formula spares minutes of simulating towards an aim out of reach.
    if guess is not None:
        if key is None and (
            not _needs_check(model, normal_outlook(*experiment, guess), guess)
            or abs(by_runs(guess)) <= _DISAGREEMENT
        ):
            return guess
        if (steps := _least_steps(lambda n: by_runs(n) >= 0, guess, most, 0.01)) is not None:
            return steps
    last = outlook(*experiment, most, None if guess is None else key)
    raise _out_of_reach(aim, most, most, last, effect)


def _simulated_steps_needed(
    experiment: tuple[System, Design, Estimator | None],
    key: Array | None,
    power: float | None,
    width: float | None,
    aim: str,
) -> int:
    """With no formula to rule out an aim, each trial is asked whether the longest run could do."""
    most = _MOST_SIMULATED_STEPS

    def is_enough(steps: int) -> bool:
        seen = _outlooks(*experiment, steps, key)[1]
        assert seen is not None
        effect, deviation = seen.truth.estimate, seen.errors.std(axis=0)
        if _surplus(seen, effect, power, width) >= 0:
            return True
        doubt = _DISAGREEMENT * (
            seen.truth.standard_error + deviation / math.sqrt(len(seen.errors))
        )
        bias = jnp.sign(seen.bias) * jnp.maximum(abs(seen.bias) - doubt, 0)
        one = jnp.ones_like(deviation).min()
        longest = Normal(bias, deviation * math.sqrt(steps / most), jnp.inf * one, one)
        is_hopeless = _surplus(longest, effect, power, width) < 0
        is_unknown = power is not None and (abs(effect) <= seen.truth.upper - effect).any()
        if steps >= _LASTING_BIAS_STEPS and is_unknown:
            raise _OutOfReachError(
                "The simulator's effect cannot be told from zero, so no run is known to find it. "
                "Ask for a width, or give the Simulator its effect."
            )
        if steps == most or (steps >= _LASTING_BIAS_STEPS and is_hopeless):
            raise _out_of_reach(aim, most, steps, seen, effect)
        return False

    return _least_steps(is_enough, _FIRST_GUESS, most, 0.03) or most


def _surplus(
    seen: Normal | Simulated, effect: Array, power: float | None, width: float | None
) -> float:
    """How far the hardest aim is exceeded, in a simulation's standard errors."""
    runs = len(seen.errors) if isinstance(seen, Simulated) else REPLICATIONS
    leads = []
    if power is not None:
        leads.append((np.asarray(seen.power(effect)) - power) / math.sqrt(power * (1 - power)))
    if width is not None:
        # The 95% quantile of R normal errors has a relative standard error of about 1 / √R.
        leads.append(1 - np.asarray(seen.width()) / width)
    return float(np.min(leads)) * math.sqrt(runs)


class _OutOfReachError(ValueError):
    """No run is long enough."""


def _out_of_reach(
    aim: str, most: int, steps: int, seen: Normal | Simulated, effect: Array
) -> _OutOfReachError:
    return _OutOfReachError(
        f"No run of up to {most:,} steps reaches {aim}. At {steps:,} steps the bias is "
        f"{format_numbers(seen.bias)} and the width {format_numbers(seen.width())}, for an effect "
        f"of {format_numbers(effect)}. Longer windows, a burn-in, the MLE or LSTD lessen a bias."
    )


def _effect(model: Any, runs: Simulated | None) -> Array:
    return treatment_effect(model) if runs is None else runs.truth.estimate


def _check_power(power: ArrayLike) -> None:
    if is_eager(power) and not 0.05 < as_scalar(power, "power") < 1:
        raise ValueError(f"power must be above 0.05 and below 1, not {power}.")


def _outlooks(
    model: System,
    design: Design,
    estimator: Estimator | None,
    steps: Any,
    key: Array | None,
    most_unbounded: float = 0.5,
) -> tuple[Normal | None, Simulated | None]:
    """The formula's outlook if it has one, and a simulated one if that is asked for or needed.

    If the formula refuses the run, and more than `most_unbounded` of the simulated runs have no
    interval, its advice is of more use than a number, and the refusal stands.
    """
    if key is not None:
        return None, simulated_outlook(model, design, estimator, steps, key)

    def check() -> Simulated:
        # Fewer runs of a costly experiment keep a trial to seconds.
        is_cheap = is_eager(steps) and _cost(model, steps) <= _MOST_SIMULATED_STEPS / 10
        fixed, runs = jax.random.key(_CHECKING_SEED), REPLICATIONS // (1 if is_cheap else 4)
        return simulated_outlook(model, design, estimator, steps, fixed, runs)

    check_system(model)
    if not isinstance(model, Model | Family):
        return None, check()
    try:
        formula = normal_outlook(model, design, estimator, steps)
    except ShortRunError:
        if not is_eager(model, design, estimator) or _cost(model, steps) > _MOST_SIMULATED_STEPS:
            raise
        runs = check()
        if np.mean(np.isinf(runs.lower) & np.isinf(runs.upper)) > most_unbounded:
            raise
        return None, runs
    return formula, check() if _needs_check(model, formula, steps) else None


def _needs_check(model: Model | Family, formula: Normal, steps: Any) -> bool:
    if not is_eager(formula) or _cost(model, steps) > _MOST_SIMULATED_STEPS:
        return False
    return not (
        formula.has_many_windows and is_long(model_of(model), int(steps), formula.deviation)
    )


def _cost(model: System, steps: Any) -> int:
    """The work of simulating one run, in a model's steps."""
    if not isinstance(model, Model | Family):
        return as_count(steps, "steps") * model.num_units * _STEPS_A_CALL
    return int(steps) + _STEPS_AN_EDGE * model_of(model).transitions.size


def _either(*outlooks: Normal | Simulated | None) -> Normal | Simulated:
    return next(each for each in outlooks if each is not None)


def _least_steps(
    enough: Callable[[int], bool], guess: int, most: int, precision: float
) -> int | None:
    """Double or halve, and bisect. A run too short to be valid is not enough, unless all are."""

    def suffices(steps: int) -> bool:
        try:
            return enough(steps)
        except ValueError as error:
            if steps == most or isinstance(error, _OutOfReachError):
                raise
            return False

    if suffices(guess):
        short, long = guess // 2, guess
        while short and suffices(short):
            short, long = short // 2, short
    else:
        short, long = guess, min(2 * guess, most)
        while not suffices(long):
            if long == most:
                return None
            short, long = long, min(2 * long, most)
    while long - short > max(precision * long, 1):
        middle = max(math.isqrt(short * long), short + 1)
        short, long = (short, middle) if suffices(middle) else (middle, long)
    return long
