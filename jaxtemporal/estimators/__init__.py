"""Ways to turn a run into an estimate of the effect."""

from ..inference import Estimate
from ..markov import Block
from ._contract import Estimator, Limit, LinearForm, LongRun, RunShape, TallyEstimator
from ._contract import check_estimator, linear_form_of, needs_only_tally, pooled, reads_features
from ._contract import reads_lanes
from ._cycle_average import CycleAverage, Cycles
from ._differences_in_q import DifferencesInQ, slopes
from ._distributed_lag import DistributedLag
from ._horvitz_thompson import HorvitzThompson
from ._lstd import LSTD
from ._mle import MLE, gains, separate_systems
from ._sample_average import SampleAverage
from ._within_family import distrust, evidence

__all__ = [
    "LSTD",
    "MLE",
    "Block",
    "CycleAverage",
    "DifferencesInQ",
    "DistributedLag",
    "Estimate",
    "Estimator",
    "HorvitzThompson",
    "Limit",
    "LinearForm",
    "LongRun",
    "RunShape",
    "SampleAverage",
    "TallyEstimator",
]
