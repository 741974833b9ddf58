import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import KEY, assert_mean, covers, dense_model, no_compilation

import jaxtemporal as jt
from jaxtemporal._backend import _kernels, shared_length
from jaxtemporal.designs import (
    DRAW,
    HOLD,
    Bernoulli,
    Design,
    Markov,
    OnlineRegenerative,
    Switchback,
)
from jaxtemporal.estimators import MLE, Estimate, Estimator, SampleAverage, TallyEstimator
from jaxtemporal.simulation import _driver, _launch, _setup


def simulate(model, design, estimator=None, steps=1000, replications=512, key=KEY, **options):
    return jt.simulate(
        key, model, design, estimator, steps=steps, replications=replications, **options
    )


@pytest.mark.parametrize("steps", [1, 64, 65])
def test_visits_match_the_exact_finite_horizon_law(steps):
    model, policy = dense_model(), np.array([[0.2] * 3 + [0.7] * 2, [0.8] * 3 + [0.3] * 2])
    runs = simulate(model, Markov(policy), steps=steps, start=[0, 0.5, 0, 0, 0.5])
    chain = np.einsum("ax,axy->xy", policy, model.transitions)
    laws = [np.array([0, 0.5, 0, 0, 0.5]) @ np.linalg.matrix_power(chain, t) for t in range(steps)]
    assert (runs.visits.sum(axis=(1, 2)) == steps).all()
    assert_mean(runs.visits, policy * sum(laws))


def test_a_run_starts_from_the_controls_stationary_law():
    model = dense_model()
    first = simulate(model, Bernoulli(), steps=1).visits.sum(axis=1)
    assert_mean(first, jt.solve_poisson(model.transitions[0], model.rewards[0]).stationary)


@pytest.mark.parametrize("estimator", [MLE(), SampleAverage(3)])
def test_a_replication_depends_only_on_the_key_and_its_number(estimator):
    model, design = dense_model(noise=1.0), Switchback(10)
    many = simulate(model, design, estimator, replications=700)
    few = jax.jit(lambda *args: simulate(*args, replications=3))(model, design, estimator)
    assert_array_equal(few.visits, many.visits[:3])
    assert_allclose(few.estimate, many.estimate[:3], rtol=1e-6)
    assert len(np.unique(many.estimate)) == 700
    centred = np.asarray(many.estimate - many.estimate.mean())
    assert_mean(centred[1:] * centred[:-1], 0)


@pytest.mark.parametrize(
    ("model", "design"),
    [(jt.models.queue(10), Switchback(200)), (jt.models.daily_queue(5, period=48), Bernoulli())],
)
def test_blocks_taken_side_by_side_give_the_same_runs(monkeypatch, model, design):
    plan = _setup.make_plan(model, design, 3001)
    setup = _setup.prepare(KEY, model, plan, None)

    def counts():
        tile = _driver.begin(setup, 0, (), 4, True)
        return _driver.go_on(setup, tile, (), 0, 3001).counts

    expected = jax.jit(counts)()
    monkeypatch.setattr(_driver, "blocks_at_once", lambda lanes: 5)
    monkeypatch.setattr(_kernels, "on_cpu", lambda: False)
    assert_array_equal(jax.jit(lambda: counts())(), expected)


def test_updates_called_apart_are_those_made_inside_a_program():
    """The runs end on an update, which neither may make, and just after one."""

    def visits(steps):
        return simulate(dense_model(), OnlineRegenerative(), steps=steps, replications=4).visits

    traced = jax.jit(visits)
    for steps in 512, 513:
        assert_array_equal(visits(steps), traced(steps))


def test_updates_that_grow_frequent_are_all_made():
    class Flipping(Design):
        def init(self, model, steps):
            return jnp.eye(2)[:, :1].repeat(model.num_states, axis=1)

        def next_update(self, step):
            return jnp.maximum(step + 1, 100)

        def update(self, probabilities, tally):
            return probabilities[::-1]

    runs = simulate(dense_model(), Flipping(), SampleAverage(), steps=121, replications=2)
    assert runs.visits.sum(axis=2).tolist() == [[110, 11]] * 2


