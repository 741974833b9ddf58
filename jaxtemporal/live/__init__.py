"""The online design for a live system, one step at a time."""

from ._experiment import Experiment
