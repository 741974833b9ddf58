import json

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import dense_chains, dense_model, textbook

import jaxtemporal as jt

TRANSITIONS, REWARDS = dense_chains(2, 3)


def with_row(row):
    transitions = TRANSITIONS.copy()
    transitions[1, 2] = row
    return transitions


def test_effects_of_three_arms():
    transitions, rewards = dense_chains(3, 4)
    gains = [textbook(p, r)[0] @ r for p, r in zip(transitions, rewards, strict=True)]
    effect = jt.treatment_effect(jt.Model(transitions, rewards))
    assert_allclose(effect, np.subtract(gains[1:], gains[0]))


def test_an_offset_costs_float32_no_digits(float32):
    queue = jt.models.queue(10)
    shifted = jt.Model(queue.transitions, queue.rewards + 1e6)
    assert_allclose(jt.treatment_effect(shifted), 1.7267331, rtol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((with_row([0.9, 0.9, 0]), REWARDS), "arm 1, row 2 must sum to 1, but sum to 1.8"),
        ((with_row([1.1, -0.1, 0]), REWARDS), "arm 1, row 2 must not be negative"),
        ((with_row([np.nan, 1, 0]), REWARDS), "arm 1, row 2 must be finite, but include NaN"),
        (([TRANSITIONS[0], [[0, 1, 0], [1, 0, 0], [0, 0, 1]]], REWARDS), r"arm 1.*\{0, 1\}, \{2\}"),
        ((TRANSITIONS, [[0, 0, 0], [0, np.nan, 0]]), "reward of arm 1, row 1 must be finite"),
        ((TRANSITIONS, REWARDS, -1.0), "not negative"),
        ((TRANSITIONS, REWARDS, np.ones(3)), "reward_variance must be a scalar or"),
        ((TRANSITIONS, REWARDS.T), r"rewards must have shape \(2, 3\)"),
        ((TRANSITIONS[0], REWARDS), r"\(arms, states, states\)"),
        (([[[1], [1, 0]]], REWARDS), "differ in length"),
        ((TRANSITIONS, [["a"] * 3] * 2), "real numbers"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        jt.Model(*arguments)


def test_only_one_model_of_several_arms_has_an_effect():
    with pytest.raises(ValueError, match="at least two arms"):
        jt.treatment_effect(jt.Model(TRANSITIONS[:1], REWARDS[:1]))
    with pytest.raises(ValueError, match="stack of models"):
        jt.treatment_effect(jax.vmap(jt.Model)(*dense_chains(2, 2, 2)))
    with pytest.raises(TypeError, match="not ndarray"):
        jt.treatment_effect(TRANSITIONS)


def test_rewards_that_float32_would_blur_are_refused(float32):
    with pytest.raises(jt.SolveError, match=r"Rewards near 1e\+07.*x64"):
        jt.Model(TRANSITIONS, REWARDS + 1e7)
    with pytest.raises(jt.SolveError, match="imprecise"):
        jt.optimal_design(jt.Model(TRANSITIONS, REWARDS * 1e-20))


def test_a_model_too_large_is_refused_unread():
    huge = np.broadcast_to(1e-6, (2, 10**6, 10**6))
    with pytest.raises(MemoryError, match="1,000,000 states"):
        jt.Model(huge, huge[..., 0])


def test_rounded_rows_are_accepted():
    exact = jt.treatment_effect(jt.Model(TRANSITIONS, REWARDS))
    for rounded in TRANSITIONS.astype(np.float32).astype(float), TRANSITIONS.round(6):
        assert_allclose(jt.treatment_effect(jt.Model(rounded, REWARDS)), exact, atol=1e-5)
    assert np.isfinite(jt.treatment_effect(jt.Model(with_row([0.9, 0.1, 1 - 0.9 - 0.1]), REWARDS)))


def test_a_model_keeps_its_own_copy():
    rewards = np.zeros((2, 3))
    model = jt.Model(TRANSITIONS, rewards)
    rewards += 1
    assert not model.rewards.any()


def test_a_bad_model_fails_alone_under_vmap():
    effect = jax.vmap(lambda transitions: jt.treatment_effect(jt.Model(transitions, REWARDS)))
    found = effect(np.array([TRANSITIONS, with_row([0.9, 0.9, 0])]))
    assert np.isnan(found).tolist() == [False, True]


def test_results_print_as_short_tables():
    text = repr(jt.optimal_design(dense_model()))
    assert text.splitlines()[-1].split() == ["status", "ok"] and "2 x 5 values from" in text


FIELDS = {"transitions": TRANSITIONS.tolist(), "rewards": REWARDS.tolist(), "reward_variance": 2}


def test_files_as_people_save_them(tmp_path):
    np.savez(tmp_path / "model.npz", **{k: np.float32(v) for k, v in FIELDS.items()}, version=1)
    text = json.dumps({name.title(): value for name, value in FIELDS.items()}, indent=1)
    (tmp_path / "model.JSON").write_text(text, encoding="utf-8-sig", newline="\r\n")
    for file in tmp_path.iterdir():
        model = jt.load_model(file)
        assert model.transitions.dtype == np.float64
        assert_allclose(model.transitions, TRANSITIONS)
        assert_allclose(model.reward_variance, 2)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.json", json.dumps(FIELDS | {"version": 2}), "format version 2"),
        ("m.json", json.dumps(FIELDS | {"reward_varience": 2}), "'reward_varience' is not known"),
        ("m.json", json.dumps(FIELDS | {"Rewards": 2}), "'rewards' is given twice"),
        ("m.json", '{"rewards": []}', "'transitions' is missing"),
        ("m.json", "[1]", "one object"),
        ("m.json", "{,", "line 1 column 2"),
        ("m.npz", "text", "not a zip file"),
        ("m.csv", "1,2", "must end in .json or .npz"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        jt.load_model(tmp_path / name)


def test_pickles_are_never_loaded(tmp_path):
    np.savez(tmp_path / "m.npz", transitions=np.array([{}]), rewards=REWARDS)
    with pytest.raises(ValueError, match="Object arrays"):
        jt.load_model(tmp_path / "m.npz")
