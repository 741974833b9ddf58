"""What users stored opens in every later release.

A saved sweep is refused unless its arguments' fingerprints match. The expected ones, and the sweep
in version-1-own/, were written by release 0.2.0. Never regenerate them, and never edit the code of
the user's classes below, whose bytecode is part of their fingerprints.
"""

import json
import shutil
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jaxtemporal as jt
from jaxtemporal import designs, estimators, fit, models
from jaxtemporal.designs import DRAW, HOLD, Online, Switchback
from jaxtemporal.estimators import MLE, Estimate, SampleAverage
from jaxtemporal.sweeps._fingerprint import as_in_version_1, fingerprint

HERE = Path(__file__).parent
same_python = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="bytecode of Python 3.11")
same_jax = pytest.mark.skipif(jax.__version__ != "0.10.2", reason="operations of JAX 0.10.2")

TRANSITIONS = np.array([[[0.5, 0.5], [0.75, 0.25]], [[0.25, 0.75], [0.5, 0.5]]])
REWARDS = np.array([[0.0, 1.0], [0.0, 2.0]])
WINDOW = 5
SHRINKAGE = 0.5


class OwnDesign(designs.Design):
    extra: int = 2

    def init(self, model, steps):
        return jnp.full((model.num_arms, model.num_states), 1 / model.num_arms, model.dtype)

    def decide(self, step, state):
        return jnp.where(step % (WINDOW + self.extra) == 0, DRAW, HOLD)


class OwnEstimator(estimators.Estimator):
    def init(self, shape):
        return jt.Tally.empty(shape.num_arms, shape.num_states, shape.dtype)

    def update(self, accumulator, block):
        return accumulator.add(block)

    def finish(self, accumulator):
        effect = jt.treatment_effect(jt.fit(accumulator))
        return Estimate.with_interval(SHRINKAGE * effect, jnp.ones(()))


class OwnTallyEstimator(estimators.TallyEstimator):
    def finish(self, accumulator):
        return Estimate.with_interval(jt.treatment_effect(fit(accumulator)), 1.0, jt.Status.OK)


class OwnStatefulDesign(designs.StatefulDesign):
    share: float = 0.5
    name: str = eqx.field(default="own", static=True)

    @property
    def observer(self):
        return OwnEstimator()

    def init(self, model, steps):
        return designs.Bernoulli(self.share).init(model, steps)

    def next_update(self, step):
        return step + WINDOW

    def revise(self, tally, observed):
        return OwnStatefulDesign(jt.optimal_design(jt.fit(tally)).kappa[1].sum())


class EmptySwitchback(Switchback):
    pass


class EmptyOnline(Online):
    pass


class EmptyMLE(MLE):
    pass


class EmptySampleAverage(SampleAverage):
    pass


class OwnSwitchback(Switchback):
    def decide(self, step, state):
        return super().decide(step + WINDOW, state)


class OwnOnline(Online):
    def update(self, probabilities, tally):
        return SHRINKAGE * (probabilities + jt.optimal_design(jt.fit(tally)).probabilities)


class OwnMLE(MLE):
    def finish(self, accumulator):
        effect = jt.treatment_effect(jt.fit(accumulator, prior=self.prior))
        return Estimate.with_interval(SHRINKAGE * effect, MLE().finish(accumulator).standard_error)


class OwnSampleAverage(SampleAverage):
    def finish(self, accumulator):
        found = SampleAverage.finish(self, accumulator)
        return Estimate.with_interval(SHRINKAGE * found.estimate, found.standard_error)


def dense_model():
    return jt.Model(TRANSITIONS, REWARDS)


def simulator():
    def step(key, length, arm):
        busy = jax.random.bernoulli(key, jnp.where(arm == 1, 0.5, 0.25))
        return busy.astype(jnp.int32), jnp.array([0.0, 1.5])[length]

    return jt.Simulator(step, lambda length: length, jnp.int32(0), num_states=2, warm_up=3)


