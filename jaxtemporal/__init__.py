"""Design and simulate A/B tests whose arms are Markov chains."""

from . import designs, estimators, models
from ._status import SolveError, Status
from .markov._files import load_model
from .markov._fit import fit
from .markov._model import Model, treatment_effect
from .markov._poisson import PoissonSolution, fundamental_matrix, solve_poisson
from .markov._tally import Tally
from .optimal._constraints import Constraints
from .optimal._control import OptimalControl, optimal_control
from .optimal._design import OptimalDesign, optimal_design
from .optimal._frontier import Frontier, frontier
from .optimal._variance import asymptotic_variance, occupancy
from .simulation._path import Path, sample_path
from .simulation._simulate import Runs, simulate
from .sweeps._compare import Comparison, compare, usual_candidates
from .sweeps._sweep import sweep
from .sweeps._table import Table
from .tuning._exact import ExactError, exact_error

__all__ = [
    "Comparison",
    "Constraints",
    "ExactError",
    "Frontier",
    "Model",
    "OptimalControl",
    "OptimalDesign",
    "Path",
    "PoissonSolution",
    "Runs",
    "SolveError",
    "Status",
    "Table",
    "Tally",
    "asymptotic_variance",
    "compare",
    "designs",
    "estimators",
    "exact_error",
    "fit",
    "frontier",
    "fundamental_matrix",
    "load_model",
    "models",
    "occupancy",
    "optimal_control",
    "optimal_design",
    "sample_path",
    "simulate",
    "solve_poisson",
    "sweep",
    "treatment_effect",
    "usual_candidates",
]
