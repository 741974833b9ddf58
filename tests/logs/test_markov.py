"""The Markov estimates of a log, their checks, and their part in the headline."""

import json
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from logs_support import COLUMNS, simulated, switchback
from numpy.testing import assert_allclose
from scipy import stats

import jaxtemporal as jt
from jaxtemporal.designs import Markov, Switchback
from jaxtemporal.logs.analysis import _aa_test
from jaxtemporal.logs.analysis._checks import Check, Claim

QUEUE = jt.models.queue(10)
DATA = Path(__file__).parents[3] / "shared" / "data"


def analyze(table, **options):
    return jt.analyze(table, **COLUMNS | {"state": "x"} | options)


def failures(result):
    return {check.name for check in result.checks if not check.passed}


def row_of(result, method):
    return next(row for row in result.table() if row["method"] == method)


def test_the_estimates_are_the_simulators_whatever_the_flag(float32):
    with jax.enable_x64():
        table = simulated(QUEUE, Switchback(20))
        tally = jt.Tally.from_path(table.x, table.arm[:-1], table.y[:-1].to_numpy())
        expected = jt.estimators.MLE().finish(tally), jt.estimators.DifferencesInQ().finish(tally)
        expected, gains = jax.device_get((expected, jt.solve_poisson(*fitted(tally)).gain))
    _, *rows, _ = analyze(table).table()
    for row, each in zip(rows, expected, strict=True):
        assert_allclose(row["estimate"], each.estimate, rtol=1e-10)
        # An error from 128 batches is itself uncertain by 6%.
        assert_allclose(row["standard_error"], each.standard_error, rtol=0.25)
    assert_allclose(rows[0]["lift"], gains[1] / gains[0] - 1)


def fitted(tally):
    model = jt.fit(tally)
    return model.transitions, model.rewards


def test_the_headline_covers_where_the_difference_in_means_does_not():
    truth, logs = float(jt.treatment_effect(QUEUE)), 30
    results = [analyze(simulated(QUEUE, Switchback(20), seed=seed)) for seed in range(logs)]
    assert not any(map(failures, results))
    errors = np.array([[x.estimate, row_of(x, "MLE")["estimate"]] for x in results]) - truth
    assert np.mean(errors[:, 0] ** 2) < 1.2 * np.mean(errors[:, 1] ** 2)
    assert sum(each.lower <= truth <= each.upper for each in results) >= stats.binom.ppf(
        0.001, logs, 0.95
    )
    assert (
        stats.kstest([(x.estimate - truth) / x.standard_error for x in results], "norm")[1] > 1e-3
    )
    assert all(each.table()[0]["upper"] < truth for each in results)


@pytest.mark.slow
def test_three_arms_two_units_and_a_ratio():
    model = jt.models.queue(10, (0.3, 0.35, 0.4))
    units = [simulated(model, Switchback(20), seed=seed).assign(unit=seed) for seed in (0, 1)]
    table = pd.concat(units).assign(two=2.0)
    result = analyze(table, unit="unit", metric=["y", jt.Ratio("y", "two")])
    assert result.method == ["long-run effect"] * 2 and result.estimate.shape == (2, 2)
    assert (
        abs(result.estimate[0] - jt.treatment_effect(model)) < 4 * result.standard_error[0]
    ).all()
    assert_allclose(result.upper[0], 2 * result.upper[1])
    assert sum(map(sum, result.details()["metrics"]["y"]["visits"])) == len(table) - 2


def test_an_mle_that_misses_a_hidden_state_does_not_look_like_a_finding():
    table = simulated(jt.models.queue(10), Switchback(20))
    hidden = table.assign(x=np.minimum(table.x, 3) + 4 * (table.time % 3))
    result = analyze(hidden)
    row = row_of(result, "MLE")
    assert "Markov" in failures(result) and row["failed"] and "MLE" not in result.reason
    assert np.isnan([row["lower"], row["upper"], row["p_value"], row["lift"]]).all()
    assert "MLE (failed)" in (shown := str(result.methods()))
    assert f"{row['estimate']:.4g}" not in shown + str(result)
    assert result.lower < jt.treatment_effect(QUEUE) < result.upper


