"""Objectives, and the optimizer's loop that tunes a design by gradient."""

from ._objectives import mse, over_models, simulated_mse, variance
from ._tune import Tuned, tune
