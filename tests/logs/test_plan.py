import numpy as np
import pandas as pd
import pytest
from logs_support import simulated, switchback
from numpy.testing import assert_allclose
from scipy import stats
from support import KEY

import jaxtemporal as jt
from jaxtemporal.designs import Markov, Switchback
from jaxtemporal.logs._bins import bin_states
from jaxtemporal.logs.analysis._chains import Moves
from jaxtemporal.logs.reading import read_log

# As many states as the example log, so that the two share their compilations.
QUEUE = jt.models.queue(9, (0.25, 0.4))
NOISE = {"time": "time", "metric": "y", "seed": 0, "effect": 0.05}


def white_noise(steps=20_000):
    time = pd.date_range("2026-03-01", periods=steps, freq="min", tz="Europe/Dublin")
    return pd.DataFrame({"time": time, "y": np.random.default_rng(0).normal(size=steps)})


def row_of(plan, **wanted):
    return next(row for row in plan.table() if wanted.items() <= row.items())


def test_white_noise_has_the_textbook_figures_and_keeps_its_switchback():
    plan = jt.plan(white_noise(), window="10min", duration="7d", **NOISE)
    today, error = row_of(plan, current=True), 2 / np.sqrt(7 * 1440)
    assert today["bias"] == 0 and plan.verdict.startswith("Keep your switchback: no other")
    # 2,000 windows measure the error to 1.6%.
    assert_allclose(today["standard_error"], error, rtol=0.05)
    error = today["standard_error"]
    assert_allclose(today["detectable_effect"], 2.8016 * error, rtol=0.005)
    assert_allclose(today["duration_needed"], 10_080 * (2.8016 * error / 0.05) ** 2, rtol=0.005)
    effects = np.array([0.02, -0.05, 0.1])
    curve = plan.power(effects)[plan.table().index(today)]
    assert_allclose(curve, stats.norm.cdf(abs(effects) / error - 1.96), atol=0.003)
    wasteful = jt.plan(white_noise(), window="10min", burn_in=5, duration="7d", **NOISE)
    assert_allclose(row_of(wasteful, current=True)["standard_error"], error * 2**0.5, rtol=0.06)
    assert wasteful.best.burn_in == 0


def test_the_error_is_that_of_fake_schedules():
    table = switchback(window=36)
    options = {"time": "time", "unit": "unit", "window": "2h", "burn_in": "30min", "seed": 0}
    adjusted = {"shared": True, "fixed_effects": "unit", "covariates": "x"}
    for metric, more in ("y", {}), (jt.Ratio("y", "n"), {}), ("y", adjusted):
        options |= more
        today = row_of(jt.plan(table, metric=metric, effect=1, **options), current=True)
        replayed = jt.aa_test(table, metric=metric, replays=50, **options).table()[1]
        assert_allclose(today["standard_error"], replayed["half_width"] / 1.99, rtol=0.03)


def test_a_pilot_foretells_the_simulator():
    pilot = simulated(QUEUE, Switchback(20), 400_000)
    plan = jt.plan(pilot, time="time", arm="arm", metric="y", state="x", seed=0, duration=40_000)
    truth, size = float(jt.treatment_effect(QUEUE)), {"steps": 40_000, "replications": 1024}
    for window, burn_in in (20, 0), (200, 50):
        row, estimator = row_of(plan, window=window, burn_in=burn_in), jt.estimators.SampleAverage
        runs = jt.simulate(KEY, QUEUE, Switchback(window), estimator(burn_in), **size).estimate
        # The pilot measures the effect to 2%, and 1,024 runs their spread to 2%.
        assert_allclose(row["bias"], runs.mean() - truth, atol=0.06 * truth)
        assert_allclose(row["standard_error"], runs.std(), rtol=0.1)
    chance = np.array([row["treatment_probability"] for row in plan.probabilities()])
    best = jt.exact_error(QUEUE, Markov([1 - chance, chance]), steps=40_000)
    assert_allclose(row_of(plan, design="by state, MLE")["rmse"], best.mse**0.5, rtol=0.1)
    assert best.variance * 40_000 < 1.05 * jt.optimal_design(QUEUE).variance
    assert "MLE" in plan.best.design


