"""Figures of an optimal design and of a comparison."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..optimal import OptimalDesign
from ..sweeps import Comparison
from ._style import chances_by_state, finish, label_rows

_WIDEST_ERROR = 10


def policy(axes: Axes, optimal: OptimalDesign) -> None:
    """The chance of each treatment by state, over the share of time spent in each state."""
    chances, shares = np.asarray(optimal.probabilities), np.asarray(optimal.kappa).sum(axis=0)
    states = np.arange(len(shares))
    axes.bar(states, shares / shares.max(), 1, color="0.88", label="time in state (scaled)")
    for arm in range(1, len(chances)):
        axes.plot(states, chances[arm], ".-", linewidth=0.8, label=f"chance of arm {arm}")
    chances_by_state(axes)
    finish(axes, "Optimal policy", legend_columns=2)


def estimates(axes: Axes, result: Comparison, arm: int = 1) -> None:
    """The middle 50% and 95% of each candidate's errors in one arm's effect."""
    truth = np.ravel(result.effect)[arm - 1]
    rmse = [row["rmse"] for row in result.table() if row["arm"] == arm]
    # A very bad candidate would squeeze the good ones into a line, so it is only pointed at.
    reach = _WIDEST_ERROR * min((error for error in rmse if error > 0), default=np.inf)
    for row, runs in enumerate(result.runs.values()):
        errors = np.reshape(runs.estimate, (len(runs.status), -1))[:, arm - 1] - truth
        if not (errors := errors[np.isfinite(errors)]).size:
            continue
        low, left, middle, right, high = np.percentile(errors, [2.5, 25, 50, 75, 97.5])
        if abs(middle) < reach:
            axes.hlines([row, row], [low, left], [high, right], "C0", linewidths=[1.5, 6])
            axes.plot(middle, row, "|", color="C0", markersize=12)
        else:
            x, side, text = (
                (0.01, "left", "← {:.3g}") if middle < 0 else (0.99, "right", "{:.3g} →")
            )
            place = axes.get_yaxis_transform()
            axes.text(
                x, row, text.format(middle), transform=place, ha=side, va="center", color="C0"
            )
    axes.axvline(0, color="C3", linewidth=1, label=f"true effect, {truth:.4g}")
    labels = [f"{name}\nRMSE {error:#.3g}" for name, error in zip(result.runs, rmse, strict=True)]
    label_rows(axes, labels)
    axes.set_xlabel(f"error for arm {arm}: middle 50% and 95% of runs")
    finish(axes, f"Errors after {result.steps:,} steps")


def comparison(result: Comparison) -> Figure:
    """The optimal policy beside the estimates of each effect."""
    effects = np.size(result.effect)
    figure = Figure(
        figsize=(5 + 6 * effects, max(4.4, 1.6 + 0.45 * len(result.runs))), layout="constrained"
    )
    first, *others = figure.subplots(1, 1 + effects)
    policy(first, result.optimal)
    for arm, axes in enumerate(others, start=1):
        estimates(axes, result, arm)
    return figure
