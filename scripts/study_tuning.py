"""The figures on tuning, power and constraints in docs/benchmarks.md. Takes about ten minutes."""

import jax
import numpy as np
import optax
from measuring import print_heading, print_row

import jaxtemporal as jt
from jaxtemporal import models
from jaxtemporal.designs import Bernoulli, Markov, Online, OptimalSwitchback, Oracle, Switchback
from jaxtemporal.estimators import MLE, HorvitzThompson, SampleAverage

KEY, ADAM = jax.random.key(2020), optax.adam(0.1)
CASES = {
    "`hu_wager()`": (models.hu_wager, 20_000),
    "`queue(30)`": (models.queue, 100_000),
    "`rental(30)`": (lambda: models.rental(30), 20_000),
    "`ring(10)`": (models.ring, 10_000),
}


def over_the_grid(objective, order, steps):
    """The tuned error over the least on a grid, which for drawn windows has nine shares too."""

    def pair(window, burn_in, tenths=None):
        share = None if order == "alternating" or tenths is None else tenths / 10
        return Switchback(window, order, share), SampleAverage(burn_in)

    windows = np.unique(np.geomspace(1, steps - 1, 120).astype(int))
    burn_ins = np.unique(np.geomspace(1, steps / 10, 30).astype(int)) - 1
    shares = range(1, 10) if order == "random" else [5]
    grid = np.array([(w, b, p) for w in windows for b in burn_ins[burn_ins < w] for p in shares])
    least = np.nanmin(jax.lax.map(lambda point: objective(pair(*point)), grid))
    return jt.tune(objective, pair(100, 10), ADAM, progress=False).loss / least


def tuning():
    print_heading("model", "steps", "policy over V*", "alternating", "random")
    for name, (build, steps) in CASES.items():
        model = build()
        coin = Markov(Bernoulli().init(model, steps))
        free = jt.tune(jt.objectives.variance(model), coin, ADAM, progress=False)
        objective = jt.objectives.mse(model, steps=steps)
        ratios = [over_the_grid(objective, order, steps) for order in ("alternating", "random")]
        policy = free.loss / jt.optimal_design(model).variance
        print_row(name, f"{steps:,}", f"{policy:.5f}", *(f"{ratio:.4f}" for ratio in ratios))
        jax.clear_caches()


def power():
    faint = "`hu_wager((0.49, 0.51), (1, 1))`", models.hu_wager((0.49, 0.51), (1, 1))
    queue, rental = ("`queue(30)`", models.queue()), ("`rental(30)`", models.rental(30))
    print_heading("model", "design and estimator", "steps", "power", "steps, with a key", "power")
    for (name, model), label, *pair in (
        (faint, "coin, MLE", Bernoulli(), MLE()),
        (faint, "alternating 100, average", Switchback(100, "alternating"), SampleAverage()),
        (faint, "random 200, burn-in 50", Switchback(200), SampleAverage(50)),
        (rental, "Horvitz–Thompson 20", OptimalSwitchback(20), HorvitzThompson(20)),
        (rental, "coin, MLE", Bernoulli(), MLE()),
        (queue, "oracle, MLE", Oracle(), MLE()),
        (queue, "coin, MLE", Bernoulli(), MLE()),
        (queue, "random 100, average", Switchback(100), SampleAverage()),
        (("`hu_wager()`", models.hu_wager()), "coin, MLE", Bernoulli(), MLE()),
    ):
        cells = []
        for key in None, jax.random.key(1):
            steps = jt.steps_needed(model, *pair, key=key)
            runs = jt.simulate(KEY, model, *pair, steps=steps, replications=16_384)
            cells += [f"{steps:,}", f"{(runs.lower > 0).mean():.1%}"]
        print_row(name, label, *cells)
    jax.clear_caches()


def constraints():
    print_heading("model", "constraint", "oracle", "n·MSE / V*", "online", "n·MSE / V*")
    for name, field, limit in (
        ("`hu_wager()`", "max_treated", 0.1),
        ("`hu_wager()`", "max_lost_reward", 2.0),
        ("`queue(30)`", "max_treated", 0.2),
        ("`queue(30)`", "max_lost_reward", 0.2),
    ):
        build, steps = CASES[name]
        model, limits, cells = build(), jt.Constraints(**{field: limit}), []
        best, effect = jt.optimal_design(model, limits), jt.treatment_effect(model)
        gain = jt.solve_poisson(model.transitions, model.rewards).gain.max()
        earned = (model.transitions * model.rewards.reshape(*best.kappa.shape, -1)).sum(axis=2)
        for kind in Oracle, Online:
            runs = jt.simulate(KEY, model, kind(constraints=limits), steps=steps, replications=2048)
            shares = runs.visits.mean(axis=0) / steps
            used = shares[1].sum() if field == "max_treated" else gain - (shares * earned).sum()
            error = steps * np.mean((runs.estimate - effect) ** 2) / best.variance
            cells += [f"{used:.3f}", f"{error:.2f}"]
        print_row(name, f"`{field}={limit:g}`", *cells)


if __name__ == "__main__":
    tuning()
    power()
    constraints()
