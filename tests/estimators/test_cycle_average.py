import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support import KEY, dense_model

import jaxtemporal as jt
from jaxtemporal.designs import Regenerative, Switchback
from jaxtemporal.estimators import CycleAverage, SampleAverage


def test_against_the_cycles_of_the_path():
    model, design = dense_model(arms=3, noise=1.0), Regenerative(1)
    states, arms, rewards = map(np.asarray, jt.sample_path(KEY, model, design, steps=3001))
    starts = np.union1d([0], np.flatnonzero(states[:-1] == 1))
    totals, lengths = np.add.reduceat(rewards, starts), np.diff([*starts, 3001])
    means, variances = [], []
    for arm in range(3):
        total, length = totals[arms[starts] == arm], lengths[arms[starts] == arm]
        means.append(total.sum() / length.sum())
        variances.append(
            ((total - means[-1] * length) ** 2).sum() / (length.sum() ** 2 - length @ length)
        )
    for estimator in SampleAverage(), CycleAverage():
        runs = jt.simulate(KEY, model, design, estimator, steps=3001, replications=4)
        assert_allclose(runs.estimate[0], np.subtract(means[1:], means[0]), rtol=1e-6)
    assert_allclose(runs.standard_error[0] ** 2, np.add(variances[1:], variances[0]), rtol=1e-6)


def test_equal_windows_give_the_t_test_on_their_means():
    model, design = dense_model(noise=1.0), Switchback(100, "alternating")
    means = np.reshape(jt.sample_path(KEY, model, design, steps=1000).rewards, (10, -1)).mean(1)
    runs = jt.simulate(KEY, model, design, CycleAverage(), steps=1000, replications=2)
    expected = stats.ttest_ind(means[1::2], means[::2]).confidence_interval()
    assert_allclose([runs.lower[0], runs.upper[0]], expected, rtol=1e-5)
    assert np.isinf(
        jt.simulate(KEY, model, design, CycleAverage(), steps=300, replications=2).upper
    ).all()


def test_long_cycles_far_from_zero_keep_their_digits(float32):
    model = jt.Model(np.ones((2, 1, 1)), [[1000.0], [1003.0]], 1.0)
    runs = jt.simulate(
        KEY, model, Switchback(10_000, "alternating"), CycleAverage(), steps=10**6, replications=64
    )
    assert np.mean(runs.standard_error**2) == pytest.approx(4e-6, rel=4.5 * (2 / 98 / 64) ** 0.5)
