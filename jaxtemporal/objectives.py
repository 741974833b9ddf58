"""Ready objectives for `tune`."""

from .tuning import mse, over_models, simulated_mse, variance

__all__ = ["mse", "over_models", "simulated_mse", "variance"]
