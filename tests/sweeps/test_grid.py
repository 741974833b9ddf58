import collections
import itertools
import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from support import KEY

import jaxtemporal as jt
from jaxtemporal.designs import Bernoulli, Switchback
from jaxtemporal.estimators import SampleAverage


def queue(size, arrival):
    return jt.models.queue(size, (0.3, arrival))


def sweep(*axes, **options):
    return jt.sweep(KEY, *axes, steps=200, replications=8, progress=False, **options)


def never(**point):
    raise AssertionError("Nothing should be built.")


@pytest.fixture(scope="module")
def table():
    models = jt.grid(queue, size=np.array([3]), arrival=jnp.array([0.35, 0.4], jnp.float32))
    designs = jt.grid(Switchback, window=[5, 10]) | {"long": Switchback(20)}
    return sweep(models, designs, jt.grid(SampleAverage, burn_in=range(2)))


def test_coordinates_are_columns_of_plain_values(table):
    assert table.coordinates == ["size", "arrival", "window", "burn_in"]
    expected = list(itertools.product([3], [0.35, 0.4], [5, 10, None], [0, 1]))
    assert repr([tuple(row[name] for name in table.coordinates) for row in table]) == repr(expected)
    assert pl.DataFrame(table).select(table.coordinates).rows() == expected
    assert pd.DataFrame(table)["arrival"].tolist() == [0.35] * 6 + [0.4] * 6
    assert pl.DataFrame(table)["model"][0] == "queue(size=3, arrival=0.35)"
    assert repr(pickle.loads(pickle.dumps(table))) == repr(table)
    lines = [line.split()[:7] for line in repr(table).splitlines()]
    assert lines[0] == ["design", "estimator", *table.coordinates, "steps"]
    assert lines[1] == ["Switchback", "SampleAverage", "3", "0.35", "5", "0", "200"]
    assert lines[-1] == ["long", "SampleAverage", "3", "0.4", "-", "1", "200"]


def test_a_row_belongs_to_its_coordinates(table):
    (row,) = table.where(arrival=0.4, window=10, burn_in=1)
    _, alone = sweep(queue(3, 0.4), [Switchback(5), Switchback(10)], SampleAverage(1))
    assert row["rmse"] == pytest.approx(alone["rmse"])
    laws = [(p / 0.45) ** np.arange(3) for p in (0.3, 0.4)]
    control, treated = (np.average(range(3), weights=law) for law in laws)
    assert row["effect"] == pytest.approx(treated - control)


def test_where_finds_rounded_numbers_whole_grids_and_keys(table):
    for wanted in 0.35, np.float32(0.35), jnp.float32(0.35), 0.35000002, np.array([0.35]):
        assert table.where(arrival=wanted) == table[:6]
    with pytest.raises(ValueError, match=r"No row has arrival=0\.3501\. There are 0\.35, 0\.4"):
        table.where(arrival=0.3501)
    assert table.where(design="Switchback")["window"].tolist() == [5, 5, 10, 10] * 2
    assert set(table.where(window=None)["design"]) == {"long"}
    (key,) = jt.grid(queue, size=[3], arrival=[0.4])
    assert table.where(model=key) == table[6:]


def test_namedtuples_give_columns_and_read_a_sweep_saved_without_them(tmp_path):
    Setting = collections.namedtuple("Setting", "share pair")
    designs, rest = [Switchback(5), Switchback(10)], [SampleAverage(1)]
    before = sweep(queue(3, 0.4), designs, rest, save=tmp_path)
    keys = Setting(0, (1, 2)), Setting(np.float32(0.1), (3, 4))
    after = sweep(queue(3, 0.4), dict(zip(keys, designs, strict=True)), rest, save=tmp_path)
    assert after["rmse"].tolist() == before["rmse"].tolist()
    assert repr([row["share"] for row in after]) == "[0.0, 0.1]"
    assert after["pair"].tolist() == [(1, 2), (3, 4)]
    assert after.where(pair=(3, 4)) == after[1:]


def test_joining_grids_with_the_same_coordinates_loses_no_point():
    short = jt.grid(lambda scale: Switchback(5 * scale), scale=[1])
    long = jt.grid(lambda scale: Switchback(10 * scale), scale=[1])
    table = sweep(queue(3, 0.4), short | long, SampleAverage(1))
    assert table["design"].tolist() == ["Switchback(scale=1)", "Switchback #2(scale=1)"]


def test_build_is_given_objects_that_the_keys_name():
    built = jt.grid(lambda kind, pair: (kind, pair), kind=[Bernoulli], pair=[[1, 2]])
    assert built["Bernoulli", (1, 2)] == (Bernoulli, [1, 2])


@pytest.mark.parametrize(
    ("axes", "error", "message"),
    [
        ({}, ValueError, "at least one axis"),
        ({"size": []}, ValueError, "size is empty"),
        ({"size": 3}, TypeError, "size must be a list"),
        ({"size": jnp.array(3)}, TypeError, "size must be a list"),
        ({"order": "random"}, TypeError, "order must be a list"),
        ({"rate": [0.35, np.float32(0.35)]}, ValueError, r"rate has 0\.35 more than once"),
        ({"rate": [np.nan]}, ValueError, "rate is NaN"),
        ({"a": range(1001), "b": range(1000)}, ValueError, "limit of 1,000,000 rows"),
        ({"a": itertools.count()}, ValueError, "limit of 1,000,000 rows"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_is_built(axes, error, message):
    with pytest.raises(error, match=message):
        jt.grid(never, **axes)


def test_a_coordinate_cannot_take_another_column(table):
    for name in set(table.columns) - set(table.coordinates):
        with pytest.raises(ValueError, match=f"already has a column '{name}'"):
            jt.grid(never, **{name: [1]})
    with pytest.raises(ValueError, match="already has a column 'sd'"):
        sweep({collections.namedtuple("Noise", "sd")(1): queue(3, 0.4)}, Bernoulli())
    designs = jt.grid(lambda size: Switchback(size), size=[5])
    with pytest.raises(ValueError, match="models and the designs both have a coordinate 'size'"):
        sweep(jt.grid(queue, size=[3], arrival=[0.4]), designs)


def test_a_point_that_cannot_be_built_is_named():
    with pytest.raises(ValueError, match="the grid's point window=0"):
        jt.grid(Switchback, window=[5, 0])
