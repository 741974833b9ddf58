from ._designs import comparison, estimates, frontier, policy
from ._report import report
from ._sweep import assignment, distribution, error_by, error_by_horizon, sweep

__all__ = [
    "assignment",
    "comparison",
    "distribution",
    "error_by",
    "error_by_horizon",
    "estimates",
    "frontier",
    "policy",
    "report",
    "sweep",
]
