import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import dense_model

import jaxtemporal as jt
from jaxtemporal.designs import Bernoulli, Design, Markov, Online, Switchback
from jaxtemporal.estimators import MLE, Estimate, SampleAverage, TallyEstimator
from jaxtemporal.sweeps._stacks import unstacked
from jaxtemporal.sweeps._sweep import _named

MODEL = dense_model()
STATES = np.arange(MODEL.num_states)
# As many as there are states, so that a stack would broadcast against them.
SHARES = np.linspace(0.2, 0.8, MODEL.num_states)


class Cutoff(Design):
    level: float

    def init(self, model, steps):
        treated = jnp.where(self.level > STATES, 0.3, 0.6)
        return jnp.stack([1 - treated, treated])


class ByState(Design):
    treated: jax.Array

    def init(self, model, steps):
        return jnp.stack([1 - self.treated, self.treated])


class Loose(ByState):
    treated: float


class Scaled(TallyEstimator):
    factor: jax.Array

    def finish(self, tally):
        return Estimate.with_interval(self.factor * tally.mean.sum(), 1.0)


class Coin(Bernoulli):
    def __init__(self, share):
        self.probability = jnp.stack([1 - share, share])


@pytest.mark.parametrize(
    ("build", "values"),
    [
        (Bernoulli, np.array([0.2, 0.8])),
        (Bernoulli, np.array([[0.2, 0.8], [0.8, 0.2]])),
        (Coin, np.array([0.2, 0.8])),
        (Switchback, np.array([5, 9])),
        (lambda p: Switchback(5, probability=p), np.array([0.2, 0.8])),
        (lambda p: Markov(jnp.stack([p * SHARES, 1 - p * SHARES])), np.array([0.2, 0.8])),
        (lambda e: Online(exploration=e), SHARES),
        (lambda most: Online(constraints=jt.Constraints(max_treated=most)), SHARES),
        (SampleAverage, np.array([1, 2])),
        (lambda prior: MLE(prior=prior), SHARES),
        (Cutoff, SHARES),
        (ByState, np.stack([SHARES, 1 - SHARES])),
        (Loose, np.stack([SHARES, 1 - SHARES])),
        (Scaled, SHARES),
    ],
)
def test_a_stack_is_its_members_and_each_of_them_is_single(build, values):
    found = unstacked(jax.vmap(build)(values), MODEL, 1000)
    for member, value in zip(found, values, strict=True):
        single = build(value)
        assert jax.tree.all(jax.tree.map(np.allclose, member, single))
        assert [len(unstacked(each, MODEL, 1000)) for each in (member, single)] == [1, 1]


def test_a_coin_for_each_arm_stays_single_wherever_it_has_been():
    coin = Bernoulli([0.2, 0.8])
    copies = jax.jit(lambda x: x)(coin), jax.device_get(coin), pickle.loads(pickle.dumps(coin))
    for each in (
        *copies,
        jax.jit(Bernoulli)(coin.probability),
        Switchback(5, probability=[0.2, 0.8]),
    ):
        assert len(unstacked(each, MODEL, 1000)) == 1


def test_stacks_may_be_nested_filtered_or_among_others():
    def names(designs):
        return list(_named(designs, Design, "designs", lambda x: unstacked(x, MODEL, 1000)))

    grid = jax.vmap(jax.vmap(Switchback))(np.array([[2, 3], [4, 5]]))
    assert names([Bernoulli(), grid]) == ["Bernoulli()", *(f"Switchback({w})" for w in range(2, 6))]
    filtered = eqx.filter_vmap(lambda p: Switchback(7, probability=p))(np.array([0.2, 0.8]))
    assert names({"a": filtered}) == [f"a: Switchback(7, probability={p})" for p in (0.2, 0.8)]
