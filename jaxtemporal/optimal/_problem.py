"""The problem that the solver sees: its objective, derivatives and iterates.

    minimise  V(κ) = Σ w / (past + κ)   over κ in K, subject to Σ κe ≤ 0 for each limit e.

Within a family of models, V is instead that of `_information.py`.

K is the set of occupancies that a design can reach (`_projection.py`). `past` is zero for a new
experiment. For one under way it is the visits so far, and the minimum is the best way to go on.

A floor on the arms' probabilities is removed by a change of variables. Think of each step as a free
draw of an arm, which the floor then overrules now and then. The solver's κ is the occupancy of the
free draws. It need only be non-negative, and it follows the arms' chains blended by the floor.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._backend import add_up, cell_sums, matmul
from ..markov import (
    DENSE,
    Chain,
    Family,
    Inverted,
    Model,
    Pattern,
    PoissonSolution,
    Sparse,
    arm_transitions,
    model_of,
    solve,
)
from ._constraints import LinearConstraints, blended, free_share, with_floor
from ._information import Information
from ._variance import mixed_chain, sqrt_weights


class InverseHessian(NamedTuple):
    """H⁻¹ = L Lᵀ, where H is the Hessian of V plus the barrier. It has one block for each state.

    Attributes:
        mass: each state's occupancy, which is kept apart because it can be tiny.
        factor: L / √mass. With no floor it is diagonal, and only the diagonal is held.
    """

    mass: Float[Array, " S"]
    factor: Float[Array, "A S"] | Float[Array, "A A S"]

    @staticmethod
    def of(mass: Array, on_cells: Array, on_draws: Array, floor: Array | None) -> "InverseHessian":
        """From V's curvature in the true cells and the barrier's in the free draws, times mass."""
        if floor is None:
            return InverseHessian(mass, 1 / jnp.sqrt(on_cells + on_draws))
        # A floor couples a state's cells through their total. Completing the squares, by a shear,
        # leaves a diagonal plus a term of rank one, and subtracts nothing.
        diagonal = on_cells * free_share(floor) ** 2 + on_draws
        shear = on_cells * free_share(floor) * floor / diagonal
        growth = 1 + shear.sum(axis=0, keepdims=True)
        on_total = (floor**2 * on_cells * (on_draws / diagonal)).sum(axis=0) / growth[0] ** 2
        # Scaled by the diagonal, that is I + on_total · ssᵀ, with inverse root I − shrink · ssᵀ.
        scale = 1 / jnp.sqrt(diagonal)
        length = (scale**2).sum(axis=0)
        shrink = (1 - 1 / jnp.sqrt(1 + on_total * length)) / length
        identity = jnp.eye(len(floor), dtype=floor.dtype)[..., None]
        factor = scale[:, None] * (identity - shrink[None, None] * scale[:, None] * scale[None])
        factor -= (shear / growth)[:, None] * factor.sum(axis=0, keepdims=True)
        return InverseHessian(mass, factor)

    def whiten(self, values: Float[Array, "A S K"]) -> Float[Array, "A S K"]:
        """Lᵀ values."""
        root = jnp.sqrt(self.mass)[None]
        if self.factor.ndim == 2:
            return (root * self.factor)[..., None] * values
        return add_up((root[None] * self.factor)[..., None] * values[:, None])

    def times(self, values: Float[Array, "A S"]) -> Float[Array, "A S"]:
        """H⁻¹ values, as a share of each state's mass."""
        if self.factor.ndim == 2:
            return self.factor**2 * values
        return (self.factor * add_up(self.factor * values[:, None])[None]).sum(axis=1)


class Coupling(NamedTuple):
    """A family's part of the Hessian, G M⁻¹ Gᵀ, and the u at which it was taken."""

    weights: Float[Array, "P treatments"]
    columns: Float[Array, "A S R"]
    matrix: Float[Array, "R R"]


class Slopes(NamedTuple):
    """How fast V falls with each true cell and the barrier with each draw, and their curvature."""

    of_variance: Float[Array, "A S"]
    of_barrier: Float[Array, "A S"]
    inverse_hessian: InverseHessian
    coupling: Coupling | None = None


