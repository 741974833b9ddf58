import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import KEY, assert_between, covers, dense_model, far_apart

import jaxtemporal as jt
from jaxtemporal import models
from jaxtemporal.designs import Online


@pytest.mark.parametrize(
    ("build", "steps", "replications", "most"),
    [
        (models.hu_wager, 20_000, 2048, 1.15),
        (models.queue, 100_000, 2048, 1.15),
        (far_apart, 100_000, 2048, 1.25),
        (models.ring, 1_000_000, 512, 1.5),
        (models.shortcut_ring, 1_000_000, 512, 1.5),
    ],
)
def test_it_learns_the_optimum(float32, build, steps, replications, most):
    model = build()
    effect, least = float(jt.treatment_effect(model)), float(jt.optimal_design(model).variance)
    runs = jt.simulate(KEY, model, Online(), steps=steps, replications=replications)
    assert not runs.status.any()
    assert_between(steps * (runs.estimate - effect) ** 2 / least, 0.9, most)
    assert_between(covers(runs, effect), 0.93, 0.97)


def test_visit_shares_converge_to_kappa(float32):
    model, distances = models.queue(10), []
    kappa = np.asarray(jt.optimal_design(model).kappa)
    for steps in 10**4, 10**5, 10**6:
        visits = jt.simulate(KEY, model, Online(), steps=steps, replications=512).visits
        distances.append(abs(np.asarray(visits) / steps - kappa).sum(axis=(1, 2)).mean())
    # A rate of 1/√n would divide the distance by 3.2 each time.
    assert distances[0] > 2 * distances[1] > 4 * distances[2]


def test_the_published_rule_mixes_the_fits_optimum_with_one_over_root_n():
    model, design = dense_model(), Online(growth=1, exploration=1, literal=True)
    assert [int(design.next_update(np.int32(step))) for step in (0, 1, 500)] == [1, 2, 501]
    tally = jt.Tally.from_path(*jt.sample_path(KEY, model, design, steps=400))
    best = jt.optimal_design(jt.fit(tally)).probabilities
    assert_allclose(design.update(best, tally), 0.95 * best + 0.05 / 2, atol=0.01)


@pytest.mark.parametrize(
    "path",
    [
        ([0, 0], [0], [1.0]),
        ([0, 0, 0, 3, 3, 3], [0, 1, 0, 1, 0], [0.0] * 5),
        ([0, 1, 2, 3, 4], [0, 1, 0, 1], [1.0, 2.0, 3.0, 4.0]),
    ],
)
def test_a_poor_fit_still_gives_every_arm_a_chance(path):
    tally = jt.Tally.from_path(*path, num_states=5, num_arms=2)
    policy = np.asarray(jax.jit(Online().update)(np.full((2, 5), 0.5), tally))
    assert_allclose(policy.sum(axis=0), 1)
    assert policy.min() > 0.02
