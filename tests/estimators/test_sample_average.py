import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support import KEY, assert_mean, covers, dense_model

import jaxtemporal as jt
from jaxtemporal.designs import Bernoulli, Switchback
from jaxtemporal.estimators import SampleAverage


@pytest.mark.parametrize("after", ["window", "switch"])
def test_burn_in_against_a_loop_over_the_path(after):
    model, design = dense_model(arms=3, noise=1.0), Switchback(30)
    _, arms, rewards = map(np.asarray, jt.sample_path(KEY, model, design, steps=3001))
    kept, since = [], 0
    for step, arm in enumerate(arms):
        if step % 30 == 0 and (after == "window" or arm != arms[step - 1]):
            since = step
        kept.append(step - since >= 11)
    means = [rewards[kept & (arms == arm)].mean() for arm in range(3)]
    runs = jt.simulate(KEY, model, design, SampleAverage(11, after), steps=3001, replications=2)
    assert_allclose(runs.estimate[0], np.subtract(means[1:], means[0]), rtol=1e-6)


def test_few_windows_give_the_t_test_on_their_means():
    model, design = dense_model(noise=1.0), Switchback(100, "alternating")
    means = (
        np.asarray(jt.sample_path(KEY, model, design, steps=1000).rewards).reshape(10, -1).mean(1)
    )
    runs = jt.simulate(KEY, model, design, SampleAverage(), steps=1000, replications=2)
    expected = stats.ttest_ind(means[1::2], means[::2]).confidence_interval()
    assert_allclose([runs.lower[0], runs.upper[0]], expected, rtol=1e-6)


def test_too_few_windows():
    def run(steps, burn_in=0):
        design = Switchback(100, "alternating")
        return jt.simulate(
            KEY, dense_model(), design, SampleAverage(burn_in), steps=steps, replications=2
        )

    assert np.isfinite(run(200).estimate).all() and np.isinf(run(200).standard_error).all()
    assert (run(110, burn_in=10).status == jt.Status.NOT_IDENTIFIED).all()


def test_a_coin_converges_to_the_wrong_limit_with_honest_noise():
    runs = jt.simulate(KEY, jt.models.two_state(), Bernoulli(), SampleAverage(), steps=20_000)
    assert_mean(runs.estimate, 15 / 4)
    assert_mean(covers(runs, 15 / 4), 0.95)


def test_an_offset_costs_float32_no_digits(float32):
    queue = jt.models.queue(10)
    plain, shifted = (
        jt.simulate(KEY, model, Switchback(500), SampleAverage(), replications=2)
        for model in (queue, jt.Model(queue.transitions, queue.rewards + 1e6))
    )
    assert_allclose(shifted.estimate, plain.estimate, rtol=1e-6)
