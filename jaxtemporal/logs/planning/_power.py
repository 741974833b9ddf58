"""What each design would find: its power, its least effect, and the duration that it needs."""

import jax
import jax.numpy as jnp
import numpy as np

from ...exact import Normal
from ._options import FEWEST_FUTURE_WINDOWS, Option

POWER = 0.8
# An estimate that shows less of the effect than this never finds it.
_LEAST_SHOWN = 1e-3


def power(options: list[Option], effect: float, effects: np.ndarray) -> np.ndarray:
    """Of each option at each effect. A bias is taken to grow in proportion to the effect."""
    seen = _shown(options, effect)[:, None] * abs(effects)
    with jax.enable_x64():
        return np.asarray(_power(_normals(options, 1), seen)) * (seen >= 0)


def detectable(options: list[Option], effect: float, longer: np.ndarray | float = 1) -> np.ndarray:
    """The least true effect that each option would find, were it run so many times longer."""
    with jax.enable_x64(), np.errstate(divide="ignore", invalid="ignore"):
        least, shown = _detectable(_normals(options, longer), POWER), _shown(options, effect)
        return np.where(shown > _LEAST_SHOWN, np.asarray(least) / shown, np.inf)


def times_longer(options: list[Option], effect: float) -> np.ndarray:
    """How many times the planned duration each option needs to find the effect."""
    least = np.array([FEWEST_FUTURE_WINDOWS / each.windows for each in options])
    longer = np.maximum(least, 1)
    # The degrees of freedom grow with the length, but slowly enough for this to settle.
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
    freedom = np.maximum(windows * longer - 2, 1)
    fields = 0 * freedom, errors / np.sqrt(longer), freedom, np.ones_like(freedom)
    return Normal(*map(jnp.asarray, fields))
