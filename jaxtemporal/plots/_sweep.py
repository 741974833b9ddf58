"""Figures of a sweep. Choose what a panel shows with `Table.where`."""

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter
from matplotlib.typing import ColorType
from scipy.stats import norm

from .._base import as_text
from ..sweeps import NAMES, Table
from ._style import finish, probability_by_state

# More rows of panels, or more labelled horizons, than these are too small to read.
_MOST_MODELS = 12
_MOST_TICKS = 6
# Colour tells designs apart, and these tell estimators apart.
_STYLES = "o-", "s--", "^-.", "D:", "v-", "P--"
# A state with less of the time than this says little about the policy.
_LEAST_SHARE = 1e-5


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
    rows = table.where(arm=arm)
    colours, estimators = _colours(rows), list(dict.fromkeys(rows["estimator"]))
    for label, indices in _series(rows, NAMES).items():
        steps, rmse, error = (rows[name][indices] for name in ("steps", "rmse", "rmse_error"))
        style = _STYLES[estimators.index(rows[indices[0]]["estimator"]) % len(_STYLES)]
        label += "" if np.isfinite(rmse).any() else " (every run failed)"
        colour = colours[indices[0]]
        axes.errorbar(steps, rmse, 2 * error, fmt=style, color=colour, ms=4, lw=1, label=label)
    horizons = np.unique(rows["steps"])
    # V* belongs to one model, and bounds the sum over all its effects, not each of several.
    if len(rows) == len(table) and len(set(rows["model"])) == 1:
        best = np.sqrt(rows[0]["least_variance"] / horizons)
        axes.plot(horizons, best, "_-", color="0.6", lw=3, ms=14, zorder=1, label="√(V*/n)")
    axes.set(xscale="log", yscale="log", xlabel="steps, n", ylabel="RMSE")
    axes.xaxis.set_minor_formatter(NullFormatter())
    if len(horizons) <= _MOST_TICKS:
        axes.set_xticks(horizons, map(EngFormatter(sep=""), horizons))
    finish(axes, "Error against horizon")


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
    rows = table.where(arm=arm, steps=table["steps"].max())
    colours = _colours(rows)
    for label, (index, *_) in _series(rows, ("model", "design")).items():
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
    rows = table.where(arm=arm, steps=table["steps"].max())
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
    """Make a sweep's figure: `error_by_horizon`, `assignment` and `distribution` for each model.

    Args:
        table: a sweep's table, or part of one.
        arm: the arm to show, against arm 0.

    Returns:
        A Matplotlib figure with a row of three panels for each model.

    Raises:
        ValueError: if the table has more than 12 models.

    Examples:
        >>> import jax, jaxtemporal as jt
        >>> key, model, coin = jax.random.key(0), jt.models.two_state(), jt.designs.Bernoulli()
        >>> table = jt.sweep(key, model, coin, steps=[1000, 4000], progress=False)
        >>> [axes.get_title() for axes in sweep(table).axes]
        ['Error against horizon', 'Policy by state', 'Estimates after 4,000 steps']
    """
    models = list(dict.fromkeys(table["model"]))
    if len(models) > _MOST_MODELS:
        raise ValueError(
            f"A figure holds {_MOST_MODELS} models. Choose with table.where(model=...)."
        )
    lines = len(_series(table.where(model=models[0]), NAMES))
    figure = Figure(figsize=(14, (4 + 0.22 * lines) * len(models)), layout="constrained")
    for model, part in zip(models, figure.subfigures(len(models), squeeze=False).flat, strict=True):
        if len(models) > 1:
            part.suptitle(f"model: {as_text(model)}", fontweight="bold", parse_math=False)
        panels = error_by_horizon, assignment, distribution
        for draw, axes in zip(panels, part.subplots(1, 3), strict=True):
            draw(axes, table.where(model=model), arm)
    return figure


def _series(table: Table, names: tuple[str, ...]) -> dict[str, list[int]]:
    """The rows of each combination, labelled by the names that tell the combinations apart."""
    telling = [name for name in names if len(set(table[name])) > 1] or ["design"]
    series: dict[str, list[int]] = {}
    for index, row in enumerate(table):
        series.setdefault(", ".join(as_text(row[name]) for name in telling), []).append(index)
    return series


def _colours(table: Table) -> list[ColorType]:
    """Each row's colour, by its model and design: Matplotlib's ten, or a gradient for more."""
    ranks: dict[tuple, int] = {}
    by_row = [ranks.setdefault((row["model"], row["design"]), len(ranks)) for row in table]
    gradient = colormaps["viridis"]
    return [f"C{rank}" if len(ranks) <= 10 else gradient(rank / len(ranks)) for rank in by_row]
