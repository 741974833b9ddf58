import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxtemporal as jt
from jaxtemporal import models


@pytest.mark.parametrize(
    ("build", "effect"),
    [
        (lambda: models.queue(10), 1.7267331),
        (models.queue, 5.0977191),
        (models.hu_wager, 25.658586),
        (models.rental, 0.01551614),
        (models.ring, 0.03),
        (models.shortcut_ring, 0),
        (models.two_state, 5 / 143),
    ],
)
def test_known_effects(build, effect):
    assert_allclose(jt.treatment_effect(build()), effect, rtol=1e-7, atol=1e-15)


def test_parameters_can_be_traced():
    def effect(arrival):
        return jt.treatment_effect(models.queue(10, jnp.array([0.3, arrival])))

    def mean_length(arrival):
        return np.average(np.arange(10), weights=(arrival / 0.45) ** np.arange(10))

    slope = (mean_length(0.4 + 1e-6) - mean_length(0.4 - 1e-6)) / 2e-6
    assert_allclose(jax.grad(effect)(0.4), slope, rtol=1e-7)


def test_a_third_arm():
    assert_allclose(jt.treatment_effect(models.queue(10, (0.3, 0.4, 0.3))), [1.7267331, 0])


def test_bad_parameters_are_named():
    with pytest.raises(ValueError, match="arm 1, row 1 must not be negative"):
        models.queue(10, (0.3, 0.7))
    with pytest.raises(ValueError, match="one value for each arm"):
        models.rental(10, 0.3)
    with pytest.raises(ValueError, match="states must be a whole number"):
        models.ring(2.5)
    with pytest.raises(MemoryError, match="2,000,000,000 states"):
        models.queue(2 * 10**9)
