"""What the benchmarks and the study share: timers, inputs and Markdown tables."""

import subprocess
import sys
import time

import jax
import numpy as np

PEAK = """
import resource, sys, jax, jaxtemporal as jt
jax.config.update("jax_enable_x64", {x64})
jax.block_until_ready({call})
unit = 1 if sys.platform == "darwin" else 1024
print(unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def seconds(work):
    start = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - start


def timer(work):
    """The first call compiles."""
    work()
    return lambda: seconds(work)


def peak_memory(call, x64=False):
    """Of a fresh process. It counts what this one holds, so measure memory before all else."""
    command = [sys.executable, "-c", PEAK.format(call=call, x64=x64)]
    return f"{int(subprocess.check_output(command, stderr=subprocess.DEVNULL)) / 1e9:.2f} GB"


def best_of_each(*timers, rounds=5):
    """Take turns, so that a slow spell on the machine falls on all alike."""
    best = [np.inf] * len(timers)
    for _ in range(rounds):
        for index, measure in enumerate(timers):
            until = time.perf_counter() + 0.2
            best[index] = min(best[index], measure())
            while time.perf_counter() < until:
                best[index] = min(best[index], measure())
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