def built_in():
    model, limits = dense_model(), jt.Constraints(max_treated=0.25, min_probability=0.125)
    successors, sparse = [[0, 1], [0, 2], [1, 2]], [[[0.5, 0.5]] * 3, [[0.25, 0.75]] * 3]
    return {
        "key": jax.random.key(7),
        "raw key": jax.random.PRNGKey(7),
        "plain values": [None, True, 3, 0.5, [100, 200], np.array([0.25, 0.75])],
        "dense": model,
        "rewards by move": jt.Model(TRANSITIONS, TRANSITIONS, 2.0),
        "sparse": jt.Model.from_successors(successors, sparse, [[0, 1, 2]] * 2),
        "from SciPy": jt.Model([*map(scipy.sparse.csr_array, TRANSITIONS)], REWARDS),
        "periodic": jt.Model.periodic(np.stack([TRANSITIONS] * 2), np.stack([REWARDS] * 2)),
        "Bernoulli": designs.Bernoulli(),
        "Bernoulli, options": [designs.Bernoulli(0.25), designs.Bernoulli([0.5, 0.25, 0.25])],
        "Markov": designs.Markov([[0.5, 0.25], [0.5, 0.75]]),
        "Switchback": Switchback(5),
        "Switchback, options": [Switchback(5, "alternating"), Switchback(5, probability=0.25)],
        "OptimalSwitchback": designs.OptimalSwitchback(3),
        "Oracle": designs.Oracle(),
        "Oracle, options": designs.Oracle(model, constraints=limits, exploration=1.0),
        "Online": Online(),
        "Online, options": Online(constraints=jt.Constraints(max_lost_reward=0.5), growth=3.0),
        "Online, literal": Online(exploration=1.0, literal=True),
        "Regenerative": designs.Regenerative(),
        "Regenerative, options": designs.Regenerative(1, model=model),
        "OnlineRegenerative": designs.OnlineRegenerative(),
        "OnlineRegenerative, options": designs.OnlineRegenerative(1),
        "MLE": MLE(),
        "MLE, options": MLE(prior=0),
        "SampleAverage": SampleAverage(),
        "SampleAverage, options": SampleAverage(2, "switch"),
        "HorvitzThompson": estimators.HorvitzThompson(2),
        "HorvitzThompson, options": estimators.HorvitzThompson(2, normalised=True),
        "CycleAverage": estimators.CycleAverage(),
        "DifferencesInQ": estimators.DifferencesInQ(),
    }


def computed():
    """Their last bits, or their operations, may differ under another JAX."""
    path = [0, 1, 0, 0, 1, 1, 0, 1, 0], [0, 0, 0, 0, 1, 1, 1, 1], np.arange(8.0)
    return {
        "fitted": fit(jt.Tally.from_path(*path)),
        "queue": models.queue(10),
        "two_state": models.two_state(),
        "ring": models.ring(3),
        "Simulator": simulator(),
        "ride_hailing": models.ride_hailing(),
    }


def users_code():
    own = [OwnDesign(), OwnStatefulDesign(), OwnEstimator(), OwnTallyEstimator()]
    empty = [EmptySwitchback(5), EmptyOnline(), EmptyMLE(), EmptySampleAverage(1)]
    overriding = [OwnSwitchback(5), OwnOnline(), OwnMLE(), OwnSampleAverage(1)]
    return {type(each).__name__: each for each in own + empty + overriding}


def imported_names():
    """A user's code may name any of these as a global, after `from jaxtemporal import ...`."""
    names = "Constraints Model Status Tally asymptotic_variance fit fundamental_matrix occupancy"
    names += " optimal_control optimal_design posterior solve_poisson treatment_effect"
    return {name: getattr(jt, name) for name in names.split()}


def own_sweep(folder):
    systems = {"model": dense_model(), "simulator": simulator()}
    options = {"steps": 50, "replications": 4, "save": folder, "progress": False}
    return jt.sweep(jax.random.key(0), systems, OwnDesign(), OwnEstimator(), **options)


@pytest.mark.parametrize(
    ("group", "bits"),
    [
        (built_in, 64),
        (built_in, 32),
        (imported_names, 64),
        pytest.param(computed, 64, marks=same_jax),
        pytest.param(computed, 32, marks=same_jax),
        pytest.param(users_code, 64, marks=same_python),
    ],
)
def test_fingerprints_are_those_of_version_1(group, bits):
    expected = json.loads((HERE / "version-1-fingerprints.json").read_text())
    with jax.enable_x64(bits == 64):
        found = {name: fingerprint(as_in_version_1(value))[:16] for name, value in group().items()}
    assert found == expected[f"{group.__name__}, {bits} bits"]


@same_python
@same_jax
def test_a_sweep_of_a_users_own_code_opens_with_the_same_table(tmp_path, monkeypatch):
    folder = shutil.copytree(HERE / "version-1-own", tmp_path / "saved")
    # Every simulation is finished, so nothing may be written.
    monkeypatch.delattr(Path, "replace")
    expected = json.loads((folder / "table.json").read_text())
    assert list(own_sweep(folder)) == [pytest.approx(row, nan_ok=True) for row in expected]