def test_the_assumed_carryover_sets_the_bias():
    history = simulated(jt.models.queue(9, (0.35, 0.35)), Switchback(20), 400_000)
    options = {"time": "time", "metric": "y", "state": "x", "seed": 0, "window": 20}
    for effect, carryover in (1, 0), (1, 0.5), (-1, 1):
        plan = jt.plan(history, effect=effect, carryover=carryover, **options)
        # A coin at every step sees none of what passes through the state.
        assert_allclose(row_of(plan, window=1)["bias"], -effect * carryover, atol=1e-6)
        assert abs(row_of(plan, window=10_000)["bias"]) < 0.01
    with pytest.raises(ValueError, match="can carry an effect of at most"):
        jt.plan(history, effect=50, carryover=1, **options)


def test_a_schedule_is_seeded_fair_and_crosses_a_clock_change():
    def schedule(seed):
        plan = jt.plan(white_noise(), window="1h", duration="30d", **NOISE | {"seed": seed})
        return pd.DataFrame(plan.schedule(start="2026-03-28"))

    rows = schedule(0)
    assert rows.equals(schedule(0)) and not rows.equals(schedule(1))
    assert len(rows) == 720 and rows.start[0] == "2026-03-28T00:00:00+00:00"
    assert (pd.to_datetime(rows.start, utc=True).diff()[1:] == pd.Timedelta("1h")).all()
    assert stats.binomtest((rows.arm == "treatment").sum(), 720).pvalue > 1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"effect": None}, "Give effect="),
        ({"effect": 0}, "other than 0"),
        ({"state": "y"}, "Give carryover="),
        ({"carryover": 0.5}, "give state="),
        ({"window": "7d"}, "Too few windows"),
        ({"window": "1h", "burn_in": "1h"}, "shorter than today's window"),
        ({"metric": ["y", "y"]}, "one metric"),
    ],
)
def test_bad_input_names_its_cause(options, message):
    with pytest.raises(ValueError, match=message):
        jt.plan(white_noise(), **NOISE | options)


def test_a_pilot_whose_units_switch_together_is_planned_that_way():
    table, columns = switchback(shared=True), {"time": "time", "unit": "unit", "metric": "y"}
    plan = jt.plan(table, arm="arm", effect=1, seed=0, **columns)
    analysed = jt.analyze(table, arm="arm", **columns).table()[0]["standard_error"]
    assert_allclose(row_of(plan, current=True)["standard_error"], analysed, rtol=0.05)
    assert (pd.DataFrame(plan.schedule()).groupby("start").arm.nunique() == 1).all()


def test_a_pilot_that_fails_its_checks_is_no_model():
    pilot = simulated(QUEUE, Switchback(20), 400_000)[:40_000]
    pilot["y"] += 10 * np.sin(pilot.time / 100)
    options = {"time": "time", "arm": "arm", "metric": "y", "state": "x", "seed": 0}
    with pytest.raises(ValueError, match=r"Markov check.*Give effect="):
        jt.plan(pilot, **options)
    plan = jt.plan(pilot, effect=1, carryover=0, **options)
    assert {row["design"] for row in plan.table()} == {"switchback"}


def test_a_logs_tally_is_that_of_its_path():
    table = simulated(QUEUE, Switchback(20), 400_000)[:2000]
    arm, y = np.int32(table.arm), table.y.to_numpy() + np.sin(np.arange(2000))
    log = read_log(table, time="time", metrics=["y"], state="x")
    moves = Moves(log, bin_states(log))
    (ours,) = moves.tallies(*moves.totals(arm, 2, y, y**2))
    theirs = jt.Tally.from_path(table.x, arm[:-1], y[:-1], num_states=moves.size)
    for name in "counts", "mean", "spread":
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-9)
