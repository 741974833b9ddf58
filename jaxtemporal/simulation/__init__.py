"""The driver, its two kinds of system, random numbers, and the layout over devices."""

from ._dynamics import Start
from ._launch import Layout, Outcome, launch, plan_layout, result_bytes
from ._setup import PlannedDesign, as_law, can_checkpoint, check_coverage, check_key, make_plan
from ._setup import prepare
from ._simulate import Path, Runs, sample_path, simulate, simulated_effect
