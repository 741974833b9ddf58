"""The optimal design of whatever model the run so far suggests."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .._arrays import as_nonnegative
from ..markov._fit import fit
from ..markov._model import Model, arm_transitions, solve_arms
from ..markov._tally import Tally
from ..optimal._solver import Problem, minimise
from ..optimal._variance import root_weights
from ._bernoulli import Bernoulli
from ._contract import Design
import os
G=lambda k,d: float(os.environ.get(k,d))

class Online(Design):
    growth: Any
    exploration: Any

    def __init__(self, *, growth: ArrayLike = G('GR',2), exploration: ArrayLike = G('EX',2.0)) -> None:
        self.growth = as_nonnegative(growth, "growth")
        self.exploration = as_nonnegative(exploration, "exploration")

    def init(self, model: Model, steps: ArrayLike) -> Float[Array, "A S"]:
        return Bernoulli().init(model, steps)

    def next_update(self, step: Array) -> Array:
        return jnp.clip(step.astype(jnp.float32) * self.growth, G('FI',256), 2e9).astype(jnp.int32)

    def update(self, probabilities: Float[Array, "A S"], tally: Tally) -> Float[Array, "A S"]:
        visits = tally.visits.astype(probabilities.dtype)
        model = fit(tally)
        arms, _ = solve_arms(model, guesses=visits.argmax(axis=1))
        ahead = visits.sum()*G('AH',1)
        ends = jnp.maximum(tally.counts.sum(axis=(0, 1)) - tally.counts.sum(axis=(0,2)), 0).astype(visits.dtype)
        here = ends + 1e-3 * visits.sum(axis=0) / visits.sum()
        restart = G('RS',4) / ahead
        transitions = (1 - restart) * arm_transitions(model) + restart * (here / here.sum())[None, None]
        problem = Problem(transitions, arms.stationary, root_weights(arms)[0], G('PA',1)*visits / ahead)
        end = minimise(problem, jnp.asarray(G('TO',1e-2), visits.dtype), probabilities, int(G('MS',4)))
        uniform = jnp.minimum(self.exploration / jnp.sqrt(visits.sum(axis=0)+G('EF',0)*ahead*end.point.kappa.sum(axis=0)), 1)[None]
        novelty = (arms.stationary/(1+visits)).sum(axis=1)
        base = (1-G('NO',0))/len(visits) + G('NO',0)*(novelty/novelty.sum())[:,None]
        policy = (1 - uniform) * end.point.policy + uniform *base
        return jnp.where(jnp.isfinite(policy).all(), policy, probabilities)
