"""In float32 a result is right to 1e-4 or is refused, and easy inputs are not refused."""

import fuzz
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import textbook

import jaxtemporal as jt
from jaxtemporal import designs, estimators, models

QUICK = "poisson", "differences in Q"


@pytest.mark.parametrize(
    "name",
    [pytest.param(each, marks=[pytest.mark.slow] * (each not in QUICK)) for each in fuzz.FUNCTIONS],
)
def test_awkward_models_against_float64(name):
    kinds, arrays = fuzz.cases(600, 6)
    single, double = (
        fuzz.results(fuzz.FUNCTIONS[name], arrays, x) for x in (np.float32, np.float64)
    )
    easy = [shape in ("easy", "line") and paid != "tiny" for shape, paid in kinds]
    for result, errors in fuzz.errors(single, double).items():
        assert np.nanmax(errors) <= 1e-4, result
        assert not np.isnan(errors[easy]).any(), result


def test_a_large_dense_chain_is_not_refused():
    rng = np.random.default_rng(0)
    chain, rewards = rng.random((500, 500)), rng.random(500)
    chain /= chain.sum(axis=1, keepdims=True)
    found = jt.solve_poisson(chain.astype(np.float32), rewards.astype(np.float32))
    law, potential, variance, _ = textbook(chain, rewards)
    assert_allclose([found.gain, found.variance], [law @ rewards, law @ variance], 1e-5)
    assert_allclose(found.potential, potential, atol=1e-5)
    only_the_root = np.eye(500, dtype=np.float32)[0]
    assert_allclose(jt.solve_poisson(chain.astype(np.float32), only_the_root).gain, law[0], 3e-6)


@pytest.mark.parametrize("unit", [1, 1e-13])
def test_differences_in_q_on_a_sticky_chain(float32, unit):
    model = models.two_state([[1e-5, 1e-5], [2e-5, 1e-5]], [[0, unit], [0, unit]])
    error = jt.exact_error(model, designs.Bernoulli(), estimators.DifferencesInQ(), steps=10**8)
    # At a probability p of treatment, the gain is (1 + p) / (2 + p).
    assert_allclose(error.bias / unit, 1 / 2.5**2 - (2 / 3 - 1 / 2), 1e-4)
    assert error.variance > 0


@pytest.mark.slow
def test_short_alternating_windows_on_a_long_queue():
    def variance(dtype):
        queue = models.queue(100, (0.3, 0.5))
        model = jt.Model(queue.transitions.astype(dtype), queue.rewards.astype(dtype))
        design = designs.Switchback(3, "alternating")
        return jt.exact_error(model, design, estimators.SampleAverage(), steps=10**6).variance

    assert_allclose(variance(np.float32), variance(np.float64), 1e-4)
