"""Figures of a sweep. Choose what a panel shows with `Table.where`."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter
from scipy.stats import norm

from ..sweeps import NAMES, Table
from ._style import chances_by_state, finish

_MOST_MODELS = 12
_MOST_TICKS = 6
_STYLES = "o-", "s--", "^-.", "D:", "v-", "P--"
# A state with less of the time than this says little about the policy.
_LEAST_SHARE = 1e-5


def error_by_horizon(axes: Axes, table: Table, arm: int = 1) -> None:
    """Each combination's RMSE, give or take two Monte Carlo errors, against the best possible."""
    rows = table.where(arm=arm)
    for label, indices in _series(rows, NAMES).items():
        steps, rmse, error = (rows[name][indices] for name in ("steps", "rmse", "rmse_error"))
        first = rows[indices[0]]
        style = _STYLES[_rank(rows, first, "estimator") % len(_STYLES)]
        label += "" if np.isfinite(rmse).any() else " (every run failed)"
        colour = _colour(rows, first)
        axes.errorbar(steps, rmse, 2 * error, fmt=style, color=colour, ms=4, lw=1, label=label)
    # V* bounds the sum over the effects, so it says nothing of one among several.
    if len(rows) == len(table) and len(set(rows["model"])) == 1:
        steps = np.unique(rows["steps"])
        best = np.sqrt(rows[0]["least_variance"] / steps)
        axes.plot(steps, best, "_-", color="0.6", lw=3, ms=14, zorder=1, label="√(V*/n)")
    axes.set(xscale="log", yscale="log", xlabel="steps, n", ylabel="RMSE")
    axes.xaxis.set_minor_formatter(NullFormatter())
    if len(horizons := np.unique(rows["steps"])) <= _MOST_TICKS:
        axes.set_xticks(horizons, map(EngFormatter(sep=""), horizons))
    finish(axes, "Error against horizon")


def assignment(axes: Axes, table: Table, arm: int = 1) -> None:
    """The share of each state's steps that each design gave to an arm, at the longest horizon."""
    rows = table.where(arm=arm, steps=table["steps"].max())
    for label, (index, *_) in _series(rows, ("model", "design")).items():
        occupancy = rows.samples[index].occupancy
        states = np.flatnonzero(occupancy.sum(axis=0) >= _LEAST_SHARE)
        shares = occupancy[arm, states] / occupancy[:, states].sum(axis=0)
        colour = _colour(rows, rows[index])
        axes.plot(states, shares, ".-", color=colour, linewidth=0.8, label=label)
    chances_by_state(axes)
    axes.set_ylabel(f"steps on arm {arm}")
    finish(axes, "Policy by state")


def distribution(axes: Axes, table: Table, arm: int = 1) -> None:
    """The estimates of the row with the least error at the longest horizon, against the CLT.

    The normal curve is centred on the true effect, and as wide as the runs' standard errors claim.
    """
    rows = table.where(arm=arm, steps=table["steps"].max())
    rmse = np.nan_to_num(rows["rmse"], nan=np.inf)
    index = np.lexsort((rmse, rows["failed"] + rows["unbounded"] > 0.05 * rows["replications"]))[0]
    row, estimates = rows[index], rows.samples[index].estimates
    estimates = estimates[np.isfinite(estimates)].astype(float)
    if estimates.size:
        label = f"{row['design']}, {row['estimator']}"
        axes.hist(estimates, "sqrt", density=True, color="0.8", label=label)
    if row["claimed_sd"] > 0:
        grid = row["effect"] + row["claimed_sd"] * np.linspace(-4, 4, 161)
        axes.plot(grid, norm.pdf(grid, row["effect"], row["claimed_sd"]), "k", label="CLT")
    axes.axvline(row["effect"], color="C3", lw=1, label=f"true effect, {row['effect']:.4g}")
    axes.set(xlabel=f"estimate for arm {arm}", yticks=[])
    finish(axes, f"Estimates after {row['steps']:,} steps")


def sweep(table: Table, arm: int = 1) -> Figure:
    """All three panels, in a row for each model."""
    models = list(dict.fromkeys(table["model"]))
    if len(models) > _MOST_MODELS:
        raise ValueError(
            f"A figure holds {_MOST_MODELS} models. Choose with table.where(model=...)."
        )
    lines = len(_series(table.where(model=models[0]), NAMES))
    figure = Figure(figsize=(14, (4 + 0.22 * lines) * len(models)), layout="constrained")
    for model, part in zip(models, figure.subfigures(len(models), squeeze=False).flat, strict=True):
        if len(models) > 1:
            part.suptitle(f"model: {model}", fontweight="bold", parse_math=False)
        panels = error_by_horizon, assignment, distribution
        for draw, axes in zip(panels, part.subplots(1, 3), strict=True):
            draw(axes, table.where(model=model), arm)
    return figure


def _series(table: Table, names: tuple[str, ...]) -> dict[str, list[int]]:
    """The rows of each combination, labelled by the names that tell the combinations apart."""
    telling = [name for name in names if len(set(table[name])) > 1] or ["design"]
    series: dict[str, list[int]] = {}
    for index, row in enumerate(table):
        series.setdefault(", ".join(str(row[name]) for name in telling), []).append(index)
    return series


def _colour(table: Table, row: dict[str, Any]) -> Any:
    """One for each model and design: distinct while they are few, and in a gradient after that."""
    rank, count = _rank(table, row, "model", "design"), len(_series(table, ("model", "design")))
    return f"C{rank}" if count <= 10 else colormaps["viridis"](rank / count)


def _rank(table: Table, row: dict[str, Any], *names: str) -> int:
    combinations = dict.fromkeys(zip(*(table[name] for name in names), strict=True))
    return list(combinations).index(tuple(row[name] for name in names))
