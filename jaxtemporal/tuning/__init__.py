"""Exact error at a finite horizon, power, and tuning by gradient."""

from ._objectives import mse, over_models, simulated_mse, variance
from ._tune import Tuned, tune
