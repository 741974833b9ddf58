import numpy as np
import pytest
from enumeration import burnt_in, enumerate_runs, horvitz_thompson, moments
from numpy.testing import assert_allclose
from support import dense_chains

import jaxtemporal as jt
from jaxtemporal import designs, estimators


def tiny(arms=2, shift=0.0):
    rng = np.random.default_rng(arms)
    transitions = dense_chains(arms, 2)[0] * (1 - shift) + shift / 2
    return jt.Model(transitions, rng.normal(1, 1, (arms, 2, 2)), rng.random((arms, 2, 2)))


def assert_enumerates(model, design, estimator, steps, weigh, openings):
    law = np.array([0.3, 0.7])
    error = jt.exact_error(model, design, estimator, steps=steps, start=law)
    policy = np.asarray(design.init(model, steps))
    alternating = getattr(design, "order", "") == "alternating"
    runs = enumerate_runs(model, law, policy, list(openings), steps, alternating)
    mean, variance = moments(runs, weigh, model.num_arms)
    assert error.exact
    assert_allclose(error.bias, mean - jt.treatment_effect(model), atol=1e-12)
    assert_allclose(error.variance, variance, rtol=1e-10)
    assert_allclose(error.mse, error.bias**2 + error.variance)


@pytest.mark.parametrize(
    ("arms", "window", "burn_in", "steps"),
    [(2, 1, 0, 9), (2, 3, 1, 11), (2, 3, 2, 10), (2, 2, 1, 12), (2, 5, 0, 6), (3, 2, 1, 11)],
)
def test_alternating_windows_against_every_path(arms, window, burn_in, steps):
    design, estimator = designs.Switchback(window, "alternating"), estimators.SampleAverage(burn_in)
    openings = range(0, steps, window)
    assert_enumerates(tiny(arms), design, estimator, steps, burnt_in(burn_in), openings)


@pytest.mark.parametrize(
    ("window", "lag", "steps"),
    [(2, 0, 11), (2, 1, 12), (2, 2, 11), (3, 2, 10), (3, 1, 4), (2, 3, 13), (2, 5, 9)],
)
def test_weighted_windows_against_every_path(window, lag, steps):
    design, estimator = designs.Switchback(window, probability=0.3), estimators.HorvitzThompson(lag)
    openings = range(0, steps, window)
    assert_enumerates(tiny(), design, estimator, steps, horvitz_thompson(lag), openings)


@pytest.mark.parametrize(("lag", "steps"), [(0, 6), (1, 7), (2, 8), (3, 9)])
def test_weights_on_a_markov_design_against_every_path(lag, steps):
    design, estimator = designs.Markov([[0.2, 0.6], [0.8, 0.4]]), estimators.HorvitzThompson(lag)
    assert_enumerates(tiny(), design, estimator, steps, horvitz_thompson(lag), range(steps))


@pytest.mark.parametrize(
    ("carryover", "lag", "steps"), [(0, 0, 6), (1, 1, 10), (2, 2, 13), (2, 1, 8)]
)
def test_the_minimax_schedule_against_every_path(carryover, lag, steps):
    design, estimator = designs.OptimalSwitchback(carryover), estimators.HorvitzThompson(lag)
    inner = range(max(2 * carryover, 1), min(steps - 2 * carryover + 1, steps), max(carryover, 1))
    assert_enumerates(tiny(), design, estimator, steps, horvitz_thompson(lag), [0, *inner])
