import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import KEY, assert_between, assert_mean, covers, dense_model

import jaxtemporal as jt
from jaxtemporal.designs import Bernoulli, Markov, OptimalSwitchback, Switchback
from jaxtemporal.estimators import Block, HorvitzThompson, RunShape

POLICY = np.array([[0.2, 0.1, 0.3, 0.2, 0.1], [0.8, 0.9, 0.7, 0.8, 0.9]])


@pytest.mark.parametrize(
    ("design", "window", "lag"),
    [
        (Markov(POLICY), 1, 0),
        (Markov(POLICY), 1, 2),
        (Switchback(7, probability=0.3), 7, 10),
        (Switchback(50, probability=0.45), 50, 70),
    ],
)
def test_against_a_loop_over_the_path(design, window, lag):
    model, steps = dense_model(noise=1.0), 3001
    states, arms, rewards = map(np.asarray, jt.sample_path(KEY, model, design, steps=steps))
    chances = np.asarray(design.init(model, steps))[arms, states[:-1]]
    weights = np.zeros((2, steps))
    for t in range(lag, steps):
        if (arms[t - lag : t] == arms[t]).all():
            weights[arms[t], t] = 1 / chances[(t - lag) // window * window : t + 1 : window].prod()
    for normalised, divisor in (False, steps - lag), (True, weights.sum(axis=1)):
        estimator = HorvitzThompson(lag, normalised=normalised)
        runs = jt.simulate(KEY, model, design, estimator, steps=steps, replications=4)
        assert_allclose(runs.estimate[0], np.diff(weights @ rewards / divisor), rtol=1e-6)


def test_it_is_exactly_unbiased_over_every_assignment():
    window, estimator = np.array([0] * 4 + [4, 4, 6, 6] + [8] * 4), HorvitzThompson(2)
    baseline, step = np.random.default_rng(0).normal(size=12), np.arange(12, dtype=np.int32)

    @jax.jit
    def estimate(arm, reward):
        block = Block(step, step, arm, np.full(12, 0.5), reward, step, np.int32(window), step >= 0)
        sums = estimator.init(RunShape(2, 1, float))
        for part in slice(5), slice(5, None):
            sums = estimator.update(sums, Block(*(jax.numpy.asarray(x)[part] for x in block)))
        return estimator.finish(sums).estimate

    estimates = []
    for coins in itertools.product([0, 1], repeat=4):
        arm = np.repeat(np.int32(coins), [4, 2, 2, 4])
        estimates.append(estimate(arm, baseline + np.convolve(arm, [1, 2, 4])[:12]))
    assert np.mean(estimates) == pytest.approx(7)


@pytest.mark.parametrize("normalised", [False, True])
@pytest.mark.parametrize("steps", [200, 10_000])
def test_intervals_cover_when_the_carryover_is_right(normalised, steps):
    """The state is the last two arms, and the reward is 3 plus their sum."""
    transitions = np.eye(4)[[[0, 2, 0, 2], [1, 3, 1, 3]]]
    model = jt.Model(transitions, [[3, 4, 4, 5]] * 2, 1.0)
    estimator = HorvitzThompson(2, normalised=normalised)
    runs = jt.simulate(KEY, model, OptimalSwitchback(2), estimator, steps=steps, replications=4096)
    assert_mean(runs.estimate, 2)
    assert_between(covers(runs, 2), 0.94, 0.98)


def test_a_run_that_cannot_be_weighted_says_so():
    def run(design, lag):
        return jt.simulate(
            KEY, dense_model(), design, HorvitzThompson(lag), steps=3001, replications=4
        )

    assert (run(Switchback(50, "alternating"), 5).status == jt.Status.NOT_IDENTIFIED).all()
    assert (run(Bernoulli(), 40).status == jt.Status.NOT_IDENTIFIED).all()
    assert np.isinf(run(Bernoulli(0.95), 40).standard_error).all()
