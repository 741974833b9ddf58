"""How often intervals miss the true effect, on systems chosen to be hard. Takes ten minutes.

Name systems after the script to run only those.
"""

import sys

import jax
import numpy as np
from measuring import print_heading, print_row

import jaxtemporal as jt
from jaxtemporal import models
from jaxtemporal.designs import Bernoulli, Online, Oracle, Switchback

KEY, REPLICATIONS = jax.random.key(15), 1024
DESIGNS = {
    "coin": Bernoulli(),
    "switchback": Switchback(100),
    "oracle": Oracle(),
    "online": Online(),
}


def payouts(amounts, *by_arm):
    """Independent steps, each of which pays one of these amounts, with each arm's probabilities."""
    laws = np.array([[1 - sum(each), *each] for each in by_arm])
    moves = laws[:, None].repeat(laws.shape[1], axis=1)
    return jt.Model(moves, np.broadcast_to([0.0, *amounts], moves.shape))


def sticky(rate):
    """Two states, of which the second pays 1. The treatment enters it twice as often."""
    chains = [[[1 - up, up], [rate, 1 - rate]] for up in (rate, 2 * rate)]
    return jt.Model(chains, [[0, 1]] * 2, 1.0)


# Each system, and the lengths of its runs.
SYSTEMS = {
    "queue(10)": (lambda: models.queue(10), [1000, 20_000]),
    "queue(30)": (models.queue, [5000, 20_000, 100_000]),
    "queue(100)": (lambda: models.queue(100), [100_000]),
    "queue(30), no effect": (lambda: models.queue(30, (0.4, 0.4)), [20_000]),
    "queue(10), three arms": (lambda: models.queue(10, (0.3, 0.35, 0.4)), [5000]),
    "0.1% conversion, no effect": (lambda: payouts([1], [1e-3], [1e-3]), [10_000, 100_000]),
    "1 and 3 in 100,000": (lambda: payouts([1], [1e-5], [3e-5]), [100_000, 1_000_000]),
    "skewed payouts": (lambda: payouts([1, 50], [0.03, 1e-3], [0.03, 2e-3]), [10_000]),
    "sticky, 1e-3": (lambda: sticky(1e-3), [10_000, 100_000]),
    "sticky, 1e-5": (lambda: sticky(1e-5), [100_000]),
    "ring": (models.ring, [20_000]),
    "shortcut ring": (models.shortcut_ring, [20_000]),
    "hu_wager": (models.hu_wager, [20_000]),
    "rental(99)": (lambda: models.rental(99), [20_000]),
}


def scores(runs, effect):
    """The shares of runs that are wrong or have no interval, the width, and the MSE."""
    ends = runs.estimate, runs.lower, runs.upper
    estimate, lower, upper = (np.asarray(each, float).reshape(len(each), -1) for each in ends)
    wrong = ((lower > effect) | (upper < effect)).mean(axis=0).max()
    width = np.nan_to_num(upper - lower, nan=np.inf, posinf=np.inf)
    relative = np.median(width, axis=0) / (3.92 * np.nanstd(estimate, axis=0))
    return wrong, np.isinf(width).mean(), relative.max(), np.nanmean((estimate - effect) ** 2)


if __name__ == "__main__":
    columns = "wrong", "no interval", "width over 3.92 SD", "MSE over a coin's"
    print_heading("system", "steps", "design", *columns)
    for name in sys.argv[1:] or SYSTEMS:
        build, horizons = SYSTEMS[name]
        model = build()
        effect = np.ravel(jt.treatment_effect(model))
        for steps in horizons:
            found = {
                label: scores(
                    jt.simulate(KEY, model, design, steps=steps, replications=REPLICATIONS), effect
                )
                for label, design in DESIGNS.items()
            }
            for label, (wrong, missing, width, mse) in found.items():
                ratios = f"{width:.2f}", f"{mse / found['coin'][-1]:.2f}"
                print_row(name, f"{steps:,}", label, f"{wrong:.1%}", f"{missing:.1%}", *ratios)
