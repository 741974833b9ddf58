"""The statistical figures in docs/benchmarks.md, as Markdown tables. Takes about two minutes."""

import jax
import numpy as np

import jaxtemporal as jt
from jaxtemporal import models
from jaxtemporal.designs import Oracle, Switchback
from jaxtemporal.estimators import MLE, SampleAverage

KEY = jax.random.key(2020)
REPLICATIONS = 16_384
# Absolute bias, SD and coverage in Hu and Wager's notebook, which fixes one path of the pace M.
PUBLISHED = {
    "difference in means": "1.170, 0.228, 0.000",
    "burn-in 50": "0.007, 0.199, 0.944",
    "burn-in 100": "0.005, 0.239, 0.953",
}


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def print_heading(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def defaults():
    print_heading("model", "steps", "n·MSE / V*", "coverage", "failed", "failed, literal forms")
    candidates = {"default": (Oracle(), MLE()), "literal": (Oracle(exploration=0), MLE(prior=0))}
    for name, model, steps in (
        ("hu_wager()", models.hu_wager(), 20_000),
        ("queue(30)", models.queue(30), 100_000),
        ("rental(100)", models.rental(100), 100_000),
        ("ring(10)", models.ring(10), 100_000),
        ("shortcut_ring(10)", models.shortcut_ring(10), 100_000),
        ("queue(100)", models.queue(100), 100_000),
    ):
        result = jt.compare(KEY, model, candidates, steps=steps, replications=REPLICATIONS)
        default, literal = result.table()
        squares = np.asarray(result.runs["default"].estimate - result.effect) ** 2
        noise = squares.std() / squares.mean() / np.sqrt(REPLICATIONS)
        print_row(
            f"`{name}`",
            f"{steps:,}",
            f"{default['relative_mse']:.2f} ± {default['relative_mse'] * noise:.2f}",
            f"{default['coverage']:.1%}",
            f"{default['failed']}",
            f"{literal['failed'] / REPLICATIONS:.0%}",
        )


def hu_and_wager():
    print_heading("design and estimator", "absolute bias", "SD", "coverage", "published")
    candidates = {
        name: (Switchback(200), SampleAverage(burn_in))
        for name, burn_in in zip(PUBLISHED, (0, 50, 100), strict=True)
    }
    candidates |= {"switchback, MLE": (Switchback(200), MLE()), "oracle, MLE": (Oracle(), MLE())}
    result = jt.compare(KEY, models.hu_wager(), candidates, steps=20_000, replications=REPLICATIONS)
    for row in result.table():
        found = (f"{abs(row[name]):.3f}" for name in ("bias", "sd", "coverage"))
        print_row(row["design"], *found, PUBLISHED.get(row["design"], ""))


def rings(states=10, q=0.5):
    print_heading("model", "Vreg / V*", "closed form")
    for name, model, exact in (
        (f"ring({states})", models.ring(states), states / 2),
        (f"shortcut_ring({states})", models.shortcut_ring(states, q), (states - 1 + q) / (1 + q)),
    ):
        arms = jt.solve_poisson(model.transitions, model.rewards, model.reward_variance)
        ratio = np.sqrt(arms.variance).sum() ** 2 / jt.optimal_design(model).variance
        print_row(f"`{name}`", f"{ratio:.6f}", f"{exact:.6f}")


if __name__ == "__main__":
    defaults()
    hu_and_wager()
    jax.config.update("jax_enable_x64", True)
    rings()
