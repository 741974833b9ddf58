import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose
from support import birth_death, dense_chains, no_compilation, sparse_chain, textbook

import jaxtemporal as jt

OZ = np.array([[0.5, 0.25, 0.25], [0.5, 0, 0.5], [0.25, 0.25, 0.5]])
COURTOIS = np.array(
    [
        [0.85, 0, 0.149, 0.0009, 0, 0.00005, 0, 0.00005],
        [0.1, 0.65, 0.249, 0, 0.0009, 0.00005, 0, 0.00005],
        [0.1, 0.8, 0.0996, 0.0003, 0, 0, 0.0001, 0],
        [0, 0.0004, 0, 0.7, 0.2995, 0, 0.0001, 0],
        [0.0005, 0, 0.0004, 0.399, 0.6, 0.0001, 0, 0],
        [0, 0.00005, 0, 0, 0.00005, 0.6, 0.2499, 0.15],
        [0.00003, 0, 0.00003, 0.00004, 0, 0.1, 0.8, 0.0999],
        [0, 0.00005, 0, 0, 0.00005, 0.1999, 0.25, 0.55],
    ]
)


def kandori_mailath_rob(players, error):
    k = np.arange(players + 1)
    down = k / players * (error / 2 + (1 - error) * ((k - 1) / (players - 1) < 1 / 3))
    up = (players - k) / players * (error / 2 + (1 - error) * (k / (players - 1) > 1 / 3))
    up[0] = down[-1] = error / 2
    return birth_death(up, down)


def two_blocks(link):
    blocks = np.kron(np.eye(2), np.ones((3, 3)))
    chain = dense_chains(6)[0] * np.where(blocks, 1, link)
    return chain / chain.sum(axis=1, keepdims=True)


def test_land_of_oz():
    solution = jt.solve_poisson(OZ, [1, 0, 0])
    assert_allclose(solution.stationary, [0.4, 0.2, 0.4], rtol=1e-14)
    assert_allclose(solution.potential, np.array([86, 6, -14]) / 75, rtol=1e-13)
    assert_allclose(solution.step_variance, np.array([83, 100, 68]) / 225, rtol=1e-13)
    assert_allclose([solution.gain, solution.variance], [0.4, 134 / 375], rtol=1e-13)


def test_courtois():
    solution = jt.solve_poisson(COURTOIS, np.arange(8) < 3)
    found = solution.stationary[0], solution.gain, solution.variance
    assert_allclose(found, [0.089282652754502, 0.222528602275999, 642.754587383052], rtol=1e-12)


@pytest.mark.parametrize(
    ("players", "error", "state", "expected"),
    [
        (27, 0.01, 0, 1.784618917993346e-21),
        (27, 0.01, 27, 0.873420096025387),
        (3, 1e-14, 1, 7.499999999999925e-29),
    ],
)
def test_tiny_probabilities(players, error, state, expected):
    solution = jt.solve_poisson(kandori_mailath_rob(players, error), np.arange(players + 1.0))
    assert_allclose(solution.stationary[state], expected, rtol=1e-12)


@pytest.mark.parametrize("states", [40, 100, 300])
def test_long_tails_in_any_order(states):
    order = np.random.default_rng(0).permutation(states)
    chain = birth_death(np.full(states, 0.1), np.full(states, 0.5))[order][:, order]
    solution = jt.solve_poisson(chain, order)
    assert_allclose(solution.stationary, 0.8 * 0.2**order, rtol=1e-12)
    # Away from the far wall, the potential of a queue's length rises by (x + 1) / 0.4 a state.
    rises = np.diff(np.asarray(solution.potential)[order.argsort()])[:-25]
    assert_allclose(rises, (np.arange(len(rises)) + 1) / 0.4, rtol=1e-10)


def test_a_law_wider_than_the_floats():
    chain = birth_death(np.full(300, 0.9), np.full(300, 0.009))
    law = jt.solve_poisson(chain, np.arange(300)).stationary
    assert_allclose(law[:-101:-1], 0.99 * 0.01 ** np.arange(100), rtol=1e-12)


@pytest.mark.parametrize("link", [1e-6, 1e-18])
def test_nearly_reducible_against_high_precision(link):
    chain = two_blocks(link)
    with mpmath.workdps(60):
        rates = mpmath.matrix(chain)
        for x in range(6):
            rates[x, x] -= sum(rates[x, :])
        rates[:, 0] = mpmath.ones(6, 1)
        expected = [float(p) for p in mpmath.lu_solve(rates.T, [1, 0, 0, 0, 0, 0])]
    assert_allclose(jt.solve_poisson(chain, np.arange(6)).stationary, expected, rtol=1e-13)


@pytest.mark.parametrize(
    ("chain", "law"),
    [
        ([[0, 1], [1, 0]], [0.5, 0.5]),
        ([[1, 0], [1, 0]], [1, 0]),
        ([[0, 1], [0, 1]], [0, 1]),
        ([[1]], [1]),
    ],
)
def test_periodic_transient_and_trivial(chain, law):
    solution = jt.solve_poisson(chain, np.arange(len(law)))
    assert_allclose(solution.stationary, law, atol=1e-15)
    assert solution.variance == 0


