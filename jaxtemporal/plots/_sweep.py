"""Figures of a sweep. Choose what a panel shows with `Table.where`."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter
from matplotlib.typing import ColorType
from scipy.stats import norm

from .._base import as_text
from ..sweeps import NAMES, Table, split_name
from ._style import finish, probability_by_state

# A figure is at most this many inches on a side, and has panels for at most so many models.
_MOST_INCHES = 20
_MOST_MODELS = 3
# More labelled values than this overlap on a panel's axis.
_MOST_TICKS = 6
# A heat map has room for so many labels on a side, of so many letters, and so many columns of text.
_MOST_LABELS = 72
_MOST_LETTERS = 60
_MOST_WRITTEN = 24
# Colour tells designs apart, and these markers and lines tell estimators apart.
_STYLES = ("o", "-"), ("s", "--"), ("^", "-."), ("D", ":"), ("v", "-"), ("P", "--")
# A state with less of the time than this says little about the policy.
_LEAST_SHARE = 1e-5


def error_by(axes: Axes, table: Table, coordinate: str, arm: int = 1) -> None:
    """Draw the RMSE against one coordinate, with bars of two Monte Carlo errors.

    There is a line for each combination of the designs, estimators, horizons and other coordinates.
    One that lacks this coordinate, as a coin lacks a window, is a level band. Where each value has
    one two-armed `Model` and one horizon n, a grey line shows √(V*/n), the optimum's RMSE at large
    n. Numbers that grow by factors get a log scale, and values that are not numbers a place each.

    Args:
        axes: the Matplotlib axes to draw on.
        table: a sweep's table, or part of one.
        coordinate: a coordinate of a `grid`, or "steps", "model", "design" or "estimator".
        arm: the arm whose effect against arm 0 is shown.

    Raises:
        ValueError: if no row has that coordinate.

    Examples:
        >>> import jax, jaxtemporal as jt
        >>> key, model = jax.random.key(0), jt.models.two_state()
        >>> designs = jt.grid(jt.designs.Switchback, window=[10, 100])
        >>> table = jt.sweep(key, model, designs, steps=1000, progress=False)
        >>> error_by(axes := Figure().subplots(), table, "window")
        >>> axes.get_xscale(), axes.get_legend_handles_labels()[1]
        ('log', ['√(V*/n)', 'Switchback'])
    """
    rows = _for_arm(table, arm)
    known = [name for name in rows.coordinates if set(rows[name]) != {None}] + ["steps", *NAMES]
    if coordinate not in known:
        raise ValueError(f"There is no coordinate {coordinate!r}. There are {', '.join(known)}.")
    places, joined = _lay_out(axes, [row[coordinate] for row in rows], coordinate)
    rmse, bars = rows["rmse"], 2 * rows["rmse_error"]
    lines = _series(rows, (*NAMES, "steps"), coordinate)
    styles = _ranks(rows, ["estimator"], coordinate)
    # Colour also tells estimators apart if styles run out, or if nothing else needs it.
    coloured = ["model", "design", "steps"]
    if max(styles) >= len(_STYLES) or not max(_ranks(rows, coloured, coordinate)):
        coloured.append("estimator")
    colours = _colours(rows, coloured, coordinate)
    for number, (label, indices) in enumerate(lines):
        at = np.array(indices)[np.argsort(places[indices])]
        colour, (marker, dashes) = colours[at[0]], _STYLES[styles[at[0]] % len(_STYLES)]
        label += "" if np.isfinite(rmse[at]).any() else " (every run failed)"
        if np.isnan(places[at]).all():
            level, bar = rmse[at[0]], bars[at[0]]
            axes.axhline(level, color=colour, ls=dashes, lw=1, label=label)
            axes.axhspan(level - bar, level + bar, color=colour, alpha=0.15, lw=0)
            continue
        # Categories have no order, so their points stand side by side, and are not joined.
        x = places[at] + (0 if joined else 0.5 * ((number + 0.5) / len(lines) - 0.5))
        style = marker + dashes * joined
        axes.errorbar(x, rmse[at], bars[at], fmt=style, color=colour, ms=4, lw=1, label=label)
    # V* bounds the sum over all a model's effects, not each of several.
    if len(rows) == len(table):
        _optimum(axes, rows, places, joined)
    axes.set(ylabel="RMSE", yscale="log" if (rmse > 0).any() else "linear")
    finish(axes, f"Error against {'horizon' if coordinate == 'steps' else coordinate}")


def _lay_out(axes: Axes, values: list[Any], coordinate: str) -> tuple[np.ndarray, bool]:
    """Set up the x axis. Returns each value's place, NaN for None, and whether they are numbers."""
    distinct = [value for value in dict.fromkeys(values) if value is not None]
    axes.set_xlabel("steps, n" if coordinate == "steps" else coordinate)
    numbers = all(isinstance(x, Real) and not isinstance(x, bool) for x in distinct)
    if not numbers or not np.isfinite(distinct).all():
        labels = [_short(_as_label(x)) for x in distinct]
        slanted = sum(map(len, labels)) > _MOST_LETTERS
        _label(axes.xaxis, labels, slanted, most=4 * _MOST_TICKS)
        axes.set_xlim(-0.5, len(distinct) - 0.5)
        ranks = {value: rank for rank, value in enumerate(distinct)}
        return np.array([ranks.get(value) for value in values], float), False
    ticks = np.sort(distinct)
    positive = ticks[ticks > 0]
    if coordinate == "steps" or (ticks[0] >= 0 and _grows_by_factors(positive)):
        if ticks[0] > 0:
            axes.set_xscale("log")
        else:
            axes.set_xscale("symlog", linthresh=positive[0], linscale=0.5)
        axes.xaxis.set_minor_formatter(NullFormatter())
    elif ticks.dtype.kind == "i":
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if len(ticks) <= _MOST_TICKS:
        show = EngFormatter(sep="") if coordinate == "steps" else _as_label
        axes.set_xticks(ticks, [show(tick) for tick in ticks.tolist()])
    return np.array(values, float), True


