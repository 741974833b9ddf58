"""Ways to turn a run into an estimate of the effect."""

from ..markov._block import Block
from ._contract import Estimate, Estimator, RunShape, TallyEstimator
from ._mle import MLE
from ._sample_average import SampleAverage

__all__ = ["MLE", "Block", "Estimate", "Estimator", "RunShape", "SampleAverage", "TallyEstimator"]
