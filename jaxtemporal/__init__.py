"""Design and simulate A/B tests whose arms are Markov chains."""

from . import designs, estimators, models
from ._status import SolveError, Status
from .markov._fit import fit
from .markov._model import Model, treatment_effect
from .markov._poisson import PoissonSolution, fundamental_matrix, solve_poisson
from .markov._tally import Tally
from .optimal._design import OptimalDesign, optimal_design
from .optimal._variance import asymptotic_variance, occupancy
from .simulation._path import Path, sample_path
from .simulation._simulate import Runs, simulate
