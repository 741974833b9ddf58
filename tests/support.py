"""Example chains, and answers worked out without the package."""

import contextlib

import jax
import numpy as np

import jaxtemporal as jt

KEY = jax.random.key(0)


def dense_chains(*shape, seed=0):
    rng = np.random.default_rng(seed)
    return rng.dirichlet(np.ones(shape[-1]), shape), rng.normal(size=shape)


def dense_model(states=5, arms=2, noise=0.0, seed=0):
    return jt.Model(*dense_chains(arms, states, seed=seed), noise)


def sparse_chain(rng, states):
    """One recurrent class, with zeros, and often transient states or a period."""
    while True:
        chain = np.zeros((states, states))
        for row in chain:
            successors = rng.choice(states, rng.integers(1, 3), replace=False)
            row[successors] = rng.dirichlet(np.ones(len(successors)))
        if np.linalg.matrix_power(np.eye(states) + chain > 0, states).all(axis=0).any():
            return chain


def birth_death(up, down):
    moves = np.diag(up[:-1], 1) + np.diag(down[1:], -1)
    return moves + np.diag(1 - moves.sum(axis=1))


def far_apart():
    """Each arm drives the system to its own end, and a coin would almost never cross."""
    slow, fast = np.full(30, 0.15), np.full(30, 0.55)
    return jt.Model([birth_death(slow, fast), birth_death(fast, slow)], [np.arange(30)] * 2)


def textbook(chain, rewards):
    """π, g, σ² and Z by a plain inverse. Rewards are by state or by move."""
    size = len(chain)
    law = np.linalg.solve((np.eye(size) - chain + 1).T, np.ones(size))
    fundamental = np.linalg.inv(np.eye(size) - chain + law)
    rewards = np.reshape(rewards, (size, -1))
    potential = fundamental @ (chain * rewards).sum(axis=1)
    outcomes = rewards + potential
    variance = (chain * outcomes**2).sum(axis=1) - (chain * outcomes).sum(axis=1) ** 2
    return law, potential, variance, fundamental


def jit_once(function):
    """For a program that takes far longer to compile than to run."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def assert_derivative(function, at, step=1e-5, tolerance=1e-6):
    """Both modes match central differences, for each array that the function returns."""
    ahead, behind = (jax.tree.leaves(function(at + change)) for change in (step, -step))
    weights = [np.random.default_rng(0).normal(size=each.shape) for each in ahead]

    def weighted(x):
        values = jax.tree.leaves(function(x))
        return sum((value * weight).sum() for value, weight in zip(values, weights, strict=True))

    forward, reverse = jit_once(lambda x: (jax.jacfwd(function)(x), jax.grad(weighted)(x)))(at)
    slopes = [(a - b) / (2 * step) for a, b in zip(ahead, behind, strict=True)]
    for found, slope in zip(jax.tree.leaves(forward), slopes, strict=True):
        np.testing.assert_allclose(found, slope, rtol=0, atol=tolerance * abs(slope).max() + 1e-10)
    terms = [slope * weight for slope, weight in zip(slopes, weights, strict=True)]
    size = sum(abs(term).sum() for term in terms)
    np.testing.assert_allclose(reverse, sum(term.sum() for term in terms), 0, tolerance * size)


def assert_mean(samples, expected, slack=0.0):
    """The samples' mean is within four and a half standard errors of what is expected."""
    samples = np.asarray(samples, float)
    error = samples.std(axis=0, ddof=1) / np.sqrt(len(samples))
    np.testing.assert_array_less(abs(samples.mean(axis=0) - expected), 4.5 * error + slack + 1e-12)


def assert_between(samples, least, most):
    """The samples' mean is in this range, give or take two standard errors."""
    samples = np.asarray(samples, float)
    margin = 2 * samples.std(ddof=1) / np.sqrt(len(samples))
    assert least - margin <= samples.mean() <= most + margin


def covers(runs, effect):
    return (np.asarray(runs.lower) <= effect) & (np.asarray(runs.upper) >= effect)


@contextlib.contextmanager
def no_compilation():
    compiled = []

    def listen(event, duration, **_):
        compiled.append(event == "/jax/core/compile/backend_compile_duration")

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not any(compiled)