def test_rewards_on_moves_and_noise():
    solution = jt.solve_poisson(np.full((2, 2), 0.5), [[0, 1], [0, 1]], [[4, 0], [0, 0]])
    assert_allclose(solution.step_variance, [2.25, 0.25])


@pytest.mark.parametrize(("chains", "states"), [(3, 7), (150, 7), (20, 30), (37, 70)])
@pytest.mark.parametrize("by_move", [False, True])
def test_batches_in_every_layout(chains, states, by_move):
    rng = np.random.default_rng(states)
    transitions = np.array([sparse_chain(rng, states) for _ in range(chains)])
    rewards = rng.normal(size=transitions.shape[: 2 + by_move])
    solution = jt.solve_poisson(transitions, rewards)
    found = solution.stationary, solution.potential, solution.step_variance
    expected = zip(*map(textbook, transitions, rewards), strict=True)
    for ours, theirs in zip((*found, jt.fundamental_matrix(transitions)), expected, strict=True):
        assert_allclose(ours, theirs, atol=1e-9 * np.abs(theirs).max())


def test_large_batches_agree_across_threads_jit_and_vmap():
    transitions, rewards = dense_chains(3001, 3, 4)
    eager = jt.solve_poisson(transitions, rewards)
    assert eager.gain.shape == (3001, 3) and eager.gain.dtype == np.float64
    for solve in jax.jit(jt.solve_poisson), jax.vmap(jax.vmap(jt.solve_poisson)):
        assert_allclose(solve(transitions, rewards).potential, eager.potential, atol=1e-12)


def test_gradient_of_a_large_batch():
    transitions, rewards = dense_chains(65_536, 4)
    solve = jax.vmap(jax.grad(lambda p, r: jt.solve_poisson(p, r).gain, argnums=(0, 1)))
    by_chain, by_reward = jax.jit(solve)(transitions, rewards)
    law, potential, *_ = textbook(transitions[-1], rewards[-1])
    assert_allclose(by_reward[-1], law)
    assert_allclose(np.diff(by_chain[-1]), np.outer(law, np.diff(potential)), atol=1e-12)


@pytest.mark.parametrize("shape", [(4,), (64, 3)])
def test_derivatives_match_finite_differences(shape):
    transitions, rewards = dense_chains(*shape)

    @jax.jit
    def outputs(logits, rewards):
        chain = jax.nn.softmax(logits)
        found = jt.solve_poisson(chain, rewards)
        return found.stationary, found.potential, found.variance, jt.fundamental_matrix(chain)

    check_grads(outputs, (np.log(transitions), rewards), order=1, eps=1e-6, atol=1e-6, rtol=1e-6)


def test_second_derivatives():
    def variance(p):
        return jt.solve_poisson(jnp.array([[1 - p, p], [p, 1 - p]]), [0.0, 1.0]).variance

    # The variance is (1 − p) / 4p.
    assert_allclose(jax.jit(jax.hessian(variance))(0.2), 0.5 / 0.2**3)


def test_float32_is_right_or_refused():
    links = 10.0 ** -np.arange(1, 13)
    chains = np.array([two_blocks(link) for link in links], np.float32)
    rewards = np.arange(6, dtype=np.float32) + 10_000
    narrow = jax.jit(jt.solve_poisson)(chains, rewards)
    wide = jt.solve_poisson(chains.astype(float), rewards)
    solved = np.asarray(narrow.status) == 0
    assert narrow.variance.dtype == np.float32 and solved[0] and not solved[-1]
    assert_allclose(narrow.variance[solved], wide.variance[solved], rtol=1e-4)
    with pytest.raises(jt.SolveError, match="x64"):
        jt.solve_poisson(chains[-1], rewards)


def test_a_bad_chain_fails_alone_under_a_transform():
    transitions = np.array([OZ, np.eye(3), 1.8 * OZ, OZ, OZ[::-1]])
    rewards = np.ones((5, 3))
    rewards[3, 1] = np.nan
    solution = jax.jit(jt.solve_poisson)(transitions, rewards)
    assert solution.status.tolist() == [0, jt.Status.SEVERAL_CLASSES, 1, 1, 0]
    assert np.isnan(solution.gain).tolist() == [False, True, True, True, False]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.eye(3), np.ones(3)), r"3 recurrent classes in the chain: states \{0\}, \{1\}, \{2\}"),
        (([OZ, 1.8 * OZ], np.ones((2, 3))), "chain 1, row 0 must sum to 1, but sum to 1.8"),
        ((OZ, [0, np.inf, 0]), "reward of the chain, row 1 must be finite"),
        ((OZ, np.ones(3), -1), "variance of every row must be finite and not negative"),
        ((OZ, np.ones(4)), r"rewards must have shape \(3,\) or \(3, 3\)"),
        ((OZ[:2], np.ones(2)), "transitions must have shape"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        jt.solve_poisson(*arguments)


def test_new_numbers_do_not_recompile():
    jt.solve_poisson(*dense_chains(5), 1.0)
    with no_compilation():
        jt.solve_poisson(*dense_chains(5, seed=1), 2.0)