class Iterate(NamedTuple):
    """A policy for the free draws, and what solving its chain has shown.

    Attributes:
        policy: each arm's probability in each state.
        kappa: its occupancy, kept above zero.
        at_root: 1 in the state whose flow equality the projection leaves out.
        visits_to_modes: for a dense chain, the mean visits to each arm's mode before the root.
        reduced_costs: for a large sparse chain, see `Problem._reduced_costs`.
        status: that of the chain's solve.
    """

    policy: Float[Array, "A S"]
    kappa: Float[Array, "A S"]
    at_root: Float[Array, " S"]
    visits_to_modes: Float[Array, "S A"] | None
    reduced_costs: Float[Array, "A S"] | None
    status: Int[Array, ""]

    @property
    def basins(self) -> Float[Array, "S A"] | None:
        """For each arm, the states that are likelier than not to reach its mode before the root."""
        if (visits := self.visits_to_modes) is None:
            return None
        inside = visits > visits.max(axis=0, keepdims=True) / 2
        return (inside & (jnp.cumsum(inside, axis=1) == 1)).astype(visits.dtype)

    @property
    def visited(self) -> Array:
        """The states with enough occupancy for their best policy to be computable."""
        mass = self.kappa.sum(axis=0, keepdims=True)
        return mass > float(jnp.finfo(mass.dtype).tiny) ** 0.5

    def scaled(self, factor: Float[Array, "A S"]) -> "Iterate":
        """The iterate whose occupancy is this one's times a factor, which must keep it in K."""
        odds = self.policy * factor
        policy = odds / odds.sum(axis=0, keepdims=True)
        return self._replace(policy=policy, kappa=self.kappa * factor)


