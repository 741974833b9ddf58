"""Programs are released, least recently used first, and the user's own are left alone."""

import subprocess
import sys
from pathlib import Path

import pytest

PRELUDE = """
import jax, jax.numpy as jnp, numpy as np
from support import KEY, no_compilation
from jaxtemporal._backend import _programs, call_compiled, jit_solver
live = lambda: len(jax.devices()[0].client.live_executables())
"""
TOYS = """
_programs._KEPT_KERNELS = 80
ours, theirs = jit_solver(lambda x: 2 * x), jax.jit(lambda x: 3 * x)
hot = jax.device_put(np.ones(1))
ours(hot), theirs(hot)
counts = []
for size in range(2, 32):
    x = jax.device_put(np.ones(size))
    ours(x), jnp.sin(x), jax.vmap(ours)(x), call_compiled(size, jnp.cos, hot)
    counts.append(live())
    with no_compilation():
        ours(hot), theirs(hot), ours(x)
# Of 120 programs, each of about 6 kernels.
assert max(counts) < 30, counts

_programs._share_of_maps = lambda: 1
ours(np.ones(99)), ours(np.ones(100)), ours(np.ones(101))
assert live() <= 4
"""
QUEUES = """
import jaxtemporal as jt
_programs._KEPT_KERNELS = 1500

def run(states):
    model = jt.models.queue(states)
    jt.optimal_design(model)
    jt.simulate(KEY, model, jt.designs.Bernoulli(), steps=100, replications=8)
    return sum(map(_programs._kernels, jax.devices()[0].client.live_executables()))

kernels = [run(states) for states in range(40, 46)]
assert 6 * kernels[0] > 4000 and max(kernels) < 2500, kernels
"""


@pytest.mark.parametrize(
    "program", [TOYS, pytest.param(QUEUES, marks=pytest.mark.slow)], ids=["toys", "queues"]
)
def test_new_shapes_take_the_place_of_old_ones(program):
    path = f"import sys; sys.path.append({str(Path(__file__).parents[1])!r})"
    subprocess.run([sys.executable, "-c", path + PRELUDE + program], check=True)