def test_a_path_is_replication_zero():
    model = dense_model()
    tally = jt.Tally.from_path(*jt.sample_path(KEY, model, Bernoulli(), steps=1000))
    runs = simulate(model, Bernoulli())
    assert_array_equal(tally.visits, runs.visits[0])
    assert_allclose(jt.treatment_effect(jt.fit(tally)), runs.estimate[0])


def test_a_bad_model_fails_alone_under_vmap():
    def run(arrival):
        model = jt.models.queue(3, jnp.array([0.3, arrival]))
        return simulate(model, Bernoulli(), SampleAverage(), replications=4)

    runs = jax.vmap(run)(jnp.array([0.4, 0.9]))
    assert runs.status.tolist() == [[0] * 4, [jt.Status.INVALID_INPUT] * 4]
    assert np.isnan(runs.estimate).all(axis=1).tolist() == [False, True]


def test_a_bad_window_fails_alone_under_vmap():
    def status(window):
        return simulate(dense_model(), Switchback(window), SampleAverage(), replications=1).status

    assert jax.vmap(status)(jnp.array([0, 5])).tolist() == [[jt.Status.INVALID_INPUT], [0]]


def test_paths_of_nearby_lengths_share_their_programs():
    def tally(steps):
        path = jt.sample_path(KEY, dense_model(), Bernoulli(), steps=steps)
        assert [len(each) for each in path] == [steps + 1, steps, steps]
        return path, jt.Tally.from_path(*path)

    longer, _ = tally(5100)
    with no_compilation():
        (states, arms, rewards), found = tally(4500)
    assert_array_equal(rewards, longer.rewards[:4500])
    counts = np.zeros(found.counts.shape, int)
    np.add.at(counts, (arms, np.asarray(states)[:-1], np.asarray(states)[1:]), 1)
    assert_array_equal(found.counts, counts)


def test_a_short_path_of_a_wide_system_is_hardly_padded():
    assert [shared_length(5, 10**6), shared_length(5, 10), shared_length(10**6)] == [5, 4096, 2**20]


def test_progress_is_a_function_or_nothing():
    assert not simulate(dense_model(), Bernoulli(), progress=False).status.any()
    with pytest.raises(TypeError, match="progress must be a function"):
        simulate(dense_model(), Bernoulli(), progress=True)


def test_a_shared_fit_gives_what_a_tiles_own_does(monkeypatch):
    shared = simulate(dense_model(), Bernoulli(), replications=150)
    monkeypatch.setattr(_launch, "_MOST_IN_BATCHES", 0)
    own = simulate(dense_model(), Bernoulli(), replications=150)
    for found, expected in zip(*map(jax.tree.leaves, (shared, own)), strict=True):
        assert_allclose(found, expected, rtol=1e-9)


def test_new_numbers_do_not_recompile():
    simulate(dense_model(), Switchback(10, probability=0.5), SampleAverage(2))
    model, key = dense_model(noise=1.0, seed=1), jax.random.key(1)
    with no_compilation():
        simulate(model, Switchback(33, probability=0.4), SampleAverage(5), steps=77, key=key)


def test_memory_does_not_grow_with_the_horizon():
    def buffers(steps):
        run = jax.jit(lambda key: simulate(model, Bernoulli(), SampleAverage(), steps, key=key))
        return run.lower(KEY).compile().memory_analysis().temp_size_in_bytes

    model = dense_model()
    assert buffers(10**9) <= 1.1 * buffers(1000)


