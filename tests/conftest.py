import os
import tempfile

import jax
import pytest

from jaxtemporal._backend import _compiling, _programs

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

# These keep the README's test command short. Set XLA_FLAGS, even to nothing, to test the compiler
# as shipped, in twice the time. CI does that for the core and the slow tests.
QUICK_COMPILING = " ".join(
    [
        "--xla_backend_optimization_level=1",
        "--xla_llvm_disable_expensive_passes=true",
        "--xla_cpu_parallel_codegen_split_count=1",
        "--xla_backend_extra_options=xla_cpu_disable_slp_vectorizer,xla_cpu_disable_loop_unrolling",
        *["--xla_cpu_use_fusion_emitters=false"] * (jax.__version_info__ < (0, 11)),
    ]
)
if os.environ.setdefault("XLA_FLAGS", QUICK_COMPILING) == QUICK_COMPILING:
    # Only the simulator's stages run for long enough to repay any optimising.
    _compiling._LIGHT["xla_backend_optimization_level"] = 0
    _compiling._MOST_SMALL_ENTRIES = 2**17
    _compiling._ONE_CORE["xla_backend_optimization_level"] = 1
# Programs are released only between tests, as many count compilations.
_programs._KEPT_KERNELS = 10**9


@pytest.fixture
def float32():
    """JAX's default precision, which most users have."""
    with jax.enable_x64(False):
        yield


@pytest.fixture(autouse=True)
def room_to_compile():
    """Linux allows a process about 65,000 memory maps, and every compiled kernel takes some."""
    if _programs._share_of_maps() > 0.7:
        jax.clear_caches()


def pytest_configure(config):
    """Most of the suite's time is compiling, so workers and subprocesses share one cache."""
    if not hasattr(config, "workerinput"):
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", folder.name)
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
