"""The usual regression, against statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from logs_support import COLUMNS, switchback, usual
from numpy.testing import assert_allclose

import jaxtemporal as jt


def clustered(formula, table):
    options = {"cov_type": "cluster", "cov_kwds": {"groups": table.cluster}, "use_t": True}
    return smf.ols(formula, table).fit(**options)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("arms", [2, 3])
def test_it_equals_clustered_least_squares(arms, shared):
    table = switchback(arms=arms, shared=shared)
    ours = jt.analyze(table.sample(frac=1, random_state=0), unit="unit", **COLUMNS)
    theirs = clustered("y ~ C(arm)", table)
    assert np.shape(ours.estimate) == ((), (2,))[arms - 2]
    assert_allclose(usual(ours, "estimate"), theirs.params[1:])
    assert_allclose(usual(ours, "standard_error"), theirs.bse[1:])
    assert_allclose(np.c_[usual(ours, "lower"), usual(ours, "upper")], theirs.conf_int()[1:])
    assert_allclose(usual(ours, "p_value"), theirs.pvalues[1:])
    assert ours.table()[0]["method"] == "difference in means" and ours.checks == []


def test_with_a_burn_in_fixed_effects_and_covariates():
    table = switchback(steps=2016).assign(
        hour=lambda t: t.time.dt.hour, day=lambda t: t.time.dt.day_of_week, far=lambda t: t.n + 1e9
    )
    table["kind"] = np.array(["a", "b", "c"])[table.n % 3]
    ours = jt.analyze(
        table,
        unit="unit",
        burn_in="30min",
        fixed_effects=["hour", "weekday", "unit"],
        covariates=["x", "far", "kind"],
        **COLUMNS,
    )
    formula = "y ~ arm + C(hour) + C(day) + C(unit) + x + n + kind"
    theirs = clustered(formula, table[table.age >= 3])
    row = ours.table()[0]
    assert_allclose([row["estimate"], row["standard_error"]], [theirs.params.arm, theirs.bse.arm])
    assert row["method"] == "regression"


def test_ratios_and_lifts_match_the_jackknife():
    table = switchback(steps=2400)
    ours = jt.analyze(table, unit="unit", **COLUMNS | {"metric": ["y", jt.Ratio("y", "n")]})
    sums = table.assign(one=1).pivot_table(["y", "n", "one"], "cluster", "arm", "sum", 0)
    whole, without_each = sums.sum(), sums.sum() - sums
    for row, below in zip(ours.table()[::2], ["one", "n"], strict=True):
        levels, others = (each["y"] / each[below] for each in (whole, without_each))
        assert_allclose(row["estimate"], levels[1] - levels[0])
        assert_allclose(row["lift"], levels[1] / levels[0] - 1)
        errors = [np.std(x) * len(x) ** 0.5 for x in (others[1] - others[0], others[1] / others[0])]
        lift_error = (row["lift_upper"] - row["lift"]) / 1.964
        assert_allclose([row["standard_error"], lift_error], errors, rtol=0.01)
    assert ours.estimate.shape == (2,)


def test_events_give_sums_a_step_and_means_a_row():
    table = switchback(units=1)
    events = table.loc[table.index.repeat(table.n)]
    events["time"] += pd.to_timedelta(np.random.default_rng(0).integers(600, size=len(events)), "s")
    ours = jt.analyze(events, step="10min", **COLUMNS | {"metric": ["y", jt.Ratio("y")]})
    expected = clustered("I(y * n) ~ arm", table), clustered("y ~ arm", events)
    assert_allclose(usual(ours, "estimate"), [each.params.arm for each in expected])
    assert_allclose(usual(ours, "standard_error"), [each.bse.arm for each in expected], rtol=1e-3)


def as_events(table, random):
    events = table.loc[table.index.repeat(table.n)].reset_index(drop=True)
    return events.assign(
        time=events.time + pd.to_timedelta(random.integers(600, size=len(events)), "s")
    )


def test_a_covariate_of_each_row_does_for_a_ratio_what_it_does_on_the_rows():
    events = as_events(switchback(units=1, steps=4320), random := np.random.default_rng(0))
    events["x"] = random.normal(size=len(events))
    events["y"] = 20 + 0.1 * events.arm + 3 * events.x + random.normal(size=len(events))
    ours = jt.analyze(events, step="10min", covariates="x", **COLUMNS | {"metric": jt.Ratio("y")})
    theirs = clustered("y ~ arm + x", events)
    assert_allclose(usual(ours, "standard_error"), theirs.bse.arm, rtol=0.03)
    # The headline does as well as if the covariate's coefficient were known.
    known = events.assign(y=events.y - 3 * events.x)
    best = jt.analyze(known, step="10min", **COLUMNS | {"metric": jt.Ratio("y")})
    assert_allclose(
        [ours.estimate, ours.standard_error], [best.estimate, best.standard_error], 0.03
    )
    assert ours.lower < 0.1 < ours.upper


def test_a_metric_is_the_same_alone_and_beside_one_with_missing_values():
    events = as_events(switchback(units=1), random := np.random.default_rng(0))
    events["cancelled"] = random.random(len(events)) < 0.1 + 0.1 * events.arm
    events["minutes"] = events.y.where(~events.cancelled)
    metrics, options = [jt.Ratio("cancelled"), jt.Ratio("minutes"), "y"], {"step": "10min"}
    together = jt.analyze(events, **options | COLUMNS | {"metric": metrics})
    alone = [jt.analyze(events, **options | COLUMNS | {"metric": each}) for each in metrics]
    assert together.table() == [row for each in alone for row in each.table()]
    means = events.groupby("arm")[["cancelled", "minutes"]].mean()
    assert_allclose(usual(together, "estimate")[:2], means.loc[1] - means.loc[0])
    assert together.dropped == {"rows with no value of 'minutes'": events.cancelled.sum()}


def test_an_offset_costs_no_digits_and_a_constant_has_no_effect():
    table = switchback()
    plain, far, flat = (
        jt.analyze(table.assign(y=y), unit="unit", **COLUMNS) for y in (table.y, table.y + 1e9, 0.1)
    )
    assert_allclose([far.estimate, far.upper], [plain.estimate, plain.upper], rtol=1e-5)
    assert flat.estimate == flat.lower == flat.upper == 0


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda t: t.assign(arm="on"), {}, "only one arm, 'on'"),
        (lambda t: t[t.cluster < 5], {"window": "2h"}, "Too few windows"),
        (lambda t: t, {"burn_in": "2h"}, "burn-in of 2h leaves too few windows"),
        (lambda t: t.assign(x=t.arm), {"covariates": "x"}, "cannot be told apart"),
        (lambda t: t, {"fixed_effects": "month"}, "not 'month'"),
        (lambda t: t, {"bins": 4}, "bins needs a state"),
        (lambda t: t, {"metric": []}, "at least one column"),
        (lambda t: t, {"metric": jt.Ratio("y", "arm")}, "denominator of 'y per arm' sums to zero"),
        (lambda t: t.assign(order=t.index), {"state": "order"}, "looks like an ID"),
    ],
)
def test_bad_input_names_its_cause(change, options, message):
    with pytest.raises(ValueError, match=message):
        jt.analyze(change(switchback(units=1)), **COLUMNS | options)
