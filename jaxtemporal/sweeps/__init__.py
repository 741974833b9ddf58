"""Many simulations at once: their scores, their table, and their files."""

from ._compare import Comparison, compare, usual_candidates
from ._grid import NAMES, grid, split_name
from ._sweep import sweep
from ._table import Table