def test_bins_too_coarse_are_caught():
    table = simulated(QUEUE, Switchback(20))
    table["x"] = table.x + np.random.default_rng(0).random(len(table))
    assert failures(analyze(table, bins=list(range(1, 10)))) <= {"bins"}
    coarse = analyze(table, bins=[0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 5])
    assert "Markov" in failures(coarse) and row_of(coarse, "MLE")["failed"]


def test_gaps_that_hide_the_way_back_show_in_the_shares():
    random = np.random.default_rng(0)
    climbs = np.minimum(np.cumsum(random.random((200, 30)) < 0.4, axis=1), 9)
    time = (np.arange(200)[:, None] * 40 + np.arange(30)).ravel()
    arm = random.integers(2, size=len(time))
    table = pd.DataFrame({"time": time, "arm": arm, "x": climbs.ravel(), "y": climbs.ravel()})
    result = analyze(table)
    assert "state shares" in failures(result) and row_of(result, "MLE")["failed"]
    assert result.dropped == {"moves across an outage": 199}


def test_an_arm_drawn_by_state_needs_the_mle():
    chance = np.linspace(0.15, 0.85, 10)
    result = analyze(simulated(QUEUE, Markov([1 - chance, chance])))
    assert "assignment" in failures(result) and row_of(result, "difference in means")["failed"]
    assert result.estimate == row_of(result, "MLE")["estimate"]
    assert abs(result.estimate - jt.treatment_effect(QUEUE)) < 4 * result.standard_error


def test_arms_that_do_not_overlap_are_not_identified():
    random, states, arms = np.random.default_rng(0), [0], []
    for _ in range(5000):
        arms.append(int(states[-1] >= 6 and random.random() < 0.3))
        states.append(0 if arms[-1] else min(states[-1] + (random.random() < 0.5), 9))
    table = pd.DataFrame({"time": range(5000), "arm": arms, "x": states[:-1], "y": states[:-1]})
    result = analyze(table)
    assert result.status == jt.Status.NOT_IDENTIFIED and np.isnan(result.estimate)
    assert "not identified" in str(result)


@pytest.mark.skipif(not DATA.is_dir(), reason="needs the public data sets")
def test_rusts_bus_engines_are_not_identified():
    columns = {"time": "month", "unit": "bus", "arm": "replace", "metric": "increment"}
    result = jt.analyze(DATA / "rust_group4.csv", state="state", bins=12, **columns)
    assert result.status == jt.Status.NOT_IDENTIFIED


def test_fake_arms_on_a_series_that_is_not_markov():
    """The state is a noisy view of a level with a daily cycle and slow noise."""
    table = switchback(units=1, steps=4320, window=72)
    options = {"time": "time", "metric": "y", "state": "y", "window": "6h", "seed": 0}
    result = jt.aa_test(table, replays=300, **options)
    for row in result.table():
        assert row["intervals"] == 300 and row["false_positive_rate"] <= row["rejection_rate"]
        assert abs(row["rejection_rate"] - 0.05) < 3.3 * row["rate_error"]
    assert result.false_positive_rate == result.table()[0]["false_positive_rate"]
    assert (
        jt.aa_test(table, replays=3, **options).rows == jt.aa_test(table, replays=3, **options).rows
    )
    with pytest.raises(ValueError, match="Too few windows"):
        jt.aa_test(table, **options | {"window": "7d"})


def test_replays_on_several_threads_give_the_same_rates(monkeypatch):
    table = switchback(units=1, steps=4320, window=72)
    options = {"time": "time", "metric": "y", "window": "6h", "seed": 0, "replays": 21}
    expected = pd.DataFrame(jt.aa_test(table, **options).table())
    monkeypatch.setattr(_aa_test, "_STEPS_A_THREAD", 1000)
    monkeypatch.setattr(_aa_test, "cores", lambda: 2)
    pd.testing.assert_frame_equal(pd.DataFrame(jt.aa_test(table, **options).table()), expected)


