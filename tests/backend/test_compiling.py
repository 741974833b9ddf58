import jax
import jax.numpy as jnp
from numpy.testing import assert_array_equal

from jaxtemporal._backend import _compiling, fits_one_kernel, jit_solver


def test_an_unknown_option_is_left_out_and_the_others_are_kept(monkeypatch):
    monkeypatch.setitem(_compiling._WIDE, "xla_cpu_no_such_option", True)
    passed, jit = [], jax.jit
    double = jit_solver(lambda x: 2 * x)
    monkeypatch.setattr(jax, "jit", lambda *args, **kw: passed.append(kw) or jit(*args, **kw))
    assert_array_equal(double(jnp.arange(3)), [0, 2, 4])
    options = passed[-1]["compiler_options"]
    assert "xla_cpu_no_such_option" not in options and "xla_backend_optimization_level" in options


def test_only_plain_operations_go_in_one_kernel():
    state = jnp.arange(4)
    assert fits_one_kernel(lambda x: jnp.where(x % 2 == 0, state[x], -1), state)
    assert not fits_one_kernel(jax.jit(jnp.sort), state)
    assert not fits_one_kernel(lambda x: x.at[x].add(1), state)
