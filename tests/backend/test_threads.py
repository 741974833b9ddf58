import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtemporal._backend import fill_on_cores


@pytest.mark.parametrize(
    "setting",
    [
        lambda: jax.enable_x64(False),
        lambda: jax.debug_nans(True),
        lambda: jax.default_matmul_precision("bfloat16"),
        lambda: jax.numpy_rank_promotion("allow"),
        lambda: jax.transfer_guard("log"),
        jax.disable_jit,
    ],
)
def test_workers_have_the_callers_settings_and_do_not_keep_them(setting):
    def check():
        expected = jax.config.values
        same = fill_on_cores(lambda _: np.array([jax.config.values == expected]), 8, 1, 2)
        assert same.all()

    with setting():
        check()
    check()


def test_a_nan_in_a_worker_is_caught_when_asked():
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        fill_on_cores(lambda start: jnp.log(-np.ones(1)), 2, 1, 2)
