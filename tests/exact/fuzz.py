"""Awkward models in float32, and each exact function's error on them against float64."""

import jax
import jax.numpy as jnp
import numpy as np
from support import birth_death

import jaxtemporal as jt
from jaxtemporal import designs, estimators

CHAINS = "easy", "sticky", "blocks", "rare", "line", "cycle"
REWARDS = "plain", "tiny", "huge", "offset", "spike"


def chain(rng, kind, states, link):
    moves = rng.dirichlet(np.ones(states), states)
    if kind == "line":
        return birth_death(*rng.uniform(0.2, 0.45, (2, 1)) * np.ones(states))
    if kind == "sticky":
        moves = np.eye(states) + link * 10 ** rng.uniform(0, 2, (states, 1)) * moves
    elif kind == "blocks":
        half = np.arange(states) < states // 2
        moves *= np.where(half[:, None] == half, 1, link)
    elif kind == "rare":
        moves[:, -1] *= link
    elif kind == "cycle":
        moves = np.roll(np.eye(states), 1, axis=1) + link * moves
    return moves / moves.sum(axis=1, keepdims=True)


def cases(count, states, seed=0):
    """Their kinds, and their transitions, rewards, noise, windows and horizons."""
    rng, kinds, rows = np.random.default_rng(seed), [], []
    for case in range(count):
        shape, paid = CHAINS[case % len(CHAINS)], REWARDS[case // len(CHAINS) % len(REWARDS)]
        link, rewards = 10 ** rng.uniform(-7, -2), rng.normal(size=(2, states))
        unit = 10 ** {"tiny": rng.uniform(-17, -8), "huge": rng.uniform(6, 14)}.get(paid, 0)
        if paid == "spike":
            rewards[rng.integers(2) :, rng.choice([0, -1])] = 10 ** rng.uniform(3, 8)
        moves = [chain(rng, shape, states, link) for _ in range(2)]
        numbers = moves, unit * rewards + 1e5 * (paid == "offset"), unit**2 * rng.integers(2)
        counts = 10 ** rng.uniform(0.5, 2.5), 10 ** rng.uniform(4, 9)
        kinds.append((shape, paid))
        rows.append((*map(np.float32, numbers), *map(np.int32, counts)))
    return kinds, [np.stack(column) for column in zip(*rows, strict=True)]


class Means(estimators.TallyEstimator):
    """A user's difference in means, which does not centre the rewards."""

    def finish(self, tally):
        visits = tally.counts.sum(axis=(1, 2))
        means = (tally.counts * tally.mean).sum(axis=(1, 2)) / visits
        return estimators.Estimate.with_interval(means[1] - means[0], (1 / visits).sum() ** 0.5)


class Shrunk(estimators.MLE):
    def finish(self, tally):
        found = super().finish(tally)
        return estimators.Estimate.with_interval(0.9 * found.estimate, found.standard_error)


def deviation(model):
    """The rewards' mean distance from their mean: the scale of a difference's rounding."""
    laws = jt.solve_poisson(model.transitions, jnp.zeros_like(model.rewards)).stationary / 2
    return (laws * abs(model.rewards - (laws * model.rewards).sum())).sum()


# Each function gives its results, each with the size below which it is not judged by its own.
def poisson(model, *_):
    found = jt.solve_poisson(model.transitions[1], model.rewards[1], model.reward_variance[1])
    return {
        "stationary": (found.stationary, 1e-25),
        "gain": (found.gain, deviation(model) / 20),
        "potential": (found.potential, abs(found.potential).max()),
        "variance": (found.variance, 0),
        "mean step variance": (found.stationary * found.step_variance, found.variance),
    }


def fundamental(model, *_):
    found = jt.fundamental_matrix(model.transitions[0])
    return {"matrix": (found, abs(found).max())}


def under_a_coin(model, *_):
    coin = jnp.full_like(model.rewards, 0.5)
    return {
        "effect": (jt.treatment_effect(model), deviation(model) / 20),
        "occupancy": (jt.occupancy(model, coin), 1e-25),
        "variance": (jt.asymptotic_variance(model, coin), 0),
    }


def optima(model, *_):
    best, control = jt.optimal_design(model), jt.optimal_control(model)
    return {
        "variance": (best.variance, 0),
        "gain": (control.gain, jnp.ptp(model.rewards)),
    }


def error_of(design, estimator):
    def error(model, window, steps):
        found = jt.exact_error(model, design(window), estimator, steps=steps)
        floor = jnp.maximum(deviation(model) / 20, jnp.sqrt(found.variance))
        return {"bias": (found.bias, floor), "variance": (found.variance, 0)}

    return error


def coin(_):
    return designs.Bernoulli()


def alternating(window):
    return designs.Switchback(window, "alternating")


FUNCTIONS = {
    "poisson": poisson,
    "fundamental": fundamental,
    "under a coin": under_a_coin,
    "optima": optima,
    "differences in Q": error_of(coin, estimators.DifferencesInQ()),
    "alternating average": error_of(alternating, estimators.SampleAverage(1)),
    "drawn average": error_of(designs.Switchback, estimators.SampleAverage(1)),
    "Horvitz-Thompson": error_of(designs.Switchback, estimators.HorvitzThompson(2)),
    "cycles": error_of(lambda _: designs.Regenerative(0), estimators.CycleAverage()),
    "MLE in windows": error_of(designs.Switchback, estimators.MLE()),
    "own means": error_of(coin, Means()),
    "own fit": error_of(alternating, Shrunk()),
}


def results(function, arrays, dtype):
    def one(case):
        return function(jt.Model(*case[:3]), *case[3:])

    arrays = [each.astype(dtype) for each in arrays[:3]] + arrays[3:]
    with jax.enable_x64(dtype == np.float64):
        options = {"xla_backend_optimization_level": 0}
        return jax.device_get(
            jax.jit(jax.lax.map, static_argnums=0, compiler_options=options)(one, arrays)
        )


def errors(single, double):
    """By result, each case's relative error, or NaN where float32 refused it."""
    found = {}
    for name, (right, floor) in double.items():
        right, value = (each.reshape(len(right), -1) for each in (right, single[name][0]))
        scale = np.maximum(abs(right), floor[:, None])
        found[name] = (abs(value - right) / np.where(value == right, 1, scale)).max(axis=1)
    return found
