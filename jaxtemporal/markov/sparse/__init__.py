"""Large sparse chains: building their patterns, and solving them by elimination or iteration."""

from ._construction import ArrayOrSparse, Core, SparseMatrix, by_state_or_edge, core_around
from ._construction import from_moves, from_phases, from_scipy, from_successors, holds_scipy
from ._construction import is_scipy
from ._factored import Elimination, chain_elimination, choose_elimination, solve_by_elimination
from ._iterated import solve_by_iteration
