"""What the benchmarks and the study share: timers, inputs and Markdown tables."""

import time

import jax
import numpy as np

ROUNDS = 5


def seconds(work):
    start = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - start


def best_of_each(*timers):
    """Take turns, so that a slow spell on the machine falls on all alike."""
    best = [np.inf] * len(timers)
    for _ in range(ROUNDS):
        for index, timer in enumerate(timers):
            until = time.perf_counter() + 0.2
            best[index] = min(best[index], timer())
            while time.perf_counter() < until:
                best[index] = min(best[index], timer())
    return best


def duration(value):
    units = (1, "s"), (1e-3, "ms"), (1e-6, "µs"), (0, "ns")
    scale, unit = next(each for each in units if value >= each[0])
    return f"{value / (scale or 1e-9):.3g} {unit}"


def random_chains(*shape):
    rng = np.random.default_rng(shape)
    return rng.dirichlet(np.ones(shape[-1]), shape), rng.normal(size=shape)


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def print_heading(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))
