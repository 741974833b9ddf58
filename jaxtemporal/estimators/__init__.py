"""Ways to turn a run into an estimate of the effect."""

from ..inference import Estimate
from ..markov import Block
from ._contract import Estimator, LaneEstimator, RunShape, TallyEstimator, check_estimator
from ._cycle_average import CycleAverage, Cycles
from ._differences_in_q import DifferencesInQ, slopes
from ._horvitz_thompson import HorvitzThompson
from ._mle import MLE, gains
from ._sample_average import SampleAverage

__all__ = [
    "MLE",
    "Block",
    "CycleAverage",
    "DifferencesInQ",
    "Estimate",
    "Estimator",
    "HorvitzThompson",
    "RunShape",
    "SampleAverage",
    "TallyEstimator",
]
