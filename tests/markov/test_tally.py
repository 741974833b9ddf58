import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxtemporal as jt


def random_path(steps, offset=0.0):
    rng = np.random.default_rng(0)
    return (
        rng.integers(3, size=steps + 1),
        rng.integers(2, size=steps),
        rng.normal(offset, 1, steps),
    )


def test_tally_against_enumeration():
    states, arms, rewards = random_path(20_000)
    tally = jt.Tally.from_path(states, arms, rewards)
    for edge in np.ndindex(2, 3, 3):
        seen = rewards[(np.stack([arms, states[:-1], states[1:]], axis=1) == edge).all(axis=1)]
        found = tally.counts[edge], tally.mean[edge], tally.spread[edge]
        assert_allclose(found, [len(seen), seen.mean(), len(seen) * seen.var()])


def test_halves_merge_into_the_whole():
    states, arms, rewards = random_path(200)
    first = jt.Tally.from_path(states[:101], arms[:100], rewards[:100])
    merged = first.merge(jt.Tally.from_path(states[100:], arms[100:], rewards[100:]))
    jax.tree.map(assert_allclose, merged, jt.Tally.from_path(states, arms, rewards))
    with pytest.raises(ValueError, match="same num_states"):
        first.merge(jt.Tally.empty(2, 4))


def test_float32_keeps_the_variance_at_an_offset(float32):
    path = random_path(2_000_000, offset=1e4)
    assert_allclose(
        jt.fit(jt.Tally.from_path(*path)).reward_variance, 1, rtol=4.5 * (2 / 1e5) ** 0.5
    )


def test_counts_pass_the_last_float32_integer(float32):
    zeros = np.zeros(2**24 + 6, np.int8)
    tally = jt.Tally.from_path(zeros, zeros[1:], np.full(2**24 + 5, 0.1, np.float32))
    assert tally.counts[0, 0, 0] == 2**24 + 5
    assert_allclose(tally.mean[0, 0, 0], 0.1, rtol=1e-6)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        (([0, 1], [0, 1], [0, 1]), r"n \+ 1 states"),
        (([0, -1], [0], [0]), "state at step 1 is -1"),
        (([0, 0.5], [0], [0]), "state at step 1 is 0.5"),
        (([0, 1], [np.nan], [0]), "arm at step 0 is nan"),
        (([0, 1, 0], [0, 1], [0, np.nan]), "reward at step 1"),
        (([0], [], []), "number of steps"),
    ],
)
def test_a_bad_path_is_named(path, message):
    with pytest.raises(ValueError, match=message):
        jt.Tally.from_path(*path)


def test_labels_out_of_range():
    def tally(states):
        return jt.Tally.from_path(states, [0], [1.0], num_states=2, num_arms=2)

    with pytest.raises(ValueError, match="from 0 to 1"):
        tally([0, 2])
    assert np.isnan(jax.jit(tally)(np.array([0, 2])).mean).all()
    with pytest.raises(MemoryError, match="states"):
        jt.Tally.from_path([0, 10**9], [0], [1.0])


def test_well_visited_cells_get_their_frequencies():
    tally = jt.Tally.from_path(*random_path(20_000))
    counts = np.asarray(tally.counts)
    assert_allclose(jt.fit(tally).transitions, counts / counts.sum(-1, keepdims=True), rtol=1e-12)


def test_a_last_excursion_does_not_trap_the_fit():
    states = [0, 1] * 200 + [2, 2, 2]
    arms = [*(np.arange(399) // 2 % 2), 1, 1, 1]
    tally = jt.Tally.from_path(states, arms, np.array(states[:-1]) == 2, num_states=4)

    def time_in_trap(model):
        return jt.solve_poisson(model.transitions, model.rewards).stationary[:, 2].max()

    assert_allclose(time_in_trap(jt.fit(tally, prior=0)), 1)
    assert time_in_trap(jt.fit(tally)) < 0.05


def test_no_arm_is_invented():
    assert jt.fit(jt.Tally.from_path([0, 1, 0], [0, 0], [1, 2])).num_arms == 1
    with pytest.raises(ValueError, match="no steps on arm 0"):
        jt.fit(jt.Tally.from_path([0, 1, 0], [1, 2], [1, 2]))
