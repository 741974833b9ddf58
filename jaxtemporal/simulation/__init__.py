"""Random numbers, the sampler, the driver loop, and its layout over devices."""

from ._coverage import check_coverage
from ._launch import Outcome, launch
from ._layout import Layout, plan_layout, result_bytes
from ._path import Path, sample_path
from ._setup import Plan, as_law, check_key, make_plan, prepare, stationary_laws
from ._simulate import Runs, simulate
from ._truth import simulated_effect