def _grows_by_factors(rising: np.ndarray) -> bool:
    """Whether positive numbers span a wide range, and a log scale spaces them more evenly."""
    if len(rising) < 2 or rising[-1] < 8 * rising[0]:
        return False
    linear, log = (np.diff(x).max() / np.ptp(x) for x in (rising, np.log(rising)))
    return bool(log <= linear)


def _optimum(axes: Axes, rows: Table, places: np.ndarray, joined: bool) -> None:
    """Draw √(V*/n), if it is known and each place on the axis has only one."""
    best = np.sqrt(rows["least_variance"] / rows["steps"])
    known = np.isfinite(best) & np.isfinite(places)
    x, y = np.unique([places[known], best[known]], axis=1)
    if 0 < len(x) == len(set(x)):
        style = "_" + "-" * joined
        axes.plot(x, y, style, color="0.6", lw=3, ms=14, zorder=1, label="√(V*/n)")


def error_by_horizon(axes: Axes, table: Table, arm: int = 1) -> None:
    """Draw each combination's RMSE against the horizon n, with bars of two Monte Carlo errors.

    For one model with two arms, a grey line shows √(V*/n), the RMSE of the optimum at large n.

    Args:
        axes: the Matplotlib axes to draw on.
        table: a sweep's table, or part of one.
        arm: the arm whose effect against arm 0 is shown.

    Examples:
        >>> import jax, jaxtemporal as jt
        >>> key, model, coin = jax.random.key(0), jt.models.two_state(), jt.designs.Bernoulli()
        >>> table = jt.sweep(key, model, coin, steps=[1000, 4000], progress=False)
        >>> error_by_horizon(axes := Figure().subplots(), table)
        >>> axes.get_legend_handles_labels()[1]
        ['√(V*/n)', 'Bernoulli()']
    """
    error_by(axes, table, "steps", arm)


def assignment(axes: Axes, table: Table, arm: int = 1) -> None:
    """Draw the share of each state's steps that each design gave an arm, at the longest horizon.

    Args:
        axes: the Matplotlib axes to draw on.
        table: a sweep's table, or part of one.
        arm: the arm whose share is shown.

    Examples:
        >>> import jax, jaxtemporal as jt
        >>> key, model, coin = jax.random.key(0), jt.models.two_state(), jt.designs.Bernoulli()
        >>> table = jt.sweep(key, model, coin, steps=[1000, 4000], progress=False)
        >>> assignment(axes := Figure().subplots(), table)
        >>> axes.lines[0].get_ydata().round(2).tolist()
        [0.5, 0.5]
    """
    rows = _for_arm(table, arm).where(steps=table["steps"].max())
    colours = _colours(rows, ["model", "design"])
    for label, (index, *_) in _series(rows, ["model", "design"]):
        occupancy = rows.samples[index].occupancy
        states = np.flatnonzero(occupancy.sum(axis=0) >= _LEAST_SHARE)
        shares = occupancy[arm, states] / occupancy[:, states].sum(axis=0)
        axes.plot(states, shares, ".-", color=colours[index], linewidth=0.8, label=label)
    probability_by_state(axes)
    axes.set_ylabel(f"steps on arm {arm}")
    finish(axes, "Policy by state")


