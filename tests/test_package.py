import subprocess
import sys

import jax
import pytest
from support import KEY, dense_model

import jaxtemporal as jt
from jaxtemporal import designs, estimators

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


def test_import_changes_nothing_and_starts_no_back_end():
    assert subprocess.check_output([sys.executable, "-c", QUIET_IMPORT]).split() == [b"3"]


@pytest.mark.parametrize(
    ("design", "estimator"),
    [
        (designs.Oracle(), estimators.SampleAverage(1)),
        (designs.Online(), estimators.MLE()),
        (designs.OnlineRegenerative(), estimators.DifferencesInQ()),
        (designs.OptimalSwitchback(3), estimators.HorvitzThompson(3)),
    ],
)
def test_the_whole_path_lowers_for_cuda_without_callbacks(float32, design, estimator):
    def run(key, model):
        return jt.simulate(key, model, design, estimator)

    lowered = jax.jit(run).trace(KEY, dense_model()).lower(lowering_platforms=("cuda",))
    assert "callback" not in lowered.as_text()
