"""Estimates from a log, the checks on them, and A/A tests."""

from ._aa_test import AATest, aa_test
from ._analyze import Analysis, analyze
from ._assignment import Assignment, with_fake_arms
from ._checks import Diagnosis
from ._findings import Analyst
from ._levels import Metric, Ratio, as_one_series, columns_of
from ._regression import Regression
