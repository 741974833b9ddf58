import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import KEY, assert_mean, covers, dense_model, textbook

import jaxtemporal as jt
from jaxtemporal.designs import Bernoulli, Markov
from jaxtemporal.estimators import MLE, DifferencesInQ


def slope(transitions, rewards, arm=1):
    """By finite differences in the chance of treatment. Rewards are by state."""

    def gain(p):
        chain, reward = ((1 - p) * each[0] + p * each[arm] for each in (transitions, rewards))
        return textbook(chain, reward)[0] @ reward

    return (gain(0.5 + 1e-5) - gain(0.5 - 1e-5)) / 2e-5


def exact_tally(model, visits=10**9):
    counts = np.rint(np.asarray(model.transitions) * visits).astype(np.int32)
    rewards = np.broadcast_to(np.reshape(model.rewards, (*counts.shape[:2], -1)), counts.shape)
    return jt.Tally(counts, np.array(rewards), np.zeros(counts.shape))


def test_it_is_the_slope_of_the_gain_for_each_arm():
    model = dense_model(arms=3)
    expected = [slope(np.asarray(model.transitions), np.asarray(model.rewards), a) for a in (1, 2)]
    assert_allclose(DifferencesInQ().finish(exact_tally(model)).estimate, expected, atol=1e-7)


def test_the_known_limit_on_the_rental_model():
    estimate = DifferencesInQ().finish(exact_tally(jt.models.rental(100))).estimate
    assert estimate == pytest.approx(0.01551557, abs=1e-8)


@pytest.mark.parametrize("chance", [0.5, 0.8])
def test_its_standard_error_is_its_spread(chance):
    queue = jt.models.queue(6, (0.15, 0.5))
    model = jt.Model(queue.transitions, queue.rewards, 30.0)
    limit = slope(np.asarray(model.transitions), np.asarray(model.rewards))
    runs = jt.simulate(KEY, model, Bernoulli(chance), DifferencesInQ(), replications=4096)
    assert_mean(runs.estimate, limit)
    assert_mean(((runs.estimate - limit) / runs.standard_error) ** 2, 1)
    assert_mean(covers(runs, limit), 0.95)


def test_it_beats_the_mle_in_a_short_run_on_a_slow_queue(float32):
    table = jt.sweep(KEY, jt.models.queue(30), Bernoulli(), [DifferencesInQ(), MLE()], steps=30_000)
    ours, mle = table
    assert ours["rmse"] + 3 * ours["rmse_error"] < mle["rmse"] - 3 * mle["rmse_error"]


def test_an_arm_that_never_ran_is_not_identified():
    table = jt.sweep(KEY, dense_model(), Markov(np.eye(2)[:, [0] * 5]), DifferencesInQ(), steps=500)
    assert table[0]["failed"] == 1024