def distribution(axes: Axes, table: Table, arm: int = 1) -> None:
    """Draw a histogram of the best row's estimates at the longest horizon, against a normal curve.

    The best row has the least RMSE, preferring rows in which at least 95% of the runs gave a finite
    interval. The curve is centred on the true effect, with the runs' mean standard error as its SD.

    Args:
        axes: the Matplotlib axes to draw on.
        table: a sweep's table, or part of one.
        arm: the arm whose effect against arm 0 is shown.

    Examples:
        >>> import jax, jaxtemporal as jt
        >>> key, model, coin = jax.random.key(0), jt.models.two_state(), jt.designs.Bernoulli()
        >>> table = jt.sweep(key, model, coin, steps=[1000, 4000], progress=False)
        >>> distribution(axes := Figure().subplots(), table)
        >>> axes.get_title()
        'Estimates after 4,000 steps'
    """
    rows = _for_arm(table, arm).where(steps=table["steps"].max())
    rmse = np.nan_to_num(rows["rmse"], nan=np.inf)
    unreliable = rows["failed"] + rows["unbounded"] > 0.05 * rows["replications"]
    unreliable |= np.isnan(rows["coverage"])
    index = np.lexsort((rmse, unreliable))[0]
    row, estimates = rows[index], rows.samples[index].estimates
    estimates = estimates[np.isfinite(estimates)].astype(float)
    if estimates.size:
        label = as_text(f"{row['design']}, {row['estimator']}")
        axes.hist(estimates, "sqrt", density=True, color="0.8", label=label)
    if row["claimed_sd"] > 0:
        grid = row["effect"] + row["claimed_sd"] * np.linspace(-4, 4, 161)
        axes.plot(grid, norm.pdf(grid, row["effect"], row["claimed_sd"]), "k", label="CLT")
    axes.axvline(row["effect"], color="C3", lw=1, label=f"true effect, {row['effect']:.4g}")
    axes.set(xlabel=f"estimate for arm {arm}", yticks=[])
    finish(axes, f"Estimates after {row['steps']:,} steps")


def sweep(table: Table, arm: int = 1) -> Figure:
    """Make a sweep's figure, which is at most 20 inches on a side.

    Up to three models each get `error_by_horizon`, `assignment` and `distribution`. More, or
    legends too long to fit, get one heat map of the RMSE, with a row for each model and a column
    for each horizon, design and estimator. Its colour is the RMSE over the least for that model and
    horizon, or over the least among the models if there is only one design and estimator.

    Args:
        table: a sweep's table, or part of one.
        arm: the arm to show, against arm 0.

    Returns:
        A Matplotlib figure, to show in a notebook or to write with `savefig`.

    Examples:
        >>> import jax, jaxtemporal as jt
        >>> key, model, coin = jax.random.key(0), jt.models.two_state(), jt.designs.Bernoulli()
        >>> table = jt.sweep(key, model, coin, steps=[1000, 4000], progress=False)
        >>> [axes.get_title() for axes in sweep(table).axes]
        ['Error against horizon', 'Policy by state', 'Estimates after 4,000 steps']
    """
    rows = _for_arm(table, arm)
    models = list(dict.fromkeys(table["model"]))
    height = (4 + 0.22 * len(_series(rows, ["design", "estimator"]))) * len(models)
    if len(models) > _MOST_MODELS or height > _MOST_INCHES:
        return _heat_map(rows)
    figure = Figure(figsize=(14, height), layout="constrained")
    for model, part in zip(models, figure.subfigures(len(models), squeeze=False).flat, strict=True):
        if len(models) > 1:
            part.suptitle(f"model: {as_text(model)}", fontweight="bold", parse_math=False)
        panels = error_by_horizon, assignment, distribution
        for draw, axes in zip(panels, part.subplots(1, 3), strict=True):
            draw(axes, table.where(model=model), arm)
    return figure


