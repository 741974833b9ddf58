"""The designs to choose from: each one's bias, noise and power, and the choice among them."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._base import MOST_STEPS
from ...designs import Design, Markov, Switchback
from ...estimators import MLE, SampleAverage
from ...exact import Normal, exact_error, outlook
from ...inference import thresholds
from ...markov import Model
from ._evidence import Noise

SWITCHBACK, WITH_MLE, BY_STATE = "switchback", "switchback, MLE", "by state, MLE"


class Option(NamedTuple):
    """A design and its estimator, at the planned duration.

    Attributes:
        design: its kind, as the table names it.
        window, burn_in: in steps.
        bias, error: the estimate's bias and standard error.
        windows: how many the experiment will have.
        doubt: the relative standard error of `error`, where that was measured on the log.
    """

    design: str
    window: int
    burn_in: int
    bias: float
    error: float
    windows: float
    doubt: float = 0

    @property
    def rmse(self) -> float:
        return math.hypot(self.bias, self.error)


class Horizon(NamedTuple):
    """The experiment's length in steps of all units, and as a multiple of the history's."""

    steps: int
    histories: float


class Forecast(NamedTuple):
    """Switchbacks' errors. The log measures the noise, and models say what the treatment adds.

    Attributes:
        assumed: the experiment's model, or None if it has no carryover.
        logged: the model of the log itself.
        pilot_window: a pilot's window, the only length at which it shows the noise. Else None.
    """

    noise: Noise
    horizon: Horizon
    assumed: Model | None
    logged: Model | None
    pilot_window: int | None

    def switchbacks(self, window: int, burn_ins: list[int]) -> Iterator[Option]:
        variances, windows = self.noise.variances(window, burn_ins)
        future, measured_on = windows * self.horizon.histories, windows
        if piloted := self.assumed is not None and self.pilot_window:
            variances, measured_on = self.noise.variances(piloted, [0])
            variances *= len(burn_ins)
        for burn_in, variance in zip(burn_ins, variances, strict=True):
            bias = 0.0
            if self.assumed is not None and self.logged is not None:
                bias, modelled = self._error(self.assumed, window, burn_in)
                _, seen = self._error(self.logged, piloted or window, 0 if piloted else burn_in)
                variance *= modelled / seen if seen > 0 else 1
            error, doubt = math.sqrt(variance / self.horizon.histories), (2 * measured_on) ** -0.5
            yield Option(SWITCHBACK, window, burn_in, bias, error, future, doubt)

    def _error(self, model: Model, window: int, burn_in: int) -> tuple[float, float]:
        """The bias, and n times the variance."""
        steps = min(max(self.horizon.steps, thresholds.FEWEST_COINS * window), MOST_STEPS)
        error = exact_error(model, Switchback(window), SampleAverage(burn_in), steps=steps)
        return float(error.bias), steps * float(error.variance)


def with_mle(model: Model, design: Design, window: int, horizon: Horizon) -> Iterator[Option]:
    """The design as the MLE would analyse it, or nothing if the run is too short for a fit."""
    with contextlib.suppress(ValueError):
        steps = min(horizon.steps, MOST_STEPS)
        seen = outlook(model, design, MLE(), steps, None)
        assert isinstance(seen, Normal)
        error = float(seen.deviation) * math.sqrt(steps / horizon.steps)
        name = BY_STATE if isinstance(design, Markov) else WITH_MLE
        yield Option(name, window, 0, 0.0, error, horizon.steps / window)


def choose(options: list[Option], current: Option | None) -> Option:
    """The smallest change of design that comes near the least error, allowing for doubt."""

    def at_worst(option: Option) -> float:
        return math.hypot(option.bias, option.error * (1 + 2 * option.doubt))

    bar = min(map(at_worst, options)) / (1 - thresholds.LEAST_WORTHWHILE_GAIN)
    if current and math.hypot(current.bias, current.error * (1 - current.doubt)) <= bar:
        return current
    near = [each for each in options if at_worst(each) <= bar]
    order = SWITCHBACK, WITH_MLE, BY_STATE
    return min(near, key=lambda each: (order.index(each.design), at_worst(each)))


def power(options: list[Option], effect: float, effects: np.ndarray) -> np.ndarray:
    """Each option's power at each effect. Its bias is taken to be proportional to the effect."""
    seen = _shown(options, effect)[:, None] * abs(effects)
    with jax.enable_x64():
        return np.asarray(_power(_normals(options, 1), seen)) * (seen >= 0)


def detectable(options: list[Option], effect: float, longer: np.ndarray | float = 1) -> np.ndarray:
    """The least true effect that each option would find, were it run so many times longer."""
    with jax.enable_x64(), np.errstate(divide="ignore", invalid="ignore"):
        least = np.asarray(_detectable(_normals(options, longer), thresholds.POWER))
        shown = _shown(options, effect)
        return np.where(shown > thresholds.LEAST_SHARE_SHOWN, least / shown, np.inf)


def times_longer(options: list[Option], effect: float) -> np.ndarray:
    """How many times the planned duration each option needs to find the effect."""
    least = np.array([thresholds.FEWEST_COINS / each.windows for each in options])
    longer = np.maximum(least, 1)
    # The degrees of freedom grow with the length, but so slowly that this iteration converges.
    for _ in range(8):
        longer = np.maximum(longer * (detectable(options, effect, longer) / effect) ** 2, least)
        finite = np.isfinite(longer)
        longer = np.where(finite, longer, 1)
    return np.where(finite, longer, np.inf)


_power = jax.jit(jax.vmap(Normal.power))
_detectable = jax.jit(jax.vmap(Normal.detectable, (0, None)))


def _shown(options: list[Option], effect: float) -> np.ndarray:
    """The share of the effect that each option's estimate shows."""
    return 1 + np.array([each.bias for each in options]) / effect


def _normals(options: list[Option], longer: np.ndarray | float) -> Normal:
    errors, windows = np.array([(each.error, each.windows) for each in options]).T
    degrees = np.maximum(windows * longer - 2, 1)
    fields = 0 * degrees, errors / np.sqrt(longer), degrees, np.ones_like(degrees)
    return Normal(*map(jnp.asarray, fields))
