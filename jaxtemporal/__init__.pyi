from . import designs, estimators, models, objectives
from ._status import SolveError, Status
from .logs._example import EXAMPLE_LOG
from .logs.analysis._aa_test import AATest, aa_test
from .logs.analysis._analyze import analyze
from .logs.analysis._levels import Ratio
from .logs.analysis._result import Analysis
from .logs.live._experiment import Experiment
from .logs.planning._plan import plan
from .logs.planning._result import Plan
from .markov._arms import treatment_effect
from .markov._files import load_model
from .markov._fit import fit
from .markov._model import Model
from .markov._poisson import fundamental_matrix, solve_poisson
from .markov._posterior import posterior
from .markov._simulator import Simulator
from .markov._solution import PoissonSolution
from .markov._tally import Tally
from .optimal._constraints import Constraints
from .optimal._control import OptimalControl, optimal_control
from .optimal._design import OptimalDesign, optimal_design
from .optimal._frontier import Frontier, frontier
from .optimal._variance import asymptotic_variance, occupancy
from .simulation._path import Path, sample_path
from .simulation._simulate import Runs, simulate
from .simulation._truth import simulated_effect
from .sweeps._compare import Comparison, compare, usual_candidates
from .sweeps._sweep import sweep
from .sweeps._table import Table
from .tuning._exact import ExactError, exact_error
from .tuning._power import detectable_effect, power, steps_needed
from .tuning._tune import Tuned, tune

__all__ = [
    "EXAMPLE_LOG",
    "AATest",
    "Analysis",
    "Comparison",
    "Constraints",
    "ExactError",
    "Experiment",
    "Frontier",
    "Model",
    "OptimalControl",
    "OptimalDesign",
    "Path",
    "Plan",
    "PoissonSolution",
    "Ratio",
    "Runs",
    "Simulator",
    "SolveError",
    "Status",
    "Table",
    "Tally",
    "Tuned",
    "aa_test",
    "analyze",
    "asymptotic_variance",
    "compare",
    "designs",
    "detectable_effect",
    "estimators",
    "exact_error",
    "fit",
    "frontier",
    "fundamental_matrix",
    "load_model",
    "models",
    "objectives",
    "occupancy",
    "optimal_control",
    "optimal_design",
    "plan",
    "posterior",
    "power",
    "sample_path",
    "simulate",
    "simulated_effect",
    "solve_poisson",
    "steps_needed",
    "sweep",
    "treatment_effect",
    "tune",
    "usual_candidates",
]
