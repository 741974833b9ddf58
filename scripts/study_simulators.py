"""Systems known only by their step functions: tuning, features, drift, and the cost of LSTD.

Name sections to run only those: network, city, rental, drift, speed.
"""

import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from measuring import print_heading, print_row, seconds

import jaxtemporal as jt
from jaxtemporal.designs import Bernoulli, Online, Policy, Switchback
from jaxtemporal.estimators import LSTD, MLE, DifferencesInQ, DistributedLag, SampleAverage

KEY = jax.random.key(0)


def queue_step(key, length, arm):
    """That of `models.queue(30)`."""
    luck = jax.random.uniform(key)
    change = jnp.where(luck < jnp.array([0.3, 0.4])[arm], 1, jnp.where(luck > 0.55, -1, 0))
    return jnp.clip(length + change, 0, 29), length


def network():
    queue = jt.Simulator(queue_step, lambda x: x, 0, num_states=30, features=lambda x: x / 10 - 1)
    error = jt.objectives.simulated_mse(queue, steps=100_000, replications=128)
    start = Policy(eqx.nn.MLP(1, 2, 16, 1, key=KEY))
    tuned = jt.tune(error, start, optax.adam(0.05), KEY, iterations=150).design
    model, features = jt.models.queue(30), jnp.arange(30.0)[:, None] / 10 - 1
    print_heading("network", "V / V*")
    for name, design in ("as drawn", start), ("tuned", tuned):
        variance = jt.asymptotic_variance(model, design.table_at(features, 2))
        print_row(name, f"{variance / jt.optimal_design(model).variance:.3f}")


def report(table, effect):
    print_heading("design", "estimator", "bias", "RMSE", "coverage")
    for row in table:
        shares = f"{row['bias'] / effect:+.1%}", f"{row['rmse'] / abs(effect):.1%}"
        print_row(str(row["design"]), str(row["estimator"]), *shares, f"{row['coverage']:.0%}")


def city(steps=20_000):
    system = jt.models.ride_hailing()
    error = jt.objectives.simulated_mse(system, LSTD(), steps=steps, replications=64)
    tuned = jt.tune(error, Switchback(20), optax.adam(0.1), KEY, iterations=25).design
    print(f"Tuned: windows of {tuned.window}, treating {tuned.probability:.0%}")
    options = {"steps": steps, "replications": 2048}
    table = jt.sweep(KEY, system, {"coin": Bernoulli(), "tuned": tuned}, [LSTD(), MLE()], **options)
    report(table, effect := table[0]["effect"])
    windows = [Switchback(w, order) for w in (200, 1000) for order in ("random", "alternating")]
    burn_ins = [SampleAverage(steps, "switch") for steps in (15, 30)]
    report(jt.sweep(KEY, system, windows, burn_ins, **options), effect)


def rental():
    fits = {"average": SampleAverage(), "DQ": DifferencesInQ(), "MLE": MLE(), "LSTD": LSTD()}
    horizons = [1000, 10_000, 30_000, 100_000, 300_000, 1_000_000]
    table = jt.sweep(KEY, jt.models.rental(5000), Bernoulli(), fits, steps=horizons)
    print_heading("steps", *fits, "LSTD's MSE over the best other's")
    for steps in horizons:
        *others, own = errors = np.divide(table.where(steps=steps)["rmse"], table[0]["effect"])
        ratio = f"{(own / min(others)) ** 2:.2f}"
        print_row(f"{steps:,}", *(f"{100 * each:.1f}" for each in errors), ratio)


def drift():
    system, options = jt.models.drifting_queue(), {"steps": 50_000, "replications": 1024}
    for designs, fits in (
        ([Bernoulli()], [SampleAverage(), DifferencesInQ(), MLE(), LSTD(), LSTD(by_arm=True)]),
        ([Switchback(1000)], [SampleAverage(300), DistributedLag(1), MLE(), LSTD()]),
        ([Online()], [MLE()]),
    ):
        table = jt.sweep(KEY, system, designs, fits, **options)
        report(table, table[0]["effect"])


def speed(steps=20_000, runs=1024):
    def features(length):
        return [length, length**2, length**3, jnp.minimum(length, 3)]

    def bare(key):
        walk = lambda last, key: (queue_step(key, last[0], 0), None)  # noqa: E731
        return jax.lax.scan(walk, (0, 0), jax.random.split(key, steps))[0]

    system = jt.Simulator(queue_step, initial=0, features=features)
    scan = jax.jit(lambda: jax.vmap(bare)(jax.random.split(KEY, runs)))
    ours = lambda: jt.simulate(KEY, system, Bernoulli(), steps=steps, replications=runs)  # noqa: E731
    times = np.array([[seconds(ours), seconds(scan)] for _ in range(6)])[1:].min(axis=0)
    print_heading("work", "ns a step", "over a bare scan")
    print_row(
        "LSTD, 4 features", f"{1e9 * times[0] / steps / runs:.0f}", f"{np.divide(*times):.2f}"
    )


if __name__ == "__main__":
    sections = {each.__name__: each for each in (network, city, rental, drift, speed)}
    if unknown := set(sys.argv[1:]) - set(sections):
        sys.exit(f"There is no section {unknown.pop()!r}.\n\n{__doc__}")
    for name in sys.argv[1:] or sections:
        sections[name]()
