import subprocess
import sys

import jax
import pytest
from support import KEY, dense_model

import jaxtemporal as jt

QUIET_IMPORT = """
import sys, jax
before = dict(jax.config.values)
import jaxtemporal
assert all(jax.config.values[name] == value for name, value in before.items())
assert not {"matplotlib", "pandas", "polars"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)
print(len(jax.devices("cpu")))
"""


def test_import_changes_nothing_and_starts_no_back_end():
    assert subprocess.check_output([sys.executable, "-c", QUIET_IMPORT]).split() == [b"3"]


@pytest.mark.parametrize("estimator", [jt.estimators.MLE(), jt.estimators.SampleAverage(1)])
def test_the_whole_path_lowers_for_cuda_without_callbacks(float32, estimator):
    def run(key, model):
        return jt.simulate(key, model, jt.designs.Oracle(), estimator)

    lowered = jax.jit(run).trace(KEY, dense_model()).lower(lowering_platforms=("cuda",))
    assert "callback" not in lowered.as_text()
