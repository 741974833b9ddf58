"""The noise of a difference in means, measured on the history itself. No model enters it."""

from collections.abc import Sequence

import numpy as np

from .._clock import DAY, HOUR, MINUTE, SECOND
from .._log import Log, starts_of

# With fewer, a window's noise would be too roughly measured to compare.
FEWEST_WINDOWS = 32
_LENGTHS = [
    *(count * size for size in (SECOND, MINUTE) for count in (1, 2, 5, 10, 15, 30)),
    *(count * HOUR for count in (1, 2, 3, 6, 12)),
    *(count * DAY for count in (1, 2, 7, 14)),
]
_COUNTS = [digit * 10**power for power in range(5) for digit in (1, 2, 5)]


def round_windows(log: Log, longest: float) -> list[int]:
    """Windows, in steps, that someone might really choose."""
    step = log.clock.step
    lengths = [length // step for length in _LENGTHS if log.clock.dated and length % step == 0]
    return [each for each in sorted({1, *(lengths or _COUNTS)}) if each <= longest]


class Noise:
    """Under a fair coin for each window, the variance is 4 Σ (window's sum)² / (steps kept)².

    If the units are `shared` by one schedule, all their windows of one time are summed as one.
    """

    def __init__(self, log: Log, residuals: np.ndarray, shared: bool) -> None:
        self._tick, self._running = log.tick, np.append(0, np.cumsum(residuals))
        if log.age is not None and log.window_length:
            # In step with the log's own windows.
            self._tick = log.tick + (log.age[0] - log.tick[0]) % log.window_length
        self._place = log.unit * (self._tick.max() + 1) + self._tick
        self._new_unit, self.shared = log.unit[1:] != log.unit[:-1], shared

    def variances(self, window: int, burn_ins: Sequence[int]) -> tuple[list[float], int]:
        """In an experiment as long as the history, and the number of coins that it tosses."""
        index = self._tick // window
        starts = starts_of((index[1:] != index[:-1]) | self._new_unit)
        ends = np.append(starts[1:], len(index))
        opened = self._place[starts] - self._tick[starts] % window
        coin = np.unique(index[starts], return_inverse=True)[1] if self.shared else None
        coins = len(starts) if coin is None else int(coin.max()) + 1

        def variance(burn_in: int) -> float:
            first = np.searchsorted(self._place, opened + burn_in) if burn_in else starts
            first = first.clip(starts, ends)
            sums, steps = self._running[ends] - self._running[first], ends - first
            if coin is not None:
                sums, steps = np.bincount(coin, sums), np.bincount(coin, steps)
            if np.count_nonzero(steps) < 2:
                return np.inf
            sums -= steps * (sums.sum() / steps.sum())
            return 4 * (sums @ sums) / float(steps.sum()) ** 2 * coins / (coins - 1)

        return [variance(each) for each in burn_ins], coins
