import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm
from support import KEY, assert_mean

import jaxtemporal as jt
from jaxtemporal import designs, estimators, models
from jaxtemporal.exact._normality import _noise_and_time_scale
from jaxtemporal.exact._outlook import Simulated

COIN = designs.Bernoulli()
BIASED = designs.Switchback(37, "alternating"), estimators.SampleAverage(5)


def queue(shift=0.0):
    model = models.queue(10, (0.3, 0.32))
    return jt.Model(model.transitions, model.rewards + np.array([[0], [shift]]))


def run(model, steps):
    return jt.simulate(KEY, model, *BIASED, steps=steps, replications=1024)


def test_with_one_state_it_is_the_textbook_sample_size():
    model, z = jt.Model([[[1.0]]] * 2, [[0.0], [0.1]], 1.0), norm.ppf([0.975, 0.9])
    assert_allclose(jt.steps_needed(model, COIN, power=0.9), 4 * z.sum() ** 2 / 0.01, rtol=5e-4)
    assert_allclose(jt.steps_needed(model, COIN, width=0.1), 16 * z[0] ** 2 / 0.01, rtol=5e-4)
    assert_allclose(jt.detectable_effect(model, COIN, steps=400, power=0.9), z.sum() / 10, 1e-6)


def test_simulated_power_agrees_in_spite_of_bias():
    steps = jt.steps_needed(queue(), *BIASED)
    assert jt.exact_error(queue(), *BIASED, steps=steps).bias < -0.3 * jt.treatment_effect(queue())
    assert_mean(run(queue(), steps).lower > 0, 0.8)


def test_the_detectable_effect_has_its_power_on_the_side_that_the_bias_harms():
    least = jt.detectable_effect(queue(), *BIASED, steps=50_000)
    assert_mean(run(queue(least - jt.treatment_effect(queue())), 50_000).lower > 0, 0.8)


def test_the_width_covers_the_truth_in_spite_of_bias():
    errors = run(queue(), jt.steps_needed(queue(), *BIASED, width=0.6)).estimate
    assert_mean(abs(errors - jt.treatment_effect(queue())) <= 0.3, 0.95)


@pytest.mark.slow
def test_a_key_gives_the_same_answers_by_simulation():
    model, design = queue(), designs.Switchback(20)
    steps = jt.steps_needed(model, design)
    # An error of 0.006 in the power is one of 1.6% in the steps, and 0.8% in the effect.
    assert_allclose(jt.steps_needed(model, design, key=KEY), steps, rtol=4.5 * 0.016)
    found = jt.detectable_effect(model, design, steps=steps, key=KEY)
    assert_allclose(found, jt.treatment_effect(model), rtol=4.5 * 0.008)


@pytest.mark.slow
@pytest.mark.parametrize("build", [models.hu_wager, models.queue])
def test_a_run_that_is_short_for_its_system_has_the_power_asked_for(build, float32):
    model = build()
    steps = jt.steps_needed(model, COIN)
    runs = jt.simulate(KEY, model, COIN, steps=steps, replications=8192)
    found = np.mean(runs.lower > 0)
    assert_allclose([found, jt.power(model, COIN, steps=steps)], 0.8, atol=0.03)
    shift = jt.detectable_effect(model, COIN, steps=steps) - jt.treatment_effect(model)
    twice = 2 * jt.treatment_effect(model)
    sides = np.mean(runs.lower + shift > 0), np.mean(runs.upper - twice - shift < 0)
    assert_allclose(min(sides), 0.8, atol=0.03)


def test_the_power_of_a_long_run_has_a_gradient():
    def power(effect):
        model = jt.Model([[[1.0]]] * 2, jnp.array([[0.0], [1.0]]) * effect, 1.0)
        return jt.power(model, COIN, steps=2500)

    value, slope = jax.value_and_grad(power)(0.1)
    z = 25 * 0.1 - norm.ppf(0.975)
    assert_allclose([value, power(0.1), slope], [norm.cdf(z)] * 2 + [25 * norm.pdf(z)], rtol=1e-6)


def test_the_time_scale_of_a_rare_reward_is_its_excess_kurtosis():
    p = 1e-3
    noise, time = _noise_and_time_scale(jt.Model([[[1 - p, p]] * 2] * 2, [[0, 1.0]] * 2))
    # Two arms halve the kurtosis. The potential is the reward, so an excursion is one step.
    assert_allclose([noise**2, time], [2 * p * (1 - p), (1 / (p * (1 - p)) - 6) / 2 + 1.01])


def test_simulated_runs_count_by_their_own_ends():
    seen = Simulated(
        jnp.zeros(4), -jnp.array([1.0, 1, 1, jnp.inf]), jnp.array([3.0, 3, 3, 1]), None
    )
    assert [seen.power(jnp.array(effect)) for effect in (2.0, -2.0)] == [0.75, 0.25]
    assert seen.detectable(0.5) == 3


def test_what_cannot_be_reached_is_named():
    with pytest.raises(ValueError, match=r"reaches a width of 0.01.*bias is -0.1"):
        jt.steps_needed(queue(), *BIASED, width=0.01, key=KEY)
    with pytest.raises(ValueError, match="too few visits"):
        jt.power(queue(), COIN, steps=50)
    with pytest.raises(ValueError, match="effect is zero"):
        jt.steps_needed(models.queue(10, (0.3, 0.3)), COIN)
    with pytest.raises(ValueError, match="power must be"):
        jt.steps_needed(queue(), COIN, power=80)
