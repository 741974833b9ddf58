import numpy as np
from numpy.testing import assert_allclose
from support import KEY, dense_model

import jaxtemporal as jt
from jaxtemporal.designs import Bernoulli, Switchback
from jaxtemporal.estimators import MLE, SampleAverage


def compare(model, **candidates):
    return jt.compare(KEY, model, candidates, steps=1000, replications=512)


def test_the_table_against_numpy():
    result = compare(dense_model(arms=3), coin=(Bernoulli(), MLE()))
    runs, effect = result.runs["coin"], np.asarray(result.effect)
    errors = np.asarray(runs.estimate) - effect
    second = result.table()[1]
    assert (second["design"], second["arm"], second["failed"]) == ("coin", 2, 0)
    assert_allclose(second["bias"], errors[:, 1].mean())
    assert_allclose(second["sd"], errors[:, 1].std(ddof=1))
    assert_allclose(second["rmse"], np.sqrt((errors[:, 1] ** 2).mean()))
    covered = (np.asarray(runs.lower) <= effect) & (effect <= np.asarray(runs.upper))
    assert_allclose(second["coverage"], covered.mean(0)[1])
    assert_allclose(
        second["relative_mse"], 1000 * (errors**2).mean(0).sum() / result.optimal.variance
    )
    assert "arm 2" in repr(result)


def test_verdicts():
    model, fair = dense_model(), (Bernoulli(), MLE())
    assert "too close to call" in compare(model, a=fair, b=fair).verdict()
    assert compare(model, skewed=(Bernoulli(0.9), MLE()), a=fair).verdict().startswith("'a' has")
    one_window = compare(model, a=fair, long=(Switchback(990), SampleAverage(10)))
    assert one_window.table()[1]["failed"] == 512
    assert repr(one_window).endswith("Only 'a' gives an estimate in at least 99% of its runs.")
