import ast
import subprocess
import sys
from pathlib import Path

import pytest

import jaxtemporal as jt

LAYERS = ["_backend", "_base", "markov", "optimal", "models", "inference", "estimators", "designs"]
LAYERS += ["simulation", "sweeps", "exact", "tuning", "logs", "live", "plots", "cli"]
QUIET_IMPORT = """
import sys, jax
before = dict(jax.config.values)
from jaxtemporal import *
from jaxtemporal.models import *
assert all(jax.config.values[name] == value for name, value in before.items())
assert not {"matplotlib", "pandas", "polars"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)
print(len(jax.devices("cpu")))
"""
# In a process of its own, since compiled programs would keep the forms meant for an accelerator.
FOR_CUDA = """
import sys, jax, jaxtemporal._backend
for name, module in list(sys.modules.items()):
    if name.startswith('jaxtemporal._backend'):
        module.on_cpu = lambda: False
import jaxtemporal as jt
from jaxtemporal.designs import *
from jaxtemporal.estimators import *
key, dense, sparse = jax.random.key(0), jt.models.queue(5), jt.models.daily_queue(5, period=48)
policy = Policy(lambda features: jax.nn.sigmoid(features.sum()), 9)
family = jt.Family(lambda arrival: jt.models.queue(5, arrival), (0.3, 0.4))
for function, model in [
    (lambda model: jt.simulate(key, model, Online()), dense),
    (lambda model: jt.simulate(key, model, OptimalSwitchback(3), HorvitzThompson(3)), dense),
    (lambda model: jt.simulate(key, model, Bernoulli(), LSTD()), dense),
    (lambda model: jt.simulate(key, model, Oracle(), DifferencesInQ()), sparse),
    (lambda city: jt.simulate(key, city, policy, LSTD()), jt.models.ride_hailing()),
    (lambda family: jt.simulate(key, family, Oracle()), family),
    (jax.grad(lambda model: jt.optimal_design(model).kappa[0, 0]), dense),
]:
    text = jax.jit(function).trace(model).lower(lowering_platforms=("cuda",)).as_text()
    assert "callback" not in text and "lapack" not in text and "xla_cpu" not in text
"""


def test_import_changes_nothing_and_starts_no_back_end():
    assert subprocess.check_output([sys.executable, "-c", QUIET_IMPORT]).split() == [b"3"]


@pytest.mark.slow
def test_the_hot_paths_lower_for_cuda_without_callbacks():
    subprocess.run([sys.executable, "-c", FOR_CUDA], check=True)


def test_folders_import_only_what_earlier_ones_offer():
    package = Path(jt.__file__).parent
    for file in package.glob("*/**/*.py"):
        folders = file.relative_to(package).parts[:-1]
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level > len(folders) and node.module:
                assert node.module in LAYERS[: LAYERS.index(folders[0])], file
