"""Solvers for large sparse chains: a band, fronts or iteration, as the pattern allows."""

from ._building import (
    by_state_or_edge,
    from_moves,
    from_phases,
    from_scipy,
    from_successors,
    holds_scipy,
    is_scipy,
)
from ._core import Core, core_around
from ._factored import factor
from ._iterated import iterate
from ._method import Elimination, choose, for_chains
