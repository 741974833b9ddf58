"""Models, tallies, class structure, stationary laws and Poisson's equation."""

from ._arms import (
    against_control,
    arm_transitions,
    as_dense,
    by_edge,
    by_state,
    solve_arms,
    treatment_effect,
)
from ._block import Block, latest, previous
from ._chain import Chain, leak, least_occupancy
from ._dense import Inverted, invert
from ._files import load_model
from ._fit import DEFAULT_PRIOR, arrivals, check_every_arm_ran, fit
from ._model import Model, System, check_model
from ._pattern import DENSE, MOST_DENSE_STATES, Graph, Pattern, Sparse
from ._poisson import fundamental_matrix, solve_poisson
from ._posterior import posterior
from ._simulator import Simulator, step_inputs
from ._solution import PoissonSolution
from ._solving import each_chain, solve
from ._tally import PIECE, Tally
from ._validation import (
    check_distributions,
    check_one_class,
    check_size,
    normalised,
    recurrent_classes,
)
from .sparse import Core, Elimination, choose, core_around, for_chains