def test_progress_counts_every_replication():
    finished = []
    simulate(dense_model(), Bernoulli(), replications=1001, progress=finished.append)
    assert sum(finished) == 1001
    assert len(finished) > 1 or jax.default_backend() != "cpu"  # They are one tile on a GPU.


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"design": Bernoulli(0.0)}, ValueError, "never visits arm 1 in state 0"),
        ({"design": Markov(np.eye(2)[:, [0, 0, 1, 1, 1]])}, ValueError, "arm 0 in state 2"),
        ({"design": Markov(np.full((2, 4), 0.5))}, ValueError, r"shape \(2, 5\)"),
        ({"design": Switchback(9, probability=1.0)}, ValueError, "never visits arm 0"),
        ({"design": Switchback(1000)}, ValueError, "never visit all 2 arms"),
        ({"design": Switchback(9), "estimator": SampleAverage(9)}, ValueError, "drops all"),
        ({"design": Bernoulli}, TypeError, "design must be"),
        ({"estimator": MLE}, TypeError, "estimator must be"),
        ({"key": 0}, TypeError, "jax.random.key"),
        ({"steps": 0}, ValueError, "steps must be from 1"),
        ({"steps": 10**10}, ValueError, "steps must be from 1 to 2,000,000,000"),
        ({"replications": 2.5}, ValueError, "whole number"),
        ({"start": 5}, ValueError, "start must be from 0 to 4"),
        ({"model": jt.models.queue(400), "replications": 10**9}, MemoryError, "GB of memory"),
    ],
)
def test_a_bad_request_is_named(options, error, message):
    with pytest.raises(error, match=message):
        simulate(**{"model": dense_model(), "design": Bernoulli()} | options)


class Cycles(Design):
    """Redraw only in state 0."""

    def init(self, model, steps):
        return Bernoulli(0.3).init(model, steps)

    def decide(self, step, state):
        return jnp.where(state == 0, DRAW, HOLD)


class Balancing(Design):
    """Every 50 steps, favour the arm that has been run less."""

    def init(self, model, steps):
        return Bernoulli(0.9).init(model, steps)

    def next_update(self, step):
        return step + 50

    def update(self, probabilities, tally):
        lagging = jax.nn.one_hot(tally.visits.sum(axis=1).argmin(), 2, dtype=probabilities.dtype)
        return jnp.broadcast_to(0.1 + 0.8 * lagging[:, None], probabilities.shape)


class ByBlocks(Estimator):
    """The MLE, fed step by step as a real log would feed it."""

    def init(self, shape):
        return MLE().init(shape)

    def update(self, tally, block):
        return MLE().update(tally, block)

    def finish(self, tally):
        return MLE().finish(tally)


class WindowWeights(Estimator):
    """Sums over windows of 1, and of 1 / propensity on arm 1: equal on average."""

    def init(self, shape):
        return jnp.zeros(2, shape.dtype)

    def update(self, sums, block):
        closes = block.valid & (block.next_state == 0)
        weights = jnp.where(closes & (block.arm == 1), 1 / block.propensity, 0)
        opened = block.valid & (block.window == block.step)
        return sums + jnp.stack([weights.sum(), opened.sum(dtype=sums.dtype)])

    def finish(self, sums):
        return Estimate.with_interval(sums[0], sums[1], jnp.int32(0))


def test_a_rule_on_the_state_gives_windows_and_propensities():
    model = jt.models.ring(100)
    runs = simulate(model, Cycles(), WindowWeights(), start=0)
    assert (runs.standard_error == 10).all()
    treated_windows = np.asarray(runs.visits[:, 1, 0])
    assert_allclose(runs.estimate, treated_windows / 0.3)
    assert_mean(treated_windows, 3)


@pytest.mark.parametrize("design", [Switchback(7), Balancing()])
def test_the_fast_path_agrees_with_the_blocks(design):
    fast, slow = (simulate(dense_model(), design, each, steps=990) for each in (MLE(), ByBlocks()))
    assert_array_equal(fast.visits, slow.visits)
    assert_allclose(fast.estimate, slow.estimate, atol=1e-12)
    noisy = dense_model(noise=9.0)
    effect = float(jt.treatment_effect(noisy))
    for estimator in MLE(), ByBlocks():
        assert_mean(covers(simulate(noisy, design, estimator, steps=990), effect), 0.95)


