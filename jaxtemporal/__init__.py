from . import models
from .markov._model import Model, treatment_effect
from .markov._poisson import *
from .markov._tally import Tally
from .optimal._design import optimal_design
from .optimal._variance import asymptotic_variance, occupancy
