"""Ways to turn a run into an estimate of the effect."""

from ..markov._block import Block
from ._contract import Estimate, Estimator, RunShape, TallyEstimator
from ._cycle_average import CycleAverage
from ._differences_in_q import DifferencesInQ
from ._horvitz_thompson import HorvitzThompson
from ._mle import MLE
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
