"""What must hold for any model, on random ones with zeros, periods and extreme scales."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support import KEY, assert_mean, sparse_chain

import jaxtemporal as jt

STATES, MODELS = 7, 200


def periodic(rng):
    phase = np.arange(STATES) % rng.integers(2, 5)
    follows = (phase[:, None] + 1) % (phase.max() + 1) == phase[None]
    return follows * rng.random((STATES, STATES))


KINDS = {
    "dense": lambda rng: rng.random((STATES, STATES)),
    "zeros": lambda rng: sparse_chain(rng, STATES),
    "periodic": periodic,
    "extreme": lambda rng: 10 ** -rng.uniform(0, 9, (STATES, STATES)),
}


def random_models(kind, count=MODELS):
    rng = np.random.default_rng(list(KINDS).index(kind))
    weights = np.array([[KINDS[kind](rng) for _ in range(3)] for _ in range(count)])
    rewards = rng.normal(size=(count, 3, STATES))
    noise = rng.random((count, 3, STATES)) * (rng.random((count, 1, 1)) < 0.5)
    return weights / weights.sum(axis=-1, keepdims=True), rewards, noise


@jax.jit
@jax.vmap
def _solve(transitions, rewards, noise):
    model = jt.Model(transitions, rewards, noise)
    arms = jt.solve_poisson(transitions, rewards, noise)
    return jt.optimal_design(model), jt.treatment_effect(model), arms


def solve(*arrays):
    best, effects, arms = jax.tree.map(np.asarray, _solve(*arrays))
    assert not best.status.any()
    return best, effects, arms


@pytest.fixture(scope="module", params=KINDS)
def case(request):
    arrays = random_models(request.param)
    return arrays, *solve(*arrays)


def test_kappa_lies_in_k(case):
    (transitions, *_), best, *_ = case
    assert best.kappa.min() >= 0
    assert_allclose(best.kappa.sum(axis=(1, 2)), 1)
    inflow = np.einsum("max,maxy->my", best.kappa, transitions)
    assert_allclose(best.kappa.sum(axis=1), inflow, rtol=1e-10, atol=1e-200)


def test_the_certificate_holds_against_other_policies(case):
    (transitions, *_), best, _, arms = case
    weights = arms.stationary**2 * arms.step_variance * np.array([2, 1, 1])[:, None]
    assert best.gap.max() <= 1e-8
    assert_allclose((weights / best.kappa).sum(axis=(1, 2)), best.variance, rtol=1e-8, atol=1e-25)
    rng = np.random.default_rng(0)
    for spread in 1e-3, 1e-2, 0.1, 1:
        policy = best.probabilities * np.exp(spread * rng.normal(size=weights.shape))
        policy /= policy.sum(axis=1, keepdims=True)
        mixed = np.einsum("max,maxy->mxy", policy, transitions)
        law = np.asarray(jt.solve_poisson(mixed, np.zeros(STATES)).stationary)
        variance = (weights / np.maximum(policy * law[:, None], 1e-300)).sum(axis=(1, 2))
        assert (variance >= best.variance * (1 - best.gap - 1e-12) - 1e-25).all()


def test_labels_change_nothing(case):
    (transitions, rewards, noise), best, effects, _ = case
    states, arms = np.random.default_rng(0).permutation(STATES), [0, 2, 1]

    def relabelled(values):
        return values[:, arms][:, :, states]

    other, its_effects, _ = solve(
        relabelled(transitions)[..., states], relabelled(rewards), relabelled(noise)
    )
    assert_allclose(its_effects, effects[:, ::-1], atol=1e-12)
    assert_allclose(other.variance, best.variance, rtol=3e-8, atol=1e-25)
    # With noise in every cell the optimum is unique wherever an arm spends time.
    unique = noise.all(axis=(1, 2)) & (case[3].stationary > 0.01).all(axis=(1, 2))
    assert_allclose(other.kappa[unique], relabelled(best.kappa)[unique], atol=1e-6)


@pytest.mark.parametrize(("scale", "offset"), [(1e-60, 0), (1e60, 0), (-3, 1e3)])
def test_units_scale_the_effect_and_the_variance(case, scale, offset):
    (transitions, rewards, noise), best, effects, _ = case
    other, its_effects, _ = solve(transitions, scale * rewards + offset, scale**2 * noise)
    assert_allclose(its_effects / scale, effects, atol=1e-11)
    assert_allclose(other.variance / scale**2, best.variance, rtol=3e-8, atol=1e-20)


@pytest.mark.parametrize("kind", KINDS)
def test_simulation_agrees_with_the_exact_error(kind):
    pair = jt.designs.Switchback(5, "alternating"), jt.estimators.SampleAverage(1)
    for arrays in zip(*random_models(kind, 5), strict=True):
        model = jt.Model(*arrays)
        exact = jt.exact_error(model, *pair, steps=300, start=0)
        runs = jt.simulate(KEY, model, *pair, steps=300, replications=4096, start=0)
        errors = np.asarray(runs.estimate) - jt.treatment_effect(model)[None]
        # The exact standard error, since these runs may never show a rare event.
        slack = 4.5 * np.sqrt(exact.variance / 4096) + 1e-6
        assert (abs(errors.mean(axis=0) - exact.bias) <= slack).all()
        if kind != "extreme":
            assert_mean((errors - exact.bias[None]) ** 2, exact.variance, slack=1e-9)


@pytest.mark.parametrize("kind", ["dense", "periodic"])
def test_the_mle_has_its_asymptotic_variance(kind):
    for arrays in zip(*random_models(kind, 3), strict=True):
        model = jt.Model(*arrays)
        runs = jt.simulate(KEY, model, jt.designs.Bernoulli(), steps=50_000)
        squares = 50_000 * np.square(runs.estimate - jt.treatment_effect(model)[None]).sum(axis=1)
        assert_mean(squares, jt.asymptotic_variance(model, np.full((3, STATES), 1 / 3)))


def test_replications_and_keys_are_independent():
    """One step from one state makes each replication a die with 21 faces."""
    model = jt.Model(*(each[0] for each in random_models("dense", 1)))
    start = np.full(STATES, 1 / STATES)

    def faces(key):
        runs = jt.simulate(key, model, jt.designs.Bernoulli(), steps=1, start=start, **size)
        return np.asarray(runs.visits).reshape(-1, 3 * STATES).argmax(axis=1)

    size = {"replications": 2**15, "estimator": jt.estimators.SampleAverage()}
    first, second = faces(jax.random.key(0)), faces(jax.random.key(1))
    neighbours = [first.reshape(-1, 2, lag).swapaxes(0, 1) for lag in (1, 2, 256, 2**14)]
    for left, right in (first, second), (first[1:], second[:-1]), *neighbours:
        assert stats.chisquare(np.bincount((21 * left + right).ravel())).pvalue > 1e-4
