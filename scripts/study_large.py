"""The statistical figures in docs/scaling.md and docs/choosing.md. Takes about five minutes.

Name sections to run only those: crossover, clock.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from measuring import print_heading, print_row

import jaxtemporal as jt
from jaxtemporal.designs import Bernoulli, Oracle, Switchback
from jaxtemporal.estimators import MLE, DifferencesInQ, SampleAverage

KEY = jax.random.key(2020)


def sweep(*arguments, **options):
    return jt.sweep(KEY, *arguments, progress=False, **options)


def print_scores(name, row):
    effect = abs(row["effect"])
    bias = f"{row['bias'] / effect:+.1%} ± {row['bias_error'] / effect:.1%}"
    print_row(name, bias, f"{row['rmse'] / effect:.1%}", f"{row['coverage']:.0%}")


def crossover():
    estimators = {"average": SampleAverage(), "DQ": DifferencesInQ(), "MLE": MLE()}
    model = jt.models.rental(5000)
    print_heading("steps", "runs", *(f"coin, {name}" for name in estimators), "oracle, MLE")
    for horizons, runs in ([1e3, 1e4, 3e4, 1e5, 3e5, 1e6, 1e7], 1024), ([1e8], 256):
        coin = sweep(model, Bernoulli(), estimators, steps=horizons, replications=runs)
        oracle = sweep(model, Oracle(), steps=horizons, replications=runs)
        for steps in map(int, horizons):
            cells = (
                " ± ".join(f"{100 * row[x] / row['effect']:.1f}" for x in ("rmse", "rmse_error"))
                + (f" ({row['failed'] / runs:.0%} fail)" if row["failed"] else "")
                for row in (*coin.where(steps=steps), *oracle.where(steps=steps))
            )
            print_row(f"{steps:,}", f"{runs:,}", *cells)
    with jax.enable_x64():
        model = jt.models.rental(5000)
        dq, mle = (
            jt.exact_error(model, Bernoulli(), estimators[x], steps=1e9) for x in ("DQ", "MLE")
        )
        crossing = 1e9 * (mle.variance - dq.variance) / dq.bias**2
        print(f"\nUnder a coin, the MLE overtakes DQ after {crossing:.0e} steps.")


def without_clock(model, states):
    """The same system, of which only the queue's length is seen."""
    logits, successors = jnp.log(model.transitions), model.successors

    def step(key, state, arm):
        slot = jax.random.categorical(key, logits[arm, state])
        return successors[state, slot], model.rewards[arm, state]

    return jt.Simulator(step, lambda state: state % states, 0, num_states=states, warm_up=1680)


def clock(states=20, steps=1_000_000, runs=256):
    model = jt.models.daily_queue(states)
    blind, effect = without_clock(model, states), float(jt.treatment_effect(model))
    print_heading("design and estimator", "bias", "RMSE", "coverage")
    for name, system, design, estimator in (
        ("coin, MLE without the clock", blind, Bernoulli(), MLE()),
        ("switchback 168, MLE without the clock", blind, Switchback(168), MLE()),
        ("alternating 84, average", model, Switchback(84, "alternating"), SampleAverage()),
        ("coin, MLE with the clock", model, Bernoulli(), MLE()),
        ("switchback 168, MLE with the clock", model, Switchback(168), MLE()),
        ("oracle, MLE with the clock", model, Oracle(), MLE()),
    ):
        found = jt.simulate(KEY, system, design, estimator, steps=steps, replications=runs)
        errors = np.asarray(found.estimate) - effect
        row = {"effect": effect, "bias": errors.mean(), "bias_error": errors.std() / runs**0.5}
        row["coverage"] = np.mean((found.lower <= effect) & (effect <= found.upper))
        print_scores(name, row | {"rmse": np.sqrt(np.mean(errors**2))})


if __name__ == "__main__":
    for section in crossover, clock:
        if section.__name__ in sys.argv[1:] or not sys.argv[1:]:
            section()
