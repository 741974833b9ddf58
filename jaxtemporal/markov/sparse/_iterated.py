"""A sparse chain with no small separators, solved by a Krylov method (BiCGSTAB).

Such a chain nearly always mixes quickly. Then A = I − P + 1uᵀ is well conditioned for any law u.
The stationary law solves πA = u, and A⁻¹(r − α) solves Poisson's equation.

Errors here are absolute, where an elimination's are relative, so stationary probabilities below the
rounding error of 1/S are set to zero.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.sparse.linalg import bicgstab
from jaxtyping import Array, Float

from ..._backend import constant, matmul, one_hot
from ..._base import Status, ratio, require
from .._chain import ACCURACY, Chain
from .._pattern import Sparse
from .._validation import cleared

# BiCGSTAB's own residual drifts from the true one, so it runs in rounds, each started afresh.
_MOST_ROUNDS, _STEPS_A_ROUND = 8, 500
# A residual of this many roundings is as small as it will get.
_ROUNDINGS = 8

Operator = Callable[[Array], Array]


class Iterated(Chain):
    """A sparse chain that is solved anew for each right-hand side.

    `hubs` is the u of solves from the left, and `growth` estimates the norm of A⁻¹.
    """

    pattern: Sparse
    transitions: Float[Array, "S D"]
    hubs: Float[Array, " S"]
    growth: Float[Array, ""]

    def potential(self, excess: Array) -> Array:
        return _solve(_from_right(self.pattern, self.transitions), excess, jnp.max, jnp.mean)

    def law_shift(self, flows: Array) -> Array:
        return _solve_from_left(self.pattern, self.transitions, self.hubs, flows)

    def times_to_root(self) -> Array:
        share = matmul(self.at_root, self.stationary)
        ahead = self.potential(self.at_root - share)
        return (self.at_root + matmul(self.at_root, ahead) - ahead) / share

    @property
    def least_share(self) -> Array:
        return _resolution(self.stationary)

    def rounded_potential(self, excess: Array, sizes: Array) -> tuple[Array, Array]:
        error = jnp.finfo(sizes.dtype).eps * self.growth * sizes.max()
        return self.potential(excess), jnp.full_like(sizes, error)


def solve_by_iteration(pattern: Sparse, transitions: Array) -> Iterated:
    """Find the stationary law, and whether A is well enough conditioned to trust."""
    hubs = _hubs(pattern, transitions)
    law = _solve_from_left(pattern, transitions, hubs, hubs)
    law = cleared(law, law < _resolution(law))
    operator = _from_right(pattern, lax.stop_gradient(transitions))

    def amplify(_: Array, probe: Array) -> Array:
        return _refine(operator, probe / abs(probe).max(), jnp.max)

    # Two steps of inverse iteration estimate the norm of A⁻¹.
    growth = abs(lax.fori_loop(0, 2, amplify, _noise(law))).max()
    accurate = jnp.isfinite(law.sum()) & (jnp.finfo(law.dtype).eps * growth <= ACCURACY)
    status = require(accurate, Status.NOT_CONVERGED)
    at_root = one_hot(law.argmax(), len(law)).astype(law.dtype)
    return Iterated(at_root, law / law.sum(), status, pattern, transitions, hubs, growth)


def _resolution(law: Array) -> Array:
    return _ROUNDINGS * jnp.finfo(law.dtype).eps * law.mean()


def _from_right(pattern: Sparse, transitions: Array) -> Operator:
    return lambda values: values - pattern.expected(transitions, values) + values.mean()


def _solve_from_left(pattern: Sparse, transitions: Array, hubs: Array, target: Array) -> Array:
    def operator(law: Array) -> Array:
        return law - pattern.onward(law, transitions) + law.mean() * hubs

    return _solve(operator, target, jnp.mean, jnp.max)


def _hubs(pattern: Sparse, transitions: Array) -> Array:
    """u, scaled to a mean of one.

    The term 1uᵀ puts back the mass that rounding loses. Most is lost in the long sums into states
    that many others lead to, so u is concentrated there.
    """
    weights = lax.stop_gradient(pattern.inflow(transitions)) ** 2
    return weights / weights.mean()


def _solve(operator: Operator, target: Array, *norms: Operator) -> Array:
    """A differentiable solve, with one norm for its residual and one for its transpose's.

    The errors of a law add up, so it takes the mean. A potential takes the maximum.
    """
    solvers = (functools.partial(_refine, norm=norm) for norm in norms)
    return lax.custom_linear_solve(operator, target, *solvers)


def _refine(operator: Operator, target: Array, norm: Operator) -> Array:
    """BiCGSTAB, restarted on the true residual. The answer is NaN unless that falls to rounding."""
    eps = float(jnp.finfo(target.dtype).eps)

    def improve(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        found, residual, rounds = carry
        unit = abs(residual).max()
        # Started from zero, BiCGSTAB breaks down on a target with few non-zero entries.
        start = _noise(target) / len(target)
        step, _ = bicgstab(
            operator, residual / unit, start, tol=eps**0.5 / 4, maxiter=_STEPS_A_ROUND
        )
        found += unit * jnp.nan_to_num(step)
        return found, target - operator(found), rounds + 1

    def error(found: Array, residual: Array) -> Array:
        return ratio(norm(abs(residual)), norm(abs(found)) + norm(abs(target))) / eps

    found, residual, _ = lax.while_loop(
        lambda carry: (error(*carry[:2]) > _ROUNDINGS) & (carry[2] < _MOST_ROUNDS),
        improve,
        (jnp.zeros_like(target), target, jnp.int32(0)),
    )
    # A looser test than the loop's, since a state that thousands lead to sums as many roundings.
    return jnp.where(error(found, residual) <= eps**-0.3, found, jnp.nan)


def _noise(like: Array) -> Array:
    """A fixed pseudo-random vector, as a starting point that favours no state."""
    return constant(np.random.default_rng(0).standard_normal(len(like)).astype(like.dtype))