def _heat_map(rows: Table) -> Figure:
    models, pairs = _series(rows, ["model"]), _series(rows, ["design", "estimator"])
    horizons, at_horizon = np.unique(rows["steps"], return_inverse=True)
    cells = _ranks(rows, ["model"]), at_horizon, _ranks(rows, ["design", "estimator"])
    rmse = np.full((len(models), len(horizons), len(pairs)), np.nan)
    rmse[cells] = rows["rmse"]
    # A lone design and estimator has no rival, so then the models are compared with each other.
    rivals, among = (2, "that model and n") if len(pairs) > 1 else (0, "that n")
    least = np.fmin.reduce(rmse, axis=rivals, keepdims=True)
    with np.errstate(divide="ignore", invalid="ignore"):
        # Ten times the least is as bad as the colours show.
        ratios = np.where(rmse == least, 1, np.minimum(rmse / least, 10)).reshape(len(models), -1)

    down = [_short(label) for label, _ in models]
    across = [_short(label) for label, _ in pairs] * len(horizons)
    width = 3 + 0.07 * max(map(len, down)) + 0.6 * len(across)
    height = 2 + 0.05 * max(map(len, across)) + max(2, 0.17 * len(down))
    size = min(max(width, 8), _MOST_INCHES), min(height, _MOST_INCHES)
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots()
    colours = colormaps["YlOrRd"].with_extremes(bad="0.75")
    image = axes.imshow(ratios, colours, LogNorm(1, 10), aspect="auto", interpolation="nearest")
    bar = figure.colorbar(image, extend="max", aspect=30, pad=0.02)
    bar.set_label(f"RMSE / the least for {among}")
    bar.set_ticks([1, 2, 5, 10], labels=["1", "2", "5", "10"])
    bar.minorticks_off()
    if len(down) <= _MOST_LABELS and len(across) <= _MOST_WRITTEN:
        for (y, x), value in np.ndenumerate(rmse.reshape(ratios.shape)):
            colour = "white" if ratios[y, x] > 4 else "black"
            text = "" if np.isnan(value) else f"{value:#.3g}"
            axes.text(x, y, text, ha="center", va="center", size=7, color=colour)
    _label(axes.yaxis, down)
    _label(axes.xaxis, across, slanted=True)
    edges = len(pairs) * np.arange(len(horizons)) - 0.5
    for edge in edges[1:]:
        axes.axvline(edge, color="black", lw=1)
    top, every = axes.secondary_xaxis("top"), -(-len(horizons) // (2 * _MOST_TICKS))
    top.set_xticks(edges[::every] + len(pairs) / 2, [f"n = {n:,}" for n in horizons[::every]])
    axes.set(title="RMSE", ylabel="model")
    note = "For policies and estimates, draw part of the table, as in table.where(model=...)."
    figure.supxlabel("Grey: no estimate. " * bool(np.isnan(rmse).any()) + note, size=9)
    return figure


def _label(axis: Axis, labels: list[str], slanted: bool = False, most: int = _MOST_LABELS) -> None:
    """Name the places 0, 1, 2, ... along an axis, or evenly spaced ones if all would overlap."""
    every = -(-len(labels) // most)
    slant: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
    options: dict[str, Any] = {"size": 8, "parse_math": False} | (slant if slanted else {})
    axis.set_ticks(range(0, len(labels), every), labels[::every], **options)


def _short(name: object) -> str:
    """Long names tend to differ at their ends, so the middle is cut."""
    text, half = as_text(name), _MOST_LETTERS // 2
    return text if len(text) <= _MOST_LETTERS else f"{text[:half]}…{text[-half:]}"


def _for_arm(table: Table, arm: int) -> Table:
    if not table:
        raise ValueError("The table has no rows to draw.")
    return table.where(arm=arm)


def _traits(row: dict[str, Any], columns: Sequence[str], without: str) -> dict[str, Any]:
    """A row's names in these columns, each split from its coordinates, less the one on the axis."""
    traits: dict[str, Any] = {}
    for column in columns:
        if column != without:
            family, coordinates = split_name(row[column])
            traits |= {column: family, **coordinates}
    # None has no place on the axis, so it stays, and gets a line of its own.
    return {name: value for name, value in traits.items() if name != without or value is None}


def _ranks(table: Table, columns: Sequence[str], without: str = "") -> list[int]:
    """For each row, the number of its combination of traits, in order of first appearance."""
    ranks: dict[tuple, int] = {}
    keys = (tuple(_traits(row, columns, without).items()) for row in table)
    return [ranks.setdefault(key, len(ranks)) for key in keys]


def _series(table: Table, columns: Sequence[str], without: str = "") -> list[tuple[str, list[int]]]:
    """The rows of each combination, labelled by the traits that tell the combinations apart."""
    groups: dict[int, list[int]] = {}
    for index, rank in enumerate(_ranks(table, columns, without)):
        groups.setdefault(rank, []).append(index)
    traits = [_traits(table[indices[0]], columns, without) for indices in groups.values()]
    if len(traits) == 1:
        column = next((x for x in ("design", "estimator") if x in traits[0]), columns[0])
        traits, shared = [_traits(table[0], [column], without)], set()
    else:
        shared = set(traits[0].items()).intersection(*(each.items() for each in traits))
    labels = (
        ", ".join(_describe(*trait) for trait in each.items() if trait not in shared)
        for each in traits
    )
    return list(zip(labels, groups.values(), strict=True))


def _describe(name: str, value: object) -> str:
    if name == "steps":
        return f"n={value:,}"
    return as_text(value if name in NAMES else f"{name}={_as_label(value)}")


def _as_label(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def _colours(table: Table, columns: Sequence[str], without: str = "") -> list[ColorType]:
    """Each row's colour, by its traits: Matplotlib's ten, or a gradient for more."""
    ranks, gradient = _ranks(table, columns, without), colormaps["viridis"]
    count = max(ranks) + 1
    return [f"C{rank}" if count <= 10 else gradient(rank / count) for rank in ranks]
