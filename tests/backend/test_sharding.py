"""Inputs on a mesh with explicit axes give the unsharded results."""

import subprocess
import sys

import pytest

PRELUDE = """
import contextlib, jax, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_enable_x64", True)
import jaxtemporal as jt
from jaxtemporal import designs, estimators

mesh, key = jax.make_mesh((2,), ("models",)), jax.random.key(0)
models = [jt.models.queue(4, departure=each) for each in (0.4, 0.5)]
stack = jax.tree.map(lambda *leaves: np.stack(leaves), *models)

def place(tree, *axes):
    sharding = lambda leaf: jax.NamedSharding(mesh, jax.P(*axes[: leaf.ndim]))
    return jax.tree.map(lambda leaf: jax.device_put(leaf, sharding(leaf)), tree)

def check(function, setting=contextlib.nullcontext):
    expected = np.stack([function(model) for model in models])
    with setting():
        stacked = jax.vmap(function)(place(stack, "models"))
        single = function(place(models[0], "models")), function(place(models[1]))
    assert stacked.sharding.spec[0] == "models"
    np.testing.assert_allclose(stacked, expected, rtol=1e-7)
    np.testing.assert_allclose(single, expected, rtol=1e-7)

def simulated(design):
    return lambda model: jt.simulate(key, model, design, steps=500, replications=4).estimate
"""
QUICK = "check(jt.treatment_effect)"
OTHERS = """
check(lambda model: jt.optimal_design(model).kappa)
check(simulated(designs.Oracle()))
check(lambda model: jt.models.queue(4, departure=model.transitions.max() / 2).transitions)
check(simulated(designs.Bernoulli()), lambda: jax.set_mesh(mesh))
check(lambda model: jax.grad(jt.treatment_effect)(model).transitions, lambda: jax.set_mesh(mesh))
"""


@pytest.mark.parametrize(
    "checks", [QUICK, pytest.param(OTHERS, marks=pytest.mark.slow)], ids=["effect", "others"]
)
def test_sharded_models_give_the_unsharded_results(checks):
    subprocess.run([sys.executable, "-c", PRELUDE + checks], check=True)
