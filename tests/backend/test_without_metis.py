"""Where pymetis has no wheel, SciPy orders the states."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import jaxtemporal as jt
from jaxtemporal.markov.sparse._dissection import dissect


@pytest.fixture(autouse=True)
def no_metis(monkeypatch):
    monkeypatch.setitem(sys.modules, "pymetis", None)


def linked(sources, targets):
    states = max(sources.max(), targets.max()) + 1
    links = sparse.csr_array((sources != targets, (sources, targets)), (states, states))
    return links + links.T


def grid(side):
    states = np.arange(side**2).reshape(side, side)
    return np.append(states[1:], states[:, 1:]), np.append(states[:-1], states[:, :-1])


def test_graphs_with_small_separators_get_short_boundaries():
    (sources, targets), states = grid(50), np.arange(2500)
    with_hub = linked(np.append(sources, states), np.append(targets, 0 * states))
    tree = linked(states, states // 2)
    for links, widest in (linked(sources, targets), 100), (with_hub, 100), (tree, 1):
        pieces = dissect(links, widest)
        assert sorted(state for piece in pieces for state in piece.states) == states.tolist()


def test_a_graph_without_them_is_given_up_at_once():
    sources = np.arange(100_000).repeat(5)
    assert dissect(linked(sources, np.random.default_rng(0).permutation(sources)), 4096) is None


@pytest.mark.slow
def test_a_random_walk_on_a_grid_visits_states_by_their_degree():
    links = linked(*grid(19)).astype(float)
    degrees = links.sum(axis=1)
    solution = jt.solve_poisson(sparse.diags_array(1 / degrees) @ links, degrees)
    assert_allclose(solution.stationary, degrees / degrees.sum(), rtol=1e-10)
