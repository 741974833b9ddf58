import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog
from support import birth_death, dense_model, sparse_chain

import jaxtemporal as jt
from jaxtemporal import models


def assert_optimal(model, control, tolerance=1e-7):
    """Against SciPy's linear program, the constraints of K, and the optimality equation."""
    moves = np.asarray(model.transitions, float)
    arms, states, _ = moves.shape
    rewards = (moves * np.reshape(model.rewards, (arms, states, -1))).sum(axis=2)
    equalities = np.vstack([(np.eye(states) - moves).reshape(-1, states).T, np.ones(rewards.size)])
    totals = np.eye(states + 1)[-1]
    best = -linprog(-rewards.ravel(), A_eq=equalities, b_eq=totals).fun
    gain, policy, kappa, potential = map(np.asarray, jax.tree.leaves(control)[:4])
    assert_allclose([gain, (kappa * rewards).sum()], best, atol=tolerance)
    assert_allclose(equalities @ kappa.ravel(), totals, atol=1e-12)
    assert_allclose(policy * kappa.sum(axis=0), kappa)
    values = rewards + moves @ np.maximum(potential, -1e30)
    for earned in values.max(axis=0), (policy * values).sum(axis=0):
        reach = np.isfinite(potential)
        assert_allclose(earned[reach], (potential + gain)[reach], atol=tolerance)


@pytest.mark.parametrize("name", ["hu_wager", "queue", "rental", "ring", "two_state"])
def test_the_ready_made_models(name):
    model = getattr(models, name)()
    assert_optimal(model, jt.optimal_control(model))


def test_the_known_gains_in_float32(float32):
    assert jt.optimal_control(models.two_state()).gain == pytest.approx(35 / 9, rel=1e-6)
    assert jt.optimal_control(models.queue(400)).gain == pytest.approx(8, rel=1e-4)


@pytest.mark.parametrize("kind", ["sparse", "ties", "slow"])
def test_random_models_under_vmap(kind):
    rng = np.random.default_rng(0)

    def chain():
        slow = birth_death(*rng.uniform(0.02, 0.5, (2, 12)))
        return slow if kind == "slow" else sparse_chain(rng, 12)

    transitions = np.array([[chain() for _ in range(3)] for _ in range(60)])
    rewards = rng.normal(size=(60, 3, 12))
    stack = jax.vmap(jt.Model)(transitions, rewards.round() if kind == "ties" else rewards)
    results = jax.tree.map(np.asarray, (stack, jax.vmap(jt.optimal_control)(stack)))
    for index in range(60):
        assert_optimal(*jax.tree.map(lambda leaf, index=index: leaf[index], results))


def test_a_best_class_that_cannot_be_reached():
    """Only by alternating arms can states 0 and 1 keep out of state 2, which pays nothing."""
    model = jt.Model(np.eye(3)[[[1, 2, 2], [2, 0, 2]]], [[1, 1, 0]] * 2)
    control = jt.optimal_control(model)
    assert_optimal(model, control)
    assert control.gain == 1 and control.potential[2] == -np.inf


def test_the_gains_gradient_in_the_rewards_is_the_occupancy():
    model = dense_model()
    slope = jax.grad(lambda r: jt.optimal_control(jt.Model(model.transitions, r)).gain)
    assert_allclose(slope(model.rewards), jt.optimal_control(model).occupancy, atol=1e-12)


def test_a_bad_model_fails_alone():
    def control(arrival):
        return jt.optimal_control(models.queue(3, jax.numpy.array([0.3, arrival])))

    controls = jax.vmap(control)(np.array([0.4, 0.9]))
    assert controls.status.tolist() == [0, jt.Status.INVALID_INPUT]
    assert np.isnan(controls.gain).tolist() == [False, True]
