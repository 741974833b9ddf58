"""The statistical figures in docs/benchmarks.md, as Markdown tables. Takes about ten minutes."""

import jax
import numpy as np
from measuring import print_heading, print_row

import jaxtemporal as jt
from jaxtemporal import models
from jaxtemporal.designs import (
    Bernoulli,
    Online,
    OnlineRegenerative,
    Oracle,
    Regenerative,
    Switchback,
)
from jaxtemporal.estimators import MLE, CycleAverage, DifferencesInQ, HorvitzThompson, SampleAverage

KEY = jax.random.key(2020)
REPLICATIONS = 16_384
CASES = {
    "`hu_wager()`": (models.hu_wager, 20_000),
    "`queue(30)`": (models.queue, 100_000),
    "`rental(100)`": (models.rental, 100_000),
    "`ring(10)`": (models.ring, 1_000_000),
    "`shortcut_ring(10)`": (models.shortcut_ring, 1_000_000),
    "`queue(100)`": (lambda: models.queue(100), 100_000),
}
# Absolute bias, SD and coverage in Hu and Wager's notebook, which fixes one path of the pace M.
PUBLISHED = {
    "difference in means": "1.170, 0.228, 0.000",
    "burn-in 50": "0.007, 0.199, 0.944",
    "burn-in 100": "0.005, 0.239, 0.953",
}


def study(model, design, estimator, steps, replications=REPLICATIONS):
    return jt.sweep(
        KEY, model, design, estimator, steps=steps, replications=replications, progress=False
    )


def relative(row, unit=1.0):
    return f"{row['relative_mse'] / unit:.2f} ± {row['relative_mse_error'] / unit:.2f}"


def regenerative_variance(model):
    arms = jt.solve_poisson(model.transitions, model.rewards, model.reward_variance)
    return float(np.sqrt(arms.variance).sum() ** 2)


def defaults():
    print_heading(
        "model", "steps", "oracle", "coverage", "online", "coverage", "failed", "failed, literal"
    )
    for name, (build, steps) in CASES.items():
        model = build()
        (oracle,) = study(model, Oracle(), MLE(), steps)
        (online,) = study(
            model, Online(), MLE(), steps, REPLICATIONS // (4 if model.num_states > 64 else 1)
        )
        (literal,) = study(model, Oracle(exploration=0), MLE(prior=0), steps, 1024)
        print_row(
            name,
            f"{steps:,}",
            *(
                cell
                for row in (oracle, online)
                for cell in (relative(row), f"{row['coverage']:.1%}")
            ),
            f"{oracle['failed'] + online['failed']}",
            f"{literal['failed'] / 1024:.0%}",
        )


def regenerative():
    print_heading("model", "steps", "known model", "coverage", "online", "coverage", "failed")
    for name, (build, steps) in list(CASES.items())[:4]:
        model, designs = build(), [Regenerative(), OnlineRegenerative()]
        table = study(model, designs, CycleAverage(), [steps, 1_000_000], 4096)
        unit = regenerative_variance(model) / table[0]["least_variance"]
        for horizon in np.unique(table["steps"]):
            rows = table.where(steps=horizon)
            cells = (
                cell for row in rows for cell in (relative(row, unit), f"{row['coverage']:.1%}")
            )
            print_row(name, f"{horizon:,}", *cells, f"{rows['failed'].sum()}")


def baselines():
    weighted = HorvitzThompson(100, normalised=True)
    print_heading("model", "steps", "coin, MLE", "coin, DQ", "switchback, MLE", "switchback, HT")
    for name, model in {
        "`queue(100, (0.4, 0.42))`": models.queue(100, (0.4, 0.42)),
        "`rental(300)`": models.rental(300),
        "`queue(30)`": models.queue(30),
    }.items():
        horizons = [10_000, 100_000, 1_000_000]
        coin = study(model, Bernoulli(), [MLE(), DifferencesInQ()], horizons, 2048)
        switchback = study(model, Switchback(200), [MLE(), weighted], horizons, 2048)
        for steps in horizons:
            rows = *coin.where(steps=steps), *switchback.where(steps=steps)
            print_row(name, f"{steps:,}", *map(relative, rows))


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
        ratio = regenerative_variance(model) / jt.optimal_design(model).variance
        print_row(f"`{name}`", f"{ratio:.6f}", f"{exact:.6f}")


if __name__ == "__main__":
    defaults()
    regenerative()
    baselines()
    hu_and_wager()
    jax.config.update("jax_enable_x64", True)
    rings()