class Problem(NamedTuple):
    """The data of one minimisation.

    Attributes:
        pattern: the pattern of the transitions.
        transitions: each arm's chain.
        stationary: each arm's own stationary law.
        sqrt_weights: √w, scaled to at most 1. The square root underflows much later than w.
        limits: the floor, the cap and the budget, if there are any.
        past: the visits so far, divided by the number of steps that are being planned.
        information: a family's, which defines V. `sqrt_weights` is then only a guess at κ.
    """

    pattern: Pattern
    transitions: Float[Array, "A S D"]
    stationary: Float[Array, "A S"]
    sqrt_weights: Float[Array, "A S"]
    limits: LinearConstraints | None = None
    past: Float[Array, "A S"] | float = 0.0
    information: Information | None = None

    @staticmethod
    def of(system: Model | Family, arms: PoissonSolution) -> tuple["Problem", Float[Array, ""]]:
        """The problem with no limits, and the root of its unit. A small model is made dense."""
        model = model_of(system)
        pattern, transitions = model.pattern, arm_transitions(model)
        if not pattern.is_large:
            pattern, transitions = DENSE, jax.vmap(pattern.as_matrix)(transitions)
        information = None
        if isinstance(system, Family):
            guess, (information, unit) = arms.stationary, Information.of(system, arms)
        else:
            guess, unit = sqrt_weights(arms)
        return Problem(pattern, transitions, arms.stationary, guess, information=information), unit

    @property
    def floor(self) -> Array | None:
        return None if self.limits is None else self.limits.floor

    @property
    def chains(self) -> Float[Array, "A S D"]:
        """The transitions that follow each free draw."""
        return blended(self.floor, self.transitions)

    @property
    def excesses(self) -> Float[Array, "A S J"]:
        """e: what a free draw adds to each limit's cost, less its bound. It is −1 if unbounded."""
        if self.limits is None:
            return jnp.zeros((*self.sqrt_weights.shape, 0), self.sqrt_weights.dtype)
        bounds = self.limits.bounds[None, None]
        return jnp.where(bounds < jnp.inf, blended(self.floor, self.limits.costs) - bounds, -1)

    def sample(self, kappa: Array) -> Float[Array, "A S"]:
        """The denominators of V: the past visits plus the true occupancy."""
        return self.past + with_floor(self.floor, kappa)

    def terms(self, kappa: Array) -> Float[Array, "A S"]:
        """Each cell's term of V."""
        if (information := self.information) is not None:
            return self.sample(kappa) * information.gains(information.weights(self.sample(kappa)))
        return self.sqrt_weights * (self.sqrt_weights / self.sample(kappa))

    def variance(self, kappa: Array) -> Float[Array, ""]:
        if self.information is not None:
            return self.information.variances(self.sample(kappa)).sum()
        return self.terms(kappa).sum()

    def evaluate(
        self, odds: Float[Array, "A S"], shares: Array, charges: Array | int = 0
    ) -> Iterate:
        """The iterate of the policy that is proportional to `odds`.

        `shares` is a rough guess at its occupancy. `charges` is the limits' part of each price.
        """
        policy = odds / odds.sum(axis=0, keepdims=True)
        mixed = mixed_chain(self.transitions, with_floor(self.floor, policy))
        chain = solve(self.pattern, mixed, shares.sum(axis=0).argmax())
        mass = jnp.maximum(chain.stationary, chain.least_share)
        kappa = jnp.maximum(policy * mass[None], 16 * float(jnp.finfo(mass.dtype).tiny))
        modes, at_root = self.stationary.argmax(axis=1), chain.at_root
        visits = chain.visits[:, modes] if isinstance(chain, Inverted) else None
        if isinstance(self.pattern, Sparse) and self.pattern.landing is not None:
            # Jumps make their landing state's column dense, so that is the one to leave out.
            at_root = self.pattern.landing
        reduced_costs = None
        if self.pattern.is_large and self.information is None:
            reduced_costs = self._reduced_costs(chain, policy, kappa, charges)
        return Iterate(policy, kappa, at_root, visits, reduced_costs, chain.status)

    def _reduced_costs(
        self, chain: Chain, policy: Array, kappa: Array, charges: Array | int
    ) -> Array:
        """How much less each draw lowers V than its state's policy does, later steps included.

        This is minus the advantage in a control problem whose rewards are −∂V/∂κ less the charges.
        """
        gains = blended(self.floor, (self.sqrt_weights / self.sample(kappa)) ** 2) - charges
        earned = (policy * gains).sum(axis=0)
        potential = chain.potential(earned - matmul(chain.stationary, earned))
        values = gains + cell_sums(self.chains * self.pattern.rises(potential)[None])
        return (policy * values).sum(axis=0, keepdims=True) - values

    def slopes(self, point: Iterate, barrier_weights: Array, prices: Array | None = None) -> Slopes:
        """The derivatives of V and of the barrier −Σ b log κ, given the latest prices if any."""
        sample, mass = self.sample(point.kappa), point.kappa.sum(axis=0)
        if self.information is not None:
            return self._slopes_in_family(self.information, point, barrier_weights, prices)
        of_variance, of_barrier = (self.sqrt_weights / sample) ** 2, barrier_weights / point.kappa
        # The barrier's curvature is z/κ, where z = b/κ estimates the multiplier of κ ≥ 0.
        z = of_barrier
        if point.reduced_costs is not None:
            # With a small b, a cell that should be empty has almost no curvature, so the Newton
            # direction takes its κ far below zero. Positivity cuts that step off, and a long chain
            # then improves by a few states a step. The reduced cost is a better estimate of z.
            z = jnp.where(of_variance < z, jnp.fmax(z, point.reduced_costs / 4), z)
        # XLA would turn two divisions into one by a product, which underflows.
        on_cells = 2 * of_variance * (mass[None] / sample)
        on_draws = z * (mass[None] / point.kappa)
        inverse_hessian = InverseHessian.of(mass, on_cells, on_draws, self.floor)
        return Slopes(of_variance, of_barrier, inverse_hessian)

    def _slopes_in_family(
        self, information: Information, point: Iterate, barrier_weights: Array, prices: Array | None
    ) -> Slopes:
        """V's curvature is of low rank, so the diagonal holds only the barrier's.

        Most of the optimum's cells are empty or alone in their state, as in a linear program. Their
        reduced costs estimate the multipliers of κ ≥ 0, as a primal-dual method has them.
        """
        sample, mass = self.sample(point.kappa), point.kappa.sum(axis=0)
        weights = information.weights(sample)
        of_variance, of_barrier = information.gains(weights), barrier_weights / point.kappa
        z = of_barrier
        if prices is not None:
            z = jnp.fmax(z, prices - blended(self.floor, of_variance))
        # A trace more keeps the projection within the precision.
        z += float(jnp.finfo(z.dtype).eps) ** 0.6 * self.variance(point.kappa)
        on_draws = z * (mass[None] / point.kappa)
        inverse_hessian = InverseHessian.of(mass, on_draws * 0, on_draws, None)
        columns = blended(self.floor, information.columns(weights).reshape(*sample.shape, -1))
        effects = jnp.eye(weights.shape[1], dtype=z.dtype)
        coupling = Coupling(weights, columns, jnp.kron(information.total(sample) / 2, effects))
        return Slopes(of_variance, of_barrier, inverse_hessian, coupling)

    def without_transients(self, at_root: Array) -> "Problem":
        """Send the states that are transient under every design straight to the root.

        They hold no occupancy, so K is unchanged, but their multipliers are no longer coupled.
        """
        if self.pattern.is_large:
            return self
        recurrent = reachable((self.stationary > 0).any(axis=0), (self.transitions > 0).any(axis=0))
        shortcut = jnp.where(recurrent[None, :, None], self.transitions, at_root[None, None])
        return self._replace(transitions=shortcut)


def reachable(known: Bool[Array, " S"], possible: Bool[Array, "S S"]) -> Bool[Array, " S"]:
    """The states that these moves can lead to from the known ones, which are included."""

    def spread(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        reached = carry[0]
        wider = reached | (reached[:, None] & possible).any(axis=0)
        return wider, (wider != reached).any()

    return lax.while_loop(lambda carry: carry[1], spread, (known, ~known.all()))[0]


def overruns(problem: Problem, kappa: Array) -> tuple[Float[Array, " J"], Float[Array, " J"]]:
    """Each limit's cost less its bound, and the size of its terms, against which to judge that."""
    weighted = kappa[..., None] * problem.excesses
    bounds = 0 if problem.limits is None else jnp.nan_to_num(abs(problem.limits.bounds), posinf=0)
    return weighted.sum(axis=(0, 1)), abs(weighted).sum(axis=(0, 1)) + bounds
