"""The designs to choose from, each with its bias and noise, and the choice among them."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from ..._base import MOST_STEPS
from ...designs import Design, Markov, Switchback
from ...estimators import MLE, SampleAverage
from ...exact import Normal, exact_error, outlook
from ...markov import Model
from ._noise import Noise

SWITCHBACK, WITH_MLE, BY_STATE = "switchback", "switchback, MLE", "by state, MLE"
# A change of design must cut the error by this share to be worth making.
_WORTHWHILE = 0.1
FEWEST_FUTURE_WINDOWS = 12


class Option(NamedTuple):
    """A design at the planned duration. `doubt` is the relative error of its standard error."""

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
        pilot_window: a pilot shows the noise of its own windows alone.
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
                _, seen = self._error(
                    self.logged, *((piloted, 0) if piloted else (window, burn_in))
                )
                variance *= modelled / seen if seen > 0 else 1
            error, doubt = math.sqrt(variance / self.horizon.histories), (2 * measured_on) ** -0.5
            yield Option(SWITCHBACK, window, burn_in, bias, error, future, doubt)

    def _error(self, model: Model, window: int, burn_in: int) -> tuple[float, float]:
        """The bias, and n times the variance."""
        steps = min(max(self.horizon.steps, FEWEST_FUTURE_WINDOWS * window), MOST_STEPS)
        error = exact_error(model, Switchback(window), SampleAverage(burn_in), steps=steps)
        return float(error.bias), steps * float(error.variance)


def with_mle(model: Model, design: Design, window: int, horizon: Horizon) -> Iterator[Option]:
    """Nothing, if the run is too short to fit the model."""
    with contextlib.suppress(ValueError):
        steps = min(horizon.steps, MOST_STEPS)
        seen = outlook(model, design, MLE(), steps, None)
        assert isinstance(seen, Normal)
        error = float(seen.deviation) * math.sqrt(steps / horizon.steps)
        name = BY_STATE if isinstance(design, Markov) else WITH_MLE
        yield Option(name, window, 0, 0.0, error, horizon.steps / window)


def choose(options: list[Option], current: Option | None) -> Option:
    """The least change that comes near the least error, allowing for the doubt in each."""

    def at_worst(option: Option) -> float:
        return math.hypot(option.bias, option.error * (1 + 2 * option.doubt))

    bar = min(map(at_worst, options)) / (1 - _WORTHWHILE)
    if current and math.hypot(current.bias, current.error * (1 - current.doubt)) <= bar:
        return current
    near = [each for each in options if at_worst(each) <= bar]
    order = SWITCHBACK, WITH_MLE, BY_STATE
    return min(near, key=lambda each: (order.index(each.design), at_worst(each)))