def test_unlike_units_are_fitted_apart_when_the_unit_is_in_the_state():
    models = jt.models.queue(10), jt.models.queue(10, (0.5, 0.55))
    units = [
        simulated(each, Switchback(20), seed=u).assign(unit=u) for u, each in enumerate(models)
    ]
    table = pd.concat([units[0], units[1][:20_000]])
    assert row_of(analyze(table, unit="unit"), "MLE")["failed"]
    result, apart = analyze(table, unit="unit", state=["x", "unit"]), table.groupby("unit")
    own = [row_of(analyze(each), "MLE")["estimate"] for _, each in apart]
    assert not failures(result)
    assert_allclose(row_of(result, "MLE")["estimate"], np.average(own, weights=apart.size() - 1))


def test_a_state_logged_after_the_arm_acted_is_caught():
    table = simulated(QUEUE, Switchback(4))
    result = analyze(table.assign(x=table.x.shift(-1))[:-1])
    assert "timing" in failures(result) and row_of(result, "MLE")["failed"]
    assert "shift it one step later" in result.reason


def test_a_fleeting_state_that_sways_the_arm_confounds_the_means():
    random = np.random.default_rng(0)
    x = random.integers(10, size=5000)
    y = x + np.sin(np.arange(5000) / 50) + random.normal(size=5000)
    arm = random.random(5000) < 0.4 + x / 50
    result = analyze(table := pd.DataFrame({"time": range(5000), "arm": arm, "x": x, "y": y}))
    assert {"assignment", "Markov"} <= failures(result) and result.method is None
    assert "randomised=True" in result.reason
    assert analyze(table, randomised=True).method == "long-run effect"


def test_a_check_is_a_statistic_against_a_threshold():
    table = simulated(QUEUE, Switchback(20))
    result = analyze(table.assign(x=np.minimum(table.x, 3) + 4 * (table.time % 3)))
    stored = json.loads(result.to_json())["metrics"]["y"]["checks"]
    assert all(list(x) == ["name", "passed", "finding", "statistic", "threshold"] for x in stored)
    for check, saved in zip(result.checks, stored, strict=True):
        assert saved == {name: getattr(check, name) for name in saved}
        assert check.passed == ((check.statistic <= check.threshold) != (check.name == "length"))
        assert not check._replace(statistic=np.nan).passed


def test_a_check_that_the_headline_has_never_heard_of_takes_the_mle_out_of_it(monkeypatch):
    check = Check("new", 2, 1, "St. Ives drifts", Claim.FIT)
    monkeypatch.setattr("jaxtemporal.logs.analysis._checks._length", lambda *_: check)
    result = analyze(simulated(QUEUE, Switchback(20)))
    assert row_of(result, "MLE")["failed"] and "MLE" not in result.reason
    assert result.findings["y"].objection == "The MLE fails the new check: St. Ives drifts"


def test_a_strong_effect_has_a_true_p_value():
    row = row_of(analyze(simulated(QUEUE, Switchback(20))), "MLE")
    assert row["p_value"] < 1e-6


@pytest.mark.slow
def test_a_slow_queue_gets_a_longer_interval_on_the_side_where_it_errs():
    model = jt.models.queue()
    rows = [
        next(row for row in analyze(log).table() if row["method"] == "MLE")
        for log in (simulated(model, Switchback(100), 20_000, seed) for seed in range(12))
    ]
    lower, estimate, upper = np.array([[x["lower"], x["estimate"], x["upper"]] for x in rows]).T
    assert np.nanmedian((upper - estimate) / (estimate - lower)) > 2
    assert (upper < jt.treatment_effect(model)).sum() <= 2
