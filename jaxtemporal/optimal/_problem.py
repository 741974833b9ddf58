"""The problem that the solver sees, and what it needs to know of one policy.

A floor is not a constraint here. Each step makes a free draw of an arm, which the floor then
overrules now and then, so the free draws follow blended chains, and need only be not negative.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._backend import cell_sums, matmul
from ..markov import DENSE, Chain, Inverted, Model, Pattern, Sparse, arm_transitions, solve
from ._constraints import Limits, blended, with_floor
from ._metric import Metric
from ._variance import mixed_chain


class Point(NamedTuple):
    """A policy for the free draws, and their occupancy."""

    policy: Float[Array, "A S"]
    kappa: Float[Array, "A S"]
    at_root: Float[Array, " S"]
    visits_to_modes: Float[Array, "S A"] | None
    regrets: Float[Array, "A S"] | None
    status: Int[Array, ""]

    @property
    def basins(self) -> Float[Array, "S A"] | None:
        """For each arm, the states that more likely reach its busiest state than the root."""
        if (visits := self.visits_to_modes) is None:
            return None
        inside = visits > visits.max(axis=0, keepdims=True) / 2
        return (inside & (jnp.cumsum(inside, axis=1) == 1)).astype(visits.dtype)

    @property
    def visited(self) -> Array:
        """The states with enough occupancy for their policy to be worked out."""
        mass = self.kappa.sum(axis=0, keepdims=True)
        return mass > float(jnp.finfo(mass.dtype).tiny) ** 0.5

    def scaled(self, factor: Float[Array, "A S"]) -> "Point":
        """With its occupancy times a factor that keeps it in K."""
        odds = self.policy * factor
        policy = odds / odds.sum(axis=0, keepdims=True)
        return self._replace(policy=policy, kappa=self.kappa * factor)


class Problem(NamedTuple):
    """Minimise Σ w/(past + κ). Weights enter as √w, at most 1, which has twice the range of w."""

    pattern: Pattern
    transitions: Float[Array, "A S D"]
    stationary: Float[Array, "A S"]
    root_weights: Float[Array, "A S"]
    limits: Limits | None = None
    past: Float[Array, "A S"] | float = 0.0

    @staticmethod
    def of(model: Model, stationary: Array, root_weights: Array) -> "Problem":
        pattern, transitions = model.pattern, arm_transitions(model)
        if not pattern.is_large:
            pattern, transitions = DENSE, jax.vmap(pattern.as_matrix)(transitions)
        return Problem(pattern, transitions, stationary, root_weights)

    @property
    def floor(self) -> Array | None:
        return None if self.limits is None else self.limits.floor

    @property
    def chains(self) -> Float[Array, "A S D"]:
        return blended(self.floor, self.transitions)

    @property
    def excesses(self) -> Float[Array, "A S J"]:
        """What a free draw adds to each limit's cost, less its bound. Σ κe may not be positive."""
        if self.limits is None:
            return jnp.zeros((*self.root_weights.shape, 0), self.root_weights.dtype)
        bounds = self.limits.bounds[None, None]
        return jnp.where(bounds < jnp.inf, blended(self.floor, self.limits.costs) - bounds, -1)

    def evidence(self, kappa: Array) -> Float[Array, "A S"]:
        return self.past + with_floor(self.floor, kappa)

    def terms(self, kappa: Array) -> Float[Array, "A S"]:
        return self.root_weights * (self.root_weights / self.evidence(kappa))

    def variance(self, kappa: Array) -> Float[Array, ""]:
        return self.terms(kappa).sum()

    def evaluate(self, odds: Float[Array, "A S"], shares: Array, charges: Any = 0) -> Point:
        """The point of the policy with these odds. `shares` is a rough guess at its occupancy."""
        policy = odds / odds.sum(axis=0, keepdims=True)
        mixed = mixed_chain(self.transitions, with_floor(self.floor, policy))
        chain = solve(self.pattern, mixed, shares.sum(axis=0).argmax())
        mass = jnp.maximum(chain.stationary, chain.least_share)
        kappa = jnp.maximum(policy * mass[None], 16 * float(jnp.finfo(mass.dtype).tiny))
        modes, at_root = self.stationary.argmax(axis=1), chain.at_root
        visits = chain.visits[:, modes] if isinstance(chain, Inverted) else None
        if isinstance(self.pattern, Sparse) and self.pattern.landing is not None:
            # The projection leaves out the root's column, which is where jumps would fill it.
            at_root = self.pattern.landing
        regrets = self._regrets(chain, policy, kappa, charges) if self.pattern.is_large else None
        return Point(policy, kappa, at_root, visits, regrets, chain.status)

    def _regrets(self, chain: Chain, policy: Array, kappa: Array, charges: Any) -> Array:
        """How much less each draw lowers V than its state's policy does, what follows included."""
        gains = blended(self.floor, (self.root_weights / self.evidence(kappa)) ** 2) - charges
        earned = (policy * gains).sum(axis=0)
        potential = chain.potential(earned - matmul(chain.stationary, earned))
        values = gains + cell_sums(self.chains * self.pattern.rises(potential)[None])
        return (policy * values).sum(axis=0, keepdims=True) - values

    def slopes(self, point: Point, barriers: Array) -> tuple[Array, Array, Metric]:
        """How fast V falls with each true cell and the barrier with each draw, and the metric."""
        evidence, mass = self.evidence(point.kappa), point.kappa.sum(axis=0)
        pull, push = (self.root_weights / evidence) ** 2, barriers / point.kappa
        resistance = push
        if point.regrets is not None:
            # A faint barrier lets a step take a poor draw far below zero, to feed a whole long tail
            # from its first states. Each step would then mend only those.
            resistance = jnp.where(pull < push, jnp.fmax(push, point.regrets / 4), push)
        # XLA would turn two divisions into one by a product, which underflows.
        on_cells = 2 * pull * (mass[None] / evidence)
        on_draws = resistance * (mass[None] / point.kappa)
        return pull, push, Metric.of(mass, on_cells, on_draws, self.floor)

    def without_transients(self, at_root: Array) -> "Problem":
        """Send the states that every design leaves for good straight to the root.

        They hold no occupancy, so K is unchanged, but their prices no longer depend on each other.
        """
        if self.pattern.is_large:
            return self
        possible = (self.transitions > 0).any(axis=0)

        def spread(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            reached = carry[0]
            wider = reached | (reached[:, None] & possible).any(axis=0)
            return wider, (wider != reached).any()

        known = (self.stationary > 0).any(axis=0)
        recurrent, _ = lax.while_loop(lambda carry: carry[1], spread, (known, ~known.all()))
        shortcut = jnp.where(recurrent[None, :, None], self.transitions, at_root[None, None])
        return self._replace(transitions=shortcut)