def test_an_adaptive_design_sees_its_own_run():
    treated = simulate(dense_model(), Balancing(), steps=990).visits[:, 1].sum(axis=1)
    assert abs(treated - 495).max() <= 50


def test_a_run_whose_design_breaks_fails_alone():
    class Fragile(Balancing):
        def update(self, probabilities, tally):
            return probabilities * jnp.where(tally.visits[0].sum() > 6, jnp.nan, 1)

    before, runs = (simulate(dense_model(), Fragile(), SampleAverage(), n) for n in (50, 51))
    broken = np.asarray(before.visits[:, 0].sum(axis=1) > 6)
    assert 0 < broken.mean() < 1
    assert_array_equal(runs.status == jt.Status.INVALID_INPUT, broken)
    assert np.isnan(runs.estimate[broken]).all()


def test_an_adaptive_table_is_drawn_from_faithfully():
    policy = np.array([[0.2, 0, 0.5], [0.8, 0.3, 0], [0, 0.7, 0.5]])

    class Still(Balancing):
        def init(self, model, steps):
            return policy

        def update(self, probabilities, tally):
            return probabilities

    visits = np.asarray(simulate(dense_model(3, arms=3), Still(), steps=200).visits)
    assert not visits[:, policy == 0].any()
    assert_mean(visits - policy * visits.sum(axis=1, keepdims=True), 0)


def test_a_design_learns_from_the_rewards_that_an_estimator_reads():
    class Greedy(Balancing):
        def init(self, model, steps):
            return Bernoulli().init(model, steps)

        def update(self, probabilities, tally):
            ahead = (tally.mean[1] > tally.mean[0]).astype(float)
            return jnp.concatenate([1 - ahead, ahead])

    model = jt.Model(np.ones((2, 1, 1)), np.zeros((2, 1)), 1.0)
    before, after = (simulate(model, Greedy(), SampleAverage(), n) for n in (50, 60))
    assert_array_equal(
        (after.visits - before.visits)[:, 1, 0], 10 * np.asarray(before.estimate > 0)
    )


@pytest.mark.timeout(60)
def test_an_estimator_that_calls_lapack_does_not_hang():
    class Solving(TallyEstimator):
        def finish(self, tally):
            counts = tally.counts.astype(float) + 0.01
            systems = np.eye(60)[None] + 1 - counts / counts.sum(axis=2, keepdims=True)
            laws = jnp.linalg.solve(systems.swapaxes(1, 2), jnp.ones((2, 60, 1)))
            return Estimate.with_interval(laws.sum(), laws.sum(), jnp.int32(0))

    assert_allclose(simulate(dense_model(60), Bernoulli(), Solving()).estimate, 2)


class NeverUpdated(Bernoulli):
    def update(self, probabilities, tally):
        return probabilities


class GivesChances(Bernoulli):
    def decide(self, step, state):
        return jnp.where(state == 0, 0.9, 0.1)


class Constant(TallyEstimator):
    value: object

    def finish(self, tally):
        return Estimate.with_interval(self.value, 0.1)


@pytest.mark.parametrize(
    ("design", "estimator", "message"),
    [
        (NeverUpdated(), MLE(), "no next_update"),
        (GivesChances(), MLE(), "Chances go in the table"),
        (Bernoulli(), Constant("one"), r"Constant\.value is 'one'.*static=True"),
        (Bernoulli(), Constant(np.ones(2)), r"must have shape \(\), not \(2,\)"),
    ],
)
def test_a_slip_in_a_users_class_is_named(design, estimator, message):
    with pytest.raises((TypeError, ValueError), match=message):
        simulate(dense_model(), design, estimator)
