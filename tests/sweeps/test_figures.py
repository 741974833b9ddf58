import itertools

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import jaxtemporal as jt
from jaxtemporal import plots
from jaxtemporal.sweeps._grid import as_names, coordinate_columns

pytestmark = pytest.mark.filterwarnings("error")


def made_up(models, designs, rmse, steps=(100,), least_variance=np.nan):
    """A table with known errors, from the keys of two grids. A simulator's V* is NaN."""
    axes = {"models": as_names(models), "designs": as_names(designs)}
    by_model, by_design = coordinate_columns(axes)
    rows = []
    for model, design, n in itertools.product(by_model, by_design, steps):
        row = {"model": model, "design": design, "estimator": "mle"}
        row |= by_model[model] | by_design[design] | {"steps": n, "arm": 1}
        row |= {"rmse": rmse(row), "rmse_error": 0.01, "least_variance": least_variance}
        rows.append(row)
    return jt.Table(rows, [None] * len(rows))


def keys(**axes):
    return list(jt.grid(dict, **axes))


def draw(table, coordinate):
    plots.error_by(axes := Figure().subplots(), table, coordinate)
    return axes


def test_each_remaining_combination_is_a_line_in_rising_order():
    models, designs = keys(size=[2, 3], rate=[0.4, 0.2]), keys(window=[1, 10])
    table = made_up(models, designs, lambda row: row["size"] * row["rate"] + row["window"])
    axes = draw(table, "rate")
    combinations = list(itertools.product([2, 3], [1, 10]))
    assert axes.get_legend_handles_labels()[1] == [f"size={s}, window={w}" for s, w in combinations]
    for (line, _, (bars,)), (size, window) in zip(axes.containers, combinations, strict=True):
        assert_allclose(line.get_xydata(), [[x, size * x + window] for x in (0.2, 0.4)])
        assert_allclose(np.ptp(bars.get_segments(), axis=1), [[0, 0.04]] * 2)
    with pytest.raises(ValueError, match="There are size, rate, window, steps"):
        draw(table, "bias")


def test_rows_without_the_coordinate_are_level_lines():
    designs = [*keys(window=[None, 2, 3]), "coin"]
    table = made_up([0], designs, lambda row: row["window"] or 7, least_variance=400)
    axes = draw(table, "window")
    lines = {line.get_label(): list(line.get_ydata()) for line in axes.lines}
    assert lines["coin"] == lines["dict, window=None"] == [7, 7]
    assert lines["√(V*/n)"] == [2, 2] and list(axes.containers[0][0].get_ydata()) == [2, 3]


@pytest.mark.parametrize(
    ("values", "scale", "places"),
    [
        ([1, 10, 100], "log", None),
        ([0, 1, 10, 100], "symlog", None),
        ([10, 40, 70, 100], "linear", None),
        ([-1, 10, 1000], "linear", None),
        (["low", "$high"], "linear", [0, 1]),
        ([(1, 2), (3, 4)], "linear", [0, 1]),
        ([5.5, np.inf], "linear", [0, 1]),
    ],
)
def test_the_axis_suits_the_values(values, scale, places):
    axes = draw(made_up(keys(x=values), ["coin"], lambda row: 1.0), "x")
    assert axes.get_xscale() == scale
    assert list(axes.containers[0][0].get_xdata()) == (places or values)
    assert [label.get_text() for label in axes.get_xticklabels()] == list(map(str, values))


def test_a_line_of_failures_says_so():
    axes = draw(made_up(keys(x=[1, 2]), ["coin"], lambda row: np.nan), "x")
    assert axes.get_legend_handles_labels()[1] == ["coin (every run failed)"]


@pytest.mark.parametrize("count", [4, 300])
def test_many_models_share_one_heat_map_with_a_cell_for_each_row(count):
    def rmse(row):
        return row["size"] * (row["window"] or np.nan) / row["steps"]

    models, designs = keys(size=range(1, count + 1)), [*keys(window=[2, 6]), "coin"]
    figure = plots.sweep(made_up(models, designs, rmse, steps=[10, 100]))
    axes = figure.axes[0]
    assert max(figure.get_size_inches()) <= 20 and len(axes.get_yticks()) <= 72
    assert_allclose(axes.images[0].get_array().filled(np.nan), [[1, 3, np.nan] * 2] * count)
    assert axes.get_yticklabels()[0].get_text() == "size=1"
    if count == 4:
        written = [text.get_text() for text in axes.texts[-6:]]
        assert written == ["0.800", "2.40", "", "0.0800", "0.240", ""]


def test_a_lone_design_is_compared_across_models():
    figure = plots.sweep(made_up(keys(size=[2, 4, 6, 8]), ["coin"], lambda row: row["size"]))
    assert_allclose(figure.axes[0].images[0].get_array(), [[1], [2], [3], [4]])
